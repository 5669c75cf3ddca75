"""loop_blocked: a function ran on the event loop without awaiting, so no other request could begin, go on or end."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from profsync.analysis.columns import Cover
from profsync.analysis.diagnose.case import Case
from profsync.analysis.diagnose.python import MIDDLEWARE, delayed, serves_in_python, with_a_core
from profsync.analysis.diagnose.rule import Candidate, Proof, Rule, Words
from profsync.analysis.measure.holds import holders_of
from profsync.analysis.read.frameworks import Sign
from profsync.analysis.read.frameworks.middleware import is_in_library

_ADDED = ", which added {extra:time} to {some}; they took {took}"
_SEEN = [
    "it held the loop {holds:often}, for up to {longest:time}, and {held:share} of the time in all",
    "it ran for {route}",
    "{route:unless}it ran in the background",
]
_WORDS = {
    "call": Words("the event loop was blocked by {subject}" + _ADDED, _SEEN),
    "model": Words("the model runs on the event loop, in {subject}" + _ADDED, _SEEN),
}


def _find(case: Case) -> Iterator[Candidate]:
    for holder in holders_of(case.facts, case.timeline, Sign.LOOP_HELD):
        during = Cover.of_rows(holder.holds[holder.lengths > holder.lengths.max() / 10])
        cause = Candidate(
            form="model" if holder.runs_model else "call",
            proof=Proof.RECORDED,
            subject=holder.name["function"],
            during=during,
            figures={
                "holds": len(during.start),
                "longest": holder.lengths.max(),
                "held": min(holder.lengths.sum() / case.timeline.extent, 1),
                "route": holder.route,
                "own_code": not is_in_library(holder.name["function"]),
            },
        )
        if holder.runs_model:
            yield from delayed(case, cause, with_a_core(case, holder.others), is_ordinary=True)
        else:  # What the holder spent itself is its own work, unless it is a slow request for it.
            own_extra = np.maximum(holder.own - case.timeline.usual(holder.own), 0)
            yield from delayed(case, cause, with_a_core(case, holder.others + own_extra))


RULE = Rule(
    code="loop_blocked",
    name="a blocked event loop",
    applies=serves_in_python,
    needs=[MIDDLEWARE],
    find=_find,
    words=_WORDS,
)
