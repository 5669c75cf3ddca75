"""prefill_stall: an LLM engine read a prompt while other requests waited for their next token."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from profsync.analysis.columns import Cover
from profsync.analysis.diagnose.case import Case
from profsync.analysis.diagnose.rule import Candidate, Figures, Proof, Rule, Words, generates
from profsync.analysis.measure.engine import LONG_PROMPT, engine_steps, noticed_delay, standstills, usual_step
from profsync.analysis.measure.facts import Facts
from profsync.analysis.read.frameworks import Sign
from profsync.analysis.read.frameworks.engines import DECODE, PREFILL, SGLANG, VLLM, EngineStep, engine_of
from profsync.trace.model import Column

_WAITED = "{waiting:other request} waited for a next token"
_WORDS = {
    "prefill": Words(
        "prefill stalled decoding in {hit:,} of {count:unit}: the time between tokens rose from {decode:time} to "
        "{prefill:time}",
        [
            _WAITED,
            "such a step read {tokens:,.0f} tokens",
            "its metrics show {untraced:,} more before the traced steps",
        ],
    ),
    "untraced": Words(
        "prefill stalled decoding {untraced:often}: the time between tokens rose from {decode:time} to about "
        "{prefill:time}",
        [_WAITED, "it read {tokens:,.0f} tokens of prompts each time", "only its metrics show that, before the trace"],
    ),
}
_FAR_LONGER = 3  # Times the delay that is noticed. Then one stall is enough to be sure.
_SMALLEST_CHUNK = 64
_SETTINGS = {VLLM: "max_num_batched_tokens", SGLANG: "chunked_prefill_size"}


def _find(case: Case) -> Iterator[Candidate]:
    facts = case.facts
    steps, engine = engine_steps(facts, np.arange(facts.count)), engine_of(facts.source.labels)
    if len(steps) != facts.count:
        return
    usual, noticed = usual_step(facts), noticed_delay(facts)
    waiting = _waiting(steps, engine)
    read_much = [step.kind == PREFILL and (step.tokens or math.inf) >= LONG_PROMPT for step in steps]
    compiling = case.timeline.during(Cover.of_rows(facts.signs[Sign.COMPILE]))
    hit = np.flatnonzero(np.array(read_much) & (waiting > 0) & (facts.latency - compiling >= noticed))
    untraced = [still for still in standstills(facts) if still.prompt_tokens >= LONG_PROMPT]
    # How long each stall took, how many waited, and the tokens that were read.
    stalls = [(float(facts.latency[each]), int(waiting[each]), steps[each].tokens or 0) for each in hit]
    stalls += [(still.length, still.streams, still.prompt_tokens) for still in untraced]
    if not stalls:
        return
    added = (facts.latency - compiling)[hit] - usual
    took = np.median([length for length, _, _ in stalls])
    yield Candidate(
        form="prefill" if len(hit) else "untraced",
        proof=Proof.RECORDED,
        hit=hit,
        added=added,
        share=None if len(hit) else 1,
        subject=_SETTINGS[engine],
        has_lookalike=len(stalls) == 1 and took <= _FAR_LONGER * noticed,
        unseen=len(untraced),
        lost=sum((length - usual) * streams for length, streams, _ in stalls) - added.sum(),
        figures={"untraced": len(untraced) or None, **_figures(facts, steps, stalls)},
    )


def _waiting(steps: Sequence[EngineStep], engine: str) -> Column:
    """Return how many requests waited for a next token through each step."""
    waiting = np.array([step.decoding or 0 for step in steps])
    decodes = np.flatnonzero([step.kind == DECODE for step in steps]).tolist()
    # SGLang does not decode during a prefill, so those that waited are those that decode both before and after.
    for before, after in itertools.pairwise(decodes) if engine == SGLANG else ():
        prefills = steps[before + 1 : after]
        joined = max((step.requests for step in prefills), default=0)  # A prompt in chunks is in several.
        is_mixed = any(step.decoding is None for step in prefills)
        waiting[before + 1 : after] = max(min(steps[before].requests, steps[after].requests - joined), is_mixed)
    return waiting


def _figures(facts: Facts, steps: Sequence[EngineStep], stalls: Sequence[tuple[float, int, int]]) -> Figures:
    took, waiting, tokens = np.median(stalls, axis=0)
    fitting = tokens * noticed_delay(facts) / took  # So many tokens are read before a reader notices.
    chunk = max(2 ** int(math.log2(max(fitting, 1))), _SMALLEST_CHUNK)
    return {
        "count": facts.count,
        "prefill": took,
        "decode": usual_step(facts),
        "waiting": int(waiting),
        "tokens": tokens or None,
        "chunk": chunk if chunk < tokens else None,
        "speculates": any(step.kind == DECODE and step.tokens is None for step in steps),
    }


RULE = Rule(code="prefill_stall", name="a long prompt", applies=generates, find=_find, words=_WORDS)
