"""`profsync convert`"""

from __future__ import annotations

from typing import Annotated

import typer

from profsync.cli import options, output
from profsync.names import command_line
from profsync.results import ConvertResult
from profsync.units import format_count, format_size, parse_size


def command(
    source: Annotated[
        str, typer.Argument(metavar="INPUT", help="An XPlane, Chrome JSON, or an Nsight Systems or nvprof database.")
    ],
    target: Annotated[
        str, typer.Argument(metavar="OUTPUT", help="NAME.xplane.pb for TensorBoard; NAME.json[.gz] for Perfetto.")
    ],
    start: Annotated[
        str | None, typer.Option(metavar="TIME", help="Keep what runs from this time on the viewer's axis.")
    ] = None,
    end: Annotated[str | None, typer.Option(metavar="TIME", help="Keep what runs until this time.")] = None,
    max_json_size: options.MaxJsonSize = options.DEFAULT_MAX_JSON_SIZE,
    as_json: options.AsJson = False,
) -> None:
    """Convert a trace to an XPlane or to Chrome JSON, or cut a window out of it."""
    from profsync.trace.convert import convert

    max_json_bytes = parse_size(max_json_size, "--max-json-size")
    with output.progress(f"converting {source}") as update:
        result = convert(source, target, start=start, end=end, max_json_bytes=max_json_bytes, progress=update)
    output.finish(result, as_json, _render)


def _render(result: ConvertResult) -> None:
    for warning in result.warnings:
        output.warn(warning)
    for what, count in result.dropped.items():
        output.warn(f"not carried over: {what}: {count:,}")
    output.say(f"wrote {format_count(result.events, 'event')} to {result.output} ({format_size(result.bytes)})")
    if result.output_format == "xplane":
        output.say(f"  open  {command_line('view', result.output)}")
    else:
        output.say("  open  https://ui.perfetto.dev, and choose the file there")
