"""What the rules for a Python server's own stalls share."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from profsync.analysis.diagnose.case import PREEMPTION, Case
from profsync.analysis.diagnose.rule import FEW, Candidate, Need, serves
from profsync.analysis.read.rounds import Basis
from profsync.trace.model import Column

MIDDLEWARE = Need(lambda case: case.facts.source.has_middleware, "profsync's ASGI middleware")


def serves_in_python(case: Case) -> bool:
    """Requests that a runtime marks itself, as with SessionRun, may as well be those of a server in C++."""
    plan = case.facts.plan
    marked_in_python = plan is not None and plan.basis is not Basis.REQUESTS
    return serves(case) and (case.facts.source.has_middleware or marked_in_python)


def with_a_core(case: Case, held: Column) -> Column:
    """Return how long each round would have waited for a holder that was not kept from its core meanwhile."""
    own: Column = held * (1 - case.cores.starved / np.maximum(case.timeline.latency, 1))
    return own


def delayed(case: Case, cause: Candidate, waited: Column, *, is_ordinary: bool = False) -> Iterator[Candidate]:
    """Complete a cause for which each round `waited` so long. It slows a route's usual request, or only some.

    A stall that does not recur must be longer than the machine's own. So must an `ordinary` one, such as waiting for
    another request or two, which is part of serving.
    """
    timeline = case.timeline
    usually = timeline.usual(waited)
    steady = np.flatnonzero((2 * usually > timeline.median) & (usually > case.stall) & (waited > 0))
    if 2 * len(steady) > np.count_nonzero(waited):
        share = waited[steady].sum() / timeline.latency[steady].sum()
        yield replace(cause, hit=steady, added=waited[steady], share=share)
        return
    recurs = cause.during is not None and len(cause.during.start) >= FEW
    least: Column | float = case.stall if recurs else 2 * PREEMPTION
    if is_ordinary:
        least = np.maximum(2 * PREEMPTION, 3 * timeline.median)
    if np.any(timeline.is_slow & (waited > least)):
        hit = np.flatnonzero(timeline.is_slow & (waited > 0))
        yield replace(cause, hit=hit, added=np.minimum(waited, timeline.extra)[hit])
