"""What a publisher brings: one host's files, and what to record about them."""

from __future__ import annotations

import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from profsync.errors import Code, LogdirError, TraceError
from profsync.limits import MIB
from profsync.logdir.layout import join
from profsync.logdir.receipts import FileRecord, Receipt
from profsync.store.base import Entry, Store
from profsync.store.folder import FolderStore, entry_of

_HASH_ASIDE = 16 * MIB


@contextmanager
def _blaming_source() -> Iterator[None]:
    """The source is a store too, and the logdir must not take the blame for it."""
    try:
        yield
    except LogdirError as error:
        raise TraceError(Code.IO_ERROR, error.message, error.fix) from error


class SourceFile:
    """One file to publish. It is read only when needed, and hashed while it is copied."""

    def __init__(self, store: Store, entry: Entry, suffix: str, *, derived: bool = False, sha256: str | None = None):
        self.suffix = suffix
        self.size = entry.size
        self.stamp = entry.stamp
        self.derived = derived
        self.source = join(store.location, entry.key)
        self.sha256 = sha256
        self.entry = entry
        self._store = store

    @classmethod
    def of_file(cls, path: Path, suffix: str, *, derived: bool = False) -> SourceFile:
        path = path.resolve()
        return cls(FolderStore(path.parent), entry_of(path.name, path.stat()), suffix, derived=derived)

    def fetch(self, scratch: Callable[[], Path]) -> Path:
        """A file on this machine. If that is a copy, the copy is read from now on."""
        with _blaming_source():
            path = self._store.fetch(self.entry, scratch)
        if self._store.remote:
            self._store, self.entry = FolderStore(path.parent), entry_of(path.name, os.stat(path))
        return path

    def chunks(self) -> Iterator[bytes]:
        digest = hashlib.sha256()
        with _blaming_source():
            if self.size < _HASH_ASIDE:
                for chunk in self._store.chunks(self.entry):
                    digest.update(chunk)
                    yield chunk
            else:
                with ThreadPoolExecutor(1, "hash") as hasher:
                    pending: Future[None] | None = None
                    for chunk in self._store.chunks(self.entry):
                        previous, pending = pending, hasher.submit(digest.update, chunk)
                        yield chunk
                        if previous:
                            previous.result()
        if self.sha256 not in (None, digest.hexdigest()):
            raise TraceError(
                Code.DAMAGED,
                f"{self.source} does not have the SHA-256 that its receipt records",
                "restore the file, or remove the receipt beside it to ship the file as it is",
            )
        self.sha256 = digest.hexdigest()

    def digest(self) -> str:
        if self.sha256 is None:
            deque(self.chunks(), maxlen=0)
        assert self.sha256 is not None
        return self.sha256

    def verify(self) -> None:
        """Raise TraceError if the file cannot be opened, or differs from the digest that came with it."""
        if self.sha256 is None:
            with _blaming_source():
                next(self._store.chunks(self.entry, 1), None)
        else:
            deque(self.chunks(), maxlen=0)

    def extends(self, record: FileRecord) -> bool:
        """Is this the recorded file, grown since?"""
        if self.size <= record.size:
            return False
        digest, left = hashlib.sha256(), record.size
        for chunk in self.chunks():
            digest.update(chunk[:left])
            left -= min(left, len(chunk))
        return digest.hexdigest() == record.sha256

    def record(self) -> FileRecord:
        return FileRecord(self.size, self.digest(), self.derived, "" if self.derived else self.stamp)


@dataclass(frozen=True)
class HostFiles:
    """`about` gives the origin, time, labels, capture settings and event count; its list of files is not used."""

    host: str
    files: tuple[SourceFile, ...]
    about: Receipt
