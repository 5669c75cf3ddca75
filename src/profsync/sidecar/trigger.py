"""Starting a short hunt when the worker's own metrics prove that it is slow."""

from __future__ import annotations

import http.client
import logging
import math
import threading
import time
from dataclasses import dataclass
from typing import Literal

from profsync import names
from profsync.capturing.settings import Hunt, Settings
from profsync.errors import Code, Problem, ProfsyncError, problem_of
from profsync.logdir.receipts import timestamp
from profsync.logdir.slots import claim_slot
from profsync.shipping.journal import Journal
from profsync.sidecar.jobs import Jobs
from profsync.sidecar.rule import LatencyWindow, TriggerSettings
from profsync.store.base import Store
from profsync.units import format_time
from profsync.workers.metrics import fetch_page, parse_latency

log = logging.getLogger(__name__)

TriggerState = Literal["armed", "no_metrics", "cooling_down", "out_of_budget", "blocked"]

_HUNT_SECONDS = 60.0
_HUNT_SHARE = 0.2
_LONGEST_POLL = 5.0


@dataclass(frozen=True)
class TriggerStatus:
    """`bound_ms` is the bucket bound that is really tested. The counts are those of the current window."""

    rule: str
    bound_ms: float
    state: TriggerState
    requests: int
    slow_requests: int
    fired: int
    last_fired: str | None


class Trigger:
    def __init__(self, settings: TriggerSettings, jobs: Jobs, logdir: Store, journal: Journal, max_duration: float):
        self._settings = settings
        self._jobs = jobs
        self._logdir = logdir
        self._journal = journal
        self._max_duration = max_duration
        self._window = LatencyWindow(settings.rule.threshold, settings.window)
        self._state: TriggerState = "no_metrics"
        self._counts = (0, 0)
        self._fired = 0
        self._fired_at = -math.inf
        self._hunt({})  # Refuses now a rule that no hunt could serve.

    def start(self, stopping: threading.Event) -> None:
        settings, rule = self._settings, self._settings.rule
        log.info(
            "trigger %s: the worker's buckets are coarse, so it fires when over %g%% of at least %d requests in %s "
            "took longer than %s",
            *(rule.text, 100 - rule.percentile, settings.min_requests),
            *(format_time(settings.window), format_time(rule.bound)),
        )
        threading.Thread(target=self._poll_forever, args=(stopping,), name="trigger", daemon=True).start()

    def status(self) -> TriggerStatus:
        rule, last = self._settings.rule, timestamp(self._fired_at) if self._fired else None
        return TriggerStatus(rule.text, round(rule.bound * 1000, 3), self._state, *self._counts, self._fired, last)

    def _poll_forever(self, stopping: threading.Event) -> None:
        while not stopping.is_set():
            try:
                self._state = self._poll(time.time())
            except Exception as error:  # With the logdir down the budget is unknown, so it does not fire.
                self._state = "blocked"
                self._journal.error(problem_of(error), topic="trigger")
            stopping.wait(min(self._settings.window / 5, _LONGEST_POLL))

    def _poll(self, now: float) -> TriggerState:
        settings = self._settings
        try:
            self._window.add(parse_latency(fetch_page(settings.metrics_url)), now)
        except (OSError, ValueError, http.client.HTTPException) as error:
            message = f"the trigger cannot read {settings.metrics_url}: {error}"
            fix = "start TF Serving with --rest_api_port and --monitoring_config_file, or set --metrics-url"
            self._journal.error(Problem(Code.UNREACHABLE, message, fix), topic="metrics")
            self._counts = self._window.counts(now)
            return "no_metrics"
        requests, slow = self._counts = self._window.counts(now)
        if now < self._fired_at + settings.cooldown:
            return "cooling_down"
        if requests < settings.min_requests or not settings.rule.is_proven(requests, slow):
            return "armed"
        try:
            self._jobs.check_free()  # Before a slot is spent.
        except ProfsyncError:
            return "blocked"
        if not claim_slot(self._logdir, settings.budget, self._jobs.pod, now):
            return "out_of_budget"

        self._fired_at, self._fired = now, self._fired + 1
        self._window.forget()
        reason = f"{slow} of {requests} requests took longer than {format_time(settings.rule.bound)}"
        log.warning("trigger %s fired: %s", settings.rule.text, reason)
        self._jobs.start(self._hunt({"trigger": settings.rule.text, "reason": reason}))
        return "cooling_down"

    def _hunt(self, labels: dict[str, str]) -> Settings:
        hunt = Hunt(self._settings.rule.threshold, _HUNT_SECONDS, _HUNT_SHARE)
        return Settings(run=names.new_run_name(), labels=labels, hunt=hunt, max_duration=self._max_duration)
