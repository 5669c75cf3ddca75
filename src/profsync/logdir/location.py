"""From what the user typed to a store."""

from __future__ import annotations

import os
import re
from concurrent import futures

from profsync.errors import UsageError, missing_extra
from profsync.logdir.layout import PROFILE
from profsync.store.base import Store
from profsync.store.folder import FolderStore
from profsync.threads import in_background

DEFAULT_LOGDIR = "./logs"

INNER_PATH = re.compile(r"/(plugins(/profile(/[^/]+)?)?)$")

_RESOLVE_SECONDS = 2.0

Location = str | os.PathLike[str]


def is_url(location: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+]*://", location) is not None


def open_store(location: Location, *, patient: bool = False) -> Store:
    """Check the spelling and a bucket's settings. The storage is not touched, since it may be down or hung.

    A command that runs until stopped is `patient`: credentials that it cannot use yet are an outage, to sit out.
    """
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
    bucket = BucketStore(text)
    if not patient:
        bucket.check_settings()
    return bucket


def open_logdir(location: Location, *, patient: bool = False) -> Store:
    """Like `open_store`, but `logs/plugins/profile[/RUN]` means `logs`: runs below the former would never be shown."""
    store = open_store(location, patient=patient)
    try:
        real = in_background("resolve", store.resolved).result(_RESOLVE_SECONDS) if patient else store.resolved()
    except futures.TimeoutError:  # Its mount is hung, so go by the spelling.
        real = store.location
    tail = INNER_PATH.search(real)
    return open_store(real[: tail.start()] or "/", patient=patient) if tail and tail[2] else store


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
