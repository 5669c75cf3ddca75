"""/v1/captures"""

import asyncio
import time
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema, field_validator

from profsync import limits, names
from profsync.capturing.recorder import Start
from profsync.capturing.settings import Hunt, Settings
from profsync.errors import Code, ProfsyncError
from profsync.results import CaptureResult
from profsync.sidecar.http.problems import AsciiJson, documented, problem_response
from profsync.sidecar.job import Job
from profsync.sidecar.jobs import Jobs
from profsync.workers.tensorflow import Levels

_NAME = f"^{names.NAME_PATTERN}$"
_LABELS_SCHEMA = {
    "type": "object",
    "maxProperties": limits.LABELS,
    "propertyNames": {"pattern": _NAME},
    "additionalProperties": {"type": "string", "maxLength": limits.LABEL_VALUE_LENGTH},
}
_DAY_MS = round(limits.HUNT_SECONDS * 1000)
_LONGEST_DELAY = 10.0  # The caller's clock may be wrong.
_POLL = 0.01


@dataclass(frozen=True)
class CaptureList:
    captures: list[CaptureResult]


def capture_routes(jobs: Jobs, max_duration: float) -> APIRouter:
    longest_ms = round(max_duration * 1000)

    # Declared here so that the schema states this sidecar's own limit.
    class CaptureRequest(BaseModel):
        model_config = ConfigDict(extra="forbid", strict=True)

        duration_ms: int = Field(min(3000, longest_ms), ge=1, le=longest_ms)
        name: str | None = Field(None, pattern=_NAME, description="The run's name. Default: the UTC time.")
        labels: Annotated[dict[str, str], WithJsonSchema(_LABELS_SCHEMA)] = {}
        attempts: int = Field(3, ge=1, le=limits.ATTEMPTS, description="Windows to try while they come back empty.")
        host_tracer_level: int = Field(2, ge=0, le=3, description="A hunt uses at least 2.")
        device_tracer_level: int = Field(1, ge=0, le=1)
        python_tracer_level: int = Field(0, ge=0, le=1)
        chrome_trace: bool = Field(False, description="Also derive trace.json.gz.")
        timeout_ms: int | None = Field(None, ge=1, le=_DAY_MS, description="How long the worker may take to collect.")
        start_at_ms: int | None = Field(None, ge=0, le=2**48, description="Epoch time to begin, at most 10 s ahead.")
        until_slower_than_ms: float | None = Field(None, ge=0.001, le=longest_ms / 2, description="Hunt for a request.")
        give_up_after_ms: int = Field(round(Hunt.give_up_after * 1000), ge=1, le=_DAY_MS, description="Of a hunt.")
        trace_share: float = Field(Hunt.share, ge=0.001, le=1, description="The share of the time that a hunt traces.")
        lease_ms: int | None = Field(None, ge=1000, le=_DAY_MS, description="Cancel if not polled for this long.")

        @field_validator("*", mode="before")
        @classmethod
        def whole_numbers(cls, value: object) -> object:
            """In JSON Schema, 2.0 is an integer."""
            return int(value) if isinstance(value, float) and value.is_integer() else value

    def settings_of(body: CaptureRequest) -> Settings:
        slow_ms = body.until_slower_than_ms
        host_level = max(body.host_tracer_level, 2) if slow_ms else body.host_tracer_level
        return Settings(
            run=body.name or names.new_run_name(),
            duration=body.duration_ms / 1000,
            labels=body.labels,
            levels=Levels(host_level, body.device_tracer_level, body.python_tracer_level),
            attempts=body.attempts,
            chrome_trace=body.chrome_trace,
            hunt=Hunt(slow_ms / 1000, body.give_up_after_ms / 1000, body.trace_share) if slow_ms else None,
            timeout=body.timeout_ms / 1000 if body.timeout_ms else None,
            max_duration=longest_ms / 1000,
        )

    router = APIRouter(prefix="/captures", tags=["captures"])
    accepted: dict[int | str, dict[str, Any]] = {
        202: {"model": CaptureResult, "description": "Running or spooled; follow `Location`"}
    }

    @router.post(
        "", response_model=CaptureResult, responses=accepted | documented(400, 409, 415, 424, 502, 503, 504, 507)
    )
    async def start_capture(
        request: Request,
        body: CaptureRequest | None = None,
        wait: Annotated[bool, Query(description="Answer only when the capture has ended.")] = False,
    ) -> Response:
        body = body or CaptureRequest.model_validate({})
        start = Start(min(body.start_at_ms / 1000, time.time() + _LONGEST_DELAY)) if body.start_at_ms else None
        job = jobs.start(settings_of(body), start, body.lease_ms / 1000 if body.lease_ms else None)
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
