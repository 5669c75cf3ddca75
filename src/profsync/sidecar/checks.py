"""Whether the logdir and the worker answer."""

from __future__ import annotations

from collections.abc import Callable

from profsync.errors import Code, Problem, problem_of
from profsync.logdir.location import check_writable
from profsync.shipping.journal import Journal
from profsync.sidecar.config import Config
from profsync.store.base import Store
from profsync.threads import OneAtATime
from profsync.workers import kinds

_LOGDIR_SECONDS = 5.0
WORKER_SECONDS = 1.5


class Check:
    """Tries something only when asked, so that an idle sidecar sends nothing, and in at most one thread.

    `seconds` is how old a try may be, and how long one may take before the answer is `silence`.
    """

    def __init__(self, attempt: Callable[[], None], seconds: float, silence: Problem, journal: Journal | None) -> None:
        self._attempt = attempt
        self._seconds = seconds
        self._silence = silence
        self._journal = journal
        self._tries = OneAtATime[None]("check")

    def problem(self, wait: float = 0.0) -> Problem | None:
        """If a new try takes longer than `wait`, this is what the one before found."""
        if self._tries.is_running() or self._tries.age() > self._seconds:
            self._tries.run(self._run, wait)
        if error := self._tries.error():
            return problem_of(error)
        return self._silence if self._tries.has_hung(self._seconds) else None

    def _run(self) -> None:
        try:
            self._attempt()
        except Exception as error:
            if self._journal and not self._tries.error():
                self._journal.error(problem_of(error))
            raise


def logdir_check(logdir: Store, journal: Journal) -> Check:
    silence = Problem(Code.LOGDIR_UNAVAILABLE, f"{logdir.location} does not answer", "check its mount, or the network")
    return Check(lambda: check_writable(logdir), _LOGDIR_SECONDS, silence, journal)


def worker_check(config: Config) -> Check:
    def ping() -> None:
        kinds.connect(config.endpoint()).close()

    fix = "see whether the worker is frozen, paused or starved of CPU"
    return Check(ping, WORKER_SECONDS, Problem(Code.UNREACHABLE, f"{config.worker} does not answer", fix), None)
