"""What a watcher knows of each bundle, and when each is next due. No I/O; the caller holds the lock and the clock."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from profsync.errors import Problem
from profsync.shipping.check import LONGEST_QUIET, quiet_needed
from profsync.shipping.scan import Bundle
from profsync.store.base import Activity, Entry

Step = Literal["ship", "derive", "remove", "report"]

_LONGEST_BACKOFF = 15.0


def backoff(failures: int) -> float:
    return min(0.5 * 2.0 ** min(failures - 1, 10), _LONGEST_BACKOFF)


@dataclass(eq=False, slots=True)
class Tracked:
    """`step` is what comes next, or None when all is done. `rejected` holds bad files, by suffix."""

    bundle: Bundle
    waiting_since: float
    quiet_since: dict[str, float] = field(default_factory=dict)
    activity: dict[str, Activity] = field(default_factory=dict)
    step: Step | None = "ship"
    not_before: float = 0.0
    failures: int = 0
    rejected: dict[str, Problem] = field(default_factory=dict)

    @property
    def last_change(self) -> float:
        return max(self.quiet_since.values())


class Backlog:
    def __init__(self, *, whole_on_sight: bool) -> None:
        self._whole_on_sight = whole_on_sight
        self._folders: dict[str, dict[str, Tracked]] = {}
        self._idle: set[Tracked] = set()  # Those that have a step to do and are not in a lane.
        self.busy: set[Tracked] = set()

    def __iter__(self) -> Iterator[Tracked]:
        return (tracked for hosts in self._folders.values() for tracked in hosts.values())

    def pending(self) -> list[Tracked]:
        """Those whose good files are not all in the logdir yet."""
        return [tracked for tracked in self._idle | self.busy if tracked.step in ("ship", "derive")]

    def see(self, folder: str, bundles: Iterable[Bundle], now: float) -> None:
        """Record all that a folder now holds."""
        before, after = self._folders.pop(folder, {}), {}
        for bundle in bundles:
            old = before.pop(bundle.name, None)
            tracked = after[bundle.name] = old or Tracked(bundle, now)
            if old and old.bundle == bundle:
                continue
            kept = {suffix for suffix, entry in bundle.files.items() if old and old.bundle.files.get(suffix) == entry}
            # The writer's clock may be ahead of ours.
            tracked.quiet_since = {
                s: tracked.quiet_since[s] if s in kept else min(e.modified, now) for s, e in bundle.files.items()
            }
            tracked.activity = {s: a for s, a in tracked.activity.items() if s in kept or a == "writing"}
            tracked.rejected = {suffix: problem for suffix, problem in tracked.rejected.items() if suffix in kept}
            if tracked.step != "ship":
                tracked.waiting_since, tracked.not_before = now, 0.0
            tracked.bundle, tracked.step = bundle, "ship"
            if tracked not in self.busy:
                self._idle.add(tracked)
        for gone in before.values():
            gone.step = None
            self._idle.discard(gone)
        if after:
            self._folders[folder] = after

    def forget_all_but(self, folders: set[str], now: float) -> None:
        for folder in self._folders.keys() - folders:
            self.see(folder, (), now)

    def hear(self, key: str, activity: Activity) -> None:
        folder, _, name = key.rpartition("/")
        for tracked in self._folders.get(folder, {}).values():
            suffix = name.removeprefix(tracked.bundle.name)
            if suffix in tracked.bundle.files:
                tracked.activity[suffix] = activity

    def next_due(self) -> float:
        return min(map(self._due_at, self._idle), default=math.inf)

    def due(self, now: float) -> list[Tracked]:
        return sorted((t for t in self._idle if self._due_at(t) <= now), key=lambda t: -t.last_change)

    def start(self, tracked: Tracked, now: float) -> Bundle:
        """Mark a bundle as in a lane, and return the part of it that has settled."""
        self._idle.discard(tracked)
        self.busy.add(tracked)
        files = {s: entry for s, entry in tracked.bundle.files.items() if self._settles_at(tracked, s) <= now}
        return replace(tracked.bundle, files=files) if tracked.step == "ship" else tracked.bundle

    def finish(self, tracked: Tracked, handled: Bundle, step: Step | None, not_before: float) -> None:
        """Take a bundle back from its lane. If it has changed meanwhile, it starts over."""
        self.busy.discard(tracked)
        if tracked.step is not None:
            if handled == tracked.bundle:
                tracked.step, tracked.not_before = step, not_before
            elif step == "ship":
                tracked.not_before = not_before
            else:
                tracked.waiting_since = tracked.last_change
        if tracked.step is not None:
            self._idle.add(tracked)

    def hurry(self) -> None:
        """End every backoff."""
        for tracked in self._idle:
            if tracked.failures:
                tracked.not_before = 0.0

    def shipped_entries(self) -> set[Entry]:
        done = (tracked for tracked in self if tracked.step not in ("ship", "derive"))
        return {entry for t in done for suffix, entry in t.bundle.files.items() if suffix not in t.rejected}

    def set_aside(self) -> list[Entry]:
        return [t.bundle.files[suffix] for t in self if t.step is None for suffix in t.rejected]

    def _settles_at(self, tracked: Tracked, suffix: str) -> float:
        if self._whole_on_sight:
            return 0.0
        return tracked.quiet_since[suffix] + quiet_needed(suffix, tracked.activity.get(suffix))

    def _due_at(self, tracked: Tracked) -> float:
        if tracked.step != "ship":
            return tracked.not_before
        times = [self._settles_at(tracked, suffix) for suffix in tracked.bundle.files]
        # A host's files go together if they can, but one that keeps growing does not hold up the others for long.
        together = min(max(times), max(min(times), tracked.waiting_since + 2 * LONGEST_QUIET))
        return max(together, tracked.not_before)
