"""The readings of a server through a capture. The guards and the run's vitals both come from here."""

from __future__ import annotations

import bisect
import logging
import math
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress

from profsync.threads import in_background
from profsync.vitals import Seen, Series, Vital, Vitals
from profsync.workers import speed
from profsync.workers.server import Throttling

log = logging.getLogger(__name__)

CLOCK_AHEAD = "clock_ahead"  # A reading of how far the server's wall clock is ahead of time.monotonic(), in seconds.

_CLOSING_SECONDS = 1.5

Point = tuple[float, float]  # A time on this machine's monotonic clock, and a value.
Reading = tuple[float, Mapping[str, float]]
Sensor = Callable[[threading.Event], Iterator[Reading]]  # It yields until the event is set.


class Watch:
    """Each sensor has a thread, so that a page or an exec that hangs cannot hold up the reading of memory."""

    def __init__(self, *sensors: Sensor) -> None:
        self._points: dict[str, list[Point]] = defaultdict(list)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._begun: list[threading.Event] = []
        self._lasting = [self.follow(sensor, self._closed) for sensor in sensors]

    @property
    def seen(self) -> Seen:
        if self.latest(Vital.RESIDENT):
            return "process"
        return "node" if self.latest(Vital.NODE_MEMORY) else "nothing"

    def follow(self, sensor: Sensor, until: threading.Event) -> Future[None]:
        begun = threading.Event()
        if until is self._closed:
            self._begun.append(begun)

        def read() -> None:
            try:
                for at, values in sensor(until):
                    self.add(at, values)
                    begun.set()
            except Exception as error:  # No reading is worth a capture.
                log.debug("a sensor has stopped: %r", error)
            finally:
                begun.set()

        return in_background("watch", read)

    def wait_until_begun(self, seconds: float) -> None:
        """Wait for each lasting sensor's first reading, or its end."""
        deadline = time.monotonic() + seconds
        while self._begun:
            self._begun.pop().wait(deadline - time.monotonic())

    def add(self, at: float, values: Mapping[str, float]) -> None:
        with self._lock:
            for name, value in values.items():
                points = self._points[name]
                points.append((max(at, points[-1][0]) if points else at, value))

    def latest(self, name: str) -> Point | None:
        with self._lock:
            return self._points[name][-1] if self._points[name] else None

    def around(self, name: str, begins: float, ends: float = math.inf) -> list[Point]:
        """The points between two times, and the nearest beyond each."""
        with self._lock:
            points = self._points[name]
            first = max(bisect.bisect_left(points, (begins,)) - 1, 0)
            return points[first : bisect.bisect_left(points, (ends,)) + 1]

    def rate(self, name: str, begins: float, ends: float = math.inf) -> float | None:
        """The rise a second."""
        with suppress(IndexError, ZeroDivisionError):
            points = self.around(name, begins, ends)
            return (points[-1][1] - points[0][1]) / (points[-1][0] - points[0][0])
        return None

    def forget(self, before: float) -> None:
        with self._lock:
            for points in self._points.values():
                del points[: max(bisect.bisect_left(points, (before,)) - 1, 0)]

    def vitals(self, begins: float, ends: float, *, zero: float) -> Vitals:
        """`zero` is when the trace began. Memory is kept up to now, since collecting the trace takes some too."""
        with self._lock:
            names = [name for name in self._points if name != CLOCK_AHEAD]
        series = {}
        for name in names:
            points = self.around(name, begins, math.inf if name in (Vital.RESIDENT, Vital.NODE_MEMORY) else ends)
            if points and points[-1][0] >= begins:
                at_ms = tuple(round((at - zero) * 1000, 1) for at, _ in points)
                series[str(name)] = Series(at_ms, tuple(round(value, 3) for _, value in points))
        clock = self.latest(CLOCK_AHEAD)
        ahead = clock[1] if clock else time.time() - time.monotonic()
        ran_loop = Vital.LOOP in series
        return Vitals(
            start_ns=round((zero + ahead) * 1e9),
            seconds=round(ends - begins, 3),
            seen=self.seen,
            on_server_clock=clock is not None,
            processor=speed.processor() if ran_loop else None,
            python=sys.version if ran_loop else None,
            series=series,
        )

    def throttling(self, begins: float, ends: float) -> Throttling | None:
        """The count ends before the window does, since collecting the trace takes CPU too."""
        periods, throttled, lost = (
            [point for point in self.around(name, begins, ends) if begins <= point[0] <= ends]
            for name in (Vital.PERIODS, Vital.THROTTLED_PERIODS, Vital.THROTTLED)
        )
        if not (periods and throttled and lost) or periods[-1][1] == periods[0][1]:
            return None
        return Throttling(
            seconds=round(periods[-1][0] - periods[0][0], 2),
            periods=round(periods[-1][1] - periods[0][1]),
            throttled_periods=round(throttled[-1][1] - throttled[0][1]),
            throttled_ms=round(lost[-1][1] - lost[0][1], 1),
        )

    def close(self) -> None:
        self._closed.set()
        wait(self._lasting, _CLOSING_SECONDS)
