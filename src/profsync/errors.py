"""The errors that profsync raises. Each carries a code, a message and a fix."""

from __future__ import annotations

import os
import sys

from profsync.problems import Code as Code
from profsync.problems import Problem as Problem
from profsync.results import CaptureResult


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
