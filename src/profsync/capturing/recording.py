"""A window's files, once they are known to hold whole traces with events."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from profsync.capturing.steering import PageReadings
from profsync.errors import TraceError
from profsync.logdir.layout import TRACES
from profsync.results import HuntResult, MemoryUse
from profsync.shipping.deliver import check
from profsync.spool.captures import CaptureFolder
from profsync.vitals import Vitals
from profsync.workers.base import Bound, Via
from profsync.workers.server import Server


@dataclass(frozen=True)
class HostTrace:
    host: str
    trace: Path
    via: Via = "spool"
    warnings: tuple[str, ...] = ()
    pause: float | None = None


@dataclass(frozen=True)
class Recording:
    """Whoever holds it must remove or release the folder. What is said of the whole window goes with the first host.

    It `gave_back` its thread if it was cut short because the server was rejecting calls.
    """

    folder: CaptureFolder
    hosts: tuple[HostTrace, ...]
    seconds: float = 0.0
    bound: Bound | None = None  # If memory ran short in it.
    warnings: tuple[str, ...] = ()
    hunt: HuntResult | None = None
    page: PageReadings | None = None
    server: Server | None = None
    vitals: Vitals | None = None
    memory: MemoryUse | None = None
    gave_back: bool = False

    @property
    def trace(self) -> Path:
        return self.hosts[0].trace

    @property
    def size(self) -> int:
        return sum(host.trace.stat().st_size for host in self.hosts)


def checked_trace(files: Mapping[str, Path], count_up_to: int = 0) -> tuple[Path, tuple[str, ...], int | None]:
    """Return a host's trace, the worker's notes as warnings, and its events. Raises TraceError unless it is whole."""
    suffix = next(suffix for suffix in TRACES if suffix in files)
    summary = check(files[suffix], suffix, count_up_to=count_up_to)
    notes = tuple(f"the worker noted: {note}" for note in summary.notes) if summary else ()
    return files[suffix], notes, summary.events if summary else None


def whole_traces(folder: CaptureFolder) -> tuple[HostTrace, ...]:
    found = []
    for host in folder.hosts():
        with suppress(StopIteration, TraceError, OSError):
            found.append(HostTrace(host, checked_trace(folder.files(host))[0]))
    return tuple(found)
