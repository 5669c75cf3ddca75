import gzip
import json
import sys

import pytest

from profsync.analysis.findings import quick_findings
from profsync.analysis.report import report
from tests.analysis.scenes import batch, batched_request, codes, host_of, span, traffic, write
from tests.support.processes import run
from tests.support.traces import xplane_bytes, xspace_of


def found(path):
    return {finding.code: finding.message for finding in quick_findings(path)}


def test_healthy_trace_has_no_findings(tmp_path):
    assert found(write(tmp_path, traffic(100))) == {}


@pytest.mark.parametrize(
    ("count", "text"), [(99, "99 requests are too few for p99"), (1, "1 request is too few for p90 and p99")]
)
def test_few_requests_names_the_percentiles_in_doubt(tmp_path, count, text):
    assert found(write(tmp_path, traffic(count))) == {"few_requests": text}


@pytest.mark.parametrize(
    ("sign", "planes"),
    [
        ([], ["/device:GPU:0"]),
        ([span("MemoryAllocation", 0, 0, allocator_name="GPU_0_bfc")], []),
        ([span("EventMgr::Poll", 0, 1, "tf_GPU_Event_Manager/7")], []),
    ],
)
def test_gpu_worker_with_no_gpu_events_is_found(tmp_path, sign, planes):
    assert list(found(write(tmp_path, traffic(100) + sign, planes=planes))) == ["no_gpu_events"]


def test_empty_gpus_beside_a_busy_one_are_no_finding(tmp_path):
    kernel = span("sgemm", 0, 1, "Stream #1", "/device:GPU:1")
    assert found(write(tmp_path, [*traffic(100), kernel], planes=["/device:GPU:0"])) == {}


def test_what_the_profiler_recorded_is_passed_on(tmp_path):
    path = tmp_path / "pod.xplane.pb"
    path.write_bytes(xplane_bytes(100, errors=["CUPTI failed"], warnings=["12 events dropped", "clock skew"]))
    findings = found(path)
    assert "CUPTI failed" in findings["profiler_error"]
    assert findings["dropped_events"].endswith("12 events dropped")
    assert findings["profiler_warning"].endswith(": clock skew")


def test_devices_count_of_dropped_events_is_found(tmp_path):
    space = xspace_of([span("fusion", 0, 1, "XLA Ops", "/device:TPU:0", dropped_traces=0)])
    space.planes[0].stats.add(metadata_id=1, int64_value=10)
    (tmp_path / "pod.xplane.pb").write_bytes(space.SerializeToString())
    assert found(tmp_path / "pod.xplane.pb")["dropped_events"].endswith("10 on /device:TPU:0")


@pytest.mark.slow
def test_json_that_stopped_at_a_million_events_is_found(tmp_path):
    events = b'{"ph":"X","pid":1,"tid":1,"ts":1,"dur":1,"name":"ParallelFor"},' * 1_000_000
    (tmp_path / "pod.trace.json.gz").write_bytes(gzip.compress(b'{"traceEvents":[' + events + b"{}]}", 1))
    assert list(found(tmp_path / "pod.trace.json.gz")) == ["json_event_limit", "no_step_marks"]


@pytest.mark.parametrize(("rows", "heavy"), [(2, True), (7, False)])
def test_padding_is_a_finding_only_when_heavy(tmp_path, rows, heavy):
    host = host_of(tmp_path, [*batched_request(1, 0, 5, 0), *batch(1, 1, {"dense": 2}, rows=rows, padded=8)])
    assert ("heavy_padding" in codes(host)) == heavy


def test_finding_that_hosts_share_is_given_once(tmp_path):
    for host, count in {"a": 5, "b": 100, "c": 6}.items():
        write(tmp_path / f"{host}.xplane.pb", traffic(count))
    assert [(each.code, sorted(each.hosts)) for each in report(tmp_path).findings] == [("few_requests", ["a", "c"])]


def test_what_capture_imports_stays_light():
    script = (
        "import sys, profsync.analysis.results; assert 'numpy' not in sys.modules;"
        "import profsync.analysis.findings, profsync.analysis.slowest; print('jinja2' in sys.modules)"
    )
    assert run([sys.executable, "-c", script]).stdout == "False\n"


def test_events_that_could_not_be_read_are_counted(tmp_path):
    events = [{"ph": "X", "name": "SessionRun", "ts": 2000 * index, "dur": 1000} for index in range(100)]
    events += [events[0] | {"dur": "9ms"}] * 2 + [events[0] | {"ts": None}]
    (tmp_path / "pod.json").write_text(json.dumps(events))
    message = found(tmp_path / "pod.json")["irregular_file"]
    assert "wrong type: 2" in message
    assert "no valid time: 1" in message
