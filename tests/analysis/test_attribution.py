import json

from pytest import approx

from profsync.analysis.report import report
from profsync.analysis.results import Part
from tests.analysis.scenes import (
    MODEL,
    SCHEDULER,
    batch,
    batched_request,
    cause_of,
    host_of,
    request,
    session_run,
    span,
    traffic,
    work,
    write,
)

GPU, TPU = "/device:GPU:0", "/device:TPU:0"


def test_slow_op_is_charged_to_its_own_request_and_not_to_those_that_overlap_it(tmp_path):
    host = host_of(tmp_path, traffic(100, jitter=0, slow={40: {"dense_1": 30}}))
    slowest, second = host.slowest[:2]
    assert cause_of(slowest) == ("op", "dense_1")
    assert (slowest.latency_ms, slowest.cause.extra_ms, slowest.cause.total_ms) == approx((34.1, 30, 31))
    assert slowest.offset_ms == approx(51)
    assert (second.latency_ms, second.running_ms, second.waiting_ms) == approx((4.1, 4, 0.1))
    assert (host.requests.running_ms, host.requests.waiting_ms) == approx((4.3, 0.1))


def test_ops_that_run_side_by_side_count_once_as_running_time(tmp_path):
    spans = [session_run(1, 0, 10), *work(1, 1, {"left": 6}), *work(1, 3, {"right": 6}, "tf_Compute/1")]
    host = host_of(tmp_path, spans)
    assert (host.requests.running_ms, host.requests.waiting_ms, host.op_ms) == approx((8, 2, 12))


def test_ops_of_a_request_cut_by_the_windows_edge_are_charged_to_no_request(tmp_path):
    host = host_of(tmp_path, [*request(1, 0, {"mine": 1}, wait=9), *work(99, 1, {"leftover": 7}, "tf_Compute/1")])
    assert host.requests.count == 1
    assert (host.requests.running_ms, host.unattributed_ms) == approx((1, 7))
    assert "leftover" not in [part.name for part in host.typical]
    assert [op.name for op in host.ops] == ["leftover", "mine"]


def test_work_run_inline_inside_another_requests_event_follows_its_own_link(tmp_path):
    inline = [span("ExecutorState::Process", 1, 9, "tf_Compute/0", _ct=2, _c=1), *work(2, 2, {"second": 3})]
    cut = work(99, 6, {"leftover": 3})
    host = host_of(tmp_path, [session_run(1, 0, 12), session_run(2, 0, 11, "python 1"), *inline, *cut])
    assert [slow.running_ms for slow in host.slowest] == approx([0, 3])


def test_link_id_that_is_used_again_leads_to_the_latest_request(tmp_path):
    host = host_of(tmp_path, [*request(7, 0, {"first": 5}), *request(7, 10, {"second": 2})])
    assert [slow.running_ms for slow in host.slowest] == approx([5, 2])


def test_equal_ids_of_different_sorts_of_link_stay_apart(tmp_path):
    other_sort = [span("Callback::Run", 1, 5, "tf_Compute/1", _ct=9, _c=1), span("stranger:Add", 1, 5, "tf_Compute/1")]
    assert host_of(tmp_path, [*request(1, 0, {"mine": 1}, wait=8), *other_sort]).requests.running_ms == approx(1)


def test_nested_function_belongs_to_the_request_that_called_it(tmp_path):
    call = [*work(1, 1, {"call": 1}), span("FunctionRun", 1.2, 0.1, "tf_Compute/0", _r=1, _pt=2, _p=500)]
    host = host_of(tmp_path, [session_run(1, 0, 10), *call, *work(500, 3, {"inner": 4}, "tf_Compute/1")])
    assert (host.requests.count, host.requests.running_ms) == approx((1, 5))


def test_self_time_leaves_out_nested_ops_but_not_the_runtimes_events(tmp_path):
    spans = [span("outer:While", 0, 10), span("ParallelFor", 1, 2), span("Kernel::Run", 4, 5), span("inner:Add", 5, 3)]
    ops = host_of(tmp_path, spans).ops
    assert [(op.name, op.type, op.count, op.self_ms) for op in ops] == [
        ("outer", "While", 1, 7),
        ("inner", "Add", 1, 3),
    ]


def served_batches():
    spans = []
    for index in range(5):
        start = index * 20
        spans += batch(index + 1, start + 10, {"dense": 2}, rows=2, padded=8)
        spans += [*batched_request(index + 1, start, 12.3, 0), *batched_request(index + 1, start + 4, 8.3, 1)]
    return spans


def test_tf_servings_batch_is_no_request_and_its_ops_run_for_each_request_in_it(tmp_path):
    host = host_of(tmp_path, served_batches())
    assert (host.requests.count, host.requests.running_ms, host.op_ms) == approx((10, 2, 10))
    assert (host.batching.batches, host.batching.mean_size, host.batching.padding_share) == (5, 2, 0.75)
    assert (host.batching.queue_p50_ms, host.batching.queue_max_ms) == approx((8, 10))
    assert (host.typical[0].kind, host.typical[0].name) == ("wait", "batch")


def test_session_run_of_a_batch_cut_by_the_windows_edge_is_no_request(tmp_path):
    host = host_of(
        tmp_path, [*served_batches(), session_run(77, 200, 2, "batch_threads_"), *work(77, 200, {"dense": 2})]
    )
    assert (host.requests.count, host.unattributed_ms) == approx((10, 2))


def test_batches_are_found_by_time_where_the_trace_has_no_links(tmp_path):
    unlinked = [each._replace(args={k: v for k, v in each.args.items() if k[0] != "_"}) for each in served_batches()]
    host = host_of(tmp_path, unlinked)
    assert (host.requests.count, host.requests.running_ms, host.batching.queue_max_ms) == approx((10, 2, 10))


def test_batch_of_tensorflow_2_3_owns_the_unlinked_function_that_it_runs(tmp_path):
    queued = [session_run(1, 0, 20), span("Schedule:1", 1, 0.1, _pt=SCHEDULER, _p=1)]
    running = [span("ProcessBatch:3", 11, 8, "batch_threads_", _ct=SCHEDULER, _c=1), *work(-5, 12, {"dense": 3})]
    leftover = [*work(99, 2, {"cut": 1}, "tf_Compute/1"), *work(99, 11.5, {"cut": 1}, "tf_Compute/1")]
    host = host_of(tmp_path, [*queued, *running, *leftover])
    assert (host.requests.running_ms, host.unattributed_ms) == (3, 2)
    assert (host.batching.mean_size, host.batching.queue_max_ms) == (3, 10)


def test_request_is_charged_through_a_batch_within_a_batch(tmp_path):
    outer = [
        span("ProcessBatch", 2, 10, "batch_threads_ 1", _ct=SCHEDULER, _c=1),
        span("ScheduleOutputTask", 3, 0.1, "batch_threads_ 1", _pt=SCHEDULER, _p=2),
    ]
    host = host_of(tmp_path, [*batched_request(1, 0, 12, 0), *outer, *batch(2, 7, {"dense": 3}, rows=1, padded=1)])
    assert host.typical[:2] == (Part("wait", "batch", 6), Part("op", "dense", 3))


def test_json_of_tensorflow_2_2_is_attributed_by_group_id(tmp_path):
    def event(name, tid, start, length, group):
        return {"ph": "X", "pid": 1, "tid": tid, "name": name, "ts": start, "dur": length, "args": {"group_id": group}}

    events = [event("SessionRun", 1, 0, 9000, "0"), event("SessionRun", 2, 0, 8000, "1")]
    events += [event("a:Add", 3, 100, 2000, "1"), event("a:Add", 3, 3000, 5000, "0"), event("cut:Add", 4, 0, 7000, "2")]
    (tmp_path / "pod.json").write_text(json.dumps({"traceEvents": [*events, {}]}))
    (host,) = report(tmp_path / "pod.json").hosts
    assert [slow.running_ms for slow in host.slowest] == [5, 2]
    assert host.unattributed_ms == 7


def test_gpu_kernel_runs_for_the_request_that_launched_it(tmp_path):
    spans = []
    for index, length in enumerate([2, 2, 2, 30]):
        start = index * 3
        spans += [session_run(index + 1, start, length + 1, f"python {index}"), *work(index + 1, start, {"conv": 0.5})]
        spans.append(span("cudaLaunchKernel", start + 0.1, 0.1, "tf_Compute/0", correlation_id=index))
        spans.append(span("sgemm", start + 1, length, "Stream #1", GPU, correlation_id=index))
        spans.append(span("conv:MatMul", start + 1, length, "TensorFlow Ops", GPU))
    host = host_of(tmp_path, spans, planes=["/device:GPU:1"])
    assert cause_of(host.slowest[0]) == ("op", "sgemm")
    assert [(each.name, each.count, each.total_ms) for each in host.kernels] == [("sgemm", 4, 36)]
    assert [(each.name, each.busy_ms, each.busy_share) for each in host.devices] == [("GPU:0", 36, 0.9)]
    assert [op.name for op in host.ops] == ["conv"]


def test_tpu_op_runs_for_the_request_that_enqueued_its_module(tmp_path):
    spans = [session_run(1, 0, 10), span("DoEnqueueProgram", 1, 0.1, _pt=12, _p=5)]
    spans += [span("jit_f(1)", 2, 6, "XLA Modules", TPU, _ct=12, _c=5), span("fusion.1", 3, 4, "XLA Ops", TPU)]
    host = host_of(tmp_path, spans)
    assert (host.requests.running_ms, host.devices[0].busy_ms) == (4, 4)


def test_order_of_events_in_the_file_makes_no_difference(tmp_path):
    spans = traffic(30, MODEL, slow={7: {"embed": 9}})
    forward, backward = (report(write(tmp_path, order)).hosts[0] for order in (spans, spans[::-1]))
    assert (forward.slowest, forward.requests) == (backward.slowest, backward.requests)
