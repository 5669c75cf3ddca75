"""Does a capture keep a real worker within its room, and leave alone a window that fits? Each has a new worker."""

import contextlib
import itertools
import tempfile
from pathlib import Path

from benchmarks import harness
from benchmarks.worker_memory import status_bytes
from tests.support.processes import PROFSYNC, Sidecar, run_profsync
from tests.support.workers import Worker

MIB = harness.MIB
SHAPES = {
    "big tensors": {"model": "retrieval", "clients": 3, "rate": 0},
    "small ops in a loop": {"model": "lstm", "clients": 2, "rate": 60},
    "images": {"model": "images", "clients": 3, "rate": 0},
    "many layers": {"layers": 100, "rows": 1, "clients": 4, "rate": 300},
}
CASES = list(itertools.product(SHAPES, (2, 3)))
CAPTURE = ("--duration", "20s")
HUNT = ("--until-slower-than", "300ms", "--give-up-after", "8s")
HIDDEN = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc", *PROFSYNC)  # As in a pod that shares nothing.


def grown(shape, level, flags, *, generation="tf-newest", from_sidecar=False):
    """Return by how many bytes the worker's peak rose, by the kernel's own count, and the host's result."""
    with tempfile.TemporaryDirectory() as folder, Worker(generation) as worker, contextlib.ExitStack() as stack:
        spool, logs = Path(folder, "spool"), Path(folder, "logs")
        way = ["--host", worker.address, "--spool", spool, "--logdir", logs, "--no-sidecar"]
        if from_sidecar:
            way = ["--sidecar", stack.enter_context(Sidecar(spool, logs, host=worker.address, profsync=HIDDEN)).url]
        worker.serve(**SHAPES[shape]).wait_for_requests(60)
        Path(f"/proc/{worker.pid}/clear_refs").write_text("5")  # Its peak is now what it holds.
        before = status_bytes(worker, "VmRSS")
        result = run_profsync("capture", *way, "--host-tracer-level", level, *flags, "--json", status=None).json
        (host,) = result["hosts"]
        assert not host["error"] or (flags[0] == HUNT[0] and host["error"]["code"] != "unreachable"), host
        return status_bytes(worker, "VmHWM") - before, host


def within_room(name, runs, most):
    shares = []
    for shape, level, flags, room_mib, options in runs:
        growth, host = grown(shape, level, [*flags, "--max-growth", f"{room_mib}MiB"], **options)
        shares.append(growth / (room_mib * MIB))
        said = host["error"]["code"] if host["error"] else host["memory"]["seen"]
        print(f"  {shape}, level {level}, {flags[0]}, {room_mib} MiB, {options}: {shares[-1]:.2f} ({said})")
    harness.report(f"{name}, worst peak over its room", max(shares), "x", at_most=most, note=f"of {len(shares)}")


def process():
    runs = [(shape, level, flags, room, {}) for shape, level in CASES for flags, room in ((CAPTURE, 150), (HUNT, 250))]
    runs += [(shape, 2, CAPTURE, 100, {"generation": "tf-2.15"}) for shape in SHAPES]
    within_room("seeing the process", runs, 1.1)


def node():
    runs = [(shape, level, (CAPTURE, HUNT)[level - 2], 200, {"from_sidecar": True}) for shape, level in CASES]
    within_room("seeing only the node", runs, 1.2)


def needless():
    shortened = 0
    for shape, level in CASES:
        flags = ["--duration", "1s" if level == 3 else "3s"]
        needed, _ = grown(shape, level, [*flags, "--max-growth", "100GiB"])
        _, host = grown(shape, level, [*flags, "--max-growth", max(round(2.05 * needed), 32 * MIB)])
        said = [warning for warning in host["warnings"] if "shortened" in warning]
        shortened += bool(said)
        print(f"  {shape}, level {level}: needs {needed / MIB:.0f} MiB", *said)
    harness.report(
        "windows shortened that needed under half the room", shortened, "", at_most=0, note=f"of {len(CASES)}"
    )


def main():
    process()
    node()
    needless()
