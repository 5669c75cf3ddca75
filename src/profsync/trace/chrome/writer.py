"""Writes Chrome trace JSON, one event a line. numpy lays out each batch's pieces of text, and one join copies them."""

from __future__ import annotations

import base64
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from msgspec.json import encode

from profsync.trace.layout import distinct_ids
from profsync.trace.model import FULL_NAME_ARG, PS_PER_NS, Args, ArgType, Batch, Column, Kind, Name, Plane, Trace, Value

_PIDS, _TIDS = range(1, 2**31), range(1, 2**32)  # To Perfetto, 0 is the kernel's idle task.
_PHASE_OF = {Kind.SPAN: b',"ph":"X","dur":', Kind.INSTANT: b',"ph":"i","s":"t"', Kind.COUNTER: b',"ph":"C"'}
# Two for each kind: the second also closes the args. The other kinds bring their own.
_PHASES = np.array(
    [end + _PHASE_OF[kind] if kind in _PHASE_OF else b"" for kind in Kind for end in (b"", b"}")], object
)
_LONGEST_BYTES = 1024  # Longer binary stats are programs for the viewer's other tools, not something to read.
_PIECES = 5  # Of an event, besides two for each arg.


def _objects(items: Sequence[Any]) -> Column:
    return np.fromiter(items, object, len(items))


def _numbers(column: Column) -> Column:
    return _objects(encode(column.tolist())[1:-1].split(b","))


def _microseconds(nanoseconds: Column) -> Column:
    return _numbers(nanoseconds / 1000)


class _Numbers:
    """Spells integers, taking the small ones from a table. Most args are flags and types, and most spans are short."""

    def __init__(self, spell: Callable[[Column], Column], small: int) -> None:
        self._spell, self._small = spell, spell(np.arange(small))

    def __getitem__(self, column: Column) -> Column:
        pieces = self._small.take(column, mode="clip")
        rest = np.flatnonzero((column < 0) | (column >= len(self._small)))
        pieces[rest] = self._spell(column[rest])
        return pieces


def _opening(name: Name) -> bytes:
    """Each event closes the one before it, which saves a piece."""
    return b'},\n{"name":' + encode(name.shown) + (b',"cat":' + encode(name.category) if name.category else b"")


def _binary(raw: bytes) -> bytes:
    return b'"%s"' % base64.b64encode(raw) if len(raw) <= _LONGEST_BYTES else b'"<%d bytes>"' % len(raw)


def _text(raw: bytes) -> bytes:
    return encode(raw.decode(errors="replace"))


def _value(value: Value) -> bytes:
    if isinstance(value, bytes):
        return _binary(value)
    return encode(int(value) if isinstance(value, int) else value)


def _shared_args(name: Name) -> bytes:
    stats = {FULL_NAME_ARG: name.name} if name.display else {}
    text = b",".join(encode(key) + b":" + _value(value) for key, value in {**name.stats, **stats}.items())
    return text and b',"args":{' + text


def _holds_programs(plane: Plane) -> bool:
    return plane.name == "/host:metadata" and bool(plane.verbatim and len(next(plane.verbatim())) > _LONGEST_BYTES)


def _last_of_each_key(args: Args) -> Column:
    """Return the rows to write: a JSON object's keys should not repeat, and TensorFlow's stats do."""
    pairs = args.event.astype(np.int64) << 32 | args.key
    order = np.argsort(pairs, kind="stable")
    keep = np.ones(len(pairs), bool)
    keep[order[:-1][np.diff(pairs[order]) == 0]] = False
    return np.flatnonzero(keep)


class _Pieces:
    """The text for each entry of a table, made when it is first needed."""

    def __init__(self, table: Sequence[Any], make: Callable[[Any], bytes]) -> None:
        self._table, self._make = table, make
        self._pieces = np.empty(len(table), object)
        self._missing = np.ones(len(table), bool)

    def __getitem__(self, indexes: Column) -> Column:
        for index in set(indexes[self._missing.take(indexes)].tolist()):
            self._pieces[index], self._missing[index] = self._make(self._table[index]), False
        return self._pieces.take(indexes)


class ChromeWriter:
    def __init__(self, trace: Trace) -> None:
        self.events = 0
        self.dropped: dict[str, int] = {}
        self._trace = trace
        self._pids = distinct_ids([plane.id for plane in trace.planes], _PIDS)
        self._tids = self._choose_tids()
        pairs = [(self._pids[track.plane], tid) for track, tid in zip(trace.tracks, self._tids, strict=True)]
        self._places = _Pieces(pairs, lambda ids: b',"pid":%d,"tid":%d,"ts":' % ids)
        self._bare_names = _Pieces(trace.names, _opening)
        self._names = _Pieces(trace.names, lambda name: _opening(name) + _shared_args(name))
        self._has_shared = np.array([bool(name.stats or name.display) for name in trace.names], bool)
        self._first_keys = _Pieces(trace.keys, lambda key: b',"args":{' + encode(key) + b":")
        self._later_keys = _Pieces(trace.keys, lambda key: b"," + encode(key) + b":")
        self._refs = _Pieces(trace.keys, encode)
        self._integers, self._durations = _Numbers(_numbers, 2**10), _Numbers(_microseconds, 2**15)

    def _choose_tids(self) -> list[int]:
        by_plane = defaultdict(list)
        for index, track in enumerate(self._trace.tracks):
            by_plane[track.plane].append(index)
        tids: dict[int, int] = {}
        for indexes in by_plane.values():
            wishes = [self._trace.tracks[index].id for index in indexes]
            tids.update(zip(indexes, distinct_ids(wishes, _TIDS), strict=True))
        return [tids[index] for index in range(len(tids))]

    def blocks(self) -> Iterator[bytes]:
        trace = self._trace
        base_time = b'"baseTimeNanoseconds":%d,' % trace.origin_ns if trace.origin_ns > 0 else b""
        only_rank = trace.processes[0].rank if len(trace.processes) == 1 else None
        rank = b"" if only_rank is None else b'"distributedInfo":{"rank":%d},' % only_rank
        yield b'{"displayTimeUnit":"ns","metadata":{"highres-ticks":true},%s%s"traceEvents":[\n' % (base_time, rank)
        yield b",\n".join(map(encode, self._metadata())).removesuffix(b"}")
        for batch in trace.batches():
            if len(batch):
                self.events += int((batch.kind <= Kind.COUNTER).sum())
                yield from self._events(batch)
        yield b"}\n]}\n"
        if planes := sum(map(_holds_programs, trace.planes)):
            self.dropped["planes of compiled programs, which only an XPlane can hold"] = planes

    def _metadata(self) -> Iterator[dict[str, Any]]:
        trace = self._trace
        for index in sorted({track.plane for track in trace.tracks}):
            process = {"ph": "M", "pid": self._pids[index]}
            yield process | {"name": "process_name", "args": {"name": trace.planes[index].name}}
            yield process | {"name": "process_sort_index", "args": {"sort_index": index}}
        for track, tid in zip(trace.tracks, self._tids, strict=True):
            thread = {"ph": "M", "pid": self._pids[track.plane], "tid": tid}
            yield thread | {"name": "thread_name", "args": {"name": track.name}}

    def _events(self, batch: Batch) -> Iterator[bytes]:
        args = batch.args
        rows = _last_of_each_key(args)
        event, key = args.event[rows], args.key[rows]
        counts = np.bincount(event, minlength=len(batch))
        args_before = np.cumsum(counts) - counts
        at = _PIECES * np.arange(len(batch)) + 2 * args_before
        pieces = np.empty(_PIECES * len(batch) + 2 * len(rows), object)

        verbatim = batch.kind > Kind.COUNTER
        opened = self._has_shared.take(batch.name) & ~verbatim
        pieces[at] = self._names[batch.name]
        pieces[at[verbatim]] = self._bare_names[batch.name[verbatim]]

        nth = np.arange(len(rows)) - args_before[event]
        arg_at = at[event] + 1 + 2 * nth
        first = (nth == 0) & ~opened[event]
        pieces[arg_at[first]] = self._first_keys[key[first]]
        pieces[arg_at[~first]] = self._later_keys[key[~first]]
        pieces[arg_at[verbatim[event]]] = b","
        pieces[arg_at + 1] = self._values(args, rows)

        # Rounding both ends, rather than the start and the length, keeps children inside their parents.
        start, end = ((time + PS_PER_NS // 2) // PS_PER_NS for time in (batch.start, batch.start + batch.duration))
        at += 2 * counts
        pieces[at + 1] = _PHASES.take(2 * batch.kind + (opened | (counts > 0)))
        pieces[at + 2] = self._durations[end - start]
        pieces[at[batch.kind != Kind.SPAN] + 2] = b""
        pieces[at + 3] = self._places[batch.track]
        pieces[at + 4] = _microseconds(start)
        # In parts, since a join needs 80 bytes of its own for each piece.
        for offset in range(0, len(pieces), 8192):
            yield b"".join(pieces[offset : offset + 8192].tolist())

    def _values(self, args: Args, rows: Column) -> Column:
        type_, value = args.type[rows], args.value[rows]
        pieces = np.empty(len(rows), object)
        for code in np.flatnonzero(np.bincount(type_)).tolist():
            these = np.flatnonzero(type_ == code)
            if code == ArgType.REF:
                pieces[these] = self._refs[value[these]]
            elif code == ArgType.INT:
                pieces[these] = self._integers[value[these]]
            elif code == ArgType.UINT:
                pieces[these] = _numbers(value[these].view(np.uint64))
            elif code == ArgType.DIGITS:
                pieces[these] = _objects([b'"%d"' % number for number in value[these].tolist()])
            elif code == ArgType.FLOAT:
                floats = value[these].view(np.float64)
                pieces[these] = _numbers(floats)
                odd = ~np.isfinite(floats)
                pieces[these[odd]] = _objects([b'"%f"' % number for number in floats[odd].tolist()])
            else:
                convert = {ArgType.TEXT: _text, ArgType.BYTES: _binary}.get(ArgType(code), bytes)
                pieces[these] = _objects(list(map(convert, args.slices(rows[these]))))
        return pieces
