"""gil: one thread kept Python's interpreter lock, for which the others wait after each op."""

from __future__ import annotations

from collections.abc import Iterator

from profsync.analysis.columns import Cover
from profsync.analysis.diagnose.case import Case
from profsync.analysis.diagnose.python import MIDDLEWARE, delayed, serves_in_python, with_a_core
from profsync.analysis.diagnose.rule import Candidate, Proof, Rule, Words
from profsync.analysis.measure.holds import holders_of
from profsync.analysis.read.frameworks import Sign

_WORDS = {
    "held": Words(
        "thread {subject:op} held the GIL in {function}, which added {extra:time} to {some}; they took {took}",
        [
            "it kept others waiting {holds:often}, for up to {longest:time}, and {held:share} of the time in all",
            "it ran for {route}",
            "{route:unless}it ran in the background",
        ],
    )
}


def _find(case: Case) -> Iterator[Candidate]:
    for holder in holders_of(case.facts, case.timeline, Sign.GIL_HELD):
        during = Cover.of_rows(holder.holds)
        cause = Candidate(
            form="held",
            proof=Proof.RECORDED,
            subject=holder.name["thread"],
            during=during,
            figures={
                "function": holder.name["function"],
                "holds": len(during.start),
                "longest": holder.lengths.max(),
                "held": min(during.total / case.timeline.extent, 1),
                "route": holder.route,
            },
        )
        yield from delayed(case, cause, with_a_core(case, holder.others), is_ordinary=holder.runs_model)


RULE = Rule(code="gil", name="the GIL", applies=serves_in_python, needs=[MIDDLEWARE], find=_find, words=_WORDS)
