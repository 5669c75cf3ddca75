"""Finding the hosts in a source, and the run that each belongs in."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from profsync.errors import LogdirError
from profsync.logdir import layout
from profsync.logdir.layout import PROFILE, PYTORCH, RECEIPT, STATE, Run, join
from profsync.logdir.location import INNER_PATH
from profsync.store.base import Entry, Store

INTENT = "intent.json"

_JOB_FOLDER = re.compile(rf"(^|/){re.escape(STATE)}/[^/]+")


@dataclass(frozen=True)
class Bundle:
    """One host's files in one folder of a source, by suffix. `name` is the host as the source spells it."""

    folder: str
    name: str
    run: Run
    files: dict[str, Entry]
    receipt: Entry | None = None

    @property
    def host(self) -> str:
        return layout.host_name(self.name)


class Source:
    """A spool, a logdir, a `plugins/profile` folder or one run."""

    def __init__(self, store: Store) -> None:
        self.store = store
        real = store.resolved()
        tail = INNER_PATH.search(real)
        self.tail = tail[1] if tail else ""
        self.origin = real if store.remote else f"{os.uname().nodename}:{real}"
        self._real = real
        self.leaves_jobs = False  # The sidecar finishes dead processes' captures itself, labels and all.
        # A logdir inside the source must not be scanned, or each pass would ship the last one's output.
        self.logdir_paths: set[str] = set()
        self.logdir_identity: Hashable | None = None

    def scan(
        self, on_error: Callable[[str, LogdirError], None], folder: str = ""
    ) -> Iterator[tuple[str, list[Bundle]]]:
        """Yield each folder at or below this one that has files, with its bundles."""
        if not self._is_excluded(folder):
            for key, files in self.store.walk(folder, skip=self._skips, on_error=on_error):
                yield key, self.bundles(key, files)

    def rescan(self, folder: str) -> list[Bundle]:
        """Look at one folder alone."""
        return [] if self._is_excluded(folder) else self.bundles(folder, self.store.list(folder).files)

    def bundles(self, folder: str, files: dict[str, Entry]) -> list[Bundle]:
        path = _JOB_FOLDER.sub("", join(self.tail, folder)).strip("/")
        run = layout.run_in(path)
        bundles = []
        for name, names in layout.split_hosts(list(filter(layout.is_profile_file, files))).items():
            entries = {layout.showable(suffix): files[file] for suffix, file in names.items()}
            receipt = entries.pop(RECEIPT, None)
            if entries and run and run.name:
                target = run
            elif any(layout.known_suffix(entry.name) for entry in entries.values()):
                target = self._loose_run(path, run, name, is_pytorch=not entries.keys().isdisjoint(PYTORCH))
            else:
                continue
            target = Run(layout.showable(target.prefix), layout.showable(target.name).lstrip(".") or "run")
            bundles.append(Bundle(folder, name, target, entries, receipt))
        return bundles

    def is_logdir(self, folder: str) -> bool:
        if not self.logdir_paths.isdisjoint((join(self.store.location, folder), join(self._real, folder))):
            return True
        if self.logdir_identity is None or f"{PROFILE}/" in folder:
            return False
        return self.store.identity(folder) == self.logdir_identity

    def _loose_run(self, path: str, run: Run | None, host: str, *, is_pytorch: bool) -> Run:
        """Name the run of a trace that lies outside any: after its folder, or where that says nothing, itself."""
        if run:
            return Run(run.prefix, layout.host_name(host))
        if path:
            prefix, _, name = path.rpartition("/")
            return Run(prefix, name)
        return Run("", layout.host_name(host) if is_pytorch else self._real.rpartition("/")[2])

    def _is_excluded(self, folder: str) -> bool:
        return any(map(self._skips, itertools.accumulate(filter(None, folder.split("/")), join)))

    def _skips(self, folder: str) -> bool:
        parent, _, name = folder.rpartition("/")
        if (name.startswith(".") and name != STATE) or name == "lost+found":
            return True
        if not self.store.remote and parent.rpartition("/")[2] == STATE:
            return self._is_held(join(folder, INTENT))
        return self.is_logdir(folder)

    def _is_held(self, intent: str) -> bool:
        """A capture's own process publishes it, and holds a lock on its intent for as long as it lives."""
        try:
            data = self.store.read(intent)
            if data is None:
                return False
            return self.leaves_jobs or self.store.is_locked(intent) or json.loads(data)["keep"] is not True
        except (LogdirError, ValueError, LookupError, TypeError):
            return True
