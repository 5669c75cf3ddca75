"""`profsync capture`"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from profsync import names
from profsync.capturing.capture import capture
from profsync.capturing.control import Control
from profsync.capturing.spool import DEFAULT_SPOOL
from profsync.cli import options, output
from profsync.cli.options import setting
from profsync.errors import CaptureError, Code, UsageError
from profsync.logdir.layout import Run, join
from profsync.logdir.location import is_url
from profsync.results import CaptureResult, HostResult
from profsync.units import format_count, format_time

_LIKELY_SECONDS = 30
_WAYS = {"reply": "from the worker's reply", "spool": "from the spool", "sidecar": "through the sidecar"}


def command(
    host: Annotated[list[str] | None, setting("--host", "A worker's gRPC address. Repeatable.", "HOST:PORT")] = None,
    duration: Annotated[str, setting("--duration", "How long to record; a bare number is in ms.", "TIME")] = "3000",
    logdir: Annotated[
        str | None, setting("--logdir", "A folder or bucket URL. Default: the sidecar's own, else ./logs.", "L")
    ] = None,
    name: options.RunName = None,
    label: options.Labels = None,
    spool: Annotated[str, setting("--spool", "A folder that the worker can write too.", "DIR")] = DEFAULT_SPOOL,
    worker_spool: options.WorkerSpool = None,
    attempts: Annotated[int, setting("--attempts", "Windows to try while they come back empty.", "N")] = 3,
    chrome_trace: options.ChromeTrace = False,
    host_tracer_level: Annotated[int, typer.Option(metavar="0-3", help="Requests and ops need 2.")] = 2,
    device_tracer_level: Annotated[int, typer.Option(metavar="0-1", help="1 traces GPUs and TPUs.")] = 1,
    python_tracer_level: Annotated[int, typer.Option(metavar="0-1", help="1 traces Python calls, at a cost.")] = 0,
    timeout: Annotated[
        str | None, setting("--timeout", "How long the worker may collect. Default: 30s and ten windows.", "TIME")
    ] = None,
    max_duration: options.MaxDuration = "60s",
    until_slower_than: Annotated[
        str | None, typer.Option(metavar="TIME", help="Hunt: keep only a window with a request this slow.")
    ] = None,
    give_up_after: Annotated[str | None, typer.Option(metavar="TIME", help="End the hunt. Default: 5m.")] = None,
    trace_share: Annotated[
        str | None, typer.Option(metavar="PERCENT", help="Trace only this share of the hunt. Default: 100%.")
    ] = None,
    selector: Annotated[
        str | None, typer.Option(metavar="K=V", help="Profile the ready pods with these labels.")
    ] = None,
    namespace: Annotated[str | None, typer.Option(metavar="N", help="The namespace of --selector.")] = None,
    port: Annotated[
        int | None, typer.Option(metavar="N", help="The workers' port. Default: a pod's port named grpc, else 8500.")
    ] = None,
    all_addresses: Annotated[
        bool, typer.Option("--all-addresses", help="Profile every address of each --host, as of a headless Service.")
    ] = False,
    sample: Annotated[int | None, typer.Option(metavar="N", help="Profile only this many, chosen at random.")] = None,
    sidecar: Annotated[str | None, setting("--sidecar", "Capture through the sidecar at this URL.", "URL")] = None,
    no_sidecar: Annotated[bool, setting("--no-sidecar", "Capture directly, even if a sidecar answers.")] = False,
    sidecar_ca: Annotated[Path | None, setting("--sidecar-ca", "The CA of sidecars that use TLS.", "PEM")] = None,
    worker_tls: options.WorkerTls = False,
    worker_ca: options.WorkerCa = None,
    worker_cert: options.WorkerCert = None,
    worker_key: options.WorkerKey = None,
    worker_server_name: options.WorkerServerName = None,
    as_json: options.AsJson = False,
) -> None:
    """Profile running workers, and publish the trace to a logdir.

    Ctrl-C once ends the capture early and keeps the trace; twice cancels it. A sidecar's token is read from
    PROFSYNC_TOKEN.
    """
    if sidecar and no_sidecar:
        raise UsageError("--sidecar and --no-sidecar contradict each other", "give one of them")
    if duration.isdecimal() and 0 < int(duration) <= _LIKELY_SECONDS:
        output.warn(f"--duration {duration} is in milliseconds; for seconds, write {duration}s")
    try:
        with _steered() as control:
            result = capture(
                host or (),
                duration=duration,
                logdir=logdir,
                name=name,
                labels=names.parse_labels(label or ()),
                spool=spool,
                worker_spool=worker_spool,
                attempts=attempts,
                chrome_trace=chrome_trace,
                host_tracer_level=host_tracer_level,
                device_tracer_level=device_tracer_level,
                python_tracer_level=python_tracer_level,
                timeout=timeout,
                max_duration=max_duration,
                sidecar=sidecar or not no_sidecar,
                sidecar_ca=sidecar_ca,
                worker_tls=worker_tls,
                worker_ca=worker_ca,
                worker_cert=worker_cert,
                worker_key=worker_key,
                worker_server_name=worker_server_name,
                selector=selector,
                namespace=namespace,
                port=port,
                all_addresses=all_addresses,
                sample=sample,
                until_slower_than=until_slower_than,
                give_up_after=give_up_after,
                trace_share=trace_share,
                _control=control,
            )
    except CaptureError as error:
        if error.result is None:
            raise
        result = error.result
    output.finish(result, as_json, _render)


@contextmanager
def _steered() -> Iterator[Control]:
    """Show progress, and turn signals into a stop and then a cancel."""
    control, done = Control(), threading.Event()

    def on_signal(number: int, frame: object) -> None:
        if not control.has_begun:
            raise KeyboardInterrupt
        if control.stopping:
            control.cancel(linger=1.5)
        else:
            control.stop()

    def show() -> None:
        told = False
        with output.progress(control.phase.text) as update:
            while not done.wait(0.1):
                update(control.phase.share, control.phase.text)
                if control.stopping and not told:
                    output.note("ending early and keeping the trace; press Ctrl-C again to cancel")
                    told = True

    before = {number: signal.signal(number, on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    painter = threading.Thread(target=show, daemon=True)
    painter.start()
    try:
        yield control
    finally:
        done.set()
        painter.join()
        for number, handler in before.items():
            signal.signal(number, handler)


def _render(result: CaptureResult) -> None:
    many = len(result.hosts) > 1
    for host in result.hosts:
        for warning in host.warnings:
            output.warn(f"{host.host}: {warning}" if many else warning)
        if many and host.error and host.error != result.error and host.error.code is not Code.NO_SLOW_REQUEST:
            output.failure(host.host, host.error)
    kept = [host for host in result.hosts if host.error is None]
    if not kept:
        return
    output.say(f"captured the run {result.run}")
    for host in kept:
        _render_host(host)
    for logdir in dict.fromkeys(host.logdir or "" for host in kept):
        folder = join(logdir, Run("", result.run).folder)
        if is_url(logdir):
            output.say(f"  open    {names.command_line('view', logdir)}")
            output.say(f"  mirror  {names.command_line('sync', logdir, './logs', '--watch')}")
        elif os.path.isdir(folder):  # A sidecar's folder may be one in its own pod.
            output.say(f"  open    {names.command_line('view', logdir)}")
            output.say(f"  report  {names.command_line('report', folder)}")
        elif not any(host.trace_url for host in kept):
            output.say(f"  open    the Profile tab of the TensorBoard that reads {logdir}; --logdir also downloads it")


def _render_host(host: HostResult) -> None:
    events = "events not counted" if host.events is None else format_count(host.events, "event")
    output.say(f"  host    {host.host}: {events}, {_WAYS[host.via or 'spool']}")
    if host.trace_url:
        output.say(f"  open    {host.trace_url}")
    if hunt := host.hunt:
        output.say(
            f"  caught  a request of {format_time((hunt.worst_ms or 0) / 1000)} at {hunt.offset_ms or 0:.1f} ms, after "
            f"{format_count(hunt.windows, 'window')}; tracing ran {hunt.traced_share:.0%} of the time"
        )
        output.say(f"  why     {hunt.verdict}")
