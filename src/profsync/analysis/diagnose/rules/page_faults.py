"""page_faults: rounds touched new memory, and the kernel was slow to supply it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from profsync.analysis.columns import mostly
from profsync.analysis.diagnose.case import Case
from profsync.analysis.diagnose.rule import FEW, VITALS, Candidate, Need, Proof, Rule, Words, has_rounds
from profsync.analysis.measure.timeline import DOUBLED
from profsync.units import format_size

_SEEN = [
    "during the capture the server had {count:,.0f} page faults, and spent {kernel:time} in the kernel",
    "it grew by {grew}, which tracing itself can cause",
]
_WORDS = {
    "some": Words("slow page faults made {some} take {took}", _SEEN),
    "all": Words("slow page faults took {share:share} of the server's CPU time", _SEEN),
}


def _find(case: Case) -> Iterator[Candidate]:
    timeline, faults = case.timeline, case.faults
    if not faults.are_slow:
        return
    figures = {
        "count": faults.count,
        "kernel": faults.in_kernel,
        "grew": format_size(round(faults.grew)),
        "share": faults.share,
    }
    # A bigger input touches new memory too.
    found = Candidate(form="some", proof=Proof.MEASURED, has_lookalike=True, figures=figures)
    doubled = timeline.is_slow & (timeline.latency > DOUBLED * timeline.median)
    hit = np.flatnonzero(doubled & mostly(faults.lost_around(timeline.start, timeline.end), timeline.extra))
    if len(hit) >= FEW and mostly(faults.more_lost_during(timeline.cover(hit)), timeline.extra[hit].sum()):
        yield replace(found, hit=hit, added=timeline.extra[hit])
    else:
        added = faults.share * case.cores.computing
        share = added.sum() / max(timeline.latency.sum(), 1)
        yield replace(found, form="all", proof=Proof.SYMPTOM, hit=np.arange(len(added)), added=added, share=share)


RULE = Rule(
    code="page_faults",
    name="slow page faults",
    applies=has_rounds,
    needs=[Need(lambda case: case.faults.measured, VITALS)],
    find=_find,
    words=_WORDS,
)
