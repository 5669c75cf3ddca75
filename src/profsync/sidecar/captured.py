"""The sidecar's own captures, as the runs page sees them."""

from __future__ import annotations

from profsync.capturing.recording import Recording
from profsync.logdir import receipts
from profsync.logdir.catalog import FileInfo, HostInfo, RunInfo
from profsync.logdir.layout import RECEIPT, Run, host_names
from profsync.sidecar.jobs import Jobs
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

    def spooled(self) -> dict[Run, dict[str, Recording]]:
        """Each run's recordings, by host. A second one in a run is named as the logdir will name it."""
        runs: dict[Run, dict[str, Recording]] = {}
        for job in reversed(self._jobs.recent()):
            if job.result().state == "spooled" and (recording := job.recording):
                hosts = runs.setdefault(Run("", job.run), {})
                hosts[next(name for name in host_names(recording.folder.intent.host) if name not in hosts)] = recording
        return runs

    def open(self, run: Run) -> OpenRun | None:
        if not (recordings := self.spooled().get(run)):
            return None
        files = {host: _files_of(recording, host) for host, recording in recordings.items()}
        hosts = tuple(
            HostInfo(host, None, tuple(FileInfo(name, entry.size, None, False) for name, entry in own.items()))
            for host, own in files.items()
        )
        abouts = [recording.folder.intent.about for recording in recordings.values()]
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
        for host, recording in self.spooled().get(run, {}).items():
            if name == host + RECEIPT:
                return receipts.encode(recording.folder.intent.about)
        return None


def _files_of(recording: Recording, host: str) -> dict[str, Entry]:
    """They may lie outside the spool, so their keys start from the root."""
    files = recording.folder.files()
    return {host + suffix: entry_of(str(path.absolute())[1:], path.stat()) for suffix, path in files.items()}
