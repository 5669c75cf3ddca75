"""What the sidecar costs when idle, while it ships and converts, and after many captures."""

import os
import statistics
import tempfile
import time
from pathlib import Path

import psutil

import profsync
from benchmarks import harness, spools
from tests.support import services
from tests.support.folders import files, is_shipped, put
from tests.support.processes import Sidecar, wait_until
from tests.support.workers import Worker


def percentile(values, rank):
    return statistics.quantiles(values, n=100)[rank - 1]


def is_drained(sidecar):
    status = sidecar.http.get("/v1/status").json()
    return status["spool"]["last_scan"] and not status["backlog"]["files"]


def report_idle(sidecar, kind):
    sidecar.wait_until(lambda: is_drained(sidecar), timeout=600)
    before = harness.cpu_seconds(sidecar.pid)
    time.sleep(90)
    share, name = (harness.cpu_seconds(sidecar.pid) - before) / 90 * 100, f"idle with 1,000 runs shipped to {kind}"
    harness.report(f"{name}, share of a core", share, "%", at_most=0.5)
    harness.report(f"{name}, memory", harness.resident_mib(sidecar.pid), "MiB", at_most=80)


def idle_with_a_bucket(spool, logs):
    spools.many_small_runs(spool, 1_000)
    logs.mkdir()
    with services.seaweedfs(logs) as bucket, Sidecar(spool, bucket.url, env=bucket.env) as sidecar:
        report_idle(sidecar, "S3")


def idle_and_prompt(spool, logs):
    spools.many_small_runs(spool, 1_000)
    with Sidecar(spool, logs) as sidecar:
        report_idle(sidecar, "a folder")
        data, delays = b"".join(spools.repeated(harness.small_trace(), 5_000_000)), []
        for number in range(60):
            key = f"plugins/profile/prompt{number}/h.xplane.pb"
            put(spool, key, data)
            closed = time.perf_counter()
            wait_until((logs / key).exists, interval=0.002)
            delays.append((time.perf_counter() - closed) * 1000)
            sidecar.wait_until(lambda: is_drained(sidecar))
        note = f"median {statistics.median(delays):.0f} ms"
        harness.report(
            "a closed 5 MB XPlane is in the logdir, p95", percentile(delays, 95), "ms", at_most=250, note=note
        )


def big_file(spool, logs):
    spools.one_big_run(spool, 2**30)
    logs.mkdir()
    with services.seaweedfs(logs) as bucket:
        for kind, logdir in (("a folder", logs / "folder"), ("S3", bucket.url)):
            with Sidecar(spool, logdir, env=bucket.env) as sidecar, harness.PeakMemory(sidecar.pid) as peak:
                sidecar.wait_for_log("shipped h.xplane.pb", timeout=600)
            harness.report(f"shipping 1 GiB to {kind}, peak memory", peak.mib, "MiB", at_most=160)


def health_while_converting(spool, logs):
    def delay_ms():
        time.sleep(0.005)
        return sidecar.http.get("/healthz").elapsed.total_seconds() * 1000

    trace = spool.parent / "h.trace.json.gz"
    profsync.convert(harness.large_trace(), trace)
    (spool / "plugins/profile/run").mkdir(parents=True)
    with Sidecar(spool, logs) as sidecar, harness.PeakMemory(sidecar.pid) as peak:
        idle, busy = [delay_ms() for _ in range(500)], []
        os.rename(trace, spool / "plugins/profile/run" / trace.name)
        while not is_shipped(logs, "h"):
            busy.append(delay_ms())
    note = f"{percentile(idle, 99):.1f} ms when idle"
    harness.report("/healthz while 1 M events convert, p99", percentile(busy, 99), "ms", at_most=50, note=note)
    harness.report("sidecar and child while 1 M events convert, peak memory", peak.mib, "MiB")


def many_captures(spool, logs):
    with Worker() as worker, Sidecar(spool, logs, host=worker.serve(rate=400).address) as sidecar:
        process, marks = psutil.Process(sidecar.pid), []
        for number in range(1, 1001):
            sidecar.http.post("/v1/captures?wait=true", json={"duration_ms": 20, "attempts": 10}).raise_for_status()
            if number in (200, 1000):
                time.sleep(25)  # gRPC keeps spare threads for 20 s.
                marks.append(
                    (harness.resident_mib(sidecar.pid), process.num_threads(), process.num_fds(), len(files(spool)))
                )
    growths = zip(
        ("memory", "threads", "open files", "spool files"), ("MiB", "", "", ""), (2, 0, 0, 0), *marks, strict=True
    )
    for name, unit, allowed, early, late in growths:
        harness.report(
            f"captures 200 to 1,000, growth of {name}", late - early, unit, at_most=allowed, note=f"ends at {late:.0f}"
        )


def main():
    for benchmark in (idle_and_prompt, idle_with_a_bucket, big_file, health_while_converting, many_captures):
        with tempfile.TemporaryDirectory() as top:
            benchmark(Path(top, "spool"), Path(top, "logs"))
