"""The readings that were taken of a server through a window: `HOST.vitals.json`.

docs/reference/storage.md has the format.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

import msgspec

from profsync.results import Seen as Seen

SUFFIX = ".vitals.json"
VERSION = 1


class Vital(str, Enum):
    """The names of the series. A count starts from wherever it stood, so only its rises mean something."""

    # Of the server's processes.
    RESIDENT = "resident_bytes"
    ON_CORE = "on_core_ms"  # A count, summed over threads.
    WAITING_FOR_CORE = "waiting_for_core_ms"  # The same. A wait is added when it ends, and includes throttling.
    IN_KERNEL = "in_kernel_ms"  # A count of the part of the time on a core that was the kernel's, in steps of 10 ms.
    PAGE_FAULTS = "page_faults"  # A count.
    THREADS = "threads"
    LOOP = "fixed_loop_ns"  # What a fixed loop took on the core where its busiest thread had just run.
    # Counts of its cgroup, if that has a CPU limit.
    PERIODS = "periods"
    THROTTLED_PERIODS = "throttled_periods"
    THROTTLED = "throttled_ms"  # Summed over CPUs.
    # Of the whole node, so other pods are in them.
    NODE_MEMORY = "node_anonymous_bytes"
    NODE_BUSY = "node_busy_ms"  # A count, summed over CPUs, in steps of 10 ms.
    NODE_STOLEN = "node_stolen_ms"  # The same, of the time that a hypervisor gave to others.
    NODE_PRESSURE = "node_pressure_ms"  # A count of the time in which some thread waited for a core.
    # Of calls that do nothing, each at the time when it was made.
    EMPTY_CALL = "empty_call_ms"
    REJECTED = "empty_call_rejected"  # 1 or 0.
    # Of an LLM server, from its metrics page.
    RUNNING = "running_requests"
    WAITING = "waiting_requests"
    SLOTS = "slots"  # How many requests it runs at once, at most.
    KV_CACHE = "kv_cache_used"  # From 0 to 1.
    # Its counts. Each sum of times goes with the count before it.
    PREEMPTIONS = "preemptions"
    STEPS = "steps"
    TOKENS = "generated_tokens"
    PROMPT_TOKENS = "prompt_tokens"
    CACHED_TOKENS = "cached_prompt_tokens"
    FIRST_TOKENS = "first_tokens"
    FIRST_TOKEN_MS = "first_token_ms"
    TOKEN_GAPS = "token_gaps"
    TOKEN_GAP_MS = "token_gap_ms"
    ADMITTED = "admitted_requests"  # vLLM counts a request's time in the queue only once the request has ended.
    QUEUE_MS = "queue_ms"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Series:
    """`at_ms` rises, and counts from `Vitals.start_ns`. The first and last readings may lie just outside the window."""

    at_ms: tuple[float, ...] = ()
    values: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if len(self.at_ms) != len(self.values) or list(self.at_ms) != sorted(self.at_ms):
            raise ValueError("a series needs one time for each value, in order")

    @property
    def rise(self) -> float:
        return self.values[-1] - self.values[0] if self.values else 0.0


@dataclass(frozen=True, kw_only=True)
class Vitals:
    """Any series may be missing, and each has its own pace. A kind of server adds series from its metrics page.

    `start_ns` is when the window was asked for, since the epoch, and `on_server_clock` says by whose clock.
    Times of the fixed loop compare only if the `processor` and the build of `python` that ran it are the same.
    """

    version: int = VERSION
    start_ns: int
    seconds: float
    seen: Seen = "nothing"
    on_server_clock: bool = False
    processor: str | None = None
    python: str | None = None
    series: dict[str, Series] = field(default_factory=dict)

    def get(self, name: Vital) -> Series:
        """An empty series if it was not read."""
        return self.series.get(name.value, Series())

    def shift_ms(self, trace_start_ns: int | None) -> float:
        """What to add to `at_ms` to be on the axis of a trace whose zero is this time since the epoch, if it tells."""
        if trace_start_ns and self.on_server_clock:
            return (self.start_ns - trace_start_ns) / 1e6
        return 0.0  # A trace begins within milliseconds of being asked for.

    def encode(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


def read_vitals(path: Path) -> Vitals | None:
    """None if there are none that this release can use. A report does without."""
    try:
        vitals = msgspec.json.decode(path.read_bytes(), type=Vitals)
    except (OSError, msgspec.DecodeError):
        return None
    return vitals if vitals.version <= VERSION else None
