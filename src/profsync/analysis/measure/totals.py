"""Sums over a whole trace, slice by slice: ops, kernels, the user's spans, devices and the runtime's threads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np

from profsync.analysis.columns import at, mask_of, ms, nearest
from profsync.analysis.measure.devices import Devices
from profsync.analysis.read import frameworks
from profsync.analysis.read.attribution import Attribution
from profsync.analysis.read.frameworks import Role
from profsync.analysis.read.frameworks.kernels import Purpose
from profsync.analysis.read.modules import time_by_path
from profsync.analysis.read.reading import Source
from profsync.analysis.results import Batching, KernelKind, KernelTime, Latency, OpTime, SpanTime, TypeTime
from profsync.trace.kernel_names import short_name
from profsync.trace.model import Column

_KINDS: dict[int, KernelKind] = {Purpose.COLLECTIVE: "communication", Purpose.COPY: "copy"}


class ByLabel:
    """How often the events of each label ran, for how long in all and at most, and how long their kernels did."""

    def __init__(self, size: int) -> None:
        self.count, self.total, self.longest, self.launched, self.waited = np.zeros((5, size), np.int64)

    def add(self, label: Column, time: Column) -> None:
        self.count += np.bincount(label, minlength=len(self.count))
        self.total += np.bincount(label, time, len(self.count)).astype(np.int64)
        np.maximum.at(self.longest, label, time)

    def largest(self, most: int) -> Iterator[tuple[int, int, float, float, float]]:
        seen = np.flatnonzero(self.count)
        seen = seen[np.argsort(-(self.total + self.launched)[seen], kind="stable")][:most]
        for label in seen[np.argsort(-self.total[seen], kind="stable")].tolist():
            yield (
                label,
                int(self.count[label]),
                ms(self.total[label]),
                ms(self.longest[label]),
                ms(self.launched[label]),
            )


class Totals:
    def __init__(self, source: Source) -> None:
        self._source = source
        self.ops, self.kernels, self.spans = (ByLabel(len(source.labels)) for _ in range(3))
        self.unattributed = 0
        self.thread_busy = np.zeros(len(source.trace.tracks), np.int64)  # In ops, or in the executor between them.
        self.requests = np.zeros(0, np.int64)  # The latency of those inside steps.
        self._first, self._last = np.iinfo(np.int64).max, np.iinfo(np.int64).min
        self.devices = Devices(source)
        self.paths: Counter[str] = (
            Counter()
        )  # Where ops' names do not give the layers: the time of kernels, or else of ops.

    def add(self, attribution: Attribution) -> None:
        events, self_time = attribution.events, attribution.self_time
        if not len(events):
            return
        self._first, self._last = min(self._first, int(events.start.min())), max(self._last, int(events.end.max()))
        ops, kernels = attribution.rows(Role.OP, Role.DATASET), attribution.rows(Role.KERNEL)
        spans = attribution.rows(Role.SPAN)
        waited = self._waited(attribution)[ops] if self._source.has_kernels else np.zeros(len(ops), np.int64)
        self.ops.add(events.label[ops], self_time[ops] + waited)
        self.ops.waited += np.bincount(events.label[ops], waited, len(self.ops.count)).astype(np.int64)
        self.kernels.add(events.label[kernels], self_time[kernels])
        self.spans.add(events.label[spans], events.duration(spans))
        if self._source.has_kernels:
            self.devices.add(attribution)
            self._add_launched(attribution, kernels)
        elif self._source.has_modules:
            self.paths += time_by_path(attribution, ops, ops)

        serves = mask_of(attribution.tasks["batch"], len(attribution.heads))
        serves[: attribution.count] = True
        for rows in (ops, kernels):
            self.unattributed += int(self_time[rows[~at(serves, attribution.owner[rows], False)]].sum())
        occupying = events.having(Role.EXECUTOR, Role.OP)
        rows = np.flatnonzero(occupying & attribution.settled)
        rows = rows[at(nearest(events.parent, occupying), events.parent[rows]) < 0]
        self.thread_busy += np.bincount(events.track[rows], events.duration(rows), len(self.thread_busy)).astype(int)
        if attribution.rounds.plan and attribution.rounds.plan.unit == "step":
            requests = attribution.requests[attribution.settled[attribution.requests]]
            self.requests = np.append(self.requests, events.duration(requests))

    def _waited(self, attribution: Attribution) -> Column:
        """Return, by row, the time in which an op itself waited for a device. No diagnosis blames it for that."""
        events = attribution.events
        waits = np.flatnonzero(events.for_purpose(Purpose.SYNC) & ~events.having(Role.OP, Role.KERNEL))
        holder = at(
            nearest(events.parent, events.having(Role.OP) | events.for_purpose(Purpose.SYNC)), events.parent[waits]
        )
        waited: Column = np.bincount(holder[holder >= 0], events.duration(waits[holder >= 0]), len(events))
        return waited.astype(np.int64)

    def _add_launched(self, attribution: Attribution, kernels: Column) -> None:
        events, time = attribution.events, attribution.self_time[kernels]
        op, span = (nearest(attribution.up, events.having(role))[kernels] for role in (Role.OP, Role.SPAN))
        for sums, rows in ((self.ops, op), (self.spans, span)):
            sums.launched += np.bincount(events.label[rows[rows >= 0]], time[rows >= 0], len(sums.count)).astype(int)
        self.paths += time_by_path(attribution, kernels, np.where(op >= 0, op, kernels))

    @property
    def window(self) -> int:
        """For how many nanoseconds the profiler recorded, or failing that how long the events lasted."""
        seen = max(self._last - self._first, 0)
        for plane in self._source.trace.planes:
            start, stop = plane.stats.get("profile_start_time"), plane.stats.get("profile_stop_time")
            # A converted file has these times too, but there they are only its clock's zero and its last event.
            if isinstance(start, int) and isinstance(stop, int) and "profile_options" in plane.stats:
                return max(stop - start, seen)
        return seen

    def largest_ops(self, most: int) -> tuple[OpTime, ...]:
        labels = self._source.labels
        return tuple(
            OpTime(*frameworks.split_op(labels[label]), count, total, longest, launched, ms(self.ops.waited[label]))
            for label, count, total, longest, launched in self.ops.largest(most)
        )

    def largest_types(self, most: int) -> tuple[TypeTime, ...]:
        """PyTorch's ops are named by their types. With kernels, an op's time is that of those that it launched."""
        times, by_type = self.ops.launched if self.kernels.count.any() else self.ops.total, Counter[str]()
        for label in np.flatnonzero(times).tolist():
            name, type_ = frameworks.split_op(self._source.labels[label])
            by_type[type_ or name] += int(times[label])
        whole = int(self.kernels.total.sum()) or by_type.total()
        return tuple(TypeTime(name, ms(time), round(time / whole, 4)) for name, time in by_type.most_common(most))

    def largest_spans(self, most: int) -> tuple[SpanTime, ...]:
        return tuple(SpanTime(self._source.labels[each[0]], *each[1:]) for each in self.spans.largest(most))

    def largest_kernels(self, most: int) -> tuple[KernelTime, ...]:
        labels, purpose = self._source.labels, self._source.device_purpose
        return tuple(
            KernelTime(
                labels[label], count, total, longest, short_name(labels[label]), _KINDS.get(purpose[label], "compute")
            )
            for label, count, total, longest, _ in self.kernels.largest(most)
        )


def latency_of(latency: Column, window: float, running: Column | None = None) -> Latency:
    if not len(latency):
        return Latency()
    p50, p90, p99 = map(ms, np.percentile(latency, [50, 90, 99]))
    return Latency(
        count=len(latency),
        per_second=round(len(latency) * 1e9 / window, 3) if window else None,
        mean_ms=ms(latency.mean()),
        p50_ms=p50,
        p90_ms=p90,
        p99_ms=p99,
        max_ms=ms(latency.max()),
        running_ms=None if running is None else ms(running.mean()),
        waiting_ms=None if running is None else ms((latency - running).mean()),
    )


def batching_of(batches: Column, tasks: Column) -> Batching | None:
    if not len(batches):
        return None
    sizes, padded = batches["size"][batches["size"] >= 0], batches[batches["padded"] > 0]
    queued = tasks["taken"] - tasks["queued"]
    return Batching(
        batches=len(batches),
        mean_size=round(float(sizes.mean()), 3) if len(sizes) else None,
        max_size=int(sizes.max()) if len(sizes) else None,
        mean_padded_size=round(float(padded["padded"].mean()), 3) if len(padded) else None,
        padding_share=round(float(1 - padded["size"].sum() / padded["padded"].sum()), 4) if len(padded) else None,
        queue_p50_ms=ms(np.median(queued)) if len(queued) else None,
        queue_max_ms=ms(queued.max()) if len(queued) else None,
    )
