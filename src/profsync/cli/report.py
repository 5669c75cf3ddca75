"""`profsync report`."""

from __future__ import annotations

import gc
import os
from functools import partial
from typing import Annotated

import typer

from profsync.cli import output
from profsync.cli.options import DEFAULT_MAX_JSON_SIZE, AsJson, MaxJsonSize, setting
from profsync.errors import Code, ProfsyncError
from profsync.logdir.layout import Run, join
from profsync.logdir.location import DEFAULT_LOGDIR, is_url, open_logdir, require_folder
from profsync.names import command_line
from profsync.units import parse_size
from profsync.workers.address import check_http_url

_LATEST = "latest"


def command(
    source: Annotated[
        str, typer.Argument(metavar="RUN|FILE", help="A run's name, folder or URL, `latest`, or one trace file.")
    ],
    against: Annotated[
        str | None, typer.Option("--against", metavar="BASE", help="Compare with this run or file.")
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
    full: Annotated[bool, typer.Option("--full", help="Show every table and diagnosis.")] = False,
    html: Annotated[
        str | None, typer.Option("--html", metavar="OUT", help="Also write one page with charts, which works offline.")
    ] = None,
    logdir: Annotated[str, setting("--logdir", "Where to find `latest` and runs' names.", "L")] = DEFAULT_LOGDIR,
    tensorboard_url: Annotated[
        str | None, setting("--tensorboard-url", "The TensorBoard that shows the logdir, to link to its traces.", "URL")
    ] = None,
    max_json_size: MaxJsonSize = DEFAULT_MAX_JSON_SIZE,
    as_json: AsJson = False,
) -> None:
    """Say why the slow requests or steps were slow."""
    gc.set_threshold(100_000)  # Its imports make many objects and no garbage. Collecting took 6% of the time.
    from profsync.analysis.report import report
    from profsync.cli.report_screen import render

    limit = parse_size(max_json_size, "--max-json-size")
    source, against = _place_of(source, logdir), against and _place_of(against, logdir)
    with output.progress("analysing"):
        result = report(
            source,
            against=against,
            fail_if_slower=fail_if_slower,
            fail_if_unclear=fail_if_unclear,
            top=top or 0,
            html=html,
            max_json_bytes=limit,
            tensorboard_url=tensorboard_url and check_http_url(tensorboard_url, "--tensorboard-url"),
            logdir=logdir,
        )
    output.finish(result, as_json, partial(render, top=top, full=full))


def _place_of(source: str, logdir: str) -> str:
    """A run's bare name, as `capture` and `ls` print it, means that run of the logdir. `latest` is its newest."""
    if is_url(source):
        above, _, name = source.rpartition("/")
        return _place_of(name, above) if name == _LATEST and not above.endswith("/") else source
    if os.path.lexists(source) or not Run.of(source).name:
        return source
    if source.endswith(f"/{_LATEST}") and os.path.isdir(above := os.path.dirname(source)):
        logdir, source = above, _LATEST
    elif source.startswith(("/", "./", "../")):
        return source
    store, run = open_logdir(logdir), Run.of(source)
    if store.holds(run.folder) and store.list(run.folder).files:
        return join(store.location, run.folder)
    if source != _LATEST:
        return source

    from profsync.web.index import RunIndex

    if (newest := RunIndex(require_folder(store)).newest()) is None:
        fix = f"name another logdir with --logdir, or learn why: {command_line('doctor', '--logdir', logdir)}"
        raise ProfsyncError(Code.NOT_FOUND, f"{store.location} has no runs", fix)
    output.note(f"the latest run is {newest.run}")
    return join(store.location, Run.of(newest.run).folder)
