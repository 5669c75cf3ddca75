"""How both servers of the page write an answer: JSON, a file, or an error with the command line's code and fix."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

from profsync.errors import Code, Problem

PROBLEM_TYPE = "application/problem+json"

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

    @classmethod
    def of(cls, problem: Problem, status: int | None = None, instance: str | None = None) -> ProblemDetails:
        known = HTTPStatus(status or _STATUS.get(problem.code, _WORKER_FAULT))
        return cls("about:blank", known.phrase, known.value, problem.message, problem.code, problem.fix, instance)


def ascii_json(content: Any) -> bytes:
    """Escapes all that is not ASCII, since a file's name need not be valid Unicode."""
    return json.dumps(content, default=dataclasses.asdict, separators=(",", ":")).encode() + b"\n"


def attachment(name: str) -> dict[str, str]:
    return {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}"}
