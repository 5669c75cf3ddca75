"""page_faults: rounds touched new memory, and the kernel was slow to supply it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from profsync.analysis.columns import mostly
from profsync.analysis.diagnose.case import Case
from profsync.analysis.diagnose.rule import FEW, Candidate, Proof, Rule, Words, has_rounds
from profsync.analysis.measure.timeline import DOUBLED
from profsync.units import format_size
from profsync.vitals import Vital

_WORDS = {
    "slow": Words(
        "slow page faults made {some} take {took}",
        [
            "around them the server had {count:,} page faults, and spent {kernel:time} in the kernel",
            "it grew by {grew} during the capture, which tracing itself can cause",
        ],
    )
}


def _find(case: Case) -> Iterator[Candidate]:
    timeline, faults = case.timeline, case.faults
    if not faults.are_slow:
        return
    doubled = timeline.is_slow & (timeline.latency > DOUBLED * timeline.median)
    hit = np.flatnonzero(doubled & mostly(faults.lost_around(timeline.start, timeline.end), timeline.extra))
    if len(hit) < FEW or not case.could_be_page_faults(hit, timeline.extra[hit]):
        return
    kernel, count = faults.around(timeline.cover(hit))
    resident = case.facts.readings[Vital.RESIDENT]
    grew = round(resident.rise(np.zeros(1), timeline.end.max(keepdims=True))[0]) if resident else 0
    yield Candidate(
        form="slow",
        proof=Proof.MEASURED,
        hit=hit,
        added=timeline.extra[hit],
        has_lookalike=True,  # A bigger input touches new memory too.
        figures={"kernel": kernel, "count": round(count), "grew": format_size(grew) if grew else None},
    )


RULE = Rule(
    code="page_faults",
    name="slow page faults",
    applies=lambda case: has_rounds(case) and case.faults.measured,
    find=_find,
    words=_WORDS,
)
