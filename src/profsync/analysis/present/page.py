"""The report as one HTML page: no script and no outside request, so that it works wherever it is sent."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import jinja2

from profsync import __version__
from profsync.analysis.host import Host
from profsync.analysis.present import wording
from profsync.analysis.results import Report
from profsync.logdir.layout import PROFILE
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
    )
    name, base_name = _names(report.source, report.comparison.base if report.comparison else "")
    page = environment.get_template("report.html").render(report=report, hosts=hosts, name=name, base_name=base_name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, encoding="utf-8")


def _names(source: str, base: str) -> tuple[str, str]:
    """The shortest ends of two paths that tell them apart."""
    one, other = (path.rstrip("/").replace(f"/{PROFILE}/", "/").split("/") for path in (source, base))
    length = next((n for n in range(1, max(len(one), len(other)) + 1) if one[-n:] != other[-n:]), 1)
    return "/".join(one[-length:]) or source, "/".join(other[-length:]) or base
