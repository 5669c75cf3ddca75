"""Judges one group against its counterpart in the base, by a block bootstrap. docs/comparing.md explains the method."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from profsync.analysis import scopes
from profsync.analysis.breakdown import Key
from profsync.analysis.comparing.sample import FASTEST, MEDIAN, GroupSample
from profsync.analysis.groups import ALWAYS_TRACED_NS
from profsync.analysis.results import BATCH_WAIT, SPAN_WAIT, Change, Diagnosis
from profsync.trace.model import Column

_DRAWS, _CONFIDENCE = 2000, 0.99
# What no resampling of one pair can show is how two processes differ that run the same code. These bound that.
_LAYER_DRIFT = math.log(1.2)  # One layer against the others, as from where its memory happens to lie.
_MACHINE_DRIFT = math.log(1.8)  # All of them at once, as when a neighbour takes the core's other thread.
_LOAD_DRIFT = math.log(4)  # A median, which waiting for a core stretches too.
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
    shift, low, high = (each[0] for each in _shifts(*(side.latencies[MEDIAN, :, None] for side in (base, new))))
    low, high = (math.expm1(edge - shift + math.log1p(measured)) for edge in (low, high))
    parts, layers, own = _changed(base, new)
    found = Judgement("same", "p50", measured, low, high, 0, parts, layers)
    throughout = _throughout(base, new, machine_counts)
    if throughout and abs(math.log1p(own)) < abs(math.log1p(measured)) / 2:
        found = replace(found, change="slower" if measured > 0 else "faster", rise=measured)
    elif abs(own) >= _NOTABLE:
        rise = measured if throughout and own * measured > 0 else own
        found = replace(found, change="slower" if own > 0 else "faster", rise=rise)
    elif max(high, -low) > 2 * _NOTABLE:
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


def _shifts(before: Column, after: Column) -> tuple[Column, Column, Column]:
    """Given times by stretch and column, return each column's log ratio of medians, and its confidence interval."""
    dice, medians = np.random.default_rng(0), []
    for times in (before, after):
        # Sorting first lets one draw of stretches serve every column.
        logs, count = np.sort(np.log(np.maximum(times, 1)), axis=0), len(times)
        drawn = np.sort(dice.integers(count, size=(_DRAWS, count)), axis=1)
        drawn[0] = np.arange(count)
        medians.append((logs[drawn[:, (count - 1) // 2]] + logs[drawn[:, count // 2]]) / 2)
    shifts = medians[1] - medians[0]
    low, high = np.quantile(shifts, [(1 - _CONFIDENCE) / 2, (1 + _CONFIDENCE) / 2], axis=0)
    return shifts[0], low, high


def _beyond(before: Column, after: Column, drift: float) -> Column:
    """Return 1 or -1 for each column that moved by more than `drift`, and certainly by half of it. Else 0."""
    shift, low, high = _shifts(before, after)
    moved: Column = ((shift > drift) & (low > drift / 2)).astype(int) - ((shift < -drift) & (high < -drift / 2))
    return moved


def _throughout(base: GroupSample, new: GroupSample, machine_counts: bool) -> bool:
    """Whether the whole round moved by more than the machine can, which says nothing of where."""
    # A machine that held steady through both captures is not believed to have moved far between them.
    wander = max(np.ptp(np.log(np.maximum(side.latencies, 1))) for side in (base, new))
    drift = min(_LAYER_DRIFT + wander / 2, _MACHINE_DRIFT)
    drifts = (_LAYER_DRIFT, _LAYER_DRIFT) if machine_counts else (drift, _LOAD_DRIFT)
    fastest, median = (
        _beyond(base.latencies[level, :, None], new.latencies[level, :, None], drift)[0]
        for level, drift in zip((FASTEST, MEDIAN), drifts, strict=True)
    )
    return bool(fastest * _rise(base, new, 50) > 0 or (median and machine_counts))


def _changed(base: GroupSample, new: GroupSample) -> tuple[list[Key], list[tuple[str, Sequence[Key]]], float]:
    """Return the parts and the layers that moved against the rest, and the share by which that moves a round."""
    parts = _comparable(base, new)
    if not parts:
        return [], [], 0
    raw = [side.over(parts, side.times).astype(float) for side in (base, new)]
    for times in raw:  # The first request in a batch waits the longest, and the last hardly at all.
        times[FASTEST][:, [part == _QUEUE for part in parts]] = times[MEDIAN][:, [part == _QUEUE for part in parts]]
    even = _at_one_speed(parts, raw)

    paths = scopes.layers([name for kind, name in parts if kind == "op"])
    members: defaultdict[Key, list[int]] = defaultdict(list)
    for index, (kind, name) in enumerate(parts):
        members[kind, paths[name][0] if kind == "op" else name].append(index)
    usual = np.median(even[0][FASTEST], axis=0)
    whole = max(float(usual.sum()), float(np.median(base.latencies[FASTEST])), 1)
    by_part = _moves(raw, even, [[index] for index in range(len(parts))], whole)
    by_layer = _moves(raw, even, list(members.values()), whole)
    # An op can be far slower in a layer that hardly is.
    own = sum(delta or by_part[indexes].sum() for delta, indexes in zip(by_layer, members.values(), strict=True))
    least = 0 if abs(own) >= _NOTABLE * whole else _NOTABLE * whole
    layers: list[tuple[str, Sequence[Key]]] = [
        (name, [parts[index] for index in indexes])
        for ((kind, name), indexes), delta in zip(members.items(), by_layer, strict=True)
        if kind == "op" and abs(delta) > least
    ]
    return [part for part, delta in zip(parts, by_part, strict=True) if abs(delta) > least], layers, own / whole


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


def _at_one_speed(parts: Sequence[Key], raw: Sequence[Column]) -> list[Column]:
    """Divide each stretch's times by the machine's speed in it. Most ops have not changed, so the median one tells."""
    usual = [np.median(times, axis=1, keepdims=True) for times in raw]
    gauges = np.array([kind == "op" for kind, _ in parts]) & (np.minimum(*usual)[FASTEST, 0] >= ALWAYS_TRACED_NS)
    if gauges.sum() < _FEWEST_GAUGES:
        return list(raw)
    computes = np.array([part != _QUEUE for part in parts])
    ratios = (times[..., gauges] / usual[0][..., gauges] for times in raw)
    speeds = (np.maximum(np.median(each, axis=2, keepdims=True), 1e-3) for each in ratios)
    return [np.where(computes, times / speed, times) for times, speed in zip(raw, speeds, strict=True)]


def _moves(raw: Sequence[Column], even: Sequence[Column], sums: Sequence[Sequence[int]], whole: float) -> Column:
    """Return the time by which each sum of parts moved beyond doubt, or 0."""
    order, starts = np.concatenate(sums), np.cumsum([0, *map(len, sums[:-1])])
    raw, even = ([np.add.reduceat(times[..., order], starts, axis=2) for times in each] for each in (raw, even))
    seen, delta = (np.median(after, axis=1) - np.median(before, axis=1) for before, after in (raw, even))
    moves = np.zeros(len(sums))
    for level, drift in ((FASTEST, _LAYER_DRIFT), (MEDIAN, _LOAD_DRIFT)):
        sized = np.flatnonzero((abs(delta[level]) > whole / 1000) & (abs(delta[level]) > 2 * abs(moves)))
        if len(sized):
            moved = _beyond(even[0][level][:, sized], even[1][level][:, sized], drift)
            sure = sized[moved * seen[level, sized] > 0]
            moves[sure] = delta[level, sure]
    return moves


def _new_tail(base: GroupSample, new: GroupSample, machine_counts: bool) -> Diagnosis | None:
    """Return a firm diagnosis that hits more of the new rounds than chance would, given how many of the base's."""
    share = len(new.latency) / (len(new.latency) + len(base.latency))
    for found in new.diagnoses:
        if found.confidence == "high" and (machine_counts or found.code not in _MACHINES_FAULT):
            hits, earlier = (
                sum(each.count for each in side.diagnoses if (each.code, each.subject) == (found.code, found.subject))
                for side in (new, base)
            )
            if _at_least(hits, hits + earlier, share) < 5 * (1 - _CONFIDENCE):
                return found
    return None


def _at_least(hits: int, tries: int, chance: float) -> float:
    """Return the binomial distribution's upper tail."""
    ways = (math.lgamma(tries + 1) - math.lgamma(k + 1) - math.lgamma(tries - k + 1) for k in range(hits, tries + 1))
    return sum(
        math.exp(way + k * math.log(chance) + (tries - k) * math.log1p(-chance)) for k, way in enumerate(ways, hits)
    )
