"""The geometry of the page's charts. Every position is a percentage of its chart's width or height."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from profsync.analysis.columns import NS_PER_MS, Cover, ms
from profsync.analysis.measure.breakdown import Breakdown, Explainer, Key
from profsync.analysis.measure.facts import Facts
from profsync.analysis.present import wording
from profsync.analysis.present.tables import Stretch
from profsync.analysis.present.vitals import Strip, draw_vitals
from profsync.analysis.results import EXECUTOR, IDLE, Part
from profsync.trace.model import Column

_BINS = 40
_DOT_GRID = (120, 40)  # Dots that fall in one cell are drawn once, which bounds the page's size.
_BAR_GRID = 400
_TIMELINE_ROWS = 7
_LEAST_LANE = 0.001  # Of a round. A part with less is among the other ops.
_MOST_SQUEEZE = 10  # On the scale of a round that is more times slower than this, the median one cannot be read.
_WAIT_NAMES = {IDLE: "waiting", EXECUTOR: "between ops"}


@dataclass(frozen=True)
class Tick:
    at: float
    text: str


@dataclass(frozen=True)
class Mark:
    """A bar, or a dot. A slow round's dot has the `width` of its time, and its `stretch` of the trace."""

    x: float
    y: float = 0
    width: float = 0
    title: str = ""
    slow: bool = False
    stretch: Stretch | None = None


@dataclass(frozen=True)
class Plot:
    marks: list[Mark]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


@dataclass(frozen=True)
class Lane:
    """One op or wait, in the slowest round and in the median one."""

    name: str
    full_name: str
    kind: str
    is_cause: bool
    bars: tuple[list[Mark], list[Mark]]
    ms: tuple[float, float]


@dataclass(frozen=True)
class Timelines:
    """The slowest round and the median one."""

    lanes: list[Lane]
    one_scale: bool
    ticks: tuple[list[Tick], list[Tick]]
    widths: tuple[float, float]
    stretches: tuple[Stretch, Stretch]


@dataclass(frozen=True)
class Charts:
    histogram: Plot
    over_time: Plot
    vitals: list[Strip]
    timelines: Timelines


@dataclass(frozen=True)
class _Scale:
    low: float
    high: float
    log: bool = False

    def place(self, values: Column) -> Column:
        squeeze = (lambda x: np.log(np.maximum(x, self.low))) if self.log else np.asarray
        low, high = squeeze(self.low), squeeze(self.high)
        places: Column = np.round(100 * (squeeze(values) - low) / (high - low), 2)
        return places

    def ticks(self) -> list[Tick]:
        if self.log:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)))
            values = [digit * 10.0**power for power in powers for digit in ((1, 3) if len(powers) < 5 else (1,))]
        else:
            rough = (self.high - self.low) / 5
            decade = 10.0 ** math.floor(math.log10(rough))
            step = next(digit * decade for digit in (1, 2, 5, 10) if digit * decade >= rough)
            values = [index * step for index in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]
        values = [value for value in values if self.low <= value <= self.high]
        return [
            Tick(float(at), wording.time(ms(value)))
            for at, value in zip(self.place(np.array(values)), values, strict=True)
        ]


def draw_charts(facts: Facts, explainer: Explainer) -> Charts:
    latency = facts.latency
    low, high = max(float(latency.min()), 1), max(float(latency.max()), 1)
    scale = _Scale(low / 1.2, high * 1.2, log=True) if high > 10 * low else _Scale(0, high * 1.05)
    slow = np.zeros(facts.count, bool)
    slow[explainer.standing_out()] = True
    # Not the longest round if that is merely a bigger model's, and beside the median one of its own group.
    slowest = int((explainer.slow if len(explainer.slow) else explainer.slowest_first)[0])
    start = facts.rounds["start"]
    begin = float(start.min())
    clock = _Scale(begin, max(float((start + latency).max()), begin + NS_PER_MS))
    return Charts(
        _histogram(latency, slow, scale),
        _over_time(start, latency, slow, scale, clock),
        draw_vitals(facts.readings, clock.low, clock.high),
        _timelines(facts, explainer, slowest),
    )


def _histogram(latency: Column, slow: Column, scale: _Scale) -> Plot:
    bins = np.minimum(scale.place(latency) * _BINS // 100, _BINS - 1).astype(int)
    counts = np.bincount(bins)
    bars = []
    for index in np.flatnonzero(counts).tolist():
        inside = bins == index
        low, high = (wording.time(ms(edge)) for edge in (latency[inside].min(), latency[inside].max()))
        title = f"{counts[index]:,} from {low} to {high}"
        height = round(100 * math.sqrt(counts[index] / counts.max()), 2)  # Or the few slow ones would not show.
        bars.append(Mark(100 * index / _BINS, max(height, 2), 90 / _BINS, title, bool(slow[inside].any())))
    levels = sorted({int(counts.max()), max(int(counts.max()) // 4, 1)})
    return Plot(bars, scale.ticks(), [Tick(100 * math.sqrt(level / counts.max()), f"{level:,}") for level in levels])


def _over_time(start: Column, latency: Column, slow: Column, scale: _Scale, clock: _Scale) -> Plot:
    x, y = clock.place(start), scale.place(latency)
    width = np.round(clock.place(start + latency) - x, 2)
    cells = np.round(x * _DOT_GRID[0] / 100) * (_DOT_GRID[1] + 1) + np.round(y * _DOT_GRID[1] / 100)
    dots = []
    for index in np.unique(cells * 2 + slow, return_index=True)[1].tolist():
        dot = Mark(float(x[index]), float(y[index]))
        if slow[index]:
            stretch = Stretch(ms(start[index]), ms(latency[index]))
            title = f"{wording.time(stretch.length_ms)} at {wording.offset(stretch.offset_ms)}"
            dot = Mark(dot.x, dot.y, float(width[index]), title, slow=True, stretch=stretch)
        dots.append(dot)
    return Plot(dots, clock.ticks(), scale.ticks())


def _stretches(breakdown: Breakdown, keys: list[Key]) -> list[Cover]:
    """Return when a round was in each of these parts, and then when it was in any other op."""
    others = breakdown.ops[~np.isin(breakdown.ops["label"], [breakdown.labels.get(key, -1) for key in keys])]
    return [*map(breakdown.stretches, keys), Cover.of(others["start"], others["end"])]


def _bars(cover: Cover, begin: int, length: int, scale: _Scale) -> list[Mark]:
    start, end = (scale.place(np.clip(edge - begin, 0, length)) for edge in (cover.start, cover.end))
    seen = cover.start < begin + length
    merged = Cover.of(start[seen], np.maximum(end, start + 100 / _BAR_GRID)[seen])
    return [
        Mark(round(a, 2), width=round(b - a, 2))
        for a, b in zip(merged.start.tolist(), merged.end.tolist(), strict=True)
    ]


def _lane_name(key: Key) -> str:
    kind, name = key
    if kind == "op":
        return wording.shorten(name)
    return _WAIT_NAMES.get(name) or wording.phrase(Part(kind, name, 0))


def _timelines(facts: Facts, explainer: Explainer, round_: int) -> Timelines:
    excess = explainer.excess(round_)
    rounds, breakdowns = [round_, excess.usual.round], [excess.breakdown, excess.usual.nearest]
    sizes = [breakdown.parts for breakdown in breakdowns]
    largest = {key: max(size.get(key, 0) for size in sizes) for size in sizes for key in size}
    least = _LEAST_LANE * facts.latency[rounds].min()
    keys = [key for key in sorted(largest, key=lambda key: -largest[key])[:_TIMELINE_ROWS] if largest[key] > least]
    covers = [_stretches(breakdown, keys) for breakdown in breakdowns]
    begins, lengths = facts.rounds["start"][rounds].tolist(), facts.latency[rounds].tolist()
    one_scale = lengths[0] <= _MOST_SQUEEZE * lengths[1]
    scales = [_Scale(0, max(lengths[0] if one_scale else length, 1)) for length in lengths]

    lanes = []
    for index, key in enumerate([*keys, None]):
        slowest, median = (_bars(covers[side][index], begins[side], lengths[side], scales[side]) for side in (0, 1))
        if key:
            (kind, full_name), name = key, _lane_name(key)
            times = [size.get(key, 0) for size in sizes]
        else:
            kind, full_name, name = "op", "", "other ops"
            times = [sum(t for part, t in size.items() if part[0] == "op" and part not in keys) for size in sizes]
        if max(times) > least:
            lanes.append(
                Lane(name, full_name, kind, key == excess.top, (slowest, median), (ms(times[0]), ms(times[1])))
            )
    return Timelines(
        lanes,
        one_scale,
        (scales[0].ticks(), scales[1].ticks()),
        widths=(100.0, float(scales[1].place(np.array(lengths[1])))),
        stretches=(Stretch(ms(begins[0]), ms(lengths[0])), Stretch(ms(begins[1]), ms(lengths[1]))),
    )
