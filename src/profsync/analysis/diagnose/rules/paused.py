"""paused: the whole process stood still, as under CPU throttling. Whatever op was running then only looks slow."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from profsync.analysis.columns import NS_PER_MS, Cover, ms
from profsync.analysis.diagnose.case import PREEMPTION, Case
from profsync.analysis.diagnose.rule import (
    A_USUAL_ROUND,
    Candidate,
    Proof,
    Rule,
    Words,
    has_rounds,
    serves,
)
from profsync.analysis.measure.breakdown import Excess, Key
from profsync.analysis.measure.timeline import SLOW
from profsync.analysis.read.reading import TICK_NS
from profsync.analysis.results import BATCH_WAIT, EXECUTOR, IDLE
from profsync.trace.model import Column
from profsync.vitals import Vital

_DELAYED = " {times:often}, for about {length:time}, which delayed {delayed:,} of {count:unit}"
_SEEN = [
    "no thread started or ended anything from {began:offset} to {ended:offset}",
    "{measured:if}it used no CPU meanwhile, and answered no empty call",
    "{none_open:if}calls were due and then came in a burst, but none was open, so it may have been the clients or the "
    "network that stood still",
    "that came about every {period:time}",
    "the container used up its CPU limit in {throttled_periods:,} of {periods:,} periods",
]
_WORDS = {
    "throttled": Words("the {process} was throttled" + _DELAYED, _SEEN),
    "stopped": Words("the {process} stood still" + _DELAYED, _SEEN),
}
_SHORTEST_THROTTLED = 12 * NS_PER_MS
_LONG = 1.6 * PREEMPTION  # A busy machine seldom leaves a whole process without a core for this long.
_QUOTA_PERIOD = 100 * NS_PER_MS  # Linux lets a throttled cgroup go on at the start of the next period.
_MOST_SILENCES = 300
_MISSED_ARRIVALS = 5  # Random arrivals leave a gap of this many usual ones about once in 150.
_UNLIKELY = 0.02
_BURST = 3
_WAITS = {("wait", IDLE), ("wait", EXECUTOR), ("wait", BATCH_WAIT)}


@dataclass(frozen=True)
class _Silence:
    """No thread began or ended anything. The rounds that it `caught` were `inside` some ops or spans, or in none."""

    start: int
    end: int
    caught: Sequence[int]
    inside: frozenset[Key]
    unanswered: bool  # An empty call waited through it.
    held_back: bool  # Calls came in a burst after it.

    @property
    def length(self) -> int:
        return self.end - self.start


def _find(case: Case) -> Iterator[Candidate]:
    silences = list(_silences(case))
    throttled = _throttled(case, [silence for silence in silences if silence.caught])
    if throttled:
        yield _candidate(case, throttled, "throttled", Proof.RECORDED)
    long = [each for each in silences if each.length >= _LONG and each not in throttled and _used_no_cpu(case, each)]
    caught = [silence for silence in long if silence.caught]
    caught = [silence for silence in caught if silence.unanswered or not _is_one_slow_part(case, silence, long)]
    empty = [silence for silence in long if not silence.caught]
    if 2 * case.timeline.rate * sum(silence.length for silence in empty) > case.facts.count:  # It is all bursts.
        empty = [silence for silence in empty if silence.unanswered]
    if pauses := sorted([*caught, *empty], key=lambda silence: silence.start):
        measured = any(silence.unanswered for silence in pauses)
        yield _candidate(case, pauses, "stopped", Proof.MEASURED if measured else Proof.PATTERN)


def _candidate(case: Case, pauses: Sequence[_Silence], form: str, proof: Proof) -> Candidate:
    facts, timeline = case.facts, case.timeline
    during = Cover.of(*np.array([(pause.start, pause.end) for pause in pauses]).T)
    hit = np.unique(np.array([round_ for pause in pauses for round_ in pause.caught], int))
    caught = [pause for pause in pauses if pause.caught]
    longest = max(caught or pauses, key=lambda pause: pause.length)
    length = float(np.median([pause.length for pause in caught or pauses]))
    missed = timeline.rate * sum(pause.length for pause in pauses if pause.held_back)
    held_back = min(round(missed), facts.count - len(hit))
    # A loop has one thread, so code that leaves no events, or a wait for another process, is as silent.
    untraced = facts.unit == "step" and not any(pause.inside for pause in pauses)
    counted = facts.server.throttling if facts.server else None
    return Candidate(
        form=form,
        proof=proof,
        hit=hit,
        added=timeline.during(during)[hit],
        subject="cpu_limit" if form == "throttled" else None,
        has_lookalike=proof is Proof.PATTERN and (untraced or not caught),
        during=during,
        unseen=held_back,
        hides=longest.length,
        lost=held_back * length / 2,
        figures={
            "process": "server" if serves(case) else "process",
            "times": len(pauses),
            "length": length,
            "delayed": len(hit) + held_back,
            "count": facts.count,
            "began": longest.start,
            "ended": longest.end,
            "measured": proof is Proof.MEASURED,
            "none_open": proof is Proof.PATTERN and not caught,
            "period": np.median(np.diff(during.start)) if len(during.start) > 2 else None,
            "throttled_periods": counted.throttled_periods if counted else None,
            "periods": counted.periods if counted else None,
        },
    )


def _silences(case: Case) -> Iterator[_Silence]:
    """Yield those that stretched the rounds that were open, or with none open, that held back calls."""
    timeline, ticks = case.timeline, case.facts.source.ticks
    gaps = np.flatnonzero(np.diff(ticks) * TICK_NS > _SHORTEST_THROTTLED)
    gaps = gaps[np.argsort(ticks[gaps] - ticks[gaps + 1], kind="stable")]
    starts, ends = (ticks[gaps] + 1) * TICK_NS, ticks[gaps + 1] * TICK_NS
    unanswered, answered = _empty_calls(case, starts, ends)
    opened = np.searchsorted(timeline.start, starts) - np.searchsorted(np.sort(timeline.end), starts)
    stretching = timeline.cover(timeline.slow).within(starts, ends) > 0
    held_back = (unanswered | _ends_in_a_burst(case, starts, ends)) & serves(case)
    for index in np.flatnonzero((stretching | (held_back & (opened == 0))) & ~answered)[:_MOST_SILENCES].tolist():
        start, end = int(starts[index]), int(ends[index])
        rounds = timeline.open_during(start, end).tolist()
        inside = _stretched_parts(case, rounds, start, end) if rounds else frozenset()
        if inside is not None:
            yield _Silence(start, end, rounds, inside, bool(unanswered[index]), bool(held_back[index]))


def _empty_calls(case: Case, starts: Column, ends: Column) -> tuple[Column, Column]:
    """Return masks of the silences through which an empty call waited, and of those in which one was answered."""
    calls = case.facts.readings[Vital.EMPTY_CALL]
    margin = _SHORTEST_THROTTLED / 2  # The two clocks, and a silence's edges, are no more exact.
    waiting = Cover.of(calls.at, calls.at + calls.values).within(starts, ends)
    replies = np.sort(calls.at + calls.values)
    answered = np.searchsorted(replies, ends - margin) > np.searchsorted(replies, starts + margin)
    return (waiting > np.minimum((ends - starts) / 2, PREEMPTION)) & ~answered, answered


def _ends_in_a_burst(case: Case, starts: Column, ends: Column) -> Column:
    """Whether random arrivals are unlikely ever to leave such a gap, and then to come so close together."""
    timeline = case.timeline
    last = np.searchsorted(timeline.start, ends) + _BURST - 1
    expected = timeline.rate * np.maximum(timeline.start[np.minimum(last, case.facts.count - 1)] - ends, TICK_NS)
    burst = expected ** (_BURST - 1) / math.factorial(_BURST - 1)  # The first term of the Poisson tail.
    gap = np.exp(-timeline.rate * (ends - starts))
    unlikely: Column = (case.facts.count * gap * burst < _UNLIKELY) & (burst < 0.1)
    unlikely &= (starts > timeline.start[0]) & (last < case.facts.count)
    return unlikely


def _stretched_parts(case: Case, rounds: Sequence[int], start: int, end: int) -> frozenset[Key] | None:
    """Return the ops and spans that a silence stretched by about its length, or None if it did not slow them."""
    length, inside, waits = end - start, set(), set()
    if np.mean(2 * case.timeline.extra[rounds] > length) < 0.5:
        return None
    for excess in map(case.explainer.excess, rounds[:_BURST]):
        part = _part_at(excess, start, end)
        if part in _WAITS:
            waits.add(part)
        elif length / 2 <= excess.grown[part] <= 2 * length:
            inside.add(part)
        else:
            return None
    # Before any round has ended, they can be waiting for an op that began before the window, and is not in it.
    others_op = 2 * case.facts.busy.within(np.array([start]), np.array([end]))[0] > length
    if not inside and (others_op or start < case.timeline.end.min() or waits == {("wait", BATCH_WAIT)}):
        return None
    return frozenset(inside)


def _part_at(excess: Excess, start: int, end: int) -> Key:
    breakdown = excess.breakdown
    for name, cover in breakdown.waits.items():
        if 2 * cover.within(np.array([start]), np.array([end]))[0] > end - start:
            return "wait", name
    ops = breakdown.ops[(breakdown.ops["start"] <= start) & (breakdown.ops["end"] >= end)]
    label = ops["label"][np.argmax(ops["start"])] if len(ops) else -1
    return next((key for key, own in breakdown.labels.items() if own == label), ("wait", IDLE))


def _throttled(case: Case, silences: Sequence[_Silence]) -> list[_Silence]:
    """Return those that the container's own count accounts for. A period of its quota holds one at most."""
    silences = [silence for silence in silences if silence.length <= _QUOTA_PERIOD * SLOW]
    start, end = np.array([(silence.start, silence.end) for silence in silences]).reshape(-1, 2).T
    if series := case.facts.readings[Vital.THROTTLED]:
        counted = 2 * series.rise(*series.around(start, end)) >= end - start
        return [silence for silence, is_counted in zip(silences, counted, strict=True) if is_counted]
    total = case.facts.server.throttling if case.facts.server else None
    if total and 2 * total.throttled_periods >= len(silences) and 2 * total.throttled_ms >= ms((end - start).sum()):
        return list(silences)
    return []


def _used_no_cpu(case: Case, silence: _Silence) -> bool:
    """A thread that computes, or waits for a core, is silent too. True where that was not read."""
    if not case.cores.measured:
        return True
    start, end = np.array([silence.start]), np.array([silence.end])
    ready = sum(case.facts.readings[name].rise(start, end)[0] for name in (Vital.ON_CORE, Vital.WAITING_FOR_CORE))
    return bool(2 * ready < silence.length) or case.facts.readings[Vital.ON_CORE].pace > silence.length


def _is_one_slow_part(case: Case, silence: _Silence, silences: Sequence[_Silence]) -> bool:
    """One long op on a lone busy thread is a silence too. Say so, unless something shows that the rest stood still."""
    if not silence.inside:
        return False
    part, recurs = Counter(key for other in silences for key in other.inside & silence.inside).most_common(1)[0]
    silent = {round_ for other in silences for round_ in other.caught}
    with_others_running = sum(
        place.excess.top == part and place.excess.round not in silent and 2 * place.added > silence.length
        for place in case.places
    )
    if with_others_running >= recurs:
        return True
    elsewhere = sum(part not in other.inside for other in silences if 1 / SLOW < other.length / silence.length < SLOW)
    if 2 * elsewhere >= recurs or (recurs == 1 and len(silence.inside) > 1):
        return False
    # A short part that silences keep landing in is their cause, as when it holds Python's lock.
    usual = case.explainer.excess(silence.caught[0]).usual
    by_chance = min(usual.parts.get(part, 0) / max(usual.running, 1), 1) ** recurs
    if by_chance < _UNLIKELY and (recurs > 1 or part[0] != "op"):
        return True
    had_a_free_thread = len(silence.caught) < case.timeline.most_in_flight
    return not (had_a_free_thread and case.timeline.rate * silence.length >= _MISSED_ARRIVALS)


RULE = Rule(code="paused", name="a pause", applies=has_rounds, needs=[A_USUAL_ROUND], find=_find, words=_WORDS)
