"""The one question that a hunt asks of each window: was there a slow request, and why was it slow?"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from profsync.analysis.columns import ms
from profsync.analysis.diagnose.arbiter import judge
from profsync.analysis.diagnose.case import Case
from profsync.analysis.host import slow_request
from profsync.analysis.measure.breakdown import ORDINARY, Explainer
from profsync.analysis.measure.facts import open_facts
from profsync.analysis.present import wording
from profsync.analysis.present.sentences import diagnosis_of
from profsync.analysis.present.verdict import request_verdict
from profsync.vitals import Vitals
from profsync.workers.server import Server

_OF_THE_MACHINE = ("cpu_starved", "paused")  # On a busy one, a request can have a cause of its own as well.


@dataclass(frozen=True)
class SlowestRequest:
    """In a loop's trace, steps stand for requests.

    `suspect` is the code of a diagnosis, such as a cold start or a pause, that may hide a request over the threshold
    although no span is that long. `verdict` is null unless there is one, or the latency is over the threshold.
    """

    requests: int
    latency_ms: float | None = None
    offset_ms: float | None = None
    verdict: str | None = None
    suspect: str | None = None
    suspect_offset_ms: float | None = None


def slowest_request(
    path: Path, *, threshold_ms: float, server: Server | None = None, vitals: Vitals | None = None
) -> SlowestRequest:
    with open_facts(path, server=server, vitals=vitals) as facts:
        if facts.unit is None:
            return SlowestRequest(0)
        case = Case(facts, Explainer(facts))
        judgement, several = judge(case), len(facts.groups) > 1
        slowest = int(case.explainer.slowest_first[0])
        request, median = slow_request(case, judgement, slowest), ms(case.explainer.median[slowest])
        figures = (facts.count, request.latency_ms, request.offset_ms)
        if request.latency_ms > threshold_ms:
            if ruling := judgement.ruling_of(slowest):
                took = f"The slowest {facts.unit} took {wording.time(request.latency_ms)}."
                verdict = f"{took} {diagnosis_of(ruling, facts.unit, among_groups=several).summary}"
                if ruling.code in _OF_THE_MACHINE:
                    verdict += f" What grew the most in it was {wording.phrase(request.cause)}."
                return SlowestRequest(*figures, verdict)
            ordinary = request.latency_ms <= ORDINARY * median
            return SlowestRequest(*figures, request_verdict(request, facts.unit, median, ordinary, named=several))
        for ruling in judgement.rulings:
            if ruling.hides and ms(ruling.hides) + median > threshold_ms:
                summary = diagnosis_of(ruling, facts.unit, among_groups=several).summary
                verdict = f"{summary} That may hide a {facts.unit} over {wording.time(threshold_ms)}."
                return SlowestRequest(*figures, verdict, ruling.code, ms(ruling.offsets[0]))
        return SlowestRequest(*figures)
