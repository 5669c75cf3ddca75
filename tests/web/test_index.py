"""The list behind the page, and its reports, without a browser."""

import os
import random
import shutil
import threading

import obstore
import pytest

from profsync import limits
from profsync.child import ChildRunner
from profsync.logdir.layout import Run
from profsync.logdir.location import open_logdir
from profsync.store.folder import FolderStore
from profsync.web import index, reports
from profsync.web.index import Query, RunIndex
from profsync.web.runs import Captures, Runs
from tests.support.folders import put, put_run, run_files
from tests.support.processes import wait_until
from tests.support.traces import xplane_bytes

START = 1_700_000_000
TRACE = {"h": xplane_bytes()}


@pytest.fixture(autouse=True)
def _no_rest(monkeypatch):
    monkeypatch.setattr(index, "_REST", 0)
    monkeypatch.setattr(index, "_REST_PER_SECOND", 0)


class Watched(FolderStore):
    def __init__(self, root):
        super().__init__(root)
        self.reads, self.answers = [], threading.Event()
        self.answers.set()

    def read(self, key):
        self.reads.append(key)
        self.answers.wait(60)
        return super().read(key)


def settled(runs, query):
    found = wait_until(lambda: (found := runs.find(query)).total is not None and not found.unread and found)
    return [run.run for run in found.runs]


@pytest.mark.parametrize("is_mirror", [False, True])
def test_the_newest_come_first_whatever_their_names_and_whenever_they_were_copied(logs, is_mirror):
    names = [f"{prefix}run{number}" for prefix in ("", "team/") for number in range(100)]
    random.Random(0).shuffle(names)
    for age, name in enumerate(names):
        folder = put_run(logs, name, START - 60 * age, TRACE, {"release": f"v{age // 15}"})
        if is_mirror:
            os.utime(folder, (START + age,) * 2)
    runs = RunIndex(store := Watched(logs))
    assert settled(runs, Query(limit=10)) == names[:10]
    assert len(store.reads) == 200 if is_mirror else len(store.reads) <= 22
    assert settled(runs, Query(labels={"release": "v1"})) == names[15:30]
    assert settled(runs, Query("TEAM/ release=v13")) == [name for name in names[195:] if "/" in name]
    assert len(store.reads) == 200


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_a_run_that_comes_grows_or_goes_is_noticed(request, kind, logs):
    bucket = request.getfixturevalue("s3") if kind == "s3" else None

    def write(*run):
        for key, data in run_files(*run).items():
            obstore.put(bucket.store(), key, data) if bucket else put(logs, key, data)

    def shows(expected):
        wait_until(lambda: [(run.run, run.hosts) for run in runs.find(Query()).runs] == expected)

    runs = RunIndex(open_logdir(bucket.url if bucket else logs))
    write("b", START, TRACE)
    write("a", START + 1, TRACE)
    shows([("a", ("h",)), ("b", ("h",))])
    write("b", START + 2, {"late": xplane_bytes()})
    shows([("b", ("h", "late")), ("a", ("h",))])
    if bucket:
        obstore.delete(bucket.store(), list(run_files("a", START, TRACE)))
    else:
        shutil.rmtree(logs / "plugins/profile/a")
    shows([("b", ("h", "late"))])


def test_a_logdir_that_hangs_is_told_with_what_was_known_and_takes_one_thread(logs, monkeypatch):
    put_run(logs, "known", START, TRACE)
    runs = RunIndex(store := Watched(logs))
    assert settled(runs, Query()) == ["known"]
    monkeypatch.setattr(index, "_SILENT", 0.5)
    store.answers.clear()
    put_run(logs, "new", START + 1, TRACE)
    found = wait_until(lambda: (found := runs.find(Query())).error and found)
    assert ([run.run for run in found.runs], found.error.message) == (["known"], f"{logs} does not answer")
    assert len(store.reads) == 2
    store.answers.set()
    wait_until(lambda: not (found := runs.find(Query())).error and len(found.runs) == 2)


class Counting(ChildRunner):
    calls = 0

    def call(self, *args, **options):
        self.calls += 1
        return super().call(*args, **options)


def test_a_run_is_analysed_once_until_it_changes_and_never_ahead_if_big_or_during_a_capture(logs, monkeypatch):
    def summaries():
        return {row.run: row.summary for row in runs.overview(Query()).runs}

    monkeypatch.setattr(reports, "AHEAD_BYTES", 1000)
    put_run(logs, "small", START, TRACE)
    put_run(logs, "big", START + 1, {"h": xplane_bytes(100)})
    child, captures, capturing = Counting(limits.GIB), Captures(), [True]
    captures.is_running = lambda: bool(capturing)
    runs = Runs(FolderStore(logs), child, limits.JSON_BYTES, captures)
    wait_until(lambda: len(summaries()) == 2)
    wait_until(lambda: "summaries" not in [thread.name for thread in threading.enumerate()])
    assert child.calls == 0

    capturing.clear()
    assert wait_until(lambda: summaries()["small"]).p99_ms == 1
    assert b"3 requests" in runs.report(Run("", "small"), None, as_html=True)
    assert (child.calls, summaries()["big"]) == (1, None)
    put_run(logs, "small", START + 2, {"h": xplane_bytes(4)})
    assert b"4 requests" in runs.report(Run("", "small"), None, as_html=True)
    runs.report(Run("", "big"), None, as_html=False)
    assert summaries()["big"].p50_ms == 1


def test_where_a_listing_is_slow_the_last_one_serves_and_the_sidecars_own_runs_do_not_wait(logs, monkeypatch):
    monkeypatch.setattr(index, "_QUICK", 0)
    monkeypatch.setattr(index, "_REST", 60)
    put_run(logs, "first", START, TRACE)
    captures = Captures()
    runs = Runs(FolderStore(logs), ChildRunner(limits.GIB), limits.JSON_BYTES, captures)

    def listed():
        return [info.run for info in runs.page(None, None, 50).runs]

    assert listed() == ["first"]
    for name in ("own", "others"):
        put_run(logs, name, START + 1, TRACE)
    captures.published = lambda: [Run("", "own"), Run("", "pruned")]
    assert listed() == ["own", "first"]
    monkeypatch.setattr(index, "_STALE", 0)
    assert listed() == ["own", "others", "first"]
