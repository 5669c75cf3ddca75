"""The one way into a logdir: claim the host, write each file whole, clear stale caches, complete the receipt."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from weakref import WeakValueDictionary

from profsync.errors import LogdirError, ProfsyncError
from profsync.logdir import layout, receipts
from profsync.logdir.layout import RECEIPT, TRACES, Run, join
from profsync.logdir.parcel import Item, Parcel
from profsync.logdir.receipts import FileRecord, Receipt
from profsync.store.base import Store


@dataclass(frozen=True)
class Placement:
    """Where a parcel is. `written` is empty if the logdir already had all of it."""

    host: str
    receipt: Receipt
    written: tuple[Item, ...]
    outdated: tuple[str, ...] = ()  # Of a dry run: the derived files that would go, since their original has grown.


@dataclass
class _Plan:
    writes: list[Item] = field(default_factory=list)
    present: dict[str, FileRecord] = field(default_factory=dict)
    outdated: list[str] = field(default_factory=list)


class RunFolder:
    """One run in a logdir. It remembers what it has read, so make a new one for each piece of work.

    With a `host`, it sees only what publishing that host can touch, which in a fleet's run is a small part.
    """

    def __init__(self, store: Store, run: Run, host: str = "") -> None:
        self._starts = (host, ".", *layout.SHARED_CACHES)
        self.store = store
        self.run = run
        self._refresh()

    def receipt(self, host: str) -> Receipt | None:
        """Raises ProfsyncError if the receipt is there but cannot be understood."""
        name = host + RECEIPT
        if host not in self._receipts:
            data = self.store.read(self._key(name)) if name in self.files else None
            path = join(self.store.location, self._key(name))
            self._receipts[host] = None if data is None else receipts.decode(data, Receipt, path)
        return self._receipts[host]

    def recognise(self, parcel: Parcel) -> set[str]:
        """Return the suffixes of the items that were published before, and fill in their digests. Reads no item."""
        known: set[str] = set()
        for host in layout.host_names(parcel.host):
            if not any(host + suffix in self.files for suffix in (RECEIPT, *(item.suffix for item in parcel.items))):
                break
            receipt = self._receipt_or_stranger(host)
            for item in parcel.items if receipt and receipt.origin == parcel.about.origin else ():
                record = self._standing_record(receipt, host + item.suffix)
                if record and (record.stamp == item.stamp or record.sha256 == item.sha256):
                    item.sha256 = record.sha256
                    known.add(item.suffix)
        return known

    def publish(self, parcel: Parcel, *, dry_run: bool = False) -> Placement:
        """Place the parcel under the first name where it overwrites no other data and joins no other origin."""
        if not dry_run and any(name.endswith(".partial") for name in self.files):
            self.store.tidy(self.run.folder)
        for host in layout.host_names(parcel.host):
            for _ in range(3):  # After a lost race, look again: the winner may have brought the same data.
                receipt = self._receipt_or_stranger(host)
                plan = self._plan(host, receipt, parcel)
                if plan is None:
                    break
                if dry_run:
                    return Placement(host, receipt or parcel.about, tuple(plan.writes), tuple(plan.outdated))
                if placement := self._carry_out(host, receipt, parcel, plan):
                    return placement
                self._refresh()
        raise AssertionError("host names never run out")

    def amend(self, host: str, receipt: Receipt) -> Receipt:
        """Replace the receipt of a host that the caller has claimed."""
        self.store.put(self._key(host + RECEIPT), [receipts.encode(receipt)], replace=True)
        self._receipts[host] = receipt
        return receipt

    def _refresh(self) -> None:
        self.files = self.store.list(self.run.folder, self._starts).files
        self._receipts: dict[str, Receipt | None] = {}

    def _key(self, name: str) -> str:
        return f"{self.run.folder}/{name}"

    def _receipt_or_stranger(self, host: str) -> Receipt | None:
        try:
            return self.receipt(host)
        except LogdirError:
            raise
        except ProfsyncError:  # A damaged or newer receipt still holds its name.
            return Receipt(origin="", time="")

    def _standing_record(self, receipt: Receipt | None, name: str) -> FileRecord | None:
        """The receipt's record of a file, unless the file is gone or someone has written over it."""
        record = receipt.files.get(name) if receipt else None
        return record if record and name in self.files and self.files[name].size == record.size else None

    def _plan(self, host: str, receipt: Receipt | None, parcel: Parcel) -> _Plan | None:
        """Decide what to write under this name, or return None if the name belongs to other data."""
        foreign = receipt is not None and receipt.origin != parcel.about.origin
        if receipt and foreign and not self._is_same_capture(host, receipt, parcel):
            return None
        plan = _Plan()
        for item in parcel.items:
            name = host + item.suffix
            entry, record = self.files.get(name), self._standing_record(receipt, name)
            if entry is None:
                plan.writes.append(item)
            elif record and record.size == item.size and record.sha256 == item.digest():
                plan.present[name] = replace(record, derived=record.derived and item.derived)
            elif record and record.derived:
                plan.writes.append(item)
            elif item.derived:
                continue  # The real one is already there.
            elif record and receipt and not foreign and item.extends(record):
                plan.writes.append(item)
                plan.outdated += [name for name, other in receipt.files.items() if other.derived and name in self.files]
            elif not record and entry.size == item.size and Item(self.store, entry, "").digest() == item.digest():
                plan.present[name] = item.record()
            else:
                return None
        return plan

    def _is_same_capture(self, host: str, receipt: Receipt, parcel: Parcel) -> bool:
        """Did another origin bring this very data? Small tool files can be equal by chance; traces cannot."""
        same = {
            item.suffix
            for item in parcel.items
            if (record := self._standing_record(receipt, host + item.suffix))
            and record.size == item.size
            and record.sha256 == item.digest()
        }
        return receipt.complete and (
            not same.isdisjoint(TRACES) or len(same) == len(parcel.items) == len(receipt.files)
        )

    def _carry_out(self, host: str, old: Receipt | None, parcel: Parcel, plan: _Plan) -> Placement | None:
        """Return None if another writer took a name meanwhile."""
        base = old or replace(parcel.about, files={}, derive_attempts=0)
        standing = {name: record for name, record in base.files.items() if self._standing_record(base, name)}
        files = {name: record for name, record in (standing | plan.present).items() if name not in plan.outdated}
        labels = base.labels | parcel.about.labels
        if old and old.complete and not plan.writes and files == standing and labels == old.labels:
            return Placement(host, replace(old, files=files), ())

        # Derived files are named ahead: after a crash, one with no record would pass for a real one.
        announced = {host + item.suffix: item.record() for item in plan.writes if item.derived}
        claim = replace(base, complete=False, files=announced | files)
        if old:
            self.amend(host, claim)
        elif not self.store.claim(self._key(host + RECEIPT), receipts.encode(claim)):
            return None
        try:
            self._mark_prefix()
            for name in set(plan.outdated) - {host + item.suffix for item in plan.writes}:
                self.store.delete(self._key(name))
            for item in plan.writes:
                name = host + item.suffix
                if not self.store.put(self._key(name), item.chunks(), replace=name in self.files):
                    self._withdraw(host, old)
                    return None
                files[name] = item.record()
        except BaseException:
            self._withdraw(host, old)
            raise

        self._refresh()
        for name in self.files:
            if layout.is_stale_after(name, host):
                self.store.delete(self._key(name))
        events = base.events if parcel.about.events is None else parcel.about.events
        done = replace(base, complete=True, files=files, labels=labels, events=events)
        return Placement(host, self.amend(host, done), tuple(plan.writes))

    def _withdraw(self, host: str, old: Receipt | None) -> None:
        """Give up a new claim under which nothing was written, so that a failure leaves no empty run in the viewer."""
        if old is not None:
            return
        with suppress(LogdirError):  # Then the claim stays, and the next try by this origin completes it.
            added = self.store.list(self.run.folder, self._starts).files.keys() - self.files.keys() - {host + RECEIPT}
            if not any(name.startswith(f"{host}.") for name in added):
                self.store.delete(self._key(host + RECEIPT))
                self.store.tidy(self.run.folder, remove_if_empty=True)

    def _mark_prefix(self) -> None:
        prefix = self.run.prefix
        if prefix and not any("tfevents" in name for name in self.store.list(prefix).files):
            self.store.put(join(prefix, layout.EVENTS_MARKER), [], replace=False)


_locks: WeakValueDictionary[tuple[str, Run, str], threading.RLock] = WeakValueDictionary()
_locks_guard = threading.Lock()


@contextmanager
def holding(store: Store, run: Run, host: str) -> Iterator[RunFolder]:
    """Open a run in order to publish a host. Receipts keep origins apart; this keeps one origin's threads apart."""
    with _locks_guard:
        lock = _locks.setdefault((store.location, run, host), threading.RLock())
    with lock:
        yield RunFolder(store, run, host)
