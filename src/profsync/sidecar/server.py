"""Running the sidecar until it is told to end."""

from __future__ import annotations

import asyncio
import logging
import socket
import tempfile
import threading
import time

import uvicorn
from starlette.types import ASGIApp

from profsync import __version__
from profsync.errors import Code, ProfsyncError
from profsync.sidecar.app import build_app
from profsync.sidecar.config import Config
from profsync.sidecar.home import Home
from profsync.sidecar.parts import Parts

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2.0
_LAST_POLL_SECONDS = 1.5


class _Server(uvicorn.Server):
    async def main_loop(self) -> None:
        while not await self.on_tick(0):  # Ten ticks a second, as uvicorn has, would be most of the idle cost.
            await asyncio.sleep(0.5)


def serve(config: Config, ending: threading.Event) -> None:
    """Serve until `ending` is set, then drain. The API stays up while it drains."""
    if config.worker_tls and not config.in_kubernetes:
        config.worker_tls.read()  # In a pod, the Secret may come later.
    parts = Parts(config)
    app = build_app(parts)
    # In a pod, an exit would unready the server beside it, so there the API is retried while shipping goes on.
    api = None if config.in_kubernetes else _start_api(app, config)
    home = _move_in(parts)
    logdir = parts.watcher.courier.logdir.location
    log.info("profsync %s ships %s to %s, for the worker %s", __version__, config.spool, logdir, config.worker)
    parts.start()
    while api is None and not ending.is_set():
        try:
            api = _start_api(app, config)
        except ProfsyncError as error:
            parts.journal.error(error.problem, topic="listen")
            ending.wait(_RETRY_SECONDS)
    ending.wait()

    was_capturing = parts.jobs.running()
    parts.drain(config.grace)
    if was_capturing:
        time.sleep(_LAST_POLL_SECONDS)  # For its caller to learn the result.
    parts.stop()
    if api:
        server, thread = api
        server.should_exit = True
        thread.join(2)
    if home:
        home.remove()
    log.info("stopped")


def _move_in(parts: Parts) -> Home | None:
    try:
        home = Home(parts.config.listen)
    except OSError as error:
        log.warning("no scratch folder of its own, so `profsync drain` will not work (%s); set TMPDIR", error)
        return None
    tempfile.tempdir = str(home.scratch)
    home.answer_drains(parts.drain)
    return home


def _start_api(app: ASGIApp, config: Config) -> tuple[uvicorn.Server, threading.Thread]:
    settings = uvicorn.Config(
        app,
        loop="asyncio",
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=1,
        limit_concurrency=512,
        ssl_certfile=config.tls_cert,
        ssl_keyfile=config.tls_key and str(config.tls_key),
    )
    try:
        settings.load()
    except OSError as error:
        message = f"cannot use {config.tls_cert} and {config.tls_key} for TLS: {error.strerror or error}"
        raise ProfsyncError(Code.USAGE, message, "give a certificate and its key, as PEM files") from error
    try:
        family = socket.AF_INET6 if ":" in config.listen.host else socket.AF_INET
        dual = config.listen.host == "::" and socket.has_dualstack_ipv6()
        listener = socket.create_server((config.listen.host, config.listen.port), family=family, dualstack_ipv6=dual)
    except OSError as error:
        message = f"cannot listen on {config.listen}: {(error.strerror or str(error)).partition(' (')[0]}"
        raise ProfsyncError(Code.IO_ERROR, message, "choose another address with --listen") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or a kept-alive answer waits 40 ms for an ACK.
    server = _Server(settings)
    thread = threading.Thread(target=server.run, args=([listener],), name="api", daemon=True)
    thread.start()
    log.info("listening on %s://%s", "https" if config.tls_cert else "http", config.listen)
    return server, thread
