"""A report on one screen: the answer, the evidence for it, and the findings. --json and --html have the rest."""

from __future__ import annotations

import re
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from profsync.analysis.compare.sentences import outlier_verdict
from profsync.analysis.present import wording
from profsync.analysis.present.wording import main_device, time
from profsync.analysis.results import Comparison, Diagnosis, HostReport, Latency, Report
from profsync.cli import output
from profsync.names import printable

_NARROWEST, _WIDEST = 60, 120
_FEWEST_LINES = 24
_MOST_ROWS = 5
_MOST_DIAGNOSES = 3
_MOST_DEVICES = 2
_LABELLED = re.compile(r"  \w+  +")


@dataclass(frozen=True)
class _Table:
    """Figures come first, and the last column takes what is left of the line. A small screen leaves out `detail`."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    detail: bool = False

    def lines(self, width: int, most: int) -> Iterator[str]:
        rows = [self.header, *self.rows[:most]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for *figures, text in rows:
            start = "".join(f"  {figure:>{size}}" for figure, size in zip(figures, widths, strict=False))
            yield f"{start}  {wording.fit(printable(text), max(width - len(start) - 2, 20))}".rstrip()


_Block = _Table | list[str]


def render(report: Report, top: int | None = None) -> None:
    size = shutil.get_terminal_size((100, 50))
    width = min(max(size.columns, _NARROWEST), _WIDEST)
    # In a pipe the verdict stays whole, so that `head -1` and `grep` get all of it.
    verdict = _wrap(report.verdict, width, 0) if sys.stdout.isatty() else [printable(report.verdict)]
    blocks = [each for each in _blocks(report, top) if (each.rows if isinstance(each, _Table) else each)]
    layouts = [verdict + _lay_out(blocks, width, most) for most in ([top] if top else range(_MOST_ROWS, 0, -1))]
    fitting = (lines for lines in layouts if top or len(lines) < max(size.lines, _FEWEST_LINES))
    answer = [block for block in blocks if not isinstance(block, _Table) or not block.detail]
    for line in next(fitting, [line for line in verdict + _lay_out(answer, width, 1) if line]):
        output.say(line)


def _lay_out(blocks: Sequence[_Block], width: int, most: int) -> list[str]:
    lines: list[str] = []
    for block in blocks:
        lines += [] if isinstance(block, list) and block[0].startswith(" ") else [""]
        if isinstance(block, _Table):
            lines += block.lines(width, most)
        else:
            for text in block:
                lines += _wrap(text, width, indent=label.end() if (label := _LABELLED.match(text)) else 2)
    return lines


def _wrap(text: str, width: int, indent: int) -> list[str]:
    """Break lines, but not inside a name or a path, nor between a number and its unit."""
    glued = re.sub(r"(?<=\d) (?=[num]?s\b)", "\0", printable(text))
    lines = textwrap.wrap(glued, width, subsequent_indent=" " * indent, break_on_hyphens=False, break_long_words=False)
    return [line.replace("\0", " ") for line in lines]


def _blocks(report: Report, top: int | None) -> Iterator[_Block]:
    host = report.hosts[0]
    if report.comparison:
        yield from _comparison(report.comparison)
        yield [outlier_verdict(report.outliers)] if report.outliers else []
    else:
        for diagnosis in host.diagnoses[: top or _MOST_DIAGNOSES]:
            yield _diagnosis(diagnosis, told=diagnosis is host.diagnoses[0] and diagnosis.summary in report.verdict)
    if not report.comparison and len(report.hosts) > 1:
        more = f" ({len(report.hosts):,} in all, the worst first)"
        yield _Table([*_LATENCY_HEADER, f"host{more}"], [[*_latency(each.latency), each.host] for each in report.hosts])
        yield from (_ranks(report), _devices(report.hosts))
        yield from _changes(report.outliers[0].comparison) if report.outliers else []
        yield _slowest(host, f"part that grew, on {host.host}")
    elif not report.comparison:
        yield list(_summary(host))
        groups = [[*_latency(group.requests), group.name] for group in host.groups]
        yield _Table([*_LATENCY_HEADER, "group"], groups if groups[1:] else [])
        yield from (_ranks(report), *_batch_sizes(host))
        yield _slowest(host)
        yield from _totals(host)
    notes = [f"note: {wording.finding_line(each, len(report.hosts))}. Fix: {each.fix}." for each in report.findings]
    yield notes + ([f"not in a trace: {'; '.join(host.unseen)}."] if host.unseen and not report.comparison else [])
    yield [f"not read: {failed.error.message}" for failed in report.failed[1:_MOST_ROWS]]
    yield [f"Wrote {report.html}"] if report.html else []


def _diagnosis(diagnosis: Diagnosis, *, told: bool) -> list[str]:
    return [*([] if told else [diagnosis.summary]), f"  seen  {diagnosis.evidence}", f"  try   {diagnosis.advice}"]


_LATENCY_HEADER = ("count", "p50", "p90", "p99", "max", "in ops", "waiting")


def _latency(latency: Latency) -> list[str]:
    times = (latency.p50_ms, latency.p90_ms, latency.p99_ms, latency.max_ms, latency.running_ms, latency.waiting_ms)
    return [f"{latency.count:,}", *map(time, times)]


def _summary(host: HostReport) -> Iterator[str]:
    latency = host.latency
    yield f"{host.host}: {wording.host_line(host)}"
    if host.unit:
        yield (
            f"  latency   p50 {time(latency.p50_ms)}, p90 {time(latency.p90_ms)}, p99 {time(latency.p99_ms)},"
            f" max {time(latency.max_ms)}"
        )
        split = f"{time(latency.running_ms)} in ops, {time(latency.waiting_ms)} waiting"
        yield f"  mean      {time(latency.mean_ms)}: {split}"
    if host.batching:
        yield f"  batching  {wording.batching_line(host.batching)}"
    if host.steps.device_ms:
        yield f"  kernels   {time(host.steps.device_ms)} in the median step"
    devices = sorted(host.devices, key=lambda each: -each.busy_ms)
    for device in devices[:_MOST_DEVICES]:
        yield f"  device    {device.name} busy {time(device.busy_ms)}: {wording.device_line(device)}"
    if more := devices[_MOST_DEVICES:]:
        yield f"  device    {len(more):,} more, busy {time(more[0].busy_ms)} or less"


def _devices(hosts: Sequence[HostReport]) -> _Table:
    rows = []
    for host, device in ((host.host, main_device(host)) for host in hosts if host.devices):
        parts = (device.compute_ms, device.communication_ms, device.copy_ms, device.idle_ms)
        shares = (wording.share(round(part / (device.extent_ms or 1), 3)) for part in parts)
        rows.append([time(device.busy_ms), *shares, f"{device.name} of {host}"])
    return _Table(["busy", "compute", "communication", "copies", "idle", "busiest device"], rows, detail=True)


def _ranks(report: Report) -> _Table:
    ranks = sorted(report.ranks, key=lambda rank: rank.communication_ms)
    rows = [[*map(time, (each.step_ms, each.own_ms, each.communication_ms)), each.name] for each in ranks]
    return _Table(["mean step", "its own", "in collectives", "rank (the last to arrive first)"], rows)


def _batch_sizes(host: HostReport) -> Iterator[_Table]:
    for group in host.groups:
        sizes = sorted(
            sorted(group.batch_sizes, key=lambda each: -each.steps)[:_MOST_ROWS], key=lambda each: each.least
        )
        rows = [[f"{each.steps:,}", time(each.p50_ms), time(each.token_ms), wording.batch_size(each)] for each in sizes]
        yield _Table(["steps", "p50", "a token", f"requests in a step of {group.name}"], rows, detail=True)


def _slowest(host: HostReport, title: str = "part that grew") -> _Table:
    rows = []
    for each in host.slowest:
        cause = f"{wording.grown_part(host, each)} ({time(each.cause.total_ms)})"
        cause = f"[{each.diagnosis}] {cause}" if each.diagnosis else cause
        rows.append([time(each.latency_ms), wording.offset(each.offset_ms), f"+{time(each.cause.extra_ms)}", cause])
    return _Table(["slowest", "viewer at", "extra", title], rows)


def _totals(host: HostReport) -> Iterator[_Table]:
    layers = [[time(each.self_ms), wording.share(each.share), name] for each, name in wording.layers(host)]
    yield _Table(
        ["device time" if host.kernels else "self time", "share", "layer"], layers if wording.has_layers(host) else []
    )
    launching = wording.launching_ops(host)
    ops = [[time(op.device_ms), time(op.host_ms), f"{op.count:,}", wording.op_name(op)] for op in launching]
    yield _Table(["device time", "host time", "calls", "op"], ops, detail=True)
    ops = [[time(op.self_ms), f"{op.count:,}", time(op.max_ms), wording.op_name(op)] for op in host.ops]
    on_the_host = "  host time" if host.kernels else ""
    yield _Table([on_the_host or "self time", "calls", "longest", "op"], [] if launching else ops, detail=True)
    rows = [[time(each.total_ms), f"{each.count:,}", time(each.max_ms), each.short_name] for each in host.kernels]
    yield _Table(["device time", "calls", "longest", "kernel"], rows, detail=True)
    rows = [[time(span.total_ms), f"{span.count:,}", time(span.max_ms), span.name] for span in host.spans]
    yield _Table([on_the_host or "     time", "calls", "longest", "span"], rows, detail=True)


def _comparison(comparison: Comparison) -> Iterator[_Table]:
    sides = [[*_latency(comparison.base_latency), f"base: {comparison.base}"], [*_latency(comparison.latency), "this"]]
    yield _Table([*_LATENCY_HEADER, comparison.group or "" if comparison.groups[1:] else ""], sides)
    groups = []
    for each in comparison.groups:
        counts, medians = zip(
            *((f"{side.count:,}", time(side.p50_ms)) for side in (each.base_latency, each.latency)), strict=True
        )
        groups.append([*counts, *medians, each.change, each.name])
    yield _Table(["base count", "count", "base p50", "p50", "change", "group"], groups if groups[1:] else [])
    yield from _changes(comparison)


def _changes(comparison: Comparison) -> Iterator[_Table]:
    ops = {op.name for op in comparison.ops}
    rows = [
        [wording.signed_time(each.delta_ms), time(each.base_ms), time(each.ms), each.name]
        for each in comparison.scopes
        if each.group == comparison.group and each.name not in ops
    ]
    yield _Table(["change", "from", "to", f"layer, in the median {comparison.unit}"], rows)
    rows = []
    for op in comparison.ops:
        note = f" ({op.change})" if op.change in ("appeared", "vanished") else ""
        rows.append([wording.signed_time(op.delta_ms), time(op.base_ms), time(op.ms), wording.phrase(op) + note])
    more = f" ({len(rows)} changes in all)" if len(rows) > 1 else ""
    yield _Table(["change", "from", "to", f"mean per {comparison.unit or 'trace'}{more}"], rows)
