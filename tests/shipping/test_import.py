from profsync.shipping.derive import Formats
from profsync.shipping.imports import import_files
from tests.support.folders import RUN, files, put, receipt, snapshot
from tests.support.processes import run_profsync
from tests.support.traces import XSpace, trace_json_bytes, trace_json_gz_bytes, xplane_bytes


def test_each_file_becomes_a_host_and_its_original_is_kept(tmp_path, logs):
    given = [
        put(tmp_path, "a/rank 0.pt.trace.JSON", trace_json_bytes(4)),
        put(tmp_path, "b/rank 0.xplane.pb", xplane_bytes(5)),
    ]
    result = run_profsync("import", *given, "--logdir", logs, "--name", "run", "--json").json
    assert [(host["host"], host["events"]) for host in result["shipped"]] == [("rank_0", 4), ("rank_0__2", 5)]
    assert (logs / RUN / "rank_0.source.json").read_bytes() == given[0].read_bytes()
    assert (logs / RUN / "rank_0__2.xplane.pb").read_bytes() == given[1].read_bytes()
    before = snapshot(logs)
    run_profsync("import", *given, "--logdir", logs, "--name", "run")
    assert snapshot(logs) == before
    run_profsync("import", *given, "--logdir", logs, "--name", "run", "--label", "keep=true")
    assert receipt(logs, "rank_0")["labels"] == {"keep": "true"}


def test_an_xplane_that_would_crash_a_viewer_gets_a_host_plane(tmp_path, logs):
    given = put(tmp_path, "h.xplane.pb", xplane_bytes(plane="/device:GPU:0"))
    run_profsync("import", given, "--logdir", logs, "--name", "run")
    assert "/host:CPU" in [plane.name for plane in XSpace.FromString((logs / RUN / "h.xplane.pb").read_bytes()).planes]
    assert (logs / RUN / "h.source.pb").read_bytes() == given.read_bytes()


def test_bad_files_leave_nothing_behind_and_stop_no_other(tmp_path, logs):
    bad = [
        put(tmp_path, "cut.xplane.pb", xplane_bytes()[:-3]),
        put(tmp_path, "c.json", b'{"a": 1}'),
        tmp_path / "typo",
        tmp_path,
    ]
    assert len(run_profsync("import", *bad, "--logdir", logs, "--json", status=1).json["failed"]) == 4
    assert not logs.exists()
    run_profsync("import", *bad, put(tmp_path, "h.pb", xplane_bytes()), "--logdir", logs, "--name", "run", status=7)
    assert files(logs) == [f"{RUN}/h.profsync.json", f"{RUN}/h.xplane.pb"]


def test_a_raised_limit_holds_for_the_packed_original_too(tmp_path, logs, monkeypatch):
    given = put(tmp_path, "h.json.gz", trace_json_gz_bytes(50))
    monkeypatch.setitem(Formats.__init__.__kwdefaults__, "max_json_bytes", 100)
    assert import_files([given], logs, name="run", max_json_bytes=100).error.code == "limit_exceeded"
    assert import_files([given], logs, name="run", max_json_bytes=10**6).error is None
    assert (logs / RUN / "h.source.json.gz").read_bytes() == given.read_bytes()
