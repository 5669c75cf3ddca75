"""How long a step took where a device runs behind the host, and how much of it went on waiting."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from profsync.analysis.columns import Cover, covered_by_group, firsts
from profsync.analysis.read import frameworks
from profsync.analysis.read.attribution import Attribution
from profsync.analysis.read.frameworks import Role
from profsync.analysis.read.frameworks.kernels import Purpose
from profsync.analysis.read.rounds import Basis, Plan
from profsync.trace.model import Column, is_any

# A round's work on the device on which it did most: when its busiest stream began, and when all had ended. Its own
# event on the host had `returned` by some time. With no kernels, `busy` is 0.
ON_DEVICE = np.dtype([(name, np.int64) for name in ("first", "last", "returned", "busy", "communication")])

_BEHIND = 1.25  # The device takes this many times as long over a step as the host's mark does.
_OFTEN = 0.25  # Of the time in steps.
_STUB = 0.1  # Of the usual step's ops.


def on_device(attribution: Attribution, device_of: Column) -> tuple[Column, Column]:
    """Return a line for each owner, and a mask of the kernels on its other devices. `device_of` is by track."""
    events, count = attribution.events, len(attribution.heads)
    table, elsewhere = np.zeros(count, ON_DEVICE), np.zeros(len(events), bool)
    table["returned"] = events.end[attribution.heads]
    kernels = np.flatnonzero(events.having(Role.KERNEL) & (attribution.owner >= 0))
    owner, tracks = attribution.owner[kernels].astype(np.int64), len(device_of)
    streams, stream = np.unique(owner * tracks + events.track[kernels], return_inverse=True)
    purpose = events.source.device_purpose[events.label[kernels]]
    computed = np.bincount(stream, events.duration(kernels) * (purpose == Purpose.OTHER), len(streams))
    its_own = device_of[streams % tracks] == device_of[events.track[attribution.heads]][streams // tracks]  # A TPU's.
    order = np.lexsort((-computed, ~its_own, streams // tracks))
    busiest = streams[order][firsts(streams[order] // tracks)]
    main = np.full(count, -1)
    main[busiest // tracks] = busiest % tracks

    here = device_of[events.track[kernels]] == device_of[main[owner]]
    elsewhere[kernels[~here]] = True
    kernels, owner, purpose = kernels[here], owner[here], purpose[here]
    start, end = events.start[kernels], events.end[kernels]
    begin, finish = np.full(count, end.max(initial=0)), np.full(count, start.min(initial=0))
    np.minimum.at(begin, owner, start)
    np.maximum.at(finish, owner, end)
    begin = np.minimum(begin, finish)
    table["first"] = table["last"] = finish
    on_main = events.track[kernels] == main[owner]
    np.minimum.at(table["first"], owner[on_main], start[on_main])

    def covered(rows: Column) -> Column:
        return covered_by_group(owner[rows], start[rows], end[rows], begin, finish)

    table["busy"] = covered(np.arange(len(kernels)))
    exchanging = is_any(purpose, Purpose.OTHER, Purpose.COLLECTIVE)
    table["communication"] = covered(exchanging) - covered(purpose == Purpose.OTHER)
    return table, elsewhere


def stubs(rounds: Column, plan: Plan | None, labels: Sequence[str]) -> Column:
    """PyTorch opens one more step as it stops recording. Return each thread's last, if it holds next to nothing."""
    found = []
    for track in np.unique(rounds["track"]) if plan and plan.basis is Basis.MARKS else ():
        own = np.flatnonzero(rounds["track"] == track)
        *rest, last = own[np.argsort(rounds["start"][own], kind="stable")]
        if rest and labels[rounds["label"][last]].startswith(frameworks.PROFILER_STEP):
            size = rounds["pieces"] if rounds["pieces"][rest].any() else rounds["end"] - rounds["start"]
            if size[last] <= _STUB * np.median(size[rest]):
                found.append(last)
    return np.array(found, int)


def time_by_device(rounds: Column, device: Column, plan: Plan, process: Column) -> bool:
    """Where the host only queues steps, make each last from the end of the one before until its own work has ended.

    The rounds, in order of start, are changed in place. Return whether the device times them. `process` is by track.
    """
    ran = device["busy"] > 0
    if plan.unit != "step" or plan.basis is Basis.RUNS or not ran.any():
        return plan.basis is Basis.RUNS
    on_host, extent = device["returned"] - rounds["start"], np.where(ran, device["last"] - device["first"], 0)
    if not plan.inferred and extent[extent > _BEHIND * on_host].sum() < _OFTEN * np.maximum(extent, on_host).sum():
        return False
    for each in np.unique(process[rounds["track"]]):
        own = np.flatnonzero(process[rounds["track"]] == each)
        start, work = rounds["start"][own], device[own]
        end = np.where(ran[own], np.maximum(work["last"], work["returned"]), rounds["end"][own])
        # What the first step queued behind is not in the trace.
        before = np.append(work["first"][0] if work["first"][0] > work["returned"][0] else start[0], end[:-1])
        start = np.where(ran[own], np.maximum(start, np.minimum(before, work["first"])), start)
        rounds["start"][own] = rounds["arrived"][own] = rounds["entered"][own] = start
        rounds["end"][own] = rounds["left"][own] = np.maximum(end, start)
    rounds["running"] = np.maximum(rounds["running"], device["busy"])
    return True


def stalled(rounds: Column, stalls: Column, unless: Cover | None = None) -> Column:
    """Return for how long each round was in stalls, or was held up by them since the round before ended."""
    cover = Cover.of(stalls["start"], stalls["end"])
    start = np.minimum(rounds["start"], np.append(rounds["start"][:1], rounds["end"][:-1]))
    if unless is None:
        return cover.within(start, rounds["end"])
    either = Cover.of(np.append(cover.start, unless.start), np.append(cover.end, unless.end))
    exposed: Column = either.within(start, rounds["end"]) - unless.within(start, rounds["end"])
    return exposed
