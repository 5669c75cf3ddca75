"""Where each device's time went: computing, communicating, copying or idle, and what it was idle for."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from profsync.analysis.columns import Cover, at, latest_match, mask_of, ms, nearest, table_of
from profsync.analysis.read.attribution import Attribution
from profsync.analysis.read.events import Events
from profsync.analysis.read.frameworks import Role
from profsync.analysis.read.frameworks.kernels import Purpose
from profsync.analysis.read.reading import Source
from profsync.analysis.results import Device
from profsync.trace.model import Column, is_any

# A stretch in which a loop stood waiting, in an event with some label.
STALL = np.dtype([("start", np.int64), ("end", np.int64), ("label", np.int32)])

_MOST_DEVICES = 64
_MOST_STALLS = 20_000
_GAPS_NAMED = 100  # The longest of each slice.
_LAUNCH_LATENCY_NS = 20_000  # From the end of a launch until an idle device begins the kernel.
_DISPATCH_NS = 500_000  # A framework gets from one launch to the next within this. A longer gap is other code.
_LEAST_WAIT_NS = 20_000  # A call that returns sooner found the device done.
_BLOCKED_NS = 1_000_000
_FEWEST_MISSING, _MISSING = 3, 0.05
_NEVER = np.iinfo(np.int64).min // 2


@dataclass
class Idle:
    """Nanoseconds, by cause. What is left of the idle time was not the host's doing, or the trace does not say."""

    input: int = 0  # The loop was fetching a batch.
    unseen: int = 0  # The host itself waited for a device, which so had work that is not in the trace.
    between: int = 0  # A server had no request, or a loop was between its marks.
    sync: int = 0  # The host had waited for the device, and not used that time to get ahead.
    dispatch: int = 0  # The host was getting from one launch to the next.
    other: int = 0  # The host was running other code, or compiling.

    @property
    def for_host(self) -> int:
        return self.input + self.sync + self.dispatch + self.other


@dataclass
class Usage:
    """One device's time, in nanoseconds. Each of `covered` is a union that takes in the one before."""

    name: str
    first: int
    kernels: int = 0
    computing: int = 0  # How many of them compute.
    covered: list[int] = field(default_factory=lambda: [0] * 4)  # Compute, communication, copies, XLA's containers.
    reach: list[int] = field(default_factory=lambda: [_NEVER] * 4)  # Where each of those ends so far.
    idle: Idle = field(default_factory=Idle)
    host_in: Counter[int] = field(default_factory=Counter)  # Long gaps, by the label that the host was in.
    syncs: Counter[int] = field(default_factory=Counter)  # By the label of the op that waited.
    sync_cost: Counter[int] = field(default_factory=Counter)
    sync_began: list[int] = field(default_factory=list)
    input_stalls: Column = field(default_factory=lambda: np.zeros(0, STALL))
    collectives: Counter[int] = field(default_factory=Counter)  # Their time, by label.

    @property
    def busy(self) -> int:
        return self.covered[3]

    @property
    def extent(self) -> int:
        return max(self.reach[3] - self.first, 1)

    @property
    def in_use(self) -> int:
        """Its extent, less the time in which nothing was asked of it or the trace does not show what it did."""
        return max(self.extent - self.idle.between - self.idle.unseen, 1)

    @property
    def communication(self) -> int:
        return self.covered[1] - self.covered[0]

    @property
    def copy(self) -> int:
        return self.covered[2] - self.covered[1]

    @property
    def compute(self) -> int:
        return self.busy - self.communication - self.copy


class Devices:
    """Takes each kernel in the slice in which it starts, so they come in order and their union is a running sum."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.usage: dict[str, Usage] = {}
        self.launches = self._answered = 0
        self._trailing, self._last_launch = 0, _NEVER  # How many came after the last that has a kernel, and when.
        names = sorted({name for name in source.devices if name}, key=lambda name: (len(name), name))
        self._names = names
        self.number = np.array([names.index(name) if name else -1 for name in source.devices], np.int32)  # By track.
        self._seen_until = _NEVER

    @property
    def unanswered(self) -> int:
        """How many launches have no kernel, apart from those still queued behind a busy device as the window ended."""
        queued = any(usage.reach[3] >= self._last_launch for usage in self.usage.values())
        return self.launches - self._answered - self._trailing * queued

    @property
    def incomplete(self) -> bool:
        return bool(self.usage) and self.unanswered >= max(_FEWEST_MISSING, _MISSING * self.launches)

    @property
    def communicate(self) -> bool:
        return any(usage.collectives for usage in self.usage.values())

    @property
    def main(self) -> Usage | None:
        """The device that was the busiest."""
        return max(self.usage.values(), key=lambda usage: usage.busy, default=None)

    def add(self, attribution: Attribution) -> None:
        events = attribution.events
        new = events.start > self._seen_until
        kernels = np.flatnonzero(new & events.having(Role.KERNEL))
        kernels = kernels[np.argsort(events.start[kernels], kind="stable")]
        self._count_launches(attribution, kernels)
        self._seen_until = int(events.start.max(initial=self._seen_until))
        for number in np.unique(self.number[events.track[kernels]]).tolist():
            name, own = self._names[number], kernels[self.number[events.track[kernels]] == number]
            usage = self.usage.setdefault(name, Usage(name, int(events.start[own[0]])))
            _Gaps(attribution, own, usage).explain()
            _add_work(usage, events, own)

    def _count_launches(self, attribution: Attribution, kernels: Column) -> None:
        events, up = attribution.events, attribution.up
        is_launch = events.for_purpose(Purpose.LAUNCH) & (events.table["produces"] != 0)
        is_launch &= ~at(is_launch, events.parent, False)  # The runtime's call can hold the driver's.
        launched = events.start[is_launch & (events.start > self._seen_until)]
        answered = np.setdiff1d(nearest(up, is_launch)[kernels], -1)
        # After the first slice, a kernel can have lost its launch to an earlier one.
        strays = int((up[kernels] < 0).sum()) if self._seen_until > _NEVER else 0
        self.launches += len(launched)
        self._answered += len(answered) + strays
        later = int((launched > events.start[answered].max(initial=_NEVER)).sum())
        self._trailing = later + (0 if len(answered) else self._trailing)
        self._last_launch = int(launched.max(initial=self._last_launch))

    def report(self, window: int) -> tuple[Device, ...]:
        labels = self._source.labels
        return tuple(
            Device(
                usage.name,
                usage.kernels,
                ms(usage.busy),
                round(min(usage.busy / max(window, 1), 1), 4),
                ms(usage.compute),
                ms(usage.communication),
                ms(usage.copy),
                ms(max(usage.reach[3] - usage.first - usage.busy, 0)),
                ms(usage.idle.for_host),
                labels[most[0][0]] if most and 4 * most[0][1] > usage.idle.for_host else None,
            )
            for usage in [self.usage[name] for name in self._names if name in self.usage][:_MOST_DEVICES]
            for most in [usage.host_in.most_common(1)]
        )


def _add_work(usage: Usage, events: Events, kernels: Column) -> None:
    purpose = events.source.device_purpose[events.label[kernels]]
    order = (Purpose.OTHER, Purpose.COLLECTIVE, Purpose.COPY, Purpose.CONTAINER)
    for level in range(len(order)):
        rows = kernels[is_any(purpose, *order[: level + 1])]
        start, end = (np.maximum(times[rows], usage.reach[level]) for times in (events.start, events.end))
        usage.covered[level] += Cover.of(start, end).total
        usage.reach[level] = int(end.max(initial=usage.reach[level]))
    usage.kernels += len(kernels)
    usage.computing += int((purpose == Purpose.OTHER).sum())
    collectives = kernels[purpose == Purpose.COLLECTIVE]
    usage.collectives.update(_by_label(events.label[collectives], events.duration(collectives)))


def _by_label(label: Column, time: Column) -> dict[int, int]:
    sums = np.bincount(label, time)
    return {each: int(sums[each]) for each in np.flatnonzero(sums).tolist()}


def longest_stalls(*tables: Column) -> Column:
    stalls = np.concatenate(tables)
    longest: Column = stalls[np.argsort(stalls["start"] - stalls["end"], kind="stable")[:_MOST_STALLS]]
    return longest


class _Gaps:
    """The stretches in which one device ran nothing. One is the host's if the next kernel was launched too late."""

    def __init__(self, attribution: Attribution, kernels: Column, usage: Usage) -> None:
        self.events = events = attribution.events
        self.usage, self.up = usage, attribution.up
        self.busy = Cover.of(events.start[kernels], events.end[kernels])
        reach = np.maximum.accumulate(np.append(max(usage.reach[3], usage.first), events.end[kernels]))[:-1]
        after = np.flatnonzero(events.start[kernels] > reach)
        self.start, self.end = reach[after], events.start[kernels[after]]
        launch = attribution.up[kernels[after]]
        self.launch = np.where(at(events.role, launch, 0) == Role.RUN, -1, launch)  # A TPU's ops have none.
        # In PyTorch's older files, a launch is on another thread than its op.
        self.caller = np.where(at(attribution.up, self.launch) >= 0, at(attribution.up, self.launch), self.launch)
        launched = at(events.end, self.launch) + _LAUNCH_LATENCY_NS
        late = (self.launch >= 0) & (launched - _LAUNCH_LATENCY_NS > self.start)
        self.left = np.where(
            late, np.minimum(self.end, launched) - self.start, 0
        )  # The host's part, not yet explained.
        owner = attribution.owner[kernels]
        self.crosses = (after > 0) & (owner[after] != owner[after - 1])  # From one round to another.
        plan = attribution.rounds.plan
        self.loops = not plan or plan.unit == "step"
        # A loop's marks mostly follow each other at once, and then what lies between its kernels is inside one.
        rounds = attribution.rounds.rows
        self.rounds = Cover.of(events.start[rounds], attribution.end[: len(rounds)])

    def explain(self) -> None:
        idle, events = self.usage.idle, self.events
        rows = np.concatenate((self.launch, self.caller))
        threads = mask_of(events.track[rows[rows >= 0]], len(events.source.devices))
        if self.loops:
            idle.input += self._for_input(threads)
        syncs = np.flatnonzero(events.for_purpose(Purpose.SYNC) & threads[events.track])
        blocked = self._inside(syncs[events.duration(syncs) > _BLOCKED_NS])
        blocked[blocked < _BLOCKED_NS] = 0
        idle.unseen += int(blocked.sum())
        self._take(blocked)
        outside = self.end - self.start - self.rounds.within(self.start, self.end)
        idle.between += self._take(np.where(self.crosses & (outside > _DISPATCH_NS), outside, 0))
        short = self.left <= _DISPATCH_NS
        self._name(np.flatnonzero(~short))
        idle.sync += self._after_syncs(syncs)
        idle.dispatch += int(self.left[short].sum())
        idle.other += int(self.left[~short].sum())

    def _inside(self, rows: Column) -> Column:
        return Cover.of(self.events.start[rows], self.events.end[rows]).within(self.start, self.end)

    def _take(self, time: Column) -> int:
        taken = np.minimum(time, self.left).astype(np.int64)
        self.left = self.left - taken
        return int(taken.sum())

    def _for_input(self, threads: Column) -> int:
        events = self.events
        # A thread that launches nothing only fetches ahead.
        ours = threads[events.track] | events.having(Role.OP) | (not threads.any())
        rows = np.flatnonzero(events.for_purpose(Purpose.INPUT) & ours)
        if not len(rows):
            return 0
        waited = self._inside(rows)
        waited = np.where(self.launch >= 0, np.minimum(waited, self.left), waited)
        self._take(waited)
        label = int(np.argmax(np.bincount(events.label[rows], events.duration(rows))))
        stalls = table_of(STALL, start=self.start, end=self.start + waited, label=label)
        self.usage.input_stalls = longest_stalls(self.usage.input_stalls, stalls[waited > 0])
        return int(waited.sum())

    def _after_syncs(self, syncs: Column) -> int:
        """Without a wait, the host would have been that far ahead, and the gaps until the next that much shorter."""
        events, usage = self.events, self.usage
        waited = self.busy.within(events.start[syncs], events.end[syncs])
        drained = np.searchsorted(self.start, events.start[syncs])
        emptied = (drained < len(self.start)) & (
            at(self.start, np.minimum(drained, len(self.start))) <= events.end[syncs]
        )
        needless = (waited >= _LEAST_WAIT_NS) & emptied
        syncs, waited = syncs[needless], waited[needless]
        if not len(syncs):
            return 0
        last = latest_match(np.zeros(len(self.start)), self.start, np.zeros(len(syncs)), events.start[syncs])
        after = np.bincount(last + 1, self.left, len(syncs) + 1)[1:]
        cost = np.minimum(after, waited)
        aten = _is_aten(events)
        caller = nearest(self.up, (events.having(Role.OP) | aten) & ~at(aten, events.parent, False))[syncs]
        label = events.label[np.where(caller >= 0, caller, syncs)]
        usage.syncs.update(label[cost > 0].tolist())
        usage.sync_cost.update(_by_label(label, cost))
        usage.sync_began = usage.sync_began or events.start[syncs[np.argsort(-cost)[:10]]].tolist()
        return self._take(self.left * at(cost / np.maximum(after, 1), last, 0))

    def _name(self, gaps: Column) -> None:
        """Note the innermost event that the launching thread was in for most of each long gap."""
        events = self.events
        lanes = events.source.lanes[events.track]
        for gap in gaps[np.argsort(-self.left[gaps])[:_GAPS_NAMED]].tolist():
            start, end, lane = self.start[gap], self.end[gap], lanes[self.caller[gap]]
            first, last = np.searchsorted(lanes, lane), np.searchsorted(lanes, lane, "right")
            row = first + np.searchsorted(events.start[first:last], (start + end) // 2, "right") - 1
            while row >= first and (
                2 * (min(events.end[row], end) - max(events.start[row], start)) < end - start
                or events.role[row] == Role.FRAME
            ):
                row = events.parent[row]
            if row >= first and events.role[row] != Role.STEP:
                self.usage.host_in[int(events.label[row])] += int(self.left[gap])


def _is_aten(events: Events) -> Column:
    """The outermost of ATen's own ops is the one that the user's code called, such as `aten::item`."""
    mask: Column = np.array([label.startswith("aten::") for label in events.labels], bool)[events.label]
    return mask
