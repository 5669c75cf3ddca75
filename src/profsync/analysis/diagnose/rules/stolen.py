"""cpu_starved, of a whole virtual machine: its threads were on a core, which the hypervisor had given to another."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from profsync.analysis.diagnose.case import PREEMPTION, Case
from profsync.analysis.diagnose.rule import FEW, Candidate, Proof, Rule, Words, has_rounds
from profsync.vitals import Vital

_WORDS = {
    "hypervisor": Words(
        "{some} waited about {extra:time} for a core that the hypervisor gave to other machines, and took {took}",
        ["the node's kernel counted {stolen:.2f} cores as stolen, beside the {busy:.2f} that it used"],
    )
}


def _find(case: Case) -> Iterator[Candidate]:
    stolen, readings = case.cores.stolen, case.facts.readings
    figures = {"stolen": readings[Vital.NODE_STOLEN].rate, "busy": readings[Vital.NODE_BUSY].rate}
    # It is counted for the whole node, so a cause that is the server's own goes first.
    found = Candidate(form="hypervisor", proof=Proof.SYMPTOM, subject="hypervisor", figures=figures)
    hit = np.flatnonzero(stolen)
    yield replace(found, hit=hit, added=stolen[hit], share=stolen.sum() / case.timeline.latency.sum())
    worst = np.flatnonzero(case.timeline.is_slow & (stolen > PREEMPTION))
    yield replace(found, hit=worst, added=stolen[worst], has_lookalike=len(worst) < FEW)


RULE = Rule(
    code="cpu_starved",
    name="waiting for a core",
    applies=lambda case: has_rounds(case) and bool(case.cores.stolen.any()),
    find=_find,
    words=_WORDS,
)
