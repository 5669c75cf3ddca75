"""A capture stores what changed on the worker's metrics page, and never suffers from that page."""

import pytest

import profsync
from profsync.workers.metrics import stored_metrics
from tests.support.folders import receipt
from tests.support.processes import free_port, run_profsync
from tests.support.standins import StandInPage, StandInWorker
from tests.support.traces import spans_in_xplane


def calls(count):
    return f':tensorflow:serving:request_count{{model_name="m",status="OK"}} {count}\n'


@pytest.mark.parametrize("way", ["command", "sidecar", "hunt"])
def test_the_servers_count_of_requests_is_that_of_the_window(worker, spool, logs, start_sidecar, way):
    serving = worker(rate=100, slow_every=150, slow_ms=200)
    page = ["--metrics-url", serving.metrics_url]
    flags = ["--host", serving.address, "--spool", spool, "--logdir", logs, *page]
    if way == "sidecar":
        flags = ["--sidecar", start_sidecar(spool, logs, *page, host=serving.address).url]
    flags += ["--until-slower-than", "150ms"] if way == "hunt" else ["--duration", "1500"]
    (host,) = run_profsync("capture", "--name", "run", "--json", *flags).json["hosts"]
    stored = stored_metrics(receipt(logs, host["host"])["capture"])
    spans = spans_in_xplane((logs / "plugins/profile/run" / f"{host['host']}.xplane.pb").read_bytes())
    assert stored.models[0].succeeded == pytest.approx(sum(span.name == "SessionRun" for span in spans), rel=0.5)
    assert stored.seconds == pytest.approx(1.5, rel=0.5)


def test_each_worker_of_a_fleet_has_its_own_page(spool, logs):
    port, rises = free_port(), {"127.0.85.21": 3, "127.0.85.22": 8}
    with (
        StandInWorker(host="127.0.85.21") as first,
        StandInWorker(host="127.0.85.22") as second,
        StandInPage(lambda reading: calls(3 * reading), "127.0.85.21", port),
        StandInPage(lambda reading: calls(8 * reading), "127.0.85.22", port),
    ):
        places = {"spool": spool, "logdir": logs, "metrics_url": f"http://{{host}}:{port}/", "sidecar": False}
        result = profsync.capture([first.address, second.address], duration="1s", name="run", **places)
    stored = {
        host.host.rpartition("_")[0]: stored_metrics(receipt(logs, host.host)["capture"]) for host in result.hosts
    }
    assert {host: metrics.models[0].succeeded for host, metrics in stored.items()} == rises


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (lambda reading: None, "did not answer"),
        (lambda reading: calls(1) if reading == 1 else None, "did not answer"),
        (lambda reading: 404, "404"),
        (lambda reading: "<html>", "none of TensorFlow's metrics"),
    ],
)
def test_a_page_that_hangs_or_fails_is_only_a_warning(spool, logs, answer, said):
    with StandInWorker() as worker, StandInPage(answer) as page:
        places = {"spool": spool, "logdir": logs, "metrics_url": page.url, "sidecar": False}
        (host,) = profsync.capture(worker.address, duration=400, name="run", **places).hosts
    assert [said in warning for warning in host.warnings if page.url in warning] == [True]
    assert "server_metrics" not in receipt(logs, host.host)["capture"]


def test_a_sidecar_whose_worker_has_no_page_says_nothing(spool, logs, start_sidecar):
    with StandInWorker() as worker:
        sidecar = start_sidecar(spool, logs, host=worker.address)
        result = sidecar.http.post("/v1/captures?wait=true", json={"duration_ms": 200}).json()
    assert (result["hosts"][0]["warnings"], sidecar.http.get("/v1/status").json()["errors"]) == ([], [])
