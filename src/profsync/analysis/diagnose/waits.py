"""What the rules for a loop's waits, and for an idle device, have in common."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from profsync.analysis.columns import Cover
from profsync.analysis.diagnose.case import PREEMPTION, Case
from profsync.analysis.diagnose.rule import Candidate, has_device, has_rounds
from profsync.analysis.measure.facts import Facts
from profsync.trace.model import Column

_STEADY = 0.9  # The steps with the longest waits are left out, since a few stalls do not make a loop slow throughout.


def waited(case: Case, wait: Column, found: Candidate) -> Iterator[Candidate]:
    """Given each round's wait, yield the candidate that all of them wait, and then that a few do."""
    timeline = case.timeline
    length = np.maximum(np.minimum(timeline.period, timeline.latency + wait), 1)  # A wait can be just before its step.
    wait = np.minimum(wait, length)
    steady = np.argsort(wait, kind="stable")[: max(round(_STEADY * len(wait)), min(len(wait), 2))]
    share = float(wait[steady].sum() / length[steady].sum())
    hit = np.flatnonzero((wait > 0) & (4 * wait >= share * length))
    figures = {**found.figures, "share": share}
    if len(hit):
        yield replace(found, form="always", hit=hit, added=wait[hit], share=share, figures=figures)
    more = wait - np.median(wait)
    hit = np.flatnonzero(more > np.maximum(PREEMPTION, np.median(length) / 2))
    if len(hit):
        yield replace(found, form="sometimes", hit=hit, added=more[hit])


def idled(case: Case, lost: int, found: Candidate) -> Candidate:
    """Return the candidate that the main device lost so much time. Where kernels are missing, it only seems idle."""
    devices, count = case.facts.totals.devices, case.facts.count
    device = devices.main
    assert device
    share = min(lost / device.in_use, 1)
    return replace(
        found,
        hit=np.arange(count),
        added=np.full(count, lost / max(count, 1)),
        share=share,
        has_lookalike=found.has_lookalike or devices.incomplete,
        during=found.during or Cover.of(np.array([device.first]), np.array([device.first])),
        lost=0 if count else lost,
        figures={"device": device.name, "share": share, **found.figures},
    )


def commonest(facts: Facts, stalls: Column) -> str:
    return facts.source.labels[int(np.argmax(np.bincount(stalls["label"], stalls["end"] - stalls["start"])))]


def loops(case: Case) -> bool:
    return case.facts.unit == "step" or (has_device(case) and not has_rounds(case))
