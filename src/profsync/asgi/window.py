"""Records one window, and keeps the pause at its end within a bound.

A framework's profiler holds the GIL while it collects, for a time that grows with its events, which cannot be counted
beforehand. So the process's CPU time stands in for them: the *pace* is the pause for each second of it. A window is
sized by the pace that its client gives, or else by the worst, and tells the client its own.
"""

from __future__ import annotations

import atexit
import math
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from profsync import annotate
from profsync.asgi import frames, pools
from profsync.asgi.marks import REQUESTS, Mark
from profsync.asgi.profilers import PROFILERS, Blocks, Busy, Levels, Profiler, frameworks_in_use
from profsync.asgi.requests import Follower
from profsync.asgi.sampler import PERIOD_S, Sampler

_AIM = 0.5  # Of the bound, since the pace varies with the traffic and with the machine's load.
_MOST_MARKS = 100_000
_LINGER_S = 2.0  # For the requests that are open at a window's end.
_LONGEST_DRAIN_S, _SHORTEST_DRAIN_S = 5.0, 0.1
_LONGEST_MODEL_CALL_S = 30.0  # To stop PyTorch under one that it began to record can crash the server.
_SHORTEST_PAUSE_S, _CLEAR_PAUSE_S = 0.02, 0.1


@dataclass(frozen=True)
class Order:
    """`sleep` sleeps for so many seconds, and returns False at once if whoever ordered the window has gone."""

    id: str
    seconds: float
    max_pause: float
    pace: float
    levels: Levels
    sleep: Callable[[float], bool]
    stopped: threading.Event = field(default_factory=threading.Event)


@dataclass(frozen=True)
class Recording:
    """`shortened` is the limit that ended the window early, if one did. It is `untimed` if arrivals are not known."""

    suffix: str
    seconds: float
    pause: float
    pace: float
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
                recording = self._take(order, PROFILERS[chosen](Path(folder), order.levels))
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

    def _take(self, order: Order, profiler: Profiler) -> Recording:
        pace = min(order.pace, profiler.worst_pace)
        follower = Follower(profiler, self._resumed)
        with _Pause() as starting:
            profiler.start()
        try:
            course = _Course(order, follower, _AIM * order.max_pause / pace if pace else math.inf)
            with self._following(follower):
                course.run()
        finally:
            stopping = _stop(profiler, follower)
        if stopping.seconds:
            self._resumed = time.time_ns()

        own = _of_known_requests([*follower.marks, *course.sampler.marks()]) if follower.finished else []
        empty = not own and not profiler.has_ops()
        return Recording(
            suffix=profiler.suffix,
            seconds=course.seconds,
            pause=max(starting.seconds, stopping.seconds),
            pace=stopping.cost / max(course.cpu, PERIOD_S),
            shortened=course.shortened,
            warnings=profiler.warnings,
            untimed=2 * follower.untimed > follower.finished,
            empty=empty,
            blocks=iter(()) if empty else profiler.trace(own, course.sampler.thread_names),
        )

    @contextmanager
    def _following(self, follower: Follower) -> Iterator[None]:
        with pools.following_threads():
            self.follower, annotate._divert = follower, follower.span
            try:
                yield
            finally:
                self.follower = annotate._divert = None


class _Course:
    """A window from the profiler's start until it may be stopped."""

    def __init__(self, order: Order, follower: Follower, cpu_allowed: float) -> None:
        self.sampler = Sampler(follower)
        self.seconds = self.cpu = 0.0
        self.shortened: str | None = None
        self._order, self._follower, self._cpu_allowed = order, follower, cpu_allowed
        self._start, self._cpu_start = time.monotonic(), time.process_time()

    def run(self) -> None:
        order, follower = self._order, self._follower
        with self.sampler.watching_collections():
            if self._sample_while(lambda: self.seconds < order.seconds):
                end, last_requests = time.time_ns(), follower.open.copy()
                deadline = self.seconds + _LINGER_S
                if self._sample_while(lambda: self.seconds < deadline and not last_requests.isdisjoint(follower.open)):
                    follower.cut_requests(begun_before=end)  # Any that a limit had cut would pass for quick ones.
            else:
                self.shortened = self._limit_reached()

    def _sample_while(self, wanted: Callable[[], bool]) -> bool:
        """Return False if a limit or the client ended it."""
        while wanted():
            if self._limit_reached() or self._order.stopped.is_set() or not self._order.sleep(PERIOD_S):
                return False
            self.sampler.sample()
            self.seconds, self.cpu = time.monotonic() - self._start, time.process_time() - self._cpu_start
        return True

    def _limit_reached(self) -> str | None:
        if self.cpu >= self._cpu_allowed:
            return "pause"
        return "marks" if len(self._follower.marks) >= _MOST_MARKS else None


def _stop(profiler: Profiler, follower: Follower) -> _Pause:
    def wait_for_ops() -> None:
        began = time.monotonic()
        in_models = frames.model_calls()  # On any thread, whether or not it works for a request.
        time.sleep(_SHORTEST_DRAIN_S)
        while follower.open and time.monotonic() < began + _LONGEST_DRAIN_S:
            time.sleep(PERIOD_S)
        while in_models & frames.model_calls() and time.monotonic() < began + _LONGEST_MODEL_CALL_S:
            time.sleep(PERIOD_S)

    try:
        follower.close()
        profiler.quieten(wait_for_ops)
    finally:
        with _Pause() as pause:
            profiler.stop()
    return pause


def _of_known_requests(marks: list[Mark]) -> list[Mark]:
    """Leave out the waits of requests that the window's end cut off. Their turns stay, or others get their ops."""
    known = {mark.args.get("_p") for mark in marks}
    return [mark for mark in marks if mark.line != REQUESTS or mark.request in known]


def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix="profsync-")
    except OSError:  # As in a container with a read-only root.
        return tempfile.TemporaryDirectory(prefix="profsync-", dir="/dev/shm")


class _Pause:
    """Adds up the time for which another thread could not run Python, as the server's threads could not."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._done = threading.Event()
        self._thread = threading.Thread(
            target=self._watch, args=(time.monotonic(),), name="profsync-pause", daemon=True
        )

    def __enter__(self) -> _Pause:
        with suppress(RuntimeError):  # A process that can have no more threads must still stop its profiler.
            self._thread.start()
        self._cpu = -time.thread_time()
        return self

    def __exit__(self, *error: object) -> None:
        self._cpu += time.thread_time()
        self._done.set()
        if self._thread.ident:
            self._thread.join()

    @property
    def cost(self) -> float:
        """What a longer window's pause is reckoned from. A short one is lost in noise, so the CPU time stands in."""
        return self.seconds if self.seconds > _CLEAR_PAUSE_S else min(max(self._cpu, 1e-3), _CLEAR_PAUSE_S)

    def _watch(self, last: float) -> None:
        done = False
        while not done:
            done = self._done.wait(PERIOD_S)
            before, last = last, time.monotonic()
            if last - before >= _SHORTEST_PAUSE_S:
                self.seconds += last - before
