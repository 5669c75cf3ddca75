"""Decides --fail-if-slower."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from profsync.analysis.compare import sentences
from profsync.analysis.compare.compare import FEWEST_ROUNDS, FEWEST_TO_FAIL
from profsync.analysis.compare.judge import SAME_WITHIN
from profsync.analysis.present.wording import listed, shorten
from profsync.analysis.results import Comparison, Finding, GroupChange
from profsync.errors import Code, Problem

_CAPTURE_AGAIN = "capture both again for longer, on one quiet machine at one load"


@dataclass(frozen=True)
class Gate:
    """`allowance` is a share. A `strict` gate passes only what it can show to be within that."""

    allowance: float
    strict: bool

    def problem(self, comparison: Comparison) -> Problem | None:
        for group in comparison.groups:
            if self._fails(group):
                allowed = f"slower than the base by more than the {self.allowance * 100:g}% allowed"
                message = f"{_name(comparison, group, ' is ')}{allowed}: {sentences.movement(group)}"
                if group.rise != group.slower_by:
                    message += f", which counts as {sentences.how_much(group.rise or 0)}"
                return Problem(Code.SLOWER_THAN_BASE, message, "start with the largest change in the report")
        # A gate that cannot judge must not pass.
        if sum(_count(group) for group in comparison.groups if group.slower_by is not None) < FEWEST_ROUNDS:
            message = f"the gate needs {FEWEST_ROUNDS} requests or steps of the same kind on each side"
            return Problem(Code.NO_EVENTS, message, "capture both for longer, with the same marks")
        if self.strict and (doubts := list(self._doubts(comparison))):
            return Problem(Code.TOO_NOISY, f"too noisy to tell: {listed(doubts, 3)}", _CAPTURE_AGAIN)
        return None

    def findings(self, comparison: Comparison) -> list[Finding]:
        if not (doubts := list(self._doubts(comparison))):
            return []
        return [Finding("noisy_comparison", f"the gate cannot be sure: {listed(doubts, 3)}", _CAPTURE_AGAIN)]

    def _fails(self, group: GroupChange) -> bool:
        return group.change == "slower" and (group.rise or 0) > self.allowance and _count(group) >= FEWEST_TO_FAIL

    def _doubts(self, comparison: Comparison) -> Iterator[str]:
        for group in comparison.groups:
            name = _name(comparison, group, "'s ") or "the "
            if self._fails(group):
                continue
            if group.change in ("unclear", "slower") and _count(group) < FEWEST_TO_FAIL:
                yield f"{name}{comparison.unit}s are too few"
            elif group.change != "faster" and group.percentile == "p50" and (high := _most(group)) > self.allowance:
                yield f"{name}median may have {'doubled' if high > 1 else f'risen by {high:.0%}'}"
            elif group.confidence == "low" and group.change != "unclear" and _count(group) >= FEWEST_ROUNDS:
                yield f"{name}ops are not the base's"
        yield from sentences.tail_rises(comparison, self.allowance)


def _most(group: GroupChange) -> float:
    if group.change == "same":
        return min(group.high or 0, SAME_WITHIN)
    return max(group.high or 0, group.rise or 0)


def _count(group: GroupChange) -> int:
    return min(group.base_latency.count, group.latency.count)


def _name(comparison: Comparison, group: GroupChange, then: str) -> str:
    return shorten(group.name) + then if comparison.groups[1:] else ""
