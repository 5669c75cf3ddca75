"""Cuts a window of time out of a trace."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

from profsync.errors import Code, TraceError, UsageError
from profsync.trace.model import Batch, Trace
from profsync.units import parse_time

_PS_PER_MS = 10**9
_FOREVER = 2**63 - 1


@dataclass(frozen=True)
class Window:
    """Picoseconds on the viewer's time axis. It includes its start and not its end."""

    start: int
    end: int


def parse_window(start: str | timedelta | None, end: str | timedelta | None) -> Window | None:
    if start is None and end is None:
        return None
    window = Window(
        0 if start is None else round(parse_time(start, "--start") * 1e9) * 1000,
        _FOREVER if end is None else round(parse_time(end, "--end") * 1e9) * 1000,
    )
    if end is not None and window.end <= window.start:
        raise UsageError("--end is not after --start", "write them like --start 1s --end 1.5s")
    return window


def cut(trace: Trace, window: Window) -> Trace:
    """Keep the events that touch the window. They stay whole, so that every duration is still true."""
    start, end = min(window.start, _FOREVER), min(window.end, _FOREVER)

    def batches() -> Iterator[Batch]:
        for batch in trace.batches():
            yield batch.where((batch.start < end) & ((batch.start >= start) | (batch.start + batch.duration > start)))

    return replace(trace, batches=batches)


def nothing_in_window(trace: Trace, source: Path) -> TraceError:
    extents = [
        (int(batch.start.min()), int((batch.start + batch.duration).max())) for batch in trace.batches() if len(batch)
    ]
    first, last = min((start for start, _ in extents), default=0), max((end for _, end in extents), default=0)
    return TraceError(
        Code.NO_EVENTS,
        f"{source} has no events between --start and --end",
        f"its events run from {first / _PS_PER_MS:.3f}ms to {last / _PS_PER_MS:.3f}ms: choose a window that meets some",
    )
