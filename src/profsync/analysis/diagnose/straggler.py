"""straggler: one rank holds up the others. All take as long over a step, but it comes last to each collective, and so
waits least in it. This is the one rule that needs several hosts, so it works on a summary of each.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from profsync.analysis.columns import ms, spread
from profsync.analysis.diagnose.case import PREEMPTION, time
from profsync.analysis.diagnose.waiting import in_collectives
from profsync.analysis.measure.breakdown import Key, break_down
from profsync.analysis.measure.facts import Facts
from profsync.analysis.present import wording
from profsync.analysis.read.frameworks.kernels import Purpose
from profsync.analysis.results import SPAN_WAIT, Diagnosis, Part, RankTime
from profsync.trace.model import Column
from profsync.units import format_count

_MOST_STEPS, _STEPS_LOOKED_INTO, _MOST_PARTS = 2000, 9, 50
_IN_STEP = 1.3  # Ranks whose steps differ by more are not waiting for each other.
# Shares of a step: from which a rank is named, and from which firmly. A process on a busy CPU can run at half speed
# for seconds, so there it must also take several times as long over its own work.
_ON_A_DEVICE, _ON_A_CPU = (0.02, 0.1), (0.25, 0.4)
_SLOWER_ON_A_CPU = 2.5
_MOSTLY, _NEARLY_ALWAYS = 0.6, 0.8  # Of the steps.
_ONE_PART = 0.5  # Of its extra time.
_RANK = re.compile(r"(?:rank|TP)[ _-]?(\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Rank:
    """A column has a line a step. `start` is on the viewer's axis, which begins at `origin` on the common clock."""

    host: str
    name: str
    on_device: bool
    origin: int
    start: Column
    latency: Column
    waited: Column
    parts: dict[Key, float]  # Of its usual step, less the collectives.

    @property
    def times(self) -> RankTime:
        step, waited = self.latency.mean(), np.minimum(self.waited, self.latency).mean()
        return RankTime(self.host, self.name, len(self.start), ms(step), ms(step - waited), ms(waited))


@dataclass(frozen=True)
class Straggler:
    """`beside` is the median of the other ranks. It made them wait for `share` of a step."""

    rank: Rank
    beside: Rank
    share: float
    diagnosis: Diagnosis


def ranks_of(host: str, facts: Facts) -> Iterator[Rank]:
    """Yield each process of a trace that has steps with collectives in them."""
    if facts.unit != "step" or facts.totals.devices.incomplete:
        return
    on_device = facts.totals.devices.communicate
    if not on_device and not len(facts.stalls[Purpose.COLLECTIVE]):
        return
    waited, trace = in_collectives(facts), facts.source.trace
    process = facts.source.process[facts.rounds["track"]]
    for number in (numbers := np.unique(process).tolist()):
        own, rank = np.flatnonzero(process == number)[:_MOST_STEPS], trace.processes[number].rank
        if rank is None and len(numbers) == 1 and (match := _RANK.search(host)):
            rank = int(match[1])
        name = f"rank{rank}" if rank is not None else host if len(numbers) == 1 else trace.processes[number].name
        columns = (facts.rounds["start"][own], facts.latency[own], waited[own])
        yield Rank(host, name, on_device, trace.origin_ns, *columns, _usual_parts(facts, own))


def _usual_parts(facts: Facts, rounds: Column) -> dict[Key, float]:
    source, each = facts.source, [break_down(facts, round_) for round_ in spread(rounds, _STEPS_LOOKED_INTO).tolist()]
    exchanges = np.flatnonzero(
        (source.host_purpose == Purpose.COLLECTIVE) | (source.device_purpose == Purpose.COLLECTIVE)
    )
    left_out = {("wait", SPAN_WAIT + source.labels[label]) for label in exchanges}
    left_out |= {key for step in each for key, label in step.labels.items() if label in exchanges}
    keys = {key for step in each for key in step.parts} - left_out
    parts = {key: float(np.median([step.parts.get(key, 0) for step in each])) for key in sorted(keys)}
    return dict(sorted(parts.items(), key=lambda part: -part[1])[:_MOST_PARTS])


def find_stragglers(ranks: Sequence[Rank]) -> list[Straggler]:
    """Return them, the worst first."""
    middle = sorted(ranks, key=lambda rank: rank.latency.mean())[len(ranks) // 2 :][:1]
    ranks = [
        rank for rank in ranks if 1 / _IN_STEP <= rank.latency.mean() / max(middle[0].latency.mean(), 1) <= _IN_STEP
    ]
    if len(ranks) < 2:
        return []
    waited = np.array([rank.waited[_same_steps(rank, middle[0])] for rank in ranks])
    order = np.argsort(waited.sum(axis=1), kind="stable").tolist()
    found: list[Straggler] = []
    for number in order[: max(len(order) - 1, 1)]:
        others = [each for each in order if each != number]
        lead = np.median(waited[others], axis=0) - waited[number]
        straggler = _judge(ranks[number], ranks[others[len(others) // 2]], lead, len(others))
        if not straggler or (found and straggler.diagnosis.confidence == "low"):
            break
        found.append(straggler)
    return found


def _same_steps(rank: Rank, other: Rank) -> Column:
    """Return the step of a rank that goes with each of another's. Clocks can differ, so equal counts go by order."""
    if len(rank.start) == len(other.start):
        return np.arange(len(rank.start))
    middles = other.start + other.latency // 2 + (other.origin - rank.origin)
    steps: Column = np.maximum(np.searchsorted(rank.start, middles, "right") - 1, 0)
    return steps


def _judge(rank: Rank, beside: Rank, lead: Column, others: int) -> Straggler | None:
    """`lead` is how much longer the others waited in each step."""
    named, firmly = _ON_A_DEVICE if rank.on_device else _ON_A_CPU
    extra, step = float(np.median(lead)), max(float(np.median(rank.latency)), 1)
    last = int((lead > 0).sum())
    if extra < named * step or (last < _MOSTLY * len(lead) and len(lead) > 2):
        return None
    own, usual = (float(np.median(np.maximum(each.latency - each.waited, 1))) for each in (rank, beside))
    firm = extra >= firmly * step and len(lead) > 1 and (lead > extra / 3).mean() >= _NEARLY_ALWAYS
    firm &= rank.on_device or (own >= _SLOWER_ON_A_CPU * usual and extra >= PREEMPTION)

    grown = {key: part - beside.parts.get(key, 0) for key, part in rank.parts.items()}
    key = max(grown, key=grown.__getitem__, default=None)
    more_in_ops = sum(more for (kind, _), more in grown.items() if kind == "op")
    reason, advice = "", "compare its machine and its share of the data with the others'"
    if key and grown[key] >= _ONE_PART * extra and (key[0] == "wait" or grown[key] >= 0.8 * more_in_ops):
        what = wording.phrase(Part(*key, 0))
        reason = f": {what} takes it {time(rank.parts[key])} against {time(beside.parts.get(key, 0))}"
        advice = f"look at why that is slower on {rank.name} alone: its disk, its machine or its share of the data"
    elif more_in_ops >= _ONE_PART * extra:
        reason = ": many of its ops take longer"
        advice = "see whether it has a bigger share of the data, or a slower, hotter or shared processor"
    headline = f"the straggler is {rank.name}, which holds up the other{f' {others:,} ranks' if others > 1 else ''}"
    headline += f" by {time(extra)} of a step's {time(step)}{reason}"
    least, most = (time(float(np.median(each.waited))) for each in (rank, beside))
    diagnosis = Diagnosis(
        code="straggler",
        group=None,
        subject=rank.name,
        count=last,
        extra_ms=ms(extra),
        confidence="high" if firm else "low",
        summary=wording.sentence("unsure: " * (not firm) + headline),
        evidence=f"it waited least in collectives in {last:,} of {format_count(len(lead), 'step')}: "
        f"{least} a step, where {beside.name} waited {most}",
        advice=advice,
        offsets_ms=tuple(map(ms, rank.start[:1])),
    )
    return Straggler(rank, beside, extra / step, diagnosis)
