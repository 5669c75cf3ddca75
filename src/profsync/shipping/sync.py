"""The shipping loop for one source: until nothing is left, or for as long as the caller likes."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from profsync import limits
from profsync.child import ChildRunner, default_memory_cap
from profsync.errors import Code, Problem
from profsync.logdir import layout
from profsync.logdir.location import Location, check_writable, open_logdir, open_store, require_folder
from profsync.results import FailedFile, ShippedHost, SyncResult
from profsync.shipping.deliver import Delivery
from profsync.shipping.derive import Formats
from profsync.shipping.journal import Journal
from profsync.shipping.shipper import Shipper
from profsync.units import format_count

log = logging.getLogger(__name__)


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
    spool, store, journal = require_folder(open_store(source)), open_logdir(logdir), ResultJournal()
    formats = Formats(chrome_trace=chrome_trace, max_json_bytes=max_json_bytes)
    shipper = Shipper(spool, store, formats, journal, remove_shipped=remove_shipped, dry_run=dry_run)
    shipper.survey(timeout=None)
    shipper.refuse_removal_in_place()
    if not dry_run:
        check_writable(store)
    shipper.run_until_empty()
    if strangers := shipper.source.explain_strangers(store.location):
        journal.warnings.append("; ".join(strangers))
    if journal.is_empty:
        journal.warnings.append(f"found no profile files under {spool.location}")
    return journal.result(store.location, dry_run=dry_run)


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
    spool, store = open_store(source, patient=True), open_logdir(logdir, patient=True)
    child = ChildRunner(default_memory_cap())
    formats = Formats(chrome_trace=chrome_trace, max_json_bytes=max_json_bytes, child=child)
    shipper = Shipper(spool, store, formats, Journal(), remove_shipped=remove_shipped)
    if remove_shipped:
        shipper.survey()
        shipper.refuse_removal_in_place()
    log.info("watching %s, and shipping to %s", spool.location, store.location)
    if spool.identity() is None:
        log.warning("%s does not exist yet; waiting for it", spool.location)
    shipper.start(interval)
    try:
        yield
        shipper.drain(time.monotonic() + grace)
    finally:
        shipper.stop()
        child.close()


class ResultJournal(Journal):
    """Logs nothing, and adds up what happened into the result of `sync` or `import`."""

    def __init__(self) -> None:
        super().__init__()
        self.warnings: list[str] = []
        self._shipped: dict[tuple[str, str], ShippedHost] = {}
        self._unchanged: set[tuple[str, str]] = set()
        self._not_hosts: set[tuple[str, str]] = set()
        self._removed: list[str] = []
        self._failed: list[FailedFile] = []
        self._empty: list[Problem] = []

    @property
    def is_empty(self) -> bool:
        return not (self._shipped or self._unchanged or self._failed or self._empty or self.warnings)

    def delivered(self, delivery: Delivery) -> None:
        self.warnings += delivery.warnings
        if (placement := delivery.placement) is None:
            return
        key = (delivery.run.label, placement.host)
        names = (*placement.receipt.files, *(placement.host + file.suffix for file in placement.written))
        if not layout.is_host(name.removeprefix(placement.host) for name in names):
            self._not_hosts.add(key)
        if not placement.written:
            self._unchanged.add(key)
            return
        before = self._shipped.get(key, ShippedHost(*key, (), 0, None))
        # A file that grew was written twice, and a dry run plans the same writes at each step.
        new = [file for file in placement.written if placement.host + file.suffix not in before.files]
        files = (*before.files, *(placement.host + file.suffix for file in new))
        size = before.bytes + sum(file.size for file in new)
        self._shipped[key] = ShippedHost(*key, files, size, placement.receipt.events)

    def failed(self, path: str, problem: Problem) -> None:
        self._failed.append(FailedFile(path, problem))

    def bad_file(self, path: str, problem: Problem) -> None:
        if problem.code is Code.NO_EVENTS:
            self._empty.append(problem)
        else:
            self.failed(path, problem)

    def removed(self, path: str) -> None:
        self._removed.append(path)

    def not_removed(self, problem: Problem) -> None:
        self.warnings.append(f"{problem.message}; {problem.fix}")

    def result(self, logdir: str, *, dry_run: bool = False) -> SyncResult:
        any_in_logdir, failed = bool(self._shipped or self._unchanged), sorted(self._failed, key=lambda file: file.path)
        error = None
        if failed and any_in_logdir:
            message = f"{format_count(len(failed), 'file')} failed; the rest are in {logdir}"
            error = Problem(Code.PARTIAL, message, failed[0].error.fix)
        elif failed:
            error = failed[0].error
        elif self._empty and not any_in_logdir:
            error = self._empty[0]
        return SyncResult(
            logdir=logdir,
            shipped=self._shipped_hosts(),
            unchanged=len(self._unchanged - self._shipped.keys() - self._not_hosts),
            removed=tuple(sorted(self._removed)),
            failed=tuple(failed),
            warnings=tuple(sorted({*self.warnings, *(p.message for p in self._empty if p is not error)})),
            dry_run=dry_run,
            error=error,
        )

    def _shipped_hosts(self) -> tuple[ShippedHost, ...]:
        """Side files count with the first host that was shipped to their run, if any was."""
        hosts = {key: self._shipped[key] for key in sorted(self._shipped.keys() - self._not_hosts)}
        first_in = {run: (run, host) for run, host in reversed(hosts)}
        for key in sorted(self._shipped.keys() & self._not_hosts):
            side = self._shipped[key]
            if first := first_in.get(side.run):
                host = hosts[first]
                hosts[first] = replace(host, files=host.files + side.files, bytes=host.bytes + side.bytes)
            else:
                hosts[key] = side
        return tuple(hosts[key] for key in sorted(hosts))
