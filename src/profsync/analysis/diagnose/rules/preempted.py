"""preempted: an LLM engine's KV cache ran out, so it put running requests back into its queue."""

from __future__ import annotations

from collections.abc import Iterator

from profsync.analysis.diagnose.case import Case
from profsync.analysis.diagnose.rule import ENGINE_METRICS, Candidate, Proof, Rule, Words, generates
from profsync.analysis.measure.engine import backlog_of, most_running, noticed_delay, preemptions
from profsync.vitals import Vital

_WORDS = {
    "kv_cache": Words(
        "the KV cache ran out, so {preempted:running request} had to stop and wait, and then be computed again",
        [
            "requests waited {waited:time} in all, up to {waiting:,} at once",
            "the cache was up to {kv_cache:share} full, with up to {running:,} running",
        ],
    )
}


def _find(case: Case) -> Iterator[Candidate]:
    facts = case.facts
    preempted = preemptions(facts)
    if not preempted:
        return
    backlog, running = backlog_of(facts), round(most_running(facts))
    waited = max(backlog.total if backlog else 0, preempted * noticed_delay(facts))
    yield Candidate(
        form="kv_cache",
        proof=Proof.MEASURED,
        share=1,  # Each one is felt.
        subject="kv_cache",
        unseen=preempted,
        hides=waited / preempted,
        lost=waited,
        figures={
            "preempted": preempted,
            "waited": backlog.total if backlog else None,
            "waiting": backlog.at_most if backlog else None,
            "kv_cache": facts.readings[Vital.KV_CACHE].values.max(initial=0) or None,
            "running": running,
            "fitting": running * 3 // 4 or None,
        },
    )


RULE = Rule(code="preempted", name="preemption", applies=generates, needs=[ENGINE_METRICS], find=_find, words=_WORDS)
