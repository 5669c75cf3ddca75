"""From what the user typed to a store."""

from __future__ import annotations

import errno
import os
import re
from pathlib import Path

from profsync.errors import Code, ProfsyncError, UsageError, missing_extra
from profsync.logdir.layout import PROFILE, STATE
from profsync.store.base import Store
from profsync.store.folder import FolderStore, folder_error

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
    real = os.path.realpath(store.root) if store.root else store.location
    tail = INNER_PATH.search(real)
    return open_store(real[: tail.start()] or "/") if tail and tail[2] else store


def require_folder(store: Store) -> Store:
    """Refuse a folder that is not there: a typo must not read as an empty one."""
    if store.root and not store.root.exists():
        raise ProfsyncError(
            Code.NOT_FOUND, f"{store.root} does not exist", "give the folder that holds plugins/profile"
        )
    if store.root and not store.root.is_dir():
        raise UsageError(f"{store.root} is a file, not a folder", "for one trace file, use: profsync import")
    return store


def check_writable(logdir: Store) -> None:
    """Refuse a logdir that plainly cannot take a run, before a worker is troubled. Creates nothing."""
    if logdir.root is None:
        logdir.list(STATE)
        return
    folder = logdir.root / PROFILE
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not existing.is_dir():
        number = errno.ENOTDIR
    elif os.statvfs(existing).f_flag & os.ST_RDONLY:
        number = errno.EROFS
    elif not os.access(existing, os.W_OK | os.X_OK):
        number = errno.EACCES
    else:
        return
    raise folder_error("write", str(existing), OSError(number, os.strerror(number)))


def identity(folder: Path | None) -> tuple[int, int] | None:
    """What two paths to one folder have in common, whatever links and mounts lie between."""
    try:
        status = os.stat(folder) if folder else None
    except OSError:
        return None
    return status and (status.st_dev, status.st_ino)


def same_folder(one: Store, one_key: str, other: Store, other_key: str) -> bool:
    if f"{one.location}/{one_key}".rstrip("/") == f"{other.location}/{other_key}".rstrip("/"):
        return True
    found = identity(one.root and one.root / one_key)
    return found is not None and found == identity(other.root and other.root / other_key)
