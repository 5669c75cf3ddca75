"""Names the causes of slowness. Each rule is a function of the same `Case`; docs/diagnoses.md describes them."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from profsync.analysis.breakdown import Explainer
from profsync.analysis.diagnoses import batching, first_runs, input_size, paused, saturated, stalls
from profsync.analysis.diagnoses.case import Case, Trouble
from profsync.analysis.facts import Facts

# A round has one cause, so the rules with the most direct evidence go first, and each sees what is left.
_RULES: tuple[Callable[[Case], Iterable[Trouble]], ...] = (
    first_runs.compiling,
    first_runs.cold_start,
    first_runs.model_load,
    input_size.input_size,
    paused.paused,
    stalls.slow_part,
    stalls.always_outside_model,
    batching.batching,
    saturated.saturated,
)


def examine(facts: Facts, explainer: Explainer) -> Case:
    case = Case(facts, explainer)
    for rule in _RULES:
        for trouble in rule(case):
            case.charge(trouble)
    return case
