"""File events from watchdog. They only wake the scan early, so losing some, or all, is harmless."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Hashable

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver

from profsync.store.base import Activity, Changes, Store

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


class FolderListener(events.FileSystemEventHandler):
    def __init__(self, store: Store, wake: threading.Event) -> None:
        self._store = store
        self._wake = wake
        self._lock = threading.Lock()
        self._changes = Changes()
        self._observer: BaseObserver | None = None
        self._watched: Hashable | None = None
        self._warned = False

    def keep_listening(self) -> None:
        """Start, or start again: an observer ends without a word when its folder is removed."""
        now = self._store.identity()
        if self._observer and now == self._watched and all(emitter.is_alive() for emitter in self._observer.emitters):
            return
        self.close()
        if now is None:
            return
        observer = Observer()
        try:
            observer.schedule(self, self._store.resolved(), recursive=True, event_filter=list(_ACTIVITY))
            observer.start()
        except OSError as error:
            observer.stop()
            if not self._warned:
                log.warning("no file events from %s (%s); relying on the periodic scan", self._store.location, error)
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
        key = os.path.relpath(os.fsdecode(event.dest_path or event.src_path), self._store.resolved())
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
