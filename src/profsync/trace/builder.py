"""Builds a trace from events that arrive as Python values, in any order, spilling their columns to scratch space."""

from __future__ import annotations

import os
import re
import tempfile
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, chain
from typing import Any, BinaryIO, Generic, NamedTuple, TypeVar

import msgspec
import numpy as np
from isal import isal_zlib

from profsync import limits
from profsync.trace.model import (
    DEVICE_WORK,
    FAR_EVENTS,
    LONGEST_NS,
    PS_PER_NS,
    RELATIVE_NS,
    Activity,
    Args,
    ArgType,
    Batch,
    Column,
    Kind,
    Name,
    Plane,
    Process,
    Trace,
    Track,
    choose_origin,
    is_any,
)
from profsync.units import format_count

K = TypeVar("K", bound=Hashable)

# Starts and durations stay below this, so that no sum or difference of two overflows.
LATEST_NS = 2**62 - 1

NO_TIME = "events with no valid time"

_BATCH_EVENTS = 8192
_HELD_BYTES = _PIECE_BYTES = 8 * limits.MIB
_SHARED_TEXTS, _SHARED_TEXT_LENGTH = 20_000, 256  # Texts mostly repeat, so the first short ones are stored once.
# A stream does one thing at a time. Short kernels do overlap their next, as in graphs, but not like this.
_SUSPECT_NS, _OVERTAKEN_BY = 50 * 10**6, 3
_DIGITS = re.compile(r"0|-?[1-9][0-9]{0,18}").fullmatch


class Scratch:
    """Disk space that keeps memory flat. The file has no name, so even a killed process leaves nothing behind."""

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
        self.sizes[shelf] += len(data)
        for at in range(0, len(data), _PIECE_BYTES):  # An outsize event is not copied whole.
            self._hold(shelf, data[at : at + _PIECE_BYTES])

    def _hold(self, shelf: int, data: bytes | memoryview) -> None:
        self._held[shelf] += data
        self._held_bytes += len(data)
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


class _Place(NamedTuple):
    """Where some columns lie in scratch space, packed end to end. The widest come first, so that all are aligned."""

    at: int
    size: int
    columns: list[tuple[np.dtype[Any], int]]  # Each one's type and length.


class Verbatim(bytes):
    """An arg's value that is stored as ArgType.VERBATIM."""


class Index(dict[K, int], Generic[K]):
    """Numbers each new key, by default in turn. Looking up a known key runs no Python code."""

    def __init__(self, number: Callable[[K], int] | None = None) -> None:
        self._number = number

    def __missing__(self, key: K) -> int:
        self[key] = number = self._number(key) if self._number else len(self)
        return number


_TYPES = {int: ArgType.INT, float: ArgType.FLOAT, str: ArgType.TEXT, Verbatim: ArgType.VERBATIM}
_TYPE_CODES: Index[type] = Index(lambda python_type: int(_TYPES.get(python_type, ArgType.JSON)))


class Builder:
    """Times are nanoseconds on the source's clock. The reader keeps the tables of planes and tracks."""

    def __init__(self, scratch: Scratch) -> None:
        self.names: Index[tuple[str, str, str]] = Index()  # By name, display name and category.
        self.dropped: Counter[str] = Counter()
        self._keys: Index[str] = Index()
        self._scratch = scratch
        self._places: list[tuple[_Place, _Place]] = []
        self._waiting: list[tuple[int, int, int, int, int, dict[str, Any]]] = []
        self._firsts: list[int] = []
        self._counts: list[int] = []
        self._last_start = self._last_ns = -LATEST_NS
        self._tracks: Column = np.zeros(0, np.int32)
        self._untimed = self._at_zero = self._far = self._longest = 0

    def add(self, track: int, kind: Kind, name: int, start: int, duration: int, args: dict[str, Any]) -> None:
        if abs(start) > LATEST_NS:
            self.dropped[NO_TIME] += 1
            return
        self._waiting.append((track, kind, name, start, min(max(duration, -1), LONGEST_NS), args))
        if len(self._waiting) >= _BATCH_EVENTS:
            self._flush()

    def add_columns(
        self, track: Any, kind: Any, name: Any, start: Any, duration: Any, args: Sequence[dict[str, Any]]
    ) -> None:
        start, duration = np.asarray(start, np.int64), np.asarray(duration, np.int64)
        self._untimed += int(np.count_nonzero(duration < 0))
        duration = np.maximum(duration, 0)
        self._at_zero += int(np.count_nonzero(start == 0))
        self._longest = max(self._longest, int(duration.max()))
        timed = start[start != 0] if start.any() else start
        near = np.abs(start - np.partition(timed, len(timed) // 2)[len(timed) // 2]) <= LONGEST_NS // 2
        self._far += int(np.count_nonzero(~near & (start != 0)))
        if start.any():
            self._firsts.append(int(start[near & (start != 0)].min()))
            self._counts.append(len(timed))
        self._last_start = max(self._last_start, int(start[near].max()))
        self._last_ns = max(self._last_ns, int((start + duration)[near].max()))
        events = (start, duration, np.asarray(track, np.int32), np.asarray(name, np.int32), np.asarray(kind, np.uint8))
        self._places.append((self._store(events), self._store(self._arg_columns(args))))

    def last_ns(self) -> int:
        """Return when the last event so far ends."""
        self._flush()
        return self._last_ns

    def finish(
        self,
        planes: Sequence[Plane],
        tracks: Sequence[Track],
        processes: Sequence[Process],
        *,
        renumbered: Sequence[int] | None = None,
        epoch_ns: int = 0,
        remarks: Sequence[str] = (),
    ) -> Trace:
        """`renumbered` maps the track numbers given so far to `tracks`. The source's clock reads 0 at `epoch_ns`."""
        self._flush()
        names = [Name(*parts) for parts in self.names]
        self.names.clear()
        self._tracks = np.array(range(len(tracks)) if renumbered is None else renumbered, np.int32)
        zero, remarks = choose_origin(self._firsts, self._counts), list(remarks)
        if self._untimed:
            spans = format_count(self._untimed, "span")
            remarks.append(f"{spans} had a missing or negative duration: each is shown with no length")
        if zero > 0 and self._at_zero:
            self.dropped[NO_TIME] += self._at_zero
            events = format_count(self._at_zero, "event")
            remarks.append(f"{events} had a time of zero, as when a profiler could not time them: each is left out")
        if self._far:
            remarks.append(f"{format_count(self._far, 'event')} had a time months from the rest, which cannot be right")
        impossible = self._impossible(names, tracks, zero) if self._longest >= _SUSPECT_NS else np.zeros((0, 5), int)
        if len(impossible):
            _, name, _, _, longest = impossible[impossible[:, 4].argmax()].tolist()
            remarks.append(
                f"{format_count(len(impossible), 'span')} had an impossible duration, which overlaps later kernels on "
                f"the same stream or far outlasts the trace ({longest / 1e9:,.3g} s of {names[name].shown[:60]!r}): "
                "each is shown with no length"
            )
        return Trace(
            planes,
            tracks,
            names,
            list(self._keys),
            partial(self._batches, zero, impossible[:, 0]),
            rows=sum(self._counts) + self._at_zero,
            origin_ns=epoch_ns + zero,
            processes=processes or (Process(),),
            remarks=tuple(remarks),
            dropped=self.dropped,
        )

    def _impossible(self, names: Sequence[Name], tracks: Sequence[Track], zero_ns: int) -> Column:
        """Return a table of the spans that cannot have lasted as long as they say: row, name, track, start, length."""
        activity = np.array([name.activity for name in names], np.uint8)
        work = is_any(activity, *DEVICE_WORK)
        if not work.any() and self._longest < RELATIVE_NS:
            return np.zeros((0, 5), int)
        serial = np.array([not track.concurrent for track in tracks], bool)
        found = []
        for first, (track, _, name, start, duration), _ in self._stored():
            endless = (activity[name] != Activity.UNKNOWN) & (start + duration > self._last_start + RELATIVE_NS)
            suspect = endless | (work[name] & serial[track] & (duration >= _SUSPECT_NS))
            rows = np.flatnonzero(suspect & ((start != 0) | (zero_ns <= 0)))
            found.append(np.column_stack((first + rows, name[rows], track[rows], start[rows], duration[rows])))
        spans = np.concatenate(found)
        on, begin, end = spans[:, 2], spans[:, 3], spans[:, 3] + spans[:, 4]
        overtaken = np.zeros(len(spans), np.int64)
        for _, (track, _, name, start, _), _ in self._stored() if len(spans) else ():
            for stream in np.intersect1d(on, track):
                starts, own = np.sort(start[work[name] & (track == stream)]), on == stream
                overtaken[own] += np.searchsorted(starts, end[own]) - np.searchsorted(starts, begin[own], "right")
        impossible: Column = spans[(overtaken >= _OVERTAKEN_BY) | (end > self._last_start + RELATIVE_NS)]
        return impossible

    def _flush(self) -> None:
        if self._waiting:
            self.add_columns(*zip(*self._waiting, strict=True))
            self._waiting = []

    def _arg_columns(self, args: Sequence[dict[str, Any]]) -> tuple[Column, ...]:
        counts = np.fromiter(map(len, args), np.int32, len(args))
        total = int(counts.sum())
        key = np.fromiter(map(self._keys.__getitem__, chain.from_iterable(args)), np.int32, total)
        objects = list(chain.from_iterable(map(dict.values, args)))
        type_ = np.frombuffer(bytearray(map(_TYPE_CODES.__getitem__, map(type, objects))), np.uint8)
        values = np.fromiter(objects, object, total)
        value, size, data = np.zeros(total, np.int64), np.zeros(total, np.int32), bytearray()

        def describe(item: Any) -> tuple[int, int, int]:
            """Return the type, value and size of what no numpy cast can convert."""
            if type(item) is str:
                if _DIGITS(item) and -(2**63) <= (number := int(item)) < 2**63:
                    return ArgType.DIGITS, number, 0
                if item in self._keys or (len(self._keys) < _SHARED_TEXTS and len(item) <= _SHARED_TEXT_LENGTH):
                    return ArgType.REF, self._keys[item], 0
                code, raw = ArgType.TEXT, item.encode()
            elif type(item) is int and -(2**63) <= item < 2**64:
                return (ArgType.INT, item, 0) if item < 2**63 else (ArgType.UINT, item - 2**64, 0)
            elif type(item) in (Verbatim, msgspec.Raw):
                code, raw = ArgType.VERBATIM if type(item) is Verbatim else ArgType.JSON, item
            else:
                code, raw = ArgType.JSON, msgspec.json.encode(item)
            data.extend(raw)
            return code, len(data) - len(raw), len(raw)

        floats, integers, texts = (type_ == code for code in (ArgType.FLOAT, ArgType.INT, ArgType.TEXT))
        value[floats] = values[floats].astype(np.float64).view(np.int64)
        try:
            value[integers] = values[integers].astype(np.int64)
        except OverflowError:
            integers[:] = False
        rest = ~(floats | integers | texts)
        distinct: Index[str] = Index()
        which = np.fromiter(map(distinct.__getitem__, values[texts].tolist()), np.int64)
        for rows, items, pick in ((texts, distinct, which), (rest, values[rest].tolist(), slice(None))):
            described = np.fromiter(chain.from_iterable(map(describe, items)), np.int64).reshape(-1, 3)
            type_[rows], value[rows], size[rows] = described[pick].T
        return value, counts, key, size, type_, np.frombuffer(data, np.uint8)

    def _store(self, columns: Sequence[Column]) -> _Place:
        packer = isal_zlib.compressobj(1)
        packed = b"".join([*(packer.compress(column.data) for column in columns if len(column)), packer.flush()])
        return _Place(*self._scratch.put(packed), [(column.dtype, len(column)) for column in columns])

    def _load(self, place: _Place) -> list[Column]:
        ends = [0, *accumulate(dtype.itemsize * length for dtype, length in place.columns)]
        data = isal_zlib.decompress(self._scratch.get(place.at, place.size), bufsize=ends[-1] + 1)
        return [np.frombuffer(data, *column, at) for column, at in zip(place.columns, ends, strict=False)]

    def _load_args(self, place: _Place) -> Args:
        value, counts, key, size, type_, data = self._load(place)
        event = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        return Args(len(counts), event, key, type_, value, size, data.tobytes())

    def _stored(self) -> Iterator[tuple[int, list[Column], _Place]]:
        """Give each batch's first row, its columns, and the place of its args."""
        first = 0
        for events, args in self._places:
            start, duration, track, name, kind = self._load(events)
            yield first, [self._tracks[track], kind, name, start, duration], args
            first += len(track)

    def _batches(self, zero_ns: int, impossible: Column) -> Iterator[Batch]:
        far = 0
        for first, (track, kind, name, start, duration), args in self._stored():
            if len(impossible):
                duration = np.where(np.isin(first + np.arange(len(start)), impossible), 0, duration)
            timed = (start != 0) | (zero_ns <= 0)
            start = start - zero_ns
            near = timed & (np.abs(start) <= LONGEST_NS)
            far += int(timed.sum() - near.sum())
            duration = np.minimum(duration, LONGEST_NS - np.maximum(start, 0))
            load_args = partial(self._load_args, args)
            yield Batch(track, kind, name, start * PS_PER_NS, duration * PS_PER_NS, load_args).where(near)
        if far:
            self.dropped[FAR_EVENTS] = far
