"""slow_op and outside_model: one part of a round took far longer than usual, and the rest did not."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from profsync.analysis.columns import NS_PER_MS, Cover, at_least
from profsync.analysis.diagnose.case import (
    CLEAR_OF_NOISE,
    PREEMPTION,
    Case,
    Trouble,
    intervals_of,
    rounds_of,
    time,
    took,
)
from profsync.analysis.measure import scopes
from profsync.analysis.measure.breakdown import Excess, Key
from profsync.analysis.present import wording
from profsync.analysis.read import frameworks
from profsync.analysis.read.frameworks.kernels import host_purpose
from profsync.analysis.read.reading import TICK_NS
from profsync.analysis.results import OUTSIDE, SPAN_WAIT, Confidence, Part

_MOST_OF_IT = 0.5  # Of a round's extra time.
_ONE_OP = 0.7  # Of its layer's extra time. With less, the layer is named.
_LEAST_CHANCE = 0.15  # Even a short op is where a thread often loses its core, if it wakes other threads.
_BEYOND_CHANCE = 0.001
_OFTEN = 5
_LEAST_STALL = 5 * NS_PER_MS
_PARSING = "send tensors by gRPC in place of JSON, or images as encoded bytes, and cap the size of a body"


def slow_part(case: Case) -> Iterator[Trouble]:
    stalled: defaultdict[tuple[int, Key], list[tuple[Excess, dict[Key, float]]]] = defaultdict(list)
    paths: dict[str, scopes.Path] = {}
    for excess in case.suspects():
        group = int(case.facts.group[excess.round])
        if excess.top[0] == "op":
            if excess.top[1] not in paths:
                paths |= scopes.layers([key[1] for key in excess.grown if key[0] == "op"])
            layer = paths[excess.top[1]][0]
            place: Key = ("op", layer)
            parts = {
                key: t for key, t in excess.grown.items() if key[0] == "op" and paths.get(key[1], [""])[0] == layer
            }
        elif case.unit == "step" and host_purpose(excess.top[1].removeprefix(SPAN_WAIT)):
            continue  # Waits for input and for other ranks have their own rules.
        elif excess.top[1] == OUTSIDE or excess.top[1].startswith(SPAN_WAIT):
            place, parts = excess.top, {excess.top: excess.added[excess.top]}
        else:
            continue
        if sum(parts.values()) >= _MOST_OF_IT * excess.extra:
            stalled[group, place].append((excess, parts))
    for (_, place), found in sorted(stalled.items(), key=lambda item: -sum(each.extra for each, _ in item[1])):
        left = [(excess, parts) for excess, parts in found if case.charged[excess.round] < 0]
        if left and (trouble := _judge(case, place, left)):
            yield trouble


def _judge(case: Case, place: Key, found: Sequence[tuple[Excess, dict[Key, float]]]) -> Trouble | None:
    """`found` has the rounds that stalled in one layer or wait, the slowest first, and what each part there added."""
    usual = found[0][0].usual
    largest = statistics.median(each.extra for each, _ in found[:3])
    noise = case.noise([each for each, _ in found])
    clear = largest >= CLEAR_OF_NOISE * noise  # If not, only its recurring in one place can tell.
    bar = max(noise * (CLEAR_OF_NOISE if clear else 1), largest / 10, _LEAST_STALL, usual.latency / 2)
    if largest > 2 * bar:  # Its smaller stalls are the machine's.
        bar = max(bar, min(largest / 4, PREEMPTION))
    hits = [each for each, _ in found if each.extra >= bar]
    if not hits:
        return None
    added = [parts for _, parts in found[: len(hits)]]
    key = max(added[0], key=lambda key: sum(parts.get(key, 0) for parts in added))
    is_one = sum(parts.get(key, 0) for parts in added) >= _ONE_OP * sum(sum(parts.values()) for parts in added)
    keys = [key] if is_one else list(added[0])
    extra = statistics.median(
        min(sum(parts.get(key, 0) for key in keys), each.more_running if key[0] == "op" else np.inf)
        for each, parts in zip(hits, added, strict=True)
    )
    usual_time = sum(usual.parts.get(key, 0) for key in keys)
    heard = any(_others_ran(case, each, key) for each in hits)
    confidence = _confidence(case, hits, key, usual_time, extra, heard) if clear or extra >= PREEMPTION else None
    if not confidence:
        return None

    name = key[1] if is_one else place[1]
    what = wording.phrase(Part(*key, 0)) if is_one else f"layer {wording.shorten(name)}"
    evidence = f"it took {time(usual_time + extra)} against a usual {time(usual_time)}, and the rest was as usual"
    if not heard and confidence == "low":
        evidence += "; nothing else ran meanwhile, so a pause of the whole process would look the same"
    return Trouble(
        code="slow_op" if key[0] == "op" else "outside_model",
        firm=confidence == "high",
        subject=None if name == OUTSIDE else name.removeprefix(SPAN_WAIT),
        headline=f"{_doing(case, hits[0], what)} added {time(extra)} to {case.some(rounds_of(hits))}, which took "
        f"{took(hits)}",
        evidence=evidence,
        advice=_advice(case, hits[0], key),
        hit=rounds_of(hits),
        during=intervals_of(hits),
        extra=extra,
    )


def _confidence(
    case: Case, hits: Sequence[Excess], key: Key, usual_time: float, extra: float, heard: bool
) -> Confidence | None:
    """Tell a slow part from the stalls that a busy machine scatters over all parts, each in proportion to its time."""
    usual, smallest = hits[0].usual, min(each.own for each in hits)
    share = usual_time / max(usual.running if key[0] == "op" else usual.latency, 1)
    stalls = sum(each.own >= smallest for each in case.suspects())
    by_chance = at_least(len(hits), stalls, min(max(share, _LEAST_CHANCE), 0.99))
    if by_chance < _BEYOND_CHANCE:
        return "high"

    during = Cover.of(*np.array(intervals_of(hits)).T)  # One stall catches all the rounds that are open.
    episodes = max(len(during.start), during.total // max(each.end - each.start for each in hits))
    least = max(PREEMPTION, CLEAR_OF_NOISE * case.noise(hits, min(episodes, 3)), usual.latency * (1 + (not hits[1:])))
    could_be_load = False
    if share > _MOST_OF_IT:  # Whatever slows the machine lands in a part that is most of the model.
        slowdown = statistics.median(case.slowdown(each.round) for each in hits[:5])
        least = max(least, CLEAR_OF_NOISE * usual_time * (slowdown - 1), CLEAR_OF_NOISE * PREEMPTION * (episodes < 3))
        could_be_load = extra < CLEAR_OF_NOISE * usual_time * slowdown
    if extra < least:
        return "low" if by_chance < 10 * _BEYOND_CHANCE and extra >= 2 * PREEMPTION else None
    recurs = episodes > 1 or (key == ("wait", OUTSIDE) and _is_rest(case, hits[0].round))  # Any op can stall once.
    often = episodes >= _OFTEN or (recurs and heard and extra * episodes >= 4 * PREEMPTION)
    # A hunt's window has one slow request. No machine that is otherwise calm leaves one thread waiting for this long.
    stark = heard and share <= _MOST_OF_IT and extra >= CLEAR_OF_NOISE * max(PREEMPTION, 3 * case.noise(hits, 1))
    return "high" if stark or (often and not could_be_load) else "low"


def _others_ran(case: Case, excess: Excess, key: Key) -> bool:
    """Whether the process was alive through the part's longest stretch."""
    cover, ticks = excess.breakdown.stretches(key), case.facts.source.ticks
    if not cover.total:
        return False
    longest = np.argmax(cover.end - cover.start)
    first, last = np.searchsorted(ticks, (cover.start[longest] // TICK_NS, cover.end[longest] // TICK_NS))
    return bool(np.diff(ticks[first : last + 1]).max(initial=0) * TICK_NS < 0.7 * cover.total)


def _is_rest(case: Case, round_: int) -> bool:
    return frameworks.serves_rest(case.facts.thread_of(case.facts.rounds["track"][round_]))


def _doing(case: Case, excess: Excess, what: str) -> str:
    if excess.top == ("wait", OUTSIDE) and _is_rest(case, excess.round):
        rounds, each = case.facts.rounds, excess.round
        before = rounds["entered"][each] - excess.start > excess.end - rounds["left"][each]
        return f"{'parsing the REST body' if before else 'writing the REST reply'}, outside the model,"
    return f"{what}, outside the model," if what.startswith("span ") and case.unit == "request" else what


def _advice(case: Case, excess: Excess, key: Key) -> str:
    if key[0] == "wait":
        if key[1] != OUTSIDE:
            return "look at the code inside that span: the model is not what is slow"
        marks = "mark the code around the model's call with profsync.annotate.span, to see which part it is"
        return _PARSING if _is_rest(case, excess.round) else marks
    labels = excess.breakdown.labels
    if key in labels and frameworks.runs_python(case.facts.source.labels[labels[key]]):
        return "it runs Python: look at what that code waits for, such as another service, and give it a deadline"
    return (
        "look at what it waits for, or is given, in those requests: --host-tracer-level 3 records its shapes. "
        "Check a fix with --against"
    )


def always_outside_model(case: Case) -> Iterator[Trouble]:
    """Most of every request is around the model's call. No request stands out, so no other rule sees it."""
    facts = case.facts
    outside = facts.latency - (facts.rounds["left"] - facts.rounds["entered"])
    for number, group in enumerate(facts.groups):
        usual = float(np.median(outside[group.members]))
        # The fastest quarter too, since waiting for a core or for Python's lock is not work.
        least = max(2 * _LEAST_STALL, _MOST_OF_IT * np.percentile(facts.latency[group.members], 25))
        if np.percentile(outside[group.members], 25) < least:
            continue
        middle = case.explainer.excess(case.explainer.usual(number).round)
        waits = {key: t for key, t in middle.usual.parts.items() if key[1] == OUTSIDE or key[1].startswith(SPAN_WAIT)}
        key = max(waits, key=waits.__getitem__, default=("wait", OUTSIDE))
        where = f", mostly in {wording.phrase(Part(*key, 0))}" if key[1] != OUTSIDE else ""
        where = ", on REST's JSON" if _is_rest(case, middle.round) else where
        hit = group.members[2 * outside[group.members] > usual].tolist()
        yield Trouble(
            code="outside_model",
            firm=True,
            subject=None if key[1] == OUTSIDE else key[1].removeprefix(SPAN_WAIT),
            headline=f"{case.some(hit)} spent {time(usual)} of {time(middle.usual.latency)} outside the model{where}",
            evidence="that time is before the runtime is called, or after it has answered",
            advice=_advice(case, middle, key),
            hit=hit,
            extra=usual,
        )
    if not any(trouble.code == "outside_model" for trouble in case.troubles):
        yield from _outside_by_metrics(case)


def _outside_by_metrics(case: Case) -> Iterator[Trouble]:
    for model in case.facts.metrics.models if case.facts.metrics else ():
        calls, lost_ms = model.request.count, model.request.ms - model.runtime.ms
        sure_ms = lost_ms - model.request.error_ms - model.runtime.error_ms
        if calls and model.runtime.count and sure_ms > max(model.request.ms / 2, calls * _LEAST_STALL / NS_PER_MS):
            yield Trouble(
                code="outside_model",
                firm=True,
                subject=model.name,
                headline=f"requests of {model.name} spent {wording.time(lost_ms / calls)} of "
                f"{wording.time(model.request.ms / calls)} outside the model",
                evidence="the server's request_latency is that much above its runtime_latency, which no trace shows",
                advice=_PARSING if model.rest_requests else "send smaller tensors, or images as encoded bytes",
                hit=(),
                unseen=calls,
                extra=lost_ms / calls * NS_PER_MS,
                cost=lost_ms * NS_PER_MS,
            )
