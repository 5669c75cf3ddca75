"""Seeing a server that runs on this machine, or in this pod: finding its processes, and reading /proc."""

from __future__ import annotations

import ipaddress
import os
import re
import resource
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from glob import glob

from profsync import limits
from profsync.vitals import Vital
from profsync.workers import kernel, kinds, speed
from profsync.workers.address import Address
from profsync.workers.base import Command
from profsync.workers.watch import CLOCK_AHEAD, Reading, Sensor

# What listens on a server's port may only forward to it, as kubectl and ssh do.
_FRAMEWORK = re.compile(r"libtensorflow|tensorflow_model_server|/jaxlib/|libtorch")
_PYTHON = re.compile(r"\S*python")
_LISTENING = "0A"
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_RELIST_SECONDS = 0.25


@dataclass(frozen=True)
class Sight:
    """What can be seen of a server from here."""

    look: kernel.Look
    sensors: tuple[Sensor, ...]


def see(address: Address, siblings: tuple[int, ...] = ()) -> Sight | None:
    """None if the server is elsewhere. If it is here but its processes are hidden, the sight is of the node.

    `siblings` are the processes that it says it has, which mean something only if they are numbered as they are here.
    """
    sockets = _listening(address.port) if _is_this_machine(address.host) else {}
    if not sockets:
        return None
    parents = _parents()
    if owners := [pid for pid in parents if _holds(pid, sockets)]:
        if not any(_FRAMEWORK.search(_read(f"/proc/{pid}/maps")) for pid in owners):
            return None
        if set(owners) & set(siblings):
            owners += [pid for pid in siblings if pid in parents and pid not in owners]
        pids = _with_descendants(owners, parents)
    else:
        pids = _guess(sockets, address.port, parents)
    cgroups = _cgroups(pids[0]) if pids else {}
    files = {path: _read(path) for path in (kernel.MEMINFO, kernel.ONLINE)}
    for controller, folder in cgroups.items():
        files |= {name: _read(f"{folder}/{name}") for name in kernel.CGROUP_FILES if name.startswith(controller)}
    look = kernel.Look(tuple(map(_process, pids)), files)

    cpu_files = (*kernel.NODE_CPU_FILES, *([f"{cgroups['cpu']}/cpu.stat"] if "cpu" in cgroups else []))
    node = partial(_paced, lambda: kernel.cpu_readings({path: _read(path, 512) for path in cpu_files}), 0.1, 0.002)
    if not pids:
        return Sight(look, (_clock, node, partial(_paced, _node_memory, 0.04, 0.01)))
    memory, times = partial(_paced, partial(_resident, pids), 0.04, 0.01), kernel.ThreadTimes()
    faults = partial(_paced, lambda: kernel.fault_readings(_read(f"/proc/{pid}/stat") for pid in pids), 0.04, 0.005)
    return Sight(look, (_clock, node, memory, faults, partial(_threads, pids, times), partial(_core_speed, times)))


def allow_open_files(count: int) -> bool:
    """Raise this process's own limit as far as it needs and may. Return whether that is enough."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
    return not 0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] < count


def _is_this_machine(host: str) -> bool:
    """Other names are not looked up again, since that can hang."""
    if host.lower() in ("localhost", socket.gethostname().lower()):
        return True
    try:
        family = socket.AF_INET6 if ipaddress.ip_address(host).version == 6 else socket.AF_INET
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind((host, 0))
    except (OSError, ValueError):
        return False
    return True


def _listening(port: int) -> dict[str, int]:
    """The uid of each socket that listens on the port, by its inode."""
    found = {}
    for path in ("/proc/thread-self/net/tcp", "/proc/thread-self/net/tcp6"):
        with suppress(OSError), open(path) as table:
            next(table)
            for fields in map(str.split, table):
                if fields[3] != _LISTENING:
                    break  # Those come first, and a busy server has very many others.
                if int(fields[1].rpartition(":")[2], 16) == port:
                    found[fields[9]] = int(fields[7])
    return found


def _parents() -> dict[int, int]:
    """The parent of each process but the kernel's own."""
    parents = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        fields = kernel.stat_fields(_read(f"/proc/{name}/stat"))
        if fields and fields[kernel.RESIDENT_PAGES] != "0":
            parents[int(name)] = int(fields[kernel.PARENT])
    return parents


def _holds(pid: int, sockets: Mapping[str, int]) -> bool:
    wanted = {f"socket:[{inode}]" for inode in sockets}
    with suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with suppress(FileNotFoundError):
                if os.readlink(f"/proc/{pid}/fd/{name}") in wanted:
                    return True
    return False


def _guess(sockets: Mapping[str, int], port: int, parents: Mapping[int, int]) -> list[int]:
    """Another user's sockets cannot be listed. So take that user's server, if it has only one, or one with the port."""
    lines = {}
    for pid in parents:
        uid = re.search(r"(?m)^Uid:\s+\d+\s+(\d+)", _read(f"/proc/{pid}/status"))
        if uid and int(uid[1]) in sockets.values() and not _read(f"/proc/{pid}/maps", 1):
            line = _read(f"/proc/{pid}/cmdline").replace("\0", " ")
            if kinds.named_in(line) or ("KUBERNETES_SERVICE_HOST" in os.environ and _PYTHON.match(line)):
                lines[pid] = line
    roots = [pid for pid in lines if parents[pid] not in lines]
    if len(roots) > 1:
        roots = [pid for pid in roots if re.search(rf"\b{port}\b", lines[pid])]
    return _with_descendants(roots, parents) if len(roots) == 1 else []


def _with_descendants(roots: list[int], parents: Mapping[int, int]) -> list[int]:
    family = list(roots)
    for pid in family:
        family += [child for child, parent in parents.items() if parent == pid and child not in family]
    return [pid for pid in family if pid != os.getpid() or pid in roots]


def _process(pid: int) -> kernel.Process:
    words = tuple(_read(f"/proc/{pid}/cmdline").rstrip("\0").split("\0"))
    flags = dict(word.removeprefix("--").partition("=")[::2] for word in words)
    wanted = [flag for kind in kinds.KINDS for flag in kind.file_flags if flags.get(flag, "").startswith("/")]
    paths = {flag: f"/proc/{pid}/root{flags[flag]}" for flag in wanted}
    files = {flag: _read(path, limits.MIB) for flag, path in paths.items() if os.path.isfile(path)}
    return kernel.Process(_read(f"/proc/{pid}/status"), Command(words, files))


def _cgroups(pid: int) -> dict[str, str]:
    """The folders of a process's `cpu` and `memory` controllers. A sidecar cannot see those of another container."""
    membership = _read(f"/proc/{pid}/cgroup")
    folders: dict[str, str] = {}
    for controllers, path in re.findall(r"(?m)^\d+:([^:]*):(.*)", membership):
        for name in ("cpu", "memory"):
            top = f"/sys/fs/cgroup/{name}" if controllers else "/sys/fs/cgroup"
            if ".." in path or name not in (controllers or name).split(","):
                continue
            # In a container, the top folder may be its own cgroup under another name.
            for folder in [top + path, *[top] * (membership == _read("/proc/self/cgroup"))]:
                if os.path.exists(f"{folder}/{name}.stat"):
                    folders.setdefault(name, folder)
    return folders


def _paced(
    read: Callable[[], Mapping[str, float]], every: float, share: float, until: threading.Event
) -> Iterator[Reading]:
    """Read that often, or less often if that would take more than this share of a core."""
    cost, spent = 0.0, time.thread_time()
    while True:
        began, values = time.monotonic(), read()
        yield (began + time.monotonic()) / 2, values
        before, spent = spent, time.thread_time()
        cost += (spent - before - cost) / 8  # One dear reading must not leave a long gap.
        if until.wait(max(every, cost / share)):
            return


def _clock(until: threading.Event) -> Iterator[Reading]:
    yield time.monotonic(), {CLOCK_AHEAD: time.time() - time.monotonic()}


def _resident(pids: list[int]) -> dict[str, float]:
    pages = sum(int(statm.split()[1]) for pid in pids if (statm := _read(f"/proc/{pid}/statm")))
    return {Vital.RESIDENT: pages * _PAGE_BYTES} if pages else {}


def _node_memory() -> dict[str, float]:
    """Less profsync's own, since it analyses one window while the next records."""
    total = kernel.amount(_read(kernel.MEMINFO, 4096), "AnonPages")
    children = " ".join(map(_read, glob("/proc/self/task/*/children"))).split()
    own = [statm.split() for pid in ("self", *children) if (statm := _read(f"/proc/{pid}/statm"))]
    pages = sum(int(fields[1]) - int(fields[2]) for fields in own)
    return {Vital.NODE_MEMORY: total - pages * _PAGE_BYTES} if total else {}


def _threads(pids: list[int], times: kernel.ThreadTimes, until: threading.Event) -> Iterator[Reading]:
    """The files stay open, since opening one takes three times as long as reading it."""
    listed = 0.0
    opened: dict[str, int] = {}

    def read() -> dict[str, float]:
        nonlocal listed
        if time.monotonic() > listed + _RELIST_SECONDS:
            listed, new = time.monotonic(), _threads_of(pids) - opened.keys()
            if not allow_open_files(len(opened) + len(new) + 512):
                raise OSError("the server has more threads than this process may open files")
            for thread in new:
                with suppress(OSError):
                    opened[thread] = os.open(f"{thread}/schedstat", os.O_RDONLY)
        texts = {}
        for thread, file in list(opened.items()):
            try:
                texts[thread] = os.pread(file, 80, 0)
            except OSError:  # It has ended.
                os.close(opened.pop(thread))
        return times.add(texts)

    try:
        yield from _paced(read, 0.01, 0.009, until)
    finally:
        for file in opened.values():
            os.close(file)


def _core_speed(times: kernel.ThreadTimes, until: threading.Event) -> Iterator[Reading]:
    """Cores differ, so the loop follows the server from one to the next."""
    loop = speed.Loop()

    def read() -> dict[str, float]:
        thread = times.busiest()
        fields = kernel.stat_fields(_read(f"{thread}/stat")) if thread else []
        took = loop.nanoseconds_on(int(fields[kernel.LAST_CPU])) if fields else None
        return {Vital.LOOP: took} if took else {}

    return _paced(read, 0.04, 0.01, until)


def _threads_of(pids: list[int]) -> set[str]:
    threads: set[str] = set()
    for pid in pids:
        with suppress(OSError):
            threads.update(f"/proc/{pid}/task/{name}" for name in os.listdir(f"/proc/{pid}/task"))
    return threads


def _read(path: str, size: int = -1) -> str:
    """Nothing, if it may not be read, or its process has ended."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(size).decode(errors="replace")
    except OSError:
        return ""
