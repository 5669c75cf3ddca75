"""Which window a hunt keeps. The worker and the analysis are scripted, so no time passes."""

import threading

import pytest

from profsync.analysis.slowest import SlowestRequest
from profsync.capturing import hunt
from profsync.capturing.control import Control
from profsync.capturing.record import Recorder
from profsync.capturing.request import CaptureRequest
from profsync.errors import CaptureError, Code, ProfsyncError, TraceError
from profsync.spool.captures import Spool, State
from profsync.workers.base import Collected, Session, Worker
from profsync.workers.kinds import KINDS
from profsync.workers.way import Way
from tests.support.folders import files
from tests.support.traces import spans_in_xplane, xplane_bytes

SUSPECT = SlowestRequest(9, 20.0, 1.0, "The server stood still.", "paused", 300.0)


def took(ms):
    return SlowestRequest(9, ms, 5.0)


def stalls(is_unwanted):
    while not is_unwanted():
        threading.Event().wait(0.01)
    raise ProfsyncError(Code.CANCELLED, "the work was cancelled", "")


class Script(Worker, Session):
    """A worker, its session and the analysis in one. Window N has N events, and the Nth answer."""

    name, kind = "scripted", KINDS[0]
    stop = cancel = close = None

    def __init__(self, spool, *answers, then=None):
        self.spool, self.answers, self.then = spool, answers, then
        self.control, self.windows, self.most_folders = Control(), 0, 0

    def hunt(self, **options):
        recorder = Recorder(Way(self), Spool(self.spool), CaptureRequest(until_slower_than="100ms"), "id", "h")
        kept = hunt.take(recorder, self.control, None, self.examine, **options)
        kept.folder.leave()
        assert (kept.folder.state, list((self.spool / ".profsync").iterdir())) == (State.KEPT, [kept.folder.path])
        return len(spans_in_xplane(kept.trace.read_bytes())), kept

    def start(self, window):
        self.window, self.windows = window, self.windows + 1
        self.most_folders = max(self.most_folders, len(list((self.spool / ".profsync").iterdir())))
        return self

    def on_end(self, callback):
        callback()

    def wait(self):
        if self.windows > len(self.answers):
            (self.then or Control.stop)(self.control)
            return {}
        self.window.destination.save("h", ".xplane.pb", [xplane_bytes(self.windows)])
        return {"h": Collected(self.window.destination.files("h"), "reply")}

    def examine(self, recording, threshold_ms, is_unwanted):
        answer = self.answers[len(spans_in_xplane(recording.trace.read_bytes())) - 1]
        if isinstance(answer, Exception):
            raise answer
        return answer(is_unwanted) if callable(answer) else answer


def test_a_slow_request_outranks_a_suspect_in_its_window(spool):
    number, kept = Script(spool, took(99), SlowestRequest(9, 150.0, 5.0, "why", "paused", 1.0), took(900)).hunt()
    assert (number, kept.hunt.kept, kept.hunt.worst_ms, kept.warnings) == (2, "slow_request", 150, ())
    assert kept.folder.intent.about.labels == {"slow_request_ms": "150.0", "slow_request_offset_ms": "5.0"}


def test_a_window_that_may_hide_a_slow_request_is_kept_and_says_so(spool):
    number, kept = Script(spool, took(30), SUSPECT, took(30)).hunt()
    result = kept.hunt
    assert (number, result.kept, result.suspect, result.offset_ms, result.worst_ms) == (2, "suspect", "paused", 300, 30)
    assert (result.verdict, "may hide one (paused)" in kept.warnings[0]) == (SUSPECT.verdict, True)
    labels = {"hunt_kept": "suspect", "suspect": "paused", "suspect_offset_ms": "300.0"}
    assert kept.folder.intent.about.labels == labels


@pytest.mark.parametrize(
    ("failure", "said"),
    [
        (ProfsyncError(Code.OUT_OF_MEMORY, "the child ran out of memory", ""), "out of memory"),
        (ProfsyncError(Code.INTERNAL, "the child crashed", ""), "crashed"),
        (MemoryError(), "out of memory"),
        (stalls, "had not ended"),
    ],
)
def test_a_window_that_cannot_be_analysed_is_kept_and_says_so(spool, monkeypatch, failure, said):
    monkeypatch.setattr(hunt, "ANALYSIS_SECONDS", 0.1 if failure is stalls else 30)
    number, kept = Script(spool, failure, took(1)).hunt()
    assert (number, kept.hunt.kept, said in kept.warnings[0]) == (1, "unanalysed", True)
    assert kept.folder.intent.about.labels == {"hunt_kept": "unanalysed"}


def test_a_damaged_window_is_no_success(spool):
    with pytest.raises(CaptureError, match="is damaged"):
        Script(spool, TraceError(Code.DAMAGED, "it is damaged", ""), took(1)).hunt()
    assert files(spool) == []


def test_a_triggered_hunt_that_finds_none_keeps_its_worst_window(spool):
    script = Script(spool, SlowestRequest(0), took(20), took(70), took(10), took(40))
    number, kept = script.hunt(keep_worst=True)
    assert (number, kept.hunt.kept, kept.hunt.worst_ms, script.most_folders) == (3, "worst", 70, 3)
    labels = {"hunt_kept": "worst", "worst_request_ms": "70.0", "worst_request_offset_ms": "5.0"}
    assert (kept.folder.intent.about.labels, "only the hunt's worst" in kept.warnings[0]) == (labels, True)


def test_the_worst_window_outlives_a_worker_that_fails(spool):
    def fail(control):
        raise CaptureError(Code.UNREACHABLE, "the connection was lost", "")

    number, kept = Script(spool, took(20), took(10), then=fail).hunt(keep_worst=True)
    assert (number, kept.warnings[1]) == (1, "the hunt ended early: the connection was lost")


def test_any_other_hunt_that_finds_none_keeps_nothing(spool):
    script = Script(spool, took(20), took(70), took(10))
    with pytest.raises(CaptureError, match="the worst took 70 ms"):
        script.hunt()
    assert (files(spool), script.most_folders) == ([], 2)


def test_a_cancel_does_not_wait_for_a_stalled_analysis_and_keeps_nothing(spool, monkeypatch):
    monkeypatch.setattr(hunt, "ANALYSIS_SECONDS", 3600)
    with pytest.raises(CaptureError, match="nothing was kept"):
        Script(spool, took(20), stalls, then=Control.cancel).hunt(keep_worst=True)
    assert files(spool) == []
