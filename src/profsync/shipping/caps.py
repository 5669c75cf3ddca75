"""Keeping a spool within its cap, since a full disk gets the serving pod evicted."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterable

from profsync.errors import LogdirError
from profsync.limits import MIB
from profsync.shipping.courier import Courier
from profsync.shipping.journal import Journal
from profsync.shipping.scan import INTENT
from profsync.store.base import Entry
from profsync.units import format_size

log = logging.getLogger(__name__)

_NEARLY_FULL = 0.9
_AFTER_DROPPING = 0.8
_SET_ASIDE_BYTES = 256 * MIB
_SET_ASIDE_FILES = 1000


class Caps:
    """`used` is the spool's size when last measured, which is done only if there is a `limit`."""

    def __init__(self, courier: Courier, journal: Journal, limit: int | None, *, bounds_bad_files: bool) -> None:
        self.limit = limit
        self.used = 0
        self._courier = courier
        self._journal = journal
        self._bounds_bad_files = bounds_bad_files

    @property
    def is_nearly_full(self) -> bool:
        return bool(self.limit and self.used >= self.limit * _NEARLY_FULL)

    def enforce(self, bad: Iterable[Entry], shipped: Callable[[], Collection[Entry]]) -> set[str]:
        """Drop what is past a cap, and return the folders that it was in."""
        dropped = (
            self._drop(_past_set_aside_cap(bad), "too many bad files are set aside") if self._bounds_bad_files else []
        )
        if self.limit:
            source = self._courier.source
            found = source.store.walk("", skip=source.is_logdir, on_error=lambda folder, error: None)
            entries = [entry for _, files in found for entry in files.values()]  # Profiles or not, all take up room.
            used = sum(entry.size for entry in entries)
            if used > self.limit:
                reason = f"the spool is past its cap of {format_size(self.limit)}"
                freed = self._drop(_oldest(entries, used - self.limit * _AFTER_DROPPING, shipped()), reason)
                used -= sum(entry.size for entry in freed)
                dropped += freed
            self.used = used
        return {entry.folder for entry in dropped}

    def _drop(self, entries: Iterable[Entry], reason: str) -> list[Entry]:
        store, dropped = self._courier.source.store, []
        for entry in entries:
            try:
                store.delete(entry.key)
            except LogdirError as error:
                self._journal.not_removed(f"{error.message}; {error.fix}")
                continue
            dropped.append(entry)
            self._journal.count("dropped_files")
            log.warning("dropped %s (%s): %s", self._courier.path_of(entry), format_size(entry.size), reason)
        return dropped


def _oldest(entries: Iterable[Entry], excess: float, shipped: Collection[Entry]) -> list[Entry]:
    """Choose files that add up to the excess: first what the logdir already has, then the oldest."""
    drops = []
    for entry in sorted(entries, key=lambda entry: (entry not in shipped, entry.modified)):
        if excess > 0 and entry.size and entry.name != INTENT:
            drops.append(entry)
            excess -= entry.size
    return drops


def _past_set_aside_cap(bad: Iterable[Entry]) -> list[Entry]:
    """Choose the bad files to drop. The newest always stays, for whoever looks into it."""
    drops, total = [], 0
    for count, entry in enumerate(sorted(bad, key=lambda entry: -entry.modified)):
        total += entry.size
        if count >= _SET_ASIDE_FILES or (count and total > _SET_ASIDE_BYTES):
            drops.append(entry)
    return drops
