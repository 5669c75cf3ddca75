"""The record of what was pruned, so that a spool which still holds it does not ship it again."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

from profsync.errors import ProfsyncError
from profsync.logdir import receipts
from profsync.logdir.layout import STATE, Run, join
from profsync.store.base import Store


@dataclass(frozen=True, kw_only=True)
class Tombstone:
    """It lists digests, so that new data under a pruned run's name is still shipped."""

    version: int = receipts.VERSION
    run: str
    sha256: list[str]


def _key(run: Run) -> str:
    return f"{STATE}/pruned/{hashlib.sha256(run.label.encode(errors='replace')).hexdigest()[:32]}.json"


def pruned_digests(store: Store, run: Run) -> set[str]:
    data = store.read(_key(run))
    try:
        return set(receipts.decode(data, Tombstone, join(store.location, _key(run))).sha256) if data else set()
    except ProfsyncError:
        return set()  # Shipping a run again is the lesser harm.


def bury(store: Store, run: Run, digests: Iterable[str]) -> None:
    tombstone = Tombstone(run=run.label, sha256=sorted(pruned_digests(store, run).union(digests)))
    store.put(_key(run), [receipts.encode(tombstone)], replace=True)
