"""Reports for the page: made in a child, kept for the next reader, and made ahead for the rows that are in view."""

from __future__ import annotations

import dataclasses
import html
import json
import tempfile
import threading
import time
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from profsync.analysis.results import Report, Unit
from profsync.child import ChildRunner, time_for
from profsync.errors import Code, Problem, ProfsyncError, problem_of
from profsync.limits import MIB
from profsync.logdir.catalog import RunInfo, best_traces
from profsync.logdir.layout import Run
from profsync.store.base import Entry, Store
from profsync.threads import in_background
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
        self._ahead: Future[None] | None = None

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
            if self._wanted and (self._ahead is None or self._ahead.done()):
                self._ahead = in_background("summaries", lambda: self._summarise(open_run))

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
        with tempfile.TemporaryDirectory(prefix=".profsync-") as scratch:
            try:
                report, page = self._analyse(runs, Path(scratch), cancelled)
            except (ProfsyncError, OSError) as error:
                # The reader knows the run's place in the logdir, and not the copy's.
                problem = problem_of(error)
                problem = Problem(problem.code, *self._placed(scratch, problem.message, problem.fix))
                if problem.code not in _PASSING:
                    self._keep(key, Summary(error=problem), None)
                raise ProfsyncError(problem.code, problem.message, problem.fix) from error
        text = json.dumps(report, default=dataclasses.asdict).replace(scratch, json.dumps(self._location)[1:-1])
        page = page.replace(scratch, html.escape(self._location))
        packed = zlib.compress(text.encode()), zlib.compress(page.encode())
        summary = Summary.of(report)
        if fault := summary.error:
            fault = Problem(fault.code, *self._placed(scratch, fault.message, fault.fix))
        self._keep(key, dataclasses.replace(summary, error=fault), packed)
        return packed

    def _placed(self, scratch: str, *texts: str) -> list[str]:
        return [text.replace(scratch, self._location) for text in texts]

    def _analyse(self, runs: tuple[OpenRun, ...], scratch: Path, cancelled: Callable[[], bool]) -> tuple[Report, str]:
        source, *base = folders = [_local_copy(run, scratch) for run in runs]
        page = scratch / ".report.html"
        report = self._child.call(
            "profsync.analysis.report:report",
            source,
            timeout=time_for(sum(file.stat().st_size for folder in folders for file in folder.iterdir())),
            cancelled=cancelled,
            against=base[0] if base else None,
            html=page,
            max_json_bytes=self._max_json_bytes,
        )
        return dataclasses.replace(report, html=None), page.read_text("utf-8")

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


def _local_copy(run: OpenRun, scratch: Path) -> Path:
    """A folder with each host's trace, placed as in a logdir. Local files are linked, from the checked listing."""
    folder = scratch / Run.of(run.info.run).folder
    if not folder.exists():  # It does if a run is compared with itself.
        folder.mkdir(parents=True)
        for name in best_traces(run.info):
            path = run.store.fetch(run.files[name], lambda: folder)
            if path.parent != folder:
                (folder / name).symlink_to(path)
    if not any(folder.iterdir()):
        fix = "capture again, or learn why with: profsync doctor"
        raise ProfsyncError(Code.NOT_FOUND, f"the run {run.info.run} has no trace", fix)
    return folder
