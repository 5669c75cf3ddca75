"""Puts what the ranks show together into each one's report: who holds up whom."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from profsync.analysis.diagnose.straggler import Rank, Straggler, find_stragglers
from profsync.analysis.host import Host
from profsync.analysis.measure.totals import latency_of
from profsync.analysis.present import wording
from profsync.analysis.results import Comparison, Diagnosis, HostReport, Latency, Outlier


def with_stragglers(hosts: Sequence[Host]) -> tuple[list[Host], tuple[Outlier, ...]]:
    """Return the hosts with their reports amended, and an outlier for each host that has a straggler."""
    stragglers = find_stragglers([rank for host in hosts for rank in host.ranks])
    if not stragglers:
        return list(hosts), ()
    outliers: dict[str, Outlier] = {}
    for straggler in stragglers:
        outliers.setdefault(straggler.rank.host, _outlier(straggler))
    return [replace(host, report=_amended(host, stragglers)) for host in hosts], tuple(outliers.values())


def _outlier(straggler: Straggler) -> Outlier:
    """All ranks' steps take as long, so compare the time that is their own."""

    def own(rank: Rank) -> Latency:
        return latency_of(np.maximum(rank.latency - rank.waited, 1), 0)

    diagnosis, base, this = straggler.diagnosis, own(straggler.beside), own(straggler.rank)
    comparison = Comparison(
        base=straggler.beside.host,
        unit="step",
        change="slower" if diagnosis.confidence == "high" else "unclear",
        verdict=diagnosis.summary,
        percentile="p50",
        slower_by=round((this.p50_ms or 0) / (base.p50_ms or 1) - 1, 4),
        noise=None,
        base_latency=base,
        latency=this,
        ops=(),
        confidence=diagnosis.confidence,
    )
    return Outlier(straggler.rank.host, comparison, diagnosis)


def _amended(host: Host, stragglers: Sequence[Straggler]) -> HostReport:
    report, worst = host.report, stragglers[0]
    own = [each.diagnosis for each in stragglers if each.rank.host == report.host]
    # Time in collectives that is mostly waiting for the straggler is not the network's fault.
    waits = any(0 < rank.times.communication_ms < 2 * (worst.diagnosis.extra_ms or 0) for rank in host.ranks)
    waits &= any(rank is not worst.rank for rank in host.ranks)
    if not own and not waits:
        return report
    kept = [each for each in report.diagnoses if not (waits and each.code == "communication")]
    slowest = tuple(
        replace(each, diagnosis="straggler") if waits and each.diagnosis == "communication" else each
        for each in report.slowest
    )
    report = replace(report, diagnoses=tuple(sorted([*own, *kept], key=_urgency)), slowest=slowest)
    if report.diagnoses:
        return replace(report, verdict=wording.host_verdict(report))
    waited = wording.time(host.ranks[0].times.communication_ms)
    return replace(report, verdict=f"It waits {waited} a step in collectives, mostly for {worst.rank.name}.")


def _urgency(diagnosis: Diagnosis) -> tuple[bool, float]:
    """What delays every rank goes before its own reason, such as slow input."""
    leads = diagnosis.code == "straggler" and diagnosis.confidence == "high"
    return not leads, -diagnosis.count * (diagnosis.extra_ms or 0)
