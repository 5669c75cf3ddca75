"""Charges each op to the request or step that it ran for, by following the trace's links across threads.

Each event has one way up: from a consumer to its producer on another thread, and otherwise to the event that encloses
it. Its owner is the first round or batch on that way. A batch's work is charged to every request in the batch. The way
up from what a request left behind at the window's edge ends nowhere, so that has no owner.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from profsync.analysis.columns import at, firsts, latest_match, mask_of, nearest, places
from profsync.analysis.read import frameworks
from profsync.analysis.read.events import Events
from profsync.analysis.read.frameworks import Role
from profsync.analysis.read.frameworks.kernels import Purpose
from profsync.analysis.read.reading import ROW, Source
from profsync.analysis.read.rounds import Basis, Plan, Rounds, find_requests, find_rounds, stretch_engine_steps
from profsync.trace.model import Column

# Which round waited for which batch, from when until when, and with how many rows.
TASK = np.dtype([(name, np.int64) for name in ("round", "batch", "queued", "taken", "size")])

_ROUNDING_NS = 1000  # Older files give whole microseconds, so that one step can seem to overlap the next.
_GRACE = 0.02  # Of a slice. What ended this near to its end may have work still to come, such as a callback.


@dataclass(frozen=True)
class Attribution:
    """One slice. Owners are numbered: first the rounds, then the batches.

    What is not `settled` may go on in the next slice, and is attributed again there.
    """

    events: Events
    rounds: Rounds
    requests: Column  # Rows. These are the rounds too, unless they are inside marked steps.
    heads: Column  # By owner: its row, when it ended, and whether it is settled.
    end: Column
    settled_owners: Column
    tasks: Column
    up: Column  # By row.
    owner: Column
    self_time: Column
    settled: Column

    @property
    def count(self) -> int:
        return len(self.rounds.rows)

    def rows(self, *roles: Role) -> Column:
        return np.flatnonzero(self.events.having(*roles) & self.settled)


def attribute(source: Source, *, marks: bool = True) -> Iterator[Attribution]:
    """Yield each slice, in which every row of the trace is settled once."""
    plan: Plan | None = None
    waiting, carried = [np.zeros(0, ROW)], 0
    for rows, until in source.slices():
        waiting.append(rows)
        if until is not None and sum(map(len, waiting)) < 1.5 * carried:  # Or a huge step would take quadratic time.
            continue
        events = Events(source, np.concatenate(waiting))
        grace = 0 if until is None or not len(rows) else int(_GRACE * (until - rows["start"].min()))
        del waiting, rows
        attribution = _attribute(events, plan, marks, until, grace)
        plan, waiting = attribution.rounds.plan, [events.table.compress(~attribution.settled)]
        carried = len(waiting[0])
        yield attribution
        del events, attribution


def _attribute(events: Events, plan: Plan | None, marks: bool, until: int | None, grace: int) -> Attribution:
    up, cut = _ways_up(events)
    requests = find_requests(events, up)
    rounds = find_rounds(events, up, requests, plan, marks=marks)
    is_engine = stretch_engine_steps(events, rounds.rows, until)
    count = len(rounds.rows)
    heads = np.concatenate((rounds.rows, _batches(events, rounds)))
    end = events.end[heads]
    owner = np.full(len(events), -1, np.int32)
    owner[heads] = np.arange(len(heads))
    owner = at(owner, nearest(up, owner >= 0))
    _own_by_group_id(events, heads, owner)
    if count and rounds.plan and rounds.plan.unit == "request" and rounds.plan.basis is Basis.SPANS:
        _own_by_turn(events, rounds, owner, up)
    if count and rounds.plan and (rounds.plan.unit == "step" or events.source.unlinked):
        _own_by_time(events, rounds, owner, up, cut, (*frameworks.WORK, Role.COMPILE) if is_engine else frameworks.WORK)

    work = events.rows(*frameworks.WORK)
    open_ended = work[owner[work] >= (0 if rounds.plan and rounds.plan.open_ended else count)]
    np.maximum.at(end, owner[open_ended], events.end[open_ended])
    tasks = _tasks(events, heads, count, owner)
    timed = holds = events.having(*frameworks.WORK, Role.COMPILE)
    if events.source.has_kernels:
        timed = timed | events.for_purpose(Purpose.SYNC)  # Waiting for a device is not an op's own time.
        # Kernels can overlap on a stream, but only XLA's loops and calls hold others.
        holds = timed & (
            (events.role != Role.KERNEL) | (events.source.device_purpose[events.label] == Purpose.CONTAINER)
        )
    holder = at(nearest(events.parent, holds), events.parent)
    settled_owners, settled = np.ones(len(heads), bool), np.ones(len(events), bool)
    if until is not None:
        kernels = np.flatnonzero(events.having(Role.KERNEL) & (up >= 0))
        horizon = until - grace - 2 * int((events.start[kernels] - events.start[up[kernels]]).max(initial=0))
        settled_owners = _ended_together(end < horizon, tasks)
        # An op is kept with all that is inside it, since its self time depends on that.
        unfinished = nearest(holder, events.end >= horizon) >= 0
        settled = np.where(owner >= 0, at(settled_owners, owner), ~unfinished)
    self_time = _self_time(events, np.flatnonzero(timed), holder)
    return Attribution(events, rounds, requests, heads, end, settled_owners, tasks, up, owner, self_time, settled)


def _ended_together(ended: Column, tasks: Column) -> Column:
    """Return a mask of the owners that have ended, as have all those that share a batch with them."""
    while (torn := ended[tasks["round"]] != ended[tasks["batch"]]).any():
        ended[tasks["round"][torn]] = ended[tasks["batch"][torn]] = False
    return ended


def _ways_up(events: Events) -> tuple[Column, Column]:
    """Return each row's way up, and a mask of the consumers whose producer is not in the trace."""
    (producers, produced_keys), (consumers, keys) = events.keyed("produces"), events.keyed("consumes")
    on_device = np.array([bool(device) for device in events.source.devices], bool)[events.track[consumers]]
    # Ids can be used again, so take the latest producer so far.
    produced = events.start[producers]
    match = latest_match(keys, events.start[consumers], produced_keys, produced)
    # A device's clock can be behind the host's, and then a kernel seems to start before its launch.
    early = np.flatnonzero((match < 0) & on_device)
    if len(early):
        match[early] = latest_match(keys[early], -events.start[consumers[early]], produced_keys, -produced)
    up = events.parent.copy()
    up[consumers] = at(producers, match)
    if events.source.has_kernels and events.source.unlinked:
        _link_by_external_id(events, up)
    orphans = (match < 0) & ~on_device
    if orphans.any():
        up[consumers[orphans]] = _adopting_batches(events, consumers[orphans], keys[orphans])
    return up, mask_of(consumers[orphans], len(events)) & (up < 0)


def _link_by_external_id(events: Events, up: Column) -> None:
    """PyTorch can put a launch on a thread that is not its op's, or leave it out. They still share an id."""
    group = events.table["group"]
    loose = np.flatnonzero(events.having(Role.KERNEL, Role.RUNTIME) & (up < 0) & (group >= 0))
    ops = np.flatnonzero(events.having(Role.OP, Role.SPAN, Role.STEP) & (group >= 0))
    op = at(ops, latest_match(group[loose], events.start[loose], group[ops], events.start[ops]))
    # Some releases give a launch an id of its own, which an earlier op can have too.
    up[loose] = np.where((events.role[loose] == Role.KERNEL) | (events.start[loose] <= at(events.end, op)), op, -1)


def _adopting_batches(events: Events, rows: Column, keys: Column) -> Column:
    """Up to TensorFlow 2.3 a batch has no link to the function that it runs: take the first to begin during it."""
    batches = np.setdiff1d(events.rows(Role.BATCH), events.parent[events.keyed("produces")[0]])
    if not len(batches):
        return np.full(len(rows), -1)
    _, function = np.unique(keys, return_inverse=True)
    begins = np.full(function.max() + 1, np.iinfo(np.int64).max)
    np.minimum.at(begins, function, np.where(events.role[rows] == Role.EXECUTOR, events.start[rows], begins[0]))
    first = latest_match(np.zeros(len(batches)), -events.start[batches], np.zeros(len(begins)), -begins)
    during = (first >= 0) & (begins[first] < events.end[batches])
    adopter = np.full(len(begins), -1)
    adopter[first[during]] = batches[during]
    adopters: Column = adopter[function]
    return adopters


def _batches(events: Events, rounds: Rounds) -> Column:
    batches = events.rows(Role.BATCH)
    if not len(batches) and events.having(Role.BATCHED_REQUEST).any():
        batches = events.rows(Role.REQUEST)  # All that shows of a batch where its scheduler records nothing.
        batches = batches[~np.isin(events.track[batches], events.track[rounds.rows])]
    return batches


def _own_by_group_id(events: Events, heads: Column, owner: Column) -> None:
    """Where links are missing, trust the groups that TensorFlow 2.2 to 2.8 worked out from them."""
    rows = np.flatnonzero(events.table["group"] >= 0)
    groups = events.table["group"][rows]
    is_head = mask_of(heads, len(events))[rows]
    loose = owner[rows] < 0
    if is_head.any() and loose.any():
        never = np.zeros(len(rows), np.int8)
        match = latest_match(groups[loose], never[loose], groups[is_head], never[is_head])
        owner[rows[loose]] = at(owner[rows[is_head]], match)


def _own_by_turn(events: Events, rounds: Rounds, owner: Column, up: Column) -> None:
    """An async handler's span holds no ops, since it hands the model's call to a pool, and nothing links the two.

    A pool takes calls in turn. So each such request gets the first thread to begin after it that no other one holds.
    """
    working = events.having(Role.OP, Role.CALL)
    empty = np.setdiff1d(np.arange(len(rounds.rows)), owner[working])
    loose = np.flatnonzero(working & (owner < 0))
    loose = loose[~events.in_pool(loose) & ~np.isin(events.track[loose], events.track[rounds.rows])]
    if not len(empty) or not len(loose):
        return
    threads = np.split(loose, np.flatnonzero(firsts(events.track[loose]))[1:])
    starts = [events.start[rows] for rows in threads]
    held_until = np.full(len(threads), np.iinfo(np.int64).min)
    for round_ in empty.tolist():
        begin, finish = events.start[rounds.rows[round_]], events.end[rounds.rows[round_]]
        offers = []
        for thread, start in enumerate(starts):
            first, last = np.searchsorted(start, (max(begin, held_until[thread]), finish))
            if first < last:
                offers.append((start[first], thread, first, last))
        if offers:
            _, thread, first, last = min(offers)
            owner[threads[thread][first:last]] = round_
            held_until[thread] = finish
    owner[:] = at(owner, nearest(up, owner >= 0))


def _own_by_time(events: Events, rounds: Rounds, owner: Column, up: Column, cut: Column, roles: Sequence[Role]) -> None:
    """Give work with no link, such as PyTorch's backward pass, to the one step in which it began or was launched."""
    loose = np.flatnonzero((events.having(*roles) | events.for_purpose(Purpose.COLLECTIVE)) & (owner < 0))
    if not len(loose):
        return
    ahead = np.array([frameworks.prepares_input(track.name) for track in events.source.trace.tracks], bool)
    loose = loose[nearest(up, cut | events.having(Role.DATASET) | ahead[events.track])[loose] < 0]
    began = events.start[loose]
    launch = nearest(up, events.role != Role.KERNEL)[loose]
    launched = (events.role[loose] == Role.KERNEL) & (launch >= 0)
    launch = launch[launched]
    # A TPU's cores begin a run at nearly the same time, in any order.
    began[launched] = events.start[launch] + events.duration(launch) // 2 * (events.role[launch] == Role.RUN)
    process = events.source.process
    for each in np.unique(process[events.track[rounds.rows]]):
        steps = np.flatnonzero(process[events.track[rounds.rows]] == each)
        start, end = events.start[rounds.rows[steps]], events.end[rounds.rows[steps]]
        if np.all(start[1:] >= end[:-1] - _ROUNDING_NS):
            own = process[events.track[loose]] == each
            step = np.searchsorted(start, began[own], "right") - 1
            owner[loose[own]] = np.where(began[own] < end[step], at(steps, step), -1)


def _tasks(events: Events, heads: Column, count: int, owner: Column) -> Column:
    (producers, produced_keys), (consumers, keys) = events.keyed("produces"), events.keyed("consumes")
    linked = mask_of(heads[count:], len(events))[consumers]
    if linked.any():
        batches = consumers[linked]
        queued = events.start[producers]
        match = latest_match(produced_keys, -queued, keys[linked], -events.start[batches])
        found = (match >= 0) & (owner[producers] >= 0)
        member, batch, queued = owner[producers[found]], batches[match[found]], queued[found]
        size = events.table["size"][producers[found]]
    else:  # JSON has no links. A request ends as soon as its batch does, so take the last batch that began before that.
        batches, rounds = heads[count:], heads[:count]
        match = latest_match(np.zeros(count), events.end[rounds], np.zeros(len(batches)), events.start[batches])
        member = np.flatnonzero((match >= 0) & (at(events.start[batches], match) >= events.start[rounds]))
        batch, queued = batches[match[member]], events.start[rounds[member]]
        size = np.full(len(member), -1)
    tasks = np.column_stack((member, owner[batch], queued, events.start[batch], size))

    # With batching both in the server and in the graph, a batch waits for another on behalf of its requests.
    direct, nested = tasks[member < count], tasks[member >= count]
    direct = direct[np.argsort(direct[:, 1], kind="stable")]
    inner = [[round_, *task[1:]] for task in nested for round_ in direct[places(direct[:, 1], task[0]), 0]]
    tasks = np.concatenate((direct, np.array(inner, np.int64).reshape(-1, 5)))
    return tasks[tasks[:, 1] >= count].astype(np.int64).view(TASK)[:, 0]


def _self_time(events: Events, timed: Column, holder: Column) -> Column:
    """Return each op's time less that of the ops, and the compiling, inside it."""
    inner = timed[holder[timed] >= 0]
    lengths = events.lengths()
    inside = np.bincount(holder[inner], lengths[inner], len(events)).astype(np.int64)
    self_time: Column = np.maximum(lengths - inside, 0)
    return self_time
