import dataclasses
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from profsync.analysis.report import report
from profsync.errors import Code, ProfsyncError, UsageError
from tests.analysis.scenes import span, traffic, write
from tests.support.traces import FIXTURES, json_events, trace_json_bytes, trace_json_gz_bytes, xplane_bytes


def test_each_host_is_read_from_its_best_file_and_nothing_else_is_taken_for_a_trace(tmp_path):
    files = {
        "a.b.xplane.pb": xplane_bytes(1),
        "a.b.trace.json.gz": trace_json_gz_bytes(9),
        "c.trace.json.gz": trace_json_gz_bytes(2),
        "c.source.json": trace_json_bytes(9),
        "d.pt.trace.json.gz": trace_json_gz_bytes(3),
        "e.source.json": trace_json_bytes(4),
        **dict.fromkeys([".f.xplane.pb", "c.profsync.json", "c.memory_profile.json.gz", "ALL_HOSTS.op_stats.pb"], b"?"),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    result = report(tmp_path)
    assert {host.host: host.requests.count for host in result.hosts} == {"a.b": 1, "c": 2, "d": 3, "e": 4}
    assert result.error is None


def test_hosts_whose_names_differ_only_in_a_colon_are_both_reported_unless_one_is_the_others_json(tmp_path):
    for name, count in {"a:1.xplane.pb": 1, "a_1.xplane.pb": 2, "b_1.xplane.pb": 3}.items():
        (tmp_path / name).write_bytes(xplane_bytes(count))
    (tmp_path / "b:1.trace.json").write_bytes(trace_json_bytes(3))
    assert {host.host: host.requests.count for host in report(tmp_path).hosts} == {"a:1": 1, "a_1": 2, "b_1": 3}


def test_logdir_is_refused_with_the_runs_that_it_holds(tmp_path):
    run = write(tmp_path / "plugins/profile/monday", traffic(1)).parent
    with pytest.raises(UsageError, match="plugins/profile/monday") as refusal:
        report(tmp_path)
    assert refusal.value.fix.endswith(f"profsync report {run}")


@pytest.mark.parametrize("name", ["", "missing"])
def test_place_with_no_trace_is_not_found(tmp_path, name):
    with pytest.raises(ProfsyncError) as refusal:
        report(tmp_path / name)
    assert refusal.value.code is Code.NOT_FOUND


def test_truncated_host_is_named_and_the_rest_are_reported(tmp_path):
    write(tmp_path / "good.xplane.pb", traffic(3))
    (tmp_path / "cut.xplane.pb").write_bytes(xplane_bytes(9)[:-20])
    result = report(tmp_path)
    assert ([host.host for host in result.hosts], result.error.code) == (["good"], Code.PARTIAL)
    assert [(each.path, each.error.code) for each in result.failed] == [
        (str(tmp_path / "cut.xplane.pb"), Code.TRUNCATED)
    ]
    with pytest.raises(ProfsyncError, match=r"cut\.xplane\.pb"):
        report(tmp_path / "cut.xplane.pb")


def test_idle_workers_trace_is_an_error(tmp_path):
    (tmp_path / "idle.xplane.pb").write_bytes(xplane_bytes(0))
    result = report(tmp_path, html=tmp_path / "report.html")
    assert (result.error.code, result.hosts[0].events, result.hosts[0].requests.p50_ms) == (Code.NO_EVENTS, 0, None)


def test_page_never_overwrites_a_trace(tmp_path):
    path = write(tmp_path, traffic(1))
    before = path.read_bytes()
    with pytest.raises(UsageError, match="overwrite"):
        report(tmp_path, html=path)
    assert path.read_bytes() == before


def test_result_stays_small_however_many_ops_there_are(tmp_path):
    (host,) = report(write(tmp_path, traffic(2, {f"op_{index}": 1 + index for index in range(300)}, jitter=0))).hosts
    assert (len(host.ops), host.ops[0].name, host.op_ms) == (100, "op_299", 300 * 301)


@pytest.mark.parametrize("name", ["tf-2.2.trace.json.gz", "tf-2.3.trace.json.gz"])
def test_real_json_has_its_requests_and_its_ops_full_names(name):
    events = json_events((FIXTURES / name).read_bytes())
    (host,) = report(FIXTURES / name).hosts
    assert host.requests.count == sum(event.get("name") == "SessionRun" for event in events) > 0
    assert host.requests.running_ms > 0
    assert any(op.type.endswith("MatMul") and op.name != op.type for op in host.ops)


def test_real_timeline_names_ops_by_their_args():
    events = json_events((FIXTURES / "timeline.json.gz").read_bytes())
    expected = {(event["args"]["name"], event["args"]["op"]) for event in events if event.get("cat") == "Op"}
    assert {(op.name, op.type) for op in report(FIXTURES / "timeline.json.gz").hosts[0].ops} == expected


NAMES = [
    *("SessionRun", "BatchingSessionRun", "ProcessBatch", "FunctionRun", "ExecutorState::Process", "a:Add", "b:Mul"),
    *("Iterator::Map", "step", "mine", "ThreadpoolListener::StartRegion", "ThreadpoolListener::StopRegion"),
]
ARGS = ["_r", "_p", "_c", "id", "group_id", "step_num", "correlation_id", "batch_size_after_padding", "padding_amount"]
PLACES = [("python", "/host:CPU"), ("tf_Compute", "/host:CPU"), ("Stream #1", "/device:GPU:0")]
any_spans = st.lists(
    st.builds(
        lambda name, start, length, place, args: span(name, start, length, *place, **args),
        st.sampled_from(NAMES),
        st.integers(-2, 9),
        st.integers(0, 9),
        st.sampled_from(PLACES),
        st.dictionaries(st.sampled_from(ARGS), st.integers(-1, 2), max_size=3),
    ),
    max_size=25,
)


@pytest.mark.slow
@settings(derandomize=True, max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(spans=any_spans, repeats=st.sampled_from([1, 12]))
def test_any_tangle_of_events_and_links_gives_plain_json_and_is_never_slower_than_itself(tmp_path, spans, repeats):
    spans = [each._replace(start_ps=each.start_ps + i * 10**10) for i in range(repeats) for each in spans]
    path = write(tmp_path, spans, planes=["/host:CPU"])
    result = report(path, against=path, html=tmp_path / "report.html")
    json.dumps(dataclasses.asdict(result), allow_nan=False)
    assert (result.comparison.change in ("same", "unclear"), result.comparison.ops) == (True, ())
    assert all(0 <= slow.running_ms <= slow.latency_ms for slow in result.hosts[0].slowest)
