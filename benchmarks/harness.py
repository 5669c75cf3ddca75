"""Measure commands, compare them with peers, and print each figure against its target.

A benchmark is a file in this folder with a function like this one:

    def main():
        trace = harness.large_trace()
        ours, peer = harness.compare([*PROFSYNC, "report", trace], ["xprof-rs", ...])
        harness.report_ratio("report, time against xprof-rs", ours.wall_s, peer.wall_s, at_most=3)
        harness.report("report, peak memory", ours.peak_mib, "MiB", at_most=200)

tests/support starts workers, sidecars and services here as it does for the tests.
"""

import contextlib
import os
import resource
import shlex
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass

import psutil

from tests.support import environments
from tests.support.processes import run

MIB = 2**20
_MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024


@dataclass(frozen=True)
class Cost:
    """What one run of a command and all its children took."""

    wall_s: float
    cpu_s: float
    peak_mib: float


@dataclass(frozen=True)
class Costs:
    """The same, with one value for each repeat."""

    wall_s: tuple
    cpu_s: tuple
    peak_mib: tuple


@dataclass(frozen=True)
class Row:
    name: str
    median: float
    low: float
    high: float
    unit: str
    target: str | None
    met: bool | None
    note: str


rows = []


def tree(pid):
    """A process and its descendants, as psutil processes."""
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def resident_mib(pid):
    """The memory of a process and its descendants now."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in tree(pid):
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
    return total / MIB


def cpu_seconds(pid):
    """The CPU time so far of a running process and its descendants, ended ones included."""
    return sum(sum(process.cpu_times()[:4]) for process in tree(pid))


class PeakMemory:
    """`with PeakMemory(pid) as peak:` samples that process tree every 20 ms, and leaves the most in `peak.mib`."""

    def __init__(self, pid):
        self.mib = 0.0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample, args=(pid,))

    def _sample(self, pid):
        while True:
            self.mib = max(self.mib, resident_mib(pid))
            if self._done.wait(0.02):
                return

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._done.set()
        self._thread.join()


def measure(command, *, env=None, cwd=None):
    """Run a command, which must succeed, and return its `Cost`."""
    command = [str(part) for part in command]
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        child = subprocess.Popen(
            command, env={**os.environ, **(env or {})}, cwd=cwd, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        with PeakMemory(child.pid) as peak:
            _, status, usage = os.wait4(child.pid, 0)
            wall_s = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            log.seek(0)
            tail = log.read()[-3000:].decode(errors="replace")
            raise ChildProcessError(f"{shlex.join(command)} exited with {child.returncode}\n{tail}")
    # The kernel's own peak misses nothing between samples, but a child inherits this process's peak as its start.
    is_its_own = usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    exact_mib = usage.ru_maxrss * _MAXRSS_BYTES / MIB if is_its_own else 0
    return Cost(wall_s, usage.ru_utime + usage.ru_stime, max(peak.mib, exact_mib))


def compare(*contenders, repeats=5, before=None):
    """Run the contenders in turn, `repeats` times over, so that all meet the same noise. Returns `Costs` for each.

    A contender is a command, or a function that returns a `Cost`. `before` is called ahead of every run, untimed.
    """
    costs = [[] for _ in contenders]
    for _ in range(repeats):
        for contender, found in zip(contenders, costs, strict=True):
            if before:
                before()
            found.append(contender() if callable(contender) else measure(contender))
    return [Costs(*zip(*((c.wall_s, c.cpu_s, c.peak_mib) for c in found), strict=True)) for found in costs]


def report(name, values, unit, *, at_most=None, at_least=None, note=""):
    """Print the median and range of one value or several, and whether the median meets the target, if any."""
    values = [values] if isinstance(values, int | float) else list(values)
    median = float(statistics.median(values))
    target = met = None
    if at_most is not None:
        target, met = f"at most {at_most:g}", median <= at_most
    elif at_least is not None:
        target, met = f"at least {at_least:g}", median >= at_least
    row = Row(name, median, float(min(values)), float(max(values)), unit, target, met, note)
    rows.append(row)
    spread = f"{row.low:.3g} to {row.high:.3g}" if len(values) > 1 else ""
    verdict = {True: "met", False: "MISSED", None: ""}[met]
    print(f"{name:<62} {median:>8.4g} {unit:<5} {spread:<18} {target or '':<14} {verdict:<6} {note}".rstrip())


def report_ratio(name, ours, peers, *, unit="s", **target):
    """Report ours over the peer's, repeat by repeat. `unit` is that of the two sides, which the note gives."""
    note = f"{statistics.median(ours):.3g} {unit} against {statistics.median(peers):.3g} {unit}"
    report(name, [mine / theirs for mine, theirs in zip(ours, peers, strict=True)], "x", note=note, **target)


def _recorded(name, events):
    path = environments.ENVS / "traces" / f"{name}.xplane.pb"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        script = environments.ROOT / "scripts" / "record_trace.py"
        print(run([environments.python("tf-newest"), script, events, path], timeout=900).stdout, end="")
    return path


def small_trace():
    """An XPlane of about 2,000 events from real TensorFlow, recorded once. Copy it before a viewer writes beside it."""
    return _recorded("small", 2_000)


def large_trace():
    """The same with about a million events."""
    return _recorded("large", 1_000_000)
