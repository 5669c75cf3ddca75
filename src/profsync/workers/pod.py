"""A worker in a pod, reached through kubectl: its port is forwarded, and what it writes is copied out and removed."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

from profsync.errors import CaptureError, Code
from profsync.names import random_id
from profsync.threads import in_background
from profsync.workers import metrics
from profsync.workers.address import Tls
from profsync.workers.base import Collected, Destination, Window
from profsync.workers.container import FOLDER_PREFIX, Container
from profsync.workers.kubectl import Forwards
from profsync.workers.server import Server
from profsync.workers.tensorflow import GrpcWorker, ProfileCall

# Where nothing could be removed, nothing may be written. A worker that replies with its trace never tries.
_NOWHERE = "/dev/null/profsync"
_EDGE = 0.25  # A cancel takes about this long to reach the worker.
_LATEST_WRITE = 120


def ports_to_forward(server: Server, port: int, page: str | None) -> list[int]:
    """Those that a PodWorker takes."""
    return list(filter(None, [port, _page_port(server, page)]))


def _page_port(server: Server, page: str | None) -> int | None:
    """None for a page that is not in the pod. A malformed URL fails later, as any page that cannot be read does."""
    if page is None:
        return server.number("rest_api_port") or metrics.DEFAULT_PORT
    with suppress(ValueError):
        if (parts := urlsplit(page)).hostname == "{host}":
            return parts.port or (443 if parts.scheme == "https" else 80)
    return None


class PodWorker:
    """Making it raises CaptureError unless a gRPC server answers in the pod.

    `metrics_url` leads to the server's page, if it has one. In `page`, the host `{host}` stands for the pod.
    """

    def __init__(self, forwards: Forwards, container: Container, port: int, tls: Tls | None, page: str | None) -> None:
        pod = container.pod
        self.name = f"{pod.name}:{port}"
        self._container = container
        self._sessions: list[_PodSession] = []
        page_port = _page_port(container.server, page)
        self.metrics_url = None if page_port else page
        with ExitStack() as stack:
            self._forward = stack.enter_context(closing(forwards.take(port)))
            if page_port:
                forward = stack.enter_context(closing(forwards.take(page_port)))
                parts = urlsplit(page or f"http://{{host}}{container.metrics_path or metrics.DEFAULT_PATH}")
                with suppress(CaptureError):
                    self.metrics_url = parts._replace(netloc=str(forward.address())).geturl()
            address = self._forward.address()
            try:
                self._grpc = stack.enter_context(closing(GrpcWorker(address, tls, inline=True, name=self.name)))
            except CaptureError as error:
                if self._forward.was_refused():
                    message = f"nothing listens on port {port} of {pod.name}"
                    fix = "give the gRPC port with --port; the server must listen on 0.0.0.0 or on loopback"
                    raise CaptureError(Code.UNREACHABLE, message, fix) from error
                raise CaptureError(error.code, error.message.replace(str(address), self.name), error.fix) from error
            self._open = stack.pop_all()

    @property
    def server(self) -> Server:
        return self._container.server

    def start(self, window: Window) -> _PodSession:
        self._forward.address()
        folder = self._container.folder
        root = f"{folder}/{FOLDER_PREFIX}{random_id(10)}" if folder is not None else _NOWHERE
        window = replace(window, destination=_InPod(root, window.destination))
        session = _PodSession(self._grpc.start(window), window, self._container)
        self._sessions = [old for old in self._sessions if not old.tidied.done() or old.tidied.result()] + [session]
        return session

    def close(self) -> tuple[str, ...]:
        with self._open:
            for session in self._sessions:
                session.cancel()
            return tuple(filter(None, [session.tidied.result() for session in self._sessions]))


@dataclass
class _InPod:
    """The worker writes in its own container, and the files end up where they would have."""

    worker_root: str
    here: Destination

    def save(self, suffix: str, data: bytes) -> None:
        self.here.save(suffix, data)

    def files(self) -> dict[str, Path]:
        return self.here.files()


class _PodSession:
    """It ends once the files are here. `tidied` ends once they are gone from the pod, and gives a warning if not."""

    def __init__(self, call: ProfileCall, window: Window, container: Container) -> None:
        self.is_rejecting = call.is_rejecting
        self._call = call
        self._window = window
        self._container = container
        after = max((window.start_at or 0) - time.time(), 0)
        self._ends = time.monotonic() + after + window.seconds
        self._has_answered = self._was_cut_off = False
        self._cancelled, self._cut_short = threading.Event(), threading.Event()
        self._measured = in_background("measure", lambda: container.measure(after, window.seconds, self._cut_short))
        self._collected: Future[dict[str, Collected]] = in_background("copy", self._collect)
        self.tidied = in_background("remove", self._tidy)

    def stop(self) -> bool:
        if stopped := self._call.stop():
            self._ends = time.monotonic()
            self._cut_short.set()
        return stopped

    def cancel(self) -> None:
        self._cancelled.set()
        self._cut_short.set()
        self._call.cancel()

    def on_end(self, callback: Callable[[], None]) -> None:
        self._collected.add_done_callback(lambda _: callback())

    def wait(self) -> dict[str, Collected]:
        return self._collected.result()

    def _collect(self) -> dict[str, Collected]:
        window, container = self._window, self._container
        try:
            by_host = self._call.wait()
            self._has_answered = True
        except CaptureError as error:
            self._has_answered = error.code not in (Code.TIMED_OUT, Code.UNREACHABLE)
            self._was_cut_off = not (self._has_answered or self._cancelled.is_set())  # The worker may be recording on.
            if container.obstacle and error.code in (Code.SPOOL_UNWRITABLE, Code.LEFT_ON_WORKER):
                cause = container.obstacle
                message = f"this worker writes its trace to disk, from where it must be copied, but {cause.message}"
                raise CaptureError(cause.code, message, cause.fix) from error
            if error.code is not Code.LEFT_ON_WORKER:
                raise
            by_host = {window.host: self._copy()}
        server = self._measured.result() if wait([self._measured], 2).done else container.server
        return {host: replace(collected, via="kubectl", server=server) for host, collected in by_host.items()}

    def _copy(self) -> Collected:
        window, pod, copied = self._window, self._container.pod, False
        for suffix, data in self._container.copy(
            window.destination.worker_root, window.run, window.host, self._cancelled
        ):
            if not self._cancelled.is_set():
                window.destination.save(suffix, data)
                copied |= suffix.endswith((".xplane.pb", ".trace.json.gz"))
        if not copied:
            raise CaptureError(
                Code.LEFT_ON_WORKER,
                f"the server left its trace in {window.destination.worker_root}, but not in the container "
                f"{pod.container} of {pod.name}",
                "name the container that listens on that port with --container",
            )
        return Collected(window.destination.files(), "kubectl")

    def _tidy(self) -> str | None:
        wait([self._collected])
        self._cut_short.set()
        if self._container.folder is None or self._call.wrote_nothing:
            return None
        left = max(self._ends - time.monotonic(), 0)
        may_write = self._was_cut_off or (not self._has_answered and left < _EDGE)
        late_seconds = round(left + _LATEST_WRITE) if may_write else 0
        return self._container.remove(self._window.destination.worker_root, late_seconds=late_seconds)
