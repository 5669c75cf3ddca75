"""When each round ran, how far it was from its group's median, and what it shared the machine with."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from profsync.analysis.columns import Cover
from profsync.analysis.measure.facts import Facts
from profsync.trace.model import Column

SLOW = 1.5  # Times the median of its group.
DOUBLED = 1.8  # Nearly twice, since a part of any round does not grow.
FASTEST = 10  # The percentile of a group that stands for a round that nothing held up.
_NEIGHBOURS = 4  # On each side in time.


class Timeline:
    """Columns are by round."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self.start, self.end = facts.rounds["start"].copy(), facts.rounds["end"].copy()
        self.latency = facts.latency
        self.median = self.usual(facts.latency)
        self.extra: Column = self.latency - self.median
        self.is_slow: Column = self.latency > SLOW * self.median
        slow = np.flatnonzero(self.is_slow)
        self.slow = slow[np.argsort(-self.extra[slow], kind="stable")]  # The most extra time first.

    def usual(self, values: Column, percentile: float = 50) -> Column:
        """Return, for each round, the median of these values over its group, or another percentile."""
        by_group = np.array([np.percentile(values[group.members], percentile) for group in self._facts.groups], float)
        usual: Column = by_group[self._facts.group]
        return usual

    def around(self, values: Column) -> Column:
        """Return, for each round, the median of these values over it and its neighbours in time."""
        padded = np.pad(values, _NEIGHBOURS, mode="symmetric")
        medians: Column = np.median(sliding_window_view(padded, 2 * _NEIGHBOURS + 1), axis=1)
        return medians

    def open_time(self, start: Column, end: Column) -> Column:
        """Return the time for which rounds were open in each interval, summed over the rounds."""
        return _summed(self.start, self.end, np.ones(len(self.start)), start, end)

    def cover(self, rounds: Column) -> Cover:
        return Cover.of(self.start[rounds], self.end[rounds])

    def during(self, cover: Cover) -> Column:
        """Return how much of each round lies in some stretches of time."""
        return cover.within(self.start, self.end)

    def open_during(self, start: float, end: float) -> Column:
        return np.flatnonzero((self.start < end) & (self.end > start))

    @cached_property
    def extent(self) -> int:
        return max(int(self.end.max() - self.start[0]), 1)

    @cached_property
    def rate(self) -> float:
        """Arrivals in a nanosecond."""
        return (len(self.start) - 1) / max(int(self.start[-1] - self.start[0]), 1)

    @cached_property
    def most_in_flight(self) -> int:
        ended = np.searchsorted(np.sort(self.end), self.start, "right")
        return int((np.arange(1, len(self.start) + 1) - ended).max(initial=1))

    @cached_property
    def period(self) -> Column:
        """A request's latency. A step can be held up before it begins too, so it counts from the last one's end."""
        if self._facts.unit != "step":
            return self.latency
        period: Column = self.end - np.minimum(self.start, np.append(self.start[:1], self.end[:-1]))
        return period

    @cached_property
    def batch_wait(self) -> Column:
        """How long each round queued for its first batch."""
        tasks, longest = self._facts.tasks, np.iinfo(np.int64).max
        waits = np.full(len(self.start), longest)
        np.minimum.at(waits, tasks["round"], tasks["taken"] - tasks["queued"])
        return np.where(waits == longest, 0, np.clip(waits, 0, self.latency))

    @cached_property
    def batch_rows(self) -> Column:
        """The rows that each round's batches computed, with the padding, or 0."""
        tasks, batches = self._facts.tasks, self._facts.batches
        rows = np.maximum(np.maximum(batches["size"], batches["padded"]), 0)
        return np.bincount(tasks["round"], rows[tasks["batch"]], len(self.start))

    @cached_property
    def beside(self) -> Column:
        """How many others were running ops during each round, on average."""
        facts = self._facts
        if not facts.count:
            return np.zeros(0)
        start, end, running = (
            np.append(facts.rounds[name], facts.batches[name]) for name in ("start", "end", "running")
        )
        during = _summed(start, end, running / np.maximum(end - start, 1), self.start, self.end)
        beside: Column = np.maximum(during - facts.running, 0) / np.maximum(self.latency, 1)
        return beside

    @cached_property
    def usual_beside(self) -> Column:
        return self.usual(self.beside)

    @cached_property
    def usual_batch_rows(self) -> Column:
        return self.usual(self.batch_rows)

    @cached_property
    def neighbours_grew(self) -> Column:
        """How many times their usual time in ops the rounds just before and after each one took."""
        return self.around(self._facts.running / np.maximum(self.usual_running, 1))

    @cached_property
    def usual_running(self) -> Column:
        return self.usual(self._facts.running)


def _summed(start: Column, end: Column, weight: Column, since: Column, until: Column) -> Column:
    """Return the weighted time that some intervals spend between each `since` and its `until`."""
    edges = np.append(start, end)
    order = np.argsort(edges, kind="stable")
    level = np.cumsum(np.append(weight, -weight)[order])
    so_far = np.append(0, np.cumsum(level[:-1] * np.diff(edges[order])))
    summed: Column = np.interp(until, edges[order], so_far) - np.interp(since, edges[order], so_far)
    return summed
