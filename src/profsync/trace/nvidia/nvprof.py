"""Reads what `nvprof -o` writes."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from profsync.trace.builder import NO_TIME, Builder, open_scratch
from profsync.trace.kernel_names import short_name
from profsync.trace.model import Progress, Trace
from profsync.trace.nvidia.cupti import ACTIVITY, KERNEL_COLUMNS, STREAM_COLUMNS, Database, Row, Timeline, open_database

_INSTANT, _START, _END = 1, 2, 4  # A marker's flags.
_PROCESS, _THREAD = 1, 2  # What an objectId identifies.
_NO_STRING = "-- null --"
_KERNEL_TABLES = (ACTIVITY + "KERNEL", ACTIVITY + "CONCURRENT_KERNEL", ACTIVITY + "CDP_KERNEL")
_OVERHEADS = {1: "Driver compiler", 1 << 16: "Buffer flush", 2 << 16: "Instrumentation", 3 << 16: "Profiler resources"}

# The file gives an API call only as one of CUPTI's callback ids. These are the usual ones.
_CALLS = {
    "RUNTIME": """
        3 cudaGetDeviceCount  4 cudaGetDeviceProperties  8 cudaConfigureCall  9 cudaSetupArgument  10 cudaGetLastError
        11 cudaPeekAtLastError  13 cudaLaunch  15 cudaFuncGetAttributes  16 cudaSetDevice  17 cudaGetDevice
        20 cudaMalloc  22 cudaFree  25 cudaMallocHost  26 cudaFreeHost  27 cudaHostAlloc  30 cudaMemGetInfo
        31 cudaMemcpy  32 cudaMemcpy2D  39 cudaMemcpyToSymbol  41 cudaMemcpyAsync  44 cudaMemcpy2DAsync  49 cudaMemset
        51 cudaMemsetAsync  55 cudaBindTexture  58 cudaUnbindTexture  126 cudaThreadSynchronize  129 cudaStreamCreate
        130 cudaStreamDestroy  131 cudaStreamSynchronize  132 cudaStreamQuery  133 cudaEventCreate
        134 cudaEventCreateWithFlags  135 cudaEventRecord  136 cudaEventDestroy  137 cudaEventSynchronize
        138 cudaEventQuery  139 cudaEventElapsedTime  147 cudaStreamWaitEvent  151 cudaPointerGetAttributes
        152 cudaHostRegister  161 cudaMemcpyPeerAsync  164 cudaDeviceReset  165 cudaDeviceSynchronize
        198 cudaStreamCreateWithFlags  200 cudaDeviceGetAttribute  201 cudaStreamDestroy
        202 cudaStreamCreateWithPriority  206 cudaMallocManaged  211 cudaLaunchKernel
        251 cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags  252 cudaMemPrefetchAsync
        273 cudaFuncSetAttribute  311 cudaGraphLaunch
    """,
    "DRIVER": """
        1 cuInit  3 cuDeviceGet  4 cuDeviceGetCount  5 cuDeviceGetName  9 cuDeviceGetAttribute  17 cuCtxSynchronize
        23 cuModuleGetFunction  118 cuEventCreate  119 cuEventRecord  120 cuEventQuery  121 cuEventSynchronize
        126 cuStreamSynchronize  220 cuMemsetD32Async  243 cuMemAlloc  245 cuMemFree  276 cuMemcpyHtoD
        277 cuMemcpyHtoDAsync  278 cuMemcpyDtoH  279 cuMemcpyDtoHAsync  280 cuMemcpyDtoD  281 cuMemcpyDtoDAsync
        295 cuStreamWaitEvent  303 cuCtxSetCurrent  304 cuCtxGetCurrent  307 cuLaunchKernel
    """,
}


def _ids(row: Row) -> tuple[int | None, int | None]:
    """Return the pid and the tid in an objectId, the tid cut to the 32 bits that API calls keep of it."""
    blob = row["objectId"]
    if row["objectKind"] not in (_PROCESS, _THREAD, None) or not isinstance(blob, bytes) or len(blob) < 8:
        return None, None
    pid, tid = struct.unpack_from("<II", blob)
    return pid or None, tid if tid and row["objectKind"] != _PROCESS else None


def _string(row: Row, column: str) -> str:
    return "" if row[column] in (None, _NO_STRING) else str(row[column])


def _read_names(database: Database, timeline: Timeline) -> None:
    for row in database.rows(ACTIVITY + "NAME", "objectKind", strings="name", raw="objectId"):
        pid, tid = _ids(row)
        if name := _string(row, "name"):
            if row["objectKind"] == _PROCESS:
                timeline.process_names[pid] = name
            elif row["objectKind"] == _THREAD:
                timeline.thread_names[pid, tid] = name


def _read_markers(timeline: Timeline) -> None:
    def parts(row: Row) -> tuple[str, int, dict[str, Any]]:
        domain = _string(row, "domain")
        return _string(row, "name"), row["timestamp"], {"domain": domain} if domain else {}

    starts: dict[tuple[int | None, int], list[Row]] = {}
    columns = {"strings": "name domain", "raw": "objectId", "order": "timestamp flags"}
    for row in timeline.rows(ACTIVITY + "MARKER", "flags timestamp id objectKind", **columns):
        pid, tid = _ids(row)
        key, flags = (pid, row["id"]), row["flags"] or _INSTANT
        if row["timestamp"] is None:
            timeline.builder.dropped[NO_TIME] += 1
        elif flags & _START:
            starts.setdefault(key, []).append(row)
        elif not flags & _END:
            name, time, args = parts(row)
            timeline.add_nvtx(pid, tid, name, time, None, args)
        elif key in starts:
            start = starts[key].pop()
            if not starts[key]:
                del starts[key]
            name, time, args = parts(start)
            timeline.add_nvtx(pid, tid if _ids(start)[1] == tid else None, name, time, row["timestamp"], args)
        else:
            timeline.builder.dropped["NVTX ends with no start"] += 1
    for (pid, _), rows in starts.items():
        for row in rows:
            timeline.add_unfinished_nvtx(pid, *parts(row))


def _read_calls(timeline: Timeline) -> set[int | None]:
    """Returns the processes that made calls."""
    pids = set()
    for api, listing in _CALLS.items():
        words = listing.split()
        names = dict(zip(map(int, words[::2]), words[1::2], strict=True))
        for row in timeline.rows(ACTIVITY + api, "start end cbid processId threadId correlationId returnValue"):
            pids.add(row["processId"])
            track = timeline.thread(row["processId"], (row["threadId"] or 0) & 0xFFFFFFFF or None)
            timeline.add(track, row, names.get(row["cbid"]) or f"CUDA {api.lower()} call {row['cbid']}", api.lower())
    return pids


def _read_gpu(database: Database, timeline: Timeline) -> None:
    for table in _KERNEL_TABLES:
        for row in timeline.rows(table, f"{STREAM_COLUMNS} {KERNEL_COLUMNS}", strings="name"):
            name = _string(row, "name") or "kernel"
            timeline.add_kernel(None, row, name, short_name(name))
    for table in ("MEMCPY", "MEMCPY2"):
        for row in timeline.rows(ACTIVITY + table, f"{STREAM_COLUMNS} copyKind bytes"):
            timeline.add_copy(None, row)
    for row in timeline.rows(ACTIVITY + "MEMSET", f"{STREAM_COLUMNS} bytes"):
        timeline.add_memset(None, row)


@contextmanager
def open_nvprof(path: Path, progress: Progress) -> Iterator[Trace]:
    with open_scratch() as scratch:
        with open_database(path) as database:
            timeline = Timeline(database, Builder(scratch), progress)
            _read_names(database, timeline)
            _read_markers(timeline)
            pids = _read_calls(timeline)
            _read_gpu(database, timeline)
            only_pid = pids.pop() if len(pids) == 1 else None
            for row in timeline.rows(ACTIVITY + "SYNCHRONIZATION", f"{STREAM_COLUMNS} type"):
                timeline.add_wait(only_pid, row, row["type"])
            for row in timeline.rows(ACTIVITY + "OVERHEAD", "start end overheadKind objectKind", raw="objectId"):
                timeline.add_overhead(_ids(row)[0], row, _OVERHEADS.get(row["overheadKind"], "Profiler overhead"))
        yield timeline.finish()
