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
_TIGHT_DISK = GIB


def fit_limits(ours: dict[str, Any], spec: Spec, cpu: str | None, memory: str | None) -> None:
    containers = [*spec["containers"], *(spec.get("initContainers") or [])]
    guaranteed = not spec.get("resources") and all(map(_is_guaranteed, containers))
    for resource, limit in (("cpu", cpu), ("memory", memory)):
        if limit is not None and not quantity(limit):
            raise UsageError(f"{PREFIX}{resource} is {limit!r}", "write an amount above 0, like 500m or 512Mi")
        limit = ours["limits"][resource] = limit or ours["limits"][resource]
        ours["requests"][resource] = limit if guaranteed else min(ours["requests"][resource], limit, key=quantity)


def max_growth(server: Spec) -> str | None:
    """For a sidecar that cannot see how much of its limit the server uses."""
    room = Room.of(Server(memory_limit=int(limit_of(server, "memory"))), None)
    return _mebibytes(room.size) if room else None


def spool_cap(spec: Spec, wanted: str | None) -> str | None:
    """Past the sum of its containers' limits on disk, the pod is evicted."""
    most = (disk_limit(spec) or 0) * _SPOOL_SHARE_OF_DISK
    if most and (wanted is None or parse_size(wanted, "--spool-cap") > most):
        return _mebibytes(most)
    return wanted


def disk_warnings(spec: Spec, cap: str | None, asked: str | None) -> Iterator[str]:
    if (disk := disk_limit(spec)) and (disk < _TIGHT_DISK or asked not in (None, cap)):
        why = f"the pod is evicted past its ephemeral-storage limit of {format_size(disk)}"
        risk = ". One long capture can pass both: raise the limit to 1Gi or more" if disk < _TIGHT_DISK else ""
        yield f"the spool's cap is {cap}, since {why}{risk}"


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
