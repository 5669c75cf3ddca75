"""What a capture must know of one running LLM server, whichever it is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from profsync.errors import CaptureError, Code
from profsync.workers.base import Endpoint, Window
from profsync.workers.connection import Connection, Reply
from profsync.workers.kinds.llm.metrics import EngineMetrics

START, STOP, PAGE = "/start_profile", "/stop_profile", "/metrics"
TAKE_OVER = "try again when that has ended; if its owner has gone, end it with --take-over"


def busy(name: str) -> CaptureError:
    return CaptureError(Code.BUSY, f"someone else is profiling {name}", TAKE_OVER)


class Engine(ABC):
    """`page` is the cheapest path that has the metrics."""

    metrics: EngineMetrics
    page = PAGE
    dies_of_second_stop = False
    cheaper = ""  # A setting that would shorten the freeze, if there may be one.

    def __init__(self, endpoint: Endpoint, connection: Connection) -> None:
        self.endpoint = endpoint
        self.connection = connection

    @abstractmethod
    def folder(self, window: Window) -> str:
        """Where it will write, by its own path. Raises CaptureError if it must not be asked to."""

    @abstractmethod
    def start_body(self, folder: str, prefix: str, steps: int, *, stacks: bool) -> dict[str, Any]: ...

    @abstractmethod
    def refusal(self, reply: Reply) -> CaptureError:
        """The error for a start that it did not accept."""

    @abstractmethod
    def out_of_reach(self, folder: str) -> str:
        """The fix for files that did not appear in the folder."""

    @abstractmethod
    def check(self, window: Window, figures: Mapping[str, float]) -> None:
        """Raise CaptureError if it is known beforehand that it cannot be traced, or not within the bound."""

    def open_windows(self, figures: Mapping[str, float]) -> int:
        """By how many its starts outnumber its stops, where only a stop can end a window."""
        return 0

    def constants(self) -> dict[str, float]:
        """Vitals that its metrics page lacks."""
        return {}
