"""A connection to a server that is profiled over HTTP."""

from __future__ import annotations

import json
import select
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from profsync.errors import CaptureError, Code, UsageError
from profsync.limits import MIB
from profsync.units import format_time

if TYPE_CHECKING:
    import http.client
    import ssl

    from profsync.workers.address import Tls
    from profsync.workers.base import Endpoint

ANSWER_SECONDS = 10.0
GIVE_KEY = "put its key in PROFSYNC_API_KEY, or in a file named by --api-key-file"

_CONNECT_SECONDS = 5.0
_TEXT_BYTES = 16 * MIB
_GATEWAY_ERRORS = (502, 503, 504)


class Reply:
    """Its body is read once, by `chunks`, `text` or `json`, and before the connection's next call."""

    def __init__(self, response: http.client.HTTPResponse, chunks: Iterator[bytes]) -> None:
        self.status = response.status
        self.headers = response.headers
        self.chunks = chunks

    def text(self) -> str:
        data = bytearray()
        for chunk in self.chunks:
            data += chunk
            if len(data) > _TEXT_BYTES:
                break
        return data.decode(errors="replace")

    def json(self) -> dict[str, Any]:
        """Empty unless the body is a JSON object."""
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(self.text()), dict):
                return value
        return {}


class Connection:
    """One thread calls at a time, and any may `abort`. Each method raises CaptureError if the server does not answer.

    It stays open between calls, so that a Kubernetes Service sends them all to one pod. No call is ever sent twice.
    httpx is not used, since it cannot be interrupted from another thread.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        import http.client

        self._endpoint = endpoint
        self._http = http.client.HTTPConnection(endpoint.address.host, endpoint.address.port)
        self._http.auto_open = 0
        self._socket: socket.socket | None = None
        self._is_idle = False

    def get(self, path: str, timeout: float = ANSWER_SECONDS) -> Reply:
        return self.call("GET", path, timeout=timeout)

    def post(self, path: str, body: object = None, timeout: float = ANSWER_SECONDS) -> Reply:
        return self.call("POST", path, body, timeout)

    def call(self, method: str, path: str, body: object = None, timeout: float = ANSWER_SECONDS) -> Reply:
        """`body` is sent as JSON. `timeout` is for the reply's head, and then for each piece of its body."""
        headers = {"Authorization": f"Bearer {self._endpoint.key}".encode()} if self._endpoint.key else {}
        if body is not None:
            headers["Content-Type"] = b"application/json"
        self.open().settimeout(timeout)
        self._is_idle = False
        with self._explained(path, timeout):
            self._http.request(method, path, None if body is None else json.dumps(body).encode(), headers)
            response = self._http.getresponse()
        return Reply(response, self._body(response, path, timeout))

    def open(self) -> socket.socket:
        """Connect, unless the last connection can be used again. After this, a call that fails may have been sent."""
        # An idle connection has something to read only if the server has closed it.
        if not (self._is_idle and self._http.sock and not _is_readable(self._http.sock)):
            self.close()
            self._http.sock = self._socket = self._connect()
            self._is_idle = True
        return self._http.sock

    def refusal(self, reply: Reply, path: str) -> CaptureError:
        """The error for a status that the caller has no better words for."""
        name = self._endpoint.name
        if reply.status == 401:
            fault = "refused the key" if self._endpoint.key else "needs a key"
            return CaptureError(Code.UNAUTHORIZED, f"{name} {fault} for {path}", GIVE_KEY)
        message = f"{name} answered {path} with status {reply.status}"
        if reply.status in _GATEWAY_ERRORS or reply.headers.get_content_type() == "text/html":
            fix = "see that the server is running, and give its own address or --pod"
            return CaptureError(Code.UNREACHABLE, f"{message}, in what looks like a proxy's error page", fix)
        return CaptureError(Code.WORKER_FAILED, message, "see the server's log")

    def abort(self) -> None:
        """Make the call in progress fail."""
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._http.close()

    def _connect(self) -> socket.socket:
        import ssl

        address, name, tls = self._endpoint.address, self._endpoint.name, self._endpoint.tls
        try:
            plain = socket.create_connection((address.host, address.port), _CONNECT_SECONDS)
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if not (tls or address.scheme == "https"):
                return plain
            with plain:
                return _context(tls).wrap_socket(plain, server_hostname=(tls and tls.server_name) or address.host)
        except ssl.SSLError as error:
            fix = "check --worker-ca and --worker-server-name; if the server has no TLS, begin its address with http://"
            raise CaptureError(Code.TLS_FAILED, f"the TLS handshake with {name} failed: {error}", fix) from error
        except (OSError, UnicodeError) as error:
            message = f"cannot reach {name} from {socket.gethostname()}: {getattr(error, 'strerror', None) or error}"
            fix = "check the address, and that the server is running; from outside the cluster, use --pod"
            raise CaptureError(Code.UNREACHABLE, message, fix) from error

    def _body(self, response: http.client.HTTPResponse, path: str, timeout: float) -> Iterator[bytes]:
        with self._explained(path, timeout), response:
            while chunk := response.read1(MIB):
                yield chunk
            if response.length:
                raise ConnectionResetError
        self._is_idle = response.status < 500  # After an exception, uvicorn closes it without a word.

    @contextmanager
    def _explained(self, path: str, timeout: float) -> Iterator[None]:
        import http.client

        name = self._endpoint.name
        try:
            yield
        except TimeoutError as error:
            message = f"{name} did not answer {path} within {format_time(timeout)}"
            raise CaptureError(Code.TIMED_OUT, message, "see the server's log, and whether it is overloaded") from error
        except (OSError, http.client.IncompleteRead) as error:
            fix = "see whether the server has died, and its log; if it needs TLS, begin its address with https://"
            raise CaptureError(Code.UNREACHABLE, f"{name} closed the connection during {path}", fix) from error
        except http.client.HTTPException as error:
            fix = "for a gRPC port, leave out http://; for TLS, write https://"
            raise CaptureError(Code.UNREACHABLE, f"{name} does not answer in HTTP", fix) from error


def _is_readable(connection: socket.socket) -> bool:
    poll = select.poll()  # select() fails on the high descriptors of a big fleet.
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(0))


def _context(tls: Tls | None) -> ssl.SSLContext:
    import ssl

    try:
        context = ssl.create_default_context(cafile=tls.ca if tls else None)
        if tls and tls.cert:
            context.load_cert_chain(tls.cert, tls.key)
    except OSError as error:
        fix = "give PEM files with --worker-ca, --worker-cert and --worker-key"
        raise UsageError(f"the TLS files cannot be used: {error.strerror or error}", fix) from error
    return context
