"""Records one window, and keeps the pause at its end within a bound.

A framework's profiler holds the GIL while it collects, for a time that grows with its events, which cannot be counted
beforehand. So the process's CPU time stands in for them: the *pace* is the pause for each second of it, as last seen.
"""

from __future__ import annotations

import atexit
import math
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from profsync import annotate
from profsync.asgi import pools
from profsync.asgi.marks import REQUESTS, Mark
from profsync.asgi.profilers import PROFILERS, Blocks, Busy, Levels, Profiler, frameworks_in_use
from profsync.asgi.requests import Follower
from profsync.asgi.sampler import PERIOD_S, Sampler

_AIM = 0.6  # Of the bound, since the pace varies with the traffic and with the machine's load.
_MOST_MARKS = 100_000
_LINGER_S = 2.0  # For the requests that are open at a window's end.
_LONGEST_DRAIN_S, _SHORTEST_DRAIN_S = 5.0, 0.1
_SHORTEST_PAUSE_S = 0.02


@dataclass(frozen=True)
class Order:
    """`sleep` sleeps for so many seconds, and returns False at once if whoever ordered the window has gone."""

    id: str
    seconds: float
    max_pause: float
    levels: Levels
    sleep: Callable[[float], bool]
    stopped: threading.Event = field(default_factory=threading.Event)


@dataclass(frozen=True)
class Recording:
    """`shortened` is the limit that ended the window early, if one did. It is `untimed` if arrivals are not known."""

    suffix: str
    seconds: float
    pause: float
    shortened: str | None
    warnings: list[str]
    untimed: bool
    empty: bool
    blocks: Blocks


class Recorder:
    """There is one in a process, as there is one of a framework's profiler."""

    def __init__(self) -> None:
        self.follower: Follower | None = None
        self._lock = threading.Lock()
        self._order: Order | None = None
        self._paces: dict[tuple[str, Levels], float] = {}
        self._resumed = 0  # When the last pause ended. A request's wait before that is not the server's doing.

    def stop(self, id_: str | None = None) -> None:
        order = self._order
        if order and id_ in (None, order.id):
            order.stopped.set()

    @contextmanager
    def record(self, order: Order, framework: str | None) -> Iterator[Recording]:
        if not self._lock.acquire(timeout=1):  # The last window may still be clearing up.
            raise Busy("another capture is in progress")
        self._order = order
        atexit.register(self._end_before_exit)
        try:
            chosen, *others = [framework] if framework else frameworks_in_use()
            with _scratch_folder() as folder:
                first_time = (chosen, order.levels) not in self._paces
                recording = self._take(order, PROFILERS[chosen](Path(folder), order.levels))
                if first_time and recording.shortened == "pause" and self._can_go_again(order, recording):
                    again = Path(tempfile.mkdtemp(dir=folder))
                    recording = self._take(order, PROFILERS[chosen](again, order.levels))
                if others:
                    recording.warnings.append(
                        f"only {chosen} was recorded; for {others[0]}, give the middleware framework={others[0]!r}"
                    )
                yield recording
        finally:
            atexit.unregister(self._end_before_exit)
            self._order = None
            self._lock.release()

    def _end_before_exit(self) -> None:
        """A profiler that is still running can crash the interpreter on its way out."""
        self.stop()
        self._lock.acquire(timeout=2 * _LONGEST_DRAIN_S)

    def _can_go_again(self, order: Order, trial: Recording) -> bool:
        """The first window assumes the worst pace. If that was far too careful, it was only a trial."""
        too_careful = trial.pause < _AIM * order.max_pause / 2
        return too_careful and order.sleep(2 * trial.pause) and not order.stopped.is_set()

    def _take(self, order: Order, profiler: Profiler) -> Recording:
        key = profiler.name, order.levels
        pace = self._paces.get(key, profiler.worst_pace)
        cpu_allowed = _AIM * order.max_pause / pace if pace else math.inf
        follower = Follower(profiler, self._resumed)
        with _Pauses() as starting:
            profiler.start()
        cpu_start, start = time.process_time(), time.monotonic()
        sampler = Sampler(follower)

        def limit_reached() -> str | None:
            if time.process_time() - cpu_start >= cpu_allowed:
                return "pause"
            return "marks" if len(follower.marks) >= _MOST_MARKS else None

        def sample_while(wanted: Callable[[], bool]) -> None:
            while wanted() and not limit_reached() and not order.stopped.is_set() and order.sleep(PERIOD_S):
                sampler.sample()

        try:
            with self._following(follower), sampler.watching_collections():
                sample_while(lambda: time.monotonic() < start + order.seconds)
                end, end_ns, last_requests = time.monotonic(), time.time_ns(), follower.open.copy()
                shortened = limit_reached() if end < start + order.seconds else None
                sample_while(lambda: time.monotonic() < end + _LINGER_S and not last_requests.isdisjoint(follower.open))
                # Those that a limit cut short would pass for quick ones.
                follower.close(end_ns if time.monotonic() >= end + _LINGER_S else 0)
        finally:
            follower.close(0)
            cpu = time.process_time() - cpu_start
            try:
                profiler.quieten(lambda: _drain(follower))
            finally:
                with _Pauses() as stopping:
                    profiler.stop()
        if stopping.seconds:
            self._resumed = time.time_ns()
        if cpu * profiler.worst_pace >= _AIM * min(order.max_pause, 1) / 2:  # Less work tells too little.
            self._paces[key] = max(stopping.seconds, _SHORTEST_PAUSE_S) / cpu

        own = [*follower.marks, *sampler.marks()] if follower.finished else []
        empty = not own and not profiler.has_ops()
        blocks = iter(()) if empty else profiler.trace(_of_known_requests(own), sampler.thread_names)
        pause = max(starting.seconds, stopping.seconds)
        untimed = 2 * follower.untimed > follower.finished
        return Recording(profiler.suffix, end - start, pause, shortened, profiler.warnings, untimed, empty, blocks)

    @contextmanager
    def _following(self, follower: Follower) -> Iterator[None]:
        with pools.following_threads():
            self.follower, annotate._divert = follower, follower.span
            try:
                yield
            finally:
                self.follower = annotate._divert = None


def _drain(follower: Follower) -> None:
    deadline = time.monotonic() + _LONGEST_DRAIN_S
    time.sleep(_SHORTEST_DRAIN_S)
    while follower.open and time.monotonic() < deadline:
        time.sleep(PERIOD_S)


def _of_known_requests(marks: list[Mark]) -> list[Mark]:
    """Leave out the waits of requests that the window's end cut off. Their turns stay, or others get their ops."""
    known = {mark.args.get("_p") for mark in marks}
    return [mark for mark in marks if mark.line != REQUESTS or mark.request in known]


def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix="profsync-")
    except OSError:  # As in a container with a read-only root.
        return tempfile.TemporaryDirectory(prefix="profsync-", dir="/dev/shm")


class _Pauses:
    """Adds up the time for which another thread could not run Python, as the server's threads could not."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._done = threading.Event()
        self._thread = threading.Thread(
            target=self._watch, args=(time.monotonic(),), name="profsync-pause", daemon=True
        )

    def __enter__(self) -> _Pauses:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self, last: float) -> None:
        done = False
        while not done:
            done = self._done.wait(PERIOD_S)
            before, last = last, time.monotonic()
            if last - before >= _SHORTEST_PAUSE_S:
                self.seconds += last - before
