"""Heavy work in a short-lived, low-priority child with a memory cap and a deadline, so that it cannot hurt the pod."""

from __future__ import annotations

import errno
import importlib
import os
import pickle
import re
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from profsync.errors import Code, ProfsyncError
from profsync.limits import GIB, KIB, MIB
from profsync.units import format_size, format_time

_PARENT_BYTES = 128 * MIB
_POLL = 0.05
_NO_MEMORY = 12  # The child's exit status after a MemoryError.
# Native code that is refused memory crashes in ways of its own, so a death this near the cap is blamed on the cap.
_NEAR_CAP = 64 * MIB
# Python puts the working folder first on the path, as "", where a user's random.py would stand in for the real one.
_START = "import sys; sys.path[:] = filter(None, sys.path); from profsync.child import main; main()"


def default_memory_cap(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """What the container's limit leaves beside the sidecar itself, and at most 1 GiB."""
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limit = int((cgroup / name).read_text())
            return min(max(limit - _PARENT_BYTES, limit // 2), GIB)
    return GIB


def time_for(size: int) -> float:
    """Seconds in which a child can read a trace of this size, even a packed one on a busy machine."""
    return min(60 + size / (100 * KIB), 1800)


class ChildRunner:
    """Runs one child at a time, so that the cap bounds them all."""

    def __init__(self, memory_cap: int) -> None:
        self.memory_cap = memory_cap
        self._turn = threading.Lock()
        self._closed = False

    def call(
        self,
        function: str,
        *args: object,
        timeout: float,
        cancelled: Callable[[], bool] = lambda: False,
        **kwargs: object,
    ) -> Any:
        """Call `module:name` in a child. Naming it in text keeps its imports out of this process.

        `timeout` bounds the wait for a turn (BUSY), and then the child's life (TIMED_OUT).
        """
        deadline = time.monotonic() + timeout
        while not self._turn.acquire(timeout=_POLL):
            self._raise_if_unwanted(cancelled)
            if time.monotonic() > deadline:
                raise ProfsyncError(Code.BUSY, "profsync is still converting or analysing another trace", "try later")
        try:
            self._raise_if_unwanted(cancelled)
            with tempfile.TemporaryDirectory(prefix=".profsync-", ignore_cleanup_errors=True) as scratch:
                request = pickle.dumps((function, args, kwargs))
                answer = self._run(request, f"the child that read {args[0]}", scratch, timeout, cancelled)
        finally:
            self._turn.release()
        succeeded, value = pickle.loads(answer)
        if succeeded:
            return value
        raise value

    def close(self) -> None:
        """End the running child, and start no more."""
        self._closed = True
        if self._turn.acquire(timeout=1):
            self._turn.release()

    def _raise_if_unwanted(self, cancelled: Callable[[], bool]) -> None:
        if cancelled():
            raise ProfsyncError(Code.CANCELLED, "the work was cancelled", "ask for it again")
        if self._closed:
            raise ProfsyncError(Code.DRAINING, "profsync is shutting down", "the work goes on after a restart")

    def _run(self, request: bytes, who: str, scratch: str, timeout: float, cancelled: Callable[[], bool]) -> bytes:
        deadline, most_data, pipe = time.monotonic() + timeout, 0, subprocess.PIPE
        command = [sys.executable, "-c", _START, str(self.memory_cap), str(os.getpid())]
        environment = os.environ | {"TMPDIR": scratch, "OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
        Path(scratch, "request").write_bytes(request)
        with Path(scratch, "request").open("rb") as stdin:
            child = subprocess.Popen(
                command, stdin=stdin, stdout=pipe, stderr=pipe, env=environment, start_new_session=True
            )
        try:
            while time.monotonic() < deadline:
                try:
                    answer, stderr = child.communicate(timeout=_POLL)
                except subprocess.TimeoutExpired:
                    self._raise_if_unwanted(cancelled)
                    most_data = max(most_data, _data_bytes(child.pid))
                    continue
                if child.returncode:
                    raise self._death(who, child.returncode, most_data, stderr)
                return answer
        finally:
            child.kill()
            with suppress(subprocess.TimeoutExpired):  # One that is stuck on a hung mount is abandoned.
                child.communicate(timeout=1)
        raise ProfsyncError(
            Code.TIMED_OUT,
            f"{who} had not finished after {format_time(timeout)}, and was killed",
            "check the container's CPU limit and the file's storage, or download the run and work on it elsewhere",
        )

    def _death(self, who: str, status: int, most_data: int, stderr: bytes) -> ProfsyncError:
        last_words = " | ".join(line.strip() for line in stderr.decode(errors="replace").splitlines()[-3:])[-500:]
        said = f": {last_words}" if last_words else ""
        more_memory = "raise the container's memory limit or --child-memory, or work on the run elsewhere"
        if status == -signal.SIGKILL:
            message = f"{who} was killed, which the kernel does when a container runs out of memory{said}"
            return ProfsyncError(Code.OUT_OF_MEMORY, message, more_memory)
        if status == _NO_MEMORY or most_data + _NEAR_CAP > self.memory_cap:
            message = f"{who} died at its memory cap of {format_size(self.memory_cap)}{said}"
            return ProfsyncError(Code.OUT_OF_MEMORY, message, more_memory)
        how = f"exit status {status}" if status > 0 else signal.strsignal(-status)
        return ProfsyncError(Code.INTERNAL, f"{who} crashed ({how}){said}", "this is a bug in profsync: report it")


def _data_bytes(pid: int) -> int:
    """What counts towards the cap, or 0 where there is no /proc."""
    with suppress(OSError):
        if found := re.search(rb"VmData:\s*(\d+)", Path(f"/proc/{pid}/status").read_bytes()):
            return int(found[1]) * KIB
    return 0


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.25)
    os._exit(1)


def main() -> None:
    """The child: limit itself, make one call, and answer on stdout."""
    memory_cap, parent = map(int, sys.argv[1:])
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not pass for the answer.
    os.nice(10)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    function, args, kwargs = pickle.load(sys.stdin.buffer)
    threading.stack_size(256 * KIB)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    threading.stack_size(0)
    with suppress(ValueError):  # A lower limit is already in force.
        resource.setrlimit(resource.RLIMIT_DATA, (memory_cap, memory_cap))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    module, _, name = function.partition(":")
    try:
        answer = pickle.dumps((True, getattr(importlib.import_module(module), name)(*args, **kwargs)))
    except MemoryError:
        os._exit(_NO_MEMORY)
    except (ProfsyncError, OSError) as error:
        if isinstance(error, OSError) and error.errno == errno.ENOMEM:
            os._exit(_NO_MEMORY)
        answer = pickle.dumps((False, error))
    answers.write(answer)
    answers.flush()
    os._exit(0)
