import os
import socket
import threading

import pytest

from tests.analysis.scenes import MODEL, traffic
from tests.support.environments import program
from tests.support.folders import files, put, receipt
from tests.support.processes import PROFSYNC, answers, free_port, http_client, run, run_profsync, wait_until
from tests.support.standins import Reply, StandInWorker, write_trace
from tests.support.traces import trace_json_gz_bytes, xplane_bytes, xspace_of


@pytest.fixture
def sidecar(stand_in, spool, logs, start_sidecar):
    return start_sidecar(spool, logs, "--pod", "pod-a", host=stand_in.address)


def ended(sidecar, location):
    return wait_until(lambda: (result := sidecar.http.get(location).json())["state"] != "running" and result)


def test_a_bare_curl_captures_and_the_run_is_published_once(sidecar, stand_in, spool, logs):
    head = run([program("curl"), "-si", "--noproxy", "*", "-X", "POST", f"localhost:{sidecar.port}/v1/captures"]).stdout
    assert head.startswith("HTTP/1.1 202")
    result = ended(sidecar, head.partition("location: ")[2].split()[0])
    assert (result["state"], result["id"][:6], stand_in.requests[0].opts.ms) == ("succeeded", "pod-a-", 3000)
    assert sidecar.stop() == 0
    ends = ("profsync.json", "vitals.json", "xplane.pb")
    assert files(logs) == [f"plugins/profile/{result['run']}/pod-a.{end}" for end in ends]
    assert (files(spool), sidecar.log.count("shipped")) == ([], 1)


def test_a_second_capture_is_busy_until_the_first_is_stopped_and_kept(sidecar, stand_in):
    first = sidecar.http.post("/v1/captures", json={"duration_ms": 50_000}).headers["location"]
    busy = sidecar.http.post("/v1/captures")
    assert (busy.status_code, busy.headers["content-type"], busy.json()["code"]) == (
        409,
        "application/problem+json",
        "busy",
    )
    assert 1 <= int(busy.headers["retry-after"]) <= 50
    wait_until(lambda: stand_in.starts)
    sidecar.http.post(f"{first}/stop")
    assert ended(sidecar, first)["hosts"][0]["events"] == 5
    assert sidecar.http.delete(first).json()["code"] == "already_ended"
    assert sidecar.http.post("/v1/captures?wait=true", json={"duration_ms": 1}).status_code == 200


def test_delete_cancels_and_keeps_nothing(sidecar, stand_in, spool, logs):
    location = sidecar.http.post("/v1/captures", json={"duration_ms": 50_000}).headers["location"]
    wait_until(lambda: stand_in.starts)
    assert sidecar.http.delete(location).json()["state"] == "cancelled"
    assert (logs.exists(), list((spool / ".profsync").iterdir())) == (False, [])
    assert 'profsync_captures_total{outcome="cancelled"} 1' in sidecar.http.get("/metrics").text


@pytest.mark.parametrize("by", ["stop", "sigterm"])
def test_a_hunt_that_is_stopped_has_not_failed(sidecar, stand_in, by):
    location = sidecar.http.post("/v1/captures", json={"until_slower_than_ms": 50}).headers["location"]
    wait_until(lambda: stand_in.starts)
    if by == "stop":
        sidecar.http.post(f"{location}/stop")
        result = ended(sidecar, location)
        assert (result["state"], result["error"]["code"]) == ("cancelled", "no_slow_request")
        assert 'profsync_captures_total{outcome="failed"} 0' in sidecar.http.get("/metrics").text
    assert sidecar.stop() == 0
    assert {line.split()[1] for line in sidecar.log.splitlines()} == {"info"}


def test_a_worker_that_is_captured_twice_under_one_name_is_no_outlier_against_itself(sidecar, stand_in):
    for embed in (1, 9):
        stand_in.trace = xspace_of(traffic(ops=MODEL | {"embed": embed})).SerializeToString()
        sidecar.http.post("/v1/captures?wait=true", json={"name": "twice", "duration_ms": 1}).raise_for_status()
    report = sidecar.http.get("/v1/runs/twice/report").json()
    assert ([host["host"] for host in report["hosts"]], report["outliers"]) == (["pod-a__2", "pod-a"], [])
    assert "captured_again" in [finding["code"] for finding in report["findings"]]


def test_a_cooldown_refuses_the_next_capture(stand_in, spool, logs, start_sidecar):
    sidecar = start_sidecar(spool, logs, "--cooldown", "10m", host=stand_in.address)
    sidecar.http.post("/v1/captures?wait=true", json={"duration_ms": 1})
    refusal = sidecar.http.post("/v1/captures")
    assert (refusal.status_code, int(refusal.headers["retry-after"]) > 500) == (409, True)


def test_the_history_is_bounded_and_another_pods_id_is_misdirected(sidecar):
    ids = [sidecar.http.post("/v1/captures?wait=true", json={"duration_ms": 1}).json()["id"] for _ in range(103)]
    assert [capture["id"] for capture in sidecar.http.get("/v1/captures").json()["captures"]] == ids[:2:-1]
    assert sidecar.http.get(f"/v1/captures/{ids[0]}").status_code == 404
    assert sidecar.http.get(f"/v1/captures/{ids[-1].replace('pod-a', 'pod-b')}").status_code == 421


@pytest.mark.parametrize(
    "body",
    [
        {"duration_ms": 60_001},
        {"duration_ms": "1"},
        {"name": "../up"},
        {"name": "a\n"},
        {"host": "other:1"},
        {"labels": {"a b": ""}},
        [],
    ],
)
def test_a_caller_cannot_choose_a_worker_or_a_path_or_pass_a_limit(sidecar, stand_in, body):
    refusal = sidecar.http.post("/v1/captures", json=body)
    assert (refusal.status_code, refusal.json()["code"], stand_in.requests) == (422, "usage", [])


def test_waiting_on_a_failure_gives_the_problem(spool, logs, start_sidecar):
    failure = start_sidecar(spool, logs).http.post("/v1/captures?wait=true")
    assert (failure.status_code, failure.json()["code"]) == (502, "unreachable")
    assert failure.json()["instance"].startswith("/v1/captures/")


def test_a_spool_that_is_not_shared_is_named(stand_in, spool, logs, tmp_path, start_sidecar):
    sidecar = start_sidecar(spool, logs, "--worker-spool", tmp_path / "elsewhere", host=stand_in.address)
    assert sidecar.http.post("/v1/captures?wait=true", json={"duration_ms": 1}).json()["code"] == "left_on_worker"


def test_sigterm_ends_a_real_capture_early_and_ships_it(worker, spool, logs, start_sidecar):
    serving = worker("tf-2.15")
    sidecar = start_sidecar(spool, logs, "--pod", "h", host=serving.address)
    sidecar.http.post("/v1/captures", json={"duration_ms": 60_000, "name": "run"})
    sidecar.wait_until(lambda: files(spool))
    serving.wait_for_requests()
    assert sidecar.stop() == 0
    assert receipt(logs, "h")["events"] > 0


def test_drain_ships_everything_refuses_captures_and_leaves_the_sidecar_up(sidecar, stand_in, spool, logs):
    sidecar.http.post("/v1/captures", json={"duration_ms": 60_000, "name": "run"})
    wait_until(lambda: stand_in.starts)
    put(spool, "plugins/profile/run/button.unknown.bin", b"x", age=0)
    assert run_profsync("drain", "--json", env={"TMPDIR": sidecar.scratch}).json == {"drained": True, "error": None}
    assert (receipt(logs, "pod-a")["complete"], receipt(logs, "button")["complete"]) == (True, True)
    assert sidecar.http.post("/v1/captures").json()["code"] == "draining"


def test_draining_gives_up_after_its_grace(spool, tmp_path, start_sidecar):
    put(spool, "plugins/profile/run/h.xplane.pb", xplane_bytes())
    sidecar = start_sidecar(spool, put(tmp_path, "not-a-folder", b""), "--grace", "300ms")
    run_profsync("drain", "--grace", "300ms", env={"TMPDIR": sidecar.scratch}, status=1)
    assert (sidecar.stop(), files(spool)) == (0, ["plugins/profile/run/h.xplane.pb"])
    run_profsync("drain", env={"TMPDIR": str(tmp_path)}, status=3)


def test_a_restart_finishes_a_recorded_capture_and_discards_an_unfinished_one(spool, logs, start_sidecar):
    written = threading.Event()

    def answer_too_late(request, context):
        if context.is_active():
            write_trace(request, xplane_bytes())
            written.set()
            wait_until(lambda: not context.is_active())
        return Reply()

    with StandInWorker(answer_too_late) as worker:
        first = start_sidecar(spool, logs, "--pod", "h", host=worker.address)
        recorded = first.http.post("/v1/captures", json={"duration_ms": 1, "name": "run", "labels": {"a": "b"}})
        assert written.wait(30)
        first.kill()
        second = start_sidecar(spool, logs, "--pod", "h", host=worker.address)
        second.wait_until(lambda: second.http.get(recorded.headers["location"]).json().get("state") == "succeeded")
        second.http.post("/v1/captures", json={"duration_ms": 60_000, "name": "unfinished"})
        wait_until(lambda: len(worker.starts) == 2)
        second.kill()
    start_sidecar(spool, logs).wait_until(lambda: not files(spool))
    assert (os.listdir(logs / "plugins/profile"), receipt(logs, "h")["labels"]) == (["run"], {"a": "b"})


def test_a_commands_own_capture_in_the_same_spool_is_left_to_it(sidecar, stand_in, spool, logs, tmp_path):
    flags = ["--no-sidecar", "--spool", spool, "--logdir", tmp_path / "own", "--duration", "4s"]
    stand_in.answer = lambda request, context: write_trace(request, xplane_bytes()) or Reply()
    run_profsync("capture", "--host", stand_in.address, *flags)
    assert (sidecar.stop(), logs.exists(), "discarding" in sidecar.log) == (0, False, False)


def test_a_taken_port_ends_it_on_a_desk_but_never_in_a_pod(sidecar, spool, tmp_path, start_process):
    put(tmp_path, "other/plugins/profile/run/h.xplane.pb", xplane_bytes())
    serve = [
        "serve",
        "--spool",
        tmp_path / "other",
        "--logdir",
        tmp_path / "shipped",
        "--host",
        f"127.0.0.1:{free_port()}",
    ]
    serve += ["--listen", f"127.0.0.1:{sidecar.port}"]
    assert "--listen" in run_profsync(*serve, status=1).stderr
    in_pod = start_process([*PROFSYNC, *serve], env={"KUBERNETES_SERVICE_HOST": "127.0.0.1"})
    in_pod.wait_until(lambda: receipt(tmp_path / "shipped", "h"))
    sidecar.kill()
    with http_client(sidecar.url) as client:
        in_pod.wait_until(lambda: answers(client, "/healthz"))
    assert in_pod.stop() == 0


def test_a_reply_too_big_for_the_sidecar_is_replaced_by_what_is_in_the_spool(sidecar, stand_in):
    def like_tensorflow_2_3(request, context):
        write_trace(request, trace_json_gz_bytes(4), ".trace.json.gz")
        return Reply(xspace=bytes(20 * 2**20))

    stand_in.answer = like_tensorflow_2_3
    (host,) = sidecar.http.post("/v1/captures?wait=true", json={"duration_ms": 1}).json()["hosts"]
    assert (host["events"], "too big" in host["warnings"][0]) == (4, True)


def test_what_a_worker_writes_after_its_capture_timed_out_is_removed_and_not_shipped(sidecar, stand_in, spool, logs):
    failure = threading.Event()
    stand_in.answer = lambda request, context: (failure.wait(30) and write_trace(request, xplane_bytes())) or Reply()
    answer = sidecar.http.post("/v1/captures?wait=true", json={"duration_ms": 1, "timeout_ms": 500})
    failure.set()
    assert answer.json()["code"] == "timed_out"
    sidecar.wait_for_log("discarding")
    assert (sidecar.stop(), files(spool), logs.exists()) == (0, [], False)


def test_a_caller_that_hangs_up_starts_nothing_and_keeps_no_hunt_alive(sidecar, stand_in):
    body = b'{"until_slower_than_ms": 100, "lease_ms": 1000}'
    head = b"POST /v1/captures?wait=true HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    head += b"Content-Length: %d\r\n\r\n" % len(body)
    with socket.create_connection(("127.0.0.1", sidecar.port)) as connection:
        connection.sendall(head)
    with socket.create_connection(("127.0.0.1", sidecar.port)) as connection:
        connection.sendall(head + body)
        wait_until(lambda: stand_in.starts)
    wait_until(lambda: [c["state"] for c in sidecar.http.get("/v1/captures").json()["captures"]] == ["cancelled"])
