"""A capture's way into the logdir, alone and through the loop, when converting goes wrong or it is cancelled."""

import gzip
import json
import threading
import time

import pytest

from profsync.child import ChildRunner
from profsync.errors import Code, ProfsyncError
from profsync.limits import GIB
from profsync.logdir.hostfiles import HostFiles, SourceFile
from profsync.logdir.layout import Run
from profsync.logdir.receipts import Receipt
from profsync.shipping.deliver import deliver
from profsync.shipping.derive import Formats
from profsync.shipping.journal import Journal
from profsync.shipping.shipper import Shipper
from profsync.store.folder import FolderStore
from tests.support.folders import RUN, files, is_shipped, put, receipt
from tests.support.traces import trace_json_bytes, trace_json_gz_bytes, xplane_bytes


class FaultyChild(ChildRunner):
    def __init__(self, act):
        super().__init__(GIB)
        self.act, self.calls = act, 0

    def call(self, *args, cancelled, **options):
        self.calls += 1
        self.act(cancelled)


def dying(code):
    def act(cancelled):
        raise ProfsyncError(code, "its last words", "")

    return FaultyChild(act)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def capture(tmp_path):
    def capture(trace=None, suffix=".trace.json.gz"):
        contents = {suffix: trace or trace_json_gz_bytes(), ".overview_page.pb": b"tool"}
        made = (SourceFile.of_file(put(tmp_path, f"capture/h{key}", data), key) for key, data in contents.items())
        return HostFiles("h", tuple(made), Receipt(origin="pod", time=""))

    return capture


@pytest.fixture
def start_shipper(spool):
    started = []

    def start(logdir, **formats):
        started.append(Shipper(FolderStore(spool), FolderStore(logdir), Formats(**formats), Journal()))
        started[-1].start(3600)
        return started[-1]

    yield start
    for shipper in started:
        shipper.stop()


def ship(logs, host_files, **formats):
    return deliver(FolderStore(logs), Run("", "run"), host_files, Formats(**formats))


def test_a_risky_conversion_is_counted_before_it_starts_and_after_two_it_is_not_tried(capture, logs, monkeypatch):
    monkeypatch.setattr("profsync.shipping.deliver._RISKY_BYTES", 0)
    host_files, counted = capture(), []

    def kill(cancelled):
        counted.append(receipt(logs, "h")["derive_attempts"])
        raise ProfsyncError(Code.OUT_OF_MEMORY, "", "")

    for _ in range(2):
        assert ship(logs, host_files, child=FaultyChild(kill)).derive_error.code is Code.OUT_OF_MEMORY
    assert (counted, is_shipped(logs, "h", ".trace.json.gz")) == ([1, 2], True)
    assert ship(logs, host_files).derive_error is None
    assert (is_shipped(logs, "h"), receipt(logs, "h")["derive_attempts"]) == (True, 0)


def test_the_count_that_a_killed_container_left_in_a_receipt_is_honoured(capture, logs):
    host_files = capture()
    ship(logs, host_files, child=dying(Code.INTERNAL))
    put(logs, f"{RUN}/h.profsync.json", json.dumps(receipt(logs, "h") | {"derive_attempts": 1}).encode())
    child = dying(Code.OUT_OF_MEMORY)
    assert (ship(logs, host_files, child=child).derive_error.code, child.calls) == (Code.OUT_OF_MEMORY, 1)


@pytest.mark.parametrize("code", [Code.INTERNAL, Code.TIMED_OUT])
def test_a_crash_or_a_stall_is_named_as_that_and_is_not_held_against_the_file(capture, logs, code, monkeypatch):
    monkeypatch.setattr("profsync.shipping.deliver._RISKY_BYTES", 0)
    error = ship(logs, capture(), child=dying(code)).derive_error
    assert (error.code, "its last words" in error.message, receipt(logs, "h")["derive_attempts"]) == (code, True, 0)


def test_a_trace_that_cannot_be_converted_leaves_no_run_not_even_its_tool_files(capture, logs):
    delivery = ship(logs, capture(gzip.compress(trace_json_bytes().replace(b'"dur":', b"dur", 1))))
    assert (delivery.placement, delivery.rejected[".trace.json.gz"].code) == (None, Code.DAMAGED)
    assert list((logs / "plugins/profile").iterdir()) == []


def test_a_cancel_during_conversion_takes_back_the_capture_and_leaves_the_runs_other_files(capture, logs):
    put(logs, f"{RUN}/other.xplane.pb", xplane_bytes())
    with pytest.raises(ProfsyncError, match="nothing was kept"):
        deliver(
            FolderStore(logs), Run("", "run"), capture(), Formats(), lambda: is_shipped(logs, "h", ".trace.json.gz")
        )
    assert files(logs) == [f"{RUN}/other.xplane.pb"]


def test_a_handover_that_is_cancelled_while_it_converts_or_waits_to_leaves_no_run(capture, logs, start_shipper):
    converting = threading.Event()

    def stall(cancelled):
        converting.set()
        wait_until(cancelled)
        raise ProfsyncError(Code.CANCELLED, "", "")

    shipper, host_files = start_shipper(logs, child=FaultyChild(stall)), capture()
    first = shipper.submit(Run("", "first"), host_files)
    assert converting.wait(60)
    second = shipper.submit(Run("", "second"), host_files)
    wait_until(lambda: second.converting)
    for handover in (second, first):
        handover.cancel()
        assert handover.outcome.exception(60).code is Code.CANCELLED
    assert list((logs / "plugins/profile").iterdir()) == []


def test_a_backlog_outlasts_a_logdir_that_is_down_and_a_clock_that_steps_back(
    capture, spool, tmp_path, start_shipper, monkeypatch
):
    down = put(tmp_path, "logs", b"not a folder")
    put(spool, f"{RUN}/found.xplane.pb", xplane_bytes())
    shipper, host_files = start_shipper(down), capture(xplane_bytes(), ".xplane.pb")
    kept, cancelled = (shipper.submit(Run("", name), host_files) for name in ("run", "cancelled"))
    wait_until(lambda: kept.obstacle and shipper.status().files == 5)
    monkeypatch.setattr(time, "time", lambda real=time.time: real() - 600)
    assert 0 <= shipper.status().oldest_seconds < 600
    cancelled.cancel()
    assert cancelled.outcome.exception(60).code is Code.CANCELLED
    down.unlink()
    assert kept.outcome.result(60).placement.host == "h"
    wait_until(lambda: is_shipped(down, "found"))
    assert [run.name for run in (down / "plugins/profile").iterdir()] == ["run"]
