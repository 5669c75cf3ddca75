"""A store in S3, Google Cloud Storage or Azure Blob Storage, through obstore."""

from __future__ import annotations

import itertools
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
from obstore.store import from_url

from profsync.errors import Code, LogdirError, UsageError
from profsync.limits import MIB
from profsync.store.base import Entry, Listing, changed_while_read, join

_PART = 5 * MIB  # The smallest that S3 allows.
_RANGE = 8 * MIB


class BucketStore:
    remote = True

    def __init__(self, url: str) -> None:
        self.location = url.rstrip("/")
        # Left alone, obstore retries for three minutes. The callers have their own backoff.
        retry: Any = {"max_retries": 3, "retry_timeout": timedelta(seconds=10)}
        client: Any = {"connect_timeout": timedelta(seconds=5), "timeout": timedelta(seconds=30)}
        if any("_ENDPOINT" in name and value.startswith("http://") for name, value in os.environ.items()):
            client["allow_http"] = True
        try:
            self._store = from_url(self.location, retry_config=retry, client_options=client)
        except (BaseError, ValueError) as error:
            raise UsageError(
                f"cannot use the bucket {self.location}: {_summary(error)}",
                "write it like s3://BUCKET/PATH, and set the provider's usual variables (docs/storage.md)",
            ) from error

    def resolved(self) -> str:
        return self.location

    def identity(self, folder: str = "") -> str:
        return join(self.location, folder)

    def holds(self, folder: str) -> bool:
        return True

    def check_exists(self) -> None:
        """Any listing of a missing bucket fails by itself."""

    def check_writable(self, folder: str) -> None:
        self.list(join(folder, ".profsync"))  # Short of writing, a cheap listing is all that can be tried.

    def list(self, folder: str, starts: tuple[str, ...] = ("",)) -> Listing:
        with self._failing("list", folder):
            found = obstore.list_with_delimiter(self._store, folder or None)
        entries = (_entry(meta) for meta in found["objects"] if meta["path"] != folder)
        folders = (key.rpartition("/")[2] for key in found["common_prefixes"])
        files = {entry.name: entry for entry in entries if entry.name.startswith(starts)}
        return Listing(files, [name for name in folders if name.startswith(starts)])

    def walk(
        self, folder: str, *, skip: Callable[[str], bool], on_error: Callable[[str, LogdirError], None]
    ) -> Iterator[tuple[str, dict[str, Entry]]]:
        folders: dict[str, dict[str, Entry]] = {}
        try:
            with self._failing("list", folder):
                for meta in itertools.chain.from_iterable(obstore.list(self._store, folder or None, chunk_size=1000)):
                    parent, _, name = meta["path"].rpartition("/")
                    folders.setdefault(parent, {})[name] = _entry(meta)
        except LogdirError as error:
            on_error(folder, error)
            return
        for key, files in folders.items():
            if not any(map(skip, itertools.accumulate(filter(None, key.split("/")), join))):
                # Consoles and FUSE mounts mark a folder with an empty object of its name.
                yield key, {name: entry for name, entry in files.items() if entry.size or entry.key not in folders}

    def watch(self, wake: threading.Event) -> None:
        return None

    def read(self, key: str) -> bytes | None:
        with self._failing("read", key), suppress(FileNotFoundError):
            return bytes(obstore.get(self._store, key).bytes())
        return None

    def chunks(self, entry: Entry, size: int | None = None) -> Iterator[bytes]:
        size = size or _RANGE
        # In ranges, so that the deadline bounds a stall and not the size of a file.
        for start in range(0, entry.size, size):
            with self._failing("read", entry.key):
                part = obstore.get(self._store, entry.key, options={"range": (start, min(start + size, entry.size))})
                if _entry(part.meta).stamp != entry.stamp:
                    raise changed_while_read(join(self.location, entry.key))
                chunk = bytes(part.bytes())
            yield chunk

    def fetch(self, entry: Entry, scratch: Callable[[], Path]) -> Path:
        copy = scratch() / entry.name
        with copy.open("wb") as file:
            file.writelines(self.chunks(entry))
        return copy

    def is_locked(self, key: str) -> bool:
        return False

    def claim(self, key: str, data: bytes) -> bool:
        return self.put(key, [data], replace=False)

    def put(self, key: str, chunks: Iterable[bytes], *, replace: bool) -> bool:
        chunks = iter(chunks)
        head = bytearray()
        while len(head) <= _PART and (chunk := next(chunks, None)) is not None:
            head += chunk
        with self._failing("write", key):
            if len(head) <= _PART:
                try:
                    obstore.put(self._store, key, bytes(head), mode="overwrite" if replace else "create")
                except (AlreadyExistsError, PreconditionError):
                    return False
                return True
            # Create-if-absent would hold the whole file in memory. Only claims race, and they are small.
            if not replace:
                with suppress(FileNotFoundError):
                    obstore.head(self._store, key)
                    return False
            parts = itertools.chain([bytes(head)], chunks)
            del head
            obstore.put(self._store, key, parts, chunk_size=_PART, max_concurrency=2)
        return True

    def delete(self, key: str) -> None:
        with self._failing("remove", key), suppress(FileNotFoundError):
            obstore.delete(self._store, key)

    def tidy(self, folder: str, *, remove_if_empty: bool = False) -> None:
        """A bucket has no folders, and only its lifecycle rules can remove unfinished uploads."""

    def keeping_times(self) -> AbstractContextManager[None]:
        return nullcontext()

    @contextmanager
    def _failing(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            raise LogdirError(
                Code.LOGDIR_UNAVAILABLE,
                f"cannot {action} {join(self.location, key)}: {_summary(error)}",
                "check that the bucket exists, and the credentials, region and endpoint (docs/storage.md)",
            ) from error


def _entry(meta: Any) -> Entry:
    modified = meta["last_modified"].timestamp()
    tag = (meta["e_tag"] or str(int(modified))).strip('"')
    return Entry(meta["path"], meta["size"], modified, f"{meta['size']}-{tag}")


def _summary(error: Exception) -> str:
    """The cause without obstore's debug dump, and without query strings, which can hold a signature."""
    return re.sub(r"\?\S+", "", " ".join(str(error).partition("Debug source:")[0].split()))[:400]
