import json

from pytest import approx

from profsync.analysis.report import report
from tests.analysis.scenes import cause_of, codes, host_of, request, says, span, traffic, work


def function_call(index, start, length=3, track="python"):
    launch = span("FunctionRun", start + 0.1, 0.02, track, _r=1, _pt=2, _p=index + 1)
    return [span("EagerExecute", start, length + 0.3, track), launch, *work(index + 1, start + 0.2, {"dense": length})]


def chrome_host(folder, events):
    keys = ("name", "cat", "ts", "dur", "tid")
    (folder / "rank.json").write_text(
        json.dumps([{"ph": "X", "pid": 1, **dict(zip(keys, e, strict=True))} for e in events])
    )
    return report(folder / "rank.json").hosts[0]


def test_marked_steps_are_counted_and_a_slow_span_of_the_users_is_their_cause(tmp_path):
    spans = []
    for index in range(10):
        load = 40 if index == 6 else 1
        spans += [span("train", index * 50, load + 4, step_num=index, _r=1), span("load", index * 50, load)]
        spans += function_call(index, index * 50 + load)
    host = host_of(tmp_path, spans)
    assert (host.unit, host.steps.count, host.steps.marked, host.steps.name) == ("step", 10, True, "train")
    assert (*cause_of(host.slowest[0]), host.slowest[0].cause.extra_ms) == ("wait", "span load", approx(39))
    assert [(each.name, each.count) for each in host.spans] == [("load", 10)]
    assert host.requests.count == 0
    assert "no_step_marks" not in codes(host)


def test_unmarked_steps_are_inferred_from_outermost_calls_and_the_report_says_so(tmp_path):
    spans = []
    for index in range(10):
        nested = span("FunctionRun", index * 5 + 1, 0.01, "tf_Compute/0", _r=1, _pt=2, _p=100 + index)
        prefetch = span("FunctionRun", index * 5, 0.01, "tf_data_iterator_resource", _r=1, _pt=2, _p=200 + index)
        spans += [*function_call(index, index * 5), nested, prefetch]
    host = host_of(tmp_path, spans)
    assert (host.steps.count, host.steps.marked, host.steps.p50_ms) == (10, False, approx(3.3))
    assert "annotate.step" in next(each.fix for each in host.findings if each.code == "no_step_marks")


def test_inferred_step_lasts_until_the_work_that_it_launched_ends(tmp_path):
    launch = span("FunctionRun", 0, 0.02, _r=1, _pt=2, _p=1)
    assert host_of(tmp_path, [launch, *work(1, 1, {"dense": 8})]).steps.max_ms == 9


def test_calls_from_several_threads_are_requests(tmp_path):
    spans = [each for index in range(6) for each in function_call(index, index * 4, track=f"python {index % 2}")]
    host = host_of(tmp_path, spans)
    assert (host.unit, host.requests.count, host.steps.count) == ("request", 6, 0)


def test_estimators_own_session_runs_are_not_steps(tmp_path):
    runs = [each for index in range(9) for each in request(index + 1, index * 5, {"dense": 3})]
    marks = [span("step", index * 5, 4, "python 0", step_num=index, _r=1) for index in (4, 5, 6)]
    host = host_of(tmp_path, runs + marks)
    assert (host.unit, host.steps.count, host.steps.running_ms, host.requests.count) == ("step", 3, approx(3), 9)


def test_side_jobs_marks_do_not_hide_a_servers_requests(tmp_path):
    assert host_of(tmp_path, [*traffic(20), span("refresh", 0, 5, "job", step_num=0)]).unit == "request"


def test_pytorchs_backward_pass_on_another_thread_belongs_to_its_step(tmp_path):
    events = []
    for index, backward in enumerate([2000, 2000, 9000, 2000]):
        events.append((f"ProfilerStep#{index}", "user_annotation", index * 20000, backward + 1500, 1))
        events.append(("aten::mm", "cpu_op", index * 20000, 1000, 1))
        events.append(("MmBackward0", "cpu_op", index * 20000 + 1200, backward, 2))
    host = chrome_host(tmp_path, events)
    assert (host.steps.count, host.steps.marked, cause_of(host.slowest[0])) == (4, True, ("op", "MmBackward0"))


def test_repeated_nvtx_range_is_taken_for_the_step_and_its_numbers_are_ignored(tmp_path):
    events = [("epoch", "NVTX", 0, 5000, 1)]
    for index in range(5):
        events += [
            (f"batch {index}", "NVTX", index * 1000, 900, 1),
            (f"aten::mm, seq = {index}", "NVTX", index * 1000, 800, 1),
        ]
    host = chrome_host(tmp_path, events)
    assert (host.steps.count, host.steps.marked, host.steps.name) == (5, False, "batch N")
    assert [(each.name, each.count) for each in host.spans[:2]] == [("epoch", 1), ("aten::mm", 5)]


def test_range_that_merely_repeats_is_not_taken_for_a_step(tmp_path):
    host = chrome_host(tmp_path, [("main", "NVTX", 0, 9000, 1), *(("log", "NVTX", i * 1000, 10, 1) for i in range(5))])
    assert (host.unit, host.steps.count) == (None, 0)
    assert says(host.verdict, "main", "9 ms")


def test_runtimes_events_are_not_listed_as_the_users_spans(tmp_path):
    runtime = [span("TFE_Py_Execute", 1, 5), span("Handle inputs", 2, 1), span("pool chore", 0, 1, "tf_Compute/0")]
    in_py_func = [span("fetch:PyFunc", 2, 3, "tf_Compute/0"), span("redis", 2.5, 2, "tf_Compute/0")]
    host = host_of(tmp_path, [span("handle", 0, 9), *runtime, *in_py_func])
    assert [each.name for each in host.spans] == ["handle", "redis"]
