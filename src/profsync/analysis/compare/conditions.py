"""What a run was recorded under: how crowded its machine was, and its server's settings."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from profsync.analysis.measure.cores import FULL
from profsync.analysis.measure.facts import Facts
from profsync.analysis.measure.faults import Faults
from profsync.analysis.measure.readings import Readings
from profsync.analysis.results import Difference
from profsync.units import format_size
from profsync.vitals import Vital
from profsync.workers.server import Server

_DTYPE = re.compile(r"\b(b?float\d*|half|double|q?u?int8)(?=\[)")  # As in `(float[100,128];float[128,512])`.
_FAR_MORE = 1.5  # Counts follow the traffic, so a smaller difference means nothing.


@dataclass(frozen=True)
class Conditions:
    """`crowding` is how long others kept the server's threads from a core, as a share of their time on one.

    It is None without vitals. `settings` and `counts` are by name, and hold only what could be seen.
    `loop_platform` is what ran the fixed loop, and `on_core` is the share of the rounds' time that passed on a core.
    `faults` is what slow page faults added to the rest of the time on a core, as a share, if they were read.
    """

    crowding: float | None = None
    settings: Mapping[str, str] = field(default_factory=dict)
    flags: Mapping[str, str] | None = None
    counts: Mapping[str, float] = field(default_factory=dict)
    loop_platform: tuple[str | None, ...] | None = None
    on_core: float = 0
    faults: float | None = None


def conditions_of(facts: Facts) -> Conditions:
    settings = _settings(facts.server) if facts.server else {}
    in_shapes = {dtype for text in facts.source.texts for dtype in _DTYPE.findall(text)}
    if dtypes := sorted(in_shapes | facts.source.torch_dtypes):
        settings["dtypes"] = "/".join(dtypes)
    readings = facts.readings
    if readings.processor:
        settings["processor"] = readings.processor
    counts = {
        "threads": readings[Vital.THREADS].values.max(initial=0),
        "threads that ran ops": np.count_nonzero(facts.totals.thread_busy),
    }
    if facts.unit == "request":
        counts["requests a second"] = facts.count * 1e9 / max(facts.totals.window, 1)
    seen = {name: float(count) for name, count in counts.items() if count}
    flags = facts.server.flags if facts.server else None
    platform = (readings.processor, readings.python) if readings[Vital.LOOP] else None
    lost = Faults(readings)
    faults = lost.share / (1 - lost.share) if lost.measured else None
    return Conditions(_crowding(readings, facts.server), settings, flags, seen, platform, _on_core(facts), faults)


def _on_core(facts: Facts) -> float:
    on_core = facts.readings[Vital.ON_CORE]
    if not on_core or facts.totals.devices.main:  # A thread can spin while it waits for a device.
        return 0
    return min(on_core.rate * facts.totals.window / max(float(facts.latency.sum()), 1), 1)


def _crowding(readings: Readings, server: Server | None) -> float | None:
    """Waiting behind its own threads, or for its own CPU quota, is the server's doing and is left out."""
    on_core, waiting, busy = (readings[name] for name in (Vital.ON_CORE, Vital.WAITING_FOR_CORE, Vital.NODE_BUSY))
    if not (on_core and waiting and busy and on_core.rate):
        return None
    throttled, stolen = (readings[name].rate if readings[name] else 0 for name in (Vital.THROTTLED, Vital.NODE_STOLEN))
    all_work = max(busy.rate, on_core.rate)
    others = all_work - on_core.rate
    if server and server.cpus and server.node_cpus:  # Only what runs on the server's own CPUs can hold it up.
        others *= server.cpus / server.node_cpus
    if server and server.cpus and on_core.rate >= FULL * server.cpus:
        others = 0
    behind_others = max(waiting.rate - throttled, 0) * others / (others + on_core.rate)
    return behind_others / on_core.rate + stolen / all_work


def _settings(server: Server) -> dict[str, str]:
    known = {
        "image": server.image,
        "CPUs": server.cpus,
        "CPU limit": server.cpu_limit,
        "CPU request": server.cpu_request,
        "memory limit": server.memory_limit and format_size(server.memory_limit),
        **{name: server.in_force(name) for name in server.batching},
    }
    return {name: str(value) for name, value in known.items() if value}


def pool_conditions(hosts: Collection[Conditions]) -> Conditions:
    """The median host's figures, and every value that a setting has among them."""
    crowding = [host.crowding for host in hosts if host.crowding is not None]
    faults = [host.faults for host in hosts if host.faults is not None]
    flags = [host.flags for host in hosts if host.flags is not None]
    names = dict.fromkeys(name for host in hosts for name in host.counts)
    platforms = {host.loop_platform for host in hosts}
    return Conditions(
        median(crowding) if crowding else None,
        _every_value(host.settings for host in hosts),
        _every_value(flags) if flags else None,
        {name: median(host.counts[name] for host in hosts if name in host.counts) for name in names},
        platforms.pop() if len(platforms) == 1 else None,
        min(host.on_core for host in hosts),
        median(faults) if faults else None,
    )


def _every_value(hosts: Iterable[Mapping[str, str]]) -> dict[str, str]:
    values: dict[str, set[str]] = {}
    for settings in hosts:
        for name, value in settings.items():
            values.setdefault(name, set()).add(value)
    return {name: " or ".join(sorted(found)) for name, found in values.items()}


def differences(base: Conditions, new: Conditions) -> Iterator[Difference]:
    """What only one side could see is no difference."""
    for name, value in new.settings.items():
        if base.settings.get(name, value) != value:
            yield Difference(name, base.settings[name], value)
    if base.flags is not None and new.flags is not None:
        for name in sorted({*base.flags, *new.flags}):
            if base.flags.get(name) != new.flags.get(name):
                yield Difference(f"--{name}", base.flags.get(name, "unset"), new.flags.get(name, "unset"))
    for name, count in new.counts.items():
        before = base.counts.get(name, count)
        if max(before, count) > _FAR_MORE * min(before, count) + 1:
            yield Difference(name, f"{before:,.0f}", f"{count:,.0f}")
