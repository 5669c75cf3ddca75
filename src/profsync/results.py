"""What the commands, the HTTP API and the Python functions return. Field names are the JSON keys."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from profsync.problems import Problem

State = Literal["running", "spooled", "succeeded", "partial", "failed", "cancelled"]
Seen = Literal["process", "node", "nothing"]
Kept = Literal["slow_request", "suspect", "unanalysed", "worst"]


@dataclass(frozen=True)
class HuntResult:
    """How the wait for a slow request went. `kept` says why a window was kept, and is null if none was.

    `suspect` is the code of a diagnosis that may hide a slow request, and `offset_ms` is then where that is.
    """

    windows: int
    traced_share: float
    worst_ms: float | None
    offset_ms: float | None = None
    verdict: str | None = None
    kept: Kept | None = None
    suspect: str | None = None


@dataclass(frozen=True)
class MemoryUse:
    """By how much the capture grew the server at the most, and by how much it was allowed to.

    `seen` says whose memory was read. With `nothing`, the growth is an estimate that can be far too low.
    """

    growth_bytes: int
    room_bytes: int | None
    seen: Seen


@dataclass(frozen=True)
class HostResult:
    """One worker's part in a capture. `trace_url` is set by a sidecar that knows its TensorBoard.

    `pause_ms` is for how long ending the window held the server up, if it is of a kind that stands still then.
    """

    host: str
    via: Literal["reply", "spool", "sidecar", "kubectl"] | None = None
    logdir: str | None = None
    events: int | None = None
    files: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    error: Problem | None = None
    hunt: HuntResult | None = None
    trace_url: str | None = None
    memory: MemoryUse | None = None
    pause_ms: float | None = None


@dataclass(frozen=True)
class CaptureResult:
    id: str
    state: State
    run: str
    error: Problem | None = None
    hosts: tuple[HostResult, ...] = ()


@dataclass(frozen=True)
class ShippedHost:
    """A host that is in the logdir. `files` and `bytes` count only what this call wrote."""

    run: str
    host: str
    files: tuple[str, ...]
    bytes: int
    events: int | None


@dataclass(frozen=True)
class FailedFile:
    path: str
    error: Problem


@dataclass(frozen=True)
class SyncResult:
    """The result of `sync` and of `import`. `unchanged` counts hosts that the logdir already had."""

    logdir: str
    shipped: tuple[ShippedHost, ...] = ()
    unchanged: int = 0
    removed: tuple[str, ...] = ()
    failed: tuple[FailedFile, ...] = ()
    warnings: tuple[str, ...] = ()
    dry_run: bool = False
    error: Problem | None = None


@dataclass(frozen=True)
class ConvertResult:
    """`dropped` counts, by kind, what the input held and the output does not."""

    input: str
    output: str
    input_format: str
    output_format: str
    events: int
    bytes: int
    dropped: dict[str, int] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    error: Problem | None = None
    origin_ns: int = 0  # Zero on the output's axis, on the source's clock.


@dataclass(frozen=True)
class Diagnosis:
    """What the doctor found. An `error` is a reason for a missing or wrong trace viewer; a `warning` may become one."""

    code: str
    message: str
    fix: str
    severity: Literal["error", "warning"] = "error"

    @classmethod
    def of(cls, problem: Problem) -> Diagnosis:
        return cls(problem.code.value, problem.message, problem.fix)


@dataclass(frozen=True)
class DoctorResult:
    """`passed` says what was checked and found well."""

    passed: tuple[str, ...]
    findings: tuple[Diagnosis, ...]
    error: Problem | None
