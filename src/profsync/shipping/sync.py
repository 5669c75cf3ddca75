"""One pass from a source to a logdir."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from profsync import limits
from profsync.errors import Code, LogdirError, Problem, ProfsyncError, problem_of
from profsync.logdir.location import Location, check_writable, open_logdir, open_store, require_folder
from profsync.results import SyncResult
from profsync.shipping.check import LONGEST_QUIET, quiet_needed
from profsync.shipping.courier import Courier, Removal
from profsync.shipping.deliver import Delivery, Policy
from profsync.shipping.scan import Bundle
from profsync.shipping.tally import Tally
from profsync.store.base import Entry, changed_while_read

_THREADS = 4  # They overlap each other's waits for the disk or the network.
_PATIENCE = 5.0  # A cut-short file that has stood still for this long is reported.
_DEADLINE = 60.0  # So is one that never stops growing.
_POLL = 0.1


def sync(
    source: Location,
    logdir: Location,
    *,
    remove_shipped: bool = False,
    chrome_trace: bool = False,
    dry_run: bool = False,
    max_json_bytes: int = limits.JSON_BYTES,
) -> SyncResult:
    """Ship every profile under `source` into `logdir`; each is a folder or a bucket's URL.

    A file that is still being written is waited for. A bad file is listed in the result's `failed`, and sets its
    `error`; the others are shipped all the same. Raises ProfsyncError if the source or the logdir cannot be used.
    With `remove_shipped`, files are removed from the source once they are durable in the logdir.
    """
    policy = Policy(chrome_trace=chrome_trace, dry_run=dry_run, max_json_bytes=max_json_bytes)
    courier = Courier(require_folder(open_store(source)), open_logdir(logdir), policy)
    courier.survey()
    if remove_shipped:
        courier.refuse_removal_in_place()
    if not dry_run:
        check_writable(courier.logdir)
    return _Pass(courier, remove_shipped).run()


@dataclass(frozen=True)
class _Outcome:
    bundle: Bundle
    unsettled: list[Entry]
    delivery: Delivery | None = None
    removal: Removal | None = None
    problem: Problem | None = None


class _Pass:
    def __init__(self, courier: Courier, remove_shipped: bool) -> None:
        self._courier = courier
        self._remove_shipped = remove_shipped
        self._tally = Tally(courier.logdir.location, courier.policy.dry_run)
        self._first_seen: dict[Entry, float] = {}
        self._deadline = float("inf")

    def run(self) -> SyncResult:
        found = self._courier.source.scan(self._unreadable)
        waiting = [bundle for _, bundles in found for bundle in bundles]
        if not waiting and not self._tally.failed:
            self._tally.warnings.append(f"found no profile files under {self._courier.source.store.location}")
        pool = ThreadPoolExecutor(_THREADS, "ship")
        try:
            while waiting := [o.bundle for o in pool.map(self._attempt, waiting) if not self._settle_up(o)]:
                self._deadline = min(self._deadline, time.time() + _DEADLINE)
                time.sleep(_POLL)
                names = {(bundle.folder, bundle.name) for bundle in waiting}
                folders = dict.fromkeys(bundle.folder for bundle in waiting)
                fresh = (bundle for folder in folders for bundle in self._courier.source.rescan(folder))
                waiting = [bundle for bundle in fresh if (bundle.folder, bundle.name) in names]
        finally:
            pool.shutdown(cancel_futures=True)
        return self._tally.result()

    def _unreadable(self, folder: str, error: LogdirError) -> None:
        if not folder:
            raise error
        self._tally.fail(f"{self._courier.source.store.location}/{folder}", error.problem)

    def _quiet_for(self, entry: Entry) -> float:
        if self._courier.source.store.remote:
            return float("inf")  # A bucket shows only whole files.
        now = time.time()
        return now - min(entry.modified, self._first_seen.setdefault(entry, now))  # Its clock may be ahead of ours.

    def _attempt(self, bundle: Bundle) -> _Outcome:
        floor = LONGEST_QUIET if self._remove_shipped else 0.0
        settled = {s: e for s, e in bundle.files.items() if self._quiet_for(e) >= max(quiet_needed(s, None), floor)}
        unsettled = [entry for suffix, entry in bundle.files.items() if suffix not in settled]
        if not settled or (unsettled and time.time() < self._deadline):
            return _Outcome(bundle, unsettled)
        try:
            bundle = replace(bundle, files=settled)
            delivery = self._courier.ship(bundle, before_removal=self._remove_shipped)
            # A host's files leave together, and one that is cut short may yet be finished.
            removing = self._remove_shipped and not self._awaited(bundle, delivery)
            return _Outcome(bundle, unsettled, delivery, self._courier.remove(bundle, delivery) if removing else None)
        except (ProfsyncError, OSError) as error:
            problem = problem_of(error)
            if problem.code is Code.TRUNCATED:
                return _Outcome(bundle, [*unsettled, *settled.values()])
            return _Outcome(bundle, unsettled, problem=problem)

    def _awaited(self, bundle: Bundle, delivery: Delivery) -> bool:
        return time.time() < self._deadline and any(
            problem.code is Code.TRUNCATED and self._quiet_for(bundle.files[suffix]) < _PATIENCE
            for suffix, problem in delivery.rejected.items()
        )

    def _settle_up(self, outcome: _Outcome) -> bool:
        """Count an attempt. Return False if the bundle is to be tried again."""
        tally, bundle, delivery, path_of = self._tally, outcome.bundle, outcome.delivery, self._courier.path_of
        if delivery:
            tally.add(bundle.run, delivery)
            if self._awaited(bundle, delivery) or (self._remove_shipped and not outcome.removal):
                return False
            for suffix, problem in delivery.rejected.items():
                if problem.code is Code.NO_EVENTS:
                    tally.empty.append(problem)
                else:
                    tally.fail(path_of(bundle.files[suffix]), problem)
        elif outcome.unsettled and time.time() < self._deadline:
            return False
        for entry in outcome.unsettled:
            tally.fail(path_of(entry), changed_while_read(path_of(entry)).problem)
        if failure := outcome.problem or (delivery and delivery.derive_error):
            tally.fail(f"{self._courier.source.store.location}/{bundle.folder}/{bundle.name}.*", failure)
        if outcome.removal:
            tally.removed += outcome.removal.removed
            tally.warnings += filter(None, [outcome.removal.warning])
        return True
