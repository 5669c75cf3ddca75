"""saturated: more work arrives than the threads can do, all the time or in bursts."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from profsync.analysis.columns import Cover
from profsync.analysis.diagnose.case import PREEMPTION, Case, Trouble, intervals_of, rounds_of, time, took
from profsync.analysis.present import wording
from profsync.analysis.results import IDLE
from profsync.units import format_count

_FEWEST_REQUESTS = 20
_MOSTLY_WAITING = 0.5  # Of the median request, for a thread.
_POOL_BUSY = 0.6  # While requests are open. Handing ops from thread to thread takes the rest, and shows in no event.
_ALWAYS_BUSY = 0.85  # The request threads, which need a moment between requests.
_FEWEST_IN_BURSTS = 5
_BACKLOG = 0.15  # Other trouble for this share of the time explains any queue.
_INTER_OP = "--tensorflow_inter_op_parallelism"


def saturated(case: Case) -> Iterator[Trouble]:
    # Threads that only wait for a batch are busy too.
    if case.unit != "request" or any(each.code in ("batch_wait", "padding", "saturated") for each in case.troubles):
        return
    spans = [span for each in case.troubles if each.firm for span in each.during]
    if Cover.of(*np.array(spans, np.int64).reshape(-1, 2).T).total > _BACKLOG * case.extent:
        return
    if case.facts.count >= _FEWEST_REQUESTS and (trouble := _pool(case) or _request_threads(case)):
        yield trouble
    else:
        yield from _bursts(case)


def _more(case: Case, threads: str) -> str:
    server = case.facts.server
    if server and server.cpu_limit and server.throttling and server.throttling.throttled_periods:
        return (
            f"add replicas, or raise the CPU limit (now {server.cpu_limit:g}): it was used up "
            f"{server.throttling.words}, so more threads would not help"
        )
    return f"add replicas, or raise {case.setting(threads)} if cores are free"


def _pool(case: Case) -> Trouble | None:
    facts = case.facts
    usual = case.explainer.usual(0)
    wait, pools = usual.parts["wait", IDLE], defaultdict(list)
    for track in np.flatnonzero((facts.totals.thread_busy > 0) & facts.source.pooled).tolist():
        pools[facts.thread_of(track).partition("/")[0]].append(facts.totals.thread_busy[track])
    if not pools or wait < max(_MOSTLY_WAITING * usual.latency, PREEMPTION / 5):
        return None
    name, threads = max(pools.items(), key=lambda pool: sum(pool[1]))
    open_time = max(Cover.of(case.start, case.end).total, 1)
    busy, in_flight = min(sum(threads) / len(threads) / open_time, 1), facts.latency.sum() / open_time
    hit = np.flatnonzero((case.charged < 0) & (facts.latency - facts.running > wait / 2))
    if busy < _POOL_BUSY or in_flight < 2 or 4 * len(hit) < facts.count:  # Or most queued behind some other trouble.
        return None
    return Trouble(
        code="saturated",
        firm=wait > PREEMPTION or in_flight > 2 * len(threads),
        subject=_INTER_OP.lstrip("-") if name == "tf_Compute" else name,
        headline=f"the pool that runs ops is saturated: with {in_flight:.0f} requests in flight for its "
        f"{format_count(len(threads), 'thread')}, the median one waited {time(wait)} of its {time(usual.latency)}",
        evidence=f"{name} was busy {wording.share(busy)} of the time in which a request was open. Any queue before the "
        "runtime is in no trace, so clients may have waited far longer",
        advice=_more(case, _INTER_OP) if name == "tf_Compute" else "add replicas, or give this one more cores",
        hit=hit.tolist(),
        extra=wait,
    )


def _request_threads(case: Case) -> Trouble | None:
    facts, threads = case.facts, case.most_in_flight
    # The requests that cross the window's edges are missing, which leaves each thread a request short.
    extent = case.extent - float(np.mean(facts.latency)) * (threads > 1)
    busy = min(float(facts.latency.sum()) / max(threads * extent, 1), 1)
    if busy < _ALWAYS_BUSY:
        return None
    all_threads = f"all {threads} request threads were" if threads > 1 else "its one request thread was"
    return Trouble(
        code="saturated",
        firm=False,
        subject="grpc_max_threads",
        headline=f"the server is saturated: {all_threads} busy {wording.share(busy)} of the time, so callers may queue "
        "far longer than the trace shows",
        evidence="each thread took its next request at once. The queue before the runtime is in no trace, and a load "
        f"test with {format_count(threads, 'client')} would look the same",
        advice="compare the clients' latency with this one; if it is higher, " + _more(case, "--grpc_max_threads"),
        hit=range(facts.count),
        extra=None,
        cost=0 if any(each.firm for each in case.troubles) else float(facts.latency.sum()),
    )


def _bursts(case: Case) -> Iterator[Trouble]:
    """Requests that waited long while other requests' ops ran, with no trouble of their own."""
    group = case.facts.group
    queued = [
        each
        for each in case.unexplained()
        if each.top == ("wait", IDLE) and each.breakdown.crowded > 0.5
        if each.added[each.top] > max(2 * PREEMPTION, each.usual.latency)
    ]
    if len(queued) < _FEWEST_IN_BURSTS:
        return
    beside = (case.overshadowed.get(each.round, each.round) for each in queued)
    others = Counter(
        int(group[other]) for other, each in zip(beside, queued, strict=True) if group[other] != group[each.round]
    )
    bigger = case.facts.groups[others.most_common(1)[0][0]].name if 2 * others.total() > len(queued) else None
    behind = f"behind the bigger {bigger}" if bigger else f"in bursts of up to {case.most_in_flight}"
    yield Trouble(
        code="saturated",
        firm=False,
        subject=bigger or _INTER_OP.lstrip("-"),
        headline=f"{case.some(rounds_of(queued))} queued for a thread {behind}, and took {took(queued)}",
        evidence="their own ops took the usual time, and other requests' ops ran while they waited",
        advice=f"serve {bigger} from replicas of its own" if bigger else _more(case, _INTER_OP),
        hit=rounds_of(queued),
        during=intervals_of(queued),
        extra=statistics.median(each.added[each.top] for each in queued),
    )
