"""The one shipping loop. One thread scans, and others touch the logdir, so that a hung logdir never stops the scan."""

from __future__ import annotations

import logging
import math
import threading
import time
from dataclasses import dataclass, replace

from profsync.errors import Code, LogdirError, Problem, UsageError, problem_of
from profsync.logdir.hostfiles import HostFiles
from profsync.logdir.layout import Run
from profsync.logdir.publish import Writing, write_together
from profsync.shipping.deliver import Delivery
from profsync.shipping.derive import Formats, was_cancelled
from profsync.shipping.journal import Journal
from profsync.shipping.queue import Handover, Queue, Step, Task
from profsync.shipping.steps import Steps
from profsync.spool.cap import SpoolCap
from profsync.spool.scan import FoundHost, Source
from profsync.store.base import Entry, Store
from profsync.threads import OneAtATime

log = logging.getLogger(__name__)

_THREADS = 4  # They overlap each other's waits, and a huge file holds up no small one.
_BATCH = 48  # Small hosts whose writes are synced together. Each holds a file open.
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


class Shipper:
    """Only from a serving pod's spool (`is_spool`) is anything dropped that the logdir does not have."""

    def __init__(
        self,
        source: Store,
        logdir: Store,
        formats: Formats,
        journal: Journal,
        *,
        remove_shipped: bool = False,
        dry_run: bool = False,
        is_spool: bool = False,
        spool_cap: int | None = None,
    ) -> None:
        self.logdir = logdir
        self.last_scan = 0.0  # On the wall clock, and only for show.
        self.source = Source(source, logdir, adopting=is_spool)
        self.cap = SpoolCap(self.source, spool_cap)
        self._formats = formats
        self._journal = journal
        self._steps = Steps(self.source, logdir, formats, journal, remove_shipped=remove_shipped, dry_run=dry_run)
        self._is_bounded = is_spool and bool(spool_cap or remove_shipped)
        self._queue = Queue(whole_on_sight=source.remote)
        self._changed = threading.Condition()  # Guards the queue.
        self._wake = threading.Event()
        self._stopping = False
        self._scanner: threading.Thread | None = None
        self._surveys = OneAtATime[None]("survey")
        self._interval = 0.0
        self._heartbeat = time.monotonic()
        self._scan_began = self._next_scan = -math.inf

    def run_until_empty(self) -> None:
        """Ship what one scan finds. A failure is final, since the caller is waiting."""
        self._steps.must_end = True
        self._queue = Queue(whole_on_sight=self.source.store.remote, first_step="compare")
        self._scan("")
        self._queue.close()
        threads = self._start_shipping()
        try:
            while True:
                self._wake.clear()
                self._look_again(set())
                with self._changed:
                    if not self._queue.unfinished:
                        return
                self._sleep(time.monotonic() + 1)
        finally:
            self.stop()
            for thread in threads:
                thread.join()

    def start(self, scan_every: float) -> None:
        """Ship until stopped. The threads are then abandoned, since any of them can be stuck on a hung mount."""
        self._interval = scan_every
        self._start_shipping()
        self._scanner = threading.Thread(target=self._scan_forever, name="scan", daemon=True)
        self._scanner.start()

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        self._wake.set()

    def survey(self, timeout: float | None = 2.0) -> None:
        """Learn how the logdir lies to the source, as far as the logdir answers in time."""
        self._surveys.run(self.source.survey, timeout)

    def refuse_removal_in_place(self) -> None:
        if self._steps.remove_shipped and self.source.is_in_place:
            raise UsageError(
                f"{self.source.store.location} is the logdir itself, so nothing may be removed from it",
                "leave out --remove-shipped; to remove old runs, use: profsync prune",
            )

    def submit(self, run: Run, files: HostFiles, *, chrome_trace: bool = False) -> Handover:
        handover = Handover(files, self.recall)
        formats = replace(self._formats, chrome_trace=chrome_trace or self._formats.chrome_trace)
        host = FoundHost("", files.host, run, {file.suffix: file.entry for file in files.files})
        with self._changed:
            shipment = self._queue.add(host, handover, time.monotonic())
            shipment.delivery = Delivery(self.logdir, run, files, formats, lambda: handover.cancelled)
            self._changed.notify_all()
        return handover

    def recall(self, handover: Handover) -> None:
        """End a cancelled handover at once if it has written nothing. Else have a thread take its files back."""
        with self._changed:
            shipment = next((shipment for shipment in self._queue.unfinished if shipment.handover is handover), None)
            if not (shipment and shipment.delivery and shipment.delivery.is_cancelled()):
                return
            if self._queue.is_taken(shipment):
                return
            if shipment.delivery.has_written:
                self._queue.restart(shipment)
                self._changed.notify_all()
                return
            self._queue.drop(shipment)
        handover.outcome.set_exception(was_cancelled())

    def is_scanning(self) -> bool:
        alive = self._scanner is not None and self._scanner.is_alive()
        return alive and time.monotonic() - self._heartbeat < _STALLED + self._interval

    def status(self) -> BacklogStatus:
        with self._changed:
            pending, now = self._queue.pending(), time.monotonic()
            sizes = [entry.size for shipment in pending for entry in shipment.host.files.values()]
            oldest = max((now - shipment.waiting_since for shipment in pending), default=0.0)
            return BacklogStatus(len(sizes), sum(sizes), round(oldest, 3), len(self._queue.set_aside()))

    def drain(self, deadline: float) -> bool:
        """Scan now, and wait until all that was found is shipped. `deadline` is on the monotonic clock."""
        asked = time.monotonic()
        with self._changed:
            self._queue.hurry()
            self._changed.notify_all()
            while self._scan_began < asked or self._queue.pending():
                if self._scan_began < asked:
                    self._next_scan = -math.inf
                    self._wake.set()
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                self._changed.wait(min(left, 0.5))
        return True

    # The scanning thread.

    def _scan_forever(self) -> None:
        listener, next_measure, has_grown = self.source.store.watch(self._wake), 0.0, False
        while not self._stopping:
            self._wake.clear()
            try:
                changes = listener.take() if listener else None
                is_full = time.monotonic() >= self._next_scan or bool(changes and changes.overflowed)
                if is_full:
                    if listener:
                        listener.keep_listening()
                    self._scan_everything()
                for tree in changes.trees if changes and not is_full else ():
                    self._scan(tree)
                events = changes.files if changes else {}
                self._look_again({key.rpartition("/")[0] for key in events})
                with self._changed:
                    for key in filter(events.get, events):
                        self._queue.hear(key, events[key] or "closed")
                    self._changed.notify_all()
                has_grown |= bool(self.cap.limit and events)
                if is_full or (has_grown and time.monotonic() >= next_measure):
                    began = time.thread_time()
                    self._enforce_cap()
                    next_measure, has_grown = time.monotonic() + (time.thread_time() - began) / _MEASURE_SHARE, False
            except Exception as error:
                self._journal.error(problem_of(error), topic="scan")
                time.sleep(1)
            self._heartbeat = time.monotonic()
            self._sleep(min(self._next_scan, next_measure if has_grown else math.inf))
        if listener:
            listener.close()

    def _sleep(self, until: float) -> None:
        with self._changed:
            pause = min(until, self._queue.next_due()) - time.monotonic()
        if self._wake.wait(max(pause, _GATHER)) and not self._steps.must_end:
            time.sleep(_GATHER)

    def _scan_everything(self) -> None:
        began, shown = time.monotonic(), time.time()
        self._next_scan = began + self._interval
        self.survey()
        cpu = time.thread_time()
        self._scan("")
        cost = min((time.thread_time() - cpu) / _SCAN_SHARE, _LONGEST_INTERVAL) if self.last_scan else 0.0
        self._next_scan = time.monotonic() + max(self._interval, cost)
        self._scan_began, self.last_scan = began, shown

    def _scan(self, tree: str) -> None:
        seen, failed = set(), set()

        def unreadable(folder: str, error: LogdirError) -> None:
            if self._steps.must_end and not folder:
                raise error
            failed.add(folder)
            self._unreadable(folder, error)

        for folder, hosts in self.source.scan(unreadable, tree):
            seen.add(folder)
            self._see(folder, hosts)
        if not tree and tree not in failed:
            with self._changed:
                self._queue.forget_all_but(seen, time.monotonic())

    def _look_again(self, folders: set[str]) -> None:
        """Look at these folders, and at those in which something is due."""
        with self._changed:
            folders = folders | self._queue.folders_due(time.monotonic())
        for folder in sorted(folders):
            try:
                self._see(folder, self.source.rescan(folder))
            except LogdirError as error:
                self._see(folder, [])
                self._unreadable(folder, error)
        with self._changed:
            self._changed.notify_all()

    def _see(self, folder: str, hosts: list[FoundHost]) -> None:
        with self._changed:
            self._heartbeat = time.monotonic()
            self._queue.see(folder, hosts, self._heartbeat)

    def _unreadable(self, folder: str, error: LogdirError) -> None:
        self._journal.failed(self.source.path_of(folder), Problem(Code.IO_ERROR, error.message, error.fix))

    def _enforce_cap(self) -> None:
        if self.source.is_in_place and (self.cap.limit or self._steps.remove_shipped):
            log.warning("the spool is the logdir itself, so nothing is removed from it; use profsync prune")
            self.cap.limit, self._steps.remove_shipped, self._is_bounded = None, False, False
        if not self._is_bounded:
            return

        def shipped() -> set[Entry]:
            with self._changed:
                return self._queue.shipped()

        with self._changed:
            bad = self._queue.set_aside()
        drops = self.cap.enforce(bad, shipped)
        for entry, reason in drops.files.items():
            self._journal.dropped(self.source.path_of(entry.key), entry.size, reason)
        if drops.obstacle:
            self._journal.error(drops.obstacle, topic="cap")
        self._look_again({entry.folder for entry in drops.files})

    # The shipping threads.

    def _start_shipping(self) -> list[threading.Thread]:
        threads = [threading.Thread(target=self._ship_forever, name="ship", daemon=True) for _ in range(_THREADS)]
        for thread in threads:
            thread.start()
        return threads

    def _ship_forever(self) -> None:
        most = 1 if self.logdir.remote or self.source.store.remote else _BATCH
        most_deriving = 1 if self._formats.child else _THREADS
        while True:
            with self._changed:
                while not (self._stopping or (tasks := self._queue.take(most, most_deriving=most_deriving))):
                    self._changed.wait()
                if self._stopping:
                    return
            write_together(self.logdir, list(map(self._carry_out, tasks)))
            with self._changed:
                self._changed.notify_all()
            self._wake.set()

    def _carry_out(self, task: Task) -> Writing[None]:
        shipment, handover = task.shipment, task.shipment.handover
        step: Step | None = None
        rejected: dict[str, Problem] = {}
        try:
            if handover:
                step = yield from self._steps.advance_handover(task, handover)
            else:
                step = yield from self._steps.advance(task, rejected)
        except Exception as error:
            if self._steps.will_retry(shipment, error):
                with self._changed:
                    self._queue.retry(task, time.monotonic())
                if handover and shipment.delivery and not shipment.delivery.has_written:
                    self.recall(handover)
                return
        with self._changed:
            self._queue.finish(task, step, rejected, time.monotonic())
        if handover:  # It may have been cancelled while it was taken.
            self.recall(handover)
