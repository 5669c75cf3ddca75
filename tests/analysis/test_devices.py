"""Where a device's time goes, and why it idles, on stand-ins with known answers."""

import dataclasses
import random

import pytest

from profsync.analysis.read import reading
from profsync.analysis.read.frameworks.kernels import Purpose, device_purpose
from profsync.analysis.report import report
from profsync.trace.kernel_names import short_name
from profsync.trace.model import Name
from tests.analysis import scenes
from tests.analysis.scenes import codes, says, span
from tests.support.gpu_loops import ALL_REDUCE, LOADER, SIDE, Loop, training


def host_of(folder, loop, *others):
    (host,) = report(loop.write(folder, *others)).hosts
    return host


def said(host):
    return [(each.code, each.confidence, each.subject) for each in host.diagnoses]


def repeat(body, steps=6):
    loop = Loop()
    for _ in range(steps):
        with loop.step():
            body(loop)
    return loop


def kernels(loop, count, time):
    for _ in range(count):
        loop.launch("gemm", time)


def test_communication_and_copies_count_only_where_nothing_computes(tmp_path):
    loop = Loop()
    loop.launch("gemm", 1000)
    loop.all_reduce(700, overlapped=True)
    loop.launch("gemm", 500)
    loop.launch("Memcpy DtoH", 300, op="aten::copy_", stream=SIDE, category="gpu_memcpy")
    loop.launch("gemm", 100, after=3010)
    host = host_of(tmp_path, loop)
    (device,) = host.devices
    assert (device.compute_ms, device.communication_ms, device.copy_ms, device.idle_ms) == (1.6, 0.2, 0.3, 1)
    assert (device.busy_ms, device.host_idle_ms) == (2.1, 0)
    launched = {op.name: op.device_ms for op in host.ops}
    assert launched == {"aten::mm": 1.6, "record_param_comms": 0.7, "aten::copy_": 0.3}
    assert {each.name: each.kind for each in host.kernels}[ALL_REDUCE] == "communication"


def test_slices_change_no_figure(tmp_path, monkeypatch):
    loop = training(random.Random(1), steps=12, layers=100)
    whole = host_of(tmp_path, loop)
    monkeypatch.setattr(reading, "SLICE_ROWS", 512)
    sliced = host_of(tmp_path, loop)
    assert dataclasses.astuple(sliced.devices[0])[:8] == dataclasses.astuple(whole.devices[0])[:8]
    assert sliced.devices[0].host_idle_ms == pytest.approx(whole.devices[0].host_idle_ms, rel=0.05)
    assert (sliced.steps, sliced.ops, sliced.findings) == (whole.steps, whole.ops, whole.findings)


@pytest.mark.parametrize("marked", [True, False])
def test_tiny_kernels_with_gaps_between_are_bound_by_launches(tmp_path, marked):
    loop = repeat(lambda loop: kernels(loop, 50, 3))
    loop.events = [each for each in loop.events if marked or each["cat"] != "user_annotation"]
    host = host_of(tmp_path, loop)
    assert said(host) == [("launch_bound", "high", "GPU:0")]
    assert says(host.verdict, "GPU:0", "70%")


def test_tiny_kernels_that_were_queued_in_time_are_not(tmp_path):
    def body(loop):
        for _ in range(50):
            loop.launch("gemm", 5, after=loop.free[7] + 20)
        loop.item()

    assert said(host_of(tmp_path, repeat(body))) == []


def test_a_server_that_waits_for_requests_is_not_bound_by_launches(tmp_path):
    loop = Loop()
    for _ in range(6):
        with loop.span("request"):
            loop.launch("gemm", 480)
            kernels(loop, 99, 5)
            loop.item()
        loop.spend(50_000)
    host = host_of(tmp_path, loop)
    assert (host.requests.count, said(host)) == (6, [])


def test_a_host_that_waits_for_a_busy_device_is_not_the_cause(tmp_path):
    host = host_of(tmp_path, repeat(lambda loop: (kernels(loop, 10, 2000), loop.item())))
    assert said(host) == []
    assert host.typical[0].name == "gemm"
    assert sum(op.self_ms - op.device_wait_ms for op in host.ops) < 1 < host.ops[0].self_ms


def test_idle_time_after_a_wait_is_the_waits_cost(tmp_path):
    def body(loop):
        for _ in range(4):
            loop.launch("gemm", 3000)
            loop.item()
            loop.spend(1000)

    host = host_of(tmp_path, repeat(body))
    assert said(host) == [("host_sync", "high", "aten::item")]
    assert host.diagnoses[0].extra_ms == pytest.approx(4, rel=0.05)


@pytest.mark.parametrize(("kernel_time", "expected"), [(1000, [("input_pipeline", "high", LOADER)]), (9000, [])])
def test_fetching_a_batch_counts_only_while_the_device_is_idle(tmp_path, kernel_time, expected):
    host = host_of(tmp_path, repeat(lambda loop: (loop.spend(8000, LOADER), loop.launch("gemm", kernel_time))))
    assert said(host) == expected


@pytest.mark.parametrize("overlapped", [True, False])
def test_communication_is_a_cause_only_where_it_is_exposed(tmp_path, overlapped):
    def body(loop):
        loop.launch("gemm", 4000)
        loop.all_reduce(4000, overlapped=overlapped)
        loop.launch("gemm", 4000)
        loop.item()

    found = [(each.code, each.extra_ms) for each in host_of(tmp_path, repeat(body)).diagnoses]
    assert found == ([] if overlapped else [("communication", 4)])


def test_other_code_on_the_host_is_named_but_is_no_diagnosis(tmp_path):
    host = host_of(tmp_path, repeat(lambda loop: (loop.launch("gemm", 1000), loop.spend(9000, "tokenize"))))
    assert (said(host), host.devices[0].host_in) == ([], "tokenize")
    assert "tokenize" in host.verdict


def test_steps_that_the_host_only_queues_are_timed_on_the_device(tmp_path):
    steps = host_of(tmp_path, repeat(lambda loop: kernels(loop, 5, 2000))).steps
    assert (steps.by_device, steps.p50_ms, steps.device_ms) == (True, 10, 10)


def test_the_step_that_pytorch_opens_as_it_stops_is_left_out(tmp_path):
    loop = repeat(lambda loop: kernels(loop, 20, 10), steps=2)
    with loop.step():
        loop.spend(5000)
    assert host_of(tmp_path, loop).steps.count == 2


def test_launches_with_no_kernel_are_counted_and_make_a_diagnosis_unsure(tmp_path):
    loop = repeat(lambda loop: kernels(loop, 20, 3))
    lost = [each for each in loop.events if each["cat"] == "kernel"][30:70]
    loop.events = [each for each in loop.events if each not in lost]
    host = host_of(tmp_path, loop)
    assert host.findings[0].message.startswith("40 of 120 launches have no kernel")
    assert said(host) == [("launch_bound", "low", "GPU:0")]


def test_a_wait_for_kernels_from_before_the_recording_is_not_idle_time(tmp_path):
    loop = Loop()
    with loop.step():
        loop.launch("fill", 2, stream=SIDE)
        loop.free[7] = 50_000
        loop.item()
        kernels(loop, 20, 100)
    host = host_of(tmp_path, loop)
    assert "untraced_device_work" in codes(host)
    assert said(host) == [] and host.devices[0].host_idle_ms < 0.1


def test_ranks_in_one_file_keep_their_own_launches(tmp_path):
    fast, slow = Loop(0, pid=10, gpu=0), Loop(1, pid=11, gpu=1)
    for loop, time in ((fast, 200), (slow, 800)):
        for _ in range(5):
            with loop.step():
                loop.launch("gemm", time, op=f"op_of_{loop.rank}")
                loop.spend(1000)
    host = host_of(tmp_path, fast, slow)
    assert {op.name: op.device_ms for op in host.ops} == {"op_of_0": 1, "op_of_1": 4}
    assert [group.name for group in host.groups] == ["ProfilerStep#N of rank0", "ProfilerStep#N of rank1"]


def test_a_kernel_whose_launch_is_missing_is_found_by_its_ops_id(tmp_path):
    loop = repeat(lambda loop: kernels(loop, 2, 100))
    loop.events = [each for each in loop.events if each["cat"] != "cuda_runtime"]
    assert host_of(tmp_path, loop).ops[0].device_ms == 1.2


def test_device_time_is_rolled_up_by_module(tmp_path):
    def body(loop):
        with loop.module("Net_0"):
            for number, time in enumerate((100, 700, 200)):
                with loop.module(f"Block_{number}"), loop.module(f"Linear_{number}"):
                    loop.launch("gemm", time)

    scopes = [(each.name, each.share) for each in host_of(tmp_path, repeat(body)).scopes]
    assert scopes == [("Block_1", 0.7), ("Block_2", 0.2), ("Block_0", 0.1)]


def test_a_tpus_step_is_its_run_and_its_ops_take_the_time_that_it_counted(tmp_path):
    spans = []
    for step in range(8):
        spans.append(span("PjitFunction(f)", step, 0.5))
        for core in range(2):
            start, plane = 10 + 100 * step - core * 0.1, f"/device:TPU:{core}"
            spans += [
                span("jit_f(1234567890123)", start, 100, "XLA Modules", plane),
                span("while.1", start, 90, "XLA Ops", plane),
                span("fusion.2", start, 60, "XLA Ops", plane, device_duration_ps=65 * 10**9),
                span("all-reduce.3", start + 60, 5, "XLA Ops", plane),
                span("copy-done.4", start + 90, 10, "XLA Ops", plane),
            ]
    host = scenes.host_of(tmp_path, spans)
    assert (host.steps.count, host.steps.max_ms, host.steps.name, host.unattributed_ms) == (8, 100, "jit_f", 0)
    assert (host.kernels[0].name, host.kernels[0].total_ms) == ("fusion.2", 16 * 65)
    assert dataclasses.astuple(host.devices[0])[4:8] == (8 * 85, 8 * 5, 8 * 10, 0)


@pytest.mark.parametrize(("gpus", "steps"), [((0, 1), 1), ((0, 0), 2)])
def test_calls_that_share_an_id_are_one_step_if_each_has_its_own_device(tmp_path, gpus, steps):
    spans = []
    for number, gpu in enumerate(gpus):
        start = 500 * number
        spans += [span("FunctionRun", start, 0.2, _pt=scenes.EXECUTOR, _p=9), *scenes.work(9, start + 0.1, {"mm": 1})]
        spans.append(span("gemm", start + 0.2, 0.1, "tf_Compute/0", correlation_id=number + 1))
        spans.append(span("gemm", start + 2, 20 + number, "Stream #1", f"/device:GPU:{gpu}", correlation_id=number + 1))
    found = scenes.host_of(tmp_path, spans).steps
    assert (found.count, found.max_ms) == (steps, 21 if steps == 1 else 23)


@pytest.mark.parametrize(
    ("name", "short"),
    [
        (ALL_REDUCE, "ncclKernel_AllReduce_RING_LL_Sum_float"),
        ("void cutlass::Kernel2<cutlass_80_gemm_64x64>(cutlass_80_gemm_64x64::Params)", "cutlass_80_gemm_64x64"),
        (
            "void at::native::elementwise_kernel<128, at::native::BinaryFunctor<float, at::MulFunctor<float> > >(int)",
            "elementwise_kernel<MulFunctor>",
        ),
        ("void at::native::(anonymous namespace)::softmax_forward<float, 8>(float*, int)", "softmax_forward"),
        ("_ZN2at6native13reduce_kernelILi512ENS0_11sum_functorIfEEEEvT0_", "reduce_kernel<sum_functor>"),
        ("Cijk_Alik_Bljk_BBS_BH_Bias_UserArgs_MT32x32x256_MI16x16x1_SN_LDSB1", "Cijk_Alik_Bljk_BBS_MT32x32x256"),
        ("Memcpy HtoD (Host -> Device)", "Memcpy HtoD (Host -> Device)"),
        ("model/dense_1/MatMul", "model/dense_1/MatMul"),
    ],
)
def test_a_kernels_name_is_cut_to_the_part_that_tells(name, short):
    assert short_name(name) == short


@pytest.mark.parametrize(
    ("name", "purpose"),
    [
        ("ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<4096ul>)", Purpose.COLLECTIVE),
        ("void rcclGenericKernel<2, false>(ncclDevComm*)", Purpose.COLLECTIVE),
        ("void vllm::cross_device_reduce_1stage<half, 2>(vllm::RankData*)", Purpose.COLLECTIVE),
        ("reduce-scatter.7", Purpose.COLLECTIVE),
        ("void at::native::reduce_kernel<512, 1>(at::ReduceOp<float>)", Purpose.OTHER),
        ("void small_reduce<float>(AllReduceParams*)", Purpose.OTHER),
        ("_combined_routing_memset", Purpose.OTHER),
    ],
)
def test_collectives_are_told_from_kernels_that_compute(name, purpose):
    assert device_purpose(Name(name)) is purpose


def test_a_compiled_kernel_that_is_named_after_a_collective_computes():
    assert device_purpose(Name("triton_poi_fused_add_all_reduce_3")) is Purpose.OTHER


def test_launches_that_were_still_queued_at_the_end_are_not_missing(tmp_path):
    loop = repeat(lambda loop: kernels(loop, 10, 1000))
    loop.events = [each for each in loop.events if each["cat"] != "kernel" or each["ts"] % 10**6 < 30_000]
    assert "missing_kernels" not in codes(host_of(tmp_path, loop))


def test_a_drivers_launch_inside_the_runtimes_is_the_same_launch(tmp_path):
    loop = repeat(lambda loop: kernels(loop, 10, 5))
    calls = [each for each in loop.events if each["cat"] == "cuda_runtime"]
    loop.events += [each | {"cat": "cuda_driver", "name": "cuLaunchKernel", "dur": 4} for each in calls]
    assert "missing_kernels" not in codes(host_of(tmp_path, loop))


def test_a_file_of_2021_gives_the_same_answers(tmp_path):
    loop = repeat(lambda loop: (loop.spend(8000, LOADER), loop.launch("gemm", 1000), loop.item()))
    today = host_of(tmp_path, loop)
    for event in loop.events:
        category = event["cat"]
        event["cat"] = {"kernel": "Kernel", "cuda_runtime": "Runtime"}.get(category, "Operator")
        event["tid"] = {"kernel": "stream 7", "cuda_runtime": "3220616960"}.get(category, str(event["tid"]))
        if event["cat"] != "Operator":
            event["args"]["external id"] = event["args"].pop("External id", 0)
    old = host_of(tmp_path, loop)
    assert (old.devices, old.steps.p50_ms, said(old)) == (today.devices, today.steps.p50_ms, said(today))
    assert {op.name: op.device_ms for op in old.ops}["aten::mm"] == 6


def test_a_hosts_own_collectives_do_not_hide_the_devices(tmp_path):
    def body(loop):
        loop.spend(10, "gloo:broadcast")
        loop.launch("gemm", 4000)
        loop.all_reduce(4000)
        loop.item()

    assert [each.code for each in host_of(tmp_path, repeat(body)).diagnoses] == ["communication"]
