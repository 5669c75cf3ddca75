"""queued: calls waited for one of TF Serving's request threads, or were turned away for lack of one."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from profsync.analysis.columns import Cover
from profsync.analysis.diagnose.case import PREEMPTION, Case
from profsync.analysis.diagnose.rule import Candidate, Need, Proof, Rule, Words, serves
from profsync.analysis.read import frameworks
from profsync.vitals import Vital

_WORDS = {
    "rest": Words(
        "{delayed:,} of {count:unit} queued for {wait:time} for a REST thread, and then took {served:time}",
        [
            "the trace has each one's arrival, and the {threads:thread} that served them",
            "the longest waited {most:time}",
        ],
    ),
    "rejected": Words(
        "the server rejected calls for lack of a request thread",
        ["it turned away {rejected:,} of the capture's {calls:,} empty calls, which leave no other record"],
    ),
    "empty_call": Words(
        "calls queue for about {wait:time} before the runtime, and then take {served:time}",
        ["that is how long a call that does nothing took, where the fastest took {fastest:time}"],
    ),
}


def _find(case: Case) -> Iterator[Candidate]:
    yield from _rest(case)
    yield from _rejected(case)
    yield from _empty_calls(case)


def _rest(case: Case) -> Iterator[Candidate]:
    facts, timeline = case.facts, case.timeline
    arrived = facts.rounds["arrived"]
    wait = timeline.start - arrived
    delayed = np.flatnonzero(wait > np.maximum(case.stall, timeline.median))
    if not len(delayed):
        return
    lost = float(wait[delayed].sum())
    yield Candidate(
        form="rest",
        proof=Proof.RECORDED,
        share=lost / (lost + timeline.latency.sum()),
        subject="rest_api_num_threads",
        during=Cover.of(arrived[delayed], timeline.start[delayed]),
        unseen=len(delayed),
        hides=wait.max(),
        lost=lost,
        figures={
            "delayed": len(delayed),
            "count": facts.count,
            "wait": np.median(wait[delayed]),
            "most": wait.max(),
            "served": np.median(timeline.latency[delayed]),
            "threads": len(np.unique(facts.rounds["track"][delayed])),
        },
    )


def _rejected(case: Case) -> Iterator[Candidate]:
    calls = case.facts.readings[Vital.REJECTED]
    when = calls.at[calls.values > 0]
    if len(when):
        # A call that fails costs more than any that is slow.
        lost = float(case.timeline.latency.sum())
        figures = {"rejected": len(when), "calls": len(calls.at)}
        during = Cover.of(when, when + 1)
        yield Candidate(
            form="rejected",
            proof=Proof.MEASURED,
            share=1,
            subject="grpc_max_threads",
            during=during,
            lost=lost,
            figures=figures,
        )


def _empty_calls(case: Case) -> Iterator[Candidate]:
    calls, served = case.facts.readings[Vital.EMPTY_CALL], float(np.median(case.timeline.latency))
    if not calls:
        return
    wait = float(np.median(calls.values) - calls.values.min())
    if wait > PREEMPTION:  # An empty call waits for a core like any other.
        yield Candidate(
            form="empty_call",
            proof=Proof.MEASURED,
            share=wait / (wait + served),
            subject="grpc_max_threads",
            unseen=case.facts.count,
            lost=wait * case.facts.count,
            figures={"wait": wait, "served": served, "fastest": calls.values.min()},
        )


def _can_be_told(case: Case) -> bool:
    rounds = case.facts.rounds
    return bool(case.facts.readings[Vital.EMPTY_CALL]) or bool(np.mean(rounds["arrived"] < rounds["start"]) > 0.5)


RULE = Rule(
    code="queued",
    name="a queue before the runtime",
    applies=lambda case: serves(case) and frameworks.is_tf_serving(case.facts.source.trace),
    needs=[Need(_can_be_told, "vitals, which any capture by profsync stores")],
    find=_find,
    words=_WORDS,
)
