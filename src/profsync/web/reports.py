"""Reports for the page: made in a child, kept for the next reader, and made ahead for the rows that are in view."""

from __future__ import annotations

import dataclasses
import threading
import time
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from profsync.analysis.results import Report, Unit
from profsync.child import ChildRunner, time_for
from profsync.errors import Code, Problem, ProfsyncError, problem_of
from profsync.limits import MIB
from profsync.logdir.catalog import RunInfo
from profsync.logdir.copies import Copies
from profsync.logdir.layout import Run, best_traces, join
from profsync.store.base import Entry, Store
from profsync.threads import OneAtATime
from profsync.web.answers import ascii_json
from profsync.web.index import Brief

AHEAD_BYTES = 64 * MIB  # A bigger run is analysed only when someone opens its report.
_AHEAD_SECONDS = 10.0  # Work ahead ends this long after a page last asked.
_KEPT_BYTES = 4 * MIB  # Of packed reports, which is several hundred.
_KEPT_SUMMARIES = 5000
_PASSING = {Code.BUSY, Code.CANCELLED, Code.DRAINING, Code.LOGDIR_UNAVAILABLE}


@dataclass(frozen=True)
class OpenRun:
    """A run and where its files are."""

    info: RunInfo
    store: Store
    files: Mapping[str, Entry]


@dataclass(frozen=True)
class Summary:
    """A report in brief. The figures are those of the host that the report puts first."""

    verdict: str | None = None
    unit: Unit | None = None
    p50_ms: float | None = None
    p99_ms: float | None = None
    error: Problem | None = None

    @classmethod
    def of(cls, report: Report) -> Summary:
        host = report.hosts[0]
        return cls(report.verdict, host.unit, host.latency.p50_ms, host.latency.p99_ms, report.error)


class Reports:
    """`is_busy` says when work ahead must give way. Owns the `summaries` thread, which ends when nothing is wanted."""

    def __init__(self, location: str, child: ChildRunner, max_json_bytes: int, is_busy: Callable[[], bool]) -> None:
        self._location = location
        self._child = child
        self._max_json_bytes = max_json_bytes
        self._is_busy = is_busy
        self._lock = threading.Lock()
        self._packed: OrderedDict[tuple[int, ...], tuple[bytes, bytes]] = OrderedDict()
        self._summaries: OrderedDict[int, Summary] = OrderedDict()
        self._readers = 0
        self._wanted: list[Brief] = []
        self._wanted_until = 0.0
        self._ahead = OneAtATime[None]("summaries")

    def text(self, *runs: OpenRun, as_html: bool) -> bytes:
        """The report of the first run, against the second if there is one."""
        key = tuple(Brief.of(run.info).version for run in runs)
        with self._lock:
            packed = self._packed.get(key)
            self._readers += 1
        try:
            return zlib.decompress((packed or self._make(runs, lambda: False))[as_html])
        finally:
            with self._lock:
                self._readers -= 1

    def summary(self, run: Brief) -> Summary | None:
        return self._summaries.get(run.version)

    def work_ahead(self, runs: Iterable[Brief], open_run: Callable[[Run], OpenRun]) -> None:
        with self._lock:
            self._wanted = [run for run in runs if run.size <= AHEAD_BYTES and not self.summary(run)]
            self._wanted_until = time.monotonic() + _AHEAD_SECONDS
            if self._wanted:
                self._ahead.run(lambda: self._summarise(open_run))

    def _summarise(self, open_run: Callable[[Run], OpenRun]) -> None:
        while time.monotonic() < self._wanted_until and not self._readers and not self._is_busy():
            with self._lock:
                if not self._wanted:
                    return
                run = self._wanted.pop(0)
            if not self.summary(run):
                with suppress(ProfsyncError, OSError):  # A lasting fault has become the run's summary.
                    self._make((open_run(Run.of(run.run)),), self._is_busy)

    def _make(self, runs: tuple[OpenRun, ...], cancelled: Callable[[], bool]) -> tuple[bytes, bytes]:
        key = tuple(Brief.of(run.info).version for run in runs)
        try:
            report, page = self._analyse(runs, cancelled)
        except (ProfsyncError, OSError) as error:
            if (problem := problem_of(error)).code not in _PASSING:
                self._keep(key, Summary(error=problem), None)
            raise
        packed = zlib.compress(ascii_json(report)), zlib.compress(page)
        self._keep(key, Summary.of(report), packed)
        return packed

    def _analyse(self, runs: tuple[OpenRun, ...], cancelled: Callable[[], bool]) -> tuple[Report, bytes]:
        for run in runs:
            if not best_traces(run.files):
                fix = "capture again, or learn why with: profsync doctor"
                raise ProfsyncError(Code.NOT_FOUND, f"the run {run.info.run} has no trace", fix)
        with Copies() as copies:
            folders = [
                copies.add(run.store, run.files, join(self._location, Run.of(run.info.run).folder)) for run in runs
            ]
            page = folders[0].with_name("report.html")
            report = self._child.call(
                "profsync.analysis.report:report_of_copies",
                folders[0],
                folders[1] if folders[1:] else None,
                copies,
                timeout=time_for(sum(run.info.size for run in runs)),
                cancelled=cancelled,
                html=page,
                max_json_bytes=self._max_json_bytes,
            )
            return dataclasses.replace(report, html=None), page.read_bytes()

    def _keep(self, key: tuple[int, ...], summary: Summary, packed: tuple[bytes, bytes] | None) -> None:
        with self._lock:
            if len(key) == 1:
                self._summaries[key[0]] = summary
            if packed:
                self._packed[key] = packed
            while len(self._summaries) > _KEPT_SUMMARIES:
                self._summaries.popitem(last=False)
            while sum(len(text) + len(page) for text, page in self._packed.values()) > _KEPT_BYTES:
                self._packed.popitem(last=False)
