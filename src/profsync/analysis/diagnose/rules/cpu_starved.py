"""cpu_starved: threads were ready to run and had no core, through the limit, a neighbour, or too many of their own."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from profsync.analysis.columns import mostly
from profsync.analysis.diagnose.case import PREEMPTION, Case
from profsync.analysis.diagnose.rule import FEW, VITALS, Candidate, Need, Proof, Rule, Words, has_rounds
from profsync.analysis.measure.cores import Fault
from profsync.analysis.measure.timeline import DOUBLED, SLOW
from profsync.trace.model import Column
from profsync.vitals import Vital

_WAITED = "{some} waited {extra:time} for a core"
_TOOK = ", and took {took}"
_USED = "meanwhile the server had {used:.1f} cores, and {waiting:.1f} of its threads waited for one"
_WORDS = {
    "neighbour": Words(
        _WAITED + " that other processes held" + _TOOK,
        [_USED, "the rest of the node used {others:.1f}", "{has_limit:if}the container was not throttled"],
    ),
    "limit": Words(_WAITED + " under the CPU limit" + _TOOK, [_USED, "the container was throttled then"]),
    "threads": Words(
        _WAITED + " behind the server's own threads" + _TOOK,
        [_USED, "it had {in_flight:.1f} {unit}s open at a time, so the rest are an op's threads or background work"],
    ),
    "node": Words(
        "the node's cores were contended during {some}, which took {took}",
        [
            "some thread on the node waited for a core in {pressure:share} of their time, against {usual:share}",
            "the server's own threads were not read, so its own load would look the same",
        ],
    ),
}
_FORMS = {Fault.NEIGHBOUR: "neighbour", Fault.LIMIT: "limit", Fault.THREADS: "threads"}
_OFTEN = 0.15  # Of all the rounds' time. Every machine takes a core away now and then.


def _find(case: Case) -> Iterator[Candidate]:
    if not case.cores.measured:
        yield from _by_pressure(case)
    elif found := _for_a_while(case, _stretches(case)) or _now_and_then(case):
        yield found


def _stretches(case: Case) -> Column:
    """Return a mask of the rounds around which most were slowed by waiting."""
    latency = case.timeline.latency
    during: Column = case.timeline.around(latency / np.maximum(latency - case.cores.most_starved, 1)) >= SLOW
    return during


def _for_a_while(case: Case, during: Column) -> Candidate | None:
    """Rounds waited all through the window, or in some stretches of it."""
    timeline, waited = case.timeline, case.cores.most_starved
    had_a_core = timeline.latency - waited
    # One that would have been slow anyway has another cause.
    is_all = (had_a_core < DOUBLED * timeline.median) | mostly(case.cores.more_starved, timeline.extra)
    hit = np.flatnonzero(during & (waited > 0) & is_all)
    if waited[hit].sum() <= _OFTEN * np.minimum(timeline.latency, DOUBLED * timeline.median + waited).sum():
        return None
    throughout = mostly(during.sum(), len(during))
    share = waited[hit].sum() / timeline.latency[hit].sum() if throughout else None
    return _blamed(case, hit, waited, share=share)


def _now_and_then(case: Case) -> Candidate | None:
    """A few rounds waited. Short waits count only if they recur, and neighbours caused them."""
    timeline, waited = case.timeline, case.cores.more_starved
    hit = np.flatnonzero(timeline.is_slow & mostly(waited, timeline.extra))
    if len(hit) < FEW or case.cores.contention(timeline.cover(hit)).fault is not Fault.NEIGHBOUR:
        hit = hit[waited[hit] > PREEMPTION]
    return _blamed(case, hit, waited) if len(hit) else None


def _blamed(case: Case, hit: Column, waited: Column, share: float | None = None) -> Candidate | None:
    contention, server = case.cores.contention(case.timeline.cover(hit)), case.facts.server
    if contention.fault not in _FORMS:
        return None
    form = _FORMS[contention.fault]
    return Candidate(
        form=form,
        # Any other trouble makes a server's threads wait for each other or for its limit, but it brings no neighbours.
        proof=Proof.MEASURED if contention.fault is Fault.NEIGHBOUR else Proof.SYMPTOM,
        hit=hit,
        added=waited[hit],
        share=share,
        subject="cpu_limit" if contention.fault is Fault.LIMIT else form,
        has_lookalike=len(hit) < FEW,
        figures=vars(contention) | {"has_limit": bool(server and server.cpu_limit)},
    )


def _by_pressure(case: Case) -> Iterator[Candidate]:
    """A sidecar sees only the node, where the server's own waits count like any other's."""
    timeline, pressure = case.timeline, case.facts.readings[Vital.NODE_PRESSURE]
    before, after = pressure.around(timeline.start, timeline.end)
    pressed = np.minimum(pressure.rise(before, after) / np.maximum(after - before, 1), 1)
    usual = float(np.median(pressed[~timeline.is_slow]))
    hit = np.flatnonzero(timeline.is_slow & (pressed > max(0.5, SLOW * usual)))
    if timeline.extra[hit].sum() >= _OFTEN * timeline.latency.sum():
        yield Candidate(
            form="node",
            proof=Proof.SYMPTOM,
            hit=hit,
            added=timeline.extra[hit],
            has_lookalike=True,
            figures={"pressure": np.median(pressed[hit]), "usual": usual},
        )


def _can_be_told(case: Case) -> bool:
    """A node that is always contended says nothing of one server."""
    pressure = case.facts.readings[Vital.NODE_PRESSURE]
    return case.cores.measured or (bool(pressure) and pressure.rate < 0.5)


RULE = Rule(
    code="cpu_starved",
    name="waiting for a core",
    applies=has_rounds,
    needs=[Need(_can_be_told, VITALS)],
    find=_find,
    words=_WORDS,
)
