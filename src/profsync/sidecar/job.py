"""One of the sidecar's own captures, from the first window until the logdir has it."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass, replace

from profsync.capturing import local as outcome
from profsync.capturing.control import Control
from profsync.capturing.fleet import combine
from profsync.capturing.recording import HostTrace, Recording
from profsync.capturing.request import CaptureRequest
from profsync.errors import Code, Problem
from profsync.limits import KIB, MIB
from profsync.logdir.layout import Run, trace_link
from profsync.results import CaptureResult, HostResult
from profsync.shipping.journal import Journal
from profsync.shipping.queue import Handover
from profsync.shipping.shipper import Shipper

# The time that a logdir has before the capture is called `spooled`.
_PATIENCE = 5.0
_SLOWEST_SHIPPING = 10 * MIB  # Bytes a second.
_CONVERTER_PATIENCE = 30.0
_SLOWEST_CONVERTING = 100 * KIB


@dataclass(frozen=True)
class Outlet:
    """Where and how a job publishes."""

    shipper: Shipper
    chrome_trace: bool
    journal: Journal
    tensorboard_url: str | None


class Job:
    def __init__(self, capture_id: str, run: str, outlet: Outlet, seconds: float, lease: float | None = None) -> None:
        self._outlet = outlet
        self.id = capture_id
        self.run = run
        self.control = Control()
        self.request: CaptureRequest | None = None  # None for one that an earlier process recorded.
        self.began = time.monotonic()
        self.expected_end = time.monotonic() + seconds
        self.recording: Recording | None = None
        self.ended = threading.Event()
        self._lease = lease or math.inf
        self._asked_at = time.monotonic()
        self._hosts: tuple[HostResult, ...] = ()
        self._was_stopped = False
        self._spooled_at = math.inf
        self._handover: Handover | None = None

    def result(self) -> CaptureResult:
        if self.ended.is_set():
            return self._ending()
        if time.monotonic() < self._spooled_at:
            return CaptureResult(self.id, "running", self.run)
        obstacle = self._handover.obstacle if self._handover else None
        cause = obstacle or Problem(Code.LOGDIR_UNAVAILABLE, "it does not answer", "check the logdir's storage")
        error = replace(
            cause,
            message=f"the trace is safe in the sidecar's spool, but the logdir has not taken it: {cause.message}",
            fix=f"{cause.fix}. Shipping goes on, and meanwhile it can be downloaded from /v1/runs/{self.run}",
        )
        return CaptureResult(self.id, "spooled", self.run, error, tuple(replace(h, error=error) for h in self._hosts))

    def renew(self) -> None:
        self._asked_at = time.monotonic()

    def is_abandoned(self) -> bool:
        return self.recording is None and time.monotonic() - self._asked_at > self._lease

    def cancel(self) -> None:
        self.control.cancel(linger=10)
        if self._handover:
            self._handover.cancel()

    def carry_out(self, host: str, record: Callable[[], Recording]) -> None:
        try:
            self.recording = record()
        except Exception as error:
            results = [outcome.failed_host(host, error)]
        else:
            results = self._publish_all(self.recording)
        self._hosts, self.recording = tuple(results), None
        self._was_stopped = self.control.stopping
        ending = self._ending()
        self._outlet.journal.count(f"captures_{'failed' if ending.state == 'partial' else ending.state}")
        if ending.error and ending.state in ("failed", "partial"):
            self._outlet.journal.error(ending.error)
        self.ended.set()

    def _ending(self) -> CaptureResult:
        """One that was stopped before it had anything to keep has not failed."""
        result = combine(self.id, self.run, self._hosts)
        if self._was_stopped and result.error and result.error.code in (Code.NO_SLOW_REQUEST, Code.NO_EVENTS):
            return replace(result, state="cancelled")
        return result

    def _publish_all(self, recording: Recording) -> list[HostResult]:
        self._hosts = tuple(outcome.recorded_hosts(recording))
        results = []
        for host, recorded in zip(recording.hosts, self._hosts, strict=True):
            try:
                results.append(self._publish(recording, host, recorded))
            except Exception as error:
                results.append(outcome.failed_host(host.host, error))
        if any(result.error and not result.logdir for result in results) and not self.control.is_cancelled():
            recording.folder.release()  # The scan ships it if it can, and else sets it aside.
        else:
            recording.folder.remove()
        return results

    def _publish(self, recording: Recording, trace: HostTrace, recorded: HostResult) -> HostResult:
        outlet, files = self._outlet, outcome.files_of(recording, trace)
        size = trace.trace.stat().st_size
        began = time.monotonic()
        self._spooled_at = began + _PATIENCE + size / _SLOWEST_SHIPPING
        self.control.raise_if_cancelled()
        handover = self._handover = outlet.shipper.submit(Run("", self.run), files, chrome_trace=outlet.chrome_trace)
        if self.control.leave_by is not None:
            handover.cancel()
        while not wait([handover.outcome], timeout=0.5).done:
            if handover.obstacle:
                self._spooled_at = min(self._spooled_at, time.monotonic() + _PATIENCE)
            elif handover.converting and time.monotonic() < self._spooled_at:
                self._spooled_at = began + _CONVERTER_PATIENCE + size / _SLOWEST_CONVERTING
        delivery = handover.outcome.result()
        if delivery.placement is None:
            outcome.raise_if_gone(trace)
        host = outcome.published_host(recorded, delivery, outlet.shipper.logdir)
        if outlet.tensorboard_url and not host.error:
            return replace(host, trace_url=trace_link(outlet.tensorboard_url, self.run, host.host))
        return host
