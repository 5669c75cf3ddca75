"""The way to a server through kubectl: its port is forwarded, and what it writes is copied out and removed."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from urllib.parse import urlsplit

from profsync.errors import CaptureError, Code
from profsync.names import random_id
from profsync.threads import in_background
from profsync.workers import discovery, kinds
from profsync.workers.base import Collected, Command, Endpoint, Kind, Session, Window, Worker
from profsync.workers.container import FOLDER_PREFIX, PLENTY_OF_SPACE, Container
from profsync.workers.discovery import Pod
from profsync.workers.kubectl import Forward, Forwards
from profsync.workers.pod_disk import PodDisk
from profsync.workers.way import Way

# Where nothing could be removed, nothing may be written. A server that replies with its trace never tries.
_NOWHERE = "/dev/null/profsync"
_EDGE = 0.25  # A cancel takes about this long to reach the server.
_LATEST_WRITE = 120


def ports_to_forward(pod: Pod, page: str | None) -> list[int]:
    """Those that a PodWay is likely to take."""
    found = _page_in_pod(pod.kind, pod.command, pod.port, page)
    return [pod.port, found[0]] if found else [pod.port]


def _page_in_pod(kind: Kind, command: Command, port: int, page: str | None) -> tuple[int, str] | None:
    """The port and URL of a metrics page in the pod. A malformed URL fails later, as any unreadable page does."""
    if page is None:
        own = kind.page(command, port)
        return (own[0], f"http://{{host}}{own[1]}") if own else None
    with suppress(ValueError):
        if (parts := urlsplit(page)).hostname == "{host}":
            return parts.port or (443 if parts.scheme == "https" else 80), page
    return None


class PodWay(Way):
    """Making it raises CaptureError unless a server answers in the pod, on the port of the endpoint's address.

    In `page`, the host `{host}` stands for the pod.
    """

    def __init__(self, forwards: Forwards, container: Container, endpoint: Endpoint, page: str | None) -> None:
        self._container = container
        self._sessions: list[_PodSession] = []
        port = endpoint.address.port
        with ExitStack() as stack:
            self._forward = stack.enter_context(closing(forwards.take(port)))
            worker = stack.enter_context(closing(_connect(self._forward, container, endpoint)))
            if in_pod := _page_in_pod(worker.kind, container.command, port, page):
                page_port, url = in_pod
                forward = self._forward if page_port == port else stack.enter_context(closing(forwards.take(page_port)))
                try:
                    page = urlsplit(url)._replace(netloc=str(forward.address())).geturl()
                except CaptureError:
                    page = None
            self._open = stack.pop_all()
        server = replace(container.server, kind=worker.kind.name)
        super().__init__(worker, container.watch, server, page, container.space)

    def start(self, window: Window) -> Session:
        self._forward.address()
        folder = self._container.folder
        root = f"{folder}/{FOLDER_PREFIX}{random_id(10)}" if folder is not None else _NOWHERE
        session = _PodSession(self.worker, replace(window, folder=root), self._container)
        self._sessions = [old for old in self._sessions if not old.tidied.done() or old.tidied.result()] + [session]
        return session

    def close(self) -> tuple[str, ...]:
        self.watch.close()
        with self._open:
            for session in self._sessions:
                session.cancel()
            return tuple(filter(None, [session.tidied.result() for session in self._sessions]))


def _connect(forward: Forward, container: Container, endpoint: Endpoint) -> Worker:
    """A reply must fit in memory at both ends, so a server writes its trace if there is plenty of space for that."""
    has_space = container.space is not None and container.space.size >= PLENTY_OF_SPACE
    address = replace(forward.address(), scheme=container.kind.scheme)
    here = replace(endpoint, address=address, command=container.command, inline=not has_space)
    try:
        try:
            return kinds.connect(here)
        except CaptureError as error:
            if error.code is not Code.NOT_GRPC:
                raise
            with suppress(CaptureError):  # Nothing in a pod's spec need show a Python server.
                return kinds.connect(replace(here, address=replace(address, scheme="http")))
            raise
    except CaptureError as error:
        if forward.was_refused():
            message = f"nothing listens on port {endpoint.address.port} of {container.pod.name}"
            fix = "give the server's port with --port; it must listen on 0.0.0.0 or on loopback"
            raise CaptureError(Code.UNREACHABLE, message, fix) from error
        message, fix = (text.replace(str(address), endpoint.name) for text in (error.message, error.fix))
        raise CaptureError(error.code, message, fix) from error


class _PodSession(Session):
    """It ends once the files are here. `tidied` ends once they are gone from the pod, and gives a warning if not."""

    def __init__(self, worker: Worker, window: Window, container: Container) -> None:
        self._container = container
        self._folder = window.folder
        self._cancelled = threading.Event()
        self._disk = PodDisk(container, self._cancelled, window.report)
        self._inner = worker.start(replace(window, disk=self._disk))
        self._ends = time.monotonic() + max((window.start_at or 0) - time.time(), 0) + window.seconds
        self._has_answered = self._was_cut_off = self._is_gone = False
        self._collected = in_background("copy", self._collect)
        self.tidied = in_background("remove", self._tidy)

    def stop(self) -> bool:
        if stopped := self._inner.stop():
            self._ends = time.monotonic()
        return stopped

    def cancel(self) -> None:
        if not self._collected.done():
            self._cancelled.set()
            self._inner.cancel()

    def on_end(self, callback: Callable[[], None]) -> None:
        self._collected.add_done_callback(lambda _: callback())

    def wait(self) -> dict[str, Collected]:
        return self._collected.result()

    def _collect(self) -> dict[str, Collected]:
        try:
            by_host = self._inner.wait()
        except CaptureError as error:
            self._has_answered = error.code not in (Code.TIMED_OUT, Code.UNREACHABLE)
            self._was_cut_off = not (self._has_answered or self._cancelled.is_set())  # It may be recording on.
            if self._cancelled.is_set() or not (explained := self._explain(error)):
                raise
            raise explained from error
        self._has_answered, self.wrote_nothing = True, self._inner.wrote_nothing
        return {
            host: replace(collected, via="kubectl", warnings=(*collected.warnings, *self._disk.warnings))
            for host, collected in by_host.items()
        }

    def _explain(self, error: CaptureError) -> CaptureError | None:
        container, pod = self._container, self._container.pod
        if (obstacle := container.obstacle) and (error is obstacle or error.code is Code.SPOOL_UNWRITABLE):
            message = f"this worker writes its trace to disk, from where it must be copied, but {obstacle.message}"
            return CaptureError(obstacle.code, message, obstacle.fix)
        if error.code not in (Code.UNREACHABLE, Code.KUBECTL_FAILED, Code.TIMED_OUT, Code.LEFT_ON_WORKER):
            return None
        if fate := discovery.fate_of(container.kubectl, pod):
            self._is_gone = fate.is_deleted
            return fate.error
        if error.code is Code.LEFT_ON_WORKER:
            message = f"the server left its trace on its disk, but not in the container {pod.container} of {pod.name}"
            return CaptureError(error.code, message, "name the container that listens on that port with --container")
        return None

    def _tidy(self) -> str | None:
        wait([self._collected])
        if self._container.folder is None or self._inner.wrote_nothing or self._is_gone:
            return None
        left = max(self._ends - time.monotonic(), 0)
        may_write = self._was_cut_off or (not self._has_answered and left < _EDGE)
        try:
            self._disk.remove(self._folder, late_seconds=round(left + _LATEST_WRITE) if may_write else 0)
        except CaptureError as error:
            return f"{error.message}; {error.fix}"
        return None
