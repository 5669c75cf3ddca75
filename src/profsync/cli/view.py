"""`profsync view`"""

import os
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from profsync.cli import lifetime, options, output, tensorboard
from profsync.cli.view_copy import ViewCopy
from profsync.errors import ProfsyncError, problem_of
from profsync.logdir.catalog import list_runs
from profsync.logdir.layout import TRACES, XPLANE, trace_link
from profsync.logdir.location import is_url, open_logdir, require_folder
from profsync.names import command_line
from profsync.results import SyncResult
from profsync.spool.ranks import hosts_in_logdir
from profsync.spool.scan import strangers_in
from profsync.store.base import Store
from profsync.store.folder import FolderStore
from profsync.threads import in_background
from profsync.units import parse_size

_PREPARING = "preparing a copy for TensorBoard"
_REST, _REST_PER_SECOND = 2.0, 5  # Between looks at the source, so that a big one keeps no core busy.


def command(
    source: Annotated[str, typer.Argument(metavar="LOGDIR|FILE", help="A folder, a bucket's URL or a trace file.")],
    port: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=65535, help="Default: 6006, or any port if that is taken.")
    ] = None,
    max_json_size: options.MaxJsonSize = options.DEFAULT_MAX_JSON_SIZE,
) -> None:
    """Start TensorBoard on loopback with the profsync tab, and print the link to the newest trace."""
    tensorboard.require_installed()
    with ExitStack() as stack:
        logdir = _viewable(source, parse_size(max_json_size, "--max-json-size"), stack)
        os.environ["PROFSYNC_MAX_JSON_SIZE"] = max_json_size  # For the tab.
        viewer = stack.enter_context(tensorboard.running(logdir, port))
        if found := _newest_trace(logdir):
            output.say(trace_link(viewer.url, *found))
        else:
            output.warn(_why_no_trace(source))
            output.say(f"{viewer.url}/#profile")
        output.note(f"the runs and their reports are at {viewer.url}/#profsync")
        output.note(f"TensorBoard is at {viewer.url}/#profile until you press Ctrl-C")
        _wait(viewer, lifetime.until_signalled())


def _newest_trace(logdir: Path) -> tuple[str, str] | None:
    for run in list_runs(FolderStore(logdir)):
        for host in run.hosts:
            if any(file.name.endswith(XPLANE) for file in host.files):
                return run.run, host.host
    return None


def _why_no_trace(source: str) -> str:
    strangers = None if Path(source).is_file() else strangers_in(open_logdir(source), source)
    if strangers:
        return "; ".join(strangers)
    return f"there is no trace yet; to learn why: {command_line('doctor', '--logdir', source)}"


def _wait(viewer: tensorboard.Viewer, ending: threading.Event) -> None:
    while not ending.wait(0.5):
        viewer.check_alive()


def _viewable(source: str, max_json_bytes: int, stack: ExitStack) -> Path:
    """Return a folder that TensorBoard can read: the source itself, or else a temporary copy."""
    is_file = not is_url(source) and Path(source).is_file()
    store = None if is_file else require_folder(open_logdir(source))
    if store and not store.remote and not _needs_mending(store):
        return Path(store.location)
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="profsync-view-", ignore_cleanup_errors=True)))
    if store is None:
        from profsync.shipping.imports import import_files

        with output.progress(_PREPARING) as update:
            result = import_files([Path(source)], folder, max_json_bytes=max_json_bytes, progress=update)
        _report(result)
        return folder
    copy, ended = ViewCopy(store, folder, max_json_bytes), threading.Event()
    with output.progress(_PREPARING):
        first = copy.update()
    assert first
    _report(first)
    output.note(f"showing a temporary copy; to keep one: {command_line('sync', source, './logs')}")
    in_background("copy", lambda: _keep_up(copy, ended))
    stack.callback(ended.set)
    return folder


def _keep_up(copy: ViewCopy, ended: threading.Event) -> None:
    took, trouble = 0.0, None
    while not ended.wait(max(_REST, _REST_PER_SECOND * took)):
        began, problem = time.monotonic(), None
        try:
            if copy.update():
                began = time.monotonic()  # Only a look that finds nothing says how long a look takes.
        except (ProfsyncError, OSError) as error:
            problem = problem_of(error)
        if problem and problem != trouble:
            output.warn(f"the copy may be out of date: {problem.message}")
        took, trouble = time.monotonic() - began, problem


def _needs_mending(store: Store) -> bool:
    """Is there a trace that TensorBoard would not show as it lies, and that was not mended in place?"""
    wanted, shown = set(), set()
    for found in hosts_in_logdir(store, lambda folder, error: None):
        if not found.files.keys().isdisjoint(TRACES):
            wanted.add((found.run, found.host))
        if found.folder == found.run.folder and XPLANE in found.files:
            shown.add((found.run, found.host))
    return not wanted <= shown


def _report(result: SyncResult) -> None:
    if result.error and not result.shipped:
        raise ProfsyncError(result.error.code, result.error.message, result.error.fix)
    for warning in result.warnings:
        output.warn(warning)
    for failed in result.failed:
        output.failure(failed.path, failed.error)
