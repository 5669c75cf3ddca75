"""How the sidecar is doing, for /v1/status and /metrics."""

from __future__ import annotations

import time
import typing
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from profsync.errors import Problem
from profsync.logdir.receipts import timestamp
from profsync.shipping.journal import RecentError
from profsync.shipping.shipper import BacklogStatus
from profsync.sidecar.checks import WORKER_SECONDS
from profsync.sidecar.job import Job
from profsync.sidecar.service import Sidecar
from profsync.sidecar.trigger import TriggerState, TriggerStatus
from profsync.version import __version__

API_VERSION = 1

ProgressState = typing.Literal["running", "stopping", "cancelling"]


@dataclass(frozen=True)
class Health:
    """`ok` is false only if the scan loop has stopped. A logdir or worker that is down does not change it."""

    product: str
    version: str
    api_version: int
    worker_port: int
    pod: str | None
    ok: bool


@dataclass(frozen=True)
class WorkerStatus:
    """A frozen worker still accepts connections, so `reachable` means that it answered a gRPC call."""

    address: str
    reachable: bool
    error: Problem | None


@dataclass(frozen=True)
class Progress:
    """The running capture. `seconds` is its window, or for a hunt the time after which it gives up."""

    id: str
    run: str
    elapsed_seconds: float
    seconds: float | None
    until_slower_than_ms: float | None
    worst_ms: float | None
    state: ProgressState


@dataclass(frozen=True)
class SpoolStatus:
    """`bytes` is measured only where there is a cap."""

    path: str
    exists: bool
    bytes: int | None
    cap: int | None
    dropped_files: int
    last_scan: str | None


@dataclass(frozen=True)
class Status:
    """`logdir_error` says why the logdir is unusable now. `errors` are past ones, of any kind."""

    pod: str
    version: str
    logdir: str
    logdir_error: Problem | None
    tensorboard_url: str | None
    draining: bool
    running_capture: str | None
    worker: WorkerStatus
    spool: SpoolStatus
    backlog: BacklogStatus
    triggers: list[TriggerStatus]
    errors: tuple[RecentError, ...]
    progress: Progress | None
    max_duration_seconds: float


def health(sidecar: Sidecar) -> Health:
    config = sidecar.config
    return Health("profsync", __version__, API_VERSION, config.worker.port, config.pod, sidecar.shipper.is_scanning())


def status(sidecar: Sidecar) -> Status:
    config, shipper, running = sidecar.config, sidecar.shipper, sidecar.jobs.running()
    worker_error = sidecar.worker_check.problem(wait=0 if running else WORKER_SECONDS)  # Progress must not lag.
    return Status(
        pod=sidecar.jobs.pod,
        version=__version__,
        logdir=sidecar.logdir.location,
        logdir_error=sidecar.logdir_check.problem(wait=0.5),
        tensorboard_url=config.tensorboard_url,
        draining=sidecar.jobs.is_draining,
        running_capture=running.id if running else None,
        worker=WorkerStatus(str(config.worker), worker_error is None, worker_error),
        spool=SpoolStatus(
            path=str(sidecar.jobs.spool.path),
            exists=sidecar.jobs.spool.path.is_dir(),
            bytes=shipper.cap.used if shipper.cap.limit else None,
            cap=shipper.cap.limit,
            dropped_files=sidecar.journal.counts()["dropped_files"],
            last_scan=timestamp(shipper.last_scan) if shipper.last_scan else None,
        ),
        backlog=sidecar.shipper.status(),
        triggers=sidecar.trigger.statuses() if sidecar.trigger else [],
        errors=sidecar.journal.errors(),
        progress=_progress(running) if running else None,
        max_duration_seconds=config.max_duration,
    )


def _progress(job: Job) -> Progress:
    hunt = job.request.hunt if job.request else None
    return Progress(
        id=job.id,
        run=job.run,
        elapsed_seconds=round(time.monotonic() - job.began, 3),
        seconds=hunt.give_up_after if hunt else job.request.window if job.request else None,
        until_slower_than_ms=round(hunt.threshold * 1000, 3) if hunt else None,
        worst_ms=job.control.worst_ms,
        state=_state_of(job),
    )


def _state_of(job: Job) -> ProgressState:
    if job.control.is_cancelled():
        return "cancelling"
    return "stopping" if job.control.stopping else "running"


class Metrics(Collector):
    def __init__(self, sidecar: Sidecar) -> None:
        self._sidecar = sidecar

    def collect(self) -> Iterator[Metric]:
        sidecar = self._sidecar
        counts, backlog = sidecar.journal.counts(), sidecar.shipper.status()
        captures = CounterMetricFamily("profsync_captures", "Captures that have ended.", labels=["outcome"])
        for outcome in ("succeeded", "failed", "cancelled"):
            captures.add_metric([outcome], counts[f"captures_{outcome}"])
        yield captures
        for name, text in (
            ("shipped_files", "Files written to the logdir."),
            ("shipped_bytes", "Bytes written to the logdir."),
            ("shipping_errors", "Tries at shipping that failed."),
            ("bad_files", "Files that were cut short, damaged or could not be converted."),
            ("dropped_files", "Files removed from the spool to keep within a cap."),
        ):
            yield CounterMetricFamily(f"profsync_{name}", text, counts[name])
        for name, text, value in (
            ("capture_running", "1 while a capture runs.", sidecar.jobs.running() is not None),
            ("backlog_files", "Files that wait for the logdir.", backlog.files),
            ("backlog_bytes", "Size of the files that wait for the logdir.", backlog.bytes),
            ("backlog_oldest_age_seconds", "Age of the oldest waiting file.", backlog.oldest_seconds),
            ("set_aside_files", "Bad files that are kept in the spool.", backlog.set_aside),
            ("last_scan_timestamp_seconds", "When the last full scan began.", sidecar.shipper.last_scan),
        ):
            yield GaugeMetricFamily(f"profsync_{name}", text, value)
        if sidecar.shipper.cap.limit:
            yield GaugeMetricFamily("profsync_spool_bytes", "Size of the spool.", sidecar.shipper.cap.used)
            yield GaugeMetricFamily("profsync_spool_cap_bytes", "The spool's cap.", sidecar.shipper.cap.limit)
        if sidecar.trigger:
            yield from _trigger_metrics(sidecar.trigger.statuses()[0])
        if sidecar.notifier:
            messages = CounterMetricFamily("profsync_notifications", "Messages to the webhook.", labels=["outcome"])
            for outcome in ("sent", "failed"):
                messages.add_metric([outcome], counts[f"notifications_{outcome}"])
            yield messages


def _trigger_metrics(trigger: TriggerStatus) -> Iterator[Metric]:
    states = GaugeMetricFamily("profsync_trigger_state", "1 for the trigger's present state.", labels=["state"])
    for state in typing.get_args(TriggerState):
        states.add_metric([state], state == trigger.state)
    yield states
    yield CounterMetricFamily("profsync_trigger_fired", "Hunts that the trigger has started.", trigger.fired)
    yield GaugeMetricFamily("profsync_trigger_bound_seconds", "The bound that is tested.", trigger.bound_ms / 1000)
    yield GaugeMetricFamily("profsync_trigger_requests", "Requests in the trigger's window.", trigger.requests)
    yield GaugeMetricFamily("profsync_trigger_slow_requests", "Those past the bound.", trigger.slow_requests)
