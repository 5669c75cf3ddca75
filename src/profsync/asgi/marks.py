"""The middleware's own events, and adding them to a framework's trace. docs/reference/formats.md has the format."""

from __future__ import annotations

import heapq
import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import BinaryIO

TURN = "profsync.turn"
GC = "Python GC"  # As PyTorch calls it.
GC_CALLED = "Python GC, called by {function}"
LOOP_HELD = "event loop held by {function}"
GIL_HELD = "GIL held by {function} on thread {thread}"
STOOD_STILL = "the process stood still"
LOOP_WAIT = "waiting for the event loop"
POOL_WAIT = "waiting for a thread of {pool}, which has {threads}"

REQUESTS = "requests"
_CATEGORY = "user_annotation"
_FIRST_ID = 2**23  # Above any thread's id, and any of a profiler's own numbers.
_EDGE_BYTES = 2**20
_HOST_PLANE, _TASK_PLANE = b"/host:CPU", b"Task Environment"


@dataclass(slots=True)
class Mark:
    """Times are nanoseconds since the epoch. `line` is a thread's id, or the name of lines that belong to no thread."""

    name: str
    start: int
    end: int
    line: int | str
    args: Mapping[str, object] = field(default_factory=dict)

    @property
    def request(self) -> object:
        """As in TensorFlow's traces, a producer's `_p` and its consumers' `_c` are the same number."""
        return self.args.get("_p") or self.args.get("_c")


def _on_lines(marks: Iterable[Mark]) -> dict[int | str, list[Mark]]:
    """Spread the marks that have no thread over as many lines as it takes for them to nest, as viewers need."""
    lines: defaultdict[int | str, list[Mark]] = defaultdict(list)
    stacks: defaultdict[str, _Stacks] = defaultdict(_Stacks)
    for mark in sorted(marks, key=lambda mark: (mark.start, -mark.end, "_p" not in mark.args)):
        line = mark.line
        if isinstance(line, str):
            number = stacks[line].push(mark)
            line = f"{line} {number + 1}" if number else line
        lines[line].append(mark)
    return lines


class _Stacks:
    """The open marks of each of the lines that share a name. Marks must come in the order of their starts."""

    def __init__(self) -> None:
        self._stacks: list[list[Mark]] = []
        self._lines_of: defaultdict[object, set[int]] = defaultdict(set)  # By request.
        self._busy: list[tuple[int, int]] = []  # A heap of when each line's outermost mark ends.
        self._free: list[int] = []  # A heap.

    def push(self, mark: Mark) -> int:
        """Open the mark inside one of its own request, or else on the first free line. Return that line's number."""
        while self._busy and self._busy[0][0] <= mark.start:
            _, number = heapq.heappop(self._busy)
            self._lines_of[self._stacks[number][0].request].discard(number)
            heapq.heappush(self._free, number)
        for number in sorted(self._lines_of[mark.request]) if mark.request else ():
            stack = self._stacks[number]
            while stack[-1].end <= mark.start:
                stack.pop()
            if mark.end <= stack[-1].end:
                stack.append(mark)
                return number
        number = heapq.heappop(self._free) if self._free else len(self._stacks)
        self._stacks[number : number + 1] = [[mark]]
        self._lines_of[mark.request].add(number)
        heapq.heappush(self._busy, (mark.end, number))
        return number


def add_to_json(file: BinaryIO, marks: Iterable[Mark], thread_names: Mapping[int, str]) -> None:
    """Append to the list of events in Chrome JSON, which has one event at least, and no other list after it."""
    file.seek(0)
    head = file.read(_EDGE_BYTES)
    tail_at = file.seek(max(file.seek(0, os.SEEK_END) - _EDGE_BYTES, 0))
    tail = file.read()
    base = re.search(rb'"baseTimeNanoseconds": *(\d+)', head + tail)
    zero = int(base[1]) if base else 0
    list_end = tail.rindex(b"]")
    file.seek(tail_at + list_end)

    def write(**event: object) -> None:
        file.write(f",\n{json.dumps(event)}".encode())

    pid = os.getpid()
    for number, (line, on_line) in enumerate(_on_lines(marks).items(), _FIRST_ID):
        tid, title = (number, line) if isinstance(line, str) else (line, thread_names.get(line, f"thread {line}"))
        write(ph="M", name="thread_name", pid=pid, tid=tid, args={"name": title})
        for mark in on_line:
            start, duration = (mark.start - zero) / 1000, (mark.end - mark.start) / 1000
            args = {key: _plain(value) for key, value in mark.args.items()}
            write(ph="X", cat=_CATEGORY, name=mark.name, pid=pid, tid=tid, ts=start, dur=duration, args=args)
    file.write(tail[list_end:])


def _plain(value: object) -> object:
    """JSON has no NaN or infinity."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def has_events(space: bytes) -> bool:
    """Whether any line of an XSpace has an event."""
    lines = (line for plane in _values(memoryview(space), 1) for line in _values(plane, 3))
    return any(_first(line, 4) for line in lines)


def add_to_xplane(space: bytes, marks: Iterable[Mark]) -> Iterator[bytes | memoryview]:
    """Yield an XSpace with more lines on its host plane. The numbers here are those of the fields in xplane.proto."""
    planes = {bytes(_first(plane, 2)): plane for plane in _values(memoryview(space), 1)}
    zero = _start_time(planes[_TASK_PLANE]) if _TASK_PLANE in planes else 0
    lines = _xplane_lines(marks, zero)
    if _HOST_PLANE not in planes:
        yield _field(1, _field(2, _HOST_PLANE) + lines)
    for number, value in _fields(memoryview(space)):
        if isinstance(value, memoryview):
            more = lines if number == 1 and _first(value, 2) == _HOST_PLANE else b""
            yield from (_varint(number << 3 | 2) + _varint(len(value) + len(more)), value, more)


def _start_time(plane: memoryview) -> int:
    """Since TensorFlow 2.16 or so, times count from this. Before, they count from the epoch."""
    names = (_first(entry, 2) for entry in _values(plane, 5))
    keys = [dict(_fields(name)).get(1) for name in names if bytes(_first(name, 2)) == b"profile_start_time"]
    stats = (dict(_fields(stat)) for stat in _values(plane, 6))
    return next((int(stat[3]) for stat in stats if stat.get(1) in keys), 0)


def _xplane_lines(marks: Iterable[Mark], zero: int) -> bytes:
    names: defaultdict[str, int] = defaultdict(lambda: _FIRST_ID + len(names))
    keys: defaultdict[str, int] = defaultdict(lambda: _FIRST_ID + len(keys))

    def stat(key: str, value: object) -> bytes:
        return _field(1, keys[key]) + (_field(4, value) if isinstance(value, int) else _field(5, str(value)))

    fields = []
    for number, (line, on_line) in enumerate(_on_lines(marks).items(), _FIRST_ID):
        line_start = max(on_line[0].start, zero)  # Viewers cannot draw what began before the trace.
        parts = [_field(1, number), _field(2, str(line)), _field(3, line_start - zero)]
        for mark in on_line:
            start = max(mark.start, line_start)
            times = _field(2, (start - line_start) * 1000) + _field(3, max(mark.end - start, 0) * 1000)
            stats = b"".join(_field(4, stat(key, value)) for key, value in mark.args.items())
            parts.append(_field(4, _field(1, names[mark.name]) + times + stats))
        fields.append(_field(3, b"".join(parts)))
    category = _field(5, stat("cat", _CATEGORY))
    for table, ids, more in ((4, names, category), (5, keys, b"")):
        for text, id_ in ids.items():
            fields.append(_field(table, _field(1, id_) + _field(2, _field(1, id_) + _field(2, text) + more)))
    return b"".join(fields)


def _varint(value: int) -> bytes:
    value %= 2**64
    out = bytearray()
    while value > 0x7F:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*out, value])


def _field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    content = value.encode(errors="replace") if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _fields(message: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    at = 0

    def varint() -> int:
        nonlocal at
        value = shift = 0
        while message[at] & 0x80:
            value |= (message[at] & 0x7F) << shift
            at, shift = at + 1, shift + 7
        at += 1
        return value | message[at - 1] << shift

    while at < len(message):
        number, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            yield number, varint()
        else:
            size = varint() if wire_type == 2 else 8  # The only other type in an XSpace is a double.
            yield number, message[at : at + size]
            at += size


def _values(message: memoryview, number: int) -> Iterator[memoryview]:
    return (value for found, value in _fields(message) if found == number and isinstance(value, memoryview))


def _first(message: memoryview, number: int) -> memoryview:
    return next(_values(message, number), memoryview(b""))
