"""How far a capture may grow its server, and how long a window fits. docs/start/capturing.md has the reasoning."""

from __future__ import annotations

import math
from dataclasses import dataclass

from profsync.errors import CaptureError, Code
from profsync.limits import MIB
from profsync.results import MemoryUse
from profsync.units import format_size, format_time
from profsync.vitals import Vital
from profsync.workers.base import Bound
from profsync.workers.server import Server
from profsync.workers.watch import Watch
from profsync.workers.way import Space

HUNT_GROWTH = 128 * MIB  # A hunt's windows are sized to take no more to collect.
SHORTEST = 0.05  # Of any window, in seconds.

_LEAST_ROOM = 16 * MIB
_UNDER_LIMIT = 0.8  # Of what a limit leaves. The server needs some too.
_OF_MACHINE = 0.5  # Of its available memory. So do its neighbours.
_MARGIN = 1.25  # On what a window is expected to take, since traffic varies.
_MEMORY_PER_FILE_BYTE = 32
_COLLECTING_PER_RECORDING = 5  # For a server of many small ops, which is the worst. Only until a window has told.
_LONGEST_TRIAL = 0.5
_SLOPE_SECONDS = 0.25  # Over less, one allocation would pass for a trend.
_STOP_SECONDS = 0.05  # From deciding to stop until the server has.
_RESERVE = 24 * MIB  # For what collecting takes however few the events, and for one late allocation.
_IDLE_MS = 50.0  # On a core, in a second.


@dataclass(frozen=True)
class Room:
    """By how many bytes a capture may grow the server. `words` say why, and `more` is how to get more.

    One that `is_measured` already counts what earlier captures left behind.
    """

    size: int
    words: str
    more: str
    is_measured: bool = False

    @classmethod
    def of(cls, server: Server | None, max_growth: int | None) -> Room | None:
        if max_growth:
            return cls(max_growth, f"it may grow by only {format_size(max_growth)}", "raise --max-growth")
        rooms = []
        if server and server.memory_limit:
            left = max(server.memory_limit - (server.memory_used or server.memory_limit // 2), 0)
            has = "it has" if server.memory_used else "as its use cannot be seen, it is taken to have"
            words = f"{has} {format_size(left)} left under its limit of {format_size(server.memory_limit)}"
            more = "raise that limit, or take the risk with --max-growth"
            rooms.append(cls(round(left * _UNDER_LIMIT), words, more, is_measured=bool(server.memory_used)))
        if server and server.memory_available:
            words = f"its machine has {format_size(server.memory_available)} available"
            more = "free some memory there, or take the risk with --max-growth"
            rooms.append(cls(round(server.memory_available * _OF_MACHINE), words, more, is_measured=True))
        return min(rooms, key=lambda room: room.size, default=None)


@dataclass
class LeftBehind:
    """What captures have left in a server: `size` bytes, on top of the `level` that it had without them."""

    size: float = 0.0
    level: float = 0.0


@dataclass(frozen=True)
class Pace:
    """What a second of tracing takes: bytes of memory to collect, bytes of files, and the server's ms on a core."""

    collecting: float
    files: float
    on_core: float | None

    @classmethod
    def at_worst(cls, collecting: float) -> Pace:
        return cls(collecting, collecting / _MEMORY_PER_FILE_BYTE, None)


class MemoryGuard:
    """Keeps one capture within its room, and its files within their space.

    What the server grows by while it records is read as it happens. What collecting will add comes only after the
    window, so it is foreseen from the events of an earlier one.
    """

    def __init__(self, room: Room | None, space: Space | None, watch: Watch, earlier: LeftBehind | None = None) -> None:
        self.room = room
        self.pace: Pace | None = None
        self._space = space
        self._watch = watch
        self._earlier = earlier or LeftBehind()
        self._base: float | None = None  # The level from which the room counts.
        self._first: float | None = None  # The level before this capture.
        self._peak = 0.0
        self.begin_window()

    def is_ample(self, seconds: float, fastest: float) -> bool:
        """Would a window fit even if it took `fastest` bytes of memory a second?"""
        return all(bound.seconds >= seconds for bound in self._bounds(Pace.at_worst(fastest)))

    def next_trial(self, window: float, last: float, fastest: float) -> float | None:
        """The length of a window that only measures the pace, after one of `last` seconds. None if none would help."""
        pace = self.pace or Pace.at_worst(fastest / 4)
        fits = min((bound.seconds for bound in self._bounds(pace)), default=math.inf)
        if self.pace and fits > 4 * window:
            return None
        if last and not self.pace:  # It held no events.
            fits = max(fits, 16 * last)
        seconds = max(min(fits / 4, window / 8, _LONGEST_TRIAL), SHORTEST)
        return seconds if 2 * last <= seconds < window / 2 else None

    def bound(self) -> Bound | None:
        """The longest window that is expected to fit."""
        if self.room and self.left() < _LEAST_ROOM:
            return self.out_of_room(0.0)
        bounds = self._bounds(self.pace) if self.pace else []
        return min(bounds, key=lambda bound: bound.seconds, default=None)

    def check(self, worker: str, seconds: float = SHORTEST, otherwise: str = "") -> None:
        """Refuse if not even a window of this length fits."""
        bound = self.bound()
        if bound and bound.seconds < seconds:
            message = f"a window of {format_time(seconds)} does not fit on {worker}, since {bound.why}"
            raise CaptureError(Code.LIMIT_EXCEEDED, message, otherwise + bound.more)

    def out_of_room(self, seconds: float) -> Bound:
        assert self.room
        why = f"tracing takes the server's memory, and {self.room.words}"
        if (taken := self.room.size - self.left()) >= MIB:
            who = "tracing" if self._watch.seen == "process" else "tracing, or another process on its node,"
            why += f", of which {who} has taken {format_size(taken)}"
        return Bound(seconds, why, self.room.more)

    def hunt_window(self, longest: float, threshold: float) -> float:
        """A shorter window misses more slow requests at its edges: a quarter at 4 times their length, half at twice."""
        seconds = max(HUNT_GROWTH / max(self.pace.collecting, 1) if self.pace else 1.0, 4 * threshold)
        if bound := self.bound():
            seconds = min(seconds, max(bound.seconds / 3, 2 * threshold))  # What it leaves behind must let more follow.
        return min(max(seconds, 2 * SHORTEST), longest)

    def ends_by(self, begins: float) -> float:
        """When the window that began then must be stopped, on the monotonic clock."""
        points = self._watch.around(self._vital, begins)
        if not self.room or len(points) < 2:
            return math.inf
        at, level = points[-1]
        recent = self._watch.around(self._vital, at - _SLOPE_SECONDS)[0]
        slopes = [(level - earlier) / max(at - then, _SLOPE_SECONDS) for then, earlier in (points[0], recent)]
        rising = max(0.0, *slopes)
        if self.pace:
            collecting = self._memory_pace(self.pace) * self._busier(self.pace, begins)
        else:
            collecting = _COLLECTING_PER_RECORDING * max(level - points[0][1], 0) / max(at - begins, _SLOPE_SECONDS)
        left = self.left() - collecting * (at - begins) - min(_RESERVE, self.room.size / 5)
        return at + left / max(rising + collecting, 1) - _STOP_SECONDS

    def begin_window(self) -> None:
        """Memory that the server has given back is no room gained, since it may take that again."""
        if (latest := self._watch.latest(self._vital)) is None:
            return
        level = latest[1]
        if self._base is None or self._first is None:
            is_counted = bool(self.room and self.room.is_measured)
            still_there = 0 if is_counted else min(self._earlier.size, max(level - self._earlier.level, 0))
            self._base, self._first = level - still_there, level
        self._base = min(self._base, level)

    def end_window(self, begins: float) -> None:
        """Call it once the server has collected."""
        points = self._watch.around(self._vital, begins)
        if points and self._base is not None and self._first is not None:
            self._peak = max(self._peak, max(level for _, level in points) - self._first)
            self._earlier.size, self._earlier.level = max(points[-1][1] - self._base, 0), self._base

    def learn(self, begins: float, seconds: float, collecting: int, files: int) -> None:
        """Take the pace of a window that had events. One quiet window does not make the next long."""
        before = self.pace or Pace(0, 0, None)
        self.pace = Pace(
            max(collecting / seconds, before.collecting / 2),
            max(files / seconds, before.files / 2),
            self._watch.rate(Vital.ON_CORE, begins, begins + seconds),
        )
        if self._watch.seen == "nothing":
            self._peak = max(self._peak, collecting * _MARGIN)

    def left(self) -> float:
        """Of the room."""
        assert self.room
        latest = self._watch.latest(self._vital)
        grown = latest[1] - self._base if latest and self._base is not None else 0
        return max(self.room.size - max(grown, 0), 0)

    def use(self) -> MemoryUse:
        return MemoryUse(round(self._peak), self.room.size if self.room else None, self._watch.seen)

    @property
    def _vital(self) -> Vital:
        return Vital.RESIDENT if self._watch.seen == "process" else Vital.NODE_MEMORY

    def _memory_pace(self, pace: Pace) -> float:
        files = pace.files if self._space and self._space.is_memory else 0
        return (pace.collecting + files) * _MARGIN

    def _busier(self, pace: Pace, begins: float) -> float:
        """Events come with work, so a server that works twice as hard as before will have twice as many."""
        on_core = self._watch.rate(Vital.ON_CORE, begins)
        if on_core is None or pace.on_core is None:
            return 1.0
        return max(on_core / max(pace.on_core, _IDLE_MS), 1.0)

    def _bounds(self, pace: Pace) -> list[Bound]:
        bounds = []
        if self.room and pace.collecting:
            bounds.append(self.out_of_room(self.left() / self._memory_pace(pace)))
        if (space := self._space) and pace.files:
            why = f"the trace must be written to disk, and {space.words}"
            bounds.append(Bound(space.size / (pace.files * _MARGIN), why, space.more))
        return bounds
