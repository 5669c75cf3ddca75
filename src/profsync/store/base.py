"""The one interface to a folder or a bucket. Keys are relative paths with forward slashes."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from profsync.errors import Code, LogdirError, TraceError

STAGED = re.compile(r"\..*\.profsync-[0-9a-z]{8}\.partial", re.DOTALL)

Activity = Literal["writing", "closed"]  # What a file's latest event said.


class OutOfReach(LogdirError):
    """One folder or file is out of reach, though the store is well: it is another user's, or has an impossible name."""


class NoSpace(LogdirError):
    """The disk or the quota is full."""


@dataclass(frozen=True, slots=True)
class Entry:
    """A regular file, unless `folder_entries` gave it. `stamp` changes whenever its content does."""

    key: str
    size: int
    modified: float
    stamp: str

    @property
    def folder(self) -> str:
        return self.key.rpartition("/")[0]

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def is_staged(self) -> bool:
        """Is this what `put` writes before it gives a file its name?"""
        return STAGED.fullmatch(self.name) is not None


@dataclass(frozen=True)
class Listing:
    files: dict[str, Entry] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Write:
    """The arguments of a `claim`, or of a `put` that does or does not replace."""

    key: str
    chunks: Iterable[bytes]
    mode: Literal["claim", "create", "replace"]


Answers = list[bool | Exception]


@dataclass
class Changes:
    """What has happened since the last look, by key. `overflowed` asks for a full scan."""

    files: dict[str, Activity | None] = field(default_factory=dict)
    trees: set[str] = field(default_factory=set)
    overflowed: bool = False


class Listener(Protocol):
    """Collects a store's file events."""

    def keep_listening(self) -> None: ...

    def take(self) -> Changes: ...

    def close(self) -> None: ...


class Store(Protocol):
    """Any method can hang, and raises LogdirError when the storage fails. None follows a symlink to a file."""

    @property
    def location(self) -> str:
        """What to call the store in messages and commands: an absolute path or a URL."""

    @property
    def remote(self) -> bool:
        """True of a bucket: each call is a round trip, and a file appears whole or not at all."""

    def resolved(self) -> str:
        """The location with its symlinks followed."""

    def identity(self, folder: str = "") -> Hashable | None:
        """What two ways to one folder have in common, whatever links and mounts lie between. None if it is missing."""

    def holds(self, folder: str) -> bool:
        """Could this be a folder of the store? Not if a file is in its way, or a symlink leads it outside."""

    def check_exists(self) -> None:
        """Raise ProfsyncError if the store is plainly not there: a typo must not read as an empty one."""

    def check_writable(self, folder: str) -> None:
        """Raise LogdirError if the folder plainly cannot take a file. Creates nothing."""

    def list(self, folder: str, starts: tuple[str, ...] = ("",)) -> Listing:
        """List one level, or just the names with one of these starts. A missing folder is empty."""

    def folder_entries(self, folder: str) -> Iterable[Entry]:
        """The folders directly in this one. `modified` and `stamp` move when a file in one is added or replaced."""

    def walk(
        self, folder: str, *, skip: Callable[[str], bool], on_error: Callable[[str, LogdirError], None]
    ) -> Iterator[tuple[str, dict[str, Entry]]]:
        """Yield each folder at or below this one that has files, leaving out what lies in a skipped folder."""

    def watch(self, wake: threading.Event) -> Listener | None:
        """Something to collect file events and set `wake` at each, or None if the store has no events."""

    def read(self, key: str) -> bytes | None:
        """Read a small file, or return None if it is not there."""

    def chunks(self, entry: Entry, size: int | None = None) -> Iterator[bytes]:
        """Stream a file, in pieces of at most `size` or whatever is fastest.

        Raises TraceError, at the end at the latest, if the file is no longer as it was listed.
        """

    def fetch(self, entry: Entry, scratch: Callable[[], Path]) -> Path:
        """A file for a parser to read, and never to change. If that takes a copy, it goes into `scratch()`."""

    def is_locked(self, key: str) -> bool:
        """Does a live process hold a lock on this file?"""

    def put(self, key: str, chunks: Iterable[bytes], *, replace: bool) -> bool:
        """Write a whole, durable file or nothing. Without `replace`, return False if the key is taken."""

    def claim(self, key: str, data: bytes) -> bool:
        """Create a small file for which writers race. Only one of them gets True."""

    def put_all(self, writes: Sequence[Write]) -> Answers:
        """Make many small writes at less than the cost of each alone. Return what each would return, or raise."""

    def delete(self, key: str) -> None:
        """Remove a file, if it is there."""

    def tidy(self, folder: str, *, remove_if_empty: bool = False) -> None:
        """Remove what killed writers left in a folder."""

    def keeping_times(self) -> AbstractContextManager[None]:
        """Put the top folder's own times back afterwards, so that a trial write leaves no sign."""


def put_each(store: Store, writes: Sequence[Write]) -> Answers:
    answers: Answers = []
    for write in writes:
        try:
            if write.mode == "claim":
                answers.append(store.claim(write.key, b"".join(write.chunks)))
            else:
                answers.append(store.put(write.key, write.chunks, replace=write.mode == "replace"))
        except Exception as error:
            answers.append(error)
    return answers


def join(*parts: str) -> str:
    return "/".join(filter(None, parts))


def changed_while_read(path: str) -> TraceError:
    return TraceError(Code.TRUNCATED, f"{path} changed while it was being read", "try again once its writer is done")
