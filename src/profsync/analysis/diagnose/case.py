"""What every rule is given: the facts of one host's trace. Each is measured when it is first asked for."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from profsync.analysis.columns import NS_PER_MS, mostly
from profsync.analysis.measure.batching import Queue, queues_of
from profsync.analysis.measure.breakdown import Explainer
from profsync.analysis.measure.cores import RESOLUTION, Cores
from profsync.analysis.measure.facts import Facts
from profsync.analysis.measure.faults import Faults
from profsync.analysis.measure.growth import Growth, growth_of
from profsync.analysis.measure.places import Place, PlaceFinder
from profsync.analysis.measure.timeline import SLOW, Timeline
from profsync.trace.model import Column

# A busy machine often takes a thread off its core for this long, in whatever op it happens to be.
PREEMPTION = 25 * NS_PER_MS
# A machine can run this many times slower for a while: with those waits taken out, and with them.
_SLOW_SPELL, _STARVED_SPELL = 2, 5


@dataclass(frozen=True)
class Case:
    facts: Facts
    explainer: Explainer

    @property
    def timeline(self) -> Timeline:
        return self.explainer.timeline

    @cached_property
    def cores(self) -> Cores:
        return Cores(self.facts, self.timeline)

    @cached_property
    def faults(self) -> Faults:
        return Faults(self.facts.readings)

    def could_be_page_faults(self, rounds: Column, added: Column) -> bool:
        """Whether slow page faults account for the time that was added to some rounds. They add little to any one."""
        if not (self.faults.are_slow and len(rounds)) or np.median(added) > PREEMPTION:
            return False
        return bool(mostly(self.faults.more_lost_during(self.timeline.cover(rounds)), added.sum()))

    @cached_property
    def growths(self) -> list[Growth]:
        """Those of the slowest rounds, unless waiting for a core is all that made them slow."""
        rounds = self.explainer.looked_into
        rounds = rounds[mostly(self.cores.own_extra[rounds], self.timeline.median[rounds])]
        return [growth_of(self.facts, self.explainer.excess(round_)) for round_ in rounds.tolist()]

    @cached_property
    def queues(self) -> list[Queue]:
        return queues_of(self.facts)

    @property
    def stall(self) -> float:
        """How long the machine can hold up a thread without this case's facts showing it."""
        return RESOLUTION if self.cores.measured else PREEMPTION

    def slowdown(self, round_: int) -> float:
        """Return the factor by which all of a round's ops can have grown through no doing of its own."""
        timeline = self.timeline
        sharing = np.sqrt((1 + timeline.beside[round_]) / (1 + timeline.usual_beside[round_]))
        spell = min(timeline.neighbours_grew[round_], _SLOW_SPELL if self.cores.measured else _STARVED_SPELL)
        fuller_batch = timeline.batch_rows[round_] / max(timeline.usual_batch_rows[round_], 1)
        return float(max(sharing, spell, fuller_batch, 1))

    def grew_all_over(self, growth: Growth) -> bool:
        """Whether most of a round's ops grew, and by enough that its most grown op is not a matter of its own."""
        round_ = growth.excess.round
        with_a_core = 1 - self.cores.more_starved[round_] / max(self.timeline.latency[round_], 1)
        whole = growth.whole * with_a_core
        enough = np.clip(np.sqrt(whole), SLOW, 2 * SLOW)  # Small ops have fixed costs, so they grow less.
        return bool(min(growth.together, whole) >= enough * self.slowdown(round_))

    @cached_property
    def places(self) -> list[Place]:
        """Where each slow round grew, for those that grew in one place."""
        finder = PlaceFinder(self.facts)
        found = []
        for growth in self.growths:
            if growth.same_shapes or not self.grew_all_over(growth):
                round_ = growth.excess.round
                all_grew = max(self.slowdown(round_), min(growth.together, growth.whole))
                # A wait for a core stretches whatever is running, so a place must have grown beyond that.
                least = self.cores.more_starved[round_] + self.cores.own_extra[round_] / 2
                found.append(finder.place(growth.excess, all_grew, least))
        return [place for place in found if place]
