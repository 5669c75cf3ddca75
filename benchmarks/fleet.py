"""A capture of 200 workers, which are stand-ins, and a hunt on a real one."""

import contextlib
import tempfile

from benchmarks import harness
from tests.support.processes import PROFSYNC, Sidecar, run_profsync
from tests.support.standins import StandInWorker
from tests.support.workers import Worker


def many_workers(top):
    trace, extras, spreads = harness.small_trace().read_bytes(), [], []
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(StandInWorker()) for _ in range(200)]
        for worker in workers:
            worker.trace = trace
        hosts = ",".join(worker.address for worker in workers)
        for _ in range(5):
            places = ["--spool", f"{top}/spool", "--logdir", f"{top}/logs"]
            extras.append(
                harness.measure([*PROFSYNC, "capture", "--host", hosts, "--duration", "2s", *places]).wall_s - 2
            )
            starts = [worker.starts[-1] for worker in workers]
            spreads.append((max(starts) - min(starts)) * 1000)
    harness.report("200 stand-in workers, time beyond the duration", extras, "s", at_most=3)
    harness.report("200 stand-in workers, first start to last", spreads, "ms", at_most=50)


def hunt(top):
    flags = ["--until-slower-than", "200ms", "--give-up-after", "15s", "--json"]
    with Worker() as worker, Sidecar(f"{top}/spool", f"{top}/logs", host=worker.address) as sidecar:
        worker.serve(clients=4, rate=100)
        direct = ["--host", worker.address, "--spool", f"{top}/own", "--logdir", f"{top}/logs"]
        for way, route in (("directly", direct), ("in the sidecar", ["--sidecar", sidecar.url])):
            results = [run_profsync("capture", *route, *flags, status=8).json for _ in range(3)]
            shares = [result["hosts"][0]["hunt"]["traced_share"] * 100 for result in results]
            harness.report(f"hunt {way} at 100 requests a second, time traced", shares, "%", at_least=80)


def main():
    for benchmark in (many_workers, hunt):
        with tempfile.TemporaryDirectory() as top:
            benchmark(top)
