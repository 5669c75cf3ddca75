"""What vLLM and SGLang have in common as kinds of server."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path

from profsync.workers.base import Command, Endpoint, Kind, Worker
from profsync.workers.connection import Connection
from profsync.workers.kinds.llm.cost import BYTES_PER_EVENT, DEFAULT_MAX_PAUSE
from profsync.workers.kinds.llm.engine import PAGE, Engine
from profsync.workers.server import Server, storable_flags

_FILE_BYTES_PER_EVENT = 18


class LlmKind(Kind):
    """Only `flags` are stored, and only with a number or no value, since any other word may be a secret."""

    scheme = "http"
    max_pause = DEFAULT_MAX_PAUSE
    sets_own_times = True
    fastest_growth = 0  # A session makes a trial of its own, and fits its steps into the room.
    flags: tuple[str, ...]

    @abstractmethod
    def recognise(self, endpoint: Endpoint, connection: Connection) -> Engine | None: ...

    def connect(self, endpoint: Endpoint) -> Worker | None:
        from profsync.workers.kinds.llm.session import LlmWorker

        connection, engine = Connection(endpoint), None
        try:
            engine = self.recognise(endpoint, connection)
        finally:
            if engine is None:
                connection.close()
        return LlmWorker(self, engine) if engine else None

    def growth(self, files: Mapping[str, Path], events: int | None) -> int:
        events = events or sum(path.stat().st_size for path in files.values()) // _FILE_BYTES_PER_EVENT
        return events * BYTES_PER_EVENT

    def settings(self, command: Command) -> Server:
        return Server(flags=storable_flags(command.words, self.flags))

    def page(self, command: Command, port: int) -> tuple[int, str] | None:
        return port, PAGE
