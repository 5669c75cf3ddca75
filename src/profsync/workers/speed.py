"""How fast a core runs just now, by the time that a fixed loop takes on it.

No counter tells of a lower clock, or of another tenant on the same physical core. Either slows every op alike.
"""

from __future__ import annotations

import ctypes
import hashlib
import os
import re
import time
from contextlib import suppress
from functools import cache

# A hash has no branches and stays in the first cache, and a shared core slows it about as much as it slows a model.
_BLOCK = bytes(2000)  # With more, hashlib would let go of the GIL.
_BLOCKS = 4
_TRIES = 3  # The best counts, so that an interrupt does not.


class Loop:
    """It moves the thread that uses it for a moment, but only among the CPUs that this was allowed at first."""

    def __init__(self) -> None:
        self._allowed = os.sched_getaffinity(0)
        # Python's own call would hold the GIL while it waits for a busy core, and so hold up the other readings.
        self._set_affinity = ctypes.CDLL(None).sched_setaffinity

    def nanoseconds_on(self, cpu: int) -> int | None:
        mask = (1 << cpu).to_bytes(8 * (cpu // 64 + 1), "little")
        if cpu not in self._allowed or self._set_affinity(0, ctypes.c_size_t(len(mask)), mask):
            return None
        took = min(_run() for _ in range(_TRIES))
        os.sched_setaffinity(0, self._allowed)  # Tied to a busy core, it could be stopped while it holds the GIL.
        return took


def _run() -> int:
    began = time.perf_counter_ns()
    for _ in range(_BLOCKS):
        hashlib.blake2b(_BLOCK, usedforsecurity=False)
    return time.perf_counter_ns() - began


@cache
def processor() -> str | None:
    """The model of this machine's."""
    with suppress(OSError), open("/proc/cpuinfo") as info:
        if found := re.search(r"(?m)^(?:model name|CPU part)\s*: (.+)", info.read(1024)):
            return found[1]
    return None
