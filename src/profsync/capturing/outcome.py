"""Publishing a recording, and putting hosts' results together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from profsync.capturing.hunt import NoSlowRequest
from profsync.capturing.recorder import Recording
from profsync.errors import CaptureError, Code, Problem, problem_of
from profsync.logdir.layout import XPLANE, Run
from profsync.logdir.parcel import Item, Parcel
from profsync.results import CaptureResult, HostResult, State
from profsync.shipping.deliver import Delivery, Policy, deliver
from profsync.store.base import Store


def deliver_recording(recording: Recording, logdir: Store, policy: Policy) -> Delivery:
    if not recording.trace.exists():
        message = f"{recording.trace} was removed from the spool before the logdir took it"
        raise CaptureError(Code.SPOOL_FULL, message, "see that nothing else empties the spool, or raise --spool-cap")
    intent = recording.job.intent
    items = tuple(Item.of_file(path, suffix) for suffix, path in recording.job.files().items())
    return deliver(logdir, Run("", intent.run), Parcel(intent.host, items, intent.about), policy)


def recorded_host(recording: Recording) -> HostResult:
    """What is known before the logdir has taken it."""
    host = recording.job.intent.host
    return HostResult(
        host=host,
        via=recording.via,
        files=tuple(sorted(host + suffix for suffix in recording.job.files())),
        warnings=recording.warnings,
        hunt=recording.hunt,
    )


def published_host(recorded: HostResult, delivery: Delivery, logdir: Store) -> HostResult:
    """A host has succeeded only if it has an XPlane, since today's viewer reads nothing else."""
    problems = [*delivery.rejected.values(), *filter(None, [delivery.derive_error])]
    placement = delivery.placement
    if placement is None:
        return replace(recorded, error=problems[0])
    reused = f"the run already had a host {recorded.host}, so this is {placement.host}; a report of it pools both"
    return replace(
        recorded,
        error=problems.pop() if problems and placement.host + XPLANE not in placement.receipt.files else None,
        host=placement.host,
        logdir=logdir.location,
        events=placement.receipt.events,
        files=tuple(sorted(placement.receipt.files)),
        warnings=(
            *recorded.warnings,
            *[reused] * (placement.host != recorded.host),
            *delivery.warnings,
            *(problem.message for problem in problems),
        ),
    )


def failed_host(host: str, error: Exception) -> HostResult:
    return HostResult(host, error=problem_of(error), hunt=error.hunt if isinstance(error, NoSlowRequest) else None)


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


def raise_unless_kept(result: CaptureResult) -> CaptureResult:
    if result.error and result.state != "partial":
        error = CaptureError(result.error.code, result.error.message, result.error.fix)
        error.result = result
        raise error
    return result
