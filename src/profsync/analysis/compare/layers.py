"""Finds the layers, ops and spans that moved against the rest of a model.

Other work on a machine stretches most runs of an op but spares the fastest, so those are compared. A machine of another
speed moves all ops alike, so one that moved against the median op has changed.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from profsync.analysis.compare.sample import GroupSample
from profsync.analysis.compare.shifts import logs, shift
from profsync.analysis.measure import scopes
from profsync.analysis.measure.breakdown import Key
from profsync.analysis.measure.groups import ALWAYS_TRACED_NS
from profsync.analysis.results import SPAN_WAIT
from profsync.trace.model import Column

# In two processes that run the same code, a layer can differ by this much from where its memory happens to lie.
LAYER_DRIFT = math.log(1.15)
NOTABLE = 0.05  # Of a round's time.
_NEGLIGIBLE = 0.001
_FEWEST_OPS = 4  # To tell the machine's speed by.


@dataclass(frozen=True)
class Moves:
    """`share` is what the changed layers add to a round."""

    layers: Mapping[Key, Sequence[Key]] = field(default_factory=dict)  # Each with all its parts.
    parts: Sequence[Key] = ()
    share: float = 0


@dataclass(frozen=True)
class _Times:
    """The fastest runs on each side, by stretch and column."""

    before: Column
    after: Column

    def summed(self, groups: Sequence[Sequence[int]]) -> _Times:
        order, starts = np.concatenate(groups), np.cumsum([0, *map(len, groups[:-1])])
        return _Times(*(np.add.reduceat(times[:, order], starts, axis=1) for times in (self.before, self.after)))

    def changes(self, machine: float, crowding: float, least: float) -> Column:
        """Return the time that each column surely gained or lost of itself, or 0. Less than `least` is not tested.

        `machine` is the logarithm of how far the machine's speed moved them all.
        """
        old, new = _level(self.before), _level(self.after)
        seen = new - old
        own = new * math.exp(-machine / 2) - old * math.exp(machine / 2)  # Met half way, so neither side is favoured.
        tested = np.flatnonzero(abs(seen) > least)
        # A long op loses its core even in its fastest runs, so crowding can have pushed it further than the rest.
        pushed = np.where(seen[tested] * crowding > 0, crowding, 0)
        moved = shift(self.before[:, tested], self.after[:, tested]).less(machine + pushed)
        sure = tested[moved.beyond(LAYER_DRIFT) * seen[tested] > 0]
        changes = np.zeros(len(seen))
        changes[sure] = np.where(abs(own) < abs(seen), own, seen)[sure]
        return changes


def find_moves(base: GroupSample, new: GroupSample, crowding: float) -> Moves:
    """`crowding` is the logarithm of how much more the new side's threads were held up by other processes."""
    parts = comparable_parts(base, new)
    if not parts:
        return Moves()
    before, after = (side.over(parts, side.fastest).astype(float) for side in (base, new))
    old, now = _level(before), _level(after)
    is_op = np.array([kind == "op" for kind, _ in parts])
    machine = _machine_speed(old[is_op], now[is_op])

    members = _by_layer(parts)
    by_part = _Times(before, after)
    by_layer = by_part.summed(list(members.values()))
    whole = max(float(_level(by_layer.before).sum()), float(_level(base.fastest_rounds)), 1)
    layer_changes, part_changes = (
        times.changes(machine, crowding, _NEGLIGIBLE * whole) for times in (by_layer, by_part)
    )
    share = float(layer_changes.sum() / whole)

    least = 0 if abs(share) >= NOTABLE else NOTABLE * whole  # Small changes are told only if they add up.
    layers, changed = {}, []
    for (layer, indexes), change in zip(members.items(), layer_changes, strict=True):
        if abs(change) > least:
            layers[layer] = [parts[index] for index in indexes]
            changed += [parts[index] for index in indexes if part_changes[index] * change > 0]
    return Moves(layers, changed, share)


def comparable_parts(base: GroupSample, new: GroupSample) -> list[Key]:
    """Return the parts that the median round has on either side, but for those that only came or went in the trace."""
    parts = list(dict.fromkeys((*base.parts, *new.parts)))
    before, after = (side.over(parts, side.usual) for side in (base, new))
    usual, one_sided = np.maximum(before, after), (before > 0) != (after > 0)
    calls = np.maximum(base.over(parts, base.calls), new.over(parts, new.calls))
    too_cheap_to_trace = one_sided & (usual < ALWAYS_TRACED_NS * calls)
    wanted = (usual > 0) & ~too_cheap_to_trace
    is_span = np.array([kind == "wait" and name.startswith(SPAN_WAIT) for kind, name in parts], bool)
    if (is_span & one_sided).any():  # A mark that comes or goes moves time between spans, though the code is the same.
        wanted &= ~is_span
    return [part for part, keep in zip(parts, wanted, strict=True) if keep]


def _level(times: Column) -> Column:
    found: Column = np.median(times, axis=0)
    return found


def _by_layer(parts: Sequence[Key]) -> dict[Key, list[int]]:
    """A span or a wait is a layer of its own."""
    paths = scopes.layers([name for kind, name in parts if kind == "op"])
    members: defaultdict[Key, list[int]] = defaultdict(list)
    for index, (kind, name) in enumerate(parts):
        members[kind, paths[name][0] if kind == "op" else name].append(index)
    return members


def _machine_speed(before: Column, after: Column) -> float:
    """Return the logarithm of how far the median op moved. With too few ops to tell, that of all of them together."""
    weights = np.minimum(before, after)
    if np.count_nonzero(weights) < _FEWEST_OPS:
        return float(logs(after.sum()) - logs(before.sum()))
    # A busy machine slows small ops more than large ones, so each counts by its time, but none outweighs the rest.
    moved = (logs(after) - logs(before))[weights > 0]
    weights = np.minimum(weights, np.sort(weights)[-_FEWEST_OPS])[weights > 0]
    order = np.argsort(moved)
    middles = np.cumsum(weights[order]) - weights[order] / 2
    return float(np.interp(weights.sum() / 2, middles, moved[order]))
