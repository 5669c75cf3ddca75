"""Taking short windows, one after another, until one is worth keeping."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from profsync.capturing.control import Control, Start
from profsync.capturing.record import REFUSAL_PAUSES, Recorder
from profsync.capturing.recording import Recording
from profsync.capturing.request import Hunt
from profsync.errors import CaptureError, Code, Problem, problem_of
from profsync.limits import MIB
from profsync.results import HuntResult, Kept
from profsync.shipping.deliver import CONTENT_CODES
from profsync.spool.captures import State
from profsync.threads import in_background
from profsync.units import format_count, format_time
from profsync.workers.base import OutOfThreads, out_of_threads

if TYPE_CHECKING:
    from profsync.analysis.slowest import SlowestRequest

# Judges a window's first host, given the threshold in ms and a function that says when the answer is unwanted.
Examine = Callable[[Recording, float, Callable[[], bool]], "SlowestRequest"]

ANALYSIS_SECONDS = 30.0
_SLOWEST_ANALYSIS = 0.25 * MIB  # Bytes a second, of a packed trace at low priority.
_LINGER = 30.0  # For a worker that is collecting a window which is no longer needed.
_LONGEST_REST = 30.0  # After windows that had calls rejected, the rest doubles from 2 s up to this.
_REST_PER_PAUSE = 9  # So that a server stands still for a tenth of a hunt at most.


class NoSlowRequest(CaptureError):
    hunt: HuntResult


def examine_here(recording: Recording, threshold_ms: float, is_unwanted: Callable[[], bool]) -> SlowestRequest:
    from profsync.analysis.slowest import slowest_request

    return slowest_request(recording.trace, threshold_ms=threshold_ms, server=recording.server, vitals=recording.vitals)


def take(
    recorder: Recorder, control: Control, start: Start | None, examine: Examine, *, keep_worst: bool = False
) -> Recording:
    """Get the one recording that the request asks for. With `keep_worst`, a hunt that finds nothing still gives one."""
    if hunt := recorder.request.hunt:
        if recorder.worker.kind.max_pause and not recorder.request.pause_limit:
            message = f"a hunt would freeze every stream of {recorder.worker.name} after each of its windows"
            fix = (
                "capture once, or let a sidecar wait with --trigger 'p99(itl)>500ms'; to hunt anyway, give --max-pause"
            )
            raise CaptureError(Code.LIMIT_EXCEEDED, message, fix)
        return _Hunter(recorder, hunt, control, examine, keep_worst).run(start)
    return recorder.keep(recorder.rehearse(control) or recorder.record_until_events(control, start), {})


@dataclass(frozen=True)
class _Verdict:
    """What the analysis of a window found, or the `failure` that kept it from finding anything."""

    recording: Recording
    slowest: SlowestRequest | None = None
    failure: Problem | None = None

    @property
    def latency_ms(self) -> float:
        return (self.slowest and self.slowest.latency_ms) or 0.0

    def reason_to_keep(self, hunt: Hunt) -> Kept | None:
        if self.slowest is None:
            return "unanalysed"  # It may be the very window, and too big for the analysis because of the trouble.
        if self.latency_ms > hunt.threshold * 1000:
            return "slow_request"
        return "suspect" if self.slowest.suspect else None


@dataclass(frozen=True)
class _Trial:
    recording: Recording
    verdict: Future[_Verdict]
    seconds: float
    deadline: float


class _Hunter:
    """Its thread owns every folder. Each window's analysis has a thread too, which is abandoned at its deadline."""

    def __init__(self, recorder: Recorder, hunt: Hunt, control: Control, examine: Examine, keep_worst: bool) -> None:
        self._recorder = recorder
        self._kind = recorder.worker.kind
        self._hunt = hunt
        self._control = control
        self._examine = examine
        self._keep_worst = keep_worst
        self._windows = Control(control)  # Cancelled as soon as further windows, and analyses, are pointless.
        self._held: list[Recording] = []
        self._worst: _Verdict | None = None
        self._count = 0
        self._refusals = self._harmful = 0  # In a row.
        self._short_of_threads = 0
        self._traced = 0.0
        self._began = self._ended = time.monotonic()

    def run(self, start: Start | None) -> Recording:
        try:
            verdict = self._search(start)
            self._control.raise_if_cancelled()
            kept = self._keep(verdict)
            self._held = [other for other in self._held if other.folder is not kept.folder]
            return kept
        finally:
            self._windows.cancel()
            for recording in self._held:
                recording.folder.remove()

    def _search(self, start: Start | None) -> _Verdict:
        trial: _Trial | None = None
        failure = None
        while not self._windows.stopping and (left := self._left()) > 0:
            try:
                recording, rest = self._record(left, start)
            except OutOfThreads as error:
                recording, rest = None, self._back_off(refused=error.refused)
            except CaptureError as error:
                failure = error
                break
            # Waiting for the last window's verdict keeps the spool at two windows, and the worst.
            if found := trial and self._decide(trial):
                return found
            start, trial = None, self._try(recording) if recording else None
            self._windows.sleep(min(rest, self._left()))
            self._ended = time.monotonic()
        if found := trial and self._decide(trial):
            return found
        self._control.raise_if_cancelled()
        if not (self._keep_worst and self._worst):
            raise self._none_came(failure)
        return replace(self._worst, failure=failure.problem if failure else None)

    def _left(self) -> float:
        return self._began + self._hunt.give_up_after - time.monotonic()

    def _worst_ms(self) -> float | None:
        return self._worst.slowest.latency_ms if self._worst and self._worst.slowest else None

    def _record(self, left: float, start: Start | None) -> tuple[Recording | None, float]:
        """Return a window, if it has events, and the rest that is due after it."""
        recorder, threshold = self._recorder, self._hunt.threshold
        recorder.rehearse(self._windows)
        seconds = min(recorder.guard.hunt_window(recorder.request.window, threshold), max(left, 2 * threshold))
        recorder.guard.check(recorder.worker.name, seconds, "lower --until-slower-than, or capture without it; or ")
        if bound := recorder.bound():
            seconds = min(seconds, bound.seconds)
        worst = f", worst so far {format_time(worst_ms / 1000)}" if (worst_ms := self._worst_ms()) else ""
        began = time.monotonic()
        recording = recorder.record(
            seconds, self._windows, f"hunting: window {self._count + 1}{worst}", start, State.ON_TRIAL
        )
        self._held += [recording] if recording else []
        self._ended = time.monotonic()
        self._count += 1
        self._traced += min(seconds, self._ended - began)
        rest, self._refusals = seconds * (1 / self._hunt.share - 1), 0
        if recording and recording.gave_back:
            return recording, max(rest, self._back_off(refused=False))
        self._harmful = 0
        pause = recording.hosts[0].pause if recording else None
        return recording, max(rest, _REST_PER_PAUSE * (pause or 0))

    def _back_off(self, *, refused: bool) -> float:
        self._short_of_threads += 1
        self._control.report("hunting: the server is out of threads; waiting")
        if refused:
            self._refusals += 1
            return REFUSAL_PAUSES[min(self._refusals, len(REFUSAL_PAUSES)) - 1]
        self._harmful = min(self._harmful + 1, 10)
        return min(2.0**self._harmful, _LONGEST_REST)

    def _thread_trouble(self) -> str:
        return f"{format_count(self._short_of_threads, 'window')} found the server out of threads"

    def _try(self, recording: Recording) -> _Trial:
        def judge() -> _Verdict:
            try:
                verdict = self._judge(recording)
            except Exception as error:
                verdict = _Verdict(recording, failure=problem_of(error))
            if verdict.reason_to_keep(self._hunt):
                self._windows.cancel(linger=_LINGER)
            return verdict

        seconds = ANALYSIS_SECONDS + recording.size / _SLOWEST_ANALYSIS
        return _Trial(recording, in_background("analysis", judge), seconds, time.monotonic() + seconds)

    def _judge(self, recording: Recording) -> _Verdict:
        """The verdict on the host that has most to show, which is put first."""
        verdicts = []
        for host in recording.hosts:
            others = (other for other in recording.hosts if other is not host)
            led = replace(recording, hosts=(host, *others))
            verdicts.append(_Verdict(led, self._examine(led, self._hunt.threshold * 1000, self._windows.is_cancelled)))
        return max(verdicts, key=lambda verdict: (bool(verdict.reason_to_keep(self._hunt)), verdict.latency_ms))

    def _decide(self, trial: _Trial) -> _Verdict | None:
        """Return the verdict if it ends the hunt. Otherwise remove the window, unless it is the worst to keep."""
        if not self._control.wait_for(trial.verdict, trial.deadline - time.monotonic()):
            late = Problem(Code.TIMED_OUT, f"that had not ended after {format_time(trial.seconds)}", "")
            return _Verdict(trial.recording, failure=late)
        verdict = trial.verdict.result()
        if (failure := verdict.failure) and failure.code in (*CONTENT_CODES, Code.NOT_FOUND):
            raise CaptureError(failure.code, failure.message, failure.fix)  # No viewer could show it either.
        if verdict.reason_to_keep(self._hunt):
            return verdict
        spare: _Verdict | None = verdict
        if self._worst is None or verdict.latency_ms > self._worst.latency_ms:
            spare, self._worst = self._worst if self._keep_worst else verdict, verdict
            self._control.worst_ms = self._worst_ms()
        if spare:
            spare.recording.folder.remove()
            self._held.remove(spare.recording)
        return None

    def _keep(self, verdict: _Verdict) -> Recording:
        kept: Kept = verdict.reason_to_keep(self._hunt) or "worst"
        slowest, threshold = verdict.slowest, format_time(self._hunt.threshold)
        worst_ms = max(self._worst_ms() or 0.0, verdict.latency_ms) or None
        result = HuntResult(self._count, self._share(), worst_ms, kept=kept)
        labels, warnings = {"hunt_kept": str(kept)}, []
        if slowest is None:
            assert verdict.failure
            warnings.append(f"this window was kept unread, as its analysis failed: {verdict.failure.message}")
        elif kept == "suspect":
            result = replace(result, offset_ms=slowest.suspect_offset_ms, suspect=slowest.suspect)
            labels |= {"suspect": str(slowest.suspect)} | _ms_labels(suspect_offset_ms=slowest.suspect_offset_ms)
            warnings.append(
                f"no traced request took over {threshold}, but this window was kept since it may hide one "
                f"({slowest.suspect})"
            )
        elif kept == "worst":
            result = replace(result, offset_ms=slowest.offset_ms)
            labels |= _ms_labels(worst_request_ms=slowest.latency_ms, worst_request_offset_ms=slowest.offset_ms)
            warnings.append(f"no traced request took over {threshold}, so this is only the hunt's worst window")
            warnings += [f"the hunt ended early: {verdict.failure.message}"] if verdict.failure else []
        else:
            result = replace(result, offset_ms=slowest.offset_ms)
            labels = _ms_labels(slow_request_ms=slowest.latency_ms, slow_request_offset_ms=slowest.offset_ms)
        if self._short_of_threads and not verdict.recording.gave_back:
            warnings.append(f"{self._thread_trouble()} ({self._kind.more_threads})")
        recording = self._recorder.keep(verdict.recording, labels)
        result = replace(result, verdict=slowest.verdict if slowest else None)
        return replace(recording, hunt=result, warnings=(*recording.warnings, *warnings))

    def _share(self) -> float:
        return round(min(self._traced / max(self._ended - self._began, 1e-9), 1.0), 3)

    def _none_came(self, failure: CaptureError | None) -> CaptureError:
        if failure and (worst_ms := self._worst_ms()) is not None:
            so_far = f"{format_count(self._count, 'window')}, whose slowest request took {format_time(worst_ms / 1000)}"
            return CaptureError(failure.code, f"the hunt ended after {so_far}: {failure.message}", failure.fix)
        if failure:
            return failure
        if self._short_of_threads and not self._count:
            message = f"nothing was recorded on {self._recorder.worker.name}: {self._thread_trouble()}"
            return out_of_threads(message, self._kind, refused=not self._harmful)
        seen, fix = "no request at all was traced", "send the worker requests during the hunt"
        if (worst_ms := self._worst_ms()) is not None:
            seen = f"the worst took {format_time(worst_ms / 1000)}"
            fix = "lower --until-slower-than, or raise --give-up-after; if clients see worse, look outside the model"
        if self._short_of_threads:
            seen, fix = f"{seen}; {self._thread_trouble()}", f"{self._kind.more_threads}; or {fix}"
        error = NoSlowRequest(
            Code.NO_SLOW_REQUEST,
            f"no request on {self._recorder.worker.name} was slower than {format_time(self._hunt.threshold)} in "
            f"{format_count(self._count, 'window')}, tracing {self._share():.0%} of the time; {seen}",
            fix,
        )
        error.hunt = HuntResult(self._count, self._share(), worst_ms)
        return error


def _ms_labels(**times: float | None) -> dict[str, str]:
    return {name: f"{ms:.1f}" for name, ms in times.items() if ms is not None}
