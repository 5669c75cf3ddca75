"""model_load: a model's version loaded, which held up requests or left the first ones to start cold."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from profsync.analysis.columns import NS_PER_MS
from profsync.analysis.diagnose.case import PREEMPTION, Case
from profsync.analysis.diagnose.rule import Candidate, Proof, Rule, Words, serves
from profsync.analysis.measure.first_runs import loaded_version, loads_of, set_ups
from profsync.analysis.read import frameworks
from profsync.analysis.read.frameworks import Sign

_SEEN = [
    "a loader ran {types} from {began:offset} to {ended:offset}, and reading its graph shows in no trace",
    "the server counted a load of {path}, which took {counted:time}",
]
_WORDS = {
    "delayed": Words("{version} loaded {at}, and delayed {some}, which took {took}", _SEEN),
    "no_warmup": Words("{version} loaded with no warmup, so {some} then started cold", _SEEN),
}


def _find(case: Case) -> Iterator[Candidate]:
    facts, timeline = case.facts, case.timeline
    loads, counted = loads_of(facts), facts.metrics.loads if facts.metrics else ()
    if not loads.total and not counted:
        return
    version, signs = loaded_version(facts), facts.signs[Sign.LOAD]
    figures: dict[str, object] = {"version": "a model version" if version is None else f"version {version}"}
    if loads.total:
        labels = (facts.source.labels[label] for label in signs["label"].tolist() if label >= 0)
        types = list(dict.fromkeys(frameworks.split_op(label)[1] for label in labels))
        figures |= {"types": types[:3] or None, "began": loads.start[0], "ended": loads.end[-1]}
    if counted:
        figures |= {"path": counted[0].path, "counted": counted[0].ms * NS_PER_MS}
    load = Candidate(form="", proof=Proof.RECORDED, subject=counted[0].path if counted else None, figures=figures)

    during = timeline.during(loads)
    elsewhere = np.sort(timeline.extra[during == 0])[-3:]  # Two can be accidents.
    least = np.maximum(max(2 * elsewhere[:1].sum(), case.stall / 2), timeline.median)
    delayed = np.flatnonzero((2 * during > timeline.extra) & (case.cores.own_extra > least))
    if len(delayed):
        yield replace(load, form="delayed", hit=delayed, added=timeline.extra[delayed], during=loads)

    since = loads.start[0] if loads.total else 0
    cold = [found for found in set_ups(facts, timeline) if timeline.start[found.round] > since]
    if cold:  # It takes no round from cold_start, and costs as much.
        hit = np.array([found.round for found in cold])
        lost = sum(min(found.most, 4 * PREEMPTION) for found in cold)
        yield replace(load, form="no_warmup", hit=hit, added=np.zeros(len(hit)), share=1, lost=lost)


RULE = Rule(code="model_load", name="a model loading", applies=serves, find=_find, words=_WORDS)
