"""The report of a run: why the slow requests were slow, which host is the outlier, and what changed since a base."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from profsync import limits
from profsync.analysis.about import TensorBoard, about_run, captured_again
from profsync.analysis.compare.compare import FEWEST_ROUNDS, compare, find_outliers
from profsync.analysis.compare.gate import Gate
from profsync.analysis.compare.sample import Sample, pool
from profsync.analysis.compare.sentences import outlier_verdict
from profsync.analysis.findings import merge_findings
from profsync.analysis.host import Host, Wanted, analyse_host
from profsync.analysis.ranks import with_stragglers
from profsync.analysis.read.frameworks.engines import stage_of
from profsync.analysis.read.rounds import Basis
from profsync.analysis.results import HostReport, Outlier, Report
from profsync.analysis.sources import find_traces, local
from profsync.errors import Code, Problem, ProfsyncError, UsageError, problem_of
from profsync.logdir.copies import Copies
from profsync.logdir.location import DEFAULT_LOGDIR
from profsync.results import FailedFile
from profsync.units import format_count, parse_share

_HOSTS_DRAWN = 8
_ROUNDS_SAMPLED, _FEWEST_SAMPLED = 400, 40  # Of each group, in all of a run's hosts and in one.


def report(
    source: str | os.PathLike[str],
    *,
    against: str | os.PathLike[str] | None = None,
    fail_if_slower: str | None = None,
    fail_if_unclear: bool = False,
    top: int = 0,
    html: str | os.PathLike[str] | None = None,
    max_json_bytes: int = limits.JSON_BYTES,
    tensorboard_url: str | None = None,
    logdir: str | os.PathLike[str] = DEFAULT_LOGDIR,
) -> Report:
    """Analyse a run folder, or one trace file of any format that profsync reads. A run can be in a bucket.

    `against` is a run or a file to compare with. With `fail_if_slower`, such as "10%", the result's `error` is set if
    the source is slower than that base by more, beyond noise, and with `fail_if_unclear` also if noise could hide that.
    `top` makes lists longer than usual. `html` is where to write the report as one page.
    With the `tensorboard_url` that shows `logdir`, the result and the page link to the trace viewer.

    If only some hosts' files can be read, the result holds those and an `error`. If none can, this raises
    `ProfsyncError` or `OSError`.
    """
    gate = None if fail_if_slower is None else Gate(parse_share(fail_if_slower, "--fail-if-slower"), fail_if_unclear)
    if gate and against is None:
        raise UsageError("--fail-if-slower has nothing to compare with", "add --against BASE")
    if fail_if_unclear and not gate:
        raise UsageError("--fail-if-unclear has no allowance to judge by", "add --fail-if-slower 10%")
    tensorboard = TensorBoard(tensorboard_url.rstrip("/"), os.fspath(logdir)) if tensorboard_url else None
    with Copies() as copies:
        source, against = local(source, copies), None if against is None else local(against, copies)
        return report_of_copies(
            source,
            against,
            copies,
            gate=gate,
            top=top,
            html=html,
            max_json_bytes=max_json_bytes,
            tensorboard=tensorboard,
        )


def report_of_copies(
    source: str | os.PathLike[str],
    against: str | os.PathLike[str] | None,
    copies: Copies,
    *,
    gate: Gate | None = None,
    top: int = 0,
    html: str | os.PathLike[str] | None,
    max_json_bytes: int,
    tensorboard: TensorBoard | None = None,
) -> Report:
    """Analyse local files. Those that are among `copies` are called by their real places."""
    traces = find_traces(source)
    base_traces = {} if against is None else find_traces(against)
    if html is not None:
        _check_page_path(Path(html), [*traces.values(), *base_traces.values()])

    compared, drawn = against is not None or len(traces) > 1, html is not None and len(traces) <= _HOSTS_DRAWN
    sampled = max(_ROUNDS_SAMPLED // len(traces), _FEWEST_SAMPLED) if compared else 0
    wanted = Wanted(max_json_bytes, top, sampled, charts=drawn)
    hosts, failed = _analyse(traces, wanted)
    again = captured_again({host.report.host: traces[host.report.host] for host in hosts})
    peers, outliers = _with_outliers([host for host in hosts if host.report.host not in again])
    hosts = peers + [host for host in hosts if host.report.host in again]
    ranks = [rank.times for host in hosts for rank in host.ranks]
    hosts = _worst_first(hosts, outliers)
    reports = tuple(host.report for host in hosts)
    findings = merge_findings((each.host, each.findings) for each in reports) + tuple(again.values())[:1]
    comparison = None
    if against is not None:
        wanted = dataclasses.replace(wanted, charts=False)
        bases, failed_bases = _analyse(base_traces, wanted)
        failed += failed_bases
        sides = [pool(_samples(side).values()) for side in (bases, hosts)]
        if not sides[0].measures_as(sides[1]):
            sides = [_inside_marks(sides[0], base_traces, wanted), _inside_marks(sides[1], traces, wanted)]
        comparison = compare(sides[0], sides[1], str(against))
        findings = (*(gate.findings(comparison) if gate else ()), *findings)
    result = Report(
        source=str(source),
        verdict=comparison.verdict if comparison else _verdict(reports, outliers, len(peers)),
        hosts=reports,
        outliers=outliers,
        comparison=comparison,
        findings=findings,
        failed=tuple(failed),
        run=about_run(traces, copies, tensorboard),
        base_run=about_run(base_traces, copies, tensorboard) if base_traces else None,
        ranks=tuple(sorted(ranks, key=lambda rank: (len(rank.name), rank.name))) if ranks[1:] else (),
        error=(gate.problem(comparison) if gate and comparison else None) or _trouble(reports, failed),
    )
    result = copies.restored(result)
    if html is None:
        return result

    from profsync.analysis.present.page import write_page

    if len(traces) > _HOSTS_DRAWN:  # Which hosts deserve charts is known only now.
        worst = {each.host: traces[each.host] for each in reports[:_HOSTS_DRAWN]}
        amended = {each.host: each for each in reports}
        hosts = [
            dataclasses.replace(host, report=amended[host.report.host])
            for host in _analyse(worst, Wanted(max_json_bytes, top, charts=True))[0]
        ]
    write_page(Path(html), result, hosts)
    return dataclasses.replace(result, html=str(html))


def _check_page_path(page: Path, traces: Sequence[Path]) -> None:
    if page.is_dir():
        raise UsageError(f"--html {page} is a folder", f"name a file, such as {page / 'report.html'}")
    if page.exists() and any(map(page.samefile, traces)):
        raise UsageError(f"--html {page} would overwrite a trace", "name another file, such as report.html")


def _analyse(traces: Mapping[str, Path], wanted: Wanted) -> tuple[list[Host], list[FailedFile]]:
    hosts, failed = [], []
    for host, path in traces.items():
        try:
            hosts.append(analyse_host(host, path, wanted))
        except (ProfsyncError, OSError) as error:
            failed.append(FailedFile(str(path), problem_of(error)))
            if len(failed) == len(traces):
                raise
    return hosts, failed


def _samples(hosts: Sequence[Host]) -> dict[str, Sample]:
    return {host.report.host: host.sample for host in hosts if host.sample}


def _inside_marks(sample: Sample, traces: Mapping[str, Path], wanted: Wanted) -> Sample:
    """Where only one side has marked steps, the requests or calls inside them are what both have."""
    if not sample.plan or sample.plan.basis is not Basis.MARKS:
        return sample
    inside = pool(_samples(_analyse(traces, dataclasses.replace(wanted, marks=False))[0]).values())
    return inside if inside.plan else sample


def _with_outliers(hosts: Sequence[Host]) -> tuple[list[Host], tuple[Outlier, ...]]:
    """Hosts are compared within their stage. One that is both a straggler and slower is listed once."""
    amended: list[Host] = []
    found: list[Outlier] = []
    for stage in dict.fromkeys(stage_of(host.report.host) for host in hosts):
        peers, stragglers = with_stragglers([host for host in hosts if stage_of(host.report.host) == stage])
        amended += peers
        found += [*stragglers, *find_outliers(_samples(peers))]
    by_host: dict[str, Outlier] = {}
    for outlier in sorted(found, key=lambda each: each.comparison.confidence == "low"):
        by_host.setdefault(outlier.host, outlier)
    return amended, tuple(by_host.values())


def _worst_first(hosts: Sequence[Host], outliers: Sequence[Outlier]) -> list[Host]:
    ranks = {outlier.host: rank for rank, outlier in enumerate(outliers)}

    def urgency(host: Host) -> tuple[int, bool, float]:
        firm = any(diagnosis.confidence == "high" for diagnosis in host.report.diagnoses)
        return ranks.get(host.report.host, len(ranks)), not firm, -(host.report.latency.max_ms or 0)

    return sorted(hosts, key=urgency)


def _verdict(hosts: Sequence[HostReport], outliers: Sequence[Outlier], compared: int) -> str:
    if outliers and outliers[0].diagnosis and hosts[0].diagnoses[0].code != outliers[0].diagnosis.code:
        return f"On {hosts[0].host}: {hosts[0].diagnoses[0].summary} {outlier_verdict(outliers)}"  # It costs more.
    if outliers:
        return outlier_verdict(outliers)
    if len(hosts) == 1:
        return hosts[0].verdict
    worst = f"On {hosts[0].host}: {hosts[0].verdict}"
    if compared == 1 or len({stage_of(host.host) for host in hosts}) == len(hosts):
        return worst
    lead = f"None of the {compared:,} hosts is clearly slower than the rest."
    if quiet := sum(host.latency.count < FEWEST_ROUNDS for host in hosts):
        lead = f"No outlier was found, but {quiet:,} of {len(hosts):,} hosts had too little traffic to judge."
    return f"{worst} {lead}" if hosts[0].diagnoses else f"{lead} {worst}"


def _trouble(hosts: Sequence[HostReport], failed: Sequence[FailedFile]) -> Problem | None:
    if failed:
        message = f"{format_count(len(failed), 'file')} could not be read, and the report is of the rest"
        return Problem(Code.PARTIAL, f"{message}: {failed[0].error.message}", failed[0].error.fix)
    if not any(host.events for host in hosts):
        return Problem(Code.NO_EVENTS, "there are no events to report", "capture again while the worker has traffic")
    return None
