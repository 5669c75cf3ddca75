"""outside_model: the time went before the runtime was called, after it answered, or in the user's code between ops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from profsync.analysis.columns import NS_PER_MS, mostly
from profsync.analysis.diagnose.case import Case
from profsync.analysis.diagnose.rule import FEW, Candidate, Proof, Rule, Words, has_device, has_rounds, serves
from profsync.analysis.measure.cores import FULL
from profsync.analysis.measure.places import Place, by_place
from profsync.analysis.measure.timeline import DOUBLED
from profsync.analysis.read import frameworks
from profsync.analysis.read.frameworks.kernels import host_purpose
from profsync.analysis.read.frameworks.middleware import is_queue
from profsync.analysis.results import IDLE, OUTSIDE, SPAN_WAIT
from profsync.trace.model import Column

_ADDED = " added {extra:time} to {some}, which took {took}"
_SEEN = [
    "{usual:if}that usually takes {usual:time}",
    "the ops did not grow with it",
    "{blocked:if}it used little CPU meanwhile, so it was waiting for something",
    "{on_loop:if}all requests share one thread, as on an event loop, so the others waited too",
    "{took_turns:if}they came in bursts, and waited while each other's ops ran, as behind a lock",
    "{shared_gil:if}other requests ran meanwhile, and taking turns at the GIL would look the same",
]
_AROUND = ["that time is before the runtime is called, or after it has answered"]
_WORDS = {
    "rest_body": Words("parsing the REST body, outside the model," + _ADDED, _SEEN),
    "rest_reply": Words("writing the REST reply, outside the model," + _ADDED, _SEEN),
    "span": Words("span {subject:op}, outside the model," + _ADDED, _SEEN),
    "no_ops": Words("span {subject:op}" + _ADDED, ["no op is known to be theirs, so the model may run in it"]),
    "unmarked": Words("time outside the model" + _ADDED, _SEEN),
    "between_ops": Words("code that runs between ops, and leaves no events," + _ADDED, _SEEN),
    "always": Words(
        "{some} spent {extra:time} of {median:time} outside the model", [*_AROUND, "most is in span {subject:op}"]
    ),
    "counted": Words(
        "requests of {subject} spent {lost:time} of {whole:time} outside the model",
        ["the server's request_latency is that much above its runtime_latency, which no trace shows"],
    ),
}
_BETWEEN_OPS = 0.4  # Of a Python server's stalls.
_LEAST = 5 * NS_PER_MS  # Less is a thread's waking, or its turn at Python's lock.


def _find(case: Case) -> Iterator[Candidate]:
    facts = case.facts
    outside = facts.latency - (facts.rounds["left"] - facts.rounds["entered"])
    yield from _rest(case, outside)
    for places in by_place(facts, case.places):
        if places[0].kind == "wait" and not _is_rest(case, places[0].excess.round):
            yield from _in_a_few(case, places)
    always = list(_always(case, outside))
    yield from always or _counted(case)


def _is_rest(case: Case, round_: int) -> bool:
    return frameworks.serves_rest(case.facts.thread_of(case.facts.rounds["track"][round_]))


def _rest(case: Case, outside: Column) -> Iterator[Candidate]:
    """TF Serving's own JSON. A batch's timeout can hide it in the latency, so this looks at every request."""
    rounds, timeline = case.facts.rounds, case.timeline
    usual = timeline.usual(outside)
    added = outside - usual
    long = np.flatnonzero(added > np.maximum(_LEAST, (timeline.median - timeline.usual(timeline.batch_wait)) / 2))
    hit = np.array([round_ for round_ in long.tolist() if _is_rest(case, round_)], int)
    if len(hit):
        before = (rounds["entered"] - rounds["start"])[hit].sum() > (rounds["end"] - rounds["left"])[hit].sum()
        yield Candidate(
            form="rest_body" if before else "rest_reply",
            proof=Proof.PLACE,
            hit=hit,
            added=added[hit],
            chance=float(np.median(usual[hit] / timeline.median[hit])),
            figures={"usual": np.median(usual[hit])},
        )


def _in_a_few(case: Case, places: Sequence[Place]) -> Iterator[Candidate]:
    facts, name, usual_round = case.facts, places[0].name, places[0].excess.usual
    span = name.removeprefix(SPAN_WAIT) if name.startswith(SPAN_WAIT) else None
    if span and is_queue(span):
        return
    if span and not (facts.unit == "step" and host_purpose(span)):  # Input and collectives have their own rules.
        form = "no_ops" if facts.source.has_middleware and not usual_round.running else "span"
    elif name == OUTSIDE:
        form = "unmarked"
    elif name == IDLE and facts.source.unlinked and not has_device(case):  # Elsewhere, that is a wait for a thread.
        form = "between_ops"
    else:
        return
    hit, added = np.array([place.excess.round for place in places]), np.array([place.added for place in places])
    blocked = case.cores.were_blocked(hit, added)
    on_loop = len(np.unique(facts.rounds["track"])) == 1 and case.timeline.most_in_flight > 1
    beside, usually_beside = np.median(case.timeline.beside[hit]), np.median(case.timeline.usual_beside[hit])
    took_turns = blocked and beside >= max(FULL, DOUBLED * usually_beside)
    # Python runs one request at a time, so those that overlap stretch each other's code between the ops.
    others_ran = beside * usual_round.latency / max(usual_round.running, 1)
    is_modest = np.median(added) < FEW * usual_round.latency
    shared_gil = facts.source.has_middleware and mostly(others_ran, 1) and is_modest
    chance = places[0].chance(usual_round.latency)
    # In a server, any wait for the GIL lands between ops, where the middleware names it by the function that waited.
    if serves(case) and (form == "between_ops" or (facts.source.has_middleware and not places[0].usual)):
        chance = max(chance, _BETWEEN_OPS)
    yield Candidate(
        form=form,
        proof=Proof.PLACE,
        hit=hit,
        added=added,
        subject=span,
        chance=chance,
        has_lookalike=bool(shared_gil or (form == "no_ops" and is_modest)),  # As is the wait for an earlier batch.
        figures={
            "shared_gil": shared_gil,
            "usual": places[0].usual,
            "blocked": blocked,
            "on_loop": on_loop,
            "took_turns": took_turns,
        },
    )


def _always(case: Case, outside: Column) -> Iterator[Candidate]:
    """No request stands out, but most of each is around the model's call."""
    facts = case.facts
    for number, group in enumerate(facts.groups):
        # The fastest quarter, since waiting for a core or for Python's lock is not work.
        least, latency = (np.percentile(column[group.members], 25) for column in (outside, facts.latency))
        if least < max(_LEAST, latency / 2):
            continue
        parts = case.explainer.usual(number).parts
        spans = {name: time for (_, name), time in parts.items() if name.startswith(SPAN_WAIT) and 2 * time > least}
        hit = group.members[2 * outside[group.members] > least]
        if any(is_queue(name.removeprefix(SPAN_WAIT)) for name in spans):
            continue
        yield Candidate(
            form="always",
            proof=Proof.SYMPTOM if facts.source.has_middleware else Proof.RECORDED,  # Python's stalls are there too.
            hit=hit,
            added=outside[hit],
            share=least / latency,
            subject=max(spans, key=spans.__getitem__).removeprefix(SPAN_WAIT) if spans else None,
        )


def _counted(case: Case) -> Iterator[Candidate]:
    """What a gRPC call spends outside the runtime shows only on the metrics page. REST's is in the trace."""
    for model in case.facts.metrics.models if case.facts.metrics else ():
        calls, lost = model.request.count, (model.request.ms - model.runtime.ms) * NS_PER_MS
        sure = lost - (model.request.error_ms + model.runtime.error_ms) * NS_PER_MS
        whole = model.request.ms * NS_PER_MS
        if calls and model.runtime.count and sure > max(whole / 2, calls * _LEAST):
            yield Candidate(
                form="counted",
                proof=Proof.MEASURED,
                share=sure / whole,
                subject=model.name,
                figures={"lost": lost / calls, "whole": whole / calls, "by_rest": model.rest_requests > 0},
                unseen=calls,
                lost=lost,
            )


RULE = Rule(code="outside_model", name="code around the model", applies=has_rounds, find=_find, words=_WORDS)
