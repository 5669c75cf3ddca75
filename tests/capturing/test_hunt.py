import threading

import pytest

import profsync
from tests.support.folders import files
from tests.support.processes import PROFSYNC, run_profsync, wait_until
from tests.support.standins import Reply, StandInWorker, write_trace
from tests.support.traces import Span, spans_in_xplane, xplane_bytes, xspace_of
from tests.support.workers import SLOW_OP

SLOW = xspace_of([Span("SessionRun", 7 * 10**9, 200 * 10**9, {"_r": 1})]).SerializeToString()


def slowest_ms(logs):
    (trace,) = logs.glob("plugins/profile/*/*.xplane.pb")
    return max(span.duration_ps for span in spans_in_xplane(trace.read_bytes()) if span.name == "SessionRun") / 1e9


def test_one_slow_request_in_500_is_caught_and_only_its_window_is_kept(worker, spool, logs):
    serving = worker(clients=4, rate=100, slow_every=500, slow_ms=200)
    flags = ["--until-slower-than", "180ms", "--give-up-after", "2m", "--spool", spool, "--logdir", logs]
    said = run_profsync("capture", "--host", serving.address, *flags).stdout
    (run,) = run_profsync("ls", logs, "--json").json["runs"]
    assert float(run["labels"]["slow_request_ms"]) == pytest.approx(slowest_ms(logs), abs=0.1)
    assert float(run["labels"]["slow_request_offset_ms"]) >= 0
    assert slowest_ms(logs) >= 200
    assert SLOW_OP in said
    assert "% of the time" in said
    assert list(spool.iterdir()) == []


@pytest.mark.parametrize("generation", ["tf-2.2", "tf-2.3", "tf-2.15"])
def test_a_hunt_over_http_works_with_every_generation(worker, generation, spool, logs, start_sidecar):
    sidecar = start_sidecar(spool, logs, host=worker(generation, slow_every=40, slow_ms=200).address)
    result = sidecar.http.post("/v1/captures?wait=true", json={"until_slower_than_ms": 150}).json()
    assert SLOW_OP in result["hosts"][0]["hunt"]["verdict"]
    assert (slowest_ms(logs) >= 200, files(spool)) == (True, [])


def test_with_no_slow_request_it_gives_the_worst_seen_and_keeps_nothing(spool, logs):
    with StandInWorker() as worker:
        flags = ["--until-slower-than", "50ms", "--give-up-after", "3s", "--trace-share", "40%", "--json"]
        result = run_profsync(
            "capture", "--host", worker.address, "--spool", spool, "--logdir", logs, *flags, status=8
        ).json
    assert "the worst took 1 ms" in result["error"]["message"]
    assert [request.opts.ms for request in worker.requests][:1] == [1000]
    assert result["hosts"][0]["hunt"]["windows"] == len(worker.requests) <= 2
    assert (logs.exists(), list(spool.iterdir())) == (False, [])


def test_the_next_window_records_during_an_analysis_but_the_spool_never_holds_three(spool, logs, monkeypatch):
    from profsync.capturing.hunt import examine_here

    folders, second_written = [], threading.Event()

    def answer(request, context):
        folders.append(len(list((spool / ".profsync").iterdir())))
        if context.is_active():
            write_trace(request, SLOW if len(folders) == 3 else xplane_bytes())
        if len(folders) == 2:
            second_written.set()
        return Reply()

    def slow_analysis(*arguments):
        assert second_written.wait(30)
        return examine_here(*arguments)

    monkeypatch.setattr("profsync.capturing.local.examine_here", slow_analysis)
    with StandInWorker(answer) as worker:
        hunt = profsync.capture(worker.address, until_slower_than="100ms", spool=spool, logdir=logs).hosts[0].hunt
    assert (max(folders), hunt.worst_ms, slowest_ms(logs), files(spool)) == (2, 200, 200, [])


def test_a_killed_hunt_leaves_nothing_running_on_the_worker(worker, spool, logs, start_process):
    serving = worker("tf-2.15")
    flags = ["--host", serving.address, "--spool", spool, "--logdir", logs]
    one_window = ["--max-growth", "1000GiB"]  # No trial comes first, after which the worker is free for a moment.
    hunter = start_process([*PROFSYNC, "capture", *flags, *one_window, "--until-slower-than", "20s"])
    hunter.wait_until(lambda: files(spool))
    run_profsync("capture", *flags, "--duration", "100", status=4)
    hunter.kill()
    run_profsync("capture", *flags, "--duration", "200")


def test_a_sidecar_ends_a_hunt_whose_caller_has_gone(spool, logs, start_sidecar):
    with StandInWorker() as worker:
        sidecar = start_sidecar(spool, logs, host=worker.address)
        sidecar.http.post("/v1/captures", json={"until_slower_than_ms": 100, "lease_ms": 1000})
        wait_until(lambda: sidecar.http.get("/v1/captures").json()["captures"][0]["state"] == "cancelled")
    assert files(spool) == []
