"""Removing old runs. Only what a receipt lists, viewer caches, and what dead uploads left is ever removed."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from profsync.errors import Code, LogdirError, Problem
from profsync.logdir import catalog, layout, receipts
from profsync.logdir.catalog import RunInfo, Unfinished
from profsync.logdir.layout import RECEIPT, Run
from profsync.logdir.publish import RunFolder
from profsync.logdir.receipts import timestamp
from profsync.results import FailedFile
from profsync.store.base import Entry, NoSpace, Store
from profsync.units import format_count


@dataclass(frozen=True)
class PrunedRun:
    """`left` names the files that stay because no receipt lists them."""

    run: str
    files: int
    bytes: int
    left: tuple[str, ...]


@dataclass(frozen=True)
class SparedRun:
    run: str
    reason: str


@dataclass(frozen=True)
class PruneResult:
    logdir: str
    removed: tuple[PrunedRun, ...]
    spared: tuple[SparedRun, ...]
    unfinished: tuple[Unfinished, ...]
    failed: tuple[FailedFile, ...]
    dry_run: bool
    error: Problem | None


def choose(newest_first: Sequence[RunInfo], *, keep: int | None, older_than: float | None, now: float) -> list[RunInfo]:
    """Return the runs that are past every rule given."""
    if keep is None and older_than is None:
        return []
    cutoff = None if older_than is None else timestamp(max(now - older_than, 0))
    return [info for info in newest_first[keep or 0 :] if cutoff is None or (info.time or "") < cutoff]


def prune(
    store: Store, *, keep: int | None, older_than: float | None, min_age: float, dry_run: bool, now: float
) -> PruneResult:
    removed, spared, cleared, failed = [], [], [], []
    contents = catalog.read_logdir(store)
    for run in contents.unfinished:
        try:
            folder = RunFolder(store, run)
            if (left := catalog.unfinished(folder)) and left.leftovers:
                if left.time > timestamp(max(now - min_age, 0)):
                    spared.append(SparedRun(left.run, "its unfinished upload may still go on (see --min-age)"))
                    continue
                if not dry_run:
                    _delete(folder, [folder.files[name] for name in left.leftovers])
                cleared.append(left)
        except LogdirError as error:
            failed.append(FailedFile(run.label, error.problem))
    for info in choose(contents.runs, keep=keep, older_than=older_than, now=now):
        try:
            folder = RunFolder(store, Run(info.prefix, info.name))
            info = catalog.describe(folder)
            if reason := _reason_to_spare(folder, info, now - min_age):
                spared.append(SparedRun(info.run, reason))
            else:
                removed.append(_remove(folder, info, dry_run))
        except LogdirError as error:
            failed.append(FailedFile(info.run, error.problem))
    if not dry_run:
        with suppress(LogdirError):  # Slots are tiny, and may be another user's. The runs' result matters more.
            receipts.remove_old_slots(store, now)
    problem = failed[0].error if failed else None
    if problem and removed:
        problem = Problem(Code.PARTIAL, f"{format_count(len(failed), 'run')} could not be removed", problem.fix)
    return PruneResult(store.location, tuple(removed), tuple(spared), tuple(cleared), tuple(failed), dry_run, problem)


def _reason_to_spare(folder: RunFolder, info: RunInfo, recent: float) -> str | None:
    if info.warnings:
        return info.warnings[0]
    if info.labels.get("keep", "false").lower() not in ("false", "no", "0"):
        return "it is labelled keep"
    if not any(file.sha256 for host in info.hosts for file in host.files):
        return "no receipt lists its files"
    if any(entry.modified > recent for name, entry in folder.files.items() if not layout.is_viewer_cache(name)):
        return "it was written to very recently (see --min-age)"
    return None


def _remove(folder: RunFolder, info: RunInfo, dry_run: bool) -> PrunedRun:
    listed = folder.digests()
    caches = list(filter(layout.is_viewer_cache, folder.files))
    # Receipts go last: while one is there, an interrupted prune can be run again.
    doomed = [folder.files[name] for name in (*caches, *listed, *(n for n in folder.files if n.endswith(RECEIPT)))]
    if not dry_run:
        try:
            receipts.bury(folder.store, folder.run, listed.values())
        except NoSpace:
            # Make room first. At worst, a spool that still holds the run then ships it again.
            _delete(folder, doomed)
            with suppress(NoSpace):
                receipts.bury(folder.store, folder.run, listed.values())
        else:
            _delete(folder, doomed)
    left = tuple(file.name for host in info.hosts for file in host.files if file.name not in listed)
    return PrunedRun(info.run, len(doomed), sum(entry.size for entry in doomed), left)


def _delete(folder: RunFolder, entries: Sequence[Entry]) -> None:
    for entry in entries:
        folder.store.delete(entry.key)
    folder.store.tidy(folder.run.folder, remove_if_empty=True)
