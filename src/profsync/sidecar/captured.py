"""The sidecar's own captures, as the runs page sees them."""

from __future__ import annotations

from profsync.capturing.recording import Recording
from profsync.logdir import receipts
from profsync.logdir.catalog import FileInfo, HostInfo, RunInfo
from profsync.logdir.layout import RECEIPT, Run
from profsync.sidecar.jobs import Jobs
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

    def spooled(self) -> dict[Run, Recording]:
        waiting = (job for job in reversed(self._jobs.recent()) if job.result().state == "spooled")
        return {Run("", job.run): recording for job in waiting if (recording := job.recording)}

    def open(self, run: Run) -> OpenRun | None:
        if not (recording := self.spooled().get(run)):
            return None
        intent = recording.folder.intent
        # They may lie outside the spool, so their keys start from the root.
        files = {p.name: entry_of(str(p.absolute())[1:], p.stat()) for p in recording.folder.files().values()}
        described = tuple(FileInfo(name, entry.size, None, False) for name, entry in files.items())
        info = RunInfo(
            run=intent.run,
            prefix="",
            name=intent.run,
            time=intent.about.time,
            events=None,
            size=sum(file.size for file in described),
            labels=intent.about.labels,
            hosts=(HostInfo(intent.host, None, described),),
            warnings=("this run is still in the sidecar's spool, and not yet in the logdir",),
        )
        return OpenRun(info, FolderStore("/"), files)

    def receipt(self, run: Run, name: str) -> bytes | None:
        recording = self.spooled().get(run)
        if recording and name == recording.folder.intent.host + RECEIPT:
            return receipts.encode(recording.folder.intent.about)
        return None
