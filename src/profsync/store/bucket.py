"""A store in S3, Google Cloud Storage or Azure Blob Storage, through obstore."""

from __future__ import annotations

import itertools
import logging
import math
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import obstore
from obstore.exceptions import (
    AlreadyExistsError,
    BaseError,
    InvalidPathError,
    PreconditionError,
    UnknownConfigurationKeyError,
)
from obstore.store import from_url

from profsync.errors import Code, LogdirError, UsageError
from profsync.limits import KIB, MIB
from profsync.store.base import Answers, Entry, Listing, OutOfReach, Write, changed_while_read, join, put_each

log = logging.getLogger(__name__)

_PART = 5 * MIB  # The smallest that S3 allows.
_RANGE = 8 * MIB

# obstore's timeout is for a whole request. A small one should show an outage soon, and a bulk one must be able to
# share a slow link: eight parts at once take three minutes at 2 Mbit/s.
_BULK_BYTES = 256 * KIB
_TIMEOUT = "30s"
_BULK_TIMEOUT = "5m"

# Left alone, obstore retries for three minutes. The callers have their own backoff.
_RETRY = {"max_retries": 3, "retry_timeout": timedelta(seconds=10)}
# GCS takes about one write a second to a name, and a receipt is completed sooner than that after its claim.
_GCS_RETRY = _RETRY | {
    "max_retries": 6,
    "backoff": {"init_backoff": timedelta(seconds=1), "max_backoff": timedelta(seconds=2), "base": 2},
}

_CHECK_SETTINGS = "check that the bucket exists, and the credentials, region and endpoint (docs/reference/storage.md)"
_NO_BULK_DELETE = "if the store has no DeleteObjects, set AWS_DISABLE_BULK_DELETE=true; else allow s3:DeleteObject"

_VARIABLES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
# Once given any of these, obstore reads none of them from the environment.
_CLIENT_OPTION = re.compile(
    r"allow_(http|invalid_certificates)|(connect_|read_|pool_idle_)?timeout|pool_max_idle_per_host|user_agent"
    r"|proxy_(url|ca_certificate|excludes)|http[12]_only|http2_keep_alive_(interval|timeout|while_idle)"
    r"|default_content_type|randomize_addresses"
)
_UNUSABLE_KEY = re.compile(r"[\x00-\x1f\x7f]|//|(^|/)\.\.?(/|$)")


class BucketStore:
    """It connects at first use and again after any failure, so credentials may come late or be mended."""

    remote = True

    def __init__(self, url: str) -> None:
        self.location = url.rstrip("/")
        self._scheme, _, path = self.location.partition("://")
        if not path or path.startswith("/") or _UNUSABLE_KEY.search(path):
            raise UsageError(f"{url} is not a bucket's URL", "write it like s3://BUCKET/PATH, with no empty part")
        self._clients: dict[bool, Any] = {}
        self._passed_over: set[str] = set()

    def check_settings(self) -> None:
        """Raise UsageError if the credentials are plainly unusable. Sends nothing."""
        try:
            self._client()
        except LogdirError as error:
            raise UsageError(error.message, error.fix) from error

    def resolved(self) -> str:
        return self.location

    def identity(self, folder: str = "") -> str:
        return join(self.location, folder)

    def holds(self, folder: str) -> bool:
        return not _UNUSABLE_KEY.search(folder)

    def check_exists(self) -> None:
        """Any listing of a missing bucket fails by itself."""

    def check_writable(self, folder: str) -> None:
        self.list(join(folder, ".profsync"))  # Short of writing, a cheap listing is all that can be tried.

    def list(self, folder: str, starts: tuple[str, ...] = ("",)) -> Listing:
        try:
            with self._failing("list", folder):
                found = obstore.list_with_delimiter(self._client(), folder or None)
            metas, below = found["objects"], [key.rpartition("/")[2] for key in found["common_prefixes"]]
        except OutOfReach:
            metas, below = self._list_past_empty_name(folder)
        entries = (_entry(meta) for meta in metas if meta["path"] != folder)
        files = {entry.name: entry for entry in entries if entry.name.startswith(starts)}
        return Listing(files, [name for name in below if name.startswith(starts)])

    def folder_entries(self, folder: str) -> Iterator[Entry]:
        """A bucket's folders have no times, so this lists all their files, and holds only a total of each."""
        try:
            totals = _folder_totals(folder, self._everything(folder))
        except OutOfReach:  # Such a key fails its whole listing, which leaves only the folders' names.
            totals = dict.fromkeys(self.list(folder).folders, (0, math.inf))
        return (Entry(join(folder, name), size, last, f"{size}-{last}") for name, (size, last) in totals.items())

    def _list_past_empty_name(self, folder: str) -> tuple[Any, Any]:
        """obstore fails a whole listing for one key like `FOLDER//x`. Those sort just before `FOLDER/0`."""
        metas, below = [], set()
        for meta in self._everything(folder, after=join(folder, "0")):
            name, deeper, _ = meta["path"].removeprefix(folder).lstrip("/").partition("/")
            if deeper:
                below.add(name)
            else:
                metas.append(meta)
        if folder not in self._passed_over:
            self._passed_over.add(folder)
            log.warning("passing over keys like %r, which no path can name", f"{join(self.location, folder)}//...")
        return metas, sorted(below)

    def _everything(self, folder: str, after: str | None = None) -> Iterator[Any]:
        with self._failing("list", folder):
            for page in obstore.list(self._client(), folder or None, offset=after, chunk_size=1000):
                yield from page

    def walk(
        self, folder: str, *, skip: Callable[[str], bool], on_error: Callable[[str, LogdirError], None]
    ) -> Iterator[tuple[str, dict[str, Entry]]]:
        folders: dict[str, dict[str, Entry]] = {}
        below: Iterable[str] = ()
        try:
            try:
                for entry in map(_entry, self._everything(folder)):
                    folders.setdefault(entry.folder, {})[entry.name] = entry
            except OutOfReach:  # Close in on the bad key a level at a time, so that it hides nothing else.
                listing = self.list(folder)
                folders = {folder: listing.files} if listing.files else {}
                below = [join(folder, name) for name in listing.folders]
        except LogdirError as error:
            on_error(folder, error)
            return
        # Consoles and FUSE mounts mark a folder with an empty object of its name.
        marks = {*folders, *below}
        for key, files in folders.items():
            if not any(map(skip, itertools.accumulate(filter(None, key.split("/")), join))):
                yield key, {name: entry for name, entry in files.items() if entry.size or entry.key not in marks}
        for key in itertools.filterfalse(skip, below):
            yield from self.walk(key, skip=skip, on_error=on_error)

    def watch(self, wake: threading.Event) -> None:
        return None

    def read(self, key: str) -> bytes | None:
        with self._failing("read", key), suppress(FileNotFoundError):
            return bytes(obstore.get(self._client(), key).bytes())
        return None

    def chunks(self, entry: Entry, size: int | None = None) -> Iterator[bytes]:
        # In ranges, so that the deadline bounds a stall and not the size of a file.
        step = size or _RANGE
        for start in range(0, entry.size, step):
            with self._failing("read", entry.key):
                end = min(start + step, entry.size)
                part = obstore.get(self._client(end - start), entry.key, options={"range": (start, end)})
                if _entry(part.meta).stamp != entry.stamp:
                    raise changed_while_read(join(self.location, entry.key))
                # A caller that names a size may pause for long, and must not hold a connection meanwhile.
                yield from [bytes(part.bytes())] if size else map(bytes, part.stream(min_chunk_size=MIB))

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
                    obstore.put(self._client(len(head)), key, bytes(head), mode="overwrite" if replace else "create")
                except (AlreadyExistsError, PreconditionError):
                    return False
                return True
            # Create-if-absent would hold the whole file in memory. Only claims race, and they are small.
            if not replace:
                with suppress(FileNotFoundError):
                    obstore.head(self._client(), key)
                    return False
            parts = itertools.chain([bytes(head)], chunks)
            del head
            obstore.put(self._client(_PART), key, parts, chunk_size=_PART, max_concurrency=2)
        return True

    def put_all(self, writes: Sequence[Write]) -> Answers:
        return put_each(self, writes)

    def delete(self, key: str) -> None:
        is_bulk = self._scheme == "s3"  # obstore asks S3 for a bulk delete, even of one key.
        with self._failing("remove", key, _NO_BULK_DELETE if is_bulk else _CHECK_SETTINGS), suppress(FileNotFoundError):
            obstore.delete(self._client(), key)

    def tidy(self, folder: str, *, remove_if_empty: bool = False) -> None:
        """A bucket has no folders, and only its lifecycle rules can remove unfinished uploads."""

    def keeping_times(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _client(self, size: int = 0) -> Any:
        """The client for a request that moves this many bytes."""
        bulk = size > _BULK_BYTES
        if (client := self._clients.get(bulk)) is None:
            try:
                client = self._clients[bulk] = self._connect(_BULK_TIMEOUT if bulk else _TIMEOUT)
            except (BaseError, OSError, ValueError) as error:
                raise LogdirError(
                    Code.LOGDIR_UNAVAILABLE,
                    f"cannot use the bucket {self.location}: {_summary(error)}",
                    "set the provider's usual variables, with credentials that docs/reference/storage.md lists",
                ) from error
        return client

    def _connect(self, timeout: str) -> Any:
        start = _VARIABLES[self._scheme]
        config: Any = {}
        client: Any = {"connect_timeout": "5s", "timeout": timeout}
        for name, value in _settings(start).items():
            if "_ENDPOINT" in name and value.startswith("http://"):
                client.setdefault("allow_http", True)
            if _CLIENT_OPTION.fullmatch(option := name.removeprefix(start).lower()):
                client[option] = value
            elif value != os.environ.get(name, "") and self._knows(name.lower()):  # It reads the environment itself.
                config[name.lower()] = value
        retry: Any = _GCS_RETRY if self._scheme == "gs" else _RETRY
        return from_url(self.location, config=config, client_options=client, retry_config=retry)

    def _knows(self, option: str) -> bool:
        """obstore passes over a variable that it does not know, but refuses it as an argument. Sends nothing."""
        config: Any = {option: ""}
        try:
            from_url(self.location, config=config)
        except BaseError as error:
            return not isinstance(error, UnknownConfigurationKeyError)
        return True

    @contextmanager
    def _failing(self, action: str, key: str, fix: str = _CHECK_SETTINGS) -> Iterator[None]:
        try:
            yield
        except InvalidPathError as error:
            message = f"cannot {action} {join(self.location, key)}: {_summary(error)}"
            raise OutOfReach(Code.LOGDIR_UNAVAILABLE, message, "remove that key with the provider's tools") from error
        except (BaseError, OSError, ValueError) as error:
            self._clients = {}
            raise LogdirError(
                Code.LOGDIR_UNAVAILABLE,
                f"cannot {action} {join(self.location, key)}: {_summary(error)}",
                fix,
            ) from error
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # Rust's, which is no Exception and cannot be imported.
                raise
            self._clients = {}
            raise LogdirError(
                Code.LOGDIR_UNAVAILABLE,
                f"cannot {action} {join(self.location, key)}: its settings make no valid request ({_summary(error)})",
                "look for a stray character in the credentials and the region, and begin an endpoint with https://",
            ) from error


def _settings(start: str) -> dict[str, str]:
    """A provider's variables, less the newline that `echo` leaves. A mounted Secret wins, since it follows changes."""
    found = {name: value for name, value in os.environ.items() if name.startswith(start)}
    if folder := os.environ.get("PROFSYNC_BUCKET_SECRET"):
        found |= {path.name: path.read_text("utf-8-sig") for path in Path(folder).glob(f"{start}*")}
    return {name: value.strip() for name, value in found.items()}


def _folder_totals(folder: str, metas: Iterable[Any]) -> dict[str, tuple[int, float]]:
    """The bytes in each folder below this one, and the time of its last write."""
    totals: dict[str, tuple[int, float]] = {}
    for meta in metas:
        name, deeper, _ = meta["path"].removeprefix(folder).lstrip("/").partition("/")
        if deeper:
            size, last = totals.get(name, (0, 0.0))
            totals[name] = size + meta["size"], max(last, meta["last_modified"].timestamp())
    return totals


def _entry(meta: Any) -> Entry:
    modified = meta["last_modified"].timestamp()
    tag = (meta["e_tag"] or str(int(modified))).strip('"')
    return Entry(meta["path"], meta["size"], modified, f"{meta['size']}-{tag}")


def _summary(error: BaseException) -> str:
    """The cause without obstore's debug dump, and without query strings, which can hold a signature."""
    return re.sub(r"\?\S+", "", " ".join(str(error).partition("Debug source:")[0].split()))[:400]
