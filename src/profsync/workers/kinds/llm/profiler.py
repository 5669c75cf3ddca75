"""Starting and stopping a server's profiler, so that no stop is a second one and none ends someone else's window."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from profsync.errors import CaptureError, Code
from profsync.vitals import Vital
from profsync.workers.kinds.llm.engine import PAGE, START, STOP, TAKE_OVER, Engine, busy
from profsync.workers.kinds.llm.metrics import BORN, STARTS, STOPS
from profsync.workers.kinds.llm.note import Entry, Note, Tally

Figures = Mapping[str, float]

_FIRST_WAIT, _LONGEST_WAIT = 0.02, 0.25  # Between readings that wait for a step.
_RETRIES = 8


def is_working(before: Figures, after: Figures) -> bool:
    return _has_stepped(before, after) or after.get(Vital.RUNNING, 0) > 0


def _has_stepped(before: Figures, after: Figures) -> bool:
    return after.get(Vital.STEPS, 0) > before.get(Vital.STEPS, 0)


class Profiler:
    """The server's counts of starts and stops say whose window is open. `timeout` is for any call to its engine."""

    def __init__(self, engine: Engine, timeout: float) -> None:
        self._engine = engine
        self._connection = engine.connection
        self._name = engine.endpoint.name
        self._timeout = timeout
        self._note = Note(engine.endpoint)
        self._entry: Entry | None = None
        self._before: Figures = {}
        self.latest: Figures = {}
        self.has_started = False

    @contextmanager
    def claimed(self, patience: float) -> Iterator[None]:
        """Keep this machine's other captures away, and know what the last of them left."""
        if not self._note.lock(patience):
            raise CaptureError(Code.BUSY, f"another capture of {self._name} is running", "try again when it has ended")
        try:
            self._entry = self._note.read()
            yield
        finally:
            self._note.unlock()

    @property
    def is_open(self) -> bool:
        return bool(self._entry and self._entry.is_open)

    def read(self) -> Figures:
        """Empty if the server has no metrics."""
        reply = self._connection.get(self._engine.page, self._timeout)
        if reply.status >= 500:
            raise self._connection.refusal(reply, PAGE)
        figures = self._engine.metrics.figures(reply.text())
        is_same = self.latest.get(BORN) == figures.get(BORN) and not _has_stepped(figures, self.latest)
        if self.latest and not is_same:
            raise CaptureError(
                Code.WORKER_FAILED,
                f"{self._name} has restarted, or its address leads to several servers",
                "see its log; behind a load balancer, give one server's own address, or use --pod",
            )
        self._before, self.latest = self.latest, figures
        return figures

    def finish(self) -> float | None:
        """Close the window that a dead process left open. Return how long that took, if there was one."""
        if not self.is_open:
            return None
        try:
            return self.stop()
        except CaptureError as error:
            if error.code is not Code.BUSY:  # Else it has ended in some other way.
                raise
        return None

    def take_over(self) -> None:
        """End whatever window is open, whoever opened it."""
        if self._engine.dies_of_second_stop:
            self._connection.post(START, timeout=self._timeout).text()  # Now one is open for sure.
        self._connection.post(STOP, timeout=self._timeout).text()
        self._closed(_tally(self.read()))

    def start(self, body: Mapping[str, Any]) -> None:
        tally, closed = _tally(self.read()), self._entry and self._entry.tally
        known_surplus = closed.starts - closed.stops if closed and tally and closed.born == tally.born else 0
        if self._engine.open_windows(self.latest) > known_surplus:
            raise busy(self._name)
        self._connection.open()
        earlier = self._entry
        self._write(Entry(True, tally and replace(tally, starts=tally.starts + 1)))
        reply = self._connection.post(START, body, self._timeout)
        if reply.status != 200:
            if reply.status < 502:  # Behind a proxy that gave up, it may have started all the same.
                self._write(earlier)
            raise self._engine.refusal(reply)
        self.has_started = True
        reply.text()

    def stop(self) -> float:
        """Read the page one last time, close the window if it is still profsync's, and return how long that took."""
        assert self._entry
        tally = self._entry.tally
        if tally:
            self._raise_unless_own(tally)
        self._connection.open()
        # Before it is sent: if this process dies now, no other may send it again.
        self._closed(tally and replace(tally, stops=tally.stops + 1))
        sent = time.monotonic()
        reply = self._connection.post(STOP, timeout=self._timeout)
        if reply.status not in (200, 500):  # SGLang answers 500 if its step limit came first. The files will tell.
            raise self._connection.refusal(reply, STOP)
        with suppress(CaptureError):
            reply.text()
        return time.monotonic() - sent

    def _raise_unless_own(self, own: Tally) -> None:
        """A stop is counted only once it has ended, and the engine stands still until then. So wait for a step."""
        deadline, pause = time.monotonic() + self._timeout, _FIRST_WAIT
        self._read_insisting()
        while self._may_be_stopping() and _tally(self.latest) == own:
            if time.monotonic() > deadline:
                message = f"{self._name} has stopped making steps, so its profiler was left running"
                raise CaptureError(Code.TIMED_OUT, message, "see its log; the next capture will stop the profiler")
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_WAIT)
            self._read_insisting()
        found = _tally(self.latest)
        if found != own:
            self._write(None)
            message = f"someone else ended the window on {self._name}, so profsync sent no stop"
            if found and found.starts > own.starts:
                message = f"someone else joined the window on {self._name}, so profsync left it tracing for them"
            raise CaptureError(Code.BUSY, message, TAKE_OVER)

    def _read_insisting(self) -> None:
        """No stop is safe without a reading, so one failed page must not leave the server tracing."""
        for _ in range(_RETRIES):
            try:
                self.read()
            except CaptureError as error:
                if error.code is not Code.UNREACHABLE:
                    raise
                time.sleep(_LONGEST_WAIT)
            else:
                return
        self.read()

    def _may_be_stopping(self) -> bool:
        is_stepping = bool(self._before) and _has_stepped(self._before, self.latest)
        return self._engine.dies_of_second_stop and self.latest.get(Vital.RUNNING, 0) > 0 and not is_stepping

    def _closed(self, tally: Tally | None) -> None:
        looks_open = tally and self._engine.open_windows({STARTS: tally.starts, STOPS: tally.stops}) > 0
        self._write(Entry(False, tally) if looks_open else None)

    def _write(self, entry: Entry | None) -> None:
        self._entry = entry
        self._note.write(entry)


def _tally(figures: Figures) -> Tally | None:
    return Tally(figures.get(BORN), round(figures[STARTS]), round(figures[STOPS])) if figures else None
