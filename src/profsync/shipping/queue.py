"""What is known of each host that was found, and when its next step is due.

No I/O and no threads: the caller holds a lock, and passes in a monotonic clock. A file has stood still only for as long
as it was seen to, so neither the clock of whoever wrote it nor a step of this machine's clock matters.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Literal

from profsync.errors import Code, Problem
from profsync.limits import MIB
from profsync.logdir.hostfiles import HostFiles
from profsync.logdir.layout import XPLANE, Run
from profsync.shipping.deliver import Delivery
from profsync.spool.scan import FoundHost
from profsync.store.base import Activity, Entry, changed_while_read

# `compare` spares files that the logdir already has the wait for stillness. `report` names the bad files.
Step = Literal["compare", "ship", "derive", "remove", "report"]

# Seconds for which a file must have stood still...
QUIET_IF_FRAMED = 0.1  # to be shipped, if its content would show a cut;
QUIET = 1.0  # if it would not;
LONGEST_QUIET = 2.0  # if it is open for writing. Any file must, to be removed.
QUIET_IF_CUT = 5.0  # A file that is cut short may yet be finished.
QUIET_IF_OPEN = 10.0  # A writer that has only paused would lose what it writes after a removal.

LONGEST_GROWTH = 60.0  # A closed queue gives up on a file that keeps changing for this long.
_LONGEST_BACKOFF = 15.0
_BATCH_BYTES = 16 * MIB


class Handover:
    """A capture's files in the loop's hands. A failing logdir is tried for ever, and `obstacle` is its last failure."""

    def __init__(self, files: HostFiles, recall: Callable[[Handover], None]) -> None:
        self.files = files
        self.outcome: Future[Delivery] = Future()
        self.obstacle: Problem | None = None
        self.converting = False
        self.cancelled = False
        self._recall = recall

    def cancel(self) -> None:
        """The outcome is then CANCELLED, once the logdir has nothing of the capture; or a Delivery, if too late."""
        self.cancelled = True
        self._recall(self)


@dataclass(eq=False, slots=True)
class Shipment:
    """One host on its way. `step` is None when all is done. The dicts are by suffix, and `rejected` has bad files."""

    host: FoundHost
    step: Step | None
    waiting_since: float
    looked_at: float
    changed_at: dict[str, float]
    activity: dict[str, Activity] = field(default_factory=dict)
    rejected: dict[str, Problem] = field(default_factory=dict)
    failures: int = 0
    not_before: float = -math.inf
    wakes_at: float | None = None
    gives_up_at: float = math.inf
    delivery: Delivery | None = None
    handover: Handover | None = None

    @property
    def target(self) -> tuple[Run, str]:
        return self.host.run, self.host.host

    def settles_at(self, suffix: str) -> float:
        if self.activity.get(suffix) == "writing":
            return self.changed_at[suffix] + LONGEST_QUIET
        if suffix.endswith((XPLANE, ".gz")):
            return self.changed_at[suffix] + (0.0 if suffix in self.activity else QUIET_IF_FRAMED)
        return self.changed_at[suffix] + QUIET

    def due_at(self) -> float:
        due = -math.inf
        if self.step == "ship":
            times = list(map(self.settles_at, self.host.files))
            # A host's files go together if they can, but one that keeps growing does not hold up the others for long.
            due = min(max(times), max(min(times), self.waiting_since + 2 * LONGEST_QUIET))
        elif self.step in ("remove", "report"):
            quiet = LONGEST_QUIET if self.step == "remove" else 0.0
            if any(problem.code is Code.TRUNCATED for problem in self.rejected.values()):
                quiet = QUIET_IF_CUT
            due = max(self.changed_at.values()) + (QUIET_IF_OPEN if "writing" in self.activity.values() else quiet)
        return max(due, self.not_before)


@dataclass(frozen=True, slots=True)
class Task:
    """One step of a shipment, with the host as it was then. `files` leaves out the bad ones and the unsettled."""

    shipment: Shipment
    step: Step
    host: FoundHost
    files: dict[str, Entry]
    is_partial: bool


class Queue:
    """A step is ready once a look at the host's folder, made after the step fell due, has found no change."""

    def __init__(self, *, whole_on_sight: bool = False, first_step: Step = "ship") -> None:
        self.unfinished: set[Shipment] = set()
        self._whole_on_sight = whole_on_sight
        self._first_step = first_step
        self._closed = False
        self._folders: dict[str, dict[str, Shipment]] = {}
        self._sleeping: list[tuple[float, int, Shipment]] = []
        self._order = itertools.count()
        self._ready: dict[Shipment, None] = {}
        self._ready_to_derive: dict[Shipment, None] = {}
        self._taken: dict[tuple[Run, str], Task] = {}  # One at a time for a receipt, or one would undo the other.

    def __iter__(self) -> Iterator[Shipment]:
        return (shipment for hosts in self._folders.values() for shipment in hosts.values())

    def pending(self) -> list[Shipment]:
        """Those whose good files are not all in the logdir yet."""
        return [shipment for shipment in self.unfinished if shipment.step not in ("remove", "report")]

    def shipped(self) -> set[Entry]:
        done = (shipment for shipment in self if shipment.step in (None, "remove", "report"))
        return {entry for s in done for suffix, entry in s.host.files.items() if suffix not in s.rejected}

    def set_aside(self) -> list[Entry]:
        return [s.host.files[suffix] for s in self if s.step is None for suffix in s.rejected]

    def close(self) -> None:
        """Take no new hosts, and wait for no file for ever, so that the queue runs empty."""
        self._closed = True

    def see(self, folder: str, hosts: Iterable[FoundHost], now: float) -> None:
        """Record all that a folder holds."""
        before, after = self._folders.pop(folder, {}), {}
        changed_at = -math.inf if self._whole_on_sight else now
        for host in hosts:
            if shipment := before.pop(host.name, None):
                if shipment.host != host and shipment.looked_at < shipment.gives_up_at:
                    self._change(shipment, host, changed_at, now)
            elif self._closed:
                continue
            else:
                shipment = Shipment(host, self._first_step, now, now, dict.fromkeys(host.files, changed_at))
            shipment.looked_at, after[host.name] = now, shipment
            self._place(shipment)
        for gone in before.values():
            self.drop(gone)
        if after:
            self._folders[folder] = after

    def forget_all_but(self, folders: set[str], now: float) -> None:
        for folder in self._folders.keys() - folders:
            self.see(folder, (), now)

    def hear(self, key: str, activity: Activity) -> None:
        for shipment in self._folders.get(key.rpartition("/")[0], {}).values():
            for suffix, entry in shipment.host.files.items():
                if entry.key == key:
                    shipment.activity[suffix] = activity
                    self._place(shipment)

    def add(self, host: FoundHost, handover: Handover, now: float) -> Shipment:
        """Queue files that are known to be whole, and that no scan looks at."""
        shipment = Shipment(host, "ship", now, now, dict.fromkeys(host.files, -math.inf), handover=handover)
        self._place(shipment)
        return shipment

    def drop(self, shipment: Shipment) -> None:
        shipment.step = None
        self._place(shipment)

    def is_taken(self, shipment: Shipment) -> bool:
        task = self._taken.get(shipment.target)
        return task is not None and task.shipment is shipment

    def next_due(self) -> float:
        return self._sleeping[0][0] if self._sleeping else math.inf

    def folders_due(self, now: float) -> set[str]:
        """The folders that the caller must now look at, and `see`."""
        folders = set()
        while self.next_due() <= now:
            when, _, shipment = heapq.heappop(self._sleeping)
            if shipment.wakes_at == when:
                shipment.wakes_at = None
                if shipment.handover:
                    shipment.looked_at = now
                    self._place(shipment)
                else:
                    folders.add(shipment.host.folder)
        return folders

    def take(self, most: int, *, most_deriving: int) -> list[Task]:
        """Hand out the newest work: one conversion, one big host, or up to `most` small ones."""
        ready = self._ready
        taken = [task.step for task in self._taken.values()]
        is_comparing = "compare" in taken
        if self._ready_to_derive and taken.count("derive") < most_deriving:
            ready, most = self._ready_to_derive, 1
        tasks: list[Task] = []
        size = 0
        for shipment in reversed(ready):
            # Batches of comparisons wait for nothing, so a second thread would only fight for the interpreter.
            if most > 1 and shipment.step == "compare" and not tasks and is_comparing:
                break
            size += sum(entry.size for entry in shipment.host.files.values())
            if tasks and (len(tasks) == most or size > _BATCH_BYTES or shipment.handover or tasks[0].shipment.handover):
                break
            if shipment.target not in self._taken:
                tasks.append(self._start(shipment))
        for task in tasks:
            del ready[task.shipment]
        return tasks

    def finish(self, task: Task, step: Step | None, rejected: dict[str, Problem], now: float) -> None:
        """Go on to the next step. A host that has changed meanwhile, or was shipped only in part, starts over."""
        shipment = task.shipment
        shipment.failures, shipment.not_before = 0, -math.inf
        shipment.rejected |= {s: p for s, p in rejected.items() if shipment.host.files.get(s) == task.files[s]}
        if task.is_partial or shipment.host is not task.host:
            shipment.waiting_since = now
        elif shipment.step:
            shipment.step = "report" if step is None and shipment.rejected and task.step != "report" else step
        self._release(task)

    def retry(self, task: Task, now: float) -> None:
        shipment = task.shipment
        shipment.failures += 1
        # On the second, so that a long backlog is retried in few passes.
        shipment.not_before = math.ceil(now + min(0.25 * 2.0 ** min(shipment.failures, 10), _LONGEST_BACKOFF - 1))
        self._release(task)

    def restart(self, shipment: Shipment) -> None:
        shipment.step, shipment.not_before = "ship", -math.inf
        self._place(shipment)

    def hurry(self) -> None:
        """End every backoff."""
        for shipment in [shipment for shipment in self.unfinished if shipment.failures]:
            shipment.not_before = -math.inf
            self._place(shipment)

    def _change(self, shipment: Shipment, host: FoundHost, changed_at: float, now: float) -> None:
        kept = {suffix for suffix, entry in host.files.items() if shipment.host.files.get(suffix) == entry}
        shipment.changed_at = {s: shipment.changed_at[s] if s in kept else changed_at for s in host.files}
        shipment.activity = {
            s: a for s, a in shipment.activity.items() if s in kept or (a == "writing" and s in host.files)
        }
        shipment.rejected = {suffix: problem for suffix, problem in shipment.rejected.items() if suffix in kept}
        if self._closed:
            shipment.gives_up_at = min(shipment.gives_up_at, now + LONGEST_GROWTH)
        if now >= shipment.gives_up_at:
            shipment.rejected |= {s: changed_while_read(host.files[s].key).problem for s in host.files.keys() - kept}
        if shipment.step != "ship":
            shipment.waiting_since = now
        shipment.host, shipment.step = host, "ship"

    def _start(self, shipment: Shipment) -> Task:
        assert shipment.step
        good = {suffix: entry for suffix, entry in shipment.host.files.items() if suffix not in shipment.rejected}
        files = good
        if shipment.step == "ship":
            files = {s: entry for s, entry in good.items() if shipment.settles_at(s) <= shipment.looked_at}
        task = self._taken[shipment.target] = Task(shipment, shipment.step, shipment.host, files, files != good)
        return task

    def _release(self, task: Task) -> None:
        del self._taken[task.host.run, task.host.host]
        self._place(task.shipment)

    def _place(self, shipment: Shipment) -> None:
        self._ready.pop(shipment, None)
        self._ready_to_derive.pop(shipment, None)
        wakes_at = None
        if shipment.step is None:
            self.unfinished.discard(shipment)
        elif not self.is_taken(shipment):
            self.unfinished.add(shipment)
            if (due := shipment.due_at()) > shipment.looked_at:
                wakes_at = due
            else:
                (self._ready_to_derive if shipment.step == "derive" else self._ready)[shipment] = None
        if wakes_at not in (None, shipment.wakes_at):
            heapq.heappush(self._sleeping, (due, next(self._order), shipment))
        shipment.wakes_at = wakes_at
