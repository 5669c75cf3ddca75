"""Splits each round's time by the vitals into computing, waiting for a core and being blocked.

The readings are sums over the server's threads, so a round gets its share of what they gained around it.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from profsync.analysis.columns import Cover
from profsync.analysis.measure.facts import Facts
from profsync.analysis.measure.timeline import Timeline
from profsync.trace.model import Column
from profsync.vitals import Vital

FULL = 0.8  # Of its cores. A server that uses this much waits for itself, whoever else runs.


class Fault(Enum):
    """Why threads waited for a core."""

    LIMIT = auto()
    NEIGHBOUR = auto()
    THREADS = auto()  # One request keeps far more threads going than there are cores.
    LOAD = auto()  # The server's own requests filled the cores.


@dataclass(frozen=True)
class Contention:
    """Means over some stretches of time, in cores. `others` is what the rest of the node used, if that was read."""

    fault: Fault
    used: float
    waiting: float
    others: float | None
    threads_each: float  # Ready to run, for each open request.


class Cores:
    """Columns are by round. Without the readings, `starved` is 0 and the rest means nothing."""

    def __init__(self, facts: Facts, timeline: Timeline) -> None:
        self._facts, self._timeline = facts, timeline
        self._on_core, self._waiting = facts.readings[Vital.ON_CORE], facts.readings[Vital.WAITING_FOR_CORE]
        self.measured = bool(self._on_core and self._waiting and facts.count)
        self.starved, self.computing, self.used = np.zeros((3, facts.count))  # The last is by all threads, in cores.
        if self.measured:
            self.starved, self.computing, self.used = self._split()
        self.blocked: Column = timeline.latency - self.starved - self.computing
        self.more_starved: Column = np.maximum(self.starved - timeline.usual(self.starved), 0)
        # The extra time that waiting for a core does not explain.
        self.own_extra: Column = timeline.extra - self.more_starved

    def _split(self) -> tuple[Column, Column, Column]:
        timeline = self._timeline
        before, after = self._waiting.around(timeline.start, timeline.end)
        ran, waited = self._on_core.rise(before, after), self._waiting.rise(before, after)
        without_core = waited / np.maximum(waited + ran, 1)  # Of the time in which a thread was ready to run.
        starved = np.minimum(timeline.latency * without_core, waited / (1 + timeline.beside))
        for_others = timeline.beside * timeline.latency * (1 - without_core)
        computing = np.clip(ran - for_others, 0, timeline.latency - starved)
        return starved, computing, ran / np.maximum(after - before, 1)

    @property
    def count(self) -> float | None:
        """How many cores the server can use."""
        server = self._facts.server
        known = [cores for cores in (server.cpus, server.cpu_limit) if cores] if server else []
        return min(known, default=None)

    def contention(self, rounds: Column) -> Contention:
        """Say whose fault it was that these rounds waited."""
        readings, timeline = self._facts.readings, self._timeline
        when = timeline.cover(rounds)
        read = Cover.of(*self._waiting.around(when.start, when.end))
        ran = float(self._on_core.rise(read.start, read.end).sum())
        waited = float(self._waiting.rise(read.start, read.end).sum())
        open_time = max(float(timeline.during(read).sum()), 1)
        length = max(float(timeline.cover(np.arange(self._facts.count)).within(read.start, read.end).sum()), 1)
        used, threads_each = ran / length, (ran + waited) / open_time
        others = None
        if node := readings[Vital.NODE_BUSY]:
            wide = Cover.of(*node.around(when.start, when.end))
            busy = node.rise(wide.start, wide.end) - self._on_core.rise(wide.start, wide.end)
            others = max(float(busy.sum()), 0) / max(wide.total, 1)

        cores = self.count or self._most_used()
        if 2 * self._throttled(read) > min(waited, float(self.starved[rounds].sum())):
            fault = Fault.LIMIT
        elif used < FULL * cores:
            fault = Fault.NEIGHBOUR
        else:
            fault = Fault.THREADS if threads_each > 2 * cores else Fault.LOAD
        return Contention(fault, min(used, cores), waited / length, others, threads_each)

    def _throttled(self, when: Cover) -> float:
        """The count in a receipt is of the whole window, so it stands in only for a series that was not read."""
        server = self._facts.server
        if series := self._facts.readings[Vital.THROTTLED]:
            return float(series.rise(*series.around(when.start, when.end)).sum())
        return server.throttling.throttled_ms * 1e6 if server and server.throttling else 0.0

    def _most_used(self) -> float:
        """Stands in for the number of cores, where that is not stored."""
        busiest = self._facts.readings[Vital.NODE_BUSY] or self._on_core
        return max(float(np.ceil(busiest.rate)), 1)
