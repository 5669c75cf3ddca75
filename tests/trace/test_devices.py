"""Which device and process each event belongs to, and which times are not believed: in the file and once converted."""

import json

import pytest

from profsync.errors import UsageError
from profsync.trace.convert import convert
from profsync.trace.detect import open_trace
from profsync.trace.model import Activity, Kind
from tests.support import gpu_traces

BASE_NS, CLOCK_US = 1_767_189_312_000_000_000, 1_300_000_000_000


def span(category, name, start, length=10, pid=77, tid=7, **args):
    times = {"ts": CLOCK_US + start, "dur": length}
    return {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, "args": args} | times


def label(pid, text):
    return {"ph": "M", "name": "process_labels", "pid": pid, "args": {"labels": text}}


def steps(host=77, gpu=0, kernel="gemm"):
    return [
        event
        for n in range(5)
        for event in (
            span("cuda_runtime", "launch", 1000 * n, pid=host, correlation=n),
            span("kernel", kernel, 1000 * n + 50, 800, pid=gpu, correlation=n, device=0),
        )
    ]


@pytest.fixture(params=["original", "converted.xplane.pb", "converted.json"])
def read(request, tmp_path):
    """Gives the trace, and by name the last span's track, activity, start and length, in microseconds."""

    def run(events, **beside):
        path = tmp_path / "original"
        path.write_text(json.dumps({"baseTimeNanoseconds": BASE_NS, **beside, "traceEvents": events}))
        warnings = convert(path, tmp_path / "warned.pb").warnings
        if request.param != "original":
            convert(path, path := tmp_path / request.param)
        with open_trace(path) as trace:
            spans = {
                trace.names[name].name: (track, trace.names[name].activity, start / 10**6, length / 10**6)
                for batch in trace.batches()
                for track, kind, name, start, length in zip(
                    batch.track, batch.kind, batch.name, batch.start, batch.duration, strict=True
                )
                if kind == Kind.SPAN
            }
        assert request.param.endswith(".json") or trace.remarks == warnings
        return trace, spans, warnings

    return run


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize(
    ("category", "device", "activity"),
    [
        ("kernel", "GPU:2", Activity.KERNEL),
        ("Kernel", "GPU:2", Activity.KERNEL),
        ("Memcpy", "GPU:2", Activity.COPY),
        ("gpu_memset", "GPU:2", Activity.MEMSET),
        ("mtia_ccp_events", "CUSTOM:MTIA:2", Activity.KERNEL),
        ("gpu_user_annotation", "GPU:2", Activity.DEVICE_NOTE),
        ("cuda_sync", "GPU:2", Activity.DEVICE_NOTE),
        ("python_function", None, Activity.PYTHON),
        ("Operator", None, Activity.OP),
        ("overhead", None, Activity.PROFILER),
    ],
)
def test_the_category_says_where_an_event_ran(read, labelled, category, device, activity):
    events = [span("cpu_op", "op", 0), span(category, "it", 20, pid=2), *[label(2, "GPU 2")] * labelled]
    trace, spans, _ = read(events)
    assert (trace.device(spans["it"][0]), spans["it"][1]) == (device, activity)
    assert trace.device(spans["op"][0]) is None


def test_an_op_with_a_gpus_pid_makes_no_second_process(read):
    trace, spans, _ = read([span("cpu_op", "op", 0, pid=0, tid=0), *steps()])
    assert (trace.device(spans["op"][0]), len(trace.processes)) == (None, 1)


def test_kernels_with_the_hosts_pid_go_on_the_device_in_their_args(read):
    trace, spans, _ = read([span("Operator", "op", 0), span("Kernel", "gemm", 20, tid="stream 7", device=3)])
    assert [trace.device(spans[name][0]) for name in ("op", "gemm")] == [None, "GPU:3"]


def test_the_rank_and_the_common_clock_are_kept(read):
    trace, spans, _ = read(steps(), distributedInfo={"pg_config": [{"ranks": [0, 5]}], "rank": 5})
    assert [process.rank for process in trace.processes] == [5]
    assert (trace.origin_ns, spans["gemm"][2]) == (BASE_NS + CLOCK_US * 1000, 4050)


@pytest.mark.parametrize(
    ("pids", "ranks"),
    [(["[TP00] 77", "[TP00] 0", "[TP01] 77", "[TP01] 0"], [0, 1]), ([77, 1000, 78, 2000], [None, None])],
)
def test_merged_ranks_that_share_ids_and_a_device_number_keep_their_own_kernels(tmp_path, pids, ranks):
    (tmp_path / "merged").write_text(json.dumps(steps(*pids[:2], "first") + steps(*pids[2:], "second")))
    convert(tmp_path / "merged", tmp_path / "merged.pb")
    for name in ("merged", "merged.pb"):
        with open_trace(tmp_path / name) as trace:
            found = {
                (trace.names[name].name, trace.device(track), trace.tracks[track].process)
                for batch in trace.batches()
                for name, track in zip(batch.name, batch.track, strict=True)
            }
        assert found == {("launch", None, 0), ("first", "GPU:0", 0), ("launch", None, 1), ("second", "GPU:0", 1)}
        assert [process.rank for process in trace.processes] == ranks


def test_a_databases_streams_belong_to_the_process_that_used_them(tmp_path):
    rows = [gpu_traces.nvtx_row("other", 1, 2, globalTid=gpu_traces.global_id(pid=9))]
    with open_trace(gpu_traces.nsys_database(tmp_path / "a", NVTX_EVENTS=rows)) as trace:
        owners = {trace.processes[track.process].name for track in trace.tracks if trace.planes[track.plane].device}
    assert (len(trace.processes), owners) == (2, {f"process {gpu_traces.PID}"})


@pytest.mark.parametrize("zeros", [1, 50])
def test_times_of_zero_are_flagged_and_leave_the_axis_alone(read, zeros):
    _, spans, warnings = read([*[span("kernel", "untimed", -CLOCK_US, 0, pid=0)] * zeros, *steps()])
    assert {name: found[2] for name, found in spans.items()} == {"launch": 4000, "gemm": 4050}
    assert [f"{zeros} event" in warning and "time of zero" in warning for warning in warnings] == [True]


@pytest.mark.parametrize(
    ("event", "believed"),
    [
        (span("gpu_memcpy", "long", 900, 3e6, pid=0), False),
        (span("cpu_op", "long", 900, 1.8e16), False),
        (span("gpu_memcpy", "long", 900, 3e6, pid=0, tid=8), True),
        (span("gpu_memcpy", "long", 4900, 3e6, pid=0), True),
        (span("gpu_user_annotation", "long", 0, 3e6, pid=0), True),
    ],
    ids=["over later kernels", "for years", "on another stream", "after the kernels", "a mark"],
)
def test_an_impossible_duration_is_flagged_and_not_counted(read, event, believed):
    _, spans, warnings = read([*steps(), event])
    assert (spans["long"][3], spans["gemm"][3]) == (3e6 if believed else 0, 800)
    assert ["impossible" in warning and "'long'" in warning for warning in warnings] == [True] * (not believed)


def test_a_common_origin_shows_that_a_rank_started_late(converted, refused, tmp_path):
    events, start_ns = [span("cpu_op", "op", 500_000)], CLOCK_US * 1000
    assert refused(events, origin_ns=start_ns + 10**9).__class__ is UsageError
    output = converted(converted(events).data, origin_ns=start_ns)
    assert output.timeline == [("op", 500_000_000, 10_000)]
    with open_trace(tmp_path / "out" / "out.xplane.pb") as trace:
        assert trace.origin_ns == start_ns


def test_onnx_runtimes_profile_and_a_file_with_no_categories_read(converted):
    onnx = b"""[
{"cat" : "Node","pid" :9,"tid" :9,"dur" :5,"ts" :7,"ph" : "X","name" :"fc_kernel_time","args" : {"op_name" : "Gemm"}},
{"cat" : "Session","pid" :9,"tid" :9,"dur" :9,"ts" :6,"ph" : "X","name" :"model_run","args" : {}}
]"""
    assert converted(onnx).timeline == [("model_run", 6000, 9000), ("fc_kernel_time", 7000, 5000)]
    old = [{"name": "aten::mul", "ph": "X", "ts": 10, "dur": 9, "tid": 1, "pid": "CPU functions", "args": {}}]
    assert [(found.name, found.plane) for found in converted(old).spans] == [("aten::mul", "/host:CPU")]
