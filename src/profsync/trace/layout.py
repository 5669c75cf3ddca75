"""Arranges tracks so that every viewer shows them: distinct ids, the planes that it knows, and spans that nest."""

from __future__ import annotations

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, pairwise

import msgspec
import numpy as np

from profsync.trace.builder import Shelves, open_scratch
from profsync.trace.model import Batch, Column, Kind, Plane, Trace, Value
from profsync.trace.xplane.schema import COUNTER_LINE, EXTRAS_STAT, HOST_PLANE, Extras, is_bookkeeping

# The viewer makes a pid of a plane's id and a 32-bit tid of a line's, and draws those that are equal as one.
_PLANE_IDS, _LINE_IDS = range(500), range(2**32)
_HOST_ID = _PLANE_IDS[-1]

_SPAN = np.dtype([("start", "i8"), ("end", "i8"), ("row", "i8"), ("track", "i8")])
_SORTED_AT_ONCE = 200_000
_SAMPLE_EVERY = 500
_MOST_LEVELS = 2**16 - 1
_FEWEST_FOR_NUMPY = 128


def distinct_ids(wishes: Sequence[int], allowed: range) -> list[int]:
    """The first to wish for an allowed id gets it. Each of the rest gets the next free one."""
    taken = {wish for wish in wishes if wish in allowed}
    unclaimed = set(taken)
    tried: dict[int, int] = {}
    ids = []
    for wish in wishes:
        if wish in unclaimed:
            unclaimed.remove(wish)
            ids.append(wish)
            continue
        wish = wish if wish in allowed else allowed.start
        id_ = tried.get(wish, wish)
        while id_ in taken:
            id_ = allowed.start if id_ + 1 == allowed.stop and len(taken) < len(allowed) else id_ + 1
        tried[wish] = id_
        taken.add(id_)
        ids.append(id_)
    return ids


@dataclass(frozen=True)
class LineLayout:
    shelf: int  # The index of its track. Each plane's line of counters is numbered after all tracks.
    id: int
    name: str


@dataclass(frozen=True)
class PlaneLayout:
    id: int
    name: str
    stats: dict[str, Value]
    lines: list[LineLayout]


@dataclass(frozen=True)
class Layout:
    planes: list[PlaneLayout]
    copied: list[Plane]  # Planes with no events, to be written as they were.
    unknown: int  # How many such planes are left out for their name.


def _target(plane: Plane, has_gpu: bool) -> str:
    if has_gpu and (plane.device or "").startswith("TPU"):  # The viewer shows TPUs only where there is no GPU.
        return f"/device:CUSTOM:{plane.device}"
    return f"/device:{plane.device}" if plane.device else HOST_PLANE


def _wished_id(name: str, sources: list[Plane]) -> int:
    own = [plane.id for plane in sources if plane.name == name and plane.id in _PLANE_IDS]
    ordinal = re.match(r"/device:\w+:(\d{1,3})", name)
    return own[0] if own else int(ordinal[1]) if ordinal else 0


def lay_out(trace: Trace) -> Layout:
    """All host processes share the one host plane, and all that ran on one device share its plane."""
    has_gpu = any((plane.device or "").startswith("GPU") for plane in trace.planes)
    tracks: defaultdict[str, list[int]] = defaultdict(list, {HOST_PLANE: []})
    for index, track in enumerate(trace.tracks):
        tracks[_target(trace.planes[track.plane], has_gpu)].append(index)
    sources: defaultdict[str, list[Plane]] = defaultdict(list)
    copied, unknown = [], 0
    for plane in trace.planes:
        if not plane.verbatim or plane.name in tracks:
            sources[_target(plane, has_gpu)].append(plane)
        elif plane.device or is_bookkeeping(plane.name):
            copied.append(plane)
        else:
            unknown += 1

    names = sorted(tracks, key=lambda name: (name != HOST_PLANE, len(name), name))
    reserved = [plane.id for plane in copied if plane.device]
    wishes = [_HOST_ID, *(_wished_id(name, sources[name]) for name in names[1:])]
    ids = distinct_ids(reserved + wishes, _PLANE_IDS)[len(reserved) :]
    planes = [
        PlaneLayout(
            id_,
            name,
            {key: value for plane in sources[name] for key, value in plane.stats.items()},
            _lines(trace, name, tracks[name], counter_shelf=len(trace.tracks) + number),
        )
        for number, (name, id_) in enumerate(zip(names, ids, strict=True))
    ]
    planes[0].stats.update(_extras(trace, planes))
    return Layout(planes, copied, unknown)


def _extras(trace: Trace, planes: list[PlaneLayout]) -> dict[str, Value]:
    lines: defaultdict[str, dict[int, tuple[int, bool]]] = defaultdict(dict)
    for plane in planes:
        for line in plane.lines[:-1]:
            if (track := trace.tracks[line.shelf]).process or track.concurrent:
                lines[plane.name][line.id] = track.process, track.concurrent
    extras = Extras([(process.name, process.rank) for process in trace.processes], dict(lines), list(trace.remarks))
    return {} if extras == Extras([("", None)], {}, []) else {EXTRAS_STAT: msgspec.json.encode(extras).decode()}


def _lines(trace: Trace, plane_name: str, indexes: list[int], counter_shelf: int) -> list[LineLayout]:
    tracks = [trace.tracks[index] for index in indexes]
    processes = {track.plane: trace.planes[track.plane] for track in tracks}
    namesakes = Counter(process.name for process in processes.values())
    names = []
    for track in tracks:
        process = processes[track.plane]
        if len(processes) == 1 or (process.name == plane_name and namesakes[process.name] == 1):
            names.append(track.name)
        else:
            pid = f" {process.id}" if namesakes[process.name] > 1 else ""
            names.append(f"{process.name}{pid}: {track.name}")
    # The viewer orders lines by id. Where processes share a plane, numbering them afresh keeps each one together.
    order = sorted(range(len(tracks)), key=lambda at: (tracks[at].plane, tracks[at].id, at))
    places = {at: place for place, at in enumerate(order, 1)}
    wishes = [
        track.id % 2**32 if len(processes) == 1 and track.id != -1 else places[at] for at, track in enumerate(tracks)
    ]
    ids = distinct_ids([*wishes, len(tracks) + 1], _LINE_IDS)
    return list(map(LineLayout, [*indexes, counter_shelf], ids, [*names, COUNTER_LINE]))


def untangle(trace: Trace, tracks: Column) -> Trace:
    """Move spans that partly overlap, on the tracks in a mask, to new tracks: viewers drop or overdraw such spans."""
    if not tracks.any():
        return trace
    levels = np.zeros(trace.rows, np.uint16)  # Its pages cost no memory until a span moves.
    widths = _assign_levels(trace, tracks, levels)
    if not widths:
        return trace
    all_tracks = list(trace.tracks)
    before_first = np.zeros(len(all_tracks), np.int32)
    for index, width in sorted(widths.items()):
        track = trace.tracks[index]
        before_first[index] = len(all_tracks) - 1
        all_tracks += [replace(track, name=f"{track.name} (overlap {level})") for level in range(1, width + 1)]

    def batches() -> Iterator[Batch]:
        row = 0
        for batch in trace.batches():
            level = levels[row : row + len(batch)]
            row += len(batch)
            yield replace(batch, track=np.where(level, before_first[batch.track] + level, batch.track))

    return replace(trace, tracks=all_tracks, batches=batches)


def _assign_levels(trace: Trace, tracks: Column, levels: Column) -> dict[int, int]:
    """Fill in each row's level, which is 0 unless it moves, and return how many extra tracks each track needs."""
    stacks: defaultdict[int, _Stack] = defaultdict(_Stack)
    for spans in _by_start(trace, tracks):
        order = np.argsort(spans["track"], kind="stable")
        track, start, end, row = (spans[name].take(order) for name in ("track", "start", "end", "row"))
        for first, last in pairwise([*np.flatnonzero(np.diff(track, prepend=-1)).tolist(), len(track)]):
            for at, level in stacks[int(track[first])].place(start[first:last], end[first:last]):
                levels[row[first + at]] = level
    return {track: len(stack.extra) for track, stack in stacks.items() if stack.extra}


class _Stack:
    """One track's spans, which it is given by start and the longest first."""

    def __init__(self) -> None:
        self.open_ends: list[int] = []
        self.extra: list[tuple[int, int]] = []  # A heap of levels, by when each is free.

    def place(self, start: Column, end: Column) -> Iterator[tuple[int, int]]:
        """Give the position and the level of each span that has to move."""
        ends, heap = self.open_ends, self.extra
        if len(start) >= max(_FEWEST_FOR_NUMPY, len(ends)):
            still_open = np.array([each for each in ends if each > start[0]], np.int64)
            all_ends = np.concatenate((still_open, end))
            if _nest(np.concatenate((np.full_like(still_open, start[0]), start)), all_ends):
                self.open_ends = all_ends[all_ends > start[-1]].tolist()
                return
        for at, begin, finish in zip(count(), start.tolist(), end.tolist()):
            while ends and ends[-1] <= begin:
                ends.pop()
            if not ends or finish <= ends[-1]:
                ends.append(finish)
                continue
            reuse = heap and (heap[0][0] <= begin or len(heap) == _MOST_LEVELS)
            level = heapq.heappop(heap)[1] if reuse else len(heap) + 1
            heapq.heappush(heap, (finish, level))
            yield at, level


def _nest(start: Column, end: Column) -> bool:
    """Spans of some length nest if each closes at the depth at which it opened. Of equal ends, the later goes first."""
    places = np.arange(len(end))
    closing = places[-1] - np.argsort(end[::-1], kind="stable")
    closes = end[closing]
    opened_at = places - np.searchsorted(closes, start, "right")
    return np.array_equal(opened_at[closing], np.searchsorted(start, closes) - places - 1)


def _by_start(trace: Trace, tracks: Column) -> Iterator[Column]:
    """Give the spans by start, and the longest first: a sample sort, with the disk holding all but one bucket."""
    unsorted = -1
    with open_scratch() as scratch:
        shelves = Shelves(scratch)
        samples = [np.zeros(0, np.int64)]
        row = 0
        for batch in trace.batches():
            rows = np.flatnonzero(tracks[batch.track] & (batch.kind == Kind.SPAN) & (batch.duration > 0))
            spans = np.empty(len(rows), _SPAN)
            spans["start"], spans["row"], spans["track"] = batch.start[rows], rows + row, batch.track[rows]
            spans["end"] = spans["start"] + batch.duration[rows]
            shelves.add(unsorted, spans.tobytes())
            samples.append(spans["start"][::_SAMPLE_EVERY].copy())
            row += len(batch)
        step = _SORTED_AT_ONCE // _SAMPLE_EVERY
        bounds = np.sort(np.concatenate(samples))[step::step]
        for block in shelves.read(unsorted):
            spans = np.frombuffer(block, _SPAN)
            spans = spans.take(np.argsort(spans["start"], kind="stable"))
            for bucket, part in enumerate(np.split(spans, np.searchsorted(spans["start"], bounds))):
                shelves.add(bucket, part.tobytes())
        for bucket in range(len(bounds) + 1):
            spans = np.frombuffer(b"".join(shelves.read(bucket)), _SPAN)
            order = _order(spans["start"], spans["end"])
            for at in range(0, len(order), 16384):
                yield spans.take(order[at : at + 16384])


def _order(start: Column, end: Column) -> Column:
    """Sorting by start alone is quick, since a bucket is a few sorted runs, and it leaves few ties to settle."""
    order = np.argsort(start, kind="stable")
    same = np.flatnonzero(np.diff(start[order]) == 0)
    tied = np.zeros(len(order), bool)
    tied[same] = tied[same + 1] = True
    rows = order[tied]
    order[tied] = rows[np.lexsort((-end[rows], start[rows]))]
    return order
