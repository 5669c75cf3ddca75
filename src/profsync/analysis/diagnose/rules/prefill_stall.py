"""prefill_stall: an LLM engine read a prompt while other requests waited for their next token."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from profsync.analysis.diagnose.case import Case
from profsync.analysis.diagnose.rule import (
    Candidate,
    Proof,
    Rule,
    Words,
)
from profsync.analysis.measure.engine import engine_steps, is_engine
from profsync.analysis.read.frameworks.engines import DECODE, PREFILL, SGLANG, VLLM, engine_of

_WORDS = {
    "prefill": Words(
        "prefill stalled decoding in {hit:,} of {count:unit}, which took {prefill:time} against {decode:time} for a "
        "step that only decodes",
        ["about {waiting:other request} waited for a next token", "such a step read {tokens:,.0f} tokens"],
    )
}
_STALL = 3  # Times a step that only decodes. A reader notices a token that is this late.
_FEWEST_DECODES = 2
_SETTINGS = {VLLM: "max_num_batched_tokens", SGLANG: "chunked_prefill_size"}


def _find(case: Case) -> Iterator[Candidate]:
    facts = case.facts
    steps = engine_steps(facts, np.arange(facts.count))
    decodes = np.flatnonzero([step.kind == DECODE for step in steps])
    if len(steps) != facts.count or len(decodes) < _FEWEST_DECODES:
        return
    usual, engine = float(np.median(facts.latency[decodes])), engine_of(facts.source.labels)
    hit, waiting = [], []
    for number, step in enumerate(steps):
        if step.kind == PREFILL and facts.latency[number] >= _STALL * usual:
            # SGLang does not decode during a prefill, so those that waited are those that the next decode has more.
            after, others = int(np.searchsorted(decodes, number)), 0
            if engine == SGLANG and 0 < after < len(decodes):
                joined = sum(each.requests for each in steps[decodes[after - 1] + 1 : decodes[after]])
                others = min(steps[decodes[after - 1]].requests, steps[decodes[after]].requests - joined)
                others = others if others > 0 or step.decoding is not None else 1
            if max(step.decoding or 0, others) > 0:
                hit.append(number)
                waiting.append(max(step.decoding or 0, others))
    if not hit:
        return
    took, tokens = float(np.median(facts.latency[hit])), [steps[number].tokens or 0 for number in hit]
    yield Candidate(
        form="prefill",
        proof=Proof.RECORDED,
        hit=np.array(hit),
        added=facts.latency[hit] - usual,
        subject=_SETTINGS[engine],
        has_lookalike=len(hit) == 1 and took <= 3 * _STALL * usual,
        figures={
            "count": facts.count,
            "prefill": took,
            "decode": usual,
            "waiting": int(np.median(waiting)),
            "tokens": np.median(tokens) if all(tokens) else None,
        },
    )


RULE = Rule(
    code="prefill_stall", name="a long prompt", applies=lambda case: is_engine(case.facts), find=_find, words=_WORDS
)
