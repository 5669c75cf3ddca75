"""`profsync serve`"""

import os
from pathlib import Path
from typing import Annotated

import typer

from profsync import names
from profsync.capturing.request import CaptureRequest
from profsync.child import default_memory_cap
from profsync.cli import lifetime, options
from profsync.cli.options import setting
from profsync.errors import UsageError
from profsync.logdir.location import DEFAULT_LOGDIR
from profsync.sidecar.config import Config
from profsync.sidecar.trigger_rules import TriggerSettings, parse_rules
from profsync.spool.captures import DEFAULT_SPOOL
from profsync.units import parse_size, parse_time
from profsync.workers import kinds
from profsync.workers.address import SIDECAR_PORT, WORKER_PORT, Tls, check_http_url, parse_address, parse_host

_SPOOLS_IN_LIMIT = 4  # The limit also counts logs, conversions, and a window that is being written.


def command(
    spool: Annotated[str, setting("--spool", "The folder where the worker writes.", "DIR")] = DEFAULT_SPOOL,
    logdir: options.Logdir = DEFAULT_LOGDIR,
    worker_spool: options.WorkerSpool = None,
    host: Annotated[
        str, setting("--host", "The worker's gRPC address, or its http:// URL.", "HOST:PORT")
    ] = f"localhost:{WORKER_PORT}",
    pod: Annotated[
        str | None, setting("--pod", "The pod's name. Default in Kubernetes: the host name.", "NAME")
    ] = None,
    listen: Annotated[str, setting("--listen", "The API's address.", "HOST:PORT")] = f"127.0.0.1:{SIDECAR_PORT}",
    token_file: Annotated[
        Path | None, setting("--token-file", "Holds the API's token; or set PROFSYNC_TOKEN.", "F")
    ] = None,
    no_auth: Annotated[bool, setting("--no-auth", "Ask for no token, even beyond loopback.")] = False,
    allow_host: Annotated[
        list[str] | None, setting("--allow-host", "A public name by which the API is reached. Repeatable.", "NAME")
    ] = None,
    tls_cert: Annotated[Path | None, setting("--tls-cert", "Serve HTTPS with this certificate.", "PEM")] = None,
    tls_key: Annotated[Path | None, setting("--tls-key", "The key of --tls-cert.", "PEM")] = None,
    tensorboard_url: Annotated[str | None, setting("--tensorboard-url", "For the page's links.", "URL")] = None,
    remove_shipped: options.RemoveShipped = False,
    chrome_trace: options.ChromeTrace = False,
    spool_cap: Annotated[
        str | None, setting("--spool-cap", "Refuse captures near this size, and drop old files past it.", "SIZE")
    ] = None,
    scan_every: options.ScanEvery = "2s",
    child_memory: Annotated[
        str | None, setting("--child-memory", "For converting and reports. Default: what the container leaves.", "SIZE")
    ] = None,
    max_json_size: options.MaxJsonSize = options.DEFAULT_MAX_JSON_SIZE,
    max_duration: options.MaxDuration = "60s",
    max_growth: Annotated[
        str | None, setting("--max-growth", "End a window before the worker grows by more.", "SIZE")
    ] = None,
    max_pause: Annotated[
        str | None, setting("--max-pause", "The longest that ending a window may hold the worker up.", "TIME")
    ] = None,
    worker_memory_limit: Annotated[
        str | None,
        setting("--worker-memory-limit", "The memory limit of the worker's container.", "SIZE"),
    ] = None,
    worker_disk_limit: Annotated[
        str | None, setting("--worker-disk-limit", "Its ephemeral-storage limit, to which the spool is fitted.", "SIZE")
    ] = None,
    cooldown: Annotated[str, setting("--cooldown", "Refuse captures for this long after one.", "TIME")] = "0s",
    grace: options.Grace = "20s",
    trigger: Annotated[
        str | None, setting("--trigger", "Capture when a model is slow or fails: 'p99>100ms,failed>1%'.", "RULES")
    ] = None,
    metrics_url: Annotated[
        str | None, setting("--metrics-url", "The worker's Prometheus page. Default: its kind's usual one.", "URL")
    ] = None,
    trigger_window: Annotated[str, setting("--trigger-window", "The time that the rule looks back.", "TIME")] = "1m",
    trigger_min_requests: Annotated[int, setting("--trigger-min-requests", "Never fire on fewer.", "N")] = 100,
    trigger_cooldown: Annotated[str, setting("--trigger-cooldown", "The rest after firing.", "TIME")] = "10m",
    trigger_budget: Annotated[
        int, setting("--trigger-budget", "Hunts an hour, for all who share the logdir.", "N")
    ] = 4,
    notify_url: Annotated[
        str | None, setting("--notify-url", "A webhook that is told what each triggered capture found.", "URL")
    ] = None,
    worker_tls: options.WorkerTls = False,
    worker_ca: options.WorkerCa = None,
    worker_cert: options.WorkerCert = None,
    worker_key: options.WorkerKey = None,
    worker_server_name: options.WorkerServerName = None,
    api_key_file: options.ApiKeyFile = None,
    log_format: options.LogFormat = "text",
    check: Annotated[bool, typer.Option("--check", help="Check the settings, and exit.")] = False,
) -> None:
    """Run the sidecar: ship what lands in the spool, and take captures over HTTP."""
    if check:
        lifetime.check_log_format(log_format)
    else:
        ending = lifetime.until_signalled()
        lifetime.share_one_heap()
        lifetime.start_logging(log_format)
    if bool(tls_cert) != bool(tls_key):
        raise UsageError("HTTPS needs both a certificate and its key", "give --tls-cert and --tls-key")
    if no_auth and token_file:
        raise UsageError("--no-auth and --token-file contradict each other", "give one of them")
    worker, in_kubernetes = parse_host(host), "KUBERNETES_SERVICE_HOST" in os.environ
    caps = [parse_size(spool_cap, "--spool-cap") if spool_cap else 0]
    caps.append(parse_size(worker_disk_limit or "0", "--worker-disk-limit") // _SPOOLS_IN_LIMIT)
    trigger_settings = None
    if trigger:
        if min(trigger_min_requests, trigger_budget) < 1:
            raise UsageError("--trigger-min-requests and --trigger-budget must be above 0", "give 1 or more")
        trigger_settings = TriggerSettings(
            rules=parse_rules(trigger, worker),
            window=parse_time(trigger_window, "--trigger-window", at_least=0.5),
            min_requests=trigger_min_requests,
            cooldown=parse_time(trigger_cooldown, "--trigger-cooldown"),
            budget=trigger_budget,
        )
    config = Config(
        spool=os.path.expanduser(spool),
        worker_spool=worker_spool,
        logdir=logdir,
        worker=worker,
        worker_tls=Tls.from_options(worker_tls, worker_ca, worker_cert, worker_key, worker_server_name),
        api_key_file=api_key_file,
        worker_memory_limit=parse_size(worker_memory_limit or "0", "--worker-memory-limit") or None,
        metrics_url=check_http_url(metrics_url, "--metrics-url") if metrics_url else kinds.usual_page(worker),
        pod=names.safe_name(pod or os.uname().nodename) if pod or in_kubernetes else None,
        in_kubernetes=in_kubernetes,
        listen=parse_address(listen, "--listen", SIDECAR_PORT),
        token=os.environ.get("PROFSYNC_TOKEN"),
        token_file=token_file,
        no_auth=no_auth,
        allowed_hosts=tuple(name.lower() for name in allow_host or ()),
        tls_cert=tls_cert,
        tls_key=tls_key,
        tensorboard_url=tensorboard_url and check_http_url(tensorboard_url, "--tensorboard-url").rstrip("/"),
        remove_shipped=remove_shipped,
        chrome_trace=chrome_trace,
        spool_cap=min(filter(None, caps), default=None),
        scan_every=parse_time(scan_every, "--scan-every", at_least=0.1),
        child_memory=parse_size(child_memory, "--child-memory") if child_memory else default_memory_cap(),
        max_json_bytes=parse_size(max_json_size, "--max-json-size"),
        max_duration=parse_time(max_duration, "--max-duration", at_least=0.01),
        max_growth=CaptureRequest(max_growth=max_growth or None).growth_limit,
        max_pause=CaptureRequest(max_pause=max_pause or None).pause_limit,
        cooldown=parse_time(cooldown, "--cooldown"),
        grace=parse_time(grace, "--grace"),
        trigger=trigger_settings,
        notify_url=notify_url,
    )
    from profsync.sidecar.process import serve
    from profsync.sidecar.service import Sidecar

    if check:
        Sidecar(config)  # It refuses what is left to refuse, and starts nothing.
    else:
        serve(config, ending)
