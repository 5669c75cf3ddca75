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
from profsync.workers.base import MORE_THREADS
from profsync.workers.discovery import Target
from profsync.workers.server import Server

_FEW_THREADS = 16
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
    try:
        capture = reach.connect(name, target)
        for outcome in _direct(capture) if isinstance(capture, LocalCapture) else _through_sidecar(capture):
            outcomes.append(outcome)  # One by one, to keep those that come before a failure.
    except CaptureError as error:
        outcomes.append(Diagnosis.of(error.problem))
    return outcomes


def _direct(capture: LocalCapture) -> Iterator[str | Diagnosis]:
    recorder, control = capture.recorder, Control()
    yield f"{recorder.worker.name} speaks gRPC"
    yield from _margins(capture.name, recorder.worker.server)
    try:
        metrics.fetch_page(recorder.metrics_url or "")
    except (OSError, ValueError):
        fix = "start TF Serving with --rest_api_port and --monitoring_config_file"
        message = f"{capture.name} has no metrics page, so a report cannot name its models or count its failures"
        yield Diagnosis("no_metrics", message, fix, "warning")
    else:
        yield f"{capture.name} has a metrics page"
    recording = recorder.rehearse(control) or recorder.record_until_events(control)
    recording.folder.remove()
    yield f"a test capture of {capture.name} arrived through kubectl"
    if recorder.pace:
        yield f"a second of tracing takes about {format_size(recorder.pace)} of {capture.name}'s memory"
    if recording.gave_back:
        yield Diagnosis(Code.BUSY.value, f"{capture.name} rejected calls during it", MORE_THREADS, "warning")


def _through_sidecar(capture: RemoteCapture) -> Iterator[str | Diagnosis]:
    """A sidecar publishes all that it captures, so its own status stands in for a test."""
    yield f"{capture.name} has a sidecar, which answers"
    yield from _margins(capture.name, capture.container.server if capture.container else None)
    status = capture.client.status()
    yield "the sidecar accepts this command's requests"
    if not status.worker.reachable:
        message = f"the sidecar of {capture.name} gets no answer from its worker"
        yield Diagnosis(Code.UNREACHABLE.value, message, "check the sidecar's --host, and the server's log")
    if status.logdir_error:
        yield replace(Diagnosis.of(status.logdir_error), severity="warning")


def _margins(name: str, server: Server | None) -> Iterator[str | Diagnosis]:
    if room := Room.of(server, None):
        if room.size < _LITTLE_ROOM:
            yield Diagnosis("little_memory", f"{name} fits only short windows: {room.words}", room.more, "warning")
        else:
            yield f"{name} has room to trace: {room.words}"
    if server and server.grpc_threads and server.grpc_threads < _FEW_THREADS:
        message = (
            f"TF Serving would have only {server.grpc_threads} gRPC threads in {name}, and rejects calls past them"
        )
        yield Diagnosis("few_threads", message, MORE_THREADS, "warning")
