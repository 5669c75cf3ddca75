"""/v1/runs"""

from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import StreamingResponse

from profsync.analysis.results import Report
from profsync.logdir.catalog import RunInfo
from profsync.logdir.layout import Run
from profsync.sidecar.offload import Offload
from profsync.sidecar.problems import AsciiJson, documented
from profsync.sidecar.runs import RunPage, Runs, checked_run

_BINARY = "application/octet-stream"


async def _run(run: str, prefix: Annotated[str, Query(description="The folder that a nested run is in.")] = "") -> Run:
    return checked_run(prefix, run)


NamedRun = Annotated[Run, Depends(_run)]


def run_routes(runs: Runs) -> APIRouter:
    router = APIRouter(prefix="/runs", tags=["runs"], responses=documented(404, 503))
    in_logdir = Offload(8, 10, "the logdir")
    # Apart from the logdir's threads: when those all hang, the spool is needed most.
    in_spool = Offload(4, 10, "the spool")
    reporting = Offload(2, 300, "the report")

    def offload_for(run: Run) -> Offload:
        return in_spool if runs.is_spooled(run) else in_logdir

    @router.get("", response_model=RunPage)
    async def list_runs(
        prefix: Annotated[str | None, Query(description="Only the runs directly in this folder.")] = None,
        after: Annotated[str | None, Query(description="The `next` of the page before.")] = None,
        limit: Annotated[int, Query(ge=1, le=500)] = 50,
    ) -> Response:
        """The logdir's runs, in falling order of name."""
        return AsciiJson(await in_logdir(lambda: runs.page(prefix, after, limit)))

    @router.get("/{run}", response_model=RunInfo)
    async def get_run(run: NamedRun) -> Response:
        return AsciiJson(await offload_for(run)(lambda: runs.describe(run)))

    file_content: dict[int | str, dict[str, Any]] = {200: {"content": {_BINARY: {}}}}

    @router.get("/{run}/files/{name}", response_class=Response, responses=file_content)
    async def download_file(run: NamedRun, name: str) -> Response:
        """One of the run's files or receipts."""
        offload = offload_for(run)
        download = await offload(lambda: runs.download(run, name))
        headers = {
            "Content-Length": str(download.size),
            "Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}",
        }
        return StreamingResponse(_stream(lambda: next(download.chunks, None), offload), 200, headers, _BINARY)

    page_content: dict[int | str, dict[str, Any]] = {200: {"content": {"text/html": {}}}}

    @router.get("/{run}/report", response_model=Report, responses=page_content | documented(424, 507))
    async def get_report(run: NamedRun, request: Request, format: Literal["json", "html"] | None = None) -> Response:
        """Why the slow requests were slow. Without `format`, a browser gets HTML and anyone else JSON."""
        html = format == "html" if format else request.headers.get("accept", "").startswith("text/html")
        await offload_for(run)(lambda: runs.describe(run))  # A hung logdir shows here, long before a report's deadline.
        report = await reporting(lambda: runs.report(run, as_html=html))
        return Response(report, media_type="text/html" if html else "application/json")

    return router


async def _stream(read: Callable[[], bytes | None], offload: Offload) -> AsyncIterator[bytes]:
    while (chunk := await offload(read)) is not None:
        yield chunk
