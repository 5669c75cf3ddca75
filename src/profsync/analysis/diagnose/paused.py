"""paused: the whole process stood still, as under CPU throttling. Whatever op was running then only looks slow."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from profsync.analysis.columns import NS_PER_MS, ms
from profsync.analysis.diagnose.case import PREEMPTION, Case, Trouble, time
from profsync.analysis.measure.breakdown import Excess, Key
from profsync.analysis.read.reading import TICK_NS
from profsync.analysis.results import BATCH_WAIT, EXECUTOR, IDLE
from profsync.trace.model import Column
from profsync.units import format_count

_SHORTEST = 12 * NS_PER_MS
_LONG = 1.6 * PREEMPTION  # A busy machine seldom leaves a whole process without a core for this long.
_MOST_SILENCES = 300
_EXPLAINS = 0.6  # Of a part's extra time. If the silence is less, the part was slow anyway.
_MISSED_ARRIVALS = 5  # Chance alone leaves a gap of this many usual ones about once in 150.
# Random arrivals make some gap with a burst after it this surprising, beyond the log of their number, in 1 trace in 12.
_SURPRISING = 6
_HOLE, _FEWEST_CALLS = 5, 30
_UNLIKELY = 0.02
_ALIKE = 1.35  # Pauses with one cause last about as long as each other.
_QUOTA_PERIOD = 100 * NS_PER_MS  # Linux lets a throttled cgroup go on at the start of the next period.
_FEWEST_ON_THE_BEAT = 5
_POOLS = ("--tensorflow_intra_op_parallelism", "--tensorflow_inter_op_parallelism")
_PASSIVE = {("wait", IDLE), ("wait", EXECUTOR), ("wait", BATCH_WAIT)}


@dataclass(frozen=True)
class _Silence:
    """No thread began or ended anything. The rounds that it `caught` were `inside` some ops or spans, or in none."""

    start: int
    end: int
    caught: Sequence[int] = ()
    inside: frozenset[Key] = frozenset()
    burst: int = 0  # The arrivals that it held back.
    idle: float = 0  # How much of it the server can have been merely waiting for a request.
    surprise: float = 0  # Minus the logarithm of the chance of such a gap, and then such a burst.

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def least(self) -> float:
        return max(self.length - self.idle, self.length / 2)


def paused(case: Case) -> Iterator[Trouble]:
    silences = [each for each in _silences(case) if not case.is_accounted_for(each.start, each.end)]
    caught = [each for each in silences if each.caught]
    empty = [each for each in silences if each.burst and not each.caught]
    caught = [each for each in caught if not _is_one_slow_part(case, each, caught, empty)]
    on_the_beat = _is_on_the_beat(caught)
    if not (on_the_beat or _is_throttling(case, caught)):
        caught = [each for each in caught if each.length >= _LONG]
    sure = [each for each in empty if each.surprise >= math.log(case.facts.count) + _SURPRISING]
    empty = [each for each in empty if each in sure or _alike(each, caught) or (_alike(each, sure) and sure[1:])]
    alone = len(empty) == 1 and empty[0].surprise < math.log(case.facts.count) + 2 * _SURPRISING
    pauses = sorted([*caught, *empty], key=lambda each: each.start)
    held_back = sum(each.burst for each in pauses)
    if not pauses or (not caught and (alone or 2 * held_back > case.facts.count)):  # Or it is all bursts.
        return

    length = statistics.median(each.length for each in caught or empty)
    longest = max(caught or empty, key=lambda each: each.length)
    hit = sorted({round_ for each in caught for round_ in each.caught})
    evidence = f"no thread started or ended anything from {ms(longest.start):,.0f} to {ms(longest.end):,.0f} ms, "
    evidence += f"with {format_count(len(longest.caught), case.unit)} open" if caught else "though calls were due"
    if caught and empty:
        evidence += f"; it was as silent {format_count(len(empty), 'more time')} with none open, though calls were due"
    if not caught:
        evidence += "; none was open, so it may have been the clients or the network that stood still"
    if on_the_beat:
        evidence += f"; the pauses end on the {time(_QUOTA_PERIOD)} beat of a CPU limit"
    elif len(pauses) > 2:
        evidence += f"; about every {time(float(np.median(np.diff([each.start for each in pauses]))))}"
    throttled = _is_throttling(case, pauses)
    counted, advice = _cpu_limit(case, throttled)
    # A loop has one thread, so code that leaves no events, or a wait for another process, is as silent.
    untraced = case.unit == "step" and not on_the_beat and not any(each.inside for each in caught)
    often = "once" if len(pauses) == 1 else f"{len(pauses)} times"
    how = "was throttled" if throttled else "stood still"
    yield Trouble(
        code="paused",
        firm=throttled or (bool(caught) and (len(pauses) > 1 or length > 4 * PREEMPTION) and not untraced),
        subject="cpu_limit" if throttled else None,
        headline=f"the {'server' if case.unit == 'request' else 'process'} {how} {often}, for about "
        f"{time(length)}, which delayed {len(hit) + held_back:,} of {format_count(case.facts.count, case.unit)}",
        evidence=evidence + counted,
        advice=advice,
        hit=hit,
        during=[(each.start, each.end) for each in pauses],
        extra=length if caught else None,
        cost=len(hit) * length + held_back * length / 2,
        takes_cores=False,
        unseen=held_back,
        hides=max(each.length for each in pauses),
    )


def _is_throttling(case: Case, pauses: Sequence[_Silence]) -> bool:
    """Whether the container's own count accounts for them. It covers most of the window, and a period holds one."""
    counted = case.facts.server.throttling if case.facts.server else None
    if not (counted and pauses) or 2 * counted.throttled_periods < len(pauses):
        return False
    lengths = [each.length for each in pauses]
    return statistics.median(lengths) <= _ALIKE * _QUOTA_PERIOD and 2 * counted.throttled_ms * NS_PER_MS >= sum(lengths)


def _cpu_limit(case: Case, throttled: bool) -> tuple[str, str]:
    """Return what the container's count adds to the evidence, and the advice."""
    server, pools = case.facts.server, " and ".join(map(case.setting, _POOLS))
    if not (server and server.cpu_limit and server.throttling):
        look = "look for CPU throttling (nr_throttled in the server's cpu.stat)"
        fewer = f"set {pools} near it" if case.is_tensorflow else "use no more threads than it has cores"
        return "", f"{look}, and raise the limit, or {fewer}; else look for swapping"
    counted = f"; the container used up its CPU limit {server.throttling.words}"
    if throttled:
        return (
            counted,
            f"raise the CPU limit (now {server.cpu_limit:g}), or set {pools} to {math.ceil(server.cpu_limit)}",
        )
    return f"{counted}, which does not account for them", "look for swapping, a stopped process, or a starved node"


def _silences(case: Case) -> Iterator[_Silence]:
    ticks = case.facts.source.ticks
    gaps = np.flatnonzero(np.diff(ticks) * TICK_NS > _SHORTEST)
    gaps = gaps[np.argsort(ticks[gaps] - ticks[gaps + 1], kind="stable")]
    starts, ends = (ticks[gaps] + 1) * TICK_NS, ticks[gaps + 1] * TICK_NS
    opened = np.searchsorted(case.start, starts) - np.searchsorted(np.sort(case.end), starts)
    missed = case.rate * (ends - starts)
    # Some clients always send several requests at once, so only what is beyond the usual burst counts.
    usual = case.start[1:][np.diff(case.start) * case.rate > 1]
    bunched = _bunching(case, ends) - (np.median(_bunching(case, usual)) - 1 if len(usual) else 0)
    surprise = missed + np.minimum(bunched, missed)
    unlikely = (missed >= 3) & (bunched >= 2) & (surprise >= math.log(case.facts.count) + 2) & (ends - starts >= _LONG)
    burst = np.where(unlikely & (starts > case.start[0]), missed, 0)
    if case.most_in_flight == 1 and case.facts.count > _FEWEST_CALLS:
        # One caller that waits for each answer makes no burst. It leaves a hole, far wider than nine gaps in ten.
        wider = (ends - starts) / max(np.percentile(np.diff(case.start), 90), 1)
        holes = (wider > _HOLE) & (ends - starts > 4 * PREEMPTION) & (starts > case.start[0]) & (burst == 0)
        if holes.sum() > 1 and 3 * (ends - starts)[holes].sum() < case.extent:
            burst[holes], surprise[holes] = 1, math.log(case.facts.count) + _SURPRISING
    slow = {each.round: each for each in case.unexplained()}
    for index in np.flatnonzero((opened > 0) | (burst > 0))[:_MOST_SILENCES].tolist():
        start, end = int(starts[index]), int(ends[index])
        rounds = case.open_during(start, end).tolist()
        if not rounds:
            yield _Silence(start, end, burst=int(burst[index]), idle=2 / case.rate, surprise=surprise[index])
        elif any(each in slow for each in rounds) and (2 * case.extra[rounds] > end - start).mean() >= 0.5:
            parts = [(excess, _part_at(excess, start, end)) for excess in map(case.explainer.excess, rounds[:20])]
            inside = frozenset(key for _, key in parts if key not in _PASSIVE)
            stretched = (
                _EXPLAINS * excess.grown[key] <= end - start <= 2 * excess.grown[key]
                for excess, key in parts
                if key in inside
            )
            busy = case.facts.busy.within(starts[[index]], ends[[index]])[0]
            # Before any round has ended, they can be waiting for an op that began before the window, and is not in it.
            others_op = not inside and (2 * busy > end - start or start < case.end.min())
            if all(stretched) and not others_op and any(key != ("wait", BATCH_WAIT) for _, key in parts):
                yield _Silence(start, end, rounds, inside, int(burst[index]))


def _bunching(case: Case, times: Column) -> Column:
    """Return minus the logarithm of the chance that random arrivals come as close together as the next few did."""
    first = np.minimum(np.searchsorted(case.start, times), case.facts.count - 1)
    most = np.zeros(len(times))
    for more in range(1, 6):
        apart = case.start[np.minimum(first + more, case.facts.count - 1)] - times
        expected = np.maximum(case.rate * np.maximum(apart, TICK_NS), 1e-9)
        chance = more * np.log(expected) - math.lgamma(more + 1)  # The first term of the Poisson tail, bar a factor.
        most = np.maximum(most, np.where(first + more < case.facts.count, -chance, 0))
    return most


def _part_at(excess: Excess, start: int, end: int) -> Key:
    breakdown = excess.breakdown
    for name, cover in breakdown.waits.items():
        if 2 * cover.within(np.array([start]), np.array([end]))[0] > end - start:
            return "wait", name
    ops = breakdown.ops[(breakdown.ops["start"] <= start) & (breakdown.ops["end"] >= end)]
    label = ops["label"][np.argmax(ops["start"])] if len(ops) else -1
    return next((key for key, each in breakdown.labels.items() if each == label), ("wait", IDLE))


def _is_one_slow_part(case: Case, silence: _Silence, caught: Sequence[_Silence], empty: Sequence[_Silence]) -> bool:
    """One long op on a lone busy thread is a silence too. Say so, unless something shows that the rest stood still."""
    if not silence.inside:
        return False
    long = (each for each in caught if 3 * each.length > silence.length)
    key, recurs = Counter(key for each in long for key in each.inside & silence.inside).most_common(1)[0]
    silent = {round_ for each in caught for round_ in each.caught}
    heard = [each for each in case.unexplained() if each.top == key and each.round not in silent]
    if sum(2 * each.added[key] > silence.length for each in heard) >= recurs:  # It is as slow while others run.
        return True
    elsewhere = sum(key not in each.inside for each in _alike(silence, [*caught, *empty]))
    if 2 * elsewhere >= recurs or (recurs == 1 and len(silence.inside) > 1):
        return False
    # A short part that pauses keep landing in is their cause, as when it holds Python's lock.
    usual = case.explainer.usual(int(case.facts.group[silence.caught[0]]))
    if min(usual.parts.get(key, 0) / max(usual.running, 1), 1) ** recurs < _UNLIKELY and (recurs > 1 or key[0] != "op"):
        return True
    return len(silence.caught) >= case.most_in_flight or case.rate * silence.length < _MISSED_ARRIVALS


def _alike(silence: _Silence, others: Sequence[_Silence]) -> list[_Silence]:
    return [each for each in others if each.least <= _ALIKE * silence.length and silence.least <= _ALIKE * each.length]


def _is_on_the_beat(silences: Sequence[_Silence]) -> bool:
    """Whether their ends, seen as angles on a clock that goes round once a period, nearly all point one way."""
    angles = np.array([each.end for each in silences]) % _QUOTA_PERIOD / _QUOTA_PERIOD * math.tau
    return len(angles) >= _FEWEST_ON_THE_BEAT and abs(np.exp(1j * angles).mean()) > 0.9
