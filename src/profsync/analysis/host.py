"""Everything that is kept of one host's trace: its report, and the little that comparing and drawing need."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from profsync.analysis import findings
from profsync.analysis.columns import ms
from profsync.analysis.compare.sample import Sample, sample_of
from profsync.analysis.diagnose.arbiter import Judgement, Ruling, judge
from profsync.analysis.diagnose.case import Case
from profsync.analysis.measure import scopes
from profsync.analysis.measure.breakdown import Explainer, group_by_cause
from profsync.analysis.measure.engine import batch_sizes, tokens_of
from profsync.analysis.measure.facts import Facts, open_facts
from profsync.analysis.measure.ranks import Rank, ranks_of
from profsync.analysis.measure.readings import cpu_use
from profsync.analysis.measure.totals import batching_of, latency_of
from profsync.analysis.present.charts import Charts, draw_charts
from profsync.analysis.present.sentences import diagnosis_of
from profsync.analysis.present.verdict import host_verdict
from profsync.analysis.results import Check, GroupReport, HostReport, ScopeTime, SlowRequest, Steps
from profsync.analysis.sources import stored_beside

# How many of each the result lists, unless more are asked for.
_FEW, _SCOPES, _SPANS, _OPS = 5, 30, 30, 100
_LEAST_INNER_SCOPE = 0.05


@dataclass(frozen=True)
class Wanted:
    max_json_bytes: int
    top: int = 0
    sample: int = 0  # How many rounds of each group a comparison looks inside.
    charts: bool = False
    marks: bool = True


@dataclass(frozen=True)
class Host:
    report: HostReport
    rulings: Sequence[Ruling]
    sample: Sample | None
    charts: Charts | None
    ranks: tuple[Rank, ...] = ()


def analyse_host(host: str, path: Path, wanted: Wanted) -> Host:
    metrics, server, vitals = stored_beside(path)
    with open_facts(
        path, wanted.max_json_bytes, metrics=metrics, server=server, vitals=vitals, marks=wanted.marks
    ) as facts:
        case = Case(facts, Explainer(facts))
        judgement = judge(case)
        report = _totals(host, path, facts, judgement, wanted.top)
        if facts.unit:
            report = _with_rounds(report, case, judgement, max(wanted.top, _FEW))
        report = told(report, judgement.rulings)
        charts = draw_charts(facts, case.explainer) if facts.unit and wanted.charts else None
        sample = sample_of(facts, report.diagnoses, wanted.sample) if wanted.sample else None
        return Host(report, judgement.rulings, sample, charts, tuple(ranks_of(host, facts)))


def told(report: HostReport, rulings: Sequence[Ruling]) -> HostReport:
    """Return a report with all that it says of its rulings, written afresh."""
    unit, several = report.unit or "request", len(report.groups) > 1
    diagnoses = tuple(diagnosis_of(ruling, unit, among_groups=several) for ruling in rulings)
    checked = []
    for check in report.checked:
        found = any(ruling.code == check.code for ruling in rulings)
        checked.append(Check(check.code, "found") if found else check)
    report = dataclasses.replace(report, diagnoses=diagnoses, checked=tuple(checked))
    return dataclasses.replace(report, verdict=host_verdict(report))


def _totals(host: str, path: Path, facts: Facts, judgement: Judgement, top: int) -> HostReport:
    totals, window = facts.totals, facts.totals.window
    requests, steps = latency_of(facts.latency, window, facts.running), Steps()
    if facts.plan and facts.unit == "step":
        busy = ms(np.median(facts.on_device["busy"])) if len(facts.on_device) else None
        steps = Steps(**dataclasses.asdict(requests), marked=not facts.plan.inferred, name=facts.plan.name)
        steps = dataclasses.replace(steps, by_device=facts.by_device, device_ms=busy)
        requests = latency_of(totals.requests, window)
    found = [*findings.findings_of(facts), *findings.failed_rules(judgement.failed)]
    return HostReport(
        host=host,
        file=str(path),
        events=facts.source.count,
        window_ms=ms(window),
        unit=facts.unit,
        verdict="",
        requests=requests,
        steps=steps,
        typical=(),
        tail=(),
        slowest=(),
        batching=batching_of(facts.batches, facts.tasks),
        op_ms=ms(totals.ops.total.sum()),
        unattributed_ms=ms(totals.unattributed),
        ops=totals.largest_ops(max(top, _OPS)),
        devices=totals.devices.report(window),
        kernels=totals.largest_kernels(max(top, _SPANS)),
        spans=totals.largest_spans(max(top, _SPANS)),
        findings=tuple(dataclasses.replace(finding, hosts=(host,)) for finding in found),
        scopes=_scopes(facts)[: max(top, _SCOPES)],
        unseen=tuple(findings.unseen(facts)),
        op_types=totals.largest_types(max(top, _FEW)),
        checked=tuple(judgement.checked),
        cpu=cpu_use(facts.readings, facts.server),
        tokens=tokens_of(facts),
    )


def _with_rounds(report: HostReport, case: Case, judgement: Judgement, most: int) -> HostReport:
    facts, explainer, groups = case.facts, case.explainer, []
    for number, group in enumerate(facts.groups):
        latency = latency_of(facts.latency[group.members], facts.totals.window, facts.running[group.members])
        tasks = facts.tasks[facts.group[facts.tasks["round"]] == number]
        batching = batching_of(facts.batches[np.unique(tasks["batch"])], tasks)
        sizes = batch_sizes(facts, group.members)
        groups.append(GroupReport(group.name, latency, explainer.typical(number, most), batching, sizes))
    standing_out = explainer.standing_out()[: len(explainer.looked_into)].tolist()
    return dataclasses.replace(
        report,
        typical=groups[facts.group[explainer.slowest_first[facts.count // 2]]].typical,
        tail=tuple(group_by_cause([(ms(facts.latency[each]), explainer.cause(each)) for each in standing_out])[:most]),
        slowest=tuple(slow_request(case, judgement, each) for each in explainer.slowest_first[:most].tolist()),
        groups=tuple(groups),
    )


def slow_request(case: Case, judgement: Judgement, round_: int) -> SlowRequest:
    facts, cores, ruling = case.facts, case.cores, judgement.ruling_of(round_)
    latency, running = facts.latency[round_], case.explainer.excess(round_).breakdown.running
    split = (cores.computing, cores.starved, cores.blocked) if cores.measured else ()
    return SlowRequest(
        ms(latency),
        ms(case.timeline.start[round_]),
        facts.thread_of(facts.rounds["track"][round_]),
        ms(running),
        ms(latency - running),
        case.explainer.cause(round_),
        facts.groups[facts.group[round_]].name,
        ruling.code if ruling else None,
        *(ms(part[round_]) for part in split),
    )


def _scopes(facts: Facts) -> tuple[ScopeTime, ...]:
    def by_name(ops: Mapping[int, int]) -> Counter[str]:
        times: Counter[str] = Counter()
        for label, time in ops.items():
            times[facts.op_names[label]] += time
        return times

    totals = facts.totals
    whole = totals.paths or by_name(
        {int(each): int(totals.ops.total[each]) for each in np.flatnonzero(totals.ops.total)}
    )
    models: list[tuple[str | None, Counter[str]]] = [(None, whole)]
    if len(facts.groups) > 1 and not totals.paths:
        models = [(group.name, by_name(group.ops)) for group in facts.groups]
    in_modules = Counter({path: time for path, time in whole.items() if "/" in path})
    if facts.source.has_modules and 2 * in_modules.total() > whole.total():  # The rest is then no layer.
        models = [(None, in_modules)]
    found, total = [], max(whole.total(), 1)
    for name, times in models:
        for path, self_time in scopes.rolled_up(times, scopes.layers(times)).items():
            share = round(self_time / total, 4)
            if len(path) == 1 or share >= _LEAST_INNER_SCOPE:
                parent = path[0] if path[1:] else None
                found.append(ScopeTime(scopes.name_of(path), ms(self_time), share, len(path), name, parent))
    return tuple(sorted(found, key=lambda scope: (-scope.self_ms, scope.depth)))
