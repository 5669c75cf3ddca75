"""The temporary copy that `view` shows of a source that TensorBoard cannot read as it lies."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from profsync.errors import Code, LogdirError
from profsync.limits import MIB
from profsync.logdir import layout
from profsync.results import SyncResult
from profsync.shipping.sync import sync
from profsync.spool.ranks import hosts_in_logdir
from profsync.spool.scan import FoundHost
from profsync.store.base import Entry, OutOfReach, Store

# A bad trace would cost its run every tool in TensorBoard. Under this name, only the profsync tab reads it.
_UNREAD = ".source.unread"
_BAD_FILE = {Code.TRUNCATED, Code.DAMAGED, Code.NOT_A_TRACE}


class ViewCopy:
    """Unlike a mirror that `sync` keeps, it loses what its source loses, and holds the traces that cannot be read."""

    def __init__(self, source: Store, folder: Path, max_json_bytes: int) -> None:
        self._source = source
        self._folder = folder
        self._max_json_bytes = max_json_bytes
        self._hosts: dict[tuple[str, str], FoundHost] | None = None

    def update(self) -> SyncResult | None:
        """Return None if the source has not changed."""
        hosts = {(host.folder, host.name): host for host in hosts_in_logdir(self._source, _raise_unless_denied)}
        if hosts == self._hosts:
            return None
        for key, before in (self._hosts or {}).items():
            if key not in hosts:
                self._remove(before)
            elif hosts[key] != before:
                self._unread_path(before).unlink(missing_ok=True)
        result = sync(self._source.location, self._folder, max_json_bytes=self._max_json_bytes)
        bad = {failed.path for failed in result.failed if failed.error.code in _BAD_FILE}
        for host in hosts.values():
            for entry in host.files.values():
                if layout.host_and_rank(entry.name) and layout.join(self._source.location, entry.key) in bad:
                    self._keep_unread(host, entry)
        self._hosts = hosts
        return result

    def _unread_path(self, host: FoundHost) -> Path:
        return self._folder / host.run.folder / (host.host + _UNREAD)

    def _keep_unread(self, host: FoundHost, trace: Entry) -> None:
        path = self._unread_path(host)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                file.writelines(self._source.chunks(trace, MIB))
            os.utime(path, (trace.modified, trace.modified))  # With no receipt, this is the run's time.

    def _remove(self, host: FoundHost) -> None:
        run = self._folder / host.run.folder
        if not run.is_dir():
            return
        names = os.listdir(run)
        hosts = layout.split_hosts(list(filter(layout.is_profile_file, names)))
        stale = [name for name in names if layout.is_stale_after(name, host.host)]
        for name in (*hosts.pop(host.host, {}).values(), *stale):
            (run / name).unlink(missing_ok=True)
        if not hosts:
            shutil.rmtree(run)


def _raise_unless_denied(folder: str, error: LogdirError) -> None:
    """A folder that could not be listed just now must not be taken for deleted."""
    if not isinstance(error, OutOfReach):
        raise error
