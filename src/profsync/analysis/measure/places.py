"""Finds the one place that holds most of a slow round's extra time: a wait, a layer, or the ops of one type."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from profsync.analysis.measure import scopes
from profsync.analysis.measure.breakdown import Excess, Key
from profsync.analysis.measure.facts import Facts
from profsync.analysis.read import frameworks

_LEAST_CHANCE = 0.08  # Even a short op is where a thread often loses its core, if it wakes other threads.


@dataclass(frozen=True)
class Place:
    """`grown` has what each part there added. `usual` is the time of all that is there in the usual round."""

    excess: Excess
    kind: Literal["wait", "layer", "type"]
    name: str
    grown: dict[Key, float]
    usual: float

    def chance(self, whole: float) -> float:
        """Return how likely a stall is to land here, given the usual time of all the places where it can."""
        return max(self.usual / max(whole, 1), _LEAST_CHANCE)

    @property
    def added(self) -> float:
        """Ops run side by side, so they can have added no more than the time in which any of them ran."""
        total = sum(self.grown.values())
        return total if self.kind == "wait" else min(total, self.excess.more_running)


class PlaceFinder:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._layers: dict[int, dict[str, scopes.Path]] = {}

    def place(self, excess: Excess, all_grew: float, least: float) -> Place | None:
        """Return the narrowest that added `least`, beyond the factor by which the whole round grew."""
        for place in self._around(excess):
            if place.added - place.usual * (all_grew - 1) >= least:
                return place
        return None

    def _around(self, excess: Excess) -> Iterable[Place]:
        """Yield the places around the part that grew the most, the narrowest first."""
        top, labels = excess.top, excess.breakdown.labels

        def of(kind: Literal["wait", "layer", "type"], name: str, keys: list[Key]) -> Place:
            usual = sum(excess.usual.parts.get(key, 0) for key in keys)
            return Place(excess, kind, name, {key: excess.grown[key] for key in keys}, usual)

        if top[0] == "wait":
            yield of("wait", top[1], [top])
            return
        paths = self._layers_of(int(self._facts.group[excess.round]))
        layer = paths.get(top[1], (top[1],))[0]
        yield of("layer", layer, [key for key in labels if paths.get(key[1], (key[1],))[0] == layer])
        types = {key: frameworks.split_op(self._facts.source.labels[label])[1] for key, label in labels.items()}
        if types[top]:
            same_type = of("type", types[top], [key for key in labels if types[key] == types[top]])
            if 2 * same_type.usual < excess.usual.running:  # Or it is the model as a whole.
                yield same_type

    def _layers_of(self, group: int) -> dict[str, scopes.Path]:
        if group not in self._layers:
            names = self._facts.op_names
            self._layers[group] = scopes.layers({names[label]: None for label in self._facts.groups[group].ops})
        return self._layers[group]


def by_place(facts: Facts, places: Iterable[Place]) -> list[list[Place]]:
    """Put together the rounds of one group that grew in the same place."""
    together: defaultdict[tuple[int, str, str], list[Place]] = defaultdict(list)
    for place in places:
        together[int(facts.group[place.excess.round]), place.kind, place.name].append(place)
    return list(together.values())
