"""Finds a trace's rounds: the requests of a server, or the steps of a loop."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from profsync.analysis.columns import at, firsts, mask_of, nearest, quantiles
from profsync.analysis.read import frameworks
from profsync.analysis.read.events import Events
from profsync.analysis.read.frameworks import Role
from profsync.analysis.read.frameworks.engines import engine_of, engine_step
from profsync.analysis.read.frameworks.kernels import Purpose
from profsync.analysis.results import Unit
from profsync.trace.model import Column, is_any

_FEWEST_REPEATS = 3
_STEP_NAME = re.compile(r"(?i)((train|training|eval|predict)[ _-]?)?(step|iter|iteration)[ _#:-]*N?")
_REQUEST_NAME = re.compile(r"(?i)(.*[ _.:-])?(request|generate)([ _#:-]*N)?")
_NEARLY_ALL = 0.8  # Of the time in ops. A Python function that holds less is only a part of a step.
_LEAST_FUNCTION_SHARE = 0.03  # Of the time in calls. Less is a helper, such as a cast of the input.


class Basis(Enum):
    """What the rounds were told by. Rounds of two bases cannot be compared."""

    MARKS = auto()
    REQUESTS = auto()
    RUNS = auto()
    CALLS = auto()
    SPANS = auto()
    FRAMES = auto()


@dataclass(frozen=True)
class Plan:
    """The first slice that has rounds decides what they are in the rest."""

    basis: Basis
    unit: Unit
    name: str | None = None

    @property
    def inferred(self) -> bool:
        return self.basis not in (Basis.MARKS, Basis.REQUESTS)

    @property
    def open_ended(self) -> bool:
        """Whether a round lasts until the work that it launched has ended."""
        return self.inferred and self.basis is not Basis.RUNS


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
            rounds = _calls(events, up)
        elif basis is Basis.RUNS:
            rounds = _device_runs(events)
        elif basis is Basis.FRAMES:
            rounds = _repeated_frames(events, plan.name if plan else None)
        else:
            rounds = _repeated_spans(events, plan.name if plan else None)
        if len(rounds.rows):
            return Rounds(plan or rounds.plan, rounds.rows, rounds.named)
    return Rounds(plan, requests[:0], requests[:0])


def stretch_engine_steps(events: Events, rows: Column, until: int | None) -> bool:
    """Make each of an LLM engine's steps last until the next begins, since its mark leaves out the sampling.

    Unless the next one goes on decoding, the engine may have been idle, so then a step gets the usual time after its
    mark. The last in a slice stays open `until` that ends. Return whether these rounds are an engine's.
    """
    if not len(rows) or not engine_step(events.labels[events.label[rows[0]]]):
        return False
    for track in np.unique(events.track[rows]):
        own = rows[events.track[rows] == track]
        following = (engine_step(events.labels[label]) for label in events.label[own[1:]].tolist())
        goes_on = np.array([bool(step and step.decoding != 0) for step in following], bool)
        gaps = np.maximum(events.start[own[1:]] - events.end[own[:-1]], 0)
        usual = int(np.median(gaps[goes_on])) if goes_on.any() else 0
        events.end[own] += np.append(np.where(goes_on, gaps, np.minimum(gaps, usual)), usual)
        if until is not None:
            events.end[own[-1]] = max(events.end[own[-1]], until)
    return True


def pattern(label: str) -> str:
    """Make `step 7` and `step 8` one name, and `forward[bs=4]` and `forward[bs=8]`."""
    if step := engine_step(label):
        return step.kind
    # The lookbehind keeps this linear in a long run of digits. A frame's line number stays.
    return re.sub(r"(?<!\d)\d+$|(?<=[=(\[])\d+(?!\d|\): )(?:(?:, ?|x)\d+)*", "N", label)


def _in_order(events: Events, rows: Column) -> Column:
    return rows[np.argsort(events.start[rows], kind="stable")]


def _marked_steps(events: Events, up: Column, requests: Column) -> Rounds:
    marks = events.rows(Role.STEP)
    runs = events.rows(Role.RUN)
    if len(runs) and np.all(nearest(up, events.having(Role.STEP))[runs] < 0):  # They time only the queueing of calls.
        marks = marks[:0]
    engines = {label: engine_step(events.labels[label]) for label in np.unique(events.label[marks]).tolist()}
    if any(engines.values()):  # The profiler's own marks can be around an engine's, or out of step with them.
        own = [label for label, step in engines.items() if step and step.is_own_step]
        marks = marks[np.isin(events.label[marks], own)]
    # Marks beside a server's requests, and not around them, are some side job's.
    if len(marks) and 2 * np.isin(events.track[requests], events.track[marks]).sum() >= len(requests):
        marks = _in_order(events, marks[at(nearest(up, mask_of(marks, len(events))), up[marks]) < 0])
        if len(marks):
            label = events.labels[events.label[marks[0]]]
            name = f"{engine_of(events.labels)} step" if engine_step(label) else pattern(label)
            return Rounds(Plan(Basis.MARKS, "step", name), marks, marks)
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


def _device_runs(events: Events) -> Rounds:
    """Return a TPU's runs of whole programs, which the host queues far ahead. One core speaks for all."""
    runs = events.rows(Role.RUN)
    if not len(runs):
        return Rounds(None, runs, runs)
    runs = runs[events.track[runs] == events.track[runs].min()]
    wanted, title = _main_functions(events, runs, runs, serving=False)
    return Rounds(Plan(Basis.RUNS, "step", title), runs[wanted], runs[wanted])


def _calls(events: Events, up: Column) -> Rounds:
    """Return the user's calls of compiled functions.

    The event of a call can cover only its launch, and there is one for each device, so take all that the runtime did
    around it, or the user's span that holds nothing else.
    """
    calls = events.rows(Role.CALL)
    calls = calls[~events.in_pool(calls)]
    if not len(calls) or _are_handed_over(events, calls):
        return Rounds(None, calls[:0], calls[:0])
    outermost = is_any(at(events.role, events.parent, Role.SPAN), Role.SPAN, Role.STEP)
    calls = np.unique(nearest(events.parent, outermost)[calls])
    calls = _in_order(events, calls[~events.having(*frameworks.WORK, Role.EXECUTOR)[calls]])
    if not len(calls):
        return Rounds(None, calls, calls)
    calls = _without_replicas(events, up, calls)
    rows = _holding_only(events, calls, Role.SPAN)
    named = np.where(events.role[calls] == Role.CALL, calls, rows)
    _, name = _by_pattern(events, named)
    # A loop keeps to one thread.
    serving = len(np.unique(events.track[rows[name == _main_name(events, rows, name)]])) > 1
    wanted, title = _main_functions(events, rows, named, serving=serving)
    return Rounds(Plan(Basis.CALLS, "request" if serving else "step", title), rows[wanted], named[wanted])


def _are_handed_over(events: Events, calls: Column) -> bool:
    """Whether the user marked requests on other threads than those of the calls, as an async handler does."""
    spans = events.rows(Role.SPAN)
    names, name = _by_pattern(events, spans)
    requests = spans[np.array([bool(_REQUEST_NAME.fullmatch(text)) for text in names], bool)[name]]
    return len(requests) >= _FEWEST_REPEATS and not np.isin(events.track[calls], events.track[requests]).any()


def _without_replicas(events: Events, up: Column, calls: Column) -> Column:
    """Calls that share a step id, each computing on another device, are one step: the first is the others' way up."""
    if not events.source.has_kernels:
        return calls
    kernels = events.rows(Role.KERNEL)
    kernels = kernels[events.source.device_purpose[events.label[kernels]] == Purpose.OTHER]
    pairs = np.unique([nearest(up, mask_of(calls, len(events)))[kernels], events.track[kernels]], axis=1)
    used = {(call, events.source.devices[track]) for call, track in pairs.T.tolist()}
    ids = events.table["produces"][calls]
    distinct, counts = np.unique(ids[ids != 0], return_counts=True)
    for shared in distinct[counts > 1]:
        first, *others = calls[events.table["produces"][calls] == shared].tolist()
        devices = [device for call, device in used if call == first or call in others]
        if len(set(devices)) == len(devices) > 1:
            up[others] = first
            calls = calls[~np.isin(calls, others)]
    return calls


def _main_functions(events: Events, rows: Column, named: Column, *, serving: bool) -> tuple[Column, str]:
    """Return a mask of the calls that are rounds, and the name of most."""
    _, name = _by_pattern(events, named)
    count, main = np.bincount(name), _main_name(events, rows, name)
    time = np.bincount(name, events.duration(rows))
    wanted = time >= _LEAST_FUNCTION_SHARE * time.sum()
    if not serving:  # What a loop calls once a step, or hardly ever, is not another kind of step.
        wanted &= (abs(count - count[main]) > 1) & (count >= _FEWEST_REPEATS)
    wanted[main] = True
    return wanted[name], pattern(events.labels[events.label[rows[name == main][0]]])


def _repeated_spans(events: Events, title: str | None) -> Rounds:
    rows = _loop_spans(events) if title is None else events.rows(Role.SPAN)
    if len(rows):
        names, name = _by_pattern(events, rows)
        title = names[_main_name(events, rows, name)] if title is None else title
        rows = _in_order(events, rows[np.array([each == title for each in names])[name]])
    return Rounds(Plan(Basis.SPANS, "request" if _REQUEST_NAME.fullmatch(title or "") else "step", title), rows, rows)


def _repeated_frames(events: Events, title: str | None) -> Rounds:
    """Return the calls of the outermost Python function that repeats and holds nearly all the ops."""
    frames, ops = events.rows(Role.FRAME, Role.MODULE), events.rows(Role.OP)
    # Inside a model, what repeats is its layers.
    frames = frames[at(nearest(events.parent, events.having(Role.MODULE)), events.parent[frames]) < 0]
    models = frames[events.role[frames] == Role.MODULE]
    one_pass = not title and len(models) and len(np.unique(events.label[models])) == len(models)
    if not len(frames) or not len(ops) or one_pass:
        return Rounds(None, frames[:0], frames[:0])
    ops = ops[at(nearest(events.parent, events.having(Role.OP)), events.parent[ops]) < 0]
    time = np.bincount(events.label[frames], events.duration(frames))
    work, found = events.duration(ops), {}
    for label in np.flatnonzero(time >= _NEARLY_ALL * work.sum() if title is None else time > 0).tolist():
        if title in (None, events.labels[label]):
            holder = nearest(events.parent, mask_of(frames[events.label[frames] == label], len(events)))
            calls = frames[(events.label[frames] == label) & (at(holder, events.parent[frames]) < 0)]
            if title or (len(calls) > 1 and work[holder[ops] >= 0].sum() >= _NEARLY_ALL * work.sum()):
                found[events.labels[label]] = _in_order(events, calls)
    if not found:
        return Rounds(None, frames[:0], frames[:0])
    title = max(found, key=lambda name: events.duration(found[name]).sum())
    # A wrapper says little, so a name that tells of a request is better, if it is called as often.
    telling = [name for name in found if _REQUEST_NAME.fullmatch(name) and len(found[name]) == len(found[title])]
    title = telling[0] if telling else title
    return Rounds(Plan(Basis.FRAMES, "request" if telling else "step", title), found[title], found[title])


def _loop_spans(events: Events) -> Column:
    """Return the spans that could be a loop's steps: they repeat, and are named so or fill most of their thread."""
    rows = events.rows(Role.SPAN)
    rows = np.compress(events.source.host_purpose[events.label[rows]] == Purpose.OTHER, rows)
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
    named = np.array([bool(_STEP_NAME.fullmatch(text) or _REQUEST_NAME.fullmatch(text)) for text in names])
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
