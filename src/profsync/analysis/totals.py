"""Sums over a whole trace: latency, batching, ops, devices and the user's spans."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from profsync.analysis import roles
from profsync.analysis.attribution import Attribution
from profsync.analysis.columns import Cover, at, ms
from profsync.analysis.events import Events
from profsync.analysis.results import Batching, Device, Latency, OpTime, SpanTime
from profsync.analysis.roles import Role
from profsync.trace.model import Column

_MOST_OPS = 100
_MOST_SPANS = 30
_MOST_DEVICES = 64


def window_of(events: Events) -> int:
    """Return for how many nanoseconds the profiler recorded, or failing that how long the events lasted."""
    seen = int(events.end.max() - events.start.min()) if len(events) else 0
    for plane in events.trace.planes:
        start, stop = plane.stats.get("profile_start_time"), plane.stats.get("profile_stop_time")
        # A converted file has these times too, but there they are only its clock's zero and its last event.
        if isinstance(start, int) and isinstance(stop, int) and "profile_options" in plane.stats:
            return max(stop - start, seen)
    return seen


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


def batching_of(attribution: Attribution) -> Batching | None:
    events, args, seats = attribution.events, attribution.events.args, attribution.seats
    padded = args["batch_size_after_padding"].values
    padding = args["padding_amount"].values
    batches = len(attribution.start) - attribution.count
    if not batches and not len(padded):
        return None
    known = len(padded) == len(padding) and padded.sum() > 0
    sizes = padded - padding if known else args["batch_size_before_padding"].values
    if not len(sizes):
        named = (roles.batch_size(events.labels[label]) for label in events.label[events.rows(Role.BATCH)].tolist())
        sizes = np.array([size for size in named if size is not None])
    queued = seats.taken - seats.queued
    return Batching(
        batches=batches or len(padded),
        mean_size=round(float(sizes.mean()), 3) if len(sizes) else None,
        max_size=int(sizes.max()) if len(sizes) else None,
        mean_padded_size=round(float(padded.mean()), 3) if known else None,
        padding_share=round(float(padding.sum() / padded.sum()), 4) if known else None,
        queue_p50_ms=ms(np.median(queued)) if len(queued) else None,
        queue_max_ms=ms(queued.max()) if len(queued) else None,
    )


def _largest(events: Events, rows: Column, times: Column, most: int) -> Iterator[tuple[str, int, float, float]]:
    """Yield the label, count, total and longest time of the labels that took the most time."""
    label, size = events.label[rows], len(events.labels)
    count, total, longest = (
        np.bincount(label, minlength=size),
        np.bincount(label, times, size),
        np.zeros(size, np.int64),
    )
    np.maximum.at(longest, label, times)
    seen = np.flatnonzero(count)
    for index in seen[np.argsort(-total[seen], kind="stable")][:most].tolist():
        yield events.labels[index], int(count[index]), ms(total[index]), ms(longest[index])


def ops_of(attribution: Attribution) -> tuple[tuple[OpTime, ...], float]:
    """Return the host's largest ops, and the self time of all of them."""
    on_host = attribution.events.role[attribution.work] != Role.KERNEL
    times = attribution.self_time[on_host]
    largest = _largest(attribution.events, attribution.work[on_host], times, _MOST_OPS)
    ops = tuple(OpTime(*roles.split_op(label), count, total, longest) for label, count, total, longest in largest)
    return ops, ms(times.sum())


def unattributed_ms(attribution: Attribution) -> float:
    return ms(attribution.self_time[at(attribution.served, attribution.work_owner, 0) == 0].sum())


def kernels_of(attribution: Attribution) -> tuple[SpanTime, ...]:
    on_device = attribution.events.role[attribution.work] == Role.KERNEL
    largest = _largest(attribution.events, attribution.work[on_device], attribution.self_time[on_device], _MOST_SPANS)
    return tuple(SpanTime(*figures) for figures in largest)


def spans_of(events: Events) -> tuple[SpanTime, ...]:
    rows = events.rows(Role.SPAN)
    return tuple(SpanTime(*figures) for figures in _largest(events, rows, events.duration(rows), _MOST_SPANS))


def devices_of(events: Events, window: int) -> tuple[Device, ...]:
    kernels = events.rows(Role.KERNEL)
    devices = []
    for name in sorted({name for name in events.devices if name}, key=lambda name: (len(name), name))[:_MOST_DEVICES]:
        rows = kernels[np.array([device == name for device in events.devices])[events.track[kernels]]]
        if len(rows):
            busy = Cover.of(events.start[rows], events.end[rows]).total
            devices.append(Device(name, len(rows), ms(busy), round(busy / max(window, 1), 4)))
    return tuple(devices)
