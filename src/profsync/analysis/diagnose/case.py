"""What every rule is given, and how what the rules find becomes a ranked list of diagnoses."""

from __future__ import annotations

import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from profsync.analysis.columns import NS_PER_MS, Cover, ms
from profsync.analysis.measure.breakdown import Excess, Explainer
from profsync.analysis.measure.facts import Facts
from profsync.analysis.present import wording
from profsync.analysis.read import frameworks
from profsync.analysis.results import Diagnosis, Experiment
from profsync.trace.model import Column
from profsync.units import format_count

# A busy machine often takes a thread off its core for this long, in whatever op it happens to be.
PREEMPTION = 25 * NS_PER_MS
# Trouble is this many times the trace's other stalls. Less is their tail.
CLEAR_OF_NOISE = 3

_MOST_EXAMINED = 200
_NEIGHBOURS, _WORST_MACHINE = 7, 5  # On each side in time. If they all grew more than this, it was not the machine.
_OVERSHADOWED = 2.5  # A round that ran beside one with this many times its extra work was probably slowed by that one.
_LEAST_VICTIM = 0.1  # Of the trouble's length. A smaller delay during it is ordinary noise.
_CHANCE_OF_A_GUESS = 0.4
_LEAST_GUESS = 0.1  # Of the costliest diagnosis. An unsure one that cost less is not worth the reader's time.
_MOST_DIAGNOSES, _MOST_OFFSETS = 10, 10

Interval = tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class Trouble:
    """What a rule found. It `hit` some rounds, and others can have queued behind it `during` some intervals.

    `extra` is what it added to a round that it hit. Where the trace cannot say, `cost` estimates the time lost in all.
    `unseen` more rounds were delayed before they reached the runtime, by up to `hides`.
    """

    code: str
    firm: bool
    headline: str
    evidence: str
    advice: str
    hit: Sequence[int]
    extra: float | None
    subject: str | None = None
    during: Sequence[Interval] = ()
    queues: bool = True  # Whether the slow rounds during those are its victims.
    takes_cores: bool = True
    began: Sequence[int] = ()  # Where to look in the viewer, if not at the start of those.
    cost: float = 0
    unseen: int = 0
    hides: float = 0
    experiment: Experiment | None = None


class Case:
    def __init__(self, facts: Facts, explainer: Explainer) -> None:
        self.facts, self.explainer = facts, explainer
        self.unit = facts.unit or "request"
        self.start, self.end = facts.rounds["start"].copy(), facts.rounds["end"].copy()
        self.extra: Column = facts.latency - explainer.median
        self.slow = [explainer.excess(each) for each in explainer.slow[:_MOST_EXAMINED].tolist()]
        self.troubles: list[Trouble] = []
        self.charged = np.full(facts.count, -1)  # Each round's trouble.
        self._victims: list[Column] = []

    def unexplained(self) -> list[Excess]:
        return [each for each in self.slow if self.charged[each.round] < 0]

    def suspects(self) -> list[Excess]:
        """Return the unexplained slow rounds that no neighbour accounts for."""
        return [each for each in self.unexplained() if each.round not in self.overshadowed]

    def noise(self, apart_from: Collection[Excess], rank: int = 3) -> float:
        """Return how long a part stalls for in other rounds: as a rule the third longest, as two can be accidents."""
        cover = Cover.of(*np.array([(each.start, each.end) for each in apart_from], np.int64).reshape(-1, 2).T)
        others = self.suspects()
        beside = cover.within(self.start[rounds_of(others)], self.end[rounds_of(others)]) > 0
        stalls = [min(each.added[each.top], each.own) for each, near in zip(others, beside, strict=True) if not near]
        return min(sorted(stalls)[-rank:], default=0.0)

    def slowdown(self, round_: int) -> float:
        """Return how much of a round's growth the machine explains: it shared the cores, or its neighbours grew too."""
        facts, start, end = self.facts, self.start[round_], self.end[round_]
        beside = self.open_during(start, end)
        shared = np.minimum(self.end[beside], end) - np.maximum(self.start[beside], start)
        running = shared * facts.running[beside] / np.maximum(facts.latency[beside], 1)
        crowding = running.sum() / max(end - start, 1) / (1 + facts.running.sum() / max(self.extent, 1))
        members = facts.groups[facts.group[round_]].members
        place = int(np.searchsorted(members, round_))
        near = np.median(facts.running[members[max(place - _NEIGHBOURS, 0) : place + _NEIGHBOURS + 1]])
        usual = max(self.explainer.usual(int(facts.group[round_])).running, 1)
        return float(max(crowding, min(near / usual, _WORST_MACHINE), 1))

    @cached_property
    def extent(self) -> int:
        return int(self.end.max() - self.start[0])

    def open_during(self, start: float, end: float) -> Column:
        return np.flatnonzero((self.start < end) & (self.end > start))

    def is_accounted_for(self, start: float, end: float) -> bool:
        return any(a < end and b > start for trouble in self.troubles for a, b in trouble.during)

    @cached_property
    def overshadowed(self) -> dict[int, int]:
        """For a slow round, the one beside it that did far more work: a slower one, or a bigger model's."""
        facts, median = self.facts, self.explainer.median
        own = np.zeros(facts.count)
        own[[each.round for each in self.slow]] = [each.own for each in self.slow]
        big = np.flatnonzero((own > 0) | (median > _OVERSHADOWED * median.min()))
        start, end, group, running = self.start[big], self.end[big], facts.group[big], facts.running[big]
        found = {}
        for each in self.slow:
            shared = np.minimum(end, each.end) - np.maximum(start, each.start)
            bigger_model = (group != facts.group[each.round]) & (median[big] > _OVERSHADOWED * each.usual.latency)
            work = np.where(bigger_model, _OVERSHADOWED * running, own[big])
            beside = (work > _OVERSHADOWED * each.own) & (2 * work > each.extra) & (2 * shared > each.extra)
            beside &= big != each.round
            if beside.any():
                found[each.round] = int(big[beside][np.argmax(work[beside])])
        return found

    @cached_property
    def most_in_flight(self) -> int:
        return int((np.arange(1, len(self.start) + 1) - np.searchsorted(np.sort(self.end), self.start, "right")).max())

    @property
    def rate(self) -> float:
        """Arrivals in a nanosecond."""
        return (self.facts.count - 1) / max(int(self.start[-1] - self.start[0]), 1)

    @cached_property
    def is_tensorflow(self) -> bool:
        return frameworks.is_tensorflow(self.facts.source.trace)

    def setting(self, name: str) -> str:
        """Return a setting's name, with the value in force where the capture saw it: `max_batch_size (now 32)`."""
        value = self.facts.server.in_force(name.lstrip("-")) if self.facts.server else None
        return f"{name} (now {value})" if value else name

    def some(self, rounds: Sequence[int]) -> str:
        """Return `4 of 81 requests`, or `4 of 20 requests of resnet` where that is one of several groups."""
        group = self.group_of(rounds)
        whole = len(self.facts.groups[group].members) if group is not None else self.facts.count
        capped = len(self.explainer.slow) > _MOST_EXAMINED and self.slow[-1].round in rounds and len(rounds) < whole
        of = f" of {self.facts.groups[group].name}" if group is not None and len(self.facts.groups) > 1 else ""
        if len(rounds) == whole:
            return f"{'the only' if whole == 1 else f'all {whole:,}'} {self.unit}{'s' * (whole > 1)}{of}"
        return f"{'at least ' if capped else ''}{len(rounds):,} of {format_count(whole, self.unit)}{of}"

    def group_of(self, rounds: Sequence[int]) -> int | None:
        groups = np.unique(self.facts.group[np.array(rounds, int)])
        return int(groups[0]) if len(groups) == 1 else None

    def charge(self, trouble: Trouble) -> None:
        """Count the rounds that it hit towards a trouble, and those that queued behind it."""
        number, hit = len(self.troubles), np.array(trouble.hit, int)
        self.charged[hit[self.charged[hit] < 0]] = number
        slow = self.explainer.slow[self.charged[self.explainer.slow] < 0]
        start, end, extra = self.start[slow], self.end[slow], self.extra[slow]
        behind = np.zeros(len(slow), bool)
        for begin, finish in trouble.during if trouble.queues else ():  # A queue takes a while to drain.
            length = finish - begin
            fits = (extra > _LEAST_VICTIM * min(length, trouble.extra or length)) & (extra < 2 * length)
            drained = self._next_usual(finish) if self._next_usual(finish) < finish + 3 * length else finish
            behind |= (start < max(drained, finish + length / 2)) & (end > begin) & fits
        if not trouble.takes_cores:  # Then one whose own ops took far longer has a cause of its own.
            busy = [each.round for each in self.suspects() if each.own > max(2 * PREEMPTION, 0.8 * each.extra)]
            behind &= ~np.isin(slow, busy)
        behind &= len(slow) > 0 and self.most_in_flight > 1  # With one caller, nothing queues in the trace.
        victims = slow[behind & (extra > self.explainer.median[slow] / 2)]
        self.charged[victims] = number
        self.troubles.append(trouble)
        self._victims.append(victims)

    def _next_usual(self, time: int) -> float:
        """Return when the first round that was not slow began after a time."""
        first = int(np.searchsorted(self.start, time))
        usual = np.flatnonzero(self.extra[first : first + 5000] <= self.explainer.median[first : first + 5000] / 2)
        return float(self.start[first + usual[0]] if len(usual) else self.end.max())

    def cost_of(self, trouble: Trouble) -> float:
        """Return the time that all rounds together lost to it."""
        victims = self._victims[self.troubles.index(trouble)]
        return max(trouble.cost, len(trouble.hit) * (trouble.extra or 0)) + float(self.extra[victims].sum())

    @cached_property
    def ranked(self) -> dict[int, Diagnosis]:
        """The diagnoses by the numbers of their troubles, the costliest first."""
        costs = [self.cost_of(trouble) * (1 if trouble.firm else _CHANCE_OF_A_GUESS) for trouble in self.troubles]
        order = sorted(range(len(costs)), key=lambda number: -costs[number])
        kept = [each for each in order if self.troubles[each].firm or costs[each] >= _LEAST_GUESS * costs[order[0]]]
        return {number: self._diagnosis(number) for number in kept[:_MOST_DIAGNOSES]}

    def _diagnosis(self, number: int) -> Diagnosis:
        trouble, victims = self.troubles[number], len(self._victims[number])
        group = self.group_of(trouble.hit)
        hit = np.array(trouble.hit, int)
        hit = hit[np.argsort(-self.extra[hit], kind="stable")[:_MOST_OFFSETS]]
        longest_first = sorted(trouble.during, key=lambda each: each[0] - each[1])[:_MOST_OFFSETS]
        offsets = sorted(trouble.began or [start for start, _ in longest_first] or self.start[hit].tolist())
        queued = f"; {victims:,} more queued behind" if victims else ""
        return Diagnosis(
            code=trouble.code,
            group=None if group is None else self.facts.groups[group].name,
            subject=trouble.subject,
            count=len(trouble.hit) + victims + trouble.unseen,
            extra_ms=None if trouble.extra is None else ms(trouble.extra),
            confidence="high" if trouble.firm else "low",
            summary=wording.sentence(f"{'' if trouble.firm else 'unsure: '}{trouble.headline}{queued}"),
            evidence=trouble.evidence,
            advice=trouble.advice,
            offsets_ms=tuple(map(ms, offsets[:_MOST_OFFSETS])),
            experiment=trouble.experiment,
        )


def time(nanoseconds: float) -> str:
    return wording.time(ms(nanoseconds))


def at_times(starts: Sequence[float]) -> str:
    """Return `at 406, 2,245 and 4,336 ms`."""
    first = wording.listed([f"{ms(start):,.0f}" for start in sorted(starts)[:4]], 4)
    return f"at {first} ms{', and later' if len(starts) > 4 else ''}"


def rounds_of(excesses: Sequence[Excess]) -> list[int]:
    return [each.round for each in excesses]


def intervals_of(excesses: Sequence[Excess]) -> list[Interval]:
    return [(each.start, each.end) for each in excesses]


def took(excesses: Sequence[Excess]) -> str:
    """Return `104 ms against a median of 4.1 ms`."""
    latencies = [each.end - each.start for each in excesses]
    middle, longest = statistics.median_high(latencies), max(latencies)
    worst = f" (one {time(longest)})" if longest > 1.5 * middle else ""
    return f"{time(middle)}{worst} against a median of {time(excesses[0].usual.latency)}"
