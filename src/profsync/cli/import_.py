"""`profsync import`"""

from pathlib import Path
from typing import Annotated

import typer

from profsync import names
from profsync.cli import options, output
from profsync.cli.sync import render
from profsync.logdir.location import DEFAULT_LOGDIR
from profsync.shipping.imports import import_files
from profsync.units import parse_size


def command(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="XPlane, Chrome JSON, Nsight or nvprof files.")
    ],
    logdir: options.Logdir = DEFAULT_LOGDIR,
    name: options.RunName = None,
    label: options.Labels = None,
    max_json_size: options.MaxJsonSize = options.DEFAULT_MAX_JSON_SIZE,
    as_json: options.AsJson = False,
) -> None:
    """Make a run that TensorBoard shows out of trace files, one host a file."""
    labels, max_json_bytes = names.parse_labels(label or ()), parse_size(max_json_size, "--max-json-size")
    with output.progress("importing") as update:
        result = import_files(files, logdir, name=name, labels=labels, max_json_bytes=max_json_bytes, progress=update)
    output.finish(result, as_json, render)
