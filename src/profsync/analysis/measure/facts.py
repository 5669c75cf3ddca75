"""All that the report needs of one trace, gathered slice by slice.

Memory holds a line for each round and batch. The ops that each one ran wait in scratch space, for the few that are
looked at closely.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from profsync import limits
from profsync.analysis.columns import Cover, at, covered_by_group, places, table_of
from profsync.analysis.measure.devices import STALL, longest_stalls
from profsync.analysis.measure.groups import Group, Grouping
from profsync.analysis.measure.readings import Readings, on_axis
from profsync.analysis.measure.totals import Totals
from profsync.analysis.read import frameworks, steps
from profsync.analysis.read.attribution import TASK, Attribution, attribute
from profsync.analysis.read.frameworks import Role, Sign
from profsync.analysis.read.frameworks.kernels import Purpose
from profsync.analysis.read.reading import Source
from profsync.analysis.read.rounds import Plan
from profsync.analysis.results import Unit
from profsync.trace.builder import Scratch, open_scratch
from profsync.trace.detect import open_trace
from profsync.trace.model import Column
from profsync.vitals import Vitals
from profsync.workers.metrics import ServerMetrics
from profsync.workers.server import Server

_Fields = list[tuple[str, type]]
_INTERVAL: _Fields = [("start", np.int64), ("end", np.int64)]
_WHERE: _Fields = [("track", np.int32), ("label", np.int32)]
# A round or a batch. It `arrived` in a queue before its start, where the trace shows one. It was in the runtime from
# `entered` to `left`, and `running` for as long as an op ran for it.
# Its pieces are at `place`. A batch's `size` is its rows, and `padded` with the padding. What is not known is -1.
OWNER = np.dtype(
    _INTERVAL
    + [(name, np.int64) for name in ("arrived", "entered", "left", "running", "place")]
    + [(name, np.int32) for name in ("pieces", "track", "label", "kind", "size", "padded")]
)
# An op, or a frame that an owner's waits can be in. `self` is an op's self time.
PIECE = np.dtype([*_INTERVAL, ("self", np.int64), ("label", np.int32), ("text", np.int32), ("role", np.uint8)])
# An event that is a sign of something. `round` is the one that it belongs to, or -1.
SIGN = np.dtype([*_INTERVAL, *_WHERE, ("round", np.int64)])

_FRAMES = (Role.SPAN, Role.EXECUTOR, Role.COMPILE)
_MOST_SIGNS = 20_000
_MOST_BUSY_PIECES = 50_000
_LONG_OP_NS = 1_000_000


@dataclass(frozen=True)
class Facts:
    """Times are nanoseconds on the trace viewer's axis. Rounds are in order of start, and tasks in order of round."""

    source: Source
    totals: Totals
    metrics: ServerMetrics | None
    server: Server | None
    readings: Readings
    plan: Plan | None
    rounds: Column
    groups: Sequence[Group]
    batches: Column
    tasks: Column
    busy: Cover  # When any op at all ran.
    signs: Mapping[Sign, Column]  # Each in order of start.
    on_device: Column  # By round, if the trace has kernels.
    by_device: bool  # Whether steps are timed by their kernels.
    stalls: Mapping[Purpose, Column]  # When the host fetched input, or was in a collective.
    _scratch: Scratch

    @property
    def unit(self) -> Unit | None:
        return self.plan.unit if self.plan and self.count else None

    @property
    def count(self) -> int:
        return len(self.rounds)

    @cached_property
    def latency(self) -> Column:
        latency: Column = self.rounds["end"] - self.rounds["start"]
        return latency

    @cached_property
    def running(self) -> Column:
        """For how long each round had an op running, its batches' included."""
        batched = np.bincount(self.tasks["round"], self.batches["running"][self.tasks["batch"]], self.count)
        running: Column = np.minimum(self.rounds["running"] + batched, self.latency)
        return running

    @cached_property
    def group(self) -> Column:
        """Each round's, as an index into `groups`."""
        group = np.zeros(self.count, np.int32)
        for index, each in enumerate(self.groups):
            group[each.members] = index
        return group

    @cached_property
    def size(self) -> Column:
        """The rows that each round gave to batches, or 0."""
        return np.bincount(self.tasks["round"], np.maximum(self.tasks["size"], 0), self.count).astype(np.int64)

    @cached_property
    def _task_rounds(self) -> Column:
        return np.ascontiguousarray(self.tasks["round"])

    @cached_property
    def op_names(self) -> list[str]:
        """By label: the name that an op has in every export of its model."""
        return [frameworks.plain_name(frameworks.split_op(label)[0]) for label in self.source.labels]

    def tasks_of(self, round_: int) -> Column:
        tasks: Column = self.tasks[places(self._task_rounds, round_)]
        return tasks

    def pieces_of(self, round_: int) -> Column:
        """Return what a round and its batches ran."""
        batches = sorted(set(self.tasks_of(round_)["batch"].tolist()))
        owners = (self.rounds[round_], *(self.batches[each] for each in batches))
        parts = (self._scratch.get(int(each["place"]), int(each["pieces"]) * PIECE.itemsize) for each in owners)
        return np.frombuffer(b"".join(parts), PIECE)

    def thread_of(self, track: int) -> str:
        return self.source.trace.tracks[track].name


@contextmanager
def open_facts(
    path: Path,
    max_json_bytes: int = limits.JSON_BYTES,
    *,
    metrics: ServerMetrics | None = None,
    server: Server | None = None,
    vitals: Vitals | None = None,
    marks: bool = True,
) -> Iterator[Facts]:
    """Without `marks`, the rounds are the requests or calls inside marked steps."""
    with open_scratch() as pieces:
        with open_scratch() as rows:
            with open_trace(path, max_json_bytes=max_json_bytes) as trace:
                source = Source(trace, rows)
            gatherer = _Gatherer(source, pieces)
            for attribution in attribute(source, marks=marks):
                gatherer.add(attribution)
                del attribution  # Or two slices would be in memory.
        yield gatherer.close(metrics, server, on_axis(vitals, trace.origin_ns))


class _Gatherer:
    """Until it is closed, rounds and batches are numbered in the order in which they were settled."""

    def __init__(self, source: Source, scratch: Scratch) -> None:
        self.source, self.scratch = source, scratch
        self.totals, self.grouping = Totals(source), Grouping(source)
        self.plan: Plan | None = None
        self.busy = Cover.of(*np.zeros((2, 0), np.int64))
        self.tables: defaultdict[str, list[Column]] = defaultdict(list)
        self.signs = {sign: np.zeros(0, SIGN) for sign in Sign}
        self.stalls = {purpose: np.zeros(0, STALL) for purpose in (Purpose.INPUT, Purpose.COLLECTIVE)}
        self.loading = np.array([frameworks.loads_model(label) for label in source.labels], bool)

    def add(self, attribution: Attribution) -> None:
        events, count, settled = attribution.events, attribution.count, attribution.settled_owners
        self.plan = attribution.rounds.plan
        self.totals.add(attribution)
        work = attribution.rows(*frameworks.WORK)
        self.busy = self.busy.joined(Cover.of(events.start[work], events.end[work]), _MOST_BUSY_PIECES)

        number = np.full(len(settled), -1)
        owned = work[attribution.owner[work] >= 0]
        if self.source.has_kernels:  # Devices work side by side, so a round's parts are those of one.
            on_device, elsewhere = steps.on_device(attribution, self.totals.devices.number)
            self.tables["on_device"].append(on_device[:count][settled[:count]])
            owned = owned[~elsewhere[owned]]
        owners = self._owners(attribution, owned)
        self._add_stalls(attribution)
        for name, chosen in (("rounds", slice(count)), ("batches", slice(count, None))):
            number[chosen] = sum(map(len, self.tables[name])) + np.cumsum(settled[chosen]) - 1
            self.tables[name].append(owners[chosen][settled[chosen]])
        tasks = attribution.tasks[settled[attribution.tasks["round"]]]
        tasks["round"], tasks["batch"] = number[tasks["round"]], number[tasks["batch"]]
        self.tables["tasks"].append(tasks)

        number[count:] = -1
        number[attribution.tasks["batch"]] = number[attribution.tasks["round"]]
        for sign, rows in self._sign_rows(attribution, work).items():
            columns = {name: getattr(events, name)[rows] for name in ("start", "end", "track", "label")}
            signs = np.append(self.signs[sign], table_of(SIGN, **columns, round=at(number, attribution.owner[rows])))
            self.signs[sign] = signs[np.argsort(signs["start"] - signs["end"], kind="stable")[:_MOST_SIGNS]]

    def _sign_rows(self, attribution: Attribution, work: Column) -> dict[Sign, Column]:
        events = attribution.events
        launches = np.flatnonzero(events.for_purpose(Purpose.LAUNCH) & attribution.settled)
        found = {
            Sign.LONG_OP: work[attribution.self_time[work] >= _LONG_OP_NS],
            Sign.COMPILE: attribution.rows(Role.COMPILE),
            Sign.FOLDING: attribution.rows(Role.FOLDING),
            Sign.LOAD: work[self.loading[events.label[work]]],
            Sign.LONG_LAUNCH: launches[events.duration(launches) >= _LONG_OP_NS],
        }
        named = attribution.rows(Role.SIGN, Role.SPAN)
        for sign, pattern in frameworks.SIGNS.items():
            labels = [label for label in np.unique(events.label[named]) if pattern.match(events.labels[label])]
            found[sign] = named[np.isin(events.label[named], labels)]
        return found

    def _add_stalls(self, attribution: Attribution) -> None:
        events, plan = attribution.events, attribution.rounds.plan
        for purpose in self.stalls if plan and plan.unit == "step" else ():
            rows = np.flatnonzero(events.for_purpose(purpose) & attribution.settled)
            if purpose is Purpose.INPUT:  # Another thread only fetches ahead.
                on_the_loop = np.isin(events.track[rows], events.track[attribution.rounds.rows])
                rows = rows[on_the_loop | (attribution.owner[rows] >= 0)]
            found = table_of(STALL, start=events.start[rows], end=events.end[rows], label=events.label[rows])
            self.stalls[purpose] = longest_stalls(self.stalls[purpose], found)

    def _owners(self, attribution: Attribution, work: Column) -> Column:
        """Store the pieces of the settled owners, and return the table of all."""
        events, owner, heads = attribution.events, attribution.owner, attribution.heads
        owners = np.full(len(heads), -1, OWNER)
        start, end = events.start[heads], attribution.end
        owners["start"], owners["end"], owners["track"] = start, end, events.track[heads]
        owners["label"] = events.label[heads]
        given = attribution.up[heads]
        owners["arrived"] = np.where(at(events.role, given, 0) == Role.POOL_TASK, at(events.start, given), start)
        owners["running"] = covered_by_group(owner[work], events.start[work], events.end[work], start, end)
        owners["kind"][: attribution.count] = self.grouping.kinds(attribution, work)
        owners["entered"], owners["left"] = _time_in_runtime(attribution, work)

        sized = np.flatnonzero((events.table["size"] >= 0) & (owner >= attribution.count))
        batches, padded = sized[events.role[sized] == Role.BATCH], sized[events.table["padding"][sized] >= 0]
        sizes = (frameworks.batch_size(events.labels[label]) for label in events.label[heads[attribution.count :]])
        owners["size"][attribution.count :] = [-1 if size is None else size for size in sizes]
        owners["size"][owner[batches]] = events.table["size"][batches]
        owners["padded"][owner[padded]] = events.table["size"][padded]
        owners["size"][owner[padded]] = np.maximum(events.table["size"][padded] - events.table["padding"][padded], 0)

        frames = attribution.rows(*_FRAMES)
        rows = np.concatenate((work, frames[(owner[frames] >= 0) & (at(heads, owner[frames]) != frames)]))
        rows = rows[np.argsort(owner[rows], kind="stable")]
        columns = {name: getattr(events, name)[rows] for name in ("start", "end", "label", "role")}
        pieces = table_of(PIECE, **columns, self=attribution.self_time[rows], text=events.table["text"][rows])
        owners["pieces"] = lengths = np.bincount(owner[rows], minlength=len(heads))
        owners["place"] = self.scratch.put(pieces.tobytes())[0] + (np.cumsum(lengths) - lengths) * PIECE.itemsize
        return owners

    def close(self, metrics: ServerMetrics | None, server: Server | None, readings: Readings) -> Facts:
        rounds, batches, tasks = (np.concatenate(self.tables.pop(name)) for name in ("rounds", "batches", "tasks"))
        serves = self.plan and self.plan.unit == "request"
        loaders = _loaders_rounds(rounds, self.signs[Sign.LOAD]) if serves else np.zeros(0, int)
        runs = {name: rounds[name][loaders] for name in ("start", "end", "track")}
        self.signs[Sign.LOAD] = np.append(self.signs[Sign.LOAD], table_of(SIGN, **runs, label=-1, round=-1))
        order = np.delete(np.arange(len(rounds)), [*loaders, *steps.stubs(rounds, self.plan, self.source.labels)])
        order = order[np.argsort(rounds["start"][order], kind="stable")]
        number = np.full(len(rounds), -1)
        number[order] = np.arange(len(order))
        rounds, on_device, by_device = rounds.take(order), np.zeros(0, steps.ON_DEVICE), False
        if self.source.has_kernels and self.plan:
            on_device = np.concatenate(self.tables.pop("on_device")).take(order)
            by_device = steps.time_by_device(rounds, on_device, self.plan, self.source.process)
        tasks["round"] = number[tasks["round"]]
        tasks = tasks[np.argsort(tasks["round"], kind="stable")[np.count_nonzero(tasks["round"] < 0) :]]
        for sign, signs in self.signs.items():
            signs["round"] = at(number, signs["round"])
            self.signs[sign] = signs[np.argsort(signs["start"], kind="stable")]
        groups = self.grouping.groups(rounds["kind"], metrics.models if metrics else ())
        return Facts(
            source=self.source,
            totals=self.totals,
            metrics=metrics,
            server=server,
            readings=readings,
            plan=self.plan,
            rounds=rounds,
            groups=groups,
            batches=batches,
            tasks=tasks.astype(TASK),
            busy=self.busy,
            on_device=on_device,
            by_device=by_device,
            stalls=self.stalls,
            signs=self.signs,
            _scratch=self.scratch,
        )


def _time_in_runtime(attribution: Attribution, work: Column) -> tuple[Column, Column]:
    """Return when each owner entered and left the runtime. Only a request that a server or a user wraps has more."""
    events, owner, heads = attribution.events, attribution.owner, attribution.heads
    entered, left = events.start[heads], attribution.end.copy()
    wrapped = events.having(Role.SPAN, Role.REGION_START)[heads]
    if not wrapped.any() or not attribution.rounds.plan or attribution.rounds.plan.unit != "request":
        return entered, left
    calls = attribution.rows(Role.REQUEST, Role.BATCHED_REQUEST, Role.CALL)
    calls = np.concatenate((calls[owner[calls] >= 0], work))
    # Where no op shows, the end of an asynchronous call says nothing of when the model was done.
    known = np.zeros(len(heads), bool)
    known[owner[calls[events.role[calls] != Role.CALL]]] = True
    wrapped &= known
    inner = np.concatenate((calls, attribution.rows(Role.RUNTIME, Role.EXECUTOR, Role.COMPILE)))
    inner = inner[at(wrapped, owner[inner], False)]
    first, last = left.copy(), entered.copy()
    np.minimum.at(first, owner[inner], events.start[inner])
    np.maximum.at(last, owner[inner], events.end[inner])
    return np.where(wrapped, np.maximum(first, entered), entered), np.where(wrapped, np.minimum(last, left), left)


def _loaders_rounds(rounds: Column, loads: Column) -> Column:
    """Return the runs that restore a model, and the rest of a loader's own thread: its set-up and warmup."""
    restoring = np.unique(loads["round"][loads["round"] >= 0])
    if 2 * len(restoring) > len(rounds):  # Then this is simply what the model does.
        return restoring[:0]
    track = np.where(loads["round"] >= 0, at(rounds["track"], loads["round"]), loads["track"])
    theirs = [restoring]
    for thread in np.unique(track).tolist():
        on_it = np.flatnonzero(rounds["track"] == thread)
        served_before = rounds["end"][on_it] < loads["start"][track == thread].min()
        if not served_before.any() and 2 * len(on_it) < len(rounds):
            theirs.append(on_it)
    return np.unique(np.concatenate(theirs))
