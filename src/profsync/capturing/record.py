"""Recording windows on one worker, each into a folder of its own, with the server's own account of it."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Mapping
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from profsync import limits
from profsync.capturing.control import Control, Start, cancelled
from profsync.capturing.request import CaptureRequest
from profsync.errors import CaptureError, Code, TraceError
from profsync.logdir.layout import CHROME, XPLANE
from profsync.logdir.receipts import Receipt, timestamp
from profsync.results import HuntResult
from profsync.shipping.deliver import check
from profsync.spool.captures import CaptureFolder, Intent, Spool, State
from profsync.threads import in_background
from profsync.units import format_count, format_time
from profsync.workers import metrics
from profsync.workers.base import Collected, Session, Window, Worker

_EDGE = 0.05  # So close to the window's end, the worker may already be collecting.
_LATEST_WRITE = 120.0
_LAST_PAGE_SECONDS = 0.25
_CUT_CODES = (Code.TRUNCATED, Code.DAMAGED, Code.NOT_A_TRACE, Code.LIMIT_EXCEEDED)


class PageReadings:
    """The metrics page at each edge of a window. A thread reads it, which is abandoned if the page is late."""

    def __init__(self, url: str, begins: float) -> None:
        self._url = url
        self._ended = threading.Event()
        self._answered = False
        self._pages = in_background("metrics", lambda: self._read(begins))

    def end(self) -> None:
        self._ended.set()

    def change(self) -> metrics.ServerMetrics:
        """Raises OSError or ValueError. Only a page that has answered once is waited for, and only briefly."""
        if not wait([self._pages], _LAST_PAGE_SECONDS if self._answered else 0).done:
            raise TimeoutError("it did not answer in time")
        return metrics.metrics_between(*self._pages.result())

    def _read(self, begins: float) -> tuple[str, str, float]:
        self._ended.wait(begins - time.monotonic())
        before, first = metrics.fetch_page(self._url), time.monotonic()
        if self._ended.is_set():  # Or the window would seem to have had no requests.
            raise TimeoutError("it did not answer before the window's end")
        self._answered = True
        self._ended.wait()
        return before, metrics.fetch_page(self._url), time.monotonic() - first


@dataclass(frozen=True)
class Recording:
    """A whole, non-empty trace in its folder. Whoever holds it must remove or release the folder."""

    folder: CaptureFolder
    trace: Path
    via: Literal["reply", "spool"] = "spool"
    warnings: tuple[str, ...] = ()
    hunt: HuntResult | None = None
    readings: PageReadings | None = None


def checked_trace(files: Mapping[str, Path]) -> tuple[Path, tuple[str, ...]]:
    """Return a host's trace, and as warnings what the worker noted in it. Raises TraceError unless it is whole."""
    suffix = XPLANE if XPLANE in files else CHROME
    summary = check(files[suffix], suffix, count_up_to=0)
    return files[suffix], tuple(f"the worker noted: {note}" for note in summary.notes) if summary else ()


def whole_trace(folder: CaptureFolder) -> Path | None:
    with suppress(KeyError, TraceError, OSError):
        return checked_trace(folder.files())[0]
    return None


@dataclass(frozen=True)
class Recorder:
    """`host` is the worker's name in the run, and `metrics_url` its own metrics page."""

    worker: Worker
    spool: Spool
    request: CaptureRequest
    capture_id: str
    host: str
    metrics_url: str | None = None

    def record_until_events(self, control: Control, start: Start | None = None) -> Recording:
        seconds = self.request.window
        for attempt in range(1, self.request.attempts + 1):
            text = "recording" if attempt == 1 else f"no events yet; recording again ({attempt})"
            if recording := self.record(seconds, control, text, start if attempt == 1 else None):
                return recording
            if control.stopping:
                break
        raise CaptureError(
            Code.NO_EVENTS,
            f"{self.worker.name} recorded no events in {format_count(attempt, 'window')} of {format_time(seconds)}",
            "send it requests during the capture, or use a longer --duration",
        )

    def record(self, seconds: float, control: Control, text: str, start: Start | None = None) -> Recording | None:
        """Record one window. Return None if nothing happened in it."""
        folder = self.spool.new_folder(self._intent())
        window = Window(
            seconds=seconds,
            run=self.request.run,
            host=self.host,
            levels=self.request.levels,
            destination=folder,
            timeout=self.request.collect_timeout,
            start_at=start.at if start and start.is_told else None,
        )
        recording, steering, timed_out = None, None, False
        try:
            control.sleep(start.at - time.time() if start and not start.is_told else 0)
            control.raise_if_cancelled()
            control.report(text, seconds)
            steering = _Steering(self.worker.start(window), window, folder, self.metrics_url)
            collected = steering.until_collected(control).get(self.host)
            recording = self._checked(collected, folder, steering) if collected else None
        except CaptureError as error:
            timed_out = error.code is Code.TIMED_OUT
            raise
        finally:
            if (steering and steering.left_collecting) or (timed_out and self.spool.required):
                folder.discard()  # In a folder with no intent, what the worker writes late would be shipped as a run.
                folder.leave()
            elif recording is None:
                folder.remove()
        return recording

    def keep(self, recording: Recording, labels: Mapping[str, str]) -> Recording:
        """Settle on this recording, so that a restart would finish it as it is now."""
        about, warnings = recording.folder.intent.about, recording.warnings
        if recording.readings:
            try:
                about = replace(about, capture=about.capture | recording.readings.change().for_receipt())
            except (OSError, ValueError) as error:
                if self.request.metrics_url:  # A sidecar tries unasked, and many servers have no such page.
                    warnings += (f"the run has no server metrics, as {self.metrics_url} could not be read: {error}",)
        recording.folder.keep(replace(about, labels={**about.labels, **labels}))
        return replace(recording, warnings=warnings, readings=None)

    def _intent(self) -> Intent:
        request = self.request
        about = Receipt(
            origin=f"{os.uname().nodename}:capture/{self.capture_id}#{self.host}",
            time=timestamp(time.time()),
            labels=request.run_labels,
            capture={"id": self.capture_id, "worker": self.worker.name} | request.for_receipt(),
        )
        return Intent(
            id=self.capture_id,
            run=request.run,
            host=self.host,
            about=about,
            chrome_trace=request.chrome_trace,
            state=State.ON_TRIAL if request.hunt else State.RECORDING,
        )

    def _checked(self, collected: Collected, folder: CaptureFolder, steering: _Steering) -> Recording | None:
        try:
            trace, notes = checked_trace(collected.files)
        except TraceError as error:
            if error.code is Code.NO_EVENTS:
                return None
            cut = "use a shorter --duration: past 2 GiB, or on a full disk, a worker leaves an empty or cut file"
            message = f"{self.worker.name} gave a trace that cannot be used: {error.message}"
            raise CaptureError(error.code, message, cut if error.code in _CUT_CODES else error.fix) from error
        warnings = (*steering.warnings, *collected.warnings, *notes)
        if self.request.window > limits.CAPTURE_WARNING_SECONDS:
            longest = format_time(limits.CAPTURE_WARNING_SECONDS)
            warnings = (f"a window of over {longest} can run a busy worker out of memory", *warnings)
        return Recording(folder, trace, collected.via, warnings, readings=steering.readings)


class _Steering:
    """Follows one session, and passes on a stop or a cancel. A cancel that gave up on the worker `left_collecting`."""

    def __init__(self, session: Session, window: Window, folder: CaptureFolder, metrics_url: str | None) -> None:
        begins = time.monotonic() + max((window.start_at or 0) - time.time(), 0)
        self.readings = PageReadings(metrics_url, begins) if metrics_url else None
        self.warnings: list[str] = []
        self.left_collecting = False
        self._session = session
        self._window = window
        self._folder = folder
        self._ends = begins + window.seconds
        self._asked_to_stop = False

    def until_collected(self, control: Control) -> dict[str, Collected]:
        ended = threading.Event()
        with control.alarm() as alarm:
            self._session.on_end(ended.set)
            self._session.on_end(alarm.set)
            try:
                while not ended.is_set():
                    alarm.wait(min(self._look(control), control.leave_by or math.inf) - time.monotonic())
                    alarm.clear()
            finally:
                if self.readings:
                    self.readings.end()
        control.raise_if_cancelled()
        return self._session.wait()

    def _look(self, control: Control) -> float:
        """Do what is due, and return when to look again."""
        now, leave_by = time.monotonic(), control.leave_by
        tracing = now < self._ends - _EDGE
        if not tracing and not self._folder.intent.late_until:
            self._folder.expect_files(max(self._window.timeout, _LATEST_WRITE))
        if leave_by is not None:
            self._folder.discard()
            # A worker that is collecting writes its files whatever happens, so wait and then remove them.
            if tracing or now >= leave_by:
                self.left_collecting = not tracing
                self._session.cancel()
                raise cancelled()
        elif control.stopping and tracing and not self._asked_to_stop:
            self._stop(control, now)
            return now
        if now < self._ends:
            return self._ends - _EDGE if tracing else self._ends
        if self.readings:
            self.readings.end()
        if self._folder.state is State.RECORDING:
            control.report("the worker is collecting")
        return now + 60

    def _stop(self, control: Control, now: float) -> None:
        self._asked_to_stop = True
        if self._session.stop():
            self.warnings.append(f"ended early, {format_time(self._ends - now)} before the window's end")
            self._ends = now
        else:
            self.warnings.append("this worker cannot end a window early, so all of it was recorded")
            control.report("this worker cannot stop early; waiting", self._ends - now)
