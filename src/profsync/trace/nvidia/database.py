"""Read-only access to the SQLite files of NVIDIA's profilers, whose tables and columns vary by version and by use."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from profsync import limits
from profsync.errors import Code, TraceError
from profsync.trace import framing

Row = dict[str, Any]

# Each profiler's table of strings, and that table's key.
_STRINGS = {"nsys": ("StringIds", "id"), "nvprof": ("StringTable", "_id_")}


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Database:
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
    raise TraceError(
        Code.NOT_A_TRACE,
        f"{path} is a SQLite database, but from neither Nsight Systems nor nvprof",
        "give a file made by `nsys export --type sqlite` or by `nvprof -o`",
    )
