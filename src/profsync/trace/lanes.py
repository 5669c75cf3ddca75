"""Moves spans that partly overlap on one track to tracks beside it, since viewers drop or overdraw such spans."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, pairwise

import numpy as np

from profsync.trace.model import Batch, Column, Kind, Trace
from profsync.trace.scratch import Shelves, open_scratch

_SPAN = np.dtype([("start", "i8"), ("end", "i8"), ("row", "i8"), ("track", "i8")])
_SORTED_AT_ONCE = 200_000
_SAMPLE_EVERY = 500
_MOST_LANES = 2**16 - 1
_FEWEST_FOR_NUMPY = 128


def untangle(trace: Trace, tracks: Column) -> Trace:
    """Return a trace in which the spans nest on each of the tracks in a mask."""
    if not tracks.any():
        return trace
    lanes = np.zeros(trace.rows, np.uint16)  # Its pages cost no memory until a span moves.
    widths = _assign_lanes(trace, tracks, lanes)
    if not widths:
        return trace
    all_tracks = list(trace.tracks)
    before_first = np.zeros(len(all_tracks), np.int32)
    for index, width in sorted(widths.items()):
        track = trace.tracks[index]
        before_first[index] = len(all_tracks) - 1
        all_tracks += [replace(track, name=f"{track.name} (overlap {lane})") for lane in range(1, width + 1)]

    def batches() -> Iterator[Batch]:
        row = 0
        for batch in trace.batches():
            lane = lanes[row : row + len(batch)]
            row += len(batch)
            yield replace(batch, track=np.where(lane, before_first[batch.track] + lane, batch.track))

    return replace(trace, tracks=all_tracks, batches=batches)


def _assign_lanes(trace: Trace, tracks: Column, lanes: Column) -> dict[int, int]:
    """Fill in each row's lane, and return how many extra lanes each track needs."""
    stacks: defaultdict[int, _Stack] = defaultdict(_Stack)
    for spans in _by_start(trace, tracks):
        order = np.argsort(spans["track"], kind="stable")
        track, start, end, row = (spans[name].take(order) for name in ("track", "start", "end", "row"))
        for first, last in pairwise([*np.flatnonzero(np.diff(track, prepend=-1)).tolist(), len(track)]):
            for at, lane in stacks[int(track[first])].place(start[first:last], end[first:last]):
                lanes[row[first + at]] = lane
    return {track: len(stack.extra) for track, stack in stacks.items() if stack.extra}


class _Stack:
    """One track's spans, which it is given by start and the longest first."""

    def __init__(self) -> None:
        self.open_ends: list[int] = []
        self.extra: list[tuple[int, int]] = []  # A heap of lanes, by when each is free.

    def place(self, start: Column, end: Column) -> Iterator[tuple[int, int]]:
        """Give the position and the lane of each span that has to move."""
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
            reuse = heap and (heap[0][0] <= begin or len(heap) == _MOST_LANES)
            lane = heapq.heappop(heap)[1] if reuse else len(heap) + 1
            heapq.heappush(heap, (finish, lane))
            yield at, lane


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
