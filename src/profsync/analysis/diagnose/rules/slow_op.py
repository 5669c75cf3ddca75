"""slow_op: one op, one layer or the ops of one type took far longer than usual, and the rest did not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from profsync.analysis.columns import mostly
from profsync.analysis.diagnose.case import PREEMPTION, Case
from profsync.analysis.diagnose.rule import (
    A_USUAL_ROUND,
    FEW,
    OPS,
    Candidate,
    Proof,
    Rule,
    Words,
    has_device,
    has_rounds,
    serves,
)
from profsync.analysis.measure.breakdown import Key
from profsync.analysis.measure.places import Place, by_place
from profsync.analysis.read import frameworks

_ADDED = " added {extra:time} to {some}, which took {took}"
_SEEN = [
    "{usual:if}it usually takes {usual:time}, and the rest did not grow with it",
    "{usual:unless}the usual {unit} does not run it",
    "{same_shapes:if}its inputs had the usual shapes",
    "{blocked:if}it used little CPU meanwhile, so it was waiting for something",
    "{computing:if}it was computing, and did not wait for a core",
    "{main_op:if}it is most of the model, so {lookalikes} would look the same",
    "{contended:if}the cores were full, so waiting for other requests' ops would look the same",
]
_WORDS = {
    "op": Words("op {subject:op}" + _ADDED, _SEEN),
    "layer": Words("layer {subject:op}" + _ADDED, _SEEN),
    "type": Words("the {subject} ops" + _ADDED, _SEEN),
    "always_blocked": Words(
        "{some} are blocked for {extra:time} in op {subject:op}",
        ["the median one computed for only {computed:time} of its {median:time}, and did not wait for a core"],
    ),
}
_ONE_OP = 0.7  # Of its layer's extra time. With less, the layer is named.


def _find(case: Case) -> Iterator[Candidate]:
    for places in by_place(case.facts, case.places):
        if places[0].kind != "wait":
            yield _in_a_few(case, places)
    if case.cores.measured and serves(case) and not has_device(case):
        for group in range(len(case.facts.groups)):
            yield from _always_blocked(case, group)


def _in_a_few(case: Case, places: Sequence[Place]) -> Candidate:
    worst, usual_round = places[0], places[0].excess.usual
    grown: Counter[Key] = Counter()
    for place in places:
        grown.update(place.grown)
    op, most = grown.most_common(1)[0]
    is_one = most >= _ONE_OP * grown.total()
    usual = usual_round.parts.get(op, 0) if is_one else worst.usual
    hit = np.array([place.excess.round for place in places])
    added = np.array([min(place.grown.get(op, 0), place.added) if is_one else place.added for place in places])

    same_shapes = any(growth.same_shapes for growth in case.growths if growth.excess is worst.excess)
    blocked = case.cores.were_blocked(hit, added)
    main_op = mostly(usual, usual_round.running)
    contended = case.cores.are_full and np.median(added) < PREEMPTION
    label = next(place.excess.breakdown.labels[op] for place in places if op in place.grown)
    return Candidate(
        form="op" if is_one else worst.kind,
        proof=Proof.PLACE,
        hit=hit,
        added=added,
        subject=op[1] if is_one else worst.name,
        chance=replace(worst, usual=usual).chance(usual_round.running),
        has_lookalike=bool(main_op or contended),
        figures={
            "usual": usual,
            "same_shapes": same_shapes,
            "blocked": blocked,
            "computing": mostly(case.cores.computing[hit].sum(), case.timeline.latency[hit].sum()),
            "main_op": main_op,
            "lookalikes": "a stall of the machine" if same_shapes or blocked else "a bigger input or a slow machine",
            "contended": contended,
            "runs_python": frameworks.runs_python(case.facts.source.labels[label]),
        },
    )


def _always_blocked(case: Case, group: int) -> Iterator[Candidate]:
    """No request stands out, but one op takes far more time than the usual request takes CPU."""
    facts, usual, members = case.facts, case.explainer.usual(group), case.facts.groups[group].members
    op = max(usual.parts, key=usual.parts.__getitem__)
    blocked = min(float(np.median(case.cores.blocked[members])), usual.parts[op])
    hit = members[mostly(case.cores.blocked[members], blocked)]
    if op[0] == "op" and len(hit) >= FEW and blocked > case.stall and mostly(blocked, usual.latency):
        label = facts.source.labels[usual.nearest.labels.get(op, 0)]
        yield Candidate(
            form="always_blocked",
            proof=Proof.PLACE,
            hit=hit,
            added=np.full(len(hit), blocked),
            share=blocked / usual.latency,
            subject=op[1],
            figures={
                "computed": np.median(case.cores.computing[hit]),
                "blocked": True,
                "runs_python": frameworks.runs_python(label),
            },
        )


RULE = Rule(code="slow_op", name="a slow op", applies=has_rounds, needs=[A_USUAL_ROUND, OPS], find=_find, words=_WORDS)
