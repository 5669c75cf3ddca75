import time

import pytest

import profsync
from profsync.logdir.catalog import list_runs
from profsync.logdir.location import open_store
from profsync.logdir.prune import prune
from tests.support.folders import files, put, snapshot
from tests.support.processes import run_profsync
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
