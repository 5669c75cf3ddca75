"""A Python server that has profsync's middleware. Each of its processes is a host."""

from __future__ import annotations

import math
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import wait as wait_for
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar
from urllib.parse import urlencode

import msgspec

from profsync.errors import CaptureError, Code
from profsync.limits import MIB
from profsync.threads import in_background
from profsync.units import format_time
from profsync.workers.base import Collected, Endpoint, Kind, Session, Window, Worker
from profsync.workers.connection import GIVE_KEY, Connection, Reply

_T = TypeVar("_T")

PROTOCOL = "1"
MAX_PAUSE = 1.0
_OVERRUN_S = 8.0  # The middleware waits for the requests that are open at a window's end.
_LONGEST_TRIAL_S = 10.0
# The memory that collecting takes, for each byte of the file.
_XPLANE_GROWTH, _JSON_GROWTH = 30, 200


class _Process(msgspec.Struct):
    number: int
    pid: int


class _Processes(msgspec.Struct):
    workers: list[_Process]


class _Recorded(msgspec.Struct):
    suffix: Literal[".xplane.pb", ".trace.json.gz", ".pt.trace.json.gz"]
    seconds: float
    pause: float
    pace: float
    shortened: str | None
    warnings: tuple[str, ...]
    untimed: bool
    empty: bool


class Asgi(Kind):
    name = "asgi"
    scheme = "http"
    port = 8520
    program = re.compile(r"profsync\.asgi")  # Not uvicorn, whose app may as well have TensorFlow's own profiler port.
    sets_own_times = True
    fastest_growth = 512 * MIB

    def connect(self, endpoint: Endpoint) -> Worker | None:
        processes = _list_processes(endpoint)
        return None if processes is None else AsgiWorker(self, endpoint, processes)

    def growth(self, files: Mapping[str, Path], events: int | None) -> int:
        is_xplane = ".xplane.pb" in files
        return sum(path.stat().st_size for path in files.values()) * (_XPLANE_GROWTH if is_xplane else _JSON_GROWTH)


def _list_processes(endpoint: Endpoint) -> _Processes | None:
    with closing(Connection(endpoint)) as connection:
        reply = connection.get("/profsync")
        protocol = reply.headers.get("Profsync-Middleware")
        if protocol is None:
            return None
        if protocol != PROTOCOL:
            raise CaptureError(Code.NEWER_FORMAT, f"{endpoint.name} has a newer middleware", "upgrade profsync here")
        _raise_if_refused(reply, endpoint.name)
        return _decode(reply.text(), _Processes, endpoint.name)


def _raise_if_refused(reply: Reply, name: str) -> None:
    if reply.status == 200:
        return
    code, fix = {
        401: (Code.UNAUTHORIZED, GIVE_KEY),
        409: (Code.BUSY, "wait for that to end, and try again"),
    }.get(reply.status, (Code.WORKER_FAILED, "see the server's log"))
    reason = str(reply.json().get("error", f"status {reply.status}"))[:500]
    raise CaptureError(code, f"{name} did not record: {reason}", fix)


def _decode(text: str, type_: type[_T], name: str) -> _T:
    try:
        return msgspec.json.decode(text, type=type_)
    except msgspec.DecodeError as error:
        message = f"{name} answered in a way that the middleware does not: {error}"
        raise CaptureError(Code.WORKER_FAILED, message, "give the address that it listens on, with no proxy") from error


class AsgiWorker(Worker):
    def __init__(self, kind: Kind, endpoint: Endpoint, processes: _Processes) -> None:
        self.kind = kind
        self.name = endpoint.name
        self.pids = tuple(process.pid for process in processes.workers)
        self._endpoint = endpoint
        self._paces: dict[int, float] = {}

    def start(self, window: Window) -> Session:
        processes = _list_processes(self._endpoint)  # Again, since workers come and go.
        if processes is None:
            raise CaptureError(Code.NO_PROFILER, f"{self.name} no longer has the middleware", "see what listens there")
        return AsgiSession(self._endpoint, window, [process.number for process in processes.workers], self._paces)

    def close(self) -> None:
        pass


class AsgiSession(Session):
    """One call for each process, whose reply is its trace. Hanging up ends its window.

    `paces` has what each process last told of its pause, by which it sizes the next window.
    """

    wrote_nothing = True

    def __init__(self, endpoint: Endpoint, window: Window, numbers: list[int], paces: dict[int, float]) -> None:
        self._paces = paces
        self._endpoint = endpoint
        self._window = window
        self._id = uuid.uuid4().hex
        self._stopped, self._cancelled = threading.Event(), threading.Event()
        self._connections = {number: Connection(endpoint) for number in numbers}
        self._hosts = {number: f"{window.host}-worker{number}" if numbers[1:] else window.host for number in numbers}
        self._calls = {number: in_background("window", partial(self._record, number)) for number in numbers}
        self._ended = in_background("windows", lambda: wait_for(self._calls.values()))

    def stop(self) -> bool:
        self._stopped.set()
        for number in self._calls:
            in_background("stop", partial(self._stop, number))
        return True

    def cancel(self) -> None:
        self._cancelled.set()
        self._stopped.set()
        for connection in self._connections.values():
            connection.abort()

    def on_end(self, callback: Callable[[], None]) -> None:
        self._ended.add_done_callback(lambda _: callback())

    def wait(self) -> dict[str, Collected]:
        """A process that fails costs the run only its own host, unless no other has anything."""
        self._ended.result()
        traces, failures = {}, {}
        for number, call in self._calls.items():
            try:
                if trace := call.result():
                    traces[self._hosts[number]] = trace
            except CaptureError as error:
                failures[self._hosts[number]] = error
        if failures and not traces:
            raise next(iter(failures.values()))
        missing = tuple(f"the run lacks {host}: {error.message}" for host, error in failures.items())
        edges = [edge for trace in traces.values() for edge in trace.span or ()]
        span = (min(edges), max(edges)) if edges else None
        return {host: replace(trace, warnings=trace.warnings + missing, span=span) for host, trace in traces.items()}

    def _stop(self, number: int) -> None:
        """Again and again, since the first can overtake the window's own call."""
        with closing(Connection(self._endpoint)) as connection:
            while not self._calls[number].done():
                connection.post(f"/profsync/workers/{number}/stop?id={self._id}").text()
                wait_for([self._calls[number]], timeout=0.25)

    def _record(self, number: int) -> Collected | None:
        window, host = self._window, self._hosts[number]
        self._stopped.wait(max((window.start_at or 0) - time.time(), 0))
        with closing(self._connections[number]):
            began, recorded, reply = self._call(number)
            if _was_too_careful(recorded, window) and not self._stopped.is_set():
                reply.text()
                began, recorded, reply = self._call(number)
            if recorded.empty:
                return None
            window.destination.save(host, recorded.suffix, reply.chunks)
        warnings = (*_warnings(recorded, window), *recorded.warnings)
        span = began, began + recorded.seconds
        return Collected(window.destination.files(host), "reply", warnings, recorded.pause, span)

    def _call(self, number: int) -> tuple[float, _Recorded, Reply]:
        """Return when the window began, what it held, and the reply, whose body is still to be read."""
        window, name, connection = self._window, self._endpoint.name, self._connections[number]
        options = {
            "id": self._id,
            "seconds": window.seconds,
            "max_pause": window.max_pause or MAX_PAUSE,
            "pace": self._paces.get(number, math.inf),
            "host_level": window.levels.host,
            "device_level": window.levels.device,
        }
        connection.open()  # From here on, a cancel aborts it.
        if self._cancelled.is_set():
            raise CaptureError(Code.CANCELLED, "the capture was cancelled", "capture again")
        began = time.monotonic()
        path = f"/profsync/workers/{number}/window?{urlencode(options)}"
        reply = connection.post(path, timeout=window.seconds + _OVERRUN_S + window.timeout)
        _raise_if_refused(reply, name)
        recorded = _decode(reply.headers.get("Profsync-Window", ""), _Recorded, name)
        if recorded.shortened or not recorded.empty:
            self._paces[number] = recorded.pace
        return began, recorded, reply


def _was_too_careful(recorded: _Recorded, window: Window) -> bool:
    """A first window assumes the worst. If it was cut short for a pause that did not come, it was only a trial."""
    had_room = recorded.pause < (window.max_pause or MAX_PAUSE) / 4
    return recorded.shortened == "pause" and had_room and recorded.seconds < _LONGEST_TRIAL_S


def _warnings(recorded: _Recorded, window: Window) -> Iterator[str]:
    max_pause = window.max_pause or MAX_PAUSE
    ended = f"the window ended after {format_time(recorded.seconds)}"
    if recorded.shortened == "pause":
        yield f"{ended}, since collecting more could pause the server for {format_time(max_pause)} (raise --max-pause)"
    elif recorded.shortened:
        yield f"{ended}, when it held as many requests as the middleware keeps"
    if recorded.untimed:
        yield (
            "requests are timed from when the app was called, so a wait for a blocked loop is missing from them; "
            "to see it, use uvicorn on Linux, over TCP, and add profsync's middleware last"
        )
    if window.levels.python:
        yield "--python-tracer-level was not used: the middleware samples Python's stacks instead, which is safer"
