"""Finds a trace's rounds: the requests of a server, or the steps of a loop."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from profsync.analysis import roles
from profsync.analysis.columns import at, firsts, mask_of, nearest, quantiles
from profsync.analysis.events import Events
from profsync.analysis.results import Unit
from profsync.analysis.roles import Role
from profsync.trace.model import Column

_FEWEST_REPEATS = 3
_STEP_NAME = re.compile(r"(?i)((train|training|eval|predict)[ _-]?)?(step|iter|iteration)[ _#:-]*N?")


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
    # Marks beside a server's requests, and not around them, are some side job's.
    if len(marks) and 2 * np.isin(events.track[requests], events.track[marks]).sum() >= len(requests):
        marks = marks[at(nearest(up, events.having(Role.STEP)), up[marks]) < 0]
        if len(marks):
            return Rounds("step", _in_order(events, marks), _pattern(events.labels[events.label[marks[0]]]))
    if len(requests):
        return Rounds("request", requests)
    calls = _calls(events)
    if len(calls):
        rows, name = _main_repeat(events, calls)
        serving = len(np.unique(events.track[rows])) > 1  # A loop keeps to one thread.
        return Rounds("request" if serving else "step", rows, name, inferred=True)
    rows, name = _main_repeat(events, _loop_spans(events))
    return Rounds("step", rows, name, inferred=True) if len(rows) else Rounds(None, rows)


def _in_order(events: Events, rows: Column) -> Column:
    return rows[np.argsort(events.start[rows], kind="stable")]


def _pattern(label: str) -> str:
    """Make `step 7` and `step 8` one name."""
    return re.sub(r"(?<!\d)\d+$", "N", label)  # The lookbehind keeps this linear in a long run of digits.


def _calls(events: Events) -> Column:
    """Return the user's calls of compiled functions.

    The event of a call covers only its launch, and there is one for each device, so take all that the runtime did
    around it, or the span that holds nothing else: tf.function opens one with the function's name.
    """
    calls = events.rows(Role.CALL)
    calls = calls[~events.in_pool(calls)]
    outermost = at(events.role, events.parent, Role.SPAN) == Role.SPAN
    calls = np.unique(nearest(events.parent, outermost)[calls])
    calls = calls[~events.having(*roles.WORK, Role.EXECUTOR)[calls]]
    span = events.parent[calls]
    _, inverse, siblings = np.unique(span, return_inverse=True, return_counts=True)
    rows: Column = np.where((span >= 0) & (siblings[inverse] == 1), span, calls)
    return rows


def _loop_spans(events: Events) -> Column:
    """Return the spans that could be a loop's steps: they repeat, and are named so or fill most of their thread."""
    rows = events.rows(Role.SPAN)
    names, name = _by_pattern(events, rows)
    first = np.flatnonzero(firsts(events.track[rows]))
    if not len(first):
        return rows
    extent = np.zeros(len(events.trace.tracks))
    extent[events.track[rows[first]]] = np.maximum.reduceat(events.end[rows], first) - events.start[rows[first]]
    count = np.bincount(name)
    duration = events.duration(rows)
    regular = quantiles(name, duration)[1] * count >= np.bincount(name, duration) / 4
    threads = np.bincount(np.unique(name * len(extent) + events.track[rows]) // len(extent))
    fills = np.bincount(name, duration / np.maximum(extent[events.track[rows]], 1)) >= threads / 2
    named = np.array([bool(_STEP_NAME.fullmatch(text)) for text in names])
    an_op = np.array(["::" in text for text in names])  # PyTorch's emit_nvtx makes a range of each.
    repeats = count >= _FEWEST_REPEATS
    wanted = repeats & named if np.any(repeats & named) else repeats & fills & regular & ~an_op
    spans: Column = rows[wanted[name]]
    return spans


def _main_repeat(events: Events, rows: Column) -> tuple[Column, str | None]:
    """Return the rows of the name that takes the most time, preferring names that repeat."""
    if not len(rows):
        return rows, None
    names, name = _by_pattern(events, rows)
    best = np.lexsort((np.bincount(name, events.duration(rows)), np.bincount(name) >= _FEWEST_REPEATS))[-1]
    return _in_order(events, rows[name == best]), names[best]


def _by_pattern(events: Events, rows: Column) -> tuple[list[str], Column]:
    distinct, inverse = np.unique(events.label[rows], return_inverse=True)
    names: dict[str, int] = {}
    name = np.array([names.setdefault(_pattern(events.labels[label]), len(names)) for label in distinct], int)
    return list(names), name[inverse]
