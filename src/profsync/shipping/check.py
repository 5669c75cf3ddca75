"""Is a file whole, and has its writer finished?"""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from profsync import limits
from profsync.errors import Code, TraceError
from profsync.logdir.layout import JSON_TRACES, XPLANE
from profsync.trace.formats import detect_format
from profsync.trace.framing import XPlaneSummary, check_gzip, check_xplane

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
            raise TraceError(
                Code.NO_EVENTS,
                f"{path} holds no events, so the viewer would show a blank page",
                "capture again while the worker is serving requests",
            )
        return summary
    if suffix.endswith(".gz"):
        check_gzip(path, max_bytes=max_json_bytes)
    elif suffix in JSON_TRACES:
        _check_json_ends(path)
    if suffix in JSON_TRACES:
        detect_format(path)
    return None


def _check_json_ends(path: Path) -> None:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _JSON_TAIL, 0))
        if not file.read().rstrip(b"\0 \t\r\n").endswith((b"}", b"]")):
            raise TraceError(
                Code.TRUNCATED, f"{path} is cut short", "wait for its writer to finish, or record the trace again"
            )
