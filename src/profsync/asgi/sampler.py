"""Sees what no framework's profiler does: collections, who holds the loop or the GIL, and where each request is."""

from __future__ import annotations

import gc
import resource
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import FrameType

from profsync.asgi import frames
from profsync.asgi.marks import GC, GIL, LOOP_BLOCKED, REQUESTS, Mark
from profsync.asgi.requests import Follower

PERIOD_S = 0.005
_PERIOD_NS = int(PERIOD_S * 1e9)
_SHORTEST_COLLECTION_NS = 1_000_000
_SHORTEST_POSITION_NS = 2 * _PERIOD_NS
_SHORTEST_HOLD_NS = 4 * _PERIOD_NS  # Of the GIL. Threads that merely take turns do not keep it for so long.
_LINES = {LOOP_BLOCKED: "event loop", GIL: "GIL"}


@dataclass
class _Run:
    """Samples in a row that saw the same thing. `seen` has for how long each of its details had each value."""

    start: int
    end: int
    seen: defaultdict[str, Counter[object]] = field(default_factory=lambda: defaultdict(Counter))

    def mostly(self) -> dict[str, object]:
        return {detail: values.most_common(1)[0][0] for detail, values in self.seen.items()}


class _Runs:
    def __init__(self, *, shortest: int, gap: int = 0) -> None:
        self._shortest, self._gap = shortest, gap
        self._runs: defaultdict[Hashable, list[_Run]] = defaultdict(list)

    def add(self, key: Hashable, start: int, end: int, **details: object) -> None:
        runs = self._runs[key]
        if not runs or start > runs[-1].end + self._gap:
            if runs and runs[-1].end - runs[-1].start < self._shortest:
                runs.pop()
            runs.append(_Run(start, end))
        runs[-1].end = end
        for detail, value in details.items():
            runs[-1].seen[detail][value] += end - start

    def __iter__(self) -> Iterator[_Run]:
        return (run for runs in self._runs.values() for run in runs if run.end - run.start >= self._shortest)


class Sampler:
    """One thread sleeps for `PERIOD_S` and calls `sample`, in turn. Each sample stands for the time since the last."""

    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self._positions = _Runs(shortest=_SHORTEST_POSITION_NS)
        self._holds = {LOOP_BLOCKED: _Runs(shortest=0), GIL: _Runs(shortest=_SHORTEST_HOLD_NS, gap=_SHORTEST_HOLD_NS)}
        self._collection_start = 0
        self._cpu: dict[threading.Thread, int] = {}
        self._sleeps = _times_slept()
        self._last = time.time_ns()
        self.thread_names: dict[int, str] = {}

    @contextmanager
    def watching_collections(self) -> Iterator[None]:
        gc.callbacks.append(self._on_collection)
        try:
            yield
        finally:
            gc.callbacks.remove(self._on_collection)

    def _on_collection(self, phase: str, info: dict[str, int]) -> None:
        now = time.time_ns()
        if phase == "start":
            self._collection_start = now
        elif self._collection_start and now - self._collection_start >= _SHORTEST_COLLECTION_NS:
            args: dict[str, object] = {"generation": info["generation"], "collected": info["collected"]}
            if frame := frames.own_frame(frames.stack(sys._getframe())):
                args["function"] = frames.position(frame)
            self._follower.add(Mark(GC, self._collection_start, now, "garbage collection", args))

    def sample(self) -> None:
        now, tops, turns = time.time_ns(), _top_frames(), self._follower.turns.copy()
        late = now - self._last - _PERIOD_NS
        # A thread that waits for the GIL sleeps anew after each switch interval. One that waits for a core does not.
        switch_ns = int(sys.getswitchinterval() * 1e9)
        for_gil = min(late, (_times_slept() - self._sleeps - 1) * switch_ns)
        busiest, used = self._busiest_thread()
        if busiest and busiest.ident in tops and for_gil >= 0.8 * switch_ns and used >= for_gil / 2:
            request, _ = turns.get(busiest.ident, (None, 0))
            stack = list(frames.stack(tops[busiest.ident]))
            if busiest.ident not in self._follower.loops:
                self._hold(GIL, stack, request.id if request else 0, self._last, now, thread=busiest.name)

        # If the whole process was stopped, then that is why the threads are still where they were.
        since = max(self._last, now - 4 * _PERIOD_NS - 2 * max(for_gil, 0)) if sys.platform == "linux" else self._last
        for thread in self._follower.loops.copy():
            if thread in tops and (stack := frames.task_stack(tops[thread])):
                request, turn_start = turns.get(thread, (None, 0))
                self._hold(LOOP_BLOCKED, stack, request.id if request else 0, max(since, turn_start), now)
        for thread, (request, turn_start) in turns.items():
            on_loop = thread in self._follower.loops and thread in tops
            frame = frames.own_frame(frames.task_stack(tops[thread]) if on_loop else frames.stack(tops.get(thread)))
            if frame and not request.done:
                where = frames.position(frame)
                self._positions.add((request.id, where), max(since, turn_start), now, name=where, _c=request.id)
        self._last, self._sleeps = now, _times_slept()

    def _hold(self, what: str, stack: list[FrameType], request: int, start: int, end: int, **more: object) -> None:
        own, inside = frames.own_frame(stack), frames.innermost(stack)
        where = {"function": frames.position(own or inside), "inside": frames.position(inside)}
        self._holds[what].add((request, own and own.f_code), start, end, request=request, **where, **more)

    def _busiest_thread(self) -> tuple[threading.Thread | None, int]:
        """The one that has used most CPU since the last sample, and how much."""
        before, self._cpu = self._cpu, {}
        for thread in threading.enumerate():
            if thread.native_id:
                self.thread_names[thread.native_id] = thread.name
                with suppress(OSError):
                    # Linux's id for a thread's clock. pthread_getcpuclockid could crash on one that has just ended.
                    self._cpu[thread] = time.clock_gettime_ns(~thread.native_id << 3 | 6)
        used = {thread: cpu - before.get(thread, 0) for thread, cpu in self._cpu.items()} if before else {}
        return max(used.items(), key=lambda pair: pair[1], default=(None, 0))

    def marks(self) -> Iterator[Mark]:
        for what, runs in self._holds.items():
            for run in runs:
                yield Mark(what, run.start, run.end, _LINES[what], run.mostly())
        for run in self._positions:
            args = run.mostly()
            yield Mark(str(args.pop("name")), run.start, run.end, REQUESTS, args)


def _times_slept() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw if sys.platform == "linux" else 0


def _top_frames() -> dict[int, FrameType]:
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return sys._current_frames()
    gc.disable()  # A collection inside this call can deadlock an older interpreter.
    try:
        return sys._current_frames()
    finally:
        gc.enable()
