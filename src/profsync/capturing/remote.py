"""Capturing through a sidecar's HTTP API."""

from __future__ import annotations

import socket
import ssl
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx
import msgspec

from profsync import limits
from profsync.capturing.control import Control, Start
from profsync.capturing.local import published_host, with_findings
from profsync.capturing.request import CaptureRequest
from profsync.errors import CaptureError, Code, Problem, UsageError
from profsync.logdir import receipts
from profsync.logdir.hostfiles import HostFiles, SourceFile
from profsync.logdir.layout import RECEIPT, XPLANE, Run
from profsync.logdir.receipts import Receipt
from profsync.results import CaptureResult, HostResult
from profsync.shipping.deliver import deliver
from profsync.shipping.derive import Formats
from profsync.store.base import Store

_LEASE_MS = 15_000  # A hunt that no one has asked about for this long is cancelled: its command was killed.


@dataclass(frozen=True)
class Health:
    product: str
    worker_port: int
    pod: str | None = None


class SidecarClient:
    """One kept-alive connection, because a Service sends the next one to another pod."""

    def __init__(self, url: str, token: str | None, ca: Path | None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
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

    def capture(self, method: str, path: str = "", body: dict[str, Any] | None = None) -> CaptureResult:
        with self._reaching():
            response = self._http.request(method, f"/v1/captures{path}", json=body, headers=self._headers)
            return msgspec.json.decode(self._checked(response).content, type=CaptureResult)

    def download(self, run: str, name: str, target: Path) -> Path:
        url = f"/v1/runs/{quote(run, safe='')}/files/{quote(name, safe='')}"
        with self._reaching(), self._http.stream("GET", url, headers=self._headers) as response:
            self._checked(response)
            with target.open("wb") as file:
                file.writelines(response.iter_bytes(limits.MIB))
        return target

    def close(self) -> None:
        self._http.close()

    def _checked(self, response: httpx.Response) -> httpx.Response:
        if response.is_success:
            return response
        if response.status_code == httpx.codes.UNAUTHORIZED:
            raise CaptureError(
                Code.UNAUTHORIZED,
                f"the sidecar at {self.url} " + ("refused the token" if self._headers else "needs a token"),
                "set PROFSYNC_TOKEN to the token in the sidecar's Secret",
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
                f"cannot reach the sidecar at {self.url} from {socket.gethostname()}: {error or type(error).__name__}",
                "check the URL and that the sidecar is running; from outside the cluster, use kubectl port-forward",
            ) from error
        except msgspec.DecodeError as error:
            raise CaptureError(
                Code.SIDECAR_UNREACHABLE,
                f"{self.url} does not answer as a profsync sidecar does: {error}",
                "give the sidecar's own port (8510 by default); if that is it, upgrade this profsync",
            ) from error


@dataclass
class RemoteCapture:
    """With a `logdir`, the run is also downloaded into it."""

    client: SidecarClient
    name: str
    request: CaptureRequest
    logdir: Store | None
    with_findings: bool
    capture_id: str | None = None
    spooled: bool = False

    def run(self, control: Control, start: Start | None) -> HostResult:
        control.raise_if_cancelled()
        started = self.client.capture("POST", body=self._body(start))
        try:
            result = self._follow(started, control)
        except CaptureError as error:
            if error.code not in (Code.SIDECAR_UNREACHABLE, Code.WRONG_POD, Code.NOT_FOUND):
                raise
            fix = f"the capture had begun, so look for the run {started.run} in the sidecar's logdir"
            raise CaptureError(error.code, error.message, fix) from error
        host = replace(result.hosts[0] if result.hosts else HostResult(self.name, error=result.error), via="sidecar")
        if host.error and not host.logdir and result.state != "spooled":
            host = replace(host, host=self.name)
        self.spooled = result.state == "spooled"
        if self.logdir is None or not (self.spooled or result.state == "succeeded") or control.is_cancelled():
            return host
        control.report("downloading")
        host = self._download(replace(host, error=None), self.logdir)
        self.spooled = False
        return host

    def close(self) -> None:
        self.client.close()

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
