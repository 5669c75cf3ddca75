"""Finds a trace's rounds: the requests of a server, or the steps of a loop."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from profsync.analysis import roles
from profsync.analysis.columns import at, mask_of, nearest
from profsync.analysis.events import Events
from profsync.analysis.results import Unit
from profsync.analysis.roles import Role
from profsync.trace.model import Column

_FEWEST_REPEATS = 3


@dataclass(frozen=True)
class Rounds:
    """Rows are in order of start. A round that was only `inferred` lasts until the work that it launched has ended."""

    unit: Unit | None
    rows: Column
    name: str | None = None
    inferred: bool = False


def find_requests(events: Events, up: Column) -> Column:
    """Return the rows that the runtime or the user recorded as requests."""
    wanted = events.having(Role.BATCHED_REQUEST)
    if not wanted.any():
        roots = mask_of(events.args["_r"].rows, len(events)) & events.having(Role.SPAN)
        wanted = events.having(Role.REQUEST) | roots
    rows = np.flatnonzero(wanted)
    inner = at(nearest(up, wanted | events.having(Role.BATCH, *roles.WORK)), up[rows]) >= 0
    return _in_order(events, rows[~inner])


def find_rounds(events: Events, up: Column, requests: Column) -> Rounds:
    marks = events.rows(Role.STEP)
    if len(marks):
        mark = nearest(up, events.having(Role.STEP))
        if 2 * np.count_nonzero(mark[requests] >= 0) >= len(requests):  # Or else the marks are some side job's.
            marks = marks[at(mark, up[marks]) < 0]
            return Rounds("step", _in_order(events, marks), _pattern(events.labels[events.label[marks[0]]]))
    if len(requests):
        return Rounds("request", requests)
    calls = _calls(events)
    if len(calls):
        rows, name = _main_repeat(events, calls, fewest=1)
        serving = len(np.unique(events.track[rows])) > 1  # A loop keeps to one thread.
        return Rounds("request" if serving else "step", rows, name, inferred=True)
    rows, name = _main_repeat(events, events.rows(Role.SPAN), fewest=_FEWEST_REPEATS)
    return Rounds("step", rows, name, inferred=True) if len(rows) else Rounds(None, rows)


def _in_order(events: Events, rows: Column) -> Column:
    return rows[np.argsort(events.start[rows], kind="stable")]


def _pattern(label: str) -> str:
    """Make `step 7` and `step 8` one name."""
    return re.sub(r"\d+$", "N", label)


def _calls(events: Events) -> Column:
    """Return the user's calls of compiled functions.

    The event of a call covers only its launch, and there is one for each device, so take all that the runtime did
    around it, or the span that holds nothing else: tf.function opens one with the function's name.
    """
    pooled = np.array([roles.is_runtime_thread(track.name) for track in events.trace.tracks], bool)
    calls = events.rows(Role.CALL)
    calls = calls[~pooled[events.track[calls]]]
    if not len(calls):
        return calls
    outermost = at(events.role, events.parent, Role.SPAN) == Role.SPAN
    calls = np.unique(nearest(events.parent, outermost)[calls])
    calls = calls[~events.having(*roles.WORK, Role.EXECUTOR)[calls]]
    span = events.parent[calls]
    _, inverse, siblings = np.unique(span, return_inverse=True, return_counts=True)
    rows: Column = np.where((span >= 0) & (siblings[inverse] == 1), span, calls)
    return rows


def _main_repeat(events: Events, rows: Column, fewest: int) -> tuple[Column, str | None]:
    """Return the rows of the name that takes the most time, preferring names that repeat."""
    if not len(rows):
        return rows, None
    distinct, inverse = np.unique(events.label[rows], return_inverse=True)
    names: dict[str, int] = {}
    name = np.array([names.setdefault(_pattern(events.labels[label]), len(names)) for label in distinct])[inverse]
    count, total = np.bincount(name), np.bincount(name, events.duration(rows))
    best = np.lexsort((total, count >= _FEWEST_REPEATS))[-1]
    if count[best] < fewest:
        return rows[:0], None
    return _in_order(events, rows[name == best]), list(names)[best]
