import dataclasses
import json
import random

import msgspec
import pytest
from pytest import approx

from profsync.analysis.report import report
from profsync.errors import Code, UsageError
from profsync.logdir.layout import RECEIPT
from profsync.logdir.receipts import Receipt
from profsync.vitals import SUFFIX, Series, Vital, Vitals
from profsync.workers.server import Server
from tests.analysis.scenes import MODEL, codes, request, says, span, traffic, write

# Mean cores.
QUIET = {Vital.ON_CORE: 0.5, Vital.WAITING_FOR_CORE: 0.01, Vital.NODE_BUSY: 0.55}
NEIGHBOURS = {Vital.ON_CORE: 0.5, Vital.WAITING_FOR_CORE: 0.66, Vital.NODE_BUSY: 2}
OWN_THREADS = {Vital.ON_CORE: 1.95, Vital.WAITING_FOR_CORE: 9, Vital.NODE_BUSY: 1.96}
THROTTLED = {**NEIGHBOURS, Vital.THROTTLED: 0.65}


def write_vitals(trace, cores, loop=None, processor="Xeon", python="3.12"):
    """`loop` gives the fixed loop's time, against its usual one, by the time in milliseconds."""
    series = {name.value: Series((0, 1000), (0, 1000 * rate)) for name, rate in cores.items()}
    platform = {}
    if loop:
        times = tuple(range(0, 4000, 20))
        series[Vital.LOOP.value] = Series(times, tuple(8000 * loop(now) for now in times))
        platform = {"processor": processor, "python": python}
    vitals = Vitals(start_ns=0, seconds=1, seen="process", series=series, **platform)
    trace.with_name("pod" + SUFFIX).write_bytes(vitals.encode())


def write_server(trace, **server):
    receipt = Receipt(origin="test", time="2026-01-01T00:00:00Z", capture=Server(**server).for_receipt())
    trace.with_name("pod" + RECEIPT).write_bytes(msgspec.json.encode(receipt))


@pytest.fixture
def against(tmp_path):
    def compare(spans, base=None, gate="10%", machine=None, base_machine=QUIET):
        """Given a `machine`, both sides have vitals."""
        base = write(tmp_path / "base", traffic(seed=99) if base is None else base)
        new = write(tmp_path / "new", spans)
        if machine:
            write_vitals(new, machine)
            write_vitals(base, base_machine)
        return report(new, against=base, fail_if_slower=gate)

    return compare


def changes(comparison):
    return [(op.name, op.change) for op in comparison.ops]


def test_changes_come_largest_first_with_ops_that_appeared_and_vanished(against):
    model = {**MODEL, "dense_1": 4, "dense_2": 0.5, "attention": 2}
    del model["dense_0"]
    result = against(traffic(ops=model))
    expected = [("dense_1", "slower"), ("attention", "appeared"), ("dense_0", "vanished"), ("dense_2", "faster")]
    assert changes(result.comparison) == expected
    assert (result.comparison.ops[0].base_ms, result.comparison.ops[0].ms) == approx((1, 4), rel=0.02)
    assert result.error.code is Code.SLOWER_THAN_BASE
    assert "op dense_1 takes 4" in result.verdict


@pytest.mark.parametrize(("gate", "fails"), [("10%", True), ("20%", False)])
def test_gate_fails_only_past_its_allowance(against, gate, fails):
    result = against(traffic(ops={**MODEL, "dense_1": 1.6}), gate=gate)
    assert (result.comparison.change, result.comparison.slower_by) == ("slower", approx(0.146, abs=0.01))
    assert bool(result.error) == fails


def test_many_small_ops_that_each_got_slower_add_up_to_a_regression(against):
    model = {f"{kind}_{index}": 0.1 for kind in ("conv", "norm", "relu") for index in range(15)}
    slower = {name: 0.2 if name.startswith("conv") else length for name, length in model.items()}
    result = against(traffic(30, slower), traffic(30, model, seed=1))
    assert {op.name.split("_")[0] for op in result.comparison.ops} == {"conv"}
    assert result.error.code is Code.SLOWER_THAN_BASE


def test_faster_model_passes_the_gate(against):
    result = against(traffic(ops={**MODEL, "dense_1": 0.1}))
    assert (result.comparison.change, result.error) == ("faster", None)


@pytest.mark.slow
def test_unchanged_model_is_never_a_regression_on_a_machine_whose_speed_and_load_drift(against):
    def capture(dice, load):
        speed, wobble = dice.uniform(1, 1.2), [dice.gauss(1, 0.05) for _ in range(6)]
        stalls = {dice.randrange(60): {dice.choice(list(MODEL)): dice.uniform(3, 20)} for _ in range(dice.randrange(4))}
        return traffic(
            60,
            seed=dice.random(),
            jitter=0.15,
            wait=lambda each: each.expovariate(1 / load),
            slow=stalls,
            scale=lambda index: speed * wobble[index // 10],
        )

    dice = random.Random(1)
    results = []
    for _ in range(30):
        load, machine = dice.choice([(0.1, None), (0.1, QUIET), (2, NEIGHBOURS)])
        results.append(against(capture(dice, load), capture(dice, 0.1), gate="0%", machine=machine))
    assert max(result.comparison.slower_by for result in results) > 0.25
    assert [result.verdict for result in results if result.error] == []


def test_op_that_load_stretches_in_most_requests_but_not_the_fastest_has_not_changed(against):
    result = against(traffic(slow={index: {"dense_2": 3} for index in range(120) if index % 4}))
    assert (result.comparison.ops, result.error) == ((), None)


def test_rise_that_a_slower_machine_could_explain_passes_with_a_note(against):
    result = against(traffic(scale=lambda index: 1.2 * (1.1 if index // 15 % 2 else 0.9)))
    assert (result.comparison.change, result.comparison.ops, result.error) == ("unclear", (), None)
    assert "noisy_comparison" in codes(result)
    assert result.verdict.startswith("20% slower than the base")


def test_the_same_rise_on_a_machine_that_holds_steady_is_a_regression(against):
    assert against(traffic(scale=lambda index: 1.22)).error.code is Code.SLOWER_THAN_BASE


@pytest.mark.parametrize("machine", [None, QUIET])
@pytest.mark.parametrize("times", [1.5, 1.65, 2])
def test_model_that_is_slower_all_over_fails_however_the_machine_wandered(against, times, machine):
    def wandering(seed, times):
        return traffic(seed=seed, jitter=0.15, scale=lambda index: times * (0.7, 1, 1.4)[index // 12 % 3])

    result = against(wandering(1, times), wandering(2, 1), machine=machine)
    assert result.error.code is Code.SLOWER_THAN_BASE
    assert result.comparison.groups[0].rise == result.comparison.slower_by == approx(times - 1, abs=0.1)
    assert ("Without vitals" in result.verdict) == (machine is None)


def on_cores(folder, loop, model=1, *, follows=True, cores=8, **platform):
    """A model of some size, on cores that take `loop` times as long as usual."""
    scale = model * (loop if follows else 1)
    trace = write(folder, traffic(seed=model + loop, jitter=0.15, scale=lambda _: scale))
    write_vitals(trace, {**QUIET, Vital.ON_CORE: cores}, lambda now: loop, **platform)
    return trace


def gate(new, base):
    return report(new, against=base, fail_if_slower="10%")


def test_slower_cores_are_told_and_taken_out(tmp_path):
    result = gate(on_cores(tmp_path / "new", 1.6), on_cores(tmp_path / "base", 1))
    assert (result.error, result.comparison.change) == (None, "unclear")
    assert (result.comparison.loop_slower_by, result.comparison.groups[0].rise) == approx((0.6, 0), abs=0.05)
    assert says(result.verdict, "% slower", "cores", "60% slower")


def test_faster_cores_do_not_hide_a_slower_model(tmp_path):
    result = gate(on_cores(tmp_path / "new", 1, model=1.5), on_cores(tmp_path / "base", 1.35))
    assert result.comparison.slower_by == approx(0.11, abs=0.05)
    assert (result.error.code, result.comparison.groups[0].rise) == (Code.SLOWER_THAN_BASE, approx(0.5, abs=0.06))


def test_an_equal_time_on_faster_cores_is_neither_slower_nor_the_same(tmp_path):
    new, base = on_cores(tmp_path / "new", 1), on_cores(tmp_path / "base", 1.7, follows=False)
    result = gate(new, base)
    assert (result.error, result.comparison.change, says(result.verdict, "cores", "faster")) == (None, "unclear", True)
    assert report(new, against=base, fail_if_slower="10%", fail_if_unclear=True).error.code is Code.TOO_NOISY


def test_slower_cores_do_not_excuse_a_server_that_hardly_uses_them(tmp_path):
    new = on_cores(tmp_path / "new", 1.6, model=1.6, follows=False, cores=0.005)
    assert gate(new, on_cores(tmp_path / "base", 1, cores=0.005)).error.code is Code.SLOWER_THAN_BASE


@pytest.mark.parametrize("other", [{"processor": "Graviton"}, {"python": "3.14"}])
def test_the_loop_of_another_processor_or_python_excuses_nothing(tmp_path, other):
    result = gate(on_cores(tmp_path / "new", 1.6, **other), on_cores(tmp_path / "base", 1))
    assert (result.error.code, result.comparison.loop_slower_by) == (Code.SLOWER_THAN_BASE, None)
    assert ("Graviton" in result.verdict) == ("processor" in other)


def test_a_spell_that_slowed_part_of_the_base_hides_no_slower_model(against):
    base = traffic(seed=9, jitter=0.15, scale=lambda index: 2 if index >= 60 else 1)
    result = against(traffic(jitter=0.15, scale=lambda _: 1.5), base, machine=QUIET)
    assert (result.error.code, result.comparison.groups[0].rise) == (Code.SLOWER_THAN_BASE, approx(0.5, abs=0.06))
    assert "faster half" in result.verdict


def faulting(faults, grows=True):
    """So many page faults a millisecond, which take three fifths of its time on a core."""
    return {**QUIET, Vital.IN_KERNEL: 0.3, Vital.PAGE_FAULTS: faults, Vital.RESIDENT: 4096 * faults * grows}


def test_slow_page_faults_are_told_and_taken_out(against):
    result = against(held_up(), machine=faulting(20), base_machine=faulting(0))
    assert (result.error, result.comparison.crowding < 0.01) == (None, True)
    assert says(result.verdict, "2.0 times", "page faults", "100%")


@pytest.mark.parametrize(
    ("machine", "base"),
    [(faulting(200), faulting(0)), (faulting(20, grows=False), faulting(0)), (faulting(20), QUIET)],
    ids=["quick", "on memory that it maps again and again", "not read in the base"],
)
def test_other_page_faults_excuse_nothing(against, machine, base):
    assert against(held_up(), machine=machine, base_machine=base).error.code is Code.SLOWER_THAN_BASE


def test_a_crowded_base_hides_no_slower_layer(against):
    result = against(traffic(ops={**MODEL, "dense_1": 2}), machine=QUIET, base_machine=NEIGHBOURS)
    assert (changes(result.comparison), result.error.code) == ([("dense_1", "slower")], Code.SLOWER_THAN_BASE)


def test_long_op_that_neighbours_stretch_even_in_its_fastest_runs_has_not_changed(against):
    model = {**MODEL, "fused": 1.5}
    result = against(traffic(ops={**model, "fused": 2.6}), traffic(ops=model, seed=9), machine=NEIGHBOURS)
    assert (result.comparison.ops, result.error) == ((), None)


def held_up(times=1):
    """Most requests wait for a core in one op or another, which doubles them. Each op is spared in some."""
    slow = {index: {list(MODEL)[index % 5]: 4.1 * times} for index in range(120) if index % 12}
    return traffic(slow=slow, scale=lambda _: times)


def test_only_waiting_that_the_vitals_show_to_be_for_neighbours_is_taken_out(against):
    result = against(held_up(), machine=NEIGHBOURS)
    assert (result.error, result.comparison.groups[0].rise) == (None, approx(0, abs=0.03))
    assert says(result.verdict, "2.0 times", "median 8.")
    assert says(result.verdict, "99%", " 0%")
    assert "noisy_comparison" in codes(result)


@pytest.mark.parametrize("machine", [QUIET, OWN_THREADS, THROTTLED])
def test_waiting_that_is_the_servers_own_doing_fails(against, machine):
    result = against(held_up(), machine=machine)
    assert (result.error.code, result.comparison.groups[0].rise) == (Code.SLOWER_THAN_BASE, approx(1, abs=0.05))


def test_neighbours_do_not_hide_a_slower_model(against):
    result = against(held_up(1.5), machine=NEIGHBOURS)
    assert result.verdict.startswith("3.0 times as slow as the base")
    assert (result.error.code, result.comparison.groups[0].rise) == (Code.SLOWER_THAN_BASE, approx(0.5, abs=0.05))

    result = against(traffic(scale=lambda _: 1.5), held_up(), machine=QUIET, base_machine=NEIGHBOURS)
    assert (result.comparison.slower_by < 0, result.error.code) == (True, Code.SLOWER_THAN_BASE)


def test_machine_that_is_as_crowded_as_the_bases_does_not_excuse_a_long_wait(against):
    result = against(traffic(wait=10), machine=NEIGHBOURS, base_machine=NEIGHBOURS)
    assert (result.error.code, result.comparison.groups[0].rise) == (Code.SLOWER_THAN_BASE, approx(2.4, abs=0.1))


def test_work_on_the_nodes_other_cpus_does_not_excuse_a_server_that_fills_its_own(tmp_path):
    base, new = write(tmp_path / "base", traffic(seed=9)), write(tmp_path / "new", held_up())
    for trace, cores in ((base, QUIET), (new, OWN_THREADS)):
        write_vitals(trace, {**cores, Vital.NODE_BUSY: 40})
        write_server(trace, cpus=2, node_cpus=64)
    assert report(new, against=base, fail_if_slower="10%").error.code is Code.SLOWER_THAN_BASE


def test_base_whose_ops_mostly_waited_is_compared_without_a_crash(against):
    overloaded = traffic(slow={index: {"dense_0": 30, "dense_1": 30} for index in range(120) if index % 4})
    result = against(traffic(seed=1), overloaded)
    assert result.verdict.startswith("16 times as fast as the base")
    assert -1 < result.comparison.groups[0].rise < 0


def test_settings_threads_and_dtypes_that_differ_are_told(tmp_path):
    def run(name, dtype, threads, **server):
        spans = [each._replace(args={**each.args, "shape": f"({dtype}[8,64])"}) for each in traffic()]
        trace = write(tmp_path / name, spans)
        write_vitals(trace, {Vital.THREADS: threads / 1000})
        write_server(trace, **server)
        return trace

    base = run("base", "float", 20, cpus=2, cpu_limit=2, flags={"port": "8500"})
    new = run(
        "new",
        "double",
        80,
        cpus=2,
        cpu_limit=0.5,
        memory_limit=2**30,
        flags={"port": "8500", "enable_batching": "true"},
    )
    result = report(new, against=base)
    assert [dataclasses.astuple(each) for each in result.comparison.differences] == [
        ("CPU limit", "2.0", "0.5"),
        ("dtypes", "float", "double"),
        ("--enable_batching", "unset", "true"),
        ("threads", "20", "80"),
    ]
    assert says(result.verdict, "CPU limit", "0.5", "2.0", "double", "float")
    assert report(base, against=base).comparison.differences == ()


def test_pytorchs_dtypes_that_differ_are_told(tmp_path):
    def run(name, dtype):
        op = {"ph": "X", "cat": "cpu_op", "name": "aten::mm", "pid": 1, "tid": 1, "dur": 900}
        step = op | {"cat": "user_annotation", "dur": 1000}
        events = [step | {"name": f"ProfilerStep#{n}", "ts": 1000 * n} for n in range(12)]
        events += [op | {"ts": 1000 * n + 10, "args": {"Input type": [dtype, "Scalar"]}} for n in range(12)]
        (tmp_path / name).write_text(json.dumps({"traceEvents": events}))
        return tmp_path / name

    (found,) = report(run("new.json", "float"), against=run("base.json", "c10::BFloat16")).comparison.differences
    assert (found.name, found.base, found.value) == ("dtypes", "bfloat16", "float")


def test_long_wait_in_every_request_is_a_regression_though_no_op_changed(against):
    result = against(traffic(wait=10))
    assert result.error.code is Code.SLOWER_THAN_BASE
    assert "waiting from 100 us to 10 ms" in result.verdict


def test_op_that_became_slow_in_a_few_requests_is_a_regression_of_p99(against):
    result = against(traffic(300, slow={index: {"embed": 100} for index in range(5, 300, 40)}), traffic(300, seed=9))
    assert (result.comparison.percentile, changes(result.comparison)) == ("p99", [("embed", "slower")])
    assert result.error.code is Code.SLOWER_THAN_BASE


def test_mended_tail_leads_though_the_median_fell_a_little_too(against):
    base = traffic(300, slow={index: {"embed": 100} for index in range(5, 300, 40)})
    comparison = against(traffic(300, seed=9, scale=lambda _: 0.75), base).comparison
    assert (comparison.change, comparison.percentile) == ("faster", "p99")


def test_slow_tail_that_the_base_has_too_is_no_regression(against):
    def rare(every):
        return traffic(300, seed=every, slow={index: {"embed": 100} for index in range(5, 300, every)})

    assert against(rare(50), rare(150)).error is None


def test_tail_that_fell_is_told_though_the_base_has_too_few_slow_requests_to_prove_it(against):
    result = against(traffic(), traffic(seed=9, slow={40: {"embed": 100}, 80: {"embed": 100}}))
    assert result.comparison.change == "same"
    assert "p99 fell from" in result.verdict
    assert "may be chance" in result.verdict
    assert "fell" not in against(traffic()).verdict


def test_cheap_op_that_tensorflow_stopped_tracing_has_not_vanished(against):
    assert against(traffic(), traffic(ops={**MODEL, "relu": 0.002})).comparison.ops == ()


def test_op_that_ran_once_has_not_appeared(against):
    assert against(traffic(slow={3: {"reload": 1}})).comparison.ops == ()


def loop(*, load=1.0, decode=1.0, ops=MODEL, marked=("load", "decode", "predict")):
    """Steps that load, with decoding inside that, and then run the model inside a span."""
    dice, spans, now = random.Random(load + decode), [], 0
    for index in range(40):
        outer, inner = (length * dice.lognormvariate(0, 0.03) for length in (load, decode))
        running = sum(ops.values()) + 0.3
        marks = [("load", now + 0.01, outer + inner), ("decode", now + 0.02, inner)]
        marks.append(("predict", now + outer + inner + 0.02, running))
        spans.append(span("step", now, outer + inner + running + 0.03, "python 0", step_num=index, _r=1))
        spans += [span(*mark, "python 0") for mark in marks if mark[0] in marked]
        spans += request(index + 1, marks[2][1] + 0.1, ops)
        now += outer + inner + running + 1
    return spans


@pytest.mark.parametrize(
    ("change", "culprit"),
    [
        ({"load": 2}, ("wait", "span load")),
        ({"decode": 2}, ("wait", "span decode")),
        ({"ops": {**MODEL, "dense_1": 2}}, ("op", "dense_1")),
    ],
)
def test_users_span_is_blamed_for_its_own_time_and_not_for_what_is_inside_it(against, change, culprit):
    result = against(loop(**change), loop())
    assert [(op.kind, op.name, op.delta_ms) for op in result.comparison.ops] == [(*culprit, approx(1, abs=0.05))]
    assert result.error.code is Code.SLOWER_THAN_BASE


@pytest.mark.parametrize("marked", [(), ("load", "predict")])
def test_adding_or_removing_marks_is_no_change(against, marked):
    assert against(loop(), loop(marked=marked)).comparison.ops == ()
    assert against(loop(marked=marked), loop()).comparison.ops == ()


def test_gate_does_not_pass_on_too_few_requests(against):
    result = against(traffic(4))
    assert result.error.code is Code.NO_EVENTS
    assert says(result.verdict, "4 requests", "120")
    assert "the base has 120 and this has 2" in against(traffic(2)).verdict


def test_gate_without_a_base_is_refused(tmp_path):
    with pytest.raises(UsageError, match="nothing to compare with"):
        report(write(tmp_path, traffic(1)), fail_if_slower="10%")


def fleet(folder, **hosts):
    for name, spans in hosts.items():
        write(folder / f"{name}.xplane.pb", spans)
    return folder


def test_runs_whose_hosts_have_other_names_are_compared_as_wholes(tmp_path):
    base = fleet(tmp_path / "base", a=traffic(40), b=traffic(60, seed=1))
    slower = {**MODEL, "embed": 3}
    comparison = report(fleet(tmp_path / "new", c=traffic(50, slower), d=traffic(30, slower)), against=base).comparison
    assert (comparison.base_latency.count, comparison.latency.count) == (100, 80)
    assert (comparison.change, comparison.ops[0].name, comparison.ops[0].ms) == ("slower", "embed", approx(3, rel=0.02))


def test_outlier_is_named_first_with_the_op_that_makes_it_one(tmp_path):
    result = report(fleet(tmp_path, a=traffic(seed=1), b=traffic(ops={**MODEL, "dense_2": 9}), c=traffic(seed=2)))
    assert [(each.host, changes(each.comparison)) for each in result.outliers] == [("b", [("dense_2", "slower")])]
    assert result.hosts[0].host == "b"
    assert says(result.verdict, " b ", "dense_2")


def test_host_with_a_slow_tail_is_an_outlier_though_its_median_is_the_middle_one(tmp_path):
    tail = traffic(300, slow={index: {"embed": 100} for index in range(5, 300, 40)})
    run = fleet(tmp_path, a=traffic(300, scale=lambda _: 0.98), b=tail, c=traffic(300, scale=lambda _: 1.02))
    assert [(each.host, each.comparison.percentile) for each in report(run).outliers] == [("b", "p99")]


def test_host_on_a_slower_machine_is_an_outlier_though_no_one_op_is_to_blame(tmp_path):
    result = report(fleet(tmp_path, a=traffic(seed=1), b=traffic(scale=lambda _: 1.4), c=traffic(seed=2)))
    assert [(each.host, each.comparison.ops) for each in result.outliers] == [("b", ())]
    assert "no one op stands out" in result.verdict


def test_outlier_on_slower_cores_is_told_so(tmp_path):
    for host, loop in (("a", 1), ("b", 1.01), ("pod", 1.6)):
        trace = on_cores(tmp_path / f"{host}.xplane.pb", loop)
        (tmp_path / f"pod{SUFFIX}").rename(trace.with_name(host + SUFFIX))
    result = report(tmp_path)
    assert ([each.host for each in result.outliers], says(result.verdict, "cores", "% slower")) == (["pod"], True)


def test_like_hosts_have_no_outlier(tmp_path):
    result = report(fleet(tmp_path, a=traffic(seed=1), b=traffic(seed=2), c=traffic(seed=3)))
    assert result.outliers == ()


def test_host_with_too_few_requests_is_neither_blamed_nor_cleared(tmp_path):
    result = report(fleet(tmp_path, a=traffic(seed=1), b=traffic(seed=2), c=traffic(1, wait=50)))
    assert result.outliers == ()
    assert says(result.verdict, "1 of 3", " c")


@pytest.mark.parametrize(
    ("change", "percentile"),
    [
        ({"wait": lambda dice: 100 if dice.random() < 0.05 else 0.1}, "p99"),
        ({"slow": {index: {"embed": 3.5} for index in range(0, 120, 3)}}, "p90"),
    ],
)
def test_slower_tail_that_passes_the_gate_is_still_told(against, change, percentile):
    result = against(traffic(**change))
    assert result.error is None
    assert f"{percentile} rose from" in result.verdict
    assert "noisy_comparison" in codes(result)
    assert "rose" not in against(traffic()).verdict


def two_models(seed, block=1.0):
    """Nine requests in ten go to a small model."""
    dice, spans = random.Random(seed), []
    for index in range(100):
        big = {f"vision/block_{n}/{op}": block if n == 2 else 1 for n in range(4) for op in ("conv", "norm")}
        ops = {f"text/{name}": length for name, length in MODEL.items()} if index % 10 else big
        spans += request(index + 1, index * 40, {op: each * dice.lognormvariate(0, 0.03) for op, each in ops.items()})
    return spans


def test_model_with_a_tenth_of_the_traffic_fails_the_gate_and_its_layer_is_named(against):
    result = against(two_models(1, block=3), two_models(2))
    assert [(group.name, group.change) for group in result.comparison.groups] == [
        ("vision", "slower"),
        ("text", "same"),
    ]
    assert [(scope.name, scope.delta_ms) for scope in result.comparison.scopes] == [("block_2", approx(4, rel=0.1))]
    assert result.error.code is Code.SLOWER_THAN_BASE
    assert result.verdict.startswith("vision is 48% slower") and "layer block_2" in result.verdict


def test_model_that_only_one_side_has_is_named_and_not_compared(against):
    result = against(two_models(1), traffic(ops={f"text/{name}": length for name, length in MODEL.items()}))
    assert [(group.name, group.change) for group in result.comparison.groups] == [
        ("text", "same"),
        ("vision", "appeared"),
    ]
    assert result.error is None


def test_slower_layer_fails_the_gate_though_a_faster_machine_hides_it(against):
    result = against(traffic(ops={**MODEL, "dense_1": 2}, scale=lambda _: 0.8))
    assert result.comparison.slower_by == approx(0, abs=0.03)
    assert (result.comparison.groups[0].rise, result.error.code) == (approx(0.15, abs=0.03), Code.SLOWER_THAN_BASE)


def in_steps(spans, length):
    """Mark steps around one client's requests."""
    end = max(each.start_ps + each.duration_ps for each in spans) / 1e9
    marks = [span("step", n * length, length, "python 0", step_num=n, _r=1) for n in range(int(end // length) + 1)]
    return [*marks, *spans]


def one_client(ops):
    return [each for index in range(100) for each in request(index + 1, 1 + index * 20, ops)]


def test_marked_steps_are_not_compared_with_requests_but_the_requests_inside_them_are(against):
    result = against(one_client({name: 3 * length for name, length in MODEL.items()}), in_steps(one_client(MODEL), 100))
    assert (result.comparison.unit, result.comparison.slower_by) == ("request", approx(2, abs=0.1))
    assert result.error.code is Code.SLOWER_THAN_BASE


def test_steps_with_no_requests_inside_cannot_be_compared_with_requests(against):
    result = against(traffic(), [span("step", 10 * n, 9, step_num=n) for n in range(30)])
    assert (result.comparison.slower_by, result.error.code) == (None, Code.NO_EVENTS)
    assert "the base has steps, and this has requests" in result.verdict


def test_far_slower_tail_is_still_told_when_the_median_rose_too(against):
    result = against(
        traffic(ops={**MODEL, "embed": 1}, wait=lambda dice: 100 if dice.random() < 0.03 else 0.1), gate="20%"
    )
    assert (result.comparison.change, result.error) == ("slower", None)
    assert "p99 rose from" in result.verdict


def test_few_steps_are_compared_op_by_op_with_low_confidence(against):
    def steps(ops):
        return in_steps([each for index in range(4) for each in request(index + 1, 1 + index * 20, ops)], 20)

    comparison = against(steps({**MODEL, "dense_1": 5}), steps(MODEL)).comparison
    assert (comparison.change, comparison.confidence, changes(comparison)) == ("slower", "low", [("dense_1", "slower")])


@pytest.mark.parametrize(("wobble", "code"), [(0, None), (0.3, Code.TOO_NOISY)])
def test_strict_gate_fails_only_where_noise_could_hide_a_rise(tmp_path, wobble, code):
    base = write(tmp_path / "base", traffic(seed=9))
    new = write(tmp_path / "new", traffic(scale=lambda index: 1 + wobble * (index // 12 % 3 - 1)))
    result = report(new, against=base, fail_if_slower="10%", fail_if_unclear=True)
    assert (result.error and result.error.code) is code
    assert result.comparison.change == ("unclear" if code else "same")
    assert report(new, against=base, fail_if_slower="10%").error is None


def keras(name, wide=1.0, small=1.0):
    """Layers of a few large ops and many small ones."""
    ops = {f"{name}/layer_{n}/dense_{m}": wide if n == 1 else 1 for n in range(4) for m in range(2)}
    return ops | {f"{name}/layer_{n}/norm_{m}": 0.02 * small for n in range(4) for m in range(10)}


def test_wider_layer_is_found_though_the_export_has_another_name_and_small_ops_ran_slower(against):
    result = against(traffic(40, keras("functional_2", wide=2, small=2)), traffic(40, keras("functional_1"), seed=1))
    assert result.comparison.scopes[0].name == "layer_1"
    assert result.error.code is Code.SLOWER_THAN_BASE


def test_time_that_moves_between_a_layers_ops_is_no_change(against):
    shuffled = keras("net") | {"net/layer_2/dense_0": 1.7, "net/layer_2/dense_1": 0.3}
    assert against(traffic(40, shuffled), traffic(40, keras("net"), seed=1)).comparison.change == "same"


def test_base_of_another_model_is_called_that_and_fails_a_strict_gate(tmp_path):
    base, new = write(tmp_path / "base", traffic(40, keras("net"))), write(tmp_path / "new", traffic(40))
    result = report(new, against=base, fail_if_slower="10%", fail_if_unclear=True)
    assert result.verdict.startswith("These share almost no ops")
    assert (result.comparison.confidence, result.error.code) == ("low", Code.TOO_NOISY)


@pytest.mark.parametrize(("more", "fails"), [(1.3, False), (2, True)])
def test_a_median_that_rose_while_the_ops_did_not_must_be_beyond_noise(against, more, fails):
    result = against(traffic(wait=0.1 + more), machine=QUIET)
    assert (result.comparison.slower_by, bool(result.error)) == (approx(more / 4.1, abs=0.03), fails)
