"""Counts and recent errors of a long-running process, logged as they happen."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import Counter, deque
from dataclasses import dataclass

from profsync.errors import Code, Problem
from profsync.logdir.receipts import timestamp
from profsync.shipping.deliver import Delivery
from profsync.units import format_size

log = logging.getLogger(__name__)

_REPEAT_SECONDS = 60.0


@dataclass(frozen=True)
class RecentError:
    time: str
    code: Code
    message: str
    fix: str


class Journal:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._errors: deque[RecentError] = deque(maxlen=20)
        self._last_said: dict[str, float] = {}

    def count(self, what: str, amount: int = 1) -> None:
        with self._lock:
            self._counts[what] += amount

    def counts(self) -> Counter[str]:
        with self._lock:
            return self._counts.copy()

    def errors(self) -> tuple[RecentError, ...]:
        """Newest first."""
        with self._lock:
            return tuple(self._errors)

    def delivered(self, delivery: Delivery) -> None:
        run = delivery.run
        for warning in delivery.warnings:
            log.warning("%s", warning)
        if (placement := delivery.placement) and placement.written:
            size = sum(file.size for file in placement.written)
            self.count("shipped_files", len(placement.written))
            self.count("shipped_bytes", size)
            names = ", ".join(placement.host + file.suffix for file in placement.written)
            fields = {"run": run.label, "host": placement.host, "bytes": size}
            log.info("shipped %s to the run %s (%s)", names, run.label, format_size(size), extra={"fields": fields})

    def failed(self, path: str, problem: Problem) -> None:
        """A try at shipping has failed, through no fault of the files."""
        self.count("shipping_errors")
        self.error(problem, topic=problem.code.value)

    def bad_file(self, path: str, problem: Problem) -> None:
        self.count("bad_files")
        self.error(problem)

    def removed(self, path: str) -> None:
        log.debug("removed %s", path)

    def not_removed(self, problem: Problem) -> None:
        self.error(
            Problem(Code.IO_ERROR, problem.message, f"{problem.fix}. Until then, the spool grows"), topic="remove"
        )

    def dropped(self, path: str, size: int, reason: str) -> None:
        self.count("dropped_files")
        log.warning("dropped %s (%s): %s", path, format_size(size), reason)

    def error(self, problem: Problem, *, topic: str | None = None) -> None:
        """Record a failure. Of those with one `topic`, one a minute is kept, so that an outage cannot flood the log."""
        now = time.monotonic()
        with self._lock:
            if topic:
                if now - self._last_said.get(topic, -math.inf) < _REPEAT_SECONDS:
                    return
                self._last_said[topic] = now
            self._errors.appendleft(RecentError(timestamp(time.time()), problem.code, problem.message, problem.fix))
        log.error("%s; fix: %s", problem.message, problem.fix, extra={"fields": {"code": problem.code.value}})
