"""Which loose files are one capture, as their names tell, and the run in which they are gathered."""

from __future__ import annotations

import functools
import math
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from profsync.errors import LogdirError, TraceError
from profsync.logdir import layout, receipts
from profsync.logdir.hostfiles import SourceFile
from profsync.logdir.layout import JSON_TRACES, PROFILE, RANK, Run, join
from profsync.spool.scan import FoundHost, Source
from profsync.store.base import Store

# Each process puts the time of its own export in its file's name. These are the seconds that can lie between two...
_APART_IF_RANKS = 120.0  # where the names say that they are parts of one job;
_APART = 5.0  # and where they might as well be two runs of one script.
_REACH = 10 * _APART_IF_RANKS  # From the time in a run's name to that of any part of it.
_FOLDERS_REMEMBERED = 1000

_SGLANG = re.compile(r"(.+?)-TP-\d+(-(DP|PP|EP)-\d+)*(-[A-Z_]+)?|((.+-)?merged-\d[\d.]*)")
_TIMED = re.compile(r"(.+)\.(\d{10})(\d{0,9})")
_VLLM_JOB = re.compile(r"(.*?)(dp\d+_pp\d+_|-rank-\d+$)")
_NUMBERED = re.compile(r"__\d+$")
_STEP = re.compile(r"(?i)(step|iter|iteration|epoch)[-_]?\d+")


@dataclass(frozen=True)
class Part:
    """What a host's name says of its capture. The parts of one have the same `key`, or else each a `time` nearby."""

    key: str
    time: float | None = None
    worker: str = ""
    job: str | None = None
    is_rank: bool = True

    def distance(self, others: list[Part]) -> float:
        """How far this lies from a capture, in seconds. Infinite if it cannot belong there."""
        if self.time is None:
            return 0.0 if self in others else math.inf
        # A worker that has written again has begun another capture.
        if any(o.worker == self.worker or (o.job != self.job and None not in (o.job, self.job)) for o in others):
            return math.inf
        gaps = (
            gap
            for other in others
            if other.time is not None
            and (gap := abs(self.time - other.time)) <= (_APART_IF_RANKS if self.is_rank and other.is_rank else _APART)
        )
        return min(gaps, default=math.inf)


@functools.lru_cache(maxsize=4096)
def part_of(host: str) -> Part | None:
    """None if the name gives no sign that the file is one of several."""
    if found := _SGLANG.fullmatch(host):
        return Part(found[1] or host)  # The merged file repeats the ranks, so it is kept apart from them.
    if found := _TIMED.fullmatch(host):
        worker, job = found[1], _VLLM_JOB.match(found[1])
        is_rank = bool(RANK.search(worker)) or worker.endswith(".async_llm")
        return Part(found[2] + found[3], float(f"{found[2]}.{found[3]}"), worker, job[1] if job else None, is_rank)
    if RANK.search(host):
        return Part(step[0] if (step := _STEP.search(host)) else "")
    return None


def is_part(host: FoundHost) -> bool:
    return not host.files.keys().isdisjoint(JSON_TRACES) and part_of(host.host) is not None


class Gatherer:
    """Chooses the run of each part of a capture. That asks the logdir, since earlier parts may have left the source."""

    def __init__(self, source: Source, logdir: Store) -> None:
        self._source = source
        self._logdir = logdir
        self._lock = threading.Lock()
        self._chosen: dict[str, dict[str, Run]] = {}  # By folder and host. The logdir may not have them yet.

    def gathered(self, host: FoundHost) -> FoundHost:
        if not (host.is_loose and is_part(host)):
            return host
        with self._lock:
            if host.host not in self._chosen.get(host.folder, ()):
                if len(self._chosen) >= _FOLDERS_REMEMBERED:
                    del self._chosen[next(iter(self._chosen))]
                hosts = {other.host: other for other in (*self._source.rescan(host.folder), host) if is_part(other)}
                self._chosen[host.folder] = self._choose(hosts, self._chosen.get(host.folder, {}))
            return replace(host, run=self._chosen[host.folder][host.host])

    def _choose(self, hosts: dict[str, FoundHost], before: dict[str, Run]) -> dict[str, Run]:
        parts = {name: part for name in hosts if (part := part_of(name))}
        sample = next(iter(hosts.values()))
        prefix, stem = sample.run.prefix, self._source.name_of(sample.folder)
        held = self._held(prefix, stem, hosts, [part for name, part in parts.items() if name not in before])
        chosen = {name: run for name, run in before.items() if name in hosts}
        chosen = {name: run for run, names in held.items() for name in names if name in hosts} | chosen
        for name, run in chosen.items():
            held.setdefault(run, set()).add(name)

        captures = {run: list(filter(None, map(part_of, names))) for run, names in held.items()}
        new: dict[Run, list[str]] = {}
        for name in sorted(hosts.keys() - chosen.keys(), key=lambda name: (parts[name].time or 0, name)):
            part = parts[name]
            gap, run = min(
                ((part.distance(others), run) for run, others in captures.items()), default=(math.inf, sample.run)
            )
            if gap == math.inf:
                spellings = layout.host_names(f"{stem}.{part.key}" if part.key else stem)
                run = next(run for run in (Run(prefix, each) for each in spellings) if not captures.get(run))
                new[run] = []
            captures.setdefault(run, []).append(part)
            new.get(run, []).append(name)
            chosen[name] = run

        # A capture that shares the usual run of its files with no other capture keeps that run's name.
        for names in new.values():
            usual = hosts[names[0]].run
            if {name for name, host in hosts.items() if host.run == usual} == set(names) and not held.get(usual):
                chosen |= dict.fromkeys(names, usual)
        return chosen | self._pruned({name: hosts[name] for name in hosts.keys() - before.keys()}, held, prefix, stem)

    def _held(self, prefix: str, stem: str, hosts: dict[str, FoundHost], new: list[Part]) -> dict[Run, set[str]]:
        """The parts in each of the logdir's runs that could hold a capture of the new ones."""
        names = {stem, *(host.run.name for host in hosts.values()), *(f"{stem}.{part.key}" for part in new)}
        times = [part.time for part in new if part.time is not None]
        first, last = min(times, default=math.inf) - _REACH, max(times, default=-math.inf) + _REACH
        by_file = any(host.run.name != stem for host in hosts.values())  # A lone part's run is then named after it.
        held = {}
        for name in self._logdir.list(join(prefix, PROFILE)).folders:
            part = part_of(_NUMBERED.sub("", name)) if by_file or name.startswith(f"{stem}.") else None
            if name in names or (part and (part in new if part.time is None else first <= part.time <= last)):
                run = Run(prefix, name)
                held[run] = set(filter(part_of, layout.split_hosts(self._logdir.list(run.folder).files)))
        return held

    def _pruned(self, hosts: dict[str, FoundHost], held: dict[Run, set[str]], prefix: str, stem: str) -> dict[str, Run]:
        """The parts that were pruned, each with its run. Sent there again, they are known and left out."""
        shipped = {name for names in held.values() for name in names}
        hosts = {name: host for name, host in hosts.items() if name not in shipped}
        keys = {part.key for name in hosts if (part := part_of(name))}
        runs = {Run(prefix, stem), *(host.run for host in hosts.values()), *(Run(prefix, f"{stem}.{k}") for k in keys)}
        buried = {digest: run for run in runs if hosts for digest in receipts.pruned_digests(self._logdir, run)}
        found = {}
        for name, host in hosts.items() if buried else ():
            suffix = next(suffix for suffix in JSON_TRACES if suffix in host.files)
            with suppress(TraceError):  # Its own delivery says what is wrong with it.
                if run := buried.get(SourceFile(self._source.store, host.files[suffix], suffix).digest()):
                    found[name] = run
        return found


def hosts_in_logdir(logdir: Store, on_error: Callable[[str, LogdirError], None]) -> Iterator[FoundHost]:
    """Every host, each with the run that it has or would get if the logdir were mended in place."""
    source = Source(logdir)
    gatherer = Gatherer(source, logdir)
    return (gatherer.gathered(host) for _, hosts in source.scan(on_error) for host in hosts)
