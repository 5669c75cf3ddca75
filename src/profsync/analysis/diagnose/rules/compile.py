"""compile: a function was traced or compiled inside a round."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from profsync.analysis.columns import NS_PER_MS, Cover
from profsync.analysis.diagnose.case import PREEMPTION, Case
from profsync.analysis.diagnose.rule import Candidate, Proof, Rule, Words, has_rounds
from profsync.analysis.read.frameworks import Sign

_SPENT = "they spent {compiling:time} in {events}"
_WORDS = {
    "new_shape": Words(
        "compiling added {extra:time} to {some}, {at}",
        [_SPENT + ", which runs when a function meets a new shape, type or Python value"],
    ),
    "every_call": Words("compiling added {extra:time} to {some}", [_SPENT + ", so nothing that is compiled is kept"]),
}
_LEAST_COMPILE = 2 * NS_PER_MS  # A shorter event is a look in the compiler's cache.


def _find(case: Case) -> Iterator[Candidate]:
    facts, timeline = case.facts, case.timeline
    signs = facts.signs[Sign.COMPILE]
    signs = signs[signs["end"] - signs["start"] >= _LEAST_COMPILE]
    linked = signs[signs["round"] >= 0]
    if len(linked):
        signs, hit = linked, np.unique(linked["round"])
    else:  # A compiler's own thread has no link to the call that waits for it.
        waited = timeline.during(Cover.of_rows(signs))
        hit = np.flatnonzero(timeline.is_slow & (2 * waited > timeline.extra) & (waited > PREEMPTION))
    if not len(hit):
        return
    compiling = timeline.during(Cover.of_rows(signs))[hit]
    warm = np.setdiff1d(np.flatnonzero(np.isin(facts.group, facts.group[hit])), hit)
    # The events leave out the Python between them, which a comparison with warm rounds takes in.
    added = timeline.latency[hit] - np.median(timeline.latency[warm]) if len(warm) else compiling
    names = dict.fromkeys(facts.source.labels[label] for label in signs["label"].tolist())
    always = len(hit) > 1 and not len(warm)
    yield Candidate(
        form="every_call" if always else "new_shape",
        share=float(np.median(compiling / np.maximum(timeline.latency[hit], 1))) if always else None,
        proof=Proof.RECORDED,
        hit=hit,
        added=added,
        subject=facts.groups[facts.group[hit[0]]].title or None,
        figures={"compiling": np.median(compiling), "events": list(names)[:2]},
    )


RULE = Rule(code="compile", name="compiling", applies=has_rounds, find=_find, words=_WORDS)
