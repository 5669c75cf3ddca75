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
from profsync.capturing.record import Recorder
from profsync.capturing.recording import HostTrace, Recording, checked_trace
from profsync.errors import CaptureError, Code, ProfsyncError, problem_of
from profsync.logdir.hostfiles import HostFiles, SourceFile
from profsync.logdir.layout import XPLANE, Run
from profsync.names import command_line
from profsync.results import HostResult
from profsync.shipping.deliver import Delivery, deliver
from profsync.shipping.derive import Formats
from profsync.spool.captures import State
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

    def run(self, control: Control, start: Start | None) -> list[HostResult]:
        if self.with_findings:
            in_background("import", _import_findings)
        early = self._early and self.recorder.keep(self._early, {})
        recording = early or take(self.recorder, control, start, examine_here)
        control.report("publishing")
        with self.publishers:
            return self._publish(recording, control)

    def close(self) -> tuple[str, ...]:
        return self.recorder.way.close()

    def _publish(self, recording: Recording, control: Control) -> list[HostResult]:
        folder, chrome_trace = recording.folder, self.recorder.request.chrome_trace
        run, formats = Run("", folder.intent.run), Formats(chrome_trace=chrome_trace)
        results, published = recorded_hosts(recording), []
        try:
            for host, result in zip(recording.hosts, results, strict=True):
                control.raise_if_cancelled()
                delivery = deliver(self.logdir, run, files_of(recording, host), formats, control.is_cancelled)
                result = published_host(result, delivery, self.logdir)
                published.append(with_findings(result, host.trace) if self.with_findings else result)
        except (ProfsyncError, OSError) as error:
            problem = problem_of(error)
            if problem.code is not Code.CANCELLED:
                flags = ["--chrome-trace"] * chrome_trace
                command = command_line("sync", str(folder.release()), self.logdir.location, *flags)
                problem = replace(problem, fix=f"{problem.fix}; the trace is safe, so then run: {command}")
            published += [replace(result, error=problem) for result in results[len(published) :]]
        finally:
            if folder.state is not State.RELEASED:
                folder.remove()
        return published


def _import_findings() -> None:
    """The window is time to spare, once the worker has been asked."""
    time.sleep(0.05)
    importlib.import_module("profsync.analysis.findings")


def raise_if_gone(host: HostTrace) -> None:
    if not host.trace.exists():
        message = f"{host.trace} was removed from the spool before the logdir took it"
        raise CaptureError(Code.SPOOL_FULL, message, "see that nothing else empties the spool, or raise --spool-cap")


def files_of(recording: Recording, host: HostTrace) -> HostFiles:
    raise_if_gone(host)
    files = tuple(SourceFile.of_file(path, suffix) for suffix, path in recording.folder.files(host.host).items())
    return HostFiles(host.host, files, recording.folder.about(host.host))


def recorded_hosts(recording: Recording) -> list[HostResult]:
    """What is known before the logdir has taken them."""
    first, *others = (
        HostResult(
            host=host.host,
            via=host.via,
            files=tuple(sorted(host.host + suffix for suffix in recording.folder.files(host.host))),
            warnings=host.warnings,
            pause_ms=None if host.pause is None else round(host.pause * 1000, 1),
        )
        for host in recording.hosts
    )
    warnings = (*recording.warnings, *first.warnings)
    return [replace(first, warnings=warnings, hunt=recording.hunt, memory=recording.memory), *others]


def published_host(recorded: HostResult, delivery: Delivery, logdir: Store) -> HostResult:
    """A host has succeeded only if it has an XPlane, since today's viewer reads nothing else."""
    problems = [*delivery.rejected.values(), *filter(None, [delivery.derive_error])]
    placement = delivery.placement
    if placement is None:
        return replace(recorded, error=problems[0])
    reused = f"the run already had a host {recorded.host}, so this is {placement.host}; give each capture its own name"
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
