"""The time that a server lost to slow page faults on new memory.

Tracing makes a server grow. That is cheap, unless the kernel or a hypervisor must first find the pages. A server that
maps and frees the same memory over and over does not grow, and those faults are its own work.
"""

from __future__ import annotations

import numpy as np

from profsync.analysis.columns import Cover
from profsync.analysis.measure.readings import Readings
from profsync.limits import KIB
from profsync.trace.model import Column
from profsync.vitals import Vital

# Nanoseconds that a fault takes at most if a page is at hand, and if not. The kernel's other time is not of faults.
_QUICK, _SLOW = 2_500, 30_000
_PAGE = 4 * KIB
_NOTABLE = 0.1  # Of the server's time on a core.
_MOST = 0.9  # Of the same. The kernel's time is counted in coarse steps, so it can overshoot.


class Faults:
    """Figures are over the whole window, and 0 without the readings. `share` is of the server's time on a core."""

    def __init__(self, readings: Readings) -> None:
        self._count, self._kernel = readings[Vital.PAGE_FAULTS], readings[Vital.IN_KERNEL]
        on_core, resident = readings[Vital.ON_CORE], readings[Vital.RESIDENT]
        self.measured = bool(self._count and self._kernel and resident and on_core and on_core.rate)
        self.count = self.in_kernel = self.grew = self.share = self._on_new_memory = 0.0
        if self.measured:
            first, last = np.interp(self._count.at[[0, -1]], resident.at, resident.values)
            self.grew = max(float(last - first), 0)
            self.count, self.in_kernel = float(self._count.rises.sum()), float(self._kernel.rises.sum())
            self._on_new_memory = min(self.grew / _PAGE / max(self.count, 1), 1)
            self.share = min(float(self._lost(self._kernel.rate, self._count.rate)) / on_core.rate, _MOST)

    @property
    def are_slow(self) -> bool:
        return self.share > _NOTABLE

    def lost_around(self, start: Column, end: Column) -> Column:
        """Return what was lost between the readings around each interval."""
        before, after = self._count.around(start, end)
        return self._lost(self._kernel.rise(before, after), self._count.rise(before, after))

    def more_lost_during(self, when: Cover) -> float:
        """Return what was lost around some stretches, beyond what was in as much of the other time."""
        read = Cover.of(*self._count.around(when.start, when.end))
        kernel, count = (float(curve.rise(read.start, read.end).sum()) for curve in (self._kernel, self._count))
        other_time = max(self._count.at[-1] - self._count.at[0] - read.total, 1)
        usually = self._lost(self.in_kernel - kernel, self.count - count) * read.total / other_time
        return float(self._lost(kernel, count) - usually)

    def _lost(self, kernel: Column | float, count: Column | float) -> Column:
        lost: Column = self._on_new_memory * np.maximum(np.minimum(kernel, _SLOW * count) - _QUICK * count, 0)
        return lost
