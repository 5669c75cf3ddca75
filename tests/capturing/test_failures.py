"""Each way in which a capture fails is told apart, and leaves no run and no litter."""

import socket

import pytest

import profsync
from tests.support.folders import files, put, small_disk
from tests.support.processes import PROFSYNC, free_port, run, run_profsync
from tests.support.standins import Reply, StandInWorker, never_answer, write_trace
from tests.support.traces import xplane_bytes


@pytest.fixture
def fails(spool, logs):
    def fails(address, *flags, status, code):
        finished = run_profsync(
            "capture",
            "--host",
            address,
            "--logdir",
            logs,
            "--spool",
            spool,
            "--duration",
            "200",
            "--json",
            *flags,
            status=status,
        )
        error = finished.json["error"]
        assert (finished.json["state"], error["code"], finished.json["hosts"][0]["error"]) == ("failed", code, error)
        assert f"error: {error['message']}\n  fix  {error['fix']}\n" == finished.stderr
        assert (logs.exists(), list(spool.iterdir())) == (False, [])
        return error

    return fails


def test_a_closed_port_is_unreachable(fails):
    address = f"127.0.0.1:{free_port()}"
    assert f"cannot reach {address}" in fails(address, status=3, code="unreachable")["message"]


def test_a_server_that_never_speaks_is_unreachable(fails):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        fails(f"127.0.0.1:{silent.getsockname()[1]}", status=3, code="unreachable")


def test_the_rest_port_is_not_grpc(fails, worker):
    assert "8500" in fails(worker().metrics_url.split("/")[2], status=3, code="not_grpc")["fix"]


def test_a_grpc_server_without_the_service_has_no_profiler(fails):
    with StandInWorker(has_profiler=False) as server:
        assert "enable_profiler" in fails(server.address, status=3, code="no_profiler")["fix"]


@pytest.mark.parametrize("generation", ["tf-2.2", "tf-newest"])
def test_a_worker_that_is_being_profiled_is_busy(fails, worker, generation, start_process, tmp_path):
    address = worker(generation).address
    first = [*PROFSYNC, "capture", "--host", address, "--duration", "30s", "--spool", tmp_path / "first"]
    holder = start_process([*first, "--max-growth", "1000GiB"], cwd=tmp_path)
    holder.wait_until(lambda: files(tmp_path / "first"))  # With that much room, no trial comes first.
    fails(address, status=4, code="busy")


@pytest.mark.parametrize("generation", ["tf-2.2", "tf-2.15", "tf-newest"])
def test_an_idle_worker_gives_no_events_after_each_attempt(fails, worker, generation):
    error = fails(worker(generation, idle=True).address, "--attempts", "2", status=5, code="no_events")
    assert "2 windows" in error["message"]


@pytest.mark.parametrize("generation", ["tf-2.2", "tf-2.15"])
def test_a_spool_that_the_worker_cannot_write_is_named(fails, worker, generation):
    error = fails(worker(generation).address, "--worker-spool", "/proc/nowhere", status=1, code="spool_unwritable")
    assert "/proc/nowhere" in error["message"]


@pytest.mark.parametrize("generation", ["tf-2.2", "tf-2.15"])
def test_a_trace_left_on_the_worker_is_where_the_message_says(fails, worker, generation, logs):
    serving = worker(generation)
    private = serving.private_spool()
    error = fails(
        serving.address, "--worker-spool", private.worker_path, "--name", "left", status=6, code="left_on_worker"
    )
    where = error["message"].rpartition(" in ")[2].replace(str(private.worker_path), str(private.path))
    assert any(name.endswith((".xplane.pb", ".trace.json.gz")) for name in files(where))
    assert [host.run for host in profsync.sync(private.path, logs).shipped] == ["left"]


def test_tensorflow_2_1_is_too_old(fails):
    with StandInWorker(lambda request, context: Reply(encoded_trace=b"x")) as old:
        fails(old.address, status=3, code="worker_too_old")


def test_a_worker_that_hangs_while_collecting_times_out(fails):
    with StandInWorker(never_answer) as hung:
        assert "--timeout" in fails(hung.address, "--timeout", "300ms", status=1, code="timed_out")["fix"]


def test_an_empty_file_from_the_worker_is_no_success(fails):
    with StandInWorker(lambda request, context: write_trace(request, b"") or Reply()) as overfull:
        assert "2 GiB" in fails(overfull.address, status=1, code="truncated")["fix"]


def test_an_empty_window_is_tried_again(spool, logs):
    replies = [Reply(xspace=xplane_bytes(9)), Reply(xspace=xplane_bytes(0)), Reply(empty_trace=True)]
    with StandInWorker(lambda request, context: replies.pop()) as worker:
        assert profsync.capture(worker.address, duration=10, spool=spool, logdir=logs).hosts[0].events == 9


def test_an_unusable_logdir_is_refused_before_the_worker_is_troubled(spool, tmp_path):
    with StandInWorker() as worker, pytest.raises(profsync.CaptureError) as failure:
        profsync.capture(worker.address, spool=spool, logdir=put(tmp_path, "file", b""))
    assert (failure.value.code, failure.value.result.state, worker.requests) == ("logdir_unavailable", "failed", [])


def test_a_trace_that_the_logdir_cannot_take_is_kept_and_the_fix_ships_it(spool, logs):
    with StandInWorker() as worker, small_disk(logs, "64k") as remount:
        worker.trace = xplane_bytes(20_000)
        flags = ["--duration", "10", "--spool", spool, "--logdir", logs, "--label", "a=b", "--json"]
        fix = run_profsync("capture", "--host", worker.address, *flags, status=1).json["error"]["fix"]
        assert files(logs) == []
        remount("size=9m")
        run([*PROFSYNC, *fix.partition("run: profsync ")[2].split()])
        (kept,) = run_profsync("ls", logs, "--json").json["runs"]
    assert (kept["events"], kept["labels"]) == (20_000, {"a": "b"})


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--duration", "61s"], "--max-duration"),
        (["--duration", "0"], "duration"),
        (["--name", "../up"], "not a valid name"),
        (["--attempts", "0"], "--attempts"),
        (["--host-tracer-level", "9"], "0 to 3"),
        (["--until-slower-than", "100"], "with a unit"),
        (["--give-up-after", "1m"], "--until-slower-than"),
        (["--sidecar", "http://127.0.0.1:1", "--no-sidecar"], "contradict"),
        (["--worker-cert", "c.pem"], "--worker-key"),
        (["--host", ",".join(f"127.0.0.1:{port}" for port in range(2, 1002))], "limit of 1,000"),
        (["--nonsense"], "No such option"),
    ],
)
def test_a_wrong_argument_is_a_usage_error(flags, said, tmp_path):
    finished = run_profsync("capture", "--host", "127.0.0.1:1", "--json", *flags, status=2, cwd=tmp_path)
    assert said in finished.stderr
    assert finished.json["error"]["code"] == "usage"
