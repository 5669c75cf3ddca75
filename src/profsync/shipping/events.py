"""File events from watchdog. They only wake the scan early, so losing some, or all, is harmless."""

from __future__ import annotations

import logging
import os
import threading
from dataclasses import dataclass, field
from pathlib import Path

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver

from profsync.logdir.location import identity
from profsync.shipping.check import Activity

log = logging.getLogger(__name__)

_MOST_PENDING = 10_000
_ACTIVITY: dict[type[events.FileSystemEvent], Activity | None] = {
    events.FileCreatedEvent: None,
    events.FileModifiedEvent: "writing",
    events.FileClosedEvent: "closed",
    events.FileMovedEvent: "closed",
    events.DirCreatedEvent: None,
    events.DirMovedEvent: None,
}


@dataclass
class Changes:
    """What has happened since the last look, by key. `overflowed` asks for a full scan."""

    files: dict[str, Activity | None] = field(default_factory=dict)
    trees: set[str] = field(default_factory=set)
    overflowed: bool = False


class Listener(events.FileSystemEventHandler):
    def __init__(self, root: Path, wake: threading.Event) -> None:
        self._root = root
        self._wake = wake
        self._lock = threading.Lock()
        self._changes = Changes()
        self._observer: BaseObserver | None = None
        self._watched: tuple[int, int] | None = None
        self._warned = False

    def keep_listening(self) -> None:
        """Start, or start again: an observer ends without a word when its folder is removed."""
        now = identity(self._root)
        if self._observer and now == self._watched and all(emitter.is_alive() for emitter in self._observer.emitters):
            return
        self.close()
        if now is None:
            return
        observer = Observer()
        try:
            observer.schedule(self, os.path.realpath(self._root), recursive=True, event_filter=list(_ACTIVITY))
            observer.start()
        except OSError as error:
            observer.stop()
            if not self._warned:
                log.warning("no file events from %s (%s); relying on the periodic scan", self._root, error)
            self._warned = True
            return
        self._observer, self._watched = observer, now

    def close(self) -> None:
        if self._observer:
            self._observer.stop()
            self._observer = None

    def take(self) -> Changes:
        with self._lock:
            changes, self._changes = self._changes, Changes()
        return changes

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        key = os.path.relpath(os.fsdecode(event.dest_path or event.src_path), os.path.realpath(self._root))
        if key.startswith("../") or key == ".":
            return
        with self._lock:
            changes = self._changes
            if len(changes.files) + len(changes.trees) >= _MOST_PENDING:
                changes.overflowed = True
            elif event.is_directory:
                changes.trees.add(key)
            else:
                changes.files[key] = _ACTIVITY.get(type(event)) or changes.files.get(key)
        self._wake.set()
