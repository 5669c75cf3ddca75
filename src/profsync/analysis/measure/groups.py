"""Tells models, versions, functions and kinds of step apart: by what the trace calls them, and by what they run."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from profsync.analysis.columns import at, distinct, mask_of
from profsync.analysis.measure import scopes
from profsync.analysis.read import frameworks
from profsync.analysis.read.attribution import Attribution
from profsync.analysis.read.frameworks import Role
from profsync.analysis.read.reading import Source
from profsync.analysis.read.rounds import Basis, pattern
from profsync.trace.model import Column
from profsync.workers.metrics import ModelCalls

# TensorFlow stops tracing an op while it measures it as cheap, so only dearer ones tell what a request ran.
ALWAYS_TRACED_NS = 10_000
_ODD_OPS, _ODD_SHARE = 2, 0.25  # How far two runs of one graph can differ: a fallback, or ops on the edge of cheap.
_MOST_GRAPHS = _MOST_TITLES = 32
_COUNT_TOLERANCE = 0.2  # The metrics page is read a little before and after the window.
_NAMELESS = re.compile(r"(functional|sequential|model|signature_wrapper\w*|__call__|call|serve|FunctionRun)?(_\d+)?")
_NO_GRAPH = -1
_FEWEST = 3


@dataclass(frozen=True)
class Group:
    """`title` is what the trace calls it, if anything. `ops` has the self time of each label."""

    name: str
    title: str
    has_model_id: bool
    members: Column
    ops: Counter[int]


@dataclass(frozen=True)
class _Key:
    title: str
    has_model_id: bool
    graph: int


@dataclass
class Grouping:
    """Numbers the kinds of round, slice by slice."""

    source: Source
    _graphs: list[Column] = field(default_factory=list)  # The labels that the first run of each one ran.
    _titles: set[str] = field(default_factory=set)
    _keys: dict[_Key, int] = field(default_factory=dict)
    _ops: defaultdict[int, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))

    def kinds(self, attribution: Attribution, work: Column) -> Column:
        """Return each round's kind. `work` has the settled ops that have an owner."""
        events, count, tasks = attribution.events, attribution.count, attribution.tasks
        plan, owners = attribution.rounds.plan, len(attribution.heads)
        if not count or not plan:
            return np.zeros(0, np.int32)
        owner, graph, model = attribution.owner[work], np.full(owners, _NO_GRAPH), np.full(owners, -1)
        if plan.unit == "request" or plan.basis is Basis.CALLS:  # A step that also saves a checkpoint is a slow step.
            graph = self._graphs_of(owners, owner, events.label[work], attribution.self_time[work])
            runs = attribution.rows(Role.REQUEST, Role.BATCHED_REQUEST)
            runs = runs[(events.table["text"][runs] >= 0) & (attribution.owner[runs] >= 0)]
            model[attribution.owner[runs]] = events.table["text"][runs]
        for column in (graph, model):  # A request is of the model that its batch ran.
            told = tasks[column[tasks["batch"]] >= 0]
            column[told["round"]] = column[told["batch"]]
        named = attribution.rounds.named
        label = np.where(events.having(Role.REQUEST, Role.BATCHED_REQUEST)[named], -1, events.label[named])
        # One span, such as `predict`, can be around the calls of several functions. A route is a name of its own.
        if plan.basis is Basis.REQUESTS and not self.source.has_middleware:
            calls = attribution.rows(Role.CALL)
            calls = calls[at(events.role, events.parent[calls], 0) == Role.SPAN]
            calls = calls[(attribution.owner[calls] >= 0) & (attribution.owner[calls] < count)]
            calls = calls[np.bincount(attribution.owner[calls])[attribution.owner[calls]] == 1]
            label[attribution.owner[calls]] = events.label[calls]
        label = np.where(model[:count] >= 0, -2 - model[:count], label)
        processes = len(self.source.trace.processes)
        cells = label.astype(np.int64) * 2 * _MOST_GRAPHS + graph[:count] + 1
        keys, inverse = np.unique(cells * processes + self.source.process[events.track[named]], return_inverse=True)
        triples = ((*divmod(each // processes, 2 * _MOST_GRAPHS), each % processes) for each in keys.tolist())
        kind = np.full(owners, -1)
        kind[:count] = np.array([self._kind(label, graph - 1, process) for label, graph, process in triples])[inverse]
        kind[tasks["batch"]] = kind[tasks["round"]]

        cells, inverse = np.unique(kind[owner] * len(events.labels) + events.label[work], return_inverse=True)
        for cell, time in zip(cells.tolist(), np.bincount(inverse, attribution.self_time[work]).tolist(), strict=True):
            self._ops[cell // len(events.labels)][cell % len(events.labels)] += int(time)
        return kind[:count]

    def groups(self, kind: Column, models: Sequence[ModelCalls]) -> list[Group]:
        """Return the groups of rounds of these kinds, the largest first. `models` are those that the server counted."""
        sizes = np.bincount(kind, minlength=len(self._keys))
        merged: dict[_Key, list[int]] = {}
        ops = {number: self._ops[number] for number in self._keys.values()}
        for key, number in sorted(self._keys.items(), key=lambda each: (each[0].graph == _NO_GRAPH, -sizes[each[1]])):
            # A round whose ops tell nothing goes with most of its namesakes, as does one that lost some at the edge.
            namesakes = (
                other
                for other, numbers in merged.items()
                if other.title == key.title
                if key.graph == _NO_GRAPH or (sizes[number] < _FEWEST and _is_part_of(ops[number], ops[numbers[0]]))
            )
            if sizes[number]:
                merged.setdefault(next(namesakes, key), []).append(number)
        groups = []
        for key, numbers in merged.items():
            times = sum((ops[number] for number in numbers), Counter[int]())
            groups.append(Group("", key.title, key.has_model_id, np.flatnonzero(np.isin(kind, numbers)), times))
        groups.sort(key=lambda group: -len(group.members))
        names = _names(groups, self.source.labels, models)
        return [replace(group, name=name) for group, name in zip(groups, names, strict=True)]

    def _kind(self, label: int, graph: int, process: int) -> int:
        if label < -1:
            title = self.source.texts[-2 - label]
        elif label >= 0 and self.source.has_middleware:
            title = self.source.labels[label]
        else:
            title = "" if label < 0 else pattern(frameworks.plain_name(self.source.labels[label]))
        if len(processes := self.source.trace.processes) > 1 and processes[process].rank is not None:
            title = f"{title or 'all'} of rank{processes[process].rank}"
        if len(self._titles) < _MOST_TITLES:
            self._titles.add(title)
        return self._keys.setdefault(
            _Key(title if title in self._titles else "other", label < -1, graph), len(self._keys)
        )

    def _graphs_of(self, owners: int, owner: Column, label: Column, time: Column) -> Column:
        """Match each owner's set of ops with the graphs seen so far, and make new graphs of those that match none."""
        labels = self.source.labels
        calls = np.bincount(label, minlength=len(labels))
        marking = np.array([each for each in np.flatnonzero(calls) if frameworks.marks_a_graph(labels[each])], int)
        capped = np.bincount(label, np.minimum(time, 2 * ALWAYS_TRACED_NS), len(labels))
        dear = capped >= ALWAYS_TRACED_NS * calls  # Ops of other slices' graphs count too.
        telling = mask_of(marking, len(labels))[label]
        owner, label = np.divmod(distinct(owner[telling].astype(np.int64) * len(labels) + label[telling]), len(labels))
        ran, ran_dear = np.bincount(owner, minlength=owners), np.bincount(owner[dear[label]], minlength=owners)

        graph = np.full(owners, _NO_GRAPH)
        for number in range(_MOST_GRAPHS):
            left = (graph == _NO_GRAPH) & (ran > 0)
            if not left.any():
                break
            if number == len(self._graphs):
                commonest = np.bincount(ran_dear[left & (ran_dear > 0)], minlength=1).argmax()
                first = np.flatnonzero(left & (ran_dear == commonest))[0]
                self._graphs.append(label[owner == first])
            known = mask_of(self._graphs[number], len(labels))[label]
            shared = np.bincount(owner[known & dear[label]], minlength=owners)
            extra, missing = ran_dear - shared, (dear & (calls > 0))[self._graphs[number]].sum() - shared
            near = extra + missing <= _ODD_SHARE * (extra + missing + shared)
            nested = (np.minimum(extra, missing) == 0) & (extra + missing <= _ODD_OPS)
            cheap = (ran_dear == 0) & (2 * np.bincount(owner[known], minlength=owners) >= ran)
            graph[left & (((shared > 0) & (near | nested)) | cheap)] = number
        return graph


def _is_part_of(ops: Counter[int], whole: Counter[int]) -> bool:
    return len(ops) < len(whole) and len(ops.keys() - whole.keys()) <= len(ops) // 20


def _names(groups: Sequence[Group], labels: Sequence[str], models: Sequence[ModelCalls]) -> list[str]:
    """Call each by its title, else by the server's name for it, else by the scope of its ops, and make names differ."""
    ops = [{frameworks.split_op(labels[label])[0]: time for label, time in group.ops.items()} for group in groups]
    names = [
        next((name for name in candidates if not _NAMELESS.fullmatch(name)), "")
        for group, its_ops in zip(groups, ops, strict=True)
        for candidates in [(group.title, _counted_as(group, groups, models), scopes.common_scope(its_ops))]
    ]
    wholes = {  # A call that fails half way is a part of its model.
        index: whole
        for index, group in enumerate(groups)
        for whole, other in enumerate(groups[:index])
        if names[index] in ("", names[whole]) and group.ops and _is_part_of(group.ops, other.ops)
    }
    times = Counter(name for index, name in enumerate(names) if index not in wholes)
    for index, name in enumerate(names):
        if index in wholes:
            names[index] = f"part of {names[wholes[index]]}"
        elif times[name] > 1 or (not name and len(groups) > 1):
            others = {scopes.layer_of(op) for i, each in enumerate(ops) if i not in (index, *wholes) for op in each}
            dearest = [scopes.layer_of(op) for op in sorted(ops[index], key=lambda op: -ops[index][op])]
            own = next((layer for layer in dearest if layer not in others), dearest[0] if dearest else "")
            scope = scopes.common_scope(ops[index])
            mark = scope if name and scope != name and not _NAMELESS.fullmatch(scope) else own and f"with {own}"
            names[index] = f"{name or 'model'} {mark}" if mark else name or "model"
    seen: Counter[str] = Counter()
    for index, name in enumerate(names):
        seen[name] += 1
        names[index] = (name or "all") + (f" #{seen[name]}" if seen[name] > 1 else "")
    return names


def _counted_as(group: Group, groups: Sequence[Group], models: Sequence[ModelCalls]) -> str:
    """Return the model that the server counted about as many calls of, if no other model or group comes near."""

    def near(group: Group, model: ModelCalls) -> bool:
        return abs(len(group.members) - model.succeeded) <= 1 + _COUNT_TOLERANCE * model.succeeded

    if len(models) == 1:
        return models[0].name
    alike = [model for model in models if near(group, model)]
    return alike[0].name if len(alike) == 1 and sum(near(each, alike[0]) for each in groups) == 1 else ""
