"""cold_start: the first run of a model, or of a device, paid for setting it up."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from profsync.analysis.columns import NS_PER_MS, Cover
from profsync.analysis.diagnose.case import PREEMPTION, Case
from profsync.analysis.diagnose.rule import Candidate, Proof, Rule, Words, has_device, has_rounds, serves
from profsync.analysis.measure.first_runs import set_ups
from profsync.analysis.read.frameworks import Sign
from profsync.trace.model import Column

_FOLDED = "TensorFlow folded the graph's constants first, as it does on a graph's first run"
_HIDDEN = [
    _FOLDED,
    "most of that set-up comes before a {unit}'s span, so callers waited longer than the trace shows",
    "the server counted {building:time} for building and optimising graphs",
]
_WORDS = {
    "set_up": Words("a cold start added at least {extra:time} to {some}, {at}", _HIDDEN),
    "hidden": Words("a cold start delayed {some}, {at}", _HIDDEN),
    "first_run": Words(
        "a cold start added {extra:time} to {some}, {at}",
        [
            "it was the first to run these ops, and those that followed were fast",
            "{profiler:if}starting the profiler slows the first one too",
        ],
    ),
    "first_launch": Words(
        "a cold start held up {device} for {launch:time}",
        ["its first launch took that long, as when the driver starts and loads kernels"],
    ),
}
_COLD = 3  # A first round is cold if its extra time is this many times the median.
_LATE_GAPS = 6  # A group that is absent for this many of its usual gaps, and then keeps coming, is new.


def _find(case: Case) -> Iterator[Candidate]:
    if has_rounds(case):
        yield from _after_set_up(case)
        yield from _first_runs(case)
    yield from _first_launch(case)


def _extra(case: Case, rounds: Column) -> Column:
    """A group of one has no median to stand out from, so it is set against all the rest."""
    facts = case.facts
    lone = np.bincount(facts.group)[facts.group[rounds]] == 1
    return np.maximum(np.where(lone, facts.latency[rounds] - np.median(facts.latency), case.timeline.extra[rounds]), 0)


def _subject(case: Case, round_: int) -> str | None:
    return case.facts.groups[case.facts.group[round_]].name if len(case.facts.groups) > 1 else None


def _after_set_up(case: Case) -> Iterator[Candidate]:
    facts, timeline = case.facts, case.timeline
    before = {found.round: found for found in set_ups(facts, timeline) if found.most > PREEMPTION}
    inside = np.setdiff1d(facts.signs[Sign.FOLDING]["round"], -1)
    # Eager ops are set up this way too, at little cost. What most rounds do is no first run.
    inside = inside[(_extra(case, inside) > PREEMPTION) & (2 * len(inside) <= facts.count)]
    hit = np.unique(np.array([*before, *inside], int))
    if not len(hit):
        return
    added = _extra(case, hit)
    hides = max((found.most for found in before.values()), default=0)
    counted = facts.metrics.graph_build_ms + facts.metrics.graph_optimization_ms if facts.metrics else 0
    shows = np.median(added) > PREEMPTION
    yield Candidate(
        form="set_up" if shows else "hidden",
        proof=Proof.RECORDED,
        hit=hit,
        added=added,
        subject=_subject(case, hit[0]),
        figures={"building": counted * NS_PER_MS or None},
        hides=hides,
        lost=len(before) * min(hides, 4 * PREEMPTION),
    )


def _first_runs(case: Case) -> Iterator[Candidate]:
    timeline = case.timeline
    for group in case.facts.groups:
        first, rest = int(group.members[0]), group.members[1:]
        later = rest[timeline.start[rest] > timeline.end[first]]
        if len(later) < 3 or timeline.extra[first] < max(
            _COLD * timeline.median[first], 2 * timeline.extra[later].max()
        ):
            continue
        gap = (timeline.start[rest[-1]] - timeline.start[first]) / len(rest)
        was_there = timeline.start[first] < _LATE_GAPS * gap
        could_be_profiler = has_device(case) and was_there
        # A server can have run for days before its capture, and any request can be the first in it.
        could_be_slow_op = was_there and serves(case) and any(place.excess.round == first for place in case.places)
        yield Candidate(
            form="first_run",
            proof=Proof.PATTERN,
            hit=np.array([first]),
            added=timeline.extra[[first]],
            subject=_subject(case, first),
            figures={"profiler": could_be_profiler},
            has_lookalike=bool(could_be_profiler or could_be_slow_op),
        )


def _first_launch(case: Case) -> Iterator[Candidate]:
    """In a trace with rounds, this shows as a first run."""
    device, launches = case.facts.totals.devices.main, case.facts.signs[Sign.LONG_LAUNCH]
    if has_rounds(case) or not device:
        return
    first = launches[launches["start"] < device.first][:1]
    length = int((first["end"] - first["start"]).sum())
    if length > max(4 * PREEMPTION, device.extent):
        yield Candidate(
            form="first_launch",
            proof=Proof.RECORDED,
            subject=device.name,
            figures={"device": device.name, "launch": length},
            during=Cover.of_rows(first),
            hides=length,
            lost=length,
        )


RULE = Rule(
    code="cold_start",
    name="a cold start",
    applies=lambda case: has_rounds(case) or has_device(case),
    find=_find,
    words=_WORDS,
)
