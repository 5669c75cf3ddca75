"""The vitals as strips to draw under the latency over time. Positions are percentages of a strip's width and height."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from profsync.analysis.columns import ms
from profsync.analysis.measure.readings import Curve, Readings
from profsync.analysis.present import captions, wording
from profsync.trace.model import Column
from profsync.units import format_size
from profsync.vitals import Vital

_BINS = 200


@dataclass(frozen=True)
class Line:
    """`points` are those of an SVG polyline, and `style` is its CSS class."""

    title: str
    style: str
    points: str


@dataclass(frozen=True)
class Strip:
    """It runs from zero up to `top`."""

    title: str
    top: str
    lines: list[Line]


def _rate(curve: Curve, edges: Column) -> Column:
    rates: Column = curve.rise(edges[:-1], edges[1:]) / np.diff(edges)
    return rates


def _peak(curve: Curve, edges: Column) -> Column:
    """The highest reading in each bin, so that a spike is not lost in a long window."""
    peaks: Column = np.interp((edges[:-1] + edges[1:]) / 2, curve.at, curve.values)
    inside = (curve.at >= edges[0]) & (curve.at < edges[-1])
    np.maximum.at(peaks, np.searchsorted(edges, curve.at[inside], "right") - 1, curve.values[inside])
    return peaks


def _spell_time(nanoseconds: float) -> str:
    return wording.time(ms(nanoseconds))


@dataclass(frozen=True)
class _Kind:
    """`lines` are each a series, its title and its style. A strip that is not `shown_idle` is left out if all zero."""

    title: str
    lines: tuple[tuple[str, str, str], ...]
    per_bin: Callable[[Curve, Column], Column]
    spell: Callable[[float], str]
    shown_idle: bool = True


_KINDS = (
    _Kind(
        "The server's CPU, in cores",
        (
            (Vital.ON_CORE, "used", "op"),
            (Vital.WAITING_FOR_CORE, "waited for", "slow"),
            (Vital.THROTTLED, "throttled", "communication"),
        ),
        _rate,
        captions.cores,
    ),
    _Kind(
        "The node's CPU, in cores",
        ((Vital.NODE_BUSY, "busy", "op"), (Vital.NODE_STOLEN, "stolen", "slow")),
        _rate,
        captions.cores,
    ),
    _Kind("A fixed loop on the server's core", ((Vital.LOOP, "its time", "op"),), _peak, _spell_time),
    _Kind("An empty call", ((Vital.EMPTY_CALL, "its time", "op"),), _peak, _spell_time),
    _Kind("Empty calls", ((Vital.REJECTED, "rejected", "slow"),), _peak, lambda top: "", shown_idle=False),
    _Kind("Requests", ((Vital.RUNNING, "running", "op"), (Vital.WAITING, "waiting", "slow")), _peak, "{:,.0f}".format),
    _Kind("The KV cache", ((Vital.KV_CACHE, "in use", "op"),), _peak, wording.share),
    _Kind("The server's memory", ((Vital.RESIDENT, "resident", "op"),), _peak, lambda top: format_size(round(top))),
)


def draw_vitals(readings: Readings, start: float, end: float) -> list[Strip]:
    """Of what was read between these times."""
    edges = np.linspace(start, end, _BINS + 1)
    middles = (edges[:-1] + edges[1:]) / 2
    across = 100 * (middles - start) / (end - start)
    strips = []
    for kind in _KINDS:
        drawn = []
        for name, title, style in kind.lines:
            curve = readings[name]
            if curve and (was_read := (middles >= curve.at[0]) & (middles <= curve.at[-1])).any():
                drawn.append((title, style, across[was_read], kind.per_bin(curve, edges)[was_read]))
        top = max((float(values.max()) for *_, values in drawn), default=0)
        if top or (drawn and kind.shown_idle):
            lines = [Line(title, style, _points(x, 100 * y / (top or 1))) for title, style, x, y in drawn]
            strips.append(Strip(kind.title, kind.spell(top), lines))
    return strips


def _points(across: Column, up: Column) -> str:
    return " ".join(f"{x:.1f},{100 - y:.0f}" for x, y in zip(across.tolist(), up.tolist(), strict=True))
