import sqlite3
from contextlib import closing

import pytest

from profsync.errors import Code
from profsync.trace.detect import open_trace
from tests.support.gpu_traces import (
    CUPTI,
    EPOCH_NS,
    global_id,
    marker_row,
    nsys_database,
    nvprof_database,
    nvtx_row,
    write_database,
)


def tracks_of(output):
    return {span.name: span.track for span in output.spans}


def test_nsys_gives_ranges_and_calls_on_their_thread_and_gpu_work_on_its_device(converted, tmp_path):
    output = converted(nsys_database(tmp_path / "a.sqlite"))
    assert output.timeline == [
        ("step", 1001, 8000),
        ("forward", 2002, 3000),
        ("cudaLaunchKernel", 3003, 500),
        ("void gemm<float>(float*)", 4004, 2000),
        ("MemcpyD2H", 7007, 1000),
    ]
    places = [(span.plane, span.track) for span in output.spans]
    assert places == [("/host:CPU", "python 4243")] * 3 + [("/device:GPU:1", "Stream #7 (process 4242)")] * 2
    assert output.spans[3].args == {"grid": "4,1,1", "block": "128,1,1", "correlation_id": 9}


@pytest.mark.parametrize("name", ["out.pb", "out.json"])
def test_nvtx_ranges_and_the_wall_clock_are_still_known_after_conversion(converted, tmp_path, name):
    converted(nsys_database(tmp_path / "a.sqlite"), name)
    with open_trace(tmp_path / "out" / name) as trace:
        assert {name.name for name in trace.names if name.nvtx} == {"step", "forward"}
        assert trace.origin_ns == EPOCH_NS


def test_every_nsys_range_shows_even_with_no_thread_or_no_end(converted, tmp_path):
    rows = [
        nvtx_row("NCCL", 0, None, 75, domainId=1),
        nvtx_row("no thread", 10, 20, globalTid=None),
        nvtx_row("no end", 30, None),
        nvtx_row("mark", 40, None, 34, int64Value=5),
        nvtx_row("handed over", 50, 70, 60, endGlobalTid=global_id(tid=1)),
        nvtx_row("overlapping", 60, 80, 60),
        nvtx_row("all-reduce", 90, 95, domainId=1),
    ]
    output = converted(nsys_database(tmp_path / "a.sqlite", NVTX_EVENTS=rows))
    assert tracks_of(output).items() >= {
        ("no thread", "unknown process: NVTX"),
        ("no end", "process 4242: NVTX with no end"),
        ("mark", "process 4242: python 4243"),
        ("handed over", "process 4242: NVTX"),
        ("overlapping", "process 4242: NVTX (overlap 1)"),
        ("all-reduce", "process 4242: python 4243 (NVTX NCCL)"),
    }
    assert ("no end", 30, 8007 - 30) in output.timeline
    assert [span.args for span in output.spans if span.name == "mark"] == [{"payload": 5}]
    assert "1 NVTX range" in output.result.warnings[0]


def test_nsys_tables_of_calls_are_read_and_tables_of_other_events_are_counted(converted, tmp_path):
    calls = [{"start": 1, "end": 2, "globalTid": global_id(), "nameId": 0}]
    output = converted(nsys_database(tmp_path / "a", OSRT_API=calls, GPU_METRICS=[{"timestamp": 1}] * 3))
    assert output.timeline[0] == ("python", 1, 1)
    assert output.result.dropped == {"rows of GPU_METRICS": 3}


def test_an_export_with_a_single_table_is_read(converted, tmp_path):
    path = write_database(tmp_path / "a", {"NVTX_EVENTS": [nvtx_row("step", 1, 3)]})
    assert converted(path).timeline == [("step", 1, 2)]


def test_nvprof_pairs_markers_and_matches_their_thread_to_its_calls(converted, tmp_path):
    output = converted(nvprof_database(tmp_path / "a.nvvp"))
    assert output.timeline == [
        ("step", 0, 8000),
        ("forward", 1001, 3000),
        ("cudaLaunchKernel", 2002, 500),
        ("_Z4gemmPf", 3003, 2000),
    ]
    assert [span.track for span in output.spans] == [f"thread {0xEADC3740}"] * 3 + ["Stream #7"]


def test_nvprof_kernels_are_shown_by_a_readable_name(converted, tmp_path):
    assert converted(nvprof_database(tmp_path / "a.nvvp"), "out.json").spans[3].name == "gemm"


def test_every_nvprof_marker_shows_even_with_no_thread_or_no_end(converted, tmp_path):
    markers = [
        marker_row(1, 4, 20) | {"objectId": b""},
        marker_row(1, 2, 10, name=1) | {"objectId": b""},
        marker_row(2, 2, 30, name=2, tid=99),
        marker_row(3, 4, 40),
    ]
    output = converted(nvprof_database(tmp_path / "a", **{CUPTI + "MARKER": markers}))
    assert tracks_of(output).items() >= {
        ("step", "unknown process: NVTX"),
        ("forward", "process 4242: NVTX with no end"),
    }
    assert output.result.dropped == {"NVTX ends with no start": 1}


def test_a_database_is_left_untouched_with_nothing_beside_it(converted, tmp_path):
    (tmp_path / "data?#%20").mkdir()
    path = nsys_database(tmp_path / "data?#%20" / "a.sqlite")
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA journal_mode = WAL")
    before = path.read_bytes()
    assert converted(path).result.events == 5
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


def test_a_cut_damaged_or_foreign_database_is_refused(refused, tmp_path):
    whole = nsys_database(tmp_path / "a").read_bytes()
    assert refused(whole[:-1000]).code == refused(whole[:50]).code == Code.TRUNCATED
    assert refused(whole[:4096] + b"\xff" * (len(whole) - 4096)).code == Code.DAMAGED
    assert refused(write_database(tmp_path / "b", {"users": [{"id": 1}]})).code == Code.NOT_A_TRACE
