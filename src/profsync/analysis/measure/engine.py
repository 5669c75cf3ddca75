"""An LLM engine's steps: what kind each is, and how their time grows with the batch."""

from __future__ import annotations

import numpy as np

from profsync.analysis.columns import ms
from profsync.analysis.measure.facts import Facts
from profsync.analysis.read.frameworks.engines import EngineStep, engine_step
from profsync.analysis.results import BatchSize
from profsync.trace.model import Column

_MOST_SIZES = 8  # With more, they are put together by powers of two.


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
