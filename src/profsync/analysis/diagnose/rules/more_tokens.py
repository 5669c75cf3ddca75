"""input_size in an LLM engine: a step with more tokens than the usual one of its kind takes longer."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from profsync.analysis.diagnose.case import Case
from profsync.analysis.diagnose.rule import Candidate, Proof, Rule, Words, generates
from profsync.analysis.measure.engine import engine_steps, noticed_delay
from profsync.analysis.measure.timeline import SLOW

_WORDS = {
    "tokens": Words(
        "{some} had more tokens, and took {took}",
        ["they had about {tokens:,.0f} tokens, and the median one {usual:,.0f}"],
    )
}


def _find(case: Case) -> Iterator[Candidate]:
    facts, timeline = case.facts, case.timeline
    for group in facts.groups:
        tokens = np.array([step.tokens or 0 for step in engine_steps(facts, group.members)])
        if len(tokens) != len(group.members) or not tokens.all():
            continue
        usual = np.median(tokens)
        slower = (timeline.latency / np.maximum(timeline.median, 1))[group.members]
        bigger = (slower > SLOW) & (tokens / usual > np.maximum(slower / 2, SLOW))
        bigger &= timeline.extra[group.members] > noticed_delay(facts)  # Batches of all sizes are its daily work.
        if bigger.any():
            hit = group.members[bigger]
            yield Candidate(
                form="tokens",
                proof=Proof.RECORDED,
                hit=hit,
                added=timeline.extra[hit],
                subject="tokens",
                figures={"tokens": np.median(tokens[bigger]), "usual": usual},
            )


RULE = Rule(code="input_size", name="a bigger input", applies=generates, find=_find, words=_WORDS)
