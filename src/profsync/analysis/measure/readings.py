"""A capture's vitals on its trace's axis. As in the rest of the facts, times are nanoseconds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from profsync.analysis.columns import NS_PER_MS
from profsync.analysis.results import CpuUse
from profsync.trace.model import Column
from profsync.vitals import Vital, Vitals
from profsync.workers.server import Server


@dataclass(frozen=True)
class Curve:
    """One series. The values of one whose name ends in `_ms` are nanoseconds too. It is false if it was not read."""

    at: Column = field(default_factory=lambda: np.zeros(0))
    values: Column = field(default_factory=lambda: np.zeros(0))

    def __bool__(self) -> bool:
        return len(self.at) > 1 and bool(self.at[-1] > self.at[0])

    @property
    def pace(self) -> float:
        """The usual time between two readings."""
        return float(np.median(np.diff(self.at)))

    @property
    def rises(self) -> Column:
        """What a count gained from each reading to the next. A thread that ends takes its counts with it."""
        rises: Column = np.maximum(np.diff(self.values), 0)
        return rises

    def rise(self, start: Column, end: Column) -> Column:
        """Return what a count gained in each interval, taking it to rise evenly between readings."""
        count = np.append(0, np.cumsum(self.rises))
        gained: Column = np.interp(end, self.at, count) - np.interp(start, self.at, count)
        return gained

    def around(self, start: Column, end: Column) -> tuple[Column, Column]:
        """Return the times of the last reading before each interval, and of the first after it."""
        before = np.maximum(np.searchsorted(self.at, start, "right") - 1, 0)
        after = np.minimum(np.searchsorted(self.at, end), len(self.at) - 1)
        return self.at[before], self.at[after]

    @property
    def rate(self) -> float:
        """A count's mean gain in a nanosecond. For time on a core, that is how many cores were in use."""
        return float(self.rises.sum() / (self.at[-1] - self.at[0]))


@dataclass(frozen=True)
class Readings:
    """`seen` is how much of the server the capture could see: its process, its node or nothing."""

    seen: str = "nothing"
    curves: Mapping[str, Curve] = field(default_factory=dict)
    processor: str | None = None
    python: str | None = None

    def __getitem__(self, name: str) -> Curve:
        return self.curves.get(name.value if isinstance(name, Vital) else name, Curve())


def on_axis(vitals: Vitals | None, origin_ns: int) -> Readings:
    """`origin_ns` is the trace's zero since the epoch, or 0 if it does not say."""
    if vitals is None:
        return Readings()
    shift, curves = vitals.shift_ms(origin_ns), {}
    for name, series in vitals.series.items():
        unit = NS_PER_MS if name.endswith("_ms") else 1
        curves[name] = Curve((np.array(series.at_ms) + shift) * NS_PER_MS, np.array(series.values) * unit)
    return Readings(vitals.seen, curves, vitals.processor, vitals.python)


def cpu_use(readings: Readings, server: Server | None) -> CpuUse:
    def cores(name: Vital) -> float | None:
        return round(readings[name].rate, 4) if readings[name] else None

    threads = readings[Vital.THREADS].values
    return CpuUse(
        on_core=cores(Vital.ON_CORE),
        waiting_for_core=cores(Vital.WAITING_FOR_CORE),
        throttled=cores(Vital.THROTTLED),
        node_busy=cores(Vital.NODE_BUSY),
        node_stolen=cores(Vital.NODE_STOLEN),
        node_pressure=cores(Vital.NODE_PRESSURE),
        threads=int(threads.max()) if len(threads) else None,
        cpus=server.cpus if server else None,
        limit=server.cpu_limit if server else None,
    )
