"""Each rule on a trace whose truth is known, and on its look-alike. test_accuracy.py runs them on real workers."""

import re

import pytest
from pytest import approx

from profsync.analysis.report import report
from profsync.workers.server import Throttling
from tests.analysis.scenes import (
    LAYERS,
    MODEL,
    batch,
    batched_request,
    grown,
    host_in,
    host_of,
    request,
    says,
    served,
    span,
    stopped,
    told,
    write,
)


def test_healthy_trace_gets_no_diagnosis_and_says_where_its_time_goes(tmp_path):
    wide = {f"StatefulPartitionedCall_2/{name}": 1.8 if "_2" in name else 0.4 for name in LAYERS}
    host = host_of(tmp_path, served(lambda _: wide))
    assert host.diagnoses == ()
    assert (host.scopes[0].name, host.scopes[0].share) == ("layer_2", approx(0.6, abs=0.01))
    assert says(host.verdict, "layer_2", "60%")


def test_keras_layers_count_as_their_block(tmp_path):
    ops = {f"net/stage{n}_block1_{part}/Conv2D": 0.2 * n for n in (1, 2) for part in ("conv1", "bn1", "conv2")}
    assert host_of(tmp_path, served(lambda _: ops)).scopes[0].name == "stage2_block1"


def test_bigger_model_is_a_group_and_not_a_tail(tmp_path):
    big = {f"vision/conv_{index}/Conv2D": 3 for index in range(5)}
    host = host_of(tmp_path, served(lambda index: LAYERS if index % 15 else big))
    assert [(group.name, group.requests.count) for group in host.groups] == [("net", 140), ("vision", 10)]
    assert (host.diagnoses, host.tail) == ((), ())


def test_tail_of_the_smaller_model_is_found_below_the_bigger_ones_median(tmp_path):
    big = {f"vision/conv_{index}/Conv2D": 30 for index in range(5)}
    slow = LAYERS | {"net/layer_1/expand": 60}
    host = host_of(tmp_path, served(lambda n: big if n % 30 == 0 else slow if n % 30 == 15 else LAYERS, every=40))
    (found,) = host.diagnoses
    assert (found.code, found.group, found.subject, found.count) == ("slow_op", "net", "net/layer_1/expand", 5)


def test_ops_that_all_grow_in_a_few_requests_are_a_bigger_input(tmp_path):
    host = host_of(tmp_path, served(lambda index: grown(15) if index % 40 == 7 else LAYERS))
    assert (told(host), host.diagnoses[0].count) == ([("input_size", "high")], 4)


@pytest.mark.parametrize("factor", [2.2, 5])
def test_modest_growth_of_all_ops_is_a_bigger_input_once_it_recurs(tmp_path, factor):
    host = host_of(tmp_path, served(lambda index: grown(factor) if index % 20 == 7 else LAYERS))
    assert (told(host), host.diagnoses[0].count) == ([("input_size", "high")], 8)


def test_ops_that_all_grow_for_a_while_are_the_machine(tmp_path):
    assert host_of(tmp_path, served(lambda index: grown(4) if 60 <= index < 90 else LAYERS)).diagnoses == ()


def test_stalls_that_land_in_any_op_blame_none(tmp_path):
    names = list(LAYERS)
    host = host_of(tmp_path, served(lambda n: LAYERS | ({names[n // 9 % 8]: 12} if n % 9 == 0 else {})))
    assert host.diagnoses == ()


def test_one_stall_that_catches_several_requests_in_the_main_op_is_not_firm(tmp_path):
    spans = served(lambda index: {"fusion": 90 if 70 <= index < 74 else 4, "softmax": 0.1}, every=10)
    assert "high" not in [confidence for _, confidence in told(host_of(tmp_path, spans))]


@pytest.mark.parametrize(("stall", "confidence"), [(40, "low"), (100, "high")])
def test_one_stall_while_other_requests_go_on_is_firm_if_no_machine_would_cause_it(tmp_path, stall, confidence):
    host = host_of(tmp_path, served(lambda index: LAYERS | ({"net/layer_1/expand": stall} if index == 70 else {})))
    assert told(host) == [("slow_op", confidence)]


@pytest.mark.parametrize(("slow", "even"), [((20, 50, 80, 110, 140), True), ((20, 35, 80, 100, 140), False)])
def test_trouble_that_comes_at_even_times_is_told_with_its_period(tmp_path, slow, even):
    spans = served(lambda index: LAYERS | ({"net/layer_1/expand": 60} if index in slow else {}))
    assert ("about every" in host_of(tmp_path, spans).diagnoses[0].evidence) == even


def test_pauses_are_not_blamed_on_the_ops_that_they_caught(tmp_path):
    host = host_of(tmp_path, stopped(served(count=600, every=2), [200.3, 501.1, 903.7], 85))
    assert told(host) == [("paused", "high")]
    assert says(host.verdict, "3 times", "85")


def test_calls_of_a_compiled_function_are_requests_and_those_that_compile_are_named(tmp_path):
    spans = []
    for index in range(40):
        compiles, thread = index in (10, 30), f"python {index % 2}"
        spans.append(span("serve", index * 400, 303 if compiles else 3, thread, tf_function_call="traced-xla"))
        spans += [span("tf.function-graph_building", index * 400 + 1, 300, thread)] * compiles
    host = host_of(tmp_path, spans)
    assert (host.requests.count, told(host)) == (40, [("compile", "high")])
    assert (host.diagnoses[0].extra_ms, host.diagnoses[0].offsets_ms) == (300, (4000, 12000))


def test_only_the_first_four_times_of_a_cause_are_in_its_summary(tmp_path):
    spans = []
    for index in range(60):
        compiles, thread = index % 10 == 1, f"python {index % 2}"
        spans.append(span("serve", index * 400, 303 if compiles else 3, thread, tf_function_call="traced-xla"))
        spans += [span("tf.function-graph_building", index * 400 + 1, 300, thread)] * compiles
    assert re.findall(r"[\d,]*400", host_of(tmp_path, spans).diagnoses[0].summary) == [
        "400",
        "4,400",
        "8,400",
        "12,400",
    ]


def test_xlas_op_that_hands_its_work_to_a_pool_lasts_until_its_end_mark(tmp_path):
    spans = []
    for index in range(1, 41):
        start, thread = index * 100, f"python {index % 2}"
        length = 60 if index % 10 == 5 else 4
        spans += [
            span("request", start, length + 0.2, thread, _r=1),
            span("conv.1", start + 0.1, 0.1, thread, hlo_op="conv.1", _pt=0, _p=index),
            span("end: conv.1", start + 0.1 + length, 0.001, "tf_XLAEigen/1", _ct=0, _c=index),
        ]
    host = host_of(tmp_path, spans)
    assert (host.typical[0].name, host.typical[0].ms) == ("conv.1", approx(4))
    assert [(each.code, each.subject) for each in host.diagnoses] == [("slow_op", "conv.1")]


def batched(*, wait, rows, padded, length=lambda padded: 2):
    spans = []
    for index in range(30):
        size = padded(index)
        spans += batched_request(index + 1, index * 200, wait + length(size) + 0.2, 0)
        spans += batch(index + 1, index * 200 + wait, {"dense": length(size)}, rows=rows, padded=size)
    return spans


def test_batch_timeout_comes_with_a_value_and_the_latency_that_it_would_give(tmp_path):
    (found,) = host_of(tmp_path, batched(wait=50, rows=2, padded=lambda _: 2)).diagnoses
    assert (found.code, found.subject, found.extra_ms) == ("batch_wait", "batch_timeout_micros", 50)
    assert (found.experiment.value, found.experiment.p50_ms) == ("0", approx(2.2))


def test_short_batch_timeout_is_what_batching_is_meant_to_cost(tmp_path):
    assert host_of(tmp_path, batched(wait=2, rows=8, padded=lambda _: 8, length=lambda _: 20)).diagnoses == ()


@pytest.mark.parametrize(("sizes", "predicted"), [((32,), 0.85), ((32, 64), 2.3)])
def test_padding_predicts_the_best_case_unless_the_trace_shows_what_a_row_costs(tmp_path, sizes, predicted):
    spans = batched(wait=0.1, rows=1, padded=lambda n: sizes[n % len(sizes)], length=lambda size: 1.5 + size / 2)
    (found,) = host_of(tmp_path, spans).diagnoses
    assert (found.code, found.subject) == ("padding", "allowed_batch_sizes")
    assert (found.experiment.setting, found.experiment.value) == ("add_to_allowed_batch_sizes", "1")
    assert (found.experiment.p50_ms, "at best" in found.advice) == (approx(predicted, abs=0.2), len(sizes) == 1)


def test_one_bigger_batch_does_not_tell_what_a_row_costs(tmp_path):
    spans = batched(wait=0.1, rows=1, padded=lambda n: 64 if n == 7 else 32, length=lambda size: 16)
    assert told(host_of(tmp_path, spans)) == [("padding", "high")]


def test_a_few_batches_that_start_late_are_not_taken_for_a_timeout(tmp_path):
    spans = []
    for index in range(30):
        wait = 6 if index == 7 else 0.1
        spans += batched_request(index + 1, index * 200, wait + 16.2, 0)
        spans += batch(index + 1, index * 200 + wait, {"dense": 16}, rows=1, padded=32)
    (found,) = host_of(tmp_path, spans).diagnoses
    assert (found.code, found.experiment.p50_ms) == ("padding", approx(0.7, abs=0.2))


def test_pool_of_one_thread_with_a_queue_is_saturated(tmp_path):
    spans = []
    for index in range(60):
        whole, *ran = request(index + 1, index * 4, MODEL, wait=40, client=index % 12)
        spans += [whole, *(each._replace(track="tf_Compute/0") for each in ran)]
    host = host_of(tmp_path, spans)
    assert told(host) == [("saturated", "high")]
    assert "more inter-op threads" in host.diagnoses[0].advice


def test_top_makes_the_lists_longer(tmp_path):
    path = write(tmp_path, served(lambda _: {f"op_{index}": 0.02 for index in range(120)}, count=12))
    usual, longer = (report(path, top=top).hosts[0] for top in (0, 110))
    assert (len(usual.ops), len(usual.slowest), len(longer.ops), len(longer.slowest)) == (100, 5, 110, 12)


@pytest.mark.parametrize(
    ("periods", "subject", "advice"),
    [
        (3, "cpu_limit", "limit (now 1.5); keep TensorFlow's intra-op and inter-op threads to 2"),
        (0, None, "look for swapping, a stopped"),
    ],
)
def test_the_containers_count_proves_throttling_or_rules_it_out(tmp_path, periods, subject, advice):
    spans = stopped(served(count=600, every=2), [200.3, 501.1, 903.7], 85)
    host = host_in(tmp_path, spans, cpus=64, cpu_limit=1.5, throttling=Throttling(1.2, 12, periods, 90.0 * periods))
    (found,) = host.diagnoses
    assert (found.subject, advice in found.advice, f"in {periods} of 12 periods" in found.evidence) == (
        subject,
        True,
        True,
    )
    assert ("was throttled" in host.verdict, "throttled" in [each.code for each in host.findings]) == (
        bool(periods),
    ) * 2


def test_pauses_too_short_to_tell_from_a_busy_machine_are_firm_once_they_are_counted(tmp_path):
    spans = stopped(served(count=600, every=2), [200.3, 541.1, 873.7], 30)
    assert ("paused", "high") not in told(host_in(tmp_path, spans))
    assert told(host_in(tmp_path, spans, cpu_limit=1, throttling=Throttling(1.2, 12, 3, 95))) == [("paused", "high")]


def test_throttling_alone_is_a_finding_and_no_diagnosis(tmp_path):
    host = host_in(tmp_path, served(), cpu_limit=1, throttling=Throttling(3, 30, 9, 20))
    assert (host.diagnoses, "throttled" in [each.code for each in host.findings]) == ((), True)


def test_advice_names_the_value_in_force(tmp_path):
    spans = batched(wait=50, rows=1, padded=lambda index: 1)
    (found,) = host_in(tmp_path, spans, batching={"batch_timeout_micros": (50_000,)}).diagnoses
    assert says(found.advice, "batch_timeout_micros", "50000")
