"""`profsync report`."""

from __future__ import annotations

import os
from functools import partial
from typing import Annotated

import typer

from profsync.cli import output
from profsync.cli.options import DEFAULT_MAX_JSON_SIZE, AsJson, MaxJsonSize
from profsync.logdir.layout import Run
from profsync.logdir.location import DEFAULT_LOGDIR
from profsync.units import parse_size


def command(
    source: Annotated[str, typer.Argument(metavar="RUN_FOLDER|FILE", help="A run's folder, or one trace file.")],
    against: Annotated[
        str | None, typer.Option("--against", metavar="BASE", help="Compare with this run folder or file.")
    ] = None,
    fail_if_slower: Annotated[
        str | None,
        typer.Option("--fail-if-slower", metavar="10%", help="Exit 9 if slower than the base by more than this."),
    ] = None,
    fail_if_unclear: Annotated[
        bool, typer.Option("--fail-if-unclear", help="Exit 9 too if noise could hide a rise beyond --fail-if-slower.")
    ] = False,
    top: Annotated[
        int | None, typer.Option("--top", metavar="N", min=1, help="Show N rows of each table, not what fits a screen.")
    ] = None,
    html: Annotated[
        str | None, typer.Option("--html", metavar="OUT", help="Also write one page with charts, which works offline.")
    ] = None,
    max_json_size: MaxJsonSize = DEFAULT_MAX_JSON_SIZE,
    as_json: AsJson = False,
) -> None:
    """Say why the slow requests or steps were slow."""
    from profsync.analysis.report import report
    from profsync.cli.report_screen import render

    limit = parse_size(max_json_size, "--max-json-size")
    with output.progress("analysing"):
        result = report(
            _place_of(source),
            against=against and _place_of(against),
            fail_if_slower=fail_if_slower,
            fail_if_unclear=fail_if_unclear,
            top=top or 0,
            html=html,
            max_json_bytes=limit,
        )
    output.finish(result, as_json, partial(render, top=top))


def _place_of(source: str) -> str:
    """A run's bare name, as `capture` and `ls` print it, means that run of the usual logdir."""
    prefix, _, name = source.rpartition("/")
    folder = os.path.join(os.environ.get("PROFSYNC_LOGDIR") or DEFAULT_LOGDIR, Run(prefix, name).folder)
    return folder if name and not os.path.lexists(source) and os.path.isdir(folder) else source
