"""Shipping without end. One thread scans; others touch the logdir, so that a hung logdir never stops the scan."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from profsync.child import ChildRunner, default_memory_cap
from profsync.errors import Code, LogdirError, Problem, problem_of
from profsync.logdir.location import Location, open_logdir, open_store
from profsync.shipping.backlog import Backlog
from profsync.shipping.caps import Caps
from profsync.shipping.courier import Courier
from profsync.shipping.deliver import Policy
from profsync.shipping.journal import Journal
from profsync.shipping.lanes import Lanes
from profsync.shipping.scan import Bundle
from profsync.store.base import Entry
from profsync.store.changes import Changes

log = logging.getLogger(__name__)

_SCAN_SHARE = 0.002  # Of one core. A big spool is scanned less often.
_MEASURE_SHARE = 0.02  # The same for measuring a capped spool while it is being written to.
_LONGEST_INTERVAL = 60.0
_STALLED = 120.0
_GATHER = 0.01  # A burst of events makes one pass.


@dataclass(frozen=True)
class BacklogStatus:
    files: int
    bytes: int
    oldest_seconds: float
    set_aside: int


class Watcher:
    def __init__(
        self,
        courier: Courier,
        journal: Journal,
        *,
        interval: float,
        remove_shipped: bool,
        is_spool: bool = False,
        spool_cap: int | None = None,
    ) -> None:
        """Only from a serving pod's spool is anything dropped that the logdir does not have."""
        courier.source.leaves_jobs = is_spool
        self.courier = courier
        self.caps = Caps(courier, journal, spool_cap, bounds_bad_files=is_spool and bool(spool_cap or remove_shipped))
        self.last_scan = 0.0
        self._journal = journal
        self._interval = interval
        self._backlog = Backlog(whole_on_sight=courier.source.store.remote)
        self._changed = threading.Condition()
        self._wake = threading.Event()
        self._stopping = threading.Event()
        self._listener = courier.source.store.watch(self._wake)
        self._lanes = Lanes(courier, journal, self._backlog, self._changed, self._wake, remove_shipped=remove_shipped)
        self._surveyor: threading.Thread | None = None
        self._scanner = threading.Thread(target=self._scan_forever, name="scan", daemon=True)
        self._heartbeat = time.monotonic()
        self._next_scan = self._next_measure = 0.0
        self._spool_changed = False

    def start(self) -> None:
        self._lanes.start(self._stopping)
        self._scanner.start()

    def stop(self) -> None:
        self._stopping.set()
        self._wake.set()

    def is_scanning(self) -> bool:
        """Only the scan loop itself sets the heartbeat."""
        return self._scanner.is_alive() and time.monotonic() - self._heartbeat < _STALLED + self._interval

    def status(self) -> BacklogStatus:
        with self._changed:
            pending = self._backlog.pending()
            files = [entry for tracked in pending for entry in tracked.bundle.files.values()]
            oldest = max((time.time() - min(tracked.quiet_since.values()) for tracked in pending), default=0.0)
            return BacklogStatus(len(files), sum(e.size for e in files), oldest, len(self._backlog.set_aside()))

    def drain(self, deadline: float) -> bool:
        """Scan now, and wait until all that was found is shipped. `deadline` is on the monotonic clock."""
        asked = time.time()
        with self._changed:
            self._backlog.hurry()
            while self.last_scan < asked or self._backlog.pending():
                if self.last_scan < asked:
                    self._next_scan = 0.0
                    self._wake.set()
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                self._changed.wait(min(left, 0.5))
        return True

    def _scan_forever(self) -> None:
        while not self._stopping.is_set():
            self._wake.clear()
            try:
                self._pass()
            except Exception as error:
                self._journal.error(problem_of(error), topic="scan")
                self._stopping.wait(1)
            self._heartbeat = time.monotonic()
            with self._changed:
                chore = min(self._next_scan, self._next_measure if self._spool_changed else math.inf)
                pause = min(chore - time.monotonic(), self._backlog.next_due() - time.time())
            if self._wake.wait(max(pause, _GATHER)):
                time.sleep(_GATHER)
        if self._listener:
            self._listener.close()

    def _pass(self) -> None:
        source, now = self.courier.source, time.time()
        changes = self._listener.take() if self._listener else Changes()
        full = changes.overflowed or time.monotonic() >= self._next_scan
        if full:
            self._scan_everything()
        else:
            with self._changed:
                # What is due is looked at again first: not every file system reports a change.
                folders = {tracked.bundle.folder for tracked in self._backlog.due(now) if not source.store.remote}
            for tree in changes.trees:
                self._scan(tree)
            for folder in folders | {key.rpartition("/")[0] for key in changes.files}:
                try:
                    self._see(folder, source.rescan(folder))
                except LogdirError as error:
                    self._unreadable(folder, error)
        with self._changed:
            for key, activity in changes.files.items():
                if activity:
                    self._backlog.hear(key, activity)
            for tracked in self._backlog.due(now):
                self._lanes.put(tracked, self._backlog.start(tracked, now))
            if full:
                self.last_scan = now
            self._changed.notify_all()
        self._spool_changed |= bool(self.caps.limit and changes.files)
        if full or (self._spool_changed and time.monotonic() >= self._next_measure):
            began = time.thread_time()
            self._enforce_caps()
            self._spool_changed = False
            self._next_measure = time.monotonic() + (time.thread_time() - began) / _MEASURE_SHARE

    def _scan_everything(self) -> None:
        self._next_scan = time.monotonic() + self._interval
        self.survey()
        began = time.thread_time()
        if self._listener:
            self._listener.keep_listening()
        seen, whole = self._scan("")
        with self._changed:
            if whole:
                self._backlog.forget_all_but(seen, time.time())
        cost = min((time.thread_time() - began) / _SCAN_SHARE, _LONGEST_INTERVAL)
        self._next_scan = time.monotonic() + max(self._interval, cost if self.last_scan else 0.0)

    def survey(self) -> None:
        if self._surveyor is None or not self._surveyor.is_alive():
            self._surveyor = threading.Thread(target=self.courier.survey, name="survey", daemon=True)
            self._surveyor.start()
            self._surveyor.join(2)

    def _scan(self, tree: str) -> tuple[set[str], bool]:
        """Return the folders seen, and whether the tree's top could be read."""
        seen, failed = set(), set()

        def unreadable(folder: str, error: LogdirError) -> None:
            failed.add(folder)
            self._unreadable(folder, error)

        for folder, bundles in self.courier.source.scan(unreadable, tree):
            seen.add(folder)
            self._see(folder, bundles)
        return seen, tree not in failed

    def _see(self, folder: str, bundles: list[Bundle]) -> None:
        self._heartbeat = time.monotonic()
        with self._changed:
            self._backlog.see(folder, bundles, time.time())

    def _unreadable(self, folder: str, error: LogdirError) -> None:
        self._journal.error(Problem(Code.IO_ERROR, error.message, error.fix), topic="scan")

    def _enforce_caps(self) -> None:
        if self.courier.in_place:
            if self.caps.limit or self._lanes.remove_shipped:
                log.warning("the spool is the logdir itself, so nothing is removed from it; use profsync prune")
                self.caps.limit, self._lanes.remove_shipped = None, False
            return
        with self._changed:
            bad = self._backlog.set_aside()
        for folder in self.caps.enforce(bad, self._shipped_entries):
            self._see(folder, self.courier.source.rescan(folder))

    def _shipped_entries(self) -> set[Entry]:
        with self._changed:
            return self._backlog.shipped_entries()


@contextmanager
def watching(
    source: Location,
    logdir: Location,
    *,
    interval: float,
    max_json_bytes: int,
    remove_shipped: bool = False,
    chrome_trace: bool = False,
    grace: float = 20.0,
) -> Iterator[None]:
    """Ship in the background, and on the way out, drain for up to `grace` seconds."""
    child = ChildRunner(default_memory_cap())
    policy = Policy(chrome_trace=chrome_trace, child=child, max_json_bytes=max_json_bytes)
    courier = Courier(open_store(source, patient=True), open_logdir(logdir, patient=True), policy)
    watcher = Watcher(courier, Journal(), interval=interval, remove_shipped=remove_shipped)
    if remove_shipped:
        watcher.survey()
        courier.refuse_removal_in_place()
    log.info("watching %s, and shipping to %s", courier.source.store.location, courier.logdir.location)
    if courier.source.store.identity() is None:
        log.warning("%s does not exist yet; waiting for it", courier.source.store.location)
    watcher.start()
    try:
        yield
        watcher.drain(time.monotonic() + grace)
    finally:
        watcher.stop()
        child.close()
