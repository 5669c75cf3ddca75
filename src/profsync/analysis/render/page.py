"""The report as one HTML page: no script and no outside request, so that it works wherever it is sent."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import jinja2

from profsync import __version__
from profsync.analysis import wording
from profsync.analysis.host import Host
from profsync.analysis.results import Report
from profsync.names import printable
from profsync.units import format_count


def write_page(path: Path, report: Report, hosts: Sequence[Host]) -> None:
    """`hosts` are those to describe in full."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.globals.update(words=wording, format_count=format_count, version=__version__)
    environment.filters.update(
        time=wording.time,
        offset=wording.offset,
        number="{:,}".format,
        run_name=lambda source: Path(source).name or source,
    )
    page = environment.get_template("report.html").render(report=report, hosts=hosts)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, encoding="utf-8")
