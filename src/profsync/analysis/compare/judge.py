"""Judges one group against its counterpart in the base, by a block bootstrap. docs/comparing.md explains the method."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Literal

import numpy as np

from profsync.analysis.columns import at_least
from profsync.analysis.compare.sample import FASTEST, MEDIAN, GroupSample
from profsync.analysis.measure import scopes
from profsync.analysis.measure.breakdown import Key
from profsync.analysis.measure.groups import ALWAYS_TRACED_NS
from profsync.analysis.results import BATCH_WAIT, SPAN_WAIT, Change, Diagnosis
from profsync.trace.model import Column

_DRAWS, _CONFIDENCE = 2000, 0.99
# What no resampling of one pair can show is how two processes differ that run the same code. These bound that.
_LAYER_DRIFT = math.log(1.15)  # One layer against the others, as from where its memory happens to lie.
_LOAD_DRIFT = math.log(4)  # All of them at once, or one's median, on the busiest machine.
_TIME_SLICE_NS = 4e6  # On a busy machine, an op this long loses its core even in its fastest runs.
_QUANTILE = {FASTEST: 0.25, MEDIAN: 0.5}  # Of the stretches: whole ones are disturbed too.
SAME_WITHIN = 0.1
_STARK = 3  # Drifts.
_NOTABLE = 0.05  # Of a round's time.
_FEWEST_GAUGES = 4
_MACHINES_FAULT = ("paused", "saturated")
_QUEUE: Key = ("wait", BATCH_WAIT)


@dataclass(frozen=True)
class Judgement:
    """`slower_by` is as measured. `rise` is what the gate judges: the part of that which is not the machine's."""

    change: Change
    percentile: Literal["p50", "p99"]
    slower_by: float
    low: float
    high: float
    rise: float
    parts: Sequence[Key] = ()  # Those that changed.
    layers: Sequence[tuple[str, Sequence[Key]]] = ()
    tail: Diagnosis | None = None


def judge(base: GroupSample, new: GroupSample, *, machine_counts: bool) -> Judgement:
    """With `machine_counts`, a slower or busier machine is a change too, as it is between hosts."""
    measured = _rise(base, new, 50)
    shift, low, high = (each[0] for each in _shifts(base.latencies[..., None], new.latencies[..., None], MEDIAN))
    low, high = (math.expm1(edge - shift + math.log1p(measured)) for edge in (low, high))
    inside = _Parts(base, new)
    parts, layers, own = inside.changed()
    found = Judgement("same", "p50", measured, low, high, 0, parts, layers)
    throughout = _throughout(base, new, inside.speeds, machine_counts)
    if throughout and abs(math.log1p(own)) < abs(math.log1p(measured)) / 2:
        found = replace(found, change="slower" if measured > 0 else "faster", rise=measured)
    elif abs(own) >= _NOTABLE and math.copysign(1, own) * math.log1p(measured) > -2 * _LAYER_DRIFT:
        # That is, unless the machine moved the other way by so much that its speed cannot be taken out.
        rise = measured if throughout and own * measured > 0 else own
        found = replace(found, change="slower" if own > 0 else "faster", rise=rise)
    elif max(high, -low) > SAME_WITHIN and not (abs(measured) <= SAME_WITHIN and inside.held_still()):
        found = replace(found, change="unclear")

    if _rise(base, new, 99) > max(1, 3 * found.rise) and (tail := _new_tail(base, new, machine_counts)):
        return _by_tail(found, "slower", tail, _rise(base, new, 99))
    if found.change in ("same", "unclear") and _rise(new, base, 99) > 1 and (tail := _new_tail(new, base, False)):
        return _by_tail(found, "faster", tail, _rise(base, new, 99))
    return found


def _by_tail(found: Judgement, change: Change, tail: Diagnosis, rise: float) -> Judgement:
    parts = list(found.parts)
    if tail.code == "slow_op" and tail.subject:
        parts.append(("op", tail.subject))
    return replace(found, change=change, percentile="p99", slower_by=rise, rise=rise, tail=tail, parts=parts)


def _rise(base: GroupSample, new: GroupSample, percentile: int) -> float:
    before, after = (max(float(np.percentile(side.latency, percentile)), 1) for side in (base, new))
    return after / before - 1


def _level(times: Column, level: int) -> Column:
    """Given times by level, stretch and column, return one for each column."""
    found: Column = np.quantile(times[level], _QUANTILE[level], axis=0)
    return found


def _shifts(before: Column, after: Column, level: int) -> tuple[Column, Column, Column]:
    """Return the logarithm of the ratio of each column's `_level`, and its confidence interval."""
    dice, levels = np.random.default_rng(0), []
    for times in (before[level], after[level]):
        # Sorting first lets one draw of stretches serve every column.
        logs, count = np.sort(np.log(np.maximum(times, 1e-3)), axis=0), len(times)
        drawn = np.sort(dice.integers(count, size=(_DRAWS, count)), axis=1)
        drawn[0] = np.arange(count)
        place = (count - 1) * _QUANTILE[level]
        levels.append((logs[drawn[:, math.floor(place)]] + logs[drawn[:, math.ceil(place)]]) / 2)
    shifts = levels[1] - levels[0]
    low, high = np.quantile(shifts, [(1 - _CONFIDENCE) / 2, (1 + _CONFIDENCE) / 2], axis=0)
    return shifts[0], low, high


def _beyond(before: Column, after: Column, level: int, drift: float) -> Column:
    """Return 1 or -1 for each column that moved by more than `drift`, and certainly by a third of it. Else 0."""
    shift, low, high = _shifts(before, after, level)
    moved: Column = ((shift > drift) & (low > drift / 3)).astype(int) - ((shift < -drift) & (high < -drift / 3))
    return moved


def _weighted_median(values: Column, weights: Column) -> Column:
    """Along the last axis, which is kept."""
    order = np.argsort(values, axis=-1)
    middle = (np.cumsum(weights[order], axis=-1) < weights.sum() / 2).sum(axis=-1, keepdims=True)
    found: Column = np.take_along_axis(np.take_along_axis(values, order, -1), middle, -1)
    return np.maximum(found, 1e-3)


def _drift(before: Column, after: Column) -> float:
    """A machine that held steady through both captures is not believed to have moved far between them."""
    wander = max(float(np.ptp(np.log(np.maximum(each, 1e-3)))) for each in (before, after))
    return min(_LAYER_DRIFT + wander, _LOAD_DRIFT)


def _throughout(base: GroupSample, new: GroupSample, speeds: Sequence[Column], machine_counts: bool) -> bool:
    """Whether the whole round, or its median op, moved by more than the machine can. That says nothing of where."""
    before, after = base.latencies[..., None], new.latencies[..., None]
    if machine_counts:
        moved = _beyond(before, after, MEDIAN, _LAYER_DRIFT)
    else:
        moved = _beyond(before, after, FASTEST, _drift(before, after))
        if speeds:
            moved += _beyond(speeds[0], speeds[1], FASTEST, _drift(speeds[0][FASTEST], speeds[1][FASTEST]))
    return bool(moved[0] * _rise(base, new, 50) > 0)


class _Parts:
    """Both sides' times, `raw` and made `even` for the machine's speed. Each is by level, stretch and part."""

    def __init__(self, base: GroupSample, new: GroupSample) -> None:
        self.keys = _comparable(base, new)
        self.is_op = np.array([kind == "op" for kind, _ in self.keys], bool)
        queue = np.array([part == _QUEUE for part in self.keys], bool)
        self.raw = [side.over(self.keys, side.times).astype(float) for side in (base, new)]
        for times in self.raw:  # The first request in a batch waits the longest, and the last hardly at all.
            times[FASTEST][:, queue] = times[MEDIAN][:, queue]

        # Most ops have not changed, so the median one tells the machine's speed in each stretch.
        fastest = np.array([_level(times, FASTEST) for times in self.raw])
        gauges = self.is_op & (fastest.min(axis=0) >= ALWAYS_TRACED_NS)
        if gauges.sum() < _FEWEST_GAUGES:  # XLA fuses a model into a few ops, but traces even the smallest.
            gauges = self.is_op & (fastest.min(axis=0) >= ALWAYS_TRACED_NS / 10)
        self.speeds, self.even = [], self.raw
        if gauges.sum() >= _FEWEST_GAUGES:
            usual = np.array([_level(self.raw[0], level)[gauges] for level in (FASTEST, MEDIAN)])[:, None]
            # A busy machine slows small ops more than large ones, so each counts by its time, but none for all.
            weights = fastest.min(axis=0)[gauges]
            weights = np.minimum(weights, np.sort(weights)[-_FEWEST_GAUGES])
            self.speeds = [_weighted_median(times[..., gauges] / usual, weights) for times in self.raw]
            # What the short ops lose on average, a long one loses every time.
            short = gauges & (fastest.max(axis=0) < _TIME_SLICE_NS / 4)
            means = np.array([side.over(self.keys, side.mean) for side in (base, new)])
            lost = np.maximum(means[:, short].sum(axis=1), 1) / np.maximum(fastest[:, short].sum(axis=1), 1)
            stretched = (lost / lost.min())[:, None] ** np.minimum(fastest / _TIME_SLICE_NS, 1) ** 2
            self.even = [np.where(queue, self.raw[i], self.raw[i] / self.speeds[i] / stretched[i]) for i in (0, 1)]

        times = _level(self.even[0], FASTEST)
        overhead = min(np.percentile(side.latency - side.running, 5) for side in (base, new))
        self.median = min(float(np.median(side.latency)) for side in (base, new))
        self.whole = float(max(times.sum(), times[self.is_op].sum() + overhead, 1))

    def held_still(self) -> bool:
        """Whether the fastest times are surely as they were, however much the waits for a core wandered."""
        before, after = (times.sum(axis=2, keepdims=True) for times in self.raw)
        _, low, high = _shifts(before, after, FASTEST)
        return bool(self.keys) and max(high[0], -low[0]) <= math.log1p(SAME_WITHIN)

    def changed(self) -> tuple[list[Key], list[tuple[str, Sequence[Key]]], float]:
        """Return the parts and the layers that moved against the rest, and the share by which that moves a round."""
        if not self.keys:
            return [], [], 0
        paths = scopes.layers([name for kind, name in self.keys if kind == "op"])
        members: defaultdict[Key, list[int]] = defaultdict(list)
        for index, (kind, name) in enumerate(self.keys):
            members[kind, paths[name][0] if kind == "op" else name].append(index)
        layered, singly = list(members.values()), [[index] for index in range(len(self.keys))]
        by_layer = dict(zip(members, self._moves(layered, 1), strict=True))
        by_part, mildly = self._moves(singly, _STARK), self._moves(singly, 1)
        seen, even = (_level(after, FASTEST) - _level(before, FASTEST) for before, after in (self.raw, self.even))
        own = 0.0
        for indexes, delta in zip(layered, by_layer.values(), strict=True):
            # An op can be far slower in a layer that hardly is, but time that only moves between its ops is no change.
            ops = by_part[indexes].sum()
            ops *= ops * seen[indexes].sum() > 0 and ops * even[indexes].sum() > ops**2 / 2
            own += max(delta, ops, key=abs) / self.whole
            by_part[indexes] = np.where(mildly[indexes] * delta > 0, mildly[indexes], by_part[indexes] * bool(ops))
        least = 0 if abs(own) >= _NOTABLE else _NOTABLE * self.whole
        layers: list[tuple[str, Sequence[Key]]] = [
            (layer[1], [self.keys[index] for index in members[layer]])
            for layer, delta in by_layer.items()
            if layer[0] == "op" and abs(delta) > least
        ]
        return list(compress(self.keys, abs(by_part) > least)), layers, own

    def _moves(self, sums: Sequence[Sequence[int]], drifts: int) -> Column:
        """Return the time by which each sum of parts moved beyond doubt, and by so many drifts, or else 0."""
        order, starts = np.concatenate(sums), np.cumsum([0, *map(len, sums[:-1])])
        raw, even = (
            [np.add.reduceat(times[..., order], starts, axis=2) for times in sides] for sides in (self.raw, self.even)
        )
        totals = [times.sum(axis=2) for times in raw]
        least = _LAYER_DRIFT if self.speeds else _drift(totals[0], totals[1])
        moves = np.zeros(len(sums))
        for level, drift in ((FASTEST, max(least, drifts * _LAYER_DRIFT)), (MEDIAN, _LOAD_DRIFT)):
            seen, delta = (_level(after, level) - _level(before, level) for before, after in (raw, even))
            # An op that wakes another thread can lose its core in most requests, so a median has to count by itself.
            size = self.whole / 1000 if level == FASTEST else self.median / 2
            sized = np.flatnonzero((abs(delta) > size) & (abs(delta) > 2 * abs(moves)))
            if len(sized):
                sure = sized[_beyond(even[0][..., sized], even[1][..., sized], level, drift) * seen[sized] > 0]
                moves[sure] = delta[sure]
        return moves


def _comparable(base: GroupSample, new: GroupSample) -> list[Key]:
    parts = list(dict.fromkeys((*base.parts, *new.parts)))
    usual = [side.over(parts, side.usual) for side in (base, new)]
    calls = np.maximum(base.over(parts, base.calls), new.over(parts, new.calls))
    one_sided = (usual[0] > 0) != (usual[1] > 0)
    is_span = np.array([kind == "wait" and name.startswith(SPAN_WAIT) for kind, name in parts], bool)
    wanted = (np.maximum(*usual) > 0) & ~(one_sided & (np.maximum(*usual) < ALWAYS_TRACED_NS * calls))
    if (is_span & one_sided).any():  # A mark that comes or goes moves time between spans, though the code is the same.
        wanted &= ~is_span
    return [part for part, keep in zip(parts, wanted, strict=True) if keep]


def _new_tail(base: GroupSample, new: GroupSample, machine_counts: bool) -> Diagnosis | None:
    """Return a firm diagnosis that hits more of the new rounds than chance would, given how many of the base's."""
    share = len(new.latency) / (len(new.latency) + len(base.latency))
    for found in new.diagnoses:
        if found.confidence == "high" and (machine_counts or found.code not in _MACHINES_FAULT):
            hits, earlier = (
                sum(each.count for each in side.diagnoses if (each.code, each.subject) == (found.code, found.subject))
                for side in (new, base)
            )
            if at_least(hits, hits + earlier, share) < 5 * (1 - _CONFIDENCE):
                return found
    return None
