"""The sidecar's parts, put together, started, drained and stopped."""

from __future__ import annotations

import json
import logging
import threading
import time
from typing import TYPE_CHECKING

from profsync.child import ChildRunner
from profsync.errors import UsageError, problem_of
from profsync.logdir.layout import Run
from profsync.logdir.location import is_url, open_logdir
from profsync.shipping.derive import Formats
from profsync.shipping.journal import Journal
from profsync.shipping.shipper import Shipper
from profsync.sidecar.captured import OwnCaptures
from profsync.sidecar.checks import logdir_check, worker_check
from profsync.sidecar.config import Config
from profsync.sidecar.jobs import Jobs
from profsync.sidecar.trigger import Trigger
from profsync.store.folder import FolderStore
from profsync.threads import in_background
from profsync.web.runs import Runs

if TYPE_CHECKING:
    from profsync.sidecar.message import ReportJson
    from profsync.sidecar.notify import Notifier

log = logging.getLogger(__name__)

_HOUSEKEEPING_SECONDS = 3.0


class Sidecar:
    """Making one waits for neither the logdir nor the worker."""

    def __init__(self, config: Config) -> None:
        if is_url(config.spool) or not config.spool:
            raise UsageError("--spool must be a folder", "to copy from a bucket, use: profsync sync URL LOGDIR --watch")
        self.config = config
        self.journal = Journal()
        self.child = ChildRunner(config.child_memory)
        self.logdir = logdir = open_logdir(config.logdir, patient=True)
        self.logdir_check = logdir_check(logdir, self.journal)
        self.worker_check = worker_check(config)
        formats = Formats(chrome_trace=config.chrome_trace, child=self.child, max_json_bytes=config.max_json_bytes)
        self.shipper = Shipper(
            FolderStore(config.spool),
            logdir,
            formats,
            self.journal,
            remove_shipped=config.remove_shipped,
            is_spool=True,
            spool_cap=config.spool_cap,
        )
        self.jobs = Jobs(config, self.shipper, self.journal, self.child)
        self.runs = Runs(logdir, self.child, config.max_json_bytes, OwnCaptures(self.jobs))
        self.notifier = self._notifier()
        self.trigger = None
        if config.trigger:
            self.trigger = Trigger(config.trigger, config, self.jobs, logdir, self.journal, self.notifier)
        self._stopping = threading.Event()

    def start(self) -> None:
        self.shipper.start(self.config.scan_every)
        in_background("housekeeping", self._keep_house)
        self.logdir_check.problem()  # Says now if it is unusable, and not first in the middle of an incident.
        if self.trigger:
            self.trigger.start(self._stopping)
        elif self.notifier:
            log.warning("--notify-url will be told nothing, since there is no --trigger")

    def drain(self, grace: float) -> bool:
        """End a running capture early, and wait until the logdir has everything. Return False if time ran out."""
        log.info("draining")
        deadline = time.monotonic() + grace
        drained = all([self.jobs.drain(deadline), self.shipper.drain(deadline)])
        if not drained:
            log.warning("the grace period is over; what is not shipped stays in %s", self.jobs.spool.path)
        return drained

    def stop(self) -> None:
        self._stopping.set()
        self.shipper.stop()
        self.child.close()

    def _notifier(self) -> Notifier | None:
        if not self.config.notify_url:
            return None
        from profsync.sidecar.notify import Notifier, Webhook  # Its HTTP client takes several MiB.

        try:
            webhook = Webhook.parse(self.config.notify_url)
        except UsageError as error:
            if not self.config.in_kubernetes:
                raise
            self.journal.error(error.problem)  # It comes from a Secret, which nothing has checked.
            return None
        return Notifier(webhook, self.jobs.pod, self.config.tensorboard_url, self._report_of, self.journal)

    def _report_of(self, run: str) -> ReportJson:
        return dict(json.loads(self.runs.report(Run("", run), None, as_html=False)))

    def _keep_house(self) -> None:
        while not self._stopping.is_set():
            try:
                self.jobs.keep_house()
            except Exception as error:
                self.journal.error(problem_of(error), topic="housekeeping")
            self._stopping.wait(_HOUSEKEEPING_SECONDS)
