"""Both ends of `profsync drain`: a socket in the sidecar's private folder in TMPDIR, which is also its scratch space.

A socket there needs no token and is out of the other containers' reach, which suits a preStop hook.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from profsync.errors import Code, ProfsyncError, UsageError
from profsync.workers.address import Address

_SOCKET = "drain.sock"


def _homes() -> Path:
    return Path(tempfile.gettempdir(), f".profsync-{os.geteuid()}")


class Home:
    """Raises OSError if the folder cannot be had. What a killed sidecar left in it is cleared."""

    def __init__(self, listen: Address) -> None:
        _homes().mkdir(mode=0o700, exist_ok=True)
        if _homes().lstat().st_uid != os.geteuid():
            raise PermissionError(f"{_homes()} belongs to another user")
        self.path = _homes() / listen.as_name
        self.path.mkdir(exist_ok=True)
        fcntl.flock(os.open(self.path, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)  # Held until the process ends.
        self.scratch = self.path / "scratch"
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir(exist_ok=True)
        (self.path / _SOCKET).unlink(missing_ok=True)
        self._server = socket.socket(socket.AF_UNIX)
        with _socket_path(self.path) as path:
            self._server.bind(path)
        self._server.listen()

    def answer_drains(self, drain: Callable[[float], bool]) -> None:
        """Never returns."""
        while True:
            with suppress(OSError, ValueError), self._server.accept()[0] as connection:
                connection.settimeout(5)
                connection.sendall(b"1" if drain(float(connection.recv(64))) else b"0")

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def ask_to_drain(listen: Address | None, grace: float) -> bool:
    """Return whether the sidecar shipped everything in time."""
    connections = [c for home in _homes().glob(listen.as_name if listen else "*") if (c := _connect(home))]
    try:
        if not connections:
            raise ProfsyncError(
                Code.SIDECAR_UNREACHABLE,
                f"no sidecar has a socket under {_homes()}",
                "run this in the sidecar's own container, with the same user and TMPDIR",
            )
        if len(connections) > 1:
            raise UsageError(f"{len(connections)} sidecars run here", "name one with its --listen address")
        connections[0].settimeout(grace + 2)
        with suppress(OSError):
            connections[0].sendall(str(grace).encode())
            return connections[0].recv(1) == b"1"
        return False
    finally:
        for connection in connections:
            connection.close()


def _connect(home: Path) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    try:
        with _socket_path(home) as path:
            connection.connect(path)
    except OSError:
        connection.close()
        return None
    return connection


@contextmanager
def _socket_path(home: Path) -> Iterator[str]:
    """A socket's path may have only about a hundred bytes, so on Linux go through an open folder."""
    folder = os.open(home, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{_SOCKET}" if os.path.isdir("/proc/self/fd") else str(home / _SOCKET)
    finally:
        os.close(folder)
