"""/v1/captures"""

import asyncio
import time
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema, create_model, field_validator

from profsync import limits, names
from profsync.capturing.control import Start
from profsync.capturing.request import DEFAULTS, OPTIONS, TYPES, CaptureRequest, body_key, body_number
from profsync.errors import Code, ProfsyncError
from profsync.results import CaptureResult
from profsync.sidecar.http.problems import AsciiJson, documented, problem_response
from profsync.sidecar.job import Job
from profsync.sidecar.jobs import Jobs

_NAME = f"^{names.NAME_PATTERN}$"
_LABELS_SCHEMA = {
    "type": "object",
    "maxProperties": limits.LABELS,
    "propertyNames": {"pattern": _NAME},
    "additionalProperties": {"type": "string", "maxLength": limits.LABEL_VALUE_LENGTH},
}
_TEXTS = {
    "name": Annotated[str, Field(pattern=_NAME)] | None,
    "labels": Annotated[dict[str, str], WithJsonSchema(_LABELS_SCHEMA)],
}
_DAY_MS = round(limits.HUNT_SECONDS * 1000)
_LONGEST_DELAY = 10.0  # The caller's clock may be wrong.
_POLL = 0.01


@dataclass(frozen=True)
class CaptureList:
    captures: list[CaptureResult]


class _Body(BaseModel):
    """The fields that only a caller over HTTP needs."""

    model_config = ConfigDict(extra="forbid", strict=True)

    start_at_ms: int | None = Field(None, ge=0, le=2**48, description="Epoch time to begin, at most 10 s ahead.")
    lease_ms: int | None = Field(None, ge=1000, le=_DAY_MS, description="Cancel if not polled for this long.")

    @field_validator("*", mode="before")
    @classmethod
    def whole_numbers(cls, value: object) -> object:
        """In JSON Schema, 2.0 is an integer."""
        return int(value) if isinstance(value, float) and value.is_integer() else value


def body_model(longest: float) -> type[_Body]:
    """Made for each sidecar, so that its schema states its own limits."""
    fields: dict[str, Any] = {}
    for name, option in OPTIONS.items():
        if not option.sent:
            continue
        kind, default, least, most = (
            _TEXTS.get(name, TYPES[name]),
            DEFAULTS[name],
            option.least,
            option.most_for(longest),
        )
        if option.unit and least and most:
            least, most = body_number(name, least), body_number(name, most)
            default = body_number(name, option.unset) if option.unset else default and min(default, most)
            kind = type(least) | None if default is None else type(least)
        details: Any = Field({} if name == "labels" else default, ge=least, le=most, description=option.help)
        fields[body_key(name)] = (kind, details)
    return create_model("CaptureRequest", __base__=_Body, **fields)


def capture_routes(jobs: Jobs, max_duration: float) -> APIRouter:
    model = body_model(max_duration)
    router = APIRouter(prefix="/captures", tags=["captures"])
    accepted: dict[int | str, dict[str, Any]] = {
        202: {"model": CaptureResult, "description": "Running or spooled; follow `Location`"}
    }

    @router.post(
        "", response_model=CaptureResult, responses=accepted | documented(400, 409, 415, 424, 502, 503, 504, 507)
    )
    async def start_capture(
        request: Request,
        body: model | None = None,  # type: ignore[valid-type]
        wait: Annotated[bool, Query(description="Answer only when the capture has ended.")] = False,
    ) -> Response:
        given: _Body = body or model.model_validate({})
        start = Start(min(given.start_at_ms / 1000, time.time() + _LONGEST_DELAY)) if given.start_at_ms else None
        lease = given.lease_ms / 1000 if given.lease_ms else None
        job = jobs.start(CaptureRequest.from_body(dict(given), max_duration), start, lease)
        location = f"/v1/captures/{job.id}"
        result = await _settled(job, request, ("running",), float("inf")) if wait else job.result()
        if not wait or result.state == "spooled":
            return AsciiJson(result, 202, {"Location": location})
        if result.error:
            return problem_response(result.error, instance=location)
        return AsciiJson(result, 200, {"Location": location})

    @router.get("", response_model=CaptureList)
    async def list_captures() -> Response:
        """The recent captures of this pod, newest first."""
        return AsciiJson(CaptureList([job.result() for job in jobs.recent()]))

    @router.get("/{id}", response_model=CaptureResult, responses=documented(404, 421))
    async def get_capture(id: str) -> Response:
        return AsciiJson(jobs.find(id).result())

    @router.post("/{id}/stop", response_model=CaptureResult, responses=documented(404, 415, 421))
    async def stop_capture(id: str) -> Response:
        """End the window early and keep the trace. A capture that has ended is left as it is."""
        job = jobs.find(id)
        job.control.stop()
        return AsciiJson(job.result())

    @router.delete("/{id}", response_model=CaptureResult, responses=documented(404, 409, 421))
    async def cancel_capture(id: str, request: Request) -> Response:
        """Cancel a running or spooled capture, and keep none of its files. It stays in the history."""
        job = jobs.find(id)
        job.cancel()
        result = await _settled(job, request, ("running", "spooled"), 2)
        if result.state in ("succeeded", "failed"):
            message = f"the capture {job.id} had already {result.state}"
            raise ProfsyncError(Code.ALREADY_ENDED, message, "to remove runs, use: profsync prune")
        return AsciiJson(result)

    return router


async def _settled(job: Job, request: Request, unsettled: tuple[str, ...], timeout: float) -> CaptureResult:
    deadline = time.monotonic() + timeout
    while (result := job.result()).state in unsettled and time.monotonic() < deadline:
        if await request.is_disconnected():
            break
        job.renew()
        await asyncio.sleep(_POLL)
    return result
