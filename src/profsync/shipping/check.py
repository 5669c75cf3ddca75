"""Is a file whole, and has its writer finished?"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from profsync import limits
from profsync.errors import Code, TraceError
from profsync.logdir.layout import JSON_TRACES, XPLANE
from profsync.trace.formats import detect_format
from profsync.trace.framing import GZIP_MAGIC, XPlaneSummary, check_gzip, check_xplane, gunzip, truncated

Activity = Literal["writing", "closed"]

LONGEST_QUIET = 2.0
_JSON_TAIL = 4096


def quiet_needed(suffix: str, activity: Activity | None) -> float:
    """Seconds that a file must have stood still. Where content proves that it is whole, little waiting is needed."""
    if activity == "writing":
        return LONGEST_QUIET
    if suffix.endswith((XPLANE, ".gz")):
        return 0.0 if activity == "closed" else 0.1
    return 1.0


def check(
    path: Path, suffix: str, *, count_up_to: int, max_json_bytes: int = limits.JSON_BYTES
) -> XPlaneSummary | None:
    """Raise TraceError unless the file is fit for a logdir. An XPlane up to `count_up_to` bytes is counted."""
    if suffix == XPLANE:
        summary = check_xplane(path, count=path.stat().st_size <= count_up_to)
        if not summary.has_events:
            raise _no_events(path)
        return summary
    if suffix in JSON_TRACES:
        detect_format(path)
        with path.open("rb") as file:
            packed = file.peek(2).startswith(GZIP_MAGIC)
            _check_json(
                path, gunzip(file, path, max_json_bytes) if packed else iter(lambda: file.read(limits.MIB), b"")
            )
    elif suffix.endswith(".gz"):
        check_gzip(path, max_bytes=max_json_bytes)
    return None


def _check_json(path: Path, blocks: Iterable[bytes]) -> None:
    """Look, without parsing, for an event and for an end. Dropping the zero bytes makes UTF-16 read alike."""
    tail, has_list, has_event = b"", False, False
    for block in blocks:
        if not has_event:
            text = (tail + block).replace(b"\0", b"")
            has_list, has_event = has_list or b'"traceEvents"' in text, b'"ph"' in text
        tail = (tail + block[-_JSON_TAIL:])[-_JSON_TAIL:]
    if not tail.rstrip(b"\0 \t\r\n,").endswith((b"}", b"]")):
        raise truncated(path, "its JSON has no end")
    if not has_event and has_list:
        raise _no_events(path)
    if not has_event:
        raise TraceError(Code.NOT_A_TRACE, f"{path} is JSON, but not a trace", "remove it, or give it another name")


def _no_events(path: Path) -> TraceError:
    return TraceError(
        Code.NO_EVENTS,
        f"{path} holds no events, so the viewer would show a blank page",
        "capture again while the worker is serving requests",
    )
