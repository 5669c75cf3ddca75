"""A capture spares its server's threads and memory. The servers are stand-ins, which can be made short of either."""

import time
from dataclasses import replace

import pytest

import profsync
from benchmarks.rejections import rejected
from profsync.analysis.slowest import SlowestRequest
from profsync.capturing import memory, record
from profsync.capturing.control import Control
from profsync.capturing.fleet import Fleet
from profsync.capturing.request import CaptureRequest
from profsync.limits import MIB
from profsync.threads import in_background
from profsync.workers.kinds.tensorflow_profiler import GrpcWorker
from tests.support.folders import files, receipt
from tests.support.processes import run_profsync, wait_until
from tests.support.standins import Clients, Reply, StandInWorker, out_of_threads, write_trace
from tests.support.traces import xplane_bytes

FLAG = "--grpc_max_threads"


@pytest.fixture
def capture(spool, logs):
    return lambda *workers, **options: profsync.capture(
        [worker.address for worker in workers], spool=spool, logdir=logs, sidecar=False, name="run", **options
    )


def refusing(times, then):
    refusals = iter(range(times))
    return lambda request, context: then(request) if next(refusals, None) is None else out_of_threads(request, context)


def events_a_second(rate):
    def answer(request, context):
        trace = xplane_bytes(max(round(rate * request.opts.ms / 1000), 1))
        return Reply(xspace=trace) if request.emit_xspace else write_trace(request, trace) or Reply()

    return answer


def windows(worker):
    return [request.opts.ms for request in worker.requests]


def test_a_server_out_of_threads_is_asked_again_and_that_uses_no_attempt(capture):
    with StandInWorker(refusing(4, lambda request: Reply(xspace=xplane_bytes(9)))) as worker:
        assert (capture(worker, duration=1, attempts=1).hosts[0].events, len(worker.requests)) == (9, 5)


@pytest.mark.parametrize("options", [{"duration": 1}, {"until_slower_than": "1ms", "give_up_after": "50ms"}])
def test_a_server_that_never_has_a_thread_is_busy_and_the_flag_is_named(capture, spool, monkeypatch, options):
    monkeypatch.setattr(record, "REFUSAL_PAUSES", (0.001, 0.001))
    with StandInWorker(out_of_threads) as worker, pytest.raises(profsync.CaptureError) as failure:
        capture(worker, **options)
    assert (failure.value.code.exit_status, FLAG in failure.value.fix, files(spool)) == (4, True, [])


def test_a_hunt_skips_the_windows_that_are_refused(capture):
    slow = xplane_bytes(5)
    with StandInWorker(refusing(2, lambda request: Reply(xspace=slow))) as worker:
        (host,) = capture(worker, until_slower_than="1us", max_duration="50ms", duration=1).hosts
    assert (host.hunt.kept, host.hunt.windows <= 2) == ("slow_request", True)
    assert [text for text in host.warnings if FLAG in text and "2 windows" in text]


@pytest.mark.parametrize("way", ["command", "sidecar"])
def test_a_window_that_has_calls_rejected_ends_early_and_is_kept(spool, logs, start_sidecar, way):
    with StandInWorker(threads=8, rejects=True) as worker, Clients(worker.address, 7) as clients:
        flags = ["--host", worker.address, "--spool", spool, "--logdir", logs, "--no-sidecar"]
        if way == "sidecar":
            flags = ["--sidecar", start_sidecar(spool, logs, host=worker.address).url]
        (host,) = run_profsync("capture", "--duration", "60s", "--json", *flags, timeout=40).json["hosts"]
        wait_until(lambda: clients.served > 10)
    assert (host["events"], sum(FLAG in text and "of 60 s" in text for text in host["warnings"])) == (5, 1)


@pytest.mark.slow
def test_with_8_threads_and_7_clients_a_capture_causes_under_a_fifth_of_the_rejections_of_one_that_records_on():
    assert 0 < 5 * rejected() <= rejected(despite_rejections=True)


def test_with_room_or_when_told_to_a_window_runs_to_its_end(capture):
    for threads, options in ((32, {}), (8, {"despite_rejections": True})):
        with StandInWorker(threads=threads, rejects=True) as worker, Clients(worker.address, 7):
            (host,) = capture(worker, duration=800, **options).hosts
            assert (time.time() - worker.starts[-1] >= 0.8, FLAG in str(host.warnings)) == (True, False)


def test_a_server_with_no_thread_even_to_stop_gets_its_thread_back_by_a_cancel(capture, spool):
    with StandInWorker(threads=1, rejects=True) as worker:
        with pytest.raises(profsync.CaptureError, match="so it was cancelled") as failure:
            capture(worker, duration="60s")
        assert ("--despite-rejections" in failure.value.fix, len(worker.requests), files(spool)) == (True, 1, [])
        assert capture(worker, duration=1).state == "succeeded"


def test_a_hunt_rests_after_a_window_that_had_calls_rejected(capture, monkeypatch):
    monkeypatch.setattr(GrpcWorker, "is_rejecting", lambda worker: True)
    with StandInWorker() as worker, pytest.raises(profsync.CaptureError, match="1 window found the server out of"):
        capture(worker, until_slower_than="5s", give_up_after="2s")
    assert len(worker.requests) == 1


def test_a_window_that_does_not_fit_is_shortened_and_the_figure_is_called_an_estimate(capture):
    with StandInWorker(events_a_second(40_000)) as worker:  # 23 MiB a second, and a quarter more for safety.
        (host,) = capture(worker, duration="30s", max_growth="20MiB").hosts
    assert (windows(worker)[-1], host.memory.seen, host.memory.room_bytes) == (
        pytest.approx(700, abs=9),
        "nothing",
        20 * MIB,
    )
    assert ("shortened" in host.warnings[0], "far too low" in host.warnings[1]) == (True, True)


def test_in_a_fleet_only_the_worker_that_is_short_of_room_gets_a_shorter_window(capture):
    with StandInWorker(events_a_second(100_000)) as busy, StandInWorker(events_a_second(100)) as quiet:
        assert capture(busy, quiet, duration=500, max_growth="20MiB").state == "succeeded"
    assert (windows(busy), windows(quiet)) == ([50, pytest.approx(275, abs=2)], [50, 500])


def test_with_no_room_for_a_longer_window_the_trial_is_kept(capture):
    with StandInWorker(events_a_second(600_000)) as worker:
        (host,) = capture(worker, duration="3s", max_growth="20MiB").hosts
    assert (windows(worker), host.events, "shortened to 50 ms" in host.warnings[0]) == ([50], 30_000, True)


def test_a_sidecars_own_bound_holds_whatever_its_caller_allows(spool, logs, start_sidecar):
    with StandInWorker(events_a_second(40_000)) as worker:
        sidecar = start_sidecar(spool, logs, "--max-growth", "20MiB", host=worker.address)
        flags = ["--sidecar", sidecar.url, "--duration", "30s", "--max-growth", "1GiB"]
        assert "only 20 MiB" in run_profsync("capture", *flags).stderr


def test_a_sidecar_fits_its_windows_to_a_quarter_of_the_pods_disk_limit(spool, logs, start_sidecar):
    with StandInWorker(events_a_second(40_000)) as worker:
        sidecar = start_sidecar(spool, logs, "--spool-cap", "1GiB", "--worker-disk-limit", "2Mi", host=worker.address)
        (host,) = run_profsync("capture", "--sidecar", sidecar.url, "--duration", "30s", "--json").json["hosts"]
    assert "of its cap of 512 KiB" in host["warnings"][0]
    assert 2**17 < max(path.stat().st_size for path in logs.rglob("*.xplane.pb")) < 2**19


def test_a_long_capture_warns_with_the_estimate_and_a_watcher_sees_it_beforehand(spool, logs):
    control = Control(is_watched=True)
    request = CaptureRequest(duration="30s", spool=spool, logdir=logs, sidecar=False)
    with StandInWorker(events_a_second(1000)) as worker:
        result = in_background("test", Fleet(replace(request, host=worker.address), control).capture)
        wait_until(lambda: len(worker.starts) == 2)
        ((_, notice),) = control.notices
        control.stop()
        assert ("about 17." in notice, notice in result.result(30).hosts[0].warnings) == (True, True)


def test_a_hunt_shortens_its_windows_for_a_busy_worker(capture, logs, monkeypatch):
    monkeypatch.setattr(memory, "HUNT_GROWTH", 600 * 200)
    answers = iter([SlowestRequest(1, 1.0), SlowestRequest(1, 90.0)])
    monkeypatch.setattr("profsync.capturing.local.examine_here", lambda *args: next(answers))
    with StandInWorker(events_a_second(1000)) as worker:
        (host,) = capture(worker, until_slower_than="20ms").hosts
    assert windows(worker)[:2] == [1000, pytest.approx(200, abs=2)]
    assert receipt(logs, host.host)["capture"]["duration_ms"] == windows(worker)[1]
