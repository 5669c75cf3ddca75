"""Boils a trace down to what a comparison needs: the figures of each group, in each of a few stretches of time.

Requests of one capture are not independent. The machine's load drifts, and more of them do not average that away. So it
is the stretches that count as observations.
"""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from profsync.analysis.columns import spread
from profsync.analysis.compare.conditions import Conditions, conditions_of, pool_conditions
from profsync.analysis.compare.shifts import logs
from profsync.analysis.measure import scopes
from profsync.analysis.measure.breakdown import Key, break_down
from profsync.analysis.measure.facts import Facts
from profsync.analysis.read import frameworks
from profsync.analysis.read.rounds import Basis, Plan
from profsync.analysis.results import BATCH_WAIT, SPAN_WAIT, Diagnosis
from profsync.trace.model import Column
from profsync.vitals import Vital

STRETCHES = 10
_FASTEST = 10  # The percentile. Other work on a machine stretches most runs of an op, but leaves the fastest alone.
_VERSION = re.compile(r":\d+$")


@dataclass(frozen=True)
class GroupSample:
    """Times are nanoseconds for one round. With no rounds, the whole trace counts as one, in no stretch."""

    name: str
    latency: Column
    running: Column
    parts: Sequence[Key]  # Ops, the user's spans, and the wait for a batch.
    mean: Column  # By part.
    calls: Column  # By part: how often it ran in a round.
    usual: Column  # By part: its time in the median round.
    fastest: Column  # By stretch and part.
    fastest_rounds: Column  # By stretch.
    median_rounds: Column  # By stretch.
    loop: Column  # By stretch: the logarithm of the microseconds that the fixed loop took, or 0.
    diagnoses: Sequence[Diagnosis] = ()

    def over(self, parts: Sequence[Key], figures: Column) -> Column:
        """Return figures by part for another list of parts, with 0 for those that this lacks."""
        place = {part: index for index, part in enumerate(self.parts)}
        padded = np.concatenate((figures, np.zeros((*figures.shape[:-1], 1), figures.dtype)), axis=-1)
        return padded[..., [place.get(part, -1) for part in parts]]


@dataclass(frozen=True)
class Sample:
    plan: Plan | None
    window: float
    groups: Sequence[GroupSample]
    conditions: Conditions

    @property
    def count(self) -> int:
        return sum(len(group.latency) for group in self.groups)

    def measures_as(self, other: Sample) -> bool:
        """Whether their rounds are the same thing. A step can hold any number of requests."""
        ours, theirs = self.plan, other.plan
        if not ours or not theirs:
            return False
        if ours.basis is not theirs.basis:
            return ours.unit == theirs.unit == "request"
        return ours.basis is not Basis.SPANS or ours.name == theirs.name


def sample_of(facts: Facts, diagnoses: Sequence[Diagnosis], most: int) -> Sample:
    """Look inside at most so many rounds of each group."""
    window, under = facts.totals.window, conditions_of(facts)
    if facts.unit is None:
        return Sample(None, window, [_whole_trace(facts)], under)
    groups = [_group(facts, group.name, group.members, most, diagnoses) for group in facts.groups]
    return Sample(facts.plan, window, groups, under)


def _whole_trace(facts: Facts) -> GroupSample:
    time, calls = Counter[Key](), Counter[Key]()
    for sums in (facts.totals.ops, facts.totals.kernels):
        for label in np.flatnonzero(sums.count).tolist():
            part: Key = ("op", frameworks.plain_name(frameworks.split_op(facts.source.labels[label])[0]))
            time[part] += int(sums.total[label])
            calls[part] += int(sums.count[label])
    mean, often = (np.array(list(each.values()), np.float32) for each in (time, calls))
    nothing = np.zeros(0)
    return GroupSample(
        "all", nothing, nothing, list(time), mean, often, mean, np.zeros((0, len(time))), nothing, nothing, nothing
    )


def _group(facts: Facts, name: str, members: Column, most: int, diagnoses: Sequence[Diagnosis]) -> GroupSample:
    stretches = np.array_split(members, min(STRETCHES, len(members)))
    rows: list[list[dict[Key, float]]] = []
    calls = Counter[Key]()
    for stretch in stretches:
        breakdowns = [break_down(facts, each) for each in spread(stretch, most // STRETCHES).tolist()]
        rows.append([each.parts for each in breakdowns])
        for each in breakdowns:
            calls.update(each.calls)
    seen = {part: None for stretch in rows for row in stretch for part in row}
    # Interned, since a run can have a thousand hosts with the same thousands of ops.
    parts = [(kind, sys.intern(text)) for kind, text in seen if kind == "op" or _is_telling_wait(text)]
    tables = [np.array([[row.get(part, 0) for part in parts] for row in stretch], np.float32) for stretch in rows]
    medians = np.array([np.median(table, axis=0) for table in tables])
    fastest = np.array([np.percentile(table, _FASTEST, axis=0) for table in tables], np.float32)
    # The first request in a batch waits the longest and the last hardly at all, so the shortest waits tell nothing.
    is_queue = np.array([part == ("wait", BATCH_WAIT) for part in parts], bool)
    return GroupSample(
        name=name,
        latency=facts.latency[members],
        running=facts.running[members],
        parts=parts,
        mean=np.concatenate(tables).mean(axis=0),
        calls=np.array([calls[part] for part in parts], np.float32) / sum(map(len, rows)),
        usual=np.median(medians, axis=0),
        fastest=np.where(is_queue, medians, fastest),
        fastest_rounds=np.array([np.percentile(facts.latency[stretch], _FASTEST) for stretch in stretches]),
        median_rounds=np.array([np.median(facts.latency[stretch]) for stretch in stretches]),
        loop=np.array([_loop_after(facts, stretch) for stretch in stretches]),
        diagnoses=[diagnosis for diagnosis in diagnoses if diagnosis.group in (None, name)],
    )


def _loop_after(facts: Facts, rounds: Column) -> float:
    """The loop runs where the server has just been, so the reading that follows a round is of that round's core."""
    loop = facts.readings[Vital.LOOP]
    if not loop:
        return 0
    following = np.minimum(np.searchsorted(loop.at, facts.rounds["end"][rounds]), len(loop.at) - 1)
    return float(logs(loop.values[following] / 1000).mean())


def _is_telling_wait(name: str) -> bool:
    """The other waits are for a thread or a core, and follow the load."""
    return name == BATCH_WAIT or name.startswith(SPAN_WAIT)


def named_as(group: GroupSample, other: GroupSample) -> GroupSample:
    """Give its ops the other's outermost scope. That is the model's name, which Keras numbers anew for each export."""
    old, new = (
        scopes.common_scope(
            {name: time for (kind, name), time in zip(each.parts, each.mean, strict=True) if kind == "op"}
        )
        for each in (group, other)
    )
    if not old or not new or old == new:
        return group
    parts = [(kind, new + name[len(old) :] if name.startswith(f"{old}/") else name) for kind, name in group.parts]
    return replace(group, parts=parts)


def likeness(group: GroupSample, other: GroupSample) -> float:
    """Return the share of time in parts that both have, on the side where that is less."""
    return min(
        float(each.mean[[part in among for part in each.parts]].sum() / max(each.mean.sum(), 1))
        for each, among in ((group, set(other.parts)), (other, set(group.parts)))
    )


def loop_change(base: GroupSample, new: GroupSample) -> float:
    """Return the logarithm of how much longer the fixed loop took on the new side's cores."""
    return float(new.loop.mean() - base.loop.mean())


def counterpart(group: GroupSample, others: Sequence[GroupSample]) -> int | None:
    """Return the one that is the same model: it runs much the same ops, or has the name, whatever the version."""
    scores = []
    for other in others:
        named = _VERSION.sub("", group.name) == _VERSION.sub("", other.name)
        scores.append(likeness(named_as(other, group), group) + named / 2 + (group.name == other.name) / 4)
    return int(np.argmax(scores)) if max(scores, default=0) >= 0.5 else None


def pool(hosts: Collection[Sample]) -> Sample:
    """Make one sample of a run's hosts, each of whose stretches counts."""
    main = max(hosts, key=lambda sample: sample.count)
    kinds = [[group] for group in main.groups]
    for sample in hosts:
        for group in sample.groups if sample is not main and sample.measures_as(main) else ():
            index = counterpart(group, [kind[0] for kind in kinds])
            if index is None:
                kinds.append([group])
            else:
                kinds[index].append(group)
    window, under = max(host.window for host in hosts), pool_conditions([host.conditions for host in hosts])
    return Sample(main.plan, window, [_pooled(kind) for kind in kinds], under)


def _pooled(groups: Sequence[GroupSample]) -> GroupSample:
    if len(groups) == 1:
        return groups[0]
    parts = list({part: None for group in groups for part in group.parts})
    weights = [len(group.latency) for group in groups]
    kept = spread(np.arange(sum(len(group.fastest) for group in groups)), 4 * STRETCHES)
    return GroupSample(
        name=groups[0].name,
        latency=np.concatenate([group.latency for group in groups]),
        running=np.concatenate([group.running for group in groups]),
        parts=parts,
        mean=np.average([group.over(parts, group.mean) for group in groups], axis=0, weights=weights),
        calls=np.average([group.over(parts, group.calls) for group in groups], axis=0, weights=weights),
        usual=np.median([group.over(parts, group.usual) for group in groups], axis=0),
        fastest=np.concatenate([group.over(parts, group.fastest) for group in groups])[kept],
        fastest_rounds=np.concatenate([group.fastest_rounds for group in groups])[kept],
        median_rounds=np.concatenate([group.median_rounds for group in groups])[kept],
        loop=np.concatenate([group.loop for group in groups])[kept],
        diagnoses=[diagnosis for group in groups for diagnosis in group.diagnoses],
    )
