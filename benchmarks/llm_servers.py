"""Captures of real vLLM and SGLang under load: the freeze, kills, the diagnoses, and the time between tokens.

    python -m benchmarks.llm_servers [--keep FOLDER] [--only PART] [SERVER...]

Each server starts once, with four slots and a small KV cache, so that load alone can plant each cause.
"""

import argparse
import json
import os
import random
import signal
import statistics
import tempfile
import threading
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from unittest import mock

import profsync
from benchmarks import harness
from profsync.vitals import Vital, read_vitals
from scripts import environments as builder
from tests.support import environments
from tests.support.llm import ADMIN_KEY, Clients, LlmServer
from tests.support.processes import PROFSYNC, Process, answers
from tests.support.viewers import Viewer

SLOTS, KV_TOKENS, KILLED_CAPTURES = 4, 1280, 50
_VLLM = ("--max-num-seqs", SLOTS, "--num-gpu-blocks-override", KV_TOKENS // 32)
_SGLANG = ("--max-running-requests", SLOTS, "--max-total-tokens", KV_TOKENS)
_PLANTS = ["slots", "kv_cache", "prefill"] * 2 + ["prefill"]
# Stacks stay on, as by default, except where no request can turn them off. With these kernels, only 0.28 compiles.
# SGLang admits no more requests than fit to their ends, so it preempts none.
SERVERS = {
    "vllm-0.36": (_VLLM, {}, [*_PLANTS, *["preempted"] * 3, *["healthy"] * 4]),
    "vllm-0.28": (
        _VLLM,
        {"torch_profiler_with_stack": False},
        [*_PLANTS, *["preempted"] * 2, "compile", *["healthy"] * 3],
    ),
    "sglang-1.0": (_SGLANG, {}, [*_PLANTS, "slots", "kv_cache", "prefill", *["healthy"] * 3]),
}
# The code, and its subject where that matters.
RIGHT = {
    "slots": ("queued", "slots"),
    "kv_cache": ("queued", "kv_cache"),
    "preempted": ("preempted", None),
    "prefill": ("prefill_stall", None),
    "compile": ("compile", None),
}
PARTS = ("cases", "kills")


@dataclass(frozen=True)
class Case:
    """One capture, and what its clients saw, in seconds."""

    server: str
    plant: str
    run: str | None
    error: str | None = None
    longest_wait: float = 0
    mean_gap: float | None = None


def plant(name, clients, chance):
    """Start the load. Return what to do at some moment of the capture, if anything."""
    if name == "healthy":
        clients.keep_busy(chance.randint(1, 3), prompt=chance.randint(4, 48), think=chance.choice([0, 0.1, 0.3]))
    elif name == "slots":
        clients.keep_busy(chance.randint(SLOTS + 1, 3 * SLOTS), tokens=chance.randint(16, 40))
    elif name == "kv_cache":  # Two fit, to their ends.
        prompt = chance.randint(450, 470)
        for _ in range(chance.randint(3, 4)):
            clients.send(prompt=prompt, tokens=135)
        clients.wait_for_tokens(streams=2)
    elif name == "preempted":  # All four fit at first, and outgrow the cache within about 40 tokens.
        for _ in range(SLOTS):
            clients.send(prompt=chance.randint(246, 254), tokens=chance.randint(85, 100))
        clients.wait_for_tokens(streams=SLOTS)
    else:
        clients.keep_busy(chance.randint(1, 3), tokens=100)
        if name == "compile":
            return lambda: clients.send(temperature=1, top_p=0.9)
        return lambda: clients.send(prompt=chance.randint(300, 800), tokens=4)
    return None


def places(server, logs):
    return {"host": server.url, "spool": server.spool, "logdir": logs, "sidecar": False}


def record(name, server, logs, number, planted):
    """A healthy case has the default options. A planted one lasts 5 s, and its trouble comes at any time in them."""
    chance, run = random.Random(f"{name} {number}"), f"{name}-{number}-{planted}"
    options = {} if planted == "healthy" else {"duration": "5s"}
    with Clients(server.url, seed=number) as clients:
        if trouble := plant(planted, clients, chance):
            threading.Timer(chance.uniform(2, 5), trouble).start()
        began = time.time()
        try:
            result = profsync.capture(**places(server, logs), name=run, **options)
        except profsync.ProfsyncError as error:
            return Case(name, planted, None, error.message)
        time.sleep(0.3)  # For the tokens that end the freeze.
    vitals = read_vitals(next(logs.glob(f"plugins/profile/{result.run}/*.vitals.json")))
    read_at = [vitals.start_ns / 1e9 + at / 1000 for at in vitals.get(Vital.STEPS).at_ms]
    gaps = clients.gaps(read_at[0], read_at[-1])
    return Case(name, planted, run, None, clients.longest_wait(began), statistics.mean(gaps) if gaps else None)


def was_tracing(server):
    """Open a window and close it at once. Where a start joins an open window, the trace is then a long one."""
    key, before = {"Authorization": f"Bearer {ADMIN_KEY}"}, set(server.spool.rglob("*.gz"))
    body = {"output_dir": str(server.spool)}
    if server.http.post("/start_profile", json=body, headers=key).status_code != 200:
        return True
    server.http.post("/stop_profile", headers=key).raise_for_status()
    return max(profsync.report(path).hosts[0].steps.count for path in set(server.spool.rglob("*.gz")) - before) > 5


def kill_captures(name, server, logs):
    """Capture again and again, and kill two in five at any moment. Then prove that no window is open."""
    chance, failed, killed, took = random.Random(name), 0, 0, None
    flags = ["--host", server.url, "--spool", server.spool, "--logdir", logs, "--no-sidecar", "--duration", "300ms"]
    with Clients(server.url) as clients:
        clients.keep_busy(1)
        for number in range(KILLED_CAPTURES):
            began = time.monotonic()
            with Process([*PROFSYNC, "capture", *flags]) as command:
                if took and (chance.random() < 0.4 or number == KILLED_CAPTURES - 1):
                    time.sleep(chance.uniform(0.15, 0.7) * took)
                    command.send(signal.SIGKILL)
                    killed += command.wait() == -signal.SIGKILL
                elif command.wait():
                    failed += 1
                    print(command.log)
                else:
                    took = time.monotonic() - began
        time.sleep(5)
        is_well = answers(server.http, "/health") and not was_tracing(server)
    note = f"{killed} of {KILLED_CAPTURES} killed; {failed} of the rest failed"
    harness.report(f"{name}: up and not tracing after kills", int(is_well), "", at_least=1, note=note)
    harness.report(f"{name}: longest wait for a token meanwhile", clients.longest_wait(), "s", at_most=2)


def measure(name, folder, parts):
    flags, profiler, plants = SERVERS[name]
    builder.main([name])
    logs = folder / "logs"
    with tempfile.TemporaryDirectory() as spool, LlmServer(name, Path(spool), *flags, profiler=profiler) as server:
        if "cases" in parts:
            cases = [record(name, server, logs, number, planted) for number, planted in enumerate(plants)]
            (folder / f"{name}.json").write_text(json.dumps([asdict(case) for case in cases], indent=1))
        if "kills" in parts:
            kill_captures(name, server, Path(spool, "logs"))


def score(folder):
    cases = [Case(**case) for path in sorted(folder.glob("*.json")) for case in json.loads(path.read_text())]
    right, firm, errors = [], [], []
    for case in cases:
        host = profsync.report(folder / "logs/plugins/profile" / case.run).hosts[0] if case.run else None
        diagnoses = host.diagnoses if host else ()
        if case.plant == "healthy":
            is_right = host is not None and all(diagnosis.confidence == "low" for diagnosis in diagnoses)
            firm.append(not is_right)
        else:
            code, subject = RIGHT[case.plant]
            is_right = any(first.code == code and subject in (None, first.subject) for first in diagnoses[:1])
            right.append(is_right)
        if host and host.tokens.gap_ms and case.mean_gap:
            errors.append(100 * abs(host.tokens.gap_ms / 1000 / case.mean_gap - 1))
        if not is_right:
            print(f"wrong: {case.server}, {case.plant}: {host.verdict if host else case.error}")
    harness.report("first diagnosis right", 100 * statistics.mean(right), "%", at_least=90, note=f"of {len(right)}")
    harness.report("firm diagnoses of healthy servers", sum(firm), "", at_most=0, note=f"of {len(firm)}")
    harness.report("time between tokens, error against the clients'", errors, "%", at_most=10)
    with Viewer(folder / "logs") as viewer:
        for name in dict.fromkeys(case.server for case in cases):
            healthy = [case for case in cases if (case.server, case.plant) == (name, "healthy") and case.run]
            longest = max(case.longest_wait for case in healthy)
            harness.report(f"{name}: longest wait for a token, default options", longest, "s", at_most=2)
            viewer.wait_for_trace(healthy[0].run)
            harness.report(f"{name}: spans in the trace viewer", len(viewer.spans(healthy[0].run)), "", at_least=1)


def main(names=SERVERS, keep=None, parts=(*PARTS, "score")):
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, PROFSYNC_API_KEY=ADMIN_KEY):
        folder = keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name in names if set(parts) & set(PARTS) else ():
            measure(name, folder, parts)
        if "score" in parts:
            score(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SERVER", default=list(SERVERS))
    parser.add_argument("--keep", type=Path, help="keep the runs here, to score them again")
    parser.add_argument("--only", action="append", choices=[*PARTS, "score"])
    arguments = parser.parse_args()
    environments.isolate()
    main(arguments.names, arguments.keep, arguments.only or (*PARTS, "score"))
