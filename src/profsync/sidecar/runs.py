"""The runs that the API shows: those in the logdir, and captures that still wait in the spool."""

from __future__ import annotations

import dataclasses
import html
import json
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from profsync.capturing.record import Recording
from profsync.child import ChildRunner, time_for
from profsync.errors import Code, ProfsyncError
from profsync.limits import KIB
from profsync.logdir import catalog, receipts
from profsync.logdir.catalog import FileInfo, HostInfo, RunInfo
from profsync.logdir.layout import JSON_TRACES, PROFILE, RECEIPT, XPLANE, Run, is_profile_file, join
from profsync.logdir.publish import RunFolder
from profsync.sidecar.jobs import Jobs
from profsync.store.base import Entry, Store
from profsync.store.folder import FolderStore, entry_of


@dataclass(frozen=True)
class RunPage:
    """Pass `next` as `after` to get the following page."""

    runs: list[RunInfo]
    next: str | None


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


def not_found(what: str) -> ProfsyncError:
    return ProfsyncError(Code.NOT_FOUND, f"there is no such {what}", "see what there is under /v1/runs")


def checked_run(prefix: str, name: str) -> Run:
    """Names on disk are anyone's, so any are allowed that cannot lead out of the logdir."""
    folders = prefix.split("/") if prefix else []
    if any(folder.startswith(".") for folder in folders) or "/" in name or len(prefix) > 1024:
        raise not_found("run")
    if any(part in ("", ".", "..") or "\0" in part or len(part.encode()) > 255 for part in (*folders, name)):
        raise not_found("run")
    return Run(prefix, name)


class Runs:
    """Methods that take a Run touch the logdir, and can hang."""

    def __init__(self, logdir: Store, jobs: Jobs, child: ChildRunner, max_json_bytes: int) -> None:
        self._logdir = logdir
        self._jobs = jobs
        self._child = child
        self._max_json_bytes = max_json_bytes

    def page(self, prefix: str | None, after: str | None, limit: int) -> RunPage:
        """In falling order of name, which for default names is newest first."""
        if prefix and not self._is_inside(checked_run(prefix, "any")):
            return RunPage([], None)
        found = catalog.find_runs(self._logdir, prefix or "", nested=prefix is None)
        runs = sorted((run for run in found if not after or run.label < after), key=lambda r: r.label, reverse=True)
        following = runs[limit - 1].label if len(runs) > limit else None
        return RunPage(catalog.read_runs(self._logdir, list(filter(self._is_inside, runs[:limit]))).runs, following)

    def describe(self, run: Run) -> RunInfo:
        if recording := self._spooled(run):
            return _describe_spooled(recording)
        info = catalog.describe(self._open(run))
        if not info.hosts:
            raise not_found("run")
        return info

    def download(self, run: Run, name: str) -> Download:
        recording = self._spooled(run)
        if recording and name == recording.folder.intent.host + RECEIPT:
            return Download.of(receipts.encode(recording.folder.intent.about))
        if recording and (entry := _spooled_files(recording).get(name)):
            return Download(entry.size, partial(FolderStore("/").chunks, entry))
        entry = self._open(run).files.get(name) if is_profile_file(name) else None
        if entry is None:
            raise not_found("file")
        return Download(entry.size, partial(self._logdir.chunks, entry))

    def report(self, run: Run, *, as_html: bool) -> str:
        """Return the report as JSON or as a page."""
        with tempfile.TemporaryDirectory(prefix=".profsync-") as scratch:
            page = Path(scratch, "report.html") if as_html else None
            source = self._local_copy(run, Path(scratch, run.name))
            size = sum(file.stat().st_size for file in (source.iterdir() if source.is_dir() else [source]))
            report = self._child.call(
                "profsync.analysis.report:report",
                source,
                timeout=time_for(size),
                html=page,
                max_json_bytes=self._max_json_bytes,
            )
            text = page.read_text("utf-8") if page else json.dumps(report, default=dataclasses.asdict)
        # The reader knows the run's place in the logdir, and not the copy's.
        place = join(self._logdir.location, run.prefix, PROFILE)
        return text.replace(scratch, html.escape(place) if as_html else json.dumps(place)[1:-1])

    def is_spooled(self, run: Run) -> bool:
        return self._spooled(run) is not None

    def _spooled(self, run: Run) -> Recording | None:
        jobs = (job for job in self._jobs.recent() if run == Run("", job.run) and job.result().state == "spooled")
        return next((job.recording for job in jobs), None)

    def _open(self, run: Run) -> RunFolder:
        if not self._is_inside(run):
            raise not_found("run")
        return RunFolder(self._logdir, run)

    def _is_inside(self, run: Run) -> bool:
        return self._logdir.holds(run.folder)

    def _local_copy(self, run: Run, scratch: Path) -> Path:
        """A folder with one trace for each host. For a folder logdir it holds links, made from the checked listing."""
        if recording := self._spooled(run):
            return recording.trace
        folder = self._open(run)
        scratch.mkdir()
        for host in catalog.describe(folder).hosts:
            present = {file.name.removeprefix(host.host) for file in host.files}
            if suffix := next((suffix for suffix in (XPLANE, *JSON_TRACES) if suffix in present), None):
                path = self._logdir.fetch(folder.files[host.host + suffix], lambda: scratch)
                if path.parent != scratch:
                    (scratch / path.name).symlink_to(path)
        if not any(scratch.iterdir()):
            raise not_found("run with a trace")
        return scratch


def _spooled_files(recording: Recording) -> dict[str, Entry]:
    """They may lie outside the spool, so their keys start from the root."""
    paths = recording.folder.files().values()
    return {path.name: entry_of(str(path.absolute())[1:], path.stat()) for path in paths}


def _describe_spooled(recording: Recording) -> RunInfo:
    intent = recording.folder.intent
    files = tuple(FileInfo(name, entry.size, None, False) for name, entry in _spooled_files(recording).items())
    return RunInfo(
        run=intent.run,
        prefix="",
        name=intent.run,
        time=intent.about.time,
        events=None,
        size=sum(file.size for file in files),
        labels=intent.about.labels,
        hosts=(HostInfo(intent.host, None, files),),
        warnings=("this run is still in the sidecar's spool, and not yet in the logdir",),
    )
