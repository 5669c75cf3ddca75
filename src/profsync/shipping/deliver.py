"""The path that every trace takes into a logdir: check, derive what is missing, publish."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from profsync import limits
from profsync.child import ChildRunner, time_for
from profsync.errors import Code, Problem, ProfsyncError, TraceError, problem_of
from profsync.logdir import tombstones
from profsync.logdir.layout import CHROME, JSON_TRACES, XPLANE, Run
from profsync.logdir.parcel import Item, Parcel
from profsync.logdir.publish import Placement, RunFolder, holding
from profsync.results import ConvertResult
from profsync.shipping.check import check, is_doubtful
from profsync.store.base import Store

# What is wrong with the file itself. Trying again is pointless until it changes.
CONTENT_CODES = (Code.TRUNCATED, Code.DAMAGED, Code.NOT_A_TRACE, Code.LIMIT_EXCEEDED, Code.NO_EVENTS)

_MAX_ATTEMPTS = 2
# A smaller file cannot exhaust a container, so an unrelated kill must not count against it.
_RISKY_BYTES = 256 * limits.KIB


@dataclass(frozen=True, kw_only=True)
class Policy:
    """How to deliver. With a `child`, deriving runs in a child process."""

    derive: bool = True
    chrome_trace: bool = False
    child: ChildRunner | None = None
    max_json_bytes: int = limits.JSON_BYTES
    count_up_to: int = 8 * limits.MIB
    skip_pruned: bool = False
    reread: bool = False  # Check even the files that the logdir seems to have.
    dry_run: bool = False


@dataclass
class Delivery:
    """What became of a parcel. `rejected` is by suffix. `underived` means that a file is still to be derived.

    `held` is the suffix of a trace that was left out until deriving shows whether it can be read.
    """

    placement: Placement | None = None
    pruned: bool = False
    rejected: dict[str, Problem] = field(default_factory=dict)
    underived: bool = False
    held: str | None = None
    derive_error: Problem | None = None
    warnings: tuple[str, ...] = ()


def deliver(logdir: Store, run: Run, parcel: Parcel, policy: Policy) -> Delivery:
    """Publish the parcel's good files. Raises ProfsyncError only if the logdir or the source fails."""
    delivery = Delivery()
    with _Scratch() as scratch:
        with holding(logdir, run, parcel.host) as folder:
            known = folder.recognise(parcel)
            parcel = _checked(parcel, known, policy, scratch, delivery)
            if not parcel.items:
                return delivery
            if policy.skip_pruned and not known and _was_pruned(folder, parcel):
                delivery.pruned = True
                return delivery
            planned = folder.publish(parcel, dry_run=True)
            wanted = _missing(folder, planned, parcel, policy)
            if not wanted or policy.dry_run:
                delivery.placement = planned if policy.dry_run else folder.publish(parcel)
                return delivery
            original, suffix = wanted
            unproven = suffix == XPLANE and original in planned.written
            if not policy.derive:
                delivery.underived = True
                # A bigger file goes first whatever it holds, since its attempts are counted in its receipt.
                may_wait = unproven and original.size <= _RISKY_BYTES
                if may_wait and is_doubtful(original.fetch(scratch)):
                    delivery.held, parcel = original.suffix, _without(parcel, original)
                delivery.placement = folder.publish(parcel) if parcel.items else None
                return delivery
            copy = folder.files.get(planned.host + original.suffix)
            if copy and not logdir.remote and original not in planned.written:
                original = Item(logdir, copy, original.suffix)  # Saves a second download from a bucket.

        attempts = _Attempts(logdir, run, parcel.host, planned, original, policy)
        try:
            path = original.fetch(scratch)
            result = attempts.run(lambda: _convert(path, scratch() / f"derived{suffix}", policy))
            derived = Item.of_file(Path(result.output), suffix, derived=True)
            about = replace(parcel.about, events=result.events if suffix == XPLANE else parcel.about.events)
            parcel = Parcel(parcel.host, (*parcel.items, derived), about)
            delivery.warnings += result.warnings
        except ProfsyncError as error:
            if error.code in CONTENT_CODES and unproven:
                delivery.rejected[original.suffix] = error.problem
                parcel = _without(parcel, original)
            elif error.code in (Code.IO_ERROR, Code.LOGDIR_UNAVAILABLE, Code.LOGDIR_UNSAFE, Code.DRAINING, Code.BUSY):
                raise
            else:
                delivery.derive_error = error.problem
        if parcel.items:
            with holding(logdir, run, parcel.host) as folder:
                delivery.placement = folder.publish(parcel)
    return delivery


def _without(parcel: Parcel, unwanted: Item) -> Parcel:
    return replace(parcel, items=tuple(item for item in parcel.items if item is not unwanted))


class _Scratch:
    """A temporary folder that is made only if someone asks for it."""

    def __init__(self) -> None:
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def __call__(self) -> Path:
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix=".profsync-")
        return Path(self._folder.name)

    def __enter__(self) -> _Scratch:
        return self

    def __exit__(self, *_: object) -> None:
        if self._folder:
            self._folder.cleanup()


def _checked(parcel: Parcel, known: set[str], policy: Policy, scratch: _Scratch, delivery: Delivery) -> Parcel:
    """Return the parcel without its bad files, which are noted in the delivery."""
    events = parcel.about.events
    for item in parcel.items:
        if item.suffix in known and not policy.reread:
            continue
        path = None
        try:
            path = item.fetch(scratch)
            summary = check(path, item.suffix, count_up_to=policy.count_up_to, max_json_bytes=policy.max_json_bytes)
            item.verify()
            if summary and summary.events is not None:
                events = summary.events
            if summary and not summary.fit_for_viewers:
                delivery.warnings += (
                    f"{item.source} has planes that viewers hide or fail on; `profsync import` mends a copy",
                )
        except TraceError as error:
            message = error.message.replace(str(path), item.source) if path else error.message
            delivery.rejected[item.suffix] = replace(error.problem, message=message)
        except OSError as error:
            delivery.rejected[item.suffix] = problem_of(error)
    good = tuple(item for item in parcel.items if item.suffix not in delivery.rejected)
    return Parcel(parcel.host, good, replace(parcel.about, events=events))


def _was_pruned(folder: RunFolder, parcel: Parcel) -> bool:
    digests = tombstones.pruned_digests(folder.store, folder.run)
    return bool(digests) and all(item.digest() in digests for item in parcel.items if not item.derived)


def _missing(folder: RunFolder, planned: Placement, parcel: Parcel, policy: Policy) -> tuple[Item, str] | None:
    """Return the item to derive from and the suffix to derive, if the host lacks a format."""
    items = {item.suffix: item for item in parcel.items}

    def has(suffix: str) -> bool:
        return suffix in items or planned.host + suffix in folder.files.keys() - planned.outdated

    if not has(XPLANE):
        return next(((items[suffix], XPLANE) for suffix in JSON_TRACES if suffix in items), None)
    if policy.chrome_trace and XPLANE in items and not has(CHROME):
        return items[XPLANE], CHROME
    return None


def _convert(source: Path, target: Path, policy: Policy) -> ConvertResult:
    if policy.child:
        result: ConvertResult = policy.child.call(
            "profsync.trace.convert:convert",
            source,
            target,
            timeout=time_for(source.stat().st_size),
            max_json_bytes=policy.max_json_bytes,
        )
        return result
    from profsync.trace.convert import convert

    return convert(source, target, max_json_bytes=policy.max_json_bytes)


@dataclass
class _Attempts:
    """Counts, in the receipt, the children that a file has killed. The count outlives the container."""

    logdir: Store
    target: Run
    host: str
    planned: Placement
    original: Item
    policy: Policy

    def run(self, convert: Callable[[], ConvertResult]) -> ConvertResult:
        if self.policy.child is None:
            return convert()
        for attempt in range(self.planned.receipt.derive_attempts, _MAX_ATTEMPTS):
            if self.original.size > _RISKY_BYTES:
                self._note(attempt + 1)  # Beforehand: running out of memory can kill the whole container.
            try:
                result = convert()
            except (ProfsyncError, OSError) as error:
                if problem_of(error).code is Code.OUT_OF_MEMORY:
                    self._note(attempt + 1)
                    continue
                self._note(attempt)
                raise
            self._note(0)
            return result
        raise TraceError(
            Code.OUT_OF_MEMORY,
            f"{self.original.source} is set aside: converting it killed the converter twice. The original is shipped",
            "convert it on a machine with more memory: profsync sync LOGDIR LOGDIR",
        )

    def _note(self, attempts: int) -> None:
        with holding(self.logdir, self.target, self.host) as folder:
            receipt = folder.receipt(self.planned.host)
            if receipt and receipt.derive_attempts != attempts:
                folder.amend(self.planned.host, replace(receipt, derive_attempts=attempts))
