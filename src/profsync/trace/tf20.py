"""Reads the `local.trace` of TensorFlow 2.0 and 2.1: Chrome trace events, as a protobuf message."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from google.protobuf.message import DecodeError

from profsync import limits
from profsync.errors import Code, TraceError
from profsync.messages import declare
from profsync.trace.chrome.reader import open_chrome
from profsync.trace.model import Progress, Trace
from profsync.units import format_size

_MOST_BYTES = 256 * limits.MIB  # It is parsed whole. TensorFlow stopped at a million events, which is less.
_PS_PER_US = 1e6


@functools.cache
def _messages() -> dict[str, Any]:
    event = {1: "uint32 device", 2: "uint32 resource", 3: "bytes name", 9: "uint64 start_ps", 10: "uint64 duration_ps"}
    return declare(
        "profsync.tf20",
        {
            "Trace": {1: "repeated DeviceEntry devices", 4: "repeated Event events"},
            "DeviceEntry": {1: "uint32 key", 2: "Device value"},
            "Device": {1: "bytes name", 3: "repeated ResourceEntry resources"},
            "ResourceEntry": {1: "uint32 key", 2: "Resource value"},
            "Resource": {1: "bytes name"},
            "Event": event | {11: "repeated Arg args"},
            "Arg": {1: "bytes key", 2: "bytes value"},
        },
    )


@contextmanager
def open_tf20(path: Path, progress: Progress) -> Iterator[Trace]:
    if path.stat().st_size > _MOST_BYTES:
        message = f"{path} is in TensorFlow 2.0's format, and larger than the limit of {format_size(_MOST_BYTES)}"
        raise TraceError(Code.LIMIT_EXCEEDED, message, "record for a shorter time")
    try:
        recorded = _messages()["Trace"].FromString(path.read_bytes())
    except DecodeError:
        message = f"{path} is in TensorFlow 2.0's format, but is cut short or damaged"
        raise TraceError(Code.DAMAGED, message, "copy the original again, as binary") from None
    with tempfile.NamedTemporaryFile(prefix="profsync-", suffix=".json") as file:
        file.write(b"[")
        file.writelines(msgspec.json.encode(event) + b"," for event in _events(recorded))
        file.write(b"{}]")
        file.flush()
        with open_chrome(Path(file.name), limits.JSON_BYTES, progress) as trace:
            yield trace


def _events(recorded: Any) -> Iterator[dict[str, Any]]:
    for device in recorded.devices:
        yield {"ph": "M", "name": "process_name", "pid": device.key, "args": {"name": _text(device.value.name)}}
        for thread in device.value.resources:
            name = {"name": _text(thread.value.name)}
            yield {"ph": "M", "name": "thread_name", "pid": device.key, "tid": thread.key, "args": name}
    for event in recorded.events:
        yield {
            "ph": "X",
            "name": _text(event.name),
            "pid": event.device,
            "tid": event.resource,
            "ts": event.start_ps / _PS_PER_US,
            "dur": event.duration_ps / _PS_PER_US,
            "args": {_text(arg.key): _text(arg.value) for arg in event.args},
        }


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
