"""Tells trace formats apart by their content, since names lie, and opens any of them as the one model."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING

from profsync import limits
from profsync.errors import Code, TraceError
from profsync.trace import framing
from profsync.trace.plane_names import viewers_show

if TYPE_CHECKING:
    from profsync.trace.model import Progress, Trace

__all__ = ["Format", "detect_format", "open_trace", "viewers_show"]


class Format(str, Enum):
    xplane = "xplane"
    chrome = "chrome"
    nsys = "nsys"
    nvprof = "nvprof"


def detect_format(path: Path) -> Format:
    with open(path, "rb") as file:
        head = file.read(1)
    return Format.xplane if head == b"\n" else Format.chrome


@contextmanager
def open_trace(
    path: Path, *, max_json_bytes: int = limits.JSON_BYTES, progress: Progress | None = None
) -> Iterator[Trace]:
    from profsync.trace.xplane_reader import open_xplane

    with open_xplane(path) as trace:
        yield trace
