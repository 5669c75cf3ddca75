"""Protobuf's wire format for thousands of small messages at once: numpy steps through all of them in lock step."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from profsync.trace.framing import EVENT_TAG, FIXED32, SIZED, VARINT, Malformed, varint
from profsync.trace.model import Column

_U = np.uint64
# By wire type. Types 3 and 4 bracket a group, which no profiler writes. Protobuf, and so the check, steps over one.
_WIDTHS = np.array([0, 8, 0, 0, 0, 4])
_PADDING = bytes(32)
_VARINT_STEPS = np.array([1 << bits for bits in range(7, 64, 7)], _U)
_SQUEEZES = np.array(
    [
        (0x007F007F007F007F, 0x7F007F007F007F00, 1),
        (0x00003FFF00003FFF, 0x3FFF00003FFF0000, 2),
        (0x000000000FFFFFFF, 0x0FFFFFFF00000000, 4),
    ],
    _U,
)
# With fewer messages left than this, numpy's cost per call outweighs Python's cost per field.
_FEWEST = 24


class Fields(NamedTuple):
    """Fields of many messages. Sized content lies from `end - value` to `end`."""

    message: Column
    tag: Column
    value: Column
    end: Column

    def by_tag(self) -> Iterator[tuple[int, Fields]]:
        """Group the fields whose tag is one byte, as all known ones are. Mostly there is only one group."""
        low, high = int(self.tag.min()), int(self.tag.max())
        if low == high:
            yield low, self
            return
        for tag in np.flatnonzero(np.bincount(self.tag.clip(0, 128))).tolist():
            rows = np.flatnonzero(self.tag == tag)
            yield tag, Fields(*(column.take(rows) for column in self))


class Buffer:
    """Bytes from which a varint can be read at many positions at once."""

    def __init__(self, data: bytes) -> None:
        self.data = data + _PADDING
        self._bytes = np.frombuffer(self.data, np.uint8)
        self._words: Column = np.ndarray(len(self.data) - 7, "<u8", self.data, strides=(1,))

    def varints(self, at: Column) -> tuple[Column, Column]:
        """Return the varint at each position, as int64, and the position after it."""
        first = self._bytes.take(at)
        is_long = first >= 0x80
        longs = np.count_nonzero(is_long)
        if 2 * longs > len(at):
            return self._long_varints(at)
        values, after = first.astype(np.int64), at + 1
        if longs:
            long = np.flatnonzero(is_long)
            values[long], after[long] = self._long_varints(at[long])
        return values, after

    def _long_varints(self, at: Column) -> tuple[Column, Column]:
        word = self._words[at]
        stops = ~word & _U(0x8080808080808080)
        mask = stops ^ (stops - _U(1))  # Every bit up to the first byte that ends a varint.
        after = at + (((mask & _U(0x0101010101010101)) * _U(0x0101010101010101)) >> _U(56)).view(np.int64)
        # Squeeze out the continuation bits: 7-bit groups join into 14, then 28, then 56.
        word &= mask
        for low, high, gap in _SQUEEZES:
            np.bitwise_and(word, high, out=mask)
            mask >>= gap
            word &= low
            word |= mask
        longer = np.flatnonzero(stops == 0)
        if len(longer):
            ninth, tenth = self._bytes[at[longer] + 8].astype(_U), self._bytes[at[longer] + 9].astype(_U)
            more = ninth >> _U(7)
            word[longer] |= (ninth & _U(0x7F)) << _U(56) | (tenth & more) << _U(63)
            after[longer] += 1 + more.view(np.int64)
        return word.view(np.int64), after

    def fields(self, at: Column, end: Column) -> Iterator[tuple[int, Fields]]:
        """Give the fields of the messages between these positions, in groups that share a tag."""
        for fields in self._rounds(at, end):
            yield from fields.by_tag()

    def _rounds(self, at: Column, end: Column) -> Iterator[Fields]:
        """Give the first field of every message, then the second of those that have one, and so on."""
        message = np.flatnonzero(at < end)
        at, end = at[message], end[message]
        while len(message) >= _FEWEST:
            tag, at = self.varints(at)
            value, after = self.varints(at)
            wire = tag.astype(np.uint8) & 7
            if (sized := wire == SIZED).any():
                length = value * sized
                if length.view(_U).max() > len(self.data):
                    raise Malformed("a field overruns its event")
                after += length
            if (fixed := np.flatnonzero((wire != VARINT) & ~sized)).size:
                if wire.max() > FIXED32:
                    raise Malformed("an event has a field of no known type")
                value[fixed] = self._words[at[fixed]].view(np.int64)
                after[fixed] = at[fixed] + _WIDTHS[wire[fixed]]
            if (after > end).any():
                raise Malformed("a field overruns its event")
            yield Fields(message, tag, value, after)
            at = after
            if not (more := at < end).all():
                rows = np.flatnonzero(more)
                message, at, end = message.take(rows), at.take(rows), end.take(rows)
        if len(message):
            rest = zip(message.tolist(), at.tolist(), end.tolist(), strict=True)
            table = np.fromiter((number for one in rest for number in self._remaining_fields(*one)), _U)
            yield Fields(*table.view(np.int64).reshape(-1, 4).T)

    def _remaining_fields(self, message: int, at: int, end: int) -> Iterator[int]:
        while at < end:
            tag, at = varint(self.data, at)
            if tag & 7 in (VARINT, SIZED):
                value, at = varint(self.data, at)
                at += value if tag & 7 == SIZED else 0
            elif tag & 7 <= FIXED32:
                value, at = int(self._words[at]), at + int(_WIDTHS[tag & 7])
            else:
                raise Malformed("an event has a field of no known type")
            if at > end:
                raise Malformed("a field overruns its event")
            yield from (message, tag, value, at)


def event_ends(data: bytes) -> Column:
    """`framing.event_ends`, several times as fast. Any byte that looks like a tag may start an event.

    The walk from the first one is exact. A guess at the real ones only lets it take many steps at once.
    """
    start = np.flatnonzero(np.frombuffer(data, np.uint8) == EVENT_TAG)
    size, content = Buffer(data).varints(start + 1)
    end = np.where((size >= 0) & (size <= len(data) - content), content + size, 0)
    guess = _likely_events(start, end, len(data))
    breaks = np.flatnonzero(np.append(start[guess[1:]] != end[guess[:-1]], True))
    places, guesses, lasts = start.data, guess.data, breaks.data  # For bisect, which costs less a call than numpy.
    steps, at = [end[:0]], 0
    while (row := bisect_left(places, at)) < len(start) and places[row] == at and end[row]:
        first = bisect_left(guesses, row)
        guessed = first < len(guess) and guesses[first] == row
        steps.append(end[guess[first : lasts[bisect_left(lasts, first)] + 1]] if guessed else end[row : row + 1])
        at = int(steps[-1][-1])
    return np.concatenate(steps)


def _likely_events(start: Column, end: Column, size: int) -> Column:
    """An event starts where another ends and ends where another starts. So do its stats, but they lie inside it."""
    starts, ends = np.zeros((2, size + 1), bool)
    starts[start] = ends[end] = True
    rows = np.flatnonzero(ends[start] & starts[end] & (end > 0))
    inside = np.zeros(len(rows), bool)
    inside[1:] = start[rows[1:]] < np.maximum.accumulate(end[rows[:-1]])
    likely: Column = rows[~inside]
    return likely


def varint_sizes(values: Column) -> Column:
    unsigned = values.astype(np.int64, copy=False).view(_U)
    sizes = np.ones(len(values), np.int64)
    for step in _VARINT_STEPS[: np.searchsorted(_VARINT_STEPS, unsigned.max(initial=0), "right")]:
        sizes += unsigned >= step
    return sizes


def put_fields(out: Column, at: Column, tag: int | Column, values: Column) -> None:
    """Write a one-byte tag and a varint at each position."""
    out[at] = tag
    rest = values.astype(np.int64, copy=False).view(_U)
    while len(at):
        at = at + 1
        more = rest > _U(0x7F)
        out[at] = rest.astype(np.uint8) | (more.view(np.uint8) << 7)
        if not more.all():
            at, rest = at[more], rest[more]
        rest = rest >> _U(7)


def copy_ranges(out: Column, at: Column, source: Column, start: Column, size: Column) -> None:
    """Copy `source[start : start + size]` to each position."""
    large = size > 1024  # Indexing costs 24 bytes of memory per byte copied.
    for to, begin, length in zip(at[large].tolist(), start[large].tolist(), size[large].tolist(), strict=True):
        out[to : to + length] = source[begin : begin + length]
    size = np.where(large, 0, size)
    before = np.cumsum(size) - size
    steps = np.arange(size.sum())
    out[np.repeat(at - before, size) + steps] = source[np.repeat(start - before, size) + steps]
