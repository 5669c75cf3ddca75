"""Capturing with no sidecar, and what a host's result says once its recording has gone to a logdir."""

from __future__ import annotations

import importlib
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

from profsync import limits
from profsync.capturing.control import Control, Start
from profsync.capturing.hunt import NoSlowRequest, examine_here, take
from profsync.capturing.record import Recorder, Recording, checked_trace
from profsync.errors import CaptureError, Code, ProfsyncError, problem_of
from profsync.logdir.hostfiles import HostFiles, SourceFile
from profsync.logdir.layout import XPLANE, Run
from profsync.names import command_line
from profsync.results import HostResult
from profsync.shipping.deliver import Delivery, deliver
from profsync.shipping.derive import Formats
from profsync.store.base import Store
from profsync.threads import in_background

_CHEAP_XPLANE_BYTES = limits.MIB
_CHEAP_JSON_BYTES = 200 * limits.KIB


@dataclass
class LocalCapture:
    """The trace comes from the worker's reply, a spool that both can see, or kubectl."""

    recorder: Recorder
    logdir: Store
    with_findings: bool
    publishers: threading.Semaphore
    _early: Recording | None = None

    @property
    def name(self) -> str:
        return self.recorder.host

    def rehearse(self, control: Control) -> None:
        self._early = self.recorder.rehearse(control)

    def run(self, control: Control, start: Start | None) -> HostResult:
        if self.with_findings:
            in_background("import", _import_findings)
        early = self._early and self.recorder.keep(self._early, {})
        recording = early or take(self.recorder, control, start, examine_here)
        control.report("publishing")
        with self.publishers:
            return self._publish(recording, control)

    def close(self) -> tuple[str, ...]:
        return self.recorder.worker.close()

    def _publish(self, recording: Recording, control: Control) -> HostResult:
        folder, host, chrome_trace = recording.folder, recorded_host(recording), self.recorder.request.chrome_trace
        run, formats = Run("", folder.intent.run), Formats(chrome_trace=chrome_trace)
        try:
            control.raise_if_cancelled()
            delivery = deliver(self.logdir, run, files_of(recording), formats, lambda: control.leave_by is not None)
            host = published_host(host, delivery, self.logdir)
        except (ProfsyncError, OSError) as error:
            problem = problem_of(error)
            if problem.code is Code.CANCELLED:
                folder.remove()
                raise
            command = command_line(
                "sync", str(folder.release()), self.logdir.location, *["--chrome-trace"] * chrome_trace
            )
            return replace(
                host, error=replace(problem, fix=f"{problem.fix}; the trace is safe, so then run: {command}")
            )
        try:
            return with_findings(host, recording.trace) if self.with_findings else host
        finally:
            folder.remove()


def _import_findings() -> None:
    """The window is time to spare, once the worker has been asked."""
    time.sleep(0.05)
    importlib.import_module("profsync.analysis.findings")


def raise_if_gone(recording: Recording) -> None:
    if not recording.trace.exists():
        message = f"{recording.trace} was removed from the spool before the logdir took it"
        raise CaptureError(Code.SPOOL_FULL, message, "see that nothing else empties the spool, or raise --spool-cap")


def files_of(recording: Recording) -> HostFiles:
    raise_if_gone(recording)
    files = tuple(SourceFile.of_file(path, suffix) for suffix, path in recording.folder.files().items())
    return HostFiles(recording.folder.intent.host, files, recording.folder.intent.about)


def recorded_host(recording: Recording) -> HostResult:
    """What is known before the logdir has taken it."""
    host = recording.folder.intent.host
    return HostResult(
        host=host,
        via=recording.via,
        files=tuple(sorted(host + suffix for suffix in recording.folder.files())),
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


def with_findings(host: HostResult, trace: Path) -> HostResult:
    """Add what the report would point out, if the trace is small enough to read at once."""
    is_xplane = trace.name.endswith(XPLANE)
    if host.error or trace.stat().st_size > (_CHEAP_XPLANE_BYTES if is_xplane else _CHEAP_JSON_BYTES):
        return host
    from profsync.analysis.findings import quick_findings

    try:
        findings = quick_findings(trace)
        quoted = checked_trace({XPLANE: trace})[1] if is_xplane and host.warnings else ()  # Findings repeat these.
    except ProfsyncError:
        return host
    others = [warning for warning in host.warnings if warning not in quoted]
    return replace(host, warnings=(*others, *(f"{finding.message} ({finding.fix})" for finding in findings)))
