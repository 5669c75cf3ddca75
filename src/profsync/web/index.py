"""Finds the newest runs that match a filter, without reading every run of a big logdir.

A listing tells when each run's folder was last written to, and no run is newer than that. So runs are read from the
last written backwards, until none of the rest could make the page. Nothing happens unless someone asks.
"""

from __future__ import annotations

import heapq
import itertools
import math
import time
from collections.abc import Iterable, Mapping
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from profsync.errors import Code, Problem, problem_of
from profsync.logdir import catalog
from profsync.logdir.catalog import RunInfo
from profsync.logdir.layout import PROFILE, XPLANE, Run, host_and_rank, join
from profsync.logdir.publish import RunFolder
from profsync.store.base import OutOfReach, Store
from profsync.threads import OneAtATime

# Times are in seconds.
_WAIT = 0.3  # For a listing, and again for reading. After it, the answer is what is known so far.
_FIRST_WAIT = 1.0  # For the first listing, before which there is nothing to show.
_READING = 2.0  # How long reading goes on after a question.
_REST, _REST_PER_SECOND = 1.0, 5  # Between listings, so that a page left open keeps no core busy.
_QUICK = 1.0  # A listing that takes less is made afresh for `runs`.
_STALE = 60.0
_SILENT, _SILENT_BUCKET = 10.0, 120.0  # A bucket's listing is many requests, each with a timeout of its own.
_SETTLED = 10.0  # A file that grows in place does not change its folder, so a run is read again until this old.
_BATCH = 32


@dataclass(frozen=True, slots=True)
class Brief:
    """What a row needs of a run. `version` changes when its traces do."""

    run: str
    time: str
    labels: dict[str, str]
    hosts: tuple[str, ...]
    trace_host: str | None
    size: int
    version: int

    @classmethod
    def of(cls, info: RunInfo) -> Brief:
        files = [file for host in info.hosts for file in host.files]
        shown = (file.name.removesuffix(XPLANE) for file in files if file.name.endswith(XPLANE))
        version = hash((info.run, info.time, *(file for file in files if host_and_rank(file.name))))
        hosts = tuple(host.host for host in info.hosts)
        return cls(info.run, info.time or "", info.labels, hosts, next(shown, None), info.size, version)


@dataclass(frozen=True)
class Query:
    """Every word of `text` must be somewhere in a run's name, time, hosts or labels, in any case.

    A word like `release=v1` must be a label's whole value, or its first word, so that it does not find v12.
    """

    text: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    limit: int = 50

    def matches(self, run: Brief) -> bool:
        if self.labels and not catalog.has_labels(run.labels, self.labels):
            return False
        if not self.text:
            return True
        names = " ".join((run.run, *run.hosts, run.time, "UTC")).casefold()  # A row shows its time with that word.
        # Where a run's hosts differ in a label, their values are joined by commas.
        pairs = (f" {key}={value} " for key, values in run.labels.items() for value in {values, *values.split(",")})
        labels = "".join(pairs).casefold()

        def is_found(word: str) -> bool:
            is_pair = "=" in word.strip("=")
            return word in names or (f" {word} " if is_pair else word) in labels

        return all(map(is_found, self.text.casefold().split()))


@dataclass(frozen=True)
class Found:
    """`total` is null until the first listing ends. `unread` counts the runs that may yet belong on the page."""

    runs: list[Brief]
    more: bool
    total: int | None
    unread: int
    error: Problem | None


class _Written(NamedTuple):
    """When a run's folder was last written to, and a stamp that changes with it."""

    at: float
    stamp: int


@dataclass(frozen=True, slots=True)
class _Reading:
    stamp: int
    brief: Brief | None
    again_at: float


class RunIndex:
    """Runs are keyed by label. Its two tables are read through copies, since other threads write them."""

    def __init__(self, logdir: Store) -> None:
        self._logdir = logdir
        self._listed: dict[str, _Written] | None = None
        self._readings: dict[str, _Reading] = {}
        self._listed_at, self._listing_took = -math.inf, 0.0
        self._listing = OneAtATime[None]("list-runs")
        self._reading = OneAtATime[None]("read-runs")

    def expect(self, labels: Iterable[str]) -> None:
        """Name runs that were just written, so that they need not wait for a slow listing."""
        if self._listed is not None:
            for label in labels:
                self._listed.setdefault(label, _Written(time.time(), 0))

    def runs(self) -> list[str]:
        """Every run: as of now, or where a listing is slow, of the last minute. This can hang."""
        if self._listing_took < _QUICK or time.monotonic() - self._listed_at > _STALE or self._listing.error():
            self._list()
        else:
            self._keep_listing(0)
        return list(self._listed or ())

    def newest(self) -> Brief | None:
        """For a command, which waits for the storage and hears its errors."""
        self._list()
        query = Query(limit=1)
        while (selected := self._select(query))[1].keys() - self._readings.keys():
            self._read_for(query, selected[1])
        return next(iter(selected[0]), None)

    def find(self, query: Query) -> Found:
        """Answers in under two seconds, whatever the storage does."""
        if self._listed is None:
            self._keep_listing(_FIRST_WAIT)
        else:
            self._keep_listing(_WAIT if self._listing_took < _WAIT else 0)
        runs, wanted = self._select(query)
        if wanted:
            self._reading.run(lambda: self._read_for(query, wanted), _WAIT)
            runs, wanted = self._select(query)
        readings = self._readings.copy()
        empty = sum(reading.brief is None for reading in readings.values())
        total = None if self._listed is None else max(len(self._listed) - empty, 0)
        unread = sum(label not in readings for label in wanted)
        return Found(runs[: query.limit], len(runs) > query.limit, total, unread, self._error(bool(wanted)))

    def _error(self, is_reading: bool) -> Problem | None:
        patience = _SILENT_BUCKET if self._logdir.remote else _SILENT
        if self._listing.has_hung(patience) or self._reading.has_hung(_SILENT):
            message = f"{self._logdir.location} does not answer"
            return Problem(Code.LOGDIR_UNAVAILABLE, message, "check its mount, or the network")
        error = self._listing.error() or (self._reading.error() if is_reading else None)
        return problem_of(error) if error else None

    def _keep_listing(self, wait: float) -> None:
        if time.monotonic() - self._listed_at > max(_REST, _REST_PER_SECOND * self._listing_took):
            self._listing.run(self._list, wait)

    def _list(self) -> None:
        began, listed = time.monotonic(), {}
        for prefix in catalog.find_prefixes(self._logdir):
            folder = join(prefix, PROFILE)
            try:
                for entry in self._logdir.folder_entries(folder) if self._logdir.holds(folder) else ():
                    listed[join(prefix, entry.name)] = _Written(entry.modified, hash(entry.stamp))
            except OutOfReach:
                if not prefix:
                    raise
        self._listed, self._listed_at, self._listing_took = listed, time.monotonic(), time.monotonic() - began
        for label in self._readings.copy().keys() - listed.copy().keys():
            self._readings.pop(label, None)

    def _select(self, query: Query) -> tuple[list[Brief], dict[str, _Written]]:
        """The page as far as it is known, with one run more, and the runs whose reading could change it."""
        listed, readings, now = (self._listed or {}).copy(), self._readings.copy(), time.time()
        known = (each.brief for label, each in readings.items() if each.brief and label in listed)
        runs = heapq.nlargest(query.limit + 1, filter(query.matches, known), key=lambda run: (run.time, run.run))
        oldest = _seconds(runs[-1].time) - 1 if len(runs) > query.limit else -math.inf  # A bucket rounds its times.
        wanted = {}
        for label, written in listed.items():
            reading = readings.get(label)
            is_fresh = reading and reading.stamp == written.stamp and reading.again_at > now
            if written.at >= oldest and not is_fresh:
                wanted[label] = written
        return runs, wanted

    def _read_for(self, query: Query, wanted: dict[str, _Written]) -> None:
        deadline, count = time.monotonic() + _READING, query.limit + 1
        with futures.ThreadPoolExecutor(8, "describe") as pool:
            read_all = pool.map if self._logdir.remote else map  # Threads would only slow a disk's reading.
            while wanted and time.monotonic() < deadline:
                labels = iter(self._likeliest(wanted, count))
                while time.monotonic() < deadline and (batch := list(itertools.islice(labels, _BATCH))):
                    found = read_all(self._read, batch, [wanted[label] for label in batch])
                    self._readings.update(list(zip(batch, found, strict=True)))
                wanted, count = self._select(query)[1], 4 * count

    @staticmethod
    def _likeliest(wanted: dict[str, _Written], count: int) -> list[str]:
        """A mirror writes old runs as late as new ones, but a run's default name also tells its time."""
        by_name = heapq.nlargest(count, (label for label in wanted if label[0].isdigit()))
        by_time = heapq.nlargest(count, wanted, key=wanted.__getitem__)
        return list(filter(None, dict.fromkeys(itertools.chain(*itertools.zip_longest(by_time, by_name)))))

    def _read(self, label: str, listed: _Written) -> _Reading:
        (written, stamp), brief = listed, None
        with suppress(OutOfReach):
            folder = RunFolder(self._logdir, Run.of(label))
            written = max([written, *(entry.modified for entry in folder.files.values())])
            info = catalog.describe(folder)
            brief = Brief.of(info) if info.hosts else None
        now = time.time()
        return _Reading(stamp, brief, now + _READING if abs(now - written) < _SETTLED else math.inf)


def _seconds(stamp: str) -> float:
    """A receipt's time. One that cannot be read rules out no other run."""
    try:
        return datetime.fromisoformat(stamp.replace("Z", "+00:00")).timestamp()
    except ValueError:
        return -math.inf
