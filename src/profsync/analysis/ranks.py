"""Puts what the ranks show together into each one's report: who holds up whom."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from profsync.analysis.diagnose.arbiter import Ruling, by_share, weight
from profsync.analysis.diagnose.setup import Setup
from profsync.analysis.diagnose.straggler import WORDS, Straggler, find_stragglers
from profsync.analysis.host import Host, told
from profsync.analysis.measure.ranks import Rank
from profsync.analysis.measure.totals import latency_of
from profsync.analysis.present.sentences import diagnosis_of
from profsync.analysis.present.verdict import held_up_verdict
from profsync.analysis.results import Check, Comparison, Latency, Outlier


def with_stragglers(hosts: Sequence[Host]) -> tuple[list[Host], tuple[Outlier, ...]]:
    """Return the hosts with their final rulings, and an outlier for each host that has a straggler."""
    ranks = [rank for host in hosts for rank in host.ranks]
    found = [(straggler, _ruling(straggler)) for straggler in find_stragglers(ranks)]
    outliers: dict[str, Outlier] = {}
    for straggler, ruling in found:
        outliers.setdefault(straggler.rank.host, _outlier(straggler, ruling))
    hosts = [_retold(host, found, alone=len(ranks) == 1) if host.ranks else host for host in hosts]
    return hosts, tuple(outliers.values())


def _retold(host: Host, found: Sequence[tuple[Straggler, Ruling]], *, alone: bool) -> Host:
    report = host.report
    own = [ruling for straggler, ruling in found if straggler.rank.host == report.host]
    held_up_by = next((late.rank for late, _ in found if any(_waits_for_peer(rank, late) for rank in host.ranks)), None)
    kept = [ruling for ruling in host.rulings if not (held_up_by and ruling.code == "communication")]
    rulings = sorted([*own, *kept], key=weight, reverse=True)
    check = Check("straggler", "not_checked", "the other ranks' files") if alone else Check("straggler", "ruled_out")
    if held_up_by:
        slowest = (replace(s, diagnosis="straggler") if s.diagnosis == "communication" else s for s in report.slowest)
        checked = (Check(c.code, "ruled_out") if c.code == "communication" else c for c in report.checked)
        report, check = replace(report, slowest=tuple(slowest), checked=tuple(checked)), Check("straggler", "found")
    report = told(replace(report, checked=(*report.checked, check)), rulings)
    if held_up_by and not rulings:
        report = replace(report, verdict=held_up_verdict(host.ranks[0].times, held_up_by.name))
    return replace(host, report=report, rulings=rulings)


def _ruling(late: Straggler) -> Ruling:
    firm = not late.has_lookalike and by_share(late.share, on_device=late.rank.on_device) == "high"
    return Ruling(
        code="straggler",
        form=late.form,
        words=WORDS[late.form],
        confidence="high" if firm else "low",
        subject=late.rank.name,
        figures=late.figures,
        setup=Setup(),
        hit=len(late.hit),
        extra=float(np.median(late.added)),
        offsets=late.rank.start[late.hit[np.argmax(late.added)], None].tolist(),
        cost=float(late.added.sum()) * (late.others + 1),  # It delays every rank, so it comes before its own reason.
    )


def _waits_for_peer(rank: Rank, late: Straggler) -> bool:
    """Whether most of a rank's time in collectives is waiting for a straggler, and so not the network's fault."""
    return rank is not late.rank and bool(2 * late.added.sum() > rank.waited.sum())


def _outlier(straggler: Straggler, ruling: Ruling) -> Outlier:
    """All ranks' steps take as long, so compare the time that is their own."""

    def own(rank: Rank) -> Latency:
        return latency_of(np.maximum(rank.latency - rank.waited, 1), 0)

    diagnosis, base, this = diagnosis_of(ruling, "step", among_groups=False), own(straggler.beside), own(straggler.rank)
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
