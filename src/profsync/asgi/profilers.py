"""Starts and stops the profiler of the framework that the program uses. It imports no framework."""

from __future__ import annotations

import json
import os
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from profsync import annotate
from profsync.asgi import marks
from profsync.asgi.marks import Mark

Stop = Callable[[], object]
Blocks = Iterator[bytes | memoryview]

_BLOCK_BYTES = 2**20
_SHAPES_LEVEL = 3


class Busy(Exception):
    """The process is being profiled already."""


@dataclass(frozen=True)
class Levels:
    host: int = 2
    device: int = 1


class Profiler:
    """By itself it records only the middleware's marks. Call all but `open` on one thread, in the order given here."""

    name = "none"
    suffix = ".trace.json.gz"
    worst_pace = 0.0  # Seconds of pause for each second of the process's CPU, if all of it went to tiny ops.

    def __init__(self, folder: Path, levels: Levels) -> None:
        self.marks: list[Mark] = []
        self.warnings: list[str] = []
        self._folder = folder
        self._levels = levels

    def start(self) -> None:
        pass

    def open(self, name: str, args: Mapping[str, object]) -> Stop:
        """Begin a span on this thread."""
        start, thread = time.time_ns(), threading.get_native_id()
        return lambda: self.marks.append(Mark(name, start, time.time_ns(), thread, args))

    def quieten(self, wait_for_ops: Callable[[], object]) -> None:
        """Do what must be done before it is safe to stop."""

    def stop(self) -> None:
        """This may hold the GIL for long."""
        process = {"ph": "M", "name": "process_name", "pid": os.getpid(), "args": {"name": "python"}}
        zero = min((mark.start for mark in self.marks), default=0)  # A float cannot hold nanoseconds since the epoch.
        self._path.write_text(json.dumps({"baseTimeNanoseconds": zero, "traceEvents": [process]}))

    def has_ops(self) -> bool:
        with self._path.open("rb") as file:
            return b'"cpu_op"' in file.read(_BLOCK_BYTES)

    def trace(self, own: list[Mark], thread_names: Mapping[int, str]) -> Blocks:
        packer = zlib.compressobj(1, wbits=31)
        with self._path.open("r+b") as file:
            marks.add_to_json(file, own, thread_names)
            file.seek(0)
            while block := file.read(_BLOCK_BYTES):
                yield packer.compress(block)
        yield packer.flush()

    @property
    def _path(self) -> Path:
        return self._folder / "trace.json"


class _PyTorch(Profiler):
    name = "pytorch"
    suffix = ".pt.trace.json.gz"

    def __init__(self, folder: Path, levels: Levels) -> None:
        super().__init__(folder, levels)
        self._torch: Any = sys.modules["torch"]
        self._shapes = levels.host >= _SHAPES_LEVEL
        self.worst_pace = 6.0 if self._shapes else 2.0

    def start(self) -> None:
        torch = self._torch
        if torch.autograd.profiler._is_profiler_enabled:
            raise Busy("the program is running PyTorch's profiler itself")
        config = torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
        if hasattr(config, "trace_only"):  # It makes no Python object of each event, which halves the pause.
            config.trace_only = True
        on_gpu = self._levels.device > 0 and torch.cuda.is_initialized()
        if on_gpu:
            self.warnings.append(
                "PyTorch leaves CUPTI attached, which can slow this server's kernels until it restarts; "
                "--device-tracer-level 0 avoids that"
            )
        self._profile = torch.autograd.profiler.profile(
            use_kineto=True,
            use_device="cuda" if on_gpu else None,
            record_shapes=self._shapes,
            experimental_config=config,
        )
        self._profile.__enter__()

    def quieten(self, wait_for_ops: Callable[[], object]) -> None:
        """Before 2.14.1, stopping frees what other threads' ops still write to. So record no more, and wait."""
        activity = self._torch.profiler.ProfilerActivity
        # With fewer activities than these, it logs a warning.
        self._profile.toggle_collection_dynamic(False, [activity.CPU, activity.CUDA, activity.XPU])
        wait_for_ops()

    def stop(self) -> None:
        self._profile.__exit__(None, None, None)
        self._profile.kineto_results.save(str(self._path))
        del self._profile


class _Xla(Profiler):
    """TensorFlow's and JAX's. Their lines' ids are not threads' ids, so a span on a thread must go through them."""

    suffix = ".xplane.pb"
    worst_pace = 0.2

    def open(self, name: str, args: Mapping[str, object]) -> Stop:
        stops = annotate._open_in_profilers(name, dict(args))
        return lambda: annotate._close(stops)

    def has_ops(self) -> bool:
        return marks.has_events(self._path.read_bytes())

    def trace(self, own: list[Mark], thread_names: Mapping[int, str]) -> Blocks:
        return marks.add_to_xplane(self._path.read_bytes(), own)

    @property
    def _path(self) -> Path:
        return next(self._folder.rglob(f"*{self.suffix}"))


class _TensorFlow(_Xla):
    name = "tensorflow"

    def start(self) -> None:
        self._profiler = sys.modules["tensorflow"].profiler.experimental
        options = self._profiler.ProfilerOptions(
            host_tracer_level=self._levels.host, device_tracer_level=self._levels.device, python_tracer_level=0
        )
        self._profiler.start(str(self._folder), options)

    def stop(self) -> None:
        self._profiler.stop()


class _Jax(_Xla):
    name = "jax"

    def start(self) -> None:
        self._profiler = sys.modules["jax"].profiler
        options = self._profiler.ProfileOptions()
        options.host_tracer_level, options.python_tracer_level = self._levels.host, 0
        self._profiler.start_trace(str(self._folder), profiler_options=options)

    def stop(self) -> None:
        self._profiler.stop_trace()


PROFILERS = {profiler.name: profiler for profiler in (_Jax, _TensorFlow, _PyTorch, Profiler)}


def frameworks_in_use() -> list[str]:
    """The likeliest first. One framework can import another, so JAX and TensorFlow count once they have set up."""
    bridge, context = sys.modules.get("jax._src.xla_bridge"), sys.modules.get("tensorflow.python.eager.context")
    used = {
        _Jax.name: bridge and bridge.backends_are_initialized(),
        _TensorFlow.name: getattr(context and context.context_safe(), "_initialized", False),
        _PyTorch.name: "torch" in sys.modules,
    }
    names = [name for name, in_use in used.items() if in_use]
    return names or [_TensorFlow.name if context else Profiler.name]  # A Session sets up no context.
