"""interference: one model's requests are slow while a bigger model's run, and not otherwise."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from profsync.analysis.columns import Cover, mostly
from profsync.analysis.diagnose.case import Case
from profsync.analysis.diagnose.rule import FEW, Candidate, Proof, Rule, Words, serves
from profsync.analysis.measure.timeline import DOUBLED, SLOW
from profsync.trace.model import Column

_HEADLINE = "{some} waited for {subject}, and took {took}"
_SEEN = "those that began while {subject} was running took {during:time}, and the rest {otherwise:time}"
_WORDS = {
    "batch_threads": Words(_HEADLINE, [_SEEN, "they queued for the {threads:batch thread} that all models share"]),
    "op_threads": Words(_HEADLINE, [_SEEN, "their own ops were as usual, and waited for a thread"]),
    "cores": Words(_HEADLINE, [_SEEN, "their ops shared the cores with it"]),
}


def _find(case: Case) -> Iterator[Candidate]:
    facts, timeline = case.facts, case.timeline
    for big in facts.groups:
        # Only for as long as it usually runs, or whatever slows both models would count.
        start = timeline.start[big.members]
        running = Cover.of(start, start + np.minimum(timeline.latency, SLOW * timeline.median)[big.members].astype(int))
        for small in facts.groups:
            if timeline.usual_running[big.members[0]] > SLOW * timeline.usual_running[small.members[0]]:
                yield from _held_up(case, small.members, big.name, running)


def _held_up(case: Case, members: Column, by: str, running: Cover) -> Iterator[Candidate]:
    facts, timeline = case.facts, case.timeline
    began_during = running.within(timeline.start[members], timeline.start[members] + 1) > 0
    if min(began_during.sum(), (~began_during).sum()) < FEW:
        return
    during, otherwise = (np.median(timeline.latency[members[which]]) for which in (began_during, ~began_during))
    shared = timeline.during(running)
    hit = members[(timeline.is_slow & mostly(shared, timeline.extra))[members]]
    if during < DOUBLED * otherwise or not len(hit):  # Any two models on one machine slow each other somewhat.
        return
    waited = {
        "batch_threads": timeline.batch_wait - timeline.usual(timeline.batch_wait),
        "cores": facts.running - timeline.usual_running,
    }
    waited["op_threads"] = timeline.extra - waited["batch_threads"] - waited["cores"]
    threads = len(np.unique(facts.batches["track"]))
    form = max(waited, key=lambda form: waited[form][hit].sum())
    yield Candidate(
        form=form,
        has_lookalike=form == "cores" and not case.cores.measured,  # Another process may have had them.
        proof=Proof.PATTERN,
        hit=hit,
        added=np.minimum(timeline.extra, shared)[hit],
        subject=by,
        chance=float(np.mean(began_during)),
        figures={"during": during, "otherwise": otherwise, "threads": threads, "more_threads": threads + 1},
    )


RULE = Rule(
    code="interference",
    name="another model",
    applies=lambda case: serves(case) and len(case.facts.groups) > 1,
    find=_find,
    words=_WORDS,
)
