"""Tells whether a model moved all over, or only its machine did. docs/reference/how-it-decides.md has the method."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import mean

import numpy as np

from profsync.analysis.compare.conditions import Conditions
from profsync.analysis.compare.layers import LAYER_DRIFT, NOTABLE, comparable_parts
from profsync.analysis.compare.sample import STRETCHES, GroupSample, loop_change
from profsync.analysis.compare.shifts import Shift, logs, shift
from profsync.trace.model import Column

CROWDED = 0.1  # If a side was held up by this much, the median tells of the machine as well as of the server.
# The most that a machine is believed to move between two captures, with its cores' speed taken out and without.
_DRIFT_AT_EQUAL_SPEED, _DRIFT = math.log(1.25), math.log(1.35)
_BEYOND_NOISE = math.log(1.4)  # The medians of two healthy captures on one machine seldom differ by more.
_DOUBLED = math.log(2)


@dataclass(frozen=True)
class Machines:
    """What each side was recorded under. Between hosts, a slower machine `counts` as a change too."""

    base: Conditions
    new: Conditions
    counts: bool = False

    @property
    def unseen(self) -> bool:
        return not self.counts and None in (self.base.crowding, self.new.crowding)

    @property
    def crowded(self) -> bool:
        return not self.counts and max(self._held_up) >= CROWDED

    @property
    def slowdown(self) -> float:
        """The logarithm of what being held up did to the new side, against the base."""
        before, after = self._held_up
        return math.log1p(after) - math.log1p(before) if self.crowded else 0

    @property
    def faults(self) -> tuple[float, float]:
        """The base's and the new side's. Those of one side alone tell nothing, since the other may have had as many."""
        return (0, 0) if self.base.faults is None or self.new.faults is None else (self.base.faults, self.new.faults)

    @property
    def _held_up(self) -> list[float]:
        return [(side.crowding or 0) + lost for side, lost in zip((self.base, self.new), self.faults, strict=True)]

    @property
    def loops_compare(self) -> bool:
        return self.base.loop_platform is not None and self.base.loop_platform == self.new.loop_platform

    @property
    def taken_out(self) -> float:
        """How much of a change in the cores' speed is put down to the machine."""
        return min(self.base.on_core, self.new.on_core) if self.loops_compare and not self.counts else 0

    def at_equal_speed(self, times: Column, side: GroupSample) -> Column:
        """Return times by stretch as on a core that takes 1 us for the fixed loop, so that both sides' compare."""
        found: Column = times * np.exp(-self.taken_out * side.loop)
        return found


@dataclass(frozen=True)
class Whole:
    """`rise` is the median's, as a share, less the machine's part. `work` is how the parts' fastest runs moved."""

    moved: bool
    rise: float
    work: Shift
    only_when_calm: bool = False  # Then `rise` is of the faster half of the stretches.


def judge_whole(base: GroupSample, new: GroupSample, median: Shift, machines: Machines) -> Whole:
    """The median and the parts' fastest runs are two witnesses of a change. Only a large one needs no second."""

    def when_calm(before: Column, after: Column) -> Shift:
        return _of_faster_halves(machines.at_equal_speed(before, base), machines.at_equal_speed(after, new))

    parts = comparable_parts(base, new)
    fastest = [side.over(parts, side.fastest).sum(axis=1) if parts else side.fastest_rounds for side in (base, new)]
    work = when_calm(*fastest)
    calm = _without_crowding(when_calm(base.median_rounds, new.median_rounds), work, machines)
    overall = _without_crowding(median.less(machines.taken_out * loop_change(base, new)), work, machines)

    drift = _drift(base, new, machines)
    needs_no_second = _DOUBLED if machines.unseen else _BEYOND_NOISE
    direction = int(overall.beyond(drift if machines.counts else needs_no_second)) or _agreed(calm, work, drift)
    # Not every model follows its core's speed, so the change must also show as measured.
    moved = bool(max(direction * median.size, direction * shift(*fastest).size) > NOTABLE)
    if moved and direction * overall.size < min(drift, direction * calm.size):
        return Whole(moved, math.expm1(calm.size), work, only_when_calm=True)
    return Whole(moved, math.expm1(overall.size), work)


def _of_faster_halves(before: Column, after: Column) -> Shift:
    """Compare the faster half of each side's stretches, if there are enough. A machine's troubles only ever slow."""
    if min(len(before), len(after)) < STRETCHES:
        return shift(before, after)
    return shift(*(np.sort(times)[: len(times) // 2] for times in (before, after)))


def _agreed(median: Shift, work: Shift, drift: float) -> int:
    """Return 1 or -1 if one surely moved, both moved by half of `drift`, and on average by all of it. Else 0."""
    direction = int(median.beyond(0) or work.beyond(0))
    moves = [direction * float(each.size) for each in (median, work)]
    return direction if min(moves) > drift / 2 and mean(moves) > drift else 0


def _without_crowding(median: Shift, work: Shift, machines: Machines) -> Shift:
    """Crowding also lengthens queues, which it does not measure. So it takes the fastest runs to confirm a change.

    But a median that doubled or halved, even with crowding taken out twice, is believed. A server can wait longer with
    the same ops.
    """
    if not machines.crowded:
        return median
    net = median.less(machines.slowdown)
    if median.beyond(_DOUBLED) * median.less(2 * machines.slowdown).beyond(_DOUBLED) > 0:
        return net
    if net.size * work.size <= 0:
        return work.less(work.size)
    return min(net, work, key=lambda moved: abs(float(moved.size)))


def _drift(base: GroupSample, new: GroupSample, machines: Machines) -> float:
    """A machine that held steady through both captures is not believed to have moved far between them."""
    if machines.counts:
        return LAYER_DRIFT
    wander = max(float(np.ptp(logs(machines.at_equal_speed(side.fastest_rounds, side)))) for side in (base, new))
    return min(LAYER_DRIFT + wander, _DRIFT_AT_EQUAL_SPEED if machines.loops_compare else _DRIFT)
