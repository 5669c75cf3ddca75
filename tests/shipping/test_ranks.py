"""One capture is one run, with its ranks on one clock."""

import json
import shutil
from hashlib import sha256

import obstore
import pytest

import profsync
from profsync.shipping.imports import import_files
from profsync.spool.ranks import hosts_in_logdir
from profsync.store.folder import FolderStore
from tests.support.folders import files, is_shipped, put, snapshot
from tests.support.processes import run_profsync
from tests.support.ranks import rank, recorded, timed
from tests.support.traces import spans_in_xplane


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


RECORDINGS = {
    "one worker name": [{timed("r0-2023", 2 + n / 10): recorded(0, n, 3) for n in range(3)}],
    "written late": [{timed(f"node_{n}", late): recorded(0, n, 3) for n, late in enumerate((2, 13, 3000))}],
    "no ranks, but one time": [{timed("node_1", 2): recorded(0), timed("node_2", 30): recorded(0.1)}],
    "back to back": [{timed(f"node_{n}", at + 2 + 9 * n): recorded(at, n) for n in (0, 1)} for at in (0, 1.1, 2.2)],
    "stages of one process": [
        {timed("fit-validation_step", 1): recorded(0)},
        {timed("fit-training_step", 3): recorded(2)},
    ],
    "two jobs at once": [
        {timed(f"a{n}", 2): recorded(0, n, 2) for n in (0, 1)},
        {timed(f"b{n}", 2): recorded(0, n, 4) for n in (2, 3)},
    ],
    "a job beside vllm": [
        {vllm(0, 2): recorded(0, 0), timed("pod_1.async_llm", 2): recorded(0)},
        {timed("train_rank1", 3): recorded(0.5, 1)},
    ],
    "vllm's engines": [{timed(f"dp{n}_pp0_tp0_dcp0_ep0_rank0", 2): recorded(0, 0, 1) for n in (0, 1)}],
    "no sign in the names": [{"left": recorded(0, 0), "right": recorded(0, 1)}],
}


def put_all(folder, traces):
    return [put(folder, f"{host}.pt.trace.json.gz", data) for host, data in traces.items()]


def traces_of(case):
    return {host: data for capture in RECORDINGS[case] for host, data in capture.items()}


@pytest.mark.parametrize("folder", ["", "traces/job"])
@pytest.mark.parametrize("case", RECORDINGS)
def test_what_the_files_say_of_themselves_decides_together_or_one_at_a_time(spool, logs, tmp_path, case, folder):
    wanted = sorted(map(sorted, RECORDINGS[case]))
    put_all(spool / folder, traces_of(case))
    assert profsync.sync(spool, logs).error is None
    assert sorted(map(sorted, runs(logs).values())) == wanted
    before = snapshot(logs)
    assert (profsync.sync(spool, logs).shipped, snapshot(logs)) == ((), before)

    for host, data in sorted(traces_of(case).items(), key=lambda item: item[0].rpartition(".")[2]):
        shutil.rmtree(spool)
        put_all(spool / folder, {host: data})
        profsync.sync(spool, tmp_path / "apart")
    assert sorted(map(sorted, runs(tmp_path / "apart").values())) == wanted


@pytest.mark.parametrize("remove_shipped", [False, True])
def test_a_later_capture_under_the_same_names_is_another_run_and_is_pruned_for_good(spool, logs, remove_shipped):
    for at in (0, 3600):
        for number in (0, 1):
            put(spool, f"job/rank{number}.pt.trace.json.gz", recorded(at, number))
        profsync.sync(spool, logs, remove_shipped=remove_shipped)
    assert list(runs(logs).values()) == [{"rank0", "rank1"}] * 2

    for path in spool.rglob("*.gz"):
        path.touch()
    assert (profsync.sync(spool, logs).shipped, len(runs(logs))) == ((), 2)
    run_profsync("prune", logs, "--keep", "0", "--min-age", "0s")
    assert (profsync.sync(spool, logs).shipped, runs(logs)) == ((), {})


def test_a_damaged_rank_belongs_to_the_run_of_those_that_were_written_with_it(logs):
    for number, data in enumerate([recorded(0, 0, of=3), recorded(0, 1, of=3), recorded(0, 2, of=3)[:-30]]):
        put(logs, f"{timed(f'node_{number}', 1 + number)}.pt.trace.json.gz", data)
    assert len({host.run for host in hosts_in_logdir(FolderStore(logs), print)}) == 1


def test_another_folders_capture_is_never_joined(spool, logs):
    put_all(spool / "vllm", {timed("rank0", at + 2): recorded(at, 0) for at in (0, 10)})
    profsync.sync(spool, logs)
    other = timed("train_rank1", 2)
    put_all(spool, {other: recorded(0, 1)})

    assert [(host.run, host.host) for host in profsync.sync(spool, logs).shipped] == [(other, other)]


def test_ranks_are_gathered_and_lined_up_in_a_bucket_and_from_one(s3, spool, logs, tmp_path):
    late, early = timed("late", 2), timed("early", 15)
    traces = {late: recorded(0.5, 1), early: recorded(0, 0)}
    for host, data in traces.items():
        (path,) = put_all(spool, {host: data})
        assert profsync.sync(spool, f"{s3.url}/logs").error is None
        obstore.put(s3.store(), f"loose/{path.name}", data)
        path.unlink()

    for source, target in ((f"{s3.url}/logs", logs), (f"{s3.url}/loose", tmp_path / "from-loose")):
        assert profsync.sync(source, target).error is None
        assert (len(runs(target)), starts_ms(target)) == (1, {"early": 0, "late": 500})
        assert profsync.sync(source, target).shipped == ()


def test_version_0_1_finds_gathered_ranks_in_the_tombstones_that_it_heeds(spool, logs):
    paths = put_all(spool, traces_of("one worker name"))
    profsync.sync(spool, logs)

    tombstones = {found["run"]: found["sha256"] for found in map(read_json, logs.glob(".profsync/pruned/*"))}
    usual = {path.name.removesuffix(".pt.trace.json.gz"): [sha256(path.read_bytes()).hexdigest()] for path in paths}
    assert tombstones == usual

    shutil.rmtree(logs / "plugins")  # That is no prune.
    assert len(profsync.sync(spool, logs).shipped) == 3


def read_json(path):
    return json.loads(path.read_text())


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
        patch.setattr("profsync.spool.ranks._may_be_part", lambda host: False)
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


def test_import_knows_ranks_by_what_they_say(spool, logs):
    import_files([put(spool, "b.json.gz", recorded(0.5, 1)), put(spool, "a.json.gz", recorded(0, 0))], logs)
    assert starts_ms(logs) == {"a": 0, "b": 500}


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
