"""`profsync doctor`"""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from profsync.capturing.request import CaptureRequest, read_api_key
from profsync.cli import options, output
from profsync.cli.capture import requested
from profsync.cli.options import setting
from profsync.doctor.examine import examine
from profsync.logdir.location import DEFAULT_LOGDIR
from profsync.results import DoctorResult
from profsync.units import format_count
from profsync.workers.address import parse_host
from profsync.workers.base import Endpoint

_MOST_OF_A_KIND = 5


def command(
    host: Annotated[str | None, setting("--host", "Check this worker, with a short capture.", "HOST:PORT")] = None,
    pod: Annotated[list[str] | None, requested("pod")] = None,
    selector: Annotated[str | None, requested("selector")] = None,
    namespace: Annotated[str | None, requested("namespace")] = None,
    context: Annotated[str | None, requested("context")] = None,
    container: Annotated[str | None, requested("container")] = None,
    port: Annotated[int | None, requested("port")] = None,
    sample: Annotated[int | None, requested("sample")] = None,
    sidecar_ca: Annotated[Path | None, requested("sidecar_ca")] = None,
    spool: Annotated[str | None, setting("--spool", "The folder where the worker should write.", "DIR")] = None,
    logdir: Annotated[str | None, setting("--logdir", "Check this logdir. With no other option: ./logs.", "L")] = None,
    worker_spool: options.WorkerSpool = None,
    tensorboard_logdir: Annotated[
        str | None, typer.Option(metavar="PATH", help="TensorBoard's own --logdir, if it runs on another machine.")
    ] = None,
    plugin_version: Annotated[
        str | None, typer.Option(metavar="X.Y", help="Its profile plugin's version, if not the one installed here.")
    ] = None,
    worker_tls: options.WorkerTls = False,
    worker_ca: options.WorkerCa = None,
    worker_cert: options.WorkerCert = None,
    worker_key: options.WorkerKey = None,
    worker_server_name: options.WorkerServerName = None,
    api_key_file: options.ApiKeyFile = None,
    as_json: options.AsJson = False,
) -> None:
    """Find out why there is no trace viewer. The logdir is left as it was."""
    request = CaptureRequest(
        pod=pod or (),
        selector=selector,
        namespace=namespace,
        context=context,
        container=container,
        port=port,
        sample=sample,
        sidecar_ca=sidecar_ca,
        worker_spool=worker_spool,
        worker_tls=worker_tls,
        worker_ca=worker_ca,
        worker_cert=worker_cert,
        worker_key=worker_key,
        worker_server_name=worker_server_name,
        api_key_file=api_key_file,
    )
    pods = request if pod or selector else None
    endpoint = None
    if host:
        address = parse_host(host)
        endpoint = Endpoint(address=address, name=str(address), tls=request.tls, key=read_api_key(api_key_file))
    with output.progress("checking"):
        result = examine(
            host=endpoint,
            pods=pods,
            spool=spool,
            worker_spool=worker_spool,
            logdir=logdir if logdir or host or pods or spool or tensorboard_logdir else DEFAULT_LOGDIR,
            tensorboard_logdir=tensorboard_logdir,
            plugin_version=plugin_version,
        )
    if as_json:
        output.say_json(result)
    else:
        _render(result)
    raise typer.Exit(result.error.code.exit_status if result.error else 0)


def _render(result: DoctorResult) -> None:
    for sentence in result.passed:
        output.say(f"ok       {sentence}")
    seen: Counter[str] = Counter()
    for finding in result.findings:
        seen[finding.code] += 1
        if seen[finding.code] <= _MOST_OF_A_KIND:
            output.say(f"{finding.severity:<8} {finding.message}")
            output.say(f"    fix  {finding.fix}")
    for code, count in seen.items():
        if count > _MOST_OF_A_KIND:
            output.say(f"... and {count - _MOST_OF_A_KIND:,} more of the kind {code}; --json lists all")
    errors = sum(finding.severity == "error" for finding in result.findings)
    output.say(f"found {format_count(errors, 'problem')}" if errors else "found nothing that hides a trace viewer")
