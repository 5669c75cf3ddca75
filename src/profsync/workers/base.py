"""What a capture needs from a worker, however it is reached."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from profsync.errors import CaptureError, Code
from profsync.workers.server import Server

Via = Literal["reply", "spool", "kubectl"]

MORE_THREADS = "raise the server's --grpc_max_threads, of which a capture takes one"


class OutOfThreads(CaptureError):
    """A window holds one of the server's few gRPC threads. If it was `refused`, it cost the server nothing."""

    refused: bool


def out_of_threads(message: str, *, refused: bool) -> OutOfThreads:
    error = OutOfThreads(Code.BUSY, message, MORE_THREADS + ("" if refused else "; or give --despite-rejections"))
    error.refused = refused
    return error


@dataclass(frozen=True)
class Levels:
    host: int = 2
    device: int = 1
    python: int = 0


class Destination(Protocol):
    """Where a window's files must end up. A worker that shares the spool writes them itself, under `worker_root`."""

    worker_root: str

    def save(self, suffix: str, data: bytes) -> None: ...

    def files(self) -> dict[str, Path]: ...


@dataclass(frozen=True, kw_only=True)
class Window:
    """One stretch of time to record. `timeout` is how long the worker may collect after it.

    `start_at` is on the wall clock, and without it the window begins at once.
    """

    seconds: float
    run: str
    host: str
    levels: Levels
    destination: Destination
    timeout: float
    start_at: float | None = None


@dataclass(frozen=True)
class Collected:
    """One host's files, by suffix. A trace is among them, but no one has checked it yet."""

    files: dict[str, Path]
    via: Via
    warnings: tuple[str, ...] = ()
    server: Server | None = None


class Session(Protocol):
    """A window that is being recorded."""

    def is_rejecting(self) -> bool:
        """Has the server run out of threads? It never blocks: each call asks, and tells the answer to the last."""

    def stop(self) -> bool:
        """End the window now and keep its data. Return False if this worker cannot."""

    def cancel(self) -> None:
        """Give up. During the window this frees the worker, which writes nothing; after it, the files still come."""

    def wait(self) -> dict[str, Collected]:
        """Return the files by host, or none if nothing happened in the window. Raises CaptureError."""

    def on_end(self, callback: Callable[[], None]) -> None:
        """Call back, from any thread, once `wait` would no longer block."""


class Worker(Protocol):
    """`name` is what messages and receipts call it."""

    name: str

    @property
    def server(self) -> Server | None:
        """What was last seen of its container."""

    def start(self, window: Window) -> Session: ...

    def close(self) -> tuple[str, ...]:
        """Return a warning for anything that it had to leave on the worker."""
