"""The HTTP server: its socket and thread, the open routes, the guarded ones under /v1, and the schema."""

import asyncio
import logging
import socket
from asyncio import sslproto
from concurrent import futures
from contextlib import suppress
from typing import Any

import h11
import uvicorn
from fastapi import APIRouter, FastAPI, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from pydantic import TypeAdapter
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from profsync.errors import Code, ProfsyncError
from profsync.limits import KIB
from profsync.sidecar import status
from profsync.sidecar.http.captures import capture_routes
from profsync.sidecar.http.guard import Guard, Token
from profsync.sidecar.http.problems import AsciiJson, documented, handle_errors
from profsync.sidecar.http.runs import run_routes
from profsync.sidecar.service import Sidecar
from profsync.threads import in_background
from profsync.version import __version__
from profsync.web.answers import ProblemDetails
from profsync.web.page import page_file, page_policy
from profsync.web.runs import not_found

log = logging.getLogger(__name__)

_CONNECTIONS = 512
_STALL_SECONDS = 30.0


class Api:
    """Owns the `api` thread, on whose event loop every connection lives."""

    def __init__(self, sidecar: Sidecar) -> None:
        self._config = sidecar.config
        self._app = _build_app(sidecar)
        self._running: tuple[uvicorn.Server, futures.Future[None]] | None = None

    def keep_listening(self) -> None:
        """Start, unless it runs. Raises ProfsyncError if the address or the certificate cannot be had."""
        if self._running and not self._running[1].done():
            return
        server, listener = _Server(self._settings()), self._bind()
        self._running = server, in_background("api", lambda: server.run([listener]))
        log.info("listening on %s://%s", "https" if self._config.tls_cert else "http", self._config.listen)

    def stop(self) -> None:
        if self._running:
            server, ended = self._running
            server.should_exit = True
            futures.wait([ended], 2)

    def _settings(self) -> uvicorn.Config:
        cert, key = self._config.tls_cert, self._config.tls_key
        sslproto.SSLProtocol.max_size = 4 * KIB  # asyncio would keep a read buffer of 256 KiB for each TLS connection.
        settings = uvicorn.Config(
            self._app,
            loop="asyncio",
            http=_Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=1,
            limit_concurrency=_CONNECTIONS,
            ssl_certfile=cert,
            ssl_keyfile=key and str(key),
        )
        try:
            settings.load()
        except OSError as error:
            message = f"cannot use {cert} and {key} for TLS: {error.strerror or error}"
            raise ProfsyncError(Code.USAGE, message, "give a certificate and its key, as PEM files") from error
        return settings

    def _bind(self) -> socket.socket:
        listen = self._config.listen
        try:
            dual = listen.host == "::" and socket.has_dualstack_ipv6()
            host = "0.0.0.0" if listen.host == "::" and not dual else listen.host  # The kernel has no IPv6.
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, listen.port), family=family, dualstack_ipv6=dual)
        except OSError as error:
            message = f"cannot listen on {listen}: {(error.strerror or str(error)).partition(' (')[0]}"
            raise ProfsyncError(Code.IO_ERROR, message, "choose another address with --listen") from error
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or a kept-alive answer waits 40 ms for an ACK.
        with suppress(AttributeError, OSError):
            # Or the kernel queues megabytes for each stalled client, which count as the container's memory.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 64 * KIB)
        return listener


class _Server(uvicorn.Server):
    async def main_loop(self) -> None:
        while not await self.on_tick(0):  # Ten ticks a second, as uvicorn has, would be most of the idle cost.
            await asyncio.sleep(0.5)


class _Connection(H11Protocol):
    """Cuts off a client that neither finishes its request nor takes its answer. uvicorn would wait for ever."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(1)  # Write nothing more until the kernel has taken all.
        self._moved = self.loop.time()
        self._check()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._moved = self.loop.time()
        super().resume_writing()

    def on_response_complete(self) -> None:
        self._moved = self.loop.time()
        super().on_response_complete()

    def _check(self) -> None:
        self._timer: asyncio.TimerHandle = self.loop.call_later(_STALL_SECONDS / 6, self._check)
        is_asking = self.conn.their_state in (h11.IDLE, h11.SEND_BODY) and self.timeout_keep_alive_task is None
        if not (is_asking or self.flow.write_paused):
            self._moved = self.loop.time()
        elif self.loop.time() - self._moved > _STALL_SECONDS:
            self.transport.abort()


def _build_app(sidecar: Sidecar) -> ASGIApp:
    config = sidecar.config
    app = FastAPI(
        title="profsync",
        version=__version__,
        docs_url=None,  # Those pages load their scripts from the internet.
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    handle_errors(app)

    v1 = APIRouter(prefix="/v1", responses=documented(401, 403, 413, 422, 500))
    v1.include_router(capture_routes(sidecar.jobs, config.max_duration))
    v1.include_router(run_routes(sidecar.runs))

    @v1.get("/status", response_model=status.Status)
    def get_status() -> Response:
        return AsciiJson(status.status(sidecar))

    app.include_router(v1)

    @app.get("/healthz", response_model=status.Health, responses={503: {"model": status.Health}})
    async def get_health() -> Response:
        health = status.health(sidecar)
        return AsciiJson(health, 200 if health.ok else 503)

    registry = CollectorRegistry()
    registry.register(status.Metrics(sidecar))
    ProcessCollector(registry=registry)

    @app.get("/metrics", response_class=PlainTextResponse)
    def get_metrics() -> Response:
        return Response(generate_latest(registry), media_type="text/plain; version=0.0.4; charset=utf-8")

    @app.get("/", response_class=HTMLResponse)
    def get_page() -> Response:
        return get_page_file("index.html")

    @app.get("/static/{name}", include_in_schema=False)
    def get_page_file(name: str) -> Response:
        if not (found := page_file(name)):
            raise not_found("file")
        return Response(found[0], media_type=found[1], headers={"Content-Security-Policy": page_policy(framed=False)})

    _complete_schema(app, config.needs_token)
    token = Token(config)
    if config.needs_token:
        token.current()  # Says in the log now if there is none.
    return Guard(app, config, token)


def _complete_schema(app: FastAPI, needs_token: bool) -> None:
    """Add what FastAPI cannot see: the error body, and the token that the guard asks for."""
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        schema = generate()
        problem = TypeAdapter(ProblemDetails).json_schema(ref_template="#/components/schemas/{model}")
        schema["components"]["schemas"] |= problem.pop("$defs") | {"ProblemDetails": problem}
        if needs_token:
            schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
            for path, operations in schema["paths"].items():
                for operation in operations.values() if path.startswith("/v1") else ():
                    operation["security"] = [{"token": []}]
        return schema

    app.openapi = openapi  # type: ignore[method-assign]
