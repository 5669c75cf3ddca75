"""Errors over HTTP: `application/problem+json`, with the command line's own code and fix."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.routing import Match

from profsync.errors import Code, Problem, ProfsyncError, problem_of

MEDIA_TYPE = "application/problem+json"

_STATUS = {
    Code.UNAUTHORIZED: 401,
    Code.FORBIDDEN: 403,
    Code.NOT_FOUND: 404,
    Code.BUSY: 409,
    Code.CANCELLED: 409,
    Code.ALREADY_ENDED: 409,
    Code.WRONG_POD: 421,
    Code.USAGE: 422,
    **dict.fromkeys((Code.NO_EVENTS, Code.NO_SLOW_REQUEST, Code.NOT_A_TRACE, Code.TRUNCATED, Code.DAMAGED), 424),
    **dict.fromkeys((Code.LIMIT_EXCEEDED, Code.NEWER_FORMAT, Code.PARTIAL), 424),
    **dict.fromkeys((Code.INTERNAL, Code.IO_ERROR), 500),
    **dict.fromkeys((Code.LOGDIR_UNAVAILABLE, Code.LOGDIR_UNSAFE, Code.DRAINING), 503),
    Code.TIMED_OUT: 504,
    **dict.fromkeys((Code.SPOOL_FULL, Code.OUT_OF_MEMORY), 507),
}
_WORKER_FAULT = 502


@dataclass(frozen=True)
class ProblemDetails:
    """RFC 9457. `instance` is the capture's URL, where there is a capture."""

    type: str
    title: str
    status: int
    detail: str
    code: Code
    fix: str
    instance: str | None


def ascii_json(content: Any) -> bytes:
    """Escapes all that is not ASCII, since a file's name need not be valid Unicode."""
    return json.dumps(content, default=dataclasses.asdict, separators=(",", ":")).encode() + b"\n"


class AsciiJson(JSONResponse):
    def render(self, content: Any) -> bytes:
        return ascii_json(content)


def problem_response(
    problem: Problem,
    status: int | None = None,
    *,
    headers: Mapping[str, str] | None = None,
    instance: str | None = None,
) -> Response:
    status = status or _STATUS.get(problem.code, _WORKER_FAULT)
    usual = {Code.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"}, Code.BUSY: {"Retry-After": "3"}}.get(problem.code, {})
    title = HTTPStatus(status).phrase
    details = ProblemDetails("about:blank", title, status, problem.message, problem.code, problem.fix, instance)
    return AsciiJson(details, status, {**usual, **(headers or {})}, MEDIA_TYPE)


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """The `responses` of a route, for the schema."""
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/ProblemDetails"}}}
    return {status: {"description": HTTPStatus(status).phrase, "content": content} for status in statuses}


def handle_errors(app: FastAPI) -> None:
    async def on_error(request: Request, error: Exception) -> Response:
        retry_after = getattr(error, "retry_after", None)
        return problem_response(problem_of(error), headers={"Retry-After": str(retry_after)} if retry_after else None)

    async def on_invalid(request: Request, error: Exception) -> Response:
        assert isinstance(error, RequestValidationError)
        faults = (f"{'.'.join(map(str, fault['loc']))[:200]}: {fault['msg']}" for fault in error.errors()[:5])
        message, fix = "; ".join(faults), "see the fields and limits in /openapi.json"
        if "duration_ms: Input should be less" in message:
            fix = "ask for less, or raise the sidecar's own --max-duration"
        return problem_response(Problem(Code.USAGE, message, fix))

    async def on_http(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        code = Code.NOT_FOUND if error.status_code == HTTPStatus.NOT_FOUND else Code.USAGE
        problem = Problem(code, error.detail, "see the routes in /openapi.json")
        wrong_method = error.status_code == HTTPStatus.METHOD_NOT_ALLOWED
        headers = {"Allow": ", ".join(_methods_for(request))} if wrong_method else None
        return problem_response(problem, error.status_code, headers=headers)

    for kind in (ProfsyncError, OSError, Exception):
        app.add_exception_handler(kind, on_error)
    app.add_exception_handler(RequestValidationError, on_invalid)
    app.add_exception_handler(HTTPException, on_http)


def _methods_for(request: Request) -> list[str]:
    """Starlette names only those of the first route with this path."""
    return [
        method
        for method in ("GET", "POST", "DELETE")
        if any(route.matches({**request.scope, "method": method})[0] is Match.FULL for route in request.app.routes)
    ]
