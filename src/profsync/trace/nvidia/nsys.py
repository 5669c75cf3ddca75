"""Reads what `nsys export --type sqlite` writes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from profsync.trace.builder import NO_TIME, Builder, open_scratch
from profsync.trace.model import Progress, Trace
from profsync.trace.nvidia.cupti import ACTIVITY, KERNEL_COLUMNS, STREAM_COLUMNS, Database, Row, Timeline, open_database

# Values of NVTX_EVENTS.eventType. The second of each pair is the same thing imported from a text file.
_MARKS, _START_END_RANGES = (34, 65), (60, 71)
_NAMES_THREAD, _NAMES_DOMAIN = 39, 75
_NOT_EVENTS = (33, _NAMES_THREAD, 64, 72, 73, 74, _NAMES_DOMAIN, 76, 97, 98, 99)
_PAYLOADS = "uint64Value int64Value doubleValue uint32Value int32Value floatValue jsonText"
_OVERHEAD_TABLES = ("PROFILER_OVERHEAD", ACTIVITY + "OVERHEAD")


def _ids(global_id: int | None) -> tuple[int | None, int | None]:
    """Return the pid and the tid."""
    return (global_id >> 24 & 0xFFFFFF or None, global_id & 0xFFFFFF or None) if global_id else (None, None)


def _pid(row: Row) -> int | None:
    return _ids(row["globalPid"])[0]


def _nvtx_text(row: Row) -> str:
    text = row["text"] or row["textId"] or ""
    return text.decode(errors="replace") if isinstance(text, bytes) else str(text)


def _read_names(database: Database, timeline: Timeline) -> None:
    for row in database.rows("ThreadNames", "globalTid", strings="nameId"):
        if row["nameId"]:
            timeline.thread_names[_ids(row["globalTid"])] = row["nameId"]
    for row in database.rows("PROCESSES", "globalPid", raw="name"):
        if row["name"]:
            timeline.process_names[_pid(row)] = str(row["name"])


def _read_nvtx(database: Database, timeline: Timeline) -> None:
    domains = {}
    for row in database.rows("NVTX_EVENTS", "eventType globalTid domainId", strings="textId", raw="text"):
        if row["eventType"] == _NAMES_DOMAIN:
            domains[_ids(row["globalTid"])[0], row["domainId"]] = _nvtx_text(row)
        elif row["eventType"] == _NAMES_THREAD:
            timeline.thread_names[_ids(row["globalTid"])] = _nvtx_text(row)

    numbers = "start end eventType globalTid endGlobalTid domainId category"
    for row in timeline.rows("NVTX_EVENTS", numbers, strings="textId jsonTextId", raw=f"text {_PAYLOADS}"):
        if row["eventType"] in _NOT_EVENTS:
            continue
        pid, tid = _ids(row["globalTid"])
        args: dict[str, Any] = {"category": row["category"]} if row["category"] else {}
        if row["domainId"]:
            args["domain"] = domains.get((pid, row["domainId"])) or f"domain {row['domainId']}"
        for column in (*_PAYLOADS.split(), "jsonTextId"):
            if isinstance(value := row[column], int | str) or (isinstance(value, float) and math.isfinite(value)):
                args["payload"] = value
        if row["start"] is None:
            timeline.builder.dropped[NO_TIME] += 1
        elif row["eventType"] in _MARKS:
            timeline.add_nvtx(pid, tid, _nvtx_text(row), row["start"], None, args)
        elif row["end"] is None or row["end"] < row["start"]:
            timeline.add_unfinished_nvtx(pid, _nvtx_text(row), row["start"], args)
        else:
            # A start/end range belongs to no thread's stack, and may end on another thread.
            tid = None if row["eventType"] in _START_END_RANGES else tid
            timeline.add_nvtx(pid, tid, _nvtx_text(row), row["start"], row["end"], args)


def _read_gpu(timeline: Timeline) -> None:
    common = f"{STREAM_COLUMNS} globalPid"
    for row in timeline.rows(ACTIVITY + "KERNEL", f"{common} {KERNEL_COLUMNS}", strings="demangledName shortName"):
        name = row["demangledName"] or row["shortName"] or "kernel"
        timeline.add_kernel(_pid(row), row, name, row["shortName"] or "")
    for row in timeline.rows(ACTIVITY + "MEMCPY", f"{common} copyKind bytes"):
        timeline.add_copy(_pid(row), row)
    for row in timeline.rows(ACTIVITY + "MEMSET", f"{common} bytes"):
        timeline.add_memset(_pid(row), row)
    for row in timeline.rows(ACTIVITY + "GRAPH_TRACE", f"{common} graphId"):
        timeline.add_graph(_pid(row), row)
    for row in timeline.rows(ACTIVITY + "SYNCHRONIZATION", f"{common} syncType"):
        timeline.add_wait(_pid(row), row, row["syncType"])


def _read_calls(database: Database, timeline: Timeline) -> None:
    """Read each table of named spans on threads: calls to CUDA, the OS runtime, cuBLAS, cuDNN, MPI and others."""
    for table in database.tables:
        if not database.columns(table) >= {"start", "end", "globalTid"} or table == "NVTX_EVENTS":
            continue
        if not database.columns(table) & {"nameId", "textId"}:
            continue
        category = table.removeprefix(ACTIVITY).lower()
        for row in timeline.rows(table, "start end globalTid correlationId returnValue", strings="nameId textId"):
            pid, tid = _ids(row["globalTid"])
            name = row["nameId"] or row["textId"] or table
            if table in _OVERHEAD_TABLES:
                timeline.add_overhead(pid, row, name)
            else:
                timeline.add(timeline.thread(pid, tid), row, name, category)


@contextmanager
def open_nsys(path: Path, progress: Progress) -> Iterator[Trace]:
    with open_scratch() as scratch:
        with open_database(path) as database:
            timeline = Timeline(database, Builder(scratch), progress)
            _read_names(database, timeline)
            _read_nvtx(database, timeline)
            _read_calls(database, timeline)
            _read_gpu(timeline)
            starts = [row["utcEpochNs"] or 0 for row in database.rows("TARGET_INFO_SESSION_START_TIME", "utcEpochNs")]
        yield timeline.finish(max(starts, default=0))
