"""What profsync records in a logdir: receipts, tombstones and slots. docs/reference/storage.md has the formats."""

from __future__ import annotations

import functools
import hashlib
import json
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any, TypeVar

import msgspec

from profsync import limits
from profsync.errors import Code, ProfsyncError
from profsync.logdir.layout import STATE, Run, join
from profsync.store.base import Entry, Store
from profsync.trace.chrome.outline import Outline

VERSION = 1
_SLOTS = f"{STATE}/triggers"
_BURYING = threading.Lock()

T = TypeVar("T")


@dataclass(frozen=True)
class FileRecord:
    size: int
    sha256: str
    derived: bool = False
    stamp: str = ""  # The source file's, so that an unchanged one need not be read again.


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """`HOST.profsync.json`: the claim on a host's name, and the record of its files."""

    version: int = VERSION
    origin: str
    time: str
    complete: bool = False
    files: dict[str, FileRecord] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    capture: dict[str, Any] = field(default_factory=dict)
    events: int | None = None
    derive_attempts: int = 0
    zero_ns: int | None = None  # Of a rank: the time since the epoch that is zero on its derived XPlane's axis.
    outline: Outline | None = None  # Of a JSON trace, so that a rank that comes later finds its capture.


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def encode(record: Any, *, indent: int | None = 1) -> bytes:
    """Serialise a receipt, or any other versioned dataclass. With no `indent`, that is several times as fast."""
    return json.dumps(record, default=vars, indent=indent).encode() + b"\n"


def decode(data: bytes, kind: type[T], path: str) -> T:
    """Parse what `encode` wrote. Unknown keys are ignored, so that a later release may add some."""
    try:
        fields = json.loads(data)
        if fields["version"] > VERSION:
            raise ProfsyncError(
                Code.NEWER_FORMAT,
                f"{path} has format version {fields['version']}, and this profsync reads up to {VERSION}",
                "upgrade profsync",
            )
        return msgspec.convert(fields, kind)
    except (ValueError, LookupError, TypeError, RecursionError, msgspec.ValidationError) as error:
        raise ProfsyncError(Code.DAMAGED, f"{path} is damaged: {error}", "restore it, or remove it") from error


@functools.lru_cache(maxsize=2 * limits.HOSTS)  # Or each of a thousand ranks would read a thousand receipts.
def remembered(read: Callable[[str], bytes | None], entry: Entry) -> Receipt | None:
    """Another host's receipt, or None if it makes no sense."""
    data = read(entry.key)
    try:
        return decode(data or b"", Receipt, entry.key)
    except ProfsyncError:
        return None


@dataclass(frozen=True, kw_only=True)
class Tombstone:
    """What no spool may ship to this run. New data under the run's name has other digests.

    All of it was pruned, but for the files that were gathered `elsewhere`. Version 0.1 would ship those here.
    """

    version: int = VERSION
    run: str
    sha256: list[str]
    elsewhere: list[str] = field(default_factory=list)

    @property
    def pruned(self) -> set[str]:
        return set(self.sha256).difference(self.elsewhere)


def _tombstone_key(run: Run) -> str:
    return f"{STATE}/pruned/{hashlib.sha256(run.label.encode(errors='replace')).hexdigest()[:32]}.json"


def _tombstone(store: Store, run: Run) -> Tombstone:
    if data := store.read(_tombstone_key(run)):
        with suppress(ProfsyncError):  # Shipping a run again is the lesser harm.
            return decode(data, Tombstone, join(store.location, _tombstone_key(run)))
    return Tombstone(run=run.label, sha256=[])


def pruned_digests(store: Store, run: Run) -> set[str]:
    return _tombstone(store, run).pruned


def bury(store: Store, run: Run, digests: Iterable[str], *, are_elsewhere: bool = False) -> None:
    with _BURYING:
        old, added = _tombstone(store, run), set(digests)
        everything = added.union(old.sha256)
        pruned = old.pruned if are_elsewhere else old.pruned | added
        new = Tombstone(run=run.label, sha256=sorted(everything), elsewhere=sorted(everything - pruned))
        if new != old:
            store.put(_tombstone_key(run), [encode(new)], replace=True)


@dataclass(frozen=True, kw_only=True)
class Slot:
    """One use of an hourly budget that a fleet shares. Only one claimant can create its file."""

    version: int = VERSION
    pod: str
    time: str


def _hour(now: float) -> str:
    return time.strftime("%Y-%m-%dT%H", time.gmtime(now))


def claim_slot(store: Store, budget: int, pod: str, now: float) -> str | None:
    """Take one of this UTC hour's slots, and return its key. None if all are taken."""
    taken = store.list(_SLOTS).files
    slot = encode(Slot(pod=pod, time=timestamp(now)))
    names = (f"{_hour(now)}.{number}.json" for number in range(budget))
    keys = (f"{_SLOTS}/{name}" for name in names if name not in taken)
    return next((key for key in keys if store.claim(key, slot)), None)


def remove_old_slots(store: Store, now: float) -> None:
    for name, entry in store.list(_SLOTS).files.items():
        if name[0].isdigit() and name < _hour(now - 86400):
            store.delete(entry.key)
