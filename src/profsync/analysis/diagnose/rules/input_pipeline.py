"""input_pipeline: a loop's steps wait for their batch."""

from __future__ import annotations

from collections.abc import Iterator

from profsync.analysis.diagnose.case import Case
from profsync.analysis.diagnose.rule import Candidate, Proof, Rule, Words
from profsync.analysis.diagnose.waits import commonest, idled, loops, waited
from profsync.analysis.measure.engine import is_engine
from profsync.analysis.read import frameworks, steps
from profsync.analysis.read.frameworks.kernels import Purpose

_SEEN = ["{idle} stood idle while the host was in {subject:op}"]
_WORDS = {
    "always": Words("{some} spent {extra:time} waiting for input: {share:share} of the time", _SEEN),
    "sometimes": Words("{some} spent {extra:time} more than usual waiting for input", _SEEN),
    "no_steps": Words("{device} spent {share:share} of its time waiting for input", _SEEN),
}


def _find(case: Case) -> Iterator[Candidate]:
    facts, device = case.facts, case.facts.totals.devices.main
    stalls = device.input_stalls if device else facts.stalls[Purpose.INPUT]
    if not len(stalls):
        return
    label = commonest(facts, stalls)
    found = Candidate(
        form="no_steps",
        proof=Proof.RECORDED,
        subject=frameworks.split_op(label)[0].removesuffix("Op::DoCompute"),
        has_lookalike=facts.totals.devices.incomplete,
        figures={
            "idle": device.name if device else "the loop",
            "tf_data": "GetNext" in label,
            "prefetches": any("Prefetch" in name and name.startswith("Iterator::") for name in facts.source.labels),
            "no_workers": "SingleProcess" in label,
            "loader_workers": "DataLoader" in label and "SingleProcess" not in label,
            "own_loader": "GetNext" not in label and "DataLoader" not in label,
        },
    )
    if facts.count:
        yield from waited(case, steps.stalled(facts.rounds, stalls), found)
    elif device:
        yield idled(case, device.idle.input, found)


RULE = Rule(
    code="input_pipeline",
    name="waiting for input",
    applies=lambda case: loops(case) and not is_engine(case.facts),
    find=_find,
    words=_WORDS,
)
