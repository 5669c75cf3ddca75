"""What the Nsight Systems and nvprof readers share: both store CUPTI's activity records in SQLite."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from profsync import limits
from profsync.errors import Code, TraceError
from profsync.trace import framing
from profsync.trace.builder import NO_TIME, Builder, Index
from profsync.trace.model import NVTX, Kind, Plane, Process, Progress, Trace, Track
from profsync.units import format_count

Row = dict[str, Any]

# Each profiler's table of strings, and that table's key.
_STRINGS = {"nsys": ("StringIds", "id"), "nvprof": ("StringTable", "_id_")}

ACTIVITY = "CUPTI_ACTIVITY_KIND_"
KERNEL_COLUMNS = "gridX gridY gridZ blockX blockY blockZ registersPerThread staticSharedMemory dynamicSharedMemory"
STREAM_COLUMNS = "start end deviceId streamId correlationId"

_COPIES = ("", "H2D", "D2H", "H2A", "A2H", "A2A", "A2D", "D2A", "D2D", "H2H", "P2P", "H2D", "D2H", "D2D")
_WAITS = {1: "Event sync", 2: "Stream wait event", 3: "Stream sync", 4: "Context sync"}
_ARG_NAMES = {
    "correlationId": "correlation_id",
    "bytes": "bytes",
    "returnValue": "return_value",
    "registersPerThread": "registers_per_thread",
    "staticSharedMemory": "static_shared_memory",
    "dynamicSharedMemory": "dynamic_shared_memory",
}


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Database:
    """Read-only access to a file whose tables and columns vary by version and by use."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        # Only stored tables: a view or a virtual table could compute for ever.
        stored = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0")
        self.tables = sorted(str(name) for (name,) in stored)
        self.producer = next((name for name, (table, _) in _STRINGS.items() if table in self.tables), None)
        if not self.producer and "NVTX_EVENTS" in self.tables:
            self.producer = "nsys"

    def columns(self, table: str) -> set[str]:
        if table not in self.tables:
            return set()
        return {column[1] for column in self._connection.execute(f"PRAGMA table_info({_quoted(table)})")}

    def count(self, table: str) -> int:
        return int(self._connection.execute(f"SELECT count(*) FROM {_quoted(table)}").fetchone()[0])

    def rows(self, table: str, numbers: str, *, strings: str = "", raw: str = "", order: str = "") -> Iterator[Row]:
        """Select columns, named with spaces between. One that the file lacks is None, and a missing table is empty.

        `numbers` come as integers, `strings` are looked up in the table of strings, and `raw` come as they are.
        """
        if not (present := self.columns(table)):
            return
        lookup, key = _STRINGS[self.producer or "nsys"]
        selected = {name: f"CAST(t.{_quoted(name)} AS INTEGER)" for name in numbers.split() if name in present}
        selected |= {name: f"t.{_quoted(name)}" for name in raw.split() if name in present}
        query = f"FROM {_quoted(table)} t"
        for number, name in enumerate(strings.split()):
            if name in present and lookup in self.tables:
                selected[name] = f"CAST(s{number}.value AS TEXT)"
                query += f" LEFT JOIN {lookup} s{number} ON s{number}.{key} = t.{_quoted(name)}"
        if keys := [f"t.{_quoted(name)}" for name in order.split() if name in present]:
            query += f" ORDER BY {', '.join(keys)}"
        names = f"{numbers} {strings} {raw}".split()
        for values in self._connection.execute(f"SELECT {', '.join(selected.get(n, 'NULL') for n in names)} {query}"):
            yield dict(zip(names, values, strict=True))


def _check_whole(path: Path) -> None:
    with open(path, "rb") as file:
        header, size = file.read(100), os.fstat(file.fileno()).st_size
    page_size = int.from_bytes(header[16:18], "big")
    # The count of pages holds only if it was written with the last change.
    pages = int.from_bytes(header[28:32], "big") if header[24:28] == header[92:96] else 0
    expected = max(pages * (65536 if page_size == 1 else page_size), 512)
    if size < expected:
        raise framing.truncated(path, f"it has {size:,} of {expected:,} bytes")


@contextmanager
def open_database(path: Path) -> Iterator[Database]:
    # Even a read-only connection can leave files beside the database, unless told that it cannot change. That would
    # hide what a killed profiler left in its write-ahead log.
    log = Path(f"{path}-wal")
    has_log = log.is_file() and log.stat().st_size > 0
    if not has_log:
        _check_whole(path)
    address = f"{path.resolve().as_uri()}?mode=ro{'' if has_log else '&immutable=1'}"
    try:
        with closing(sqlite3.connect(address, uri=True)) as connection:
            connection.text_factory = lambda raw: raw.decode(errors="replace")
            connection.execute("PRAGMA trusted_schema = OFF")
            if hasattr(connection, "setlimit"):  # Python 3.11 and later.
                connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, limits.JSON_EVENT_BYTES)
            yield Database(connection)
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        message = f"{path} is a damaged SQLite database: {error}"
        raise TraceError(Code.DAMAGED, message, "copy it again as binary, or export it again") from None


def producer_of(path: Path) -> str:
    """Return "nsys" or "nvprof"."""
    with open_database(path) as database:
        if database.producer:
            return database.producer
        if any(table.startswith("rocpd_") for table in database.tables):
            raise TraceError(
                Code.NOT_A_TRACE,
                f"{path} is a rocpd database from AMD's rocprofv3, which profsync does not read",
                f"run `rocpd convert -i FILE.db --output-format pftrace`, then {framing.FROM_PERFETTO}",
            )
    raise TraceError(
        Code.NOT_A_TRACE,
        f"{path} is a SQLite database, but from neither Nsight Systems nor nvprof",
        "give a file made by `nsys export --type sqlite` or by `nvprof -o`",
    )


class Timeline:
    """Puts rows on tracks. A pid or tid is None where the file does not say."""

    def __init__(self, database: Database, builder: Builder, progress: Progress) -> None:
        self.builder = builder
        self.process_names: dict[int | None, str] = {}
        self.thread_names: dict[tuple[int | None, int | None], str] = {}
        self._database, self._progress = database, progress
        self._unread = {
            table: database.count(table)
            for table in database.tables
            if database.columns(table) & {"start", "timestamp"}
        }
        self._total, self._done = sum(self._unread.values()) + 1, 0
        # By device (None on the host), pid, tid or stream, and what the track is for if not the thread's own calls.
        self._tracks: Index[tuple[int | None, int | None, int | None, str]] = Index()
        self._unfinished: list[tuple[int | None, str, int, dict[str, Any]]] = []

    def rows(self, table: str, numbers: str, **columns: str) -> Iterator[Row]:
        """Read a table of events. The rows of those that nobody reads are counted as dropped."""
        self._unread.pop(table, None)
        for row in self._database.rows(table, numbers, **columns):
            self._done += 1
            if self._done % 8192 == 0:
                self._progress(min(self._done / self._total, 1.0))
            yield row

    def thread(self, pid: int | None, tid: int | None, purpose: str = "") -> int:
        return self._tracks[None, pid, tid, purpose]

    def add(self, track: int, row: Row, name: str, category: str, shown: str = "", **args: Any) -> None:
        start, end = row["start"], row["end"]
        if start is None or (start == 0 and not end):  # CUPTI writes zeros for work that it could not time.
            self.builder.dropped[NO_TIME] += 1
            return
        args |= {arg: row[column] for column, arg in _ARG_NAMES.items() if row.get(column) is not None}
        name_index = self.builder.names[name, "" if shown == name else shown, category]
        self.builder.add(track, Kind.INSTANT if end is None else Kind.SPAN, name_index, start, (end or 0) - start, args)

    def add_kernel(self, pid: int | None, row: Row, name: str, shown: str) -> None:
        shapes = {shape: [row[shape + axis] for axis in "XYZ"] for shape in ("grid", "block")}
        args = {shape: ",".join(map(str, sizes)) for shape, sizes in shapes.items() if None not in sizes}
        self.add(self._stream(pid, row), row, name, "kernel", shown, **args)

    def add_copy(self, pid: int | None, row: Row) -> None:
        direction = _COPIES[row["copyKind"]] if row["copyKind"] in range(len(_COPIES)) else ""
        self.add(self._stream(pid, row), row, f"Memcpy{direction}", "memcpy")

    def add_memset(self, pid: int | None, row: Row) -> None:
        self.add(self._stream(pid, row), row, "Memset", "memset")

    def add_graph(self, pid: int | None, row: Row) -> None:
        self.add(self._stream(pid, row), row, f"CUDA graph {row['graphId']}", "kernel")

    def add_wait(self, pid: int | None, row: Row, type_: int | None) -> None:
        track = self.thread(pid, None, "CUDA synchronization")
        self.add(track, row, _WAITS.get(type_ or 0, "Sync"), "sync", stream=row["streamId"] or 0)

    def add_overhead(self, pid: int | None, row: Row, name: str) -> None:
        self.add(self.thread(pid, None, "Profiler overhead"), row, name, "overhead")

    def add_nvtx(
        self, pid: int | None, tid: int | None, name: str, start: int, end: int | None, args: dict[str, Any]
    ) -> None:
        """Add a range, or with no end a mark. Each domain has its own stack of ranges, and so its own track."""
        purpose = "NVTX" if tid is None else f"NVTX {args['domain']}" if "domain" in args else ""
        kind, duration = (Kind.INSTANT, 0) if end is None else (Kind.SPAN, end - start)
        self.builder.add(
            self.thread(pid, tid, purpose), kind, self.builder.names[name, "", NVTX], start, duration, args
        )

    def add_unfinished_nvtx(self, pid: int | None, name: str, start: int, args: dict[str, Any]) -> None:
        self._unfinished.append((pid, name, start, args))

    def _stream(self, pid: int | None, row: Row) -> int:
        return self._tracks[max(row["deviceId"] or 0, 0), pid, row["streamId"], ""]

    def finish(self, epoch_ns: int = 0) -> Trace:
        remarks = []
        if self._unfinished:
            last = max(self.builder.last_ns(), *(start for _, _, start, _ in self._unfinished))
            for pid, name, start, args in self._unfinished:
                track, name_index = self.thread(pid, None, "NVTX with no end"), self.builder.names[name, "", NVTX]
                self.builder.add(track, Kind.SPAN, name_index, start, last - start, args | {"unfinished": 1})
            count = format_count(len(self._unfinished), "NVTX range")
            remarks.append(f"no end was recorded for {count}: each is shown until the trace ends, on a separate track")
        self.builder.dropped.update({f"rows of {table}": count for table, count in self._unread.items() if count})
        owners: Index[tuple[int | None, int | None]] = Index()  # By device, or on the host by pid.
        # nvprof does not say whose a kernel is, and records one process to a file.
        pids = {pid: number for number, pid in enumerate(dict.fromkeys(key[1] for key in self._tracks if key[1]))}
        tracks = [
            replace(
                self._track(owners[device, pid if device is None else None], device, pid, tid, purpose),
                process=pids.get(pid or 0, 0),
            )
            for device, pid, tid, purpose in self._tracks
        ]
        planes, processes = (
            [self._plane(*owner) for owner in owners],
            [Process(self._plane(None, pid).name) for pid in pids],
        )
        return self.builder.finish(planes, tracks, processes, epoch_ns=epoch_ns, remarks=remarks)

    def _plane(self, device: int | None, pid: int | None) -> Plane:
        if device is not None:
            return Plane(f"/device:GPU:{device}", device, f"GPU:{device}")
        if pid is None:
            return Plane("unknown process", -1)
        return Plane(self.process_names.get(pid) or f"process {pid}", pid)

    def _track(self, plane: int, device: int | None, pid: int | None, tid: int | None, purpose: str) -> Track:
        if tid is None:
            return Track(plane, -1, purpose or "unknown thread", concurrent=True)
        if device is not None:
            return Track(plane, tid, f"Stream #{tid}" + ("" if pid is None else f" (process {pid})"))
        name = " ".join(
            filter(None, (self.thread_names.get((pid, tid), "thread"), str(tid), purpose and f"({purpose})"))
        )
        return Track(plane, tid, name)
