"""Steps and requests of LLM engines, Python's stacks and ONNX Runtime."""

import json

import numpy as np
import pytest

from profsync.analysis.read.frameworks.engines import EngineStep, engine_step
from profsync.analysis.read.rounds import pattern
from profsync.analysis.report import report
from profsync.vitals import Series, Vitals
from tests.analysis.scenes import assert_possible
from tests.support.gpu_loops import Loop


def engine(folder, steps, *, waits=True):
    """`steps` are (name, milliseconds on the device)."""
    loop = Loop()
    for name, time in steps:
        with loop.span(name):
            loop.launch("gemm", time * 1000)
            if waits:
                loop.item()
    (host,) = report(loop.write(folder)).hosts
    return host


def vllm(new=0, prompt=0, decoding=0):
    return f"execute_context_{new}({prompt})_generation_{decoding}({decoding})"


@pytest.mark.parametrize(
    ("name", "step"),
    [
        (vllm(1, 2048, 8), EngineStep("prefill", 9, 2056, 8)),
        ("execute_32_context_0(sq0sk0)_generation_32(sq32sk550)", EngineStep("decode", 32, 32, 32)),
        ("execute_new_2_cached_5", EngineStep("prefill", 7, None, 5)),
        ("step[EXTEND bs=15 toks=15360]", EngineStep("prefill", 15, 15360, 0)),
        ("step[VERIFY bs=4]", EngineStep("decode", 4, None, 4)),
        ("execute_model", None),
    ],
)
def test_a_steps_name_gives_its_kind_and_size(name, step):
    assert engine_step(name) == step


@pytest.mark.parametrize("waits", [True, False])
def test_a_prompt_that_is_read_beside_decoding_stalls_it(tmp_path, waits):
    steps = [(vllm(decoding=8), 4)] * 10 + [(vllm(1, 2048, 8), 80)] + [(vllm(decoding=16), 5)] * 10
    host = engine(tmp_path, steps, waits=waits)
    assert [(group.name, group.requests.count) for group in host.groups] == [("decode", 20), ("prefill", 1)]
    sizes = [(each.least, round(each.token_ms, 1)) for each in host.groups[0].batch_sizes]
    assert sizes == [(8, 0.5), (16, 0.3)]
    (found,) = host.diagnoses
    assert (found.code, found.subject) == ("prefill_stall", "max_num_batched_tokens")
    assert found.extra_ms == pytest.approx(75.5, abs=0.1)


@pytest.mark.parametrize(("after", "expected"), [(5, ["prefill_stall"]), (1, [])])
def test_sglangs_prefill_stalls_only_requests_that_go_on_decoding(tmp_path, after, expected):
    steps = [("step[DECODE bs=4]", 4)] * 5 + [("step[EXTEND bs=1 toks=900]", 80)]
    host = engine(tmp_path, steps + [(f"step[DECODE bs={after}]", 4)] * 5)
    assert [each.code for each in host.diagnoses] == expected


def test_a_longer_prompt_is_a_bigger_input_and_no_slow_op(tmp_path):
    host = engine(tmp_path, [(vllm(1, 100), 10)] * 20 + [(vllm(1, 2000), 200)] * 3)
    assert [(each.code, each.subject, each.count) for each in host.diagnoses] == [("input_size", "tokens", 3)]


def test_a_step_that_is_marked_in_several_ways_is_one(tmp_path):
    loop = Loop()
    with loop.step():
        for _ in range(3):
            with loop.span(vllm(decoding=2)), loop.span("step[DECODE bs=2]"):
                loop.launch("gemm", 5)
    steps = report(loop.write(tmp_path)).hosts[0].steps
    assert (steps.count, steps.name) == (3, "SGLang step")


def test_sizes_in_a_name_do_not_make_it_another():
    assert pattern("forward[bs=4, len=100]") == pattern("forward[bs=16, len=7]")
    assert pattern("serve.py(12): run") != pattern("serve.py(90): run")


def test_python_stacks_give_requests_where_nothing_is_marked(tmp_path):
    loop = Loop()
    with loop.span("serve.py(1): <module>", "python_function"):
        for tokens in (2, 2, 20):
            with (
                loop.span("serve.py(8): wrapper", "python_function"),
                loop.span("lm.py(3): generate", "python_function"),
            ):
                for _ in range(tokens):
                    with loop.module("Model_0"), loop.span("aten::mm", "cpu_op"):
                        loop.spend(1000)
    (host,) = report(loop.write(tmp_path)).hosts
    assert (host.requests.count, round(host.requests.max_ms), host.groups[0].name) == (3, 20, "lm.py(3): generate")


def test_onnx_runtimes_runs_are_requests_and_its_nodes_are_ops(tmp_path):
    def event(category, name, start, time, thread=1, **args):
        return {
            "cat": category,
            "name": name,
            "ph": "X",
            "pid": 1,
            "tid": thread,
            "ts": start,
            "dur": time,
            "args": args,
        }

    events = [event("Session", "session_initialization", 1, 900)]
    for start in range(1000, 11_000, 1000):
        events += [
            event("Node", "dense_fence_before", start + 1, 1, op_name="MatMul"),
            event("Node", "dense_kernel_time", start + 2, 600, op_name="MatMul"),
            event("Node", "act_kernel_time", start + 610, 100, thread=2, op_name="Tanh"),
            event("Session", "model_run", start, 800),
        ]
    (path := tmp_path / "onnxruntime_profile.json").write_text(json.dumps(events))
    (host,) = report(path).hosts
    assert (host.requests.count, host.requests.p50_ms, host.unattributed_ms) == (10, 0.8, 0)
    assert [(op.name, op.type, op.self_ms) for op in host.ops] == [("dense", "MatMul", 6), ("act", "Tanh", 1)]


def test_the_layers_of_one_pass_are_not_steps(tmp_path):
    loop = Loop()
    for number in range(8):
        with loop.span("module.py(1): _call_impl", "python_function"), loop.module(f"Layer_{number}"):
            loop.launch("gemm", 10)
            with loop.span("aten::add", "cpu_op"):
                loop.spend(1000)
    assert report(loop.write(tmp_path)).hosts[0].unit is None


def with_metrics(folder, **gauges):
    """Twenty ordinary steps, after two seconds of readings. A gauge is a number, or its first and last."""
    loop = Loop()
    for _ in range(20):
        with loop.span(vllm(decoding=4)):
            loop.launch("gemm", 20_000)
            loop.item()
    trace, times = loop.write(folder / "pod.pt.trace.json"), tuple(range(-2000, 400, 200))
    usual = {"running_requests": 4, "waiting_requests": 0, "kv_cache_used": 0.2, "preemptions": 0, "steps": (0, 110)}
    usual |= {"generated_tokens": (0, 440), "first_tokens": (0, 4), "first_token_ms": (0, 200)}
    ends = {name: value if isinstance(value, tuple) else (value, value) for name, value in (usual | gauges).items()}
    series = {name: Series(times, tuple(np.linspace(*pair, len(times)).tolist())) for name, pair in ends.items()}
    (folder / "pod.vitals.json").write_bytes(Vitals(start_ns=0, seconds=2.4, series=series).encode())
    result = report(trace)
    assert_possible(result)
    return result.hosts[0]


@pytest.mark.parametrize(
    ("gauges", "cause", "setting"),
    [
        ({"waiting_requests": 6, "slots": 4}, ("queued", "slots"), "raise --max-num-seqs"),
        ({"waiting_requests": 2, "slots": 64, "kv_cache_used": 0.95}, ("queued", "kv_cache"), "--gpu-memory"),
        ({"waiting_requests": 1, "preemptions": (3, 5), "kv_cache_used": 1}, ("preempted", "kv_cache"), "seqs to 3"),
        (
            {"running_requests": (4, 3), "waiting_requests": (0, 1), "kv_cache_used": 0.92, "slots": 4},
            ("preempted", "kv_cache"),
            "seqs to 3",
        ),
    ],
    ids=["slots", "kv cache", "preempted", "preempted, and not yet counted"],
)
def test_the_metrics_tell_why_requests_waited_though_every_step_is_normal(tmp_path, gauges, cause, setting):
    (found,) = with_metrics(tmp_path, **gauges).diagnoses
    assert ((found.code, found.subject), found.confidence, setting in found.advice) == (cause, "high", True)


def test_a_healthy_engine_is_told_in_tokens_and_its_queue_is_ruled_out(tmp_path):
    host = with_metrics(tmp_path)
    assert (host.diagnoses, host.tokens.first_ms, host.tokens.per_second) == ((), 50, 200)
    assert {check.outcome for check in host.checked if check.code in ("queued", "preempted")} == {"ruled_out"}


def test_a_step_lasts_until_the_next_one_starts(tmp_path):
    loop = Loop()
    for _ in range(10):
        with loop.span(vllm(decoding=2)), loop.span("aten::mm", "cpu_op"):
            loop.spend(32_000)
        with loop.span("aten::argmax", "cpu_op"):
            loop.spend(40_000)
    assert report(loop.write(tmp_path)).hosts[0].tokens.p50_gap_ms == pytest.approx(72, abs=0.1)


def test_a_prompt_stalls_speculative_decoding_too(tmp_path):
    decoding = [("step[DRAFT bs=4]", 1), ("step[VERIFY bs=4]", 4)] * 5
    host = engine(tmp_path, [*decoding, ("step[EXTEND bs=1 toks=900]", 80), *decoding])
    assert [found.code for found in host.diagnoses] == ["prefill_stall"]
    assert "--enable-mixed-chunk" not in host.diagnoses[0].advice
