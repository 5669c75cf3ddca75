"""Errors over HTTP: `application/problem+json`, with the command line's own code and fix."""

from __future__ import annotations

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.routing import Match

from profsync import names
from profsync.errors import Code, Problem, ProfsyncError, problem_of
from profsync.web.answers import PROBLEM_TYPE, ProblemDetails, ascii_json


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
    usual = {Code.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"}, Code.BUSY: {"Retry-After": "3"}}.get(problem.code, {})
    details = ProblemDetails.of(problem, status, instance)
    return AsciiJson(details, details.status, {**usual, **(headers or {})}, PROBLEM_TYPE)


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """The `responses` of a route, for the schema."""
    content = {PROBLEM_TYPE: {"schema": {"$ref": "#/components/schemas/ProblemDetails"}}}
    return {status: {"description": HTTPStatus(status).phrase, "content": content} for status in statuses}


def handle_errors(app: FastAPI) -> None:
    async def on_error(request: Request, error: Exception) -> Response:
        retry_after = getattr(error, "retry_after", None)
        return problem_response(problem_of(error), headers={"Retry-After": str(retry_after)} if retry_after else None)

    async def on_invalid(request: Request, error: Exception) -> Response:
        assert isinstance(error, RequestValidationError)
        faults = [_explain(fault) for fault in error.errors()[:5]]
        return problem_response(Problem(Code.USAGE, "; ".join(message for message, _ in faults), faults[0][1]))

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


def _explain(fault: Mapping[str, Any]) -> tuple[str, str]:
    """A validator's complaint in plain words, and its fix."""
    field = ".".join(map(str, fault["loc"][1:] or fault["loc"]))[:200]
    match fault["type"]:
        case "string_pattern_mismatch" if field.startswith("label."):
            return "a label has no value", "write it like label=model=v2"
        case "string_pattern_mismatch":
            return f"{field} is not a valid name", names.NAME_ADVICE
        case "less_than_equal":
            more = ", or raise the sidecar's own --max-duration" if field == "duration_ms" else ""
            return f"{field} is over its limit", f"give at most {fault['ctx']['le']}{more}"
        case "greater_than_equal":
            return f"{field} is under its limit", f"give at least {fault['ctx']['ge']}"
    return f"{field}: {fault['msg']}", "see the fields and limits in /openapi.json"


def _methods_for(request: Request) -> list[str]:
    """Starlette names only those of the first route with this path."""
    return [
        method
        for method in ("GET", "POST", "DELETE")
        if any(route.matches({**request.scope, "method": method})[0] is Match.FULL for route in request.app.routes)
    ]
