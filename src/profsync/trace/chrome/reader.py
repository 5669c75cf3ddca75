"""Reads Chrome trace JSON, as TensorFlow, PyTorch and everything else write it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from profsync.trace.builder import NO_TIME, Builder, Index, Verbatim, open_scratch
from profsync.trace.chrome.events import NO_START, Event, Label, parse_events
from profsync.trace.chrome.split import EventSplitter, not_a_trace
from profsync.trace.chrome.text import read_leniently
from profsync.trace.chrome.tracks import Tracks, label_text
from profsync.trace.model import FULL_NAME_ARG, Column, Kind, Progress, Trace
from profsync.units import format_count

_TENSORFLOW_CAP = 1_000_000
_VERBATIM_KINDS = dict.fromkeys("stf", Kind.FLOW) | dict.fromkeys("NOD", Kind.OBJECT)
_MOST_CANDIDATES = 64  # How far back an async end looks for a begin of its own name.
_NO_ARGS: dict[str, Any] = {}


class _Half(NamedTuple):
    """A begin or an end that waits for its other half."""

    event: Event
    time: int


def _args(event: Event) -> dict[str, Any]:
    args = event.args
    return args if type(args) is dict else {"args": args} if args else _NO_ARGS


class _Reader:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.objects = 0
        self.phases = 0
        self.complete_events = 0
        self.tracks = Tracks()
        self.names: Index[tuple[Label, Label, str]] = Index(self._number_name)
        self.stacks: defaultdict[tuple[str, str], list[_Half]] = defaultdict(list)
        self.async_begins: dict[str, list[_Half]] = {}
        self.async_ends: dict[str, list[_Half]] = {}

    def _number_name(self, key: tuple[Label, Label, str]) -> int:
        shown, category, full = label_text(key[0]), label_text(key[1]), key[2]
        return self.builder.names[(full, shown, category) if full else (shown, "", category)]

    def _name(self, event: Event, args: dict[str, Any]) -> int:
        full = args.pop(FULL_NAME_ARG) if type(args.get(FULL_NAME_ARG)) is str else ""
        return self.names[event.name, event.cat, full]

    def add(self, events: list[Event], start: Column, duration: Column) -> None:
        self.objects += len(events)
        complete = np.array([event.ph == "X" for event in events], bool) & (start != NO_START)
        if not complete.all():
            for row in np.flatnonzero(~complete).tolist():
                self._add_other(events[row], int(start[row]))
            events = list(compress(events, complete.tolist()))
        if events:
            self._add_complete(events, start[complete], duration[complete])

    def _add_complete(self, spans: list[Event], start: Column, duration: Column) -> None:
        """Nearly all of a large trace is such events, so each step here is one tight loop."""
        self.complete_events += len(spans)
        if flows := len([event for event in spans if event.bind_id is not None]):
            self.builder.dropped["flows bound to spans by bind_id"] += flows
        args = [event.args if type(event.args) is dict else _args(event) for event in spans]
        full_names = [own.pop(FULL_NAME_ARG, "") for own in args]
        if set(map(type, full_names)) != {str}:
            for row, value in enumerate(full_names):
                if type(value) is not str:
                    args[row][FULL_NAME_ARG], full_names[row] = value, ""
        threads = [(event.pid, event.tid, event.cat) for event in spans]
        track = np.fromiter(map(self.tracks.by_thread.__getitem__, threads), np.int32, len(spans))
        self.tracks.note_devices(track, args)
        names = zip([event.name for event in spans], [event.cat for event in spans], full_names, strict=True)
        self.builder.add_columns(
            track,
            np.full(len(spans), Kind.SPAN),
            np.fromiter(map(self.names.__getitem__, names), np.int32, len(spans)),
            start,
            duration,
            args,
        )

    def _add_other(self, event: Event, time: int) -> None:
        phase = event.ph
        if not phase:
            if event.name is not None or time != NO_START:  # TensorFlow ends its list with an empty object.
                self.builder.dropped['events with no "ph"'] += 1
            return
        self.phases += 1
        if phase == "M":
            self.tracks.note_names(event, _args(event))
        elif time == NO_START:
            self.builder.dropped[NO_TIME] += 1
        elif phase == "B":
            self.stacks[label_text(event.pid), label_text(event.tid)].append(_Half(event, time))
        elif phase == "E":
            if stack := self.stacks[label_text(event.pid), label_text(event.tid)]:
                begin = stack.pop()
                self._add_span(self.tracks.of(begin.event), begin, _args(event), time)
            else:
                self.builder.dropped["ends with no begin"] += 1
        elif phase in ("b", "S", "e", "F"):
            self._add_async_half(_Half(event, time), begins=phase in ("b", "S"))
        elif phase in ("n", "T", "p"):
            self._add_point(self.tracks.of_async(event), Kind.INSTANT, event, time, _args(event))
        elif phase in ("i", "I", "R"):
            self._add_point(self.tracks.of(event), Kind.INSTANT, event, time, _args(event))
        elif phase == "C":
            if event.id is not None:
                event.name = f"{label_text(event.name)} {event.id}"
            self._add_point(self.tracks.of(event), Kind.COUNTER, event, time, _args(event))
        else:
            members = {key: getattr(event, key) for key in ("ph", "id", "id2", "scope", "s", "bp", "args")}
            rest = msgspec.json.encode({key: value for key, value in members.items() if value is not None})
            kind = _VERBATIM_KINDS.get(phase, Kind.OTHER)
            self._add_point(self.tracks.of(event), kind, event, time, {"": Verbatim(rest[1:-1])})

    def _add_point(self, track: int, kind: Kind, event: Event, time: int, args: dict[str, Any]) -> None:
        self.builder.add(track, kind, self._name(event, args), time, 0, args)

    def _add_span(self, track: int, begin: _Half, more_args: dict[str, Any], end: int) -> None:
        args = _args(begin.event) | more_args
        self.builder.add(track, Kind.SPAN, self._name(begin.event, args), begin.time, end - begin.time, args)

    def _add_async_half(self, half: _Half, *, begins: bool) -> None:
        """Pair by category and id. An end can come first in the file, since another thread may have written it."""
        event = half.event
        local = label_text(event.pid) if isinstance(event.id2, dict) and "local" in event.id2 else ""
        key = f"{label_text(event.cat)}\0{event.scope}\0{event.id}\0{event.id2}\0{local}"
        own, others = (self.async_begins, self.async_ends) if begins else (self.async_ends, self.async_begins)
        waiting = others.get(key, [])
        candidates = [
            (other.event.pid == event.pid, -abs(other.time - half.time), index)
            for index, other in enumerate(waiting[-_MOST_CANDIDATES:], max(len(waiting) - _MOST_CANDIDATES, 0))
            if (half.time <= other.time if begins else other.time <= half.time)
            and (other.event.name == event.name or not (other.event.name and event.name))
        ]
        if not candidates:
            own.setdefault(key, []).append(half)
            return
        other = waiting.pop(max(candidates)[2])
        if not waiting:
            del others[key]
        begin, end = (half, other) if begins else (other, half)
        self._add_span(self.tracks.of_async(begin.event), begin, _args(end.event), end.time)

    def _close_open_spans(self) -> list[str]:
        if ends := sum(map(len, self.async_ends.values())):
            self.builder.dropped["ends with no begin"] += ends
        still_open = [(self.tracks.of(begin.event), begin) for stack in self.stacks.values() for begin in stack]
        still_open += [
            (self.tracks.of_async(half.event), half) for group in self.async_begins.values() for half in group
        ]
        if not still_open:
            return []
        last = max(self.builder.last_ns(), *(begin.time for _, begin in still_open))
        for track, begin in still_open:
            self._add_span(track, begin, {"unfinished": 1}, last)
        return [f"{format_count(len(still_open), 'span')} had no end: each is shown until the trace ends"]

    def finish(self, splitter: EventSplitter, remarks: list[str]) -> Trace:
        remarks += self._close_open_spans()
        if self.complete_events == _TENSORFLOW_CAP:
            remarks.append(
                "it has exactly 1,000,000 events, which is where TensorFlow and JAX stop writing JSON: "
                "later events are probably missing, so use the run's .xplane.pb or record for a shorter time"
            )
        self.names.clear()
        return self.tracks.finish(self.builder, splitter.ranks, splitter.base_time_ns, remarks)


@contextmanager
def open_chrome(path: Path, max_bytes: int, progress: Progress) -> Iterator[Trace]:
    def read(blocks: Iterator[bytes], mended: set[str]) -> Trace:
        reader, splitter = _Reader(Builder(scratch)), EventSplitter(path)
        dropped = reader.builder.dropped
        for text in splitter.split(blocks):
            reader.add(*parse_events(text, path, mended, dropped))
        if not reader.phases + reader.complete_events and (dropped or reader.objects > 1):
            raise not_a_trace(path, 'nothing in its list is an event with a "ph" and a time')
        dropped.update(f'"{key}" sections' for key in sorted(splitter.other_data))
        if splitter.clocks_differ:
            mended.add("it joins traces whose baseTimeNanoseconds differ, so they do not line up: import each alone")
        return reader.finish(splitter, sorted(mended))

    with open_scratch() as scratch:
        yield read_leniently(path, max_bytes, read, progress)
