"""Splits a round's time into ops and waits, and finds what a slow one did differently from its group's usual one."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from profsync.analysis.columns import Cover, distinct, ms
from profsync.analysis.measure.facts import Facts
from profsync.analysis.read import frameworks
from profsync.analysis.read.frameworks import Role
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
SLOW = 1.5
_TYPICAL_ROUNDS = 31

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
    for label, time, count in zip(ran.tolist(), times.tolist(), counts.tolist(), strict=True):
        key: Key = ("op", frameworks.plain_name(frameworks.split_op(names[label])[0]))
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
    for span in spans[np.argsort(spans["start"] - spans["end"], kind="stable")] if len(spans) else ():  # Inner last.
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
    calls: dict[Key, float]
    nearest: Breakdown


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

    @cached_property
    def own(self) -> float:
        """The extra time in which it did something, and was not merely waiting its turn."""
        queueing = sum(max(self.added.get(("wait", name), 0), 0) for name in (IDLE, BATCH_WAIT))
        return max(self.extra - queueing, 0)


class Explainer:
    """Explains the rounds of a trace that has some."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._usual: dict[int, Usual] = {}
        self._excess: dict[int, Excess] = {}
        self.slowest_first = np.argsort(-facts.latency, kind="stable")
        self.median = np.array([np.median(facts.latency[group.members]) for group in facts.groups])[facts.group]
        slow = np.flatnonzero(facts.latency > SLOW * self.median)
        self.slow = slow[np.argsort((self.median - facts.latency)[slow], kind="stable")]  # The most extra time first.

    def usual(self, group: int) -> Usual:
        if group not in self._usual:
            members = self._facts.groups[group].members
            ranked = members[np.argsort(-self._facts.latency[members], kind="stable")]
            middle, reach = len(ranked) // 2, min(_TYPICAL_ROUNDS, len(ranked) // 2) // 2
            near = [break_down(self._facts, each) for each in ranked[middle - reach : middle + reach + 1].tolist()]
            keys = {key: None for each in near for key in each.parts}
            self._usual[group] = Usual(
                int(ranked[middle]),
                float(self.median[members[0]]),
                statistics.median(each.running for each in near),
                statistics.median(each.crowded for each in near),
                {key: statistics.median(each.parts.get(key, 0) for each in near) for key in keys},
                {key: statistics.median(each.calls[key] for each in near) for key in keys},
                near[reach],
            )
        return self._usual[group]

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
        return tuple(Part(*self._named(key, usual.nearest, usual.crowded), ms(time)) for key, time in largest if time)

    def cause(self, round_: int) -> Cause:
        excess = self.excess(round_)
        breakdown, key = excess.breakdown, excess.top
        if excess.extra <= (ORDINARY - 1) * excess.usual.latency:
            key = max(breakdown.parts, key=breakdown.parts.__getitem__)
        kind, name = self._named(key, breakdown, breakdown.crowded)
        waited = kind == "wait" and name in (BATCH_WAIT, OTHER_WORK)
        behind = self._behind(breakdown.stretches(key)) if waited else None
        return Cause(kind, name, ms(max(excess.added[key], 0)), ms(breakdown.parts[key]), behind)

    def _named(self, key: Key, breakdown: Breakdown, crowded: float) -> Key:
        if key in breakdown.labels:
            return "op", frameworks.split_op(self._facts.source.labels[breakdown.labels[key]])[0]
        return ("wait", OTHER_WORK) if key == ("wait", IDLE) and crowded > 0.5 else key

    def _behind(self, wait: Cover) -> str | None:
        """Return the op that ran during most of a wait, if one did."""
        ops = self._facts.long_ops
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
        latencies, extra = [each for each, _ in rounds], statistics.median_high(each.extra_ms for _, each in rounds)
        behind = behind if 2 * agreeing > len(rounds) else None
        causes.append(
            TailCause(kind, name, len(rounds), statistics.median_high(latencies), max(latencies), extra, behind)
        )
    # Requests that only waited for an op are its victims, however many they are.
    culprits = {cause.behind for cause in causes[:1]}
    return sorted(causes, key=lambda cause: not (cause.kind == "op" and cause.name in culprits))
