"""/v1/runs and /v1/overview, and the bounds on what their requests can hold: threads, and memory."""

import asyncio
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal, TypeVar

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field
from starlette.types import Send

from profsync.analysis.results import Report
from profsync.errors import Code, LogdirError, Problem
from profsync.limits import KIB, LABELS, MIB
from profsync.logdir.layout import Run
from profsync.sidecar.http.problems import documented, problem_response
from profsync.threads import in_background
from profsync.units import format_time
from profsync.web import index
from profsync.web.answers import ascii_json, attachment
from profsync.web.runs import MOST_ROWS, Download, Overview, RunDetails, RunPage, Runs, checked_label, checked_run

T = TypeVar("T")

_BINARY = "application/octet-stream"
_JSON = "application/json"

# Each download holds one piece. The first few get big ones, which are fast, and no stalled one makes another wait.
_BIG_PIECE, _BIG_DOWNLOADS = MIB, 4
_SMALL_PIECE, _DOWNLOADS = 32 * KIB, 256  # Half of the server's connections, so that /healthz still gets one.


class _Threads:
    """Where a route calls storage. That may hang for good, so the threads are few and no route waits for ever."""

    def __init__(self, most: int, timeout: float, what: str) -> None:
        self._free = asyncio.Semaphore(most)
        self._timeout = timeout
        self._what = what

    async def __call__(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.wait_for(self._run(work), self._timeout)
        except asyncio.TimeoutError:
            message = f"{self._what} did not answer within {format_time(self._timeout)}"
            raise LogdirError(Code.LOGDIR_UNAVAILABLE, message, "check the logdir's storage, and try again") from None

    async def _run(self, work: Callable[[], T]) -> T:
        def release(_: object) -> None:
            with suppress(RuntimeError):  # The server has stopped.
                loop.call_soon_threadsafe(self._free.release)

        loop = asyncio.get_running_loop()
        await self._free.acquire()
        future = in_background("route", work)
        future.add_done_callback(release)  # Only then, and not at the timeout: a thread that hangs keeps its place.
        return await asyncio.wrap_future(future)


class _Piecewise(StreamingResponse):
    """Reads a piece only once the client has taken the last. `sending` has the piece size of each that is under way."""

    def __init__(
        self, download: Download, threads: _Threads, sending: list[int], kind: str, headers: Mapping[str, str]
    ) -> None:
        super().__init__((), 200, {"Content-Length": str(download.size), **headers}, kind)
        self._download, self._threads, self._sending = download, threads, sending

    async def stream_response(self, send: Send) -> None:
        if len(self._sending) >= _DOWNLOADS and self._download.size > _SMALL_PIECE:
            message = f"the sidecar is sending {_DOWNLOADS} downloads, which is its limit"
            refusal = problem_response(Problem(Code.BUSY, message, "try again; stalled ones are soon cut off"), 503)
            await send({"type": "http.response.start", "status": 503, "headers": refusal.raw_headers})
            await send({"type": "http.response.body", "body": refusal.body})
            return
        size = _BIG_PIECE if self._sending.count(_BIG_PIECE) < _BIG_DOWNLOADS else _SMALL_PIECE
        pieces = self._pieces(size)
        self._sending.append(size)
        try:
            piece = await self._threads(lambda: next(pieces, b""))  # First, so that a failure can still be told.
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while piece:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                del piece  # The server has its own copy of what is unsent.
                await send({"type": "http.response.body", "more_body": True})  # Waits until that is gone.
                piece = await self._threads(lambda: next(pieces, b""))
            await send({"type": "http.response.body"})
        except BaseException:
            in_background("route", pieces.close)  # Closing a file can hang too.
            raise
        finally:
            self._sending.remove(size)

    def _pieces(self, size: int) -> Generator[bytes, None, None]:
        yield from self._download.chunks(size)


async def _run(run: str, prefix: Annotated[str, Query(description="The folder that a nested run is in.")] = "") -> Run:
    return checked_run(prefix, run)


_Label = Annotated[str, Field(pattern="=")]
NamedRun = Annotated[Run, Depends(_run)]


def run_routes(runs: Runs) -> APIRouter:
    router = APIRouter(tags=["runs"], responses=documented(404, 503))
    # The spool's threads are apart from the logdir's: when those all hang, the spool is needed most.
    in_logdir, from_logdir = _Threads(8, 10, "the logdir"), _Threads(8, 120, "the logdir")
    in_spool = _Threads(4, 60, "the spool")
    reporting = _Threads(2, 300, "the report")
    listing = _Threads(4, 30, "the logdir")  # A first listing of a big bucket takes longer than any one read.
    overviews = _Threads(2, 30, "the list of runs")
    sending: list[int] = []

    def threads_for(run: Run) -> _Threads:
        return in_spool if runs.is_spooled(run) else in_logdir

    async def answer(threads: _Threads, make: Callable[[], bytes], kind: str = _JSON) -> Response:
        return _Piecewise(await threads(lambda: Download.of(make())), in_spool, sending, kind, {})

    @router.get("/overview", response_model=Overview)
    async def get_overview(
        text: Annotated[str, Query(description="Words to find in a run's name, time, hosts or labels.")] = "",
        label: Annotated[
            list[_Label] | None, Query(max_length=LABELS, description="`K=V`, which a run must have.")
        ] = None,
        limit: Annotated[int, Query(ge=1, le=MOST_ROWS)] = 50,
    ) -> Response:
        """The page's list: the newest runs that match, each with its report in brief once that is known."""
        query = index.Query(text, dict(pair.split("=", 1) for pair in label or ()), limit)
        return await answer(overviews, lambda: ascii_json(runs.overview(query)))

    @router.get("/runs", response_model=RunPage)
    async def list_runs(
        prefix: Annotated[str | None, Query(description="Only the runs directly in this folder.")] = None,
        after: Annotated[str | None, Query(description="The `next` of the page before.")] = None,
        limit: Annotated[int, Query(ge=1, le=MOST_ROWS)] = 50,
    ) -> Response:
        """The logdir's runs, in falling order of name."""
        return await answer(listing, lambda: ascii_json(runs.page(prefix, after, limit)))

    @router.get("/runs/{run}", response_model=RunDetails)
    async def get_run(run: NamedRun) -> Response:
        return await answer(threads_for(run), lambda: ascii_json(runs.describe(run)))

    file_content: dict[int | str, dict[str, Any]] = {200: {"content": {_BINARY: {}}}}

    @router.get("/runs/{run}/files/{name}", response_class=Response, responses=file_content)
    async def download_file(run: NamedRun, name: str) -> Response:
        """One of the run's files or receipts."""
        threads = threads_for(run)
        download = await threads(lambda: runs.download(run, name))
        headers = attachment(name)
        return _Piecewise(download, from_logdir if threads is in_logdir else in_spool, sending, _BINARY, headers)

    page_content: dict[int | str, dict[str, Any]] = {200: {"content": {"text/html": {}}}}

    @router.get("/runs/{run}/report", response_model=Report, responses=page_content | documented(424, 507))
    async def get_report(
        run: NamedRun,
        request: Request,
        format: Literal["json", "html"] | None = None,
        against: Annotated[str, Query(description="The `run` of a base to compare with.")] = "",
    ) -> Response:
        """Why the slow requests were slow. Without `format`, a browser gets HTML and anyone else JSON."""
        html = format == "html" if format else request.headers.get("accept", "").startswith("text/html")
        base = checked_label(against) if against else None
        for each in filter(None, (run, base)):  # A hung logdir shows here, long before a report's deadline.
            await threads_for(each)(partial(runs.describe, each))
        return await answer(reporting, lambda: runs.report(run, base, as_html=html), "text/html" if html else _JSON)

    return router
