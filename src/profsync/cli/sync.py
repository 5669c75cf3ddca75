"""`profsync sync`"""

from typing import Annotated

import typer

from profsync.cli import options, output
from profsync.errors import UsageError
from profsync.names import command_line
from profsync.results import SyncResult
from profsync.shipping.sync import sync, watching
from profsync.units import format_count, format_size, parse_size, parse_time

_MOST_LINES = 50


def command(
    source: Annotated[str, typer.Argument(help="A spool, a logdir, a plugins/profile folder, one run, or a bucket.")],
    logdir: Annotated[str, typer.Argument(help="Where TensorBoard reads: a folder or a bucket's URL.")],
    watch: Annotated[bool, typer.Option("--watch", help="Keep shipping until stopped.")] = False,
    remove_shipped: options.RemoveShipped = False,
    chrome_trace: options.ChromeTrace = False,
    dry_run: options.DryRun = False,
    max_json_size: options.MaxJsonSize = options.DEFAULT_MAX_JSON_SIZE,
    scan_every: options.ScanEvery = "2s",
    log_format: options.LogFormat = "text",
    as_json: options.AsJson = False,
) -> None:
    """Ship the profiles under SOURCE into LOGDIR. Give one folder as both to mend it in place."""
    max_json_bytes = parse_size(max_json_size, "--max-json-size")
    if not watch:
        with output.progress("shipping"):
            result = sync(
                source,
                logdir,
                remove_shipped=remove_shipped,
                chrome_trace=chrome_trace,
                dry_run=dry_run,
                max_json_bytes=max_json_bytes,
            )
        output.finish(result, as_json, render)
    if dry_run or as_json:
        raise UsageError(
            "--watch never ends, so it has no --dry-run or --json", "for JSON lines, use --log-format json"
        )

    from profsync.cli import lifetime

    ending = lifetime.until_signalled()
    lifetime.start_logging(log_format)
    with watching(
        source,
        logdir,
        interval=parse_time(scan_every, "--scan-every", at_least=0.1),
        remove_shipped=remove_shipped,
        chrome_trace=chrome_trace,
        max_json_bytes=max_json_bytes,
    ):
        ending.wait()


def render(result: SyncResult) -> None:
    verb = "would ship" if result.dry_run else "shipped"
    for host in result.shipped[:_MOST_LINES]:
        events = "" if host.events is None else f", {format_count(host.events, 'event')}"
        files = format_count(len(host.files), "file")
        output.say(f"{verb} {host.run}: {host.host} ({files}, {format_size(host.bytes)}{events})")
    if len(result.shipped) > _MOST_LINES:
        output.say(f"... and {len(result.shipped) - _MOST_LINES:,} more")
    if result.shipped or result.unchanged:
        parts = [f"{verb} {format_count(len(result.shipped), 'host')} to {result.logdir}"]
        parts += [f"{result.unchanged:,} already there"] if result.unchanged else []
        removal = "would remove" if result.dry_run else "removed"
        parts += [f"{removal} {format_count(len(result.removed), 'file')} from the source"] if result.removed else []
        output.say("; ".join(parts))
    if result.shipped and not result.dry_run:
        output.say(f"  open  {command_line('view', result.logdir)}")
    for warning in result.warnings:
        output.warn(warning)
    for failed in result.failed:
        if failed.error != result.error:
            output.failure(failed.path, failed.error)
