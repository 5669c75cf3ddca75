"""The report agrees with real HolisticTraceAnalysis and XProf. The traces are stand-ins, since there is no GPU."""

import random

import pytest

from profsync import report
from tests.analysis import scenes
from tests.analysis.scenes import span
from tests.support import oracles
from tests.support.gpu_loops import training


def test_busy_idle_and_exposed_communication_are_holistic_trace_analysiss(tmp_path):
    for rank in range(2):
        training(random.Random(rank), steps=4, layers=200, rank=rank).write(tmp_path)
    theirs = oracles.hta_devices(tmp_path)
    hosts = sorted(report(tmp_path).hosts, key=lambda host: host.host)
    assert [oracles.our_device(host) for host in hosts] == [pytest.approx(theirs[rank], rel=0.01) for rank in (0, 1)]


def test_kernels_and_the_devices_idle_time_are_xprofs(tmp_path):
    dice, spans, now = random.Random(0), [], 0
    for number in range(1, 200):
        length, name = dice.uniform(0.01, 2), f"kernel_{number % 5}"
        about = {
            "kernel_details": "regs:16 shm:0 grid:4,1,1 block:64,1,1",
            "tf_op": f"dense_{number % 3}/MatMul:MatMul",
        }
        spans.append(span(name, now, length, "Stream #1(Compute)", "/device:GPU:0", correlation_id=number, **about))
        now += length + dice.uniform(0, 1)
    trace = scenes.write(tmp_path, spans)
    (host,) = report(trace).hosts

    (kernels,) = oracles.xprof_tables(trace, "kernel_stats")
    theirs = {kernel.name: 0 for kernel in host.kernels}
    for row in kernels:
        theirs[row["kernel_name"]] += row["total_duration_us"] / 1000
    assert {kernel.name: kernel.total_ms for kernel in host.kernels} == pytest.approx(theirs, rel=0.01)
    ops = [row for row in oracles.xprof_tables(trace, "framework_op_stats")[0] if row["host_or_device"] == "Device"]
    idle, busy = (sum(row["total_self_time"] for row in ops if (row["type"] == "IDLE") is it) for it in (True, False))
    assert (host.devices[0].busy_ms, host.devices[0].idle_ms) == pytest.approx((busy / 1000, idle / 1000), rel=0.01)
