"""Which rank holds up the others."""

import json

import pytest

from profsync.analysis.report import report
from profsync.errors import UsageError
from tests.analysis.scenes import SCRIPT, says
from tests.support.gpu_loops import COMPUTE, LOADER, Loop


def ranks(load=(0, 0, 0), compute=(10, 10, 10), exchange=1, steps=4):
    """Each takes its own milliseconds over each, and then all sum their gradients."""
    loops = [Loop(rank, pid=10 + rank, gpu=rank) for rank in range(len(load))]
    for _ in range(steps):
        marks = [loop.step() for loop in loops]
        for loop, mark, loading, computing in zip(loops, marks, load, compute, strict=True):
            mark.__enter__()
            loop.spend(loading * 1000, LOADER)
            for kernel in ("gemm", "softmax", "norm"):
                loop.launch(kernel, computing * 1000 // 3)
        last = max(loop.free[COMPUTE] for loop in loops)
        for loop, mark in zip(loops, marks, strict=True):
            loop.all_reduce(exchange * 1000, until=last)
            loop.item()
            mark.__exit__(None, None, None)
    return loops


def run_of(folder, loops, **options):
    for loop in loops:
        loop.write(folder)
    return report(folder, **options)


def causes(result):
    return {host.host: [each.code for each in host.diagnoses] for host in result.hosts}


def test_the_rank_that_waits_least_leads_the_report_and_the_others_are_not_blamed(tmp_path):
    result = run_of(tmp_path, ranks(load=(0, 20, 0)))
    assert causes(result) == {"rank1": ["straggler", "input_pipeline"], "rank0": [], "rank2": []}
    (outlier,) = result.outliers
    assert (outlier.host, outlier.diagnosis.subject, outlier.diagnosis.confidence) == ("rank1", "rank1", "high")
    assert outlier.diagnosis.extra_ms == pytest.approx(20, rel=0.01)
    assert says(result.verdict, "rank1", "DataLoader")
    assert [round(rank.communication_ms) for rank in result.ranks] == [21, 1, 21]
    assert "rank1" in result.hosts[1].verdict


def test_a_slower_device_is_a_straggler_also_in_a_merged_file(tmp_path):
    first, *others = ranks(compute=(10, 10, 13))
    result = report(first.write(tmp_path, *others))
    assert result.hosts[0].diagnoses[0].subject == "rank2"
    assert result.verdict.endswith("many of its ops take longer.")


def test_ranks_that_all_wait_alike_are_bound_by_communication(tmp_path):
    result = run_of(tmp_path, ranks(exchange=10))
    assert not result.outliers
    assert list(causes(result).values()) == [["communication"]] * 3


def test_a_small_lead_is_unsure_and_does_not_hide_a_larger_cause(tmp_path):
    result = run_of(tmp_path, ranks(compute=(10, 11, 10), exchange=10))
    assert causes(result)["rank1"] == ["communication", "straggler"]
    assert says(result.verdict, "communication", "Unsure", "rank1")


def test_a_rank_whose_kernels_were_dropped_is_not_taken_for_a_straggler(tmp_path):
    loops = ranks(exchange=10, steps=8)
    loops[0].events = [each for each in loops[0].events if each["tid"] != 20 or each["ts"] % 10**6 < 15_000]
    assert not run_of(tmp_path, loops).outliers


def test_stages_are_not_each_others_outliers(tmp_path):
    for stage, time in (("DECODE", 3), ("EXTEND", 60)):
        for loop in ranks(load=(0, 0), compute=(time, time), steps=30):
            loop.write(tmp_path / f"1.5-TP-{loop.rank}-{stage}.trace.json.gz")
    assert not report(tmp_path).outliers


def test_a_folder_of_files_named_as_the_user_liked_is_a_run(tmp_path):
    for loop in ranks():
        loop.write(tmp_path / f"trace_{loop.rank}.json.gz")
    (tmp_path / "config.json").write_text(json.dumps({"layers": 3}))
    result = report(tmp_path)
    assert (sorted(causes(result)), result.error) == (["trace_0", "trace_1", "trace_2"], None)


def test_the_page_draws_ranks_and_devices_and_keeps_names_text(tmp_path):
    loops = ranks(load=(0, 20, 0))
    loops[1].launch(SCRIPT, 10, op=SCRIPT)
    page = tmp_path / "report.html"
    run_of(tmp_path / "run", loops, html=page)
    text = page.read_text()
    assert "<script" not in text
    assert text.count('<svg class="split"') == 9


def test_a_folder_above_the_ranks_files_names_the_folders_that_hold_them(tmp_path):
    (folder := tmp_path / "traces" / "iteration_10").mkdir(parents=True)
    (folder / "rank0_trace.json").write_text("[]")
    (tmp_path / "traces" / "config.json").write_text("{}")
    with pytest.raises(UsageError, match=r"is not a run, but holds these: traces/iteration_10$"):
        report(tmp_path)
