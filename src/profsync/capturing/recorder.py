"""Recording windows on one worker, and finding where each one's trace went."""

from __future__ import annotations

import math
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from profsync import names
from profsync.capturing.control import Control, cancelled
from profsync.capturing.settings import Settings
from profsync.capturing.spool import Intent, JobFolder, Spool
from profsync.errors import CaptureError, Code, TraceError
from profsync.logdir.layout import CHROME, XPLANE
from profsync.logdir.receipts import Receipt, timestamp
from profsync.results import HuntResult
from profsync.shipping.check import check
from profsync.units import format_count, format_time
from profsync.workers.tensorflow import Call, Profiler, Reply, Window

WORKER_NOTE = "the worker noted: "

_EDGE = 0.05  # So close to the window's end, the worker may already be collecting.
_LATEST_WRITE = 120.0


@dataclass(frozen=True)
class Start:
    """When to begin, on the wall clock. The worker is asked then, or if it `is_told` the time, at once."""

    at: float
    is_told: bool = False


@dataclass(frozen=True)
class Recording:
    """A whole, non-empty trace in its job folder. Whoever holds it must remove or release the folder."""

    job: JobFolder
    trace: Path
    via: Literal["reply", "spool"]
    warnings: tuple[str, ...] = ()
    hunt: HuntResult | None = None


@dataclass
class Recorder:
    """With `inline`, the trace is taken from the reply where the worker can put it there."""

    profiler: Profiler
    spool: Spool
    settings: Settings
    capture_id: str
    host: str
    inline: bool

    def record_until_events(self, control: Control, start: Start | None = None) -> Recording:
        for attempt in range(1, self.settings.attempts + 1):
            text = "recording" if attempt == 1 else f"no events yet; recording again ({attempt})"
            if recording := self.record(self.settings.duration, control, text, start if attempt == 1 else None):
                return recording
            if control.stopping:
                break
        raise CaptureError(
            Code.NO_EVENTS,
            f"{self.profiler.address} recorded no events in {format_count(attempt, 'window')} "
            f"of {format_time(self.settings.duration)}",
            "send it requests during the capture, or use a longer --duration",
        )

    def record(self, seconds: float, control: Control, text: str, start: Start | None = None) -> Recording | None:
        """Record one window. Return None if nothing happened in it."""
        settings = self.settings
        about = Receipt(
            origin=f"{os.uname().nodename}:capture/{self.capture_id}#{self.host}",
            time=timestamp(time.time()),
            labels=settings.labels,
            capture={"id": self.capture_id, "worker": str(self.profiler.address)} | settings.for_receipt(),
        )
        intent = Intent(id=self.capture_id, run=settings.run, host=self.host, about=about, keep=not settings.hunt)
        job = self.spool.new_job(intent)
        call = recording = None
        try:
            window = Window(
                seconds=seconds,
                root=job.worker_root,
                run=settings.run,
                host=self.host,
                levels=settings.levels,
                inline=self.inline,
                timeout=settings.collect_timeout,
                start_at=start.at if start and start.is_told else None,
            )
            control.sleep(start.at - time.time() if start and not start.is_told else 0)
            control.raise_if_cancelled()
            control.report(text, seconds)
            call = self.profiler.start(window)
            warnings = self._await(call, job, window, control)
            recording = self._gather(call.reply(), job, (*settings.warnings, *warnings))
        finally:
            unanswered = call and call.was_cut_off()
            if recording is None and job.intent.late_until and unanswered and self.spool.required:
                # The sidecar removes it later. Files in a folder with no intent would be shipped as a run.
                job.note(replace(job.intent, keep=False))
                job.put_back()
            elif recording is None:
                job.remove()
        return recording

    def _await(self, call: Call, job: JobFolder, window: Window, control: Control) -> list[str]:
        ends = time.monotonic() + window.seconds + max((window.start_at or 0) - time.time(), 0)
        warnings, asked_to_stop = [], False
        with control.alarm() as alarm:
            call.on_done(alarm.set)
            while not call.done():
                now, leave_by = time.monotonic(), control.leave_by
                recording = now < ends - _EDGE
                if not recording and not job.intent.late_until:
                    job.note(replace(job.intent, late_until=time.time() + max(window.timeout, _LATEST_WRITE)))
                if leave_by is not None:
                    job.note(replace(job.intent, keep=False))
                    # A worker that is collecting writes its files whatever happens, so wait and then remove them.
                    if recording or now >= leave_by:
                        call.cancel()
                        break
                elif control.stopping and recording and not asked_to_stop:
                    asked_to_stop = True
                    if self.profiler.terminate(window.run):
                        warnings.append(f"ended early, {format_time(ends - now)} before the window's end")
                        ends = now
                    else:
                        warnings.append("this worker cannot end a window early, so all of it was recorded")
                        control.report("this worker cannot stop early; waiting", ends - now)
                    continue
                if not recording and not self.settings.hunt:
                    control.report("the worker is collecting")
                alarm.wait(min(max(ends - now, _EDGE) if recording else 60, (leave_by or math.inf) - now))
                alarm.clear()
        if control.leave_by is not None:
            raise cancelled()
        return warnings

    def _gather(self, reply: Reply, job: JobFolder, warnings: tuple[str, ...]) -> Recording | None:
        if reply.empty:
            return None
        address = self.profiler.address
        if reply.too_big:
            warnings += (
                "the worker's reply was too big for the sidecar, so the run has only what it wrote to the spool",
            )
        for tool, data in reply.files.items():
            job.save(f".{names.safe_name(tool)}", data)
        files = job.files()
        suffix = next((suffix for suffix in (XPLANE, CHROME) if suffix in files), None)
        if suffix is None and reply.too_old:
            raise CaptureError(
                Code.WORKER_TOO_OLD, f"{address} runs TensorFlow 2.1 or older", "upgrade the worker to 2.2 or later"
            )
        if suffix is None:
            raise self._left_on_worker(job, doubled=bool(reply.files) or reply.too_big)
        try:
            summary = check(files[suffix], suffix, count_up_to=0)
        except TraceError as error:
            if error.code is Code.NO_EVENTS:
                return None
            raise CaptureError(
                error.code,
                f"{address} gave a trace that cannot be used: {error.message}",
                "use a shorter --duration: past 2 GiB, or on a full disk, a worker leaves an empty or cut file",
            ) from error
        warnings += tuple(WORKER_NOTE + note for note in summary.notes) if summary else ()
        via: Literal["reply", "spool"] = "reply" if suffix[1:] in reply.files else "spool"
        return Recording(job, files[suffix], via, warnings)

    def _left_on_worker(self, job: JobFolder, *, doubled: bool) -> CaptureError:
        where = f"{job.worker_root}/{'plugins/profile/' if doubled else ''}{job.intent.run}/"
        return CaptureError(
            Code.LEFT_ON_WORKER,
            f"{self.profiler.address} recorded a trace, but left it on its own disk, in {where}",
            "run the sidecar beside it (docs/kubernetes.md), or share that folder and pass --spool"
            if self.inline
            else f"share the worker's {self.spool.worker_path} as {self.spool.path}, or set --worker-spool",
        )
