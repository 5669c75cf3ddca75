"""Options that several commands share."""

from __future__ import annotations

from typing import Annotated, Any

import typer


def setting(flag: str, help: str, metavar: str | None = None) -> Any:
    """An option that can also come from the environment: `--worker-spool` from PROFSYNC_WORKER_SPOOL."""
    variable = "PROFSYNC_" + flag.removeprefix("--").upper().replace("-", "_")
    return typer.Option(flag, help=help, metavar=metavar, envvar=variable)


DEFAULT_LOGDIR = "./logs"
DEFAULT_MAX_JSON_SIZE = "16GiB"

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and change nothing.")]
Logdir = Annotated[str, setting("--logdir", "Where TensorBoard reads: a folder, or an s3://, gs:// or az:// URL.", "L")]
RunName = Annotated[str | None, typer.Option("--name", metavar="RUN", help="The run's name. Default: the UTC time.")]
Labels = Annotated[list[str] | None, typer.Option("--label", metavar="K=V", help="Record a label. Repeatable.")]
MaxJsonSize = Annotated[str, setting("--max-json-size", "Refuse JSON traces that unpack to more than this.", "SIZE")]
