"""The trigger's rules, and judging each model by them from successive readings of the metrics page."""

from __future__ import annotations

import math
import re
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from profsync.errors import UsageError
from profsync.limits import NAME_LENGTH
from profsync.names import printable
from profsync.units import format_time, parse_share, parse_time
from profsync.workers import kinds
from profsync.workers.address import Address
from profsync.workers.metrics import LATENCY, Dialect, bound_at_or_above, gains

FAILED = "failed"

_RULE = re.compile(
    r"\s*(?:(?P<model>[^\s,]+):)?"
    r"(?:failed|[pP](?P<percentile>[0-9]{1,2}(?:\.[0-9]+)?)(?:\((?P<measure>\w+)\))?)\s*>\s*(?P<value>.+?)\s*"
)
_FEWEST_BAD = 3  # For a model with little traffic of its own. One cold request is no incident.

Tally = tuple[float, float]  # Good requests, and bad ones.


@dataclass(frozen=True)
class Rule:
    """More than `share` of a model's requests failed, or took over `threshold` seconds by this `measure`.

    `bound` is the time that is really tested: within a bucket, nothing is known. With no `model`, it is for all
    those that have no such rule of their own.
    """

    text: str
    measure: str
    share: float
    threshold: float = 0.0
    bound: float = 0.0
    model: str | None = None

    @property
    def trouble(self) -> str:
        if self.measure == FAILED:
            return "failed"
        by = "" if self.measure == LATENCY else f" ({self.measure})"
        return f"took longer than {format_time(self.bound)}{by}"

    def is_proven(self, requests: float, bad: float) -> bool:
        return bad > requests * self.share + 1e-6

    def tallies(self, dialect: Dialect, page: str) -> dict[tuple[str, str], Tally] | None:
        """By model and series, since the server began. None if it does not record the measure."""
        if self.measure == FAILED:
            return {(model, ""): tally for model, tally in dialect.outcomes(page).items()}
        if (timings := dialect.timings(page, self.measure)) is None:
            return None
        found = {}
        for counts in timings:
            fast = counts.up_to[bound_at_or_above(self.threshold, counts.up_to)]
            found[counts.model, counts.series] = (fast, counts.up_to[math.inf] - fast)
        return found


@dataclass(frozen=True, kw_only=True)
class TriggerSettings:
    rules: tuple[Rule, ...]
    window: float
    min_requests: int
    cooldown: float
    budget: int


def parse_rules(text: str, worker: Address) -> tuple[Rule, ...]:
    return tuple(_parse_rule(part, worker) for part in re.split(r",(?![0-9]{3})", text))


def _parse_rule(text: str, worker: Address) -> Rule:
    match = _RULE.fullmatch(text)
    if not match or not float(match["percentile"] or 1):
        fix = "write it, in quotes, like 'p99>100ms', or 'p99>100ms,resnet:p99>2s,failed>1%'"
        raise UsageError(f"--trigger has {text!r}, which is not a rule", fix)
    plain = re.sub(r"\s*>\s*", ">", text.strip())
    if not match["percentile"]:
        return Rule(plain, FAILED, parse_share(match["value"], "the share in --trigger"), model=match["model"])
    measure, threshold = match["measure"] or LATENCY, parse_time(match["value"], "the time in --trigger")
    # Its kind is not yet known, so this is the least that any of them proves.
    bounds = [bound for dialect in kinds.dialects(worker) for bound in dialect.bounds(measure) or ()]
    if not bounds:
        message = f"--trigger has {text!r}, but a server that speaks {worker.protocol} has no measure {measure!r}"
        raise UsageError(message, "see the measures in docs/kubernetes/trigger.md, and check --host")
    share = (100 - float(match["percentile"])) / 100
    return Rule(plain, measure, share, threshold, bound_at_or_above(threshold, bounds), match["model"])


@dataclass(frozen=True)
class Count:
    """Of one model, or with none, of all that a rule is for."""

    requests: int = 0
    bad: int = 0
    model: str | None = None


class Judge:
    """Counts the recent requests that one rule is for, and the provably bad ones."""

    def __init__(self, rule: Rule, others: Sequence[Rule], seconds: float) -> None:
        self.rule = rule
        self._exempt = {other.model for other in others if other.model and other.measure == rule.measure}
        self._seconds = seconds
        self._last: dict[tuple[str, str], Tally] = {}
        self._last_at = -math.inf
        self._steps: deque[tuple[float, str, float, float]] = deque()

    def add(self, tallies: Mapping[tuple[str, str], Tally], now: float) -> None:
        # The first reading, like one after a long gap, counts requests of unknown age.
        if now - self._last_at <= self._seconds:
            for (model, series), tally in tallies.items():
                before = self._last.get((model, series), ())
                good, bad = gains(dict(enumerate(before)), dict(enumerate(tally))).values()
                if self._is_for(model) and good + bad:
                    self._steps.append((now, model, good + bad, bad))
        # A series that is missing from one page must not count from zero on the next.
        self._last, self._last_at = {**self._last, **tallies}, now

    def counts(self, now: float) -> list[Count]:
        """Each model's, and last their sum."""
        while self._steps and self._steps[0][0] <= now - self._seconds:
            self._steps.popleft()
        by_model: dict[str, Count] = defaultdict(Count)
        for _, model, requests, bad in self._steps:
            by_model[model] = Count(by_model[model].requests + round(requests), by_model[model].bad + round(bad), model)
        counts = list(by_model.values())
        return [*counts, Count(sum(count.requests for count in counts), sum(count.bad for count in counts))]

    def reason(self, now: float, min_requests: int) -> str | None:
        """Why the rule is broken, if it is. A busy, healthy model does not hide one with little traffic."""
        *models, total = self.counts(now)
        if total.requests < min_requests and not self.rule.model:
            return None
        broken = [count for count in models if count.bad >= _FEWEST_BAD or count.requests >= min_requests]
        broken = [count for count in broken if self.rule.is_proven(count.requests, count.bad)]
        if not broken and total.requests >= min_requests and self.rule.is_proven(total.requests, total.bad):
            broken = [total]
        if not broken:
            return None
        worst = max(broken, key=lambda count: count.bad)
        if len(models) == 1 and not self.rule.model:
            worst = replace(worst, model=None)
        of = f" of {printable(worst.model[:NAME_LENGTH])[:NAME_LENGTH]}" if worst.model else ""
        return f"{worst.bad} of {worst.requests} requests{of} {self.rule.trouble}"

    def skip(self) -> None:
        """Count nothing from the last reading to the next."""
        self._last_at = -math.inf

    def forget(self) -> None:
        self._steps.clear()

    def _is_for(self, model: str) -> bool:
        return model == self.rule.model if self.rule.model else model not in self._exempt
