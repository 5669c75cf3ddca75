"""Who held something that requests need in turn, Python's event loop or its GIL, and what that cost each."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from profsync.analysis.columns import Cover
from profsync.analysis.measure.facts import Facts
from profsync.analysis.measure.timeline import Timeline
from profsync.analysis.read.frameworks import SIGNS, Sign
from profsync.analysis.read.frameworks.middleware import is_in_library, without_line
from profsync.trace.model import Column

_MOST_FUNCTIONS = 5


@dataclass(frozen=True)
class Holder:
    """One function's holds. `name` is the match of its longest one, and `route` the one that it mostly ran for.

    `own` and `others` are by round: for how long it held while running for that round, and while that round waited.
    """

    name: re.Match[str]
    holds: Column
    route: str | None
    own: Column
    others: Column
    runs_model: bool

    @property
    def lengths(self) -> Column:
        lengths: Column = self.holds["end"] - self.holds["start"]
        return lengths


def holders_of(facts: Facts, timeline: Timeline, sign: Sign) -> list[Holder]:
    signs = facts.signs[sign]
    labels = defaultdict(list)
    for label in np.unique(signs["label"]).tolist():
        where = named(facts, sign, label)["function"]
        labels[None if is_in_library(where) else without_line(where)].append(label)  # Libraries count as one.
    tables = [signs[np.isin(signs["label"], own)] for own in labels.values()]
    tables.sort(key=lambda holds: (holds["start"] - holds["end"]).sum())
    return [_holder(facts, timeline, sign, holds) for holds in tables[:_MOST_FUNCTIONS]]


def named(facts: Facts, sign: Sign, label: int) -> re.Match[str]:
    match = SIGNS[sign].match(facts.source.labels[label])
    assert match
    return match


def _holder(facts: Facts, timeline: Timeline, sign: Sign, holds: Column) -> Holder:
    lengths, cover = holds["end"] - holds["start"], Cover.of_rows(holds)
    owned = holds["round"] >= 0
    own = np.bincount(holds["round"][owned], lengths[owned], facts.count)
    by_group = np.bincount(facts.group, own)
    # A round whose ops ran on another thread meanwhile lost nothing by it.
    others = np.clip(timeline.during(cover) - own, 0, timeline.latency - facts.running)
    in_ops = np.minimum(facts.running, own).sum()
    return Holder(
        name=named(facts, sign, holds["label"][np.argmax(lengths)]),
        holds=holds,
        route=facts.groups[int(np.argmax(by_group))].name if 2 * by_group.max() > lengths.sum() else None,
        own=own,
        others=others,
        runs_model=bool(3 * in_ops > own.sum() and 2 * facts.busy.within(cover.start, cover.end).sum() > cover.total),
    )
