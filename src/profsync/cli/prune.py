"""`profsync prune`"""

import time
from typing import Annotated

import typer

from profsync.cli import options, output
from profsync.errors import UsageError
from profsync.logdir.location import open_logdir, require_folder
from profsync.logdir.prune import PruneResult, prune
from profsync.units import format_count, format_size, parse_time


def command(
    logdir: options.LogdirArgument,
    keep: Annotated[int | None, typer.Option(metavar="N", min=0, help="Keep the newest N runs.")] = None,
    older_than: Annotated[str | None, typer.Option(metavar="TIME", help="Keep runs younger than this.")] = None,
    min_age: Annotated[str, typer.Option(metavar="TIME", help="Spare runs that were written to since.")] = "10m",
    unfinished: Annotated[
        bool, typer.Option("--unfinished", help="Need no rule: remove just what dead uploads left.")
    ] = False,
    dry_run: options.DryRun = False,
    as_json: options.AsJson = False,
) -> None:
    """Remove old runs, by --keep, --older-than, or only those past both. Runs labelled keep=true stay."""
    if keep is None and older_than is None and not unfinished:
        raise UsageError("no rule says which runs to remove", "give --keep 100, --older-than 30d, or both")
    result = prune(
        require_folder(open_logdir(logdir)),
        keep=keep,
        older_than=None if older_than is None else parse_time(older_than, "--older-than"),
        min_age=parse_time(min_age, "--min-age"),
        dry_run=dry_run,
        now=time.time(),
    )
    output.finish(result, as_json, _render)


def _render(result: PruneResult) -> None:
    verb = "would remove" if result.dry_run else "removed"
    for run in result.removed:
        left = f"; {format_count(len(run.left), 'file')} that no receipt lists will stay" if run.left else ""
        output.say(f"{verb} {run.run} ({format_size(run.bytes)}){left}")
    for upload in result.unfinished:
        output.say(f"{verb} what an unfinished upload left in {upload.run} ({format_size(upload.size)})")
    for spared in result.spared:
        output.say(f"spared {spared.run}: {spared.reason}")
    freed = format_size(sum(run.bytes for run in result.removed) + sum(u.size for u in result.unfinished))
    output.say(f"{verb} {format_count(len(result.removed), 'run')} ({freed}) from {result.logdir}")
    for failed in result.failed:
        output.failure(failed.path, failed.error)
