"""The parts of an XPlane that are few enough to leave to protobuf."""

from __future__ import annotations

from functools import cache
from typing import Any

from profsync.messages import declare

CATEGORY_STAT = "cat"
TASK_PLANE = "Task Environment"
START_TIME_STAT = "profile_start_time"


@cache
def messages() -> dict[str, Any]:
    """Names are declared as bytes, since protobuf would refuse a whole message for one that is not UTF-8."""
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
        },
    )
