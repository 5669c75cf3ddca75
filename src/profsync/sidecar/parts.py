"""The sidecar's working parts, put together. Making them touches neither the logdir nor the worker."""

from __future__ import annotations

import logging
import threading
import time

from profsync.child import ChildRunner
from profsync.errors import UsageError, problem_of
from profsync.logdir.location import check_writable, is_url, open_logdir
from profsync.shipping.courier import Courier
from profsync.shipping.deliver import Policy
from profsync.shipping.journal import Journal
from profsync.shipping.watch import Watcher
from profsync.sidecar.config import Config
from profsync.sidecar.jobs import Jobs
from profsync.sidecar.trigger import Trigger
from profsync.store.folder import FolderStore

log = logging.getLogger(__name__)

_HOUSEKEEPING_SECONDS = 3.0


class Parts:
    def __init__(self, config: Config) -> None:
        if is_url(config.spool) or not config.spool:
            raise UsageError("--spool must be a folder", "to copy from a bucket, use: profsync sync URL LOGDIR --watch")
        self.config = config
        self.journal = Journal()
        self.child = ChildRunner(config.child_memory)
        logdir = open_logdir(config.logdir)
        policy = Policy(chrome_trace=config.chrome_trace, child=self.child, max_json_bytes=config.max_json_bytes)
        self.watcher = Watcher(
            Courier(FolderStore(config.spool), logdir, policy),
            self.journal,
            interval=config.scan_every,
            remove_shipped=config.remove_shipped,
            is_spool=True,
            spool_cap=config.spool_cap,
        )
        self.jobs = Jobs(config, self.watcher, self.journal, self.child)
        self.trigger = None
        if config.trigger:
            self.trigger = Trigger(config.trigger, self.jobs, logdir, self.journal, config.max_duration)
        self._stopping = threading.Event()

    def start(self) -> None:
        self.watcher.start()
        threading.Thread(target=self._keep_house, name="housekeeping", daemon=True).start()
        threading.Thread(target=self._try_logdir, name="logdir", daemon=True).start()
        if self.trigger:
            self.trigger.start(self._stopping)

    def drain(self, grace: float) -> bool:
        """End a running capture early, and wait until the logdir has everything. Return False if time ran out."""
        log.info("draining")
        deadline = time.monotonic() + grace
        drained = all([self.jobs.drain(deadline), self.watcher.drain(deadline)])
        if not drained:
            log.warning("the grace period is over; what is not shipped stays in %s", self.jobs.spool.path)
        return drained

    def stop(self) -> None:
        self._stopping.set()
        self.watcher.stop()
        self.child.close()

    def _try_logdir(self) -> None:
        """Say now if it is unusable, and not first in the middle of an incident."""
        try:
            check_writable(self.watcher.courier.logdir)
        except Exception as error:
            self.journal.error(problem_of(error))

    def _keep_house(self) -> None:
        while not self._stopping.is_set():
            try:
                self.jobs.keep_house()
            except Exception as error:
                self.journal.error(problem_of(error), topic="housekeeping")
            self._stopping.wait(_HOUSEKEEPING_SECONDS)
