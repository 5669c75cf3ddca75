"""Arithmetic on whole columns of events: forests of row numbers, joins, and sets of intervals. -1 is no row."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from profsync.trace.model import Column

NS_PER_MS = 1e6


def ms(nanoseconds: float) -> float:
    return round(float(nanoseconds) / NS_PER_MS, 6)


def places(ordered: Column, value: int) -> Column:
    """Return where a sorted column has a value."""
    return np.arange(*np.searchsorted(ordered, np.array([value, value + 1], ordered.dtype)))


def index_in(ordered: Column, values: Column) -> Column:
    """Return where a sorted column has each value, or -1."""
    place = np.searchsorted(ordered, values)
    return np.where((place < len(ordered)) & (at(ordered, place) == values), place, -1)


def spread(values: Column, most: int) -> Column:
    """Return at most so many of the values, evenly spaced."""
    return values if len(values) <= most else values[np.arange(most) * len(values) // most]


def at(column: Column, rows: Column, missing: int = -1) -> Column:
    """Return `column[rows]`, with `missing` where a row is -1."""
    return np.append(column, np.array(missing, column.dtype))[rows]


def table_of(dtype: np.dtype[Any], **columns: Column | int) -> Column:
    """Return records of a type, given each of its fields."""
    table = np.empty(np.size(next(iter(columns.values()))), dtype)
    for name in dtype.names or ():
        table[name] = columns[name]
    return table


def mask_of(rows: Column, size: int) -> Column:
    mask = np.zeros(size, bool)
    mask[rows] = True
    return mask


def firsts(column: Column) -> Column:
    """Return a mask of the rows that differ from the row before."""
    mask = np.ones(len(column), bool)
    mask[1:] = column[1:] != column[:-1]
    return mask


def distinct(values: Column) -> Column:
    """As np.unique, whose hash table takes many times as long as a sort."""
    ordered = np.sort(values)
    found: Column = ordered[firsts(ordered)]
    return found


def enclosing(lane: Column, end: Column) -> Column:
    """Return each row's innermost enclosing row in its lane. Rows are sorted by lane, start, and then longest first."""
    parent = np.arange(-1, len(lane) - 1, dtype=np.int32)
    parent[firsts(lane)] = -1
    rows = np.flatnonzero((parent[1:] >= 0) & (end[:-1] < end[1:])) + 1
    guess: Column = rows - 1
    while len(rows):
        # What lies between a row and its guess ends sooner than the row does, so each guess can skip to its own.
        parent[rows] = guess = parent.take(guess)
        wrong = np.flatnonzero((guess >= 0) & (end.take(guess) < end.take(rows)))
        rows, guess = rows.take(wrong), guess.take(wrong)
    return parent


def nearest(up: Column, wanted: Column) -> Column:
    """Return, for each row, the first wanted row on the way up from it, starting with itself."""
    found = np.append(np.where(wanted, np.arange(len(up), dtype=np.int32), up), np.int32(-1))
    for _ in range(len(up).bit_length()):  # Bounded, since a damaged trace's links can form a ring.
        further = found[found]
        if np.array_equal(further, found):
            break
        found = further
    found[~np.append(wanted, False)[found]] = -1
    return found[:-1]


def latest_match(keys: Column, times: Column, among_keys: Column, among_times: Column) -> Column:
    """Return, for each key, the position of the latest equal one in `among_keys` that is no later than it."""
    if not len(among_keys):
        return np.full(len(keys), -1)
    known, rank = np.unique(among_keys, return_inverse=True)
    clock = np.sort(among_times)
    stride = len(clock) + 1
    places = rank * stride + np.searchsorted(clock, among_times, "right")
    order = np.argsort(places, kind="stable")
    wanted = np.searchsorted(known, keys) * stride + np.searchsorted(clock, times, "right")
    before = np.searchsorted(places[order], wanted, "right") - 1
    match = order[before]
    return np.where((before >= 0) & (among_keys[match] == keys), match, -1)


def quantiles(group: Column, values: Column, share: float = 0.5) -> tuple[Column, Column]:
    """Return the distinct groups, and a quantile of each one's values: by default the median."""
    order = np.argsort(values)
    # As np.lexsort would, but several times as fast: NumPy sorts narrow integers by radix.
    narrow = group.astype(np.min_scalar_type(group.max(initial=0))) if group.min(initial=0) >= 0 else group
    order = order[np.argsort(narrow[order], kind="stable")]
    group, values = group[order], values[order]
    first = np.flatnonzero(firsts(group))
    place = first + (np.diff(first, append=len(group)) - 1) * share
    return group[first], (values[np.floor(place).astype(int)] + values[np.ceil(place).astype(int)]) / 2


def mostly(part: Any, whole: Any) -> Any:
    """Whether a part is over half of a whole: the one test by which a cause is said to account for something."""
    return 2 * part > whole


def at_least(hits: int, tries: int, chance: float) -> float:
    """Return the binomial distribution's upper tail."""
    ways = (math.lgamma(tries + 1) - math.lgamma(k + 1) - math.lgamma(tries - k + 1) for k in range(hits, tries + 1))
    return sum(
        math.exp(way + k * math.log(chance) + (tries - k) * math.log1p(-chance)) for k, way in enumerate(ways, hits)
    )


@dataclass(frozen=True)
class Cover:
    """The time that some intervals cover, as sorted pieces that do not touch. `before` sums the earlier pieces."""

    start: Column
    end: Column
    before: Column

    @classmethod
    def of(cls, start: Column, end: Column) -> Cover:
        # Which end goes with which start makes no difference to the union. They come in sorted runs, which this uses.
        start, end = np.sort(start, kind="stable"), np.sort(end, kind="stable")
        gaps = np.ones(len(start) + 1, bool)
        gaps[1:-1] = start[1:] > end[:-1]
        start, end = start[gaps[:-1]], end[gaps[1:]]
        return cls(start, end, np.concatenate(([0], np.cumsum(end - start))))

    @classmethod
    def of_rows(cls, table: Column) -> Cover:
        return cls.of(table["start"], table["end"])

    @property
    def total(self) -> int:
        return int(self.before[-1])

    def joined(self, other: Cover, most: int) -> Cover:
        """Return what either covers, with the shortest gaps closed so that about `most` pieces are left at most."""
        both = Cover.of(np.concatenate((self.start, other.start)), np.concatenate((self.end, other.end)))
        if len(both.start) <= most:
            return both
        gaps = both.start[1:] - both.end[:-1]
        kept = gaps > np.partition(gaps, -most)[-most]
        return Cover.of(both.start[np.append(True, kept)], both.end[np.append(kept, True)])

    def within(self, start: Column, end: Column) -> Column:
        """Return how much of each interval is covered."""
        covered: Column = self._until(end) - self._until(start)
        return covered

    def between(self, start: float, end: float) -> float:
        return float(self.within(np.array([start]), np.array([end]))[0])

    def _until(self, time: Column) -> Column:
        if not len(self.start):
            return np.zeros(len(time), np.int64)
        begun = np.searchsorted(self.start, time, "right")
        covered: Column = self.before[begun] - np.where(begun, np.maximum(self.end[begun - 1] - time, 0), 0)
        return covered


def end_to_end(time: Column, group: Column, group_start: Column, group_end: Column) -> Column:
    """Move times onto an axis on which the groups' intervals follow each other, so that no group overlaps another."""
    shift = np.cumsum(group_end - group_start) - group_end
    moved: Column = np.clip(time, group_start[group], group_end[group]) + shift[group]
    return moved


def covered_by_group(group: Column, start: Column, end: Column, group_start: Column, group_end: Column) -> Column:
    """Return how much of each group's own interval its members cover."""
    placed = partial(end_to_end, group_start=group_start, group_end=group_end)
    each = np.arange(len(group_start))
    cover = Cover.of(placed(start, group), placed(end, group))
    return cover.within(placed(group_start, each), placed(group_end, each))
