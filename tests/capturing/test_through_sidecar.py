import signal

import pytest

import profsync
from profsync.capturing.control import Control
from profsync.capturing.fleet import Fleet
from profsync.capturing.request import CaptureRequest
from profsync.logdir.layout import trace_link, zoom_to
from profsync.threads import in_background
from profsync.workers.address import parse_address
from profsync.workers.discovery import Pod, Target
from profsync.workers.server import Server
from tests.support.certificates import certificate
from tests.support.folders import files, receipt
from tests.support.processes import PROFSYNC, free_port, run_profsync, wait_until
from tests.support.standins import Balancer, FaultyProxy, StandInWorker
from tests.support.traces import xplane_bytes

# The sidecar is looked for on its usual port, so this pod has a loopback address of its own.
POD = "127.0.85.10"


@pytest.fixture
def stand_in():
    with StandInWorker(host=POD) as worker:
        yield worker


def capture(*flags, **options):
    return run_profsync("capture", "--duration", "50", "--name", "run", "--json", *flags, **options).json


def test_a_sidecar_beside_the_host_is_found_and_the_run_downloaded_only_on_request(
    stand_in, spool, logs, tmp_path, start_sidecar
):
    start_sidecar(spool, logs, "--pod", "pod-a", host=stand_in.address, listen=f"{POD}:8510")
    (tmp_path / "cwd").mkdir()
    (host,) = capture("--host", stand_in.address, cwd=tmp_path / "cwd")["hosts"]
    assert (host["host"], host["via"], host["logdir"], files(tmp_path / "cwd")) == ("pod-a", "sidecar", str(logs), [])

    stand_in.trace = xplane_bytes(6)
    (host,) = capture("--host", stand_in.address, "--logdir", tmp_path / "copy", "--label", "a=b")["hosts"]
    assert (host["host"], host["logdir"]) == ("pod-a__2", str(tmp_path / "copy"))
    assert "already had a host pod-a" in host["warnings"][0]
    assert receipt(tmp_path / "copy", "pod-a__2")["labels"] == {"a": "b"}
    assert (tmp_path / "copy/plugins/profile/run/pod-a__2.xplane.pb").read_bytes() == stand_in.trace
    assert [request.emit_xspace for request in stand_in.requests] == [False, False]

    direct = ["--host", stand_in.address, "--logdir", tmp_path / "direct", "--spool", tmp_path / "own"]
    assert capture(*direct, "--no-sidecar")["hosts"][0]["via"] == "reply"


def test_a_sidecar_that_knows_its_tensorboard_gives_the_link(stand_in, spool, logs, start_sidecar):
    sidecar = start_sidecar(spool, logs, "--pod", "h", "--tensorboard-url", "http://board/", host=stand_in.address)
    said = run_profsync("capture", "--sidecar", sidecar.url, "--duration", "10", "--name", "run").stdout
    assert trace_link("http://board", "run", "h") in said.split()

    said = run_profsync("capture", "--sidecar", sidecar.url, "--until-slower-than", "0.5ms", "--name", "hunt").stdout
    slowest = sidecar.http.get("/v1/runs/hunt/report").json()["hosts"][0]["slowest"][0]
    assert (
        trace_link("http://board", "hunt", "h") + zoom_to(slowest["offset_ms"], slowest["latency_ms"]) in said.split()
    )


def test_another_workers_sidecar_is_not_used(stand_in, spool, logs, tmp_path, start_sidecar):
    another = start_sidecar(spool, logs, listen=f"{POD}:8510")
    capture("--host", stand_in.address, "--sidecar", another.url, status=2)
    assert capture("--host", stand_in.address, "--spool", spool, cwd=tmp_path)["hosts"][0]["via"] == "reply"


def test_a_401_names_the_variable_and_is_no_reason_to_capture_directly(stand_in, spool, logs, tmp_path, start_sidecar):
    start_sidecar(spool, logs, host=stand_in.address, listen=f"{POD}:8510", env={"PROFSYNC_TOKEN": "secret"})
    error = capture("--host", stand_in.address, status=1, cwd=tmp_path)["error"]
    assert (error["code"], stand_in.requests) == ("unauthorized", [])
    assert "PROFSYNC_TOKEN" in error["fix"]
    assert capture("--host", stand_in.address, env={"PROFSYNC_TOKEN": "secret\n"})["state"] == "succeeded"


def test_a_sidecar_over_tls_is_verified(stand_in, spool, logs, tmp_path, start_sidecar):
    cert, key = certificate(tmp_path, "sidecar")
    sidecar = start_sidecar(spool, logs, "--tls-cert", cert, "--tls-key", key, host=stand_in.address)
    assert "certificate" in capture("--sidecar", sidecar.url, status=3)["error"]["message"]
    assert capture("--sidecar", sidecar.url, "--sidecar-ca", cert)["state"] == "succeeded"


def test_a_workers_failure_keeps_its_exit_status_through_the_sidecar(spool, logs, start_sidecar):
    assert capture("--sidecar", start_sidecar(spool, logs).url, status=3)["error"]["code"] == "unreachable"
    assert capture("--sidecar", f"127.0.0.1:{free_port()}", status=3)["error"]["code"] == "sidecar_unreachable"


def test_the_command_keeps_one_connection_and_ctrl_c_keeps_the_trace(
    stand_in, spool, logs, start_sidecar, start_process
):
    sidecar = start_sidecar(spool, logs, host=stand_in.address)
    with FaultyProxy(sidecar.url) as proxy:
        command = start_process([*PROFSYNC, "capture", "--sidecar", proxy.url, "--duration", "50s"])
        command.wait_until(lambda: len(proxy.seen) > 3)
        command.send(signal.SIGINT)
        assert (command.wait(30), proxy.connections) == (0, 1)
    assert "ended early" in command.log


@pytest.mark.parametrize("balances", ["request", "connection"])
def test_polling_stopping_and_downloading_survive_a_proxy_that_balances(tmp_path, logs, start_sidecar, balances):
    with StandInWorker() as worker:
        pods = [
            start_sidecar(tmp_path / pod, tmp_path / f"logs-{pod}", "--pod", pod, host=worker.address) for pod in "ab"
        ]
        with Balancer([pod.url for pod in pods], balances) as proxy:
            control = Control()
            request = CaptureRequest(sidecar=proxy.url, duration="60s", logdir=logs)
            result = in_background("test", Fleet(request, control).capture)
            wait_until(lambda: 421 in proxy.statuses)
            control.stop()
            (host,) = result.result(40).hosts
    assert (host.error, host.events, len(list(logs.rglob("*.xplane.pb"))), 502 in proxy.statuses) == (None, 5, 1, True)


def test_a_declared_sidecar_that_does_not_answer_is_a_warning(stand_in, spool, logs, monkeypatch):
    pod = Pod("serving-0", "serving", stand_in.port, Server(), ())
    found = [Target(parse_address(stand_in.address), pod, sidecar_port=free_port())]
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("profsync.workers.discovery.ready_pods", lambda *args: found)
    (host,) = profsync.capture(selector="app=serving", duration=10, spool=spool, logdir=logs).hosts
    assert (host.via, "declares a sidecar" in host.warnings[0]) == ("reply", True)
