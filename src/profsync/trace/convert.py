"""Converts a trace of any format to an XPlane or to Chrome JSON."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import BinaryIO

import numpy as np
from isal import isal_zlib

from profsync import limits
from profsync.errors import Code, TraceError, UsageError
from profsync.names import random_id
from profsync.results import ConvertResult
from profsync.trace.chrome.writer import ChromeWriter
from profsync.trace.detect import Format, detect_format, open_trace
from profsync.trace.layout import untangle
from profsync.trace.model import PS_PER_NS, Batch, Progress, Trace
from profsync.trace.xplane.schema import TASK_PLANE
from profsync.trace.xplane.writer import XPlaneWriter
from profsync.units import format_count, parse_time
from profsync.writeback import with_writeback

_ENDINGS = {".pb": Format.xplane, ".json": Format.chrome, ".json.gz": Format.chrome}
_PS_PER_MS = 10**9
_MOST_SHIFT_NS = 86400 * 10**9
_FOREVER = 2**63 - 1


def convert(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    start: str | timedelta | None = None,
    end: str | timedelta | None = None,
    max_json_bytes: int = limits.JSON_BYTES,
    progress: Progress | None = None,
    origin_ns: int | None = None,
) -> ConvertResult:
    """Convert an XPlane, Chrome JSON, or an Nsight Systems or nvprof database.

    The target's name sets its format: `.xplane.pb`, `.json` or `.json.gz`. It appears whole or not at all, replacing
    any file of that name but the source. `start` and `end`, such as "100ms", are on the viewer's time axis, and keep
    the events that touch that window. `progress` is called with the share done, from 0 to 1. `origin_ns` puts the
    axis's zero at that time since the epoch, so that traces of one capture line up.

    Raises `UsageError`, `TraceError` if the source is not a whole trace with events, and `OSError`.
    """
    source, target = Path(source), Path(target)
    output_format, window = _format_for(target), _window(start, end)
    input_format = detect_format(source)
    _check_target(source, target)
    report = progress or (lambda share: None)
    reading = 0.0 if input_format is Format.xplane else 0.7

    with (
        _whole_file(target) as file,
        open_trace(source, max_json_bytes=max_json_bytes, progress=lambda share: report(share * reading)) as trace,
    ):
        trace = trace if origin_ns is None else _shifted(trace, origin_ns, source)
        chosen = _cut(trace, *window) if window else trace
        # Perfetto drops spans that do not nest. TensorBoard only overdraws them, so a thread's own can stay there.
        all_tracks = output_format is Format.chrome or input_format in (Format.nsys, Format.nvprof)
        tangled = np.array([all_tracks or track.concurrent for track in chosen.tracks], bool)
        laid_out = _reporting(untangle(chosen, tangled), lambda share: report(reading + share * (1 - reading)))
        writer = XPlaneWriter(laid_out) if output_format is Format.xplane else ChromeWriter(laid_out)
        blocks = _gzipped(writer.blocks()) if target.name.lower().endswith(".gz") else writer.blocks()
        file.writelines(with_writeback(file.fileno(), blocks))
        dropped = dict(Counter(trace.dropped) + Counter(writer.dropped))
        if not writer.events:
            raise _nothing_in_window(trace, source) if window else _no_events(source, dropped)
        size = file.tell()
    report(1.0)

    warnings = [*trace.remarks, *(f"the profiler reported: {note}" for note in (*trace.errors, *trace.warnings))]
    if added := len(laid_out.tracks) - len(trace.tracks):
        warnings.append(
            f'spans that partly overlap others are on {format_count(added, "extra track")}, named "overlap"'
        )
    formats = (input_format.value, output_format.value)
    return ConvertResult(
        str(source), str(target), *formats, writer.events, size, dropped, tuple(warnings), origin_ns=trace.origin_ns
    )


def _format_for(target: Path) -> Format:
    for ending, format_ in _ENDINGS.items():
        if target.name.lower().endswith(ending):
            return format_
    raise UsageError(
        f"the name {target} does not say which format to write",
        "end it in .xplane.pb for TensorBoard, or in .json or .json.gz for Perfetto",
    )


def _check_target(source: Path, target: Path) -> None:
    if not target.parent.is_dir():
        raise UsageError(f"there is no folder {target.parent} to write {target.name} in", "create the folder first")
    if target.exists() and target.samefile(source):
        raise UsageError(f"the output {target} is the input", "give the output another name")
    if target.exists() and not target.is_file():
        raise UsageError(f"the output {target} exists and is not a regular file", "give the output another name")


def _window(start: str | timedelta | None, end: str | timedelta | None) -> tuple[int, int] | None:
    """Return picoseconds on the viewer's time axis. A window includes its start and not its end."""
    if start is None and end is None:
        return None
    first = 0 if start is None else round(parse_time(start, "--start") * 1e9) * 1000
    last = _FOREVER if end is None else round(parse_time(end, "--end") * 1e9) * 1000
    if end is not None and last <= first:
        raise UsageError("--end is not after --start", "write them like --start 1s --end 1.5s")
    return min(first, _FOREVER), min(last, _FOREVER)


def _shifted(trace: Trace, origin_ns: int, source: Path) -> Trace:
    shift = trace.origin_ns - origin_ns
    if not 0 <= shift <= _MOST_SHIFT_NS:
        message = f"{source} starts at {trace.origin_ns} ns, which is not within a day after origin_ns"
        raise UsageError(message, "give the start of the earliest trace of the same capture, or no origin_ns")
    # The writer makes this plane anew, with the new start.
    planes = [replace(plane, stats={}, verbatim=None) if plane.name == TASK_PLANE else plane for plane in trace.planes]

    def batches() -> Iterator[Batch]:
        return (replace(batch, start=batch.start + shift * PS_PER_NS) for batch in trace.batches())

    return replace(trace, planes=planes, batches=batches, origin_ns=origin_ns)


def _cut(trace: Trace, start: int, end: int) -> Trace:
    """Keep the events that touch the window. They stay whole, so that every duration is still true."""

    def batches() -> Iterator[Batch]:
        for batch in trace.batches():
            yield batch.where((batch.start < end) & ((batch.start >= start) | (batch.start + batch.duration > start)))

    return replace(trace, batches=batches)


def _nothing_in_window(trace: Trace, source: Path) -> TraceError:
    extents = [
        (int(batch.start.min()), int((batch.start + batch.duration).max())) for batch in trace.batches() if len(batch)
    ]
    first, last = min((start for start, _ in extents), default=0), max((end for _, end in extents), default=0)
    return TraceError(
        Code.NO_EVENTS,
        f"{source} has no events between --start and --end",
        f"its events run from {first / _PS_PER_MS:.3f}ms to {last / _PS_PER_MS:.3f}ms: choose a window that meets some",
    )


def _no_events(source: Path, dropped: dict[str, int]) -> TraceError:
    others = ", ".join(f"{what}: {count:,}" for what, count in dropped.items())
    return TraceError(
        Code.NO_EVENTS,
        f"{source} has no events" + (f" that can be shown ({others})" if others else ""),
        "record again while the program is doing work",
    )


def _reporting(trace: Trace, progress: Progress) -> Trace:
    def batches() -> Iterator[Batch]:
        done = 0
        for batch in trace.batches():
            yield batch
            done += len(batch)
            progress(done / max(trace.rows, 1))

    return replace(trace, batches=batches)


def _gzipped(blocks: Iterable[bytes]) -> Iterator[bytes]:
    # This header holds no time or name, so the same input gives the same bytes.
    packer = isal_zlib.compressobj(2, wbits=16 + isal_zlib.MAX_WBITS)
    yield from map(packer.compress, blocks)
    yield packer.flush()


@contextmanager
def _whole_file(target: Path) -> Iterator[BinaryIO]:
    # The viewer ignores a dotted name with this ending, so the target can be in a run that it has open.
    staged = target.with_name(f".profsync-{random_id(8)}.partial")
    try:
        with open(staged, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(staged, target)
    except OSError as error:
        if error.errno and error.filename in (None, str(staged)):
            error.filename = str(target)
        raise
    finally:
        staged.unlink(missing_ok=True)
