"""The kinds of server, and how one is picked. Nothing outside this package names one."""

from __future__ import annotations

from contextlib import closing

from profsync.errors import CaptureError, Code
from profsync.workers.address import Address
from profsync.workers.base import Command, Endpoint, Kind, Worker
from profsync.workers.kinds.asgi import Asgi
from profsync.workers.kinds.llm.note import is_left_open
from profsync.workers.kinds.llm.sglang import Sglang
from profsync.workers.kinds.llm.vllm import Vllm
from profsync.workers.kinds.tensorflow import TensorFlow
from profsync.workers.metrics import Dialect

UNNAMED: Kind = Asgi()  # No image or command line shows it, so only its port tells.
KINDS: tuple[Kind, ...] = (TensorFlow(), Vllm(), Sglang(), UNNAMED)  # The first is assumed where nothing tells.


def connect(endpoint: Endpoint) -> Worker:
    """Raises CaptureError unless a server that can be profiled answers there."""
    for kind in speaking(endpoint.address):
        if worker := kind.connect(endpoint):
            return worker
    raise CaptureError(
        Code.NO_PROFILER,
        f"{endpoint.name} speaks HTTP, but is not vLLM, SGLang or profsync's middleware",
        f"give the server's own port, and not a proxy's; for a Python server, its middleware's ({UNNAMED.port} by "
        "default); for TF Serving, its gRPC port with no http://",
    )


def finish_abandoned(endpoint: Endpoint) -> None:
    """Close the window that a dead process left open on this server, if there is one. Raises CaptureError."""
    if is_left_open(endpoint):
        with closing(connect(endpoint)) as worker:
            worker.finish_abandoned()


def may_pause(address: Address) -> bool:
    return any(kind.max_pause for kind in speaking(address))


def speaking(address: Address) -> list[Kind]:
    return [kind for kind in KINDS if (kind.scheme != "grpc") == address.is_http]


def dialects(address: Address) -> list[Dialect]:
    """Those in which the server at this address may have its metrics."""
    return [kind.metrics for kind in speaking(address) if kind.metrics]


def named_in(text: str) -> Kind | None:
    """The kind that an image's name or a command line shows."""
    return next((kind for kind in KINDS if kind.program.search(text)), None)


def usual_page(address: Address) -> str | None:
    """The URL of the metrics page of the server at this address, if it was started in the usual way."""
    for kind in speaking(address):
        if page := kind.page(Command(), address.port):
            return page_url(address, *page)
    return None


def page_url(address: Address, port: int, path: str) -> str:
    scheme = address.scheme if address.is_http and port == address.port else "http"
    return Address(address.host, port, scheme).url + path
