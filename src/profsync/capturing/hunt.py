"""Taking short windows, one after another, until one holds a slow request."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from profsync.capturing.control import Control
from profsync.capturing.recorder import Recorder, Recording, Start
from profsync.capturing.settings import Hunt
from profsync.errors import CaptureError, Code
from profsync.results import HuntResult
from profsync.units import format_count, format_time

if TYPE_CHECKING:
    from profsync.analysis.slowest import SlowestRequest

Examine = Callable[[Path, float], "SlowestRequest"]


class NoSlowRequest(CaptureError):
    hunt: HuntResult


def examine_here(trace: Path, threshold_ms: float) -> SlowestRequest:
    from profsync.analysis.slowest import slowest_request

    return slowest_request(trace, threshold_ms=threshold_ms)


def take(recorder: Recorder, control: Control, start: Start | None, examine: Examine) -> Recording:
    """Get the one recording that the settings ask for: the first with events, or the first with a slow request."""
    if recorder.settings.hunt:
        return _Hunter(recorder, recorder.settings.hunt, control, examine).run(start)
    return recorder.record_until_events(control, start)


class _Hunter:
    def __init__(self, recorder: Recorder, hunt: Hunt, control: Control, examine: Examine) -> None:
        self._recorder = recorder
        self._hunt = hunt
        self._control = control
        self._examine = examine
        self._windows = Control(control)  # Cancelled as soon as a verdict makes further windows pointless.
        self._count = 0
        self._traced = 0.0
        self._began = self._ended = time.monotonic()
        self._worst_ms: float | None = None

    def run(self, start: Start | None) -> Recording:
        verdict: Future[Recording | None] | None = None
        try:
            with ThreadPoolExecutor(1, "examine") as examiner:
                while not self._windows.stopping and (left := self._left()) > 0:
                    recording = self._record(left, start)
                    start = None
                    # Waiting for the last window's verdict keeps the spool at two windows.
                    if verdict and (verdict.exception() or verdict.result()):
                        if recording:
                            recording.job.remove()
                        break
                    verdict = examiner.submit(self._judge, recording) if recording else None
                    pause = self._recorder.settings.window * (1 / self._hunt.share - 1)
                    self._windows.sleep(min(pause, self._left()))
                    self._ended = time.monotonic()
        except CaptureError:
            if not (verdict and (verdict.exception() or verdict.result())):
                raise
        found = verdict and verdict.result()
        if found and self._control.leave_by is not None:
            found.job.remove()
        self._control.raise_if_cancelled()
        if not found:
            raise self._none_came()
        assert found.hunt
        return replace(found, hunt=replace(found.hunt, windows=self._count, traced_share=self._share()))

    def _left(self) -> float:
        return self._began + self._hunt.give_up_after - time.monotonic()

    def _record(self, left: float, start: Start | None) -> Recording | None:
        seconds = min(self._recorder.settings.window, max(left, 2 * self._hunt.threshold))
        worst = "" if self._worst_ms is None else f", worst so far {format_time(self._worst_ms / 1000)}"
        began = time.monotonic()
        recording = self._recorder.record(seconds, self._windows, f"hunting: window {self._count + 1}{worst}", start)
        self._ended = time.monotonic()
        self._count += 1
        self._traced += min(seconds, self._ended - began)
        return recording

    def _judge(self, recording: Recording) -> Recording | None:
        """Return the recording if it holds a slow request, and otherwise remove it."""
        threshold_ms = self._hunt.threshold * 1000
        try:
            slowest = self._examine(recording.trace, threshold_ms)
        except BaseException:
            self._windows.cancel()
            recording.job.remove()
            raise
        if slowest.latency_ms is not None:
            self._worst_ms = max(self._worst_ms or 0.0, slowest.latency_ms)
        if slowest.latency_ms is None or slowest.latency_ms <= threshold_ms:
            recording.job.remove()
            return None
        self._windows.cancel()
        intent = recording.job.intent
        labels = {"slow_request_ms": f"{slowest.latency_ms:.1f}", "slow_request_offset_ms": f"{slowest.offset_ms:.1f}"}
        recording.job.note(replace(intent, keep=True, about=replace(intent.about, labels=intent.about.labels | labels)))
        return replace(recording, hunt=HuntResult(0, 0.0, slowest.latency_ms, slowest.offset_ms, slowest.verdict))

    def _share(self) -> float:
        return round(min(self._traced / max(self._ended - self._began, 1e-9), 1.0), 3)

    def _none_came(self) -> NoSlowRequest:
        seen, fix = "no request at all was traced", "send the worker requests during the hunt"
        if self._worst_ms is not None:
            seen = f"the worst took {format_time(self._worst_ms / 1000)}"
            fix = "lower --until-slower-than, or raise --give-up-after; if clients see worse, look outside the model"
        error = NoSlowRequest(
            Code.NO_SLOW_REQUEST,
            f"no request on {self._recorder.profiler.address} was slower than {format_time(self._hunt.threshold)} in "
            f"{format_count(self._count, 'window')}, tracing {self._share():.0%} of the time; {seen}",
            fix,
        )
        error.hunt = HuntResult(self._count, self._share(), self._worst_ms)
        return error
