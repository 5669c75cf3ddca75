"""What the XPlane reader and writer share: events' tags, and the messages that are few enough to leave to protobuf."""

from __future__ import annotations

from functools import cache
from typing import Any

from profsync.messages import declare
from profsync.trace.framing import FIXED64, SIZED, VARINT
from profsync.trace.model import ArgType

# An XEvent's fields. An XStat has ID_TAG too, and one of VALUE_TAGS.
ID_TAG, OFFSET_TAG, DURATION_TAG, OCCURRENCES_TAG = (number << 3 | VARINT for number in (1, 2, 3, 5))
STAT_TAG = 4 << 3 | SIZED
VALUE_TAGS = {
    type_: type_ << 3 | wire
    for type_, wire in (
        (ArgType.FLOAT, FIXED64),
        (ArgType.UINT, VARINT),
        (ArgType.INT, VARINT),
        (ArgType.TEXT, SIZED),
        (ArgType.BYTES, SIZED),
        (ArgType.REF, VARINT),
    )
}

CATEGORY_STAT = "cat"
TASK_PLANE = "Task Environment"
START_TIME_STAT, STOP_TIME_STAT = "profile_start_time", "profile_stop_time"
COUNTER_LINE = "_counters_"  # The viewer draws this line's events as graphs.


class Unsigned(int):
    """A stat that was a uint64, and must be written as one again: the viewer's tools read each stat as one type."""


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
