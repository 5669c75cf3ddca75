"""The one interface to a folder or a bucket. Keys are relative paths with forward slashes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from profsync.errors import Code, LogdirError, TraceError


@dataclass(frozen=True, slots=True)
class Entry:
    """A regular file. `stamp` changes whenever its content does."""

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


@dataclass(frozen=True)
class Listing:
    files: dict[str, Entry] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)


class Store(Protocol):
    """Every method raises LogdirError when the storage fails. No method follows a symlink to a file."""

    @property
    def location(self) -> str:
        """The absolute path or the URL."""

    @property
    def root(self) -> Path | None:
        """The folder, or None for a bucket."""

    def list(self, folder: str, starts: tuple[str, ...] = ("",)) -> Listing:
        """List one level, or just the names with one of these starts. A missing folder is empty."""

    def walk(
        self, folder: str, *, skip: Callable[[str], bool], on_error: Callable[[str, LogdirError], None]
    ) -> Iterator[tuple[str, dict[str, Entry]]]:
        """Yield each folder at or below this one that has files, leaving out what lies in a skipped folder."""

    def read(self, key: str) -> bytes | None:
        """Read a small file, or return None if it is not there."""

    def chunks(self, entry: Entry) -> Iterator[bytes]:
        """Stream a file. Raises TraceError, at the end at the latest, if it is no longer as it was listed."""

    def put(self, key: str, chunks: Iterable[bytes], *, replace: bool) -> bool:
        """Write a whole, durable file or nothing. Without `replace`, return False if the key is taken."""

    def delete(self, key: str) -> None:
        """Remove a file, if it is there."""

    def tidy(self, folder: str, *, remove_if_empty: bool = False) -> None:
        """Remove what killed writers left in a folder."""


def changed_while_read(path: str) -> TraceError:
    return TraceError(Code.TRUNCATED, f"{path} changed while it was being read", "try again once its writer is done")
