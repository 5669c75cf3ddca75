"""Picks a trace's time zero, so that its times fit in int64 picoseconds."""

from __future__ import annotations

from collections.abc import Sequence

from profsync.trace.model import LONGEST_NS

FAR_EVENTS = "events months away from the rest"

# Times this small already count from the start of the recording, and are left as they are.
_RELATIVE_NS = 3600 * 10**9


def choose_origin(times_ns: Sequence[int], weights: Sequence[int]) -> int:
    """Return the earliest time, not counting strays (such as a 0 among epoch times) far from where most events are."""
    ordered = sorted(zip(times_ns, weights, strict=True))
    remaining = sum(weights) / 2
    for middle, weight in ordered:
        remaining -= weight
        if remaining < 0:
            first = next(time for time, _ in ordered if middle - time <= LONGEST_NS // 2)
            return 0 if 0 <= first < _RELATIVE_NS else first
    return 0
