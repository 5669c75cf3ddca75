"""The report of a run: why the slow requests were slow, which host is the outlier, and what changed since a base."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from profsync import limits
from profsync.analysis import wording
from profsync.analysis.compare import compare, find_outliers
from profsync.analysis.findings import merge_findings
from profsync.analysis.host import Host, analyse_host
from profsync.analysis.results import Comparison, Finding, HostReport, Outlier, Report
from profsync.analysis.sample import FEWEST_ROUNDS, Sample, pool
from profsync.analysis.sources import find_traces
from profsync.errors import Code, Problem, ProfsyncError, UsageError, problem_of
from profsync.results import FailedFile
from profsync.units import format_count, parse_share

_HOSTS_DRAWN = 8


def report(
    source: str | os.PathLike[str],
    *,
    against: str | os.PathLike[str] | None = None,
    fail_if_slower: str | None = None,
    html: str | os.PathLike[str] | None = None,
    max_json_bytes: int = limits.JSON_BYTES,
) -> Report:
    """Analyse a run folder, or one trace file of any format that profsync reads.

    `against` is a run or a file to compare with. With `fail_if_slower`, such as "10%", the result's `error` is set if
    the source is slower than that base by more, beyond noise. `html` is where to write the report as one page.

    If only some hosts' files can be read, the result holds those and an `error`. If none can, this raises
    `ProfsyncError` or `OSError`.
    """
    allowance = None if fail_if_slower is None else parse_share(fail_if_slower, "--fail-if-slower")
    if allowance is not None and against is None:
        raise UsageError("--fail-if-slower has nothing to compare with", "add --against BASE")
    traces = find_traces(source)
    base_traces = {} if against is None else find_traces(against)
    if html is not None:
        _check_page_path(Path(html), [*traces.values(), *base_traces.values()])

    compared, drawn = against is not None or len(traces) > 1, html is not None and len(traces) <= _HOSTS_DRAWN
    hosts, failed = _analyse(traces, max_json_bytes, with_sample=compared, with_charts=drawn)
    outliers = find_outliers(_samples(hosts))
    hosts = _worst_first(hosts, outliers)
    reports = tuple(host.report for host in hosts)
    findings = merge_findings((each.host, each.findings) for each in reports)
    comparison = None
    if against is not None:
        bases, failed_bases = _analyse(base_traces, max_json_bytes, with_sample=True)
        failed += failed_bases
        comparison = compare(pool(_samples(bases).values()), pool(_samples(hosts).values()), str(against))
        findings = (*_gate_findings(comparison, allowance), *findings)
    result = Report(
        source=str(source),
        verdict=comparison.verdict if comparison else _verdict(reports, outliers),
        hosts=reports,
        outliers=outliers,
        comparison=comparison,
        findings=findings,
        failed=tuple(failed),
        error=_gate(comparison, allowance) or _trouble(reports, failed),
    )
    if html is None:
        return result

    from profsync.analysis.page import write_page

    if len(traces) > _HOSTS_DRAWN:  # Which hosts deserve charts is known only now.
        hosts, _ = _analyse(
            {each.host: traces[each.host] for each in reports[:_HOSTS_DRAWN]}, max_json_bytes, with_charts=True
        )
    write_page(Path(html), result, hosts)
    return dataclasses.replace(result, html=str(html))


def _check_page_path(page: Path, traces: Sequence[Path]) -> None:
    if page.is_dir():
        raise UsageError(f"--html {page} is a folder", f"name a file, such as {page / 'report.html'}")
    if page.exists() and any(map(page.samefile, traces)):
        raise UsageError(f"--html {page} would overwrite a trace", "name another file, such as report.html")


def _analyse(
    traces: Mapping[str, Path], max_json_bytes: int, *, with_sample: bool = False, with_charts: bool = False
) -> tuple[list[Host], list[FailedFile]]:
    hosts, failed = [], []
    for host, path in traces.items():
        try:
            hosts.append(
                analyse_host(
                    host, path, max_json_bytes=max_json_bytes, with_sample=with_sample, with_charts=with_charts
                )
            )
        except (ProfsyncError, OSError) as error:
            failed.append(FailedFile(str(path), problem_of(error)))
            if len(failed) == len(traces):
                raise
    return hosts, failed


def _samples(hosts: Sequence[Host]) -> dict[str, Sample]:
    return {host.report.host: host.sample for host in hosts if host.sample}


def _worst_first(hosts: Sequence[Host], outliers: Sequence[Outlier]) -> list[Host]:
    ranks = {outlier.host: rank for rank, outlier in enumerate(outliers)}
    return sorted(hosts, key=lambda host: (ranks.get(host.report.host, len(ranks)), -(host.report.latency.max_ms or 0)))


def _verdict(hosts: Sequence[HostReport], outliers: Sequence[Outlier]) -> str:
    if outliers:
        return wording.outlier_verdict(outliers)
    if len(hosts) == 1:
        return hosts[0].verdict
    lead = f"None of the {len(hosts):,} hosts is clearly slower than the rest."
    if quiet := sum(host.latency.count < FEWEST_ROUNDS for host in hosts):
        lead = f"No outlier was found, but {quiet:,} of {len(hosts):,} hosts had too little traffic to judge."
    return f"{lead} On {hosts[0].host}: {hosts[0].verdict}"


def _gate(comparison: Comparison | None, allowance: float | None) -> Problem | None:
    if comparison is None or allowance is None:
        return None
    if comparison.slower_by is None:  # A gate that cannot judge must not pass.
        return Problem(Code.NO_EVENTS, "there are too few requests or steps to compare", "capture both for longer")
    if comparison.change == "slower" and comparison.slower_by > allowance:
        message = f"slower than the base by more than the {allowance * 100:g}% allowed: {wording.movement(comparison)}"
        return Problem(Code.SLOWER_THAN_BASE, message, "start with the largest change in the report")
    return None


def _gate_findings(comparison: Comparison, allowance: float | None) -> list[Finding]:
    if allowance is None or comparison.slower_by is None or comparison.change == "slower":
        return []
    rise = wording.tail_rise(comparison, allowance)
    if comparison.slower_by > allowance:
        rise = f"the median rose by {comparison.slower_by:.0%}"
    if rise is None:
        return []
    message = f"{rise}, but these captures cannot tell that from noise"
    return [Finding("noisy_comparison", message, "capture both again for longer, on one quiet machine at one load")]


def _trouble(hosts: Sequence[HostReport], failed: Sequence[FailedFile]) -> Problem | None:
    if failed:
        message = f"{format_count(len(failed), 'file')} could not be read, and the report is of the rest"
        return Problem(Code.PARTIAL, f"{message}: {failed[0].error.message}", failed[0].error.fix)
    if not any(host.events for host in hosts):
        return Problem(Code.NO_EVENTS, "there are no events to report", "capture again while the worker has traffic")
    return None
