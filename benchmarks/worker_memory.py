"""How much a real worker grows with the size of its trace, with glibc's own number of arenas and with one."""

import tempfile
from pathlib import Path

import profsync
from benchmarks import harness
from tests.support.workers import Worker


def status_bytes(worker, key):
    (line,) = [line for line in Path(f"/proc/{worker.pid}/status").read_text().splitlines() if line.startswith(key)]
    return int(line.split()[1]) * 1024


def measure(generation, wrapper):
    with tempfile.TemporaryDirectory() as folder, Worker(generation, wrapper=wrapper) as worker:
        worker.serve(clients=4, rate=200, layers=100, rows=1).wait_for_requests(200)
        before = status_bytes(worker, "VmRSS")
        for duration in ["1s"] * 5 + ["10s"]:
            places = {"spool": f"{folder}/spool", "logdir": f"{folder}/logs", "sidecar": False}
            result = profsync.capture(worker.address, duration=duration, **places)
        size = next(Path(folder, "logs").rglob(f"{result.run}/*.xplane.pb")).stat().st_size
        return [(status_bytes(worker, key) - before) / size for key in ("VmHWM", "VmRSS")]


def main():
    for generation in ("tf-2.2", "tf-2.15", "tf-newest"):
        for arenas, wrapper in (("", ()), (", one arena", ("env", "MALLOC_ARENA_MAX=1"))):
            peak, kept = measure(generation, wrapper)
            name = f"{generation}{arenas}, growth for each byte of the XPlane"
            harness.report(name, peak, "B", note=f"{kept:.0f} B are not given back")
