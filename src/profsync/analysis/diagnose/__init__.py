"""Names the causes of slowness. Each rule is a function of the same `Case`; docs/diagnoses.md describes them."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from profsync.analysis.diagnose import (
    batching,
    engine,
    first_runs,
    idle_device,
    input_size,
    paused,
    saturated,
    stalls,
    waiting,
)
from profsync.analysis.diagnose.case import Case, Trouble
from profsync.analysis.measure.breakdown import Explainer
from profsync.analysis.measure.facts import Facts

# A round has one cause, so the rules with the most direct evidence go first, and each sees what is left.
_RULES: tuple[Callable[[Case], Iterable[Trouble]], ...] = (
    first_runs.compiling,
    first_runs.cold_start,
    first_runs.model_load,
    engine.prefill_stall,
    engine.more_tokens,
    waiting.input_pipeline,
    waiting.communication,
    input_size.input_size,
    paused.paused,
    stalls.slow_part,
    stalls.always_outside_model,
    batching.batching,
    saturated.saturated,
    idle_device.host_sync,
    idle_device.launch_bound,
)
# A device's time says something even in a trace with no requests or steps.
_WITHOUT_ROUNDS = (waiting.input_pipeline, waiting.communication, idle_device.host_sync, idle_device.launch_bound)


def examine(facts: Facts, explainer: Explainer) -> Case:
    case = Case(facts, explainer)
    for rule in _RULES if facts.unit else _WITHOUT_ROUNDS:
        for trouble in rule(case):
            case.charge(trouble)
    return case
