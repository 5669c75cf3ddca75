"""Writes an XPlane. A line's length comes before its events, so they are encoded onto scratch shelves first."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from profsync import limits
from profsync.errors import Code, TraceError
from profsync.trace import framing
from profsync.trace.builder import Index, Shelves, open_scratch
from profsync.trace.layout import PlaneLayout, lay_out
from profsync.trace.model import PS_PER_NS, ArgType, Batch, Column, Kind, Trace, Value, is_any
from profsync.trace.xplane import schema
from profsync.trace.xplane.wire import copy_ranges, put_fields, varint_sizes

_UNSUPPORTED = {Kind.FLOW: "flow events (arrows)", Kind.OBJECT: "object events", Kind.OTHER: "events of other types"}
_TAGS = np.zeros(256, np.uint8)  # By ArgType.
_TAGS[list(schema.VALUE_TAGS)] = list(schema.VALUE_TAGS.values())
_TAGS[[ArgType.DIGITS, ArgType.JSON]] = _TAGS[[ArgType.INT, ArgType.TEXT]]


def _varint(value: int) -> bytes:
    value %= 2**64
    out = bytearray()
    while value > 0x7F:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*out, value])


def _header(number: int, size: int) -> bytes:
    return _varint(number << 3 | framing.SIZED) + _varint(size)


def _sized(number: int, content: bytes) -> bytes:
    return _header(number, len(content)) + content


def _id_and_name(id_: int, name: str) -> bytes:
    return _varint(framing.ID << 3 | framing.VARINT) + _varint(id_) + _sized(framing.NAME, name.encode())


def _stat(key: int, value: Value) -> Any:
    stat = schema.messages()["Stat"](key=key)
    if isinstance(value, str):
        stat.text = value.encode()
    elif isinstance(value, bytes):
        stat.blob = value
    elif isinstance(value, float):
        stat.real = value
    elif isinstance(value, schema.Unsigned):
        stat.unsigned = int(value)
    else:
        stat.signed = value
    return stat


def _valid_text(batch: Batch) -> tuple[Column, Column, bytes]:
    """Return the args' values, sizes and data, with text mended: viewers refuse a file that has invalid UTF-8."""
    args = batch.args
    rows = np.flatnonzero(args.type == ArgType.TEXT)
    texts = args.slices(rows)
    try:
        b"\n".join(texts).decode()
        return args.value, args.size, args.data
    except UnicodeDecodeError:
        texts = [text.decode(errors="replace").encode() for text in texts]
    value, size = args.value.copy(), args.size.copy()
    size[rows] = list(map(len, texts))
    value[rows] = len(args.data) + np.cumsum(size[rows]) - size[rows]
    return value, size, args.data + b"".join(texts)


def _encode_events(batch: Batch, order: Column) -> tuple[Column, Column]:
    """Return the events as fields of a line, in the given order, and where each ends. Metadata ids are indexes + 1."""
    args = batch.args
    value, text_size, data = _valid_text(batch)
    floats = args.type == ArgType.FLOAT
    texts = is_any(args.type, ArgType.TEXT, ArgType.BYTES, ArgType.JSON)
    number = np.where(texts, text_size, value + (args.type == ArgType.REF))
    key_size, number_size = 1 + varint_sizes(args.key + 1), 1 + np.where(floats, 8, varint_sizes(number))
    stat_body = key_size + number_size + text_size
    stat_head = 1 + varint_sizes(stat_body)
    stats_before = np.concatenate(([0], np.cumsum(stat_head + stat_body)))
    first_stat = np.searchsorted(args.event, np.arange(len(batch) + 1))

    fields = {schema.ID_TAG: batch.name + 1, schema.OFFSET_TAG: batch.start, schema.DURATION_TAG: batch.duration}
    sizes = {tag: 1 + varint_sizes(column) for tag, column in fields.items()}
    body = np.diff(stats_before[first_stat]) + sum(sizes.values())
    head = 1 + varint_sizes(body)
    ends = np.cumsum((head + body)[order])
    at = np.empty(len(batch), np.int64)
    at[order] = ends - (head + body)[order]

    out = np.empty(ends[-1], np.uint8)
    put_fields(out, at, framing.EVENT_TAG, body)
    at += head
    for tag, column in fields.items():
        put_fields(out, at, tag, column)
        at += sizes[tag]
    at = (at - stats_before[first_stat[:-1]])[args.event] + stats_before[:-1]
    put_fields(out, at, schema.STAT_TAG, stat_body)
    at += stat_head
    put_fields(out, at, schema.ID_TAG, args.key + 1)
    at += key_size
    put_fields(out, at, _TAGS.take(args.type), np.where(floats, 0, number))
    out[at[floats, None] + np.arange(1, 9)] = value[floats].astype("<i8").view(np.uint8).reshape(-1, 8)
    copy_ranges(out, (at + number_size)[texts], np.frombuffer(data, np.uint8), value[texts], text_size[texts])
    return out, ends


class XPlaneWriter:
    def __init__(self, trace: Trace) -> None:
        self.events = 0
        self.dropped: Counter[str] = Counter()
        self._trace = trace
        self._layout = lay_out(trace)
        self._last_ps = 0
        self._size = 0
        self._plane_of_track = np.zeros(len(trace.tracks), np.int64)
        for number, plane in enumerate(self._layout.planes):
            self._plane_of_track[[line.shelf for line in plane.lines[:-1]]] = number
        # By plane. Each lists only the names and keys that it uses.
        self._used_names: defaultdict[int, Column] = defaultdict(lambda: np.zeros(len(trace.names), bool))
        self._used_keys: defaultdict[int, Column] = defaultdict(lambda: np.zeros(len(trace.keys), bool))

    def blocks(self) -> Iterator[bytes]:
        written = 0
        with open_scratch() as scratch:
            shelves = Shelves(scratch)
            for batch in self._trace.batches():
                self._shelve(batch, shelves)
            for block in self._space(shelves):
                written += len(block)
                _check_size(written)
                yield block

    def _shelve(self, batch: Batch, shelves: Shelves) -> None:
        counts = np.bincount(batch.kind, minlength=len(Kind))
        self.dropped += Counter({what: int(counts[kind]) for kind, what in _UNSUPPORTED.items()})
        batch = batch.where(batch.kind <= Kind.COUNTER)
        if not len(batch):
            return
        self.events += len(batch)
        self._last_ps = max(self._last_ps, int((batch.start + batch.duration).max()))
        plane, args = self._plane_of_track[batch.track], batch.args
        for number in np.flatnonzero(np.bincount(plane)).tolist():
            own = plane == number
            self._used_names[number][batch.name[own]] = True
            self._used_keys[number][args.key[own[args.event]]] = True
            self._used_keys[number][args.value[own[args.event] & (args.type == ArgType.REF)]] = True
        shelf = np.where(batch.kind == Kind.COUNTER, len(self._trace.tracks) + plane, batch.track)
        order = np.argsort(shelf, kind="stable")
        out, ends = _encode_events(batch, order)
        self._size += len(out)
        _check_size(self._size)
        lasts = np.flatnonzero(np.diff(shelf[order], append=-1))
        for number, (start, end) in zip(
            shelf[order[lasts]].tolist(), pairwise([0, *ends[lasts].tolist()]), strict=True
        ):
            shelves.add(number, out.data[start:end])

    def _space(self, shelves: Shelves) -> Iterator[bytes]:
        trace, layout = self._trace, self._layout
        planes = list(layout.planes)
        if 0 < trace.origin_ns < 2**63 and all(plane.name != schema.TASK_PLANE for plane in layout.copied):
            times: dict[str, Value] = {
                schema.START_TIME_STAT: schema.Unsigned(trace.origin_ns),
                schema.STOP_TIME_STAT: schema.Unsigned(trace.origin_ns - self._last_ps // -PS_PER_NS),
            }
            planes.append(PlaneLayout(0, schema.TASK_PLANE, times, []))
        for number, plane in enumerate(planes):
            yield from self._plane(number, plane, shelves)
        for copied in layout.copied:
            assert copied.verbatim
            yield _header(framing.PLANES, sum(map(len, copied.verbatim())))
            yield from copied.verbatim()
        if layout.unknown:
            self.dropped["planes with no events and a name that viewers ignore"] = layout.unknown
        texts = {framing.ERRORS: trace.errors, framing.WARNINGS: trace.warnings, framing.HOSTNAMES: trace.hostnames}
        yield b"".join(_sized(number, text.encode()) for number, group in texts.items() for text in group)

    def _plane(self, number: int, plane: PlaneLayout, shelves: Shelves) -> Iterator[bytes]:
        lines = {}
        for line in plane.lines:
            if size := shelves.sizes[line.shelf]:
                label = _id_and_name(line.id, line.name)
                lines[line.shelf] = _header(framing.LINES, len(label) + size) + label
        tables = -1 - number
        for entry in self._tables(number, plane.stats):
            shelves.add(tables, entry)
        label = _id_and_name(plane.id, plane.name)
        size = len(label) + sum(len(head) + shelves.sizes[shelf] for shelf, head in lines.items())
        yield _header(framing.PLANES, size + shelves.sizes[tables]) + label
        for shelf, head in lines.items():
            yield head
            yield from shelves.read(shelf)
        yield from shelves.read(tables)

    def _tables(self, number: int, plane_stats: Mapping[str, Value]) -> Iterator[bytes]:
        trace, make_entry = self._trace, schema.messages()["Entry"]
        key_ids: Index[str] = Index(lambda key: trace.key(key) + 1 or len(trace.keys) + len(key_ids) + 1)
        key_ids.update((trace.keys[index], index + 1) for index in _indexes(self._used_keys.pop(number, ())))
        for index in _indexes(self._used_names.pop(number, ())):
            name, entry = trace.names[index], make_entry(id=index + 1)
            entry.value.id, entry.value.name = index + 1, name.name.encode()
            if name.display:
                entry.value.display = name.display.encode()
            if name.payload:
                entry.value.payload = name.payload
            stats = {**name.stats, schema.CATEGORY_STAT: name.category} if name.category else name.stats
            entry.value.stats.extend(_stat(key_ids[key], value) for key, value in stats.items())
            yield _sized(framing.EVENT_METADATA, entry.SerializeToString())
        own_stats = [_stat(key_ids[key], value) for key, value in plane_stats.items()]
        for key, id_ in key_ids.items():
            entry = make_entry(id=id_, value={"id": id_, "name": key.encode()})
            yield _sized(framing.STAT_METADATA, entry.SerializeToString())
        for stat in own_stats:
            yield _sized(framing.PLANE_STATS, stat.SerializeToString())


def _indexes(mask: Any) -> Iterable[int]:
    return map(int, np.flatnonzero(mask))


def _check_size(size: int) -> None:
    if size > limits.XPLANE_BYTES:
        raise TraceError(
            Code.LIMIT_EXCEEDED,
            "the XPlane would be over the limit of 2 GiB, past which no viewer reads one",
            "cut a window out of the trace with `profsync convert --start --end`, or convert it to .json.gz",
        )
