"""slow_op: one op, one layer or the ops of one type took far longer than usual, and the rest did not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from profsync.analysis.diagnose.case import Case
from profsync.analysis.diagnose.rule import (
    A_USUAL_ROUND,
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
from profsync.vitals import Vital

_ADDED = " added {extra:time} to {some}, which took {took}"
_SEEN = [
    "it usually takes {usual:time}, and the rest did not grow with it",
    "{same_shapes:if}its inputs had the usual shapes",
    "{blocked:if}it used little CPU meanwhile, so it was waiting for something",
    "{computing:if}it was computing, and did not wait for a core",
    "{main_op:if}it is most of the model, so a bigger input or a slow machine would look the same",
]
_WORDS = {
    "op": Words("op {subject:op}" + _ADDED, _SEEN),
    "layer": Words("layer {subject:op}" + _ADDED, _SEEN),
    "type": Words("the {subject} ops" + _ADDED, _SEEN),
    "always_blocked": Words(
        "{some} are blocked for {extra:time} in op {subject:op}",
        ["while ops ran, the server's threads were on a core or waiting for one only {ready:share} of the time"],
    ),
}
_ONE_OP = 0.7  # Of its layer's extra time. With less, the layer is named.


def _find(case: Case) -> Iterator[Candidate]:
    for places in by_place(case.facts, case.places):
        if places[0].kind != "wait":
            yield _in_a_few(case, places)
    if case.cores.measured and serves(case) and not has_device(case):
        yield from _always_blocked(case)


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

    share = usual / max(usual_round.running, 1)
    same_shapes = any(growth.same_shapes for growth in case.growths if growth.excess is worst.excess)
    blocked = case.cores.measured and 2 * np.median(case.cores.blocked[hit] / np.maximum(added, 1)) > 1
    main_op = share > 0.5 and not blocked and not same_shapes
    label = next(place.excess.breakdown.labels[op] for place in places if op in place.grown)
    return Candidate(
        form="op" if is_one else worst.kind,
        proof=Proof.PLACE,
        hit=hit,
        added=added,
        subject=op[1] if is_one else worst.name,
        chance=share,
        has_lookalike=main_op,
        figures={
            "usual": usual,
            "same_shapes": same_shapes,
            "blocked": blocked,
            "computing": case.cores.measured and not blocked,
            "main_op": main_op,
            "runs_python": frameworks.runs_python(case.facts.source.labels[label]),
        },
    )


def _always_blocked(case: Case) -> Iterator[Candidate]:
    """No request stands out, but the ops take far more time than they take CPU."""
    facts, usual = case.facts, case.explainer.usual(0)
    op = max(usual.parts, key=usual.parts.__getitem__)
    ready = (facts.readings[Vital.ON_CORE].rate + facts.readings[Vital.WAITING_FOR_CORE].rate) * case.timeline.extent
    ready /= max(facts.rounds["running"].sum() + facts.batches["running"].sum(), 1)
    hit = facts.groups[0].members
    blocked = min(float(np.median(case.cores.blocked[hit])), usual.parts[op])
    if op[0] == "op" and ready < 0.5 and 2 * blocked > usual.latency:
        label = facts.source.labels[usual.nearest.labels.get(op, 0)]
        yield Candidate(
            form="always_blocked",
            proof=Proof.PLACE,
            hit=hit,
            added=np.full(len(hit), blocked),
            share=blocked / usual.latency,
            subject=op[1],
            figures={"ready": ready, "blocked": True, "runs_python": frameworks.runs_python(label)},
        )


RULE = Rule(code="slow_op", name="a slow op", applies=has_rounds, needs=[A_USUAL_ROUND, OPS], find=_find, words=_WORDS)
