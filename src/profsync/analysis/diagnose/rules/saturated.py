"""saturated: more work arrives than the cores or the threads can do, all the time or in bursts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from profsync.analysis.columns import Cover, mostly
from profsync.analysis.diagnose.case import PREEMPTION, Case
from profsync.analysis.diagnose.rule import Candidate, Figures, Need, Proof, Rule, Words, serves
from profsync.analysis.measure.cores import FULL
from profsync.analysis.read import frameworks
from profsync.analysis.results import IDLE

_UNSEEN = "any queue before the runtime is in no trace, so clients may have waited far longer"
_WORDS = {
    "batch_threads": Words(
        "the batch threads are saturated: {some} queued for {extra:time}",
        ["the {threads} seen were busy {busy:share} of the time"],
    ),
    "op_threads": Words(
        "the pool that runs ops is saturated: with {in_flight:.0f} requests in flight for its {threads:thread}, the "
        "median one waited {wait:time} of its {latency:time}",
        ["{pool} was busy {busy:share} of the time in which a request was open", _UNSEEN],
    ),
    "cores": Words(
        "the server is saturated: {in_flight:.1f} requests at a time used {used:.1f} of its {available:g} cores",
        ["over the whole window, {waiting:.1f} of its threads waited for a core", _UNSEEN],
    ),
    "request_threads": Words(
        "the server is saturated: the {threads:request thread} seen had work {busy:share} of the time",
        ["each took its next request at once, as it would also in a load test with as many clients", _UNSEEN],
    ),
    "bursts": Words(
        "{some} queued for a thread in bursts of up to {most}, and took {took}",
        ["their own ops took the usual time, and other requests' ops ran while they waited"],
    ),
}
_FEWEST_REQUESTS = 20
_POOL_BUSY = 0.6  # While requests are open. Handing ops from thread to thread takes the rest, and shows in no event.
_ALWAYS_BUSY = 0.85  # A thread needs a moment between two requests or batches.
_INTER_OP = "tensorflow_inter_op_parallelism"


def _find(case: Case) -> Iterator[Candidate]:
    found = _batch_threads(case) or _op_threads(case) or _cores(case) or _request_threads(case) or _bursts(case)
    if found:
        yield found


def _batch_threads(case: Case) -> Candidate | None:
    timeline = case.timeline
    if not case.queues or case.queues[0].busy < _ALWAYS_BUSY:
        return None
    hit, queue = np.unique(case.facts.tasks["round"]), case.queues[0]
    return Candidate(
        form="batch_threads",
        proof=Proof.SYMPTOM,
        hit=hit,
        added=timeline.batch_wait[hit],
        share=float(np.median(timeline.batch_wait[hit] / np.maximum(timeline.latency[hit], 1))),
        subject="num_batch_threads",
        figures={"threads": queue.threads, "busy": min(queue.busy, 1)},
    )


def _op_threads(case: Case) -> Candidate | None:
    facts, timeline, usual = case.facts, case.timeline, case.explainer.usual(0)
    pools = defaultdict(list)
    for track in np.flatnonzero((facts.totals.thread_busy > 0) & facts.source.pooled).tolist():
        pools[facts.thread_of(track).partition("/")[0]].append(facts.totals.thread_busy[track])
    wait = usual.parts["wait", IDLE]
    if not pools or 2 * wait < usual.latency:
        return None
    name, threads = max(pools.items(), key=lambda pool: sum(pool[1]))
    open_time = max(Cover.of(timeline.start, timeline.end).total, 1)
    busy, in_flight = min(np.mean(threads) / open_time, 1), timeline.latency.sum() / open_time
    if busy < _POOL_BUSY:
        return None
    waited = timeline.latency - facts.running
    hit = np.flatnonzero(waited > wait / 2)
    return Candidate(
        form="op_threads",
        proof=Proof.SYMPTOM,
        hit=hit,
        added=waited[hit],
        share=wait / usual.latency,
        subject=_INTER_OP if name == "tf_Compute" else name,
        figures={
            "pool": name,
            "threads": len(threads),
            "busy": busy,
            "in_flight": in_flight,
            "wait": wait,
            "latency": usual.latency,
        },
    )


def _cores(case: Case) -> Candidate | None:
    timeline, available = case.timeline, case.cores.count
    if not case.cores.measured or not available or timeline.most_in_flight == 1:
        return None
    use = case.cores.contention(Cover.of(timeline.start[:1], timeline.end.max(keepdims=True)))
    wants_all = min(use.in_flight, use.used + use.waiting) >= FULL * available
    if use.used < FULL * available and not (wants_all and mostly(use.used, available)):
        return None
    figures = {"used": use.used, "available": available, "in_flight": use.in_flight, "waiting": use.waiting}
    return replace(_throughout(case, "cores", figures), lost=timeline.latency.sum() / 2)


def _request_threads(case: Case) -> Candidate | None:
    timeline, threads = case.timeline, case.timeline.most_in_flight
    # The requests that cross the window's edges are missing, which leaves each thread a request short.
    extent = timeline.extent - timeline.latency.mean() * (threads > 1)
    busy = min(timeline.latency.sum() / max(threads * extent, 1), 1)
    if busy < _ALWAYS_BUSY:
        return None
    found = _throughout(case, "request_threads", {"threads": threads, "busy": busy})
    setting, server = _thread_setting(case), case.facts.server
    are_all = bool(setting and server and server.number(setting) == threads)  # Or these were all the clients.
    return replace(found, subject=setting, has_lookalike=not are_all)


def _thread_setting(case: Case) -> str | None:
    facts = case.facts
    if not frameworks.is_tf_serving(facts.source.trace):
        return None
    by_rest = frameworks.serves_rest(facts.thread_of(int(np.bincount(facts.rounds["track"]).argmax())))
    return "rest_api_num_threads" if by_rest else "grpc_max_threads"


def _throughout(case: Case, form: str, figures: Figures) -> Candidate:
    """The wait is before the runtime, so the trace cannot say what it added."""
    count = case.facts.count
    return Candidate(
        form=form, proof=Proof.SYMPTOM, hit=np.arange(count), added=np.zeros(count), share=1, figures=figures
    )


def _bursts(case: Case) -> Candidate | None:
    """Requests that waited long while other requests' ops ran, with no trouble of their own."""
    queued = [
        place
        for place in case.places
        if place.excess.top == ("wait", IDLE) and place.excess.breakdown.crowded > 0.5
        if place.added > max(2 * PREEMPTION, place.excess.usual.latency)
    ]
    if len(queued) < _FEWEST_REQUESTS / 4:
        return None
    return Candidate(
        form="bursts",
        proof=Proof.SYMPTOM,
        hit=np.array([place.excess.round for place in queued]),
        added=np.array([place.added for place in queued]),
        has_lookalike=True,
        figures={"most": case.timeline.most_in_flight},
    )


RULE = Rule(
    code="saturated",
    name="too much traffic",
    applies=serves,
    needs=[Need(lambda case: case.facts.count >= _FEWEST_REQUESTS, "a longer capture")],
    find=_find,
    words=_WORDS,
)
