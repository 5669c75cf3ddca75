"""The sidecar ships whatever lands in its spool, whatever happens to the spool or the logdir."""

import gzip
import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import environments, services
from tests.support.folders import RUN, files, is_shipped, put, receipt, small_disk, snapshot
from tests.support.processes import PROFSYNC, run, run_profsync
from tests.support.standins import FaultyProxy, StandInWorker
from tests.support.traces import XSpace, trace_json_bytes, trace_json_gz_bytes, xplane_bytes

XPLANE = xplane_bytes()
BIG = xplane_bytes(20_000)


def status(sidecar):
    return sidecar.http.get("/v1/status").json()


def metric(sidecar, name):
    families = text_string_to_metric_families(sidecar.http.get("/metrics").text)
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


def test_events_wake_the_scan_and_the_spool_is_left_alone(spool, logs, start_sidecar):
    sidecar = start_sidecar(spool, logs, "--scan-every", "1h")
    sidecar.wait_until(lambda: status(sidecar)["spool"]["last_scan"])
    put(spool, f"plugins/profile/{RUN}/h:8500.trace.json.gz", trace_json_gz_bytes())
    sidecar.wait_until(lambda: is_shipped(logs, "h_8500"), timeout=30)
    assert files(spool) == [f"plugins/profile/{RUN}/h:8500.trace.json.gz"]


def test_the_scan_finds_what_raises_no_event(spool, logs, tmp_path, start_sidecar):
    whole = put(tmp_path, "elsewhere", b"")
    (spool / RUN).mkdir(parents=True)
    os.link(whole, spool / RUN / "h.xplane.pb")
    sidecar = start_sidecar(spool, logs, "--scan-every", "200ms")
    sidecar.wait_until(lambda: metric(sidecar, "profsync_bad_files_total"))
    whole.write_bytes(XPLANE)  # Through another name, as a remote writer's on NFS: the spool's watches see nothing.
    sidecar.wait_until(lambda: is_shipped(logs, "h"), timeout=30)


def test_a_spool_that_is_absent_and_then_remade_is_followed(tmp_path, logs, start_sidecar):
    spool = tmp_path / "later"
    sidecar = start_sidecar(spool, logs, "--scan-every", "200ms")
    for host in ("first", "second"):
        put(spool, f"{RUN}/{host}.xplane.pb", XPLANE)
        sidecar.wait_until(lambda host=host: is_shipped(logs, host), timeout=30)
        shutil.rmtree(spool, ignore_errors=True)


def test_nothing_is_missed_when_inotify_overflows(spool, logs, start_sidecar):
    (spool / RUN).mkdir(parents=True)
    sidecar = start_sidecar(spool, logs)
    sidecar.wait_until(lambda: status(sidecar)["spool"]["last_scan"])
    sidecar.send(signal.SIGSTOP)
    for number in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())):
        (spool / f".noise{number % 2}").write_bytes(b"x")
    put(spool, f"{RUN}/h.xplane.pb", XPLANE)
    sidecar.send(signal.SIGCONT)
    sidecar.wait_until(lambda: is_shipped(logs, "h"), timeout=60)


def test_a_truncated_xplane_is_held_back_until_it_is_whole(spool, logs, start_sidecar):
    cut = put(spool, f"{RUN}/cut.xplane.pb", XPLANE[:-7])
    put(spool, f"{RUN}/h.xplane.pb", XPLANE)
    sidecar = start_sidecar(spool, logs, "--remove-shipped")
    sidecar.wait_until(lambda: is_shipped(logs, "h") and status(sidecar)["backlog"]["set_aside"] == 1)
    assert status(sidecar)["errors"][0]["code"] == "truncated"
    assert receipt(logs, "cut") is None
    with cut.open("ab") as file:
        file.write(XPLANE[-7:])
    sidecar.wait_until(lambda: not files(spool))
    assert (logs / RUN / "cut.xplane.pb").read_bytes() == XPLANE


def test_a_file_that_is_still_open_is_not_removed_though_it_looks_whole(spool, logs, start_sidecar):
    (spool / RUN).mkdir(parents=True)
    sidecar = start_sidecar(spool, logs, "--remove-shipped")
    sidecar.wait_until(lambda: status(sidecar)["spool"]["last_scan"])
    with (spool / RUN / "h.xplane.pb").open("wb", buffering=0) as file:
        file.write(XPLANE)
        sidecar.wait_until(lambda: is_shipped(logs, "h"))
        later = put(spool, f"{RUN}/later.xplane.pb", XPLANE)
        sidecar.wait_until(lambda: not later.exists())
        file.write(XPLANE)
    sidecar.wait_until(lambda: not files(spool))
    assert (logs / RUN / "h.xplane.pb").read_bytes() == XPLANE * 2


@pytest.mark.parametrize(("fault", "cure", "said"), [("size=64k", "size=9m", "No space"), ("ro", "rw", "Read-only")])
def test_a_full_or_read_only_logdir_is_retried_while_the_api_stays_up(spool, logs, start_sidecar, fault, cure, said):
    put(spool, f"{RUN}/h.xplane.pb", BIG)
    with small_disk(logs) as remount:
        remount(fault)
        sidecar = start_sidecar(spool, logs, "--remove-shipped")
        sidecar.wait_until(lambda: said in sidecar.log and metric(sidecar, "profsync_shipping_errors_total"))
        assert sidecar.http.get("/healthz").json()["ok"]
        assert (status(sidecar)["backlog"]["files"], files(spool)) == (1, [f"{RUN}/h.xplane.pb"])
        assert metric(sidecar, "profsync_backlog_oldest_age_seconds") > 0
        remount(cure)
        sidecar.wait_until(lambda: not files(spool))
        assert files(logs) == [f"{RUN}/h.profsync.json", f"{RUN}/h.xplane.pb"]
        sidecar.kill()


def test_a_missing_logdir_is_waited_for(spool, tmp_path, start_sidecar):
    (tmp_path / "mount").symlink_to(tmp_path / "volume")
    sidecar = start_sidecar(spool, tmp_path / "mount/logs")
    sidecar.wait_until(lambda: status(sidecar)["errors"], "a word about it before there is anything to ship")
    put(spool, f"{RUN}/h.xplane.pb", XPLANE)
    sidecar.wait_until(lambda: metric(sidecar, "profsync_shipping_errors_total"))
    (tmp_path / "volume").mkdir()
    sidecar.wait_until(lambda: is_shipped(tmp_path / "volume/logs", "h"))


@pytest.mark.parametrize("fault", [503, 429, "hang"])
def test_a_failing_bucket_spools_a_capture_that_can_be_downloaded_and_is_shipped_later(
    s3, spool, logs, start_sidecar, fault
):
    put(spool, f"{RUN}/h.xplane.pb", XPLANE)
    with FaultyProxy(s3.endpoint) as proxy, StandInWorker() as worker:
        proxy.fault = fault
        env = {"AWS_ENDPOINT_URL": proxy.url}
        sidecar = start_sidecar(spool, s3.url, "--scan-every", "200ms", host=worker.address, env=env)
        capture = ["capture", "--sidecar", sidecar.url, "--duration", "50", "--json"]
        spooled = run_profsync(*capture, "--name", "own", "--logdir", logs).json
        (host,) = spooled["hosts"]
        assert (logs / "plugins/profile/own" / host["files"][0]).read_bytes() == worker.trace
        assert sidecar.http.get(f"/v1/captures/{spooled['id']}").json()["state"] == "spooled"

        scanned = status(sidecar)["spool"]["last_scan"]
        sidecar.wait_until(lambda: status(sidecar)["spool"]["last_scan"] > scanned)
        assert (sidecar.http.get("/healthz").status_code, status(sidecar)["backlog"]["files"]) == (200, 2)
        proxy.fault = None
        run_profsync("drain", "--grace", "60s", env={"TMPDIR": sidecar.scratch})
        assert sidecar.http.get(f"/v1/captures/{spooled['id']}").json()["state"] == "succeeded"
        assert sidecar.http.get("/v1/runs/own/report").json()["hosts"][0]["requests"]["count"] == 5
    assert sorted(found["run"] for found in run_profsync("ls", s3.url, "--json").json["runs"]) == ["own", "run"]


def test_a_conversion_that_kills_its_child_is_set_aside_and_the_original_is_shipped(spool, logs, start_sidecar):
    put(spool, f"{RUN}/h.trace.json.gz", trace_json_gz_bytes())
    put(spool, f"{RUN}/odd.trace.json", trace_json_bytes(5000).replace(b"main", rb"C:\main"))
    sidecar = start_sidecar(spool, logs, "--child-memory", "12MiB")
    sidecar.wait_until(lambda: sidecar.log.count("is set aside") == 2)
    assert is_shipped(logs, "h", ".trace.json.gz") and is_shipped(logs, "odd", ".trace.json")
    assert [receipt(logs, host)["derive_attempts"] for host in ("h", "odd")] == [2, 2]


def test_near_its_cap_the_spool_refuses_captures_and_past_it_drops_the_oldest(spool, tmp_path, start_sidecar):
    down = put(tmp_path, "not-a-folder", b"")
    put(spool, f"{RUN}/old.xplane.pb", BIG, age=300)
    put(spool, f"{RUN}/mid.xplane.pb", BIG, age=200)
    sidecar = start_sidecar(spool, down, "--spool-cap", str(int(len(BIG) * 2.1)))
    sidecar.wait_until(lambda: status(sidecar)["spool"]["bytes"])
    refusal = sidecar.http.post("/v1/captures")
    assert (refusal.status_code, refusal.json()["code"]) == (507, "spool_full")
    put(spool, f"{RUN}/new.xplane.pb", BIG)
    sidecar.wait_until(lambda: metric(sidecar, "profsync_dropped_files_total") == 2)
    assert files(spool) == [f"{RUN}/new.xplane.pb"]
    sidecar.wait_for_log(f"dropped {spool}/{RUN}/old.xplane.pb")


def test_bad_files_are_kept_only_within_a_cap(spool, logs, start_sidecar):
    for age in (100, 200, 300):
        path = put(spool, f"{RUN}/bad{age}.xplane.pb", b"<html>")
        os.truncate(path, 100 * 2**20)
        os.utime(path, (1e9 - age,) * 2)
    sidecar = start_sidecar(spool, logs, "--remove-shipped", "--scan-every", "200ms")
    sidecar.wait_for_log("too many bad files")
    assert files(spool) == [f"{RUN}/bad100.xplane.pb", f"{RUN}/bad200.xplane.pb"]


def test_a_spool_that_is_the_logdir_is_mended_and_never_emptied(spool, start_sidecar):
    put(spool, f"{RUN}/h.trace.json.gz", trace_json_gz_bytes())
    sidecar = start_sidecar(spool, spool, "--remove-shipped", "--spool-cap", "1", "--scan-every", "100ms")
    sidecar.wait_until(lambda: is_shipped(spool, "h"))
    assert sidecar.stop() == 0
    assert files(spool) == [f"{RUN}/h.profsync.json", f"{RUN}/h.trace.json.gz", f"{RUN}/h.xplane.pb"]
    assert "nothing is removed" in sidecar.log


def test_a_folder_of_another_uid_is_named_as_the_reason_for_not_removing():
    if os.geteuid():
        environments.lacking("acting as another user needs root")
    with tempfile.TemporaryDirectory() as top:
        os.chmod(top, 0o777)
        put(top, f"spool/{RUN}/h.xplane.pb", XPLANE)
        # A dry run first imports all it needs, since that user may not be able to read this Python.
        code = "import os; from profsync import sync; sync('spool', 'logs', dry_run=True); os.seteuid(65534); "
        code += "print(sync('spool', 'logs', remove_shipped=True))"
        said = run([sys.executable, "-c", code], cwd=top).stdout
        assert "belongs to uid 0 and profsync runs as uid 65534" in said
        assert is_shipped(Path(top, "logs"), "h")


def test_a_restart_ships_nothing_twice(spool, logs, start_sidecar):
    put(spool, f"{RUN}/h.trace.json.gz", trace_json_gz_bytes())
    assert start_sidecar(spool, logs).stop() == 0
    before = snapshot(logs)
    assert is_shipped(logs, "h")
    assert (start_sidecar(spool, logs).stop(), snapshot(logs)) == (0, before)


def test_metrics_pass_promtool_and_logs_are_one_json_line_each(spool, logs, start_sidecar):
    put(spool, f"{RUN}/h.xplane.pb", XPLANE)
    put(spool, f"{RUN}/line\nbreak.xplane.pb", b"<html>")
    flags = [
        "--log-format",
        "json",
        "--spool-cap",
        "1GiB",
        "--trigger",
        "p99>1s",
        "--metrics-url",
        "http://127.0.0.1:1/",
    ]
    sidecar = start_sidecar(spool, logs, *flags)
    sidecar.wait_until(lambda: metric(sidecar, "profsync_shipped_bytes_total") == len(XPLANE))
    sidecar.wait_for_log("break")
    services.check_metrics(sidecar.http.get("/metrics").text)
    assert metric(sidecar, "profsync_shipped_files_total") == 1
    assert all({"time", "level", "message"} <= json.loads(line).keys() for line in sidecar.log.splitlines())


def test_sync_watch_ships_into_a_logdir_inside_its_source_until_it_is_stopped(spool, tmp_path, start_process):
    (tmp_path / "alias").symlink_to(spool)
    flags = ["--watch", "--remove-shipped", "--scan-every", "1h"]
    watcher = start_process([*PROFSYNC, "sync", tmp_path / "alias", spool / "logs", *flags])
    watcher.wait_for_log("watching")
    put(spool, f"{RUN}/h.xplane.pb", XPLANE)
    watcher.wait_until(lambda: files(spool) == [f"logs/{RUN}/h.profsync.json", f"logs/{RUN}/h.xplane.pb"])
    assert watcher.stop() == 0


def test_a_whole_gzip_file_that_holds_no_whole_trace_never_reaches_the_logdir(spool, logs, start_sidecar):
    for host, text in {"cut": trace_json_bytes()[:-12], "other": b'{"a": 1}', "idle": b'{"traceEvents": [{}]}'}.items():
        put(spool, f"{RUN}/{host}.trace.json.gz", gzip.compress(text))
    sidecar = start_sidecar(spool, logs)
    sidecar.wait_until(lambda: status(sidecar)["backlog"]["set_aside"] == 3)
    assert {error["code"] for error in status(sidecar)["errors"]} == {"truncated", "not_a_trace", "no_events"}
    assert not logs.exists()


def test_json_that_breaks_the_rules_is_shipped_only_if_it_can_be_mended(spool, logs, start_sidecar):
    broken = put(spool, f"{RUN}/broken.trace.json", trace_json_bytes().replace(b'"dur":', b"dur", 1))
    put(spool, f"{RUN}/broken.overview_page.pb", b"tool")
    put(spool, f"{RUN}/mended.trace.json", trace_json_bytes().replace(b"main", rb"C:\main"))
    sidecar = start_sidecar(spool, logs, "--remove-shipped")
    sidecar.wait_until(lambda: status(sidecar)["backlog"]["set_aside"] and files(spool) == [f"{RUN}/{broken.name}"])
    assert [error["code"] for error in status(sidecar)["errors"]] == ["damaged"]
    shipped = {Path(name).name for name in files(logs) if not name.endswith(".profsync.json")}
    assert shipped == {"broken.overview_page.pb", "mended.trace.json", "mended.xplane.pb"}


def test_xlas_scopes_neither_kill_the_child_nor_raise_a_warning(start_sidecar, spool, logs):
    stats = [{"metadata_id": number, "int64_value": number - 1} for number in range(1, 300_001)]
    scopes = XSpace(planes=[{"name": "/host:__ScopeRangeCallStack__", "stats": stats}])
    put(spool, f"{RUN}/h.xplane.pb", xplane_bytes() + scopes.SerializeToString())
    sidecar = start_sidecar(spool, logs, "--chrome-trace", "--child-memory", "256MiB")
    sidecar.wait_until(lambda: is_shipped(logs, "h", ".trace.json.gz"))
    assert sidecar.http.get("/v1/runs/run/report").json()["error"] is None
    assert " warning " not in sidecar.log
    said = run_profsync("doctor", "--logdir", logs, "--plugin-version", "2.20", "--json").stdout
    assert json.loads(said)["findings"] == []
