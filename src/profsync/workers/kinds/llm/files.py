"""The files that a window leaves on the server's disk: finding them, fetching them, and what they cost."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from posixpath import basename

from profsync.errors import CaptureError, Code
from profsync.limits import MIB
from profsync.workers.base import Endpoint

_TRACE = re.compile(r"(?:\.pt)?\.trace\.json(?:\.gz)?$")
_OTHER = re.compile(r"profiler_out(_\d+)?\.txt$|\.async_llm\.")
_RANK = re.compile(r"rank-?(\d+)\.\d+\.pt\.|-(TP-\d+(?:-[DPE]P-\d+)*)\.trace\.")

_EVENT = re.compile(rb'"ph": ?"X"')
_MARK = rb'"cat": ?"user_annotation",\s*"name": ?"'
# SGLang can mark a step in both spellings. vLLM marks a step with nothing in it when it falls idle.
_STEPS = (re.compile(_MARK + rb"step\[(?!DRAFT|IDLE)"), re.compile(_MARK + rb"execute_(?!context_0\(0\)_generation_0)"))
_SPAN = re.compile(rb'"name": ?"PyTorch Profiler \(\d+\)",[^{}]*?"dur": ?([0-9]{1,15})')
_WORLD = re.compile(rb'"world_size": ?([0-9]{1,6})')


class LocalDisk:
    """The disk of a server that shares its spool, or its machine, with this process."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._spool = endpoint.spool
        self._worker_spool = endpoint.worker_spool

    def list(self, *folders: str) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for folder in folders:
            with suppress(OSError), os.scandir(self.here(folder)) as entries:
                sizes |= {f"{folder}/{entry.name}": entry.stat().st_size for entry in entries if entry.is_file()}
        return sizes

    def read(self, path: str, size: int) -> Iterator[bytes]:
        try:
            with self.here(path).open("rb") as file:
                while chunk := file.read(MIB):
                    yield chunk
        except OSError as error:
            message = f"cannot read the server's trace {error.filename}: {error.strerror}"
            raise CaptureError(Code.LEFT_ON_WORKER, message, "let profsync's user read that folder") from error

    def remove(self, *paths: str) -> None:
        for path in paths:
            with suppress(OSError):
                self.here(path).unlink()

    def here(self, path: str) -> Path:
        if self._spool and self._worker_spool and Path(path).is_relative_to(self._worker_spool):
            return self._spool / Path(path).relative_to(self._worker_spool)
        return Path(path)


@dataclass(frozen=True)
class Written:
    """One window's files and their sizes, by the server's paths. The `others` are vLLM's tables and front ends."""

    ranks: dict[str, int]
    others: tuple[str, ...]

    @classmethod
    def between(cls, before: Mapping[str, int], after: Mapping[str, int], prefix: str) -> Written:
        """Only a newer server puts the `prefix` in its names, which tells them apart in a folder that others share."""
        new = {path: size for path, size in after.items() if path not in before}
        new = {path: size for path, size in new.items() if basename(path).startswith(prefix)} or new
        ranks = {path: new[path] for path in sorted(new) if _TRACE.search(path) and _RANK.search(basename(path))}
        return cls(ranks, tuple(path for path in new if _OTHER.search(basename(path))))

    @property
    def paths(self) -> tuple[str, ...]:
        return (*self.ranks, *self.others)

    def hosts(self, host: str) -> dict[str, str]:
        """The path of each rank's trace, by the name that it gets in the run."""
        if len(self.ranks) == 1:
            return dict.fromkeys([host], *self.ranks)
        return {f"{host}-{_rank_of(path)}": path for path in self.ranks}


def _rank_of(path: str) -> str:
    number, place = _RANK.findall(basename(path))[-1]
    return f"rank{number}" if number else str(place)


def suffix_of(path: str) -> str:
    return str(_TRACE.findall(path)[0])


@dataclass(frozen=True)
class Outline:
    """Of one process's trace. `seconds` is how long its profiler ran, and `ranks` how many the server has."""

    events: int
    steps: int
    seconds: float
    ranks: int


def outline(chunks: Iterable[bytes], *, packed: bool) -> Outline:
    """Search the text without parsing it. Whether the trace is whole is checked later."""
    events, steps, seconds, ranks = 0, [0] * len(_STEPS), 0.0, 1
    for text in _whole_events(_unpacked(chunks) if packed else chunks):
        events += len(_EVENT.findall(text))
        steps = [count + len(mark.findall(text)) for count, mark in zip(steps, _STEPS, strict=True)]
        seconds = max([seconds, *(int(micros) / 1e6 for micros in _SPAN.findall(text))])
        ranks = max([ranks, *map(int, _WORLD.findall(text))])
    return Outline(events, steps[0] or steps[1], seconds, ranks)


def _unpacked(chunks: Iterable[bytes]) -> Iterator[bytes]:
    unpacker = zlib.decompressobj(wbits=31)
    with suppress(zlib.error):
        for chunk in chunks:
            while chunk and not unpacker.eof:
                yield unpacker.decompress(chunk, MIB)
                chunk = unpacker.unconsumed_tail
        yield unpacker.flush()


def _whole_events(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Pieces that end where an object does, so that no search misses what lies across two."""
    rest = b""
    for chunk in chunks:
        text, _, rest = (rest[-MIB:] + chunk).rpartition(b"}")
        yield text
    yield rest
