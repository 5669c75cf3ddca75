"""The seam between a capture and a server: what a kind of server gives, and what a way to reach it gives.

Any kind goes with any way. `kinds/` has the kinds, and `way.py` and `pod.py` the ways.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from profsync.errors import CaptureError, Code
from profsync.limits import GIB
from profsync.workers.address import Address, Scheme, Tls
from profsync.workers.metrics import Dialect
from profsync.workers.server import Server

Via = Literal["reply", "spool", "kubectl"]
FEW_THREADS = 16  # With no more for its calls, a server can miss the one that a window holds.


class OutOfThreads(CaptureError):
    """A window holds one of the server's few threads. If it was `refused`, it cost the server nothing."""

    refused: bool


def out_of_threads(message: str, kind: Kind, *, refused: bool) -> OutOfThreads:
    error = OutOfThreads(Code.BUSY, message, kind.more_threads + ("" if refused else "; or give --despite-rejections"))
    error.refused = refused
    return error


@dataclass(frozen=True)
class Levels:
    host: int = 2
    device: int = 1
    python: int = 0


class Destination(Protocol):
    """Where a window's files must end up. A host's name is the window's, or that and a dash and more."""

    def save(self, host: str, suffix: str, chunks: Iterable[bytes]) -> None: ...

    def files(self, host: str) -> dict[str, Path]:
        """By suffix. They include what a server that shares the spool has written itself."""


class Disk(Protocol):
    """A server's disk, by the server's own paths. Each method raises CaptureError if that cannot be reached."""

    def list(self, *folders: str) -> dict[str, int]:
        """The size of each file in those folders."""

    def read(self, path: str, size: int) -> Iterator[bytes]: ...

    def remove(self, *paths: str) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Window:
    """One stretch of time to record. `timeout` is how long the server may collect after it.

    A server that can be told where to write is told `folder`. Its `disk` is given if that folder is not the
    destination's own. `start_at` is on the wall clock, and without it the window begins at once.
    """

    seconds: float
    run: str
    host: str
    levels: Levels
    destination: Destination
    folder: str
    timeout: float
    disk: Disk | None = None
    start_at: float | None = None
    max_pause: float | None = None  # How long ending the window may hold the server up, if the user has said.
    room: int | None = None  # By how many bytes the server may grow.
    take_over: bool = False
    report: Callable[[str], None] = lambda text: None  # Tells whoever waits what is going on.


@dataclass(frozen=True)
class Collected:
    """One host's files, by suffix. A trace is among them, but no one has checked it yet.

    `pause` is for how many seconds ending the window held the server up. A session that chooses its own times gives
    its `span`, when its trace began if that was later, and the vitals that it read, all on the monotonic clock.
    """

    files: dict[str, Path]
    via: Via
    warnings: tuple[str, ...] = ()
    pause: float | None = None
    span: tuple[float, float] | None = None
    traced_at: float | None = None
    readings: Sequence[tuple[float, Mapping[str, float]]] = ()


@dataclass(frozen=True)
class Bound:
    """A window may last `seconds` at most. `why` completes "the window was shortened, since", and `more` is a fix."""

    seconds: float
    why: str
    more: str


class Session(ABC):
    """A window that is being recorded. It ends by itself."""

    wrote_nothing = False  # Known for sure, once it has ended, of the window's folder.

    @abstractmethod
    def stop(self) -> bool:
        """End the window now and keep its data. Return False if this server cannot. It must not wait for the files."""

    @abstractmethod
    def cancel(self) -> None:
        """Give up, and free the server. Once the window is over, its files may still come."""

    @abstractmethod
    def wait(self) -> dict[str, Collected]:
        """Return the files by host, or none if nothing happened in the window. Raises CaptureError."""

    @abstractmethod
    def on_end(self, callback: Callable[[], None]) -> None:
        """Call back, from any thread, once the server has done its part. `wait` may then still copy files."""


class Worker(ABC):
    """A connection to one server's profiler. `name` is what messages and receipts call it."""

    kind: Kind
    name: str
    pids: tuple[int, ...] = ()  # Of all its processes, if it tells them.

    @abstractmethod
    def start(self, window: Window) -> Session: ...

    @abstractmethod
    def close(self) -> None: ...

    def bound(self, max_pause: float | None) -> Bound | None:
        """The longest window that this server can bear, memory and disk aside. Raises CaptureError if it bears none."""
        return None

    def finish_abandoned(self) -> None:  # noqa: B027
        """Close the window that a dead process left open, where one does not end by itself."""

    def is_rejecting(self) -> bool | None:
        """Make a call that does nothing, and wait for it. None if there is no such call."""
        return None


@dataclass(frozen=True, repr=False)  # It may hold secrets, and is never stored.
class Command:
    """A server's command line. `files` has the text of those that its kind's `file_flags` name, by flag."""

    words: tuple[str, ...] = ()
    files: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, repr=False)
class Endpoint:
    """What a way gives a kind to connect to. `key` is for a server that asks for one.

    With `inline`, a server that can either reply with its trace or write it is asked to reply. `worker_spool` is
    the `spool` as the server sees it, if someone has said.
    """

    address: Address
    name: str
    tls: Tls | None = None
    key: str | None = None
    command: Command = field(default_factory=Command)
    spool: Path | None = None
    worker_spool: str | None = None
    inline: bool = True
    max_reply_bytes: int = -1


class Kind(ABC):
    """All that is particular to one kind of server.

    One with a `max_pause` stands still while it writes a trace, by default for no longer than that. The sessions of
    one that `sets_own_times` choose when their windows begin and end, and read any metrics page themselves.
    """

    name: str
    scheme: Scheme
    port: int
    program: re.Pattern[str]  # Found in the image's name or the command line of such a server.
    file_flags: tuple[str, ...] = ()
    key_flag: str | None = None  # The flag whose value a capture needs as its key.
    metrics: Dialect | None = None
    max_pause: float | None = None
    sets_own_times = False
    fastest_growth = GIB  # Bytes a second of tracing. A window that fits at this pace needs no trial.
    more_threads = "give the server more threads, of which a capture takes one"

    @abstractmethod
    def connect(self, endpoint: Endpoint) -> Worker | None:
        """None if what answers there is of another kind. Raises CaptureError if nothing answers."""

    @abstractmethod
    def growth(self, files: Mapping[str, Path], events: int | None) -> int:
        """Estimate the bytes of memory that the server took to collect one host's files. Err on the high side."""

    def settings(self, command: Command) -> Server:
        """The `flags` and `batching` that are safe to store."""
        return Server()

    def page(self, command: Command, port: int) -> tuple[int, str] | None:
        """The port and path of the metrics page of a server that is profiled on `port`."""
        return None

    def own_folder(self, command: Command) -> str | None:
        """Where it writes its traces, as its command spells it, if it cannot be told."""
        return None

    def lacks(self, command: Command, folder: str) -> list[str]:
        """A sentence for each flag that it must be started with, for captures into that folder."""
        return []

    def threads(self, server: Server) -> int | None:
        """How many calls the server takes at once, if it rejects those past that."""
        return None
