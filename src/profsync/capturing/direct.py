"""Capturing with no sidecar: the data comes from the worker's reply, or from a spool that both can see."""

from __future__ import annotations

import importlib
import threading
from dataclasses import dataclass, replace
from pathlib import Path

from profsync import limits
from profsync.capturing import outcome
from profsync.capturing.control import Control
from profsync.capturing.hunt import examine_here, take
from profsync.capturing.recorder import WORKER_NOTE, Recorder, Recording, Start
from profsync.errors import ProfsyncError, problem_of
from profsync.logdir.layout import XPLANE
from profsync.names import command_line
from profsync.results import HostResult
from profsync.shipping.deliver import Policy
from profsync.store.base import Store

_CHEAP_XPLANE_BYTES = limits.MIB
_CHEAP_JSON_BYTES = 200 * limits.KIB


@dataclass
class DirectSession:
    recorder: Recorder
    logdir: Store
    with_findings: bool
    publishers: threading.Semaphore

    @property
    def name(self) -> str:
        return self.recorder.host

    def run(self, control: Control, start: Start | None) -> HostResult:
        if self.with_findings:
            # The window is time to spare.
            threading.Timer(0.05, importlib.import_module, ["profsync.analysis.findings"]).start()
        recording = take(self.recorder, control, start, examine_here)
        control.report("publishing")
        with self.publishers:
            return self._publish(recording)

    def _publish(self, recording: Recording) -> HostResult:
        policy = Policy(chrome_trace=self.recorder.settings.chrome_trace, count_up_to=limits.XPLANE_BYTES)
        host = outcome.recorded_host(recording)
        try:
            delivery = outcome.deliver_recording(recording, self.logdir, policy)
            host = outcome.published_host(host, delivery, self.logdir)
        except (ProfsyncError, OSError) as error:
            problem = problem_of(error)
            command = command_line("sync", str(recording.job.release()), self.logdir.location)
            return replace(
                host, error=replace(problem, fix=f"{problem.fix}; the trace is safe, so then run: {command}")
            )
        try:
            return with_findings(host, recording.trace) if self.with_findings else host
        finally:
            recording.job.remove()

    def close(self) -> None:
        self.recorder.profiler.close()


def with_findings(host: HostResult, trace: Path) -> HostResult:
    """Add what the report would point out, if the trace is small enough to read at once."""
    if host.error or trace.stat().st_size > (_CHEAP_XPLANE_BYTES if trace.name.endswith(XPLANE) else _CHEAP_JSON_BYTES):
        return host
    from profsync.analysis.findings import quick_findings

    try:
        findings = quick_findings(trace)
    except ProfsyncError:
        return host
    others = [warning for warning in host.warnings if not warning.startswith(WORKER_NOTE)]
    return replace(host, warnings=(*others, *(f"{finding.message} ({finding.fix})" for finding in findings)))
