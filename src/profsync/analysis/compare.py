"""Tells a change from noise: between two runs, and between a host and its peers. docs/report.md gives the rules."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping
from typing import Literal

import numpy as np

from profsync.analysis import wording
from profsync.analysis.columns import ms
from profsync.analysis.results import BATCH_WAIT, Change, Comparison, OpChange, Outlier
from profsync.analysis.sample import FEWEST_ROUNDS, MEAN, MEDIAN, QUEUE, SHARE, WANDER, Sample
from profsync.analysis.totals import latency_of
from profsync.trace.model import Column

_DEVIATIONS = 3.0
_LEAST_CHANGE = math.log(1.03)
_LEAST_OP_CHANGE = math.log(1.25)
_MACHINE_DRIFT = math.log(1.5)  # How much slower all of a machine can be from one capture to the next.
_FEWEST_OPS_FOR_DRIFT = 5
_LEAST_OP_SHARE = 0.02  # Of the base's median latency.
_CHANCE = 0.01
_OUTLIER = 0.25
_MOST_OPS = 50
_MOST_OUTLIERS = 10


def compare(base: Sample, sample: Sample, base_name: str) -> Comparison:
    enough = base.unit == sample.unit and min(len(base.latency), len(sample.latency)) >= FEWEST_ROUNDS
    change: Change = "unclear"
    percentile: Literal["p50", "p99"] = "p50"
    slower_by = noise = None
    if enough:
        changed = _changed_parts(base, sample)
        band = max(_DEVIATIONS * math.hypot(base.wander, sample.wander), _LEAST_CHANGE)
        change = _median_change(base, sample, changed, band)
        if change != "slower" and (op := _new_tail(base, sample)) is not None:
            change, percentile = "slower", "p99"
            changed.setdefault(op, 0.0)
        elif change == "same" and (op := _new_tail(sample, base)) is not None:
            change, percentile = "faster", "p99"
            changed.setdefault(op, 0.0)
        slower_by = round(math.expm1(_shift(base, sample, int(percentile[1:]))), 4)
        noise = round(math.expm1(band), 4)
    else:
        changed = dict.fromkeys(set(base.names) ^ set(sample.names), 0.0)
    ops = _describe(base, sample, changed)
    before, after = (latency_of(side.latency, side.window, side.running) for side in (base, sample))
    comparison = Comparison(base_name, sample.unit, change, "", percentile, slower_by, noise, before, after, ops)
    return dataclasses.replace(comparison, verdict=wording.comparison_verdict(comparison, FEWEST_ROUNDS))


def find_outliers(samples: Mapping[str, Sample]) -> tuple[Outlier, ...]:
    """Return the hosts that are clearly slower than the median host, the worst first."""
    judged = {host: sample for host, sample in samples.items() if len(sample.latency) >= FEWEST_ROUNDS}
    if len(judged) < 2:
        return ()
    ranked = sorted(judged, key=lambda host: float(np.median(judged[host].latency)))
    by_tail = sorted(judged, key=lambda host: float(np.percentile(judged[host].latency, 99)))
    middle = (len(ranked) - 1) // 2
    outliers = []
    for host, sample in judged.items():
        # A host with a slow tail can well be the median host by p50, so each measure has its own.
        for peer, percentile in ((ranked[middle], "p50"), (by_tail[middle], "p99")):
            if _shift(judged[peer], sample, int(percentile[1:])) > math.log1p(_OUTLIER):
                comparison = compare(judged[peer], sample, peer)
                if comparison.change == "slower" and comparison.percentile == percentile:
                    outliers.append(Outlier(host, comparison))
                    break
    outliers.sort(key=lambda outlier: -(outlier.comparison.slower_by or 0))
    return tuple(outliers[:_MOST_OUTLIERS])


def _shift(base: Sample, sample: Sample, percentile: int) -> float:
    before, after = (max(float(np.percentile(side.latency, percentile)), 1) for side in (base, sample))
    return math.log(after / before)


def _changed_parts(base: Sample, sample: Sample) -> dict[str, float]:
    """Return the parts that changed beyond doubt, each with the time by which it moves the median round."""
    before, after = base.parts(), sample.parts()
    shifts = {name: math.log(after[name][MEDIAN] / before[name][MEDIAN]) for name in before if name in after}
    # If most ops moved together it was the machine, up to a point.
    drift = float(np.median(list(shifts.values()))) if len(shifts) >= _FEWEST_OPS_FOR_DRIFT else 0.0
    drift = min(max(drift, -_MACHINE_DRIFT), _MACHINE_DRIFT)
    least = _LEAST_OP_SHARE * float(np.median(base.latency))
    changed = {}
    for name, shift in shifts.items():
        old, new = before[name], after[name]
        band = max(_DEVIATIONS * math.hypot(old[WANDER], new[WANDER]), _LEAST_OP_CHANGE)
        allowed = (min(drift, 0) - band, max(drift, 0) + band)
        delta = (new[MEDIAN] - old[MEDIAN]) * min(old[SHARE], new[SHARE])
        runs = min(old[SHARE] * len(base.latency), new[SHARE] * len(sample.latency))
        agrees = (new[MEAN] - old[MEAN]) * shift > 0
        if not allowed[0] <= shift <= allowed[1] and abs(delta) >= least and round(runs) >= FEWEST_ROUNDS and agrees:
            changed[name] = delta
    for parts, others, sign, here, there in ((after, before, 1, sample, base), (before, after, -1, base, sample)):
        for name in parts.keys() - others.keys():
            if _too_many(parts[name][SHARE] * len(here.latency), here, there):
                changed[name] = sign * parts[name][MEDIAN] * (parts[name][SHARE] >= 0.5)
    return changed


def _too_many(times: float, here: Sample, there: Sample) -> bool:
    """Whether something that happened this many times here, and never there, is unlikely to be as common in both."""
    return bool((len(here.latency) / (len(here.latency) + len(there.latency))) ** times < _CHANCE)


def _median_change(base: Sample, sample: Sample, changed: Mapping[str, float], band: float) -> Change:
    shift, fastest = _shift(base, sample, 50), _shift(base, sample, 10)
    before, after = float(np.median(base.latency)), float(np.median(sample.latency))
    sign = math.copysign(1, shift)
    explained = sign * sum(changed.values())
    by_ops = explained >= abs(after - before) / 4 and (abs(shift) > band or explained >= min(before, after) / 10)
    # Load makes some requests wait, but leaves the fastest alone.
    throughout = min(abs(shift), sign * fastest) > band + _MACHINE_DRIFT
    if abs(shift) > _LEAST_CHANGE and (by_ops or throughout):
        return "slower" if shift > 0 else "faster"
    return "unclear" if abs(shift) > band else "same"


def _new_tail(base: Sample, sample: Sample) -> str | None:
    """Return the op that makes a few of the sample's rounds much slower than nearly any of the base's."""
    bar = ms(2 * np.percentile(base.latency, 99))
    if ms(np.percentile(sample.latency, 99)) <= bar:
        return None
    slow = [request.cause for request in sample.slow if request.latency_ms > bar]
    ops = Counter(cause.name for cause in slow if cause.kind == "op")
    if not ops:
        return None
    op, times = ops.most_common(1)[0]
    earlier = sum(request.cause.name == op and request.latency_ms > bar for request in base.slow)
    chance_here = len(sample.latency) / (len(sample.latency) + len(base.latency))
    # A thread that loses its core makes any op slow, and each as often as it is running.
    figures: Column | None = sample.parts().get(op)
    usual = 0.0 if figures is None else figures[MEDIAN] * figures[SHARE] * (figures[SHARE] >= 0.5)
    chance_of_op = min(usual / max(float(np.median(sample.running)), 1), 1)
    by_luck = max(_at_least(times, times + earlier, chance_here), _at_least(times, ops.total(), chance_of_op))
    return op if by_luck < _CHANCE else None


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
        changes.append(OpChange("wait" if name == QUEUE else "op", name or BATCH_WAIT, change, old, new, delta))
    return tuple(sorted(changes, key=lambda each: (-abs(each.delta_ms), each.name))[:_MOST_OPS])
