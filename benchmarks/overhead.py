"""A real worker's latency with the sidecar idle, with a trigger armed and during a capture, against no sidecar."""

import statistics
import tempfile
import time
from collections import defaultdict

from benchmarks import harness
from tests.support.processes import Sidecar
from tests.support.workers import Worker

SECONDS = 5
ROUNDS = 7


def main():
    latencies = defaultdict(list)

    def listen(state):
        worker.latencies_ms()
        time.sleep(SECONDS)
        latencies[state].append(worker.latencies_ms())

    with tempfile.TemporaryDirectory() as top, Worker() as worker:
        worker.serve(clients=4, rate=100)
        places = f"{top}/spool", f"{top}/logs"
        for _ in range(ROUNDS):
            listen("no sidecar")
            with Sidecar(*places, "--trigger", "p99>1s", "--metrics-url", worker.metrics_url, host=worker.address):
                listen("a trigger armed")
            with Sidecar(*places, host=worker.address) as sidecar:
                listen("the sidecar idle")
                sidecar.http.post("/v1/captures", json={"duration_ms": SECONDS * 1000}).raise_for_status()
                listen("a capture running")
                sidecar.stop()

    for name, summary in (("median", statistics.median), ("p99", lambda ms: statistics.quantiles(ms, n=100)[98])):
        for state in ("the sidecar idle", "a trigger armed", "a capture running"):
            ours, alone = ([summary(ms) for ms in latencies[key]] for key in (state, "no sidecar"))
            harness.report_ratio(f"worker's {name} latency with {state}", ours, alone, unit="ms")
