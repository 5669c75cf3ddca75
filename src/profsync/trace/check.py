"""Whether a file is fit for a logdir. The sidecar runs this in its own process: no numpy, and flat memory.

An XPlane has no end mark, so one that was cut exactly between two planes passes as a smaller whole one.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from profsync.errors import Code, TraceError
from profsync.trace import framing
from profsync.trace.chrome.outline import Ends, Outline
from profsync.trace.chrome.text import PADDING, read_leniently, without_escapes
from profsync.trace.detect import detect_format
from profsync.trace.framing import EventRun, Field, Malformed
from profsync.trace.xplane import schema

_MOST_LISTED = 4096
_JSON_TAIL = 4096
_SHOWN_EVENT = re.compile(rb'"ph"\s*:\s*"[^M]')  # Metadata only names tracks.
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"{}'))


@dataclass(frozen=True)
class XPlaneSummary:
    events: int | None
    has_events: bool
    planes: tuple[str, ...]
    notes: tuple[str, ...]  # The profiler's own errors and warnings.
    hidden: tuple[str, ...]  # The planes whose events viewers do not draw.
    shows_events: bool  # If not, the trace viewer is blank.

    @property
    def fit_for_viewers(self) -> bool:
        """Whether the file is fine as it is. If not, `convert` makes one that is."""
        return not self.hidden and schema.HOST_PLANE in self.planes  # Plugin 2.15 crashes with no host plane.


def check_xplane(path: Path, *, count: bool) -> XPlaneSummary:
    """Check an XPlane's framing down to its lines. With `count`, parse all that the reader would, and count events."""
    events, shows_events = 0, False
    planes: list[str] = []
    hidden: list[str] = []
    notes: list[str] = []
    with open(path, "rb") as file, framing.diagnosed(path):
        for field in framing.space_fields(file, path):
            if field.number in (framing.ERRORS, framing.WARNINGS) and len(notes) < _MOST_LISTED:
                notes.append(framing.text(file, field))
            if field.number != framing.PLANES:
                continue
            name, found = _check_plane(file, field, count)
            events += found
            # Viewers draw only the first host plane.
            if found and (schema.device_of(name) or (name == schema.HOST_PLANE and name not in planes)):
                shows_events = True
            elif found and not schema.is_bookkeeping(name) and len(hidden) < _MOST_LISTED:
                hidden.append(name)
            if len(planes) < _MOST_LISTED:
                planes.append(name)
    return XPlaneSummary(
        events if count else None, events > 0, tuple(planes), tuple(notes), tuple(hidden), shows_events
    )


def _check_plane(file: BinaryIO, plane: Field, count: bool) -> tuple[str, int]:
    """Return its name and its number of events, which without `count` only tells whether there are any."""
    if count and (small := _check_small_plane(file, plane)):
        return small
    name, events = "", 0
    for part in framing.fields(file, plane, framing.XPLANE):
        if part.number == framing.NAME:
            name = framing.text(file, part)
        elif part.number == framing.LINES and count:
            for run in framing.line_parts(file, part):
                if isinstance(run, EventRun):
                    events += len(run.ends)
                    _parse(file, Field(0, run.start, run.start + run.ends[-1]), schema.messages()["Line"].DESCRIPTOR)
        elif part.number == framing.LINES:
            events += any(inner.number == framing.EVENTS for inner in framing.fields(file, part, framing.XLINE))
    if count:
        _parse(file, plane, schema.messages()["Plane"].DESCRIPTOR)
    return name, events


def _check_small_plane(file: BinaryIO, plane: Field) -> tuple[str, int] | None:
    """Leave it all to protobuf, which is several times as fast. None if the plane is large, or has anything odd."""
    from google.protobuf.message import DecodeError
    from google.protobuf.unknown_fields import UnknownFieldSet

    if plane.end - plane.value > framing.RUN_BYTES:
        return None
    try:
        parsed = schema.messages()["Plane"].FromString(framing.content(file, plane))
    except DecodeError:
        return None
    # Protobuf overlooks unknown fields and padded tags, but the reader may not.
    if any(map(UnknownFieldSet, (parsed, *parsed.lines))) or parsed.ByteSize() != plane.end - plane.value:
        return None
    return parsed.name.decode(errors="replace"), sum(len(line.events) for line in parsed.lines)


def _parse(file: BinaryIO, message: Field, type_: Any) -> None:
    """Have protobuf parse a message. A large one goes in pieces, since parsing takes many times its size."""
    from google.protobuf.message import DecodeError

    start = at = message.value
    for field in framing.fields(file, message, {}) if message.end - start > framing.RUN_BYTES else ():
        if field.end - start > framing.RUN_BYTES:
            _parse(file, Field(0, start, at), type_)
            start = at
        if field.end - start > framing.RUN_BYTES:
            start = field.end
            if (known := type_.fields_by_number.get(field.number)) and known.message_type:
                _parse(file, field, known.message_type)
        at = field.end
    try:
        schema.messages()[type_.name].FromString(framing.content(file, Field(0, start, message.end)))
    except DecodeError:
        raise Malformed(f"what lies between bytes {start:,} and {message.end:,} does not parse") from None


def check_json(path: Path, *, max_bytes: int) -> Outline:
    """Look in Chrome JSON, without parsing it, for an event and for an end."""

    def check(blocks: Iterable[bytes], mended: set[str]) -> Outline:
        ends = Ends()
        _check_blocks(path, ends.watch(blocks))
        return ends.outline()

    detect_format(path)
    return read_leniently(path, max_bytes, check)


def _check_blocks(path: Path, blocks: Iterable[bytes]) -> None:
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
    if unclosed > 0 or not tail.rstrip(PADDING).endswith((b"}", b"]")):
        raise framing.truncated(path, "its JSON has no end")
    if not has_event and has_list:
        raise no_events(path)
    if not has_event:
        raise TraceError(Code.NOT_A_TRACE, f"{path} is JSON, but not a trace", "remove it, or give it another name")


def no_events(path: Path) -> TraceError:
    return TraceError(
        Code.NO_EVENTS,
        f"{path} holds no events, so the viewer would show a blank page",
        "capture again while the worker is serving requests",
    )


def check_gzip(path: Path, *, max_bytes: int) -> None:
    """Check that a gzip file is whole, by unpacking it to nowhere."""
    with open(path, "rb") as file:
        head = file.read(2)
        if head in (b"", framing.GZIP_MAGIC[:1]):
            raise framing.truncated(path, f"it has {len(head)} bytes")
        if head != framing.GZIP_MAGIC:
            framing.refuse_text_conversion(path)
        file.seek(0)
        for _ in framing.gunzip(file, path, max_bytes):
            pass
