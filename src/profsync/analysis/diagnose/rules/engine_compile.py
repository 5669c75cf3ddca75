"""compile in an LLM engine, outside the traced steps: it stood still as a request with a short prompt began."""

from __future__ import annotations

from collections.abc import Iterator

from profsync.analysis.columns import NS_PER_MS
from profsync.analysis.diagnose.case import Case
from profsync.analysis.diagnose.rule import Candidate, Proof, Rule, Words, generates
from profsync.analysis.measure.engine import LONG_PROMPT, standstills

_WORDS = {
    "untraced": Words(
        "the engine made no step for about {length:time} as a request began, as when it compiles for a new sampling "
        "option",
        ["only its metrics show that, since it came before the traced steps", "no long prompt was read then"],
    )
}
_SHORTEST_COMPILE = 700 * NS_PER_MS


def _find(case: Case) -> Iterator[Candidate]:
    began = [still for still in standstills(case.facts) if still.first_tokens and still.prompt_tokens < LONG_PROMPT]
    if found := [still for still in began if still.length >= _SHORTEST_COMPILE]:
        longest = max(still.length for still in found)
        yield Candidate(
            form="untraced",
            proof=Proof.MEASURED,
            share=1,
            has_lookalike=True,  # A collection of garbage, or a stall of the machine.
            unseen=len(found),
            hides=longest,
            lost=sum(still.length * still.streams for still in found),
            figures={"length": longest},
        )


RULE = Rule(code="compile", name="compiling", applies=generates, find=_find, words=_WORDS)
