"""Get a profile off a serving pod and into TensorBoard, and learn why the slow requests were slow.

The names in `__all__` here, in `profsync.annotate` and in `profsync.asgi` are public; all else is private. Each is
imported at its first use.
"""

import importlib
from typing import TYPE_CHECKING

_HOMES = {
    "capturing.fleet": ("capture",),
    "shipping.sync": ("sync",),
    "trace.convert": ("convert",),
    "analysis.report": ("report",),
    "analysis.results": ("Report",),
    "results": (
        "CaptureResult",
        "ConvertResult",
        "FailedFile",
        "HostResult",
        "HuntResult",
        "ShippedHost",
        "SyncResult",
    ),
    "errors": ("CaptureError", "Code", "LogdirError", "Problem", "ProfsyncError", "TraceError", "UsageError"),
    "version": ("__version__",),
}

__all__ = [
    "CaptureError",
    "CaptureResult",
    "Code",
    "ConvertResult",
    "FailedFile",
    "HostResult",
    "HuntResult",
    "LogdirError",
    "Problem",
    "ProfsyncError",
    "Report",
    "ShippedHost",
    "SyncResult",
    "TraceError",
    "UsageError",
    "capture",
    "convert",
    "report",
    "sync",
]

if TYPE_CHECKING:
    from profsync.analysis.report import report
    from profsync.analysis.results import Report
    from profsync.capturing.fleet import capture
    from profsync.errors import CaptureError, Code, LogdirError, Problem, ProfsyncError, TraceError, UsageError
    from profsync.results import (
        CaptureResult,
        ConvertResult,
        FailedFile,
        HostResult,
        HuntResult,
        ShippedHost,
        SyncResult,
    )
    from profsync.shipping.sync import sync
    from profsync.trace.convert import convert
    from profsync.version import __version__ as __version__
else:

    def __getattr__(name):
        if name in ("annotate", "asgi"):
            return importlib.import_module(f"profsync.{name}")
        for home, names in _HOMES.items():
            if name in names:
                if home not in ("errors", "results", "version"):
                    importlib.import_module("profsync.errors").require_supported_platform()
                return getattr(importlib.import_module(f"profsync.{home}"), name)
        raise AttributeError(f"module 'profsync' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
