"""A report in a terminal: the answer, the slow requests and where time goes. `--full` adds the other tables."""

from __future__ import annotations

import re
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence

from profsync.analysis.compare.sentences import outlier_verdict
from profsync.analysis.present import captions, tables, wording
from profsync.analysis.present.tables import Row, Stretch, Table
from profsync.analysis.present.wording import time
from profsync.analysis.results import Diagnosis, HostReport, Report
from profsync.cli import output
from profsync.logdir.layout import zoom_to
from profsync.names import printable

_NARROWEST, _WIDEST = 60, 120
_MOST_ROWS, _FEWEST_ROWS = 5, 2
_MOST_DIAGNOSES = 3
_MOST_DEVICES = 2
_LABELLED = re.compile(r"  \w+  +")

_Block = Table | list[str]


def render(report: Report, top: int | None = None, *, full: bool = False) -> None:
    """Unless more is asked for, tables lose rows so that the answer does not scroll off the screen."""
    size = shutil.get_terminal_size((100, 50))
    width = min(max(size.columns, _NARROWEST), _WIDEST)
    # In a pipe the verdict stays whole, so that `head -1` and `grep` get all of it.
    verdict = _wrap(report.verdict, width, 0) if sys.stdout.isatty() else [printable(report.verdict)]
    blocks = list(filter(None, _blocks(report, top, full)))
    trace_url = report.run.trace_urls.get(report.hosts[0].host)
    for most in [top or _MOST_ROWS] if top or full else range(_MOST_ROWS, _FEWEST_ROWS - 1, -1):
        lines = verdict + _lay_out(blocks, width, most, trace_url)
        if len(lines) < size.lines:
            break
    for line in lines:
        output.say(line)


def _lay_out(blocks: Sequence[_Block], width: int, most: int, trace_url: str | None) -> list[str]:
    lines: list[str] = []
    for block in blocks:
        if isinstance(block, Table):
            lines += ["", *_table_lines(block, width, most, trace_url)]
            continue
        if not block[0].startswith(" "):
            lines.append("")
        for text in block:
            lines += _wrap(text, width, indent=label.end() if (label := _LABELLED.match(text)) else 2)
    return lines


def _wrap(text: str, width: int, indent: int) -> list[str]:
    """Break lines, but not inside a name or a path, between a number and its unit, or between a label and its link."""
    glued = re.sub(r"(?<=\d) (?=[num]?s\b)| +(?=https?://)", lambda gap: "\0" * len(gap[0]), printable(text))
    lines = textwrap.wrap(glued, width, subsequent_indent=" " * indent, break_on_hyphens=False, break_long_words=False)
    return [line.replace("\0", " ") for line in lines]


def _table_lines(table: Table, width: int, most: int, trace_url: str | None) -> Iterator[str]:
    """Figures come first, and the name takes what is left of the line."""
    rows = table.rows[:most]
    header = [*table.columns, "trace at"] if rows[0].stretch else [*table.columns]
    subject = f"{table.subject} ({len(table.rows):,} in all)" if table.rows[most:] else table.subject
    cells = [[*header, subject], *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for (*figures, name), stretch in zip(cells, [None, *(row.stretch for row in rows)], strict=True):
        start = "".join(f"  {figure:>{size}}" for figure, size in zip(figures, widths, strict=False))
        yield f"{start}  {wording.fit(printable(name), max(width - len(start) - 2, 20))}".rstrip()
        if trace_url and stretch:
            yield f"    {_link(trace_url, stretch)}"


def _cells(row: Row) -> list[str]:
    place = [wording.offset(row.stretch.offset_ms)] if row.stretch else []
    name = f"[{row.code}] {row.name}" if row.code else row.name
    return [*row.figures, *place, f"{name} ({row.note})" if row.note else name]


def _link(trace_url: str, stretch: Stretch) -> str:
    return trace_url + zoom_to(stretch.offset_ms, stretch.length_ms)


def _blocks(report: Report, top: int | None, full: bool) -> Iterator[_Block]:
    host = report.hosts[0]
    if report.comparison:
        yield [outlier_verdict(report.outliers)] if report.outliers else []
        yield tables.sides(report.comparison, *captions.run_names(report))
        yield tables.group_changes(report.comparison)
        yield from tables.changes(report.comparison)
        yield tables.differences(report.comparison) if full else []
        yield list(_compared_runs(report))
    if full or not report.comparison:
        for diagnosis in host.diagnoses[: None if full else top or _MOST_DIAGNOSES]:
            yield list(_diagnosis(report, diagnosis))
        yield wording.checked_lines(host)
        yield from (tables.hosts(report), tables.ranks(report))
        yield from tables.changes(report.outliers[0].comparison) if report.outliers else []
        yield list(_summary(report, host))
        yield tables.slowest(host)
        yield from tables.where_time_goes(host)[:1]
    if full:
        yield from (*tables.details(host), tables.devices(host), tables.busiest_devices(report))
        yield [f"not in a trace: {'; '.join(host.unseen)}."] if host.unseen else []
    yield list(_notes(report, full))


def _diagnosis(report: Report, diagnosis: Diagnosis) -> Iterator[str]:
    host = report.hosts[0]
    is_told = diagnosis is host.diagnoses[0] and diagnosis.summary in report.verdict and not report.comparison
    if not is_told:
        yield diagnosis.summary
    yield f"  seen  {diagnosis.evidence}"
    yield f"  try   {diagnosis.advice}"
    if trace_url := report.run.trace_urls.get(host.host):
        worst = max(tables.examples(host, diagnosis), key=lambda stretch: stretch.length_ms, default=None)
        yield f"  open  {_link(trace_url, worst) if worst else trace_url}"
    yield f"  read  profsync explain {diagnosis.code}"


def _compared_runs(report: Report) -> Iterator[str]:
    for name, run in zip(captions.run_names(report), (report.run, report.base_run), strict=True):
        if run and (run.time or run.trace_urls):
            yield f"{name}: {captions.run_line(run)}"
            yield from [f"  open  {url}" for url in run.trace_urls.values()][:1]


def _summary(report: Report, host: HostReport) -> Iterator[str]:
    latency = host.latency
    yield f"{host.host}: {wording.host_line(host)}"
    if captured := captions.run_line(report.run):
        yield f"  captured  {captured}"
    if latency.count > 1 and not report.hosts[1:]:
        percentiles = f"p50 {time(latency.p50_ms)}, p90 {time(latency.p90_ms)}, p99 {time(latency.p99_ms)}"
        yield f"  latency   {percentiles}, max {time(latency.max_ms)}"
    if host.unit:
        split = f"{time(latency.running_ms)} in ops, {time(latency.waiting_ms)} waiting"
        yield f"  mean      {time(latency.mean_ms)}: {split}"
    if host.batching:
        yield f"  batching  {wording.batching_line(host.batching)}"
    if load := captions.load_line(host.tokens):
        yield f"  load      {load}"
    if cpu := captions.cpu_line(host.cpu):
        yield f"  cpu       {cpu}"
    if host.steps.device_ms:
        yield f"  kernels   {time(host.steps.device_ms)} in the median step"
    devices = sorted(host.devices, key=lambda device: -device.busy_ms)
    for device in devices[:_MOST_DEVICES]:
        yield f"  device    {device.name} busy {time(device.busy_ms)}: {wording.device_line(device)}"
    if more := devices[_MOST_DEVICES:]:
        yield f"  device    {len(more):,} more, busy {time(more[0].busy_ms)} or less"


def _notes(report: Report, full: bool) -> Iterator[str]:
    for finding in report.findings:
        yield f"note: {wording.finding_line(finding, len(report.hosts))}. Fix: {finding.fix}."
    for failed in report.failed[1:_MOST_ROWS]:  # The error names the first.
        yield f"not read: {failed.error.message}"
    if report.html:
        yield f"Wrote {report.html}"
    elif not full:
        yield "For every table add --full, and for charts --html FILE."
