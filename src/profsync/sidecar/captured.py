"""The sidecar's own captures, as the runs page sees them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from profsync.logdir import receipts
from profsync.logdir.catalog import FileInfo, HostInfo, RunInfo
from profsync.logdir.layout import RECEIPT, Run, host_names
from profsync.sidecar.jobs import Jobs
from profsync.spool.captures import CaptureFolder
from profsync.store.base import Entry
from profsync.store.folder import FolderStore, entry_of
from profsync.web.reports import OpenRun
from profsync.web.runs import Captures

_LATEST = 5  # Earlier ones are in a listing by now.


class OwnCaptures(Captures):
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs

    def is_running(self) -> bool:
        return self._jobs.running() is not None

    def published(self) -> list[Run]:
        return [Run("", job.run) for job in self._jobs.recent()[:_LATEST] if job.result().state == "succeeded"]

    def spooled(self) -> dict[Run, list[CaptureFolder]]:
        runs: dict[Run, list[CaptureFolder]] = {}
        for job in reversed(self._jobs.recent()):
            if job.result().state == "spooled" and (recording := job.recording):
                runs.setdefault(Run("", job.run), []).append(recording.folder)
        return runs

    def open(self, run: Run) -> OpenRun | None:
        if not (waiting := self._hosts_of(run)):
            return None
        files = {name: _entries(name, folder.files(host)) for name, (folder, host) in waiting.items()}
        hosts = tuple(
            HostInfo(host, None, tuple(FileInfo(name, entry.size, None, False) for name, entry in own.items()))
            for host, own in files.items()
        )
        abouts = [folder.intent.about for folder, _ in waiting.values()]
        info = RunInfo(
            run=run.label,
            prefix="",
            name=run.name,
            time=abouts[-1].time,
            events=None,
            size=sum(file.size for host in hosts for file in host.files),
            labels={key: value for about in abouts for key, value in about.labels.items()},
            hosts=hosts,
            warnings=("this run is still in the sidecar's spool, and not yet in the logdir",),
        )
        return OpenRun(info, FolderStore("/"), {name: entry for own in files.values() for name, entry in own.items()})

    def receipt(self, run: Run, name: str) -> bytes | None:
        for listed, (folder, host) in self._hosts_of(run).items():
            if name == listed + RECEIPT:
                return receipts.encode(folder.about(host))
        return None

    def _hosts_of(self, run: Run) -> dict[str, tuple[CaptureFolder, str]]:
        """Each waiting host's folder and its name there, by the name that the logdir will give it, such as `p__2`."""
        waiting: dict[str, tuple[CaptureFolder, str]] = {}
        for folder in self.spooled().get(run, ()):
            for host in folder.hosts():
                waiting[next(name for name in host_names(host) if name not in waiting)] = folder, host
        return waiting


def _entries(host: str, files: Mapping[str, Path]) -> dict[str, Entry]:
    """They may lie outside the spool, so their keys start from the root."""
    return {host + suffix: entry_of(str(path.absolute())[1:], path.stat()) for suffix, path in files.items()}
