"""What tracing costs a server, as one window showed it, and how many steps the next may hold."""

from __future__ import annotations

import math
from dataclasses import dataclass

DEFAULT_MAX_PAUSE = 2.0
FEWEST_STEPS = 3  # A step is timed up to the start of the next, and one must be compared with another.
BYTES_PER_EVENT = 4000  # Of memory, which the server mostly keeps. The most measured was 3,200.

_AIM = 0.65  # Of a bound. The server's own limit lets a quarter more steps pass, and the freeze varies.
_SLACK = 1.25
_SLOWEST_STEP = 0.25  # A slower one was probably a prefill, and says little of the next.


@dataclass(frozen=True)
class Cost:
    """Of one step: the seconds that it takes, the seconds of freeze that it adds, and its bytes of memory.

    What a stop costs whatever its steps is counted as theirs, so a longer window is always cheaper than this foretells.
    """

    seconds: float
    freeze: float
    memory: float

    @classmethod
    def of(cls, steps: int, seconds: float, freeze: float, events: int) -> Cost:
        step_seconds = min(max(seconds / steps, 0.001), _SLOWEST_STEP)
        return cls(step_seconds, max(freeze / steps, 1e-4), max(events, 1) * BYTES_PER_EVENT / steps)

    def steps_within_pause(self, max_pause: float) -> int:
        """A stream waits for the freeze, and then for a step. The fewest need no margin: their cost is mostly fixed."""
        if self.seconds + FEWEST_STEPS * self.freeze > max_pause:
            return 0
        return max(math.floor((_AIM * max_pause - self.seconds) / self.freeze), FEWEST_STEPS)

    def may_be_a_fluke(self, max_pause: float) -> bool:
        """Too dear, but a second trial is bearable. A stop can meet a prefill, or a collection of garbage."""
        return not self.steps_within_pause(max_pause) and self.freeze < _AIM * max_pause

    def steps_within_room(self, room: int) -> int:
        return math.floor(_AIM * room / self.memory)

    def pause_for(self, steps: int) -> float:
        """The bound that would allow this many steps."""
        return (steps * self.freeze + self.seconds) / _AIM


def server_limit(steps: int) -> int:
    """The step limit to give the server. It lies past the end that profsync means to set, which can then be timed."""
    return math.ceil(steps * _SLACK) + 1
