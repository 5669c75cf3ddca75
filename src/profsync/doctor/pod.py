"""Checking all that `capture --pod` needs of a pod, and proving it with a short capture."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

from profsync.capturing.control import Control
from profsync.capturing.local import LocalCapture
from profsync.capturing.memory import Room
from profsync.capturing.reach import Reach
from profsync.capturing.remote import RemoteCapture
from profsync.capturing.request import CaptureRequest
from profsync.errors import CaptureError, Code
from profsync.limits import MIB
from profsync.results import Diagnosis
from profsync.threads import in_background
from profsync.units import format_size
from profsync.workers import metrics
from profsync.workers.base import FEW_THREADS, Kind
from profsync.workers.discovery import Target
from profsync.workers.server import Server

_LITTLE_ROOM = 128 * MIB


def examine_pods(request: CaptureRequest) -> Iterator[str | Diagnosis]:
    """Yield a sentence for each check that passes. The captures are thrown away."""
    reach = Reach(replace(request, duration="500ms"), "doctor", publishes=False)
    try:
        targets = reach.find()
        checks = [in_background("host", partial(_examine, reach, name, target)) for name, target in targets]
        yield from chain.from_iterable(check.result() for check in checks)
    except CaptureError as error:
        yield Diagnosis.of(error.problem)
    finally:
        parting = reach.close()
    for name, warnings in parting.items():
        for warning in warnings:
            yield Diagnosis(Code.LEFT_ON_WORKER.value, f"{name}: {warning}", "run that command", "warning")
    for problem in reach.passed_by.values():
        yield replace(Diagnosis.of(problem), severity="warning")


def _examine(reach: Reach, name: str, target: Target | None) -> list[str | Diagnosis]:
    assert target and target.pod
    outcomes: list[str | Diagnosis] = [f"{name} runs its server in the container {target.pod.container}"]
    if risk := target.pod.probe_risk(None):
        outcomes.append(Diagnosis("impatient_probe", risk.message, risk.fix, "warning"))
    try:
        capture = reach.connect(name, target)
        for outcome in _direct(capture) if isinstance(capture, LocalCapture) else _through_sidecar(capture):
            outcomes.append(outcome)  # One by one, to keep those that come before a failure.
    except CaptureError as error:
        outcomes.append(Diagnosis.of(error.problem))
    return outcomes


def _direct(capture: LocalCapture) -> Iterator[str | Diagnosis]:
    recorder, control = capture.recorder, Control()
    kind = recorder.worker.kind
    yield f"{recorder.worker.name} speaks {'gRPC' if kind.scheme == 'grpc' else 'HTTP'}"
    yield from _margins(capture.name, recorder.way.server, kind)
    if kind.metrics:
        yield _metrics_page(capture.name, recorder.way.metrics_url, kind.metrics)
    recording = recorder.rehearse(control) or recorder.record_until_events(control)
    recording.folder.remove()
    yield f"a test capture of {capture.name} arrived through kubectl"
    if pace := recorder.guard.pace:
        yield f"collecting a second of tracing takes about {format_size(pace.collecting)} of {capture.name}'s memory"
    if recording.gave_back:
        yield Diagnosis(Code.BUSY.value, f"{capture.name} rejected calls during it", kind.more_threads, "warning")


def _metrics_page(name: str, url: str | None, dialect: metrics.Dialect) -> str | Diagnosis:
    try:
        dialect.check(metrics.fetch_page(url or ""))
    except (OSError, ValueError):
        message = f"{name} has no metrics page, so a report cannot name its models or count its failures"
        return Diagnosis("no_metrics", message, dialect.fix, "warning")
    return f"{name} has a metrics page"


def _through_sidecar(capture: RemoteCapture) -> Iterator[str | Diagnosis]:
    """A sidecar publishes all that it captures, so its own status stands in for a test."""
    yield f"{capture.name} has a sidecar, which answers"
    if container := capture.container:
        yield from _margins(capture.name, container.server, container.kind)
    status = capture.client.status()
    yield "the sidecar accepts this command's requests"
    if not status.worker.reachable:
        message = f"the sidecar of {capture.name} gets no answer from its worker"
        yield Diagnosis(Code.UNREACHABLE.value, message, "check the sidecar's --host, and the server's log")
    if status.logdir_error:
        yield replace(Diagnosis.of(status.logdir_error), severity="warning")


def _margins(name: str, server: Server | None, kind: Kind) -> Iterator[str | Diagnosis]:
    if room := Room.of(server, None):
        if room.size < _LITTLE_ROOM:
            yield Diagnosis("little_memory", f"{name} fits only short windows: {room.words}", room.more, "warning")
        else:
            yield f"{name} has room to trace: {room.words}"
    if server and (threads := kind.threads(server)) and threads <= FEW_THREADS:
        message = f"the server would have only {threads} threads for calls in {name}, and rejects calls past them"
        yield Diagnosis("few_threads", message, kind.more_threads, "warning")
