"""Options that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer


def setting(flag: str, help: str, metavar: str | None = None) -> Any:
    """An option that can also come from the environment: `--worker-spool` from PROFSYNC_WORKER_SPOOL."""
    variable = "PROFSYNC_" + flag.removeprefix("--").upper().replace("-", "_")
    return typer.Option(flag, help=help, metavar=metavar, envvar=variable)


DEFAULT_MAX_JSON_SIZE = "16GiB"

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and change nothing.")]
Logdir = Annotated[str, setting("--logdir", "Where TensorBoard reads: a folder, or an s3://, gs:// or az:// URL.", "L")]
RunName = Annotated[
    str | None, typer.Option("--name", metavar="RUN", help="The run's name. Default: the time and a few letters.")
]
Labels = Annotated[list[str] | None, typer.Option("--label", metavar="K=V", help="Record a label. Repeatable.")]
MaxJsonSize = Annotated[str, setting("--max-json-size", "Refuse JSON traces that unpack to more than this.", "SIZE")]

ChromeTrace = Annotated[bool, setting("--chrome-trace", "Also derive trace.json.gz, for old viewers and Perfetto.")]
RemoveShipped = Annotated[bool, setting("--remove-shipped", "Remove each source file once the logdir has it durably.")]
LogFormat = Annotated[str, setting("--log-format", "One line of `text` or of `json` for each log record.", "FORMAT")]
ScanEvery = Annotated[str, setting("--scan-every", "The shortest time between full scans.", "TIME")]
Grace = Annotated[str, setting("--grace", "How long draining may take.", "TIME")]
MaxDuration = Annotated[str, setting("--max-duration", "Refuse longer captures.", "TIME")]
WorkerSpool = Annotated[
    str | None, setting("--worker-spool", "The spool as the worker sees it, if that differs.", "DIR")
]
WorkerTls = Annotated[bool, setting("--worker-tls", "Use TLS to the worker. The next four options imply it.")]
WorkerCa = Annotated[Path | None, setting("--worker-ca", "The CA that signed the worker's certificate.", "PEM")]
WorkerCert = Annotated[Path | None, setting("--worker-cert", "profsync's own certificate, for mutual TLS.", "PEM")]
WorkerKey = Annotated[Path | None, setting("--worker-key", "The key of --worker-cert.", "PEM")]
WorkerServerName = Annotated[
    str | None, setting("--worker-server-name", "The name on the worker's certificate.", "NAME")
]
ApiKeyFile = Annotated[
    Path | None, setting("--api-key-file", "Holds the key of an HTTP worker; or set PROFSYNC_API_KEY.", "F")
]
LogdirArgument = Annotated[
    str, typer.Argument(metavar="LOGDIR", envvar="PROFSYNC_LOGDIR", help="A folder or a bucket's URL.")
]
