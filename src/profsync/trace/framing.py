"""Walks the framing of XPlanes and of gzip, in flat memory and with no numpy, and says what is wrong with it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from profsync import limits
from profsync.errors import Code, TraceError
from profsync.units import format_size

if TYPE_CHECKING:
    from profsync.trace.model import Column

VARINT, FIXED64, SIZED, FIXED32 = 0, 1, 2, 5

# Field numbers, and the wire type that each must have.
PLANES, ERRORS, WARNINGS, HOSTNAMES = 1, 2, 3, 4
ID, NAME, LINES, EVENT_METADATA, STAT_METADATA, PLANE_STATS = 1, 2, 3, 4, 5, 6
TIMESTAMP_NS, EVENTS, DISPLAY_ID, DISPLAY_NAME = 3, 4, 10, 11
XSPACE = dict.fromkeys((PLANES, ERRORS, WARNINGS, HOSTNAMES), SIZED)
XPLANE = {ID: VARINT} | dict.fromkeys((NAME, LINES, EVENT_METADATA, STAT_METADATA, PLANE_STATS), SIZED)
XLINE = dict.fromkeys((ID, TIMESTAMP_NS, DISPLAY_ID), VARINT) | dict.fromkeys((NAME, EVENTS, DISPLAY_NAME), SIZED)

GZIP_MAGIC = b"\x1f\x8b"
EVENT_TAG = EVENTS << 3 | SIZED
RUN_BYTES = 512 * limits.KIB
_HEADER_BYTES = 20  # A tag and a varint.
_TEXT_BYTES = 4096
FROM_PERFETTO = "run Perfetto's `traceconv json FILE.pftrace FILE.json`, and give the .json file"
_COPY_AS_BINARY = "copy the original again as binary: `kubectl cp`, not `kubectl exec -t`, an editor or PowerShell's >"


class Malformed(ValueError):
    """Bytes that are not the protobuf message that they should be."""


class TooMuchJson(TraceError):
    """The one fault of a JSON file that no repair can change."""


class Field(NamedTuple):
    """`value` is a varint's value; any other field's content lies from `value` to `end`."""

    number: int
    value: int
    end: int


class EventRun(NamedTuple):
    """Consecutive events of a line, with their tags and lengths."""

    start: int
    ends: Sequence[int] | Column  # Of each event, counted from `start`.


def varint(data: bytes, at: int) -> tuple[int, int]:
    """Return the varint at a position, and the position after it. Raises IndexError if the data ends first."""
    value = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value & (2**64 - 1), at
    raise Malformed("a number is too long")


def _field_at(file: BinaryIO, at: int, schema: Mapping[int, int]) -> Field:
    file.seek(at)
    header = file.read(_HEADER_BYTES)
    tag, used = varint(header, 0)
    number, wire = tag >> 3, tag & 7
    if not 0 < number < 64 or schema.get(number, wire) != wire or wire not in (VARINT, FIXED64, SIZED, FIXED32):
        raise Malformed(f"no field starts at byte {at:,}")
    if wire in (FIXED64, FIXED32):
        return Field(number, at + used, at + used + (8 if wire == FIXED64 else 4))
    value, used = varint(header, used)
    return Field(number, value, at + used) if wire == VARINT else Field(number, at + used, at + used + value)


def _inner_field(file: BinaryIO, at: int, end: int, schema: Mapping[int, int]) -> Field:
    field = _field_at(file, at, schema)
    if field.end > end:
        raise Malformed(f"the field at byte {at:,} overruns its message")
    return field


def fields(file: BinaryIO, message: Field, schema: Mapping[int, int]) -> Iterator[Field]:
    """Walk a message's fields without reading their content."""
    at = message.value
    while at < message.end:
        field = _inner_field(file, at, message.end, schema)
        yield field
        at = field.end


def event_ends(data: bytes) -> list[int]:
    """Return where each of the whole events at the start of `data` ends."""
    ends: list[int] = []
    append, at, last = ends.append, 0, len(data) - 1
    try:
        while at < last and data[at] == EVENT_TAG:
            size = data[at + 1]
            if size < 0x80:
                at += size + 2
            else:
                size, at = varint(data, at + 1)
                at += size
            append(at)
    except IndexError:
        pass  # The block ends inside a length.
    if at > len(data):
        ends.pop()
    return ends


def line_parts(
    file: BinaryIO, line: Field, find_ends: Callable[[bytes], Sequence[int] | Column] = event_ends
) -> Iterator[Field | EventRun]:
    """Walk a line, giving its events in runs of about RUN_BYTES."""
    at = line.value
    while at < line.end:
        field = _inner_field(file, at, line.end, XLINE)
        if field.number != EVENTS:
            yield field
            at = field.end
            continue
        file.seek(at)
        if field.end - at > limits.JSON_EVENT_BYTES:
            raise TraceError(
                Code.LIMIT_EXCEEDED,
                f"{file.name} has an event over the limit of 64 MiB",
                "record it again with smaller args",
            )
        if file.read(1)[0] != EVENT_TAG:
            raise Malformed(f"the tag at byte {at:,} is padded")
        file.seek(at)
        ends = find_ends(file.read(min(RUN_BYTES, line.end - at)))
        yield (run := EventRun(at, ends if len(ends) else [field.end - at]))
        at += int(run.ends[-1])


def content(file: BinaryIO, field: Field) -> bytes:
    file.seek(field.value)
    return file.read(field.end - field.value)


def text(file: BinaryIO, field: Field) -> str:
    file.seek(field.value)
    return file.read(min(field.end - field.value, _TEXT_BYTES)).decode(errors="replace")


def truncated(path: Path, detail: str) -> TraceError:
    return TraceError(
        Code.TRUNCATED,
        f"{path} is truncated: {detail}",
        "if it is still being written, wait; otherwise check for a full disk, and copy or record it again",
    )


def refuse_text_conversion(path: Path) -> None:
    """Raise if a file that has failed as an XPlane or as gzip looks like one that was taken for text."""
    with open(path, "rb") as file:
        head = file.read(_TEXT_BYTES)
    # A varint of two bytes is never UTF-8, so a real file is not UTF-8 for long. The last character may be cut.
    is_utf8 = head.decode(errors="replace").encode()[: len(head) - 3] == head[:-3]
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        how = "it was saved as UTF-16 text"
    elif is_utf8 and len(head) > 64 and not head[:8].isascii():
        how = "it was saved as UTF-8 text"
    elif head.startswith(b"\r\n"):
        how = "its line feeds were turned into CRLF, as a terminal does"
    else:
        return
    raise TraceError(Code.DAMAGED, f"{path} was damaged by text conversion: {how}", _COPY_AS_BINARY)


@contextmanager
def diagnosed(path: Path) -> Iterator[None]:
    """Turn what goes wrong while walking an XPlane into a TraceError."""
    try:
        yield
    except (Malformed, IndexError) as error:
        refuse_text_conversion(path)
        detail = error if isinstance(error, Malformed) else "it ends inside a number"
        raise TraceError(Code.DAMAGED, f"{path} is not a valid XPlane: {detail}", _COPY_AS_BINARY) from None


def space_fields(file: BinaryIO, path: Path) -> Iterator[Field]:
    """Walk an XSpace's own fields, telling a file that is cut short from one that never was an XPlane."""
    size = os.fstat(file.fileno()).st_size
    if size == 0:
        raise truncated(path, "it has 0 bytes")
    if size > limits.XPLANE_BYTES:
        raise TraceError(
            Code.LIMIT_EXCEEDED,
            f"{path} is {format_size(size)}, over the limit of 2 GiB for an XPlane, past which no viewer reads one",
            "record a shorter trace, or lower the tracer levels",
        )
    file.seek(0)
    if file.read(1)[0] >> 3 not in XSPACE:
        raise Malformed("it does not start like one")
    at = 0
    while at < size:
        try:
            field = _field_at(file, at, XSPACE)
        except IndexError:
            raise truncated(path, f"it ends inside a field, after {size:,} bytes") from None
        if field.end > size:
            _check_cut_field(file, field, size)
            refuse_text_conversion(path)
            raise truncated(path, f"it has {size:,} of at least {field.end:,} bytes")
        yield field
        at = field.end


def _check_cut_field(file: BinaryIO, field: Field, size: int) -> None:
    """Raise Malformed unless what there is of the last field could be the start of a real one."""
    if field.number not in XSPACE or field.end > 8 * limits.XPLANE_BYTES:
        raise Malformed("its last field overruns the file")
    if field.number == PLANES:
        try:
            for part in fields(file, field, XPLANE):
                if part.number not in XPLANE:
                    raise Malformed("its last plane overruns the file")
                if part.end >= size:
                    return
        except IndexError:
            return


def too_much_json(path: Path, max_bytes: int) -> TraceError:
    return TooMuchJson(
        Code.LIMIT_EXCEEDED,
        f"{path} unpacks to more than the limit of {format_size(max_bytes)}",
        "if the trace is really that large, raise --max-json-size",
    )


def gunzip(file: BinaryIO, path: Path, max_bytes: int) -> Iterator[bytes]:
    """Unpack every member of a gzip file, in blocks."""
    from isal import igzip, isal_zlib

    total = 0
    try:
        with igzip.open(file, "rb") as unpacked:  # type: ignore[no-untyped-call]
            while block := unpacked.read(RUN_BYTES):
                total += len(block)
                if total > max_bytes:
                    raise too_much_json(path, max_bytes)
                yield block
    except EOFError:
        raise truncated(path, "its gzip stream has no end") from None
    except (igzip.BadGzipFile, isal_zlib.error) as error:  # type: ignore[misc]
        raise TraceError(Code.DAMAGED, f"{path} is not valid gzip: {error}", _COPY_AS_BINARY) from None
