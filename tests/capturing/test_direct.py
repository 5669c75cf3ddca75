import os
import pty
import signal
import subprocess

import grpc
import pytest

import profsync
from tests.support.certificates import certificate
from tests.support.folders import files, receipt
from tests.support.processes import PROFSYNC, run_profsync, wait_until
from tests.support.standins import Reply, StandInWorker, never_answer, write_trace
from tests.support.traces import spans_in_xplane, xplane_bytes


def test_success_prints_the_run_its_events_the_way_and_how_to_open_it(worker, spool, logs):
    address = worker().address
    flags = ["--duration", "300", "--name", "run", "--label", "model=v2", "--chrome-trace"]
    env = {"PROFSYNC_LOGDIR": str(logs), "PROFSYNC_SPOOL": str(spool), "PROFSYNC_PORT": "tcp://unknown"}
    finished = run_profsync("capture", "--host", f"grpc://{address}", *flags, env=env)
    host = address.replace(":", "_")
    events = len(spans_in_xplane((logs / f"plugins/profile/run/{host}.xplane.pb").read_bytes()))
    said = finished.stdout.splitlines()
    assert said.pop(2).startswith("  memory  the server grew by")
    assert said[:3] == [
        "captured the run run",
        f"  host    {host}: {events:,} events, from the worker's reply",
        f"  open    profsync view {logs}",
    ]
    assert "too few for p99" in finished.stderr
    recorded = receipt(logs, host)
    assert (recorded["labels"], recorded["capture"]["duration_ms"]) == ({"model": "v2"}, 300)
    assert recorded["files"][f"{host}.trace.json.gz"]["derived"]
    assert list(spool.iterdir()) == []


def test_a_capture_into_a_bucket_says_how_to_mirror_it(s3, spool):
    with StandInWorker() as worker:
        said = run_profsync(
            "capture", "--host", worker.address, "--duration", "10", "--spool", spool, "--logdir", s3.url
        )
    assert f"profsync sync {s3.url} ./logs --watch" in said.stdout


def test_tracer_levels_reach_the_worker_and_a_big_reply_arrives_with_no_spool(logs):
    with StandInWorker() as worker:
        worker.trace = xplane_bytes(5000) * 40
        levels = {"host_tracer_level": 3, "device_tracer_level": 0, "python_tracer_level": 1}
        result = profsync.capture(worker.address, duration="10ms", spool="/proc/nowhere", logdir=logs, **levels)
    options = worker.requests[0].opts
    assert ((options.host, options.device, options.python, options.ms), result.hosts[0].events) == (
        (3, 0, 1, 10),
        200_000,
    )
    assert len(worker.trace) > 4 * 2**20


def test_a_terminal_gets_a_progress_bar(spool, logs):
    ours, theirs = pty.openpty()
    with StandInWorker() as worker:
        command = [
            *PROFSYNC,
            "capture",
            "--host",
            worker.address,
            "--duration",
            "1s",
            "--spool",
            spool,
            "--logdir",
            logs,
        ]
        subprocess.run(
            command, stderr=theirs, stdout=subprocess.DEVNULL, env={**os.environ, "TERM": "xterm"}, check=True
        )
    shown = os.read(ours, 1 << 16).decode(errors="replace")
    os.close(ours)
    os.close(theirs)
    assert "recording" in shown
    assert "━" in shown


@pytest.fixture
def long_capture(start_process, spool, logs):
    def start(address, duration="50s"):
        command = start_process(
            [*PROFSYNC, "capture", "--host", address, "--duration", duration, "--spool", spool, "--logdir", logs]
        )
        command.wait_until(lambda: files(spool))
        return command

    return start


@pytest.mark.parametrize("generation", ["tf-2.3", "tf-2.15", "tf-newest"])
def test_one_ctrl_c_ends_early_and_keeps_the_trace(worker, generation, long_capture, spool, logs):
    serving = worker(generation)
    command = long_capture(serving.address)
    serving.wait_for_requests()
    command.send(signal.SIGINT)
    assert command.wait(30) == 0
    assert "ended early" in command.log
    assert "memory" in command.log
    assert (any(name.endswith(".xplane.pb") for name in files(logs)), files(spool)) == (True, [])


def test_two_ctrl_cs_cancel_and_free_the_profiler(worker, long_capture, spool, logs):
    serving = worker("tf-2.2")  # It cannot end early, so the second always finds the capture running.
    command = long_capture(serving.address)
    serving.wait_for_requests()
    command.send(signal.SIGINT)
    command.wait_for_log("Ctrl-C again")
    command.send(signal.SIGINT)
    assert command.wait(30) == 130
    assert (logs.exists(), list(spool.iterdir())) == (False, [])
    assert profsync.capture(serving.address, duration=200, spool=spool, logdir=logs).state == "succeeded"


def test_a_cancel_while_the_worker_collects_removes_what_it_then_writes(long_capture, spool, logs):
    def collect(request, context):
        command.wait_for_log("Ctrl-C again")
        command.send(signal.SIGINT)
        with pytest.raises(subprocess.TimeoutExpired):
            command.wait(0.5)
        write_trace(request, xplane_bytes())
        return Reply()

    with StandInWorker(collect) as worker:
        command = long_capture(worker.address)
        wait_until(lambda: worker.starts)
        command.send(signal.SIGINT)
        assert command.wait(30) == 130
    assert (logs.exists(), list(spool.iterdir())) == (False, [])


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_works_and_each_mistake_with_it_is_named(tmp_path, spool, logs, mutual):
    (cert, key), (client_cert, client_key) = certificate(tmp_path, "serving"), certificate(tmp_path, "client")
    pairs = [(key.read_bytes(), cert.read_bytes())]
    credentials = grpc.ssl_server_credentials(pairs, client_cert.read_bytes() if mutual else None, mutual)

    with StandInWorker(credentials=credentials) as worker, StandInWorker() as plain:

        def capture(*flags, status=0, address=worker.address):
            places = ["--spool", spool, "--logdir", logs]
            return run_profsync("capture", "--host", address, "--duration", "10", *places, *flags, status=status).stderr

        identity = ["--worker-cert", client_cert, "--worker-key", client_key] if mutual else []
        capture("--worker-ca", cert, "--worker-server-name", "serving", *identity)
        assert "needs TLS" in capture(status=3)
        assert "handshake" in capture("--worker-ca", cert if mutual else client_cert, status=3)
        assert "does not speak TLS" in capture("--worker-ca", cert, address=plain.address, status=3)
        assert "cannot read" in capture("--worker-ca", tmp_path / "typo", status=2)


def test_the_trace_of_a_killed_command_is_shipped_by_sync_but_a_live_ones_is_not(long_capture, spool, logs):
    def write_and_hang(request, context):
        write_trace(request, xplane_bytes())
        return never_answer(request, context)

    with StandInWorker(write_and_hang) as worker:
        command = long_capture(worker.address, "10ms")
        command.wait_until(lambda: len(files(spool)) == 2)
        assert profsync.sync(spool, logs).shipped == ()
        command.kill()
    assert [host.events for host in profsync.sync(spool, logs).shipped] == [3]
