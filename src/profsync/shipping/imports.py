"""Making a run out of trace files of any format."""

from __future__ import annotations

import os
import re
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from profsync import limits, names
from profsync.errors import LogdirError, ProfsyncError, problem_of
from profsync.logdir import receipts
from profsync.logdir.hostfiles import HostFiles, SourceFile
from profsync.logdir.layout import PERFETTO_COPY, XPLANE, Run, host_name, host_names, known_suffix
from profsync.logdir.location import Location, check_writable, open_logdir
from profsync.results import ConvertResult, SyncResult
from profsync.shipping.deliver import deliver
from profsync.shipping.derive import Formats, line_up
from profsync.shipping.sync import ResultJournal
from profsync.spool.parts import part_named
from profsync.trace.check import check_xplane
from profsync.trace.chrome.outline import outline_of
from profsync.trace.convert import convert
from profsync.trace.detect import Format, detect_format

_EXTENSIONS = re.compile(r"(\.(pt|trace|xplane|json|jsonl|gz|pb|sqlite|sqlite3|db|nvvp|nvprof|txt))+$", re.IGNORECASE)


def import_files(
    files: Sequence[Path],
    logdir: Location,
    *,
    name: str | None = None,
    labels: Mapping[str, str] | None = None,
    max_json_bytes: int = limits.JSON_BYTES,
    progress: Callable[[float], None] = lambda share: None,
) -> SyncResult:
    """Publish each file as one host of a run: the original as it is, and an XPlane if it is not one already."""
    run = Run("", names.new_run_name() if name is None else names.check_name(name, "the run name"))
    store = open_logdir(logdir)
    check_writable(store)
    journal, taken = ResultJournal(), set()
    repeats = _repeats(files)
    journal.warnings += [f"{file} is left out, since it goes with {trace.name}" for file, trace in repeats.items()]
    files = [file for file in files if file not in repeats]
    for number, file in enumerate(files):
        host = next(h for h in host_names(host_name(names.safe_name(_EXTENSIONS.sub("", file.name)))) if h not in taken)
        taken.add(host)
        try:
            with tempfile.TemporaryDirectory(prefix=".profsync-") as scratch:
                items, converted = _prepare(
                    file,
                    Path(scratch),
                    max_json_bytes,
                    journal,
                    lambda share, n=number: progress((n + share) / len(files)),
                )
                about = receipts.Receipt(
                    origin=f"{os.uname().nodename}:{file.resolve()}",
                    time=receipts.timestamp(time.time()),
                    labels=dict(labels or {}),
                    events=converted.events if converted else None,
                    zero_ns=converted.origin_ns if converted and _is_rank(host, converted, max_json_bytes) else None,
                )
                delivery = deliver(store, run, HostFiles(host, items, about), Formats(max_json_bytes=max_json_bytes))
        except LogdirError:
            raise
        except (ProfsyncError, OSError) as error:
            journal.failed(str(file), problem_of(error))
            continue
        journal.delivered(delivery)
        for problem in delivery.rejected.values():
            journal.failed(str(file), problem)
    journal.warnings += line_up(store, run, Formats())
    return journal.result(store.location)


def _repeats(files: Sequence[Path]) -> dict[Path, Path]:
    """The files that a worker wrote beside its XPlane, each with that XPlane. They are no hosts of their own."""
    xplanes = {file for file in files if file.name.endswith(XPLANE)}
    in_folder = {file.parent: file for file in sorted(xplanes)}
    repeats = {}
    for file in files:
        if file.name == PERFETTO_COPY and file.parent in in_folder:
            repeats[file] = in_folder[file.parent]
        elif file not in xplanes and (suffix := known_suffix(file.name)):
            xplane = file.with_name(file.name.removesuffix(suffix) + XPLANE)
            if xplane in xplanes:
                repeats[file] = xplane
    return repeats


def _is_rank(host: str, converted: ConvertResult, max_json_bytes: int) -> bool:
    if part_named(host).may_have_peers:
        return True
    return (
        converted.input_format == Format.chrome and outline_of(Path(converted.input), max_json_bytes).rank is not None
    )


def _prepare(
    file: Path, scratch: Path, max_json_bytes: int, journal: ResultJournal, progress: Callable[..., None]
) -> tuple[tuple[SourceFile, ...], ConvertResult | None]:
    kind = detect_format(file)
    with file.open("rb") as stream:
        zipped = stream.read(2) == b"\x1f\x8b"
    if kind is Format.xplane and not zipped and check_xplane(file, count=False).fit_for_viewers:
        return (SourceFile.of_file(file, XPLANE),), None
    # Under a name that no viewer reads, whatever the file was called.
    extension = {Format.xplane: ".pb", Format.tf20: ".pb", Format.chrome: ".json"}.get(kind, ".sqlite")
    original = SourceFile.of_file(file, f".source{extension}{'.gz' if zipped else ''}")
    result = convert(file, scratch / f"derived{XPLANE}", max_json_bytes=max_json_bytes, progress=progress)
    journal.warnings += result.warnings
    journal.warnings += [f"{file}: not carried over: {count:,} {what}" for what, count in result.dropped.items()]
    return (original, SourceFile.of_file(Path(result.output), XPLANE, derived=True)), result
