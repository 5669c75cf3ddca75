"""Follows each request from its first byte to its last, across awaits, tasks and threads.

A *turn* is a stretch in which one thread works for one request. What is recorded inside it is that request's.
"""

from __future__ import annotations

import asyncio
import itertools
import socket
import struct
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Generator, Mapping, MutableMapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from profsync.asgi import frames
from profsync.asgi.marks import LOOP_WAIT, REQUESTS, TURN, Mark
from profsync.asgi.profilers import Profiler, Stop

_T = TypeVar("_T")
Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

_SHORTEST_WAIT_NS = 1_000_000
_LONG_TURN_NS = 20_000_000
_LAST_DATA_RECEIVED = struct.Struct("52xI")  # In Linux's struct tcp_info: milliseconds ago.
_CLOCK_MONOTONIC_COARSE = 6
_ids = itertools.count(1)


@dataclass(eq=False, slots=True)
class Request:
    """It is `done` once its last byte has gone. What the app does for it after that is no part of it."""

    follower: Follower
    scope: Scope
    start: int
    id: int = field(default_factory=lambda: next(_ids))
    status: int = 0
    request_bytes: int = 0
    response_bytes: int = 0
    done: bool = False

    def note(self, name: str, start: int, end: int, args: Mapping[str, object] = {}) -> None:
        """Add a span to the request's own line."""
        if not self.done:
            with suppress(Exception):
                self.follower.add(Mark(name, max(start, self.start), end, REQUESTS, {**args, "_c": self.id}))

    def note_wait(self, name: str, start: int) -> None:
        end = time.time_ns()
        if end - start >= _SHORTEST_WAIT_NS:
            self.note(name, start, end)

    def mark(self, **more: object) -> Mark:
        sizes = {"request_bytes": self.request_bytes, "response_bytes": self.response_bytes}
        args = {"_r": 1, "_p": self.id, "status": self.status, **sizes, **more}
        return Mark(f"{self.scope['method']} {_route(self.scope)}".strip(), self.start, time.time_ns(), REQUESTS, args)


@dataclass(slots=True)
class Turn:
    request: Request
    start: int
    end: int = 0


current: ContextVar[Request | None] = ContextVar("profsync_request", default=None)


def open_request() -> Request | None:
    """The one that this code runs for. A context outlives its request, as in a task that it left behind."""
    request = current.get()
    return request if request and not request.done else None


class Follower:
    """The requests of one window. Each step of its own is guarded, so that none can fail a request."""

    def __init__(self, profiler: Profiler, earliest: int) -> None:
        self.profiler = profiler
        self.marks = profiler.marks
        self.recording = True
        self.open: set[Request] = set()
        self.finished = 0
        self.untimed = 0  # Requests whose arrival could not be read.
        self.turns: dict[int, Turn] = {}  # By thread, as are the next two.
        self.long_turns: dict[int, Turn] = {}  # The last that has ended.
        self.loops: dict[int, _TaskFactory] = {}
        self._earliest = earliest

    def add(self, mark: Mark) -> None:
        if self.recording:
            self.marks.append(mark)

    async def follow(self, app: App, scope: Scope, receive: Receive, send: Send) -> None:
        request = None
        with suppress(Exception):
            request = None if open_request() else self._begin(scope, receive)  # A mounted app can have one too.
        if request is None:
            return await app(scope, receive, send)

        async def counting_receive() -> Message:
            start = time.time_ns()
            message = await receive()
            with suppress(Exception):
                if message.get("body"):
                    request.request_bytes += len(message["body"])
                    request.note_wait("receiving the body", start)
            return message

        async def counting_send(message: Message) -> None:
            start = time.time_ns()
            await send(message)
            with suppress(Exception):
                request.note_wait("sending the reply", start)
                request.status = int(message.get("status", request.status))
                request.response_bytes += len(message.get("body", b""))
                if message["type"] == "http.response.body" and not message.get("more_body"):
                    self._finish(request)

        async def run() -> None:
            await app(scope, counting_receive, counting_send)

        current.set(request)
        try:
            await _InTurns(run(), request)
        except Exception:
            request.status = request.status or 500  # Which the server sends next.
            raise
        finally:
            self._finish(request)
            current.set(None)

    def _begin(self, scope: Scope, receive: Receive) -> Request:
        thread = threading.get_ident()
        if thread not in self.loops and self.recording:
            self.loops[thread] = _TaskFactory(asyncio.get_running_loop())
        now, waited = time.time_ns(), _waited_in_socket(receive)
        self.untimed += waited is None
        request = Request(self, scope, max(now - (waited or 0), self._earliest))
        if waited:
            request.note(LOOP_WAIT, request.start, now)
        self.open.add(request)
        return request

    def _finish(self, request: Request) -> None:
        self._record(request)
        self.open.discard(request)

    def _record(self, request: Request, **more: object) -> None:
        if not request.done:
            request.done = True
            with suppress(Exception):
                self.add(request.mark(**more))
                self.finished += self.recording

    def in_turn(self, request: Request, function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
        thread, stop = threading.get_ident(), None
        if self.recording and not request.done and thread not in self.turns:
            with suppress(Exception):
                stop = self.profiler.open(TURN, {"_c": request.id})
                self.turns[thread] = Turn(request, time.time_ns())
        try:
            return function(*args, **kwargs)
        finally:
            if stop:
                with suppress(Exception):
                    turn = self.turns.pop(thread)
                    turn.end = time.time_ns()
                    if turn.end - turn.start >= _LONG_TURN_NS:
                        self.long_turns[thread] = turn
                    stop()

    def span(self, name: str, args: Mapping[str, object]) -> Stop:
        """Open one of `annotate`'s spans. On a loop it may be open across awaits, so there it cannot nest in a turn."""
        request = open_request()
        if request is None:
            return self.profiler.open(name, args)
        args = {key: value for key, value in args.items() if key not in ("_r", "step_num")}
        if threading.get_ident() not in self.loops:
            return self.profiler.open(name, args)
        start = time.time_ns()
        return lambda: request.note(name, start, time.time_ns(), args)

    def cut_requests(self, begun_before: int) -> None:
        """Record those that are still open as if they ended now."""
        for request in self.open.copy():
            if request.start < begun_before:
                self._record(request, unfinished=1)

    def close(self) -> None:
        """Record no more. Requests still leave `open` as they end."""
        self.recording = False
        for factory in list(self.loops.values()):
            factory.remove()


class _InTurns(Coroutine[Any, Any, Any]):
    """A coroutine, each of whose steps is a turn. It passes for the coroutine itself with those who look into tasks."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any], request: Request) -> None:
        self._coroutine = coroutine
        self._request = request
        self._suspended = 0

    def _step(self, step: Callable[..., Any], *args: Any) -> Any:
        if self._suspended and time.time_ns() - self._suspended >= _SHORTEST_WAIT_NS:
            with suppress(Exception):
                if frame := frames.own_frame(frames.awaiting(self._coroutine)):
                    self._request.note_wait(frames.position(frame), self._suspended)
        awaited = self._request.follower.in_turn(self._request, step, *args)
        self._suspended = time.time_ns()
        return awaited

    def send(self, value: Any) -> Any:
        return self._step(self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        return self._step(self._coroutine.throw, *error)

    def close(self) -> None:
        self._coroutine.close()

    def __next__(self) -> Any:
        return self.send(None)

    def __await__(self) -> Generator[Any, Any, Any]:
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)


class _TaskFactory:
    """For the length of a window, makes the tasks that a request starts take turns for it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._previous: Any = loop.get_task_factory()
        # anyio must be able to see an eager factory for what it is.
        if "eager" not in getattr(self._previous, "__qualname__", ""):
            loop.set_task_factory(self)

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        request = open_request()
        if request and isinstance(coroutine, Coroutine):
            coroutine = _InTurns(coroutine, request)
        if self._previous:
            return self._previous(loop, coroutine, **options)
        return asyncio.Task(coroutine, loop=loop, **options)

    def remove(self) -> None:
        def restore() -> None:
            if self._loop.get_task_factory() is self:
                self._loop.set_task_factory(self._previous)

        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(restore)


def _waited_in_socket(receive: Any) -> int | None:
    """How many nanoseconds ago the kernel got the request. While the loop is blocked, nothing else knows.

    ASGI has no word for the socket, but uvicorn's `receive` is a method of the object that holds it.
    """
    if sys.platform != "linux":
        return None
    try:
        connection = receive.__self__.transport.get_extra_info("socket")
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA_RECEIVED.size)
    except (AttributeError, OSError):
        return None
    waited_ms: int = _LAST_DATA_RECEIVED.unpack(info)[0]
    # The kernel counts in ticks, and one can pass in no time at all.
    tick_ms = round(time.clock_getres(_CLOCK_MONOTONIC_COARSE) * 1000)
    return waited_ms * 10**6 if waited_ms > tick_ms else 0


def _route(scope: Scope) -> str:
    """The template of the route that was taken. The path itself can hold what is private, so it is never used bare."""
    route, path = scope.get("route"), scope["path"]
    if route is None or not hasattr(route, "path_regex"):
        return str(scope.get("path_template") or getattr(scope.get("endpoint"), "__name__", ""))
    # A route's template lacks the prefixes of the mounts and routers that it is in.
    segments = path.split("/")
    starts = (at for at in range(1, len(segments)) if route.path_regex.match("/" + "/".join(segments[at:])))
    prefix = segments[: next(starts, len(segments) if not route.path else 0)]
    return _masked(prefix, scope, route) + str(route.path_format)


def _masked(prefix: list[str], scope: Scope, route: Any) -> str:
    """Put each parameter's name for its value. If one cannot be found as a whole segment, no segment is kept."""
    own, given = set(route.param_convertors), scope.get("path_params", {})
    names = {str(value): f"{{{name}}}" for name, value in given.items() if name not in own}
    mounts = (mount for mount in getattr(scope.get("router"), "routes", ()) if hasattr(mount, "routes"))
    is_shadowed = any(f"{{{name}}}" in getattr(mount, "path", "") for mount in mounts for name in own)
    if prefix[1:] and (is_shadowed or not set(names) <= set(prefix)):
        return "/{...}"
    return "/".join(names.get(segment, segment) for segment in prefix)
