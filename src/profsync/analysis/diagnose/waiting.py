"""input_pipeline and communication: a loop's steps wait for their batch, or for the other ranks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from profsync.analysis.columns import NS_PER_MS
from profsync.analysis.diagnose.case import PREEMPTION, Case, Trouble, time
from profsync.analysis.measure.facts import Facts
from profsync.analysis.present import wording
from profsync.analysis.read import frameworks, steps
from profsync.analysis.read.frameworks.kernels import Purpose
from profsync.trace.model import Column

# Shares of the time in steps: from which a wait is named, and from which firmly. An idle device is plain to see and
# dear. On a CPU, the loader and the other ranks share the cores, so some waiting comes with any busy machine.
_ON_A_DEVICE, _ON_A_CPU = (0.1, 0.2), (0.3, 0.4)
_LEAST_WAIT = NS_PER_MS
_STEADY = 0.9  # The steps with the longest waits are left out, since a few stalls do not make a loop slow throughout.
_STALL = 1.6 * PREEMPTION
_FEWEST_STALLS = 3


@dataclass(frozen=True)
class _Waited:
    """`hit` steps waited `extra` each. That is `share` of the time, or None if they are a few slow ones."""

    hit: list[int]
    extra: float | None
    share: float | None
    firm: bool
    cost: float = 0


def in_collectives(facts: Facts) -> Column:
    """Return for how long each round communicated while it computed nothing."""
    if len(facts.on_device) and facts.totals.devices.communicate:
        return facts.on_device["communication"]
    return steps.stalled(facts.rounds, facts.stalls[Purpose.COLLECTIVE], unless=facts.busy)


def input_pipeline(case: Case) -> Iterator[Trouble]:
    facts, usage = case.facts, case.facts.totals.devices.main
    stalls = usage.input_stalls if usage else facts.stalls[Purpose.INPUT]
    if not len(stalls):
        return
    waited = _waited(case, steps.stalled(facts.rounds, stalls), usage.idle.input if usage else 0, on_device=bool(usage))
    if not waited:
        return
    label = _commonest(facts, stalls)
    name = frameworks.split_op(label)[0]
    if "IteratorGetNext" in label:
        advice = "end the tf.data pipeline with prefetch, give map num_parallel_calls, or cache it"
    elif "SingleProcess" in label:
        advice = "the DataLoader reads on the loop's own thread: give it num_workers"
    elif "DataLoader" in label:
        advice = "raise the DataLoader's num_workers if cores are free, or read from faster storage"
    else:
        advice = "fetch the next batch in the background while this one computes, or read from faster storage"
    evidence = (
        f"{f'{usage.name} was idle' if usage else 'the loop stood'} while the host was in {wording.shorten(name)}"
    )
    yield _trouble(case, waited, "input_pipeline", name, "waiting for input", evidence, advice)


def communication(case: Case) -> Iterator[Trouble]:
    facts, usage = case.facts, case.facts.totals.devices.main
    stalls = facts.stalls[Purpose.COLLECTIVE]
    if usage and usage.collectives:
        name = facts.source.labels[usage.collectives.most_common(1)[0][0]]
        waited = _waited(case, in_collectives(facts), usage.communication, on_device=True)
    elif len(stalls) and not facts.totals.devices.communicate:
        name, waited = _commonest(facts, stalls), _waited(case, in_collectives(facts), 0, on_device=False)
    else:
        return
    if not waited:
        return
    name = wording.shorten(name)
    evidence = f"nothing computed during that time in collectives, mostly {name}. It includes waiting for slower ranks"
    advice = (
        "overlap it with computing, or send less: accumulate gradients, use 16-bit types, or shard over fewer "
        "machines. A report of all the ranks' files together shows whether one is late"
    )
    if waited.share is None:
        advice = "report all the ranks' files together, and look at what the others did in those steps"
    yield _trouble(case, waited, "communication", name, "in communication", evidence, advice)


def _commonest(facts: Facts, stalls: Column) -> str:
    return facts.source.labels[int(np.argmax(np.bincount(stalls["label"], stalls["end"] - stalls["start"])))]


def _waited(case: Case, wait: Column, in_all: int, *, on_device: bool) -> _Waited | None:
    """Judge each round's wait, or in a trace with no rounds a device's wait `in_all`."""
    facts, usage = case.facts, case.facts.totals.devices.main
    named, firmly = _ON_A_DEVICE if on_device else _ON_A_CPU
    complete = not facts.totals.devices.incomplete
    if not facts.count:
        share = in_all / usage.in_use if usage else 0
        return _Waited([], None, share, share >= firmly and complete, in_all) if share >= named else None

    # A wait can be just before its step's mark.
    since_the_last = case.end - np.minimum(case.start, np.append(case.start[:1], case.end[:-1]))
    length = np.maximum(np.minimum(since_the_last, facts.latency + wait), 1)
    steady = np.argsort(wait, kind="stable")[: int(np.ceil(_STEADY * facts.count - 0.5 * (facts.count > 2)))]
    share, usual = wait[steady].sum() / length[steady].sum(), float(wait[steady].mean())
    # A step that is slow for some other reason is left to the other rules.
    own = (case.extra <= case.explainer.median / 2) | (2 * (wait - np.median(wait)) > case.extra)
    if share >= named and usual >= (0 if on_device else _LEAST_WAIT):
        hit = np.flatnonzero(own & (wait >= named / 2 * length))
        firm = share >= firmly and complete and (on_device or (usual >= PREEMPTION and facts.count > 2))
        return _Waited(hit.tolist(), float(wait[hit].mean()), wait.sum() / length.sum(), firm) if len(hit) else None
    extra = wait - np.median(wait)
    hit = np.flatnonzero(own & (case.charged < 0) & (extra > np.maximum(_STALL, case.explainer.median / 2)))
    if not len(hit):
        return None
    firm = len(hit) >= _FEWEST_STALLS and np.median(extra[hit]) > 4 * PREEMPTION
    return _Waited(hit.tolist(), float(np.median(extra[hit])), None, bool(firm))


def _trouble(case: Case, waited: _Waited, code: str, subject: str, doing: str, evidence: str, advice: str) -> Trouble:
    if waited.extra is None:
        usage = case.facts.totals.devices.main
        headline = f"{usage.name if usage else 'it'} spent {wording.share(waited.share or 0)} of its time {doing}"
    elif waited.share is None:
        headline = f"{case.some(waited.hit)} spent {time(waited.extra)} more than usual {doing}"
    else:
        headline = (
            f"{case.some(waited.hit)} spent {time(waited.extra)} {doing}: {wording.share(waited.share)} of the time"
        )
    stalled = waited.hit if waited.share is None else []
    return Trouble(
        code=code,
        firm=bool(waited.firm),
        subject=subject,
        headline=headline,
        evidence=evidence,
        advice=advice,
        hit=waited.hit,
        during=[(int(case.start[each]), int(case.end[each])) for each in stalled],
        extra=waited.extra,
        cost=waited.cost,
    )
