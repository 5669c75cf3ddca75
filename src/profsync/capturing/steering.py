"""Following one window to its end: a stop or a cancel, the server's threads, and its metrics page."""

from __future__ import annotations

import math
import threading
import time
from concurrent.futures import wait

from profsync.capturing.control import Control, cancelled
from profsync.spool.captures import CaptureFolder, State
from profsync.threads import in_background
from profsync.units import format_time
from profsync.workers import metrics
from profsync.workers.base import MORE_THREADS, Collected, Session, Window, out_of_threads

WATCH_EVERY = 0.05

_EDGE = 0.05  # So close to the window's end, the worker may already be collecting.
_UNWATCHED = 0.3  # A window is left alone for this long, so that there is something to keep.
_LATEST_WRITE = 120.0
_LAST_PAGE_SECONDS = 0.25


class PageReadings:
    """The metrics page at each edge of a window. A thread reads it, which is abandoned if the page is late."""

    def __init__(self, url: str, begins: float) -> None:
        self._url = url
        self._ended = threading.Event()
        self._patience = 0.0
        self._pages = in_background("metrics", lambda: self._read(begins))

    def end(self) -> None:
        self._ended.set()

    def change(self) -> metrics.ServerMetrics:
        """Raises OSError or ValueError. Only a page that has answered once is waited for, and only briefly."""
        if not wait([self._pages], self._patience).done:
            raise TimeoutError("it did not answer in time")
        return metrics.metrics_between(*self._pages.result())

    def _read(self, begins: float) -> tuple[str, str, float]:
        self._ended.wait(begins - time.monotonic())
        asked = time.monotonic()
        before, first = metrics.fetch_page(self._url), time.monotonic()
        if self._ended.is_set():  # Or the window would seem to have had no requests.
            raise TimeoutError("it did not answer before the window's end")
        self._patience = max(_LAST_PAGE_SECONDS, 2 * (first - asked))
        self._ended.wait()
        return before, metrics.fetch_page(self._url), time.monotonic() - first


class Steering:
    """Follows one session, and passes on a stop or a cancel. A cancel that gave up on the worker `left_collecting`.

    With `watch_every`, it asks that often whether the server is rejecting calls, and if so ends the window.
    """

    def __init__(
        self,
        session: Session,
        window: Window,
        folder: CaptureFolder,
        metrics_url: str | None,
        watch_every: float | None,
    ) -> None:
        self._begins = begins = time.monotonic() + max((window.start_at or 0) - time.time(), 0)
        self.readings = PageReadings(metrics_url, begins) if metrics_url else None
        self.warnings: list[str] = []
        self.left_collecting = False
        self._session = session
        self._window = window
        self._folder = folder
        self._ends = begins + window.seconds
        self._asked_to_stop = False
        self._watch_every = watch_every
        self.gave_back = False

    @property
    def seconds(self) -> float:
        """How long it really recorded."""
        return max(round(self._ends - self._begins, 3), 0.001)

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
        elif tracing and self._watch_every:
            if now >= self._begins + _UNWATCHED and self._session.is_rejecting():
                self._give_back()
                return now
            return min(max(now + self._watch_every, self._begins + _UNWATCHED), self._ends - _EDGE)
        if now < self._ends:
            return self._ends - _EDGE if tracing else self._ends
        if self.readings:
            self.readings.end()
        if self._folder.state is State.RECORDING:
            control.report("the worker is collecting")
        return now + 60

    def _give_back(self) -> None:
        if not self._session.stop():
            self._session.cancel()
            message = "began to reject calls, and could not end the window early, so it was cancelled"
            raise out_of_threads(f"{self._window.host} {message}", refused=False)
        self.gave_back, self._ends = True, time.monotonic()
        self.warnings.append(
            f"the server ran out of gRPC threads and was rejecting calls, so the window ended after "
            f"{format_time(self.seconds)} of {format_time(self._window.seconds)} "
            f"({MORE_THREADS}; or give --despite-rejections)"
        )

    def _stop(self, control: Control, now: float) -> None:
        self._asked_to_stop = True
        if self._session.stop():
            self.warnings.append(f"ended early, {format_time(self._ends - now)} before the window's end")
            self._ends = now
        else:
            self.warnings.append("this worker cannot end a window early, so all of it was recorded")
            control.report("this worker cannot stop early; waiting", self._ends - now)
