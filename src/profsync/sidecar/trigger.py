"""Starting a short hunt when the worker's own metrics prove that it is slow."""

from __future__ import annotations

import logging
import math
import re
import threading
import time
from collections import deque
from concurrent.futures import Future, wait
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Literal

from profsync.capturing.request import CaptureRequest
from profsync.errors import Code, LogdirError, Problem, ProfsyncError, UsageError, problem_of
from profsync.logdir.receipts import claim_slot, timestamp
from profsync.store.base import Store
from profsync.threads import in_background
from profsync.units import format_time, parse_time
from profsync.workers.base import MORE_THREADS
from profsync.workers.metrics import Histograms, bound_at_or_above, fetch_page, parse_latency, records_latency

if TYPE_CHECKING:
    from profsync.shipping.journal import Journal
    from profsync.sidecar.config import Config
    from profsync.sidecar.job import Job
    from profsync.sidecar.jobs import Jobs
    from profsync.sidecar.notify import Notifier

log = logging.getLogger(__name__)

TriggerState = Literal["armed", "no_metrics", "cooling_down", "out_of_budget", "blocked"]

CLAIM_SECONDS = 5.0
_LONGEST_POLL = 5.0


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
    window: float
    min_requests: int
    cooldown: float
    budget: int


class RecentRequests:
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
        """Return how many requests are recent, and how many of them were slow."""
        while self._steps and self._steps[0][0] <= now - self._seconds:
            self._steps.popleft()
        return round(sum(step[1] for step in self._steps)), round(sum(step[2] for step in self._steps))

    def forget(self) -> None:
        self._steps.clear()


@dataclass(frozen=True)
class TriggerStatus:
    """`bound_ms` is the bucket bound that is really tested. The counts are those of the time that it looks back."""

    rule: str
    bound_ms: float
    state: TriggerState
    requests: int
    slow_requests: int
    fired: int
    last_fired: str | None


class Trigger:
    """One thread polls the page. Another claims a slot, and is left to itself for as long as the logdir hangs."""

    def __init__(
        self,
        settings: TriggerSettings,
        config: Config,
        jobs: Jobs,
        logdir: Store,
        journal: Journal,
        notifier: Notifier | None = None,
    ) -> None:
        self._notifier = notifier
        self._settings = settings
        self._config = config
        self._jobs = jobs
        self._logdir = logdir
        self._journal = journal
        self._recent = RecentRequests(settings.rule.threshold, settings.window)
        self._state: TriggerState = "no_metrics"
        self._counts = (0, 0)
        self._claim: Future[str | None] | None = None
        self._spent: tuple[Job, str] | None = None
        self._fired = 0
        self._last_fired: str | None = None
        self._cool_at = -math.inf
        self._hunt({})  # Refuses now a rule that no hunt could serve.

    def start(self, stopping: threading.Event) -> None:
        settings, rule = self._settings, self._settings.rule
        log.info(
            "trigger %s: the worker's buckets are coarse, so it fires when over %g%% of at least %d requests in %s "
            "took longer than %s",
            *(rule.text, 100 - rule.percentile, settings.min_requests),
            *(format_time(settings.window), format_time(rule.bound)),
        )
        in_background("trigger", lambda: self._poll_until(stopping))

    def status(self) -> TriggerStatus:
        rule = self._settings.rule
        bound_ms = round(rule.bound * 1000, 3)
        return TriggerStatus(rule.text, bound_ms, self._state, *self._counts, self._fired, self._last_fired)

    def poll(self) -> None:
        try:
            self._state = self._decide()
        except Exception as error:  # With the logdir down the budget is unknown, so it does not fire.
            self._state = "blocked"
            self._journal.error(problem_of(error), topic="trigger")

    def _poll_until(self, stopping: threading.Event) -> None:
        while not stopping.is_set():
            self.poll()
            stopping.wait(min(self._settings.window / 5, _LONGEST_POLL))

    def _decide(self) -> TriggerState:
        self._refund()
        settings, problem, now = self._settings, self._read_page(), time.monotonic()
        requests, slow = self._counts = self._recent.counts(now)
        if problem:
            self._journal.error(problem, topic="metrics")
            return "no_metrics"
        if now < self._cool_at:
            return "cooling_down"
        if requests < settings.min_requests or not settings.rule.is_proven(requests, slow):
            if self._claim and self._claim.done():
                self._claim = None  # It came too late for its trouble, and the next may be in another hour.
            return "armed"
        try:
            self._jobs.check_free()  # Before a slot is spent.
        except ProfsyncError:
            return "blocked"
        if self._jobs.is_out_of_threads():
            message = "the trigger is holding back, since the worker is out of gRPC threads"
            self._journal.error(Problem(Code.BUSY, message, MORE_THREADS), topic="trigger")
            return "blocked"
        if not (slot := self._claim_slot()):
            return "out_of_budget"

        reason = f"{slow} of {requests} requests took longer than {format_time(settings.rule.bound)}"
        job = self._jobs.start(self._hunt({"trigger": settings.rule.text, "reason": reason}), keep_worst=True)
        self._spent = (job, slot)
        log.warning("trigger %s fired: %s", settings.rule.text, reason)
        if self._notifier:
            self._notifier.follow(job, settings.rule.text, reason)
        self._fired, self._last_fired, self._cool_at = self._fired + 1, timestamp(time.time()), now + settings.cooldown
        self._recent.forget()
        return "cooling_down"

    def _refund(self) -> None:
        """A hunt that found the worker busy, and so kept nothing, gives its slot back."""
        if self._spent and self._spent[0].ended.is_set():
            (job, slot), self._spent = self._spent, None
            if (error := job.result().error) and error.code is Code.BUSY:
                in_background("slot", lambda: self._logdir.delete(slot))
                self._cool_at = min(self._cool_at, time.monotonic() + self._settings.window)

    def _read_page(self) -> Problem | None:
        url = self._config.metrics_url
        try:
            page = fetch_page(url)
        except (OSError, ValueError) as error:
            fix = "start TF Serving with --rest_api_port and --monitoring_config_file, or set --metrics-url"
            return Problem(Code.UNREACHABLE, f"the trigger cannot read {url}: {error}", fix)
        self._recent.add(parse_latency(page), time.monotonic())
        if records_latency(page):
            return None
        message = f"the trigger cannot fire, since {url} has no request_latency"
        return Problem(Code.WORKER_TOO_OLD, message, "use TF Serving 2.5 or later, or set --metrics-url to its page")

    def _claim_slot(self) -> str | None:
        budget, pod = self._settings.budget, self._jobs.pod
        self._claim = self._claim or in_background("slot", lambda: claim_slot(self._logdir, budget, pod, time.time()))
        if not wait([self._claim], CLAIM_SECONDS).done:
            message = f"the trigger cannot claim a slot of its budget: {self._logdir.location} does not answer"
            raise LogdirError(Code.LOGDIR_UNAVAILABLE, message, "check the logdir's storage")
        claim, self._claim = self._claim, None
        return claim.result()

    def _hunt(self, labels: dict[str, str]) -> CaptureRequest:
        return CaptureRequest(
            labels=labels,
            duration=1,  # A hunt has no use for it, and the default may be past --max-duration.
            until_slower_than=timedelta(seconds=self._settings.rule.threshold),
            give_up_after="1m",
            trace_share="20%",
            max_duration=timedelta(seconds=self._config.max_duration),
        )
