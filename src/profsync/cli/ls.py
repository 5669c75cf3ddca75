"""`profsync ls`"""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

import typer

from profsync.cli import options, output
from profsync.errors import Problem
from profsync.logdir.catalog import RunInfo, Unfinished, has_labels, read_logdir
from profsync.logdir.location import DEFAULT_LOGDIR, open_logdir, require_folder
from profsync.names import command_line, parse_labels
from profsync.units import format_size

_MOST_HOSTS = 3


@dataclass(frozen=True)
class RunList:
    logdir: str
    runs: list[RunInfo]
    unfinished: list[Unfinished]
    error: Problem | None = None


def command(
    logdir: options.LogdirArgument = DEFAULT_LOGDIR,
    label: Annotated[
        list[str] | None, typer.Option("--label", metavar="K=V", help="Only runs with this label. Repeatable.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """List the runs in a logdir, newest first."""
    wanted = parse_labels(label or ())
    store = require_folder(open_logdir(logdir))
    contents = read_logdir(store)
    runs = [run for run in contents.runs if has_labels(run.labels, wanted)]
    result = RunList(store.location, runs, list(contents.unfinished.values()))
    output.finish(result, as_json, partial(_render, total=len(contents.runs)))


def _render(result: RunList, total: int) -> None:
    for upload in result.unfinished:
        output.warn("; ".join(upload.explain(result.logdir)))
    if not total:
        output.note(f"{result.logdir} has no runs; to learn why: {command_line('doctor', '--logdir', result.logdir)}")
        return
    if not result.runs:
        output.note(f"no run has those labels; to see them all: {command_line('ls', result.logdir)}")
        return
    output.say_table(("RUN", "TIME (UTC)", "HOSTS", "EVENTS", "SIZE", "LABELS"), map(_row, result.runs), numeric=(3, 4))
    for run in result.runs:
        for warning in run.warnings:
            output.warn(warning)


def _row(run: RunInfo) -> tuple[str, ...]:
    return (
        run.run,
        (run.time or "")[:19].replace("T", " "),
        ", ".join(host.host for host in run.hosts) if len(run.hosts) <= _MOST_HOSTS else f"{len(run.hosts)} hosts",
        "-" if run.events is None else f"{run.events:,}",
        format_size(run.size),
        " ".join(f"{key}={value}" for key, value in run.labels.items()),
    )
