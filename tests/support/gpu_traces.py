"""Stand-ins for what GPU profilers write, in their own schemas: recording the real thing needs a GPU."""

import json
import sqlite3
import struct
from contextlib import closing

PID, TID = 4242, 4243
EPOCH_NS = 1_700_000_000_123_456_789
CUPTI = "CUPTI_ACTIVITY_KIND_"


def write_database(path, tables):
    """`tables` maps each name to its rows, as dicts. A table has the columns that its rows mention."""
    with closing(sqlite3.connect(path)) as database, database:
        for table, rows in tables.items():
            columns = list(dict.fromkeys(column for row in rows for column in row))
            database.execute(f"CREATE TABLE {table} ({', '.join(f'[{column}]' for column in columns)})")
            values = [[row.get(column) for column in columns] for row in rows]
            database.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(columns))})", values)
    return path


def global_id(pid=PID, tid=TID):
    return 1 << 48 | pid << 24 | tid


def nvtx_row(text, start, end, event_type=59, **more):
    return {"start": start, "end": end, "eventType": event_type, "text": text, "globalTid": global_id()} | more


def nsys_database(path, **tables):
    """Two nested NVTX ranges, and a launch, its kernel and a copy on GPU 1. Keywords add or replace tables."""
    strings = ["python", "forward", "cudaLaunchKernel", "void gemm<float>(float*)", "gemm"]
    stream = {"deviceId": 1, "streamId": 7, "globalPid": global_id(tid=0)}
    shape = {"gridX": 4, "gridY": 1, "gridZ": 1, "blockX": 128, "blockY": 1, "blockZ": 1}
    usual = {
        "StringIds": [{"id": id_, "value": value} for id_, value in enumerate(strings)],
        "TARGET_INFO_SESSION_START_TIME": [{"utcEpochNs": EPOCH_NS}],
        "ThreadNames": [{"nameId": 0, "globalTid": global_id()}],
        "NVTX_EVENTS": [nvtx_row("step", 1001, 9001), nvtx_row(None, 2002, 5002, textId=1)],
        CUPTI + "RUNTIME": [{"start": 3003, "end": 3503, "globalTid": global_id(), "correlationId": 9, "nameId": 2}],
        CUPTI + "KERNEL": [
            {"start": 4004, "end": 6004, "correlationId": 9, "demangledName": 3, "shortName": 4} | stream | shape
        ],
        CUPTI + "MEMCPY": [{"start": 7007, "end": 8007, "copyKind": 2, "bytes": 64} | stream],
    }
    return write_database(path, usual | tables)


def marker_row(id_, flags, time, name=0, tid=0xEADC3740):
    thread = {"objectKind": 2, "objectId": struct.pack("<IQ", PID, tid)}
    return {"flags": flags, "timestamp": EPOCH_NS + time, "id": id_, "name": name} | thread


def nvprof_database(path, **tables):
    """Two nested NVTX ranges, and a launch and its kernel. The thread's id is negative in its API calls."""
    strings = ["-- null --", "step", "forward", "_Z4gemmPf"]
    call = {"cbid": 211, "processId": PID, "threadId": 0xEADC3740 - 2**32, "correlationId": 9}
    markers = [marker_row(1, 2, 0, 1), marker_row(2, 2, 1001, 2), marker_row(2, 4, 4001), marker_row(1, 4, 8000)]
    usual = {
        "StringTable": [{"_id_": id_, "value": value} for id_, value in enumerate(strings)],
        CUPTI + "MARKER": markers,
        CUPTI + "RUNTIME": [{"start": EPOCH_NS + 2002, "end": EPOCH_NS + 2502} | call],
        CUPTI + "CONCURRENT_KERNEL": [
            {"start": EPOCH_NS + 3003, "end": EPOCH_NS + 5003, "deviceId": 0, "streamId": 7, "name": 3}
        ],
    }
    return write_database(path, usual | tables)


def pytorch_json(path):
    """An op, its launch and its kernel on GPU 2, a flow between those two, the profiler's own span, and an instant."""
    base = 3603029046000
    cpu, gpu = {"pid": PID, "tid": PID}, {"pid": 2, "tid": 7}
    events = [
        cpu | {"ph": "X", "cat": "cpu_op", "name": "aten::mm", "ts": base + 0.755, "dur": 22.534},
        cpu | {"ph": "X", "cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": base + 2, "dur": 5},
        cpu | {"ph": "s", "cat": "ac2g", "name": "ac2g", "id": 6, "ts": base + 2},
        gpu | {"ph": "X", "cat": "kernel", "name": "gemm", "ts": base + 9.001, "dur": 7, "args": {"grid": [4, 1, 1]}},
        gpu | {"ph": "f", "cat": "ac2g", "name": "ac2g", "id": 6, "ts": base + 9.001, "bp": "e"},
        cpu | {"ph": "M", "name": "process_name", "args": {"name": "python"}},
        cpu | {"ph": "M", "name": "process_labels", "args": {"labels": "CPU"}},
        gpu | {"ph": "M", "name": "process_name", "args": {"name": "python"}},
        gpu | {"ph": "M", "name": "process_labels", "args": {"labels": "GPU 2"}},
        gpu | {"ph": "M", "name": "thread_name", "args": {"name": "stream 7 "}},
        {"ph": "X", "name": "PyTorch Profiler (0)", "pid": "Spans", "tid": "PyTorch Profiler", "ts": base, "dur": 30},
        {"ph": "i", "s": "g", "name": "Record Window End", "pid": "", "tid": "", "ts": base + 31},
    ]
    before = {"schemaVersion": 1, "deviceProperties": [{"id": 0}], "baseTimeNanoseconds": 1775078550000000000}
    path.write_text(json.dumps(before | {"traceEvents": events, "traceName": "trace.json"}, indent=2))
    return path
