"""The middleware's own port. docs/reference/http.md has its routes.

Of a server's processes, one gets the port. Each also listens on a numbered Unix socket, by which that one finds the
others, and hands a connection over to the one that it is for. Every thread here blocks with no timeout while idle.
"""

from __future__ import annotations

import errno
import hashlib
import hmac
import http.client
import ipaddress
import itertools
import json
import logging
import math
import os
import re
import select
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qsl

from profsync.asgi.profilers import PROFILERS, Busy, Levels
from profsync.asgi.window import Order, Recorder

PROTOCOL = 1
_MOST_WORKERS = 256
_MOST_CONNECTIONS = _MOST_WORKERS + 16
_LONGEST_WINDOW_S = 3600
_LONGEST_LINE = 2048
_TIMEOUT_S = 30
_WORKER_ROUTE = re.compile(r"POST /profsync/workers/(\d{1,4})/(window|stop)")

log = logging.getLogger(__package__)

_listeners: dict[str, Listener] = {}
_recorder = Recorder()


class _Refusal(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


def listener_for(listen: str, token: str | None, framework: str | None) -> Listener:
    """Return this process's listener, which has the port if it can be had now."""
    if listen not in _listeners:
        _listeners[listen] = Listener(listen, token, framework)
    _listeners[listen].take_port()
    return _listeners[listen]


def _forget() -> None:
    """A forked child has none of the threads, and must not keep the port open once its parent has gone."""
    global _recorder
    _recorder.follower = None
    _recorder = Recorder()
    while _listeners:
        _listeners.popitem()[1].close()


os.register_at_fork(after_in_child=_forget)


class Listener:
    def __init__(self, listen: str, token: str | None, framework: str | None) -> None:
        address = re.fullmatch(r"\[?(.*?)\]?:(\d{1,5})", str(listen))
        if not address or not 0 < int(address[2]) < 2**16:
            raise ValueError(f'listen={listen!r} is not an address and a port, such as "127.0.0.1:8520"')
        if framework and framework not in PROFILERS:
            raise ValueError(f"framework={framework!r} is none of {', '.join(PROFILERS)}")
        self.recorder = _recorder
        self._listen, self._address = listen, (address[1], int(address[2]))
        self._token = (token or "").strip().encode()
        self._framework = framework
        # Workers of one server have one parent and one command line.
        self._family = hashlib.sha256(repr((os.getppid(), sys.argv, listen)).encode()).hexdigest()[:32]
        self._connections = threading.BoundedSemaphore(_MOST_CONNECTIONS)
        self._sockets: list[socket.socket] = []
        self._has_port = self._warned = self._on_loopback = False
        self._number = self._join_family()

    def close(self) -> None:
        for listening in self._sockets:
            listening.close()

    def take_port(self) -> None:
        if self._has_port:
            return
        family = socket.AF_INET6 if ":" in self._address[0] else socket.AF_INET
        try:
            listening = socket.create_server(self._address, family=family, backlog=_MOST_CONNECTIONS)
        except OSError as error:
            if not self._warned and (error.errno != errno.EADDRINUSE or len(self._workers()) == 1):
                log.warning("profsync cannot listen on %s, and will keep trying: %s", self._listen, error.strerror)
            self._warned = True
            return
        self._has_port = True
        self._on_loopback = ipaddress.ip_address(listening.getsockname()[0]).is_loopback
        if not self._on_loopback and not self._token:
            log.warning("profsync refuses every capture, since %s needs a token: set PROFSYNC_API_KEY", self._listen)
        self._serve(listening, self._answer_client)

    def _socket_name(self, number: int) -> str:
        return f"\0profsync-{self._family}-{number}"  # Abstract, so it needs no disk and ends with the process.

    def _join_family(self) -> int:
        for number in range(_MOST_WORKERS if sys.platform == "linux" else 0):
            listening = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            try:
                listening.bind(self._socket_name(number))
            except OSError:
                listening.close()
                continue
            listening.listen()
            self._serve(listening, self._answer_sibling)
            return number
        return _MOST_WORKERS

    def _connect(self, number: int) -> socket.socket | None:
        sibling = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        sibling.setblocking(False)
        if sibling.connect_ex(self._socket_name(number)) == 0 and _peer_pid(sibling):
            return sibling
        sibling.close()
        return None

    def _workers(self) -> list[dict[str, int]]:
        pids = {self._number: os.getpid()}
        for number in range(_MOST_WORKERS if sys.platform == "linux" else 0):
            if sibling := self._connect(number):
                with sibling:
                    pids[number] = _peer_pid(sibling)
        return [{"number": number, "pid": pid} for number, pid in sorted(pids.items())]

    def _serve(self, listening: socket.socket, answer: Callable[[socket.socket], None]) -> None:
        def handle(connection: socket.socket) -> None:
            try:
                with connection:
                    connection.settimeout(_TIMEOUT_S)
                    _answering(connection, answer)
            finally:
                self._connections.release()

        def accept() -> None:
            while listening.fileno() >= 0:
                self._connections.acquire()
                try:
                    threading.Thread(target=handle, args=listening.accept()[:1], name="profsync", daemon=True).start()
                except (OSError, RuntimeError):  # Out of files or threads.
                    self._connections.release()
                    time.sleep(1)

        listening.settimeout(None)  # Whatever the program has made the default.
        self._sockets.append(listening)
        threading.Thread(target=accept, name="profsync-listen", daemon=True).start()

    def _answer_client(self, connection: socket.socket) -> None:
        with connection.makefile("rb") as stream:
            words = stream.readline(_LONGEST_LINE).decode("latin-1").split()
            if len(words) != 3 or not words[2].startswith("HTTP/1."):
                raise _Refusal(HTTPStatus.BAD_REQUEST, "this is profsync's middleware, which speaks plain HTTP")
            self._admit(http.client.parse_headers(stream))
        path, _, query = words[1].partition("?")
        route = f"{words[0]} {path}"
        if route == "GET /profsync":
            return _reply_json(connection, HTTPStatus.OK, {"workers": self._workers()})
        found = _WORKER_ROUTE.fullmatch(route)
        if not found:
            raise _Refusal(HTTPStatus.NOT_FOUND, "this is profsync's middleware: use `profsync capture --host URL`")
        number, action, options = int(found[1]), found[2], dict(parse_qsl(query))
        if number == self._number:
            return self._act(connection, action, options)
        sibling = self._connect(number)
        if sibling is None:
            raise _Refusal(HTTPStatus.GONE, f"worker {number} has ended")
        with sibling:
            socket.send_fds(sibling, [json.dumps([action, options]).encode()], [connection.fileno()])
        return None

    def _admit(self, headers: http.client.HTTPMessage) -> None:
        if "Origin" in headers or "Sec-Fetch-Site" in headers:
            raise _Refusal(HTTPStatus.FORBIDDEN, "this is profsync's middleware, which does not answer browsers")
        if not self._token and not self._on_loopback:
            message = "the middleware listens beyond loopback, and has no token: set PROFSYNC_API_KEY for the server"
            raise _Refusal(HTTPStatus.UNAUTHORIZED, message)
        given = str(headers.get("Authorization", "")).encode("latin-1", "replace").partition(b" ")[2].strip()
        if self._token and not hmac.compare_digest(
            hashlib.sha256(given).digest(), hashlib.sha256(self._token).digest()
        ):
            raise _Refusal(HTTPStatus.UNAUTHORIZED, "the token is missing or wrong")

    def _answer_sibling(self, sibling: socket.socket) -> None:
        if not _peer_pid(sibling):
            return
        message, descriptors, _, _ = socket.recv_fds(sibling, 8 * _LONGEST_LINE, 1)
        for descriptor in descriptors:
            with socket.socket(fileno=descriptor) as connection:
                connection.set_inheritable(False)
                connection.settimeout(_TIMEOUT_S)
                _answering(connection, lambda connection: self._act(connection, *json.loads(message)))

    def _act(self, connection: socket.socket, action: str, options: Mapping[str, str]) -> None:
        if action == "stop":
            self.recorder.stop(options.get("id", ""))
            return _reply_json(connection, HTTPStatus.OK, {})
        with self.recorder.record(_order(connection, options), self._framework) as recording:
            about = {key: value for key, value in vars(recording).items() if key != "blocks"}
            return _reply(connection, HTTPStatus.OK, {"Profsync-Window": json.dumps(about)}, recording.blocks)


def _order(connection: socket.socket, options: Mapping[str, str]) -> Order:
    try:
        seconds, max_pause = float(options["seconds"]), float(options.get("max_pause", 1))
        pace = float(options.get("pace", math.inf))
        levels = Levels(int(options.get("host_level", 2)), int(options.get("device_level", 1)))
    except (KeyError, ValueError):
        raise _Refusal(HTTPStatus.BAD_REQUEST, "a window needs `seconds`, and its options must be numbers") from None
    if not (0 < seconds <= _LONGEST_WINDOW_S and max_pause > 0 and pace > 0):
        raise _Refusal(
            HTTPStatus.BAD_REQUEST, f"a window's numbers are above 0, and it lasts up to {_LONGEST_WINDOW_S} s"
        )
    hung_up = select.poll()
    hung_up.register(connection, select.POLLIN)  # The client has nothing more to say.

    def sleep(length: float) -> bool:
        return not hung_up.poll(math.ceil(length * 1000))

    return Order(options.get("id", ""), seconds, max_pause, pace, levels, sleep)


def _peer_pid(connection: socket.socket) -> int:
    """0 if it is another user's process. An abstract socket has no permissions of its own."""
    pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return int(pid) if uid == os.geteuid() else 0


def _answering(connection: socket.socket, answer: Callable[[socket.socket], None]) -> None:
    try:
        answer(connection)
        return
    except (ConnectionError, TimeoutError, http.client.HTTPException):
        return
    except _Refusal as refusal:
        status, message = refusal.status, str(refusal)
    except Busy as error:
        status, message = HTTPStatus.CONFLICT, str(error)
    except Exception as error:
        status, message = HTTPStatus.INTERNAL_SERVER_ERROR, f"{type(error).__name__}: {error}"
        log.warning("profsync could not record: %s", message)
    with suppress(OSError):
        _reply_json(connection, status, {"error": message})


def _reply_json(connection: socket.socket, status: HTTPStatus, value: Mapping[str, Any]) -> None:
    _reply(connection, status, {"Content-Type": "application/json"}, [json.dumps(value).encode()])


def _reply(connection: socket.socket, status: HTTPStatus, headers: Mapping[str, str], blocks: Iterable[Any]) -> None:
    lines = [f"HTTP/1.1 {status.value} {status.phrase}", f"Profsync-Middleware: {PROTOCOL}"]
    lines += ["Connection: close", "Transfer-Encoding: chunked"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    connection.sendall("\r\n".join([*lines, "", ""]).encode())
    for block in itertools.chain(filter(len, blocks), [b""]):
        for part in (b"%x\r\n" % len(block), block, b"\r\n"):
            connection.sendall(part)
