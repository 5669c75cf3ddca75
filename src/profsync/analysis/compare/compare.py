"""Compares two samples group by group, and finds the hosts that are slower than their peers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from profsync.analysis.columns import ms
from profsync.analysis.compare import sentences
from profsync.analysis.compare.conditions import differences
from profsync.analysis.compare.judge import Judgement, judge
from profsync.analysis.compare.sample import GroupSample, Sample, counterpart, likeness, loop_change, named_as
from profsync.analysis.compare.whole import Machines
from profsync.analysis.measure.breakdown import Key
from profsync.analysis.measure.groups import ALWAYS_TRACED_NS
from profsync.analysis.measure.totals import latency_of
from profsync.analysis.results import Comparison, GroupChange, Latency, OpChange, Outlier, ScopeChange

# A group is compared from 3 rounds a side, can fail the gate from 5, and is judged with high confidence from 10.
FEWEST_COMPARED, FEWEST_TO_FAIL, FEWEST_ROUNDS = 3, 5, 10
_OUTLIER = 0.25
_LEAST_LIKENESS = 0.02
_MOST_CHANGES = 50
_MOST_OUTLIERS = 10
_URGENCY = ("same", "unclear", "faster", "slower")


@dataclass(frozen=True)
class _Pair:
    base: GroupSample
    new: GroupSample
    judgement: Judgement

    @property
    def count(self) -> int:
        return min(len(self.base.latency), len(self.new.latency))

    @property
    def alike(self) -> bool:
        """Whether they are plainly one model. One that was compiled anew can share no op with its earlier self."""
        return not self.new.parts or likeness(self.base, self.new) >= _LEAST_LIKENESS


def compare(base: Sample, sample: Sample, base_name: str, *, machine_counts: bool = False) -> Comparison:
    machines = Machines(base.conditions, sample.conditions, machine_counts)
    pairs, lone = _pairs(base, sample, machines) if base.measures_as(sample) else ([], [])
    unit = sample.plan.unit if sample.plan else None
    if not pairs:
        ops = _one_sided(base.groups[0], sample.groups[0])
        latencies = _latency(base.groups, base), _latency(sample.groups, sample)
        unjudged = Comparison(base_name, unit, "unclear", "", "p50", None, None, *latencies, ops, groups=tuple(lone))
        units = [side.plan.unit if side.plan else None for side in (base, sample)]
        verdict = sentences.cannot_compare(unjudged, units, alike=base.measures_as(sample), fewest=FEWEST_COMPARED)
        return dataclasses.replace(unjudged, verdict=verdict)

    pairs.sort(key=_urgency, reverse=True)
    groups = [_group_change(pair, base, sample) for pair in pairs]
    main, first = pairs[0], groups[0]
    layers = (change for pair in pairs for change in _scope_changes(pair))
    comparison = Comparison(
        base=base_name,
        unit=unit,
        change=main.judgement.change,
        verdict="",
        percentile=first.percentile,
        slower_by=first.slower_by,
        noise=round((main.judgement.high - main.judgement.low) / 2, 4),
        base_latency=first.base_latency,
        latency=first.latency,
        ops=_op_changes(main.base, main.new, main.judgement.moves.parts),
        group=first.name,
        confidence=first.confidence,
        groups=(*groups, *lone),
        scopes=tuple(sorted(layers, key=lambda each: (each.group != first.name, -abs(each.delta_ms)))[:_MOST_CHANGES]),
        differences=tuple(differences(base.conditions, sample.conditions)),
        base_crowding=base.conditions.crowding and round(base.conditions.crowding, 4),
        crowding=sample.conditions.crowding and round(sample.conditions.crowding, 4),
        loop_slower_by=round(math.expm1(loop_change(main.base, main.new)), 4) if machines.loops_compare else None,
    )
    verdict = sentences.verdict(comparison, machines, main.judgement, main.alike)
    return dataclasses.replace(comparison, verdict=verdict)


def _pairs(base: Sample, sample: Sample, machines: Machines) -> tuple[list[_Pair], list[GroupChange]]:
    """Return the groups that can be judged, and the rest."""
    pairs, lone, taken = [], [], set()
    for group in sample.groups:
        index = 0 if len(base.groups) == len(sample.groups) == 1 else counterpart(group, base.groups)
        others = [] if index is None else [named_as(base.groups[index], group)]
        taken.add(index)
        if others and min(len(others[0].latency), len(group.latency)) >= FEWEST_COMPARED:
            pairs.append(_Pair(others[0], group, judge(others[0], group, machines)))
        else:
            latencies = _latency(others, base), _latency([group], sample)
            lone.append(GroupChange(group.name, "unclear" if others else "appeared", *latencies))
    gone = (group for index, group in enumerate(base.groups) if index not in taken)
    return pairs, lone + [GroupChange(group.name, "vanished", _latency([group], base), Latency()) for group in gone]


def _urgency(pair: _Pair) -> tuple[bool, int, float]:
    found = pair.judgement
    size = abs(found.rise) if found.change in ("slower", "faster") else pair.count
    return pair.count >= FEWEST_TO_FAIL, _URGENCY.index(found.change), size


def _latency(groups: Sequence[GroupSample], side: Sample) -> Latency:
    if not groups:
        return Latency()
    latency, running = np.concatenate([each.latency for each in groups]), np.concatenate([g.running for g in groups])
    return latency_of(latency, side.window, running)


def _group_change(pair: _Pair, base: Sample, sample: Sample) -> GroupChange:
    found = pair.judgement
    return GroupChange(
        pair.new.name,
        found.change,
        _latency([pair.base], base),
        _latency([pair.new], sample),
        "high" if pair.count >= FEWEST_ROUNDS and pair.alike and found.change != "unclear" else "low",
        found.percentile,
        *(round(float(share), 4) for share in (found.slower_by, found.low, found.high, found.rise)),
    )


def _scope_changes(pair: _Pair) -> Iterator[ScopeChange]:
    for (kind, name), parts in pair.judgement.moves.layers.items():
        if kind == "op":
            before, after = (ms(side.over(parts, side.usual).sum()) for side in (pair.base, pair.new))
            yield ScopeChange(name, round(after - before, 6), before, after, pair.new.name)


def _op_changes(base: GroupSample, new: GroupSample, parts: Sequence[Key]) -> tuple[OpChange, ...]:
    parts = list(dict.fromkeys(parts))
    changes = []
    for part, old, now in zip(parts, base.over(parts, base.mean), new.over(parts, new.mean), strict=True):
        change: Literal["slower", "faster", "appeared", "vanished"] = "slower" if now > old else "faster"
        if not old or not now:
            change = "appeared" if now else "vanished"
        if old or now:
            changes.append(OpChange(*part, change, ms(old), ms(now), ms(now - old)))
    return tuple(sorted(changes, key=lambda each: (-abs(each.delta_ms), each.name))[:_MOST_CHANGES])


def _one_sided(base: GroupSample, new: GroupSample) -> tuple[OpChange, ...]:
    """All that can be told without rounds to compare: which ops one side ran and the other did not."""
    parts = [
        part
        for here, there in ((base, set(new.parts)), (new, set(base.parts)))
        for part, time, calls in zip(here.parts, here.mean, here.calls, strict=True)
        if part[0] == "op" and part not in there and time >= ALWAYS_TRACED_NS * calls
    ]
    return _op_changes(base, new, parts)


def find_outliers(samples: Mapping[str, Sample]) -> tuple[Outlier, ...]:
    """Return the hosts that are clearly slower than the median host, the worst first."""
    judged = {host: sample for host, sample in samples.items() if sample.count >= FEWEST_ROUNDS}
    if len(judged) < 2:
        return ()
    largest = max(judged.values(), key=lambda sample: sample.count)
    found: dict[str, Comparison] = {}
    for model in largest.groups:
        places = {host: counterpart(model, sample.groups) for host, sample in judged.items()}
        latencies = {host: judged[host].groups[at].latency for host, at in places.items() if at is not None}
        for percentile in (50, 99):  # A host with a slow tail can well be the median host by p50.
            levels = {host: float(np.percentile(latency, percentile)) for host, latency in latencies.items()}
            ranked = sorted(levels, key=levels.__getitem__)
            peer = ranked[(len(ranked) - 1) // 2]
            for host in ranked[::-1][: 2 * _MOST_OUTLIERS]:
                if host not in found and levels[host] > (1 + _OUTLIER) * levels[peer]:
                    comparison = compare(judged[peer], judged[host], peer, machine_counts=True)
                    sure = comparison.change == "slower" and comparison.confidence == "high"
                    if sure and (comparison.slower_by or 0) > _OUTLIER:
                        found[host] = comparison
    worst = sorted(found, key=lambda host: -(found[host].slower_by or 0))[:_MOST_OUTLIERS]
    return tuple(Outlier(host, found[host]) for host in worst)
