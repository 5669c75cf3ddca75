"""Telling someone what a triggered capture found, through a webhook."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass, field

import httpx

from profsync.errors import Code, Problem, UsageError, problem_of
from profsync.results import CaptureResult
from profsync.shipping.journal import Journal
from profsync.sidecar.job import Job
from profsync.sidecar.message import Format, ReportJson, compose, for_slack, format_for
from profsync.threads import in_background

log = logging.getLogger(__name__)

WAITS = (1.0, 4.0, 15.0, 40.0)  # Between tries.
TRY_SECONDS = 10.0

_LONGEST_WAIT = 60.0
_REPORT_SECONDS = 120.0
_BUSY_QUIET_SECONDS = 3600.0
_MOST_PENDING = 4
_TEMPORARY = (408, 425, 429)


@dataclass(frozen=True)
class Webhook:
    """Whoever has the URL can post to the channel, so it goes in no log, error or answer."""

    url: str = field(repr=False)
    format: Format = for_slack

    @classmethod
    def parse(cls, text: str) -> Webhook:
        try:
            url = httpx.URL(text.strip())  # A Secret that was made from a file ends in a newline.
            if url.scheme in ("http", "https") and url.host and 0 < (url.port or 80) < 65536:
                return cls(str(url), format_for(url.host))
        except (httpx.InvalidURL, ValueError):
            pass
        raise UsageError("--notify-url is not an HTTP URL", "give the webhook's whole URL, beginning with https://")


class Notifier:
    """Each message has a thread, which nothing waits for. `viewer` is TensorBoard's URL."""

    def __init__(
        self, webhook: Webhook, pod: str, viewer: str | None, report_of: Callable[[str], ReportJson], journal: Journal
    ) -> None:
        self._webhook = webhook
        self._pod = pod
        self._viewer = viewer
        self._report_of = report_of
        self._journal = journal
        self._room = threading.Semaphore(_MOST_PENDING)
        self._busy_told_at = -math.inf

    def follow(self, job: Job, rule: str, reason: str) -> None:
        """Post one message, once the job has a trace or has failed."""
        if not self._room.acquire(blocking=False):
            self._give_up(job.run, Problem(Code.BUSY, "earlier messages still wait", "raise --trigger-cooldown"))
            return
        done = in_background("notify", lambda: self._tell(job, f"{self._pod}: {reason} ({rule})"))
        done.add_done_callback(lambda _: self._room.release())

    def _tell(self, job: Job, headline: str) -> None:
        while (result := job.result()).state == "running":
            job.ended.wait(1)  # With the logdir down it never ends, and is called `spooled`.
        if result.state == "cancelled":
            return
        if result.error and result.error.code is Code.BUSY:  # Such a hunt spends no budget, and is soon tried again.
            if time.monotonic() - self._busy_told_at < _BUSY_QUIET_SECONDS:
                return
            self._busy_told_at = time.monotonic()
        try:
            message = compose(headline, result, self._report(result), self._viewer)
            problem = post(self._webhook, self._webhook.format(message))
        except Exception as error:
            problem = problem_of(error)
        if problem:
            self._give_up(job.run, problem)
        else:
            self._journal.count("notifications_sent")
            log.info("the message about the run %s is sent", job.run)

    def _report(self, result: CaptureResult) -> ReportJson | Problem | None:
        if result.state == "failed":
            return None
        report = in_background("notify-report", lambda: self._report_of(result.run))
        if not futures.wait([report], _REPORT_SECONDS).done:
            return Problem(Code.TIMED_OUT, "the report took too long", "run it on another machine")
        error = report.exception()
        return problem_of(error) if isinstance(error, Exception) else report.result()

    def _give_up(self, run: str, problem: Problem) -> None:
        self._journal.count("notifications_failed")
        self._journal.error(Problem(problem.code, f"no one was told of the run {run}: {problem.message}", problem.fix))


def post(webhook: Webhook, body: object) -> Problem | None:
    """Try a few times, and return why it was given up. httpx's own words may hold the URL, so none are passed on."""
    for wait in (*WAITS, None):
        attempt = in_background("notify-post", lambda: _post_once(webhook, body))
        asked = 0.0
        if not futures.wait([attempt], TRY_SECONDS).done:
            cause = "did not answer in time"
        elif error := attempt.exception():
            cause = f"could not be reached ({type(error).__name__})"
        elif (answer := attempt.result()).is_success:
            return None
        elif answer.is_server_error or answer.status_code in _TEMPORARY:
            cause = f"answered {answer.status_code}"
            after = answer.headers.get("retry-after", "")
            asked = min(float(after), _LONGEST_WAIT) if after.isascii() and after.isdigit() else 0.0
        else:
            fix = "check that --notify-url is the webhook's own URL, and that it has not been revoked"
            return Problem(Code.FORBIDDEN, f"the webhook refused the message, with status {answer.status_code}", fix)
        if wait is not None:
            time.sleep(max(wait, asked))
    fix = "check that the pod may reach the webhook's host, and trusts its certificate"
    return Problem(Code.UNREACHABLE, f"the webhook {cause}, on the last of {len(WAITS) + 1} tries", fix)


def _post_once(webhook: Webhook, body: object) -> httpx.Response:
    # Its answer's body is never read, since that could be of any length.
    with httpx.stream("POST", webhook.url, json=body, timeout=TRY_SECONDS) as answer:
        return answer
