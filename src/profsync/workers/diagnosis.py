"""Finding out why gRPC could not connect. Its own errors read the same for a closed port, a REST port and TLS."""

from __future__ import annotations

import socket
import ssl

from profsync.errors import CaptureError, Code
from profsync.workers.address import WORKER_PORT, Address, Tls

_SECONDS = 1.5


def why_unreachable(address: Address, tls: Tls | None, details: str, *, timed_out: bool) -> CaptureError:
    check = "check the address, and that the worker is running; from outside the cluster, use kubectl port-forward"
    if timed_out:
        return CaptureError(Code.UNREACHABLE, f"{address} did not answer in time", check)
    try:
        with socket.create_connection((address.host, address.port), _SECONDS) as connection:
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
            f"give the gRPC port ({WORKER_PORT} by default), or for a sidecar's port, use --sidecar",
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
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # Nothing is sent over this connection.
    context.set_alpn_protocols(["h2"])
    try:
        with socket.create_connection((address.host, address.port), _SECONDS) as plain, context.wrap_socket(plain):
            return True
    except ssl.SSLError as error:
        return "ALERT" in str(error)  # Only a TLS server sends one, for instance when it wants a client certificate.
    except OSError:
        return False
