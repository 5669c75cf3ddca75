"""`profsync capture` and `report` on real uvicorn servers, with each framework."""

import os
import re
import signal
import statistics
import threading

import pytest

import profsync
from profsync.threads import in_background
from tests.support.asgi import PythonServer, spans
from tests.support.pods import StandInPod
from tests.support.processes import answers, free_port, http_client, run_profsync, wait_until

WAYS = [f"POST /{way}" for way in ("loop", "task", "anyio", "to_thread", "executor", "thread", "stream")]


@pytest.fixture(scope="module")
def plain():
    with PythonServer() as server:
        yield server


@pytest.fixture(scope="module")
def pytorch():
    with PythonServer("pytorch") as server:
        yield server


def capture(server, logdir, *calls, seconds=2, pause=0.01, **options):
    """Return the result, and what the clients saw. No request may fail."""
    with server.traffic(*calls, pause=pause) as replies:
        result = profsync.capture(host=server.url, logdir=logdir, duration=f"{seconds}s", **options)
    assert {status for _, status, _ in replies} == {200}
    return result, replies


def report(logdir):
    (run,) = (logdir / "plugins/profile").iterdir()
    (host,) = profsync.report(run).hosts
    return host


def diagnosis(logdir, code):
    host = report(logdir)
    found = [diagnosis for diagnosis in host.diagnoses if diagnosis.code == code]
    assert found, host.diagnoses
    return found[0]


@pytest.mark.parametrize("framework", ["pytorch", "tensorflow", "jax"])
def test_a_requests_ops_and_spans_are_its_own_wherever_they_run(framework, request, starter, start_viewer, tmp_path):
    server = request.getfixturevalue(framework) if framework == "pytorch" else starter(PythonServer)(framework)

    result, _ = capture(server, tmp_path, WAYS, WAYS[::-1], seconds=3)

    host = report(tmp_path)
    assert {group.name for group in host.groups} == set(WAYS)
    assert all(group.requests.running_ms > 0 for group in host.groups)
    assert host.unattributed_ms < host.op_ms / 4
    assert {"predict", "fetch"} <= {span.name for span in host.spans}
    assert not server.client().get("/state").json()["changed"]
    if framework != "jax":  # Its file is like TensorFlow's.
        shown = {span["name"].rstrip(" 0123456789") for span in start_viewer(tmp_path).spans(result.run)}
        assert {*WAYS, "predict", "fetch"} <= shown


def test_a_streamed_reply_is_timed_to_its_last_byte(plain, tmp_path):
    _, replies = capture(plain, tmp_path, "POST /stream", seconds=1)

    requests = [span for span in spans(report(tmp_path).file) if span.name == "POST /stream"]
    assert {(span.args["status"], span.args["response_bytes"]) for span in requests} == {(200, 15)}
    assert 60 <= statistics.median(span.ms for span in requests) <= 1000 * max(seconds for _, _, seconds in replies)


def test_a_blocked_loop_is_named_and_those_that_it_kept_from_starting_are_timed_whole(plain, tmp_path):
    capture(plain, tmp_path, [*["POST /anyio"] * 10, "GET /sleep_on_loop"], "POST /loop", seconds=3, pause=0.03)

    found = diagnosis(tmp_path, "loop_blocked")
    assert re.fullmatch(r"app\.py\(\d+\): sleep_on_loop", found.subject)
    assert "asyncio.to_thread" in found.advice
    waits = [span.ms for span in spans(report(tmp_path).file) if span.name == "waiting for the event loop"]
    assert max(waits) > 200


def test_the_thread_that_holds_the_gil_is_named(plain, tmp_path):
    capture(plain, tmp_path, [*["POST /task"] * 20, "GET /backtrack"], "POST /anyio", seconds=3)

    found = diagnosis(tmp_path, "gil")
    assert found.subject == "AnyIO worker thread"
    assert "backtrack" in found.summary


def test_a_process_that_is_stopped_is_named_and_no_thread_is_blamed(pytorch, tmp_path):
    done = threading.Event()

    def stop_now_and_then():
        while not done.wait(0.4):
            os.kill(pytorch.pid, signal.SIGSTOP)
            done.wait(0.1)
            os.kill(pytorch.pid, signal.SIGCONT)

    stopping = in_background("stopping", stop_now_and_then)
    try:
        capture(pytorch, tmp_path, "POST /anyio", "POST /anyio", seconds=3, pause=0, max_pause="60s")
    finally:
        done.set()
        stopping.result()

    assert diagnosis(tmp_path, "paused").confidence == "high"
    assert "gil" not in [found.code for found in report(tmp_path).diagnoses if found.confidence == "high"]


def test_the_function_that_runs_the_model_again_and_again_is_named(pytorch, tmp_path):
    capture(pytorch, tmp_path, "GET /cached", seconds=3, max_pause="60s")

    found = diagnosis(tmp_path, "input_size")
    assert "app.py: cached > app.py: refill_cache" in found.evidence
    assert "cache" in found.advice and "bigger input" not in found.summary


def test_a_collection_is_named_and_not_taken_for_the_gil(plain, tmp_path):
    plain.client().get("/collect")
    capture(plain, tmp_path, [*["POST /task"] * 20, "GET /collect"], "POST /anyio", seconds=3)

    found = diagnosis(tmp_path, "gc")
    assert re.fullmatch(r"app\.py\(\d+\): collect", found.subject)
    assert "gil" not in [diagnosis.code for diagnosis in report(tmp_path).diagnoses[:1]]


def test_a_full_pool_is_named(plain, tmp_path):
    capture(plain, tmp_path, *["GET /fill_pool"] * 4)

    found = diagnosis(tmp_path, "queued")
    assert (found.subject, found.confidence) == ("ThreadPoolExecutor", "high")
    assert "it has 1 thread" in found.evidence


def test_a_window_is_cut_short_to_bound_the_pause_and_says_so(pytorch, tmp_path):
    result, _ = capture(pytorch, tmp_path, *["GET /many_ops"] * 2, seconds=25, max_pause="300ms", host_tracer_level=3)

    (host,) = result.hosts
    assert any("raise --max-pause" in warning for warning in host.warnings)
    assert host.pause_ms > 0
    assert report(tmp_path).window_ms < 10_000


def test_pytorch_survives_being_stopped_again_and_again_under_load(pytorch):
    http = http_client(pytorch.url)
    with pytorch.traffic(*["GET /many_ops"] * 4, pause=0) as replies:
        for _ in range(8):
            http.post("/profsync/workers/0/window?seconds=0.02&host_level=3&max_pause=0.1").raise_for_status()
    assert {status for _, status, _ in replies} == {200}


def test_each_worker_is_a_host_and_the_port_outlives_the_one_that_had_it(starter, tmp_path):
    server = starter(PythonServer)(workers=2)
    http = http_client(server.url)

    def hosts(run):
        # A worker that is busy leaves new connections to the other.
        with server.traffic(*["GET /sleep_on_loop"] * 3, headers={"Connection": "close"}):
            result = profsync.capture(host=server.url, logdir=tmp_path, name=run, duration="2s")
        return sorted(host.host.rpartition("-")[2] for host in result.hosts)

    runs = (f"run{number}" for number in range(100))
    wait_until(lambda: hosts(next(runs)) == ["worker0", "worker1"], "both workers to get requests")
    for worker in http.get("/profsync").json()["workers"]:
        os.kill(worker["pid"], signal.SIGKILL)
        wait_until(lambda: answers(server.client(), "/state") and answers(http, "/profsync"), "another to listen")


def test_a_token_is_asked_for_and_given(starter, tmp_path):
    server = starter(PythonServer)(env={"PROFSYNC_API_KEY": "open sesame"})
    command = ["capture", "--host", server.url, "--logdir", tmp_path, "--duration", "1s", "--json"]

    assert "PROFSYNC_API_KEY" in run_profsync(*command, status=1).json["error"]["fix"]
    with server.traffic("POST /loop"):
        finished = run_profsync(*command, env={"PROFSYNC_API_KEY": "open sesame"})
    assert "sesame" not in finished.stdout + finished.stderr + server.log


def test_with_no_traffic_there_is_no_run(plain, tmp_path):
    with pytest.raises(profsync.CaptureError) as raised:
        profsync.capture(host=plain.url, logdir=tmp_path, duration="100ms")
    assert raised.value.code is profsync.Code.NO_EVENTS


def test_a_hunt_finds_a_slow_request(plain, tmp_path):
    with plain.traffic([*["POST /loop"] * 30, "GET /await_long"]):
        result = profsync.capture(host=plain.url, logdir=tmp_path, until_slower_than="250ms")
    assert result.hosts[0].hunt.worst_ms >= 250


def test_the_sidecar_captures_from_it(plain, start_sidecar, tmp_path):
    sidecar = start_sidecar(tmp_path / "spool", tmp_path / "logs", host=plain.url)
    with plain.traffic("POST /anyio"):
        run_profsync("capture", "--sidecar", sidecar.url, "--duration", "1s")
    assert [group.name for group in report(tmp_path / "logs").groups] == ["POST /anyio"]


def test_pod_finds_it_on_a_port_that_nothing_says_speaks_http(plain, tmp_path, monkeypatch):
    pod, port = StandInPod(tmp_path, plain, ["uvicorn", "app:app", "--port=1"]), int(plain.url.rpartition(":")[2])
    monkeypatch.setenv("PATH", pod.path)
    pod.write_kubectl()
    with plain.traffic("POST /anyio"):
        profsync.capture(pod="serving-0", port=port, duration="500ms", **pod.options)
    assert [group.name for group in report(pod.options["logdir"]).groups] == ["POST /anyio"]


def test_the_example_on_the_page_works(starter, tmp_path):
    example = ("-m", "uvicorn", "examples.fastapi_server:app", "--port", "{port}")
    server = starter(PythonServer)("pytorch", arguments=example, listen=f"127.0.0.1:{free_port()}")
    with server.traffic("POST /sentiment", json={"text": "It works"}):
        result = run_profsync("capture", "--host", server.url, "--logdir", tmp_path, "--json").json

    assert not any("timed from" in warning for warning in result["hosts"][0]["warnings"])
    host = report(tmp_path)
    assert [group.name for group in host.groups] == ["POST /sentiment"]
    assert host.ops[0].name == "aten::addmm"
    assert "tokenize" in {span.name for span in host.spans}
