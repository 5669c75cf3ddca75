"""`profsync.capture`: find the workers, reach each, start them together, and gather what they give."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial, wraps
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from profsync import names
from profsync.capturing.control import Control, Start
from profsync.capturing.local import LocalCapture, failed_host
from profsync.capturing.reach import Reach
from profsync.capturing.request import TYPES, CaptureRequest
from profsync.errors import CaptureError, Code, Problem, UsageError
from profsync.results import CaptureResult, HostResult, State
from profsync.threads import in_background
from profsync.workers.discovery import Target
from profsync.workers.machine import allow_open_files

if TYPE_CHECKING:
    from profsync.capturing.reach import HostCapture

P = ParamSpec("P")
T = TypeVar("T")

# Up to this many requests go out within milliseconds. More are sent ahead with a time to begin, which leans on the
# workers' clocks.
_SENT_AT_ONCE = 16
_SECONDS_TO_ASK = 0.003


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

    The arguments are those of `profsync capture`. Times are timedeltas or text with a unit; a bare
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
        if not (request.hosts or request.pods or request.sidecar_url or request.selector):
            raise UsageError(
                "no worker was named", "give --pod NAME, --host serving:8500, --selector app=serving or --sidecar URL"
            )
        self._request = request
        self._control = control
        self._id = names.random_id(8)
        self._reach = Reach(request, self._id)

    def capture(self) -> CaptureResult:
        """Raises only UsageError, and KeyboardInterrupt once it has cancelled."""
        try:
            targets = self._reach.find()
        except CaptureError as error:
            return CaptureResult(self._id, "failed", self._request.run, error.problem)
        risks = self._warn_of_probes(targets)
        allow_open_files(12 * len(targets) + 256)
        try:
            reached = self._in_parallel([(name, partial(self._reach.connect, name, to)) for name, to in targets])
            captures = [one for one in reached if not isinstance(one, HostResult)]
            recorded = iter(self._record(captures))
            by_target = [[one] if isinstance(one, HostResult) else next(recorded) for one in reached]
        finally:
            parting = self._reach.close()
        for name, problem in self._reach.passed_by.items():
            parting[name] = (f"{problem.message} ({problem.fix})", *parting.get(name, ()))
        hosts = []
        for (name, _), (first, *others) in zip(targets, by_target, strict=True):
            hosts += [replace(first, warnings=(*risks.get(name, ()), *parting.get(name, ()), *first.warnings)), *others]
        result = combine(self._id, self._request.run, hosts)
        if len(reached) == len(captures) == 1 and not isinstance(only := captures[0], LocalCapture):
            return replace(result, id=only.capture_id or self._id, state="spooled" if only.spooled else result.state)
        return result

    def _warn_of_probes(self, targets: Sequence[tuple[str, Target | None]]) -> dict[str, tuple[str]]:
        warnings = {}
        for name, target in targets:
            if risk := target and target.pod and target.pod.probe_risk(self._request.pause_limit):
                warnings[name] = (f"{risk.message} ({risk.fix})",)
                self._control.warn(name, *warnings[name])
        return warnings

    def _record(self, captures: Sequence[HostCapture]) -> list[list[HostResult]]:
        """Return the hosts of each."""
        shared, start = Control(self._control), None
        self._control.has_begun = True
        refused: dict[int, HostResult | None] = {}
        if len(captures) > 1:
            # Ahead of the common start, since only some may need it. A hunt's windows drift apart anyway.
            local = [one for one in captures if isinstance(one, LocalCapture) and one.recorder.must_rehearse(shared)]
            local = [] if self._request.hunt else local
            outcomes = self._in_parallel([(one.name, partial(one.rehearse, shared)) for one in local])
            refused = dict(zip(map(id, local), outcomes, strict=True))
            ready = time.time() + 0.05 + _SECONDS_TO_ASK * len(captures)
            start = Start(ready, is_told=len(captures) > _SENT_AT_ONCE)

        def record(one: HostCapture) -> list[HostResult]:
            refusal = refused.get(id(one))
            hosts = [refusal] if refusal else one.run(shared, start)
            if any(host.hunt and host.error is None and host.hunt.kept != "unanalysed" for host in hosts):
                shared.stop()  # One slow request is what was asked for.
            return hosts

        results = self._in_parallel([(one.name, partial(record, one)) for one in captures])
        return [[result] if isinstance(result, HostResult) else result for result in results]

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
