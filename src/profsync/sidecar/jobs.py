"""The sidecar's captures: one at a time, a bounded history, and the jobs that a dead process left behind."""

from __future__ import annotations

import logging
import math
import os
import re
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

from profsync import names
from profsync.capturing.control import Start
from profsync.capturing.hunt import take
from profsync.capturing.memory import LeftBehind
from profsync.capturing.record import Recorder
from profsync.capturing.recording import Recording, whole_traces
from profsync.capturing.request import CaptureRequest
from profsync.child import ChildRunner, time_for
from profsync.errors import CaptureError, Code, ProfsyncError
from profsync.shipping.journal import Journal
from profsync.shipping.shipper import Shipper
from profsync.sidecar.config import Config
from profsync.sidecar.job import Job, Outlet
from profsync.spool.captures import CaptureFolder, Spool
from profsync.threads import OneAtATime
from profsync.units import format_size, format_time
from profsync.workers import kinds
from profsync.workers.server import Server
from profsync.workers.way import Space, at_address

log = logging.getLogger(__name__)

_HISTORY = 100
_MOST_SPOOLED = 50
_REFUSE_AFTER_DRAIN = 300.0  # Longer than a pod takes to end, but not for ever if someone drained it by hand.


class Busy(ProfsyncError):
    def __init__(self, message: str, retry_after: float) -> None:
        self.retry_after = max(math.ceil(retry_after), 1)
        super().__init__(Code.BUSY, message, f"try again in {format_time(self.retry_after)}")


class Jobs:
    def __init__(self, config: Config, shipper: Shipper, journal: Journal, child: ChildRunner) -> None:
        self.pod = names.safe_name(config.pod or os.uname().nodename)
        self.spool = Spool(config.spool, config.worker_spool, required=True)
        # Every replica's worker is at localhost, so that would name none of them.
        address = replace(config.worker, host=self.pod) if config.worker.is_loopback else config.worker
        self._host = config.pod or address.as_name
        self._config = config
        self._shipper = shipper
        self._journal = journal
        self._child = child
        self._lock = threading.RLock()
        self._jobs: dict[str, Job] = {}
        self._latest: Job | None = None
        self._finishing = OneAtATime[None]("finish")
        self._left_by_triggers = LeftBehind()
        self._cool_at = self._draining_until = 0.0

    @property
    def is_draining(self) -> bool:
        return time.monotonic() < self._draining_until

    def running(self) -> Job | None:
        latest = self._latest
        return latest if latest and latest.result().state == "running" else None

    def recent(self) -> list[Job]:
        with self._lock:
            return list(reversed(self._jobs.values()))

    def unshipped(self) -> list[Recording]:
        return [recording for job in self.recent() if (recording := job.recording)]

    def find(self, capture_id: str) -> Job:
        if job := self._jobs.get(capture_id):
            job.renew()
            return job
        match = re.fullmatch(rf"({names.NAME_PATTERN})-[0-9a-z]{{8}}", capture_id)
        if match and match[1] != self.pod:
            raise ProfsyncError(
                Code.WRONG_POD,
                f"this capture belongs to the pod {match[1]}, and {self.pod} answered",
                "ask that pod itself, or keep one connection open: a Service sends each new one to any pod",
            )
        raise ProfsyncError(
            Code.NOT_FOUND,
            f"{self.pod} knows no such capture",
            f"it remembers its last {_HISTORY} until it restarts; the run may be under /v1/runs",
        )

    def check_free(self) -> None:
        """Raise the reason why no capture can start now."""
        now, caps = time.monotonic(), self._shipper.cap
        if self.is_draining:
            raise ProfsyncError(Code.DRAINING, f"{self.pod} is shutting down", "capture from another pod")
        if job := self.running():
            raise Busy(f"the capture {job.id} is running", job.expected_end + self._config.cooldown - now)
        if now < self._cool_at:
            raise Busy(f"{self.pod} is cooling down after a capture", self._cool_at - now)
        fix = "mend the logdir if shipping is stuck (see /v1/status), use --remove-shipped, or raise --spool-cap"
        if caps.is_nearly_full:
            used = f"{format_size(caps.used)} of its cap of {format_size(caps.limit or 0)}"
            raise ProfsyncError(Code.SPOOL_FULL, f"the spool on {self.pod} holds {used}", fix)
        if len(self.unshipped()) >= _MOST_SPOOLED:
            raise ProfsyncError(Code.SPOOL_FULL, f"{_MOST_SPOOLED} captures wait in the spool on {self.pod}", fix)

    def check_threads(self) -> None:
        """Raise if the worker is rejecting calls. Any other trouble with it is left for a capture to find."""
        try:
            with closing(kinds.connect(self._config.endpoint())) as worker:
                is_rejecting = worker.is_rejecting()
        except CaptureError:
            return
        if is_rejecting:
            message = "the trigger is holding back, since the worker is out of threads"
            raise ProfsyncError(Code.BUSY, message, worker.kind.more_threads)

    def start(
        self,
        request: CaptureRequest,
        start: Start | None = None,
        lease: float | None = None,
        *,
        triggered: bool = False,
    ) -> Job:
        """A `triggered` hunt keeps its worst window if it finds no slow one, and all of them share one room."""
        with self._lock:
            self.check_free()
            capture_id = f"{self.pod}-{names.random_id(8)}"
            job = self._latest = Job(capture_id, request.run, self._outlet(request.chrome_trace), request.window, lease)
            job.request = request
            log.info("capture %s started, for the run %s", job.id, job.run)
            self._launch(job, self._host, partial(self._record, job, request, start, triggered))
            return job

    def keep_house(self) -> None:
        """Cancel a capture whose caller has gone, and finish or discard those of dead processes."""
        if (job := self.running()) and job.is_abandoned():
            log.warning("capture %s is cancelled: its caller has stopped asking about it", job.id)
            job.cancel()
        if self.spool.path.is_dir():
            with suppress(OSError):
                self.spool.prepare()
        if kinds.may_pause(self._config.worker) and not self.running():
            self._finishing.run(lambda: kinds.finish_abandoned(self._config.endpoint()))
        for folder in self.spool.adopt(lambda folder: bool(whole_traces(folder))):
            self._adopt(folder)
            if len(self.unshipped()) >= _MOST_SPOOLED:
                break

    def drain(self, deadline: float) -> bool:
        """End a running capture early, refuse new ones, and wait until the logdir has them all."""
        with self._lock:
            self._draining_until = time.monotonic() + _REFUSE_AFTER_DRAIN
        jobs = self.recent()
        for job in jobs:
            job.control.stop()
        self._shipper.drain(deadline)
        return all(job.ended.wait(max(deadline - time.monotonic(), 0)) for job in jobs)

    def _outlet(self, chrome_trace: bool = False) -> Outlet:
        return Outlet(self._shipper, chrome_trace, self._journal, self._config.tensorboard_url)

    def _launch(self, job: Job, host: str, record: Callable[[], Recording]) -> None:
        with self._lock:
            self._jobs[job.id] = job
            for old in [old for old in self._jobs.values() if old.ended.is_set()][: max(len(self._jobs) - _HISTORY, 0)]:
                del self._jobs[old.id]
        threading.Thread(target=job.carry_out, args=(host, record), name="capture", daemon=True).start()

    def _space(self) -> Space | None:
        cap, spaces = self._shipper.cap, []
        if cap.limit:
            words = f"the spool holds {format_size(cap.used)} of its cap of {format_size(cap.limit)}"
            spaces.append(Space(cap.limit - cap.used, words, "raise --spool-cap"))
        with suppress(OSError):
            free = shutil.disk_usage(self.spool.path).free
            spaces.append(Space(free, f"the spool's disk has {format_size(free)} free", "free some of it"))
        return min(spaces, key=lambda space: space.size, default=None)

    def _record(self, job: Job, request: CaptureRequest, start: Start | None, triggered: bool) -> Recording:
        config, dropped = self._config, self._journal.counts()["dropped_files"]
        if (most := config.max_growth) and most < (request.growth_limit or math.inf):
            request = replace(request, name=request.run, max_growth=str(most))
        if (longest := config.max_pause) and longest < (request.pause_limit or math.inf):
            request = replace(request, name=request.run, max_pause=timedelta(seconds=longest))
        known = Server(memory_limit=config.worker_memory_limit) if config.worker_memory_limit else None
        way = at_address(config.endpoint(), config.metrics_url, known)
        way.space = self._space()
        try:
            earlier = self._left_by_triggers if triggered else None
            recorder = Recorder(way, self.spool, request, job.id, self._host, earlier=earlier)
            return take(recorder, job.control, start, self._examine, keep_worst=triggered)
        except CaptureError as error:
            if error.code is not Code.LEFT_ON_WORKER:
                raise
            if self._journal.counts()["dropped_files"] > dropped:
                message = f"the trace took the spool on {self.pod} past its cap, and was dropped"
                raise CaptureError(Code.SPOOL_FULL, message, "use a shorter window, or raise --spool-cap") from error
            if config.endpoint().address.is_http:  # Such a server's own settings decide where it writes.
                raise
            fix = f"share the worker's {self.spool.worker_path} as {self.spool.path}, or set --worker-spool"
            raise CaptureError(error.code, error.message, fix) from error
        finally:
            self._cool_at = time.monotonic() + self._config.cooldown
            way.close()

    def _examine(self, recording: Recording, threshold_ms: float, is_unwanted: Callable[[], bool]) -> Any:
        return self._child.call(
            "profsync.analysis.slowest:slowest_request",
            recording.trace,
            timeout=time_for(recording.trace.stat().st_size),
            cancelled=is_unwanted,
            threshold_ms=threshold_ms,
            server=recording.server,
            vitals=recording.vitals,
        )

    def _adopt(self, folder: CaptureFolder) -> None:
        intent = folder.intent
        log.info("finishing the capture %s, which an earlier process recorded", intent.id)
        folder.keep(intent.about)
        job = Job(intent.id, intent.run, self._outlet(intent.chrome_trace), 0)
        recording = job.recording = Recording(folder, whole_traces(folder))
        self._launch(job, intent.host, lambda: recording)
