"""queued: a Python server's requests waited for a thread, since all of a pool's were busy."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from profsync.analysis.columns import Cover
from profsync.analysis.diagnose.case import Case
from profsync.analysis.diagnose.python import MIDDLEWARE, delayed, serves_in_python
from profsync.analysis.diagnose.rule import Candidate, Proof, Rule, Words
from profsync.analysis.measure.holds import named
from profsync.analysis.read.frameworks import Sign
from profsync.trace.model import Column

_WORDS = Words(
    "{some} queued for {extra:time} for a thread of {subject}, and took {took}",
    ["it has {threads:thread}, and none was free", "meanwhile the server was mostly busy with {route}"],
)


def _find(case: Case) -> Iterator[Candidate]:
    facts, signs = case.facts, case.facts.signs[Sign.POOL_WAIT]
    signs = signs[signs["round"] >= 0]
    for label in np.unique(signs["label"]).tolist():
        pool, waits = named(facts, Sign.POOL_WAIT, label), signs[signs["label"] == label]
        waited = np.bincount(waits["round"], waits["end"] - waits["start"], facts.count)
        during = Cover.of_rows(waits)
        cause = Candidate(
            form="anyio" if pool["pool"] == "anyio" else "executor",
            proof=Proof.SYMPTOM,  # Whatever slows a few requests in a small pool makes the next ones queue.
            subject=pool["pool"],
            during=during,
            figures={"threads": int(pool["threads"]), "route": _busiest_route(case, during, waited)},
        )
        yield from delayed(case, cause, waited, is_ordinary=True)


def _busiest_route(case: Case, during: Cover, waited: Column) -> str | None:
    served = np.bincount(case.facts.group, np.maximum(case.timeline.during(during) - waited, 0))
    return case.facts.groups[int(np.argmax(served))].name if len(served) > 1 else None


RULE = Rule(
    code="queued",
    name="a queue for a thread",
    applies=serves_in_python,
    needs=[MIDDLEWARE],
    find=_find,
    words={"anyio": _WORDS, "executor": _WORDS},
)
