"""Work that may hang, as any call to a mount or a network can.

docs/contribute/architecture.md has the map of threads.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")


def in_background(name: str, work: Callable[[], T]) -> Future[T]:
    """Do the work in a thread that the process does not wait for, so that its owner can give up on it."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future


class OneAtATime(Generic[T]):
    """Work that is tried again and again in the background. While a try runs, or hangs, no second one starts."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._began = -math.inf
        self._running: Future[T] | None = None
        self._ended: Future[T] | None = None

    def run(self, work: Callable[[], T], wait: float | None = 0) -> None:
        """Start a try unless one is running, and wait until it has ended or is `wait` seconds old.

        So a try that hangs holds up its first callers, and no later ones.
        """
        with self._lock:
            self._settle()
            if self._running is None:
                self._began, self._running = time.monotonic(), in_background(self._name, work)
            running = self._running
        futures.wait([running], None if wait is None else max(wait - self.age(), 0))

    def age(self) -> float:
        """The seconds since the latest try began."""
        return time.monotonic() - self._began

    def is_running(self) -> bool:
        with self._lock:
            self._settle()
            return self._running is not None

    def has_hung(self, seconds: float) -> bool:
        return self.is_running() and self.age() >= seconds

    def error(self) -> Exception | None:
        """What the last try that ended raised."""
        with self._lock:
            self._settle()
            error = self._ended.exception() if self._ended else None
        return error if isinstance(error, Exception) else None

    def take(self) -> Future[T] | None:
        """The last try that ended, for work whose result may be used only once."""
        with self._lock:
            self._settle()
            ended, self._ended = self._ended, None
        return ended

    def _settle(self) -> None:
        if self._running and self._running.done():
            self._running, self._ended = None, self._running
