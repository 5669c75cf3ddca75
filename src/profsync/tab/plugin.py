"""The tab's routes: the page, and the sidecar's routes for reading runs. Nothing here writes to the logdir."""

from __future__ import annotations

import itertools
import os
import threading
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from tensorboard.plugins.base_plugin import FrontendMetadata, TBPlugin
from werkzeug.wrappers import Request, Response

from profsync import limits
from profsync.errors import Code, Problem, UsageError, problem_of, require_supported_platform
from profsync.names import parse_labels
from profsync.units import parse_size
from profsync.web.answers import PROBLEM_TYPE, ProblemDetails, ascii_json, attachment
from profsync.web.page import REPORT_POLICY, page_file, page_policy

if TYPE_CHECKING:
    from profsync.web.runs import Runs

# TensorBoard calls this in a frame whose policy is its own, so the frame moves on to the page.
_ENTRY = 'export const render = () => location.replace(new URL("index.html", import.meta.url));\n'
_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store", "Content-Security-Policy": REPORT_POLICY}
_JSON = "application/json"


class Plugin(TBPlugin):  # type: ignore[misc]
    """It opens the logdir at the first request, so that TensorBoard's start waits for nothing."""

    plugin_name = "profsync"

    def __init__(self, logdir: str) -> None:
        self._logdir = logdir
        self._lock = threading.Lock()
        self._runs: Runs | None = None

    def is_active(self) -> bool:
        return True  # With no runs yet, the page waits for the first.

    def frontend_metadata(self) -> Any:
        return FrontendMetadata(es_module_path="/tab.js", disable_reload=True)

    def get_plugin_apps(self) -> dict[str, Any]:
        return {"/*": Request.application(self._serve)}

    def _serve(self, request: Any) -> Any:
        try:
            if request.method in ("GET", "HEAD"):
                response = self._answer(request.path.partition("/plugin/profsync/")[2].split("/"), request.args)
            else:
                problem = Problem(Code.FORBIDDEN, "the profsync tab is read-only", "capture from a sidecar's page")
                response = _refusal(problem, HTTPStatus.METHOD_NOT_ALLOWED)
                response.headers["Allow"] = "GET, HEAD"
        except Exception as error:
            response = _refusal(problem_of(error))
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    def _answer(self, path: list[str], query: Any) -> Any:
        match path:
            case ["tab.js"]:
                return Response(_ENTRY, content_type="text/javascript")
            case ["v1", "status"]:
                return Response(ascii_json({"tab": True}), content_type=_JSON)
            case ["v1", *rest]:
                return self._about_runs(rest, query)
            case [name] | ["static", name] if found := page_file(name or "index.html"):
                policy = {"Content-Security-Policy": page_policy(framed=True)}
                return Response(found[0], content_type=found[1], headers=policy)
        return _no_route()

    def _about_runs(self, path: list[str], query: Any) -> Any:
        runs = self._opened()
        from profsync.web.index import Query
        from profsync.web.runs import MOST_ROWS, checked_label, checked_run

        match path:
            case ["overview"]:
                limit = query.get("limit", 50, type=int)
                if not 1 <= limit <= MOST_ROWS:
                    raise UsageError(f"the limit is {limit}", f"give from 1 to {MOST_ROWS}")
                wanted = Query(query.get("text", ""), parse_labels(query.getlist("label")), limit)
                return Response(ascii_json(runs.overview(wanted)), content_type=_JSON)
            case ["runs", name]:
                info = runs.describe(checked_run(query.get("prefix", ""), name))
                return Response(ascii_json(info), content_type=_JSON)
            case ["runs", name, "report"]:
                run, as_html = checked_run(query.get("prefix", ""), name), query.get("format") == "html"
                text = runs.report(
                    run, checked_label(query["against"]) if query.get("against") else None, as_html=as_html
                )
                return Response(text, content_type="text/html; charset=utf-8" if as_html else _JSON)
            case ["runs", name, "files", file]:
                download = runs.download(checked_run(query.get("prefix", ""), name), file)
                pieces = download.chunks(limits.MIB)
                body = itertools.chain([next(pieces, b"")], pieces)  # The first now, so that a failure can be told.
                headers = attachment(file) | {"Content-Length": str(download.size)}
                return Response(body, content_type="application/octet-stream", headers=headers)
        return _no_route()

    def _opened(self) -> Runs:
        require_supported_platform()
        from profsync.child import ChildRunner, default_memory_cap
        from profsync.logdir.location import open_logdir
        from profsync.web.runs import Captures, Runs

        with self._lock:
            if self._runs is None:
                child = ChildRunner(_size("PROFSYNC_CHILD_MEMORY") or default_memory_cap())
                most_json = _size("PROFSYNC_MAX_JSON_SIZE") or limits.JSON_BYTES
                self._runs = Runs(open_logdir(self._logdir, patient=True), child, most_json, Captures())
            return self._runs


def _size(variable: str) -> int | None:
    return parse_size(os.environ[variable], variable) if os.environ.get(variable) else None


def _no_route() -> Any:
    return _refusal(Problem(Code.NOT_FOUND, "the profsync tab has no such route", "open the tab in TensorBoard"))


def _refusal(problem: Problem, status: int | None = None) -> Any:
    details = ProblemDetails.of(problem, status)
    return Response(ascii_json(details), details.status, content_type=PROBLEM_TYPE)
