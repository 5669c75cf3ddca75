"""Everything that is kept of one host's trace: its report, and the little that comparing and drawing need."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from profsync.analysis import totals, wording
from profsync.analysis.attribution import attribute
from profsync.analysis.causes import Causes, group_by_cause
from profsync.analysis.charts import Charts, draw_charts
from profsync.analysis.columns import ms
from profsync.analysis.events import read_events
from profsync.analysis.findings import findings_of
from profsync.analysis.results import HostReport, Latency, Part, SlowRequest, Steps, TailCause
from profsync.analysis.sample import Sample, sample_of

_MOST_LISTED = 5
_MOST_EXPLAINED = 200


@dataclass(frozen=True)
class Host:
    report: HostReport
    sample: Sample | None
    charts: Charts | None


def analyse_host(host: str, path: Path, *, max_json_bytes: int, with_sample: bool, with_charts: bool) -> Host:
    events = read_events(path, max_json_bytes)
    attribution = attribute(events)
    rounds, window = attribution.rounds, totals.window_of(events)
    latency = totals.latency_of(attribution.latency, window, attribution.running)
    ops, op_ms = totals.ops_of(attribution)
    kernels, spans = totals.kernels_of(attribution), totals.spans_of(events)

    typical: tuple[Part, ...] = ()
    explained: list[SlowRequest] = []
    slow: list[SlowRequest] = []
    tail: list[TailCause] = []
    charts = None
    if rounds.unit:
        causes = Causes(attribution)
        slow_count = len(causes.slow_rounds())
        wanted = min(max(slow_count, _MOST_LISTED), _MOST_EXPLAINED)
        explained = [causes.explain(each) for each in causes.slowest_first[:wanted].tolist()]
        slow = explained[:slow_count]
        typical, tail = causes.typical(_MOST_LISTED), group_by_cause(slow)
        verdict = wording.host_verdict(rounds.unit, latency, typical, tail, explained[0], more=slow_count > wanted)
        if with_charts:
            charts = draw_charts(attribution, causes, explained[0].cause)
    else:
        verdict = wording.verdict_without_rounds(events.count, ops, kernels, spans)

    requests: Latency = latency
    steps = Steps()
    if rounds.unit == "step":
        requests = totals.latency_of(events.duration(attribution.requests), window)
        steps = Steps(**dataclasses.asdict(latency), marked=not rounds.inferred, name=rounds.name)
    report = HostReport(
        host=host,
        file=str(path),
        events=events.count,
        window_ms=ms(window),
        unit=rounds.unit,
        verdict=verdict,
        requests=requests,
        steps=steps,
        typical=typical,
        tail=tuple(tail[:_MOST_LISTED]),
        slowest=tuple(explained[:_MOST_LISTED]),
        batching=totals.batching_of(attribution),
        op_ms=op_ms,
        unattributed_ms=totals.unattributed_ms(attribution),
        ops=ops,
        devices=totals.devices_of(events, window),
        kernels=kernels,
        spans=spans,
        findings=tuple(dataclasses.replace(finding, hosts=(host,)) for finding in findings_of(attribution)),
    )
    return Host(report, sample_of(attribution, window, slow) if with_sample else None, charts)
