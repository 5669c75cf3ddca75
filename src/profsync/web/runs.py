"""What the routes about runs answer, wherever they are served."""

from __future__ import annotations

import heapq
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from profsync.child import ChildRunner
from profsync.errors import Code, Problem, ProfsyncError
from profsync.limits import KIB
from profsync.logdir import catalog
from profsync.logdir.catalog import RunInfo
from profsync.logdir.layout import Run, is_profile_file
from profsync.logdir.publish import RunFolder
from profsync.store.base import Store
from profsync.web.index import Brief, Query, RunIndex
from profsync.web.reports import AHEAD_BYTES, OpenRun, Reports, Summary

MOST_ROWS = 500


@dataclass(frozen=True)
class RunPage:
    """Pass `next` as `after` to get the following page."""

    runs: list[RunInfo]
    next: str | None


@dataclass(frozen=True)
class RunDetails(RunInfo):
    """A run is `spooled` while it waits in a sidecar for the logdir."""

    spooled: bool = False


@dataclass(frozen=True)
class Row:
    """`trace_host` is the first host that the trace viewer can show. While `pending`, a `summary` is on its way."""

    run: str
    time: str
    labels: dict[str, str]
    hosts: int
    trace_host: str | None
    size: int
    spooled: bool
    pending: bool
    summary: Summary | None


@dataclass(frozen=True)
class Overview:
    """The newest runs that match. While `unread` is above 0, or `total` is null, ask again for a fuller answer."""

    logdir: str
    runs: list[Row]
    more: bool
    total: int | None
    unread: int
    error: Problem | None


@dataclass(frozen=True)
class Download:
    size: int
    chunks: Callable[[int], Iterator[bytes]]  # Takes their greatest size.

    @classmethod
    def of(cls, data: bytes) -> Download:
        """A big answer waits for its client on the disk."""
        file = tempfile.SpooledTemporaryFile(32 * KIB)  # noqa: SIM115
        file.write(data)
        file.seek(0)
        return cls(len(data), lambda size: iter(partial(file.read, size), b""))


class Captures:
    """What the server of the page knows beyond the logdir. Only a sidecar knows anything."""

    def is_running(self) -> bool:
        return False

    def published(self) -> Iterable[Run]:
        """The latest runs that it wrote."""
        return ()

    def spooled(self) -> Iterable[Run]:
        """The runs that wait for the logdir. This touches no storage."""
        return ()

    def open(self, run: Run) -> OpenRun | None:
        """A run that waits."""
        return None

    def receipt(self, run: Run, name: str) -> bytes | None:
        """The receipt of this name that a waiting run will have."""
        return None


def not_found(what: str) -> ProfsyncError:
    return ProfsyncError(Code.NOT_FOUND, f"there is no such {what}", "see the list of runs; it may have been pruned")


def checked_run(prefix: str, name: str) -> Run:
    """Names on disk are anyone's, so any are allowed that cannot lead out of the logdir."""
    folders = prefix.split("/") if prefix else []
    if any(folder.startswith(".") for folder in folders) or "/" in name or len(prefix) > 1024:
        raise not_found("run")
    if any(part in ("", ".", "..") or "\0" in part or len(part.encode()) > 255 for part in (*folders, name)):
        raise not_found("run")
    return Run(prefix, name)


def checked_label(label: str) -> Run:
    prefix, _, name = label.rpartition("/")
    return checked_run(prefix, name)


class Runs:
    """Methods that take a Run touch the logdir, and can hang. So does `page`."""

    def __init__(self, logdir: Store, child: ChildRunner, max_json_bytes: int, captures: Captures) -> None:
        self._logdir = logdir
        self._captures = captures
        self._index = RunIndex(logdir)
        self._reports = Reports(logdir.location, child, max_json_bytes, captures.is_running)

    def overview(self, query: Query) -> Overview:
        """Newest first, after those that wait for the logdir. Starts to analyse those with no summary."""
        self._index.expect(run.label for run in self._captures.published())
        found, waiting = self._index.find(query), {}
        for run in self._captures.spooled():
            with suppress(OSError):  # It has just been shipped.
                if opened := self._captures.open(run):
                    waiting[run.label] = Brief.of(opened.info)
        briefs = [*filter(query.matches, waiting.values()), *(run for run in found.runs if run.run not in waiting)]
        self._reports.work_ahead(briefs, self._open)
        rows = [self._row(brief, brief.run in waiting) for brief in briefs]
        return Overview(self._logdir.location, rows, found.more, found.total, found.unread, found.error)

    def page(self, prefix: str | None, after: str | None, limit: int) -> RunPage:
        """In falling order of name, which for default names is newest first."""
        labels: Iterable[str] = ()
        if prefix is None:
            self._index.expect(run.label for run in self._captures.published())
            labels = self._index.runs()
        elif not prefix or self._is_inside(checked_run(prefix, "any")):
            labels = (run.label for run in catalog.find_runs(self._logdir, prefix, nested=False))
        first = heapq.nlargest(limit + 1, (label for label in labels if not after or label < after))
        runs = list(filter(self._is_inside, map(Run.of, first[:limit])))
        return RunPage(catalog.read_runs(self._logdir, runs).runs, first[limit - 1] if len(first) > limit else None)

    def describe(self, run: Run) -> RunDetails:
        return RunDetails(**vars(self._open(run).info), spooled=self.is_spooled(run))

    def download(self, run: Run, name: str) -> Download:
        if receipt := self._captures.receipt(run, name):
            return Download.of(receipt)
        waiting = self._captures.open(run)
        holder = waiting if waiting and name in waiting.files else self._folder(run)
        if not (is_profile_file(name) and name in holder.files):
            raise not_found("file")
        return Download(holder.files[name].size, partial(holder.store.chunks, holder.files[name]))

    def report(self, run: Run, base: Run | None, *, as_html: bool) -> bytes:
        """Return the report as JSON or as a page."""
        return self._reports.text(*(self._open(each) for each in (run, base) if each), as_html=as_html)

    def is_spooled(self, run: Run) -> bool:
        return run in self._captures.spooled()

    def _row(self, run: Brief, spooled: bool) -> Row:
        summary = self._reports.summary(run)
        pending = summary is None and run.size <= AHEAD_BYTES
        trace_host = None if spooled else run.trace_host
        return Row(run.run, run.time, run.labels, len(run.hosts), trace_host, run.size, spooled, pending, summary)

    def _open(self, run: Run) -> OpenRun:
        if waiting := self._captures.open(run):
            return waiting
        folder = self._folder(run)
        info = catalog.describe(folder)
        if not info.hosts:
            raise not_found("run")
        return OpenRun(info, self._logdir, folder.files)

    def _folder(self, run: Run) -> RunFolder:
        if not self._is_inside(run):
            raise not_found("run")
        return RunFolder(self._logdir, run)

    def _is_inside(self, run: Run) -> bool:
        return self._logdir.holds(run.folder)
