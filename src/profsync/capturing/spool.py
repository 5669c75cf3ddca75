"""The folders of profsync's own captures: `SPOOL/.profsync/ID/`, each with an intent file."""

from __future__ import annotations

import fcntl
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from profsync.errors import CaptureError, Code, ProfsyncError
from profsync.logdir import layout, receipts
from profsync.logdir.layout import PROFILE, RECEIPT, STATE
from profsync.logdir.receipts import Receipt
from profsync.names import check_name, random_id
from profsync.shipping.scan import INTENT
from profsync.store.folder import FolderStore

DEFAULT_SPOOL = "/tmp/tensorboard"


@dataclass(frozen=True, kw_only=True)
class Intent:
    """What a restart needs to finish the job. Without `keep`, it discards the job.

    Once a window is over, the worker writes its files whatever becomes of the call. They can come up to `late_until`.
    """

    version: int = receipts.VERSION
    id: str
    run: str
    host: str
    about: Receipt
    keep: bool = True
    late_until: float = 0.0


class JobFolder:
    """One window's files. Its owner holds a lock on the intent file, so an unlocked one is an orphan."""

    def __init__(self, path: Path, worker_path: str, intent: Intent, lock: BinaryIO | None) -> None:
        self.path = path
        self.intent = intent
        self.worker_root = f"{worker_path}/{PROFILE}"
        # Where workers write: 2.4 and later to the first, 2.2 and 2.3 to the second.
        self.run_keys = (f"{PROFILE}/{intent.run}", f"{PROFILE}/{PROFILE}/{intent.run}")
        self.run_folders = [path / key for key in self.run_keys]
        self._lock = lock
        self._elsewhere: Path | None = None

    def files(self) -> dict[str, Path]:
        found = {}
        for folder in filter(None, (*self.run_folders, self._elsewhere)):
            with suppress(ProfsyncError):
                for name in filter(layout.is_profile_file, FolderStore(folder).list("").files):
                    if name.startswith(f"{self.intent.host}.") and not name.endswith(RECEIPT):
                        found[name.removeprefix(self.intent.host)] = folder / name
        return found

    def save(self, suffix: str, data: bytes) -> None:
        """Keep a file that came in the reply. That must work without a spool, too."""
        name = self.intent.host + suffix
        try:
            (self.run_folders[0] / name).write_bytes(data)
        except OSError:
            with suppress(OSError):
                (self.run_folders[0] / name).unlink()
            self._elsewhere = self._elsewhere or Path(tempfile.mkdtemp(prefix="profsync-"))
            (self._elsewhere / name).write_bytes(data)

    def note(self, intent: Intent) -> None:
        self.intent = intent
        if self._lock:
            with suppress(OSError):
                os.ftruncate(self._lock.fileno(), os.pwrite(self._lock.fileno(), receipts.encode(intent), 0))

    def release(self) -> Path:
        """Leave the files as an ordinary run, with their labels in a receipt. Return the folder that holds them."""
        with suppress(OSError):
            for folder in {path.parent for path in self.files().values()}:
                (folder / f"{self.intent.host}{RECEIPT}").write_bytes(receipts.encode(self.intent.about))
            (self.path / INTENT).unlink()
        self.put_back()
        return self._elsewhere or self.path

    def remove(self) -> None:
        # The intent goes last, or the scan could ship what is left.
        for folder in filter(None, (self._elsewhere, self.path / "plugins", self.path)):
            shutil.rmtree(folder, ignore_errors=True)
        self.put_back()

    def put_back(self) -> None:
        """Stop owning the folder."""
        if self._lock:
            self._lock.close()
            self._lock = None


class Spool:
    """`worker_path` is the same folder as the worker sees it. Unless `required`, it may be out of profsync's reach."""

    def __init__(self, path: str | os.PathLike[str], worker_path: str | None = None, *, required: bool = False) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.worker_path = (worker_path or str(self.path)).rstrip("/")
        self.required = required
        self._made: set[Path] = set()
        self._turn = threading.Lock()

    def prepare(self) -> None:
        """Make the folder of all jobs. If a worker makes it first, only that worker's uid can write to it."""
        if (self.path / STATE).is_dir():
            return
        for folder in (*reversed(self.path.parents), self.path, self.path / STATE):
            if not folder.is_dir():
                with suppress(FileExistsError):
                    folder.mkdir()
                    self._made.add(folder)
                    folder.chmod(0o1777 if folder.is_relative_to(self.path) else 0o755)

    def new_job(self, intent: Intent) -> JobFolder:
        with self._turn:  # A fleet's threads are done sooner one at a time than all fighting over the interpreter.
            return self._new_job(intent)

    def _new_job(self, intent: Intent) -> JobFolder:
        name = random_id(10)
        path, worker_path = self.path / STATE / name, f"{self.worker_path}/{STATE}/{name}"
        job = JobFolder(path, worker_path, intent, None)
        try:
            self.prepare()
            path.mkdir(parents=True)
            lock = (path / INTENT).open("xb", buffering=0)
            job = JobFolder(path, worker_path, intent, lock)
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            lock.write(receipts.encode(intent))
            path.chmod(0o755)
            # Made first and open to all: a worker of any uid can write there, and profsync can still remove it.
            for folder in sorted({"plugins", PROFILE, f"{PROFILE}/plugins", f"{PROFILE}/{PROFILE}", *job.run_keys}):
                os.mkdir(f"{path}/{folder}")
                os.chmod(f"{path}/{folder}", 0o777)
        except OSError as error:
            job.remove()
            if self.required:
                raise CaptureError(
                    Code.SPOOL_UNWRITABLE,
                    f"the sidecar on {os.uname().nodename} cannot write {error.filename or path}: {error.strerror}",
                    f"mount the spool read-write, with free space, and let uid {os.geteuid()} write to it",
                ) from error
            return JobFolder(path, worker_path, intent, None)
        return job

    def orphans(self) -> Iterator[JobFolder]:
        """Take over the jobs whose process has died. One whose intent cannot be read is shipped like any run."""
        with suppress(ProfsyncError):
            for name in FolderStore(self.path).list(STATE).folders:
                if job := self._adopt(self.path / STATE / name):
                    yield job

    def tidy(self) -> None:
        """Remove what dead commands had meant to discard, and the folders that were made only to hold jobs."""
        for job in self.orphans():
            if time.time() > job.intent.late_until and not (job.intent.keep and job.files()):
                job.remove()
            job.put_back()
        for folder in sorted(self._made, reverse=True):
            with suppress(OSError):
                folder.rmdir()

    def _adopt(self, path: Path) -> JobFolder | None:
        try:
            lock = (path / INTENT).open("r+b", buffering=0)
        except OSError:
            return None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if data := lock.read():  # An empty one may be about to be locked.
                intent = receipts.decode(data, Intent, lock.name)
                check_name(intent.run, "the run")
                check_name(intent.host, "the host")
                return JobFolder(path, "", intent, lock)
        except ProfsyncError:
            with suppress(OSError):
                (path / INTENT).unlink()
        except OSError:
            pass
        lock.close()
        return None
