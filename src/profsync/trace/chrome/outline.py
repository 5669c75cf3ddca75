"""Whose a JSON trace is and when it was recorded, as its two ends show. PyTorch writes both there."""

from __future__ import annotations

import re
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from profsync import limits
from profsync.trace.chrome.text import utf8_blocks

_END_BYTES = 128 * limits.KIB
_STRAY_US = 3600e6  # A time this far from the others, or a span this long, is a profiler's mistake.
_NUMBER = rb'"%s"\s*:\s*"?(\d{1,20}(?:\.\d+)?(?:[eE]\+?\d\d?)?)'
_START, _DURATION, _BASE = (re.compile(_NUMBER % key) for key in (b"ts", b"dur", b"baseTimeNanoseconds"))
_RANK, _WORLD_SIZE = (
    re.compile(rb'"distributedInfo"\s*:\s*\{[^{}]*?"%s"\s*:\s*(\d{1,9})' % key) for key in (b"rank", b"world_size")
)


@dataclass(frozen=True)
class Outline:
    """`start` and `end` are seconds on the trace's own clock, which for PyTorch counts from the epoch."""

    rank: int | None = None
    world_size: int | None = None
    start: float | None = None
    end: float | None = None


class Ends:
    """Keeps the two ends of the text that passes through it."""

    def __init__(self) -> None:
        self._head = self._tail = b""

    def watch(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        for block in blocks:
            self._head += block[: _END_BYTES - len(self._head)]
            self._tail = (self._tail + block[-_END_BYTES:])[-_END_BYTES:]
            yield block

    def outline(self) -> Outline:
        text = self._head if len(self._head) < _END_BYTES else self._head + b"\n" + self._tail
        rank, world_size = (int(found[1]) if (found := key.search(text)) else None for key in (_RANK, _WORLD_SIZE))
        times = list(map(float, _START.findall(text)))
        if not times:
            return Outline(rank, world_size)
        middle = statistics.median_high(times)
        times = [time for time in times if abs(time - middle) < _STRAY_US]
        longest = max((span for span in map(float, _DURATION.findall(text)) if span < _STRAY_US), default=0.0)
        start, end = min(times), max(*times, min(times) + longest)
        base = float(found[1]) / 1e9 if (found := _BASE.search(text)) else 0.0
        return Outline(rank, world_size, base + start / 1e6, base + end / 1e6)


def outline_of(path: Path, max_bytes: int = limits.JSON_BYTES) -> Outline:
    """The file is unpacked, but not checked. Raises TraceError if that fails."""
    ends = Ends()
    with open(path, "rb") as file:
        for _ in ends.watch(utf8_blocks(file, path, max_bytes, set())):
            pass
    return ends.outline()
