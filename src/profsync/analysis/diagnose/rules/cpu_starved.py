"""cpu_starved: threads were ready to run and had no core, through the limit, a neighbour, or too many of their own."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from profsync.analysis.diagnose.case import PREEMPTION, Case
from profsync.analysis.diagnose.rule import (
    VITALS,
    Candidate,
    Need,
    Proof,
    Rule,
    Words,
    has_rounds,
)
from profsync.analysis.measure.cores import FULL, Fault
from profsync.analysis.measure.timeline import SLOW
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
        [_USED, "each open {unit} kept {threads_each:.0f} threads ready to run"],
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
_OFTEN = 0.1  # Of all the rounds' time. Every machine takes a core away now and then.
_SOME_OTHERS = 0.5  # Cores. With less, the scheduler only put two of the server's threads on one core.


def _find(case: Case) -> Iterator[Candidate]:
    timeline, cores = case.timeline, case.cores
    if not cores.measured:
        yield from _by_pressure(case)
        return
    part = cores.starved / np.maximum(timeline.latency, 1)
    share = float(np.median(part))
    # One that would have been slow anyway has another cause.
    otherwise_usual = cores.own_extra < timeline.median
    yield from _blamed(case, np.flatnonzero((2 * part >= share) & otherwise_usual), cores.starved, share)

    hit = timeline.is_slow & otherwise_usual & (2 * cores.more_starved > timeline.extra)
    cpus = case.facts.server.cpus if case.facts.server else None
    hit &= cores.used < FULL * (cpus or np.inf)
    waited = cores.more_starved[hit]
    if waited.sum() >= _OFTEN * timeline.latency.sum() or waited.max(initial=0) > PREEMPTION:
        yield from _blamed(case, np.flatnonzero(hit), cores.more_starved, None)


def _blamed(case: Case, hit: Column, waited: Column, share: float | None) -> Iterator[Candidate]:
    if not waited[hit].any():
        return
    contention = case.cores.contention(hit)
    no_one_else = contention.others is not None and contention.others < _SOME_OTHERS
    if contention.fault is Fault.LOAD or (contention.fault is Fault.NEIGHBOUR and no_one_else):
        return
    server = case.facts.server
    yield Candidate(
        form=_FORMS[contention.fault],
        # Throttling that stops the whole server is a pause.
        proof=Proof.SYMPTOM if contention.fault is Fault.LIMIT else Proof.MEASURED,
        hit=hit,
        added=waited[hit],
        share=share,
        subject="cpu_limit" if contention.fault is Fault.LIMIT else _FORMS[contention.fault],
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
