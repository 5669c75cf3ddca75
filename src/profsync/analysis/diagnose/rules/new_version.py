"""new_version: requests take longer since another version of their model took over."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from profsync.analysis.columns import mostly
from profsync.analysis.diagnose.case import Case
from profsync.analysis.diagnose.rule import A_USUAL_ROUND, Candidate, Proof, Rule, Words, serves
from profsync.analysis.measure.breakdown import Key
from profsync.analysis.measure.first_runs import loaded_version, loads_of
from profsync.analysis.measure.groups import Group
from profsync.analysis.measure.timeline import SLOW
from profsync.trace.model import Column

_HEADLINE = "requests take {after:time} against {before:time} since {since:offset}, when {version} {took_over}"
_SEEN = [
    "{later:request} since then spent {more:time} more in ops than the {earlier:,} before",
    "op {op:op} grew the most",
    "{unproved:if}no load is on record, so a lasting change in the inputs or the machine would look the same",
    "{crowded:if}more of them ran at once, which would look the same",
]
_WORDS = {"slower": Words(_HEADLINE, _SEEN)}
_FEWEST = 8  # On each side of the change.
_CROWDED = 3  # Ops can take this many times as long among many others, as in the queue that a load leaves behind.
_VERSION = re.compile(r":\d+$")


def _find(case: Case) -> Iterator[Candidate]:
    facts = case.facts
    loaded = bool(loads_of(facts).total or (facts.metrics and facts.metrics.loads))
    work = np.maximum(facts.running - case.cores.starved, 1)
    for new in facts.groups:
        old = next((old for old in facts.groups if _takes_over(case, old, new)), None)
        if old:
            named = new.name if new.has_model_id else None
            yield from _if_slower(case, work, old.members, new.members, named, proved=loaded or new.has_model_id)
        elif not new.has_model_id and len(new.members) >= 2 * _FEWEST and (loaded or case.cores.measured):
            before, after = np.split(new.members, [_change_in(case, new.members, work)])
            yield from _if_slower(case, work, before, after, None, proved=loaded)


def _takes_over(case: Case, old: Group, new: Group) -> bool:
    """Whether one group's traffic moved to another. Without `model_id`, it must have ended as the other's began."""
    start = case.timeline.start
    if old is new or min(len(old.members), len(new.members)) < _FEWEST:
        return False
    if old.has_model_id and new.has_model_id:
        same_model = _VERSION.sub("", old.name) == _VERSION.sub("", new.name)
        return same_model and bool(start[new.members[0]] > start[old.members[_FEWEST - 1]])
    return bool(start[old.members[-3]] < start[new.members[2]])


def _change_in(case: Case, members: Column, work: Column) -> int:
    """Return how many came before the load, or else the split that best parts short rounds from long ones."""
    loads = loads_of(case.facts)
    if loads.total:
        return int(np.searchsorted(case.timeline.start[members], loads.end[-1]))
    ranks = np.argsort(np.argsort(work[members]))
    return int(np.argmin(np.cumsum(ranks - ranks.mean()))) + 1


def _if_slower(
    case: Case, work: Column, before: Column, after: Column, name: str | None, *, proved: bool
) -> Iterator[Candidate]:
    facts = case.facts
    if min(len(before), len(after)) < _FEWEST:
        return
    # Load and neighbours leave the fastest rounds alone, and a bigger model does not. It must last to the end, too.
    old, new = (np.percentile(work[rounds], [25, 50]) for rounds in (before, after))
    latest = np.median(work[after[-_FEWEST:]])
    more = new[1] - old[1]
    if min(new[0] - old[0], latest - old[1]) < more / 2 or more <= 0 or (not proved and new[0] < SLOW * old[1]):
        return
    if not proved and case.could_be_page_faults(after, np.full(len(after), more)):
        return
    was_crowded, is_crowded = (mostly(np.median(case.timeline.beside[rounds]), 1) for rounds in (before, after))
    crowded = bool(is_crowded and not was_crowded and new[0] < _CROWDED * old[1])
    version = loaded_version(facts)
    latency = [float(np.median(facts.latency[rounds])) for rounds in (before, after)]
    yield Candidate(
        form="slower",
        proof=Proof.RECORDED,
        hit=after,
        added=np.full(len(after), more),
        share=more / (latency[0] + more),
        subject=name,
        has_lookalike=crowded or not proved,
        figures={
            "version": name or ("a new version" if version is None else f"version {version}"),
            "took_over": "took over" if proved else "may have taken over",
            "before": latency[0],
            "after": latency[1],
            "since": case.timeline.start[after[0]],
            "earlier": len(before),
            "later": len(after),
            "more": more,
            "op": _most_grown_op(case, before, after),
            "unproved": not proved,
            "crowded": crowded,
        },
    )


def _most_grown_op(case: Case, before: Column, after: Column) -> str | None:
    def parts(rounds: Column) -> dict[Key, float]:
        middle = rounds[np.argsort(case.facts.running[rounds])[len(rounds) // 2]]
        return case.explainer.excess(int(middle)).breakdown.parts

    old, new = parts(before), parts(after)
    grown = {key[1]: time - old.get(key, 0) for key, time in new.items() if key[0] == "op"}
    return max(grown, key=grown.__getitem__, default=None)


RULE = Rule(
    code="new_version", name="a slower version", applies=serves, needs=[A_USUAL_ROUND], find=_find, words=_WORDS
)
