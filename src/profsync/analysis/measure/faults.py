"""The time that a server lost to slow page faults.

Tracing makes a server touch new memory. That is cheap, unless the kernel or a hypervisor must first find the pages.
"""

from __future__ import annotations

import numpy as np

from profsync.analysis.columns import Cover
from profsync.analysis.measure.readings import Readings
from profsync.trace.model import Column
from profsync.vitals import Vital

# Nanoseconds that a fault takes at most if a page is at hand, and if not. The kernel's other time is not of faults.
_QUICK, _SLOW = 2_500, 30_000
_NOTABLE = 0.1  # Of the server's time on a core.


class Faults:
    def __init__(self, readings: Readings) -> None:
        self._count, self._kernel = readings[Vital.PAGE_FAULTS], readings[Vital.IN_KERNEL]
        self._on_core = readings[Vital.ON_CORE]
        self.measured = bool(self._count and self._kernel and self._on_core and self._on_core.rate)

    @property
    def share(self) -> float:
        """What they took of the server's time on a core, over the whole window."""
        return float(_lost(self._kernel.rate, self._count.rate)) / self._on_core.rate if self.measured else 0

    @property
    def are_slow(self) -> bool:
        return self.share > _NOTABLE

    def around(self, when: Cover) -> tuple[float, float]:
        """Return the time in the kernel and the number of faults, between the readings around some stretches."""
        read = Cover.of(*self._count.around(when.start, when.end))
        kernel, count = (float(curve.rise(read.start, read.end).sum()) for curve in (self._kernel, self._count))
        return kernel, count

    def lost_around(self, start: Column, end: Column) -> Column:
        """Return the most that each interval can have lost."""
        before, after = self._count.around(start, end)
        return _lost(self._kernel.rise(before, after), self._count.rise(before, after))

    def lost_during(self, when: Cover) -> float:
        return float(_lost(*self.around(when)))


def _lost(kernel: Column | float, count: Column | float) -> Column:
    lost: Column = np.maximum(np.minimum(kernel, _SLOW * count) - _QUICK * count, 0)
    return lost
