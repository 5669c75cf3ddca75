"""communication: collectives ran while nothing computed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from profsync.analysis.columns import mostly
from profsync.analysis.diagnose.case import PREEMPTION, Case
from profsync.analysis.diagnose.rule import Candidate, Proof, Rule, Words
from profsync.analysis.diagnose.waits import commonest, idled, waited
from profsync.analysis.measure.ranks import in_collectives
from profsync.analysis.measure.timeline import FASTEST
from profsync.analysis.read.frameworks.kernels import Purpose
from profsync.trace.kernel_names import short_name

_SEEN = ["nothing computed during that time, mostly in {subject:op}, which includes waiting for slower ranks"]
_WORDS = {
    "always": Words("{some} spent {extra:time} in communication: {share:share} of the time", _SEEN),
    "sometimes": Words("{some} spent {extra:time} more than usual in communication", _SEEN),
    "no_steps": Words("{device} spent {share:share} of its time in communication", _SEEN),
}


def _communicates(case: Case) -> bool:
    return case.facts.totals.devices.communicate or len(case.facts.stalls[Purpose.COLLECTIVE]) > 0


def _find(case: Case) -> Iterator[Candidate]:
    facts, devices = case.facts, case.facts.totals.devices
    device = devices.main
    if device and device.collectives:
        name = facts.source.labels[device.collectives.most_common(1)[0][0]]
    elif not devices.communicate:
        name = commonest(facts, facts.stalls[Purpose.COLLECTIVE])
    else:
        return
    found = Candidate(form="no_steps", proof=Proof.RECORDED, subject=short_name(name), has_lookalike=devices.incomplete)
    if facts.count:
        wait = in_collectives(facts)
        # On a CPU, the ranks share cores with whatever else runs, and a short, uneven wait is often for a peer's turn.
        short = (
            not device and np.median(wait) < PREEMPTION and not mostly(np.percentile(wait, FASTEST), np.median(wait))
        )
        yield from waited(case, wait, replace(found, has_lookalike=found.has_lookalike or bool(short)))
    elif device:
        yield idled(case, device.communication, found)


RULE = Rule(code="communication", name="communication", applies=_communicates, find=_find, words=_WORDS)
