"""Splits a round's time into ops and waits, and finds what a slow one did differently from its group's usual one."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from profsync.analysis.columns import Cover, at, distinct, index_in, ms
from profsync.analysis.measure.facts import Facts
from profsync.analysis.measure.timeline import Timeline
from profsync.analysis.read import frameworks
from profsync.analysis.read.frameworks import Role, Sign
from profsync.analysis.read.frameworks.middleware import is_queue
from profsync.analysis.results import (
    BATCH_WAIT,
    COMPILING,
    EXECUTOR,
    IDLE,
    OTHER_WORK,
    OUTSIDE,
    SPAN_WAIT,
    Cause,
    Part,
    PartKind,
    TailCause,
)
from profsync.trace.model import Column, is_any

# Up to this multiple of the median, a round did nothing differently that is worth naming.
ORDINARY = 1.2
_TYPICAL_ROUNDS = 31
# Rounds are looked into while their pieces fit in this, which bounds time and memory for a model of many ops.
_MOST_PIECES = 300_000
_FEWEST_LOOKED_INTO, _MOST_LOOKED_INTO = 5, 200

Key = tuple[PartKind, str]  # An op goes by its plain name.


@dataclass(frozen=True)
class Breakdown:
    """One round's time.

    `crowded` is the share of the IDLE wait in which other rounds' ops ran. It decides only what that wait is called,
    so that one stall is not split into two small causes.
    """

    parts: dict[Key, float]
    calls: Counter[Key]
    labels: dict[Key, int]  # Each op's, as the trace has it.
    ops: Column  # Pieces.
    running: float
    crowded: float
    cuts: Column  # Wherever anything begins or ends.
    doing: Column  # Between each two cuts: an index into `wait_names`, or -1 while an op ran.
    wait_names: Sequence[str]

    @cached_property
    def waits(self) -> dict[str, Cover]:
        """The stretches in which none of its ops ran, by what it was in meanwhile."""
        start, end = self.cuts[:-1], self.cuts[1:]
        codes = distinct(self.doing[self.doing >= 0]).tolist()
        return {self.wait_names[code]: Cover.of(start[self.doing == code], end[self.doing == code]) for code in codes}

    @cached_property
    def each_call(self) -> tuple[Column, Column]:
        """Return a number for each call of an op, which is the same in every round of one model, and the calls."""
        calls = self.ops[np.lexsort((self.ops["start"], self.ops["label"]))]
        turn = np.arange(len(calls)) - np.searchsorted(calls["label"], calls["label"])
        return (calls["label"].astype(np.int64) << 32) + turn, calls

    def stretches(self, key: Key) -> Cover:
        """Return when the round was in a part."""
        if key[0] == "wait" and key[1] in self.waits:
            return self.waits[key[1]]
        ops = self.ops[self.ops["label"] == self.labels.get(key, -1)]
        return Cover.of(ops["start"], ops["end"])


def break_down(facts: Facts, round_: int) -> Breakdown:
    names, pieces, tasks = facts.source.labels, facts.pieces_of(round_), facts.tasks_of(round_)
    begin, finish, entered, left = (facts.rounds[name][round_] for name in ("start", "end", "entered", "left"))
    ops = pieces[is_any(pieces["role"], *frameworks.WORK)]
    parts: dict[Key, float] = defaultdict(float)
    calls, labels = Counter[Key](), {}
    ran, inverse, counts = np.unique(ops["label"], return_inverse=True, return_counts=True)
    times = np.bincount(inverse, _exposed(ops, begin, finish))
    op_names = facts.op_names
    for label, time, count in zip(ran.tolist(), times.tolist(), counts.tolist(), strict=True):
        key: Key = ("op", op_names[label])
        parts[key] += time
        calls[key] += count
        labels[key] = label

    edges = ([begin, finish, entered, left], pieces["start"], pieces["end"], tasks["queued"], tasks["taken"])
    cuts = distinct(np.concatenate(edges))
    cuts = cuts[(cuts >= begin) & (cuts <= finish)]
    start, end = cuts[:-1], cuts[1:]
    codes = {name: code for code, name in enumerate((IDLE, OUTSIDE, BATCH_WAIT, EXECUTOR, COMPILING))}
    doing = np.where((start < entered) | (start >= left), codes[OUTSIDE], codes[IDLE])
    spans, executing, compiling = (pieces[pieces["role"] == role] for role in (Role.SPAN, Role.EXECUTOR, Role.COMPILE))
    # Inner spans go over outer ones. A queue goes over all, since the function that awaits it can seem to be inside.
    queues = [is_queue(names[label]) for label in spans["label"].tolist()]
    for span in spans[np.lexsort((spans["start"] - spans["end"], queues))]:
        first, last = np.searchsorted(cuts, (span["start"], span["end"]))
        doing[first:last] = codes.setdefault(SPAN_WAIT + names[span["label"]], len(codes))
    for opens, closes, code in (
        (executing["start"], executing["end"], codes[EXECUTOR]),
        (tasks["queued"], tasks["taken"], codes[BATCH_WAIT]),
        (ops["start"], ops["end"], -1),
        (compiling["start"], compiling["end"], codes[COMPILING]),
    ):
        if len(opens):
            doing[np.sort(opens).searchsorted(start, "right") > np.sort(closes).searchsorted(start, "right")] = code
    running, *waits = np.bincount(doing + 1, end - start, len(codes) + 1).tolist()
    for name, time in zip(codes, waits, strict=True):
        if time or name == IDLE:
            parts["wait", name] = time
    idle = doing == codes[IDLE]
    crowded = facts.busy.within(start[idle], end[idle]).sum() / max(parts["wait", IDLE], 1)
    return Breakdown(dict(parts), calls, labels, ops, running, crowded, cuts, doing, list(codes))


def _exposed(ops: Column, begin: int, finish: int) -> Column:
    """Return the self times. What the host does while the round's kernels run, or ahead of the round, adds nothing."""
    is_kernel = ops["role"] == Role.KERNEL
    if not is_kernel.any():
        return ops["self"]
    start, end = np.clip(ops["start"], begin, finish), np.clip(ops["end"], begin, finish)
    alone = end - start - Cover.of(ops["start"][is_kernel], ops["end"][is_kernel]).within(start, end)
    return np.where(is_kernel, ops["self"], ops["self"] * (alone / np.maximum(ops["end"] - ops["start"], 1)))


@dataclass(frozen=True)
class Usual:
    """A group's median round. One has its own accidents, so this has each part's median over the rounds around it."""

    round: int
    latency: float
    running: float
    crowded: float
    parts: dict[Key, float]
    nearest: Breakdown
    call_times: Column  # For each of `nearest.each_call`.


@dataclass(frozen=True)
class Excess:
    """What a round took beyond the usual one of its group: `extra` in all, and `added` by each part."""

    round: int
    start: int
    end: int
    usual: Usual
    breakdown: Breakdown

    @property
    def extra(self) -> float:
        return self.end - self.start - self.usual.latency

    @cached_property
    def grown(self) -> dict[Key, float]:
        return {key: time - self.usual.parts.get(key, 0) for key, time in self.breakdown.parts.items()}

    @cached_property
    def more_running(self) -> float:
        return max(self.breakdown.running - self.usual.running, 0)

    @cached_property
    def added(self) -> dict[Key, float]:
        """Ops run side by side, so one can have added no more than the time in which any of them ran."""
        return {key: min(time, self.more_running) if key[0] == "op" else time for key, time in self.grown.items()}

    @cached_property
    def top(self) -> Key:
        return max(self.added, key=lambda key: (self.added[key], self.grown[key]))


class Explainer:
    """Explains the rounds of a trace."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._usual: dict[int, Usual] = {}
        self._excess: dict[int, Excess] = {}
        self.timeline = Timeline(facts)
        self.median, self.slow = self.timeline.median, self.timeline.slow
        self.slowest_first = np.argsort(-facts.latency, kind="stable")
        self.looked_into = self.slow[: self._affordable(self.slow[:_MOST_LOOKED_INTO])]

    def _affordable(self, rounds: Column) -> int:
        facts = self._facts
        batched = np.bincount(facts.tasks["round"], facts.batches["pieces"][facts.tasks["batch"]], facts.count)
        pieces = np.cumsum(facts.rounds["pieces"][rounds] + batched[rounds])
        return max(int(np.searchsorted(pieces, _MOST_PIECES)), _FEWEST_LOOKED_INTO)

    def usual(self, group: int) -> Usual:
        if group not in self._usual:
            self._usual[group] = self._median_round(self._facts.groups[group].members)
        return self._usual[group]

    def _median_round(self, members: Column) -> Usual:
        ranked = members[np.argsort(-self._facts.latency[members], kind="stable")]
        middle = len(ranked) // 2
        reach = min(self._affordable(ranked[middle:]), _TYPICAL_ROUNDS, middle) // 2
        near = [break_down(self._facts, each) for each in ranked[middle - reach : middle + reach + 1].tolist()]
        keys = list({key: None for breakdown in near for key in breakdown.parts})
        parts = np.median([[breakdown.parts.get(key, 0) for key in keys] for breakdown in near], axis=0)
        wanted, _ = near[reach].each_call
        times = [at(calls["self"], index_in(numbers, wanted), 0) for numbers, calls in (b.each_call for b in near)]
        return Usual(
            round=int(ranked[middle]),
            latency=float(self.median[members[0]]),
            running=statistics.median(breakdown.running for breakdown in near),
            crowded=statistics.median(breakdown.crowded for breakdown in near),
            parts=dict(zip(keys, parts.tolist(), strict=True)),
            nearest=near[reach],
            call_times=np.median(times, axis=0),
        )

    def excess(self, round_: int) -> Excess:
        if round_ not in self._excess:
            facts = self._facts
            start, end = int(facts.rounds["start"][round_]), int(facts.rounds["end"][round_])
            usual = self.usual(int(facts.group[round_]))
            self._excess[round_] = Excess(round_, start, end, usual, break_down(facts, round_))
        return self._excess[round_]

    def standing_out(self) -> Column:
        """Return the slow rounds that are past halfway from their group's median to its p99."""
        facts = self._facts
        p99 = np.array([np.percentile(facts.latency[group.members], 99) for group in facts.groups])[facts.group]
        rounds: Column = self.slow[(2 * facts.latency > self.median + p99)[self.slow]]
        return rounds

    def typical(self, group: int, most: int) -> tuple[Part, ...]:
        usual = self.usual(group)
        largest = sorted(usual.parts.items(), key=lambda item: -item[1])[:most]
        named = ((self._named(key, usual.nearest, usual.crowded), time) for key, time in largest if time)
        return tuple(Part(*key, ms(min(time, usual.latency))) for key, time in named)

    def cause(self, round_: int) -> Cause:
        excess = self.excess(round_)
        breakdown, key = excess.breakdown, excess.top
        if excess.extra <= (ORDINARY - 1) * excess.usual.latency:
            key = max(breakdown.parts, key=breakdown.parts.__getitem__)
        kind, name = self._named(key, breakdown, breakdown.crowded)
        waited = kind == "wait" and name in (BATCH_WAIT, OTHER_WORK)
        behind = self._behind(breakdown.stretches(key)) if waited else None
        total = min(breakdown.parts[key], excess.end - excess.start)  # One op can run on several threads at once.
        return Cause(kind, name, ms(min(max(excess.added[key], 0), total)), ms(total), behind)

    def _named(self, key: Key, breakdown: Breakdown, crowded: float) -> Key:
        if key in breakdown.labels:
            return "op", frameworks.split_op(self._facts.source.labels[breakdown.labels[key]])[0]
        return ("wait", OTHER_WORK) if key == ("wait", IDLE) and crowded > 0.5 else key

    def _behind(self, wait: Cover) -> str | None:
        """Return the op that ran during most of a wait, if one did."""
        ops = self._facts.signs[Sign.LONG_OP]
        ops = ops[(ops["start"] < wait.end[-1]) & (ops["end"] > wait.start[0])] if wait.total else ops[:0]
        if not len(ops):
            return None
        label = int(np.argmax(np.bincount(ops["label"], wait.within(ops["start"], ops["end"]))))
        ops = ops[ops["label"] == label]
        during = Cover.of(ops["start"], ops["end"]).within(wait.start, wait.end).sum()
        return frameworks.split_op(self._facts.source.labels[label])[0] if 2 * during > wait.total else None


def group_by_cause(slow: Sequence[tuple[float, Cause]]) -> list[TailCause]:
    """Given slow rounds' latencies in ms and causes, return the causes, first the one that cost the most time."""
    groups: dict[Key, list[tuple[float, Cause]]] = defaultdict(list)
    for latency, cause in slow:
        groups[cause.kind, cause.name].append((latency, cause))
    causes = []
    for (kind, name), rounds in sorted(groups.items(), key=lambda item: -sum(each.extra_ms for _, each in item[1])):
        behind, agreeing = Counter(cause.behind for _, cause in rounds).most_common(1)[0]
        latencies, extra = [each for each, _ in rounds], statistics.median(each.extra_ms for _, each in rounds)
        behind = behind if 2 * agreeing > len(rounds) else None
        causes.append(TailCause(kind, name, len(rounds), statistics.median(latencies), max(latencies), extra, behind))
    # Requests that only waited for an op are its victims, however many they are.
    culprits = {cause.behind for cause in causes[:1]}
    return sorted(causes, key=lambda cause: not (cause.kind == "op" and cause.name in culprits))
