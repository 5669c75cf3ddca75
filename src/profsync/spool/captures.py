"""The folders of profsync's own captures, `SPOOL/.profsync/ID/`: their states, and who may touch them in each.

A folder holds one window's files and an intent file. Its owner keeps that file locked, so an unlocked one is an orphan.
"""

from __future__ import annotations

import fcntl
import itertools
import logging
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from typing import BinaryIO

from profsync.errors import CaptureError, Code, ProfsyncError
from profsync.logdir import layout, receipts
from profsync.logdir.layout import PROFILE, RECEIPT, STATE
from profsync.logdir.receipts import Receipt
from profsync.names import WINDOW_NOTE, check_name, random_id
from profsync.store.folder import FolderStore

log = logging.getLogger(__name__)

DEFAULT_SPOOL = "/tmp/tensorboard"
INTENT = "intent.json"


class State(str, Enum):
    RECORDING = "recording"  # The worker has been asked, and whatever it writes is wanted.
    ON_TRIAL = "on_trial"  # A hunt's window, which is wanted only if the hunt says so.
    KEPT = "kept"  # It holds a whole trace, on its way to the logdir.
    DISCARDED = "discarded"  # Unwanted. It stays only so that what a worker writes late is not shipped.
    RELEASED = "released"  # The intent is gone, so the files are shipped like anyone's.
    REMOVED = "removed"

    @property
    def is_wanted(self) -> bool:
        return self in (State.RECORDING, State.KEPT)


TRANSITIONS = {
    State.RECORDING: {State.KEPT, State.DISCARDED},
    State.ON_TRIAL: {State.KEPT, State.DISCARDED},
    State.KEPT: {State.DISCARDED, State.RELEASED},
    State.DISCARDED: {State.REMOVED},
    State.RELEASED: set(),
    State.REMOVED: set(),
}


@dataclass(frozen=True, kw_only=True)
class Intent:
    """What another process needs to finish the capture.

    Once a window is over, the worker writes its files whatever becomes of the call. They can come up to `late_until`.
    Version 0.1 has no `state`, and goes by `keep` alone.
    """

    version: int = receipts.VERSION
    id: str
    run: str
    host: str
    about: Receipt
    chrome_trace: bool = False
    state: State = State.RECORDING
    keep: bool = True
    late_until: float = 0.0


def is_held(folder: Path, *, adopting: bool) -> bool:
    """Must a scan leave this folder alone? A process that is `adopting` finishes the orphans itself."""
    if not os.path.lexists(folder / INTENT):
        return False
    orphan = None if adopting else intent_of(folder)
    return not (orphan and orphan.state.is_wanted)


def is_being_captured(spool: Path) -> bool:
    """Is a capture open on a worker that writes loose files? That capture will take them."""
    with suppress(OSError):
        for note in spool.glob(WINDOW_NOTE.format("*")):
            with suppress(FileNotFoundError, PermissionError), note.open("rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    return True
    return False


def intent_of(folder: Path) -> Intent | None:
    """The intent of an orphan. None if the folder has an owner, or no intent that can be read."""
    with suppress(OSError, ProfsyncError), (folder / INTENT).open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return _decode(file.read(), file.name)
    return None


def _decode(data: bytes, path: str) -> Intent:
    intent = receipts.decode(data, Intent, path)
    check_name(intent.run, "the run")
    check_name(intent.host, "the host")
    return replace(intent, state=State.DISCARDED) if intent.state.is_wanted and not intent.keep else intent


class CaptureFolder:
    """A folder that this process owns, until it is removed, released or left."""

    def __init__(self, path: Path, intent: Intent, lock: BinaryIO | None, worker_path: str = "") -> None:
        self.path = path
        self.intent = intent
        self.worker_root = f"{worker_path}/{PROFILE}"
        # Where workers write: 2.4 and later to the first, 2.2 and 2.3 to the second.
        self.run_keys = (f"{PROFILE}/{intent.run}", f"{PROFILE}/{PROFILE}/{intent.run}")
        self._lock = lock
        self._elsewhere: Path | None = None

    @property
    def state(self) -> State:
        return self.intent.state

    def files(self, host: str | None = None) -> dict[str, Path]:
        """One host's files, by suffix. Without a name, those of the window's own host."""
        host = host or self.intent.host
        return {name.removeprefix(host): path for name, path in self._all().items() if name.startswith(f"{host}.")}

    def hosts(self) -> list[str]:
        """Those that have a trace. A server of several processes gives a host for each."""
        return list(layout.best_traces(self._all()))

    def about(self, host: str) -> Receipt:
        about = self.intent.about
        return replace(about, origin=about.origin.removesuffix(self.intent.host) + host)

    def save(self, host: str, suffix: str, chunks: Iterable[bytes]) -> None:
        """Keep a file that profsync has at hand. That must work without a spool, too, or with a full one."""
        partial = self.path / self.run_keys[0] / f".{host}{suffix}.partial"
        size = 0
        try:
            for chunk in itertools.chain([b""], chunks):
                try:
                    _append(partial, size, chunk)
                except OSError:
                    partial = self._move_elsewhere(partial)
                    _append(partial, size, chunk)
                size += len(chunk)
            partial.rename(partial.with_name(host + suffix))
        finally:
            with suppress(OSError):
                partial.unlink()

    def expect_files(self, within: float) -> None:
        """Say that the window is over, so that the folder outlives its owner while the worker may still write."""
        self._write(replace(self.intent, late_until=time.time() + within))

    def keep(self, about: Receipt) -> None:
        self._write(replace(self._moved(State.KEPT), about=about))

    def discard(self) -> None:
        self._write(self._moved(State.DISCARDED))

    def remove(self) -> None:
        if self.state is State.REMOVED:
            return
        self.discard()  # First, and the intent goes last, so that no scan ships what is half removed.
        for folder in filter(None, (self._elsewhere, self.path / "plugins", self.path)):
            shutil.rmtree(folder, ignore_errors=True)
        self.intent = self._moved(State.REMOVED)
        self.leave()

    def release(self) -> Path:
        """Make the files an ordinary run, with their labels in a receipt. Return the folder that holds them."""
        self.intent = self._moved(State.RELEASED)
        with suppress(OSError):
            for host in self.hosts():
                for folder in {path.parent for path in self.files(host).values()}:
                    (folder / f"{host}{RECEIPT}").write_bytes(receipts.encode(self.about(host)))
            (self.path / INTENT).unlink()
        self.leave()
        is_elsewhere = self._elsewhere and layout.best_traces(os.listdir(self._elsewhere))
        return self._elsewhere if self._elsewhere and is_elsewhere else self.path

    def leave(self) -> None:
        """Stop owning the folder, as the death of this process would."""
        if self._lock:
            self._lock.close()
            self._lock = None

    def _all(self) -> dict[str, Path]:
        found: dict[str, Path] = {}
        for folder in filter(None, (*(self.path / key for key in self.run_keys), self._elsewhere)):
            with suppress(ProfsyncError):
                names = filter(layout.is_profile_file, FolderStore(folder).list("").files)
                found |= {name: folder / name for name in names if not name.endswith(RECEIPT)}
        return found

    def _move_elsewhere(self, file: Path) -> Path:
        self._elsewhere = self._elsewhere or Path(tempfile.mkdtemp(prefix="profsync-"))
        if file.exists():
            shutil.move(file, self._elsewhere / file.name)
        return self._elsewhere / file.name

    def _moved(self, state: State) -> Intent:
        if state is not self.state and state not in TRANSITIONS[self.state]:
            raise AssertionError(f"a capture's folder cannot go from {self.state.value} to {state.value}")
        return replace(self.intent, state=state)

    def _write(self, intent: Intent) -> None:
        self.intent = intent = replace(intent, keep=intent.state.is_wanted)
        if self._lock:
            # In place, since the lock is on this file, and in one write, since a kill can come between two.
            with suppress(OSError):
                file = self._lock.fileno()
                os.pwrite(file, receipts.encode(intent).ljust(os.fstat(file).st_size), 0)


def _append(path: Path, size: int, chunk: bytes) -> None:
    with path.open("ab") as file:
        file.truncate(size)  # A write that failed may have left a part.
        file.write(chunk)


class Spool:
    """`worker_path` is the same folder as the worker sees it. Unless `required`, it may be out of profsync's reach."""

    def __init__(self, path: str | os.PathLike[str], worker_path: str | None = None, *, required: bool = False) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.worker_path = (worker_path or str(self.path)).rstrip("/")
        self.required = required
        self._made: set[Path] = set()
        self._turn = threading.Lock()

    def prepare(self) -> None:
        """Make the folder of all captures. If a worker makes it first, only that worker's uid can write to it."""
        if (self.path / STATE).is_dir():
            return
        for folder in (*reversed(self.path.parents), self.path, self.path / STATE):
            if not folder.is_dir():
                with suppress(FileExistsError):
                    folder.mkdir()
                    self._made.add(folder)
                    folder.chmod(0o1777 if folder.is_relative_to(self.path) else 0o755)

    def new_folder(self, intent: Intent) -> CaptureFolder:
        name, intent = random_id(10), replace(intent, keep=intent.state.is_wanted)
        path, worker_path = self.path / STATE / name, f"{self.worker_path}/{STATE}/{name}"
        folder = unspooled = CaptureFolder(path, intent, None, worker_path)
        try:
            with self._turn:  # A fleet's threads are done sooner one at a time than all fighting over the interpreter.
                self.prepare()
                path.mkdir(parents=True)
                lock = (path / INTENT).open("xb", buffering=0)
                folder = CaptureFolder(path, intent, lock, worker_path)
                with suppress(OSError):
                    fcntl.flock(lock, fcntl.LOCK_EX)
                lock.write(receipts.encode(intent))
                path.chmod(0o755)
                # Made first and open to all: a worker of any uid can write there, and profsync can still remove it.
                for key in sorted({"plugins", PROFILE, f"{PROFILE}/plugins", f"{PROFILE}/{PROFILE}", *folder.run_keys}):
                    os.mkdir(f"{path}/{key}")
                    os.chmod(f"{path}/{key}", 0o777)
        except OSError as error:
            folder.leave()
            shutil.rmtree(path, ignore_errors=True)
            if self.required:
                raise CaptureError(
                    Code.SPOOL_UNWRITABLE,
                    f"the sidecar on {os.uname().nodename} cannot write {error.filename or path}: {error.strerror}",
                    f"mount the spool read-write, with free space, and let uid {os.geteuid()} write to it",
                ) from error
            return unspooled
        return folder

    def adopt(self, is_written: Callable[[CaptureFolder], bool]) -> Iterator[CaptureFolder]:
        """Yield the orphans that are written and wanted. Remove the others, once no more can come from the worker."""
        try:
            names = FolderStore(self.path).list(STATE).folders
        except ProfsyncError:
            return
        for folder in filter(None, (_take_over(self.path / STATE / name) for name in names)):
            written = is_written(folder)
            if written and folder.state.is_wanted:
                yield folder
            elif written or time.time() >= folder.intent.late_until:
                log.info("discarding the unfinished capture %s", folder.intent.id)
                folder.remove()
            else:
                folder.leave()

    def tidy(self) -> None:
        """Remove what dead commands had no use for, and the folders that were made only to hold captures."""
        for folder in self.adopt(lambda folder: folder.state.is_wanted and bool(folder.hosts())):
            folder.leave()  # For `sync`, or a sidecar.
        for made in sorted(self._made, reverse=True):
            with suppress(OSError):
                made.rmdir()


def _take_over(path: Path) -> CaptureFolder | None:
    try:
        lock = (path / INTENT).open("r+b", buffering=0)
    except OSError:
        return None
    with suppress(OSError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            if data := lock.read():  # An empty one may be about to be locked.
                return CaptureFolder(path, _decode(data, lock.name), lock)
        except ProfsyncError:  # The files are worth more than their labels, so they are shipped like any run.
            (path / INTENT).unlink()
    lock.close()
    return None
