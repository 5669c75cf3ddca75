"""The report as one HTML page: no script and no outside request, so that it works wherever it is sent."""

from __future__ import annotations

import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import jinja2
from markdown_it import MarkdownIt
from markupsafe import Markup

from profsync.analysis.host import Host
from profsync.analysis.present import captions, manual, tables, wording
from profsync.analysis.results import Report
from profsync.logdir.layout import zoom_to
from profsync.names import printable

_OPTION_OR_TIME = re.compile(r"((?<![\w-])--[a-z][\w-]*|(?<!\S)\d[\d.,]* [num]?s\b)")
_LONG_WORD = re.compile(r"(\S{24,})")
_JOINT = re.compile(r"(?<=[/_<,])|(?<=::)|(?<=\.)(?=[A-Za-z])")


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
    environment.globals.update(report=report, manual=manual.entries(), version=metadata.version("profsync"))
    environment.globals.update(words=wording, captions=captions, tables=tables, zoom_to=zoom_to)
    environment.filters.update(time=wording.time, offset=wording.offset, breakable=_breakable, markdown=_markdown)
    name, base_name = captions.run_names(report)
    page = environment.get_template("report.html").render(hosts=hosts, name=name, base_name=base_name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, encoding="utf-8")


def _breakable(text: str) -> Markup:
    """Say where a narrow screen may break a line: at the joints of a long name, and not in an option or a time."""
    pieces = []
    for piece in _OPTION_OR_TIME.split(printable(text)):
        if _OPTION_OR_TIME.fullmatch(piece):
            pieces.append(Markup('<span class="together">{}</span>').format(piece))
        else:
            pieces.append(_with_joints(piece))
    return Markup().join(pieces)


def _with_joints(text: str) -> Markup:
    pieces = _LONG_WORD.split(text)
    return Markup().join(
        Markup("<wbr>").join(_JOINT.split(piece)) if _LONG_WORD.fullmatch(piece) else piece for piece in pieces
    )


def _markdown(entry: str) -> Markup:
    return Markup(MarkdownIt("js-default").render(entry))  # That preset has tables, and escapes HTML.
