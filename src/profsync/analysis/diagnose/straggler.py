"""straggler: one rank holds up the others. All take as long over a step, but it comes last to each collective, and so
waits least in it. This is the one rule that needs several hosts, so it works on what is kept of each.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from profsync.analysis.diagnose.case import PREEMPTION
from profsync.analysis.diagnose.rule import Figures, Words
from profsync.analysis.measure.cores import RESOLUTION
from profsync.analysis.measure.ranks import Rank
from profsync.analysis.measure.timeline import DOUBLED
from profsync.trace.model import Column

_SEEN = [
    "it waited least in {last:,} of {steps:step}: {least:time} a step, where {beside} waited {most:time}",
    "once it was {worst:time} late",
]
_HOLDS_UP = "the straggler is {subject}, which holds up {others:other rank} by {extra:time} of a step's {step:time}"
WORDS = {
    "one_part": Words(_HOLDS_UP + ": {part:part} takes it {part_time:time} against {usual_part_time:time}", _SEEN),
    "many_ops": Words(_HOLDS_UP + ": many of its ops take longer", _SEEN),
    "unknown": Words(_HOLDS_UP, _SEEN),
    "sometimes": Words(
        "{subject} was late by {extra:time} in {hit:,} of {steps:step}, which held up {others:other rank}", _SEEN
    ),
}
_IN_STEP = 1.3  # Ranks whose steps differ by more are not waiting for each other.
_LEAST_SHARE = 0.02  # Of a step. Devices are that regular.
_MOSTLY = 0.8  # Of the steps, or of the extra time in ops.


@dataclass(frozen=True)
class Straggler:
    """It made the others wait by `added` in the steps that it `hit`. `beside` is the median one of them."""

    rank: Rank
    beside: Rank
    others: int
    form: str
    hit: Column
    added: Column
    share: float
    has_lookalike: bool
    figures: Figures


def find_stragglers(ranks: Sequence[Rank]) -> list[Straggler]:
    """Return them, the worst first."""
    if len(ranks) < 2:
        return []
    middle = sorted(ranks, key=lambda rank: rank.latency.mean())[len(ranks) // 2]
    ranks = [rank for rank in ranks if 1 / _IN_STEP <= rank.latency.mean() / max(middle.latency.mean(), 1) <= _IN_STEP]
    same_steps = [_same_steps(rank, middle) for rank in ranks]
    waited = np.array([rank.waited[steps] for rank, steps in zip(ranks, same_steps, strict=True)])
    order = np.argsort(waited.sum(axis=1), kind="stable").tolist()
    found: list[Straggler] = []
    for number in order[:-1]:
        others = [other for other in order if other != number]
        lead = np.median(waited[others], axis=0) - waited[number]
        straggler = _if_late(ranks[number], ranks[others[len(others) // 2]], len(others), lead, same_steps[number])
        if not straggler or (found and straggler.has_lookalike):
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


def _if_late(rank: Rank, beside: Rank, others: int, lead: Column, steps: Column) -> Straggler | None:
    """`lead` is how much longer the others waited in each of its `steps`."""
    lead = np.minimum(lead, rank.latency[steps])
    extra, step = float(np.median(lead)), max(float(np.median(rank.latency)), 1)
    figures = {
        "others": others,
        "steps": len(lead),
        "last": np.count_nonzero(lead > 0),
        "step": step,
        "beside": beside.name,
        "least": np.median(rank.waited),
        "most": np.median(beside.waited),
    }
    if extra >= (_LEAST_SHARE if rank.on_device else 10 * _LEAST_SHARE) * step:
        own, usual = (float(np.median(np.maximum(each.latency - each.waited, 1))) for each in (rank, beside))
        steady = len(lead) > 1 and np.mean(lead > extra / 3) >= _MOSTLY
        clear = rank.on_device or (own >= DOUBLED * usual and extra >= RESOLUTION)
        figures["worst"] = lead.max() if lead.max() > step + extra else None
        form, reason = _reason(rank, beside, extra)
        return Straggler(
            rank, beside, others, form, steps, lead, extra / step, not (steady and clear), figures | reason
        )
    late = lead > max(step, 4 * PREEMPTION)
    if not late.any():
        return None
    share = float(lead[late].sum() / rank.latency[steps[late]].sum())
    return Straggler(rank, beside, others, "sometimes", steps[late], lead[late], share, late.sum() == 1, figures)


def _reason(rank: Rank, beside: Rank, extra: float) -> tuple[str, dict[str, object]]:
    grown = {key: time - beside.parts.get(key, 0) for key, time in rank.parts.items()}
    part = max(grown, key=grown.__getitem__, default=None)
    more_in_ops = sum(more for (kind, _), more in grown.items() if kind == "op")
    if part and 2 * grown[part] >= extra and (part[0] == "wait" or grown[part] >= _MOSTLY * more_in_ops):
        return "one_part", {"part": part, "part_time": rank.parts[part], "usual_part_time": beside.parts.get(part, 0)}
    return "many_ops" if 2 * more_in_ops >= extra else "unknown", {}
