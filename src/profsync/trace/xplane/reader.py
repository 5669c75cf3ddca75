"""Reads an XPlane: one walk over its framing for the tables, then its events straight from the file on each pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
from google.protobuf.message import DecodeError

from profsync import limits
from profsync.trace import framing
from profsync.trace.framing import EventRun, Field, Malformed
from profsync.trace.model import (
    FAR_EVENTS,
    LONGEST_NS,
    NO_STATS,
    PS_PER_NS,
    Args,
    ArgType,
    Batch,
    Column,
    Kind,
    Name,
    Plane,
    Process,
    Trace,
    Track,
    Value,
    choose_origin,
)
from profsync.trace.xplane import schema
from profsync.trace.xplane.schema import device_of
from profsync.trace.xplane.wire import Buffer, event_ends

# Remembering where events end speeds up each pass, and costs a byte or two for each, up to this many.
_REMEMBERED_SIZES = 10_000_000
_LATEST_PS = 9e18  # Just short of where an int64 wraps.
_VALUE_TYPES = {tag: type_ for type_, tag in schema.VALUE_TAGS.items()}


class _Lookup:
    """Maps a plane's own metadata ids to indexes into the trace's tables."""

    def __init__(self, indexes: Mapping[int, int], missing: int) -> None:
        self._dense = all(0 <= id_ < 2 * len(indexes) + 1024 for id_ in indexes)
        ids = range(max(indexes, default=0) + 1) if self._dense else sorted(indexes)
        self._ids = np.array(ids, np.int64)
        self._indexes = np.array([*(indexes.get(id_, missing) for id_ in ids), missing], np.int32)

    def __call__(self, ids: Column) -> Column:
        if self._dense:
            return self._indexes.take(np.where(ids < 0, len(self._ids), ids), mode="clip")
        at = np.searchsorted(self._ids, ids)
        return self._indexes.take(np.where(self._ids.take(at, mode="clip") == ids, at, len(self._ids)))


@dataclass(frozen=True)
class _Run:
    start: int
    end: int
    events: int
    sizes: Column | None  # Each event's, if they are remembered.


@dataclass(frozen=True)
class _Line:
    track: int
    timestamp_ns: int
    runs: list[_Run]


@dataclass(frozen=True)
class _PlaneEvents:
    lines: list[_Line]
    names: _Lookup
    keys: _Lookup


def _signed(value: int) -> int:
    return value - 2**64 if value >= 2**63 else value


def _stat_values(stats: Iterable[Any], keys: Mapping[int, str]) -> dict[str, Value]:
    values: dict[str, Value] = {}
    for stat in stats:
        for field, value in stat.ListFields():
            if field.name == "text":
                value = value.decode(errors="replace")
            elif field.name == "unsigned":
                value = schema.Unsigned(value)
            if field.name != "key":
                values[keys.get(stat.key, "")] = keys.get(value, "") if field.name == "ref" else value
    return values


class _Reader:
    def __init__(self, file: BinaryIO, path: Path) -> None:
        self.file, self.path = file, path
        self.planes: list[Plane] = []
        self.tracks: list[Track] = []
        self.names: list[Name] = []
        self.keys: dict[str, int] = {"": 0}
        self.events: list[_PlaneEvents] = []
        self.dropped: Counter[str] = Counter()
        self.rows = 0

    def read(self) -> Trace:
        texts: dict[int, list[str]] = {framing.ERRORS: [], framing.WARNINGS: [], framing.HOSTNAMES: []}
        for field in framing.space_fields(self.file, self.path):
            if field.number == framing.PLANES:
                self._read_plane(field)
            elif field.number in texts:
                texts[field.number].append(framing.text(self.file, field))
        lines = [line for plane in self.events for line in plane.lines]
        counts = [sum(run.events for run in line.runs) for line in lines]
        zero = choose_origin([line.timestamp_ns for line in lines], counts)
        began = next(
            (plane.stats.get(schema.START_TIME_STAT) for plane in self.planes if plane.name == schema.TASK_PLANE), 0
        )
        extras = self._take_extras()
        return Trace(
            self.planes,
            self.tracks,
            self.names,
            list(self.keys),
            partial(self._batches, zero),
            rows=self.rows,
            origin_ns=zero or (began if isinstance(began, int) else 0),
            processes=[Process(*process) for process in extras.processes],
            remarks=tuple(extras.remarks),
            hostnames=tuple(texts[framing.HOSTNAMES]),
            errors=tuple(texts[framing.ERRORS]),
            warnings=tuple(texts[framing.WARNINGS]),
            dropped=self.dropped,
        )

    def _take_extras(self) -> schema.Extras:
        """Move what profsync's writer noted out of the planes' stats, and into the tracks."""
        extras = schema.Extras([("", None)], {}, [])
        for index, plane in enumerate(self.planes):
            stats = dict(plane.stats)
            if isinstance(text := stats.pop(schema.EXTRAS_STAT, None), str):
                self.planes[index] = replace(plane, stats=stats)
                with suppress(msgspec.DecodeError):
                    noted = msgspec.json.decode(text, type=schema.Extras)
                    extras = noted if noted.processes else extras
        for index, track in enumerate(self.tracks):
            process, concurrent = extras.lines.get(self.planes[track.plane].name, {}).get(track.id, (0, False))
            if 0 <= process < len(extras.processes):
                self.tracks[index] = replace(track, process=process, concurrent=concurrent)
        return extras

    def _read_plane(self, plane: Field) -> None:
        name, id_ = "", 0
        lines: list[_Line] = []
        keys: dict[int, str] = {}
        names: list[Field] = []  # These and the stats refer to keys, which can come after them.
        stats: list[Field] = []
        for field in framing.fields(self.file, plane, framing.XPLANE):
            if field.number == framing.ID:
                id_ = _signed(field.value)
            elif field.number == framing.NAME:
                name = framing.text(self.file, field)
            elif field.number == framing.LINES:
                lines += self._read_line(field)
            elif field.number == framing.STAT_METADATA:
                entry = self._parse("Entry", field)
                keys[entry.id] = entry.value.name.decode(errors="replace")
            elif field.number == framing.EVENT_METADATA:
                names.append(field)
            elif field.number == framing.PLANE_STATS and name != schema.SCOPE_PLANE:
                stats.append(field)
        values = _stat_values((self._parse("Stat", stat) for stat in stats), keys)
        verbatim = None if lines else partial(self._blocks, plane)
        self.planes.append(Plane(name, id_, device_of(name), values, verbatim))
        if lines:
            indexes = {id_: self.keys.setdefault(key, len(self.keys)) for id_, key in keys.items()}
            self.events.append(_PlaneEvents(lines, self._read_names(names, keys), _Lookup(indexes, missing=0)))

    def _read_line(self, line: Field) -> list[_Line]:
        """Add the line's track and return the line, unless it has no events."""
        runs: list[_Run] = []
        numbers: dict[int, int] = {}
        texts: dict[int, str] = {}
        for part in framing.line_parts(self.file, line, event_ends):
            if isinstance(part, EventRun):
                runs.append(self._note_run(part))
            elif part.number in (framing.NAME, framing.DISPLAY_NAME):
                texts[part.number] = framing.text(self.file, part)
            else:
                numbers[part.number] = _signed(part.value)
        if not runs:
            return []
        id_ = numbers.get(framing.DISPLAY_ID) or numbers.get(framing.ID, 0)
        self.tracks.append(Track(len(self.planes), id_, texts.get(framing.DISPLAY_NAME) or texts.get(framing.NAME, "")))
        return [_Line(len(self.tracks) - 1, numbers.get(framing.TIMESTAMP_NS, 0), runs)]

    def _note_run(self, run: EventRun) -> _Run:
        self.rows += len(run.ends)
        sizes = None
        if self.rows <= _REMEMBERED_SIZES:
            sizes = np.diff(run.ends, prepend=0)
            sizes = sizes.astype(np.min_scalar_type(sizes.max()))
        return _Run(run.start, run.start + int(run.ends[-1]), len(run.ends), sizes)

    def _read_names(self, entries: Iterable[Field], keys: Mapping[int, str]) -> _Lookup:
        indexes = {}
        for field in entries:
            entry = self._parse("Entry", field)
            metadata, category = entry.value, ""
            stats = _stat_values(metadata.stats, keys)
            if isinstance(stats.get(schema.CATEGORY_STAT), str):
                category = str(stats.pop(schema.CATEGORY_STAT))
            name, display = metadata.name.decode(errors="replace"), metadata.display.decode(errors="replace")
            indexes[entry.id] = len(self.names)
            self.names.append(Name(name, display, category, stats or NO_STATS, metadata.payload))
            if metadata.children:
                self.dropped["links between event names"] += len(metadata.children)
        self.names.append(Name(""))
        return _Lookup(indexes, missing=len(self.names) - 1)

    def _parse(self, message: str, field: Field) -> Any:
        try:
            return schema.messages()[message].FromString(framing.content(self.file, field))
        except DecodeError:
            raise Malformed(f"the metadata at byte {field.value:,} does not parse") from None

    def _blocks(self, field: Field) -> Iterator[bytes]:
        for at in range(field.value, field.end, limits.MIB):
            yield framing.content(self.file, Field(0, at, min(at + limits.MIB, field.end)))

    def _batches(self, zero_ns: int) -> Iterator[Batch]:
        dropped: Counter[str] = Counter()
        for plane in self.events:
            group: list[tuple[_Line, _Run]] = []
            size = 0
            for line in plane.lines:
                if abs(line.timestamp_ns - zero_ns) > LONGEST_NS:
                    dropped[FAR_EVENTS] += sum(run.events for run in line.runs)
                    continue
                for run in line.runs:
                    group.append((line, run))
                    size += run.end - run.start
                    if size >= framing.RUN_BYTES // 2:
                        yield self._decode(plane, group, zero_ns, dropped)
                        group, size = [], 0
            if group:
                yield self._decode(plane, group, zero_ns, dropped)
        self.dropped |= dropped

    def _decode(
        self, plane: _PlaneEvents, group: list[tuple[_Line, _Run]], zero_ns: int, dropped: Counter[str]
    ) -> Batch:
        parts = [(framing.content(self.file, Field(0, run.start, run.end)), run.sizes) for _, run in group]
        data = b"".join(part for part, _ in parts)
        counts = [run.events for _, run in group]
        with framing.diagnosed(self.path):
            sizes = [np.diff(event_ends(part), prepend=0) if known is None else known for part, known in parts]
            ends = np.cumsum(np.concatenate(sizes), dtype=np.int64)
            if len(ends) != sum(counts) or ends[-1] != len(data):
                raise Malformed("it changed while it was being read")
            buffer = Buffer(data)
            _, starts = buffer.varints(np.concatenate(([0], ends[:-1])) + 1)
            columns = {
                tag: np.zeros(len(ends), np.int64) for tag in (schema.ID_TAG, schema.OFFSET_TAG, schema.DURATION_TAG)
            }
            timed = np.ones(len(ends), bool)
            stats = [(ends[:0], ends[:0], ends[:0])]
            for tag, found in buffer.fields(starts, ends):
                if tag in columns:
                    columns[tag][found.message] = found.value
                elif tag == schema.STAT_TAG:
                    stats.append((found.message, found.value, found.end))
                elif tag == schema.OCCURRENCES_TAG:
                    timed[found.message] = False
        if not timed.all():
            dropped["totals that have no start time"] += int((~timed).sum())
        track = np.repeat(np.array([line.track for line, _ in group], np.int32), counts)
        base = np.repeat(np.array([(line.timestamp_ns - zero_ns) * PS_PER_NS for line, _ in group], np.int64), counts)
        offset, duration = columns[schema.OFFSET_TAG], np.maximum(columns[schema.DURATION_TAG], 0)
        rough = np.add(base, offset, dtype=np.float64)
        far = timed & (np.abs(rough) + duration > _LATEST_PS)
        if far.any():
            dropped[FAR_EVENTS] += int(far.sum())
        kinds = [
            Kind.COUNTER if self.tracks[line.track].name == schema.COUNTER_LINE else Kind.SPAN for line, _ in group
        ]
        return Batch(
            track,
            np.repeat(np.array(kinds, np.uint8), counts),
            plane.names(columns[schema.ID_TAG]),
            base + offset,
            duration,
            partial(self._decode_args, buffer, len(ends), stats, plane.keys),
        ).where(timed & ~far)

    def _decode_args(
        self, buffer: Buffer, events: int, stats: list[tuple[Column, Column, Column]], keys: _Lookup
    ) -> Args:
        event, length, stop = (np.concatenate(column) for column in zip(*stats, strict=True))
        key, value, end = (np.zeros(len(event), np.int64) for _ in range(3))
        type_ = np.zeros(len(event), np.uint8)
        with framing.diagnosed(self.path):
            for tag, found in buffer.fields(stop - length, stop):
                stat = found.message
                if tag == schema.ID_TAG:
                    key[stat] = found.value
                elif tag in _VALUE_TYPES:
                    type_[stat], value[stat], end[stat] = _VALUE_TYPES[tag], found.value, found.end
        refs = np.flatnonzero(type_ == ArgType.REF)
        value[refs] = keys(value[refs])
        size = np.zeros(len(event), np.int32)
        sized = np.flatnonzero((type_ == ArgType.TEXT) | (type_ == ArgType.BYTES))
        size[sized] = value[sized]
        value[sized] = end[sized] - value[sized]
        order = np.argsort(stop, kind="stable")
        order = order[type_[order] != 0]
        columns = (keys(key[order]), type_[order], value[order], size[order])
        return Args(events, event[order].astype(np.int32), *columns, buffer.data)


@contextmanager
def open_xplane(path: Path) -> Iterator[Trace]:
    with open(path, "rb") as file:
        with framing.diagnosed(path):
            trace = _Reader(file, path).read()
        yield trace
