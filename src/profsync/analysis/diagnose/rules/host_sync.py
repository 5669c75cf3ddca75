"""host_sync: the host waited until a device had run dry. The cost is the idle time after, with nothing queued."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from profsync.analysis.columns import NS_PER_MS, Cover
from profsync.analysis.diagnose.case import Case
from profsync.analysis.diagnose.rule import Candidate, Proof, Rule, Words, has_device
from profsync.analysis.diagnose.waits import idled

_WORDS = {
    "waits": Words(
        "{device} is idle {share:share} of the time after the host has stopped to wait for it, in {subject:op}",
        [
            "the host waited {times:often} until the device had run dry, and the device then stood for {lost:time} in "
            "all while the host caught up"
        ],
    )
}


def _find(case: Case) -> Iterator[Candidate]:
    device = case.facts.totals.devices.main
    if not device or device.idle.sync < NS_PER_MS:
        return
    times, began = device.syncs.total(), np.array(device.sync_began)
    found = Candidate(
        form="waits",
        proof=Proof.RECORDED,
        subject=case.facts.source.labels[device.sync_cost.most_common(1)[0][0]],
        has_lookalike=times == 1,  # The profiler itself waits once.
        during=Cover.of(began, began),
        figures={"times": times, "lost": device.idle.sync},
    )
    yield idled(case, device.idle.sync, found)


RULE = Rule(code="host_sync", name="waits for the device", applies=has_device, find=_find, words=_WORDS)
