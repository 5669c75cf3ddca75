"""Taking one bundle from a source to a logdir, and removing it from the source when asked."""

from __future__ import annotations

from dataclasses import dataclass, replace

from profsync.errors import Code, LogdirError, ProfsyncError, TraceError, UsageError
from profsync.logdir import receipts
from profsync.logdir.layout import PROFILE, STATE, XPLANE, join
from profsync.logdir.location import same_folder
from profsync.logdir.parcel import Item, Parcel
from profsync.logdir.receipts import Receipt
from profsync.shipping.deliver import Delivery, Policy, deliver
from profsync.shipping.scan import Bundle, Source
from profsync.store.base import Entry, Store


@dataclass(frozen=True)
class Removal:
    removed: tuple[str, ...] = ()
    warning: str | None = None


class Courier:
    def __init__(self, source: Store, logdir: Store, policy: Policy) -> None:
        self.source = Source(source)
        self.source.logdir_paths.add(logdir.location)
        self.logdir = logdir
        self.policy = replace(policy, skip_pruned=True)
        self.in_place = join(logdir.location, self.source.tail) == source.location

    def survey(self) -> None:
        """Learn how the logdir lies to the source. This touches the logdir, so it can hang."""
        self.source.logdir_paths.add(self.logdir.resolved())  # Known before the folder exists.
        self.source.logdir_identity = self.logdir.identity()
        self.in_place = same_folder(self.source.store, "", self.logdir, self.source.tail)

    def refuse_removal_in_place(self) -> None:
        if self.in_place:
            raise UsageError(
                f"{self.source.store.location} is the logdir itself, so nothing may be removed from it",
                "leave out --remove-shipped; to remove old runs, use: profsync prune",
            )

    def path_of(self, entry: Entry) -> str:
        return join(self.source.store.location, entry.key)

    def ship(self, bundle: Bundle, *, derive: bool = True, before_removal: bool = False) -> Delivery:
        # A receipt beside a file says what the file was, and not that it still is.
        policy = replace(self.policy, derive=derive, reread=before_removal and bundle.receipt is not None)
        return deliver(self.logdir, bundle.run, self._parcel(bundle), policy)

    def remove(self, bundle: Bundle, delivery: Delivery) -> Removal:
        """Remove the files that this delivery has just found durable, unless they have changed since."""
        store = self.source.store
        if not delivery.placement or self.in_place or same_folder(store, bundle.folder, self.logdir, bundle.run.folder):
            return Removal()
        shipped = [entry for suffix, entry in bundle.files.items() if suffix not in delivery.rejected]
        if bundle.receipt and not delivery.rejected:
            shipped.append(bundle.receipt)
        removed = []
        try:
            present = store.list(bundle.folder).files
            for entry in shipped:
                if present.get(entry.name) == entry:
                    if not self.policy.dry_run:
                        store.delete(entry.key)
                    removed.append(self.path_of(entry))
        except LogdirError as error:
            return Removal(tuple(removed), f"{error.message}; {error.fix}")
        if removed and not self.policy.dry_run:
            _remove_empty(store, bundle.folder)
        return Removal(tuple(removed))

    def _parcel(self, bundle: Bundle) -> Parcel:
        carried = self._carried_receipt(bundle)
        items = []
        for suffix, entry in bundle.files.items():
            record = carried.files.get(entry.name) if carried else None
            if record and record.size == entry.size:
                items.append(Item(self.source.store, entry, suffix, derived=record.derived, sha256=record.sha256))
            else:
                items.append(Item(self.source.store, entry, suffix))
        recorded = receipts.timestamp(max(entry.modified for entry in bundle.files.values()))
        about = carried or Receipt(origin=f"{self.source.origin}#{bundle.host}", time=recorded)
        # Renaming a host that the viewer already shows would make it show two.
        shown = self.in_place and XPLANE in bundle.files and join(self.source.tail, bundle.folder) == bundle.run.folder
        return Parcel(bundle.name if shown else bundle.host, tuple(items), about)

    def _carried_receipt(self, bundle: Bundle) -> Receipt | None:
        """The receipt of a source that is itself a logdir. Its origin and labels travel with the files."""
        if bundle.receipt is None:
            return None
        try:
            data = self.source.store.read(bundle.receipt.key)
            return receipts.decode(data, Receipt, self.path_of(bundle.receipt)) if data else None
        except LogdirError as error:
            raise TraceError(Code.IO_ERROR, error.message, error.fix) from error
        except ProfsyncError as error:
            if error.code is Code.NEWER_FORMAT or self.in_place:
                raise
            return None  # The files are worth more than their labels.


def _remove_empty(store: Store, folder: str) -> None:
    """Remove a run's folder if it is empty, and those around it if they were made for that capture alone."""
    if not f"/{folder}".endswith(f"/{PROFILE}"):
        store.tidy(folder, remove_if_empty=True)
    while f"{STATE}/" in (folder := folder.rpartition("/")[0]):
        store.tidy(folder, remove_if_empty=True)
