"""One window on an LLM server: a trial of a step, its metrics for the whole duration, and a trace of the last steps."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

from profsync.errors import CaptureError, Code
from profsync.names import random_id
from profsync.threads import in_background
from profsync.units import format_count, format_size, format_time
from profsync.vitals import Vital
from profsync.workers.base import Collected, Disk, Kind, Session, Window, Worker
from profsync.workers.kinds.llm.cost import DEFAULT_MAX_PAUSE, FEWEST_STEPS, Cost, server_limit
from profsync.workers.kinds.llm.engine import Engine
from profsync.workers.kinds.llm.files import LocalDisk, Outline, Written, outline, suffix_of
from profsync.workers.kinds.llm.guard import guarded
from profsync.workers.kinds.llm.metrics import account
from profsync.workers.kinds.llm.profiler import Figures, Profiler, is_working
from profsync.workers.watch import Reading

POLL_SECONDS = 0.25

_TRIAL_STEPS = 2
_USEFUL_STEPS = 10
_CLAIM_SECONDS = 5.0  # Enough for the guard of a killed capture to finish.
_FINISH_SECONDS = 600.0
_CANCEL_SECONDS = 30.0
_STORED = frozenset(Vital)


class LlmWorker(Worker):
    """`cost` is what the last window showed."""

    def __init__(self, kind: Kind, engine: Engine) -> None:
        self.kind = kind
        self.name = engine.endpoint.name
        self.engine = engine
        self.cost: Cost | None = None

    def start(self, window: Window) -> Session:
        return LlmSession(self, window)

    def finish_abandoned(self) -> None:
        profiler = Profiler(self.engine, _FINISH_SECONDS)
        with profiler.claimed(patience=1.0):
            profiler.finish()

    def close(self) -> None:
        self.engine.connection.close()


@dataclass(frozen=True)
class _Trace:
    """A closed window. `freeze` is for how long the engine stood still after it."""

    written: Written
    began: float
    asked_to_end: float
    ended: float

    def freeze(self, seen: Outline) -> float:
        """A stop first waits for the step in progress. The server's own limit may also have come before it."""
        by_the_trace = self.ended - self.began - seen.seconds if seen.seconds else math.inf
        return max(min(by_the_trace, self.ended - self.began), (self.ended - self.asked_to_end) / 2)


class LlmSession(Session):
    """One thread does it all, over one connection."""

    def __init__(self, worker: LlmWorker, window: Window) -> None:
        self._worker = worker
        self._engine = worker.engine
        self._window = window
        self._disk: Disk = window.disk or LocalDisk(worker.engine.endpoint)
        self._profiler = Profiler(worker.engine, window.timeout)
        self._max_pause = window.max_pause or DEFAULT_MAX_PAUSE
        self._readings: list[Reading] = []
        self._warnings: list[str] = []
        self._was_idle = False
        self._hurry, self._cancelled = threading.Event(), threading.Event()
        self._work = in_background("llm", self._run)

    def stop(self) -> bool:
        self._hurry.set()
        return True

    def cancel(self) -> None:
        """It waits, since only a stop frees the server, and the files that this brings must be removed."""
        self._cancelled.set()
        self._hurry.set()
        wait([self._work], _CANCEL_SECONDS)

    def wait(self) -> dict[str, Collected]:
        return self._work.result()

    def on_end(self, callback: Callable[[], None]) -> None:
        self._work.add_done_callback(lambda _: callback())

    def _run(self) -> dict[str, Collected]:
        self._hurry.wait((self._window.start_at or 0) - time.time())
        with ExitStack() as stack:
            stack.enter_context(self._profiler.claimed(_CLAIM_SECONDS))
            if not self._window.disk:  # A forwarded port ends with this process.
                stack.enter_context(guarded(self._engine.endpoint))
            try:
                return self._capture()
            except CaptureError as error:
                if error.code is Code.UNREACHABLE and self._profiler.has_started:
                    message = f"{self._worker.name} may have died during the capture: {error.message}"
                    fix = "see the end of its log; if it ran out of memory, lower --max-pause"
                    if self._profiler.is_open:
                        fix += "; if it lives, it may still be tracing, which the next capture ends"
                    raise CaptureError(error.code, message, fix) from error
                if error.code not in (Code.NO_PROFILER, Code.LIMIT_EXCEEDED, Code.LEFT_ON_WORKER):
                    raise
                raise self._with_metrics(error) from error

    def _free_the_profiler(self) -> None:
        if (seconds := self._profiler.finish()) is not None:
            self._warnings.append(f"a killed capture had left the profiler on; stopping it took {format_time(seconds)}")
        if self._window.take_over:
            self._profiler.take_over()

    def _capture(self) -> dict[str, Collected]:
        self._engine.check(self._window, self._read())
        self._read()  # Behind a load balancer, another server answers this one.
        self._free_the_profiler()
        folder = self._engine.folder(self._window)
        if not (self._worker.cost or self._measure_cost(folder)):
            return {}
        assert self._worker.cost
        if self._worker.cost.may_be_a_fluke(self._max_pause):
            self._measure_cost(folder)
        steps, shortened = self._steps_allowed(self._worker.cost)
        length = min(steps * self._worker.cost.seconds, self._window.seconds)

        self._readings.clear()
        self._read()
        begins = time.monotonic()
        ends = begins + self._window.seconds
        self._window.report("recording")
        if not self._wait_for_work(ends, not_before=ends - length):
            return {}
        if self._hurry.is_set():  # It was told to stop before it began, perhaps for lack of memory.
            steps, length = FEWEST_STEPS, min(FEWEST_STEPS * self._worker.cost.seconds, length)
        trace = self._trace(folder, steps, length)
        return self._collect(trace, begins, shortened if length < self._window.seconds else None)

    def _measure_cost(self, folder: str) -> bool:
        """Trace as little as can be traced. Return False if the server made no step all through a window."""
        self._window.report("measuring what tracing costs")
        deadline = time.monotonic() + self._window.seconds
        while self._wait_for_work(deadline):
            trace = self._trace(folder, _TRIAL_STEPS, 0.0)
            try:
                ranks = [self._outline(*file) for file in trace.written.ranks.items()]
            finally:
                self._remove(trace.written)
            if self._learn(trace, ranks):
                self._settle(trace.ended - trace.began)
                return True
            if self._hurry.wait(POLL_SECONDS) or time.monotonic() >= deadline:
                break
        return False

    def _learn(self, trace: _Trace, ranks: list[Outline]) -> bool:
        busiest = max(ranks, key=lambda seen: seen.steps)
        if busiest.steps:
            events = sum(seen.events for seen in ranks)
            self._worker.cost = Cost.of(busiest.steps, busiest.seconds, trace.freeze(busiest), events)
        return bool(busiest.steps)

    def _settle(self, seconds: float) -> None:
        """Let the requests that a freeze held up get their tokens, so that their waits are in no reading."""
        self._hurry.wait(min(seconds, self._max_pause))

    def _steps_allowed(self, cost: Cost) -> tuple[int, str]:
        """Return how many steps fit, and why no more do."""
        name, room, steps = self._worker.name, self._window.room, cost.steps_within_pause(self._max_pause)
        why = f"each freezes every stream for about {format_time(cost.freeze)} when the trace is written, and "
        why += f"--max-pause is {format_time(self._max_pause)}"
        raised = f"--max-pause {math.ceil(cost.pause_for(max(2 * steps, _USEFUL_STEPS)))}s"
        more = "; or ".join(filter(None, [self._engine.cheaper, f"allow a longer freeze, as with {raised}"]))
        if room is not None and cost.steps_within_room(room) < steps:
            steps, more = cost.steps_within_room(room), "give it more memory, or take the risk with --max-growth"
            why = f"each takes about {format_size(cost.memory)} of its memory, of which {format_size(room)} is spare"
        if steps < FEWEST_STEPS:
            raise CaptureError(Code.LIMIT_EXCEEDED, f"not even {FEWEST_STEPS} steps of {name} fit, since {why}", more)
        return steps, f"{why} ({more})"

    def _wait_for_work(self, deadline: float, not_before: float = 0.0) -> bool:
        """Read the page until it is time to trace. Once the server has been seen idle, that is whenever it works."""
        before = self._profiler.latest
        while not self._cancelled.is_set():
            now, figures = time.monotonic(), self._profiler.latest
            works = Vital.STEPS not in figures or is_working(before, figures)
            self._was_idle |= not works and figures is not before
            if works and (now >= not_before or self._was_idle or self._hurry.is_set()):
                return True
            if now >= deadline or self._hurry.is_set():
                break
            self._hurry.wait(min(POLL_SECONDS, (not_before if now < not_before else deadline) - now))
            before = figures
            self._read()
        return False

    def _trace(self, folder: str, steps: int, length: float) -> _Trace:
        """Whatever goes wrong once the window is open, it is closed."""
        prefix, before = f"profsync-{random_id(8)}", self._disk.list(folder)
        body = self._engine.start_body(folder, prefix, server_limit(steps), stacks=self._window.levels.python > 0)
        try:
            self._profiler.start(body)
            began = time.monotonic()
            if length:
                self._let_steps_pass(steps, length)
        except BaseException:
            with suppress(CaptureError):
                self._profiler.finish()
            raise
        took = self._profiler.stop()
        ended = time.monotonic()
        if length:
            self._keep(ended - took, self._profiler.latest)

        written = Written.between(before, self._disk.list(folder), prefix)
        if not written.ranks:
            message = f"{self._worker.name} stopped its profiler, but no trace appeared in {folder}"
            raise CaptureError(Code.LEFT_ON_WORKER, message, self._engine.out_of_reach(folder))
        if len(written.hosts("")) < len(written.ranks):
            message = f"several servers wrote to {folder} at once, so the trace of {self._worker.name} cannot be told"
            raise CaptureError(Code.LEFT_ON_WORKER, message, "give each server a folder of its own")
        return _Trace(written, began, ended - took, ended)

    def _let_steps_pass(self, steps: int, length: float) -> None:
        """The count on the page corrects the pace. An engine that is slow, but at work, gets up to twice the time."""
        began, first = time.monotonic(), self._profiler.latest.get(Vital.STEPS)
        step_seconds, done = length / steps, 0.0
        if self._hurry.is_set():  # It has only the fewest steps.
            self._cancelled.wait(length)
            return
        for _ in range(steps):  # A reading costs the front end about what a step costs the engine.
            works = first is not None and self._profiler.latest.get(Vital.RUNNING, 0) > 0
            deadline = began + (min(2 * length, self._window.seconds) if works else length)
            left = min((steps - done - 0.5) * step_seconds, deadline - time.monotonic())
            if first is None or left <= POLL_SECONDS:
                self._hurry.wait(left)
                return
            if self._hurry.wait(POLL_SECONDS):
                return
            done = self._read().get(Vital.STEPS, first) - first
            if done:
                step_seconds = min(step_seconds, (time.monotonic() - began) / done)

    def _collect(self, trace: _Trace, begins: float, shortened: str | None) -> dict[str, Collected]:
        destination, files, ranks = self._window.destination, {}, []
        try:
            for host, path in trace.written.hosts(self._window.host).items():
                if self._cancelled.is_set():
                    return {}
                suffix = suffix_of(path)
                destination.save(host, suffix, self._disk.read(path, trace.written.ranks[path]))
                files[host] = destination.files(host)
                with files[host][suffix].open("rb") as file:
                    ranks.append(outline(file, packed=suffix.endswith(".gz")))
        finally:
            self._remove(trace.written)
        if not self._learn(trace, ranks):
            return {}
        busiest = max(ranks, key=lambda seen: seen.steps)
        # If the server's own limit came first, the freeze began before the stop was sent.
        ends = min(trace.asked_to_end, trace.began + (busiest.seconds or math.inf))
        collected = {host: Collected(own, "spool", pause=trace.freeze(busiest)) for host, own in files.items()}
        first = next(iter(collected))
        collected[first] = replace(
            collected[first],
            warnings=(*self._warnings, *self._shortcomings(busiest, len(ranks), shortened)),
            span=(begins, ends),
            traced_at=trace.began,
            readings=[reading for reading in self._readings if reading[0] <= ends],
        )
        return collected

    def _shortcomings(self, seen: Outline, ranks: int, shortened: str | None) -> list[str]:
        warnings = []
        if shortened:
            traced = f"{format_count(seen.steps, 'step')} ({format_time(seen.seconds)})"
            warnings.append(f"only {traced} of the window were traced, since {shortened}")
        if not self._readings:
            warnings.append(f"without metrics, queueing and preemption cannot be seen ({self._engine.metrics.fix})")
        if ranks < seen.ranks:
            warnings.append(f"only {ranks} of {seen.ranks} ranks wrote here; the others' files are on their own nodes")
        return warnings

    def _with_metrics(self, error: CaptureError) -> CaptureError:
        """There will be no trace, but the metrics cost nothing and may be answer enough."""
        with suppress(CaptureError):
            if self._worker.cost is None:
                self._settle(POLL_SECONDS)
            self._readings.clear()
            self._window.report("reading its metrics")
            ends = time.monotonic() + self._window.seconds
            while self._read() and (left := ends - time.monotonic()) > 0:
                if self._hurry.wait(min(POLL_SECONDS, left)):
                    break
        shown = account(self._readings)
        return CaptureError(error.code, f"{error.message}; {shown}" if shown else error.message, error.fix)

    def _read(self) -> Figures:
        figures = self._profiler.read()
        self._keep(time.monotonic(), figures)
        return figures

    def _keep(self, at: float, figures: Figures) -> None:
        if vitals := {name: value for name, value in figures.items() if name in _STORED}:
            self._readings.append((at, vitals | self._engine.constants()))

    def _outline(self, path: str, size: int) -> Outline:
        return outline(self._disk.read(path, size), packed=path.endswith(".gz"))

    def _remove(self, written: Written) -> None:
        try:
            self._disk.remove(*written.paths)
        except CaptureError as error:
            self._warnings.append(f"{error.message}; {error.fix}")
