"""The sidecar starts, stays and ends on time, whatever its logdir, its credentials and its clients do."""

import contextlib
import os
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import environments
from tests.support.buckets import StandInBucket
from tests.support.folders import RUN, is_shipped, put
from tests.support.processes import PROFSYNC, run
from tests.support.traces import xplane_bytes

# A FUSE mount whose server never answers. As on a dead NFS mount, only a fatal signal ends a call to it.
HANG = 'mode=40000; test -d "$0" || mode=100000; exec 3<>/dev/fuse && '
HANG += 'mount -inc -t fuse -o fd=3,rootmode=$mode,user_id=0,group_id=0 hung "$0"'
APART = ("unshare", "--mount", "--propagation", "private")


@pytest.fixture
def hangable(tmp_path):
    (tmp_path / "mount").mkdir()
    if run([*APART, "sh", "-c", HANG, tmp_path / "mount"], status=None).returncode:
        environments.lacking("a hung mount needs /dev/fuse, and permission to mount")
    return tmp_path / "mount"


def on_hung(mount):
    """The command, where that mount is already hung."""
    return (*APART, "sh", "-c", f'{HANG} && exec "$@"', mount, *PROFSYNC)


def inside(process, *command):
    return ["nsenter", "--mount", "--target", process.pid, *command]


def is_stuck(process):
    """Does one of its threads wait for FUSE?"""
    with contextlib.suppress(OSError):
        return any("fuse" in path.read_text() for path in Path(f"/proc/{process.pid}/task").glob("*/wchan"))
    return False


def logdir_error(sidecar):
    return sidecar.http.get("/v1/status").json()["logdir_error"]


def test_it_starts_on_a_hung_mount_says_so_and_ships_once_that_is_gone(spool, hangable, start_sidecar):
    put(spool, f"{RUN}/h.xplane.pb", xplane_bytes())
    sidecar = start_sidecar(spool, hangable / "logs", profsync=on_hung(hangable))
    sidecar.wait_until(lambda: logdir_error(sidecar))
    assert "does not answer" in logdir_error(sidecar)["message"]
    run(inside(sidecar, "umount", "-inc", "--force", "--lazy", hangable))
    sidecar.wait_until(lambda: is_shipped(hangable / "logs", "h") and not logdir_error(sidecar))


def test_it_ends_though_its_mount_hung_while_it_listed_runs(spool, hangable, start_sidecar):
    file = put(hangable, f"{RUN}/h.xplane.pb", xplane_bytes())  # It alone hangs, so the route gets far.
    sidecar = start_sidecar(spool, hangable, profsync=on_hung(file))
    with stall(sidecar, b"GET /v1/runs HTTP/1.1\r\nHost: localhost\r\n\r\n"):
        sidecar.wait_until(lambda: is_stuck(sidecar))
        assert (sidecar.http.get("/healthz").status_code, sidecar.stop()) == (200, 0)


def test_a_command_that_is_stuck_on_a_hung_mount_still_ends(hangable, start_process):
    command = start_process([*on_hung(hangable), "ls", hangable / "logs"])
    command.wait_until(lambda: is_stuck(command))
    assert command.stop() == 130


def threads_of(process):
    return [thread.id for thread in psutil.Process(process.pid).threads() if thread.id != process.pid]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's libraries")
def test_grpc_is_loaded_only_to_reach_the_worker(spool, logs, start_sidecar):
    def has_grpc():
        return any("cygrpc" in mapped.path for mapped in psutil.Process(sidecar.pid).memory_maps())

    sidecar = start_sidecar(spool, logs)
    put(spool, f"{RUN}/h.xplane.pb", xplane_bytes())
    sidecar.wait_until(lambda: is_shipped(logs, "h"))
    assert not has_grpc()
    sidecar.http.get("/v1/status")
    sidecar.wait_until(has_grpc)


def test_a_signal_that_another_thread_gets_is_heeded(spool, logs, start_sidecar, start_process):
    watcher = start_process([*PROFSYNC, "sync", spool, logs, "--watch"])
    watcher.wait_for_log("watching")
    for process in (start_sidecar(spool, logs), watcher):
        os.kill(min(threads_of(process)), signal.SIGTERM)  # Linux gives it to the thread that is named.
        assert process.wait(60) == 0


@pytest.mark.parametrize("key", [None, b'{"type": "external_account"}'], ids=["missing", "of a refused kind"])
def test_it_waits_for_usable_credentials(spool, tmp_path, start_sidecar, key):
    put(spool, f"{RUN}/h.xplane.pb", xplane_bytes())
    if key:
        put(tmp_path, "key.json", key)
    env = {"GOOGLE_SERVICE_ACCOUNT": str(tmp_path / "key.json"), "GOOGLE_ALLOW_HTTP": "true"}
    with StandInBucket() as bucket:
        sidecar = start_sidecar(spool, "gs://bucket/logs", env=env)
        sidecar.wait_until(lambda: logdir_error(sidecar))
        assert "cannot use the bucket" in logdir_error(sidecar)["message"]
        assert sidecar.http.get("/v1/runs").status_code == 503
        put(tmp_path, "new.json", bucket.gcs_key.encode()).replace(tmp_path / "key.json")
        sidecar.wait_until(lambda: f"logs/{RUN}/h.xplane.pb" in bucket.objects and not logdir_error(sidecar))


def with_settings(**settings):
    """The command, with constants of the HTTP server changed."""
    changes = "".join(f"{name.replace('__', '._', 1)} = {value}; " for name, value in settings.items())
    return sys.executable, "-c", f"from profsync.sidecar.http import runs, server; {changes}import profsync.__main__"


def stall(sidecar, request):
    client = socket.create_connection(("127.0.0.1", sidecar.port), timeout=60)
    client.sendall(request)
    return client


BIG = os.urandom(2**20) * 32
DOWNLOAD = b"GET /v1/runs/run/files/h.xplane.pb HTTP/1.1\r\nHost: localhost\r\n\r\n"


def test_stalled_downloads_hold_up_no_other_until_the_limit(spool, logs, start_sidecar):
    put(logs, f"{RUN}/h.xplane.pb", BIG)
    sidecar = start_sidecar(spool, logs, profsync=with_settings(runs__DOWNLOADS=10, server__STALL_SECONDS=999))
    path = "/v1/runs/run/files/h.xplane.pb"
    with contextlib.ExitStack() as clients:
        for number in range(10):
            if number == 9:
                assert sidecar.http.get(path).content == BIG
            assert clients.enter_context(stall(sidecar, DOWNLOAD)).recv(12) == b"HTTP/1.1 200"
        refusal = sidecar.http.get(path)
        assert (refusal.status_code, refusal.json()["code"], refusal.headers["retry-after"]) == (503, "busy", "3")
        assert sidecar.http.get("/v1/runs").status_code == 200
    sidecar.wait_until(lambda: sidecar.http.get(path).content == BIG)


def test_a_client_that_stalls_is_cut_off_and_a_patient_one_is_not(spool, logs, start_sidecar):
    put(logs, f"{RUN}/h.xplane.pb", BIG)
    sidecar = start_sidecar(spool, logs, profsync=with_settings(server__STALL_SECONDS=1))
    health = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"
    half_body = b"POST /v1/captures HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    half_body += b"Content-Length: 9\r\n\r\n{"

    def open_ports():
        connections = psutil.Process(sidecar.pid).net_connections()
        return {connection.raddr.port for connection in connections if connection.raddr}

    with contextlib.ExitStack() as clients:
        kept, *stalled = (
            clients.enter_context(stall(sidecar, r)) for r in (health, b"", b"GET /", half_body, DOWNLOAD)
        )
        assert stalled[-1].recv(12) == b"HTTP/1.1 200"
        sidecar.wait_until(lambda: open_ports().isdisjoint(client.getsockname()[1] for client in stalled))
        assert kept.getsockname()[1] in open_ports()
