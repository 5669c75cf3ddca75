"""Capturing through a sidecar's HTTP API."""

from __future__ import annotations

import socket
import ssl
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
import msgspec

from profsync import limits
from profsync.capturing.control import Control, Start
from profsync.capturing.local import published_host, with_findings
from profsync.capturing.memory import Room
from profsync.capturing.request import CaptureRequest, body_key
from profsync.errors import CaptureError, Code, Problem, UsageError
from profsync.logdir import receipts
from profsync.logdir.hostfiles import HostFiles, SourceFile
from profsync.logdir.layout import RECEIPT, XPLANE, Run
from profsync.logdir.receipts import Receipt
from profsync.results import CaptureResult, HostResult
from profsync.shipping.deliver import deliver
from profsync.shipping.derive import Formats
from profsync.store.base import Store
from profsync.workers.container import Container
from profsync.workers.discovery import fate_of
from profsync.workers.kubectl import Forward
from profsync.workers.server import Server, Throttling
from profsync.workers.watch import CLOCK_AHEAD

T = TypeVar("T")

_LEASE_MS = 15_000  # A hunt that no one has asked about for this long is cancelled: its command was killed.
_HUNT_MEMORY = 600.0  # For so many seconds after a window, a sidecar may still choose to keep it.
FIND_SECONDS = 10.0  # To reach the pod of a capture again, among those behind a proxy.


@dataclass(frozen=True)
class Health:
    product: str
    worker_port: int
    pod: str | None = None


@dataclass(frozen=True)
class WorkerState:
    reachable: bool


@dataclass(frozen=True)
class Status:
    worker: WorkerState
    logdir_error: Problem | None = None


class SidecarClient:
    """One kept-alive connection, because a Service sends the next one to another pod.

    A proxy may pick a pod for each request even so. So what concerns a capture is asked until its pod answers.
    """

    def __init__(self, url: str, token: str | None, ca: Path | None, forward: Forward | None = None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        self.name = forward.name if forward else self.url
        self.token_command: str | None = None
        self._forward = forward
        self._headers = {b"Authorization": f"Bearer {token}".encode()} if token else {}
        try:
            base = httpx.URL(self.url)
            if base.scheme not in ("http", "https") or not base.host or (base.port or 0) > 65535:
                raise httpx.InvalidURL("not an HTTP URL")
            # Loading root certificates takes longer than a whole request.
            verify = ssl.create_default_context(cafile=ca) if base.scheme == "https" else False
        except (httpx.InvalidURL, OSError) as error:
            raise UsageError(
                f"cannot use the sidecar {url!r}: {error}",
                "write --sidecar like http://serving:8510, and give a PEM file to --sidecar-ca",
            ) from error
        pool = httpx.Limits(max_connections=1, keepalive_expiry=60)
        self._http = httpx.Client(base_url=base, verify=verify, limits=pool, timeout=30, trust_env=False)

    def health(self, timeout: float) -> Health:
        """The token is not sent here: it is not yet known that a sidecar is listening."""
        with self._reaching():
            response = self._http.get("/healthz", timeout=timeout)
            health = msgspec.json.decode(response.content, type=Health)
            if health.product != "profsync":
                raise msgspec.ValidationError("it is another product")
            return health

    def status(self) -> Status:
        with self._reaching():
            return msgspec.json.decode(
                self._checked(self._http.get("/v1/status", headers=self._headers)).content, type=Status
            )

    def start(self, body: dict[str, Any]) -> CaptureResult:
        return self._capture("POST", "", body)

    def capture(self, method: str, path: str) -> CaptureResult:
        return self._from_its_pod(lambda: self._capture(method, path), Code.WRONG_POD)

    def download(self, run: str, name: str, target: Path) -> Path:
        return self._from_its_pod(lambda: self._download(run, name, target), Code.NOT_FOUND)

    def close(self) -> None:
        self._http.close()
        if self._forward:
            self._forward.close()

    def _from_its_pod(self, ask: Callable[[], T], elsewhere: Code) -> T:
        deadline = time.monotonic() + FIND_SECONDS
        while True:
            try:
                return ask()
            except CaptureError as error:
                if error.code not in (elsewhere, Code.SIDECAR_UNREACHABLE) or time.monotonic() > deadline:
                    raise
                time.sleep(0.005 if error.code is elsewhere else 0.2)
            if self._forward:
                self._forward.address()

    def _capture(self, method: str, path: str, body: dict[str, Any] | None = None) -> CaptureResult:
        with self._reaching():
            response = self._http.request(method, f"/v1/captures{path}", json=body, headers=self._headers)
            return msgspec.json.decode(self._checked(response).content, type=CaptureResult)

    def _download(self, run: str, name: str, target: Path) -> Path:
        url = f"/v1/runs/{quote(run, safe='')}/files/{quote(name, safe='')}"
        with self._reaching(), self._http.stream("GET", url, headers=self._headers) as response:
            self._checked(response)
            with target.open("wb") as file:
                file.writelines(response.iter_bytes(limits.MIB))
        return target

    def _checked(self, response: httpx.Response) -> httpx.Response:
        if response.is_success:
            return response
        if response.status_code in (httpx.codes.MISDIRECTED_REQUEST, httpx.codes.NOT_FOUND):
            response.read()
            response.extensions["network_stream"].close()  # Through a Service, only a new one reaches another pod.
        if response.status_code == httpx.codes.UNAUTHORIZED:
            raise CaptureError(
                Code.UNAUTHORIZED,
                f"the sidecar at {self.name} " + ("refused the token" if self._headers else "needs a token"),
                "pass --no-sidecar, or set PROFSYNC_TOKEN to the token in the sidecar's Secret"
                + (f": export PROFSYNC_TOKEN=$({self.token_command})" if self.token_command else ""),
            )
        fields = msgspec.json.decode(response.read(), type=dict)
        problem = msgspec.convert(fields | {"message": fields.get("detail")}, Problem)
        raise CaptureError(problem.code, problem.message, problem.fix)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except httpx.HTTPError as error:
            raise CaptureError(
                Code.SIDECAR_UNREACHABLE,
                f"cannot reach the sidecar at {self.name} from {socket.gethostname()}: {error or type(error).__name__}",
                "check the URL and that the sidecar is running; from outside the cluster, use kubectl port-forward",
            ) from error
        except msgspec.DecodeError as error:
            raise CaptureError(
                Code.SIDECAR_UNREACHABLE,
                f"{self.name} does not answer as a profsync sidecar does: {error}",
                "give the sidecar's own port (8510 by default); if that is it, upgrade this profsync",
            ) from error


@dataclass
class RemoteCapture:
    """With a `logdir`, the run is also downloaded into it, with what kubectl shows of the server's `container`."""

    client: SidecarClient
    name: str
    request: CaptureRequest
    logdir: Store | None
    with_findings: bool
    capture_id: str | None = None
    spooled: bool = False
    container: Container | None = None
    server: Server | None = None  # As its pod's spec has it.

    def run(self, control: Control, start: Start | None) -> list[HostResult]:
        control.raise_if_cancelled()
        started = self._start(start)
        try:
            result = self._follow(started, control)
        except CaptureError as error:
            if error.code not in (Code.SIDECAR_UNREACHABLE, Code.WRONG_POD, Code.NOT_FOUND):
                raise
            if self.container and (fate := fate_of(self.container.kubectl, self.container.pod)):
                error = fate.error
            fix = f"the capture had begun, so look for the run {started.run} in the sidecar's logdir"
            raise CaptureError(error.code, error.message, fix) from error
        self.spooled = result.state == "spooled"
        hosts = [replace(host, via="sidecar") for host in result.hosts or [HostResult(self.name, error=result.error)]]
        if len(hosts) == 1 and hosts[0].error and not hosts[0].logdir and not self.spooled:
            return [replace(hosts[0], host=self.name)]
        if self.logdir is None or control.is_cancelled():
            return hosts
        control.report("downloading")
        for number, host in enumerate(hosts):
            if self.spooled or host.error is None:
                hosts[number] = self._download(replace(host, error=None), self.logdir)
        self.spooled = False
        return hosts

    def close(self) -> tuple[str, ...]:
        if self.container:
            self.container.watch.close()
        self.client.close()
        return ()

    def _start(self, start: Start | None) -> CaptureResult:
        """A sidecar cannot see its server's cgroup, so it is told the room, unless it is too old to heed that."""
        body, server = self._body(start), self.container.server if self.container else self.server
        room = Room.of(server, None) if server and server.memory_limit else None
        if room and not self.request.growth_limit:
            try:
                return self.client.start(body | {body_key("max_growth"): max(room.size, limits.MIB)})
            except CaptureError as error:
                if error.code is not Code.USAGE:
                    raise
        return self.client.start(body)

    def _body(self, start: Start | None) -> dict[str, Any]:
        timing = {"start_at_ms": round(start.at * 1000)} if start else {}
        return self.request.body() | timing | ({"lease_ms": _LEASE_MS} if self.request.hunt else {})

    def _follow(self, result: CaptureResult, control: Control) -> CaptureResult:
        self.capture_id, path = result.id, f"/{quote(result.id, safe='')}"
        hunt = self.request.hunt
        seconds = hunt.give_up_after if hunt else self.request.window
        control.report(f"{'hunting' if hunt else 'recording'} through the sidecar", seconds)
        ends = time.monotonic() + seconds
        asked_to_stop = False
        with control.alarm() as alarm:
            while result.state == "running":
                if control.is_cancelled():
                    return self._cancel(path)
                if control.stopping and not asked_to_stop:
                    asked_to_stop, ends = True, time.monotonic()
                    self.client.capture("POST", f"{path}/stop")
                # Most often around the expected end, and ever less often after it.
                left = ends - time.monotonic()
                alarm.wait(min(max(left, -left / 4, 0.02), 0.5))
                alarm.clear()
                if self.container:
                    self.container.watch.forget(before=time.monotonic() - self.request.window - _HUNT_MEMORY)
                result = self.client.capture("GET", path)
        return result

    def _cancel(self, path: str) -> CaptureResult:
        """Only the sidecar can say that nothing was kept."""
        try:
            result = self.client.capture("DELETE", path)
        except CaptureError as error:
            if error.code is not Code.ALREADY_ENDED:
                raise
            return self.client.capture("GET", path)
        if result.state == "cancelled":
            return result
        message = "the sidecar is cancelling the capture, but still waits for its worker or its logdir"
        raise CaptureError(Code.CANCELLED, message, f"see how it ends at {self.client.url}/v1/captures{path}")

    def _download(self, host: HostResult, logdir: Store) -> HostResult:
        run, name = self.request.run, host.host
        if name.startswith(".") or any("/" in text for text in (name, *host.files)):
            raise CaptureError(Code.DAMAGED, f"{self.client.url} named a file outside the run", "check the URL")
        with tempfile.TemporaryDirectory(prefix=".profsync-") as scratch:
            data = self.client.download(run, name + RECEIPT, Path(scratch, "receipt")).read_bytes()
            about = receipts.decode(data, Receipt, f"the receipt from {self.client.url}")
            if self.container:
                server = replace(self.container.server, throttling=_throttling(self.container, about))
                about = replace(about, capture=about.capture | server.for_receipt())
            items, traces = [], []
            for number, file in enumerate(host.files):
                path, record = self.client.download(run, file, Path(scratch, f"{number}-{file}")), about.files.get(file)
                items.append(SourceFile.of_file(path, file.removeprefix(name), derived=bool(record and record.derived)))
                items[-1].sha256 = record.sha256 if record else None
                traces += [path] if file.endswith(XPLANE) else []
            formats = Formats(chrome_trace=self.request.chrome_trace)
            delivery = deliver(logdir, Run("", run), HostFiles(name, tuple(items), about), formats)
            host = published_host(host, delivery, logdir)
            return with_findings(host, traces[0]) if traces and self.with_findings else host


def _throttling(container: Container, about: Receipt) -> Throttling | None:
    """In the window that the sidecar kept, whose receipt has its start on the pod's clock."""
    if not (ahead := container.watch.latest(CLOCK_AHEAD)):
        return None
    begins = datetime.fromisoformat(about.time.replace("Z", "+00:00")).timestamp() - ahead[1]
    return container.watch.throttling(begins, begins + about.capture.get("duration_ms", 0) / 1000)
