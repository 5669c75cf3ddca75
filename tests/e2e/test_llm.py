"""Captures of a real vLLM under load, on a CPU. benchmarks/llm_servers.py does the same for SGLang and vLLM 0.28."""

import json
import signal

import pytest

import profsync
from tests.support.llm import Clients, LlmServer
from tests.support.pods import StandInPod
from tests.support.processes import PROFSYNC, answers, run_profsync

SLOTS = 2
# A loaded test machine makes every stop slower, and the bound itself is the benchmark's to show.
PATIENT = ("--max-pause", "20s", "--no-sidecar")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with LlmServer("vllm-0.36", tmp_path_factory.mktemp("traces"), "--max-num-seqs", SLOTS) as server:
        yield server


def command(server, logs, *more):
    return ["capture", "--host", server.url, "--spool", server.spool, "--logdir", logs, *PATIENT, *more]


def test_a_capture_under_load_names_the_queue_and_ends_in_the_trace_viewer(server, logs, start_viewer):
    with Clients(server.url) as clients:
        clients.keep_busy(3 * SLOTS, tokens=16)
        done = run_profsync(*command(server, logs, "--duration", "3s", "--name", "run", "--json"))

    (captured,) = json.loads(done.stdout)["hosts"]
    assert captured["pause_ms"] > 0
    (host,) = profsync.report(logs / "plugins/profile/run").hosts
    assert ("queued", "slots") in [(found.code, found.subject) for found in host.diagnoses]
    assert (host.tokens.running, host.tokens.waiting > 0, host.tokens.gap_ms > 0) == (SLOTS, True, True)

    viewer = start_viewer(logs)
    viewer.wait_for_trace("run")
    names = {span["name"] for span in viewer.spans("run")}
    assert any(name.startswith("execute_") for name in names)
    assert not any(".py(" in name for name in names), "the server was started with stacks on, and they must be off"
    assert not list(server.spool.rglob("*.gz"))


def test_a_killed_capture_leaves_the_server_up_and_free_for_the_next(server, logs, start_process):
    with Clients(server.url) as clients:
        clients.keep_busy(1)
        starts = server.log.count("POST /start_profile")
        killed = start_process([*PROFSYNC, *command(server, logs, "--duration", "2s")])
        server.wait_until(lambda: server.log.count("POST /start_profile") == starts + 2)  # The trial, and the window.
        killed.send(signal.SIGKILL)
        killed.wait()
        server.wait_until(lambda: server.log.count("POST /stop_profile") == starts + 2)

        run_profsync(*command(server, logs, "--duration", "1s"))
    assert answers(server.http, "/health")


def test_the_sidecars_rest_call_captures_from_it(server, logs, start_sidecar):
    sidecar = start_sidecar(server.spool, logs, "--max-pause", "20s", "--remove-shipped", host=server.url)
    with Clients(server.url) as clients:
        clients.keep_busy(1)
        result = run_profsync("capture", "--sidecar", sidecar.url, "--duration", "1s", "--json").json
    assert profsync.report(logs / "plugins/profile" / result["run"]).hosts[0].steps.count >= 2


def test_pod_finds_its_kind_port_and_folder_on_its_command_line(server, tmp_path, monkeypatch):
    pod, before = StandInPod(tmp_path, server, server.command), set(server.spool.rglob("*.gz"))
    monkeypatch.setenv("PATH", pod.path)
    with Clients(server.url) as clients:
        clients.keep_busy(1)
        result = pod.capture(duration="1s", max_pause="20s")
    (host,) = profsync.report(pod.options["logdir"] / "plugins/profile" / result.run).hosts
    assert (result.hosts[0].via, host.tokens.running, set(server.spool.rglob("*.gz"))) == ("kubectl", 1, before)
