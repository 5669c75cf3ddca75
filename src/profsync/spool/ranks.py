"""Choosing the run in which the loose parts of a capture are gathered."""

from __future__ import annotations

import math
import re
import tempfile
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from profsync import limits
from profsync.errors import LogdirError, TraceError
from profsync.logdir import layout, receipts
from profsync.logdir.hostfiles import SourceFile
from profsync.logdir.layout import JSON_TRACES, PROFILE, RECEIPT, XPLANE, Run, join
from profsync.logdir.receipts import Receipt
from profsync.spool.parts import Part, part_named
from profsync.spool.scan import FoundHost, Source
from profsync.store.base import Entry, Store
from profsync.trace.chrome.outline import outline_of

_REACH = 1200.0  # Seconds from the time in a run's name to the times of a part that may belong there.
_FOLDERS_REMEMBERED = 1000
_NUMBERED = re.compile(r"__\d+$")


@dataclass(frozen=True)
class _Choice:
    """`part` is None if the file was not read, since the logdir knows it."""

    trace: Entry
    run: Run
    part: Part | None


class Gatherer:
    """Asks the logdir too, since earlier parts may have left the source."""

    def __init__(self, source: Source, logdir: Store, max_json_bytes: int = limits.JSON_BYTES) -> None:
        self._source = source
        self._logdir = logdir
        self._max_json_bytes = max_json_bytes
        self._lock = threading.Lock()
        self._chosen: dict[str, dict[str, _Choice]] = {}  # By folder and host. The logdir may not have them yet.

    def gathered(self, host: FoundHost) -> FoundHost:
        if not _may_be_part(host):
            return host
        with self._lock:
            choice = self._chosen.get(host.folder, {}).get(host.host)
            if not choice or choice.trace != _trace_of(host):
                if len(self._chosen) >= _FOLDERS_REMEMBERED:
                    del self._chosen[next(iter(self._chosen))]
                self._chosen[host.folder] = self._choose_around(host)
            return replace(host, run=self._chosen[host.folder][host.host].run)

    def _choose_around(self, asked: FoundHost) -> dict[str, _Choice]:
        """Choose for all of a folder at once, so that the runs' names do not depend on who asks first."""
        hosts = {host.host: host for host in (*self._source.rescan(asked.folder), asked) if _may_be_part(host)}
        before = self._chosen.get(asked.folder, {})
        chosen = {name: before[name] for name in before.keys() & hosts if before[name].trace == _trace_of(hosts[name])}
        new = {name: host for name, host in hosts.items() if name not in chosen}
        runs = _Runs(self._logdir, asked.run.prefix, self._source.name_of(asked.folder), hosts)

        # No file is read that the logdir has, or has had.
        runs.look_near(map(part_named, new), also=(host.run for host in new.values()))
        homes = runs.holding(new, lambda host, receipt: _is_shipped_file(new[host], receipt))
        homes |= self._pruned([host for name, host in new.items() if name not in homes], runs)

        parts = {name: part for name, host in new.items() if name not in homes and (part := self._read(host))}
        if asked.host not in homes:  # Its delivery says why it cannot be read.
            parts.setdefault(asked.host, replace(part_named(asked.host), is_unreadable=True))
        if peers := [part for part in parts.values() if part.may_have_peers]:
            runs.look_near(peers, also=(choice.run for choice in chosen.values()))
            homes |= runs.holding(parts, lambda host, receipt: parts[host].may_be(receipt.outline))
            homes |= runs.place([part for part in peers if part.host not in homes], chosen.values())
        for name in (*homes, *parts):
            chosen[name] = _Choice(_trace_of(new[name]), homes.get(name, new[name].run), parts.get(name))
        return chosen

    def _file(self, host: FoundHost) -> SourceFile:
        return SourceFile(self._source.store, _trace_of(host), "")

    def _read(self, host: FoundHost) -> Part | None:
        """None if the file is bad, or is still being written."""
        part = part_named(host.host)
        if part.has_id:
            return part
        with suppress(TraceError, OSError), tempfile.TemporaryDirectory(prefix=".profsync-") as scratch:
            return part.knowing(outline_of(self._file(host).fetch(lambda: Path(scratch)), self._max_json_bytes))
        return None

    def _pruned(self, hosts: list[FoundHost], runs: _Runs) -> dict[str, Run]:
        """The parts that were pruned, each with its run. Sent there again, they are known and left out."""
        likely = {run for host in hosts for run in (host.run, runs.named(""), runs.named(part_named(host.host).key))}
        buried = {digest: home for run in likely for digest, home in runs.buried(run).items()}
        found = {}
        for host in hosts if buried else ():
            with suppress(TraceError):
                if run := buried.get(self._file(host).digest()):
                    found[host.host] = run
        return found


class _Runs:
    """The logdir's runs that may hold one folder's captures. They are named after it, or after one of their files."""

    def __init__(self, logdir: Store, prefix: str, stem: str, hosts: dict[str, FoundHost]) -> None:
        self._logdir = logdir
        self._prefix = prefix
        self._stem = stem
        self._usual = {name: host.run for name, host in hosts.items()}
        self._names: list[str] | None = None
        self._receipts: dict[Run, dict[str, Entry | None]] = {}  # Of each host in the runs that were looked at.

    def named(self, key: str) -> Run:
        return Run(self._prefix, f"{self._stem}.{key}" if key else self._stem)

    def look_near(self, parts: Iterable[Part], also: Iterable[Run]) -> None:
        for run in {self.named(""), *also} - self._receipts.keys():
            self._receipts[run] = self._hosts_in(run)
        for run in self._near([part for part in parts if part.may_have_peers]) - self._receipts.keys():
            hosts, name = self._hosts_in(run), _NUMBERED.sub("", run.name)
            if name in hosts or f"{name}.".startswith(f"{self._stem}."):  # Else it is another folder's.
                self._receipts[run] = hosts

    def holding(self, hosts: Collection[str], is_same: Callable[[str, Receipt], bool]) -> dict[str, Run]:
        """A job can write each capture under the same names, so a receipt with an outline must be of the same one."""
        homes = {}
        for run, held in sorted(self._receipts.items()):
            for host in held.keys() & hosts:
                receipt = self._receipt(held[host])
                if not (receipt and receipt.outline) or is_same(host, receipt):
                    homes[host] = run
        return homes

    def buried(self, first: Run) -> dict[str, Run]:
        """The digests of what was pruned from a run and from those that are numbered after it, each with its run."""
        found: dict[str, Run] = {}
        for run in (Run(first.prefix, name) for name in layout.host_names(first.name)):
            digests = receipts.pruned_digests(self._logdir, run)
            if not (digests or self._receipts.get(run)):
                break
            found |= dict.fromkeys(digests, run)
        return found

    def place(self, parts: list[Part], chosen: Iterable[_Choice]) -> dict[str, Run]:
        """Put each part with the nearest capture that it can belong to, or else in a new run."""
        captures = {run: self._parts_in(run) for run in self._receipts}
        for choice in chosen:
            if choice.part and choice.part.may_have_peers:
                captures.setdefault(choice.run, []).append(choice.part)
        placed, new = {}, []
        for part in sorted(parts, key=lambda part: (part.began, part.written or 0, part.host)):
            distance, run = min((part.distance(others), run) for run, others in captures.items())
            if distance == math.inf:
                spellings = (Run(self._prefix, name) for name in layout.host_names(self.named(part.key).name))
                run = next(run for run in spellings if not captures.get(run))
                new.append(run)
            captures.setdefault(run, []).append(part)
            placed[part.host] = run
        for run in new:
            hosts = {part.host for part in captures[run]}
            if (usual := self._usual_for(captures[run][0], hosts, placed)) and not captures.get(usual):
                placed |= dict.fromkeys(hosts, usual)
        return placed

    def _usual_for(self, first: Part, hosts: set[str], placed: Collection[str]) -> Run | None:
        """A capture that has its files' usual run to itself keeps that name, if a later part could find it there."""
        usual = self._usual[first.host]
        sharing = {host for host, run in self._usual.items() if run == usual}
        sharing = {host for host in sharing if host in placed or part_named(host).is_named}
        return usual if first.is_named and sharing == hosts else None

    def _near(self, parts: list[Part]) -> set[Run]:
        if not parts:
            return set()
        if self._names is None:
            is_by_file = any(run != self.named("") for run in self._usual.values())
            self._names = self._logdir.list(join(self._prefix, PROFILE), ("" if is_by_file else self._stem,)).folders
        keys = {part.key for part in parts}
        own_names = {self.named(key).name for key in keys}
        times = [time for part in parts for time in (part.began, part.written) if time]
        first, last = min(times, default=math.inf) - _REACH, max(times, default=-math.inf) + _REACH

        def is_near(name: str) -> bool:
            named = part_named(name)
            if named.written is not None:
                return name in own_names or first <= named.written <= last
            return name in own_names or (named.is_named_rank and named.key in keys)

        return {Run(self._prefix, name) for name in self._names if is_near(_NUMBERED.sub("", name))}

    def _hosts_in(self, run: Run) -> dict[str, Entry | None]:
        files = self._logdir.list(run.folder).files
        hosts = layout.split_hosts(list(filter(layout.is_profile_file, files)))
        return {host: files.get(host + RECEIPT) for host in hosts}

    def _receipt(self, entry: Entry | None) -> Receipt | None:
        return receipts.remembered(self._logdir.read, entry) if entry else None

    def _parts_in(self, run: Run) -> list[Part]:
        parts = []
        for host, entry in self._receipts[run].items():
            receipt = self._receipt(entry)
            parts.append(part_named(host).knowing(receipt.outline if receipt else None))
        return [part for part in parts if part.may_have_peers]


def _may_be_part(host: FoundHost) -> bool:
    is_json = not host.files.keys().isdisjoint(JSON_TRACES)
    return host.is_loose and is_json and (XPLANE not in host.files or part_named(host.host).is_named)


def _is_shipped_file(host: FoundHost, receipt: Receipt) -> bool:
    return any(record.stamp == _trace_of(host).stamp for record in receipt.files.values())


def _trace_of(host: FoundHost) -> Entry:
    return next(host.files[suffix] for suffix in JSON_TRACES if suffix in host.files)


def hosts_in_logdir(logdir: Store, on_error: Callable[[str, LogdirError], None]) -> Iterator[FoundHost]:
    """Every host, each with the run that it has or would get if the logdir were mended in place."""
    source = Source(logdir)
    gatherer = Gatherer(source, logdir)
    return (gatherer.gathered(host) for _, hosts in source.scan(on_error) for host in hosts)
