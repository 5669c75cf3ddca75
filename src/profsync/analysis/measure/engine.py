"""An LLM engine: what kind each step is, what its clients saw, and what its metrics say of its queue and stalls."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

import numpy as np

from profsync.analysis.columns import NS_PER_MS, ms
from profsync.analysis.measure.facts import Facts
from profsync.analysis.read.frameworks.engines import DECODE, EngineStep, engine_step
from profsync.analysis.results import BatchSize, Tokens
from profsync.trace.model import Column
from profsync.vitals import Vital

LONG_PROMPT = 64  # Tokens. Fewer are read in about the time of a step that decodes, even on a CPU.

_MOST_SIZES = 8  # With more, they are put together by powers of two.
_NOTICED = 3  # Times a step that only decodes. A reader notices a token that is this late.
_FEWEST_READINGS = 3
_RAN_OUT = 0.9  # Of the KV cache, at the reading before. Requests can all take a new block in one step.
_SHORTEST_STANDSTILL = 200 * NS_PER_MS


def engine_steps(facts: Facts, rounds: Column) -> list[EngineStep]:
    """Return what these rounds are, if they are an engine's steps."""
    labels, own = facts.source.labels, facts.rounds["label"][rounds]
    if not len(own) or not engine_step(labels[own[0]]):
        return []
    return [step for label in own.tolist() if (step := engine_step(labels[label]))]


def batch_sizes(facts: Facts, rounds: Column) -> tuple[BatchSize, ...]:
    steps = engine_steps(facts, rounds)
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


def is_engine(facts: Facts) -> bool:
    return facts.count > 0 and engine_step(facts.source.labels[facts.rounds["label"][0]]) is not None


def has_metrics(facts: Facts) -> bool:
    return len(facts.readings[Vital.WAITING].at) >= _FEWEST_READINGS


def usual_step(facts: Facts) -> float:
    """The median step that only decodes, or with none, of all."""
    decodes = [step.kind == DECODE for step in engine_steps(facts, np.arange(facts.count))]
    return float(np.median(facts.latency[np.flatnonzero(decodes)] if any(decodes) else facts.latency))


def noticed_delay(facts: Facts) -> float:
    return _NOTICED * usual_step(facts)


def gained(facts: Facts, count: Vital) -> float:
    """What one of the server's counts gained over the window."""
    return float(facts.readings[count].rises.sum())


def preemptions(facts: Facts) -> int:
    """vLLM 0.28 counts one only when its request goes on. Until then, it has moved from running to waiting."""
    counted = round(gained(facts, Vital.PREEMPTIONS))
    running, waiting, kv_cache = (facts.readings[g].values for g in (Vital.RUNNING, Vital.WAITING, Vital.KV_CACHE))
    if not len(running) == len(waiting) == len(kv_cache):
        return counted
    put_back = np.clip(np.minimum(-np.diff(running), np.diff(waiting)), 0, None)
    return max(counted, round(put_back[kv_cache[:-1] >= _RAN_OUT].sum()))


def tokens_of(facts: Facts) -> Tokens | None:
    if not is_engine(facts):
        return None
    traced = _traced_tokens(facts)
    if not (made := facts.readings[Vital.TOKENS]):
        return traced

    def mean_ms(total: Vital, count: Vital) -> float | None:
        return ms(gained(facts, total) / number) if (number := gained(facts, count)) else None

    def peak(gauge: Vital) -> float:
        return float(facts.readings[gauge].values.max(initial=0))

    prompts = gained(facts, Vital.PROMPT_TOKENS)
    return replace(
        traced,
        per_second=round(made.rate * 1e9, 1),
        seconds=round(float(made.at[-1] - made.at[0]) / 1e9, 3),
        first_ms=mean_ms(Vital.FIRST_TOKEN_MS, Vital.FIRST_TOKENS),
        gap_ms=mean_ms(Vital.TOKEN_GAP_MS, Vital.TOKEN_GAPS),
        queue_ms=mean_ms(Vital.QUEUE_MS, Vital.ADMITTED),
        cached_share=round(min(gained(facts, Vital.CACHED_TOKENS) / prompts, 1), 4) if prompts else None,
        running=round(most_running(facts)),
        waiting=round(peak(Vital.WAITING)),
        kv_cache_share=round(peak(Vital.KV_CACHE), 4),
        preemptions=preemptions(facts),
    )


def _traced_tokens(facts: Facts) -> Tokens:
    """Each request that decodes in a step has waited for as long as that step took."""
    steps = engine_steps(facts, np.arange(facts.count))
    decoding = np.array([step.decoding or 0 for step in steps], float)
    if len(steps) != facts.count or not decoding.any():
        return Tokens()
    order = np.argsort(facts.latency, kind="stable")
    middle = order[np.searchsorted(np.cumsum(decoding[order]), decoding.sum() / 2)]
    is_speculative = any(step.kind == DECODE and step.tokens != step.requests for step in steps)
    extent = max(int(facts.rounds["end"].max() - facts.rounds["start"][0]), 1)
    per_second = None if is_speculative else round(float(decoding.sum()) / extent * 1e9, 1)
    return Tokens(ms(facts.latency[middle]), per_second)


def most_running(facts: Facts) -> float:
    """SGLang's gauge lags, so the traced steps count too."""
    traced = (step.requests for step in engine_steps(facts, np.arange(facts.count)))
    return float(max(facts.readings[Vital.RUNNING].values.max(initial=0), *traced))


@dataclass(frozen=True)
class Backlog:
    """Requests waited to run for `total` in all, and so many `at_most` at once."""

    total: float
    at_most: int
    kv_cache: float  # The most of it that was in use.


def backlog_of(facts: Facts) -> Backlog | None:
    """The gauge of waiting requests misses short waits, and the sum of their times has only those that have ended."""
    waiting = facts.readings[Vital.WAITING]
    mean = (waiting.values[:-1] + waiting.values[1:]) / 2
    total = max(float(mean @ np.diff(waiting.at)), gained(facts, Vital.QUEUE_MS))
    if not total:
        return None
    kv_cache = float(facts.readings[Vital.KV_CACHE].values.max(initial=0))
    return Backlog(total, max(round(waiting.values.max()), 1), kv_cache)


@dataclass(frozen=True)
class Standstill:
    """Outside the traced steps, `streams` got no token for about `length`. Then `prompt_tokens` had been read."""

    length: float
    streams: int
    prompt_tokens: int
    first_tokens: int


def standstills(facts: Facts) -> list[Standstill]:
    """Find where the count of steps stood still. It does when idle too, but only a stall is in the gaps of tokens."""
    steps, usual, found = facts.readings[Vital.STEPS], usual_step(facts), []

    def rise(count: Vital, start: float, end: float) -> float:
        curve = facts.readings[count]
        return float(curve.rise(np.array([start]), np.array([end]))[0]) if curve else 0.0

    for before, after in itertools.pairwise(np.flatnonzero(steps.rises > 0).tolist()):
        start, until = steps.at[before + 1], steps.at[after]
        if until - start < max(_NOTICED * usual, _SHORTEST_STANDSTILL) or until > facts.rounds["start"][0]:
            continue
        end = steps.at[min(after + 2, len(steps.at) - 1)]  # A step can be counted a reading before its tokens are.
        length = float(until - start + steps.pace)
        waited = rise(Vital.TOKEN_GAP_MS, start, end) - usual * rise(Vital.TOKEN_GAPS, start, end)
        if (streams := round(waited / length)) > 0:
            prompt_tokens, first_tokens = rise(Vital.PROMPT_TOKENS, start, end), rise(Vital.FIRST_TOKENS, start, end)
            found.append(Standstill(length, streams, round(prompt_tokens), round(first_tokens)))
    return found
