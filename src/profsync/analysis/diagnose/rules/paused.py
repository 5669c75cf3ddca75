"""paused: the whole process stood still, as under CPU throttling. Whatever op was running then only looks slow."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from profsync.analysis.columns import NS_PER_MS, Cover, at_least, mostly, ms
from profsync.analysis.diagnose.case import Case
from profsync.analysis.diagnose.rule import A_USUAL_ROUND, FEW, Candidate, Proof, Rule, Words, has_rounds, serves
from profsync.analysis.measure.breakdown import Excess, Key
from profsync.analysis.measure.cores import RESOLUTION, Fault
from profsync.analysis.measure.timeline import DOUBLED, SLOW
from profsync.analysis.read.frameworks import Sign
from profsync.analysis.read.reading import TICK_NS
from profsync.analysis.results import BATCH_WAIT, EXECUTOR, IDLE
from profsync.trace.model import Column
from profsync.vitals import Vital

_DELAYED = " {at_least}{times:often}, for about {length:time}, which delayed {delayed:,} of {count:unit}"
_SEEN = [
    "no thread started or ended anything from {began:offset} to {ended:offset}",
    "{measured:if}it used no CPU meanwhile, and did not respond",
    "{none_open:if}calls were due and then came in a burst, but none was open, so it may have been the clients or the "
    "network that stood still",
    "{stolen:if}the hypervisor gave that time to other machines",
    "the container used up its CPU limit in {throttled_periods:,} of {periods:,} periods",
]
_WORDS = {
    "throttled": Words("the {process} was throttled" + _DELAYED, _SEEN),
    "stopped": Words("the {process} stood still" + _DELAYED, _SEEN),
}
_LONG = 40 * NS_PER_MS  # A busy machine seldom leaves a whole process without a core for this long.
_QUOTA_PERIOD = 100 * NS_PER_MS  # Linux lets a throttled cgroup go on at the start of the next period.
_MOST_SILENCES = 300
_UNLIKELY = 0.02
_PYTHONS_STALLS = (Sign.GC, Sign.GIL_HELD, Sign.LOOP_HELD)
_WAITS = {("wait", IDLE), ("wait", EXECUTOR), ("wait", BATCH_WAIT)}


@dataclass(frozen=True)
class _Silence:
    """No thread began or ended anything. The rounds that it `caught` were `inside` some ops or spans, or in none."""

    start: int
    end: int
    caught: Sequence[int]
    inside: frozenset[Key]
    unanswered: bool  # An empty call, or the middleware's own thread, waited through it.
    held_back: bool  # Calls came in a burst after it.

    @property
    def length(self) -> int:
        return self.end - self.start


def _find(case: Case) -> Iterator[Candidate]:
    silences = list(_silences(case))
    throttled = _throttled(case, [silence for silence in silences if silence.caught])
    if throttled:
        yield _candidate(case, throttled, "throttled", Proof.RECORDED)

    silences = [silence for silence in silences if silence not in throttled and _is_unexplained(case, silence)]
    # Only the vitals tell a short one from a stall: by empty calls, or by showing that several were off a core.
    are_several = case.cores.measured and len({silence.inside for silence in silences if silence.caught}) >= FEW
    if sum(silence.unanswered for silence in silences) < FEW - 1 and not are_several:
        silences = [silence for silence in silences if silence.length >= _LONG]
    unseen_time = sum(silence.length for silence in silences if not silence.caught)
    is_all_bursts = mostly(case.timeline.rate * unseen_time, case.facts.count)
    pauses = [
        silence
        for silence in silences
        if silence.unanswered or not (_is_one_slow_part(case, silence, silences) if silence.caught else is_all_bursts)
    ]
    if len(pauses) >= FEW or any(pause.caught or pause.length >= _LONG for pause in pauses):
        # Stalls of single threads, which a pattern is weighed against, say nothing against long silences that recur.
        recurs = sum(bool(pause.caught) and pause.length >= DOUBLED * _LONG for pause in pauses) > 1
        is_proved = recurs or any(pause.unanswered for pause in pauses)
        yield _candidate(case, pauses, "stopped", Proof.MEASURED if is_proved else Proof.PATTERN)


def _candidate(case: Case, pauses: Sequence[_Silence], form: str, proof: Proof) -> Candidate:
    facts, timeline = case.facts, case.timeline
    during = Cover.of(*np.array([(pause.start, pause.end) for pause in pauses]).T)
    hit = np.unique(np.array([round_ for pause in pauses for round_ in pause.caught], int))
    caught = [pause for pause in pauses if pause.caught]
    longest = max(caught or pauses, key=lambda pause: pause.length)
    length = float(np.median([pause.length for pause in caught or pauses]))
    # Empty calls sample the window, so as large a share of the requests met a pause.
    calls = len(facts.readings[Vital.EMPTY_CALL].at)
    sampled = sum(pause.unanswered for pause in pauses) / calls if calls else 0
    missed = max(
        timeline.rate * sum(pause.length for pause in pauses if pause.held_back), sampled * facts.count - len(hit)
    )
    held_back = min(round(missed), facts.count - len(hit))
    is_slight = longest.length < _LONG and len(pauses) < FEW
    counted = facts.server.throttling if facts.server else None
    stolen = form == "stopped" and mostly(np.median(case.cores.stolen_share(during.start, during.end)), 1)
    return Candidate(
        form=form,
        proof=proof,
        hit=hit,
        added=timeline.during(during)[hit],
        subject="cpu_limit" if form == "throttled" else None,
        has_lookalike=(proof is Proof.PATTERN and not caught) or (proof is Proof.MEASURED and is_slight),
        during=during,
        unseen=held_back,
        hides=longest.length,
        lost=held_back * length / 2,
        figures={
            "process": "server" if serves(case) else "process",
            "times": len(pauses),
            "at_least": "at least " if proof is Proof.MEASURED and length < _LONG else "",
            "length": length,
            "delayed": len(hit) + held_back,
            "count": facts.count,
            "began": longest.start,
            "ended": longest.end,
            "measured": form == "stopped" and any(pause.unanswered for pause in pauses),
            "stolen": stolen,
            "none_open": proof is Proof.PATTERN and not caught,
            "period": np.median(np.diff(during.start)) if len(during.start) > 2 else None,
            "throttled_periods": counted.throttled_periods if counted else None,
            "periods": counted.periods if counted else None,
        },
    )


def _silences(case: Case) -> Iterator[_Silence]:
    """Yield those that stretched the rounds that were open, or with none open, that held back calls."""
    timeline, ticks = case.timeline, case.facts.source.ticks
    gaps = np.flatnonzero(np.diff(ticks) * TICK_NS > RESOLUTION)
    gaps = gaps[np.argsort(ticks[gaps] - ticks[gaps + 1], kind="stable")]
    starts, ends = (ticks[gaps] + 1) * TICK_NS, ticks[gaps + 1] * TICK_NS
    stretching = timeline.cover(timeline.slow).within(starts, ends) > 0
    none_open = np.searchsorted(timeline.start, starts) == np.searchsorted(np.sort(timeline.end), starts)
    burst = _ends_in_a_burst(case, starts, ends) & serves(case)

    calls, stills = case.facts.readings[Vital.EMPTY_CALL], case.facts.signs[Sign.STOOD_STILL]
    replies = calls.at + calls.values
    waiting = Cover.of(np.append(calls.at, stills["start"]), np.append(replies, stills["end"]))
    replies = np.sort(replies)
    unanswered = waiting.within(starts, ends) > RESOLUTION
    margin = RESOLUTION / 2  # The two clocks, and a silence's edges, are no more exact.
    answered = np.searchsorted(replies, ends - margin) > np.searchsorted(replies, starts + margin)

    telling = (stretching & ~answered) | (none_open & (unanswered | (burst & ~answered)))
    for index in np.flatnonzero(telling)[:_MOST_SILENCES].tolist():
        start, end = int(starts[index]), int(ends[index])
        if none_open[index] and unanswered[index]:  # Until that call was made, the server may only have been idle.
            piece = np.argmax(np.minimum(waiting.end, end) - np.maximum(waiting.start, start))
            start, end = int(max(waiting.start[piece], start)), int(min(waiting.end[piece], end))
        rounds = timeline.open_during(start, end).tolist()
        inside = _stretched_parts(case, rounds, start, end) if rounds else frozenset()
        if inside is not None:
            yield _Silence(start, end, rounds, inside, bool(unanswered[index]), bool(unanswered[index] or burst[index]))


def _ends_in_a_burst(case: Case, starts: Column, ends: Column) -> Column:
    """Whether Poisson arrivals are unlikely ever to leave such a gap, and then to bring a few so close together."""
    timeline = case.timeline
    last = np.searchsorted(timeline.start, ends) + FEW - 1
    expected = timeline.rate * np.maximum(timeline.start[np.minimum(last, case.facts.count - 1)] - ends, TICK_NS)
    burst = expected ** (FEW - 1) / math.factorial(FEW - 1)  # The first term of the Poisson tail.
    gap = np.exp(-timeline.rate * (ends - starts))
    unlikely: Column = (case.facts.count * gap * burst < _UNLIKELY) & (burst < 0.1)
    unlikely &= (starts > timeline.start[0]) & (last < case.facts.count)
    return unlikely


def _stretched_parts(case: Case, rounds: Sequence[int], start: int, end: int) -> frozenset[Key] | None:
    """Return the ops and spans that a silence stretched by about its length, or None if it did not slow them."""
    length, inside, waits = end - start, set(), set()
    for excess in map(case.explainer.excess, rounds[:FEW]):
        part = _part_at(excess, start, end)
        if part in _WAITS:
            waits.add(part)
        elif mostly(excess.grown[part], length) and mostly(length, excess.grown[part]):
            inside.add(part)
        else:
            return None
    # Before any round has ended, they can be waiting for an op that began before the window, and is not in it.
    if not inside and (start < case.timeline.end.min() or waits == {("wait", BATCH_WAIT)}):
        return None
    return frozenset(inside)


def _part_at(excess: Excess, start: int, end: int) -> Key:
    breakdown = excess.breakdown
    for name, cover in breakdown.waits.items():
        if mostly(cover.between(start, end), end - start):
            return "wait", name
    ops = breakdown.ops[(breakdown.ops["start"] <= start) & (breakdown.ops["end"] >= end)]
    label = ops["label"][np.argmax(ops["start"])] if len(ops) else -1
    return next((key for key, own in breakdown.labels.items() if own == label), ("wait", IDLE))


def _throttled(case: Case, silences: Sequence[_Silence]) -> list[_Silence]:
    """Return those that the container's own count accounts for. A period of its quota holds one at most."""
    silences = [silence for silence in silences if RESOLUTION * SLOW < silence.length <= _QUOTA_PERIOD * SLOW]
    start, end = np.array([(silence.start, silence.end) for silence in silences]).reshape(-1, 2).T
    if series := case.facts.readings[Vital.THROTTLED]:
        counted = mostly(series.rise(*series.around(start, end)), end - start)
        return [silence for silence, is_counted in zip(silences, counted, strict=True) if is_counted]
    total = case.facts.server.throttling if case.facts.server else None
    if total and mostly(total.throttled_periods, len(silences)) and mostly(total.throttled_ms, ms((end - start).sum())):
        return list(silences)
    return []


def _is_unexplained(case: Case, silence: _Silence) -> bool:
    """A thread that computes, or waits for a core, is silent too. So is a loop's one thread, in code with no events."""
    if case.facts.unit == "step" and not (silence.inside or silence.unanswered):
        return False
    held = (Cover.of_rows(case.facts.signs[sign]).between(silence.start, silence.end) for sign in _PYTHONS_STALLS)
    if mostly(sum(held), silence.length):
        return False
    if not case.cores.measured:
        return True
    when, on_core = Cover.of(np.array([silence.start]), np.array([silence.end])), case.facts.readings[Vital.ON_CORE]
    if on_core.pace < silence.length and mostly(on_core.rise(when.start, when.end)[0], silence.length):
        return False
    contention, waiting = case.cores.contention(when), case.facts.readings[Vital.WAITING_FOR_CORE]
    waited = waiting.rise(*waiting.around(when.start, when.end))[0]
    return bool(silence.length > min(waited, _QUOTA_PERIOD)) or contention.fault is Fault.NONE


def _is_one_slow_part(case: Case, silence: _Silence, silences: Sequence[_Silence]) -> bool:
    """One long op on a lone busy thread is a silence too. Say so, unless something shows that the rest stood still."""
    if not silence.inside:
        return False
    part, recurs = Counter(key for other in silences for key in other.inside & silence.inside).most_common(1)[0]
    silent = {round_ for other in silences for round_ in other.caught}
    with_others_running = sum(
        place.excess.top == part and place.excess.round not in silent and mostly(place.added, silence.length)
        for place in case.places
    )
    if with_others_running >= min(recurs, FEW - 1):
        return True
    # A part that silences land in more often than its length explains is their cause, as when it holds Python's lock.
    usual = [case.explainer.excess(other.caught[0]).usual for other in silences if other.caught]
    share = np.mean([median.parts.get(part, 0) / max(median.latency, 1) for median in usual])
    by_chance = at_least(recurs + with_others_running, len(usual) + with_others_running, np.clip(share, 0.01, 0.99))
    if by_chance < _UNLIKELY and recurs > 1:
        return True
    elsewhere = sum(part not in other.inside for other in silences if 1 / SLOW < other.length / silence.length < SLOW)
    if 2 * elsewhere >= recurs:
        return False
    had_a_free_thread = len(silence.caught) < case.timeline.most_in_flight
    return not (had_a_free_thread and case.timeline.rate * silence.length >= -math.log(_UNLIKELY))


RULE = Rule(code="paused", name="a pause", applies=has_rounds, needs=[A_USUAL_ROUND], find=_find, words=_WORDS)
