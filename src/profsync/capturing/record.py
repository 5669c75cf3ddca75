"""Recording windows on one worker, each into a folder of its own, and none longer than the worker can bear."""

from __future__ import annotations

import os
import random
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from profsync import limits
from profsync.capturing import memory
from profsync.capturing.control import Control, Start
from profsync.capturing.request import CaptureRequest
from profsync.capturing.steering import WATCH_EVERY, PageReadings, Steering
from profsync.errors import CaptureError, Code, TraceError
from profsync.logdir.layout import CHROME, XPLANE
from profsync.logdir.receipts import Receipt, timestamp
from profsync.results import HuntResult
from profsync.shipping.deliver import check
from profsync.spool.captures import CaptureFolder, Intent, Spool, State
from profsync.units import format_count, format_size, format_time
from profsync.workers.base import Collected, OutOfThreads, Via, Window, Worker, out_of_threads
from profsync.workers.server import Server

# Between tries of a server that has no thread free. A refusal costs it nothing, so the first come quickly.
REFUSAL_PAUSES = tuple(0.01 * 1.3**number for number in range(19))

_COUNTED_BYTES = limits.MIB  # In a smaller trace, names can outweigh the events.
_CUT_CODES = (Code.TRUNCATED, Code.DAMAGED, Code.NOT_A_TRACE, Code.LIMIT_EXCEEDED)


@dataclass(frozen=True)
class Recording:
    """A whole, non-empty trace in its folder. Whoever holds it must remove or release the folder.

    It `gave_back` its thread if it was cut short because the server was rejecting calls.
    """

    folder: CaptureFolder
    trace: Path
    via: Via = "spool"
    warnings: tuple[str, ...] = ()
    hunt: HuntResult | None = None
    readings: PageReadings | None = None
    server: Server | None = None
    gave_back: bool = False


def checked_trace(files: Mapping[str, Path], count_up_to: int = 0) -> tuple[Path, tuple[str, ...], int | None]:
    """Return a host's trace, the worker's notes as warnings, and its events. Raises TraceError unless it is whole."""
    suffix = XPLANE if XPLANE in files else CHROME
    summary = check(files[suffix], suffix, count_up_to=count_up_to)
    notes = tuple(f"the worker noted: {note}" for note in summary.notes) if summary else ()
    return files[suffix], notes, summary.events if summary else None


def whole_trace(folder: CaptureFolder) -> Path | None:
    with suppress(KeyError, TraceError, OSError):
        return checked_trace(folder.files())[0]
    return None


@dataclass
class Recorder:
    """`host` is the worker's name in the run, and `metrics_url` its own metrics page.

    `pace` is how fast tracing grows the worker, in bytes a second, once a window has shown that.
    """

    worker: Worker
    spool: Spool
    request: CaptureRequest
    capture_id: str
    host: str
    metrics_url: str | None = None
    watch_every: float = WATCH_EVERY
    pace: float | None = None
    _has_rehearsed: bool = False
    _foretold: str | None = None

    @property
    def room(self) -> memory.Room | None:
        return memory.Room.of(self.worker.server, self.request.growth_limit)

    def must_rehearse(self, control: Control) -> bool:
        """Could knowing the pace refuse the capture, or warn someone in time?"""
        room, window = self.room, self.request.window
        return not self._has_rehearsed and (self._foretells(control) or bool(room and not room.is_ample(window)))

    def rehearse(self, control: Control) -> Recording | None:
        """Measure the pace in a short window, if it must.

        Return that window only if it is all there will be: it was stopped, or the server was rejecting calls.
        """
        window, room, hunting = self.request.window, self.room, self.request.hunt is not None
        seconds = memory.trial_seconds(window, room)
        if not (seconds and self.must_rehearse(control)):
            return None
        self.check_room(seconds)
        recording = self._when_free(seconds, control, "measuring the traffic", None, State.ON_TRIAL)
        self._has_rehearsed = True
        if recording and not hunting and (control.stopping or recording.gave_back):
            return recording
        if recording:
            recording.folder.remove()
        if not hunting:
            self.check_room(window)
        if self._foretells(control) and self.pace:
            self._foretold = _too_long(window, self.pace * window)
            control.warn(self.host, self._foretold)
        return None

    def check_room(self, seconds: float) -> None:
        if room := self.room:
            room.check(self.worker.name, seconds, self.pace, hunting=self.request.hunt is not None)

    def record_until_events(self, control: Control, start: Start | None = None) -> Recording:
        seconds = self.request.window
        self.check_room(seconds)
        for attempt in range(1, self.request.attempts + 1):
            text = "recording" if attempt == 1 else f"no events yet; recording again ({attempt})"
            if recording := self._when_free(seconds, control, text, start if attempt == 1 else None, State.RECORDING):
                return recording
            if control.stopping:
                break
        raise CaptureError(
            Code.NO_EVENTS,
            f"{self.worker.name} recorded no events in {format_count(attempt, 'window')} of {format_time(seconds)}",
            "send it requests during the capture, or use a longer --duration",
        )

    def record(
        self, seconds: float, control: Control, text: str, start: Start | None, state: State
    ) -> Recording | None:
        """Record one window. Return None if nothing happened in it."""
        folder = self.spool.new_folder(self._intent(seconds, state))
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
            watch_every = None if self.request.despite_rejections else self.watch_every
            steering = Steering(self.worker.start(window), window, folder, self.metrics_url, watch_every)
            collected = steering.until_collected(control).get(self.host)
            recording = self._checked(collected, folder, steering) if collected else None
            if steering.gave_back and not recording:
                message = f"{self.worker.name} began to reject calls, so the window ended before it held any events"
                raise out_of_threads(message, refused=False)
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
        if recording.server:
            about = replace(about, capture=about.capture | recording.server.for_receipt())
        if recording.readings:
            try:
                about = replace(about, capture=about.capture | recording.readings.change().for_receipt())
            except (OSError, ValueError) as error:
                if self.request.metrics_url:  # A sidecar tries unasked, and many servers have no such page.
                    warnings += (f"the run has no server metrics, as {self.metrics_url} could not be read: {error}",)
        recording.folder.keep(replace(about, labels={**about.labels, **labels}))
        return replace(recording, warnings=warnings, readings=None)

    def _foretells(self, control: Control) -> bool:
        return control.is_watched and self.request.window > limits.CAPTURE_WARNING_SECONDS and not self.request.hunt

    def _when_free(
        self, seconds: float, control: Control, text: str, start: Start | None, state: State
    ) -> Recording | None:
        for pause in REFUSAL_PAUSES:
            try:
                return self.record(seconds, control, text, start, state)
            except OutOfThreads as error:
                if not error.refused or control.stopping:
                    raise
            control.report("the server has no thread free; asking again")
            control.sleep(pause * random.uniform(0.5, 1.5))
        return self.record(seconds, control, text, start, state)

    def _intent(self, seconds: float, state: State) -> Intent:
        request = self.request
        about = Receipt(
            origin=f"{os.uname().nodename}:capture/{self.capture_id}#{self.host}",
            time=timestamp(time.time()),
            labels=request.run_labels,
            capture={"id": self.capture_id, "worker": self.worker.name} | request.for_receipt(seconds),
        )
        return Intent(
            id=self.capture_id,
            run=request.run,
            host=self.host,
            about=about,
            chrome_trace=request.chrome_trace,
            state=state,
        )

    def _checked(self, collected: Collected, folder: CaptureFolder, steering: Steering) -> Recording | None:
        try:
            trace, notes, events = checked_trace(collected.files, _COUNTED_BYTES)
        except TraceError as error:
            if error.code is Code.NO_EVENTS:
                return None
            cut = "use a shorter --duration: past 2 GiB, or on a full disk, a worker leaves an empty or cut file"
            message = f"{self.worker.name} gave a trace that cannot be used: {error.message}"
            raise CaptureError(error.code, message, cut if error.code in _CUT_CODES else error.fix) from error
        warnings = (*steering.warnings, *collected.warnings, *notes)
        pace = memory.growth_of(collected.files, events) / steering.seconds
        self.pace = max(pace, (self.pace or 0) / 2)  # One quiet window does not make the next long.
        seconds = steering.seconds if self.request.hunt else self.request.window
        if seconds > limits.CAPTURE_WARNING_SECONDS:
            warnings = (self._foretold or _too_long(seconds, pace * seconds), *warnings)
        return Recording(
            folder,
            trace,
            collected.via,
            warnings,
            readings=steering.readings,
            server=collected.server,
            gave_back=steering.gave_back,
        )


def _too_long(seconds: float, growth: float) -> str:
    return (
        f"tracing this traffic for {format_time(seconds)} takes about {format_size(growth)} of the worker's memory, "
        "which it may not give back: it needs that much room under its limit"
    )
