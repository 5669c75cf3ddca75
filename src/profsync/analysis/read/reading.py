"""Reads a trace into the rows that analysis needs, each with a role, and gives them back a slice of time at a time.

A file holds its events thread by thread. They are sorted by time through scratch space, which keeps memory flat.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from profsync.analysis.columns import NS_PER_MS, distinct, firsts, table_of
from profsync.analysis.read import frameworks
from profsync.analysis.read.frameworks import Role
from profsync.analysis.read.frameworks.kernels import device_purpose, host_purpose
from profsync.trace.builder import Scratch
from profsync.trace.model import PS_PER_NS, Activity, ArgType, Batch, Column, Kind, Name, Trace, is_any

SLICE_ROWS = 250_000
TICK_NS = int(NS_PER_MS)
_INDEX_EVERY = 256
_TICK_LISTS = 64
_MOST_TEXTS = 20_000
_SHORTEST_FRAME_NS = 100_000  # Python's frames are read only to find requests, and nearly all are far too short.

# Work that a producer hands to another thread is enclosed there by a consumer with the same key. 0 is no key.
# `size` is the rows of a task or a batch, `text` a request's model or an op's shapes. `group` is TensorFlow's group_id,
# or PyTorch's External id, which an op shares with its kernels.
ROW = np.dtype(
    [(name, np.int64) for name in ("start", "end", "produces", "consumes")]
    + [(name, np.int32) for name in ("track", "label", "size", "padding", "text", "group")]
    + [("role", np.uint8), ("root", bool)]
)

# Links of every sort share one space of keys: the sort, spread over 64 bits, plus the id.
_SPREAD = np.int64(0x1E3779B97F4A7C15)
_BY_STEP_ID, _BY_CORRELATION = -2, -3  # And downwards, since each process counts its own launches.
_FOLDING_STEP_ID = -1
_SIZES = ("batch_size_before_padding", "batching_input_task_size", "size", "batch_size_after_padding")
_TEXTS = ("model_id", "shape", "input_type_shape", "Input Dims")
# A TPU counts an op's time itself, and the event is only that fitted to the host's clock. `size` holds it, as a float.
_COUNTED = "device_duration_ps"
_GPU_ALLOCATOR = re.compile(rb"GPU_\d+_bfc")
# As PyTorch lists them in an op's "Input type".
_TORCH_DTYPES = {b'"float"': "float", b'"double"': "double", b'"c10::Half"': "half", b'"c10::BFloat16"': "bfloat16"}


@dataclass
class Names:
    """Numbers each distinct text."""

    texts: list[str] = field(default_factory=list)
    _numbers: dict[str, int] = field(default_factory=dict)

    def number(self, text: str) -> int:
        number = self._numbers.setdefault(text, len(self.texts))
        if number == len(self.texts):
            self.texts.append(text)
        return number

    def __contains__(self, text: str) -> bool:
        return text in self._numbers


class Source:
    """A trace that has been read through once. Only the tables of `trace` can be used."""

    def __init__(self, trace: Trace, scratch: Scratch) -> None:
        self.trace = trace
        self.count = 0  # Of all the trace's events, including those that get no row.
        self.allocates_on_gpu = any(_GPU_ALLOCATOR.match(key.encode(errors="replace")) for key in trace.keys)
        self.torch_dtypes: set[str] = set()
        self.devices = frameworks.track_devices(trace)
        self.pooled = np.array([frameworks.is_runtime_thread(track.name) for track in trace.tracks], bool)
        self._labels, self._texts = Names(), Names()
        self.labels, self.texts = self._labels.texts, self._texts.texts
        # PyTorch and ONNX Runtime do not say for which request a thread works.
        self.unlinked = any(name.activity is Activity.OP or name.category == frameworks.ONNX_OP for name in trace.names)
        self.counts_time = trace.key(_COUNTED) >= 0
        self.process = np.array([track.process for track in trace.tracks], np.int32)
        self._ticks = [np.zeros(0, np.int64)]

        self._scratch = scratch
        self._runs: list[tuple[int, int, Column]] = []  # Each one's place and length, and every so many of its starts.
        self._label_of = np.array([self._labels.number(frameworks.label_of(name)) for name in trace.names], np.int32)
        self._host_role = np.array([frameworks.host_role(name) for name in trace.names], np.uint8)
        self._device_role = np.array([frameworks.device_role(name) for name in trace.names], np.uint8)
        self._untyped = np.array([name.category == frameworks.ONNX_OP for name in trace.names], bool)
        self._seen_on_device = np.zeros(len(trace.names), bool)
        self._echoes = np.array(
            [name.category == "sync" for name in trace.names], bool
        )  # Of a call, by NVIDIA's tools.
        self._typed_only = np.array([name.category == frameworks.TIMELINE_OP for name in trace.names], bool)
        self._on_device = np.array([device is not None for device in self.devices], bool)
        self._repeats = np.array([device == "" for device in self.devices], bool)
        self._modules = self._on_device & self._tracks_named(frameworks.XLA_MODULES)
        self._computes = np.array([frameworks.is_compute_thread(track.name) for track in trace.tracks], bool)
        self._serves_rest = np.array([frameworks.serves_rest(track.name) for track in trace.tracks], bool)
        self._has_executor = "ExecutorState::Process" in self._labels
        self.has_middleware = bool(np.any(self._host_role == Role.TURN))
        self.has_modules = bool(np.any(self._host_role == Role.MODULE))
        if np.any(self._host_role == Role.STEP):
            self._host_role[self._host_role == Role.FRAME] = Role.IGNORED
        named = len(self.labels)
        for batch in trace.batches():
            self._add(batch)
        self.ticks = distinct(np.concatenate(self._ticks))  # Those in which any thread began or ended anything.
        del self._ticks
        # By label: what it is for on the host, and on a device.
        self.host_purpose = np.array([host_purpose(label) for label in self.labels], np.uint8)
        self.device_purpose = np.zeros(len(self.labels), np.uint8)
        self.ends_op = np.array([label.startswith(frameworks.XLA_OP_END) for label in self.labels], bool)
        self.paths: dict[int, str] = {}  # Where in the model an XLA op comes from.
        for label in range(named, len(self.labels)):  # Those that were made from an event's args.
            self.device_purpose[label] = device_purpose(Name(frameworks.split_op(self.labels[label])[1]))
        for index in np.flatnonzero(self._seen_on_device).tolist():
            name, label = trace.names[index], int(self._label_of[index])
            self.device_purpose[label] = device_purpose(name)
            if path := name.stats.get("tf_op"):
                self.paths[label] = str(path).rpartition(":")[0] or str(path)

    @property
    def has_kernels(self) -> bool:
        return bool(self._seen_on_device.any())

    def slices(self) -> Iterator[tuple[Column, int | None]]:
        """Yield the rows that start in each slice of time, and when it ends. The last has no end."""
        starts = np.sort(np.concatenate([np.zeros(0, np.int64), *(index for _, _, index in self._runs)]))
        step = max(SLICE_ROWS // _INDEX_EVERY, 1)
        cuts = np.unique(starts[step::step]).tolist()
        for first, last in zip([None, *cuts], [*cuts, None], strict=True):
            yield np.concatenate([np.zeros(0, ROW), *(self._read(*run, first, last) for run in self._runs)]), last

    @cached_property
    def lanes(self) -> Column:
        """Nest a TPU's ops in its modules, which are on a line of their own and hold the link to the host."""
        tracks = self.trace.tracks
        modules = {tracks[index].plane: index for index in np.flatnonzero(self._modules).tolist()}
        lanes = [modules.get(each.plane, i) if each.name == frameworks.XLA_OPS else i for i, each in enumerate(tracks)]
        return np.array(lanes, np.min_scalar_type(len(lanes)))

    def _tracks_named(self, name: str) -> Column:
        return np.array([track.name == name for track in self.trace.tracks], bool)

    def _read(self, place: int, length: int, index: Column, first: int | None, last: int | None) -> Column:
        low = 0 if first is None else max(int(np.searchsorted(index, first)) - 1, 0) * _INDEX_EVERY
        high = length if last is None else min(int(np.searchsorted(index, last)) * _INDEX_EVERY, length)
        rows = np.frombuffer(self._scratch.get(place + low * ROW.itemsize, max(high - low, 0) * ROW.itemsize), ROW)
        begin, end = (None if time is None else np.searchsorted(rows["start"], time) for time in (first, last))
        return rows[begin:end]

    def _add(self, batch: Batch) -> None:
        timed = is_any(batch.kind, Kind.SPAN, Kind.INSTANT)
        self.count += int(timed.sum())
        start, end = batch.start // PS_PER_NS, (batch.start + batch.duration) // PS_PER_NS
        edges = np.concatenate((start[timed], end[timed])) // TICK_NS
        self._ticks.append(distinct(edges[firsts(edges)]))
        if len(self._ticks) > _TICK_LISTS:
            self._ticks = [distinct(np.concatenate(self._ticks))]
        if self.trace.key("allocator_name") >= 0 and not self.allocates_on_gpu:
            self.allocates_on_gpu = bool(_GPU_ALLOCATOR.search(batch.args.data))
        if self.trace.key("Input type") >= 0:
            self.torch_dtypes.update(name for listed, name in _TORCH_DTYPES.items() if listed in batch.args.data)

        role = self._roles(batch)
        keep = np.flatnonzero(role != Role.IGNORED)
        if not len(keep):
            return
        keep = keep[np.argsort(start[keep], kind="stable")]
        self._seen_on_device[batch.name[role == Role.KERNEL]] = True
        produces, consumes = self._links(batch, role)
        size = np.full(len(batch), -1)
        for key in _SIZES if self.trace.key("_p") >= 0 or self.trace.key("padding_amount") >= 0 else ():
            size = self._number(batch, key, size)
        if self.counts_time:
            counted, present = self._arg(batch, _COUNTED)
            size = np.where(
                present & (role == Role.KERNEL), (counted / PS_PER_NS).astype(np.float32).view(np.int32), size
            )
        columns = {
            "start": start,
            "end": end,
            "produces": produces,
            "consumes": consumes,
            "track": batch.track,
            "label": self._labels_of(batch),
            "size": size,
            "padding": self._number(batch, "padding_amount", -1),
            "text": self._texts_of(batch),
            "group": self._groups(batch),
            "role": role,
            "root": self._arg(batch, "_r")[1],
        }
        rows = table_of(ROW, **{name: column[keep] for name, column in columns.items()})
        self._runs.append((self._scratch.put(rows.tobytes())[0], len(rows), rows["start"][::_INDEX_EVERY].copy()))

    def _arg(self, batch: Batch, key: str) -> tuple[Column, Column]:
        if self.trace.key(key) < 0:
            return np.zeros(len(batch), np.int64), np.zeros(len(batch), bool)
        return batch.args.integers(self.trace.key(key))

    def _number(self, batch: Batch, key: str, missing: Column | int) -> Column:
        values, present = self._arg(batch, key)
        return np.where(present & (values >= 0) & (values < 2**31), values, missing)

    def _groups(self, batch: Batch) -> Column:
        group = self._number(batch, "group_id", -1)
        for key in ("External id", "external id"):
            if self.trace.key(key) >= 0:
                ids = self._number(batch, key, 0) * len(self.trace.processes) + self.process[batch.track]
                group = np.where((ids >= len(self.trace.processes)) & (ids < 2**31), ids, group)
        return group

    def _events_with(self, batch: Batch, key: str) -> Column:
        if self.trace.key(key) < 0:
            return np.zeros(0, np.int32)
        events: Column = batch.args.event[batch.args.key == self.trace.key(key)]
        return events

    def _roles(self, batch: Batch) -> Column:
        role: Column = np.where(
            self._on_device[batch.track], self._device_role[batch.name], self._host_role[batch.name]
        )
        role[self._modules[batch.track]] = Role.RUN
        role[(role == Role.FRAME) & (batch.duration < _SHORTEST_FRAME_NS * PS_PER_NS)] = Role.IGNORED
        role[self._repeats[batch.track] | (batch.kind != Kind.SPAN)] = Role.IGNORED
        if self._has_executor:  # It carries the links, so a pool's many events tell only when a server's task ran.
            handed_over = (role == Role.POOL_TASK) & ~self._serves_rest[batch.track]
            role[handed_over | (is_any(role, *frameworks.POOL) & self._computes[batch.track])] = Role.IGNORED
            role[(role == Role.EXECUTOR) & (self._arg(batch, "id")[0] == _FOLDING_STEP_ID)] = Role.FOLDING
        for key, meaning in (("hlo_op", Role.OP), ("tf_function_call", Role.CALL)):
            marked = self._events_with(batch, key)
            role[marked[is_any(role[marked], Role.UNKNOWN, Role.RUNTIME)]] = meaning
        role[self._arg(batch, "step_num")[1] & is_any(role, Role.UNKNOWN, Role.SPAN, Role.RUNTIME, Role.OP)] = Role.STEP
        for key in ("correlation_id", "correlation"):
            role[self._arg(batch, key)[1] & (role == Role.UNKNOWN)] = Role.RUNTIME
        return role

    def _links(self, batch: Batch, role: Column) -> tuple[Column, Column]:
        produces, consumes = np.zeros((2, len(batch)), np.int64)

        def link(keys: Column, sort: Column | int, ids: Column, present: Column) -> None:
            keys[present] = ids[present] + (np.broadcast_to(sort, ids.shape)[present].astype(np.int64) + 1) * _SPREAD

        if self.trace.key("_c") >= 0:
            link(produces, self._arg(batch, "_pt")[0], *self._arg(batch, "_p"))
            link(consumes, self._arg(batch, "_ct")[0], *self._arg(batch, "_c"))
            consumes[role == Role.FOLDING] = 0
            if self._has_executor:
                consumes[is_any(role, *frameworks.POOL) & ~self._serves_rest[batch.track]] = 0
        else:  # TensorFlow 2.2, and JSON from any release.
            ids, present = self._arg(batch, "id")
            link(produces, _BY_STEP_ID, ids, present & is_any(role, Role.REQUEST, Role.CALL))
            link(consumes, _BY_STEP_ID, ids, present & (role == Role.EXECUTOR))
        on_device = self._on_device[batch.track]
        for key in ("correlation_id", "correlation"):
            if self.trace.key(key) >= 0:
                ids, present = self._arg(batch, key)
                sort = _BY_CORRELATION - self.process[batch.track]
                link(produces, sort, ids, present & ~on_device & ~self._echoes[batch.name])
                link(consumes, sort, ids, present & on_device)
        return produces, consumes

    def _labels_of(self, batch: Batch) -> Column:
        untyped = np.flatnonzero(self._untyped[batch.name])
        for row in untyped[np.unique(batch.name[untyped], return_index=True)[1]].tolist():
            name, type_ = batch.name[row], batch.args.of(row, self.trace.keys).get("op_name")
            typed = f"{self.labels[self._label_of[name]]}:{type_!s}"
            if frameworks.split_op(typed)[1] == type_:
                self._label_of[name] = self._labels.number(typed)
            self._untyped[name] = False
        label: Column = self._label_of[batch.name]
        for row in np.flatnonzero(self._typed_only[batch.name]).tolist():
            args = batch.args.of(row, self.trace.keys)
            if "name" in args and "op" in args:
                label[row] = self._labels.number(f"{args['name']!s}:{args['op']!s}")
        return label

    def _texts_of(self, batch: Batch) -> Column:
        numbers = np.full(len(batch), -1)
        keys = [key for key in map(self.trace.key, _TEXTS) if key >= 0]
        if not keys:
            return numbers
        args = batch.args
        rows = np.flatnonzero(np.isin(args.key, keys))
        shared = rows[args.type[rows] == ArgType.REF]
        keys_used, inverse = np.unique(args.value[shared], return_inverse=True)
        known = [self._text_number(self.trace.keys[key]) for key in keys_used.tolist()]
        numbers[args.event[shared]] = np.array(known, int)[inverse]
        spelt = rows[is_any(args.type[rows], ArgType.TEXT, ArgType.JSON)]
        texts = args.slices(spelt)
        seen = {text: self._text_number(text.decode(errors="replace")) for text in dict.fromkeys(texts)}
        numbers[args.event[spelt]] = [seen[text] for text in texts]
        return numbers

    def _text_number(self, text: str) -> int:
        text = text[:200]
        return self._texts.number(text) if text in self._texts or len(self.texts) < _MOST_TEXTS else -1
