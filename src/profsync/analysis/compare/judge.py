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
from profsync.analysis.compare.shifts import logs, shift
from profsync.analysis.compare.whole import Machines, judge_whole
from profsync.analysis.measure.breakdown import Key
from profsync.analysis.results import Change, Diagnosis

SAME_WITHIN = 0.1
_TAIL_BY_CHANCE = 0.05
_MACHINES_FAULT = ("paused", "saturated", "queued", "cpu_starved")

RiseOf = Literal["all rounds", "the faster half", "the layers"]


@dataclass(frozen=True)
class Judgement:
    """`slower_by` is as measured.

    `rise` is what the gate judges, less what the vitals show to be the machine's. `rise_of` says what it is that of.
    """

    change: Change
    percentile: Literal["p50", "p99"]
    slower_by: float
    low: float
    high: float
    rise: float
    moves: Moves
    rise_of: RiseOf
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
    whole = judge_whole(base, new, median, machines)

    rise = whole.rise
    rise_of: RiseOf = "the faster half" if whole.only_when_calm else "all rounds"
    in_layers = abs(moves.share) >= NOTABLE and not (whole.moved and moves.share * rise < 0)
    if in_layers and moves.share * (moves.share - rise) > 0:  # A machine of another speed must not hide them.
        rise, rise_of = moves.share, "the layers"
    if whole.moved and not in_layers:
        moves = replace(moves, parts=list(dict.fromkeys([*moves.parts, *_holding_most_of_the_change(base, new)])))

    change: Change = "unclear"
    bound = math.log1p(SAME_WITHIN)
    if whole.moved or in_layers:
        change = "slower" if rise > 0 else "faster"
    elif max(abs(measured), abs(rise)) <= SAME_WITHIN and (median.within(bound) or whole.work.within(bound)):
        change = "same"
    return Judgement(change, "p50", measured, math.expm1(median.low), math.expm1(median.high), rise, moves, rise_of)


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
