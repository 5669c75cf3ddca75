"""Keeping a spool within its cap, since a full disk gets the serving pod evicted."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

from profsync.errors import Code, LogdirError, Problem
from profsync.limits import MIB
from profsync.logdir import layout
from profsync.spool.scan import Source
from profsync.store.base import Entry
from profsync.units import format_size

_NEARLY_FULL = 0.9
_AFTER_DROPPING = 0.8
_SET_ASIDE_BYTES = 256 * MIB
_SET_ASIDE_FILES = 1000


@dataclass
class Drops:
    """The files that were removed, each with the reason, and what stood in the way of removing others."""

    files: dict[Entry, str] = field(default_factory=dict)
    obstacle: Problem | None = None


class SpoolCap:
    """Only profile files that profsync can remove count as `used`.

    If others did, such as checkpoints or another user's files, they would stop captures for good once they filled it.
    """

    def __init__(self, source: Source, limit: int | None) -> None:
        self.limit = limit
        self.used = 0
        self._source = source
        self._stuck: dict[Entry, Problem] = {}

    @property
    def is_nearly_full(self) -> bool:
        return bool(self.limit and self.used >= self.limit * _NEARLY_FULL)

    def enforce(self, bad: Iterable[Entry], shipped: Callable[[], Collection[Entry]]) -> Drops:
        """Drop the oldest bad files if there are many. Past the cap, drop what the logdir has, and then the oldest."""
        drops, total = Drops(), 0
        for count, entry in enumerate(sorted(bad, key=lambda entry: -entry.modified)):
            total += entry.size
            if count >= _SET_ASIDE_FILES or (count and total > _SET_ASIDE_BYTES):  # The newest stays, as evidence.
                self._drop(entry, "too many bad files are set aside", drops)
        if not self.limit:
            return drops

        entries = self._removable(list(self._profile_files()), self.limit)
        used = sum(entry.size for entry in entries)
        if used > self.limit:
            safe = shipped()
            for entry in sorted(entries, key=lambda entry: (entry not in safe, entry.modified)):
                if used > self.limit * _AFTER_DROPPING and entry.size:
                    self._drop(entry, f"the spool is past its cap of {format_size(self.limit)}", drops)
                    used -= entry.size
        self.used = used
        for cause in list(self._stuck.values())[:1]:
            size = format_size(sum(entry.size for entry in self._stuck))
            message = f"{size} of the spool cannot be removed, and do not count towards its cap: {cause.message}"
            fix = f"remove them as the user who wrote them, before they fill the disk. To prevent it, {cause.fix}"
            drops.obstacle = Problem(Code.SPOOL_FULL, message, fix)
        return drops

    def _profile_files(self) -> Iterator[Entry]:
        """Within a run, that is also what is never shipped, such as what a killed writer left."""
        source = self._source
        for folder, files in source.store.walk("", skip=source.is_logdir, on_error=lambda folder, error: None):
            run = layout.run_in(layout.join(source.tail, folder))
            if run and run.name:
                yield from (entry for name, entry in files.items() if "tfevents" not in name)
            elif not source.is_excluded(folder):
                yield from (entry for host in source.hosts_in(folder, files) for entry in host.files.values())

    def _removable(self, entries: list[Entry], limit: int) -> list[Entry]:
        self._stuck = {entry: self._stuck[entry] for entry in entries if entry in self._stuck}
        if sum(entry.size for entry in entries if entry not in self._stuck) >= limit * _NEARLY_FULL:
            for entry in entries:
                try:
                    self._source.store.check_writable(entry.folder)
                except LogdirError as error:
                    self._stuck[entry] = Problem(error.code, error.message, "run profsync and the worker as one uid")
        return [entry for entry in entries if entry not in self._stuck]

    def _drop(self, entry: Entry, reason: str, drops: Drops) -> None:
        try:
            self._source.store.delete(entry.key)
        except LogdirError as error:
            self._stuck[entry] = drops.obstacle = error.problem
        else:
            drops.files[entry] = reason
