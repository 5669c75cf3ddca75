"""Decides among the rules' candidates: which gets each round, who only queued behind it, how sure it is, and the order.

Candidates are heard in order of proof, the firm ones first. A slow round has one cause, so each is judged on the rounds
that are left.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from profsync.analysis.columns import NS_PER_MS, Cover, at_least, mostly
from profsync.analysis.diagnose.case import PREEMPTION, Case
from profsync.analysis.diagnose.rule import FEW, Candidate, Figures, Proof, Rule, Words
from profsync.analysis.diagnose.rules import all_rules
from profsync.analysis.diagnose.setup import Setup, setup_of
from profsync.analysis.measure.timeline import DOUBLED
from profsync.analysis.results import Check, Confidence, Experiment
from profsync.trace.model import Column

# Shares of the time: from which a cause is named, and from which firmly. A device's time is dear, and plain to see.
ON_A_CPU, ON_A_DEVICE = (0.2, 0.3), (0.1, 0.2)
_FELT = NS_PER_MS
# How likely the machine's stalls are to make a pattern: up to which it is named, and up to which firmly.
_UNLIKELY, _BEYOND_CHANCE = 0.01, 0.001
_LEAST_CHANCE = 0.02
_PATTERNS = (Proof.PATTERN, Proof.PLACE)
_FAR_LONGER = 3  # Times any stall of the machine. Then it takes no pattern to tell.
_LEAST_GUESS = 0.1  # Of the costliest cause. An unsure one that cost less is not worth the reader's time.
_MOST_RULINGS = _MOST_OFFSETS = 10
_MOST_EPISODES = 30  # Enough for any test of chance.

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Ruling:
    """A cause that stands. It `hit` so many `of` its group's rounds. Times are nanoseconds."""

    code: str
    form: str
    words: Words
    confidence: Confidence
    subject: str | None
    figures: Figures
    setup: Setup
    group: str | None = None
    hit: int = 0
    of: int = 0
    partly_counted: bool = False  # More rounds were slow than were looked into.
    victims: int = 0
    unseen: int = 0
    extra: float | None = None
    took: Sequence[float] = ()  # The median and the longest of those that it hit, and their group's median.
    offsets: Sequence[float] = ()
    cost: float = 0
    hides: float = 0
    experiment: Experiment | None = None


@dataclass(frozen=True)
class Judgement:
    """`cause_of` has each round's ruling, as an index into `accepted`, or -1. `failed` has the rules that raised.

    `checked` says what became of each cause that no ruling names.
    """

    accepted: Sequence[Ruling]
    cause_of: Column
    checked: Sequence[Check]
    failed: Sequence[str]

    @property
    def rulings(self) -> list[Ruling]:
        return in_order(self.accepted)

    def ruling_of(self, round_: int) -> Ruling | None:
        ruling = self.accepted[self.cause_of[round_]] if self.cause_of[round_] >= 0 else None
        return ruling if any(ruling is listed for listed in self.rulings) else None


def judge(case: Case, rules: Iterable[Rule] | None = None) -> Judgement:
    waiting: list[tuple[Rule, Candidate]] = []
    needs: dict[str, str | None] = {}
    failed = []
    for rule in all_rules() if rules is None else rules:
        try:
            if not rule.applies(case):
                continue
            lacking = next((need.how for need in rule.needs if not need.is_met(case)), None)
            if lacking is None:
                waiting += [(rule, candidate) for candidate in rule.find(case)]
        except Exception:  # It costs its own answer, and not the report.
            _log.debug("the rule for %s failed", rule.code, exc_info=True)
            failed.append(rule.code)
            lacking = "a fix to its rule, which failed"
        needs[rule.code] = needs.get(rule.code) or lacking

    hearing = _Hearing(case)
    waiting.sort(key=lambda pair: (pair[1].proof, -pair[1].added.max(initial=0)))
    for wanted in ("high", "low"):
        waiting = [(rule, candidate) for rule, candidate in waiting if not hearing.admits(rule, candidate, wanted)]
    for rule, candidate in waiting:
        if candidate.proof in _PATTERNS and case.could_be_page_faults(candidate.hit, candidate.added):
            needs[rule.code] = "a capture without slow page faults"
    checked = [Check(code, "not_checked" if lacking else "ruled_out", lacking) for code, lacking in needs.items()]
    return Judgement(hearing.accepted, hearing.cause_of(), checked, failed)


def in_order(rulings: Iterable[Ruling]) -> list[Ruling]:
    """Return those that are worth listing: the firm ones first, and then the costliest."""
    ordered = sorted(rulings, key=weight, reverse=True)
    least = _LEAST_GUESS * ordered[0].cost if ordered else 0
    return [ruling for ruling in ordered if ruling.confidence == "high" or ruling.cost >= least][:_MOST_RULINGS]


def weight(ruling: Ruling) -> tuple[bool, float]:
    return ruling.confidence == "high", ruling.cost


def by_share(share: float, *, on_device: bool) -> Confidence | None:
    named, firmly = ON_A_DEVICE if on_device else ON_A_CPU
    if share < named:
        return None
    return "high" if share >= firmly else "low"


def _only(candidate: Candidate, kept: Column) -> Candidate:
    return replace(candidate, hit=candidate.hit[kept], added=candidate.added[kept])


class _Hearing:
    """One host's rounds, and what has been charged to each so far."""

    def __init__(self, case: Case) -> None:
        self._case, self._timeline = case, case.timeline
        self.accepted: list[Ruling] = []
        self._charged = np.full(case.facts.count, -1)  # The cause of a round's extra time.
        self._slowed_by = np.full(case.facts.count, -1)  # A cause that slows it as it does the usual round.
        self._steady: set[tuple[str, str | None]] = set()  # The codes and subjects of those.
        self._explained = np.zeros(case.facts.count)
        self._troubles = self._timeline.cover(np.zeros(0, int))  # When the accepted causes were at work.
        # A cause need not explain the time in which a round waited for a core, unless that is most of it.
        self._to_explain = np.maximum(case.cores.own_extra, self._timeline.extra / 2)
        self._in_ops = case.facts.running - self._timeline.usual_running - case.cores.more_starved

    def cause_of(self) -> Column:
        return np.where((self._charged < 0) & ~self._timeline.is_slow, self._slowed_by, self._charged)

    def admits(self, rule: Rule, candidate: Candidate, wanted: str) -> bool:
        """Accept a candidate if it earns this confidence or more on the rounds that are left."""
        candidate = replace(candidate, added=np.clip(candidate.added, 0, self._timeline.period[candidate.hit]))
        if (rule.code, candidate.subject) in self._steady and candidate.share is None:
            return False  # Its worst moments are no second cause.
        if candidate.proof is Proof.SYMPTOM and self._is_explained(candidate):
            return False
        if candidate.share is None:
            candidate, confidence = self._weigh_tail(candidate)
        else:
            confidence = self._weigh_steady(candidate, candidate.share)
        if confidence and candidate.has_lookalike:
            confidence = "low"
        if confidence is None or confidence not in (wanted, "high"):
            return False
        self._accept(rule, candidate, confidence)
        return True

    def _is_explained(self, candidate: Candidate) -> bool:
        claimed = candidate.added if candidate.added.any() else self._timeline.latency[candidate.hit]
        return bool(2 * np.minimum(self._explained[candidate.hit], claimed).sum() > claimed.sum())

    def _weigh_steady(self, candidate: Candidate, share: float) -> Confidence | None:
        on_device = self._case.facts.totals.devices.main is not None
        if not on_device and candidate.added.any() and np.median(candidate.added) < _FELT:
            return None
        return by_share(share, on_device=on_device)

    def _weigh_tail(self, candidate: Candidate) -> tuple[Candidate, Confidence | None]:
        """Return it with the rounds that are its own, and how sure that is."""
        hit, had_rounds = candidate.hit, len(candidate.hit) > 0
        candidate = _only(candidate, (self._charged[hit] < 0) & (2 * candidate.added >= self._to_explain[hit]))
        if not len(candidate.hit):
            stands_alone = candidate.during and not had_rounds and not self._is_in_trouble(candidate.during)
            return candidate, "high" if stands_alone else None
        if candidate.proof in _PATTERNS:
            candidate, confidence = self._against_chance(candidate)
            if confidence and self._case.could_be_page_faults(candidate.hit, candidate.added):
                confidence = "low"
        else:
            confidence = "high"
        if candidate.hides or confidence is None:
            return candidate, confidence
        share = candidate.added.sum() / max(self._timeline.latency[candidate.hit].sum(), 1)
        by_size = by_share(share, on_device=False) if candidate.added.max() >= _FELT else None
        return candidate, confidence if by_size == "high" else by_size

    def _is_in_trouble(self, when: Cover) -> bool:
        return bool(2 * self._troubles.within(when.start, when.end).sum() > when.total)

    def _against_chance(self, candidate: Candidate) -> tuple[Candidate, Confidence | None]:
        """Tell a pattern from the stalls that a machine scatters over all rounds. Its small hits can be such stalls.

        Rounds that overlap are one episode, since one stall catches all that are open. The test is binomial: of the
        episodes down to some size, are more the candidate's than chance would make?
        """
        timeline, own_extra = self._timeline, self._case.cores.own_extra
        with_a_core = candidate.added - self._case.cores.more_starved[candidate.hit]
        sizes = np.minimum(own_extra[candidate.hit], with_a_core)
        if sizes.max() <= 0:
            return candidate, None
        own = self._episodes(candidate.hit, sizes)
        looked_into = self._case.explainer.looked_into
        others = np.setdiff1d(looked_into[self._charged[looked_into] < 0], candidate.hit)
        # Only a stall in its own ops counts, if the pattern is one of ops, or if it can have waited for a hit.
        is_of_ops = mostly(self._in_ops[candidate.hit].sum(), sizes.sum())
        can_have_waited = self._is_near(timeline.cover(candidate.hit), others)
        noise = self._episodes(others, np.where(is_of_ops | can_have_waited, self._in_ops[others], own_extra[others]))
        chance = np.clip(candidate.chance, _LEAST_CHANCE, 1 - _LEAST_CHANCE)
        counts = np.arange(1, len(own) + 1)
        tries = counts + (noise >= own[:, None]).sum(axis=1)
        odds = np.array([at_least(*pair, chance) for pair in zip(counts.tolist(), tries.tolist(), strict=True)])
        odds[counts < FEW] = 1
        best = int(np.argmin(odds))
        telling = _only(candidate, mostly(sizes, own[best]))
        if odds[best] <= _BEYOND_CHANCE:
            return telling, "high"

        # Otherwise only its size can tell. The more often it came, the more of the other stalls can be accidents.
        rival = noise[min(len(own), FEW) - 1 :].max(initial=0)
        stall = max(self._case.stall, rival)
        large = _only(candidate, sizes > stall)
        times = np.count_nonzero(own > stall)
        if own[0] >= _FAR_LONGER * (stall if times > 1 else max(stall, PREEMPTION)):
            return large, "high"
        if times >= FEW and own[FEW - 1] >= DOUBLED * rival:
            return large, "high"
        if odds[best] <= _UNLIKELY:
            return telling, "low"
        stands_out = own[0] > max(PREEMPTION, DOUBLED * rival, DOUBLED * timeline.median[candidate.hit].max())
        return large, "low" if stands_out else None

    def _episodes(self, rounds: Column, sizes: Column) -> Column:
        """Return the sizes of the largest rounds that do not overlap, the largest first."""
        start, end, episodes = self._timeline.start[rounds], self._timeline.end[rounds], list[float]()
        while len(sizes) and len(episodes) < _MOST_EPISODES:
            largest = np.argmax(sizes)
            episodes.append(sizes[largest])
            apart = (start >= end[largest]) | (end <= start[largest])
            apart[largest] = False
            start, end, sizes = start[apart], end[apart], sizes[apart]
        return np.array(episodes)

    def _is_near(self, trouble: Cover, rounds: Column) -> Column:
        """Return a mask of the rounds that ran during some trouble, or in the queue that it left behind."""
        timeline = self._timeline
        start, end = timeline.start[rounds], timeline.end[rounds]
        aftermath = Cover.of(trouble.start, 2 * trouble.end - trouble.start)
        queued = (aftermath.within(start, end) > 0) & mostly(timeline.beside[rounds], 1)
        near: Column = (trouble.within(start, end) > 0) | queued
        return near

    def _victims(self, candidate: Candidate, trouble: Cover) -> Column:
        timeline = self._timeline
        slow = timeline.slow[self._charged[timeline.slow] < 0]
        if not trouble.total:
            return slow[:0]
        longest = (trouble.end - trouble.start).max()
        has_no_cause_of_its_own = self._in_ops[slow] < max(candidate.added.max(initial=0), candidate.hides)
        if self._case.cores.measured:  # Then only another's ops, or its own cause, can have stretched its ops.
            grew = mostly(self._in_ops[slow], timeline.extra[slow])
            has_no_cause_of_its_own &= ~grew | mostly(timeline.beside[slow], 1)
        aftermath = Cover.of(trouble.start, 2 * trouble.end - trouble.start)
        held_up = 2 * aftermath.within(timeline.start[slow], timeline.end[slow]) > timeline.extra[slow]
        fits = timeline.extra[slow] < 2 * longest
        victims: Column = slow[self._is_near(trouble, slow) & held_up & fits & has_no_cause_of_its_own]
        return victims

    def _made_slow(self, steady: Candidate) -> Column:
        """Return a mask of the slow rounds that a cause of the usual round's slowness accounts for too."""
        timeline, hit = self._timeline, steady.hit
        added = np.bincount(hit, steady.added, len(self._charged))
        accounted = mostly(added - timeline.usual(added), self._to_explain)
        if mostly(timeline.is_slow[hit].sum(), len(hit)):  # It has a usual round of its own, as a new version has.
            accounted[hit] |= timeline.latency[hit] < DOUBLED * np.median(timeline.latency[hit])
        slow: Column = timeline.is_slow & accounted
        return slow

    def _accept(self, rule: Rule, candidate: Candidate, confidence: Confidence) -> None:
        timeline, number, hit = self._timeline, len(self.accepted), candidate.hit
        victims = hit[:0]
        if candidate.share is None:
            self._charged[hit] = number
            victims = self._victims(candidate, candidate.during or timeline.cover(hit))
            self._charged[victims] = number
            self._explained[victims] += timeline.extra[victims]
            began = timeline.start[hit] - int(candidate.hides)
            self._troubles = Cover.of(
                np.append(self._troubles.start, began), np.append(self._troubles.end, timeline.end[hit])
            )
        else:
            self._charged[(self._charged < 0) & self._made_slow(candidate)] = number
            self._steady.add((rule.code, candidate.subject))
            self._slowed_by[hit[self._slowed_by[hit] < 0]] = number
        self._explained[hit] += candidate.added
        self.accepted.append(self._ruling(rule, candidate, confidence, victims))

    def _ruling(self, rule: Rule, candidate: Candidate, confidence: Confidence, victims: Column) -> Ruling:
        case, timeline, hit = self._case, self._timeline, candidate.hit
        numbers = np.unique(case.facts.group[hit])
        group = case.facts.groups[numbers[0]] if len(numbers) == 1 else None
        worst = np.argsort(-candidate.added, kind="stable")[:_MOST_OFFSETS]
        offsets = timeline.start[hit[worst]]
        if during := candidate.during:
            offsets = during.start[np.argsort(during.start - during.end, kind="stable")[:_MOST_OFFSETS]]
        latency, looked_into = timeline.latency[hit], case.explainer.looked_into
        extra = float(np.median(candidate.added)) if len(hit) else 0  # A small part of what is hidden says nothing.
        cut_short = candidate.share is None and len(looked_into) < len(timeline.slow)
        return Ruling(
            code=rule.code,
            form=candidate.form,
            words=rule.words[candidate.form],
            confidence=confidence,
            subject=candidate.subject,
            figures=candidate.figures,
            setup=setup_of(case, hit if len(hit) else np.arange(case.facts.count)),
            group=group.name if group else None,
            hit=len(hit),
            of=len(group.members) if group else case.facts.count,
            partly_counted=cut_short and looked_into[-1] in hit and bool(np.isin(hit, looked_into).all()),
            victims=len(victims),
            unseen=candidate.unseen,
            extra=extra if extra > min(candidate.hides / 2, PREEMPTION) else None,
            took=(np.median(latency), latency.max(), np.median(timeline.median[hit])) if len(hit) else (),
            offsets=sorted(offsets.tolist()),
            cost=float(candidate.added.sum() + timeline.extra[victims].sum() + candidate.lost),
            hides=candidate.hides,
            experiment=candidate.experiment,
        )
