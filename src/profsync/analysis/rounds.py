"""Finds a trace's rounds: the requests of a server, or the steps of a loop."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from profsync.analysis import frameworks
from profsync.analysis.columns import at, firsts, nearest, quantiles
from profsync.analysis.events import Events
from profsync.analysis.frameworks import Role
from profsync.analysis.results import Unit
from profsync.trace.model import Column, is_any

_FEWEST_REPEATS = 3
_STEP_NAME = re.compile(r"(?i)((train|training|eval|predict)[ _-]?)?(step|iter|iteration)[ _#:-]*N?")
_LEAST_FUNCTION_SHARE = 0.03  # Of the time in calls. Less is a helper, such as a cast of the input.


class Basis(Enum):
    """What the rounds were told by. Rounds of two bases cannot be compared."""

    MARKS = auto()
    REQUESTS = auto()
    CALLS = auto()
    SPANS = auto()


@dataclass(frozen=True)
class Plan:
    """The first slice that has rounds decides what they are in the rest."""

    basis: Basis
    unit: Unit
    name: str | None = None

    @property
    def inferred(self) -> bool:
        """An inferred round lasts until the work that it launched has ended."""
        return self.basis in (Basis.CALLS, Basis.SPANS)


@dataclass(frozen=True)
class Rounds:
    """`rows` are in order of start. `named` has the row whose label and text say what each one is a round of."""

    plan: Plan | None
    rows: Column
    named: Column


def find_requests(events: Events, up: Column) -> Column:
    """Return the rows that the runtime or the user recorded as requests."""
    wanted = events.having(Role.BATCHED_REQUEST)
    if not wanted.any():
        wanted = events.having(Role.REQUEST) | (events.table["root"] & events.having(Role.SPAN))
    else:  # A server can batch some models and not others.
        wanted |= events.having(Role.REQUEST) & np.isin(events.track, events.track[wanted])
    rows = np.flatnonzero(wanted)
    inner = at(nearest(up, wanted | events.having(Role.BATCH, *frameworks.WORK)), up[rows]) >= 0
    return _in_order(events, rows[~inner])


def find_rounds(events: Events, up: Column, requests: Column, plan: Plan | None, *, marks: bool) -> Rounds:
    """Follow `plan`, or take the first basis that the events have. Without `marks`, look past marked steps."""
    for basis in (plan.basis,) if plan else list(Basis)[0 if marks else 1 :]:
        if basis is Basis.MARKS:
            rounds = _marked_steps(events, up, requests)
        elif basis is Basis.REQUESTS:
            rounds = Rounds(Plan(basis, "request"), _with_server_task(events, requests), requests)
        elif basis is Basis.CALLS:
            rounds = _calls(events)
        else:
            rounds = _repeated_spans(events, plan.name if plan else None)
        if len(rounds.rows):
            return Rounds(plan or rounds.plan, rounds.rows, rounds.named)
    return Rounds(plan, requests[:0], requests[:0])


def pattern(label: str) -> str:
    """Make `step 7` and `step 8` one name."""
    return re.sub(r"(?<!\d)\d+$", "N", label)  # The lookbehind keeps this linear in a long run of digits.


def _in_order(events: Events, rows: Column) -> Column:
    return rows[np.argsort(events.start[rows], kind="stable")]


def _marked_steps(events: Events, up: Column, requests: Column) -> Rounds:
    marks = events.rows(Role.STEP)
    # Marks beside a server's requests, and not around them, are some side job's.
    if len(marks) and 2 * np.isin(events.track[requests], events.track[marks]).sum() >= len(requests):
        marks = _in_order(events, marks[at(nearest(up, events.having(Role.STEP)), up[marks]) < 0])
        if len(marks):
            return Rounds(Plan(Basis.MARKS, "step", pattern(events.labels[events.label[marks[0]]])), marks, marks)
    return Rounds(None, marks[:0], marks[:0])


def _holding_only(events: Events, rows: Column, role: Role) -> Column:
    """Return, for each row, the event of this role that encloses it and none of the others, or else the row."""
    holder = events.parent[rows]
    _, inverse, siblings = np.unique(holder, return_inverse=True, return_counts=True)
    widened: Column = np.where((at(events.role, holder, 0) == role) & (siblings[inverse] == 1), holder, rows)
    return widened


def _with_server_task(events: Events, requests: Column) -> Column:
    """TF Serving parses a REST request, runs it and writes the reply in one task of its HTTP pool."""
    return _holding_only(events, requests, Role.REGION_START)


def _calls(events: Events) -> Rounds:
    """Return the user's calls of compiled functions.

    The event of a call can cover only its launch, and there is one for each device, so take all that the runtime did
    around it, or the user's span that holds nothing else.
    """
    calls = events.rows(Role.CALL)
    calls = calls[~events.in_pool(calls)]
    if not len(calls):
        return Rounds(None, calls, calls)
    outermost = is_any(at(events.role, events.parent, Role.SPAN), Role.SPAN, Role.STEP)
    calls = np.unique(nearest(events.parent, outermost)[calls])
    calls = _in_order(events, calls[~events.having(*frameworks.WORK, Role.EXECUTOR)[calls]])
    if not len(calls):
        return Rounds(None, calls, calls)
    rows = _holding_only(events, calls, Role.SPAN)
    named = np.where(events.role[calls] == Role.CALL, calls, rows)
    _, name = _by_pattern(events, named)
    count, main = np.bincount(name), _main_name(events, rows, name)
    time = np.bincount(name, events.duration(rows))
    wanted = time >= _LEAST_FUNCTION_SHARE * time.sum()
    serving = len(np.unique(events.track[rows[name == main]])) > 1  # A loop keeps to one thread.
    if not serving:  # What a loop calls once a step, or hardly ever, is not another kind of step.
        wanted &= (abs(count - count[main]) > 1) & (count >= _FEWEST_REPEATS)
    wanted[main] = True
    title = pattern(events.labels[events.label[rows[name == main][0]]])
    return Rounds(Plan(Basis.CALLS, "request" if serving else "step", title), rows[wanted[name]], named[wanted[name]])


def _repeated_spans(events: Events, title: str | None) -> Rounds:
    rows = _loop_spans(events) if title is None else events.rows(Role.SPAN)
    if len(rows):
        names, name = _by_pattern(events, rows)
        title = names[_main_name(events, rows, name)] if title is None else title
        rows = _in_order(events, rows[np.array([each == title for each in names])[name]])
    return Rounds(Plan(Basis.SPANS, "step", title), rows, rows)


def _loop_spans(events: Events) -> Column:
    """Return the spans that could be a loop's steps: they repeat, and are named so or fill most of their thread."""
    rows = events.rows(Role.SPAN)
    names, name = _by_pattern(events, rows)
    first = np.flatnonzero(firsts(events.track[rows]))
    if not len(first):
        return rows
    extent = np.zeros(len(events.source.trace.tracks))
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


def _main_name(events: Events, rows: Column, name: Column) -> int:
    """Return the name that takes the most time, preferring names that repeat."""
    return int(np.lexsort((np.bincount(name, events.duration(rows)), np.bincount(name) >= _FEWEST_REPEATS))[-1])


def _by_pattern(events: Events, rows: Column) -> tuple[list[str], Column]:
    distinct, inverse = np.unique(events.label[rows], return_inverse=True)
    names: dict[str, int] = {}
    name = np.array([names.setdefault(pattern(events.labels[label]), len(names)) for label in distinct], int)
    return list(names), name[inverse]
