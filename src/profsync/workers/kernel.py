"""What the files of /proc and of a cgroup say of a server. They are the same here and through kubectl."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from profsync.limits import KIB
from profsync.vitals import Vital
from profsync.workers import kinds
from profsync.workers.base import Command, Kind
from profsync.workers.server import Server

# Of cgroup v2 and v1. Each is in the folder of the controller that its name begins with.
CGROUP_FILES = (
    *("memory.max", "memory.current", "memory.stat", "cpu.max"),
    *("memory.limit_in_bytes", "memory.usage_in_bytes", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
)
MEMINFO = "/proc/meminfo"
ONLINE = "/sys/devices/system/cpu/online"
NODE_CPU_FILES = ("/proc/stat", "/proc/pressure/cpu")

_NO_LIMIT = 2**60  # cgroup v1 has no word for it.
_TICK_MS = 10
PARENT, _MINOR_FAULTS, _MAJOR_FAULTS, _KERNEL_TICKS, RESIDENT_PAGES, LAST_CPU = 1, 7, 9, 12, 21, 36  # In stat_fields.


@dataclass(frozen=True)
class Process:
    status: str
    command: Command

    @property
    def resident(self) -> int:
        return amount(self.status, "VmRSS") or 0

    @property
    def kind(self) -> Kind | None:
        return kinds.named_in(" ".join(self.command.words))


@dataclass(frozen=True)
class Look:
    """One look at a server's processes. `files` has the text of CGROUP_FILES, MEMINFO and ONLINE, where they exist."""

    processes: tuple[Process, ...] = ()
    files: Mapping[str, str] = field(default_factory=dict)

    @property
    def main(self) -> Process:
        """The biggest of those that are plainly a server, or else of all."""
        nothing = Process("", Command())
        return max(self.processes, key=lambda process: (bool(process.kind), process.resident), default=nothing)

    def describe(self, known: Server, kind: Kind) -> Server:
        """Add to what is known from elsewhere."""
        main = self.main
        settings = kind.settings(main.command)
        name = re.search(r"(?m)^Name:\s*(.*)", main.status)
        allowed = re.search(r"(?m)^Cpus_allowed_list:(.*)", main.status)
        server = replace(
            known,
            kind=kind.name,
            program=name[1] if name else None,
            flags=known.flags | settings.flags,
            batching=settings.batching,
            cpus=_count_cpus(allowed[1]) if allowed else None,
            node_cpus=_count_cpus(self.files.get(ONLINE, "")),
            cpu_limit=self._quota() or known.cpu_limit,
            memory_available=amount(self.files.get(MEMINFO, ""), "MemAvailable"),
        )
        return self._with_memory(server)

    def _with_memory(self, server: Server) -> Server:
        """A cgroup counts only if it has the container's limit, or a lower one. Its file cache can be dropped."""
        limit = self._number("memory.max") or self._number("memory.limit_in_bytes")
        used = self._number("memory.current") or self._number("memory.usage_in_bytes")
        if not (limit and used and limit <= (server.memory_limit or _NO_LIMIT)):
            return replace(server, memory_used=sum(process.resident for process in self.processes) or None)
        stat = _table(self.files.get("memory.stat", ""))
        cache = sum(stat.get(f"total_{kind}", stat.get(kind, 0)) for kind in ("active_file", "inactive_file"))
        return replace(server, memory_limit=limit, memory_used=max(used - cache, 0))

    def _quota(self) -> float | None:
        quota, _, period = self.files.get("cpu.max", "").strip().partition(" ")
        if quota.isdecimal() and period.isdecimal():
            return int(quota) / int(period)
        old_quota, old_period = self._number("cpu.cfs_quota_us"), self._number("cpu.cfs_period_us")
        return old_quota / old_period if old_quota and old_period else None

    def _number(self, name: str) -> int | None:
        text = self.files.get(name, "").strip()
        return int(text) if text.isdecimal() else None


class ThreadTimes:
    """Sums the threads' schedstat. A thread that ends takes its counts with it, so only each one's rises are added."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[int, int]] | None = None
        self._when_asked: dict[str, tuple[int, int]] = {}
        self._on_core = self._waiting = 0

    def add(self, schedstats: Mapping[str, str] | Mapping[str, bytes]) -> dict[str, float]:
        """Take each thread's text, and return the readings."""
        now = {}
        for thread, text in schedstats.items():
            on_core, waiting, _ = text.split()
            now[thread] = int(on_core), int(waiting)
        if self._last is not None:
            for thread, (on_core_ns, waiting_ns) in now.items():
                before = self._last.get(thread, (0, 0))
                self._on_core += max(on_core_ns - before[0], 0)
                self._waiting += max(waiting_ns - before[1], 0)
        self._last = now
        if not now:
            return {}
        on_core_ms, waiting_ms = self._on_core / 1e6, self._waiting / 1e6
        return {Vital.ON_CORE: on_core_ms, Vital.WAITING_FOR_CORE: waiting_ms, Vital.THREADS: len(now)}

    def busiest(self) -> str | None:
        """The thread that ran the most since this was last asked, if any ran."""
        before, now = self._when_asked, self._last or {}
        self._when_asked = now
        ran = {
            thread: times[0] - before[thread][0] for thread, times in now.items() if times != before.get(thread, times)
        }
        return max(ran, key=ran.__getitem__, default=None)


def stat_fields(text: str) -> list[str]:
    """What follows the name in the stat file of a process or a thread."""
    return text.rpartition(") ")[2].split()


def fault_readings(stats: Iterable[str]) -> dict[str, float]:
    """From the processes' stat files."""
    found = [fields for fields in map(stat_fields, stats) if fields]
    faults = sum(int(fields[_MINOR_FAULTS]) + int(fields[_MAJOR_FAULTS]) for fields in found)
    ticks = sum(int(fields[_KERNEL_TICKS]) for fields in found)
    return {Vital.PAGE_FAULTS: faults, Vital.IN_KERNEL: ticks * _TICK_MS} if found else {}


def cpu_readings(files: Mapping[str, str]) -> dict[str, float]:
    """From NODE_CPU_FILES and a cgroup's cpu.stat, by path."""
    readings: dict[str, float] = {}
    if ticks := re.match(r"cpu +((?:[0-9]+ ){8})", files.get("/proc/stat", "")):
        user, nice, system, _idle, _iowait, irq, softirq, stolen = map(int, ticks[1].split())
        readings[Vital.NODE_BUSY] = (user + nice + system + irq + softirq) * _TICK_MS
        readings[Vital.NODE_STOLEN] = stolen * _TICK_MS
    if pressure := re.match(r"some .*total=([0-9]+)", files.get("/proc/pressure/cpu", "")):
        readings[Vital.NODE_PRESSURE] = int(pressure[1]) / 1e3
    stat = _table("\n".join(text for path, text in files.items() if path.endswith("/cpu.stat")))
    if stat.get("nr_periods"):
        readings[Vital.PERIODS] = stat["nr_periods"]
        readings[Vital.THROTTLED_PERIODS] = stat.get("nr_throttled", 0)
        readings[Vital.THROTTLED] = stat.get("throttled_usec", 0) / 1e3 + stat.get("throttled_time", 0) / 1e6  # v2, v1.
    return readings


def amount(text: str, name: str) -> int | None:
    """In bytes, from a process's status or from meminfo."""
    found = re.search(rf"(?m)^{name}:\s*([0-9]+) kB", text)
    return int(found[1]) * KIB if found else None


def _table(text: str) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"(?m)^(\S+) ([0-9]+)$", text)}


def _count_cpus(ranges: str) -> int | None:
    return sum(int(last or first) - int(first) + 1 for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges)) or None
