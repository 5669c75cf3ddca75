"""How the sidecar is doing, for /v1/status and /metrics."""

from __future__ import annotations

import time
import typing
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from profsync import __version__
from profsync.logdir.receipts import timestamp
from profsync.shipping.journal import RecentError
from profsync.shipping.watch import BacklogStatus
from profsync.sidecar.parts import Parts
from profsync.sidecar.trigger import TriggerState, TriggerStatus

API_VERSION = 1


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
    address: str
    reachable: bool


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
    pod: str
    version: str
    logdir: str
    tensorboard_url: str | None
    draining: bool
    running_capture: str | None
    worker: WorkerStatus
    spool: SpoolStatus
    backlog: BacklogStatus
    triggers: list[TriggerStatus]
    errors: tuple[RecentError, ...]


def health(parts: Parts) -> Health:
    config = parts.config
    return Health("profsync", __version__, API_VERSION, config.worker.port, config.pod, parts.watcher.is_scanning())


def status(parts: Parts) -> Status:
    config, watcher, running = parts.config, parts.watcher, parts.jobs.running()
    return Status(
        pod=parts.jobs.pod,
        version=__version__,
        logdir=watcher.courier.logdir.location,
        tensorboard_url=config.tensorboard_url,
        draining=parts.jobs.is_draining,
        running_capture=running.id if running else None,
        worker=WorkerStatus(str(config.worker), config.worker.is_listening(timeout=0.5)),
        spool=SpoolStatus(
            path=str(parts.jobs.spool.path),
            exists=parts.jobs.spool.path.is_dir(),
            bytes=watcher.caps.used if watcher.caps.limit else None,
            cap=watcher.caps.limit,
            dropped_files=parts.journal.counts()["dropped_files"],
            last_scan=timestamp(watcher.last_scan) if watcher.last_scan else None,
        ),
        backlog=_backlog(parts),
        triggers=[parts.trigger.status()] if parts.trigger else [],
        errors=parts.journal.errors(),
    )


def _backlog(parts: Parts) -> BacklogStatus:
    """The watcher's backlog, and the sidecar's own captures that the logdir has yet to take."""
    watched = parts.watcher.status()
    files, size, oldest = watched.files, watched.bytes, watched.oldest_seconds
    for recording in parts.jobs.unshipped():
        for path in recording.job.files().values():
            with suppress(OSError):
                found = path.stat()
                files, size, oldest = files + 1, size + found.st_size, max(oldest, time.time() - found.st_mtime)
    return BacklogStatus(files, size, round(oldest, 3), watched.set_aside)


class Metrics(Collector):
    def __init__(self, parts: Parts) -> None:
        self._parts = parts

    def collect(self) -> Iterator[Metric]:
        parts = self._parts
        counts, backlog = parts.journal.counts(), _backlog(parts)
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
            ("capture_running", "1 while a capture runs.", parts.jobs.running() is not None),
            ("backlog_files", "Files that wait for the logdir.", backlog.files),
            ("backlog_bytes", "Size of the files that wait for the logdir.", backlog.bytes),
            ("backlog_oldest_age_seconds", "Age of the oldest waiting file.", backlog.oldest_seconds),
            ("set_aside_files", "Bad files that are kept in the spool.", backlog.set_aside),
            ("last_scan_timestamp_seconds", "When the last full scan began.", parts.watcher.last_scan),
        ):
            yield GaugeMetricFamily(f"profsync_{name}", text, value)
        if parts.watcher.caps.limit:
            yield GaugeMetricFamily("profsync_spool_bytes", "Size of the spool.", parts.watcher.caps.used)
            yield GaugeMetricFamily("profsync_spool_cap_bytes", "The spool's cap.", parts.watcher.caps.limit)
        if parts.trigger:
            yield from _trigger_metrics(parts.trigger.status())


def _trigger_metrics(trigger: TriggerStatus) -> Iterator[Metric]:
    states = GaugeMetricFamily("profsync_trigger_state", "1 for the trigger's present state.", labels=["state"])
    for state in typing.get_args(TriggerState):
        states.add_metric([state], state == trigger.state)
    yield states
    yield CounterMetricFamily("profsync_trigger_fired", "Hunts that the trigger has started.", trigger.fired)
    yield GaugeMetricFamily("profsync_trigger_bound_seconds", "The bound that is tested.", trigger.bound_ms / 1000)
    yield GaugeMetricFamily("profsync_trigger_requests", "Requests in the trigger's window.", trigger.requests)
    yield GaugeMetricFamily("profsync_trigger_slow_requests", "Those past the bound.", trigger.slow_requests)
