"""Boils a trace down to what a comparison needs: each figure, and how far it wanders while nothing changes.

Requests of one capture are not independent. The machine's load drifts, and more of them do not average that away. So
the capture is cut into stretches of time, and the spread between stretches stands for the spread between captures.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from profsync.analysis import roles
from profsync.analysis.attribution import Attribution
from profsync.analysis.columns import at, quantiles
from profsync.analysis.results import SPAN_WAIT, SlowRequest, Unit
from profsync.analysis.spans import own_times
from profsync.trace.model import Column

FEWEST_ROUNDS = 10
_STRETCHES = 8
_FEWEST_IN_A_STRETCH = 2

# The columns of Sample.figures. MEAN is over all rounds. SHARE of them had the part, and the rest are over those.
MEAN, MEDIAN, P10, WANDER, SHARE, CALLS = _COLUMNS = range(6)
QUEUE = ""  # The name of the wait for a batch. The other parts are ops, and spans whose names start with SPAN_WAIT.


@dataclass(frozen=True)
class Sample:
    """Times are nanoseconds. A wander is the standard deviation, between stretches, of a median's logarithm."""

    unit: Unit | None
    window: float
    latency: Column
    running: Column
    wander: float
    names: Sequence[str]
    figures: Column  # A row for each name. With no rounds, the whole trace counts as one.
    slow: Sequence[SlowRequest]

    def parts(self) -> dict[str, Column]:
        return dict(zip(self.names, self.figures.astype(float), strict=True))


def sample_of(attribution: Attribution, window: float, slow: Sequence[SlowRequest]) -> Sample:
    count, seats, events = attribution.count, attribution.seats, attribution.events
    names = {QUEUE: 0}

    def numbered(rows: Column, spell: Callable[[str], str]) -> Column:
        labels, name_of = np.unique(events.label[rows]), np.zeros(len(events.labels), np.int64)
        # Interned, since a run can have a thousand hosts with the same thousands of ops.
        spelt = (sys.intern(spell(events.labels[label])) for label in labels.tolist())
        name_of[labels] = [names.setdefault(name, len(names)) for name in spelt]
        numbers: Column = name_of[events.label[rows]]
        return numbers

    if count:
        stretches = max(min(_STRETCHES, count // _FEWEST_IN_A_STRETCH), 1)
        place = np.searchsorted(attribution.start[:count], attribution.start, "right") - 1
        stretch, served, owner = np.maximum(place, 0) * stretches // count, attribution.served, attribution.work_owner
    else:
        stretch, served, owner = np.zeros(1, np.int64), np.ones(1, np.int64), np.zeros(len(attribution.work), np.int32)
    charged = at(served, owner, 0) > 0
    spans, span_owner, span_time = own_times(attribution)
    cell = np.concatenate(
        (
            (numbered(attribution.work, lambda label: roles.split_op(label)[0]) * len(served) + owner)[charged],
            numbered(spans, lambda label: SPAN_WAIT + label) * len(served) + span_owner,
            seats.round,
        )
    )
    time = np.concatenate((attribution.self_time[charged], span_time, seats.taken - seats.queued))
    calls = np.bincount(cell // len(served), minlength=len(names))
    cell, time = _sum_by(cell, time)
    name, owner = np.divmod(cell, len(served))

    figures = np.zeros((len(names), len(_COLUMNS)), np.float32)
    figures[:, MEAN] = np.bincount(name, time * served[owner], len(names)) / max(count, 1)
    figures[:, SHARE] = np.minimum(np.bincount(name, served[owner], len(names)) / max(count, 1), 1)
    figures[:, MEDIAN], figures[:, WANDER] = _level(name, stretch[owner], time, len(names))
    timed, fastest = quantiles(name, time, 0.1)
    figures[timed, P10] = np.maximum(fastest, 1)
    figures[:, CALLS] = calls / np.maximum(np.bincount(name, minlength=len(names)), 1)
    _, wander = _level(np.zeros(count, np.int64), stretch[:count], attribution.latency, 1)
    seen = figures[:, SHARE] > 0
    kept = tuple(name for name, wanted in zip(names, seen, strict=True) if wanted)
    unit = attribution.rounds.unit
    return Sample(unit, window, attribution.latency, attribution.running, float(wander[0]), kept, figures[seen], slow)


def _sum_by(cell: Column, time: Column) -> tuple[Column, Column]:
    order = np.argsort(cell, kind="stable")
    cell = cell[order]
    first = np.flatnonzero(np.diff(cell, prepend=-1))
    return cell[first], np.add.reduceat(time[order], first) if len(first) else time


def _level(name: Column, stretch: Column, time: Column, size: int) -> tuple[Column, Column]:
    """Return each name's median over its stretches' medians, and its wander."""
    cell, middle = quantiles(name * _STRETCHES + stretch, time)
    name, logs = cell // _STRETCHES, np.log(np.maximum(middle, 1))
    level = np.zeros(size)
    seen, typical = quantiles(name, logs)
    level[seen] = typical
    squares = np.bincount(name, (logs - level[name]) ** 2, size)
    return np.exp(level), np.sqrt(squares / np.maximum(np.bincount(name, minlength=size) - 1, 1))


def pool(hosts: Collection[Sample]) -> Sample:
    """Make one sample of a run's hosts. A mean weighs each by its rounds, and other figures are the median host's."""
    unit = max(hosts, key=lambda sample: len(sample.latency)).unit
    samples = [sample for sample in hosts if sample.unit == unit]
    if len(samples) == 1:
        return samples[0]
    weights = np.array([max(len(sample.latency), 1) for sample in samples])
    rows: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for host, sample in enumerate(samples):
        for row, name in enumerate(sample.names):
            rows[name].append((host, row))
    figures = np.zeros((len(rows), len(_COLUMNS)), np.float32)
    for pooled, places in zip(figures, rows.values(), strict=True):
        each = np.array([samples[host].figures[row] for host, row in places])
        pooled[:] = np.median(each, axis=0)
        weight = weights[[host for host, _ in places], np.newaxis] / weights.sum()
        pooled[[MEAN, SHARE]] = (weight * each[:, [MEAN, SHARE]]).sum(axis=0)
    return Sample(
        unit,
        max(sample.window for sample in samples),
        np.concatenate([sample.latency for sample in samples]),
        np.concatenate([sample.running for sample in samples]),
        float(np.median([sample.wander for sample in samples])),
        tuple(rows),
        figures,
        [request for sample in samples for request in sample.slow],
    )
