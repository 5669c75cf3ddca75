"""How much a window grows its worker, and how long a window fits. docs/capturing.md has the measurements."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from profsync.errors import CaptureError, Code
from profsync.limits import MIB
from profsync.logdir.layout import CHROME, XPLANE
from profsync.units import format_size, format_time
from profsync.workers.server import Server

BYTES_PER_EVENT = 750  # TF Serving's, which is more than any TensorFlow from 2.4 took.
OLD_BYTES_PER_EVENT = 1500  # 2.2 and 2.3 also convert the trace.
HUNT_GROWTH = 128 * MIB  # A hunt's windows are sized to take no more.

_FILE_BYTES_PER_EVENT = {XPLANE: 20, CHROME: 13}  # For a trace whose events were not counted.
_FASTEST = 256 * MIB  # Growth a second that few workers reach. A window that fits at this pace needs no trial.
_LEAST_ROOM = 16 * MIB
_USABLE = 0.8  # Of the room under a limit. Traffic varies, and the server needs some too.
_SHORTEST, _LONGEST_TRIAL = 0.1, 0.5


def growth_of(files: Mapping[str, Path], events: int | None) -> int:
    """What recording and collecting these files took, in bytes. The worker may never give it back."""
    suffix = XPLANE if XPLANE in files else CHROME
    events = events or files[suffix].stat().st_size // _FILE_BYTES_PER_EVENT[suffix]
    is_old = suffix == CHROME or ".overview_page.pb" in files
    return events * (OLD_BYTES_PER_EVENT if is_old else BYTES_PER_EVENT)


@dataclass(frozen=True)
class Room:
    """How many bytes a window may take. `words` say why, and `more` is how to get more."""

    size: int
    words: str
    more: str

    @classmethod
    def of(cls, server: Server | None, max_growth: int | None) -> Room | None:
        if max_growth:
            return cls(max_growth, f"it may grow by only {format_size(max_growth)}", "raise --max-growth")
        if not (server and server.memory_limit):
            return None
        left = max(server.memory_limit - (server.memory_used or server.memory_limit // 2), 0)
        has = "it has" if server.memory_used else "as its use cannot be seen, it is taken to have"
        words = f"{has} {format_size(left)} left under its limit of {format_size(server.memory_limit)}"
        return cls(round(left * _USABLE), words, "raise that limit, or take the risk with --max-growth")

    def is_ample(self, seconds: float) -> bool:
        return self.size >= max(seconds * _FASTEST, _LEAST_ROOM)

    def check(self, worker: str, seconds: float, pace: float | None, *, hunting: bool) -> None:
        """Refuse a window that does not fit at this `pace`, in bytes a second, and say what would."""
        if pace is None:
            if self.size < _LEAST_ROOM:
                message = f"even a short trace could run {worker} out of memory: {self.words}"
                raise CaptureError(Code.LIMIT_EXCEEDED, message, self.more)
        elif pace * seconds > self.size:
            fits = math.floor(10 * _USABLE * self.size / pace) / 10  # Less, so that the next estimate agrees.
            shorter = f"--until-slower-than {fits * 500:.0f}ms" if hunting else f"--duration {fits * 1000:.0f}ms"
            raise CaptureError(
                Code.LIMIT_EXCEEDED,
                f"a window of {format_time(seconds)} would grow {worker} by about {format_size(pace * seconds)}, "
                f"and {self.words}",
                f"use {shorter} or less; or {self.more}" if fits >= _SHORTEST else self.more,
            )


def trial_seconds(window: float, room: Room | None) -> float | None:
    """The length of a window that only measures the pace. None if it would be hardly shorter than the real one."""
    seconds = max(min(_LONGEST_TRIAL, window / 8, room.size / _FASTEST if room else math.inf), _SHORTEST)
    return seconds if 2 * seconds < window else None


def hunt_window(longest: float, threshold: float, pace: float | None, room: Room | None) -> float:
    """A shorter window misses more slow requests at its edges: a quarter at 4 times their length, and half at twice."""
    seconds = max(HUNT_GROWTH / max(pace, 1) if pace is not None else 1.0, 4 * threshold, _SHORTEST)
    if room and pace:
        seconds = min(seconds, max(_USABLE * room.size / pace, 2 * threshold, _SHORTEST))
    return min(seconds, longest)
