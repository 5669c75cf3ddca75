"""Small valid traces, and plain readers of what profsync writes. They use protobuf and json, not profsync."""

import gzip
import json
from pathlib import Path
from typing import NamedTuple

from profsync.messages import declare

FIXTURES = Path(__file__).parent.parent / "fixtures"

# Protobuf 4 crashes if the class of a nested message is freed, so all of them are kept.
_MESSAGES = declare(
    "tests.xplane",
    {
        "XSpace": {1: "repeated XPlane planes", 2: "repeated string errors", 3: "repeated string warnings"},
        "XPlane": {
            1: "int64 id",
            2: "string name",
            3: "repeated XLine lines",
            4: "repeated Entry event_metadata",
            5: "repeated Entry stat_metadata",
            6: "repeated XStat stats",
        },
        "XLine": {1: "int64 id", 2: "string name", 3: "int64 timestamp_ns", 4: "repeated XEvent events"},
        "XEvent": {
            1: "int64 metadata_id",
            2: "int64 offset_ps",
            3: "int64 duration_ps",
            4: "repeated XStat stats",
            5: "int64 num_occurrences",
        },
        "XStat": {
            1: "int64 metadata_id",
            2: "double double_value",
            3: "uint64 uint64_value",
            4: "int64 int64_value",
            5: "string str_value",
            6: "bytes bytes_value",
            7: "uint64 ref_value",
        },
        "Entry": {1: "int64 key", 2: "Metadata value"},
        "Metadata": {1: "int64 id", 2: "string name", 4: "string display_name", 5: "repeated XStat stats"},
    },
)
XSpace = _MESSAGES["XSpace"]


class Span(NamedTuple):
    name: str
    start_ps: int
    duration_ps: int
    args: dict = {}  # noqa: RUF012
    track: str = "main"
    plane: str = "/host:CPU"


def _id_of(entries, name):
    for entry in entries:
        if entry.value.name == name:
            return entry.key
    return entries.add(key=len(entries) + 1, value={"id": len(entries) + 1, "name": name}).key


def _stat_field(value):
    if isinstance(value, int):
        return "uint64_value" if value >= 2**63 else "int64_value"
    return {float: "double_value", str: "str_value", bytes: "bytes_value"}[type(value)]


def xspace_of(spans, *, planes=()):
    """Return an XSpace message with these spans, and with these planes even if no span is on them."""
    space = XSpace()
    by_name = {name: space.planes.add(name=name) for name in dict.fromkeys([*planes, *(span.plane for span in spans)])}
    for span in spans:
        plane = by_name[span.plane]
        line = next((line for line in plane.lines if line.name == span.track), None)
        line = line or plane.lines.add(id=len(plane.lines) + 1, name=span.track)
        event = line.events.add(
            metadata_id=_id_of(plane.event_metadata, span.name), offset_ps=span.start_ps, duration_ps=span.duration_ps
        )
        for key, value in span.args.items():
            event.stats.add(metadata_id=_id_of(plane.stat_metadata, key), **{_stat_field(value): value})
    return space


def xplane_bytes(events=3, *, name="SessionRun", plane="/host:CPU", errors=(), warnings=()):
    """An XPlane of requests that take 1 ms, 2 ms apart. With no events, it is what an idle worker writes."""
    spans = [Span(name, 2 * i * 10**9, 10**9, {"id": i, "_r": 1}, plane=plane) for i in range(events)]
    space = xspace_of(spans, planes=[plane])
    space.errors.extend(errors)
    space.warnings.extend(warnings)
    return space.SerializeToString()


def trace_json_bytes(events=3, *, name="SessionRun"):
    """The same requests, as TensorFlow 2.2 writes them in JSON."""
    thread = {"pid": 1, "tid": 1}
    items = [
        {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "/host:CPU"}},
        thread | {"ph": "M", "name": "thread_name", "args": {"name": "main"}},
        *(
            thread | {"ph": "X", "name": name, "ts": 2000 * i, "dur": 1000, "args": {"id": str(i)}}
            for i in range(events)
        ),
        {},
    ]
    return json.dumps({"displayTimeUnit": "ns", "traceEvents": items}).encode()


def trace_json_gz_bytes(events=3, *, name="SessionRun"):
    return gzip.compress(trace_json_bytes(events, name=name), mtime=0)


def spans_in_xplane(data):
    spans = []
    for plane in XSpace.FromString(data).planes:
        names = {entry.key: entry.value.name for entry in plane.event_metadata}
        keys = {entry.key: entry.value.name for entry in plane.stat_metadata}
        for line in plane.lines:
            for event in line.events:
                args = {
                    keys[stat.metadata_id]: keys[value] if field.name == "ref_value" else value
                    for stat in event.stats
                    for field, value in stat.ListFields()
                    if field.name != "metadata_id"
                }
                start = line.timestamp_ns * 1000 + event.offset_ps
                spans.append(Span(names[event.metadata_id], start, event.duration_ps, args, line.name, plane.name))
    return spans


def json_events(data):
    return json.loads(gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data)["traceEvents"]


def spans_in_json(data):
    events = json_events(data)
    names = {
        (event["pid"], event.get("tid") if event["name"] == "thread_name" else None): event["args"]["name"]
        for event in events
        if event.get("ph") == "M" and event["name"] in ("process_name", "thread_name")
    }
    return [
        Span(
            event["name"],
            round(event["ts"] * 1000) * 1000,
            round(event["dur"] * 1000) * 1000,
            event.get("args", {}),
            names.get((event["pid"], event["tid"])),
            names.get((event["pid"], None)),
        )
        for event in events
        if event.get("ph") == "X"
    ]
