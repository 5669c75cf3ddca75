"""Traces that no viewer would show and `sync` does not convert, since their names do not say what they are."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable
from contextlib import suppress

from profsync.errors import ProfsyncError
from profsync.limits import KIB
from profsync.names import command_line
from profsync.store.base import Entry, Store, join
from profsync.trace.detect import TF20_START
from profsync.trace.framing import GZIP_MAGIC
from profsync.units import format_count

SUSPECT_NAME = re.compile(r"(?i)\.(json|json\.gz|trace|sqlite|nsys-rep|nvvp|nvprof|pftrace)$")

_SURE_NAME = re.compile(r"(?i)\.(nsys-rep|nvvp|nvprof|pftrace)$")
_TRACE_KEY = re.compile(rb'"(traceEvents|deviceProperties)"\s*:\s*\[|"ph"\s*:\s*"."|CUPTI_ACTIVITY_KIND|NVTX_EVENTS')
_HEAD_BYTES = 256 * KIB
_NAMED = 3


def starts_as_trace(store: Store, entry: Entry) -> bool:
    """Raises ProfsyncError if the file cannot be read."""
    head = next(store.chunks(entry, _HEAD_BYTES), b"")
    with suppress(zlib.error):
        if head.startswith(GZIP_MAGIC):
            head = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(head, _HEAD_BYTES)
    return bool(_TRACE_KEY.search(head) or TF20_START.match(head))


def explain(store: Store, suspects: Iterable[Entry], logdir: str) -> tuple[str, str] | None:
    """Say which of these files are traces, and what to do with them. None if none is."""
    paths = []
    for entry in suspects:
        with suppress(ProfsyncError):
            if _SURE_NAME.search(entry.name) or starts_as_trace(store, entry):
                paths.append(join(store.location, entry.key))
    if not paths:
        return None
    paths.sort()
    named = ", ".join(paths[:_NAMED]) + (f" and {len(paths) - _NAMED:,} more" if len(paths) > _NAMED else "")
    message = f"found {format_count(len(paths), 'trace')} that TensorBoard cannot show without an import: {named}"
    fix = f"make a run of each, like this: {command_line('import', paths[0], '--logdir', logdir)}"
    return message, f"download them, and {fix.replace(paths[0], 'FILE')}" if store.remote else fix
