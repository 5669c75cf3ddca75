"""An hourly budget that a fleet shares: each use is a file in the logdir that only one claimant can create."""

from __future__ import annotations

import time
from dataclasses import dataclass

from profsync.logdir import receipts
from profsync.logdir.layout import STATE
from profsync.store.base import Store

_FOLDER = f"{STATE}/triggers"


@dataclass(frozen=True, kw_only=True)
class Slot:
    version: int = receipts.VERSION
    pod: str
    time: str


def _hour(now: float) -> str:
    return time.strftime("%Y-%m-%dT%H", time.gmtime(now))


def claim_slot(store: Store, budget: int, pod: str, now: float) -> bool:
    """Take one of this UTC hour's slots. Return False if all are taken."""
    taken = store.list(_FOLDER).files
    slot = receipts.encode(Slot(pod=pod, time=receipts.timestamp(now)))
    names = (f"{_hour(now)}.{number}.json" for number in range(budget))
    return any(name not in taken and store.claim(f"{_FOLDER}/{name}", slot) for name in names)


def remove_old_slots(store: Store, now: float) -> None:
    for name, entry in store.list(_FOLDER).files.items():
        if name[0].isdigit() and name < _hour(now - 86400):
            store.delete(entry.key)
