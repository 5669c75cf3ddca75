"""What an XPlane's reader, writer and check share: its messages, and the names that mean something to viewers."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from profsync.trace.framing import FIXED64, SIZED, VARINT

# An XEvent's fields. An XStat has ID_TAG too, and one of VALUE_TAGS.
ID_TAG, OFFSET_TAG, DURATION_TAG, OCCURRENCES_TAG = (number << 3 | VARINT for number in (1, 2, 3, 5))
STAT_TAG = 4 << 3 | SIZED
VALUE_TAGS = {  # By field number, which is also the ArgType.
    number: number << 3 | wire for number, wire in enumerate((FIXED64, VARINT, VARINT, SIZED, SIZED, VARINT), 2)
}

HOST_PLANE = "/host:CPU"
SCOPE_PLANE = "/host:__ScopeRangeCallStack__"  # XLA's tree of scopes on a GPU: a nameless stat for each.
_DEVICE = re.compile(r"/device:((?:GPU|TPU):\d.*|CUSTOM:.+)", re.DOTALL)
# Planes in which profilers leave data for the viewer's other tools.
_BOOKKEEPING = re.compile(
    rf"Task Environment|Host CPUs|/host:(metadata|tfstreamz|Tfstreamz)|{SCOPE_PLANE}|Scope Range.*|#Chip.*"
)

CATEGORY_STAT = "cat"
EXTRAS_STAT = "profsync"  # On the host plane: `Extras`, as JSON.
TASK_PLANE = "Task Environment"
START_TIME_STAT, STOP_TIME_STAT = "profile_start_time", "profile_stop_time"
COUNTER_LINE = "_counters_"  # The viewer draws this line's events as graphs.


@dataclass
class Extras:
    """What the model has and an XPlane has no field for."""

    processes: list[tuple[str, int | None]]  # Name and rank.
    lines: dict[str, dict[int, tuple[int, bool]]]  # By plane name and line id: its process, and if it is concurrent.
    remarks: list[str]


class Unsigned(int):
    """A stat that was a uint64, and must be written as one again: the viewer's tools read each stat as one type."""


def device_of(plane_name: str) -> str | None:
    """Return `GPU:0` for `/device:GPU:0`, and None for a name that is not a device's."""
    match = _DEVICE.fullmatch(plane_name)
    return match[1] if match else None


def is_bookkeeping(plane_name: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(plane_name))


@cache
def messages() -> dict[str, Any]:
    """Names are declared as bytes, since protobuf would refuse a whole message for one that is not UTF-8."""
    from profsync.messages import declare

    return declare(
        "profsync.xplane",
        {
            "Stat": {
                1: "int64 key",
                2: "double real",
                3: "uint64 unsigned",
                4: "int64 signed",
                5: "bytes text",
                6: "bytes blob",
                7: "uint64 ref",
            },
            "Metadata": {
                1: "int64 id",
                2: "bytes name",
                3: "bytes payload",
                4: "bytes display",
                5: "repeated Stat stats",
                6: "repeated int64 children",
            },
            # An XStatMetadata is an XEventMetadata as far as its id and name go.
            "Entry": {1: "int64 id", 2: "Metadata value"},
            # These are only for the check. The reader decodes events with numpy.
            "Event": {
                1: "int64 id",
                2: "int64 offset",
                3: "int64 duration",
                4: "repeated Stat stats",
                5: "int64 count",
            },
            "Line": {
                1: "int64 id",
                2: "bytes name",
                3: "int64 start",
                4: "repeated Event events",
                9: "int64 duration",
                10: "int64 display_id",
                11: "bytes display",
            },
            "Plane": {
                1: "int64 id",
                2: "bytes name",
                3: "repeated Line lines",
                4: "repeated Entry names",
                5: "repeated Entry keys",
                6: "repeated Stat stats",
            },
        },
    )
