"""The HTTP application: the open routes, the guarded ones under /v1, and a schema that tells the truth."""

from importlib import resources
from typing import Any

from fastapi import APIRouter, FastAPI, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from pydantic import TypeAdapter
from starlette.types import ASGIApp

from profsync import __version__
from profsync.sidecar import status
from profsync.sidecar.capture_routes import capture_routes
from profsync.sidecar.guard import Guard, Token
from profsync.sidecar.parts import Parts
from profsync.sidecar.problems import AsciiJson, ProblemDetails, documented, handle_errors
from profsync.sidecar.run_routes import run_routes
from profsync.sidecar.runs import Runs

_PAGE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def build_app(parts: Parts) -> ASGIApp:
    config = parts.config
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
    v1.include_router(capture_routes(parts.jobs, config.max_duration))
    v1.include_router(run_routes(Runs(parts.watcher.courier.logdir, parts.jobs, parts.child, config.max_json_bytes)))

    @v1.get("/status", response_model=status.Status)
    def get_status() -> Response:
        return AsciiJson(status.status(parts))

    app.include_router(v1)

    @app.get("/healthz", response_model=status.Health, responses={503: {"model": status.Health}})
    async def get_health() -> Response:
        health = status.health(parts)
        return AsciiJson(health, 200 if health.ok else 503)

    registry = CollectorRegistry()
    registry.register(status.Metrics(parts))
    ProcessCollector(registry=registry)

    @app.get("/metrics", response_class=PlainTextResponse)
    def get_metrics() -> Response:
        return Response(generate_latest(registry), media_type="text/plain; version=0.0.4; charset=utf-8")

    @app.get("/", response_class=HTMLResponse)
    def get_page() -> Response:
        return HTMLResponse(_page_file("index.html"), headers={"Content-Security-Policy": _PAGE_POLICY})

    @app.get("/page.js", include_in_schema=False)
    def get_script() -> Response:
        return Response(_page_file("page.js"), media_type="text/javascript")

    _complete_schema(app, config.needs_token)
    token = Token(config)
    if config.needs_token:
        token.current()  # Says in the log now if there is none.
    return Guard(app, config, token)


def _page_file(name: str) -> bytes:
    return (resources.files("profsync.sidecar") / "page" / name).read_bytes()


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
