"""What is done once for a model: loading it, and setting up its graph for the first run."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from profsync.analysis.columns import NS_PER_MS, Cover
from profsync.analysis.measure.facts import Facts
from profsync.analysis.measure.timeline import Timeline
from profsync.analysis.read.frameworks import Sign

_LONGEST_SET_UP = 3000 * NS_PER_MS  # From folding a graph's constants to its run, and between the parts of a load.


@dataclass(frozen=True)
class SetUp:
    """TensorFlow set up a graph for a round, before its span: for `most` at the outside."""

    round: int
    most: int


def loads_of(facts: Facts) -> Cover:
    """Return when a loader was at work, from the first sign of each load to its last."""
    signs = facts.signs[Sign.LOAD]
    signs = signs[signs["round"] < 0]
    joined = Cover.of(signs["start"], signs["end"] + _LONGEST_SET_UP)
    return Cover.of(joined.start, joined.end - _LONGEST_SET_UP)


def loaded_version(facts: Facts) -> int | None:
    loads = facts.metrics.loads if facts.metrics else ()
    return loads[0].version if loads else None


def set_ups(facts: Facts, timeline: Timeline) -> list[SetUp]:
    """The only sign of one is that the caller's thread folds the graph's constants, outside any request."""
    signs, loads, found = facts.signs[Sign.FOLDING], loads_of(facts), dict[int, SetUp]()
    signs = signs[signs["round"] < 0]
    for track in np.unique(signs["track"]) if facts.unit == "request" else ():
        on_thread = np.flatnonzero(facts.rounds["track"] == track)
        folded = signs["start"][signs["track"] == track]
        for began, place in zip(folded.tolist(), np.searchsorted(timeline.start[on_thread], folded), strict=True):
            if place == len(on_thread) or timeline.start[on_thread[place]] - began > _LONGEST_SET_UP:
                continue
            round_, start = int(on_thread[place]), int(timeline.start[on_thread[place]])
            free_since = timeline.end[on_thread[place - 1]] if place else 0
            earliest = max(free_since, began - _LONGEST_SET_UP, *loads.end[loads.end < began])
            found.setdefault(round_, SetUp(round_, int(start - min(earliest, began))))
    return sorted(found.values(), key=lambda set_up: set_up.round)
