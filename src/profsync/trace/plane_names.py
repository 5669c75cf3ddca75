"""The plane names that viewers show. Events on a plane with any other name vanish without a word."""

from __future__ import annotations

import re
from collections.abc import Iterable

HOST_PLANE = "/host:CPU"

_DEVICE = re.compile(r"/device:((?:GPU|TPU):\d.*|CUSTOM:.+)", re.DOTALL)
# Planes in which profilers leave data for the viewer's other tools.
_BOOKKEEPING = re.compile(r"Task Environment|Host CPUs|/host:(metadata|tfstreamz|Tfstreamz)|Scope Range.*|#Chip.*")


def device_of(plane_name: str) -> str | None:
    """Return `GPU:0` for `/device:GPU:0`, and None for a name that is not a device's."""
    match = _DEVICE.fullmatch(plane_name)
    return match[1] if match else None


def is_bookkeeping(plane_name: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(plane_name))


def viewers_show(plane_names: Iterable[str]) -> bool:
    """Whether an XPlane with these planes is fine as it is. If not, `convert` makes one that is."""
    names = list(plane_names)
    known = all(name == HOST_PLANE or device_of(name) or is_bookkeeping(name) for name in names)
    # Viewers draw only the first host plane, and plugin 2.15 crashes if there is none.
    return known and names.count(HOST_PLANE) == 1
