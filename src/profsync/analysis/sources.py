"""Finds each host's trace in a run folder, here or in a bucket."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from profsync import limits
from profsync.analysis.read.frameworks.engines import is_front_end
from profsync.errors import Code, ProfsyncError, UsageError
from profsync.logdir import layout, receipts
from profsync.logdir.copies import Copies
from profsync.logdir.location import is_url, open_store
from profsync.names import command_line
from profsync.trace.check import check_json
from profsync.trace.detect import Format, detect_format
from profsync.vitals import Vitals, read_vitals
from profsync.workers.metrics import ServerMetrics, stored_metrics
from profsync.workers.server import Server, stored_server

# PyTorch's users name their JSON as they like, and TensorFlow 2.0 wrote `local.trace`.
_MAY_BE_TRACE = re.compile(r"(.+)\.(json(\.gz)?|trace)", re.DOTALL)
_RUNS_NAMED = 5
_FOLDERS_SEARCHED = 5000


def local(source: str | os.PathLike[str], copies: Copies) -> str | os.PathLike[str]:
    """The source itself, or a copy of a bucket's run or trace file."""
    url = os.fspath(source).rstrip("/")
    if not is_url(url):
        return source
    store = open_store(url)
    parent, _, name = url.rpartition("/")
    if layout.host_and_rank(name) and not parent.endswith("/"):
        holder = open_store(parent)
        files = holder.list("").files
        if name in files:
            wanted = {key: entry for key, entry in files.items() if key == name or key.endswith(layout.ABOUT_A_HOST)}
            return copies.add(holder, wanted, parent) / name
    files = store.list("").files
    if not layout.best_traces(files):
        logdir = url.partition("/plugins/")[0]
        newest, listing = command_line("report", "latest", "--logdir", logdir), command_line("ls", logdir)
        raise ProfsyncError(
            Code.NOT_FOUND, f"{url} holds no trace", f"for its newest run: {newest}; for all: {listing}"
        )
    return copies.add(store, files, url)


def find_traces(source: str | os.PathLike[str]) -> dict[str, Path]:
    """Return `{host: file}` for a run folder or one file."""
    path = Path(source)
    if not path.exists():
        raise ProfsyncError(Code.NOT_FOUND, f"{path} does not exist", "name a run folder or a trace file")
    if not path.is_dir():
        host, _ = layout.host_and_rank(path.name) or (path.name.removesuffix(".gz").rsplit(".", 1)[0] or path.name, 0)
        return {layout.showable(host): path}
    traces = _traces_in(path)
    if len(traces) > limits.HOSTS:
        message = f"{path} has {len(traces):,} hosts, more than the limit of {limits.HOSTS:,}"
        raise ProfsyncError(Code.LIMIT_EXCEEDED, message, "report on its files one at a time")
    if traces:
        return traces
    runs = sorted(_runs_below(path), key=lambda run: (run.stat().st_mtime, run), reverse=True)
    if not runs:
        logdir = str(path).partition("/plugins/")[0]
        fix = f"name a trace file, or see why a run has none: profsync doctor --logdir {logdir}"
        raise ProfsyncError(Code.NOT_FOUND, f"{path} holds no trace", fix)
    more = f" and {len(runs) - _RUNS_NAMED:,} more" if len(runs) > _RUNS_NAMED else ""
    named = ", ".join(str(run.relative_to(path)) for run in runs[:_RUNS_NAMED])
    raise UsageError(
        f"{path} is not a run, but holds these: {named}{more}", f"for the newest: profsync report {runs[0]}"
    )


def stored_beside(trace: Path) -> tuple[ServerMetrics | None, Server | None, Vitals | None]:
    """Return what the capture stored of the server: its metrics, settings and vitals. A report does without."""
    host, _ = layout.host_and_rank(trace.name) or ("", 0)
    path, vitals = trace.with_name(host + layout.RECEIPT), read_vitals(trace.with_name(host + layout.VITALS))
    try:
        capture = receipts.decode(path.read_bytes(), receipts.Receipt, str(path)).capture
    except (OSError, ProfsyncError):
        return None, None, vitals
    return stored_metrics(capture), stored_server(capture), vitals


def _traces_in(folder: Path) -> dict[str, Path]:
    names = sorted(path.name for path in folder.iterdir() if layout.is_profile_file(path.name) and path.is_file())
    traces = layout.best_traces(names) or {
        layout.host_name(match[1]): name
        for name in reversed(names)  # Of two files for one host, the first.
        if (match := _MAY_BE_TRACE.fullmatch(name)) and _is_trace(folder / name)
    }
    judged = {host: name for host, name in traces.items() if not is_front_end(host)} or traces
    return {host: folder / name for host, name in sorted(judged.items())}


def _is_trace(path: Path) -> bool:
    try:
        if detect_format(path) is Format.chrome:
            check_json(path, max_bytes=limits.JSON_BYTES)
    except ProfsyncError as error:
        return error.code != Code.NOT_A_TRACE  # The report names a damaged one.
    return True


def _runs_below(top: Path) -> Iterator[Path]:
    for folder, children, names in itertools.islice(os.walk(top), _FOLDERS_SEARCHED):
        children[:] = [child for child in children if not child.startswith(".")]
        if any(map(_is_named_as_trace, filter(layout.is_profile_file, names))):
            yield Path(folder)


def _is_named_as_trace(name: str) -> bool:
    return bool(layout.host_and_rank(name)) or name.endswith(("trace.json", "trace.json.gz", ".trace"))
