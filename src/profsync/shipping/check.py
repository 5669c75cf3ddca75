"""Is a file whole, and has its writer finished?"""

from __future__ import annotations

from pathlib import Path

import msgspec

from profsync import limits
from profsync.errors import Code, TraceError
from profsync.logdir.layout import JSON_TRACES, XPLANE
from profsync.store.base import Activity
from profsync.trace.check import XPlaneSummary, check_gzip, check_json, check_xplane, no_events
from profsync.trace.chrome.text import utf8_blocks

LONGEST_QUIET = 2.0
_PARSED_BYTES = 8 * limits.MIB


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
            raise no_events(path)
        return summary
    if suffix in JSON_TRACES:
        check_json(path, max_bytes=max_json_bytes)
    elif suffix.endswith(".gz"):
        check_gzip(path, max_bytes=max_json_bytes)
    return None


def is_doubtful(path: Path) -> bool:
    """Whether a small JSON trace breaks the rules of JSON, so that only converting it tells if it can be mended."""
    try:
        with path.open("rb") as file:
            msgspec.json.decode(b"".join(utf8_blocks(file, path, _PARSED_BYTES, set())), type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return True
    except TraceError as error:
        return error.code is not Code.LIMIT_EXCEEDED
    return False
