import errno
import json
import os
import sys
from pathlib import Path

import grpc
import pytest

from profsync.doctor.examine import examine_mount
from profsync.store.folder import FolderStore
from tests.support.certificates import certificate
from tests.support.folders import RUN, files, put, snapshot
from tests.support.processes import PROFSYNC, free_port, run, run_profsync
from tests.support.standins import StandInWorker
from tests.support.traces import Span, trace_json_gz_bytes, xplane_bytes, xspace_of

XPLANE, JSON_GZ = xplane_bytes(), trace_json_gz_bytes()


def doctor(*flags, status):
    return run_profsync("doctor", *flags, "--json", status=status).json["findings"]


def codes(*flags, status):
    return [finding["code"] for finding in doctor(*flags, status=status)]


def test_each_reason_why_a_worker_cannot_be_profiled_is_told_apart(worker, spool, tmp_path, start_process):
    serving = worker("tf-2.15", idle=True)
    cert, key = certificate(tmp_path, "serving")
    secure = grpc.ssl_server_credentials([(key.read_bytes(), cert.read_bytes())])
    with StandInWorker(has_profiler=False) as bare, StandInWorker(credentials=secure) as tls:
        for address, status, code in (
            (f"127.0.0.1:{free_port()}", 3, "unreachable"),
            (serving.metrics_url.split("/")[2], 3, "not_grpc"),
            (tls.address, 3, "tls_failed"),
            (bare.address, 3, "no_profiler"),
            (serving.address, 5, "no_events"),
        ):
            assert codes("--host", address, "--spool", spool, status=status) == [code]
    command = [*PROFSYNC, "capture", "--host", serving.address, "--duration", "30s", "--spool", tmp_path / "other"]
    command += ["--max-growth", "1000GiB"]  # No trial comes first, after which the worker is free for a moment.
    start_process(command, cwd=tmp_path).wait_until(lambda: files(tmp_path / "other"))
    assert codes("--host", serving.address, "--spool", spool, status=4) == ["busy"]
    assert list(spool.iterdir()) == []


@pytest.mark.parametrize(("generation", "status"), [("tf-2.15", 6), ("tf-newest", 0)])
def test_a_short_capture_proves_whether_the_spool_is_shared(worker, generation, status):
    serving = worker(generation)
    private = serving.private_spool()
    assert "a test capture arrived" in run_profsync("doctor", "--host", serving.address, *private.flags).stdout
    assert list(private.path.iterdir()) == []
    assert codes("--host", serving.address, "--spool", private.worker_path, status=status) == ["left_on_worker"]


@pytest.mark.parametrize(
    ("code", "contents", "flags"),
    [
        ("reply_without_trace", {f"{RUN}/h.overview_page.pb": b"x"}, []),
        ("gzip_only", {f"{RUN}/h.trace.json.gz": JSON_GZ}, []),
        ("gzip_only", {f"{RUN}/h:1.trace.json.gz": JSON_GZ, f"{RUN}/h_1.overview_page.pb": b"x"}, []),
        ("doubled_path", {f"plugins/profile/{RUN}/h.xplane.pb": XPLANE, f"{RUN}/h.overview_page.pb": b"x"}, []),
        ("missing_plugins_profile", {"run/h.xplane.pb": XPLANE}, []),
        ("loose_file", {"h.xplane.pb": XPLANE}, []),
        ("empty_xplane", {f"{RUN}/h.xplane.pb": b""}, []),
        ("truncated_xplane", {f"{RUN}/h.xplane.pb": XPLANE[:-4]}, []),
        ("stale_cache", {f"{RUN}/ALL_HOSTS.op_stats.pb": b"x", f"{RUN}/h.xplane.pb": XPLANE}, []),
        ("plugin_too_old", {f"{RUN}/h.xplane.pb": XPLANE}, ["--plugin-version", "2.2.0"]),
    ],
)
def test_each_fault_in_a_logdir_is_found_and_its_command_mends_it(spool, tmp_path, code, contents, flags):
    logs = tmp_path / "my logs"
    for number, (key, data) in enumerate(contents.items()):
        put(logs, key, data, age=100 - number)
    if code in ("reply_without_trace", "empty_xplane", "truncated_xplane"):
        put(spool, f"{RUN}/h.xplane.pb", XPLANE)
    before = snapshot(logs)
    finding, *others = doctor("--logdir", logs, "--spool", spool, *flags, status=1)
    assert (finding["code"], snapshot(logs)) == (code, before)
    assert {other["code"] for other in others} <= {"not_shipped"}
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    run(["sh", "-c", finding["fix"].rpartition(": ")[2]], env=path)
    assert doctor("--logdir", logs, "--spool", spool, *flags, status=0) == []


def test_the_logdir_of_a_running_tensorboard_is_compared_with_the_spool(spool, logs, tmp_path, start_viewer):
    put(logs, f"{RUN}/h.xplane.pb", XPLANE)
    start_viewer("logs", cwd=tmp_path)
    assert codes("--logdir", logs, status=1) == ["relative_logdir"]
    assert codes("--spool", spool, "--tensorboard-logdir", "/data/logs", status=1) == ["logdir_outside_spool"]
    assert codes("--spool", spool, "--worker-spool", "/data", "--tensorboard-logdir", "/data/logs", status=0) == []


def test_a_missing_or_empty_logdir_is_a_finding_and_is_not_created(logs, spool):
    assert (codes("--logdir", logs, status=1), logs.exists()) == (["not_found"], False)
    assert codes("--logdir", spool, status=1) == ["no_runs"]


def test_a_bucket_is_examined_too(s3, spool):
    put(spool, f"{RUN}/h.xplane.pb", XPLANE)
    assert codes("--logdir", s3.url, "--spool", spool, status=1) == ["no_runs", "not_shipped"]
    run_profsync("sync", spool, s3.url)
    assert codes("--logdir", s3.url, "--spool", spool, status=0) == []


def test_a_mount_that_cannot_rename_is_unsafe(spool, monkeypatch):
    def unsupported(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "link", unsupported)
    monkeypatch.setattr(os, "replace", unsupported)
    assert ([finding.code for finding in examine_mount(FolderStore(spool))], files(spool)) == (["logdir_unsafe"], [])


def test_a_trace_that_only_some_can_read_is_named_by_the_doctor_and_the_report(logs):
    put(logs, "plugins/profile/continuous/h.xplane.riegeli", bytes.fromhex("83af70d10d884a3f") + bytes(56))
    put(logs, "plugins/profile/hidden/h.xplane.pb", xspace_of([Span("a", 0, 9, plane="mine")]).SerializeToString())
    said = run_profsync("doctor", "--logdir", logs, "--plugin-version", "2.20", "--json", status=1).stdout
    found = {finding["code"]: finding["severity"] for finding in json.loads(said)["findings"]}
    assert found == {"riegeli_only": "warning", "hidden_planes": "error"}
    assert "Riegeli" in run_profsync("report", logs / "plugins/profile/continuous", status=1).stderr
