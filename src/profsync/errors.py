"""Every way in which profsync fails, with the exit status and HTTP status of each."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from profsync.results import CaptureResult


class Code(str, Enum):
    """A stable name for a cause. docs/start/troubleshooting.md explains each."""

    USAGE = "usage"
    LIMIT_EXCEEDED = "limit_exceeded"
    MISSING_EXTRA = "missing_extra"
    UNSUPPORTED_PLATFORM = "unsupported_platform"
    NOT_FOUND = "not_found"
    IO_ERROR = "io_error"
    CANCELLED = "cancelled"
    PARTIAL = "partial"
    INTERNAL = "internal"

    UNREACHABLE = "unreachable"
    NOT_GRPC = "not_grpc"
    TLS_FAILED = "tls_failed"
    NO_PROFILER = "no_profiler"
    WORKER_TOO_OLD = "worker_too_old"
    WORKER_FAILED = "worker_failed"
    TIMED_OUT = "timed_out"
    BUSY = "busy"
    NO_EVENTS = "no_events"
    SPOOL_UNWRITABLE = "spool_unwritable"
    SPOOL_FULL = "spool_full"
    LEFT_ON_WORKER = "left_on_worker"
    NO_SLOW_REQUEST = "no_slow_request"
    DISCOVERY_FAILED = "discovery_failed"
    KUBECTL_FAILED = "kubectl_failed"
    NO_SHELL = "no_shell"

    LOGDIR_UNAVAILABLE = "logdir_unavailable"
    LOGDIR_UNSAFE = "logdir_unsafe"
    NEWER_FORMAT = "newer_format"

    TRUNCATED = "truncated"
    DAMAGED = "damaged"
    NOT_A_TRACE = "not_a_trace"
    HIDDEN_PLANES = "hidden_planes"
    OUT_OF_MEMORY = "out_of_memory"
    VIEWER_FAILED = "viewer_failed"
    SLOWER_THAN_BASE = "slower_than_base"
    TOO_NOISY = "too_noisy"
    NO_VIEWER = "no_viewer"

    UNAUTHORIZED = "unauthorized"
    FORBIDDEN = "forbidden"
    WRONG_POD = "wrong_pod"
    DRAINING = "draining"
    ALREADY_ENDED = "already_ended"
    SIDECAR_UNREACHABLE = "sidecar_unreachable"

    @property
    def exit_status(self) -> int:
        return _EXIT_STATUS.get(self, 1)


_EXIT_STATUS = {
    Code.USAGE: 2,
    Code.UNREACHABLE: 3,
    Code.NOT_GRPC: 3,
    Code.TLS_FAILED: 3,
    Code.NO_PROFILER: 3,
    Code.WORKER_TOO_OLD: 3,
    Code.SIDECAR_UNREACHABLE: 3,
    Code.BUSY: 4,
    Code.NO_EVENTS: 5,
    Code.LEFT_ON_WORKER: 6,
    Code.PARTIAL: 7,
    Code.NO_SLOW_REQUEST: 8,
    Code.SLOWER_THAN_BASE: 9,
    Code.TOO_NOISY: 9,
    Code.CANCELLED: 130,
}


@dataclass(frozen=True)
class Problem:
    """A failure as a value: the `error` of every result."""

    code: Code
    message: str
    fix: str


class ProfsyncError(Exception):
    """The base of every error that profsync raises on purpose."""

    def __init__(self, code: Code, message: str, fix: str) -> None:
        super().__init__(code, message, fix)
        self.code = code
        self.message = message
        self.fix = fix

    def __str__(self) -> str:
        return self.message

    @property
    def problem(self) -> Problem:
        return Problem(self.code, self.message, self.fix)


class UsageError(ProfsyncError):
    """An argument or setting is wrong. Nothing was done."""

    def __init__(self, message: str, fix: str) -> None:
        super().__init__(Code.USAGE, message, fix)
        self.args = (message, fix)  # What pickle passes back to this constructor.


class TraceError(ProfsyncError):
    """A file is not a whole, readable trace."""


class LogdirError(ProfsyncError):
    """A folder or bucket cannot be read or written. Trying again later may work."""


class CaptureError(ProfsyncError):
    """A worker or a sidecar gave no trace. From `profsync.capture`, `result` tells each host's part."""

    result: CaptureResult | None = None


def missing_extra(extra: str, purpose: str) -> ProfsyncError:
    return ProfsyncError(
        Code.MISSING_EXTRA,
        f"{purpose} needs profsync's `{extra}` extra, which is not installed",
        f"in a clone of profsync, run: pip install '.[{extra}]'",
    )


def require_supported_platform() -> None:
    """profsync rests on POSIX locks, signals and resource limits."""
    if sys.platform == "win32":
        fix = "run it in WSL or a Linux container. Only profsync.annotate works on Windows itself"
        raise ProfsyncError(Code.UNSUPPORTED_PLATFORM, "profsync does not support Windows", fix)


def problem_of(error: Exception) -> Problem:
    """Describe any exception, for code that must report a failure and carry on."""
    if isinstance(error, ProfsyncError):
        return error.problem
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        return Problem(
            Code.IO_ERROR, f"{where}{error.strerror or error}", "check the path, its permissions and free space"
        )
    if isinstance(error, MemoryError):
        return Problem(Code.OUT_OF_MEMORY, "profsync ran out of memory", "use a shorter trace, or allow more memory")
    if os.environ.get("PROFSYNC_DEBUG"):
        import traceback

        traceback.print_exception(error)
    return Problem(
        Code.INTERNAL,
        f"unexpected {type(error).__name__}: {error}",
        "this is a bug in profsync: run again with PROFSYNC_DEBUG=1 and report the traceback",
    )
