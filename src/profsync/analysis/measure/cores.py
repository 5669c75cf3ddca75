"""Splits each round's time by the vitals into computing, waiting for a core and being blocked.

The readings are sums over the server's threads, some tens of milliseconds apart, so a round gets its share of what
they gained around it. Much of that waiting delays no one: a helper thread wakes, queues for a core, and finds nothing
to do. So a short wait counts only as far as the round was slower than its group's fastest.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from profsync.analysis.columns import NS_PER_MS, Cover, mostly
from profsync.analysis.measure.facts import Facts
from profsync.analysis.measure.timeline import FASTEST, Timeline
from profsync.trace.model import Column
from profsync.vitals import Vital

FULL = 0.8  # Of its cores. A server that uses this much waits for itself, whoever else runs.
RESOLUTION = 8 * NS_PER_MS  # The readings cannot tell which round a shorter wait fell on.
_TICK = 10 * NS_PER_MS  # The node's counts rise by this much, so one such step can have been long in the making.
_TOO_MANY_THREADS = 3  # Ready to run for one request, for each core.


class Fault(Enum):
    """Why threads waited for a core."""

    LIMIT = auto()
    NEIGHBOUR = auto()
    THREADS = auto()  # The server has more threads going than cores, and more than its requests explain.
    LOAD = auto()  # Its requests filled the cores.
    NONE = auto()  # Cores were free. The scheduler only put two threads on one.


@dataclass(frozen=True)
class Contention:
    """Means over some stretches of time, in cores. `others` is what the rest of the node used, if that was read."""

    fault: Fault
    used: float
    waiting: float
    others: float | None
    in_flight: float


class Cores:
    """Columns are by round. Without the readings they are 0, but for `own_extra`.

    `starved` is the best estimate of a round's wait for a core, and `most_starved` all that it can have been.
    `more_starved` is the part that came of more contention than usual, and `own_extra` the rest of its extra time.
    `stolen` is the part of `starved` that a hypervisor took. It needs only the node's readings.
    """

    def __init__(self, facts: Facts, timeline: Timeline) -> None:
        self._facts, self._timeline = facts, timeline
        self._on_core, self._waiting = facts.readings[Vital.ON_CORE], facts.readings[Vital.WAITING_FOR_CORE]
        self.measured = bool(self._on_core and self._waiting and facts.count)
        self.starved, self.most_starved, self.more_starved, self.computing, self.blocked = np.zeros((5, facts.count))
        # A round that sleeps loses nothing to a hypervisor, so it has lost no more than it lags the fastest ones.
        self._active = timeline.latency - timeline.batch_wait
        self._lag = np.maximum(self._active - timeline.usual(self._active, FASTEST), 0)
        self.stolen: Column = np.minimum(self._active * self.stolen_share(timeline.start, timeline.end), self._lag)
        if self.measured:
            self._split()
        more_stolen = np.clip(self.stolen - timeline.usual(self.stolen), 0, np.maximum(timeline.extra, 0))
        self.own_extra: Column = timeline.extra - np.maximum(self.more_starved, more_stolen)

    def _split(self) -> None:
        timeline, latency, active = self._timeline, self._timeline.latency, self._active
        before, after = self._waiting.around(timeline.start, timeline.end)
        ran, waited = np.maximum(self._on_core.rise(before, after), 1), np.maximum(self._waiting.rise(before, after), 1)
        its_share = latency / np.maximum(timeline.open_time(before, after), np.maximum(latency, 1))
        without_core = waited / (waited + ran)
        read = np.minimum(active * without_core, waited * its_share)

        behind_others = timeline.beside * latency * (1 - without_core)
        slower = self._lag - behind_others
        beyond_helpers = active * (1 - ran / waited)  # Each thread that runs can wake one that waits in vain.
        felt = np.clip(np.maximum(np.minimum(slower, beyond_helpers), read - RESOLUTION), 0, read)
        self.most_starved = np.where(self._on_a_busy_node(), read, felt)

        unusual = read * np.maximum(1 - np.median(waited / ran) * ran / waited, 0)
        felt_share = timeline.usual(self.most_starved) / np.maximum(timeline.usual(read), 1)
        queued = np.minimum(unusual + (read - unusual) * felt_share, self.most_starved)
        self.starved = np.minimum(queued + self.stolen, active)
        self.more_starved = np.where(unusual > RESOLUTION, np.clip(timeline.extra, 0, unusual), 0)
        self.computing = np.minimum(ran * its_share, active - self.starved)
        self.blocked = latency - self.starved - self.computing

    def stolen_share(self, start: Column, end: Column) -> Column:
        """Return the share of the node's CPU time that a hypervisor gave to other machines, around each interval."""
        stolen, busy = self._facts.readings[Vital.NODE_STOLEN], self._facts.readings[Vital.NODE_BUSY]
        if not (stolen and busy):
            return np.zeros(len(start))
        before, after = stolen.around(start, end)
        taken = np.maximum(stolen.rise(before, after) - _TICK, 0)
        share: Column = taken / np.maximum(taken + busy.rise(before, after), _TICK)
        return share

    def _on_a_busy_node(self) -> Column:
        """Return a mask of the rounds around which other processes had most of the node's cores."""
        node, server = self._facts.readings[Vital.NODE_BUSY], self._facts.server
        if not node:
            return np.zeros(self._facts.count, bool)
        before, after = node.around(self._timeline.start, self._timeline.end)
        others = node.rise(before, after) - self._on_core.rise(before, after)
        cpus = (server and server.node_cpus) or self._cpus
        busy: Column = mostly(others, cpus * (after - before))
        return busy

    @property
    def count(self) -> float | None:
        """How many cores the server can use."""
        server = self._facts.server
        known = [cores for cores in (server.cpus, server.cpu_limit) if cores] if server else []
        return min(known, default=None)

    @property
    def are_full(self) -> bool:
        """Whether the server itself used nearly all of its cores, over the whole window."""
        return bool(self._on_core and self.count and self._on_core.rate >= FULL * self.count)

    def were_blocked(self, rounds: Column, added: Column) -> bool:
        """Whether some rounds spent most of the time that was added to them off a core, and not waiting for one."""
        return self.measured and bool(mostly(np.minimum(self.blocked[rounds], added).sum(), added.sum()))

    def contention(self, when: Cover) -> Contention:
        """Say whose fault any waiting was in some stretches of time."""
        read = Cover.of(*self._waiting.around(when.start, when.end))
        length = max(read.total, 1)
        used, waiting = (
            float(curve.rise(read.start, read.end).sum()) / length for curve in (self._on_core, self._waiting)
        )
        in_flight = float(self._timeline.during(read).sum()) / length
        others = None
        if node := self._facts.readings[Vital.NODE_BUSY]:
            others = max(float(node.rise(read.start, read.end).sum()) / length - used, 0)

        cores = self.count or self._cpus
        if mostly(self._throttled(read), min(waiting, in_flight) * length):
            fault = Fault.LIMIT
        elif used >= FULL * cores:
            fault = Fault.THREADS if used + waiting > cores * max(in_flight, 1) else Fault.LOAD
        elif used + waiting > _TOO_MANY_THREADS * cores * max(in_flight, used / cores):
            fault = Fault.THREADS
        else:
            fault = Fault.NEIGHBOUR if others is None or mostly(others, self._cpus) else Fault.NONE
        return Contention(fault, min(used, cores), waiting, others, in_flight)

    def _throttled(self, when: Cover) -> float:
        """The count in a receipt is of the whole window, so it stands in only for a series that was not read."""
        server = self._facts.server
        if series := self._facts.readings[Vital.THROTTLED]:
            return float(series.rise(*series.around(when.start, when.end)).sum())
        return server.throttling.throttled_ms * NS_PER_MS if server and server.throttling else 0.0

    @property
    def _cpus(self) -> float:
        """How many the server may run on. Where that is not stored, the most that were used stands in."""
        if self._facts.server and self._facts.server.cpus:
            return self._facts.server.cpus
        busiest = self._facts.readings[Vital.NODE_BUSY] or self._on_core
        return max(float(np.ceil(busiest.rate)), 1)
