"""Splits a request's time into ops and waits, and finds what a slow one did differently from the median one."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from profsync.analysis import roles
from profsync.analysis.attribution import Attribution
from profsync.analysis.columns import Cover, ms
from profsync.analysis.results import (
    BATCH_WAIT,
    EXECUTOR,
    IDLE,
    OTHER_WORK,
    SPAN_WAIT,
    Cause,
    Part,
    PartKind,
    SlowRequest,
    TailCause,
)
from profsync.analysis.roles import Role
from profsync.trace.model import Column

# Up to this multiple of the median, a request did nothing differently that is worth naming.
ORDINARY = 1.2
_SLOW = 1.5
_TYPICAL_ROUNDS = 31
_SHORTEST_TAIL = 0.5  # Of the way from the median to p99.

Key = tuple[PartKind, str]


@dataclass(frozen=True)
class Breakdown:
    """One round's time. `waits` holds the stretches in which none of its ops ran, by what it was in meanwhile.

    `crowded` is the share of the IDLE wait in which other rounds' ops ran. It decides only what that wait is called,
    so that one stall is not split into two small causes.
    """

    parts: dict[Key, float]
    running: float
    crowded: float
    waits: dict[str, Cover]


def break_down(attribution: Attribution, round_: int) -> Breakdown:
    events, seats = attribution.events, attribution.seats
    begin, finish = attribution.start[round_], attribution.end[round_]
    places, seated, frames = attribution.work_of(round_), attribution.seats_of(round_), attribution.frames_of(round_)
    rows, spans = attribution.work[places], frames[events.role[frames] == Role.SPAN]
    parts: dict[Key, float] = defaultdict(float)
    labels, inverse = np.unique(events.label[rows], return_inverse=True)
    for label, time in zip(labels.tolist(), np.bincount(inverse, attribution.self_time[places]).tolist(), strict=True):
        parts["op", roles.split_op(events.labels[label])[0]] += time

    # Cut the round wherever anything begins or ends, and then say what each piece was.
    ops, queue = Cover.of(events.start[rows], events.end[rows]), Cover.of(seats.queued[seated], seats.taken[seated])
    edges = ([begin, finish], ops.start, ops.end, queue.start, queue.end, events.start[frames], events.end[frames])
    cuts = np.unique(np.clip(np.concatenate(edges), begin, finish))
    start, end = cuts[:-1], cuts[1:]
    names = {IDLE: 0, BATCH_WAIT: 1, EXECUTOR: 2}
    wait = np.zeros(len(start), np.int32)
    for row in spans[np.argsort(-events.duration(spans), kind="stable")].tolist():  # The innermost last.
        first, last = np.searchsorted(cuts, (events.start[row], events.end[row]))
        wait[first:last] = names.setdefault(SPAN_WAIT + events.labels[events.label[row]], len(names))
    executing = frames[events.role[frames] == Role.EXECUTOR]
    wait[Cover.of(events.start[executing], events.end[executing]).within(start, end) > 0] = names[EXECUTOR]
    wait[queue.within(start, end) > 0] = names[BATCH_WAIT]
    wait[ops.within(start, end) > 0] = -1
    waits = {name: Cover.of(start[wait == code], end[wait == code]) for name, code in names.items()}
    parts.update({("wait", name): cover.total for name, cover in waits.items()})
    crowded = attribution.busy.within(waits[IDLE].start, waits[IDLE].end).sum() / max(waits[IDLE].total, 1)
    return Breakdown(dict(parts), int((end - start)[wait < 0].sum()), crowded, waits)


def _named(key: Key, crowded: float) -> Key:
    return ("wait", OTHER_WORK) if key == ("wait", IDLE) and crowded > 0.5 else key


class Causes:
    """Explains the rounds of an attribution that has some."""

    def __init__(self, attribution: Attribution) -> None:
        self._attribution = attribution
        self.slowest_first = np.argsort(-attribution.latency, kind="stable")
        self.median_round = int(self.slowest_first[attribution.count // 2])
        self._median = float(np.median(attribution.latency))
        # One median request has its own accidents, so take each part's median over the requests around it.
        reach = min(_TYPICAL_ROUNDS, attribution.count // 2) // 2
        middle = self.slowest_first[attribution.count // 2 - reach : attribution.count // 2 + reach + 1]
        typical = [break_down(attribution, round_) for round_ in middle.tolist()]
        keys = {key: None for breakdown in typical for key in breakdown.parts}
        self._usual = {key: statistics.median(each.parts.get(key, 0) for each in typical) for key in keys}
        self._usual_running = statistics.median(each.running for each in typical)
        self._usual_crowded = statistics.median(each.crowded for each in typical)

    def typical(self, most: int) -> tuple[Part, ...]:
        largest = sorted(self._usual.items(), key=lambda item: -item[1])[:most]
        return tuple(Part(*_named(key, self._usual_crowded), ms(time)) for key, time in largest if time)

    def slow_rounds(self) -> Column:
        """Return the rounds that stand out, slowest first."""
        latency = self._attribution.latency
        halfway = self._median + _SHORTEST_TAIL * (np.percentile(latency, 99) - self._median)
        return self.slowest_first[: np.count_nonzero(latency > max(_SLOW * self._median, halfway))]

    def explain(self, round_: int) -> SlowRequest:
        attribution = self._attribution
        breakdown, latency = break_down(attribution, round_), attribution.latency[round_]
        # Ops run side by side, so one can have added no more than the time in which any of them ran.
        more_running = max(breakdown.running - self._usual_running, 0)
        extra = {key: time - self._usual.get(key, 0) for key, time in breakdown.parts.items()}
        added = {key: min(time, more_running) if key[0] == "op" else time for key, time in extra.items()}
        if latency > ORDINARY * self._median:
            key = max(added, key=lambda key: (added[key], extra[key]))
        else:
            key = max(breakdown.parts, key=breakdown.parts.__getitem__)
        kind, name = _named(key, breakdown.crowded)
        behind = None
        if kind == "wait" and name in (BATCH_WAIT, OTHER_WORK):
            behind = self._behind(breakdown.waits[key[1]])
        cause = Cause(kind, name, ms(max(added[key], 0)), ms(breakdown.parts[key]), behind)
        events = attribution.events
        thread = events.trace.tracks[events.track[attribution.rounds.rows[round_]]].name
        times = (ms(breakdown.running), ms(latency - breakdown.running))
        return SlowRequest(ms(latency), ms(attribution.start[round_]), thread, *times, cause)

    def _behind(self, wait: Cover) -> str | None:
        """Return the op that ran during most of a wait, if one did."""
        if not wait.total:
            return None
        events = self._attribution.events
        rows, start, latest_end = self._work_in_time_order
        rows = rows[np.searchsorted(latest_end, wait.start[0]) : np.searchsorted(start, wait.end[-1])]
        if not len(rows):
            return None
        labels, inverse = np.unique(events.label[rows], return_inverse=True)
        label = labels[np.argmax(np.bincount(inverse, wait.within(events.start[rows], events.end[rows])))]
        rows = rows[events.label[rows] == label]
        during = Cover.of(events.start[rows], events.end[rows]).within(wait.start, wait.end).sum()
        return roles.split_op(events.labels[label])[0] if 2 * during > wait.total else None

    @cached_property
    def _work_in_time_order(self) -> tuple[Column, Column, Column]:
        events, work = self._attribution.events, self._attribution.work
        rows = work[np.argsort(events.start[work], kind="stable")]
        return rows, events.start[rows], np.maximum.accumulate(events.end[rows])


def group_by_cause(slow: Sequence[SlowRequest]) -> list[TailCause]:
    """Return the causes of slow requests, first the one that cost the most time."""
    groups: dict[Key, list[SlowRequest]] = defaultdict(list)
    for request in slow:
        groups[request.cause.kind, request.cause.name].append(request)
    ranked = sorted(groups.items(), key=lambda item: -sum(request.cause.extra_ms for request in item[1]))
    causes = []
    for (kind, name), requests in ranked:
        behind, agreeing = Counter(request.cause.behind for request in requests).most_common(1)[0]
        latency = statistics.median_high(request.latency_ms for request in requests)
        extra = statistics.median_high(request.cause.extra_ms for request in requests)
        longest = max(request.latency_ms for request in requests)
        behind = behind if 2 * agreeing > len(requests) else None
        causes.append(TailCause(kind, name, len(requests), latency, longest, extra, behind))
    # Requests that only waited for an op are its victims, however many they are.
    culprits = {cause.behind for cause in causes[:1]}
    return sorted(causes, key=lambda cause: not (cause.kind == "op" and cause.name in culprits))
