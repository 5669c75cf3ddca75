"""One capture across any number of workers: reach each, start them together, and gather what they give."""

from __future__ import annotations

import resource
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from profsync import names
from profsync.capturing import outcome
from profsync.capturing.control import Control, cancelled
from profsync.capturing.direct import DirectSession
from profsync.capturing.recorder import Recorder, Start
from profsync.capturing.settings import Settings
from profsync.capturing.spool import Spool
from profsync.errors import CaptureError, UsageError
from profsync.logdir.layout import host_names
from profsync.logdir.location import check_writable
from profsync.results import CaptureResult, HostResult
from profsync.store.base import Store
from profsync.workers.address import SIDECAR_PORT, Address, Tls
from profsync.workers.discovery import Worker
from profsync.workers.tensorflow import Profiler

if TYPE_CHECKING:
    from profsync.capturing.remote import RemoteSession

    Session = DirectSession | RemoteSession

T = TypeVar("T")

_PROBE_SECONDS = 1.0
# Up to this many requests go out within milliseconds. More are sent ahead with a time to begin, which leans on the
# workers' clocks.
_SENT_AT_ONCE = 16
_SECONDS_TO_ASK = 0.003
_FINDINGS_HOSTS = 4


@dataclass(frozen=True, kw_only=True)
class Fleet:
    """`download` says that the user chose `logdir`, so runs that a sidecar took are copied into it too."""

    settings: Settings
    workers: Sequence[Worker]
    logdir: Store
    download: bool
    spool: Spool
    tls: Tls | None
    sidecar_url: str | None
    find_sidecars: bool
    sidecar_ca: Path | None
    token: str | None
    # Hundreds at once would only fight over the interpreter and the folder, and each may be converting.
    _publishers: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(4))

    def capture(self, capture_id: str, control: Control) -> CaptureResult:
        _allow_open_files(4 * len(self.workers) + 256)
        sessions: list[Session] = []
        try:
            targets = self._named_workers() or [("sidecar", None)]
            reached = _in_parallel([(n, partial(self._reach, capture_id, n, w)) for n, w in targets], control)
            sessions = [session for session in reached if not isinstance(session, HostResult)]
            hosts = iter(self._record(sessions, control))
            result = outcome.combine(
                capture_id, self.settings.run, [r if isinstance(r, HostResult) else next(hosts) for r in reached]
            )
        finally:
            for session in sessions:
                session.close()
            self.spool.tidy()
        if len(reached) == len(sessions) == 1 and not isinstance(only := sessions[0], DirectSession):
            return replace(result, id=only.capture_id or capture_id, state="spooled" if only.spooled else result.state)
        return result

    def _named_workers(self) -> list[tuple[str, Worker | None]]:
        named: dict[str, Worker | None] = {}
        for worker in self.workers:
            wanted = names.safe_name(worker.pod or worker.address.as_name)
            named[next(name for name in host_names(wanted) if name not in named)] = worker
        return list(named.items())

    def _reach(self, capture_id: str, name: str, worker: Worker | None) -> Session:
        findings = len(self.workers) <= _FINDINGS_HOSTS
        if remote := self._find_sidecar(name, worker, findings):
            return remote
        assert worker
        check_writable(self.logdir)
        tls = self.tls and replace(self.tls, server_name=self.tls.server_name or worker.service)
        recorder = Recorder(Profiler(worker.address, tls), self.spool, self.settings, capture_id, name, inline=True)
        return DirectSession(recorder, self.logdir, findings, self._publishers)

    def _find_sidecar(self, name: str, worker: Worker | None, findings: bool) -> RemoteSession | None:
        url = self.sidecar_url
        if url is None:
            assert worker
            address = Address(worker.address.host, worker.sidecar_port or SIDECAR_PORT)
            # A closed port is known at once, without the time that importing an HTTP client takes.
            if not self.find_sidecars or not address.is_listening(timeout=_PROBE_SECONDS):
                return None
            url = f"{'https' if self.sidecar_ca else 'http'}://{address}"

        from profsync.capturing.remote import RemoteSession, SidecarClient

        client = SidecarClient(url, self.token, self.sidecar_ca)
        try:
            health = client.health(5 * _PROBE_SECONDS if self.sidecar_url else _PROBE_SECONDS)
        except CaptureError:
            client.close()
            if self.sidecar_url:
                raise
            return None
        if worker and health.worker_port != worker.address.port:
            client.close()
            if self.sidecar_url:
                raise UsageError(
                    f"the sidecar at {client.url} has its worker on port {health.worker_port}, not {worker.address}",
                    "leave out --host, or else --sidecar and PROFSYNC_SIDECAR",
                )
            return None
        if self.download:
            check_writable(self.logdir)
        return RemoteSession(
            client, health.pod or name, self.settings, self.logdir if self.download else None, findings
        )

    def _record(self, sessions: Sequence[Session], control: Control) -> list[HostResult]:
        start = None
        if len(sessions) > 1:
            ready = time.time() + 0.05 + _SECONDS_TO_ASK * len(sessions)
            start = Start(ready, is_told=len(sessions) > _SENT_AT_ONCE)
        shared = Control(control)
        control.has_begun = True

        def record(session: Session) -> HostResult:
            host = session.run(shared, start)
            if self.settings.hunt and host.error is None:
                shared.stop()  # One slow request is what was asked for.
            return host

        return _in_parallel([(session.name, partial(record, session)) for session in sessions], control)


def _in_parallel(work: Sequence[tuple[str, Callable[[], T]]], control: Control) -> list[T | HostResult]:
    """Run each host's work in a thread. These are daemons, so that a cancel can leave a hung one behind."""
    results: list[T | HostResult] = [outcome.failed_host(name, cancelled()) for name, _ in work]

    def run(index: int) -> None:
        try:
            results[index] = work[index][1]()
        except Exception as error:
            results[index] = outcome.failed_host(work[index][0], error)

    threads = [threading.Thread(target=run, args=(index,), daemon=True) for index in range(len(work))]
    for thread in threads:
        thread.start()
    try:
        _join(threads, control)
    except KeyboardInterrupt:
        control.cancel(linger=1)
        _join(threads, control)
        raise
    return list(results)


def _join(threads: Sequence[threading.Thread], control: Control) -> None:
    for thread in threads:
        while thread.is_alive() and (control.leave_by is None or time.monotonic() < control.leave_by + 1):
            thread.join(0.2)


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
