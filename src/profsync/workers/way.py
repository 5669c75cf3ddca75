"""A way to a server: a connection to its profiler, and whatever can be seen of it from here."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from profsync.workers import kinds, machine
from profsync.workers.base import Endpoint, Session, Window, Worker
from profsync.workers.server import Server
from profsync.workers.watch import Watch


@dataclass(frozen=True)
class Space:
    """How many bytes of files a window may write. `words` say why, and `more` is how to get more."""

    size: int
    words: str
    more: str
    is_memory: bool = False


@dataclass
class Way:
    """`server` is what is known of its container, and `metrics_url` leads to its own metrics page."""

    worker: Worker
    watch: Watch = field(default_factory=Watch)
    server: Server | None = None
    metrics_url: str | None = None
    space: Space | None = None

    def start(self, window: Window) -> Session:
        return self.worker.start(window)

    def close(self) -> tuple[str, ...]:
        """Return a warning for anything that it had to leave on the server."""
        self.watch.close()
        self.worker.close()
        return ()


def at_address(
    endpoint: Endpoint, metrics_url: str | None = None, known: Server | None = None, *, looks: bool = True
) -> Way:
    """Connect directly. If it `looks`, a server on this machine is also watched."""
    address = endpoint.address
    sight = machine.see(address) if looks else None
    if sight:
        endpoint = replace(endpoint, command=sight.look.main.command)
    worker = kinds.connect(endpoint)
    if sight and worker.pids:
        sight = machine.see(address, worker.pids)
    page = worker.kind.page(endpoint.command, address.port)
    if not metrics_url and page and page[0] == address.port:  # Another port may belong to something else.
        metrics_url = kinds.page_url(address, *page)
    if not sight:
        return Way(worker, server=known, metrics_url=metrics_url)
    return Way(worker, Watch(*sight.sensors), sight.look.describe(known or Server(), worker.kind), metrics_url)
