"""A failure as a value: the code of each cause, and its exit status. `errors.py` raises them."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum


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
