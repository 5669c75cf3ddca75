import signal
import sys
import time

import pytest

import profsync
from profsync.logdir.catalog import list_runs, read_logdir
from profsync.logdir.layout import Run
from profsync.logdir.location import open_store
from profsync.logdir.prune import prune
from profsync.logdir.receipts import FileRecord, Receipt, encode, pruned_digests
from tests.support.folders import RUN, files, put, small_disk, snapshot
from tests.support.processes import run, run_profsync
from tests.support.traces import xplane_bytes

DAY = 86400


@pytest.fixture
def spool(tmp_path):
    for days in (1, 10, 40):
        put(tmp_path / "spool", f"plugins/profile/aged{days}/h.xplane.pb", xplane_bytes(days), age=days * DAY)
    return tmp_path / "spool"


@pytest.fixture
def logs(spool, tmp_path):
    profsync.sync(spool, tmp_path / "logs")
    return tmp_path / "logs"


def names(location):
    return [info.run for info in list_runs(open_store(location))]


@pytest.mark.parametrize(
    ("rules", "left"),
    [
        (["--keep", "1"], ["aged1"]),
        (["--older-than", "30d"], ["aged1", "aged10"]),
        (["--keep", "2", "--older-than", "5d"], ["aged1", "aged10"]),
        (["--keep", "0"], []),
    ],
)
def test_a_run_goes_only_when_it_is_past_every_rule(logs, rules, left):
    run_profsync("prune", logs, *rules, "--min-age", "0s")
    assert names(logs) == left == sorted(path.name for path in (logs / "plugins/profile").iterdir())


def test_a_pruned_run_is_not_shipped_again_but_new_data_under_its_name_is(store, spool):
    profsync.sync(spool, store.location)
    prune(store, keep=1, older_than=None, min_age=0, dry_run=False, now=time.time() + 5)
    again = profsync.sync(spool, store.location, remove_shipped=True)
    assert (again.shipped, len(again.removed), "aged10 was pruned" in again.warnings[0]) == ((), 1, True)
    assert names(store.location) == ["aged1"]
    put(spool, "plugins/profile/aged40/h.xplane.pb", xplane_bytes(7))
    assert [host.run for host in profsync.sync(spool, store.location).shipped] == ["aged40"]


def test_only_listed_files_and_caches_are_removed(logs):
    for name in ("h.overview_page.pb", "notes.txt", "h.SSTABLE", "ALL_HOSTS.op_stats.pb"):
        put(logs, f"plugins/profile/aged40/{name}", b"x")
    put(logs, "plugins/profile/by-the-button/h.xplane.pb", b"x", age=99 * DAY)
    result = run_profsync("prune", logs, "--older-than", "0s", "--min-age", "0s", "--json").json
    assert [spared["run"] for spared in result["spared"]] == ["by-the-button"]
    assert files(logs / "plugins/profile") == [
        "aged40/h.overview_page.pb",
        "aged40/notes.txt",
        "by-the-button/h.xplane.pb",
    ]


def test_very_recent_runs_and_those_labelled_keep_are_spared(logs, spool):
    trace = spool / "plugins/profile/aged1/h.xplane.pb"
    run_profsync("import", trace, "--logdir", logs, "--name", "kept", "--label", "keep=true")
    assert run_profsync("prune", logs, "--keep", "0", "--json").json["removed"] == []
    assert "spared kept: it is labelled keep" in run_profsync("prune", logs, "--keep", "0", "--min-age", "0s").stdout
    assert names(logs) == ["kept"]


def test_a_dry_run_changes_nothing(logs):
    before = snapshot(logs)
    assert "would remove 3 runs" in run_profsync("prune", logs, "--keep", "0", "--min-age", "0s", "--dry-run").stdout
    assert snapshot(logs) == before


def test_prune_needs_a_rule(logs):
    assert "--keep" in run_profsync("prune", logs, status=2).stderr


def test_ls_shows_time_hosts_events_size_and_labels_as_text(logs, spool):
    trace = spool / "plugins/profile/aged10/h.xplane.pb"
    run_profsync("import", trace, "--logdir", logs, "--name", "new", "--label", "note=\x1b[31m[red]")
    header, newest, *_ = run_profsync("ls", logs).stdout.splitlines()
    assert header.split() == ["RUN", "TIME", "(UTC)", "HOSTS", "EVENTS", "SIZE", "LABELS"]
    assert newest.split()[3:] == ["h", "10", str(trace.stat().st_size), "B", "note=\\x1b[31m[red]"]
    assert "does not exist" in run_profsync("ls", logs / "typo", status=1).stderr


def test_a_full_logdir_is_freed_and_what_was_pruned_is_remembered(spool, tmp_path):
    with small_disk(logs := tmp_path / "small"):
        profsync.sync(spool, logs)
        with pytest.raises(OSError, match="No space"):
            (logs / "filler").write_bytes(bytes(2**21))
        run_profsync("prune", logs, "--keep", "1", "--min-age", "0s")
        assert (len(names(logs)), profsync.sync(spool, logs).shipped) == (1, ())


def test_a_logdir_with_no_room_for_a_claim_gains_no_empty_run(spool, tmp_path):
    with small_disk(logs := tmp_path / "small"):
        with pytest.raises(OSError, match="No space"):
            (logs / "filler").write_bytes(bytes(2**21))
        assert len(profsync.sync(spool, logs).failed) == 3
        assert list((logs / "plugins/profile").iterdir()) == []


def test_temporary_files_that_version_0_1_shipped_go_with_their_run(tmp_path):
    shipped = {"h": ["h.xplane.pb", "h.xplane.pb.tmp.1_2"], "g.xplane.pb": ["g.xplane.pb.tmp.3_4"]}
    for host, listed in shipped.items():
        records = {name: FileRecord(put(tmp_path, f"{RUN}/{name}", b"x").stat().st_size, name) for name in listed}
        put(
            tmp_path, f"{RUN}/{host}.profsync.json", encode(Receipt(origin=host, time="", complete=True, files=records))
        )
    put(tmp_path, f"{RUN}/h.xplane.pb.tmp.5_6", b"no receipt lists it")
    store = open_store(tmp_path)
    prune(store, keep=0, older_than=None, min_age=0, dry_run=False, now=time.time() + 1)
    assert files(tmp_path / RUN) == ["h.xplane.pb.tmp.5_6"]
    assert pruned_digests(store, Run("", "run")) == {*shipped["h"], *shipped["g.xplane.pb"]}


def test_slots_that_cannot_be_removed_do_not_hide_what_was_pruned(logs):
    put(logs, ".profsync/triggers", b"in the way")
    result = prune(open_store(logs), keep=2, older_than=None, min_age=0, dry_run=False, now=time.time() + 1)
    assert ([run.run for run in result.removed], result.error) == (["aged40"], None)


DIES_IN_MID_UPLOAD = """
import os, sys, profsync
write = os.write
def die(descriptor, data):
    if len(data) > 50_000:
        write(descriptor, data[:50_000])
        os.kill(os.getpid(), 9)
    return write(descriptor, data)
os.write = die
profsync.sync(*sys.argv[1:])
"""


def test_what_a_killed_upload_left_is_mentioned_and_then_removed(logs, tmp_path):
    put(tmp_path, f"dead/{RUN}/pod.xplane.pb", xplane_bytes(20_000))
    run([sys.executable, "-c", DIES_IN_MID_UPLOAD, tmp_path / "dead", logs], status=-signal.SIGKILL)
    left = files(logs / RUN)
    listed = run_profsync("ls", logs, "--json").json
    assert [(u["run"], u["hosts"], sorted(u["leftovers"])) for u in listed["unfinished"]] == [("run", ["pod"], left)]
    assert (len(left), len(listed["runs"])) == (2, 3)
    assert f"profsync prune {logs} --unfinished" in run_profsync("ls", logs).stderr
    assert [f["code"] for f in run_profsync("doctor", "--logdir", logs, "--json").json["findings"]] == [
        "unfinished_upload"
    ]
    assert "may still go on" in run_profsync("prune", logs, "--unfinished").stdout
    run_profsync("prune", logs, "--unfinished", "--min-age", "0s", "--dry-run")
    assert files(logs / RUN) == left
    assert "unfinished upload left in run" in run_profsync("prune", logs, "--unfinished", "--min-age", "0s").stdout
    assert ((logs / RUN).exists(), len(names(logs))) == (False, 3)


def test_a_dead_claim_is_removed_unless_a_whole_file_arrived_under_it(store):
    claim = encode(Receipt(origin="gone", time="2026-01-01T00:00:00.000Z"))
    for name, data in {"a.profsync.json": claim, "b.profsync.json": claim, "b.xplane.pb": b"x"}.items():
        store.put(f"{RUN}/{name}", [data], replace=False)
    store.put(f"{RUN}/c.profsync.json", [], replace=False)
    result = prune(store, keep=9, older_than=None, min_age=0, dry_run=False, now=time.time() + 5)
    assert [upload.leftovers for upload in result.unfinished] == [("a.profsync.json", "c.profsync.json")]
    (upload,) = read_logdir(store).unfinished.values()
    assert sorted(store.list(RUN).files) == ["b.profsync.json", "b.xplane.pb"]
    assert "files may be missing" in upload.explain(store.location)[0]


def test_an_upload_that_is_alive_is_left_alone_however_old(tmp_path):
    store = open_store(tmp_path)

    def chunks():
        yield b"a"
        assert prune(store, keep=0, older_than=None, min_age=0, dry_run=False, now=time.time() + DAY).unfinished == ()
        yield b"b"

    store.put(f"{RUN}/h.xplane.pb", chunks(), replace=False)
    assert store.read(f"{RUN}/h.xplane.pb") == b"ab"


def test_a_prefix_may_be_named_plugins(tmp_path):
    for prefix in ("", "plugins/", "plugins/a/", "a/plugins/", "profile/", "plugins/profile/"):
        put(tmp_path, f"{prefix}{RUN}/h.xplane.pb", b"x")
    assert sorted(names(tmp_path)) == ["a/plugins/run", "plugins/a/run", "plugins/run", "profile/run", "run"]
