"""Puts a ruling into words, by filling in its rule's templates and its rows of advice.

`{name:spec}` takes a figure. Beside Python's own specs there are those in `_SPECS`, and a noun, which counts it. `if`
and `unless` write nothing, and only decide whether the clause is given.
"""

from __future__ import annotations

import itertools
import re
import statistics
import string
from collections.abc import Callable, Iterable
from typing import Any

from profsync.analysis.columns import ms
from profsync.analysis.diagnose.advice import advice_for
from profsync.analysis.diagnose.arbiter import Ruling
from profsync.analysis.diagnose.rule import FEW, Figures
from profsync.analysis.present import wording
from profsync.analysis.results import Diagnosis, Part
from profsync.units import format_count
from profsync.workers.server import Server

_NOUN = re.compile(r"[a-z]{2}[a-z ]+")
_TIMES_LISTED = 4
_EVEN = 1.15  # The longest gap against the shortest.


def _time(nanoseconds: float) -> str:
    return wording.time(ms(nanoseconds))


_SPECS: dict[str, Callable[[Any], str]] = {
    "time": _time,
    "offset": lambda nanoseconds: f"{ms(nanoseconds):,.0f} ms",
    "share": wording.share,
    "times": wording.times,
    "often": lambda count: "once" if count == 1 else f"{count:,} times",
    "op": wording.shorten,
    "part": lambda key: wording.phrase(Part(key[0], key[1], 0)),
}


def diagnosis_of(ruling: Ruling, unit: str, *, among_groups: bool) -> Diagnosis:
    figures = {**ruling.setup.figures, **_figures_of(ruling, unit, among_groups), **ruling.figures}

    def filled(templates: Iterable[str]) -> str:
        clauses = (_fill(template, figures, ruling.setup.server) for template in templates)
        return "; ".join(clause for clause in clauses if clause)

    headline = filled([ruling.words.headline])
    if ruling.confidence == "low":
        headline = f"unsure: {headline}"
    if ruling.victims:
        headline += f"; {ruling.victims:,} more queued behind"
    return Diagnosis(
        code=ruling.code,
        group=ruling.group,
        subject=ruling.subject,
        count=ruling.hit + ruling.victims + ruling.unseen,
        extra_ms=None if ruling.extra is None else ms(ruling.extra),
        confidence=ruling.confidence,
        summary=wording.sentence(headline),
        evidence=filled([*ruling.words.seen, "that came about every {period:time}"]),
        advice=filled(advice_for(ruling.code, ruling.form, ruling.setup.kind)),
        offsets_ms=tuple(map(ms, ruling.offsets)),
        experiment=ruling.experiment,
    )


def _fill(template: str, figures: Figures, server: Server) -> str | None:
    """Return None if it lacks a figure, or its condition does not hold."""
    text = ""
    for literal, name, spec, _ in string.Formatter().parse(template):
        text += literal
        if name is None:
            continue
        value = figures.get(name)
        if name == "now":
            text += _in_force(server, spec or "")
        elif spec in ("if", "unless"):
            if bool(value) != (spec == "if"):
                return None
        elif value is None:
            return None
        else:
            text += _spelt(value, str(figures["unit"]) if spec == "unit" else spec or "")
    return text


def _spelt(value: Any, spec: str) -> str:
    if spec in _SPECS:
        return _SPECS[spec](value)
    if _NOUN.fullmatch(spec):
        return format_count(value, spec)
    if isinstance(value, list):
        return wording.listed([str(item) for item in value], len(value))
    return format(value, spec)


def _in_force(server: Server, setting: str) -> str:
    value = f"{server.cpu_limit:g}" if setting == "cpu_limit" and server.cpu_limit else server.in_force(setting)
    return f" (now {value})" if value else ""


def _figures_of(ruling: Ruling, unit: str, among_groups: bool) -> Figures:
    """Return what any template may use. It is of the rounds that the arbiter left to the cause."""
    figures = {"unit": unit, "subject": ruling.subject, "hit": ruling.hit, "extra": ruling.extra or 0}
    starts = wording.listed([f"{ms(start):,.0f}" for start in ruling.offsets[:_TIMES_LISTED]], _TIMES_LISTED)
    figures["at"] = f"at {starts} ms, and later" if ruling.offsets[_TIMES_LISTED:] else f"at {starts} ms"
    if ruling.took:
        middle, longest, median = ruling.took
        worst = f" (one {_time(longest)})" if longest > 1.5 * middle else ""
        against = f" against a median of {_time(median)}" if middle > 1.2 * median else ""
        figures |= {"took": _time(middle) + worst + against, "median": median, "period": _period(ruling)}
        figures["some"] = _some(ruling, unit) + (f" of {ruling.group}" if ruling.group and among_groups else "")
    return figures


def _period(ruling: Ruling) -> float | None:
    """Trouble that comes at even times has a timer behind it. Rounds that overlap count as one."""
    gaps = [
        later - earlier for earlier, later in itertools.pairwise(ruling.offsets) if later - earlier > ruling.took[1]
    ]
    return statistics.median(gaps) if len(gaps) >= FEW and max(gaps) < _EVEN * min(gaps) else None


def _some(ruling: Ruling, unit: str) -> str:
    if ruling.of == 1:
        return f"the only {unit}"
    if ruling.hit == ruling.of:
        return f"all {format_count(ruling.of, unit)}"
    some = f"{ruling.hit:,} of {format_count(ruling.of, unit)}"
    return f"at least {some}" if ruling.partly_counted else some
