"""Disk space that keeps memory flat. The files have no name, so even a killed process leaves nothing behind."""

from __future__ import annotations

import os
import tempfile
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from profsync import limits

_HELD_BYTES = 8 * limits.MIB


class Scratch:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def put(self, data: bytes | bytearray) -> tuple[int, int]:
        """Store some bytes, and return the arguments with which `get` finds them."""
        at = self._file.seek(0, os.SEEK_END)
        try:
            view = memoryview(data)
            while view:
                view = view[self._file.write(view) :]
        except OSError as error:
            raise OSError(error.errno, error.strerror, f"the scratch folder {tempfile.gettempdir()} (TMPDIR)") from None
        return at, len(data)

    def get(self, at: int, size: int) -> bytes:
        self._file.seek(at)
        return self._file.read(size)


@contextmanager
def open_scratch() -> Iterator[Scratch]:
    with tempfile.TemporaryFile(buffering=0, prefix="profsync-") as file:
        yield Scratch(file)


class Shelves:
    """Sorts a stream of bytes onto numbered shelves, each of which reads back in the order in which it was filled."""

    def __init__(self, scratch: Scratch) -> None:
        self.sizes: Counter[int] = Counter()
        self._scratch = scratch
        self._held: defaultdict[int, bytearray] = defaultdict(bytearray)
        self._held_bytes = 0
        self._stored: defaultdict[int, array[int]] = defaultdict(lambda: array("q"))

    def add(self, shelf: int, data: bytes | memoryview) -> None:
        self._held[shelf] += data
        self._held_bytes += len(data)
        self.sizes[shelf] += len(data)
        if self._held_bytes > _HELD_BYTES:
            for number, held in self._held.items():
                self._stored[number].extend(self._scratch.put(held))
            self._held.clear()
            self._held_bytes = 0

    def read(self, shelf: int) -> Iterator[bytes]:
        places, held = self._stored[shelf][:], bytes(self._held[shelf])  # Other shelves may be filled meanwhile.
        for at, size in zip(places[::2], places[1::2], strict=True):
            yield self._scratch.get(at, size)
        yield held
