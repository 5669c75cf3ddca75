"""The middleware: its cost while idle, the pause, 100 captures under load, and its answers on planted cases.

python -m benchmarks python_servers
python -m benchmarks.python_servers --help     # For one part, or to score recordings again.
"""

import asyncio
import json
import statistics
import tempfile
import threading
import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np

import profsync
import profsync.asgi
from benchmarks import harness
from benchmarks.python_servers import cases
from tests.support.asgi import PythonServer, spans
from tests.support.processes import free_port

PLANTED, HEALTHY = 30, 10
SECONDS = 4


def main():
    idle()
    with serving() as server, tempfile.TemporaryDirectory() as folder:
        pause(server)
        soak(server)
        record(server, Path(folder), seed=100)
        score(Path(folder))


def serving():
    app = "benchmarks/python_servers"
    return PythonServer(
        "pytorch", arguments=("-m", "uvicorn", "--app-dir", app, "server:app", "--no-access-log", "--port", "{port}")
    )


def idle(calls=200_000):
    async def app(scope, receive, send):
        pass

    async def microseconds(app):
        start = time.perf_counter()
        for _ in range(calls):
            await app({"type": "http"}, None, None)
        return (time.perf_counter() - start) / calls * 1e6

    def wakes():
        threads = [thread for thread in threading.enumerate() if thread.name.startswith("profsync")]
        assert threads
        lines = [
            line for t in threads for line in Path(f"/proc/self/task/{t.native_id}/status").read_text().splitlines()
        ]
        return sum(int(line.split()[1]) for line in lines if "ctxt_switches" in line)

    wrapped = profsync.asgi.Middleware(app, f"127.0.0.1:{free_port()}")
    asyncio.run(microseconds(wrapped))
    before = wakes()
    added = [asyncio.run(microseconds(wrapped)) - asyncio.run(microseconds(app)) for _ in range(9)]
    time.sleep(5)
    harness.report("middleware, added to a request while idle", added, "us", at_most=10)
    harness.report("middleware, wakes of its threads while idle", wakes() - before, "", at_most=0)


def under_load(server, model):
    fault = cases.Fault("overload", None, routes=("/def",), clients=4)
    return cases.traffic(server.port, fault, cases.plan_of(fault, 0) | {"model": model})


def pause(server):
    """With every core busy. The pause that clients see is the longest time in which none got a reply."""
    for model in (*cases.RATES, "t5"):
        told, seen, lengths, growth = [], [], [], []
        for _ in range(3):
            with tempfile.TemporaryDirectory() as logdir:
                before = harness.resident_mib(server.pid)
                with under_load(server, model) as calls, harness.PeakMemory(server.pid) as peak:
                    (host,) = profsync.capture(host=server.url, logdir=logdir, name="run").hosts
                lengths.append(profsync.report(Path(logdir, "plugins/profile/run")).hosts[0].window_ms / 1000)
            told.append(host.pause_ms / 1000)
            seen.append(np.diff(sorted(start / 1e9 + ms / 1000 for start, ms, _ in calls)).max())
            growth.append(peak.mib - before)
        harness.report(f"{model}, longest pause that a default capture told", max(told), "s", at_most=1)
        harness.report(f"{model}, longest time in which clients got no reply", max(seen), "s", at_most=1)
        harness.report(f"{model}, length of the window", lengths, "s")
        harness.report(f"{model}, growth of the server's memory", growth, "MiB")


def soak(server, captures=100):
    """Every other one records shapes, where PyTorch's race is worst."""
    with under_load(server, "minilm") as calls, tempfile.TemporaryDirectory() as logdir:
        for number in range(captures):
            profsync.capture(host=server.url, logdir=logdir, duration="150ms", host_tracer_level=2 + number % 2)
    failed = sum(status != 200 for _, _, status in calls)
    harness.report(
        f"requests that failed in {captures} captures under load", failed, "", at_most=0, note=f"of {len(calls)}"
    )


def record(server, folder, seed, planted=PLANTED, healthy=HEALTHY):
    """A case that the folder has already is kept."""
    faults = [*islice(cycle(cases.FAULTS), planted), *islice(cycle(cases.HEALTHY), healthy)]
    for number, fault in enumerate(faults, seed):
        plan, path = cases.plan_of(fault, number), folder / f"{number}.json"
        if not path.exists():
            with cases.traffic(server.port, fault, plan) as calls:
                run = profsync.capture(host=server.url, logdir=folder, duration=f"{SECONDS}s").run
            path.write_text(json.dumps({"plan": plan, "run": run, "calls": calls}))


def score(folder):
    faults = {fault.name: fault for fault in (*cases.FAULTS, *cases.HEALTHY)}
    right, alarms, errors = [], [], {50: [], 99: []}
    for path in sorted(folder.glob("*.json")):
        case = json.loads(path.read_text())
        fault = faults[case["plan"]["fault"]]
        (host,) = profsync.report(folder / "plugins/profile" / case["run"]).hosts
        if fault.code:
            passed = any(first.code == fault.code and fault.culprit in repr(first) for first in host.diagnoses[:1])
            right.append(passed)
        else:
            passed = all(diagnosis.confidence == "low" for diagnosis in host.diagnoses)
            alarms.append(not passed)
        if not passed:
            print(f"  {path.stem} ({fault.name}): {host.verdict}")
        for percentile, error in _errors_of_latency(host, case["calls"]).items():
            errors[percentile].append(error)
    share, count = 100 * statistics.mean(right), f"{sum(right)} of {len(right)}"
    harness.report("planted cases whose first diagnosis is right", share, "%", at_least=90, note=count)
    harness.report("healthy cases with a firm diagnosis", sum(alarms), "", at_most=0, note=f"of {len(alarms)}")
    for percentile, found in errors.items():
        within = f"{sum(error <= 10 for error in found)} of {len(found)} within 10%"
        harness.report(f"p{percentile}, difference from the clients'", found, "%", at_most=10, note=within)


def _errors_of_latency(host, calls):
    """In percent, against the calls that clients made while the trace's requests arrived."""
    starts = [span.start for span in spans(host.file) if "_p" in span.args]
    margin = 3_000_000
    seen = [ms for start, ms, _ in calls if starts[0] - margin <= start <= starts[-1]]
    told = {50: host.requests.p50_ms, 99: host.requests.p99_ms}
    return {percentile: 100 * abs(ms / np.percentile(seen, percentile) - 1) for percentile, ms in told.items()}
