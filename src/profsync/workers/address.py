"""Where a worker is, how to secure the connection to it, and why it cannot be reached."""

from __future__ import annotations

import ipaddress
import re
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

from profsync.errors import CaptureError, Code, UsageError
from profsync.names import safe_name

WORKER_PORT = 8500
SIDECAR_PORT = 8510

Scheme = Literal["grpc", "http", "https"]

_PROBE_SECONDS = 1.5
_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[0-9A-Za-z:.%]+)\]|(?P<name>[A-Za-z0-9._-]{1,253}))(?::(?P<port>[0-9]{1,5}))?")


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    scheme: Scheme = "grpc"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_http(self) -> bool:
        return self.scheme != "grpc"

    @property
    def protocol(self) -> str:
        return "HTTP" if self.is_http else "gRPC"

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self}"

    @property
    def as_name(self) -> str:
        return safe_name(f"{self.host}_{self.port}")

    def is_listening(self, *, timeout: float) -> bool:
        try:
            socket.create_connection((self.host, self.port), timeout).close()
        except (OSError, UnicodeError):
            return False
        return True

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"


def parse_address(text: str, option: str = "--host", default_port: int = WORKER_PORT) -> Address:
    match = _ADDRESS.fullmatch(text.strip().removeprefix("grpc://").rstrip("/"))
    port = int(match["port"] or default_port) if match else 0
    if not match or not 0 < port < 65536:
        raise UsageError(
            f"{option} is {text!r}, which is not an address",
            f"write it like serving:{default_port}, 10.0.0.7 or [::1]:{default_port}",
        )
    return Address(match["ipv6"] or match["name"], port)


def parse_host(text: str, port: int | None = None) -> Address:
    """A worker's address, or its URL if it is profiled over HTTP. `port` is for one that has none."""
    if "@" in text:  # The text is not shown, since it may hold a password.
        raise UsageError("--host has a user name or a password", "leave that out, and put a key in PROFSYNC_API_KEY")
    scheme, _, rest = text.strip().partition("://")
    if scheme not in ("http", "https"):
        return parse_address(text, "--host", port or WORKER_PORT)
    address = parse_address(rest.rstrip("/").removesuffix("/v1"), "--host", port or (443 if scheme == "https" else 80))
    return Address(address.host, address.port, cast(Scheme, scheme))


def check_http_url(url: str, option: str) -> str:
    if not url.startswith(("http://", "https://")):
        raise UsageError(f"{option} is {url!r}, which is not an HTTP URL", "begin it with http:// or https://")
    return url


@dataclass(frozen=True)
class Tls:
    """PEM files, read at each connection so that rotated ones take effect. With no `ca`, public roots are used."""

    ca: Path | None = None
    cert: Path | None = None
    key: Path | None = None
    server_name: str | None = None

    def read(self) -> tuple[bytes | None, bytes | None, bytes | None]:
        """Return the CA, the key and the certificate."""
        return _pem(self.ca), _pem(self.key), _pem(self.cert)

    @classmethod
    def from_options(
        cls, on: bool, ca: Path | None, cert: Path | None, key: Path | None, name: str | None
    ) -> Tls | None:
        """Any of the options turns TLS on."""
        if bool(cert) != bool(key):
            raise UsageError("mutual TLS needs both a certificate and its key", "give --worker-cert and --worker-key")
        return cls(ca, cert, key, name) if on or ca or cert or name else None


def _pem(path: Path | None) -> bytes | None:
    try:
        data = Path(path).read_bytes() if path else None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}", "give the path of a PEM file") from error
    if data is not None and b"-----BEGIN" not in data:
        raise UsageError(f"{path} is not a PEM file", "give a certificate or key in PEM format")
    return data


def why_unreachable(address: Address, tls: Tls | None, details: str, *, timed_out: bool) -> CaptureError:
    """gRPC's own errors read the same for a closed port, a REST port and a mistake with TLS."""
    check = "check the address, and that the worker is running; from outside the cluster, use kubectl port-forward"
    if timed_out:
        return CaptureError(Code.UNREACHABLE, f"{address} did not answer in time", check)
    try:
        with socket.create_connection((address.host, address.port), _PROBE_SECONDS) as connection:
            answer = _ask_over_http(connection)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        return CaptureError(Code.UNREACHABLE, f"cannot reach {address} from {socket.gethostname()}: {cause}", check)

    speaks_tls = not answer.startswith(b"HTTP/") and _speaks_tls(address)
    if speaks_tls and not tls:
        return CaptureError(Code.TLS_FAILED, f"{address} needs TLS", "pass --worker-tls, or --worker-ca with its CA")
    if speaks_tls:
        return CaptureError(
            Code.TLS_FAILED,
            f"the TLS handshake with {address} failed: {details.rpartition(f':{address.port}: ')[2][:300]}",
            "check --worker-ca and --worker-server-name; for mutual TLS, pass --worker-cert and --worker-key",
        )
    if answer.startswith(b"HTTP/"):
        return CaptureError(
            Code.NOT_GRPC,
            f"{address} speaks HTTP/1, as TF Serving's REST port does, and not gRPC",
            f"give the gRPC port ({WORKER_PORT} by default); for vLLM, SGLang or the middleware, write "
            f"--host http://{address}; for a sidecar's port, use --sidecar",
        )
    if tls:
        return CaptureError(Code.TLS_FAILED, f"{address} does not speak TLS", "leave out the --worker-* TLS options")
    return CaptureError(Code.UNREACHABLE, f"{address} accepts connections, but no gRPC server answers there", check)


def _ask_over_http(connection: socket.socket) -> bytes:
    try:
        connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
        return connection.recv(16)
    except OSError:
        return b""


def _speaks_tls(address: Address) -> bool:
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # Nothing is sent over this connection.
    context.set_alpn_protocols(["h2"])
    try:
        with (
            socket.create_connection((address.host, address.port), _PROBE_SECONDS) as plain,
            context.wrap_socket(plain),
        ):
            return True
    except ssl.SSLError as error:
        return "ALERT" in str(error)  # Only a TLS server sends one, for instance when it wants a client certificate.
    except OSError:
        return False
