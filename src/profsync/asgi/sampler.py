"""Sees what no framework's profiler does: collections, who holds the loop or the GIL, and where each request is."""

from __future__ import annotations

import gc
import itertools
import resource
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import FrameType

from profsync.asgi import frames
from profsync.asgi.marks import GC, GC_CALLED, GIL_HELD, LOOP_HELD, REQUESTS, STOOD_STILL, Mark
from profsync.asgi.requests import Follower, Request

PERIOD_S = 0.005
_PERIOD_NS = int(PERIOD_S * 1e9)
_DEEPEST = 4  # Of the program's own functions, from the innermost.
_INSET_NS = 1000  # A mark ends this much before its caller's, so that readers can tell which is inside.
_SHORTEST_COLLECTION_NS = 1_000_000
_SHORTEST_HOLD_NS = 4 * _PERIOD_NS  # Of the GIL. Threads that merely take turns do not keep it for so long.


@dataclass
class _Run:
    """Samples in a row that saw one function, for one request or none. `names` has the time seen under each."""

    start: int
    end: int
    request: Request | None
    names: Counter[str] = field(default_factory=Counter)


class _Runs:
    """Joins samples into the marks of one line, across a `gap`, and drops those under `shortest`."""

    def __init__(self, line: str, *, shortest: int = 0, gap: int = 0) -> None:
        self._line, self._shortest, self._gap = line, shortest, gap
        self._runs: defaultdict[Hashable, list[_Run]] = defaultdict(list)

    def add(self, name: str, what: Hashable, request: Request | None, start: int, end: int) -> None:
        runs = self._runs[request, what]
        if not runs or start > runs[-1].end + self._gap:
            runs.append(_Run(start, end, request))
        runs[-1].end = end
        runs[-1].names[name] += end - start

    def marks(self) -> Iterator[Mark]:
        for run in itertools.chain.from_iterable(self._runs.values()):
            if run.end - run.start >= self._shortest:
                args = {"_c": run.request.id} if run.request else {}
                yield Mark(run.names.most_common(1)[0][0], run.start, run.end, self._line, args)


class Sampler:
    """One thread sleeps for `PERIOD_S` and calls `sample`, in turn. Each sample stands for the time since the last."""

    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self._functions = _Runs(REQUESTS, shortest=2 * _PERIOD_NS, gap=2 * _PERIOD_NS)
        # Only where it stays, and does not run round a loop.
        self._lines = _Runs(REQUESTS, shortest=4 * _PERIOD_NS, gap=_DEEPEST * _INSET_NS)
        self._loop = _Runs("event loop")
        self._gil = _Runs("GIL", shortest=_SHORTEST_HOLD_NS, gap=_SHORTEST_HOLD_NS)
        self._collection_start, self._collection_name = 0, GC
        self._collecting = 0  # For how long, since the last sample.
        self._cpu: dict[threading.Thread, int] = {}
        self._sleeps = _times_slept()
        self._last = time.time_ns()
        self.thread_names: dict[int, str] = {}

    def marks(self) -> list[Mark]:
        return [mark for runs in (self._functions, self._lines, self._loop, self._gil) for mark in runs.marks()]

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
            self._collection_start, self._collection_name = now, _name_of_collection(info["generation"])
            return
        start, self._collection_start = self._collection_start or now, 0
        self._collecting += now - max(start, self._last)
        if now - start >= _SHORTEST_COLLECTION_NS:
            args = {"generation": info["generation"], "collected": info["collected"]}
            self._follower.add(Mark(self._collection_name, start, now, "garbage collection", args))

    def sample(self) -> None:
        """A stall goes to its first cause: a collection holds the GIL, and a thread with the GIL holds up the loop."""
        now, turns, loops = time.time_ns(), self._follower.turns.copy(), set(self._follower.loops)
        for_gil = self._waited_for_gil(now)
        holder = self._holder(for_gil)
        holding = holder.ident if holder else None
        stacks = frames.stacks({*turns, *loops, holding})
        stacks |= {thread: frames.of_task(stacks.get(thread, [])) for thread in loops}
        # If it was late for no reason that it can see, the whole process was stopped, and no thread is to blame.
        was_stopped = sys.platform == "linux" and now - self._last > _SHORTEST_HOLD_NS + 2 * for_gil
        since = now - _PERIOD_NS - for_gil if was_stopped else self._last
        if was_stopped and not self._was_collecting(now):
            self._follower.add(Mark(STOOD_STILL, self._last, now, "process"))

        def add_hold(runs: _Runs, name: Callable[[str], str], thread: int) -> None:
            missed, turn = self._follower.long_turns.get(thread), turns.get(thread)
            if missed and 2 * (missed.end - max(missed.start, since)) > max(now - since, _SHORTEST_HOLD_NS):
                # It was in one C call, and has gone on before it could be seen there.
                code = getattr(missed.request.scope.get("endpoint"), "__code__", None)
                where = frames.definition(code) if code else "a call that keeps the GIL"
                runs.add(name(where), code, missed.request, max(missed.start, since), missed.end)
            elif stacks.get(thread):
                code, where = _function(stacks[thread])
                runs.add(name(where), code, turn.request if turn else None, max(since, turn.start if turn else 0), now)

        if not self._was_collecting(now):
            if holder and holding and holding not in loops:
                add_hold(self._gil, lambda where: GIL_HELD.format(function=where, thread=holder.name), holding)
            else:
                for thread in loops:
                    add_hold(self._loop, lambda where: LOOP_HELD.format(function=where), thread)

        for thread, turn in turns.items():
            if not turn.request.done:
                self._add_place(turn.request, stacks.get(thread, []), max(since, turn.start), now)
        self._last, self._sleeps, self._collecting = now, _times_slept(), 0

    def _add_place(self, request: Request, stack: list[FrameType], start: int, end: int) -> None:
        """The program's innermost line, inside its function and that one's callers."""
        own = list(itertools.islice(frames.own_frames(stack), _DEEPEST + 1))
        calls = list(itertools.pairwise(["", *map(frames.function, reversed(own))]))[-_DEEPEST:]
        for depth, (caller, name) in enumerate(dict.fromkeys(calls)):
            self._functions.add(name, (caller, name), request, start, max(end - depth * _INSET_NS, start))
        for line in map(frames.position, own[:1]):
            self._lines.add(line, line, request, start, max(end - _DEEPEST * _INSET_NS, start))

    def _was_collecting(self, now: int) -> bool:
        """This thread gets the GIL as soon as a collection calls back, and so before the callback has noted its end."""
        unfinished = now - max(self._collection_start, self._last) if self._collection_start else 0
        return 2 * (self._collecting + unfinished) > now - self._last

    def _waited_for_gil(self, now: int) -> int:
        """Waiting for the GIL, a thread sleeps anew after each switch interval. Waiting for a core, it does not."""
        late = now - self._last - _PERIOD_NS
        switch_interval = sys.getswitchinterval() * 1e9
        waited = min(late, int((_times_slept() - self._sleeps - 1) * switch_interval))
        return waited if waited >= 0.8 * switch_interval else 0

    def _holder(self, for_gil: int) -> threading.Thread | None:
        """The thread that used most CPU meanwhile. The others soon need the GIL too, even if they run ops."""
        before, self._cpu = self._cpu, {}
        for thread in threading.enumerate():
            if thread.native_id:
                self.thread_names[thread.native_id] = thread.name
                with suppress(OSError):
                    # Linux's id for a thread's clock. pthread_getcpuclockid could crash on one that has just ended.
                    self._cpu[thread] = time.clock_gettime_ns(~thread.native_id << 3 | 6)
        used = {thread: cpu - before.get(thread, 0) for thread, cpu in self._cpu.items()} if before else {}
        busiest = max(used, key=used.__getitem__, default=None)
        return busiest if busiest and 0 < for_gil <= 3 * used[busiest] else None


def _function(stack: list[FrameType]) -> tuple[Hashable, str]:
    """The program's own innermost function, and the position in it. All of a library's functions count as one."""
    own = frames.own_frame(stack)
    return own and own.f_code, frames.position(own or frames.library_frame(stack))


def _name_of_collection(generation: int) -> str:
    """A full one that comes before it is due was asked for."""
    if generation < 2 or gc.get_count()[2] > gc.get_threshold()[2]:
        return GC
    _, where = _function(list(frames.outwards(sys._getframe())))
    return GC_CALLED.format(function=where)


def _times_slept() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw if sys.platform == "linux" else 0
