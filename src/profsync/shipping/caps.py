"""Keeping a spool within its cap, since a full disk gets the serving pod evicted."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from profsync.limits import MIB
from profsync.logdir.store import Entry
from profsync.shipping.scan import INTENT, Source

NEARLY_FULL = 0.9
_AFTER_DROPPING = 0.8
SET_ASIDE_BYTES = 256 * MIB
SET_ASIDE_FILES = 1000


def spool_entries(source: Source) -> list[Entry]:
    """Every file that takes up room, profile or not."""
    found = source.store.walk("", skip=source.is_logdir, on_error=lambda folder, error: None)
    return [entry for _, files in found for entry in files.values()]


def past_spool_cap(entries: Collection[Entry], cap: int, shipped: Collection[Entry]) -> list[Entry]:
    """Choose what to drop: first what the logdir already has, then the oldest."""
    total = sum(entry.size for entry in entries)
    drops = []
    if total > cap:
        for entry in sorted(entries, key=lambda entry: (entry not in shipped, entry.modified)):
            if total > cap * _AFTER_DROPPING and entry.size and entry.name != INTENT:
                drops.append(entry)
                total -= entry.size
    return drops


def past_set_aside_cap(bad: Iterable[Entry]) -> list[Entry]:
    """Choose the bad files to drop. The newest always stays, for whoever looks into it."""
    drops, total = [], 0
    for count, entry in enumerate(sorted(bad, key=lambda entry: -entry.modified)):
        total += entry.size
        if count >= SET_ASIDE_FILES or (count and total > SET_ASIDE_BYTES):
            drops.append(entry)
    return drops
