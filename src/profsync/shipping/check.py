"""Is a file whole, and has its writer finished?"""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

import msgspec

from profsync import limits
from profsync.errors import Code, TraceError
from profsync.logdir.layout import JSON_TRACES, XPLANE
from profsync.store.base import Activity
from profsync.trace.chrome.text import utf8_blocks, without_escapes
from profsync.trace.detect import detect_format
from profsync.trace.framing import XPlaneSummary, check_gzip, check_xplane, truncated

LONGEST_QUIET = 2.0
_JSON_TAIL = 4096
_PADDING = "\0 \t\r\n,\ufffd".encode()  # The last is what a lone byte after UTF-16 becomes.
_PARSED_BYTES = 8 * limits.MIB
_SHOWN_EVENT = re.compile(rb'"ph"\s*:\s*"[^M]')  # Metadata only names tracks.
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"{}'))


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
            _check_json(path, utf8_blocks(file, path, max_json_bytes, set()))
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


def _check_json(path: Path, blocks: Iterable[bytes]) -> None:
    """Look, without parsing, for an event and for an end."""
    tail, has_list, has_event, in_string, unclosed = b"", False, False, False, 0
    for block in blocks:
        if not has_event:
            text = tail + block
            has_list = has_list or b'"traceEvents"' in text or b'"ph"' in text
            has_event = bool(_SHOWN_EVENT.search(text))
        tail = (tail + block[-_JSON_TAIL:])[-_JSON_TAIL:]
        # Dropping pairs of adjacent quotes moves no brace into or out of a string, and leaves little to split.
        pieces = without_escapes(block).translate(None, _NOT_STRUCTURE).replace(b'""', b"").split(b'"')
        braces = b"".join(pieces[in_string::2])
        unclosed += braces.count(b"{") - braces.count(b"}")
        in_string ^= len(pieces) % 2 == 0
    if unclosed > 0 or not tail.rstrip(_PADDING).endswith((b"}", b"]")):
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
