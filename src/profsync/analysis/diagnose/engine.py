"""An LLM engine's steps: how their time grows with the batch, and prefill_stall, where a prompt holds up decoding."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from profsync.analysis.columns import ms
from profsync.analysis.diagnose.case import Case, Trouble, time
from profsync.analysis.measure.breakdown import SLOW
from profsync.analysis.measure.facts import Facts
from profsync.analysis.read.frameworks.engines import DECODE, PREFILL, SGLANG, VLLM, EngineStep, engine_of, engine_step
from profsync.analysis.results import BatchSize
from profsync.trace.model import Column
from profsync.units import format_count

_MOST_SIZES = 8  # With more, they are put together by powers of two.
_STALL = 3  # Times a step that only decodes. A reader notices a token that is this late.
_FEWEST_DECODES = 2
_ADVICE = {
    VLLM: ("max_num_batched_tokens", "lower --max-num-batched-tokens"),
    SGLANG: ("chunked_prefill_size", "lower --chunked-prefill-size and set --enable-mixed-chunk"),
}


def _steps(facts: Facts, rounds: Column) -> list[EngineStep]:
    """Return what these rounds are, if they are an engine's steps."""
    labels, own = facts.source.labels, facts.rounds["label"][rounds]
    if not len(own) or not engine_step(labels[own[0]]):
        return []
    return [step for label in own.tolist() if (step := engine_step(labels[label]))]


def batch_sizes(facts: Facts, rounds: Column) -> tuple[BatchSize, ...]:
    steps = _steps(facts, rounds)
    if len(steps) != len(rounds):
        return ()
    size, tokens = np.array([(step.requests, step.tokens or 0) for step in steps]).T
    bucket = size if len(np.unique(size)) <= _MOST_SIZES else np.ceil(np.log2(np.maximum(size, 1)))
    found = []
    for each in np.unique(bucket):
        own = bucket == each
        latency, counted = facts.latency[rounds[own]], tokens[own] > 0
        token = ms(np.median(latency[counted] / tokens[own][counted])) if counted.any() else None
        found.append(BatchSize(int(size[own].min()), int(size[own].max()), len(latency), ms(np.median(latency)), token))
    return tuple(found)


def prefill_stall(case: Case) -> Iterator[Trouble]:
    facts = case.facts
    steps = _steps(facts, np.arange(facts.count))
    decodes = np.array([step.kind == DECODE for step in steps], bool)
    if len(steps) != facts.count or decodes.sum() < _FEWEST_DECODES:
        return
    usual, places = float(np.median(facts.latency[decodes])), np.flatnonzero(decodes)
    engine, hit, waiting = engine_of(facts.source.labels), [], []
    for number, step in enumerate(steps):
        if step.kind == PREFILL and facts.latency[number] >= _STALL * usual and case.charged[number] < 0:
            # SGLang does not decode during a prefill, so those that waited are those that the next decode has more.
            after = int(np.searchsorted(places, number))
            others = 0
            if engine == SGLANG and 0 < after < len(places):
                joined = sum(each.requests for each in steps[places[after - 1] + 1 : places[after]])
                others = min(steps[places[after - 1]].requests, steps[places[after]].requests - joined)
                others = others if others > 0 or step.decoding is not None else 1
            if max(step.decoding or 0, others) > 0:
                hit.append(number)
                waiting.append(max(step.decoding or 0, others))
    if not hit:
        return
    took, tokens = float(np.median(facts.latency[hit])), [steps[each].tokens or 0 for each in hit]
    setting, change = _ADVICE[engine]
    size = f"of {np.median(tokens):,.0f} tokens " if all(tokens) else ""
    yield Trouble(
        code="prefill_stall",
        firm=len(hit) > 1 or took > 3 * _STALL * usual,
        subject=setting,
        headline=f"prefill stalled decoding in {len(hit):,} of {format_count(facts.count, 'step')}, which took "
        f"{time(took)} against {time(usual)} for a step that only decodes",
        evidence=f"during a prefill step {size}about {format_count(int(np.median(waiting)), 'other request')} waited "
        "for a next token",
        advice=f"{change}, so that a prompt is read in smaller pieces, which delays its own first token; or prefill on "
        "replicas of their own",
        hit=hit,
        extra=took - usual,
    )


def more_tokens(case: Case) -> Iterator[Trouble]:
    """A step with more tokens than the usual one of its kind takes longer, and no op is to blame."""
    facts = case.facts
    for number, group in enumerate(facts.groups):
        tokens = np.array([step.tokens or 0 for step in _steps(facts, group.members)])
        if len(tokens) != len(group.members) or not tokens.all():
            continue
        usual, median = np.median(tokens), case.explainer.usual(number).latency
        slower = facts.latency[group.members] / max(median, 1)
        bigger = (slower > SLOW) & (tokens / usual > np.maximum(slower / 2, SLOW)) & (case.charged[group.members] < 0)
        if hit := group.members[bigger].tolist():
            took = float(np.median(facts.latency[hit]))
            yield Trouble(
                code="input_size",
                firm=True,
                subject="tokens",
                headline=f"{case.some(hit)} had more tokens, and took {time(took)} against a median of {time(median)}",
                evidence=f"they had about {np.median(tokens[bigger]):,.0f} tokens, and the median one {usual:,.0f}",
                advice="if that is too slow, cap the tokens or the requests in a step",
                hit=hit,
                extra=took - median,
            )
