"""gc: Python's garbage collector ran, which stops every thread that needs the interpreter."""

from __future__ import annotations

from collections.abc import Iterator

from profsync.analysis.columns import Cover
from profsync.analysis.diagnose.case import Case
from profsync.analysis.diagnose.python import delayed, serves_in_python
from profsync.analysis.diagnose.rule import Candidate, Need, Proof, Rule, Words, has_rounds
from profsync.analysis.measure.holds import named
from profsync.analysis.read import frameworks
from profsync.analysis.read.frameworks import Sign

_WORDS = {
    "collection": Words(
        "Python's garbage collector added {extra:time} to {some}, which took {took}",
        [
            "the trace has {collections:collection}, the longest of {longest:time}",
            "that one was asked for by {subject}",
        ],
    )
}


def _runs_python(case: Case) -> bool:
    return serves_in_python(case) or (has_rounds(case) and frameworks.is_pytorch(case.facts.source.trace))


def _records_collections(case: Case) -> bool:
    return len(case.facts.signs[Sign.GC]) > 0 or case.facts.source.has_middleware


def _find(case: Case) -> Iterator[Candidate]:
    signs = case.facts.signs[Sign.GC]
    if not len(signs):
        return
    lengths = signs["end"] - signs["start"]
    long = signs[lengths > lengths.max() / 10]
    cause = Candidate(
        form="collection",
        proof=Proof.RECORDED,
        subject=named(case.facts, Sign.GC, signs["label"][lengths.argmax()])["function"],
        during=Cover.of_rows(long),
        figures={"collections": len(long), "longest": lengths.max()},
    )
    yield from delayed(case, cause, case.timeline.during(Cover.of_rows(signs)))


RULE = Rule(
    code="gc",
    name="garbage collection",
    applies=_runs_python,
    needs=[Need(_records_collections, "profsync's ASGI middleware, or PyTorch's with_stack=True")],
    find=_find,
    words=_WORDS,
)
