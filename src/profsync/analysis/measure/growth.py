"""How a slow round's ops grew: all together, as with a bigger input, or in one place.

Each call of an op is set against the same call in the usual round. A stall stretches one call, and leaves the rest.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from profsync.analysis.columns import at, index_in
from profsync.analysis.measure.breakdown import Excess
from profsync.analysis.measure.facts import Facts
from profsync.analysis.measure.groups import ALWAYS_TRACED_NS
from profsync.trace.model import Column

_SHAPE = re.compile(r"\[([\d, ]*)\]")


@dataclass(frozen=True)
class BiggerShape:
    """The dimension that grew the most in the input of the op that grew the most. The first is number 1."""

    op: str
    dimension: int
    size: int
    usual: int


@dataclass(frozen=True)
class Growth:
    """Factors are of the usual round's.

    `together` and `repeats` hold for most of the time in ops, leaving out the call that grew the most. `witnesses` is
    how many calls of equal weight that is worth. `by_shapes` is the extra time that bigger shapes account for.
    """

    excess: Excess
    whole: float = 1
    together: float = 1
    repeats: float = 1
    witnesses: float = 0
    by_shapes: float = 0
    bigger: BiggerShape | None = None
    same_shapes: bool = False  # Those of the call that grew the most are on record, and no bigger than usual.


def growth_of(facts: Facts, excess: Excess) -> Growth:
    numbers, calls = excess.breakdown.each_call
    usual_numbers, usual_calls = excess.usual.nearest.each_call
    usual_times = excess.usual.call_times
    if not len(calls) or not usual_times.sum():
        return Growth(excess)
    whole = float(calls["self"].sum() / usual_times.sum())
    twin = index_in(usual_numbers, numbers)
    usual = at(usual_times, twin, 0)
    grown = calls["self"] - usual
    top = int(np.argmax(grown))

    texts, usual_texts = calls["text"], at(usual_calls["text"], twin)
    volume = _volume_ratios(facts, texts, usual_texts)
    by_shapes = np.clip(grown, 0, usual * (volume - 1))
    bigger = None
    if by_shapes.any():
        best = int(np.argmax(by_shapes))
        dimension = _grown_dimension(facts.source.texts[texts[best]], facts.source.texts[usual_texts[best]])
        bigger = BiggerShape(facts.op_names[calls["label"][best]], *dimension)
    same_shapes = bool(texts[top] >= 0 and usual_texts[top] >= 0 and volume[top] == 1)

    telling = usual >= ALWAYS_TRACED_NS
    if 2 * usual.sum() < usual_times.sum():  # It ran another compiled program, as XLA does for another shape.
        return Growth(excess, whole, together=whole, witnesses=1)
    telling[top] = False
    if not telling.any():
        return Growth(excess, whole, 1, 1, 0, float(by_shapes.sum()), bigger, same_shapes)
    labels, weight = calls["label"][telling], usual[telling]
    often = _counts(calls["label"], labels) / _counts(usual_calls["label"], labels)
    return Growth(
        excess,
        whole,
        together=_weighted_median(often * calls["self"][telling] / weight, weight),
        repeats=_weighted_median(often, weight),
        witnesses=float(weight.sum() ** 2 / (weight**2).sum()),
        by_shapes=float(by_shapes.sum()),
        bigger=bigger,
        same_shapes=same_shapes,
    )


def _counts(ordered: Column, values: Column) -> Column:
    return np.searchsorted(ordered, values, "right") - np.searchsorted(ordered, values)


def _weighted_median(values: Column, weights: Column) -> float:
    order = np.argsort(values)
    so_far = np.cumsum(weights[order])
    return float(values[order][np.searchsorted(so_far, so_far[-1] / 2)])


def _volume_ratios(facts: Facts, texts: Column, usual_texts: Column) -> Column:
    """Return how many times bigger each call's input was. It is 1 where that is not known, or it was no bigger."""
    ratios, known = np.ones(len(texts)), facts.source.texts
    differing = np.flatnonzero((texts != usual_texts) & (texts >= 0) & (usual_texts >= 0))
    pairs = zip(texts[differing].tolist(), usual_texts[differing].tolist(), strict=True)
    ratios[differing] = [_most_grown_input(known[text], known[usual])[0] for text, usual in pairs]
    return ratios


@lru_cache(4096)
def _most_grown_input(shapes: str, usual_shapes: str) -> tuple[float, tuple[int, ...], tuple[int, ...]]:
    """Return by what factor an input grew at most, with its dimensions and the usual ones."""
    found: list[tuple[float, tuple[int, ...], tuple[int, ...]]] = [(1, (), ())]
    for shape, usual in zip(_inputs(shapes), _inputs(usual_shapes), strict=False):
        if len(shape) == len(usual) and math.prod(shape) > math.prod(usual) > 0:
            found.append((math.prod(shape) / math.prod(usual), shape, usual))
    return max(found)


def _inputs(shapes: str) -> list[tuple[int, ...]]:
    """TensorFlow writes `(float[8,64];int32[])`, PyTorch `[[8, 64], []]` and ONNX Runtime `[{"float":[8,64]}]`."""
    return [tuple(map(int, re.findall(r"\d{1,12}", shape)))[:8] for shape in _SHAPE.findall(shapes)]


def _grown_dimension(shapes: str, usual_shapes: str) -> tuple[int, int, int]:
    _, shape, usual = _most_grown_input(shapes, usual_shapes)
    index = max(range(len(shape)), key=lambda index: shape[index] / usual[index])
    return index + 1, shape[index], usual[index]
