"""Finds the events in a stream of JSON without parsing it, and hands them on some thousands at a time.

Only quotes and brackets matter here, and numpy finds those. What lies outside the list of events is never held.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from profsync import limits
from profsync.errors import Code, TraceError
from profsync.trace import framing
from profsync.trace.chrome.text import invalid_json, without_escapes
from profsync.trace.model import Column

_FILLER = b" \t\r\n,"
_EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\Z')
_PHASE_KEY = re.compile(rb'"ph"\s*:')
_BASE_TIME = re.compile(rb'"baseTimeNanoseconds"\s*:\s*"?(\d{1,19})\D')
_RANK = re.compile(rb'"distributedInfo"\s*:\s*\{.{0,65536}?"rank"\s*:\s*"?(\d{1,9})\D', re.DOTALL)
_OTHER_DATA = re.compile(rb'"(systemTraceEvents|samples|stackFrames)"\s*:\s*(?:"[^"]|\[\s*[^\s\]]|\{\s*")')
_REMEMBERED = 512
_MOST_LISTS = 1000


def not_a_trace(path: Path, detail: str) -> TraceError:
    return TraceError(
        Code.NOT_A_TRACE,
        f"{path} is JSON, but not a trace: {detail}",
        'give a Chrome trace, which is {"traceEvents": [...]} or a list of events that each have a "ph"',
    )


class EventSplitter:
    """Takes `{"traceEvents": [...]}`, a bare list that need not be closed, one event a line, or several of these."""

    def __init__(self, path: Path) -> None:
        self.base_time_ns = 0
        self.clocks_differ = False
        self.ranks: list[int] = []
        self.other_data: set[str] = set()  # Keys beside traceEvents that hold trace data of their own.
        self._path = path
        self._in_string = False
        self._depth = 0
        self._level: int | None = None  # The depth between two events, while inside a list of them.
        self._lists = 0
        self._has_events = False
        self._outside = b""  # The last of the text outside the list.
        self._partial = bytearray()  # The start of an event that the next block continues.

    def split(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        """Give JSON lists of whole events."""
        blocks = iter(blocks)
        head = next((block for block in blocks if block.strip()), b"").lstrip()
        if head.startswith(b"{") and self._is_one_event_a_line(head):
            head = b"[" + head
        for block in chain([head], blocks):
            yield from self._split_block(block)
        closed = self._depth == 0 or self._level == self._depth == 1
        if self._partial.strip(_FILLER) or not closed or not head:
            raise framing.truncated(self._path, "its JSON stops in the middle" if head else "it holds no text")
        if not self._lists:
            raise not_a_trace(self._path, 'it has no list named "traceEvents"')

    def _is_one_event_a_line(self, head: bytes) -> bool:
        phase = _PHASE_KEY.search(head)
        if not phase or b'"traceEvents"' in head[: phase.start()]:
            return False
        _, depths = EventSplitter(self._path)._brackets(head[: phase.start()])
        return bool(depths[-1] == 1)

    def _brackets(self, block: bytes) -> tuple[Column, Column]:
        """Return where the brackets outside strings are, and the depth after each."""
        text = np.frombuffer(without_escapes(block), np.uint8)
        quotes = np.flatnonzero(text == ord('"'))
        folded = text | np.uint8(0x20)  # This turns square brackets into curly ones.
        places = np.flatnonzero((folded == ord("{")) | (folded == ord("}")))
        places = places[np.searchsorted(quotes, places) % 2 == self._in_string]
        depths = self._depth + np.cumsum(np.where(folded[places] == ord("{"), 1, -1))
        self._in_string ^= len(quotes) % 2 == 1
        if len(depths):
            self._depth = int(depths[-1])
            if depths.max() > limits.JSON_DEPTH:
                message = f"{self._path} nests deeper than the limit of {limits.JSON_DEPTH} levels"
                raise TraceError(Code.LIMIT_EXCEEDED, message, "check that it is a trace, and flatten its events' args")
        return places, depths

    def _split_block(self, block: bytes) -> Iterator[bytes]:
        places, depths = self._brackets(block)
        at = 0
        while at < len(block):
            first = np.searchsorted(places, at)
            places, depths = places[first:], depths[first:]
            if self._level is None:
                at = self._find_list(block, at, places, depths)
                continue
            closers = places[depths < self._level]
            stop = int(closers[0]) if len(closers) else len(block)
            ends = places[(depths == self._level) & (places < stop)]
            if len(ends):
                self._hold(block[at : ends[0] + 1])
                events = b"".join((b"[", self._partial, block[ends[0] + 1 : ends[-1] + 1], b"]"))
                self._partial.clear()
                self._has_events = True
                at = int(ends[-1]) + 1
                yield events
            self._hold(block[at:stop])
            if len(closers):
                if self._partial:
                    raise not_a_trace(self._path, "its list holds something other than events")
                self._level, self._outside = None, b""
            at = stop + 1

    def _hold(self, text: bytes) -> None:
        self._partial += text if self._partial else text.lstrip(_FILLER)
        if self._partial.startswith(b"\0"):
            raise framing.truncated(self._path, "zero bytes follow its events, as after a crash")
        if self._partial[:1] not in (b"{[" if self._has_events else b"{"):
            raise not_a_trace(self._path, "its list holds something other than events")
        if len(self._partial) > limits.JSON_EVENT_BYTES:
            raise TraceError(
                Code.LIMIT_EXCEEDED,
                f"{self._path} has an event over the limit of 64 MiB",
                "remove that event or shorten its args; a quote that is never closed has the same effect",
            )

    def _find_list(self, block: bytes, at: int, places: Column, depths: Column) -> int:
        """Step over what is not a list of events, and return where one starts or the block ends."""
        stop = len(block)
        candidates = (depths <= 2) & (np.frombuffer(block, np.uint8)[places] == ord("[")) | (depths < 0)
        for place, depth in zip(places[candidates].tolist(), depths[candidates].tolist(), strict=True):
            if depth < 0:
                raise invalid_json(self._path, "it closes more brackets than it opens")
            if depth == 1 or _EVENTS_KEY.search(self._outside + block[max(at, place - _REMEMBERED) : place]):
                self._level, stop = depth, place
                self._lists += 1
                break
        if self._lists > _MOST_LISTS:
            raise not_a_trace(self._path, f"it is more than {_MOST_LISTS:,} separate lists")
        text = self._outside + block[at:stop]
        for base_time in map(int, _BASE_TIME.findall(text)):
            self.clocks_differ |= self.base_time_ns not in (0, base_time)
            self.base_time_ns = base_time
        self.ranks = list(dict.fromkeys([*self.ranks, *map(int, _RANK.findall(text))]))
        self.other_data.update(key.decode() for key in _OTHER_DATA.findall(text))
        self._outside = text[-_REMEMBERED:]
        return stop + 1
