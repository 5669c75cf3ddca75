"""Recording windows on one worker, each into a folder of its own, and none longer than the worker can bear."""

from __future__ import annotations

import os
import random
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from profsync import limits, vitals
from profsync.capturing.control import Control, Start
from profsync.capturing.memory import SHORTEST, LeftBehind, MemoryGuard, Room
from profsync.capturing.recording import HostTrace, Recording, checked_trace
from profsync.capturing.request import CaptureRequest
from profsync.capturing.steering import WATCH_EVERY, Steering
from profsync.errors import CaptureError, Code, TraceError
from profsync.logdir.receipts import Receipt, timestamp
from profsync.spool.captures import CaptureFolder, Intent, Spool, State
from profsync.units import format_count, format_size, format_time
from profsync.workers.base import Bound, Collected, OutOfThreads, Window, out_of_threads
from profsync.workers.way import Way

# Between tries of a server that has no thread free. A refusal costs it nothing, so the first come quickly.
REFUSAL_PAUSES = tuple(0.01 * 1.3**number for number in range(19))

_COUNTED_BYTES = limits.MIB  # In a smaller trace, names can outweigh the events.
_FIRST_READING_SECONDS = 3.0
_CUT_CODES = (Code.TRUNCATED, Code.DAMAGED, Code.NOT_A_TRACE, Code.LIMIT_EXCEEDED)


class Recorder:
    """`host` is the worker's name in the run. What `earlier` captures have left behind counts against the room."""

    def __init__(
        self,
        way: Way,
        spool: Spool,
        request: CaptureRequest,
        capture_id: str,
        host: str,
        *,
        watch_every: float = WATCH_EVERY,
        earlier: LeftBehind | None = None,
    ) -> None:
        way.watch.wait_until_begun(_FIRST_READING_SECONDS)
        self.way = way
        self.worker = way.worker
        self.request = request
        self.host = host
        self.guard = MemoryGuard(Room.of(way.server, request.growth_limit), way.space, way.watch, earlier)
        self._spool = spool
        self._capture_id = capture_id
        self._watch_every = watch_every
        self._has_rehearsed = False
        self._notice: str | None = None

    def bound(self) -> Bound | None:
        """The longest window that the worker can bear, as far as is known."""
        bounds = filter(None, [self.guard.bound(), self.worker.bound(self.request.pause_limit)])
        return min(bounds, key=lambda bound: bound.seconds, default=None)

    def must_rehearse(self, control: Control) -> bool:
        """Could knowing the pace shorten the window, or warn someone in time?"""
        if self._has_rehearsed:
            return False
        return self._warns_ahead(control) or not self.guard.is_ample(self._fitted(), self.worker.kind.fastest_growth)

    def rehearse(self, control: Control) -> Recording | None:
        """Measure the pace in short windows, if it must.

        Return the last only if it is all there will be: it was stopped, or no longer one can be had.
        """
        if not self.must_rehearse(control):
            return None
        self._has_rehearsed = True
        seconds: float | None = 0.0
        while seconds := self.guard.next_trial(self._fitted(), seconds or 0.0, self.worker.kind.fastest_growth):
            self.guard.check(self.worker.name)
            recording = self._when_free(seconds, control, "measuring the traffic", None, State.ON_TRIAL)
            if recording is None:
                continue
            bound = self.guard.bound()
            is_longest = bound is not None and bound.seconds < max(recording.seconds, SHORTEST)
            if not self.request.hunt and (control.stopping or recording.gave_back or is_longest):
                return self._shortened(recording, bound if is_longest else None)
            recording.folder.remove()
        if self._warns_ahead(control) and self.guard.pace:
            self._notice = _only_an_estimate(self.guard.pace.collecting * self._fitted())
            control.warn(self.host, self._notice)
        return None

    def record_until_events(self, control: Control, start: Start | None = None) -> Recording:
        for attempt in range(1, self.request.attempts + 1):
            self.guard.check(self.worker.name)
            bound, seconds = self.bound(), self._fitted()
            text = "recording" if attempt == 1 else f"no events yet; recording again ({attempt})"
            if recording := self._when_free(seconds, control, text, start if attempt == 1 else None, State.RECORDING):
                return self._shortened(recording, bound)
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
        folder = self._spool.new_folder(self._intent(seconds, state))
        window = Window(
            seconds=seconds,
            run=self.request.run,
            host=self.host,
            levels=self.request.levels,
            destination=folder,
            folder=folder.worker_root,
            timeout=self.request.collect_timeout,
            start_at=start.at if start and start.is_told else None,
            max_pause=self.request.pause_limit,
            room=round(self.guard.left()) if self.guard.room else None,
            take_over=self.request.take_over,
            report=control.report if state is State.RECORDING else lambda text: None,
        )
        recording, steering, timed_out = None, None, False
        try:
            control.sleep(start.at - time.time() if start and not start.is_told else 0)
            control.raise_if_cancelled()
            control.report(text, seconds)
            self.way.watch.forget(before=time.monotonic())
            self.guard.begin_window()
            despite = self.request.despite_rejections
            steering = Steering(self.way, window, folder, self.guard, every=self._watch_every, despite=despite)
            recording = self._checked(steering.until_collected(control), folder, steering)
            if steering.gave_back and not recording:
                message = f"{self.worker.name} began to reject calls, so the window ended before it held any events"
                raise out_of_threads(message, self.worker.kind, refused=False)
        except CaptureError as error:
            timed_out = error.code is Code.TIMED_OUT
            raise
        finally:
            if steering:
                self.guard.end_window(steering.begins)
            if (steering and steering.left_collecting) or (timed_out and self._spool.required):
                folder.discard()  # In a folder with no intent, what the worker writes late would be shipped as a run.
                folder.leave()
            elif recording is None:
                folder.remove()
        return recording

    def keep(self, recording: Recording, labels: Mapping[str, str]) -> Recording:
        """Settle on this recording, so that a restart would finish it as it is now."""
        about, warnings, memory = recording.folder.intent.about, recording.warnings, self.guard.use()
        if recording.server:
            about = replace(about, capture=about.capture | recording.server.for_receipt())
        if recording.page:
            try:
                about = replace(about, capture=about.capture | recording.page.change().for_receipt())
            except (OSError, ValueError) as error:
                if self.request.metrics_url:  # A sidecar tries unasked, and many servers have no such page.
                    url = self.way.metrics_url
                    warnings += (f"the run has no server metrics, as {url} could not be read: {error}",)
        is_long = self.request.window > limits.CAPTURE_WARNING_SECONDS
        if memory.seen == "nothing" and (self.guard.room or is_long):
            warnings += (self._notice or _only_an_estimate(memory.growth_bytes),)
        if recording.vitals and recording.vitals.series:
            with suppress(OSError):
                for host in recording.hosts:
                    recording.folder.save(host.host, vitals.SUFFIX, [recording.vitals.encode()])
        recording.folder.keep(replace(about, labels={**about.labels, **labels}))
        return replace(recording, warnings=warnings, page=None, memory=memory)

    def _fitted(self) -> float:
        bound = self.bound()
        return min(self.request.window, bound.seconds) if bound else self.request.window

    def _shortened(self, recording: Recording, bound: Bound | None) -> Recording:
        bound = recording.bound or bound
        if bound is None or bound.seconds >= self.request.window:
            return recording
        lengths = f"{format_time(recording.seconds)} of {format_time(self.request.window)}"
        warning = f"the window was shortened to {lengths}, since {bound.why} ({bound.more})"
        return replace(recording, warnings=(warning, *recording.warnings))

    def _warns_ahead(self, control: Control) -> bool:
        is_long = self.request.window > limits.CAPTURE_WARNING_SECONDS and not self.request.hunt
        return control.is_watched and is_long and self.way.watch.seen == "nothing"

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
            origin=f"{os.uname().nodename}:capture/{self._capture_id}#{self.host}",
            time=timestamp(time.time()),
            labels=request.run_labels,
            capture={"id": self._capture_id, "worker": self.worker.name} | request.for_receipt(seconds),
        )
        return Intent(
            id=self._capture_id,
            run=request.run,
            host=self.host,
            about=about,
            chrome_trace=request.chrome_trace,
            state=state,
        )

    def _checked(self, by_host: Mapping[str, Collected], folder: CaptureFolder, steering: Steering) -> Recording | None:
        hosts, collecting, written = [], 0, 0
        for host, collected in by_host.items():
            try:
                trace, notes, events = checked_trace(collected.files, _COUNTED_BYTES)
            except TraceError as error:
                if error.code is Code.NO_EVENTS:
                    continue
                cut = "use a shorter --duration: past 2 GiB, or on a full disk, a worker leaves an empty or cut file"
                message = f"{self.worker.name} gave a trace that cannot be used: {error.message}"
                raise CaptureError(error.code, message, cut if error.code in _CUT_CODES else error.fix) from error
            hosts.append(HostTrace(host, trace, collected.via, (*collected.warnings, *notes), collected.pause))
            collecting += self.worker.kind.growth(collected.files, events)
            written += sum(path.stat().st_size for path in collected.files.values())
        if not hosts:
            return None
        way, told = self.way, next(iter(by_host.values()))
        for reading in told.readings:
            way.watch.add(*reading)
        begins, ends = told.span or (steering.begins, steering.ends)
        seconds = max(round(ends - begins, 3), 0.001)
        self.guard.learn(begins, seconds, collecting, 0 if steering.session.wrote_nothing else written)
        return Recording(
            folder,
            tuple(hosts),
            seconds=seconds,
            bound=steering.bound,
            warnings=tuple(steering.warnings),
            page=steering.page,
            server=way.server and replace(way.server, throttling=way.watch.throttling(begins, ends)),
            vitals=way.watch.vitals(begins, ends, zero=told.traced_at or begins),
            gave_back=steering.gave_back,
        )


def _only_an_estimate(growth: float) -> str:
    return (
        f"the server's memory cannot be seen from here: that tracing takes about {format_size(growth)} of it is an "
        "estimate that can be far too low (to have it measured, use --pod or a sidecar, or capture on its machine)"
    )
