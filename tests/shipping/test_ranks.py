"""One capture is one run, with its ranks on one clock."""

import gzip
import json
import shutil

import pytest

import profsync
from profsync.shipping.imports import import_files
from tests.support.folders import files, is_shipped, put, snapshot
from tests.support.processes import run_profsync
from tests.support.traces import spans_in_xplane

SECOND = 1_773_709_742


def rank(starts_ms=0, *, packed=True):
    event = {
        "ph": "X",
        "cat": "cpu_op",
        "name": "aten::mm",
        "pid": 7,
        "tid": 7,
        "ts": 1e12 + starts_ms * 1e3,
        "dur": 90,
    }
    data = json.dumps({"baseTimeNanoseconds": 1_767_189_312 * 10**9, "traceEvents": [event]}).encode()
    return gzip.compress(data, mtime=0) if packed else data


def timed(worker, seconds):
    return f"{worker}.{round((SECOND + seconds) * 1000)}000000"


def vllm(number, seconds, job=""):
    return timed(f"{job}dp0_pp0_tp{number}_dcp0_ep{number}_rank{number}", seconds)


def write(folder, hosts):
    for host in hosts:
        put(folder, host + (".trace.json.gz" if "-TP-" in host or "merged" in host else ".pt.trace.json.gz"), rank())


def runs(logs):
    """Each run's hosts that have an XPlane, by the run's label."""
    found = {}
    for path in logs.rglob("*.xplane.pb"):
        label = str(path.parent.relative_to(logs)).replace("plugins/profile/", "")
        found.setdefault(label, set()).add(path.name.removesuffix(".xplane.pb"))
    return found


def starts_ms(logs):
    spans = {path.name.split(".")[0]: spans_in_xplane(path.read_bytes()) for path in logs.rglob("*.xplane.pb")}
    return {host: span.start_ps / 1e9 for host, (span,) in spans.items()}


CAPTURES = {
    "vllm": [[vllm(0, 0), vllm(1, 0.3), timed("pod_12.async_llm", 40)]],
    "vllm twice within seconds": [[vllm(0, 0), vllm(1, 0.3)], [vllm(0, 4), vllm(1, 4.1)]],
    "vllm with two prefixes": [[vllm(0, 0, "warm_")], [vllm(1, 1, "load_")]],
    "two old vllm instances": [[timed(f"{name}-rank-{n}", n) for n in (0, 1)] for name in ("a", "b")],
    "sglang": [
        [f"{id_}-TP-{n}-{stage}" for n in (0, 1) for stage in ("EXTEND", "DECODE")] for id_ in ("17592.9", "17593.1")
    ],
    "sglang merged": [["x-17592.9-TP-0-DP-0", "x-17592.9-TP-0-DP-1"], ["merged-17592.9"]],
    "torchrun": [[timed("node_11", 0), timed("node_12", 0.2)]],
    "a script run twice": [[timed("node_11", 0)], [timed("node_95", 30)]],
    "steps": [[f"step{step}_rank{n}" for n in (0, 1)] for step in (10, 20)],
}


def hosts_of(case):
    return [host for capture in CAPTURES[case] for host in capture]


@pytest.mark.parametrize("folder", ["", "traces/job"])
@pytest.mark.parametrize("case", CAPTURES)
def test_each_capture_is_one_run_and_stays_so(spool, logs, case, folder):
    write(spool / folder, hosts_of(case))
    assert profsync.sync(spool, logs).error is None
    assert sorted(map(sorted, runs(logs).values())) == sorted(map(sorted, CAPTURES[case]))
    before = snapshot(logs)
    assert (profsync.sync(spool, logs).shipped, snapshot(logs)) == ((), before)


@pytest.mark.parametrize("folder", ["", "traces/job"])
@pytest.mark.parametrize("case", ["vllm", "vllm twice within seconds", "sglang", "torchrun", "steps"])
def test_a_rank_joins_those_that_have_already_left_the_source(spool, logs, case, folder):
    for host in hosts_of(case):
        shutil.rmtree(spool, ignore_errors=True)
        write(spool / folder, [host])
        profsync.sync(spool, logs)
    assert sorted(map(sorted, runs(logs).values())) == sorted(map(sorted, CAPTURES[case]))


def test_a_lone_file_and_a_folder_of_one_capture_keep_their_usual_names(spool, logs):
    write(spool, [vllm(0, 0)])
    write(spool / "a/job", [vllm(0, 0), vllm(1, 0)])
    write(spool / "b", ["17592.9-TP-0"])
    profsync.sync(spool, logs)
    assert runs(logs).keys() == {vllm(0, 0), "a/job", "b"}


def test_what_was_shipped_or_pruned_under_the_names_of_version_0_1_is_not_shipped_again(spool, logs, monkeypatch):
    write(spool, [vllm(0, 0), vllm(1, 0)])
    write(spool / "sglang", hosts_of("sglang"))
    with monkeypatch.context() as patch:
        patch.setattr("profsync.spool.ranks.part_of", lambda host: None)
        profsync.sync(spool, logs)
    assert runs(logs).keys() == {vllm(0, 0), vllm(1, 0), "sglang"}
    before = snapshot(logs)
    assert (profsync.sync(spool, logs).shipped, snapshot(logs)) == ((), before)
    run_profsync("prune", logs, "--keep", "0", "--min-age", "0s")
    assert (profsync.sync(spool, logs).shipped, runs(logs)) == ((), {})


def test_a_gathered_run_that_was_pruned_is_not_shipped_again(spool, logs):
    write(spool, hosts_of("vllm twice within seconds"))
    profsync.sync(spool, logs)
    run_profsync("prune", logs, "--keep", "0", "--min-age", "0s")
    assert (profsync.sync(spool, logs).shipped, runs(logs)) == ((), {})


def test_a_ranks_plain_json_is_shipped_only_if_it_is_a_trace(spool, logs):
    put(spool, "iteration_10/rank0_trace.json.gz", rank())
    put(spool, "iteration_10/rank-1.json", rank(packed=False))
    put(spool, "iteration_10/metrics_rank0.json", b'{"loss": 1.5}')
    put(spool, "iteration_20/rank0_trace.json.gz", b"no gzip")
    result = profsync.sync(spool, logs, remove_shipped=True)
    assert runs(logs) == {"iteration_10": {"rank0_trace", "rank-1"}}
    assert [file.path for file in result.failed] == [f"{spool}/iteration_20/rank0_trace.json.gz"]
    assert files(spool) == ["iteration_10/metrics_rank0.json", "iteration_20/rank0_trace.json.gz"]


@pytest.mark.parametrize("arrivals", [["012"], ["0", "1", "2"], ["2", "1", "0"]])
def test_ranks_share_a_clock_in_whatever_order_they_arrive(spool, logs, tmp_path, arrivals):
    for numbers in arrivals:
        for number in numbers:
            put(spool, f"rank{number}.json.gz", rank(500 * int(number)))
        assert profsync.sync(spool, logs).error is None
        assert profsync.sync(logs, tmp_path / "mirror").error is None
    assert starts_ms(logs) == starts_ms(tmp_path / "mirror") == {"rank0": 0, "rank1": 500, "rank2": 1000}


def test_ranks_that_already_lie_in_a_run_are_lined_up_there(logs):
    for number in (0, 1):
        put(logs, f"plugins/profile/job/rank{number}.pt.trace.json.gz", rank(500 * number))
    assert profsync.sync(logs, logs).error is None
    assert (runs(logs).keys(), starts_ms(logs)) == ({"job"}, {"rank0": 0, "rank1": 500})
    before = snapshot(logs)
    assert (profsync.sync(logs, logs).shipped, snapshot(logs)) == ((), before)


def test_import_lines_up_ranks_but_not_other_files_or_other_clocks(spool, logs):
    given = {"rank1": 500, "rank0": 0, "rank2": 3_600_000, "after": 9000}
    import_files([put(spool, f"{name}.json.gz", rank(ms)) for name, ms in given.items()], logs)
    assert starts_ms(logs) == {"rank0": 0, "rank1": 500, "rank2": 0, "after": 0}


def test_the_doctor_is_content_once_ranks_are_gathered_in_place(logs):
    write(logs, CAPTURES["vllm"][0])
    assert profsync.sync(logs, logs).error is None
    assert (
        json.loads(run_profsync("doctor", "--logdir", logs, "--plugin-version", "2.20", "--json").stdout)["findings"]
        == []
    )


def test_the_sidecar_gathers_ranks_that_come_apart_and_the_viewer_shows_who_was_late(
    start_sidecar, start_viewer, spool, logs
):
    late, early = vllm(1, 0), vllm(0, 7)
    sidecar = start_sidecar(spool, logs, "--remove-shipped")
    for host, ms in ((late, 500), (early, 0)):
        path = put(spool, f"{host}.pt.trace.json.gz", rank(ms))
        sidecar.wait_until(lambda path=path: not path.exists())
        assert is_shipped(logs, host, run=f"plugins/profile/{late}")
    viewer = start_viewer(logs)
    assert viewer.runs() == [late]
    assert [viewer.spans(late, host, "aten::mm")[0]["ts"] for host in (early, late)] == [0, 500_000]
