"""Starting a capture when the worker's own metrics prove that it is slow, or failing."""

from __future__ import annotations

import logging
import math
import threading
import time
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Literal

from profsync.capturing.request import CaptureRequest
from profsync.errors import Code, LogdirError, Problem, ProfsyncError, problem_of
from profsync.logdir.receipts import claim_slot, timestamp
from profsync.shipping.journal import Journal
from profsync.sidecar.config import Config
from profsync.sidecar.job import Job
from profsync.sidecar.jobs import Jobs
from profsync.sidecar.trigger_rules import Count, Judge, Rule, TriggerSettings
from profsync.store.base import Store
from profsync.threads import OneAtATime, in_background
from profsync.units import format_time
from profsync.workers import kinds
from profsync.workers.metrics import LATENCY, Dialect, fetch_page

if TYPE_CHECKING:
    from profsync.sidecar.notify import Notifier  # Its HTTP client takes several MiB.

log = logging.getLogger(__name__)

TriggerState = Literal["armed", "no_metrics", "cooling_down", "out_of_budget", "blocked"]

CLAIM_SECONDS = 5.0
_LONGEST_POLL = 5.0
_CAPTURE_SECONDS = 3.0


@dataclass(frozen=True)
class TriggerStatus:
    """Of one rule. `bound_ms` is the bucket bound that is really tested, or 0 for a rule on failures.

    The counts are those of the time that it looks back. For a rule on failures, `slow_requests` counts those.
    """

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
        self._pauses = kinds.may_pause(config.worker)
        self._judges = [Judge(rule, settings.rules, settings.window) for rule in settings.rules]
        self._state: TriggerState = "no_metrics"
        self._totals = [Count()] * len(self._judges)
        self._claims = OneAtATime[str | None]("slot")
        self._spent: tuple[Job, str] | None = None
        self._fired = 0
        self._last_fired: str | None = None
        self._cool_at = -math.inf
        for rule in settings.rules:
            self._request(rule, {})  # Refuses now a rule that no hunt could serve.

    def start(self, stopping: threading.Event) -> None:
        looks_back = format_time(self._settings.window)
        for rule in self._settings.rules:
            words = (rule.text, round(100 * rule.share, 6), looks_back, rule.trouble)
            log.info("trigger %s: it fires when over %g%% of a model's requests in %s %s", *words)
        in_background("trigger", lambda: self._poll_until(stopping))

    def statuses(self) -> list[TriggerStatus]:
        shared = (self._fired, self._last_fired)
        return [
            TriggerStatus(rule.text, round(rule.bound * 1000, 3), self._state, total.requests, total.bad, *shared)
            for rule, total in zip(self._settings.rules, self._totals, strict=True)
        ]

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
        if self._pauses and self._jobs.running():
            # The page is costly to read while the server traces, and the freeze must not count as its own slowness.
            for judge in self._judges:
                judge.skip()
            return "cooling_down" if time.monotonic() < self._cool_at else "blocked"
        settings, problem, now = self._settings, self._read_page(), time.monotonic()
        self._totals = [judge.counts(now)[-1] for judge in self._judges]
        if problem:
            self._journal.error(problem, topic="metrics")
            return "no_metrics"
        if now < self._cool_at:
            return "cooling_down"
        reasons = {judge.rule: reason for judge in self._judges if (reason := judge.reason(now, settings.min_requests))}
        if not reasons:
            self._claims.take()  # It came too late for its trouble, and the next may be in another hour.
            return "armed"
        try:
            self._jobs.check_free()  # Before a slot is spent.
        except ProfsyncError:
            return "blocked"
        self._jobs.check_threads()
        if not (slot := self._claim_slot()):
            return "out_of_budget"

        rule, reason = next(iter(reasons.items()))
        job = self._jobs.start(self._request(rule, {"trigger": rule.text, "reason": reason}), triggered=True)
        self._spent = (job, slot)
        log.warning("trigger %s fired: %s", rule.text, reason)
        if self._notifier:
            self._notifier.follow(job, rule.text, reason)
        self._fired, self._last_fired, self._cool_at = self._fired + 1, timestamp(time.time()), now + settings.cooldown
        for judge in self._judges:
            judge.forget()
        return "cooling_down"

    def _refund(self) -> None:
        """A hunt that found the worker busy, and so kept nothing, gives its slot back."""
        if self._spent and self._spent[0].ended.is_set():
            (job, slot), self._spent = self._spent, None
            if (error := job.result().error) and error.code is Code.BUSY:
                in_background("slot", lambda: self._logdir.delete(slot))
                self._cool_at = min(self._cool_at, time.monotonic() + self._settings.window)

    def _read_page(self) -> Problem | None:
        url, dialects = self._config.metrics_url, kinds.dialects(self._config.worker)
        try:
            page = fetch_page(url or "")
            dialect = _dialect_of(page, dialects)
        except (OSError, ValueError) as error:
            fix = "; or ".join([*dict.fromkeys(dialect.fix for dialect in dialects), "set --metrics-url"])
            return Problem(Code.UNREACHABLE, f"the trigger cannot read {url}: {error}", fix)
        lacking = []
        for judge in self._judges:
            tallies = judge.rule.tallies(dialect, page)
            judge.add(tallies or {}, time.monotonic())
            lacking += [judge.rule.text] if tallies is None else []
        if not lacking:
            return None
        message = f"the trigger cannot fire, since {url} has no histogram for {', '.join(lacking)}"
        return Problem(Code.WORKER_TOO_OLD, message, "use a newer server, or set --metrics-url to its page")

    def _claim_slot(self) -> str | None:
        budget, pod = self._settings.budget, self._jobs.pod
        if late := self._claims.take():
            return late.result()
        self._claims.run(lambda: claim_slot(self._logdir, budget, pod, time.time()), CLAIM_SECONDS)
        if not (claim := self._claims.take()):
            message = f"the trigger cannot claim a slot of its budget: {self._logdir.location} does not answer"
            raise LogdirError(Code.LOGDIR_UNAVAILABLE, message, "check the logdir's storage")
        return claim.result()

    def _request(self, rule: Rule, labels: dict[str, str]) -> CaptureRequest:
        """Only a slow request is hunted, and only on a server that does not freeze. Else one window has it all."""
        longest = self._config.max_duration
        plain = CaptureRequest(
            labels=labels,
            duration=timedelta(seconds=min(_CAPTURE_SECONDS, longest)),
            max_duration=timedelta(seconds=longest),
        )
        if rule.measure != LATENCY or self._pauses:
            return plain
        threshold = timedelta(seconds=rule.threshold)
        return replace(plain, until_slower_than=threshold, give_up_after="1m", trace_share="20%")


def _dialect_of(page: str, dialects: list[Dialect]) -> Dialect:
    refusal = ValueError("this kind of server has no metrics")
    for dialect in dialects:
        try:
            dialect.check(page)
        except ValueError as error:
            refusal = error
        else:
            return dialect
    raise refusal
