"""gc: Python's garbage collector ran, which stops every thread that needs the interpreter."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from profsync.analysis.columns import Cover
from profsync.analysis.diagnose.case import Case
from profsync.analysis.diagnose.rule import (
    Candidate,
    Need,
    Proof,
    Rule,
    Words,
    has_rounds,
)
from profsync.analysis.read import frameworks
from profsync.analysis.read.frameworks import Sign

_WORDS = {
    "collection": Words(
        "Python's garbage collector added {extra:time} to {some}, which took {took}",
        ["the trace has {collections:collection} during them, the longest of {longest:time}"],
    )
}


def _runs_python(case: Case) -> bool:
    trace = case.facts.source.trace
    return has_rounds(case) and not frameworks.is_tf_serving(trace) and not frameworks.is_onnx_runtime(trace)


def _records_collections(case: Case) -> bool:
    return len(case.facts.signs[Sign.GC]) > 0 or case.facts.source.has_middleware


def _find(case: Case) -> Iterator[Candidate]:
    timeline, signs = case.timeline, case.facts.signs[Sign.GC]
    stopped = timeline.during(Cover.of_rows(signs))
    hit = np.flatnonzero(timeline.is_slow & (stopped > 0))
    if not len(hit):
        return
    lengths = signs["end"] - signs["start"]
    long = signs[(lengths > lengths.max() / 10) & (timeline.cover(hit).within(signs["start"], signs["end"]) > 0)]
    yield Candidate(
        form="collection",
        proof=Proof.RECORDED,
        hit=hit,
        added=stopped[hit],
        during=Cover.of_rows(long),
        figures={"collections": len(long), "longest": lengths.max()} if len(long) else {},
    )


RULE = Rule(
    code="gc",
    name="garbage collection",
    applies=_runs_python,
    needs=[Need(_records_collections, "profsync's ASGI middleware, or PyTorch's with_stack=True")],
    find=_find,
    words=_WORDS,
)
