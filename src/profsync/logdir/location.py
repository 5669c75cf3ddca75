"""From what the user typed to a store."""

from __future__ import annotations

import os
import re

from profsync.errors import UsageError, missing_extra
from profsync.logdir.layout import PROFILE
from profsync.store.base import Store
from profsync.store.folder import FolderStore

DEFAULT_LOGDIR = "./logs"

INNER_PATH = re.compile(r"/(plugins(/profile(/[^/]+)?)?)$")

Location = str | os.PathLike[str]


def is_url(location: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+]*://", location) is not None


def open_store(location: Location) -> Store:
    """Check the spelling alone. The storage is not touched, since it may be down or hung."""
    text = os.fspath(location)
    if not text:
        raise UsageError("an empty path was given", "give a folder, or an s3://, gs:// or az:// URL")
    if not is_url(text):
        return FolderStore(os.path.expanduser(text))
    if not text.startswith(("s3://", "gs://", "az://")):
        raise UsageError(
            f"{text.partition('://')[0]}:// is not a kind of storage that profsync knows",
            "give a folder, or an s3://, gs:// or az:// URL",
        )
    try:
        from profsync.store.bucket import BucketStore
    except ImportError as error:
        raise missing_extra("cloud", "a bucket") from error
    return BucketStore(text)


def open_logdir(location: Location) -> Store:
    """Like `open_store`, but `logs/plugins/profile[/RUN]` means `logs`: runs below the former would never be shown."""
    store = open_store(location)
    real = store.resolved()
    tail = INNER_PATH.search(real)
    return open_store(real[: tail.start()] or "/") if tail and tail[2] else store


def require_folder(store: Store) -> Store:
    store.check_exists()
    return store


def check_writable(logdir: Store) -> None:
    """Refuse a logdir that plainly cannot take a run, before a worker is troubled. Creates nothing."""
    logdir.check_writable(PROFILE)


def same_folder(one: Store, one_key: str, other: Store, other_key: str) -> bool:
    if f"{one.location}/{one_key}".rstrip("/") == f"{other.location}/{other_key}".rstrip("/"):
        return True
    found = one.identity(one_key)
    return found is not None and found == other.identity(other_key)
