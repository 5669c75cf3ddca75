"""What the rules for a Python server's own stalls share."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from profsync.analysis.diagnose.case import PREEMPTION, Case
from profsync.analysis.diagnose.rule import Candidate, Need, Proof, serves
from profsync.analysis.read import frameworks
from profsync.trace.model import Column

MIDDLEWARE = Need(lambda case: case.facts.source.has_middleware, "profsync's ASGI middleware")


def serves_in_python(case: Case) -> bool:
    return serves(case) and not frameworks.is_tf_serving(case.facts.source.trace)


def delayed(case: Case, cause: Candidate, waited: Column, *, is_ordinary: bool = False) -> Iterator[Candidate]:
    """Complete a cause for which each round `waited` so long. It slows a route's usual request, or only some.

    Waiting for an ordinary request or two is part of serving, so there it takes a longer wait.
    """
    timeline = case.timeline
    usually = timeline.usual(waited)
    steady = np.flatnonzero((2 * usually > timeline.median) & (usually > case.stall) & (waited > 0))
    if 2 * len(steady) > np.count_nonzero(waited):
        share = waited[steady].sum() / timeline.latency[steady].sum()
        yield replace(cause, proof=Proof.RECORDED, hit=steady, added=waited[steady], share=share)
        return
    least = np.maximum(2 * PREEMPTION, 3 * timeline.median) if is_ordinary else PREEMPTION
    if np.any(timeline.is_slow & (waited > least)):
        hit = np.flatnonzero(timeline.is_slow & (waited > 0))
        yield replace(cause, hit=hit, added=np.minimum(waited, timeline.extra)[hit])
