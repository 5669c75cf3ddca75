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
from profsync.capturing.record import Recording
from profsync.capturing.request import CaptureRequest
from profsync.errors import Code, Problem
from profsync.limits import KIB, MIB
from profsync.logdir.layout import Run, trace_link
from profsync.results import CaptureResult, HostResult
from profsync.shipping.journal import Journal
from profsync.shipping.shipper import Shipper
from profsync.shipping.steps import Handover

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
        self._spooled_at = math.inf
        self._handover: Handover | None = None

    def result(self) -> CaptureResult:
        if self.ended.is_set():
            return combine(self.id, self.run, self._hosts)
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
            result = self._publish(self.recording)
        except Exception as error:
            result = outcome.failed_host(host, error)
        if self.recording:
            if result.error and not result.logdir and self.control.leave_by is None:
                self.recording.folder.release()  # The scan ships it if it can, and else sets it aside.
            else:
                self.recording.folder.remove()
        self._hosts, self.recording = (result,), None
        state = combine(self.id, self.run, self._hosts).state
        self._outlet.journal.count(f"captures_{state}")
        if result.error and state == "failed":
            self._outlet.journal.error(result.error)
        self.ended.set()

    def _publish(self, recording: Recording) -> HostResult:
        outlet, recorded = self._outlet, outcome.recorded_host(recording)
        self._hosts = (recorded,)
        size = recording.trace.stat().st_size
        began = time.monotonic()
        self._spooled_at = began + _PATIENCE + size / _SLOWEST_SHIPPING
        self.control.raise_if_cancelled()
        files = outcome.files_of(recording)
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
            outcome.raise_if_gone(recording)
        host = outcome.published_host(recorded, delivery, outlet.shipper.logdir)
        if outlet.tensorboard_url and not host.error:
            return replace(host, trace_url=trace_link(outlet.tensorboard_url, self.run, host.host))
        return host
