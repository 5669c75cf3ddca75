"""The one way into a logdir: claim the host, write each file whole, clear stale caches, complete the receipt."""

from __future__ import annotations

from collections.abc import Collection, Generator, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

from profsync.errors import LogdirError, ProfsyncError
from profsync.logdir import layout, receipts
from profsync.logdir.hostfiles import HostFiles, SourceFile
from profsync.logdir.layout import RECEIPT, TRACES, XPLANE, Run, join
from profsync.logdir.receipts import FileRecord, Receipt
from profsync.store.base import Store, Write

T = TypeVar("T")

# Work that yields each of its writes, and is told whether the name was free. So many hosts can share each sync.
Writing = Generator[Write, bool, T]


def write_together(store: Store, works: Sequence[Writing[T]]) -> list[T]:
    """Advance all of them in step. A write's failure is raised inside the work that asked for it."""
    results: list[T] = []
    answers: Iterable[tuple[Writing[T], bool | Exception | None]] = [(work, None) for work in works]
    try:
        while True:
            writes = {}
            for work, answer in answers:
                try:
                    if isinstance(answer, Exception):
                        writes[work] = work.throw(answer)
                    else:
                        writes[work] = next(work) if answer is None else work.send(answer)
                except StopIteration as end:
                    results.append(end.value)
            if not writes:
                return results
            answers = zip(writes, store.put_all(list(writes.values())), strict=True)
    finally:
        for work in works:
            work.close()


def write_now(store: Store, work: Writing[T]) -> T:
    return write_together(store, [work])[0]


@dataclass(frozen=True)
class Placement:
    """Where a host's files are, or would go. `written` is empty if the logdir already had all of them."""

    host: str
    receipt: Receipt
    written: tuple[SourceFile, ...]


@dataclass
class Plan:
    """`outdated` names the derived files that must go, since their original has grown."""

    host: str
    old: Receipt | None
    writes: list[SourceFile] = field(default_factory=list)
    present: dict[str, FileRecord] = field(default_factory=dict)
    outdated: list[str] = field(default_factory=list)


class RunFolder:
    """One run in a logdir. It remembers what it has read, until it is refreshed.

    With a `host`, it sees only what publishing that host can touch, which in a fleet's run is a small part.
    """

    def __init__(self, store: Store, run: Run, host: str = "") -> None:
        self._starts = (host, ".", *layout.SHARED_CACHES)
        self.store = store
        self.run = run
        self.created: dict[str, str] = {}  # The files that were made through this object, each with its host.
        self._claimed: dict[str, set[str]] = {}  # The hosts that it claimed, each with the files that were there.
        self.refresh()

    def refresh(self) -> None:
        self.files = self.store.list(self.run.folder, self._starts).files
        self._receipts: dict[str, Receipt | None] = {}

    def receipt(self, host: str) -> Receipt | None:
        """Raises ProfsyncError if the receipt is there but cannot be understood."""
        name = host + RECEIPT
        if host not in self._receipts:
            data = self.store.read(self._key(name)) if name in self.files else None
            path = join(self.store.location, self._key(name))
            self._receipts[host] = None if data is None else receipts.decode(data, Receipt, path)
        return self._receipts[host]

    def digests(self) -> dict[str, str]:
        """Of each file that its host's receipt lists. Version 0.1 also shipped names that now count as temporary."""
        names = filter(layout.is_profile_file, self.files)
        hosts = [name.removesuffix(RECEIPT) for name in names if name.endswith(RECEIPT)]
        return {
            name: record.sha256
            for host in hosts
            if (receipt := self.receipt(host))
            for name in receipt.files
            if name.startswith(host) and (record := self._standing_record(receipt, name))
        }

    def recognise(self, incoming: HostFiles) -> set[str]:
        """Return the suffixes of the files that were published before, and fill in their digests. Reads no file."""
        known: set[str] = set()
        for host in layout.host_names(incoming.host):
            if not any(host + suffix in self.files for suffix in (RECEIPT, *(file.suffix for file in incoming.files))):
                break
            receipt = self._receipt_or_stranger(host)
            for file in incoming.files if receipt and receipt.origin == incoming.about.origin else ():
                record = self._standing_record(receipt, host + file.suffix)
                if record and (record.stamp == file.stamp or record.sha256 == file.sha256):
                    file.sha256 = record.sha256
                    known.add(file.suffix)
        return known

    def plan(self, incoming: HostFiles) -> Plan:
        """Find the first name under which the files overwrite no other data and join no other origin."""
        return next(filter(None, (self._plan(host, incoming) for host in layout.host_names(incoming.host))))

    def publish(self, incoming: HostFiles, plan: Plan | None = None) -> Writing[Placement]:
        if any(entry.is_staged for entry in self.files.values()):
            self.store.tidy(self.run.folder)
        lost: list[str] = []
        plan = plan or self.plan(incoming)
        while not (placement := (yield from self._carry_out(incoming, plan))):
            # The winner of the race may have brought the same data. But a name can be taken by what no listing shows.
            lost.append(plan.host)
            self.refresh()
            hosts = (host for host in layout.host_names(incoming.host) if lost.count(host) < 3)
            plan = next(filter(None, (self._plan(host, incoming) for host in hosts)))
        return placement

    def note_attempts(self, host: str, attempts: int) -> None:
        """Record how many converters a host's trace has killed. Publishing a derived file clears the count."""
        receipt = self.receipt(host)
        if receipt and receipt.derive_attempts != attempts:
            write_now(self.store, self._amend(host, replace(receipt, derive_attempts=attempts)))

    def withdraw(self, names: Collection[str] | None = None) -> None:
        """Take back these of the files that this object created, or all. A claim with no file left is given up."""
        names = list(self.created if names is None else names)
        hosts = {*self._claimed, *(self.created[name] for name in names)}
        for name in names:
            self.store.delete(self._key(name))
        if hosts:
            self.refresh()
        for host in hosts:
            added = self.files.keys() - self._claimed.get(host, ()) - {host + RECEIPT}
            if host in self._claimed and not any(name.startswith(f"{host}.") for name in added):
                self.store.delete(self._key(host + RECEIPT))
                del self._claimed[host]
                self._receipts[host] = None
                if all(map(layout.is_viewer_cache, self.files.keys() - {host + RECEIPT})):
                    self._clear_caches(host)
                    self.store.tidy(self.run.folder, remove_if_empty=True)
            elif names and (receipt := self.receipt(host)):
                files = {name: record for name, record in receipt.files.items() if name in self.files}
                write_now(self.store, self._amend(host, replace(receipt, files=files)))
        for name in names:
            del self.created[name]

    def _claim(self, host: str, receipt: Receipt) -> Writing[bool]:
        try:
            is_won = yield Write(self._key(host + RECEIPT), [receipts.encode(receipt, indent=None)], "claim")
        except LogdirError:
            self.store.tidy(self.run.folder, remove_if_empty=True)  # A full disk can still make a folder.
            raise
        if is_won:
            self._claimed[host] = set(self.files)
        return is_won

    def _amend(self, host: str, receipt: Receipt) -> Writing[Receipt]:
        yield Write(self._key(host + RECEIPT), [receipts.encode(receipt)], "replace")
        self._receipts[host] = receipt
        return receipt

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
        record, entry = receipt and receipt.files.get(name), self.files.get(name)
        if not (receipt and record and entry):
            return None
        if record.derived and not receipt.complete:  # Its writer may have died just before replacing it, or just after.
            return SourceFile(self.store, entry, "", derived=True).record()
        return record if entry.size == record.size else None

    def _plan(self, host: str, incoming: HostFiles) -> Plan | None:
        """Decide what to write under this name, or return None if the name belongs to other data."""
        receipt = self._receipt_or_stranger(host)
        foreign = receipt is not None and receipt.origin != incoming.about.origin
        if receipt and foreign and not self._is_same_capture(host, receipt, incoming):
            return None
        plan = Plan(host, receipt)
        for file in incoming.files:
            name = host + file.suffix
            entry, record = self.files.get(name), self._standing_record(receipt, name)
            if entry is None:
                plan.writes.append(file)
            elif record and record.size == file.size and record.sha256 == file.digest():
                plan.present[name] = replace(record, derived=record.derived and file.derived)
            elif record and record.derived:
                plan.writes.append(file)
            elif file.derived:
                continue  # The real one is already there.
            elif record and receipt and not foreign and file.extends(record):
                plan.writes.append(file)
                plan.outdated += [name for name, other in receipt.files.items() if other.derived and name in self.files]
            elif not record and entry.size == file.size and SourceFile(self.store, entry, "").digest() == file.digest():
                plan.present[name] = file.record()
            else:
                return None
        return plan

    def _is_same_capture(self, host: str, receipt: Receipt, incoming: HostFiles) -> bool:
        """Did another origin bring this very data? Small tool files can be equal by chance; traces cannot."""
        same = {
            file.suffix
            for file in incoming.files
            if (record := self._standing_record(receipt, host + file.suffix))
            and record.size == file.size
            and record.sha256 == file.digest()
        }
        return receipt.complete and (
            not same.isdisjoint(TRACES) or len(same) == len(incoming.files) == len(receipt.files)
        )

    def _carry_out(self, incoming: HostFiles, plan: Plan) -> Writing[Placement | None]:
        """Return None if another writer took a name meanwhile."""
        host, old = plan.host, plan.old
        base = old or replace(incoming.about, files={}, derive_attempts=0)
        standing = {name: record for name in base.files if (record := self._standing_record(base, name))}
        files = {name: record for name, record in (standing | plan.present).items() if name not in plan.outdated}
        labels = base.labels | incoming.about.labels
        brings_axis = any(file.derived and file.suffix == XPLANE for file in incoming.files)
        zero_ns = (incoming.about.zero_ns if brings_axis else None) or base.zero_ns
        if old and old.complete and not plan.writes and (files, labels, zero_ns) == (standing, old.labels, old.zero_ns):
            return Placement(host, old if files == old.files else replace(old, files=files), ())

        # Derived files are named ahead: after a crash, one with no record would pass for a real one.
        announced = {host + file.suffix: file.record() for file in plan.writes if file.derived}
        events = base.events if incoming.about.events is None else incoming.about.events
        attempts = 0 if announced else base.derive_attempts
        claim = replace(base, complete=False, files=announced | files, derive_attempts=attempts, events=events)
        if host + XPLANE not in self.files:  # One that is being shifted keeps its zero, so that a crash redoes it.
            claim = replace(claim, zero_ns=zero_ns)
        if old:
            yield from self._amend(host, claim)
        elif not (yield from self._claim(host, claim)):
            return None
        is_written = False
        try:
            self._mark_prefix()
            for name in set(plan.outdated) - {host + file.suffix for file in plan.writes}:
                self.store.delete(self._key(name))
            for file in plan.writes:
                name = host + file.suffix
                if not (yield Write(self._key(name), file.chunks(), "replace" if name in self.files else "create")):
                    return None
                if name not in self.files:
                    self.created[name] = host
                files[name] = file.record()
            is_written = True
        finally:
            if not is_written:  # An empty claim would show as an empty run. If it stays, the next try completes it.
                with suppress(LogdirError):
                    self.withdraw(())

        self.refresh()
        self._clear_caches(host)
        done = replace(claim, complete=True, files=files, labels=labels, zero_ns=zero_ns)
        return Placement(host, (yield from self._amend(host, done)), tuple(plan.writes))

    def _clear_caches(self, host: str) -> None:
        for name in self.files:
            if layout.is_stale_after(name, host):
                self.store.delete(self._key(name))

    def _mark_prefix(self) -> None:
        prefix = self.run.prefix
        if prefix and not any("tfevents" in name for name in self.store.list(prefix).files):
            self.store.put(join(prefix, layout.EVENTS_MARKER), [], replace=False)
