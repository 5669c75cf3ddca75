"""Charges each op to the request or step that it ran for, by following the trace's links across threads.

Each event has one way up: from a consumer to its producer on another thread, and otherwise to the event that encloses
it. Its owner is the first round or batch on that way. A batch's work is charged to every request in the batch. The way
up from what a request left behind at the window's edge ends nowhere, so that has no owner.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from profsync.analysis import roles
from profsync.analysis.columns import Cover, at, covered_by_group, latest_match, mask_of, nearest
from profsync.analysis.events import Events
from profsync.analysis.roles import Role
from profsync.analysis.rounds import Rounds, find_requests, find_rounds
from profsync.trace.model import Column


@dataclass(frozen=True)
class Seats:
    """Which round waited for which batch, and from when until when. Sorted by round; `batch` is an owner."""

    round: Column
    batch: Column
    queued: Column
    taken: Column


@dataclass(frozen=True)
class Attribution:
    """Owners are numbered: first the rounds, then the batches."""

    events: Events
    rounds: Rounds
    requests: Column  # Rows. These are the rounds too, unless they are inside marked steps.
    start: Column  # By owner.
    end: Column
    seats: Seats
    work: Column  # The rows of all ops and kernels, sorted by owner.
    work_owner: Column
    self_time: Column
    frames: Column  # The rows of the user's spans and of the executor's, sorted by owner.
    frame_owner: Column

    @property
    def count(self) -> int:
        return len(self.rounds.rows)

    @cached_property
    def latency(self) -> Column:
        latency: Column = (self.end - self.start)[: self.count]
        return latency

    @cached_property
    def served(self) -> Column:
        """How many rounds each owner's work is charged to."""
        served = np.bincount(self.seats.batch, minlength=len(self.start))
        served[: self.count] = 1
        return served

    @cached_property
    def running(self) -> Column:
        """For how long each round had an op running."""
        first = np.searchsorted(self.work_owner, 0)
        rows, events = self.work[first:], self.events
        covered = covered_by_group(self.work_owner[first:], events.start[rows], events.end[rows], self.start, self.end)
        batched = np.bincount(self.seats.round, covered[self.seats.batch], self.count)
        running: Column = np.minimum(covered[: self.count] + batched, self.latency)
        return running

    @cached_property
    def busy(self) -> Cover:
        """When any op at all was running."""
        return Cover.of(self.events.start[self.work], self.events.end[self.work])

    def seats_of(self, round_: int) -> Column:
        return _places(self.seats.round, round_)

    def work_of(self, round_: int) -> Column:
        """Return places in `work`."""
        return self._charged_to(round_, self.work_owner)

    def frames_of(self, round_: int) -> Column:
        rows: Column = self.frames[self._charged_to(round_, self.frame_owner)]
        return rows

    def _charged_to(self, round_: int, owners: Column) -> Column:
        batches = set(self.seats.batch[self.seats_of(round_)].tolist())
        return np.concatenate([_places(owners, owner) for owner in (round_, *batches)])


def _places(ordered: Column, value: int) -> Column:
    return np.arange(*np.searchsorted(ordered, np.array([value, value + 1], ordered.dtype)))


def attribute(events: Events) -> Attribution:
    up, cut = _ways_up(events)
    requests = find_requests(events, up)
    rounds = find_rounds(events, up, requests)
    count = len(rounds.rows)
    heads = np.concatenate((rounds.rows, _batches(events, rounds)))
    start, end = events.start[heads], events.end[heads]
    owner = np.full(len(events), -1, np.int32)
    owner[heads] = np.arange(len(heads))
    owner = at(owner, nearest(up, owner >= 0))
    _own_by_group_id(events, heads, owner)
    if rounds.unit == "step" and np.all(start[1:count] >= end[:count][:-1]):
        _own_by_time(events, start[:count], end[:count], owner, up, cut)

    work = events.rows(*roles.WORK)
    work = work[np.argsort(owner[work], kind="stable")]
    open_ended = work[owner[work] >= (0 if rounds.inferred else count)]
    np.maximum.at(end, owner[open_ended], events.end[open_ended])
    frames = events.rows(Role.SPAN, Role.EXECUTOR)
    frames = frames[(owner[frames] >= 0) & (at(heads, owner[frames]) != frames)]
    frames = frames[np.argsort(owner[frames], kind="stable")]
    seats = _seats(events, heads, count, owner)
    self_time = _self_time(events, work)
    return Attribution(events, rounds, requests, start, end, seats, work, owner[work], self_time, frames, owner[frames])


def _ways_up(events: Events) -> tuple[Column, Column]:
    """Return each row's way up, and a mask of the consumers whose producer is not in the trace."""
    producers, consumers = events.producers, events.consumers
    on_device = np.array([bool(device) for device in events.devices], bool)[events.track[consumers.rows]]
    # Ids can be used again, so take the latest producer so far.
    produced = events.start[producers.rows]
    match = latest_match(consumers.values, events.start[consumers.rows], producers.values, produced)
    # A device's clock can be behind the host's, and then a kernel seems to start before its launch.
    early = np.flatnonzero((match < 0) & on_device)
    if len(early):
        match[early] = latest_match(
            consumers.values[early], -events.start[consumers.rows[early]], producers.values, -produced
        )
    up = events.parent.copy()
    up[consumers.rows] = at(producers.rows, match)
    orphans = (match < 0) & ~on_device
    if orphans.any():
        up[consumers.rows[orphans]] = _adopting_batches(events, consumers.rows[orphans], consumers.values[orphans])
    return up, mask_of(consumers.rows[orphans], len(events)) & (up < 0)


def _adopting_batches(events: Events, rows: Column, keys: Column) -> Column:
    """Up to TensorFlow 2.3 a batch has no link to the function that it runs: take the first to begin during it."""
    batches = np.setdiff1d(events.rows(Role.BATCH), events.parent[events.producers.rows])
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
    rows, groups = events.args["group_id"]
    is_head = mask_of(heads, len(events))[rows]
    loose = owner[rows] < 0
    if is_head.any() and loose.any():
        never = np.zeros(len(rows), np.int8)
        match = latest_match(groups[loose], never[loose], groups[is_head], never[is_head])
        owner[rows[loose]] = at(owner[rows[is_head]], match)


def _own_by_time(events: Events, start: Column, end: Column, owner: Column, up: Column, cut: Column) -> None:
    """Give work with no link, such as PyTorch's backward pass, to the one step during which it began."""
    work = events.rows(*roles.WORK)
    loose = work[owner[work] < 0]
    if not len(loose):
        return
    background = nearest(up, cut | events.having(Role.DATASET))[loose] >= 0
    loose = loose[~background]
    step = np.searchsorted(start, events.start[loose], "right") - 1
    owner[loose] = np.where(events.start[loose] < end[step], step, -1)


def _seats(events: Events, heads: Column, count: int, owner: Column) -> Seats:
    producers, consumers = events.producers, events.consumers
    linked = mask_of(heads[count:], len(events))[consumers.rows]
    if linked.any():
        batches = consumers.rows[linked]
        queued = events.start[producers.rows]
        match = latest_match(producers.values, -queued, consumers.values[linked], -events.start[batches])
        seated = (match >= 0) & (owner[producers.rows] >= 0)
        member, batch, queued = owner[producers.rows[seated]], batches[match[seated]], queued[seated]
    else:  # JSON has no links. A request ends as soon as its batch does, so take the last batch that began before that.
        batches, rounds = heads[count:], heads[:count]
        match = latest_match(np.zeros(count), events.end[rounds], np.zeros(len(batches)), events.start[batches])
        member = np.flatnonzero((match >= 0) & (at(events.start[batches], match) >= events.start[rounds]))
        batch, queued = batches[match[member]], events.start[rounds[member]]
    seats = np.column_stack((member, owner[batch], queued, events.start[batch]))

    # With batching both in the server and in the graph, a batch waits for another on behalf of its requests.
    direct, nested = seats[member < count], seats[member >= count]
    direct = direct[np.argsort(direct[:, 1], kind="stable")]
    inner = [[round_, *seat[1:]] for seat in nested for round_ in direct[_places(direct[:, 1], seat[0]), 0]]
    seats = np.concatenate((direct, np.array(inner, np.int64).reshape(-1, 4)))
    return Seats(*seats[np.argsort(seats[:, 0], kind="stable")].T.copy())


def _self_time(events: Events, work: Column) -> Column:
    """Return each op's time less that of the ops inside it."""
    duration = events.duration(work)
    holder = at(nearest(events.parent, events.having(*roles.WORK)), events.parent[work])
    inner = holder >= 0
    if inner.any():
        duration = duration - np.bincount(holder[inner], duration[inner], len(events))[work].astype(np.int64)
    self_time: Column = np.maximum(duration, 0)
    return self_time
