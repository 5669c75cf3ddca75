"""Judges one group against its counterpart in the base. docs/reference/how-it-decides.md has the method."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from profsync.analysis.columns import at_least
from profsync.analysis.compare.layers import LAYER_DRIFT, NOTABLE, Moves, comparable_parts, find_moves
from profsync.analysis.compare.sample import GroupSample
from profsync.analysis.compare.shifts import Shift, logs, shift
from profsync.analysis.measure.breakdown import Key
from profsync.analysis.results import Change, Diagnosis

SAME_WITHIN = 0.1
CROWDED = 0.1  # From this crowding on, the median tells of the machine as well as of the server.
_MACHINE_DRIFT = math.log(1.3)  # The most that a machine's speed is believed to move between two captures.
_BEYOND_NOISE = math.log(1.4)  # The medians of two healthy captures on one machine seldom differ by more.
_DOUBLED = math.log(2)
_TAIL_BY_CHANCE = 0.05
_MACHINES_FAULT = ("paused", "saturated", "queued", "cpu_starved")


@dataclass(frozen=True)
class Machines:
    """The crowding of each side, or None without vitals. Between hosts, a slower machine `counts` as a change too."""

    base: float | None
    new: float | None
    counts: bool = False

    @property
    def unseen(self) -> bool:
        return not self.counts and (self.base is None or self.new is None)

    @property
    def crowded(self) -> bool:
        return not self.counts and max(self.base or 0, self.new or 0) >= CROWDED

    @property
    def slowdown(self) -> float:
        """The logarithm of what crowding did to the new side, against the base."""
        return math.log1p(self.new or 0) - math.log1p(self.base or 0) if self.crowded else 0


@dataclass(frozen=True)
class Judgement:
    """`slower_by` is as measured.

    `rise` is what the gate judges: that less what the vitals show to be the machine's, or what the changed layers add.
    """

    change: Change
    percentile: Literal["p50", "p99"]
    slower_by: float
    low: float
    high: float
    rise: float
    moves: Moves
    tail: Diagnosis | None = None


def judge(base: GroupSample, new: GroupSample, machines: Machines) -> Judgement:
    found = _by_median(base, new, machines)
    tail_rise = _rise(base, new, 99)
    if tail_rise > max(1, 3 * found.rise) and (tail := _new_tail(base, new, machines.counts)):
        return _by_tail(found, "slower", tail, tail_rise)
    tail_fell = _rise(new, base, 99) > max(1, 3 * _rise(new, base, 50))
    if found.change != "slower" and tail_fell and (tail := _new_tail(new, base, False)):
        return _by_tail(found, "faster", tail, tail_rise)
    return found


def _by_median(base: GroupSample, new: GroupSample, machines: Machines) -> Judgement:
    measured = _rise(base, new, 50)
    median = shift(base.median_rounds, new.median_rounds)
    median = median.less(median.size - math.log1p(measured))  # Centred on the median of all rounds.
    moves = find_moves(base, new, machines.slowdown)
    work = moves.work or shift(base.fastest_rounds, new.fastest_rounds)

    own = _without_the_machine(median, work, machines)
    all_over = _moved_all_over(own, work, _drift(base, new, machines), machines)

    rise = math.expm1(own.size)
    in_layers = abs(moves.share) >= NOTABLE and not (all_over and moves.share * rise < 0)
    if in_layers:  # A machine that was faster that day must not hide them, nor a slower one.
        rise = max(rise, moves.share) if moves.share > 0 else min(rise, moves.share)
    elif all_over:
        moves = replace(moves, parts=list(dict.fromkeys([*moves.parts, *_holding_most_of_the_change(base, new)])))

    change: Change = "unclear"
    bound = math.log1p(SAME_WITHIN)
    if all_over or in_layers:
        change = "slower" if rise > 0 else "faster"
    elif abs(measured) <= SAME_WITHIN and (median.within(bound) or work.within(bound)):
        change = "same"
    return Judgement(change, "p50", measured, math.expm1(median.low), math.expm1(median.high), rise, moves)


def _moved_all_over(median: Shift, work: Shift, drift: float, machines: Machines) -> bool:
    """The median and the ops' fastest runs are two witnesses of a change. Only a large one needs no second."""
    needs_no_second = _DOUBLED if machines.unseen else _BEYOND_NOISE
    if median.beyond(drift if machines.counts else needs_no_second):
        return True
    direction = median.beyond(0) or work.beyond(0)
    return bool(min(direction * median.size, direction * work.size) > drift)


def _without_the_machine(median: Shift, work: Shift, machines: Machines) -> Shift:
    """Crowding also lengthens queues, which it does not measure. So it takes the fastest runs to confirm a change.

    But a median that doubled, even with crowding taken out twice, is believed: a server can wait with the same ops.
    """
    if not machines.crowded:
        return median
    net = median.less(machines.slowdown)
    if median.less(2 * max(machines.slowdown, 0)).beyond(_DOUBLED) > 0:
        return net
    if net.size * work.size <= 0:
        return work.less(work.size)
    return min(net, work, key=lambda moved: abs(float(moved.size)))


def _drift(base: GroupSample, new: GroupSample, machines: Machines) -> float:
    """A machine that held steady through both captures is not believed to have moved far between them."""
    if machines.counts:
        return LAYER_DRIFT
    wander = max(float(np.ptp(logs(side.fastest_rounds))) for side in (base, new))
    return min(LAYER_DRIFT + wander, _MACHINE_DRIFT)


def _holding_most_of_the_change(base: GroupSample, new: GroupSample) -> Sequence[Key]:
    """Return the parts that moved far more than the median round did, and that make up half of its change."""
    parts = comparable_parts(base, new)
    before, after = (side.over(parts, side.usual) for side in (base, new))
    old, now = (np.median(side.latency) for side in (base, new))
    large = (after - before) * (now - old) > (now - old) ** 2 / 2
    outpaced = abs(logs(after) - logs(before)) > abs(logs(now) - logs(old)) + LAYER_DRIFT
    return [parts[index] for index in np.flatnonzero(large & outpaced)]


def _rise(base: GroupSample, new: GroupSample, percentile: int) -> float:
    before, after = (max(float(np.percentile(side.latency, percentile)), 1) for side in (base, new))
    return after / before - 1


def _by_tail(found: Judgement, change: Change, tail: Diagnosis, rise: float) -> Judgement:
    moves = found.moves
    if tail.code == "slow_op" and tail.subject:
        moves = replace(moves, parts=[*moves.parts, ("op", tail.subject)])
    return replace(found, change=change, percentile="p99", slower_by=rise, rise=rise, tail=tail, moves=moves)


def _new_tail(base: GroupSample, new: GroupSample, machine_counts: bool) -> Diagnosis | None:
    """Return a firm diagnosis that hits more of the new rounds than chance would, given how many of the base's."""
    share = len(new.latency) / (len(new.latency) + len(base.latency))
    for found in new.diagnoses:
        if found.confidence == "high" and (machine_counts or found.code not in _MACHINES_FAULT):
            hits, earlier = _hits(new, found), _hits(base, found)
            if at_least(hits, hits + earlier, share) < _TAIL_BY_CHANCE:
                return found
    return None


def _hits(side: GroupSample, like: Diagnosis) -> int:
    return sum(found.count for found in side.diagnoses if (found.code, found.subject) == (like.code, like.subject))
