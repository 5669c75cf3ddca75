"""Fitting the sidecar's CPU, memory and disk to what its pod has."""

from __future__ import annotations

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from profsync.capturing.memory import Room
from profsync.errors import UsageError
from profsync.limits import GIB, MIB
from profsync.units import format_size, parse_size
from profsync.workers.podspec import SIDECAR, Spec, disk_limit, limit_of, quantity
from profsync.workers.server import Server

PREFIX = "profsync/"  # Of the annotations that hold a workload's settings.

# The rest of a pod's disk is for the trace that is being written, its conversion, the logs and the server's own files.
_SPOOL_SHARE_OF_DISK = 0.25
_RISKY_SHARE_OF_DISK = 0.5
_TIGHT_DISK = GIB


def fit_limits(ours: dict[str, Any], spec: Spec, cpu: str | None, memory: str | None) -> None:
    containers = [*spec["containers"], *(spec.get("initContainers") or [])]
    guaranteed = not spec.get("resources") and all(map(_is_guaranteed, containers))
    for resource, limit in (("cpu", cpu), ("memory", memory)):
        if limit is not None and not quantity(limit):
            raise UsageError(f"{PREFIX}{resource} is {limit!r}", "write an amount above 0, like 500m or 512Mi")
        limit = ours["limits"][resource] = limit or ours["limits"][resource]
        ours["requests"][resource] = limit if guaranteed else min(ours["requests"][resource], limit, key=quantity)


def bounds(spec: Spec, server: Spec, usual_cap: str) -> dict[str, str]:
    """The flags that keep captures within the pod's limits, which the sidecar cannot see."""
    flags = {}
    if room := Room.of(Server(memory_limit=int(limit_of(server, "memory"))), None):
        flags["max-growth"] = _mebibytes(room.size)
    if (disk := disk_limit(spec)) and disk * _SPOOL_SHARE_OF_DISK < parse_size(usual_cap, "--spool-cap"):
        flags["spool-cap"] = _mebibytes(disk * _SPOOL_SHARE_OF_DISK)
    return flags


def disk_warnings(spec: Spec, cap: str | None) -> Iterator[str]:
    if (disk := disk_limit(spec)) is None:
        return
    evicted = f"the pod is evicted past its ephemeral-storage limit of {format_size(disk)}"
    if cap is None or parse_size(cap, f"{PREFIX}spool-cap") > disk * _RISKY_SHARE_OF_DISK:
        yield f"{evicted}, which the spool could fill. Leave {PREFIX}spool-cap out, or raise the limit"
    elif disk < _TIGHT_DISK:
        yield f"{evicted}. The spool's cap is {cap}, but one long capture can pass both: raise the limit to 1Gi or more"


def share_of_the_rest(spec: Spec, resource: str) -> float:
    """How much of a running pod's request is not the sidecar's."""
    running = [*spec["containers"], *(each for each in spec["initContainers"] if each.get("restartPolicy"))]
    requests = {each["name"]: _request(each, resource) for each in running}
    return float(1 - requests[SIDECAR] / sum(requests.values()))


def _mebibytes(size: float) -> str:
    return f"{max(int(size // MIB), 1)}MiB"


def _is_guaranteed(container: Spec) -> bool:
    return all(0 < _request(container, each) == limit_of(container, each) for each in ("cpu", "memory"))


def _request(container: Spec, resource: str) -> Decimal:
    given = container.get("resources") or {}
    return quantity(((given.get("limits") or {}) | (given.get("requests") or {})).get(resource))
