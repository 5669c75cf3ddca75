"""input_size: a round had more to do. Many of its ops grew together or ran more often, or its size is on record."""

from __future__ import annotations

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from profsync.analysis.columns import Cover
from profsync.analysis.diagnose.case import PREEMPTION, Case, Trouble, intervals_of, rounds_of, time, took
from profsync.analysis.measure import scopes
from profsync.analysis.measure.breakdown import Breakdown, Excess, Key
from profsync.analysis.measure.groups import ALWAYS_TRACED_NS
from profsync.analysis.present import wording
from profsync.analysis.read.rounds import Basis

# Sharing cores and caches can make every op take twice as long, so an input counts as bigger from three times.
_GROWN, _BIGGER = 2, 3
_MOSTLY = 0.6  # Of the usual time in ops, leaving out the op that grew the most: one op alone is a slow_op.
_NO_VERSION_IS_THIS_MUCH_BIGGER = 10
_RECURS = 3
_MANY_OPS, _NEARLY_ALL = 6, 0.85
_SHAPE = re.compile(r"\[([\d, ]+)\]")


@dataclass(frozen=True)
class _Growth:
    excess: Excess
    factor: float
    evidence: str
    proved: bool = True
    broad: bool = False  # So many ops grew that no stalls can have done it.


def input_size(case: Case) -> Iterator[Trouble]:
    by_group: defaultdict[int, list[_Growth]] = defaultdict(list)
    batched = case.facts.size.any()
    for excess in case.unexplained() if batched else case.suspects():
        # In a batch, every request is charged with the rows of the others.
        sized = case.facts.size[excess.round] > 0
        if growth := _by_rows(case, excess) if sized else _by_ops(case, excess):
            by_group[int(case.facts.group[excess.round])].append(growth)
    for number, found in by_group.items():
        found = [each for each in found if each.proved] or sorted(found, key=lambda each: not each.broad)
        sure = Cover.of(*np.array(intervals_of([each.excess for each in found if each.broad]), int).reshape(-1, 2).T)
        beside = sure.within(*np.array(intervals_of([each.excess for each in found])).T) > 0
        found = [
            each for each, near in zip(found, beside, strict=True) if each.broad or not near
        ]  # It only shared cores.
        largest = statistics.median(sorted(each.factor for each in found)[-_RECURS:])
        found = [each for each in found if each.proved or each.broad or _BIGGER * each.factor >= largest]
        excesses, best = [each.excess for each in found], found[0]
        extra, factor = statistics.median(each.extra for each in excesses), statistics.median(e.factor for e in found)
        noise = case.noise(excesses)
        recurs = (len(found) >= _RECURS and extra > 2 * noise) or sum(each.broad for each in found) > 1
        plain = best.proved or best.factor > 1.5 * _BIGGER
        bar = noise if best.proved else 2 * max(PREEMPTION, 0 if best.broad else 2 * noise)
        if not recurs and not (plain and extra > bar):
            continue
        plan, group = case.facts.plan, case.facts.groups[number]
        # Two versions of a model have the same op names.
        maybe_version = not best.proved and not group.has_model_id and bool(plan and plan.basis is Basis.REQUESTS)
        maybe_version &= factor < _NO_VERSION_IS_THIS_MUCH_BIGGER
        cause = "a bigger input, or a bigger version of the model," if maybe_version else "a bigger input"
        advice = "cap or split the input, or send large requests to replicas of their own"
        if maybe_version:
            advice = f"capture with --host-tracer-level 3 to see shapes, or {wording.MODEL_ID}; if it is size, {advice}"
        yield Trouble(
            code="input_size",
            firm=best.proved or (not maybe_version and extra > PREEMPTION and (best.broad or factor > 2 * _BIGGER)),
            headline=f"{cause} made {case.some(rounds_of(excesses))} take {took(excesses)}",
            evidence=f"in one, {best.evidence}",
            advice=advice,
            hit=rounds_of(excesses),
            during=intervals_of(excesses),
            extra=extra,
        )


def _by_rows(case: Case, excess: Excess) -> _Growth | None:
    facts = case.facts
    rows, usual = facts.size[excess.round], np.median(facts.size[facts.groups[facts.group[excess.round]].members])
    batches = facts.batches[facts.tasks_of(excess.round)["batch"]]
    if rows < 2 * _BIGGER * max(usual, 1) or 2 * rows < batches["size"].sum() or 3 * excess.own < excess.extra:
        return None
    split = f", split over {len(batches)} batches" if len(batches) > 1 else ""
    return _Growth(excess, rows / max(usual, 1), f"there were {rows:,} rows against a usual {usual:,.0f}{split}")


def _by_ops(case: Case, excess: Excess) -> _Growth | None:
    usual, breakdown = excess.usual, excess.breakdown
    ops = {key: each for key, each in usual.parts.items() if key[0] == "op" and each >= ALWAYS_TRACED_NS}
    whole = sum(each for key, each in breakdown.parts.items() if key[0] == "op") / max(sum(ops.values()), 1)
    if not ops or whole < _GROWN or 3 * excess.own < excess.extra:
        return None
    top = max((key for key in excess.grown if key[0] == "op"), key=excess.grown.__getitem__)
    shapes = _shape(case, breakdown, top), _shape(case, usual.nearest, top)
    if all(shapes) and _rows(shapes[0]) >= _GROWN * _rows(shapes[1]):
        return _Growth(excess, whole, f"op {wording.shorten(top[1])} had the shapes {shapes[0]} against {shapes[1]}")
    if all(shapes) and shapes[0] == shapes[1] and breakdown.calls[top] <= usual.calls.get(top, 0):
        return None

    def share(keys: list[Key]) -> float:
        return sum(ops[key] for key in keys if key != top) / max(sum(ops.values()) - ops.get(top, 0), 1)

    grown = [key for key in ops if breakdown.parts.get(key, 0) >= _GROWN * ops[key]]
    repeated = [key for key in grown if breakdown.calls[key] >= _GROWN * usual.calls[key]]
    paths = scopes.layers([key[1] for key in ops])
    if len({paths[key[1]][0] for key in grown}) > 1:
        if share(repeated) >= _MOSTLY:
            often = statistics.median(breakdown.calls[key] / usual.calls[key] for key in repeated)
            return _Growth(excess, often, f"{len(repeated):,} ops ran {wording.times(often)} as often as usual")
        if share(grown) >= _MOSTLY:
            # A stall in one op must not pass for growth, so the rest has to grow about as much.
            rest = sum(breakdown.parts.get(key, 0) for key in ops if key != top) / (sum(ops.values()) - ops.get(top, 0))
            slowdown = case.slowdown(excess.round)
            factor = math.sqrt(whole * min(rest, whole))
            if len(ops) >= 2 * _MANY_OPS:  # Enough that several stalls cannot move the middle one.
                factor = min(factor, statistics.median(breakdown.parts[key] / ops[key] for key in grown))
            factor /= slowdown
            bigger = [key for key in grown if breakdown.parts[key] >= _BIGGER * slowdown * ops[key]]
            broad = len(bigger) >= _MANY_OPS and share(bigger) >= _NEARLY_ALL
            evidence = f"{len(grown):,} of {len(ops):,} ops grew together, to {wording.times(whole)} their usual time"
            return _Growth(excess, factor, evidence, proved=False, broad=broad) if factor >= _BIGGER else None
    if whole >= _BIGGER and share([key for key in ops if key not in breakdown.parts]) >= _MOSTLY:
        evidence = f"the function ran another compiled program, as for another shape, for {time(breakdown.running)}"
        return _Growth(excess, whole, evidence, proved=False)
    return None


def _shape(case: Case, breakdown: Breakdown, op: Key) -> str:
    runs = breakdown.ops[breakdown.ops["label"] == breakdown.labels.get(op, -1)]
    text = runs["text"][np.argmax(runs["self"])] if len(runs) else -1
    return case.facts.source.texts[text] if text >= 0 else ""


def _rows(shapes: str) -> int:
    """Return the rows of the first input that has any. Its last dimension is the model's width, and not the input's."""
    dimensions = [[int(size) for size in re.findall(r"\d{1,12}", each)] for each in _SHAPE.findall(shapes)]
    return max(math.prod(dimensions[0][:-1] or dimensions[0]), 1) if dimensions else 1
