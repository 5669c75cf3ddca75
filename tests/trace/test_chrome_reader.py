import gzip
import json

import pytest

from profsync.trace.chrome import reader as chrome_reader
from profsync.trace.detect import open_trace
from tests.support import gpu_traces
from tests.support.traces import FIXTURES, json_events, spans_in_json, trace_json_bytes


def event(ph, name, ts, **more):
    return {"ph": ph, "name": name, "ts": ts, "pid": 1, "tid": 1} | more


@pytest.mark.parametrize("name", ["tf-2.2.trace.json.gz", "tf-2.3.trace.json.gz"])
def test_tensorflows_json_keeps_every_name_time_thread_and_arg(converted, name):
    def comparable(span):
        args = {key: str(value) for key, value in span.args.items()}
        return span._replace(name=args.pop("long_name", span.name), args=sorted(args.items()))

    expected = spans_in_json((FIXTURES / name).read_bytes())
    assert sorted(map(comparable, converted(FIXTURES / name).spans)) == sorted(map(comparable, expected))


def test_integers_written_as_strings_are_integers_to_the_viewer_and_stay_strings_in_json(converted):
    events = [event("X", "a", 0, dur=1, args={"group_id": "7", "zip": "007", "huge": "9" * 19})]
    assert converted(events).spans[0].args == {"group_id": 7, "zip": "007", "huge": "9" * 19}
    assert converted(events, "out.json").spans[0].args == events[0]["args"]


def test_a_timeline_keeps_spans_and_counters_and_counts_the_rest(converted):
    phases = [item["ph"] for item in json_events((FIXTURES / "timeline.json.gz").read_bytes())]
    output = converted(FIXTURES / "timeline.json.gz")
    assert sum(span.track != "_counters_" for span in output.spans) == phases.count("X")
    assert sum(span.track == "_counters_" for span in output.spans) == phases.count("C") > 0
    assert "RecvTensor" in [span.name for span in output.spans]
    assert output.result.dropped == {
        "flow events (arrows)": phases.count("s") + phases.count("t"),
        "object events": sum(map(phases.count, "NOD")),
    }


def test_json_output_loses_no_flow_counter_or_object(converted):
    def essentials(data):
        items = [item for item in json_events(data) if item["ph"] != "M"]
        return [[item.get(key) for key in ("ph", "name", "id", "args")] for item in items]

    output = converted(FIXTURES / "timeline.json.gz", "out.json")
    assert sorted(essentials(output.data), key=str) == sorted(
        essentials((FIXTURES / "timeline.json.gz").read_bytes()), key=str
    )
    assert output.result.dropped == {}


def test_pytorchs_kernels_go_on_their_gpu_and_its_other_processes_share_the_host(converted, tmp_path):
    output = converted(gpu_traces.pytorch_json(tmp_path / "a.pt.trace.json"))
    assert [(span.name, span.start_ps // 1000, span.plane, span.track) for span in output.spans] == [
        ("PyTorch Profiler (0)", 0, "/host:CPU", "Spans: PyTorch Profiler"),
        ("aten::mm", 755, "/host:CPU", "python (CPU): thread 4242"),
        ("cudaLaunchKernel", 2000, "/host:CPU", "python (CPU): thread 4242"),
        ("gemm", 9001, "/device:GPU:2", "stream 7"),
        ("Record Window End", 31000, "/host:CPU", "process: thread"),
    ]
    assert output.spans[3].args == {"grid": "[4,1,1]"}
    with open_trace(tmp_path / "out" / "out.xplane.pb") as trace:
        assert trace.origin_ns == 1775078550000000000 + 3603029046000000
        assert {name.category for name in trace.names} >= {"cpu_op", "kernel"}


@pytest.mark.parametrize(
    ("process", "plane"),
    [
        ("/job:localhost/replica:0/task:0/gpu:1 Compute", "/device:GPU:1"),
        ("/job:worker/replica:0/task:0/device:GPU:0/stream:all Compute", "/device:GPU:0"),
        ("pod-a /device:TPU:3", "/device:TPU:3"),
        ("/job:localhost/replica:0/task:0/cpu:0 Compute", "/host:CPU"),
        ("GPU Process", "/host:CPU"),
    ],
)
def test_a_process_goes_on_the_device_that_its_name_gives(converted, process, plane):
    events = [event("X", "a", 0, dur=1), event("M", "process_name", 0, args={"name": process})]
    assert converted(events).spans[0].plane == plane


def test_epoch_times_keep_nanoseconds_that_a_double_cannot(converted):
    text = b'[{"ph":"X","name":"a","ts":1700000000000000.001,"dur":1},{"ph":"X","name":"b","ts":1700000000000000.124}]'
    assert converted(text).timeline == [("a", 0, 1000), ("b", 123, 0)]


def test_an_event_at_zero_among_epoch_times_is_counted_and_does_not_displace_them(converted):
    output = converted([event("X", "stray", 0), *(event("X", "a", 1.7e15 + i, dur=1) for i in range(3))])
    assert output.timeline == [("a", 0, 1000), ("a", 1000, 1000), ("a", 2000, 1000)]
    assert output.result.dropped == {"events with no valid time": 1}


def test_begins_and_ends_pair_by_thread_and_merge_their_args(converted):
    output = converted(
        [
            event("B", "outer", 0, args={"in": 1}),
            event("B", "other thread", 1, tid=2),
            event("B", "inner", 2),
            event("E", None, 3),
            event("E", None, 4, args={"out": 2}),
            event("E", None, 5, tid=2),
        ]
    )
    assert output.timeline == [("outer", 0, 4000), ("other thread", 1000, 4000), ("inner", 2000, 1000)]
    assert output.spans[0].args == {"in": 1, "out": 2}


def test_a_begin_with_no_end_lasts_to_the_end_and_an_end_with_no_begin_is_counted(converted):
    output = converted([event("E", "lost", 0), event("B", "open", 1), event("X", "a", 2, dur=7)])
    assert output.timeline == [("open", 1000, 8000), ("a", 2000, 7000)]
    assert output.result.dropped == {"ends with no begin": 1}
    assert "1 span" in output.result.warnings[0]


def test_async_events_pair_by_id_across_threads_and_overlaps_get_their_own_track(converted):
    output = converted(
        [
            event("e", "second", 7, cat="rpc", id="0x2", tid=3),
            event("b", "first", 0, cat="rpc", id="0x1"),
            event("b", "second", 2, cat="rpc", id="0x2"),
            event("n", "retry", 3, cat="rpc", id="0x1"),
            event("e", "first", 5, cat="rpc", id="0x1", tid=2),
        ]
    )
    assert output.timeline == [("first", 0, 5000), ("second", 2000, 5000), ("retry", 3000, 0)]
    assert [span.track for span in output.spans] == ["rpc (async)", "rpc (async) (overlap 1)", "rpc (async)"]


def test_unreadable_events_and_other_sections_are_counted(converted):
    events = [event("X", "a", 0), event("X", "b", "n/a"), event("X", "c", None), event("P", "d", 1), {"name": "e"}]
    output = converted(json.dumps({"traceEvents": events, "samples": [{"ts": 1}], "stackFrames": {}}).encode())
    assert output.timeline == [("a", 0, 0)]
    assert output.result.dropped == {
        "events with a field of the wrong type": 1,
        "events with no valid time": 1,
        "events of other types": 1,
        'events with no "ph"': 1,
        '"samples" sections': 1,
    }


def test_a_trace_that_stopped_at_tensorflows_cap_gives_a_warning(converted, monkeypatch):
    monkeypatch.setattr(chrome_reader, "_TENSORFLOW_CAP", 50)
    assert "probably missing" in converted(gzip.compress(trace_json_bytes(50))).result.warnings[0]
    assert converted(trace_json_bytes(49)).result.warnings == converted(trace_json_bytes(51)).result.warnings == ()


def test_spans_with_no_usable_duration_are_kept_with_a_warning(converted):
    spans = [event("X", "a", 1), event("X", "a", 2, dur=-1), event("X", "a", 3, dur="inf"), event("X", "a", 4, dur=0)]
    output = converted([*spans, event("B", "a", 6), event("E", "a", 5), event("i", "a", 7)])
    assert [span.duration_ps for span in output.spans] == [0] * 6
    assert output.result.warnings == ("4 spans had a missing or negative duration: each is shown with no length",)


def test_a_custom_device_in_any_case_gets_the_name_that_viewers_show(converted):
    events = [event("X", "a", 0, dur=1), event("M", "process_name", 0, args={"name": "/device:custom:npu"})]
    assert converted(events).spans[0].plane == "/device:CUSTOM:npu"


@pytest.mark.parametrize(("later_ns", "warned"), [(0, False), (10**9, True)])
def test_joined_traces_whose_clocks_differ_get_a_warning(converted, later_ns, warned):
    traces = [{"baseTimeNanoseconds": 10**18 + ns, "traceEvents": [event("X", "a", 1, dur=1)]} for ns in (0, later_ns)]
    warnings = converted("".join(map(json.dumps, traces)).encode()).result.warnings
    assert any("baseTimeNanoseconds" in warning for warning in warnings) == warned
