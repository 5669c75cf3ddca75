"""A store on a file system: write beside the target, fsync, then link or rename."""

from __future__ import annotations

import errno
import fcntl
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from profsync.errors import Code, LogdirError, ProfsyncError, UsageError
from profsync.limits import MIB
from profsync.names import random_id
from profsync.store.base import (
    STAGED,
    Answers,
    Entry,
    Listener,
    Listing,
    NoSpace,
    OutOfReach,
    Write,
    changed_while_read,
    join,
    put_each,
)
from profsync.writeback import with_writeback

_CHUNK = 2 * MIB
_WORTH_A_FULL_SYNC = 8  # Writes.
_UNSUPPORTED = {errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EXDEV}
_FIXES = {
    errno.ENOSPC: "free some space there, for example with: profsync prune LOGDIR --keep 100",
    errno.EDQUOT: "free some space there, for example with: profsync prune LOGDIR --keep 100",
    errno.EROFS: "mount it read-write, or choose another folder",
    errno.EACCES: f"give uid {os.getuid()} access to it, or choose another folder",
    errno.ENOTDIR: "a part of that path is a file: choose a folder",
    errno.EEXIST: "a part of that path is a file: choose a folder",
}


def entry_of(key: str, status: os.stat_result) -> Entry:
    # Unlike the modification time, the change time cannot be set back by `cp -p`.
    return Entry(key, status.st_size, status.st_mtime, f"{status.st_size}-{status.st_ctime_ns}")


class FolderStore:
    remote = False

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.location = os.path.abspath(root)

    def resolved(self) -> str:
        return os.path.realpath(self.location)

    def identity(self, folder: str = "") -> Hashable | None:
        try:
            status = os.stat(self._path(folder))
        except OSError:
            return None
        return status.st_dev, status.st_ino

    def holds(self, folder: str) -> bool:
        real = Path(os.path.realpath(self._path(folder)))
        return real.is_relative_to(self.resolved()) and not any(map(os.path.isfile, (real, *real.parents)))

    def check_exists(self) -> None:
        with self._failing("list", ""):
            if not Path(self.location).exists():
                fix = "give the folder that holds plugins/profile"
                raise ProfsyncError(Code.NOT_FOUND, f"{self.location} does not exist", fix)
        if not os.path.isdir(self.location):
            raise UsageError(f"{self.location} is a file, not a folder", "for one trace file, use: profsync import")

    def check_writable(self, folder: str) -> None:
        wanted = Path(self._path(folder))
        existing = next(path for path in (wanted, *wanted.parents) if os.path.lexists(path))
        if not existing.is_dir():
            number = errno.ENOTDIR
        elif os.statvfs(existing).f_flag & os.ST_RDONLY:
            number = errno.EROFS
        elif not os.access(existing, os.W_OK | os.X_OK):
            number = errno.EACCES
        else:
            return
        raise folder_error("write", str(existing), OSError(number, os.strerror(number)))

    def list(self, folder: str, starts: tuple[str, ...] = ("",)) -> Listing:
        listing = Listing()
        with self._failing("list", folder), suppress(FileNotFoundError), os.scandir(self._path(folder)) as found:
            for item in found:
                if not item.name.startswith(starts):
                    continue
                if item.is_dir(follow_symlinks=False):
                    listing.folders.append(item.name)
                elif item.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        listing.files[item.name] = entry_of(join(folder, item.name), item.stat(follow_symlinks=False))
        return listing

    def folder_entries(self, folder: str) -> Iterator[Entry]:
        with self._failing("list", folder), suppress(FileNotFoundError), os.scandir(self._path(folder)) as found:
            for item in found:
                with suppress(FileNotFoundError):
                    if item.is_dir(follow_symlinks=False):
                        yield entry_of(join(folder, item.name), item.stat(follow_symlinks=False))

    def walk(
        self, folder: str, *, skip: Callable[[str], bool], on_error: Callable[[str, LogdirError], None]
    ) -> Iterator[tuple[str, dict[str, Entry]]]:
        waiting = [folder]
        while waiting:
            folder = waiting.pop()
            try:
                listing = self.list(folder)
            except LogdirError as error:
                on_error(folder, error)
                continue
            if listing.files:
                yield folder, listing.files
            below = (join(folder, name) for name in sorted(listing.folders, reverse=True))
            waiting.extend(key for key in below if not skip(key))

    def watch(self, wake: threading.Event) -> Listener:
        from profsync.store.changes import FolderListener  # Only a watcher pays for importing watchdog.

        return FolderListener(self, wake)

    def read(self, key: str) -> bytes | None:
        with (
            self._failing("read", key),
            suppress(FileNotFoundError),
            open(self._path(key), "rb", buffering=0, opener=_open) as file,
        ):
            return file.read()
        return None

    def chunks(self, entry: Entry, size: int | None = None) -> Iterator[bytes]:
        with self._failing("read", entry.key), open(self._path(entry.key), "rb", buffering=0, opener=_open) as file:
            left = entry.size
            while left and (chunk := file.read(min(left, size or _CHUNK))):
                left -= len(chunk)
                yield chunk
            if left or entry_of(entry.key, os.fstat(file.fileno())).stamp != entry.stamp:
                raise changed_while_read(self._path(entry.key))

    def fetch(self, entry: Entry, scratch: Callable[[], Path]) -> Path:
        return Path(self._path(entry.key))

    def is_locked(self, key: str) -> bool:
        with self._failing("read", key), suppress(FileNotFoundError), open(self._path(key), "rb", opener=_open) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def claim(self, key: str, data: bytes) -> bool:
        return self._put(Write(key, [data], "claim"))

    def put(self, key: str, chunks: Iterable[bytes], *, replace: bool) -> bool:
        return self._put(Write(key, chunks, "replace" if replace else "create"))

    def _put(self, write: Write) -> bool:
        target = self._path(write.key)
        folder = os.path.dirname(target)
        with self._failing("write", write.key):
            _make_folders(folder)
            with _staged(target) as (descriptor, staged):
                _write(descriptor, write.chunks)
                os.fsync(descriptor)
                if not _name(staged, target, write):
                    return False
            _sync_folder(folder)
        return True

    def put_all(self, writes: Sequence[Write]) -> Answers:
        """Stage them all, sync the file system, name them all, and sync it again."""
        disk = _local_disk(self.location) if len(writes) >= _WORTH_A_FULL_SYNC else None
        if disk is None:
            return put_each(self, writes)
        answers: Answers = [False] * len(writes)
        staged = {}
        try:
            with self._failing("write", ""), _syncing(self.location) as sync, ExitStack() as stack:
                for number, write in enumerate(writes):
                    target = self._path(write.key)
                    try:
                        if not os.path.isdir(folder := os.path.dirname(target)):
                            os.makedirs(folder, exist_ok=True)
                        descriptor, path = stack.enter_context(_staged(target))
                        if os.fstat(descriptor).st_dev == disk:
                            _write(descriptor, write.chunks)
                            staged[number] = path
                        else:  # Another file system is mounted within.
                            answers[number] = self._put(write)
                    except Exception as error:
                        answers[number] = _as_answer(error, target)
                sync()
                for number, path in staged.items():
                    target = self._path(writes[number].key)
                    try:
                        answers[number] = _name(path, target, writes[number])
                    except Exception as error:
                        answers[number] = _as_answer(error, target)
                stack.close()
                sync()
        except LogdirError as error:
            return [error] * len(writes)
        return answers

    def delete(self, key: str) -> None:
        with self._failing("remove", key), suppress(FileNotFoundError):
            try:
                os.unlink(self._path(key))
            except PermissionError as error:  # Workers make folders with mode 0755, so it is mostly the uid.
                owner = os.stat(os.path.dirname(self._path(key))).st_uid
                if owner == os.geteuid():
                    raise
                raise LogdirError(
                    Code.LOGDIR_UNAVAILABLE,
                    f"{folder_error('remove', self._path(key), error)}. "
                    f"Its folder belongs to uid {owner} and profsync runs as uid {os.geteuid()}",
                    "run both as one uid, or capture with profsync, which makes its own folders",
                ) from error

    def tidy(self, folder: str, *, remove_if_empty: bool = False) -> None:
        path = self._path(folder)
        with suppress(OSError):
            for name in filter(STAGED.fullmatch, os.listdir(path)):
                # A live writer holds a lock on its file, and the kernel drops that when the writer dies.
                with suppress(OSError), open(f"{path}/{name}", "rb", opener=_open) as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    os.unlink(file.name)
            if remove_if_empty and folder:
                os.rmdir(path)

    @contextmanager
    def keeping_times(self) -> Iterator[None]:
        with self._failing("list", ""):
            before = os.stat(self.location)
        try:
            yield
        finally:
            with suppress(OSError):
                os.utime(self.location, ns=(before.st_atime_ns, before.st_mtime_ns))

    def _path(self, key: str) -> str:
        return f"{self.location}/{key}" if key else self.location

    @contextmanager
    def _failing(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise folder_error(action, self._path(key), error) from error


def folder_error(action: str, path: str, error: OSError) -> LogdirError:
    kinds = {errno.ENOSPC: NoSpace, errno.EDQUOT: NoSpace, errno.EACCES: OutOfReach, errno.EPERM: OutOfReach}
    return kinds.get(error.errno or 0, LogdirError)(
        Code.LOGDIR_UNAVAILABLE,
        f"cannot {action} {path} on {os.uname().nodename}: {error.strerror or error}",
        _FIXES.get(error.errno or 0, "check that the folder is mounted and healthy"),
    )


def _open(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def _make_folders(folder: str) -> None:
    if not os.path.isdir(folder):
        parent = os.path.dirname(folder)
        _make_folders(parent)
        os.makedirs(folder, exist_ok=True)
        _sync_folder(parent)


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED | {errno.EINVAL}:  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


@contextmanager
def _staged(target: str) -> Iterator[tuple[int, str]]:
    """Open a dotted file beside the target. A staging folder would be listed as a run."""
    folder, name = os.path.split(target)
    while True:
        path = f"{folder}/.{name[:50]}.profsync-{random_id(8)}.partial"
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if os.path.lexists(path):  # Else another process tidied it away before it was locked.
                yield descriptor, path
                return
        finally:
            with suppress(FileNotFoundError):
                os.unlink(path)
            os.close(descriptor)


def _write(descriptor: int, chunks: Iterable[bytes]) -> None:
    for chunk in with_writeback(descriptor, chunks):
        rest = memoryview(chunk)
        while rest:
            rest = rest[os.write(descriptor, rest) :]


def _local_disk(folder: str) -> int | None:
    """The folder's device, if it is one on which syncfs does all that fsync does. On FUSE, for one, it does not."""
    try:
        device = os.stat(folder).st_dev
    except OSError:
        return None
    return device if sys.platform == "linux" and os.major(device) else None


@contextmanager
def _syncing(folder: str) -> Iterator[Callable[[], None]]:
    """Yield a function that syncs the folder's whole file system, and raises if any write has failed since now."""
    import ctypes

    def sync() -> None:
        if syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    syncfs = ctypes.CDLL(None, use_errno=True).syncfs
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield sync
    finally:
        os.close(descriptor)


def _as_answer(error: Exception, target: str) -> Exception:
    return folder_error("write", target, error) if isinstance(error, OSError) else error


def _name(staged: str, target: str, write: Write) -> bool:
    if write.mode != "replace":
        return _link(staged, target, is_claim=write.mode == "claim")
    _rename(staged, target)
    return True


def _link(staged: str, target: str, *, is_claim: bool) -> bool:
    try:
        try:
            os.link(staged, target)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            # No hard links, as on gcsfuse. Publishers race only for claims, so only those reserve their name.
            if is_claim:
                _reserve(staged, target)
            elif os.path.lexists(target):
                return False
            else:
                _rename(staged, target)
    except FileExistsError:
        return False
    return True


def _reserve(staged: str, target: str) -> None:
    os.close(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
    try:
        _rename(staged, target)
    except BaseException:
        os.unlink(target)
        raise


def _rename(staged: str, target: str) -> None:
    try:
        os.replace(staged, target)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        raise LogdirError(
            Code.LOGDIR_UNSAFE,
            f"the file system of {os.path.dirname(target)} cannot rename, so a reader could see half a file",
            "if it is a mounted bucket, give the bucket's URL (s3://, gs:// or az://) as the logdir",
        ) from error
