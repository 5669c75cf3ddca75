"""Adding up deliveries into the result of `sync` or `import`."""

from __future__ import annotations

from dataclasses import dataclass, field

from profsync.errors import Code, Problem
from profsync.logdir.layout import Run
from profsync.results import FailedFile, ShippedHost, SyncResult
from profsync.shipping.deliver import Delivery
from profsync.units import format_count


@dataclass
class Tally:
    logdir: str
    dry_run: bool = False
    shipped: dict[tuple[str, str], ShippedHost] = field(default_factory=dict)
    unchanged: set[tuple[str, str]] = field(default_factory=set)
    removed: list[str] = field(default_factory=list)
    failed: list[FailedFile] = field(default_factory=list)
    empty: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add(self, run: Run, delivery: Delivery) -> None:
        """Count what was published. Failures are the caller's to add, since it may try again."""
        self.warnings += delivery.warnings
        self.warnings += [
            f"{run.label} was pruned, so it is not shipped again; `profsync import` restores it"
        ] * delivery.pruned
        if (placement := delivery.placement) is None:
            return
        key = (run.label, placement.host)
        if not placement.written:
            self.unchanged.add(key)
            return
        before = self.shipped.get(key, ShippedHost(*key, (), 0, None))
        files = (*before.files, *(placement.host + item.suffix for item in placement.written))
        size = before.bytes + sum(item.size for item in placement.written)
        self.shipped[key] = ShippedHost(*key, files, size, placement.receipt.events)

    def fail(self, path: str, problem: Problem) -> None:
        self.failed.append(FailedFile(path, problem))

    def result(self) -> SyncResult:
        in_place = bool(self.shipped or self.unchanged)
        error = None
        if self.failed and in_place:
            message = f"{format_count(len(self.failed), 'file')} failed; the rest are in {self.logdir}"
            error = Problem(Code.PARTIAL, message, self.failed[0].error.fix)
        elif self.failed:
            error = self.failed[0].error
        elif self.empty and not in_place:
            error = self.empty[0]
        return SyncResult(
            logdir=self.logdir,
            shipped=tuple(self.shipped[key] for key in sorted(self.shipped)),
            unchanged=len(self.unchanged - self.shipped.keys()),
            removed=tuple(self.removed),
            failed=tuple(self.failed),
            warnings=tuple(dict.fromkeys([*self.warnings, *(p.message for p in self.empty if p is not error)])),
            dry_run=self.dry_run,
            error=error,
        )
