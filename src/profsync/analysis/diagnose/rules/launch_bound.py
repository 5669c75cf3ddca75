"""launch_bound: a device stood idle because the host launched kernels more slowly than it ran them."""

from __future__ import annotations

from collections.abc import Iterator

from profsync.analysis.diagnose.case import Case
from profsync.analysis.diagnose.rule import Candidate, Proof, Rule, Words, has_device
from profsync.analysis.diagnose.waits import idled

_WORDS = {
    "gaps": Words(
        "{device} is idle {idle:share} of the time: the host launches kernels more slowly than it runs them",
        [
            "it ran {kernels:kernel} of {mean:time} on average, and each gap ended with one that the host had not yet "
            "launched when the gap began",
            "{stacks:if}recording Python stacks slows the host, so it is less without them",
        ],
    )
}
_FEWEST_KERNELS = 10
_TINY_KERNEL_NS = 10_000  # About what it takes a framework to launch one.
_IDLE_BETWEEN_BIGGER_KERNELS = 0.4


def _find(case: Case) -> Iterator[Candidate]:
    device = case.facts.totals.devices.main
    if not device or device.computing < _FEWEST_KERNELS:
        return
    mean, idle = device.compute / device.computing, device.idle
    if mean >= _TINY_KERNEL_NS and idle.dispatch < _IDLE_BETWEEN_BIGGER_KERNELS * device.in_use:
        return
    other_code = mean < _TINY_KERNEL_NS and idle.other > 4 * idle.dispatch  # The gaps are too long for launching alone.
    figures = {
        "idle": max(1 - device.busy / device.in_use, 0),
        "kernels": device.computing,
        "mean": mean,
        "stacks": case.facts.source.has_modules,
    }
    found = Candidate(form="gaps", proof=Proof.RECORDED, subject=device.name, has_lookalike=other_code, figures=figures)
    yield idled(case, idle.dispatch + idle.other * other_code, found)


RULE = Rule(code="launch_bound", name="slow launches", applies=has_device, find=_find, words=_WORDS)
