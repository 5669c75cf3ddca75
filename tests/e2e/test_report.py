"""Planted causes on real workers with four concurrent clients, and XProf as a second opinion.

Each planted effect is far larger than what a loaded machine adds.
"""

import json
import shutil

import pytest
from pytest import approx

from tests.support import environments
from tests.support.processes import run, run_profsync
from tests.support.workers import HEAVIER_OP, SLOW_OP

TRAFFIC = {"clients": 4, "rate": 200}
HEAVY_TRAFFIC = {"clients": 4, "rate": 40, "rows": 128}
BATCHING = {"clients": 4, "rate": 0, "batch_size": 8, "batch_timeout_ms": 300}


@pytest.fixture
def capture(tmp_path):
    def record(name, *workers, duration="2s"):
        hosts = [flag for each in workers for flag in ("--host", each.address)]
        places = ["--logdir", tmp_path / "logs", "--spool", tmp_path / "spool", "--name", name]
        (tmp_path / "spool").mkdir(exist_ok=True)
        run_profsync("capture", *hosts, *places, "--duration", duration, "--no-sidecar")
        return tmp_path / "logs/plugins/profile" / name

    return record


def report(*args, **options):
    return run_profsync("report", *args, "--json", **options).json


@pytest.mark.parametrize("generation", environments.GENERATIONS)
def test_op_that_is_slow_in_two_percent_of_requests_is_named(worker, capture, generation):
    result = report(capture("run", worker(generation, **TRAFFIC, slow_every=50, slow_ms=400), duration="3s"))
    (host,) = result["hosts"]
    cause = host["slowest"][0]["cause"]
    # JAX's worker sleeps in a span of its own, outside the compiled model.
    assert (cause["kind"], cause["name"]) == (("wait", f"span {SLOW_OP}") if generation == "jax" else ("op", SLOW_OP))
    assert 350 < cause["extra_ms"] <= host["slowest"][0]["latency_ms"]
    # On a busy test machine, waiting for a core can truly cost more.
    assert any(SLOW_OP in (found["subject"] or "") for found in host["diagnoses"]), result["verdict"]
    assert host["requests"]["p50_ms"] < 100


@pytest.mark.parametrize("generation", environments.TENSORFLOWS)
def test_waiting_for_a_batch_is_named(worker, capture, generation):
    result = report(capture("run", worker(generation, **BATCHING)))
    (host,) = result["hosts"]
    assert (host["diagnoses"][0]["code"], host["diagnoses"][0]["confidence"]) == ("batch_wait", "high")
    assert host["typical"][0] == {"kind": "wait", "name": "batch", "ms": approx(300, rel=0.3)}
    assert host["batching"]["max_size"] == 4
    if generation not in ("tf-2.2", "tf-2.3"):  # They do not record padding.
        assert "heavy_padding" in [finding["code"] for finding in result["findings"]]


def test_slow_host_among_three_is_named_with_its_op(worker, capture):
    slow = worker("tf-2.15", **HEAVY_TRAFFIC, model_version=2)
    result = report(capture("run", worker("tf-newest", **HEAVY_TRAFFIC), slow, worker("tf-2.3", **HEAVY_TRAFFIC)))
    (outlier,) = result["outliers"]
    assert outlier["host"].endswith(str(slow.port))
    assert outlier["comparison"]["ops"][0]["name"] == HEAVIER_OP
    assert outlier["host"] in result["verdict"] and HEAVIER_OP in result["verdict"]


def test_gate_fails_the_slower_version_and_passes_the_way_back(worker, capture):
    """Unchanged models are in tests/analysis/test_recordings.py, since other tests slow one capture and not another."""
    base, second = (capture(f"v{version}", worker(**HEAVY_TRAFFIC, model_version=version)) for version in (1, 2))
    assert report(base, "--against", second, "--fail-if-slower", "10%")["comparison"]["ops"][0]["change"] == "faster"
    comparison = report(second, "--against", base, "--fail-if-slower", "10%", status=9)["comparison"]
    assert (comparison["ops"][0]["name"], comparison["ops"][0]["change"]) == (HEAVIER_OP, "slower")


ASK_XPROF = """
import json, sys
from xprof.convert.raw_to_tool_data import xspace_to_tool_data
tools = ("framework_op_stats", "inference_profile", "trace_viewer")
answers = [xspace_to_tool_data([sys.argv[1]], tool, {"use_saved_result": False})[0] for tool in tools]
print(json.dumps([json.loads(answer) for answer in answers]))
"""


def rows_of(table):
    return [
        {column["id"]: cell["v"] for column, cell in zip(table["cols"], row["c"], strict=False)}
        for row in table["rows"]
    ]


def test_figures_and_offsets_agree_with_xprofs(worker, capture, tmp_path):
    (trace,) = capture("run", worker(**BATCHING | {"batch_timeout_ms": 600}), duration="3s").glob("*.xplane.pb")
    (host,) = report(trace)["hosts"]
    asked = run([environments.python("tf-newest"), "-c", ASK_XPROF, shutil.copy(trace, tmp_path)])
    op_stats, inference, viewer = json.loads(asked.stdout.splitlines()[-1])

    theirs = {row["operation"]: row["total_self_time"] / 1000 for row in rows_of(op_stats[0]) if row["type"] != "IDLE"}
    assert SLOW_OP in theirs
    assert {op["name"]: op["self_ms"] for op in host["ops"] if op["name"] in theirs} == approx(theirs, rel=0.01)
    (average,) = (row for row in rows_of(inference[1]) if row["percentile"] == "Average")
    assert host["requests"]["mean_ms"] == approx(average["latency_ms"], rel=0.01)
    requests = [event for event in viewer["traceEvents"] if event.get("name") == "SessionRun"]
    assert host["requests"]["count"] == len(requests)
    assert host["slowest"][0]["offset_ms"] == approx(max(requests, key=lambda event: event["dur"])["ts"] / 1000)


LOOP = """
import sys, time
import tensorflow as tf

@tf.function
def train(x):
    return tf.reduce_sum(tf.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x @ x), (0, x))[1])

def step(number, batch):
    with tf.profiler.experimental.Trace("load"):
        time.sleep(1 if number == 7 else 0)
    train(batch)

train(tf.ones((8, 8)))
for name in ("marked", "unmarked"):
    batches = tf.data.Dataset.range(20).map(lambda _: tf.ones((8, 8)), num_parallel_calls=2).prefetch(2)
    with tf.profiler.experimental.Profile(f"{sys.argv[1]}/{name}"):
        for number, batch in enumerate(batches):
            if name == "unmarked":
                train(batch)
                continue
            with tf.profiler.experimental.Trace("step", step_num=number, _r=1):
                step(number, batch)
"""


def test_loop_is_reported_by_its_steps_whether_marked_or_not(tmp_path):
    (tmp_path / "loop.py").write_text(LOOP)
    run([environments.python("tf-newest"), tmp_path / "loop.py", tmp_path])
    marked, unmarked = (report(*(tmp_path / name).rglob("*.xplane.pb"))["hosts"][0] for name in ("marked", "unmarked"))
    assert [(host["steps"]["count"], host["steps"]["marked"]) for host in (marked, unmarked)] == [
        (20, True),
        (20, False),
    ]
    assert marked["slowest"][0]["cause"]["name"] == "span load"
    assert "no_step_marks" in [finding["code"] for finding in unmarked["findings"]]
