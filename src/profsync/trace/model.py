"""The one trace model, which every reader yields and every writer and analysis consumes.

A `Trace` holds small tables (planes, tracks, names, arg keys) and gives its events as `Batch`es of numpy columns that
index those tables. There is no Python object per event, and only the batch in hand is in memory.

    with open_trace(path) as trace:
        for batch in trace.batches():
            roots, is_root = batch.args.integers(trace.key("_r"))
            starts = batch.start[is_root & (batch.kind == Kind.SPAN)]
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Column = NDArray[Any]
Value = int | float | str | bytes
Progress = Callable[[float], None]

NVTX = "NVTX"  # The category of NVTX ranges and marks.
FULL_NAME_ARG = "long_name"  # Where Chrome JSON has an event's full name, if it shows another.
NO_STATS: Mapping[str, Value] = {}

PS_PER_NS = 1000
# Times are int64 picoseconds, which end after 106 days. Readers drop, and count, events beyond this.
LONGEST_NS = 100 * 86400 * 10**9
FAR_EVENTS = "events months away from the rest"
# Times this small already count from the start of the recording, and are left as they are.
RELATIVE_NS = 3600 * 10**9


class Kind(IntEnum):
    """What a row is. Only spans have a duration. In an XPlane, an instant is a span of no length."""

    SPAN = 0
    INSTANT = 1
    COUNTER = 2  # A sample: its args are the series' values.
    FLOW = 3  # One end or step of an arrow. Its only arg is VERBATIM.
    OBJECT = 4  # A tensor's or another object's birth, snapshot or death. Its only arg is VERBATIM.
    OTHER = 5  # Any other Chrome event. Its only arg is VERBATIM.


class ArgType(IntEnum):
    """How to read a row of `Args.value`. Up to REF, the numbers are those of XStat's fields."""

    FLOAT = 2  # The bits of a float64.
    UINT = 3  # The bits of a uint64.
    INT = 4
    TEXT = 5  # UTF-8 at data[value : value + size].
    BYTES = 6  # Likewise, but binary.
    REF = 7  # The text trace.keys[value].
    DIGITS = 8  # An integer that the source wrote as a string, as TensorFlow's JSON does.
    JSON = 9  # Like TEXT: a list, an object, true, false or null.
    VERBATIM = 10  # Like TEXT: the members of a Chrome event that the model has no column for.


class Activity(IntEnum):
    """What an event's category says that it is. TensorFlow and JAX give no category, so theirs are UNKNOWN."""

    UNKNOWN = 0
    OP = 1
    ANNOTATION = 2  # The program's own mark.
    API_CALL = 3  # To a device's runtime or driver, such as a launch or a wait.
    PYTHON = 4  # A frame of a Python stack.
    PROFILER = 5  # Its overhead, or the span of its whole recording.
    KERNEL = 6
    COPY = 7
    MEMSET = 8
    DEVICE_NOTE = 9  # Drawn on a device, but not work: a mark's shadow, a wait, or a range of counters.


DEVICE_WORK = (Activity.KERNEL, Activity.COPY, Activity.MEMSET)

# PyTorch's categories, with those of 2021 and of vendors' forks (mlu_memcpy), and NVIDIA's and AMD's tools'.
_CATEGORIES = {
    Activity.OP: r"cpu_op|operator",
    Activity.ANNOTATION: r"user_annotation|nvtx",
    Activity.API_CALL: r"([a-z]+1?_)?(runtime|driver)|hip_api",
    Activity.PYTHON: r"python_function",
    Activity.PROFILER: r"overhead|(?-i:Trace)",
    Activity.KERNEL: r"kernel|kernel_dispatch|mtia_ccp_events",
    Activity.COPY: r"([a-z]+_)?memcpy|memory_copy",
    Activity.MEMSET: r"([a-z]+_)?memset",
    Activity.DEVICE_NOTE: r"[a-z]+_(user_annotation|profiler_range)|(cuda|xpu|gcu)_(sync|event)|mtia_insight",
}


@lru_cache(1024)
def activity_of(category: str) -> Activity:
    matches = (activity for activity, pattern in _CATEGORIES.items() if re.fullmatch(pattern, category, re.IGNORECASE))
    return next(matches, Activity.UNKNOWN)


def is_any(column: Column, *wanted: int) -> Column:
    """`np.isin` for a column of uint8 codes, but several times as fast."""
    table = np.zeros(256, bool)
    table[list(wanted)] = True
    return table.take(column)


@dataclass(frozen=True)
class Process:
    """One running program, with its threads and the work that it launched on devices. Its ids mean nothing outside."""

    name: str = ""
    rank: int | None = None


@dataclass(frozen=True)
class Plane:
    """Tracks that viewers draw together, on the host or on one device: an XPlane, or a Chrome pid."""

    name: str
    id: int = 0
    device: str | None = None  # Such as "GPU:0", "TPU:1" or "CUSTOM:NAME". None for work on the host.
    stats: Mapping[str, Value] = field(default_factory=dict)
    # The source's bytes of an XPlane with no events, where compilers leave their programs for the viewer.
    verbatim: Callable[[], Iterator[bytes]] | None = None


@dataclass(frozen=True)
class Track:
    """A thread or a stream: an XLine, or a Chrome tid. Ids can repeat, so tell tracks apart by their index."""

    plane: int  # An index into trace.planes.
    id: int
    name: str
    concurrent: bool = False  # Its spans are not a call stack: they overlap freely, as async events do.
    process: int = 0  # An index into trace.processes. On a device, it is the one that launched the work.


@dataclass(frozen=True, slots=True)  # There can be one for each event, where names carry serial numbers.
class Name:
    """What events of one name share: an XEventMetadata. The same text can have several entries."""

    name: str  # In full, such as "dense_0:MatMul". From TensorFlow's JSON, this is the arg `long_name`.
    display: str = ""  # What viewers show instead, such as "MatMul". Often empty.
    category: str = ""  # Chrome's `cat`.
    stats: Mapping[str, Value] = field(default_factory=lambda: NO_STATS)
    payload: bytes = b""  # XEventMetadata.metadata.

    @property
    def shown(self) -> str:
        return self.display or self.name

    @property
    def activity(self) -> Activity:
        return activity_of(self.category)

    @property
    def nvtx(self) -> bool:
        """Whether its events are NVTX ranges or marks. This survives conversion to either format."""
        return self.category == NVTX


@dataclass(frozen=True)
class Args:
    """The args of one batch's events, a row each, in the order of their events. A key can repeat on an event."""

    events: int  # The length of the batch.
    event: Column  # int32: a row of the batch.
    key: Column  # int32: an index into trace.keys.
    type: Column  # uint8: an ArgType.
    value: Column  # int64: see ArgType.
    size: Column  # int32: the length of what is in `data`, or 0.
    data: bytes

    def integers(self, key: int) -> tuple[Column, Column]:
        """Return one arg as an int64 per event (0 where absent), and a mask of the events that have it as an integer.

        An integer counts whether it was stored signed, unsigned (which wraps) or as a string. `key` may be -1.
        """
        rows = np.flatnonzero(self.key == key)
        rows = rows[is_any(self.type[rows], ArgType.INT, ArgType.UINT, ArgType.DIGITS)]
        values, present = np.zeros(self.events, np.int64), np.zeros(self.events, bool)
        values[self.event[rows]] = self.value[rows]
        present[self.event[rows]] = True
        return values, present

    def of(self, event: int, keys: Sequence[str]) -> dict[str, Value]:
        """Return all the args of one event, given `trace.keys`. This is for a few events, not for a loop over all."""
        first, last = np.searchsorted(self.event, [event, event + 1])
        return {keys[self.key[row]]: self._python_value(row, keys) for row in range(first, last)}

    def slices(self, rows: Column) -> list[bytes]:
        """Return what these rows hold in `data`."""
        starts, data = self.value[rows], self.data
        return [data[a:b] for a, b in zip(starts.tolist(), (starts + self.size[rows]).tolist(), strict=True)]

    def where(self, keep: Column) -> Args:
        """Keep the args of the events in a mask."""
        rows = keep[self.event]
        event = (np.cumsum(keep, dtype=np.int32) - 1)[self.event[rows]]
        columns = (self.key[rows], self.type[rows], self.value[rows], self.size[rows])
        return Args(int(keep.sum()), event, *columns, self.data)

    def _python_value(self, row: int, keys: Sequence[str]) -> Value:
        kind, value = self.type[row], int(self.value[row])
        if kind in (ArgType.INT, ArgType.DIGITS):
            return value
        if kind == ArgType.UINT:
            return value % 2**64
        if kind == ArgType.FLOAT:
            return float(struct.unpack("<d", struct.pack("<q", value))[0])
        if kind == ArgType.REF:
            return keys[value]
        raw = self.data[value : value + int(self.size[row])]
        return raw if kind == ArgType.BYTES else raw.decode(errors="replace")


@dataclass(frozen=True)
class Batch:
    """Some thousands of events, of any tracks and in no particular order."""

    track: Column  # int32: an index into trace.tracks.
    kind: Column  # uint8: a Kind.
    name: Column  # int32: an index into trace.names.
    start: Column  # int64: picoseconds after trace.origin_ns.
    duration: Column  # int64: picoseconds, never negative.
    load_args: Callable[[], Args]

    def __len__(self) -> int:
        return len(self.track)

    @cached_property
    def args(self) -> Args:
        """Decoded on first use, which costs about as much again as the other columns did."""
        return self.load_args()

    def where(self, keep: Column) -> Batch:
        """Keep the events in a mask."""
        if keep.all():
            return self
        columns = (self.track[keep], self.kind[keep], self.name[keep], self.start[keep], self.duration[keep])
        return Batch(*columns, lambda: self.args.where(keep))


@dataclass(frozen=True)
class Trace:
    """An open trace. The tables are complete from the start, and stay valid after it is closed."""

    planes: Sequence[Plane]
    tracks: Sequence[Track]
    names: Sequence[Name]
    keys: Sequence[str]  # Each arg's name, once. REF values are in here too.
    # Call it for a pass over all events, as often as needed while the trace is open. Each pass gives the same batches.
    batches: Callable[[], Iterator[Batch]]
    rows: int  # No pass gives more events than this.
    origin_ns: int = 0  # Time zero on the source's clock: since the epoch, if the source says.
    processes: Sequence[Process] = (Process(),)  # Never empty. Several only where the file tells them apart.
    hostnames: tuple[str, ...] = ()
    errors: tuple[str, ...] = ()  # What the profiler itself recorded: XSpace.errors.
    warnings: tuple[str, ...] = ()  # XSpace.warnings.
    remarks: tuple[str, ...] = ()  # What the reader mended or suspects, as sentences for the user.
    # What the source holds and the model does not, counted by kind. An XPlane's count is complete after one pass.
    dropped: Mapping[str, int] = field(default_factory=dict)

    def key(self, name: str) -> int:
        """Return the index of an arg's name, or -1 if no event has it."""
        return self._key_index.get(name, -1)

    def device(self, track: int) -> str | None:
        """Return the device that a track runs on, or None for the host."""
        return self.planes[self.tracks[track].plane].device

    @cached_property
    def _key_index(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.keys)}


def choose_origin(times_ns: Sequence[int], weights: Sequence[int]) -> int:
    """Return the earliest time, not counting strays (such as a 0 among epoch times) far from where most events are."""
    ordered = sorted(zip(times_ns, weights, strict=True))
    remaining = sum(weights) / 2
    for middle, weight in ordered:
        remaining -= weight
        if remaining < 0:
            first = next(time for time, _ in ordered if middle - time <= LONGEST_NS // 2)
            return 0 if 0 <= first < RELATIVE_NS else first
    return 0
