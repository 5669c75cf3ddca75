"""Is a file fit for a logdir?"""

from __future__ import annotations

from pathlib import Path

from profsync import limits
from profsync.errors import Code, TraceError
from profsync.logdir.layout import JSON_TRACES, XPLANE
from profsync.names import command_line
from profsync.trace.check import XPlaneSummary, check_gzip, check_json, check_xplane, no_events

# What is wrong with the file itself. Trying again is pointless until it changes.
CONTENT_CODES = (
    Code.TRUNCATED,
    Code.DAMAGED,
    Code.NOT_A_TRACE,
    Code.LIMIT_EXCEEDED,
    Code.NO_EVENTS,
    Code.HIDDEN_PLANES,
)
# Parsing every event takes several times as long as copying, so a scan checks only a larger XPlane's framing.
PARSED_BYTES = 64 * limits.MIB


def check(
    path: Path, suffix: str, *, count_up_to: int, max_json_bytes: int = limits.JSON_BYTES
) -> XPlaneSummary | None:
    """Raise TraceError if it is not. An XPlane of up to `count_up_to` bytes has each event parsed and counted."""
    if suffix == XPLANE:
        summary = check_xplane(path, count=path.stat().st_size <= count_up_to)
        if summary.hidden and not summary.shows_events:
            message = f"{path} has events only on planes that viewers hide, such as {summary.hidden[0]!r}"
            raise TraceError(Code.HIDDEN_PLANES, message, f"{command_line('import')} makes a copy that they show")
        if not summary.shows_events:
            raise no_events(path)
        return summary
    if suffix in JSON_TRACES:
        check_json(path, max_bytes=max_json_bytes)
    elif suffix.endswith(".gz"):
        check_gzip(path, max_bytes=max_json_bytes)
    return None
