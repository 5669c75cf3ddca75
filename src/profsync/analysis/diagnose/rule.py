"""What a rule is, and what it hands to the arbiter."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto

import numpy as np

from profsync.analysis.columns import Cover
from profsync.analysis.diagnose.case import Case
from profsync.analysis.measure.engine import has_metrics, is_engine
from profsync.analysis.results import Experiment
from profsync.trace.model import Column

Figures = Mapping[str, object]

FEW = 3  # What happens this often is no accident.
_FEWEST_TO_COMPARE = 5


class Proof(IntEnum):
    """What a candidate rests on. Of two that explain one round, the earlier gets it."""

    RECORDED = auto()  # The trace holds the cause itself: a compiler's event, a shape, a wait for a batch.
    MEASURED = auto()  # The vitals do.
    PATTERN = auto()  # The rounds look as that cause would leave them, which stalls can do by chance.
    PLACE = auto()  # The same, and it says only where the time went.
    SYMPTOM = auto()  # Any other cause brings it about too, so it counts only where none does.


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A cause that `added` so many nanoseconds to each of the rounds that it `hit`. It holds no sentence."""

    form: str  # Picks its words, and its advice.
    proof: Proof
    hit: Column = field(default_factory=lambda: np.zeros(0, int))
    added: Column = field(default_factory=lambda: np.zeros(0))
    subject: str | None = None
    figures: Figures = field(default_factory=dict)
    # Set for a cause that slows the usual round too: the part of the time that mending it would save.
    share: float | None = None
    # For a pattern or a place: how likely one stall of the machine is to look like this.
    chance: float = 0
    has_lookalike: bool = False  # Another cause would leave the same facts.
    during: Cover | None = None  # When it held others up, if not while its own rounds ran.
    # What no round's span shows: so many more rounds were delayed, by up to `hides`, and `lost` so much in all.
    unseen: int = 0
    hides: float = 0
    lost: float = 0
    experiment: Experiment | None = None


@dataclass(frozen=True)
class Words:
    """Templates, which present/sentences.py fills in. A clause of `seen` is left out if it lacks a figure."""

    headline: str
    seen: Sequence[str]


@dataclass(frozen=True)
class Need:
    """A fact that a rule cannot do without, and how to get it."""

    is_met: Callable[[Case], bool]
    how: str


@dataclass(frozen=True, kw_only=True)
class Rule:
    """`name` fits the sentence "ruled out: ...". Several rules may share a code."""

    code: str
    name: str
    applies: Callable[[Case], bool]
    needs: Sequence[Need] = ()
    find: Callable[[Case], Iterable[Candidate]]
    words: Mapping[str, Words]  # By form.


def has_rounds(case: Case) -> bool:
    return case.facts.unit is not None


def serves(case: Case) -> bool:
    return case.facts.unit == "request"


def generates(case: Case) -> bool:
    return is_engine(case.facts)


def batches(case: Case) -> bool:
    return len(case.facts.tasks) > 0


def has_device(case: Case) -> bool:
    return case.facts.totals.devices.main is not None


A_USUAL_ROUND = Need(lambda case: case.facts.count >= _FEWEST_TO_COMPARE, "a longer capture")
OPS = Need(lambda case: bool(case.facts.running.any()), "a trace with ops")
BATCHES = Need(lambda case: bool(case.queues), "a longer capture")
ENGINE_METRICS = Need(lambda case: has_metrics(case.facts), "the server's metrics, which profsync capture stores")
VITALS = "vitals: capture with --pod, or on the server's machine"
