"""Tells a change from noise: between two runs, and between a host and its peers. docs/report.md gives the rules."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Literal

import numpy as np

from profsync.analysis import wording
from profsync.analysis.columns import ms
from profsync.analysis.results import BATCH_WAIT, SPAN_WAIT, Change, Comparison, OpChange, Outlier, PartKind
from profsync.analysis.sample import CALLS, FEWEST_ROUNDS, MEAN, MEDIAN, P10, QUEUE, SHARE, WANDER, Sample
from profsync.analysis.totals import latency_of
from profsync.trace.model import Column

_DEVIATIONS = 3.0
_LEAST_CHANGE = math.log(1.03)
_LEAST_OP_CHANGE = math.log(1.15)
_MACHINE_DRIFT = math.log(1.5)  # How much slower all of a machine can be from one capture to the next.
_DRIFT_PER_NOISE = 4  # A machine that held steady through both captures is not believed to have moved far between.
_FEWEST_OPS_FOR_DRIFT = 5
_LEAST_OP_SHARE = 0.05  # Of the base's median latency. A fifth of it will do for a change of _STARK.
_STARK = math.log(3)
_ALWAYS_TRACED_NS = 10_000  # TensorFlow stops tracing an op whenever it measures it as cheap.
_LONGEST_PREEMPTION_MS = 25
_UNLIKELY, _VERY_UNLIKELY = 0.05, 0.001
_OUTLIER = 0.25
_MOST_OPS = 50
_MOST_OUTLIERS = 10


def compare(base: Sample, sample: Sample, base_name: str, *, machine_counts: bool = False) -> Comparison:
    """With `machine_counts`, a slower or busier machine is a change too, as it is between hosts."""
    enough = min(len(base.latency), len(sample.latency)) >= FEWEST_ROUNDS
    change: Change = "unclear"
    percentile: Literal["p50", "p99"] = "p50"
    slower_by = noise = None
    if enough:
        band = max(_DEVIATIONS * math.hypot(base.wander, sample.wander), _LEAST_CHANGE)
        most_drift = _MACHINE_DRIFT if machine_counts else min(_DRIFT_PER_NOISE * band, _MACHINE_DRIFT)
        changed = _changed_parts(base, sample, most_drift)
        change = _median_change(base, sample, changed, band, most_drift)
        if change == "unclear" and machine_counts:
            change = "slower" if _shift(base, sample, 50) > 0 else "faster"
        worse_in_tail = change != "slower" or _shift(base, sample, 99) > _shift(base, sample, 50) + _STARK
        if worse_in_tail and (op := _new_tail(base, sample)) is not None:
            change, percentile = "slower", "p99"
            changed.setdefault(op, 0.0)
        elif change == "same" and (op := _new_tail(sample, base)) is not None:
            change, percentile = "faster", "p99"
            changed.setdefault(op, 0.0)
        slower_by = round(math.expm1(_shift(base, sample, int(percentile[1:]))), 4)
        noise = round(math.expm1(band), 4)
    else:
        changed = dict.fromkeys([*_only_in(base, sample), *_only_in(sample, base)], 0.0)
    ops = _describe(base, sample, changed)
    before, after = (latency_of(side.latency, side.window, side.running) for side in (base, sample))
    comparison = Comparison(base_name, sample.unit, change, "", percentile, slower_by, noise, before, after, ops)
    return dataclasses.replace(comparison, verdict=wording.comparison_verdict(comparison, FEWEST_ROUNDS))


def find_outliers(samples: Mapping[str, Sample]) -> tuple[Outlier, ...]:
    """Return the hosts that are clearly slower than the median host, the worst first."""
    judged = {host: sample for host, sample in samples.items() if len(sample.latency) >= FEWEST_ROUNDS}
    if len(judged) < 2:
        return ()
    # A host with a slow tail can well be the median host by p50, so each percentile has its own.
    peers = {percentile: _median_host(judged, percentile) for percentile in (50, 99)}
    outliers = []
    for host, sample in judged.items():
        for percentile, peer in peers.items():
            if _shift(judged[peer], sample, percentile) > math.log1p(_OUTLIER):
                comparison = compare(judged[peer], sample, peer, machine_counts=True)
                if comparison.change == "slower" and (comparison.slower_by or 0) > _OUTLIER:
                    outliers.append(Outlier(host, comparison))
                    break
    outliers.sort(key=lambda outlier: -(outlier.comparison.slower_by or 0))
    return tuple(outliers[:_MOST_OUTLIERS])


def _median_host(samples: Mapping[str, Sample], percentile: int) -> str:
    ranked = sorted(samples, key=lambda host: float(np.percentile(samples[host].latency, percentile)))
    return ranked[(len(ranked) - 1) // 2]


def _shift(base: Sample, sample: Sample, percentile: int) -> float:
    before, after = (max(float(np.percentile(side.latency, percentile)), 1) for side in (base, sample))
    return math.log(after / before)


def _drift(base: Sample, sample: Sample, shifts: Collection[float], most: float) -> tuple[float, float]:
    """Return how much faster and slower the machine may have been: ops move together, and load makes requests wait."""
    together = float(np.median(list(shifts))) if len(shifts) >= _FEWEST_OPS_FOR_DRIFT else 0.0
    before, after = (max(float(np.mean(side.latency - side.running)), 1) for side in (base, sample))
    signs = (0, together, math.log(after / before) / 2)
    return max(min(signs), -most), min(max(signs), most)


def _changed_parts(base: Sample, sample: Sample, most_drift: float) -> dict[str, float]:
    """Return the parts that changed beyond doubt, each with the time by which it moves the median round."""
    before, after = base.parts(), sample.parts()
    one_sided = (name for name in before.keys() ^ after.keys() if name.startswith(SPAN_WAIT))
    if any(_usual(before.get(name, after.get(name))) for name in one_sided):
        # A mark that comes or goes moves time between spans, though the code does the same.
        before = {name: figures for name, figures in before.items() if not name.startswith(SPAN_WAIT)}
    shifts = {name: math.log(after[name][MEDIAN] / before[name][MEDIAN]) for name in before if name in after}
    drift = _drift(base, sample, shifts.values(), most_drift)
    least = _LEAST_OP_SHARE * float(np.median(base.latency))
    changed: dict[str, float] = {}
    minor: dict[str, float] = {}
    for name, shift in shifts.items():
        old, new = before[name], after[name]
        delta = (new[MEDIAN] - old[MEDIAN]) * min(old[SHARE], new[SHARE])
        runs = min(old[SHARE] * len(base.latency), new[SHARE] * len(sample.latency))
        if round(runs) >= FEWEST_ROUNDS and _moved(old, new, (0, 0) if name == QUEUE else drift):
            matters = abs(delta) >= (least / 5 if abs(shift) > _STARK else least)
            (changed if matters else minor)[name] = delta
    if abs(sum(minor.values())) >= 2 * least:
        changed |= minor
    for sign, here, there in ((1, sample, base), (-1, base, sample)):
        for name, figures in _only_in(here, there).items():
            if _chance_here(here, there) ** (figures[SHARE] * len(here.latency)) < _UNLIKELY:
                changed[name] = sign * _usual(figures)
    return changed


def _moved(old: Column, new: Column, drift: tuple[float, float]) -> bool:
    """Whether a part's time changed by more than noise and the machine can explain."""
    sign = 1 if new[MEDIAN] > old[MEDIAN] else -1
    allowed = abs(drift[sign > 0])
    median, fastest = (sign * math.log(new[column] / old[column]) - allowed for column in (MEDIAN, P10))
    if sign * (new[MEAN] - old[MEAN]) <= 0 or median <= _LEAST_OP_CHANGE:
        return False
    # Losing the core can stretch most runs of an op, and makes them wander, but leaves the fastest alone.
    beyond_noise = median > _DEVIATIONS * math.hypot(old[WANDER], new[WANDER])
    return fastest > _STARK or (beyond_noise and (fastest > median / 2 or median > 2 * _STARK))


def _only_in(here: Sample, there: Sample) -> dict[str, Column]:
    """A new span is no new work, since it may only mark code that was always there."""
    others = set(there.names)
    parts = ((name, row) for name, row in here.parts().items() if not name.startswith(SPAN_WAIT))
    return {name: row for name, row in parts if name not in others and row[MEDIAN] >= _ALWAYS_TRACED_NS * row[CALLS]}


def _usual(figures: Column | None) -> float:
    """Return a part's time in the median round."""
    return float(figures[MEDIAN]) if figures is not None and figures[SHARE] >= 0.5 else 0.0


def _chance_here(here: Sample, there: Sample) -> float:
    """Return the chance that something as common in both samples is seen in the first."""
    return len(here.latency) / (len(here.latency) + len(there.latency))


def _median_change(
    base: Sample, sample: Sample, changed: Mapping[str, float], band: float, most_drift: float
) -> Change:
    shift, fastest = _shift(base, sample, 50), _shift(base, sample, 10)
    low, high = sorted(float(np.median(side.latency)) for side in (base, sample))
    sign = math.copysign(1, shift)
    explained = sign * sum(changed.values())
    by_ops = explained >= min((high - low) / 4, low / 2) and (abs(shift) > band or explained >= low / 10)
    # Load makes some requests wait, but leaves the fastest alone.
    throughout = min(abs(shift), sign * fastest) > band + most_drift
    if abs(shift) > _LEAST_CHANGE and (by_ops or throughout):
        return "slower" if shift > 0 else "faster"
    return "unclear" if abs(shift) > band else "same"


def _new_tail(base: Sample, sample: Sample) -> str | None:
    """Return the op that makes a few of the sample's rounds much slower than nearly any of the base's."""
    bar = ms(2 * np.percentile(base.latency, 99))
    slow = [request.cause for request in sample.slow if request.latency_ms > bar]
    ops = Counter(cause.name for cause in slow if cause.kind == "op")
    if not ops or ms(np.percentile(sample.latency, 99)) <= bar:
        return None
    op, times = ops.most_common(1)[0]
    earlier = sum(request.cause.name == op and request.latency_ms > bar for request in base.slow)
    # A thread that loses its core makes any part slow, and each in proportion to its usual time.
    chance_of_op = _usual(sample.parts().get(op)) / max(float(np.median(sample.latency)), 1)
    tries = sum(cause.behind != op for cause in slow)
    by_luck = _at_least(times, times + earlier, _chance_here(sample, base))
    if np.median([cause.extra_ms for cause in slow if cause.name == op]) > _LONGEST_PREEMPTION_MS:
        return op if by_luck < _UNLIKELY else None
    return op if max(by_luck, _at_least(times, tries, chance_of_op)) < _VERY_UNLIKELY else None


def _at_least(hits: int, tries: int, chance: float) -> float:
    """Return the binomial distribution's upper tail."""
    if chance <= 0 or chance >= 1:
        return float(chance >= 1)
    ways = (math.lgamma(tries + 1) - math.lgamma(k + 1) - math.lgamma(tries - k + 1) for k in range(hits, tries + 1))
    return sum(
        math.exp(way + k * math.log(chance) + (tries - k) * math.log1p(-chance)) for k, way in enumerate(ways, hits)
    )


def _describe(base: Sample, sample: Sample, changed: Mapping[str, float]) -> tuple[OpChange, ...]:
    before, after = base.parts(), sample.parts()
    changes = []
    for name in changed:
        old, new = (ms(parts[name][MEAN]) if name in parts else 0.0 for parts in (before, after))
        change: Literal["slower", "faster", "appeared", "vanished"] = "slower" if new > old else "faster"
        if name not in before or name not in after:
            change = "appeared" if name in after else "vanished"
        delta = round(new - old, 6)
        kind: PartKind = "wait" if name == QUEUE or name.startswith(SPAN_WAIT) else "op"
        changes.append(OpChange(kind, name or BATCH_WAIT, change, old, new, delta))
    return tuple(sorted(changes, key=lambda each: (-abs(each.delta_ms), each.name))[:_MOST_OPS])
