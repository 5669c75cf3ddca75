"""A full report of a large PyTorch trace, beside HolisticTraceAnalysis. There is no GPU, so the trace is a stand-in."""

import random
import tempfile
from pathlib import Path

import profsync
from benchmarks import harness
from tests.support import oracles
from tests.support.gpu_loops import training
from tests.support.processes import PROFSYNC

STEPS, LAYERS = 50, 2500  # About half a million events.


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        training(random.Random(0), STEPS, LAYERS).write(folder / "run/rank0.pt.trace.json.gz")
        ours, peer = harness.compare(
            [*PROFSYNC, "report", folder / "run", "--html", folder / "report.html"],
            oracles.hta_command(folder / "run"),
            repeats=3,
        )
        mine, theirs = (
            oracles.our_device(profsync.report(folder / "run").hosts[0]),
            oracles.hta_devices(folder / "run")[0],
        )
    harness.report_ratio("PyTorch report, time against HolisticTraceAnalysis", ours.wall_s, peer.wall_s, at_most=0.2)
    harness.report_ratio("PyTorch report, CPU time against the same", ours.cpu_s, peer.cpu_s)
    harness.report_ratio(
        "PyTorch report, memory against the same", ours.peak_mib, peer.peak_mib, unit="MiB", at_most=0.33
    )
    pairs = {key.removesuffix("_ms"): (mine[key], theirs[key]) for key in ("busy_ms", "idle_ms")}
    pairs["exposed communication"] = (1 - mine["hidden"], 1 - theirs["hidden"])
    for what, (value, truth) in pairs.items():
        harness.report(f"a GPU's {what} time, difference from the same", 100 * abs(value / truth - 1), "%", at_most=1)
