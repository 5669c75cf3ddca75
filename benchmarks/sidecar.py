"""What the sidecar costs when idle, while it ships, converts and serves, and after many captures."""

import contextlib
import os
import re
import socket
import ssl
import statistics
import tempfile
import time
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

import profsync
from benchmarks import harness, spools
from tests.support import certificates, services
from tests.support.folders import files, is_shipped, put
from tests.support.processes import Sidecar, run_profsync, wait_until
from tests.support.workers import Worker

IDLE_SECONDS = 60


def percentile(values, rank):
    return statistics.quantiles(values, n=100)[rank - 1]


def is_drained(sidecar):
    """By its metrics, since its status also tries the worker, which loads gRPC."""
    families = text_string_to_metric_families(sidecar.http.get("/metrics").text)
    values = {sample.name: sample.value for family in families for sample in family.samples}
    return values["profsync_last_scan_timestamp_seconds"] and not values["profsync_backlog_files"]


def report_idle(sidecar, kind, most_mib):
    sidecar.wait_until(lambda: is_drained(sidecar), timeout=600)
    before = harness.cpu_seconds(sidecar.pid)
    time.sleep(IDLE_SECONDS)
    share, name = (
        (harness.cpu_seconds(sidecar.pid) - before) / IDLE_SECONDS * 100,
        f"idle with 1,000 runs shipped to {kind}",
    )
    harness.report(f"{name}, share of a core", share, "%", at_most=0.5)
    harness.report(f"{name}, memory", harness.resident_mib(sidecar.pid), "MiB", at_most=most_mib)


def idle_with_a_bucket(spool, logs):
    spools.many_small_runs(spool, 1_000)
    logs.mkdir()
    with services.seaweedfs(logs) as bucket, Sidecar(spool, bucket.url, env=bucket.env) as sidecar:
        report_idle(sidecar, "S3", 80)


def idle_and_prompt(spool, logs):
    spools.many_small_runs(spool, 1_000)
    with Sidecar(spool, logs) as sidecar:
        report_idle(sidecar, "a folder", 72)
        data, delays = b"".join(spools.repeated(harness.small_trace(), 5_000_000)), []
        for number in range(60):
            key = f"plugins/profile/prompt{number}/h.xplane.pb"
            put(spool, key, data)
            closed = time.perf_counter()
            wait_until((logs / key).exists, interval=0.002)
            delays.append((time.perf_counter() - closed) * 1000)
            sidecar.wait_until(lambda: is_drained(sidecar))
            if number == 19:
                harness.report(
                    "idle after 20 more of 5 MB, memory", harness.resident_mib(sidecar.pid), "MiB", at_most=72
                )
        note = f"median {statistics.median(delays):.0f} ms"
        harness.report(
            "a closed 5 MB XPlane is in the logdir, p95", percentile(delays, 95), "ms", at_most=250, note=note
        )
        sidecar.http.get("/v1/status").raise_for_status()
        harness.report("idle once it has tried its worker, memory", harness.resident_mib(sidecar.pid), "MiB")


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


def stalled_downloads(spool, logs):
    spools.one_big_run(spool, 64 * 2**20)
    put(spool, "plugins/profile/large/h.xplane.pb", harness.large_trace().read_bytes())
    logs.mkdir()
    with services.seaweedfs(logs) as bucket:
        for kind, logdir in (("a folder", logs / "folder"), ("S3", bucket.url)):
            run_profsync("sync", spool, logdir, env=bucket.env)
            with Sidecar(logs / "empty", logdir, env=bucket.env) as sidecar:
                report_stalled(sidecar, f"200 stalled downloads from {kind} and a report")
        cert, key = certificates.certificate(logs, "localhost")
        with Sidecar(logs / "empty", bucket.url, "--tls-cert", cert, "--tls-key", key, env=bucket.env) as sidecar:
            report_stalled(sidecar, "the same over HTTPS")


def report_stalled(sidecar, name):
    path, before = "/v1/runs/big/files/h.xplane.pb", harness.resident_mib(sidecar.pid)
    with harness.PeakMemory(sidecar.pid) as peak, contextlib.ExitStack() as stack:
        clients = [stack.enter_context(socket.create_connection(("127.0.0.1", sidecar.port))) for _ in range(200)]
        if sidecar.url.startswith("https"):
            clients = [stack.enter_context(ssl._create_unverified_context().wrap_socket(each)) for each in clients]
        for client in clients:
            client.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        assert {client.recv(12) for client in clients} == {b"HTTP/1.1 200"}
        sidecar.http.get("/v1/runs/large/report?format=html").raise_for_status()
        assert len(psutil.Process(sidecar.pid).net_connections()) > 200, "they were cut off before the report ended"
    most_kib = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{sidecar.pid}/status").read_text())[1])
    harness.report(f"{name}, all processes", peak.mib, "MiB", at_most=300)
    harness.report(f"{name}, main process", most_kib / 1024, "MiB", at_most=128)
    time.sleep(5)
    harness.report(f"{name}, afterwards", harness.resident_mib(sidecar.pid), "MiB", note=f"{before:.0f} before")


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
    idle = (idle_and_prompt, idle_with_a_bucket)
    for benchmark in (*idle, big_file, health_while_converting, stalled_downloads, many_captures):
        with tempfile.TemporaryDirectory() as top:
            benchmark(Path(top, "spool"), Path(top, "logs"))
