"""The one question that a hunt asks of each window: was there a slow request, and why was it slow?"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from profsync.analysis import wording
from profsync.analysis.attribution import attribute
from profsync.analysis.causes import ORDINARY, Causes
from profsync.analysis.columns import ms
from profsync.analysis.events import read_events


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


def slowest_request(path: Path, *, threshold_ms: float) -> SlowestRequest:
    attribution = attribute(read_events(path))
    if attribution.rounds.unit is None:
        return SlowestRequest(0)
    slowest = int(np.argmax(attribution.latency))
    latency, median = ms(attribution.latency[slowest]), ms(np.median(attribution.latency))
    verdict = None
    if latency > threshold_ms:
        request = Causes(attribution).explain(slowest)
        verdict = wording.request_verdict(request, attribution.rounds.unit, median, latency <= ORDINARY * median)
    return SlowestRequest(attribution.count, latency, ms(attribution.start[slowest]), verdict)
