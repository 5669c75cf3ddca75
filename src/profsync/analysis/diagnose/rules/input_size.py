"""input_size: a round had more to do. Its rows or shapes are on record, or most of its ops grew together."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from profsync.analysis.columns import mostly
from profsync.analysis.diagnose.case import Case
from profsync.analysis.diagnose.rule import (
    A_USUAL_ROUND,
    FEW,
    OPS,
    Candidate,
    Figures,
    Proof,
    Rule,
    Words,
    generates,
    has_rounds,
)
from profsync.analysis.measure.breakdown import Excess
from profsync.analysis.measure.growth import Growth
from profsync.analysis.read import frameworks
from profsync.analysis.read.frameworks import Role
from profsync.analysis.read.frameworks.middleware import is_queue, without_line
from profsync.analysis.results import IDLE
from profsync.trace.model import Column

_HEADLINE = "a bigger input made {some} take {took}"
_WORDS = {
    "rows": Words(
        _HEADLINE, ["one had {rows:,} rows against a usual {usual:,}", "they were split over {split} batches"]
    ),
    "shapes": Words(_HEADLINE, ["in one, op {op:op} was given {size:,} against {usual:,} in dimension {dimension}"]),
    "repeats": Words(
        "running the same ops more often made {some} take {took}",
        ["in one, most ops ran {factor:times} as often as usual", "that was in {path}"],
    ),
    "growth": Words(
        _HEADLINE,
        [
            "in one, the ops grew together, to {factor:times} their usual time, and the {unit}s around it did not",
            "{with_cores:if}it did not wait for a core",
            "{contended:if}the cores were contended, which stretches every op too",
            "{bunched:if}they came close together, so a slow spell of the machine would look the same",
        ],
    ),
    "growth_or_version": Words(
        "a bigger input, or a bigger version of the model, made {some} take {took}",
        ["in one, the ops grew to {factor:times} their usual time, but some far more than others"],
    ),
}
_STALLED = 0.25  # How likely a call is to be stalled, in a round in which another one was.
_BIGGER = 2  # Times the usual rows, calls or time.
_ONE_SPELL = 0.1  # Of the window. Rounds that come at random spread their middle half over five times as much.


def _find(case: Case) -> Iterator[Candidate]:
    facts = case.facts
    for number, group in enumerate(facts.groups):
        if facts.size[group.members].any():  # In a batch, each request's ops are those of all the others too.
            yield from _by_rows(case, group.members)
            continue
        growths = [growth for growth in case.growths if facts.group[growth.excess.round] == number]
        shapes = [growth for growth in growths if 2 * growth.by_shapes >= case.cores.own_extra[growth.excess.round]]
        repeats = [growth for growth in growths if growth.repeats >= _BIGGER]
        grown = [growth for growth in growths if case.grew_all_over(growth) and not growth.same_shapes]
        if _stand_out(case, shapes):
            biggest = max(shapes, key=lambda growth: growth.by_shapes)
            if biggest.bigger:
                yield _candidate("shapes", Proof.RECORDED, shapes, vars(biggest.bigger))
        elif repeats:
            figures = {"factor": repeats[0].repeats, "path": _call_path(case, repeats[0].excess)}
            yield _candidate("repeats", Proof.RECORDED, repeats, figures)
        elif _stand_out(case, grown):
            yield _by_growth(case, grown, has_model_id=group.has_model_id)


def _call_path(case: Case, excess: Excess) -> str | None:
    """The spans that hold most of a round's extra time, from the outermost in."""
    pieces = case.facts.pieces_of(excess.round)
    spans = pieces[(pieces["role"] == Role.SPAN) & mostly(pieces["end"] - pieces["start"], excess.extra)]
    names = (case.facts.source.labels[label] for label in spans["label"][np.argsort(spans["start"] - spans["end"])])
    holding = [name for name in names if not is_queue(name)]
    return " > ".join(dict.fromkeys(map(without_line, holding))) or None


def _stand_out(case: Case, growths: Sequence[Growth]) -> bool:
    """Any healthy server's longer inputs take up to twice as long."""
    rounds = [growth.excess.round for growth in growths]
    return bool(rounds and np.median(case.timeline.latency[rounds] / case.timeline.median[rounds]) >= _BIGGER)


def _candidate(form: str, proof: Proof, growths: Sequence[Growth], figures: Figures) -> Candidate:
    hit = np.array([growth.excess.round for growth in growths])
    return Candidate(form=form, proof=proof, hit=hit, added=np.array(list(map(_added, growths))), figures=figures)


def _added(growth: Growth) -> float:
    """Return its extra time less any wait for others' ops. At most, all of it grew as its ops did."""
    excess = growth.excess
    queued = max(excess.grown["wait", IDLE], 0) * excess.breakdown.crowded
    return min(excess.extra - queued, excess.usual.latency * (growth.whole - 1))


def _by_growth(case: Case, growths: Sequence[Growth], *, has_model_id: bool) -> Candidate:
    # Two versions of a model have the same op names, but its layers seldom grow alike.
    uneven = np.median([growth.whole / growth.together for growth in growths]) > _BIGGER
    could_be_version = bool(uneven) and not has_model_id and frameworks.is_tf_serving(case.facts.source.trace)
    early, late = np.percentile([case.timeline.start[growth.excess.round] for growth in growths], [25, 75])
    bunched = len(growths) >= FEW and bool(late - early < _ONE_SPELL * case.timeline.extent)
    rounds = [growth.excess.round for growth in growths]
    least_starved = np.min(case.cores.most_starved[rounds] / case.timeline.latency[rounds])
    contended = case.cores.are_full or bool(least_starved > _STALLED)
    with_cores = case.cores.measured and not contended
    figures = {"factor": growths[0].whole, "with_cores": with_cores, "contended": contended, "bunched": bunched}
    found = _candidate("growth_or_version" if could_be_version else "growth", Proof.PATTERN, growths, figures)
    # The call that grew the most is left out, so most of the others must each have met a stall of their own.
    chance = _STALLED ** float(np.median([growth.witnesses for growth in growths]))
    return replace(found, chance=chance, has_lookalike=could_be_version or bunched or contended)


def _by_rows(case: Case, members: Column) -> Iterator[Candidate]:
    facts, timeline = case.facts, case.timeline
    rows = facts.size[members]
    usual = max(float(np.median(rows)), 1)
    hit = members[rows >= _BIGGER * usual]
    # The rows must tell in all that have as many, and not only in a few that stalled.
    sizes = [size for size in np.unique(facts.size[hit]) if timeline.is_slow[members[rows >= size]].mean() > 0.5]
    hit = hit[np.isin(facts.size[hit], sizes) & timeline.is_slow[hit]]
    if not len(hit):
        return
    biggest = int(hit[np.argmax(facts.size[hit])])
    split = len(np.unique(facts.tasks_of(biggest)["batch"]))
    waited_longer = np.maximum(timeline.batch_wait - timeline.usual(timeline.batch_wait), 0)
    yield Candidate(
        form="rows",
        proof=Proof.RECORDED,
        hit=hit,
        added=(timeline.extra - waited_longer)[hit],
        figures={"rows": int(facts.size[biggest]), "usual": round(usual), "split": split if split > 1 else None},
    )


RULE = Rule(
    code="input_size",
    name="a bigger input",
    applies=lambda case: has_rounds(case) and not generates(case),  # Its steps tell their tokens.
    needs=[A_USUAL_ROUND, OPS],
    find=_find,
    words=_WORDS,
)
