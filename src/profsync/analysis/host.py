"""Everything that is kept of one host's trace: its report, and the little that comparing and drawing need."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from profsync.analysis import findings
from profsync.analysis.columns import ms
from profsync.analysis.compare.sample import Sample, sample_of
from profsync.analysis.diagnose import examine
from profsync.analysis.diagnose.case import Case
from profsync.analysis.diagnose.engine import batch_sizes
from profsync.analysis.diagnose.straggler import Rank, ranks_of
from profsync.analysis.measure import scopes
from profsync.analysis.measure.breakdown import Explainer, group_by_cause
from profsync.analysis.measure.facts import Facts, open_facts
from profsync.analysis.measure.readings import cpu_use
from profsync.analysis.measure.totals import batching_of, latency_of
from profsync.analysis.present import wording
from profsync.analysis.present.charts import Charts, draw_charts
from profsync.analysis.read import frameworks
from profsync.analysis.results import GroupReport, HostReport, ScopeTime, SlowRequest, Steps
from profsync.analysis.sources import stored_beside
from profsync.logdir import layout
from profsync.vitals import SUFFIX, read_vitals

_MOST_EXPLAINED = 200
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
    sample: Sample | None
    charts: Charts | None
    ranks: tuple[Rank, ...] = ()


def analyse_host(host: str, path: Path, wanted: Wanted) -> Host:
    metrics, server = stored_beside(path)
    stem, _ = layout.host_and_rank(path.name) or ("", 0)
    vitals = read_vitals(path.with_name(stem + SUFFIX))
    with open_facts(
        path, wanted.max_json_bytes, metrics=metrics, server=server, vitals=vitals, marks=wanted.marks
    ) as facts:
        examined = examine(facts, Explainer(facts))
        report, case = _totals(host, path, facts, wanted.top), examined if facts.unit else None
        report = dataclasses.replace(report, diagnoses=tuple(examined.ranked.values()))
        if case:
            report = _with_rounds(report, case, max(wanted.top, _FEW))
        report = dataclasses.replace(report, verdict=wording.host_verdict(report))
        charts = draw_charts(facts, case.explainer) if case and wanted.charts else None
        sample = sample_of(facts, report.diagnoses, wanted.sample) if wanted.sample else None
        return Host(report, sample, charts, tuple(ranks_of(host, facts)))


def _totals(host: str, path: Path, facts: Facts, top: int) -> HostReport:
    totals, window = facts.totals, facts.totals.window
    requests, steps = latency_of(facts.latency, window, facts.running), Steps()
    if facts.plan and facts.unit == "step":
        busy = ms(np.median(facts.on_device["busy"])) if len(facts.on_device) else None
        steps = Steps(**dataclasses.asdict(requests), marked=not facts.plan.inferred, name=facts.plan.name)
        steps = dataclasses.replace(steps, by_device=facts.by_device, device_ms=busy)
        requests = latency_of(totals.requests, window)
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
        findings=tuple(dataclasses.replace(finding, hosts=(host,)) for finding in findings.findings_of(facts)),
        scopes=_scopes(facts)[: max(top, _SCOPES)],
        unseen=tuple(findings.unseen(facts)),
        cpu=cpu_use(facts.readings, facts.server),
    )


def _with_rounds(report: HostReport, case: Case, most: int) -> HostReport:
    facts, explainer, groups = case.facts, case.explainer, []
    for number, group in enumerate(facts.groups):
        latency = latency_of(facts.latency[group.members], facts.totals.window, facts.running[group.members])
        tasks = facts.tasks[facts.group[facts.tasks["round"]] == number]
        batching = batching_of(facts.batches[np.unique(tasks["batch"])], tasks)
        sizes = batch_sizes(facts, group.members)
        groups.append(GroupReport(group.name, latency, explainer.typical(number, most), batching, sizes))
    standing_out = explainer.standing_out()[:_MOST_EXPLAINED].tolist()
    return dataclasses.replace(
        report,
        typical=groups[facts.group[explainer.slowest_first[facts.count // 2]]].typical,
        tail=tuple(group_by_cause([(ms(facts.latency[each]), explainer.cause(each)) for each in standing_out])[:most]),
        slowest=tuple(slow_request(case, each) for each in explainer.slowest_first[:most].tolist()),
        groups=tuple(groups),
    )


def slow_request(case: Case, round_: int) -> SlowRequest:
    facts, diagnosis = case.facts, case.ranked.get(int(case.charged[round_]))
    latency, running = facts.latency[round_], case.explainer.excess(round_).breakdown.running
    return SlowRequest(
        ms(latency),
        ms(case.start[round_]),
        facts.thread_of(facts.rounds["track"][round_]),
        ms(running),
        ms(latency - running),
        case.explainer.cause(round_),
        facts.groups[facts.group[round_]].name,
        diagnosis.code if diagnosis else None,
    )


def _scopes(facts: Facts) -> tuple[ScopeTime, ...]:
    def by_name(ops: Mapping[int, int]) -> Counter[str]:
        times: Counter[str] = Counter()
        for label, time in ops.items():
            times[frameworks.plain_name(frameworks.split_op(facts.source.labels[label])[0])] += time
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
    found = []
    for name, times in models:
        for path, self_time in scopes.rolled_up(times, scopes.layers(times)).items():
            share = round(self_time / max(whole.total(), 1), 4)
            if len(path) == 1 or share >= _LEAST_INNER_SCOPE:
                parent = path[0] if path[1:] else None
                found.append(ScopeTime(scopes.name_of(path), ms(self_time), share, len(path), name, parent))
    return tuple(sorted(found, key=lambda scope: (-scope.self_ms, scope.depth)))
