"""`profsync.capture`: find the workers, reach each, start them together, and gather what they give."""

from __future__ import annotations

import inspect
import random
import resource
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial, wraps
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from profsync import limits, names
from profsync.capturing.control import Control, Start
from profsync.capturing.local import LocalCapture, failed_host
from profsync.capturing.record import Recorder
from profsync.capturing.request import TYPES, CaptureRequest
from profsync.errors import CaptureError, Code, Problem, UsageError
from profsync.logdir.layout import host_names
from profsync.logdir.location import DEFAULT_LOGDIR, check_writable, open_logdir
from profsync.results import CaptureResult, HostResult, State
from profsync.spool.captures import Spool
from profsync.threads import in_background
from profsync.workers import discovery
from profsync.workers.address import SIDECAR_PORT, WORKER_PORT, Address, parse_address
from profsync.workers.discovery import Target
from profsync.workers.tensorflow import GrpcWorker

if TYPE_CHECKING:
    from profsync.capturing.remote import RemoteCapture

    HostCapture = LocalCapture | RemoteCapture

P = ParamSpec("P")
T = TypeVar("T")

_PROBE_SECONDS = 1.0
# Up to this many requests go out within milliseconds. More are sent ahead with a time to begin, which leans on the
# workers' clocks.
_SENT_AT_ONCE = 16
_SECONDS_TO_ASK = 0.003
_FINDINGS_HOSTS = 4


def _with_arguments_of(
    schema: Callable[P, CaptureRequest],
) -> Callable[[Callable[[CaptureRequest], CaptureResult]], Callable[P, CaptureResult]]:
    """Turn a function of a request into one of its fields, for callers, type checkers and help() alike."""

    def decorate(function: Callable[[CaptureRequest], CaptureResult]) -> Callable[P, CaptureResult]:
        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> CaptureResult:
            return function(schema(*args, **kwargs))

        fields = [field.replace(annotation=TYPES[name]) for name, field in inspect.signature(schema).parameters.items()]
        vars(call)["__signature__"] = inspect.Signature(fields, return_annotation=CaptureResult)
        return call

    return decorate


@_with_arguments_of(CaptureRequest)
def capture(request: CaptureRequest) -> CaptureResult:
    """Profile one or more workers, and publish the traces as one run. Tracing slows a worker while it lasts.

    The arguments are those of `profsync capture` (docs/commands.md). Times are timedeltas or text with a unit; a bare
    `duration` is in milliseconds. `sidecar` is a URL, True to use one where it answers, or False. `token` defaults to
    PROFSYNC_TOKEN. Returns once the run is durable; if only some hosts are in it, the state is `partial`.
    Raises CaptureError if no trace was published, and UsageError for a wrong argument.
    """
    result = Fleet(request, Control()).capture()
    if result.error and result.state != "partial":
        error = CaptureError(result.error.code, result.error.message, result.error.fix)
        error.result = result
        raise error
    return result


class Fleet:
    """One capture of any number of workers. Each has a thread, which only a cancel can abandon."""

    def __init__(self, request: CaptureRequest, control: Control) -> None:
        if not (request.hosts or request.sidecar_url or request.selector):
            raise UsageError("no worker was named", "give --host serving:8500, --selector app=serving or --sidecar URL")
        self._request = request
        self._control = control
        self._id = names.random_id(8)
        self._logdir = open_logdir(DEFAULT_LOGDIR if request.logdir is None else request.logdir)
        self._spool = Spool(request.spool, request.worker_spool)
        self._tls, self._token = request.tls, request.sidecar_token
        # Hundreds at once would only fight over the interpreter and the folder, and each may be converting.
        self._publishers = threading.Semaphore(4)

    def capture(self) -> CaptureResult:
        """Raises only UsageError, and KeyboardInterrupt once it has cancelled."""
        try:
            targets = _find(self._request)
        except CaptureError as error:
            return CaptureResult(self._id, "failed", self._request.run, error.problem)
        _allow_open_files(4 * len(targets) + 256)
        findings = len(targets) <= _FINDINGS_HOSTS
        captures: list[HostCapture] = []
        try:
            reached = self._in_parallel([(name, partial(self._reach, name, to, findings)) for name, to in targets])
            captures = [one for one in reached if not isinstance(one, HostResult)]
            recorded = iter(self._record(captures))
            hosts = [one if isinstance(one, HostResult) else next(recorded) for one in reached]
        finally:
            for one in captures:
                one.close()
            self._spool.tidy()
        result = combine(self._id, self._request.run, hosts)
        if len(reached) == len(captures) == 1 and not isinstance(only := captures[0], LocalCapture):
            return replace(result, id=only.capture_id or self._id, state="spooled" if only.spooled else result.state)
        return result

    def _reach(self, name: str, target: Target | None, findings: bool) -> HostCapture:
        if remote := self._find_sidecar(name, target, findings):
            return remote
        assert target
        check_writable(self._logdir)
        tls = self._tls and replace(self._tls, server_name=self._tls.server_name or target.service)
        page = self._request.metrics_url
        page = page and page.replace("{host}", str(target.address).rpartition(":")[0])
        worker = GrpcWorker(target.address, tls, inline=True)
        recorder = Recorder(worker, self._spool, self._request, self._id, name, page)
        return LocalCapture(recorder, self._logdir, findings, self._publishers)

    def _find_sidecar(self, name: str, target: Target | None, findings: bool) -> RemoteCapture | None:
        request = self._request
        url = named = request.sidecar_url
        if url is None:
            assert target
            address = Address(target.address.host, target.sidecar_port or SIDECAR_PORT)
            # A closed port is known at once, without the time that importing an HTTP client takes.
            if not request.sidecar or not address.is_listening(timeout=_PROBE_SECONDS):
                return None
            url = f"{'https' if request.sidecar_ca else 'http'}://{address}"

        from profsync.capturing.remote import RemoteCapture, SidecarClient

        client = SidecarClient(url, self._token, request.sidecar_ca)
        try:
            health = client.health(5 * _PROBE_SECONDS if named else _PROBE_SECONDS)
            if target and health.worker_port != target.address.port:
                raise UsageError(
                    f"the sidecar at {client.url} has its worker on port {health.worker_port}, not {target.address}",
                    "leave out --host, or else --sidecar and PROFSYNC_SIDECAR",
                )
        except (CaptureError, UsageError):
            client.close()
            if named:
                raise
            return None
        copy_to = None if request.logdir is None else self._logdir
        if copy_to:
            check_writable(copy_to)
        return RemoteCapture(client, health.pod or name, request, copy_to, findings)

    def _record(self, captures: Sequence[HostCapture]) -> list[HostResult]:
        start = None
        if len(captures) > 1:
            ready = time.time() + 0.05 + _SECONDS_TO_ASK * len(captures)
            start = Start(ready, is_told=len(captures) > _SENT_AT_ONCE)
        shared = Control(self._control)
        self._control.has_begun = True

        def record(one: HostCapture) -> HostResult:
            host = one.run(shared, start)
            if host.hunt and host.error is None and host.hunt.kept != "unanalysed":
                shared.stop()  # One slow request is what was asked for.
            return host

        return self._in_parallel([(one.name, partial(record, one)) for one in captures])

    def _in_parallel(self, work: Sequence[tuple[str, Callable[[], T]]]) -> list[T | HostResult]:
        started = [(name, in_background("host", step)) for name, step in work]
        futures = [future for _, future in started]
        try:
            self._wait(futures)
        except KeyboardInterrupt:
            self._control.cancel(linger=1)
            self._wait(futures)
            raise
        return [self._outcome(name, future) for name, future in started]

    def _wait(self, futures: Sequence[Future[T]]) -> None:
        while wait(futures, 0.2).not_done:
            if (leave_by := self._control.leave_by) is not None and time.monotonic() > leave_by + 1:
                return

    def _outcome(self, name: str, future: Future[T]) -> T | HostResult:
        if not future.done():
            message = f"the capture was cancelled, but {name} did not stop in time, so its trace may have been kept"
            fix = f"look for the run {self._request.run} in the logdir and the spool"
            return HostResult(name, error=Problem(Code.CANCELLED, message, fix))
        try:
            return future.result()
        except Exception as error:
            return failed_host(name, error)


def _find(request: CaptureRequest) -> list[tuple[str, Target | None]]:
    """Return each worker with its name in the run. A sidecar that was named alone stands for its own."""
    addresses = [parse_address(host, "--host", request.port or WORKER_PORT) for host in request.hosts]
    found = discovery.ready_pods(request.selector, request.namespace, request.port) if request.selector else []
    for address in addresses:
        found += discovery.all_addresses(address) if request.all_addresses else [Target(address)]
    targets = list({target.address: target for target in reversed(found)}.values())[::-1]
    if request.sample and request.sample < len(targets):
        targets = [targets[index] for index in sorted(random.sample(range(len(targets)), request.sample))]
    if len(targets) > limits.HOSTS:
        raise UsageError(
            f"{len(targets):,} workers are more than the limit of {limits.HOSTS:,}", "profile some with --sample"
        )
    named: dict[str, Target | None] = {}
    for target in targets:
        wanted = names.safe_name(target.pod or target.address.as_name)
        named[next(name for name in host_names(wanted) if name not in named)] = target
    return list(named.items()) or [("sidecar", None)]


def combine(capture_id: str, run: str, hosts: Sequence[HostResult]) -> CaptureResult:
    """In a hunt, one host with a slow request is success: the others were meant to give nothing."""
    failed = [host for host in hosts if host.error and host.error.code is not Code.NO_SLOW_REQUEST]
    error = failed[0].error if failed else None
    state: State
    if any(host.error is None for host in hosts):
        state = "partial" if error else "succeeded"
        if error:
            named = ", ".join(host.host for host in failed[:5]) + (", ..." if len(failed) > 5 else "")
            error = Problem(Code.PARTIAL, f"{len(failed)} of {len(hosts)} hosts failed: {named}", error.fix)
    else:
        missed = [host for host in hosts if host not in failed]
        if missed:
            error = max(missed, key=lambda host: (host.hunt and host.hunt.worst_ms) or 0.0).error
        state = "cancelled" if error and error.code is Code.CANCELLED else "failed"
    return CaptureResult(capture_id, state, run, error, tuple(hosts))


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
