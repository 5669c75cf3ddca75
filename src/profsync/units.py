"""Times, sizes and shares, as people type and read them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from datetime import timedelta

from profsync.errors import UsageError

_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
_BYTES = {"": 1.0, "b": 1.0} | {
    prefix + ending: float(base**power)
    for power, prefix in enumerate("kmgt", start=1)
    for ending, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_THOUSANDS = re.compile(r"^[1-9][0-9]{0,2}(,[0-9]{3})+\.")  # As reports print. With no point, a comma is ambiguous.
_QUANTITY = re.compile(r"\s*([0-9]{1,15}(?:\.[0-9]*)?|\.[0-9]+)\s*([a-z%]*)\s*")


def _parse(text: str, units: Mapping[str, float], option: str, kind: str, examples: str) -> float:
    match = _QUANTITY.fullmatch(
        _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text).lower().replace("\N{MICRO SIGN}", "u")
    )
    if not match or match[2] not in units:
        raise UsageError(f"{option} is {text!r}, which is not {kind}", f"write it like {examples}")
    return float(match[1]) * units[match[2]]


def parse_time(value: str | timedelta, option: str, *, bare_ms: bool = False, at_least: float = 0.0) -> float:
    """Return the seconds in `500ms`, `3s` or `5m`. `option` names the setting in the error."""
    if isinstance(value, timedelta):
        value = f"{value.total_seconds():f}s"
    text = str(value)
    units = _SECONDS | {"": 1e-3} if bare_ms or text.strip() == "0" else _SECONDS
    seconds = round(_parse(text, units, option, "a time with a unit", "500ms, 3s, 5m, 2h or 30d"), 9)
    if seconds < at_least:
        raise UsageError(f"{option} is {text!r}, which is too short", f"give at least {format_time(at_least)}")
    return seconds


def parse_size(text: str, option: str) -> int:
    """Return the bytes in `500MB`, `2GiB` or Kubernetes' `2Gi`."""
    return int(_parse(str(text), _BYTES, option, "a size", "500MB or 2GiB"))


def parse_share(text: str, option: str) -> float:
    """Return 0.1 for `10%`."""
    return _parse(str(text), {"%": 0.01}, option, "a percentage", "10%")


def format_time(seconds: float) -> str:
    for unit, floor in (("d", 172800), ("h", 7200), ("m", 120), ("s", 1), ("ms", 1e-3), ("us", 1e-6)):
        if abs(seconds) >= floor:
            return f"{_three_figures(seconds / _SECONDS[unit])} {'min' if unit == 'm' else unit}"
    return f"{seconds * 1e9:.0f} ns" if seconds else "0 ms"


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{_three_figures(size)} {unit}"
        size /= 1024
    return f"{_three_figures(size)} GiB"


def format_count(count: int, noun: str) -> str:
    """Return `1 file` or `1,200 files`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _three_figures(number: float) -> str:
    return f"{number:.0f}" if abs(number) >= 100 else f"{number:.3g}"
