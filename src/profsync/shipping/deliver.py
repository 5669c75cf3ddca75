"""The path that every trace takes into a logdir: check, plan, publish the originals, derive."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from profsync import limits
from profsync.errors import Code, LogdirError, Problem, ProfsyncError, TraceError, problem_of
from profsync.logdir import layout, receipts
from profsync.logdir.hostfiles import HostFiles, SourceFile
from profsync.logdir.layout import CHROME, JSON_TRACES, TRACES, VITALS, XPLANE, Run
from profsync.logdir.publish import Placement, RunFolder, Writing, write_now
from profsync.names import command_line
from profsync.results import ConvertResult
from profsync.shipping.derive import Formats, line_up, turn_at, was_cancelled
from profsync.spool.parts import part_named
from profsync.store.base import Store
from profsync.trace.check import XPlaneSummary, check_gzip, check_json, check_xplane, no_events

# What is wrong with the file itself. Trying again is pointless until it changes.
CONTENT_CODES = (
    Code.TRUNCATED,
    Code.DAMAGED,
    Code.NOT_A_TRACE,
    Code.LIMIT_EXCEEDED,
    Code.NO_EVENTS,
    Code.HIDDEN_PLANES,
)
# Parsing every event takes several times as long as copying, so a scan checks only a larger XPlane's framing.
_PARSED_IF_FOUND = 64 * limits.MIB
_MOST_ATTEMPTS = 2
# A smaller file cannot exhaust a container, so an unrelated kill must not count against it.
_RISKY_BYTES = 256 * limits.KIB
_CONVERTER_DIED = (Code.OUT_OF_MEMORY, Code.TIMED_OUT, Code.INTERNAL)


def check(
    path: Path, suffix: str, *, count_up_to: int, max_json_bytes: int = limits.JSON_BYTES
) -> XPlaneSummary | None:
    """Raise TraceError if a file is not fit for a logdir. An XPlane of up to `count_up_to` bytes is parsed whole."""
    if suffix == XPLANE:
        summary = check_xplane(path, count=path.stat().st_size <= count_up_to)
        if summary.hidden and not summary.shows_events:
            message = f"{path} has events only on planes that viewers hide, such as {summary.hidden[0]!r}"
            raise TraceError(Code.HIDDEN_PLANES, message, f"{command_line('import')} makes a copy that they show")
        if not summary.shows_events:
            raise no_events(path)
        return summary
    if suffix in JSON_TRACES:
        check_json(path, max_bytes=max_json_bytes)
    elif suffix.endswith(".gz"):
        check_gzip(path, max_bytes=max_json_bytes)
    return None


def deliver(
    logdir: Store, run: Run, files: HostFiles, formats: Formats, cancelled: Callable[[], bool] = lambda: False
) -> Delivery:
    """Take every step, once, for a capture or an import. If this raises, what it wrote has been taken back."""
    with closing(Delivery(logdir, run, files, formats, cancelled)) as delivery:
        try:
            delivery.recognise(files)
            write_now(logdir, delivery.publish())
            delivery.finish()
        except BaseException:
            with suppress(LogdirError):
                delivery.withdraw()
            raise
    return delivery


class Delivery:
    """One host's way into a logdir: `recognise`, `publish`, and then `derive` or `finish`.

    After a failure the steps can be taken again, from the first. A host that `is_found` by a scan, and was not asked
    for, is left out if it was pruned. `placement` is None while the logdir has nothing of the host. `rejected` holds
    the bad files, by suffix. `derive_error` says why a format is missing though its original is published.
    """

    def __init__(
        self,
        logdir: Store,
        run: Run,
        files: HostFiles,
        formats: Formats,
        cancelled: Callable[[], bool] = lambda: False,
        *,
        is_found: bool = False,
    ) -> None:
        self.run = run
        self.placement: Placement | None = None
        self.rejected: dict[str, Problem] = {}
        self.derive_error: Problem | None = None
        self.warnings: tuple[str, ...] = ()
        self._logdir = logdir
        self._good = files
        self._formats = formats
        self._cancelled = cancelled
        self._is_found = is_found
        self._folder: RunFolder | None = None
        self._known: set[str] = set()
        self._written: dict[str, SourceFile] = {}
        self._is_resumed = False
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    @property
    def has_written(self) -> bool:
        return bool(self._folder and self._folder.created)

    def is_cancelled(self) -> bool:
        return self._cancelled() and not self._is_resumed  # What an earlier process published stays.

    def recognise(self, files: HostFiles) -> bool:
        """Learn which of the files the logdir has, without reading any. Return whether that is all of them."""
        is_first = self._folder is None
        if self._folder:
            self._folder.refresh()
        else:
            self._folder = RunFolder(self._logdir, self.run, files.host)
        self._good, self._known, self.rejected = files, self._folder.recognise(files), {}
        self._is_resumed |= is_first and bool(self._known)
        return len(self._known) == len(files.files)

    def forget_known(self) -> None:
        """Have every file checked."""
        self._known = set()

    def publish(self, *, dry_run: bool = False) -> Writing[None]:
        """Check the new files, choose the host's name in the run, and write the good ones."""
        assert self._folder
        if self.is_cancelled():
            return
        for file in self._good.files:
            if file.suffix not in self._known:
                self._check(file)
        if self._is_found:
            self._leave_out_pruned()
        self.placement = None
        if layout.is_only_about(file.suffix for file in self._good.files):
            return
        plan = self._folder.plan(self._good)
        self.placement = Placement(plan.host, plan.old or self._good.about, tuple(plan.writes))
        # Another thread may be shifting a rank, so that one's receipt is completed in its turn.
        if not dry_run and not (self._is_rank() and plan.old and not plan.old.complete and not plan.writes):
            self._note((yield from self._folder.publish(self._good, plan)))

    def _check(self, file: SourceFile) -> None:
        """Leave out a file that is not fit for a logdir."""
        path, about, max_bytes = None, self._good.about, self._formats.max_json_bytes
        count_up_to = _PARSED_IF_FOUND if self._is_found else limits.XPLANE_BYTES
        try:
            path = file.fetch(self._scratch_folder)
            if file.suffix in JSON_TRACES:
                about = replace(about, outline=check_json(path, max_bytes=max_bytes))
            elif summary := check(path, file.suffix, count_up_to=count_up_to, max_json_bytes=max_bytes):
                about = replace(about, events=summary.events or about.events)
                if not summary.fit_for_viewers:
                    mend = "`profsync import` mends a copy"
                    self._warn([f"{file.source} has planes that viewers hide or fail on; {mend}"])
            file.verify()
        except (TraceError, OSError) as error:
            self._reject(file, _about(file, path, problem_of(error)))
        else:
            self._good = replace(self._good, about=about)

    def _leave_out_pruned(self) -> None:
        """A spool may still hold what was pruned from the logdir."""
        originals = [file for file in self._good.files if not file.derived]
        digests = receipts.pruned_digests(self._logdir, self.run) if originals and not self._known else None
        if digests and all(file.digest() in digests for file in originals):
            self._warn([f"{self.run.label} was pruned, so it is not shipped again; `profsync import` restores it"])
            self._good = replace(self._good, files=())

    def missing(self) -> list[tuple[SourceFile, str]]:
        """The formats that the published host lacks, each as the file to derive it from, and its suffix."""
        files = {file.suffix: file for file in self._good.files}
        original = next((files[suffix] for suffix in (XPLANE, *JSON_TRACES) if suffix in files), None)
        if not (original and self.placement and self._folder):
            return []
        wanted = (XPLANE, CHROME) if self._formats.chrome_trace else (XPLANE,)
        return [(original, suffix) for suffix in wanted if self.placement.host + suffix not in self._folder.files]

    def must_derive(self) -> bool:
        """A rank is always looked at again, since a process can die before it has lined up the others."""
        return bool(self.missing()) or self._is_rank()

    def derive(self) -> None:
        """Convert and publish what is missing. A trace that proves unreadable is rejected, and taken back."""
        if not self._is_rank():
            self._derive()
            return
        with turn_at(self.run):
            assert self._folder and self.placement
            if not self.placement.receipt.complete:
                self._folder.refresh()
                self._note(write_now(self._logdir, self._folder.publish(self._good)))
            self._derive()
            self._warn(line_up(self._logdir, self.run, self._formats))

    def _is_rank(self) -> bool:
        if not (self._formats.common_clock and self.placement):
            return False
        is_json = any(file.suffix in JSON_TRACES for file in self._good.files)
        return is_json and part_named(self._good.host).knowing(self.placement.receipt.outline).may_have_peers

    def _derive(self) -> None:
        for original, suffix in self.missing():
            assert self._folder and self.placement
            # Reading the logdir's copy spares a bucket's mirror a second download.
            copy = self._folder.files[self.placement.host + original.suffix]
            source = original if self._logdir.remote else SourceFile(self._logdir, copy, original.suffix)
            path = source.fetch(self._scratch_folder)
            try:
                result = self._convert(path, self._scratch_folder() / f"derived{suffix}")
            except ProfsyncError as error:
                if error.code is not Code.CANCELLED:
                    self._fail_to_derive(original, suffix, error, _about(original, path, error.problem))
                return
            if self._logdir.remote:
                original.verify()
            derived = SourceFile.of_file(Path(result.output), suffix, derived=True)
            about = self._good.about
            if suffix == XPLANE:
                zero_ns = result.origin_ns if self._is_rank() else None
                about = replace(about, events=result.events, zero_ns=zero_ns)
            self._warn(result.warnings)
            self._folder.refresh()
            files = HostFiles(self._good.host, (*self._good.files, derived), about)
            self._note(write_now(self._logdir, self._folder.publish(files)))

    def finish(self) -> None:
        """Derive for a capture. One that was cancelled, or that has no trace, leaves no run."""
        if not self.is_cancelled():
            self.derive()
        if self.is_cancelled():
            self.withdraw()
            raise was_cancelled()
        if not any(file.suffix in TRACES for file in self._good.files):
            self.withdraw()

    def withdraw(self) -> None:
        """Take back every file that this delivery created."""
        if self._folder:
            self._folder.withdraw()
        self.placement = None

    def close(self) -> None:
        """Remove the downloads and the conversions. The steps can still be taken again."""
        if self._scratch:
            self._scratch.cleanup()
            self._scratch = None

    def _scratch_folder(self) -> Path:
        self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix=".profsync-")
        return Path(self._scratch.name)

    def _warn(self, warnings: Iterable[str]) -> None:
        self.warnings = tuple(dict.fromkeys((*self.warnings, *warnings)))

    def _reject(self, file: SourceFile, problem: Problem) -> None:
        self.rejected[file.suffix] = problem
        self._good = replace(self._good, files=tuple(other for other in self._good.files if other is not file))

    def _note(self, placement: Placement) -> None:
        """Add one step's writes to those of the steps before."""
        self._written |= {placement.host + file.suffix: file for file in placement.written}
        written = (file for name, file in self._written.items() if name in placement.receipt.files)
        self.placement = Placement(placement.host, placement.receipt, tuple(written))

    def _fail_to_derive(self, original: SourceFile, suffix: str, error: ProfsyncError, problem: Problem) -> None:
        assert self._folder and self.placement
        host = self.placement.host
        is_unreadable = error.code in CONTENT_CODES and suffix == XPLANE
        if is_unreadable and host + original.suffix in self._folder.created:
            self._folder.withdraw(self._folder.created.keys() & {host + original.suffix, host + VITALS})
            self._reject(original, problem)
            receipt = self._folder.receipt(host)
            self.placement = None
            if receipt and self._good.files:
                self._note(Placement(host, receipt, ()))
        elif error.code in CONTENT_CODES:
            self.derive_error = problem
        elif error.code in _CONVERTER_DIED:
            message = f"{original.source} is set aside: {problem.message}. The original is in the logdir"
            fix = "convert it on a machine with more memory or time: profsync sync LOGDIR LOGDIR"
            self.derive_error = Problem(error.code, message, fix)
        else:
            raise error

    def _convert(self, source: Path, target: Path) -> ConvertResult:
        if self._formats.child is None:
            return self._formats.convert(source, target, self.is_cancelled)

        assert self._folder and self.placement
        host, size = self.placement.host, source.stat().st_size
        for attempt in range(self.placement.receipt.derive_attempts, _MOST_ATTEMPTS):
            if size > _RISKY_BYTES:  # Counted beforehand, since running out of memory can kill the whole container.
                self._folder.note_attempts(host, attempt + 1)
            try:
                result = self._formats.convert(source, target, self.is_cancelled)
            except (ProfsyncError, OSError) as error:
                out_of_memory = problem_of(error).code is Code.OUT_OF_MEMORY
                self._folder.note_attempts(host, attempt + out_of_memory)
                if not out_of_memory:
                    raise
            else:
                return result
        raise ProfsyncError(Code.OUT_OF_MEMORY, "converting it ran out of memory twice", "")


def _about(file: SourceFile, copy: Path | None, problem: Problem) -> Problem:
    """Name the user's file, where a problem names the copy that was read."""
    return replace(problem, message=problem.message.replace(str(copy), file.source)) if copy else problem
