"""Finds each host's trace in a run folder."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from profsync import limits
from profsync.errors import Code, ProfsyncError, UsageError
from profsync.logdir import layout, receipts
from profsync.trace.check import check_json
from profsync.workers.metrics import ServerMetrics, stored_metrics

_ENDINGS = (layout.XPLANE, *layout.JSON_TRACES)  # The best first.
_ORIGINAL = re.compile(r"(.+)\.source\..+", re.DOTALL)
_ANY_JSON = re.compile(r"(.+)\.json(\.gz)?", re.DOTALL)  # PyTorch's users name their files as they like.
_RUNS_NAMED = 5
_FOLDERS_SEARCHED = 5000


def find_traces(source: str | os.PathLike[str]) -> dict[str, Path]:
    """Return `{host: file}` for a run folder or one file."""
    if re.match(r"(s3|gs|az)://", os.fspath(source)):
        fix = f"mirror the logdir first: profsync sync {os.fspath(source).partition('/plugins/')[0]} ./logs"
        raise UsageError(f"{source} is in a bucket, and a report reads local files", fix)
    path = Path(source)
    if not path.exists():
        raise ProfsyncError(Code.NOT_FOUND, f"{path} does not exist", "name a run folder or a trace file")
    if not path.is_dir():
        host, _ = _host_and_rank(path.name) or (path.name.removesuffix(".gz").rsplit(".", 1)[0] or path.name, 0)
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


def metrics_beside(trace: Path) -> ServerMetrics | None:
    """Return what the capture stored of the server's metrics page. A report does without it."""
    host, _ = _host_and_rank(trace.name) or ("", 0)
    path = trace.with_name(host + layout.RECEIPT)
    try:
        return stored_metrics(receipts.decode(path.read_bytes(), receipts.Receipt, str(path)).capture)
    except (OSError, ProfsyncError):
        return None


def _host_and_rank(name: str) -> tuple[str, int] | None:
    if original := _ORIGINAL.fullmatch(name):
        return original[1], len(_ENDINGS)
    for rank, ending in enumerate(_ENDINGS):
        if name.endswith(ending) and name != ending:
            return name.removesuffix(ending), rank
    return None


def _traces_in(folder: Path) -> dict[str, Path]:
    files = [path for path in folder.iterdir() if layout.is_profile_file(path.name) and path.is_file()]
    traces: dict[str, Path] = {}
    ranks: dict[str, int] = {}
    # Of names that differ only in what the logdir would change, the plain one comes first.
    found = [(*each, path) for path in files if (each := _host_and_rank(path.name))]
    found = found or [
        (match[1], 0, path) for path in files if (match := _ANY_JSON.fullmatch(path.name)) and _is_trace(path)
    ]
    for host, rank, path in sorted(found, key=lambda each: (each[1], layout.host_name(each[0]) != each[0], each[0])):
        name = layout.host_name(host)
        if ranks.setdefault(name, rank) == rank:
            traces.setdefault(layout.showable(host) if name in traces else name, path)
    return dict(sorted(traces.items()))


def _is_trace(path: Path) -> bool:
    try:
        check_json(path, max_bytes=limits.JSON_BYTES)
    except ProfsyncError as error:
        return error.code != Code.NOT_A_TRACE  # The report names a damaged one.
    return True


def _runs_below(top: Path) -> Iterator[Path]:
    for folder, children, names in itertools.islice(os.walk(top), _FOLDERS_SEARCHED):
        children[:] = [child for child in children if not child.startswith(".")]
        if any(layout.is_profile_file(name) and _host_and_rank(name) for name in names):
            yield Path(folder)
