"""Running heavy work in a short-lived, low-priority child with a memory cap, so that it cannot hurt the pod."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from profsync.errors import Code, ProfsyncError, TraceError
from profsync.limits import GIB, MIB
from profsync.units import format_size

_PARENT_BYTES = 128 * MIB


def default_memory_cap(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """What the container's limit leaves beside the sidecar itself, and at most 1 GiB."""
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limit = int((cgroup / name).read_text())
            return min(max(limit - _PARENT_BYTES, limit // 2), GIB)
    return GIB


class Isolation:
    """Runs one child at a time, so that the cap bounds them all."""

    def __init__(self, memory_cap: int) -> None:
        self.memory_cap = memory_cap
        self._turn = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        self._closed = False

    def call(self, function: str, *args: object, **kwargs: object) -> Any:
        """Call `module:name` in a child. Naming it in text keeps its imports out of this process."""
        with self._turn, tempfile.TemporaryDirectory(prefix=".profsync-") as scratch:
            command = [sys.executable, "-m", "profsync.shipping.child", str(self.memory_cap)]
            environment = os.environ | {"TMPDIR": scratch, "OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
            pipe = subprocess.PIPE
            with subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment, start_new_session=True
            ) as child:
                assert child.stdin and child.stdout
                self._child = child
                with suppress(BrokenPipeError):
                    os.write(child.stdin.fileno(), pickle.dumps((function, args, kwargs)))
                answer = child.stdout.read()
                child.wait()
        if self._closed:
            raise ProfsyncError(Code.CANCELLED, "profsync is shutting down", "the work goes on after a restart")
        if child.returncode != 0:
            raise TraceError(
                Code.OUT_OF_MEMORY,
                f"the child that read {args[0]} died, most likely at its memory cap of {format_size(self.memory_cap)}",
                "raise the container's memory limit or --child-memory, or download the run and work on it elsewhere",
            )
        succeeded, value = pickle.loads(answer)
        if succeeded:
            return value
        raise value

    def close(self) -> None:
        self._closed = True
        if self._child:
            self._child.kill()
