"""What is kept of each rank's steps, so that ranks can be set against each other once their traces are closed."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from profsync.analysis.columns import ms, spread
from profsync.analysis.measure.breakdown import Key, break_down
from profsync.analysis.measure.facts import Facts
from profsync.analysis.read import steps
from profsync.analysis.read.frameworks.kernels import Purpose
from profsync.analysis.results import SPAN_WAIT, RankTime
from profsync.trace.model import Column

_MOST_STEPS, _STEPS_LOOKED_INTO, _MOST_PARTS = 2000, 9, 50
_RANK = re.compile(r"(?:rank|TP)[ _-]?(\d+)", re.IGNORECASE)


def in_collectives(facts: Facts) -> Column:
    """Return for how long each round communicated while it computed nothing."""
    if not len(facts.on_device) or not facts.totals.devices.communicate:
        return steps.stalled(facts.rounds, facts.stalls[Purpose.COLLECTIVE], unless=facts.busy)
    # Kernels that outlive their round did not hold it up.
    device = facts.on_device
    inside = np.minimum(device["last"], facts.rounds["end"]) - facts.rounds["start"]
    outside = np.maximum(device["last"] - facts.rounds["end"], 0)
    exposed: Column = np.clip(device["communication"] - outside * (facts.unit == "request"), 0, np.maximum(inside, 0))
    return exposed


@dataclass(frozen=True)
class Rank:
    """A column has a line a step. `start` is on the viewer's axis, which begins at `origin` on the common clock."""

    host: str
    name: str
    on_device: bool
    origin: int
    start: Column
    latency: Column
    waited: Column
    parts: dict[Key, float]  # Of its usual step, less the collectives.

    @property
    def times(self) -> RankTime:
        step, waited = self.latency.mean(), np.minimum(self.waited, self.latency).mean()
        return RankTime(self.host, self.name, len(self.start), ms(step), ms(step - waited), ms(waited))


def ranks_of(host: str, facts: Facts) -> Iterator[Rank]:
    """Yield each process of a trace that has steps with collectives in them."""
    if facts.unit != "step" or facts.totals.devices.incomplete:
        return
    on_device = facts.totals.devices.communicate
    if not on_device and not len(facts.stalls[Purpose.COLLECTIVE]):
        return
    waited, trace = in_collectives(facts), facts.source.trace
    process = facts.source.process[facts.rounds["track"]]
    for number in (numbers := np.unique(process).tolist()):
        own, rank = np.flatnonzero(process == number)[:_MOST_STEPS], trace.processes[number].rank
        if rank is None and len(numbers) == 1 and (match := _RANK.search(host)):
            rank = int(match[1])
        name = f"rank{rank}" if rank is not None else host if len(numbers) == 1 else trace.processes[number].name
        columns = (facts.rounds["start"][own], facts.latency[own], waited[own])
        yield Rank(host, name, on_device, trace.origin_ns, *columns, _usual_parts(facts, own))


def _usual_parts(facts: Facts, rounds: Column) -> dict[Key, float]:
    source, each = facts.source, [break_down(facts, round_) for round_ in spread(rounds, _STEPS_LOOKED_INTO).tolist()]
    exchanges = np.flatnonzero(
        (source.host_purpose == Purpose.COLLECTIVE) | (source.device_purpose == Purpose.COLLECTIVE)
    )
    left_out = {("wait", SPAN_WAIT + source.labels[label]) for label in exchanges}
    left_out |= {key for step in each for key, label in step.labels.items() if label in exchanges}
    keys = {key for step in each for key in step.parts} - left_out
    parts = {key: float(np.median([step.parts.get(key, 0) for step in each])) for key in sorted(keys)}
    return dict(sorted(parts.items(), key=lambda part: -part[1])[:_MOST_PARTS])
