"""`profsync.capture`: from a user's arguments to a finished capture."""

from __future__ import annotations

import os
import random
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path

from profsync import limits, names
from profsync.capturing.control import Control
from profsync.capturing.fleet import Fleet
from profsync.capturing.outcome import raise_unless_kept
from profsync.capturing.settings import Hunt, Settings
from profsync.capturing.spool import DEFAULT_SPOOL, Spool
from profsync.errors import CaptureError, UsageError
from profsync.logdir.location import DEFAULT_LOGDIR, Location, open_logdir
from profsync.results import CaptureResult
from profsync.units import parse_share, parse_time
from profsync.workers import discovery
from profsync.workers.address import WORKER_PORT, Tls, parse_address
from profsync.workers.discovery import Worker
from profsync.workers.tensorflow import Levels

Time = str | timedelta


def capture(
    host: str | Sequence[str] = (),
    *,
    duration: Time | float = 3000,
    logdir: Location | None = None,
    name: str | None = None,
    labels: Mapping[str, str] | None = None,
    spool: Location = DEFAULT_SPOOL,
    worker_spool: str | None = None,
    attempts: int = 3,
    chrome_trace: bool = False,
    host_tracer_level: int = 2,
    device_tracer_level: int = 1,
    python_tracer_level: int = 0,
    timeout: Time | None = None,
    max_duration: Time = f"{limits.CAPTURE_SECONDS:.0f}s",
    sidecar: str | bool = True,
    sidecar_ca: Path | None = None,
    token: str | None = None,
    worker_tls: bool = False,
    worker_ca: Path | None = None,
    worker_cert: Path | None = None,
    worker_key: Path | None = None,
    worker_server_name: str | None = None,
    selector: str | None = None,
    namespace: str | None = None,
    port: int | None = None,
    all_addresses: bool = False,
    sample: int | None = None,
    until_slower_than: Time | None = None,
    give_up_after: Time | None = None,
    trace_share: str | None = None,
    _control: Control | None = None,
) -> CaptureResult:
    """Profile one or more workers, and publish the traces as one run. Tracing slows a worker while it lasts.

    The arguments are those of `profsync capture` (docs/commands.md). Times are timedeltas or text with a unit; a bare
    `duration` is in milliseconds. `sidecar` is a URL, True to use one where it answers, or False. `token` defaults to
    PROFSYNC_TOKEN. Returns once the run is durable; if only some hosts are in it, the state is `partial`.
    Raises CaptureError if no trace was published, and UsageError for a wrong argument.
    """
    # Commas too, as in TensorBoard's own dialog.
    hosts = [part for given in ([host] if isinstance(host, str) else host) for part in given.split(",")]
    url = sidecar if isinstance(sidecar, str) else None
    _check_choice(hosts, url, selector, namespace, sample, port, all_addresses)
    settings = Settings(
        run=names.new_run_name() if name is None else name,
        duration=parse_time(duration if isinstance(duration, timedelta) else str(duration), "--duration", bare_ms=True),
        labels={key: str(value) for key, value in (labels or {}).items()},
        levels=Levels(host_tracer_level, device_tracer_level, python_tracer_level),
        attempts=attempts,
        chrome_trace=chrome_trace,
        hunt=_hunt(until_slower_than, give_up_after, trace_share),
        timeout=None if timeout is None else parse_time(timeout, "--timeout"),
        max_duration=parse_time(max_duration, "--max-duration"),
    )
    store = open_logdir(DEFAULT_LOGDIR if logdir is None else logdir)
    tls = Tls.from_options(worker_tls, worker_ca, worker_cert, worker_key, worker_server_name)
    capture_id = names.random_id(8)
    try:
        workers = _find(hosts, selector, namespace, port, all_addresses, sample)
    except CaptureError as error:
        return raise_unless_kept(CaptureResult(capture_id, "failed", settings.run, error.problem))
    fleet = Fleet(
        settings=settings,
        workers=workers,
        logdir=store,
        download=logdir is not None,
        spool=Spool(spool, worker_spool),
        tls=tls,
        sidecar_url=url,
        find_sidecars=sidecar is True,
        sidecar_ca=sidecar_ca,
        token=_checked_token(token or os.environ.get("PROFSYNC_TOKEN", "")),
    )
    return raise_unless_kept(fleet.capture(capture_id, _control or Control()))


def _check_choice(
    hosts: list[str],
    url: str | None,
    selector: str | None,
    namespace: str | None,
    sample: int | None,
    port: int | None,
    all_addresses: bool,
) -> None:
    if not (hosts or url or selector):
        raise UsageError("no worker was named", "give --host serving:8500, --selector app=serving or --sidecar URL")
    if url and (selector or all_addresses or len(hosts) > 1):
        raise UsageError("--sidecar stands for one worker", "leave it out: each worker's own sidecar is found anyway")
    if namespace and not selector:
        raise UsageError("--namespace has no effect without --selector", "add --selector app=serving")
    if sample is not None and sample < 1:
        raise UsageError(f"--sample is {sample}", "give 1 or more")
    if port is not None and not 0 < port < 65536:
        raise UsageError(f"--port is {port}", "give a number from 1 to 65535")


def _hunt(threshold: Time | None, give_up_after: Time | None, share: str | None) -> Hunt | None:
    if threshold is None:
        if give_up_after is not None or share is not None:
            raise UsageError("--give-up-after and --trace-share belong to a hunt", "add --until-slower-than 100ms")
        return None
    return Hunt(
        parse_time(threshold, "--until-slower-than"),
        Hunt.give_up_after if give_up_after is None else parse_time(give_up_after, "--give-up-after"),
        Hunt.share if share is None else parse_share(share, "--trace-share"),
    )


def _find(
    hosts: list[str], selector: str | None, namespace: str | None, port: int | None, expand: bool, sample: int | None
) -> list[Worker]:
    addresses = [parse_address(host, "--host", port or WORKER_PORT) for host in hosts]
    found = discovery.ready_pods(selector, namespace, port) if selector else []
    for address in addresses:
        found += discovery.all_addresses(address) if expand else [Worker(address)]
    workers = list({worker.address: worker for worker in reversed(found)}.values())[::-1]
    if sample and sample < len(workers):
        workers = [workers[index] for index in sorted(random.sample(range(len(workers)), sample))]
    if len(workers) > limits.HOSTS:
        raise UsageError(
            f"{len(workers):,} workers are more than the limit of {limits.HOSTS:,}", "profile some with --sample"
        )
    return workers


def _checked_token(token: str) -> str | None:
    """An HTTP client's own complaint would quote the token."""
    if not token.strip().isprintable():
        raise UsageError("PROFSYNC_TOKEN holds a line break or a control character", "set it to the token alone")
    return token.strip() or None
