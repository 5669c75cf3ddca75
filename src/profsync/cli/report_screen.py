"""A report on one screen: the answer, the evidence for it, and the findings. --json and --html have the rest."""

from __future__ import annotations

import re
import shutil
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from profsync.analysis import wording
from profsync.analysis.results import Comparison, HostReport, Latency, Report
from profsync.analysis.wording import time
from profsync.cli import output
from profsync.names import printable

_NARROWEST, _WIDEST = 60, 120
_FEWEST_LINES = 24
_MOST_ROWS = 5


@dataclass(frozen=True)
class _Table:
    """Figures come first, and the last column takes what is left of the line."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def lines(self, width: int, most: int) -> Iterator[str]:
        rows = [self.header, *self.rows[:most]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for *figures, text in rows:
            start = "".join(f"  {figure:>{size}}" for figure, size in zip(figures, widths, strict=False))
            yield f"{start}  {wording.shorten(printable(text), max(width - len(start) - 2, 20))}".rstrip()


_Block = _Table | list[str]


def render(report: Report) -> None:
    size = shutil.get_terminal_size((100, 40))
    width = min(max(size.columns, _NARROWEST), _WIDEST)
    blocks = [block for block in _blocks(report) if (block.rows if isinstance(block, _Table) else block)]
    layouts = [_lay_out(blocks, width, most) for most in range(_MOST_ROWS, 0, -1)]
    dense = [line for line in layouts[-1] if line]
    for line in next((lines for lines in layouts if len(lines) < max(size.lines, _FEWEST_LINES)), dense):
        output.say(line)


def _lay_out(blocks: Sequence[_Block], width: int, most: int) -> list[str]:
    lines: list[str] = []
    for block in blocks:
        if isinstance(block, _Table):
            lines += block.lines(width, most)
        else:
            for text in block:
                lines += _wrap(text, width, indent=0 if block is blocks[0] else 12 if text.startswith(" ") else 2)
        lines.append("")
    return lines[:-1]


def _wrap(text: str, width: int, indent: int) -> list[str]:
    """Break lines, but not inside a name or a path, nor between a number and its unit."""
    glued = re.sub(r"(?<=\d) (?=[num]?s\b)", "\0", printable(text))
    lines = textwrap.wrap(glued, width, subsequent_indent=" " * indent, break_on_hyphens=False, break_long_words=False)
    return [line.replace("\0", " ") for line in lines]


def _blocks(report: Report) -> Iterator[_Block]:
    host = report.hosts[0]
    yield [report.verdict]
    if report.comparison:
        yield from _comparison(report.comparison)
        yield [wording.outlier_verdict(report.outliers)] if report.outliers else []
    elif len(report.hosts) > 1:
        more = f" ({len(report.hosts):,} in all, the worst first)"
        yield _Table([*_LATENCY_HEADER, f"host{more}"], [[*_latency(each.latency), each.host] for each in report.hosts])
        yield _changes(report.outliers[0].comparison) if report.outliers else []
        yield _slowest(host, f"cause, on {host.host}")
    else:
        yield list(_summary(host))
        yield _slowest(host)
        yield from _totals(host)
    yield [f"note: {wording.finding_line(each, len(report.hosts))}. Fix: {each.fix}." for each in report.findings]
    yield [f"not read: {failed.error.message}" for failed in report.failed[1:_MOST_ROWS]]
    yield [f"Wrote {report.html}"] if report.html else []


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
    if host.devices:
        more = f", and {len(host.devices) - 4} more" if len(host.devices) > 4 else ""
        yield f"  devices   {', '.join(map(wording.device_line, host.devices[:4]))}{more}"


def _slowest(host: HostReport, title: str = "cause") -> _Table:
    rows = []
    for each in host.slowest:
        cause = f"{wording.phrase(each.cause)} ({time(each.cause.total_ms)})"
        rows.append([time(each.latency_ms), wording.offset(each.offset_ms), f"+{time(each.cause.extra_ms)}", cause])
    return _Table(["slowest", "viewer at", "extra", title], rows)


def _totals(host: HostReport) -> Iterator[_Table]:
    ops = [
        [time(op.self_ms), f"{op.count:,}", time(op.max_ms), f"{op.name} ({op.type})" if op.type else op.name]
        for op in host.ops
    ]
    yield _Table(["self time", "calls", "longest", "op"], ops)
    for noun, spans in (("kernel", host.kernels), ("span", host.spans)):
        rows = [[time(span.total_ms), f"{span.count:,}", time(span.max_ms), span.name] for span in spans]
        yield _Table(["     time", "calls", "longest", noun], rows)


def _comparison(comparison: Comparison) -> Iterator[_Table]:
    sides = [[*_latency(comparison.base_latency), f"base: {comparison.base}"], [*_latency(comparison.latency), "this"]]
    yield _Table([*_LATENCY_HEADER, ""], sides)
    yield _changes(comparison)


def _changes(comparison: Comparison) -> _Table:
    rows = []
    for op in comparison.ops:
        note = f" ({op.change})" if op.change in ("appeared", "vanished") else ""
        rows.append([wording.signed_time(op.delta_ms), time(op.base_ms), time(op.ms), wording.phrase(op) + note])
    more = f" ({len(rows)} changes in all)" if len(rows) > 1 else ""
    return _Table(["change", "from", "to", f"per {comparison.unit or 'trace'}{more}"], rows)
