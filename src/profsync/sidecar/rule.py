"""The latency trigger's rule, and whether the worker's histogram proves it. No I/O."""

from __future__ import annotations

import math
import re
from collections import deque
from dataclasses import dataclass

from profsync.errors import UsageError
from profsync.units import parse_time
from profsync.workers.metrics import Histograms, bound_at_or_above


@dataclass(frozen=True)
class Rule:
    text: str
    percentile: float
    threshold: float

    @property
    def bound(self) -> float:
        """The latency that is really tested: within a bucket, nothing is known."""
        return bound_at_or_above(self.threshold)

    def is_proven(self, requests: float, slow: float) -> bool:
        return slow * 100 > requests * (100 - self.percentile) + 1e-6


def parse_rule(text: str) -> Rule:
    match = re.fullmatch(r"\s*[pP]([0-9]{1,2}(?:\.[0-9]+)?)\s*>\s*(.+?)\s*", text)
    if not match or not float(match[1]):
        raise UsageError(f"--trigger is {text!r}, which is not a rule", "write it, in quotes, like 'p99>100ms'")
    return Rule(f"p{match[1]}>{match[2]}", float(match[1]), parse_time(match[2], "the time in --trigger"))


@dataclass(frozen=True, kw_only=True)
class TriggerSettings:
    rule: Rule
    metrics_url: str
    window: float
    min_requests: int
    cooldown: float
    budget: int


class LatencyWindow:
    """Counts recent requests, and the provably slow ones, from successive readings of cumulative histograms."""

    def __init__(self, threshold: float, seconds: float) -> None:
        self._threshold = threshold
        self._seconds = seconds
        self._last: dict[str, tuple[float, float]] = {}
        self._last_at = -math.inf
        self._steps: deque[tuple[float, float, float]] = deque()

    def add(self, histograms: Histograms, now: float) -> None:
        current = {}
        for series, buckets in histograms.items():
            fast = buckets[bound_at_or_above(self._threshold, buckets)]
            current[series] = (fast, buckets[math.inf] - fast)
        # The first reading, like one after a long gap, counts requests of unknown age.
        if now - self._last_at <= self._seconds:
            for series, (fast, slow) in current.items():
                fast_before, slow_before = self._last.get(series, (0.0, 0.0))
                if fast < fast_before or slow < slow_before:  # The server has restarted.
                    fast_before = slow_before = 0.0
                self._steps.append((now, fast - fast_before + slow - slow_before, slow - slow_before))
        # A series that is missing from one page must not count from zero on the next.
        self._last, self._last_at = self._last | current, now

    def counts(self, now: float) -> tuple[int, int]:
        """Return how many requests the window holds, and how many of them were slow."""
        while self._steps and self._steps[0][0] <= now - self._seconds:
            self._steps.popleft()
        return round(sum(step[1] for step in self._steps)), round(sum(step[2] for step in self._steps))

    def forget(self) -> None:
        self._steps.clear()
