"""A model of the batch scheduler, fitted to a trace, under which its arrivals can be replayed with other settings."""

from __future__ import annotations

import bisect
import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from profsync.analysis.columns import NS_PER_MS
from profsync.analysis.measure.facts import Facts
from profsync.trace.model import Column

FEWEST_BATCHES = 3
_MOST_TASKS = 5000
_PROMPTLY = 0.3 * NS_PER_MS  # A full batch starts this soon after its last request, or after its thread is free.


@dataclass(frozen=True)
class Scheduler:
    """TensorFlow's scheduler: a batch is ready when full or `timeout` after its first task, and grows until taken."""

    timeout: float
    largest: int
    allowed: Sequence[int]
    threads: int
    took: Mapping[int, float]  # How long a batch takes, by its rows with the padding, from the smallest.
    per_row: float  # What a row more or less makes, beyond those.

    def time(self, rows: int) -> float:
        sizes = list(self.took)
        nearest = min(max(rows, sizes[0]), sizes[-1])
        return float(np.interp(rows, sizes, list(self.took.values()))) + self.per_row * (rows - nearest)

    def padded(self, rows: int) -> int:
        return next((size for size in self.allowed if size >= rows), rows)

    def replay(self, arrivals: list[int], sizes: list[int]) -> Column:
        """Return each task's time from its arrival to the end of its batch."""
        rows, free, ends = np.cumsum([0, *sizes]).tolist(), [-math.inf] * self.threads, list[float]()
        time_of = cache(self.time)
        while (first := len(ends)) < len(arrivals):
            fits = max(bisect.bisect_right(rows, rows[first] + self.largest) - 1, first + 1)
            closer = fits - 1 if rows[fits] - rows[first] >= self.largest else fits
            full = arrivals[closer] if closer < len(arrivals) else math.inf
            start = max(min(arrivals[first] + self.timeout, full), heapq.heappop(free))
            last = min(bisect.bisect_right(arrivals, start), fits)
            end = start + time_of(self.padded(rows[last] - rows[first]))
            heapq.heappush(free, end)
            ends += [end] * (last - first)
        times: Column = np.array(ends) - arrivals
        return times


class Queue:
    """One group's batches, and the scheduler that would have made them."""

    def __init__(self, facts: Facts, tasks: Column) -> None:
        self.tasks = tasks[np.argsort(tasks["queued"], kind="stable")][:_MOST_TASKS]
        self.rounds = np.unique(self.tasks["round"])
        self.latency = facts.latency[self.rounds]
        numbers, batch = np.unique(self.tasks["batch"], return_inverse=True)
        self.batches = batches = facts.batches[numbers]
        self.batch_of_task = batch
        self._task_time = batches["end"][batch] - self.tasks["queued"]
        self.sizes = np.maximum(self.tasks["size"], 1)
        self.rows = np.where(batches["size"] > 0, batches["size"], np.bincount(batch, self.sizes)).astype(int)
        self.padded = np.maximum(batches["padded"], self.rows)

        first, last = batches["start"].copy(), np.full(len(batches), np.iinfo(np.int64).min)
        np.minimum.at(first, batch, self.tasks["queued"])
        np.maximum.at(last, batch, self.tasks["queued"])
        ends = np.sort(facts.batches["end"])
        ended = np.searchsorted(ends, batches["start"], "right")
        thread_freed = (ended > 0) & (batches["start"] - ends[ended - 1] < _PROMPTLY)
        self.timed_out = ~thread_freed & (batches["start"] - last > _PROMPTLY)
        self.first_wait = batches["start"] - first
        self.threads = len(np.unique(facts.batches["track"]))
        extent = max(int(facts.batches["end"].max() - facts.batches["start"].min()), 1)
        self.busy = float((facts.batches["end"] - facts.batches["start"]).sum()) / extent / self.threads
        ranked = np.sort(self.padded)
        self.varied = bool(ranked[-FEWEST_BATCHES] >= 2 * ranked[0])  # Which tells how time grows with rows.
        self.scheduler = self._fitted()

    def _fitted(self) -> Scheduler:
        took, sizes = self.batches["end"] - self.batches["start"], np.unique(self.padded)
        middle = np.array([np.median(took[self.padded == size]) for size in sizes])
        counts = np.array([np.count_nonzero(self.padded == size) for size in sizes])
        per_row = float(np.polyfit(sizes, middle, 1, w=np.sqrt(counts))[0]) if self.varied else 0.0
        known = counts >= min(FEWEST_BATCHES, counts.max())
        times = dict(zip(sizes[known].tolist(), middle[known].tolist(), strict=True))
        per_row = min(max(per_row, 0), middle[known][0] / sizes[known][0])
        timeout = float(np.percentile(self.first_wait[self.timed_out], 25)) if self.timed_out.any() else 0.0
        allowed = sizes.tolist() if (self.padded > self.rows).any() else []
        # A batch that waited for the timeout was not full, so the limit can be above any size seen.
        largest = int(sizes[-1]) * (2 if self.rows[self.timed_out].max(initial=0) >= sizes[-1] else 1)
        # With no timeout, the few batches whose thread woke late look as if they had waited for one.
        guesses = (Scheduler(each, largest, allowed, self.threads, times, per_row) for each in (timeout, 0.0))
        return min(guesses, key=self._misfit)

    def _replayed(self, scheduler: Scheduler) -> Column:
        return scheduler.replay(self.tasks["queued"].tolist(), self.sizes.tolist())

    def _misfit(self, scheduler: Scheduler) -> float:
        return float(np.median(np.abs(self._replayed(scheduler) - self._task_time)))

    def predict(self, scheduler: Scheduler) -> tuple[float, float]:
        """Return the median and mean latency under some settings. The time around a request's batches stays."""
        place = np.searchsorted(self.rounds, self.tasks["round"])
        seen, replayed = np.zeros((2, len(self.rounds)))
        np.maximum.at(seen, place, self._task_time)
        np.maximum.at(replayed, place, self._replayed(scheduler))
        latency = replayed + np.maximum(self.latency - seen, 0)
        return float(np.median(latency)), float(np.mean(latency))


def queues_of(facts: Facts) -> list[Queue]:
    """Return a queue for each group that has enough batches to tell."""
    group = facts.group[facts.tasks["round"]]
    by_group = (facts.tasks[group == number] for number in np.unique(group))
    return [Queue(facts, tasks) for tasks in by_group if len(np.unique(tasks["batch"])) >= FEWEST_BATCHES]
