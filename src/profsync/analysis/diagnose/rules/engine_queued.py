"""queued in an LLM engine: requests waited to be admitted, for a slot, for the KV cache, or behind other prompts."""

from __future__ import annotations

from collections.abc import Iterator

from profsync.analysis.columns import NS_PER_MS
from profsync.analysis.diagnose.case import Case
from profsync.analysis.diagnose.rule import ENGINE_METRICS, Candidate, Proof, Rule, Words, generates
from profsync.analysis.measure.engine import Backlog, backlog_of, gained, most_running, noticed_delay, preemptions
from profsync.analysis.measure.facts import Facts
from profsync.vitals import Vital

_WAITED = "requests queued for {wait:time} on average before their first token, "
_SEEN = ["up to {waiting:,} waited while up to {running:,} ran", "the KV cache was up to {kv_cache:share} full"]
_WORDS = {
    "slots": Words(_WAITED + "for lack of a slot", [*_SEEN, "it has {slots:slot}"]),
    "kv_cache": Words(_WAITED + "for lack of room in the KV cache", _SEEN),
    "prompts": Words(
        _WAITED + "while other prompts were read", [*_SEEN, "the mean step read {read:,.0f} tokens of prompts"]
    ),
}
_SHORTEST_WAIT = 100 * NS_PER_MS
_FULL, _HALF_FULL = 0.9, 0.5  # Of the KV cache, with one more request of the mean size, and without.
_PROMPT_BOUND = 512  # Tokens in the mean step. Neither server's default budget is under 2,048.


def _find(case: Case) -> Iterator[Candidate]:
    facts = case.facts
    backlog = backlog_of(facts)
    if backlog is None:
        return
    still_waiting = facts.readings[Vital.WAITING].values[-1]
    requests = max(gained(facts, Vital.FIRST_TOKENS) + still_waiting, backlog.at_most)
    wait = backlog.total / requests
    slots = round(facts.readings[Vital.SLOTS].values.max(initial=0)) or None
    read = gained(facts, Vital.PROMPT_TOKENS) / max(gained(facts, Vital.STEPS), 1)
    form, is_a_guess = _lacking(facts, backlog, slots, read)
    preempted = preemptions(facts)
    is_preemption = preempted and (form != "slots" or preempted >= backlog.at_most)  # Its rule tells of these waits.
    if wait < _SHORTEST_WAIT or is_preemption:
        return
    yield Candidate(
        form=form,
        proof=Proof.MEASURED,
        share=wait / (wait + noticed_delay(facts)),
        subject=form,
        has_lookalike=is_a_guess,
        unseen=round(requests),
        hides=wait,
        lost=backlog.total,
        figures={
            "wait": wait,
            "waiting": backlog.at_most,
            "running": round(most_running(facts)),
            "kv_cache": backlog.kv_cache,
            "slots": slots,
            "read": read,
        },
    )


def _lacking(facts: Facts, backlog: Backlog, slots: int | None, read: float) -> tuple[str, bool]:
    """Return the form, and whether only the others' being ruled out speaks for it."""
    running = max(most_running(facts), 1)
    if slots and running >= slots:
        return "slots", False
    if backlog.kv_cache >= _HALF_FULL and backlog.kv_cache * (1 + 1 / running) >= _FULL:
        return "kv_cache", False
    if read >= _PROMPT_BOUND:
        return "prompts", False
    if slots:  # SGLang keeps room for tokens yet to come, which its gauge leaves out.
        return "kv_cache", True
    return "slots", False


RULE = Rule(
    code="queued",
    name="a queue before the runtime",
    applies=generates,
    needs=[ENGINE_METRICS],
    find=_find,
    words=_WORDS,
)
