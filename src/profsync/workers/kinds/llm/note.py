"""The note of a window that profsync has opened on a server, so that another process can close it."""

from __future__ import annotations

import fcntl
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from profsync.names import WINDOW_NOTE, safe_name
from profsync.workers.base import Endpoint


@dataclass(frozen=True)
class Tally:
    """How many starts and stops have succeeded on the server that was `born` at that time."""

    born: float | None
    starts: int
    stops: int


@dataclass(frozen=True)
class Entry:
    """While it `is_open`, the window is profsync's for as long as the server's tally is this one.

    Once it is not, the tally is kept only if it has more starts than stops, which would look like an open window.
    """

    is_open: bool
    tally: Tally | None


class Note:
    """A file in the spool that a capture keeps locked. Without a spool to write to, it notes nothing."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.path = _path_of(endpoint)
        self._file: int | None = None

    def lock(self, patience: float) -> bool:
        """Return False if another process held it for that long."""
        deadline = time.monotonic() + patience
        while self.path and self._file is None:
            try:
                self._file = _locked(self.path)
            except (BlockingIOError, FileNotFoundError):
                if not self.path.parent.is_dir():
                    break
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.05)
            except OSError:
                break
        return True

    def read(self) -> Entry | None:
        with suppress(OSError, msgspec.DecodeError):
            if self._file is not None:
                return msgspec.json.decode(os.pread(self._file, 4096, 0), type=Entry)
        return None

    def write(self, entry: Entry | None) -> None:
        with suppress(OSError):
            if self._file is not None:
                # In one write, since a kill can come between two.
                os.pwrite(self._file, (msgspec.json.encode(entry) if entry else b"").ljust(128), 0)

    def unlock(self) -> None:
        if self.path and self._file is not None:
            if self.read() is None:
                with suppress(OSError):
                    self.path.unlink()
            os.close(self._file)
            self._file = None


def is_left_open(endpoint: Endpoint) -> bool:
    """Also while its owner lives, which only `lock` can tell."""
    with suppress(OSError, msgspec.DecodeError):
        if path := _path_of(endpoint):
            return msgspec.json.decode(path.read_bytes(), type=Entry).is_open
    return False


def _path_of(endpoint: Endpoint) -> Path | None:
    return endpoint.spool and endpoint.spool / WINDOW_NOTE.format(safe_name(endpoint.name))


def _locked(path: Path) -> int:
    file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o644)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.fstat(file).st_nlink:  # Its last holder has just removed it.
            raise FileNotFoundError
    except OSError:
        os.close(file)
        raise
    return file
