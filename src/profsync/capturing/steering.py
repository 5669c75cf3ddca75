"""Following one window to its end: a stop or a cancel, the server's memory and threads, and its metrics page."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterator
from concurrent.futures import wait

from profsync.capturing.control import Control, cancelled
from profsync.capturing.memory import MemoryGuard
from profsync.errors import CaptureError, Code
from profsync.spool.captures import CaptureFolder, State
from profsync.threads import in_background
from profsync.units import format_time
from profsync.vitals import Vital
from profsync.workers.base import Bound, Collected, Window, out_of_threads
from profsync.workers.metrics import Dialect, ServerMetrics, fetch_page
from profsync.workers.watch import Reading, Watch
from profsync.workers.way import Way

WATCH_EVERY = 0.05

_EDGE = 0.05  # So close to the window's end, the worker may already be collecting.
_UNWATCHED = 0.3  # A window gets no empty call for this long, so that there is something to keep.
_LATEST_WRITE = 120.0
_LAST_PAGE_SECONDS = 0.25


class PageReadings:
    """The metrics page through a window. A thread reads it, which is abandoned if the page is late."""

    def __init__(self, url: str, dialect: Dialect, watch: Watch, begins: float, ended: threading.Event) -> None:
        self._url = url
        self._dialect = dialect
        self._watch = watch
        self._ended = ended
        self._patience = 0.0
        self._pages: list[tuple[float, str]] = []  # The first, and the latest.
        self._reading = in_background("metrics", lambda: self._read(begins))

    def change(self) -> ServerMetrics:
        """Raises OSError or ValueError. Only a page that has answered once is waited for, and only briefly."""
        if len(self._pages) < 2 and wait([self._reading], self._patience).done:
            self._reading.result()
        if len(self._pages) < 2:
            raise TimeoutError("it did not answer in time")
        (first_at, first), (last_at, last) = self._pages
        return self._dialect.between(first, last, last_at - first_at)

    def _read(self, begins: float) -> None:
        self._ended.wait(begins - time.monotonic())
        asked, first = time.monotonic(), self._fetch()
        if self._ended.is_set():  # Or the window would seem to have had no requests.
            raise TimeoutError("it did not answer before the window's end")
        self._pages, self._patience = [first], max(_LAST_PAGE_SECONDS, 2 * (first[0] - asked))
        while not self._ended.wait(self._dialect.every):
            latest = self._fetch()
            if not self._ended.is_set():  # Or it may hold the pause that ends the window.
                self._pages = [first, latest]
        if len(self._pages) < 2:
            self._pages = [first, self._fetch()]

    def _fetch(self) -> tuple[float, str]:
        page = fetch_page(self._url)
        self._dialect.check(page)
        if not self._ended.is_set():
            self._watch.add(time.monotonic(), self._dialect.gauges(page))
        return time.monotonic(), page


class Steering:
    """Starts one window, passes on a stop or a cancel, and ends it early if it would harm the server.

    It `gave_back` its thread if the server was rejecting calls, and has a `bound` if memory ran short. A cancel that
    gave up on the worker `left_collecting`.
    """

    def __init__(
        self, way: Way, window: Window, folder: CaptureFolder, guard: MemoryGuard, *, every: float, despite: bool
    ) -> None:
        self.begins = time.monotonic() + max((window.start_at or 0) - time.time(), 0)
        sets_own_times = way.worker.kind.sets_own_times
        self.ends = math.inf if sets_own_times else self.begins + window.seconds
        self.warnings: list[str] = []
        self.bound: Bound | None = None
        self.gave_back = self.left_collecting = False
        self._way = way
        self._window = window
        self._folder = folder
        self._guard = guard
        self._every = every
        self._despite_rejections = despite
        self._asked_to_stop = False
        self._over = threading.Event()
        if sets_own_times:
            folder.expect_files(window.seconds + _LATEST_WRITE)
        self.session = way.start(window)
        self.page: PageReadings | None = None
        if way.metrics_url and (dialect := way.worker.kind.metrics) and not sets_own_times:
            self.page = PageReadings(way.metrics_url, dialect, way.watch, self.begins, self._over)
        way.watch.follow(self._empty_calls, self._over)

    @property
    def seconds(self) -> float:
        """How long it really recorded."""
        return max(round(self.ends - self.begins, 3), 0.001)

    def until_collected(self, control: Control) -> dict[str, Collected]:
        ended = threading.Event()
        with control.alarm() as alarm:
            self.session.on_end(ended.set)
            self.session.on_end(alarm.set)
            try:
                while not ended.is_set():
                    alarm.wait(min(self._look(control), control.leave_by or math.inf) - time.monotonic())
                    alarm.clear()
            finally:
                self._over.set()
        control.raise_if_cancelled()
        return self.session.wait()

    def _empty_calls(self, until: threading.Event) -> Iterator[Reading]:
        pause = self.begins + _UNWATCHED - time.monotonic()
        while not until.wait(pause):
            asked, rejected = time.monotonic(), self._way.worker.is_rejecting()
            if rejected is None:
                return
            yield asked, {Vital.EMPTY_CALL: (time.monotonic() - asked) * 1000, Vital.REJECTED: rejected}
            pause = self._every

    def _look(self, control: Control) -> float:
        """Do what is due, and return when to look again."""
        now, leave_by = time.monotonic(), control.leave_by
        tracing = now < self.ends - _EDGE
        if not tracing and not self._folder.intent.late_until:
            self._folder.expect_files(max(self._window.timeout, _LATEST_WRITE))
        if leave_by is not None:
            self._folder.discard()
            # A worker that is collecting writes its files whatever happens, so wait and then remove them.
            if tracing or now >= leave_by:
                self.left_collecting = not tracing
                self.session.cancel()
                raise cancelled()
        elif tracing:
            return self._guard_window(control, now)
        if now < self.ends:
            return self.ends
        self._over.set()
        if self._folder.state is State.RECORDING:
            control.report("the worker is collecting")
        return now + 60

    def _guard_window(self, control: Control, now: float) -> float:
        out_of_room_at = self._guard.ends_by(self.begins)
        if control.stopping and not self._asked_to_stop:
            self._stop(control, now)
        elif now >= out_of_room_at:
            self._spare_memory()
        elif self._is_rejecting():
            self._give_back()
        else:
            return min(now + self._every, out_of_room_at, self.ends - _EDGE)
        return now

    def _is_rejecting(self) -> bool:
        calls = self._way.watch.around(Vital.REJECTED, max(self.begins, time.monotonic() - 1))
        return not self._despite_rejections and any(rejected for at, rejected in calls if at >= self.begins)

    def _end_or_cancel(self) -> bool:
        """Return whether the window is kept. A cancel frees the worker too."""
        self._over.set()
        if kept := self.session.stop():
            self.ends = max(time.monotonic(), self.begins)
        else:
            self.session.cancel()
        return kept

    def _spare_memory(self) -> None:
        self.bound = self._guard.out_of_room(time.monotonic() - self.begins)
        if not self._end_or_cancel():
            message = f"{self._window.host} could not end the window early, so it was cancelled: {self.bound.why}"
            fix = f"use --duration {self.bound.seconds * 500:.0f}ms or less; or {self.bound.more}"
            raise CaptureError(Code.LIMIT_EXCEEDED, message, fix)

    def _give_back(self) -> None:
        kind = self._way.worker.kind
        if not self._end_or_cancel():
            message = "began to reject calls, and could not end the window early, so it was cancelled"
            raise out_of_threads(f"{self._window.host} {message}", kind, refused=False)
        self.gave_back = True
        self.warnings.append(
            f"the server ran out of threads and was rejecting calls, so the window ended after "
            f"{format_time(self.seconds)} of {format_time(self._window.seconds)} "
            f"({kind.more_threads}; or give --despite-rejections)"
        )

    def _stop(self, control: Control, now: float) -> None:
        self._asked_to_stop = True
        if self.session.stop():
            left = max(self.begins + self._window.seconds - now, 0)
            self.warnings.append(f"ended early, {format_time(left)} before the window's end")
            self.ends = max(now, self.begins)
        else:
            self.warnings.append("this worker cannot end a window early, so all of it was recorded")
            control.report("this worker cannot stop early; waiting", self.ends - now)
