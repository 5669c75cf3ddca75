"""Parses lists of Chrome events, leniently, and their times to the nanosecond."""

from __future__ import annotations

import codecs
import re
from collections import Counter, deque
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from profsync import limits
from profsync.trace.builder import LATEST_NS
from profsync.trace.chrome.text import REPAIRS, invalid_json
from profsync.trace.model import LONGEST_NS, Column

Label = int | float | str | None

NO_START = -(2**63)
# Below this many microseconds, a float64 still tells nanoseconds apart.
_EXACT_US = 2.0**43
# As Python objects, JSON takes up to 30 times its size. So in an outsize event, large values stay as JSON text.
_OUTSIZE_BYTES, _LARGE_VALUE_BYTES, _MOST_KEYS = 2 * limits.MIB, limits.KIB, 2000
_FREE_FORM = ("id", "id2", "scope", "s", "bp", "bind_id")
_KEY_END = re.compile(rb'"\s*:')
_NULL = msgspec.Raw(b"null")


class Event(msgspec.Struct, gc=False):
    ph: str | None = None
    name: Label = None
    cat: Label = None
    pid: Label = 0
    tid: Label = 0
    ts: float | None = None
    dur: float | None = None
    args: Any = None
    id: Any = None
    id2: Any = None
    scope: Any = None
    s: Any = None
    bp: Any = None
    bind_id: Any = None


class _UnparsedEvent(Event, gc=False):
    args: msgspec.Raw = _NULL
    id: msgspec.Raw = _NULL
    id2: msgspec.Raw = _NULL
    scope: msgspec.Raw = _NULL
    s: msgspec.Raw = _NULL
    bp: msgspec.Raw = _NULL
    bind_id: msgspec.Raw = _NULL


class _ExactTime(msgspec.Struct, gc=False):
    ts: Decimal | None = None


# Not strict, so that numbers may come as strings.
_MANY = msgspec.json.Decoder(list[Event], strict=False)
_OUTSIZE = msgspec.json.Decoder(list[_UnparsedEvent], strict=False)
_UNPARSED = msgspec.json.Decoder(list[msgspec.Raw])
_EXACT_TIMES = msgspec.json.Decoder(list[_ExactTime], strict=False)


def parse_events(
    text: bytes, path: Path, mended: set[str], dropped: Counter[str]
) -> tuple[list[Event], Column, Column]:
    """Return the events, with each one's start (or NO_START) and duration (or -1) in nanoseconds."""
    try:
        events = _decode(text)
    except (msgspec.DecodeError, UnicodeDecodeError):
        text, events = _parse_with_repairs(text, path, mended, dropped)

    micros = np.array([event.ts for event in events], np.float64)
    lengths = np.array([event.dur for event in events], np.float64)
    timed = np.isfinite(lengths) & (lengths >= 0)
    lengths = np.where(timed, lengths, 0).clip(0, LONGEST_NS / 1000)
    valid = np.abs(micros) < LATEST_NS / 1000 - 1
    micros[~valid] = 0
    whole = np.floor(micros)
    fraction = micros - whole
    if np.abs(micros).max(initial=0) >= _EXACT_US:
        exact = (time.ts for time in _EXACT_TIMES.decode(text))
        parts = zip(exact, whole.astype(np.int64).tolist(), valid.tolist(), strict=True)
        fraction = np.array([float(ts - base) if ts is not None and ok else 0.0 for ts, base, ok in parts])
    # Rounding both ends, rather than the start and the length, keeps children inside their parents.
    first, last = (np.rint(part * 1000).astype(np.int64) for part in (fraction, fraction + lengths))
    start = np.where(valid, whole.astype(np.int64) * 1000 + first, NO_START)
    return events, start, np.where(timed, last - first, -1)


def _decode(text: bytes) -> list[Event]:
    if len(text) <= _OUTSIZE_BYTES:
        return _MANY.decode(text)
    # What stays as text is not checked by the parser.
    deque(codecs.iterdecode((text[at : at + limits.MIB] for at in range(0, len(text), limits.MIB)), "utf-8"), 0)
    events: list[Event] = list(_OUTSIZE.decode(text))
    for event in events:
        for field in _FREE_FORM:
            setattr(event, field, _value(getattr(event, field)))
        raw = memoryview(event.args)
        if (
            len(raw) > _LARGE_VALUE_BYTES
            and raw[0] == ord("{")
            and not any(islice(_KEY_END.finditer(raw), _MOST_KEYS, None))
        ):
            members = msgspec.json.decode(raw, type=dict[str, msgspec.Raw])
            event.args = {key: _value(value) for key, value in members.items()}
        else:
            event.args = _value(event.args)
    return events


def _value(raw: msgspec.Raw) -> Any:
    most = limits.MIB if memoryview(raw)[0] == ord('"') else _LARGE_VALUE_BYTES
    return msgspec.json.decode(raw) if len(raw) <= most else raw


def _parse_with_repairs(text: bytes, path: Path, mended: set[str], dropped: Counter[str]) -> tuple[bytes, list[Event]]:
    for repair in REPAIRS:
        text = repair(text, mended)
        try:
            return text, _decode(text)
        except (msgspec.DecodeError, UnicodeDecodeError):
            continue
    try:
        items = _UNPARSED.decode(text)
    except msgspec.DecodeError as error:
        raise invalid_json(path, _describe(error, text)) from None
    events: list[Event] = []
    readable = []
    for item in chain.from_iterable(map(_unwrapped, items)):
        try:
            events += _decode(b"".join((b"[", item, b"]")))
            readable.append(item)
        except msgspec.DecodeError:
            dropped["events with a field of the wrong type"] += 1
    return b"[" + b",".join(readable) + b"]", events


def _unwrapped(item: msgspec.Raw) -> list[msgspec.Raw]:
    """A list among the events is a second trace, appended to one that was never closed."""
    return _UNPARSED.decode(item) if memoryview(item)[0] == ord("[") else [item]


def _describe(error: Exception, text: bytes) -> str:
    match = re.search(r"(?:malformed: )?([^:]*) \(byte (\d+)\)", str(error))
    if not match:
        return str(error)
    at = int(match[2])
    return f"{match[1].strip()} in `{text[max(at - 40, 1) : at + 20].decode(errors='replace')}`"
