"""The threads that take a watcher's bundles through their steps: ship, derive, remove, report."""

from __future__ import annotations

import math
import queue
import threading
import time

from profsync.errors import Code, ProfsyncError, problem_of
from profsync.shipping.backlog import Backlog, Step, Tracked, backoff
from profsync.shipping.check import LONGEST_QUIET
from profsync.shipping.courier import Courier
from profsync.shipping.deliver import CONTENT_CODES
from profsync.shipping.journal import Journal
from profsync.shipping.scan import Bundle

_SHIP_THREADS = 3  # So that a huge file holds up no small one.
_PATIENCE = 10.0  # A cut-short file that has stood still for this long is reported.

_Lane = queue.SimpleQueue[tuple[Tracked, Step, Bundle]]


class Lanes:
    """`changed` guards the backlog, and `wake` tells the scan that a bundle has a next step."""

    def __init__(
        self,
        courier: Courier,
        journal: Journal,
        backlog: Backlog,
        changed: threading.Condition,
        wake: threading.Event,
        *,
        remove_shipped: bool,
    ) -> None:
        self.remove_shipped = remove_shipped
        self._courier = courier
        self._journal = journal
        self._backlog = backlog
        self._changed = changed
        self._wake = wake
        self._shipping, self._deriving = _Lane(), _Lane()

    def start(self, stopping: threading.Event) -> None:
        for lane in (*[self._shipping] * _SHIP_THREADS, self._deriving):
            threading.Thread(target=self._work_forever, args=(lane, stopping), name="ship", daemon=True).start()

    def put(self, tracked: Tracked, bundle: Bundle) -> None:
        assert tracked.step
        (self._deriving if tracked.step == "derive" else self._shipping).put((tracked, tracked.step, bundle))

    def _work_forever(self, lane: _Lane, stopping: threading.Event) -> None:
        for tracked, step, bundle in iter(lane.get, None):
            if stopping.is_set():
                return
            following: Step | None
            try:
                following, not_before = self._work(tracked, step, bundle)
                tracked.failures = 0
            except Exception as error:
                problem = problem_of(error)
                tracked.failures += 1
                if problem.code not in (Code.TRUNCATED, Code.DRAINING):
                    self._journal.count("shipping_errors")
                    self._journal.error(problem, topic=problem.code.value)
                # On the second, so that a long backlog is retried in few passes.
                following, not_before = step, math.ceil(time.time() + backoff(tracked.failures))
            with self._changed:
                self._backlog.finish(tracked, bundle, following, not_before)
                self._changed.notify_all()
            self._wake.set()

    def _work(self, tracked: Tracked, step: Step, bundle: Bundle) -> tuple[Step | None, float]:
        """Do one step. Return the next one, and the earliest time for it."""
        if step == "report":
            for problem in list(tracked.rejected.values()):
                self._journal.count("bad_files")
                self._journal.error(problem)
            return None, 0.0

        delivery = self._courier.ship(bundle, derive=step == "derive", before_removal=step == "remove")
        self._journal.delivered(bundle.run, delivery)
        if delivery.held and (verdict := tracked.rejected.get(delivery.held)):
            delivery.rejected[delivery.held] = verdict  # Deriving has refused it already.
        elif delivery.held or (step == "ship" and delivery.underived):
            return "derive", 0.0
        for problem in delivery.rejected.values():
            if problem.code not in CONTENT_CODES:  # It may yet become readable, without changing.
                raise ProfsyncError(problem.code, problem.message, problem.fix)
        if delivery.derive_error:
            self._journal.count("bad_files")
            self._journal.error(delivery.derive_error)
        with self._changed:
            current = tracked.bundle.files
            tracked.rejected = {s: p for s, p in delivery.rejected.items() if current.get(s) == bundle.files[s]}
            # Longer than settling takes, since a writer that has only paused would lose its file.
            cut_short = any(problem.code is Code.TRUNCATED for problem in delivery.rejected.values())
            paused = cut_short or "writing" in tracked.activity.values()
            still = tracked.last_change + (_PATIENCE if paused else LONGEST_QUIET)

        if step == "remove":
            if warning := self._courier.remove(bundle, delivery).warning:
                self._journal.not_removed(warning)
        elif self.remove_shipped:
            return "remove", still
        return ("report", still) if delivery.rejected else (None, 0.0)
