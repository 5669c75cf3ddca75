"""Making the files that a logdir has besides the originals: converting, and putting a run's ranks on one clock."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from profsync import limits
from profsync.child import ChildRunner, time_for
from profsync.errors import Code, LogdirError, ProfsyncError, problem_of
from profsync.logdir import receipts
from profsync.logdir.hostfiles import HostFiles, SourceFile
from profsync.logdir.layout import RECEIPT, XPLANE, Run
from profsync.logdir.publish import RunFolder, write_now
from profsync.results import ConvertResult
from profsync.store.base import Store

_ONE_CLOCK_NS = 600 * 10**9  # Hosts that start further apart than this do not share a clock, or not a capture.
_TURNS = [threading.Lock() for _ in range(16)]


@dataclass(frozen=True, kw_only=True)
class Formats:
    """What is derived besides an XPlane, and how. Without a `child`, converting runs in this process.

    With `common_clock`, the derived XPlanes of a run's ranks are shifted to share one time axis.
    """

    chrome_trace: bool = False
    common_clock: bool = True
    max_json_bytes: int = limits.JSON_BYTES
    child: ChildRunner | None = None

    def convert(
        self, source: Path, target: Path, cancelled: Callable[[], bool] = lambda: False, origin_ns: int | None = None
    ) -> ConvertResult:
        if self.child:
            result: ConvertResult = self.child.call(
                "profsync.trace.convert:convert",
                source,
                target,
                timeout=time_for(source.stat().st_size),
                cancelled=cancelled,
                max_json_bytes=self.max_json_bytes,
                origin_ns=origin_ns,
            )
            return result

        from profsync.trace.convert import convert

        def progress(share: float) -> None:
            if cancelled():
                raise was_cancelled()

        return convert(source, target, max_json_bytes=self.max_json_bytes, progress=progress, origin_ns=origin_ns)


def was_cancelled() -> ProfsyncError:
    return ProfsyncError(Code.CANCELLED, "the capture was cancelled, and nothing was kept", "capture again")


def turn_at(run: Run) -> threading.Lock:
    """Lining up writes to other hosts than one's own, so the threads that derive a run's ranks take turns."""
    return _TURNS[hash(run) % len(_TURNS)]


def line_up(logdir: Store, run: Run, formats: Formats) -> list[str]:
    """Shift the ranks' derived XPlanes so that zero is the earliest one's start. Return any warnings.

    Viewers draw each host from its own zero, and the rank that started first can be the last to arrive.
    """
    folder, warnings = RunFolder(logdir, run), []
    zeros = dict(_zeros(folder))
    zero = 0
    for host in sorted(zeros, key=zeros.__getitem__):
        if not zero or zeros[host] - zero > _ONE_CLOCK_NS:
            zero = zeros[host]
        if zeros[host] == zero:
            continue
        try:
            _shift(folder, host, zero, formats)
        except (ProfsyncError, OSError) as error:
            if isinstance(error, LogdirError) or problem_of(error).code in (Code.DRAINING, Code.BUSY):
                raise
            warnings.append(f"{host} in the run {run.label} keeps its own time axis: {problem_of(error).message}")
    return warnings


def _zeros(folder: RunFolder) -> Iterator[tuple[str, int]]:
    """Each rank that has a derived XPlane, with the time that is zero on its axis."""
    for name, entry in folder.files.items():
        host = name.removesuffix(RECEIPT)
        if name.endswith(RECEIPT) and host + XPLANE in folder.files:
            receipt = receipts.remembered(folder.store.read, entry)
            if receipt and receipt.zero_ns and (record := receipt.files.get(host + XPLANE)) and record.derived:
                yield host, receipt.zero_ns


def _shift(folder: RunFolder, host: str, zero_ns: int, formats: Formats) -> None:
    receipt = folder.receipt(host)
    assert receipt
    with tempfile.TemporaryDirectory(prefix=".profsync-") as scratch:
        source = SourceFile(folder.store, folder.files[host + XPLANE], XPLANE).fetch(lambda: Path(scratch))
        shifted = Path(formats.convert(source, Path(scratch, f"shifted{XPLANE}"), origin_ns=zero_ns).output)
        files = (SourceFile.of_file(shifted, XPLANE, derived=True),)
        write_now(folder.store, folder.publish(HostFiles(host, files, replace(receipt, zero_ns=zero_ns))))
