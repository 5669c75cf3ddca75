import gzip
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import profsync
from profsync import Code
from tests.support.folders import RUN, files, is_shipped, put, receipt, small_disk, snapshot
from tests.support.processes import run_profsync
from tests.support.traces import (
    XSpace,
    spans_in_json,
    spans_in_xplane,
    trace_json_bytes,
    trace_json_gz_bytes,
    xplane_bytes,
)

XPLANE, JSON_GZ = xplane_bytes(3), trace_json_gz_bytes(4)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    """test_queue.py tests the waits themselves."""
    monkeypatch.setattr("profsync.shipping.queue.QUIET_IF_CUT", 1.0)


def data_files(logs):
    return [name for name in files(logs) if not name.endswith(".profsync.json")]


def test_every_tool_file_is_shipped_byte_for_byte_and_the_source_is_untouched(spool, logs):
    contents = {
        "h.xplane.pb": XPLANE,
        "h.memory_profile.json.gz": gzip.compress(b"{}"),
        "h.kernel_stats.pb": b"",
        "h.new.bin": b"?",
    }
    for name, data in contents.items():
        put(spool, f"{RUN}/{name}", data)
    before = snapshot(spool)
    (host,) = profsync.sync(spool, logs).shipped
    assert (host.run, host.host, host.events) == ("run", "h", 3)
    assert {name: (logs / RUN / name).read_bytes() for name in host.files} == contents
    assert snapshot(spool) == before


def test_running_twice_changes_nothing_even_from_a_copy(spool, logs, tmp_path):
    put(spool, f"nested/{RUN}/h.trace.json.gz", JSON_GZ)
    profsync.sync(spool, logs)
    before = snapshot(logs)
    for source in (spool, shutil.copytree(spool, tmp_path / "copy")):
        again = profsync.sync(source, logs)
        assert (again.shipped, again.unchanged, snapshot(logs)) == ((), 1, before)


@pytest.mark.parametrize(
    ("key", "source", "expected"),
    [
        (f"{RUN}/10.0.0.1:8500.xplane.pb", "", f"{RUN}/10.0.0.1_8500.xplane.pb"),
        (f"plugins/profile/{RUN}/h.xplane.pb", "", f"{RUN}/h.xplane.pb"),
        (f"a/b/{RUN}/h.xplane.pb", "", f"a/b/{RUN}/h.xplane.pb"),
        (f"{RUN}/h.xplane.pb", "plugins/profile", f"{RUN}/h.xplane.pb"),
        (f"{RUN}/h.xplane.pb", RUN, f"{RUN}/h.xplane.pb"),
        ("run/h.xplane.pb", "run", f"{RUN}/h.xplane.pb"),
        ("run/h.xplane.pb", "", f"{RUN}/h.xplane.pb"),
        ("plugins/profile/run.xplane.pb", "", f"{RUN}/run.xplane.pb"),
        (f".profsync/k3f9/{RUN}/h.xplane.pb", "", f"{RUN}/h.xplane.pb"),
        (f"{RUN}/a\nb\udcff é.xplane.pb", "", f"{RUN}/a_b_ é.xplane.pb"),
    ],
)
def test_a_trace_lands_where_tensorboard_looks(spool, logs, key, source, expected):
    put(spool, key, XPLANE)
    profsync.sync(spool / source, logs)
    assert [name for name in files(logs) if name.endswith(".xplane.pb")] == [expected]


def test_a_logdir_given_with_plugins_profile_is_not_doubled(spool, logs):
    put(spool, f"{RUN}/h.xplane.pb", XPLANE)
    profsync.sync(spool, logs / "plugins/profile")
    assert data_files(logs) == [f"{RUN}/h.xplane.pb"]


@pytest.mark.parametrize(
    ("name", "data"), [("w_1.17.pt.trace.json", trace_json_bytes(4)), ("w_1.17.pt.trace.json.gz", JSON_GZ)]
)
def test_a_loose_pytorch_trace_becomes_a_run(spool, logs, name, data):
    put(spool, name, data)
    profsync.sync(spool, logs)
    assert (logs / "plugins/profile/w_1.17" / name).read_bytes() == data
    assert len(spans_in_xplane((logs / "plugins/profile/w_1.17/w_1.17.xplane.pb").read_bytes())) == 4


def test_caches_temporary_files_symlinks_and_running_captures_are_left_out(spool, logs, tmp_path):
    put(spool, f"{RUN}/h.xplane.pb", XPLANE)
    for name in (
        "h.SSTABLE",
        "ALL_HOSTS.op_stats.pb",
        ".cached_tools.json",
        "cache_version.txt",
        "m.hlo_proto.pb",
        "g.xplane.pb.tmp",
        "g.xplane.pb.tmp.4242_1798189509000000",
    ):
        put(spool, f"{RUN}/{name}", XPLANE)
    put(spool, "checkpoint.bin", b"not a profile")
    put(spool, ".profsync/job/intent.json", b"{}")
    put(spool, f".profsync/job/{RUN}/busy.xplane.pb", XPLANE)
    outside = put(tmp_path, "outside/secret.xplane.pb", XPLANE)
    (spool / RUN / "link.xplane.pb").symlink_to(outside)
    (spool / "plugins/profile/linked").symlink_to(outside.parent)
    os.mkfifo(spool / RUN / "pipe.xplane.pb")
    assert profsync.sync(spool, logs).error is None
    assert data_files(logs) == [f"{RUN}/h.xplane.pb"]


def test_a_checkpoint_named_like_the_trace_beside_it_is_neither_shipped_nor_removed(spool, logs):
    for name in ("rank0.xplane.pb", "rank0.pt", "rank0.ckpt.index"):
        put(spool, f"job/{name}", XPLANE)
    assert profsync.sync(spool, logs, remove_shipped=True).error is None
    assert data_files(logs) == ["plugins/profile/job/rank0.xplane.pb"]
    assert data_files(spool) == ["job/rank0.ckpt.index", "job/rank0.pt"]


def test_a_missing_xplane_is_derived_and_a_real_one_replaces_it(spool, logs):
    put(spool, f"{RUN}/h.trace.json.gz", JSON_GZ)
    profsync.sync(spool, logs)
    assert len(spans_in_xplane((logs / RUN / "h.xplane.pb").read_bytes())) == receipt(logs, "h")["events"] == 4
    assert receipt(logs, "h")["files"]["h.xplane.pb"]["derived"]
    put(spool, f"{RUN}/h.xplane.pb", XPLANE)
    profsync.sync(spool, logs)
    assert ((logs / RUN / "h.xplane.pb").read_bytes(), receipt(logs, "h")["events"]) == (XPLANE, 3)


def test_chrome_trace_derives_the_reverse(spool, logs):
    put(spool, f"{RUN}/h.xplane.pb", XPLANE)
    run_profsync("sync", spool, logs, "--chrome-trace")
    assert len(spans_in_json((logs / RUN / "h.trace.json.gz").read_bytes())) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "data", "code"),
    [
        ("bad.xplane.pb", XPLANE[:-5], "truncated"),
        ("bad.xplane.pb", b"", "truncated"),
        ("bad.xplane.pb", b"<html>not found</html>", "damaged"),
        ("bad.trace.json.gz", JSON_GZ[:-9], "truncated"),
        ("bad.trace.json.gz", gzip.compress(b'{"hello": 1}', mtime=0), "not_a_trace"),
    ],
)
def test_a_bad_file_is_reported_holds_up_no_other_and_stays_in_the_source(spool, logs, name, data, code):
    bad = put(spool, f"{RUN}/{name}", data)
    put(spool, f"{RUN}/h.xplane.pb", XPLANE)
    result = profsync.sync(spool, logs, remove_shipped=True)
    assert [(failed.path, failed.error.code) for failed in result.failed] == [(str(bad), code)]
    assert result.error.code.exit_status == 7
    assert files(logs) == [f"{RUN}/h.profsync.json", f"{RUN}/h.xplane.pb"]
    assert files(spool) == [f"{RUN}/{name}"]


def test_an_xplane_past_the_limit_is_refused_at_once(spool, logs):
    huge = put(spool, f"{RUN}/h.xplane.pb", XPLANE)
    os.truncate(huge, 2**31 + 1)
    error = profsync.sync(spool, logs).error
    assert (error.code, logs.exists()) == (Code.LIMIT_EXCEEDED, False)
    assert "2 GiB" in error.message


def test_an_empty_xplane_does_not_stop_the_json_beside_it(spool, logs):
    put(spool, f"{RUN}/h.xplane.pb", b"")
    put(spool, f"{RUN}/h.trace.json.gz", JSON_GZ)
    assert profsync.sync(spool, logs).error.code is Code.PARTIAL
    assert len(spans_in_xplane((logs / RUN / "h.xplane.pb").read_bytes())) == 4


def test_an_idle_workers_xplane_is_not_shipped_as_a_blank_tab(spool, logs):
    put(spool, f"{RUN}/idle.xplane.pb", xplane_bytes(0))
    run_profsync("sync", spool, logs, status=5)
    put(spool, f"{RUN}/h.xplane.pb", XPLANE)
    assert "holds no events" in run_profsync("sync", spool, logs).stderr
    assert data_files(logs) == [f"{RUN}/h.xplane.pb"]


@pytest.mark.parametrize("name", ["h.xplane.pb", "h.unknown.bin"])
def test_a_growing_file_waits_until_it_is_whole(spool, logs, name):
    path = put(spool, f"{RUN}/{name}", XPLANE[:10])

    def grow():
        for at in range(10, len(XPLANE), 30):
            time.sleep(0.15)  # The slow writer is what is tested.
            with path.open("ab") as file:
                file.write(XPLANE[at : at + 30])

    writer = threading.Thread(target=grow)
    writer.start()
    result = profsync.sync(spool, logs)
    writer.join()
    assert (result.error, (logs / RUN / name).read_bytes()) == (None, XPLANE)


def test_a_rewrite_that_keeps_size_and_time_is_not_mistaken_for_the_old_file(spool, logs):
    path = put(spool, f"{RUN}/h.xplane.pb", xplane_bytes(name="first"))
    profsync.sync(spool, logs)
    before = path.stat()
    path.write_bytes(xplane_bytes(name="other"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    profsync.sync(spool, logs, remove_shipped=True)
    assert (logs / RUN / "h__2.xplane.pb").read_bytes() == xplane_bytes(name="other")


def test_a_source_that_is_the_logdir_is_mended_in_place_and_nothing_is_removed(spool, tmp_path):
    original = put(spool, f"plugins/profile/{RUN}/h:1.trace.json.gz", JSON_GZ)
    put(spool, f"{RUN}/h_1.overview_page.pb", b"reply")
    (tmp_path / "alias").symlink_to(spool)
    for source in (spool, spool / "plugins/profile"):
        assert "logdir itself" in run_profsync("sync", source, tmp_path / "alias", "--remove-shipped", status=2).stderr
    profsync.sync(spool, tmp_path / "alias")
    assert data_files(spool / RUN) == ["h_1.overview_page.pb", "h_1.trace.json.gz", "h_1.xplane.pb"]
    before = snapshot(spool)
    assert (profsync.sync(spool, spool).shipped, snapshot(spool), original.read_bytes()) == ((), before, JSON_GZ)


def test_a_logdir_inside_the_source_is_not_shipped_into_itself(spool, tmp_path):
    put(spool, f"{RUN}/h.xplane.pb", XPLANE)
    (tmp_path / "alias").symlink_to(spool)
    for logdir in (spool / "logs", tmp_path / "alias/logs", spool / "logs"):
        profsync.sync(spool, logdir, remove_shipped=True)
    assert data_files(spool) == [f"logs/{RUN}/h.xplane.pb"]


def test_a_dry_run_says_what_it_would_do_and_does_nothing(spool, logs):
    put(spool, f"{RUN}/h.trace.json.gz", JSON_GZ)
    before = snapshot(spool)
    said = run_profsync("sync", spool, logs, "--dry-run", "--remove-shipped").stdout
    assert "would ship run: h" in said
    assert "would remove 1 file" in said
    assert (logs.exists(), snapshot(spool)) == (False, before)


def test_a_full_logdir_is_named_and_loses_nothing(spool, logs):
    put(spool, f"{RUN}/h.xplane.pb", xplane_bytes(20_000))
    with small_disk(logs, "64k"):
        assert "No space left" in run_profsync("sync", spool, logs, "--remove-shipped", status=1).stderr
        assert (list((logs / "plugins/profile").iterdir()), files(spool)) == ([], [f"{RUN}/h.xplane.pb"])


@pytest.mark.parametrize(
    ("source", "logdir", "status", "said"),
    [
        ("typo", "logs", 1, "does not exist"),
        ("file", "logs", 2, "profsync import"),
        (".", "file", 1, "Not a directory"),
        (".", "ftp://x", 2, "s3://"),
    ],
)
def test_a_wrong_place_is_named(tmp_path, source, logdir, status, said):
    put(tmp_path, "file", b"")
    finished = run_profsync("sync", source, logdir, "--json", status=status, cwd=tmp_path)
    assert said in finished.stderr
    assert set(finished.json["error"]) == {"code", "message", "fix"}


def test_a_run_given_as_its_own_logdir_is_mended_in_place(spool):
    put(spool, f"{RUN}/h.trace.json.gz", JSON_GZ)
    put(spool, f"{RUN}/shown:1.xplane.pb", XPLANE)
    run_profsync("sync", spool / RUN, spool / RUN, "--remove-shipped", status=2)
    run_profsync("sync", ".", ".", cwd=spool / RUN)
    assert data_files(spool) == [f"{RUN}/h.trace.json.gz", f"{RUN}/h.xplane.pb", f"{RUN}/shown:1.xplane.pb"]


def test_a_json_trace_that_has_grown_is_derived_again(spool, logs):
    event = b'{"ph": "X", "name": "a", "pid": 1, "tid": 1, "ts": 1, "dur": 1}'
    for data in (b"[" + event, b"[" + event + b"," + event + b"]"):
        put(spool, f"{RUN}/h.trace.json", data)
        profsync.sync(spool, logs)
    assert len(spans_in_xplane((logs / RUN / "h.xplane.pb").read_bytes())) == receipt(logs, "h")["events"] == 2


@pytest.mark.slow
def test_a_file_that_differs_from_the_receipt_beside_it_fails_alone_and_is_not_removed(spool, logs, tmp_path):
    put(tmp_path, f"first/{RUN}/h.xplane.pb", XPLANE)
    put(tmp_path, f"first/{RUN}/h.tool.bin", b"right")
    profsync.sync(tmp_path / "first", spool)
    profsync.sync(spool, logs)
    put(spool, f"{RUN}/h.tool.bin", b"wrong")
    assert profsync.sync(spool, tmp_path / "other").error.code is Code.PARTIAL
    assert data_files(tmp_path / "other") == [f"{RUN}/h.xplane.pb"]
    assert profsync.sync(spool, logs, remove_shipped=True).error.code is Code.PARTIAL
    assert data_files(spool) == [f"{RUN}/h.tool.bin"]


def test_an_xplane_whose_only_plane_viewers_hide_is_no_success_and_one_hidden_among_others_is_a_warning(spool, logs):
    hidden = xplane_bytes(plane="/job:worker")
    put(spool, f"{RUN}/h.xplane.pb", hidden)
    assert (profsync.sync(spool, logs).error.code, logs.exists()) == (Code.HIDDEN_PLANES, False)
    put(spool, f"{RUN}/h.xplane.pb", XPLANE + hidden)
    result = profsync.sync(spool, logs)
    assert (result.error, "profsync import" in result.warnings[0]) == (None, True)


def test_an_xplane_that_report_calls_damaged_is_no_success(spool, logs):
    space = XSpace.FromString(XPLANE)
    event = space.planes[0].lines[0].events[1].SerializeToString()
    path = put(spool, f"{RUN}/h.xplane.pb", XPLANE.replace(event, b"\xff" * len(event)))
    with pytest.raises(profsync.TraceError) as caught:
        profsync.report(path)
    assert caught.value.code is profsync.sync(spool, logs).error.code is Code.DAMAGED
    assert not logs.exists()


@pytest.mark.slow
@pytest.mark.parametrize("skew", [3600, -3600])
def test_a_growing_trace_is_not_removed_whatever_its_writers_clock_says(spool, logs, skew):
    event = b'{"ph": "X", "name": "a", "pid": 1, "tid": 1, "ts": 1, "dur": 1}'
    path = put(spool, f"{RUN}/h.trace.json", b"[" + event, age=skew)
    with path.open("ab", buffering=0) as file, ThreadPoolExecutor() as pool:
        result = pool.submit(profsync.sync, spool, logs, remove_shipped=True)
        for piece in [b"," + event] * 9 + [b"]"]:
            time.sleep(0.1)  # The slow writer is what is tested.
            file.write(piece)
            os.utime(file.fileno(), (time.time() - skew,) * 2)
    assert (result.result().error, files(spool), receipt(logs, "h")["events"]) == (None, [], 10)


@pytest.mark.parametrize("name", ["w.pt.trace.json", "w.trace.json"])
def test_chrome_trace_is_also_derived_from_json_of_another_name(spool, logs, name):
    put(spool, f"{RUN}/{name}", trace_json_bytes(4))
    (host,) = profsync.sync(spool, logs, chrome_trace=True).shipped
    assert sorted(host.files) == sorted([name, "w.trace.json.gz", "w.xplane.pb"])
    assert len(spans_in_json((logs / RUN / "w.trace.json.gz").read_bytes())) == 4


def test_json_that_only_converting_finds_broken_leaves_no_run(spool, logs):
    broken = put(spool, f"{RUN}/h.trace.json.gz", gzip.compress(trace_json_bytes().replace(b'"dur":', b"dur", 1)))
    result = profsync.sync(spool, logs, remove_shipped=True)
    assert (result.shipped, result.error.code, str(broken) in result.error.message) == ((), Code.DAMAGED, True)
    assert (broken.exists(), (logs / RUN).exists()) == (True, False)
    assert (profsync.sync(spool, spool).error.code, broken.exists()) == (Code.PARTIAL, True)


def test_many_small_runs_share_their_syncs_and_a_bad_one_fails_alone(spool, logs):
    for number in range(60):
        put(spool, f"plugins/profile/run{number}/h.xplane.pb", xplane_bytes(number + 1))
    put(logs, "plugins/profile/run7", b"a file in the way")
    result = profsync.sync(spool, logs)
    assert (len(result.shipped), ["run7" in failed.path for failed in result.failed]) == (59, [True])
    for number in set(range(60)) - {7}:
        run = f"plugins/profile/run{number}"
        assert files(logs / run) == ["h.profsync.json", "h.xplane.pb"]
        assert (is_shipped(logs, "h", run=run), receipt(logs, "h", run)["events"]) == (True, number + 1)
