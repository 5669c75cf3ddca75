"""Steering a running capture from another thread or a signal handler, and seeing how far it is."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from profsync.errors import CaptureError, Code


@dataclass(frozen=True)
class Start:
    """When to begin, on the wall clock. The worker is asked then, or if it `is_told` the time, at once."""

    at: float
    is_told: bool = False


@dataclass(frozen=True)
class Phase:
    text: str
    seconds: float | None = None
    began: float = field(default_factory=time.monotonic)

    @property
    def share(self) -> float | None:
        return (time.monotonic() - self.began) / self.seconds if self.seconds else None


class Control:
    """A child obeys its parent too, and can be stopped or cancelled alone.

    It `is_watched` if someone sees its `notices`, each a host and a warning, in time to stop it.
    """

    def __init__(self, parent: Control | None = None, *, is_watched: bool = False) -> None:
        self.is_watched: bool = parent.is_watched if parent else is_watched
        self.notices: list[tuple[str, str]] = []
        self._parent = parent
        self._root: Control = parent._root if parent else self
        self._waiters: set[threading.Event] = set()
        self._stopping = False
        self._leave_by: float | None = None
        self.phase = Phase("connecting")
        self.worst_ms: float | None = None  # The slowest request that a hunt has seen so far.
        self.has_begun = False  # Until then, there is no trace to keep.

    @property
    def stopping(self) -> bool:
        """True once stopped or cancelled."""
        return self._stopping or bool(self._parent and self._parent.stopping)

    @property
    def leave_by(self) -> float | None:
        """Once cancelled, the monotonic time up to which to wait for a worker that is already writing."""
        times = (self._leave_by, self._parent.leave_by if self._parent else None)
        return min((when for when in times if when is not None), default=None)

    def is_cancelled(self) -> bool:
        return self.leave_by is not None

    def stop(self) -> None:
        """End early and keep the trace."""
        self._stopping = True
        for waiter in tuple(self._root._waiters):
            waiter.set()

    def cancel(self, *, linger: float = math.inf) -> None:
        """End now and keep nothing."""
        self._leave_by = min(time.monotonic() + linger, self._leave_by or math.inf)
        self.stop()

    def raise_if_cancelled(self) -> None:
        if self.is_cancelled():
            raise cancelled()

    def report(self, text: str, seconds: float | None = None) -> None:
        self._root.phase = Phase(text, seconds)

    def warn(self, host: str, text: str) -> None:
        self._root.notices.append((host, text))

    @contextmanager
    def alarm(self) -> Iterator[threading.Event]:
        """An event that is set at each stop or cancel. Clear it before looking at the state."""
        event = threading.Event()
        self._root._waiters.add(event)
        try:
            yield event
        finally:
            self._root._waiters.discard(event)

    def sleep(self, seconds: float) -> None:
        """Wait, unless or until stopped."""
        end = time.monotonic() + seconds
        with self.alarm() as alarm:
            while not self.stopping and (left := end - time.monotonic()) > 0:
                alarm.wait(left)
                alarm.clear()

    def wait_for(self, work: Future[Any], seconds: float) -> bool:
        """Wait for the work to end, unless or until cancelled. Return whether it has."""
        end = time.monotonic() + seconds
        with self.alarm() as alarm:
            work.add_done_callback(lambda _: alarm.set())
            while not (work.done() or self.is_cancelled()) and (left := end - time.monotonic()) > 0:
                alarm.wait(left)
                alarm.clear()
        return work.done()


def cancelled() -> CaptureError:
    return CaptureError(Code.CANCELLED, "the capture was cancelled, and nothing was kept", "capture again")
