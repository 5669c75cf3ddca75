"""One pass over a trace, into a table of the events that analysis needs: sorted, nested, and each with a role."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from profsync import limits
from profsync.analysis import roles
from profsync.analysis.columns import at, enclosing, latest_match, nearest
from profsync.analysis.roles import Role
from profsync.trace.detect import open_trace
from profsync.trace.model import PS_PER_NS, Batch, Column, Kind, Trace, is_any

# Links of every sort share one space of keys: the sort, spread over 64 bits, plus the id.
_SPREAD = np.int64(0x1E3779B97F4A7C15)
_BY_CORRELATION, _BY_STEP_ID = -1, -2
_KEPT_ARGS = ("_r", "group_id", "batch_size_before_padding", "batch_size_after_padding", "padding_amount")
_GPU_ALLOCATOR = re.compile(rb"GPU_\d+_bfc")


class Sparse(NamedTuple):
    """A number that only some rows have."""

    rows: Column
    values: Column


@dataclass(frozen=True)
class Events:
    """Rows are sorted by thread and start. Times are nanoseconds on the trace viewer's axis."""

    trace: Trace  # Closed: only its tables can be used.
    count: int  # Of all the trace's events, including those that have no row here.
    labels: Sequence[str]
    devices: Sequence[str | None]  # By track.
    allocates_on_gpu: bool
    track: Column
    role: Column
    label: Column
    start: Column
    end: Column
    parent: Column  # The innermost row that encloses this one on its thread.
    producers: Sparse  # Work that a producer hands to another thread is enclosed there by a consumer with its key.
    consumers: Sparse
    args: Mapping[str, Sparse]

    def __len__(self) -> int:
        return len(self.role)

    def having(self, *wanted: Role) -> Column:
        return is_any(self.role, *wanted)

    def rows(self, *wanted: Role) -> Column:
        return np.flatnonzero(self.having(*wanted)).astype(np.int32)

    def in_pool(self, rows: Column) -> Column:
        """Return a mask of the rows that are on the runtime's own threads."""
        pooled: Column = np.array([roles.is_runtime_thread(track.name) for track in self.trace.tracks], bool)
        return pooled.take(self.track[rows])

    def duration(self, rows: Column) -> Column:
        duration: Column = self.end[rows] - self.start[rows]
        return duration


def read_events(path: Path, max_json_bytes: int = limits.JSON_BYTES) -> Events:
    with open_trace(path, max_json_bytes=max_json_bytes) as trace:
        collector = _Collector(trace)
        for batch in trace.batches():
            collector.add(batch)
    events = collector.table()
    _settle_spans(events)
    return events


class _Collector:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.count = self.size = 0
        self.allocates_on_gpu = any(_GPU_ALLOCATOR.match(key.encode(errors="replace")) for key in trace.keys)
        self.labels: dict[str, int] = {}
        self.label_of = np.array([self._label(roles.label_of(name)) for name in trace.names], np.int32)
        self.host_role = np.array([roles.host_role(name) for name in trace.names], np.uint8)
        self.device_role = np.array([roles.device_role(name) for name in trace.names], np.uint8)
        self.typed_only = np.array([name.category == roles.TIMELINE_OP for name in trace.names], bool)
        if "ExecutorState::Process" in self.labels:  # It carries the links, so the pool's many events add nothing.
            self.host_role[is_any(self.host_role, *roles.POOL)] = Role.IGNORED

        self.devices = roles.track_devices(trace)
        self.on_device = np.array([device is not None for device in self.devices], bool)
        self.repeats = np.array([device == "" for device in self.devices], bool)
        self.modules = self.on_device & np.array([track.name == roles.XLA_MODULES for track in trace.tracks], bool)
        types = {"track": np.int32, "role": np.uint8, "label": np.int32, "start": np.int64, "end": np.int64}
        self.columns: dict[str, Column] = {name: np.empty(trace.rows, type_) for name, type_ in types.items()}
        self.sparse: dict[str, list[Sparse]] = defaultdict(list)

    def _label(self, text: str) -> int:
        return self.labels.setdefault(text, len(self.labels))

    def add(self, batch: Batch) -> None:
        self.count += int(is_any(batch.kind, Kind.SPAN, Kind.INSTANT).sum())
        on_device = self.on_device[batch.track]
        role = np.where(on_device, self.device_role[batch.name], self.host_role[batch.name])
        role[self.modules[batch.track]] = Role.RUNTIME
        role[self.repeats[batch.track] | (batch.kind != Kind.SPAN)] = Role.IGNORED
        keep = role != Role.IGNORED
        rows = (self.size + np.cumsum(keep) - 1).astype(np.int32)

        def arg(key: str) -> tuple[Column, Column]:
            if self.trace.key(key) < 0:
                return np.zeros(len(batch), np.int64), np.zeros(len(batch), bool)
            return batch.args.integers(self.trace.key(key))

        def note(name: str, values: Column, present: Column) -> None:
            present = present & keep
            self.sparse[name].append(Sparse(rows[present], values[present]))

        def link(name: str, sort: Column | int, ids: Column, present: Column) -> None:
            note(name, ids + np.broadcast_to(sort, ids.shape).astype(np.int64) * _SPREAD, present)

        if self.trace.key("hlo_op") >= 0:
            xla = batch.args.event[batch.args.key == self.trace.key("hlo_op")]
            role[xla[is_any(role[xla], Role.UNKNOWN, Role.RUNTIME)]] = Role.OP
        role[arg("step_num")[1] & is_any(role, Role.UNKNOWN, Role.SPAN, Role.RUNTIME, Role.OP)] = Role.STEP
        for key in _KEPT_ARGS:
            note(key, *arg(key))
        if self.trace.key("_c") >= 0:
            link("producers", arg("_pt")[0], *arg("_p"))
            link("consumers", arg("_ct")[0], *arg("_c"))
        else:  # TensorFlow 2.2, and JSON from any release.
            ids, present = arg("id")
            link("producers", _BY_STEP_ID, ids, present & is_any(role, Role.REQUEST, Role.CALL))
            link("consumers", _BY_STEP_ID, ids, present & (role == Role.EXECUTOR))
        for key in ("correlation_id", "correlation"):
            ids, present = arg(key)
            link("producers", _BY_CORRELATION, ids, present & ~on_device)
            link("consumers", _BY_CORRELATION, ids, present & on_device)
            role[present & (role == Role.UNKNOWN)] = Role.RUNTIME
        if self.trace.key("allocator_name") >= 0 and not self.allocates_on_gpu:
            self.allocates_on_gpu = bool(_GPU_ALLOCATOR.search(batch.args.data))

        label = self.label_of[batch.name]
        for row in np.flatnonzero(self.typed_only[batch.name] & keep).tolist():
            args = batch.args.of(row, self.trace.keys)
            if "name" in args and "op" in args:
                label[row] = self._label(f"{args['name']!s}:{args['op']!s}")
        start, end = batch.start // PS_PER_NS, (batch.start + batch.duration) // PS_PER_NS
        size = int(keep.sum())
        for column, values in zip(self.columns.values(), (batch.track, role, label, start, end), strict=True):
            column[self.size : self.size + size] = values[keep]
        self.size += size

    def table(self) -> Events:
        columns = {name: self.columns.pop(name)[: self.size] for name in list(self.columns)}
        _stretch_regions(columns["track"], columns["role"], columns["start"], columns["end"])
        lane = self._lanes()[columns["track"]]
        order = np.lexsort((columns["role"], -columns["end"], columns["start"], lane))
        for name in columns:
            columns[name] = columns[name][order]
        parent = enclosing(lane[order], columns["end"])
        parent[np.array([track.concurrent for track in self.trace.tracks], bool)[columns["track"]]] = -1
        moved = np.empty(self.size, np.int32)
        moved[order] = np.arange(self.size, dtype=np.int32)

        def joined(name: str) -> Sparse:
            parts = self.sparse.pop(name, [Sparse(moved[:0], order[:0])])
            rows, values = (np.concatenate(column) for column in zip(*parts, strict=True))
            return Sparse(moved[rows], values)

        return Events(
            self.trace,
            self.count,
            list(self.labels),
            self.devices,
            self.allocates_on_gpu,
            **columns,
            parent=parent,
            producers=joined("producers"),
            consumers=joined("consumers"),
            args={key: joined(key) for key in _KEPT_ARGS},
        )

    def _lanes(self) -> Column:
        """Nest a TPU's ops in its modules, which are on a line of their own and hold the link to the host."""
        tracks = self.trace.tracks
        modules = {tracks[index].plane: index for index in np.flatnonzero(self.modules).tolist()}
        lanes = [modules.get(track.plane, i) if track.name == roles.XLA_OPS else i for i, track in enumerate(tracks)]
        return np.array(lanes, np.int32)


def _stretch_regions(track: Column, role: Column, start: Column, end: Column) -> None:
    """Make the instant at which a pool's thread takes a task last until the task ends, so that it encloses the ops."""
    starts, stops = np.flatnonzero(role == Role.REGION_START), np.flatnonzero(role == Role.REGION_STOP)
    if len(starts):
        stop = at(stops, latest_match(track[starts], -start[starts], track[stops], -start[stops]))
        end[starts] = np.where(stop >= 0, start[stop], end.max())


def _settle_spans(events: Events) -> None:
    """Tell the user's spans from the runtime's: Python can open one only outside the runtime, or in a py_func."""
    unknown = events.rows(Role.UNKNOWN)
    if not len(unknown):
        return
    holder = nearest(events.parent, ~events.having(Role.UNKNOWN, Role.SPAN, Role.STEP))[unknown]
    python_ops = [label for label in np.unique(events.label[holder]) if roles.runs_python(events.labels[label])]
    users = np.where(holder < 0, ~events.in_pool(unknown), np.isin(events.label[holder], python_ops))
    events.role[unknown] = np.where(users, Role.SPAN, Role.RUNTIME)
