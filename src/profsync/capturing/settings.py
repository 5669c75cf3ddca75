"""What to capture. The command, the HTTP API and the Python function all check their input here."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from profsync import limits, names
from profsync.errors import UsageError
from profsync.units import format_time
from profsync.workers.tensorflow import Levels

# A request across a window's edge leaves no trace. At ten times its length, about nine in ten fall inside.
_WINDOW_PER_THRESHOLD = 10
_SHORTEST_WINDOW = 1.0


@dataclass(frozen=True)
class Hunt:
    """Wait for a request slower than `threshold`, tracing `share` of the time. Times are in seconds."""

    threshold: float
    give_up_after: float = 300.0
    share: float = 1.0

    def window(self, max_duration: float) -> float:
        grown = min(self.threshold * _WINDOW_PER_THRESHOLD, max(limits.CAPTURE_WARNING_SECONDS, 2 * self.threshold))
        return min(max(grown, _SHORTEST_WINDOW), max_duration)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Times are in seconds. `timeout` is how long the worker may take to answer once the window has ended."""

    run: str
    duration: float = 3.0
    labels: dict[str, str] = field(default_factory=dict)
    levels: Levels = field(default_factory=Levels)
    attempts: int = 3
    chrome_trace: bool = False
    hunt: Hunt | None = None
    timeout: float | None = None
    max_duration: float = limits.CAPTURE_SECONDS

    def __post_init__(self) -> None:
        names.check_name(self.run, "the run name")
        names.check_labels(self.labels)
        _within("the duration", self.duration, 0.001, self.max_duration, ", or raise --max-duration, on a sidecar too")
        for what, value, low, high in (
            ("--attempts", self.attempts, 1, limits.ATTEMPTS),
            ("--host-tracer-level", self.levels.host, 0, 3),
            ("--device-tracer-level", self.levels.device, 0, 1),
            ("--python-tracer-level", self.levels.python, 0, 1),
        ):
            if not low <= value <= high:
                raise UsageError(f"{what} is {value}", f"give a number from {low} to {high}")
        if self.timeout is not None:
            _within("--timeout", self.timeout, 0.001, limits.HUNT_SECONDS)
        if self.hunt:
            _within("--until-slower-than", self.hunt.threshold, 1e-6, self.max_duration / 2, ", half of --max-duration")
            _within("--give-up-after", self.hunt.give_up_after, 0.001, limits.HUNT_SECONDS)
            if not 0.001 <= self.hunt.share <= 1:
                raise UsageError(f"--trace-share is {self.hunt.share:.1%}", "give a share from 0.1% to 100%")
            if self.levels.host < 2:
                raise UsageError("requests are not traced below host level 2", "leave out --host-tracer-level")

    @property
    def window(self) -> float:
        return self.hunt.window(self.max_duration) if self.hunt else self.duration

    @property
    def longest(self) -> float:
        """How long the recording is expected to go on."""
        return self.hunt.give_up_after if self.hunt else self.duration

    @property
    def collect_timeout(self) -> float:
        """Collecting a busy window has taken as long again as the window itself."""
        return self.timeout or 30 + 10 * self.window

    @property
    def warnings(self) -> tuple[str, ...]:
        if self.window <= limits.CAPTURE_WARNING_SECONDS:
            return ()
        return (f"a window of over {format_time(limits.CAPTURE_WARNING_SECONDS)} can run a busy worker out of memory",)

    def for_receipt(self) -> dict[str, Any]:
        return {
            "duration_ms": round(self.window * 1000),
            "host_tracer_level": self.levels.host,
            "device_tracer_level": self.levels.device,
            "python_tracer_level": self.levels.python,
        } | ({"until_slower_than_ms": round(self.hunt.threshold * 1000, 3)} if self.hunt else {})


def _within(what: str, seconds: float, low: float, high: float, hint: str = "") -> None:
    if not low <= seconds <= high:
        raise UsageError(
            f"{what} is {format_time(seconds)}, outside the limits of {format_time(low)} to {format_time(high)}",
            f"give a time within them{hint}",
        )
