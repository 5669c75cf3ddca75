"""What is particular to vLLM."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from profsync.errors import CaptureError, Code
from profsync.vitals import Vital
from profsync.workers.base import Command, Endpoint, Window
from profsync.workers.connection import Connection, Reply
from profsync.workers.kinds.llm.cost import DEFAULT_MAX_PAUSE
from profsync.workers.kinds.llm.engine import PAGE, START, Engine, busy
from profsync.workers.kinds.llm.kind import LlmKind
from profsync.workers.kinds.llm.metrics import ITL, STARTS, STOPS, TTFT, Calls, EngineMetrics, Source
from profsync.workers.metrics import LATENCY
from profsync.workers.server import parse_flags

METRICS = EngineMetrics(
    fix="start vLLM without --disable-log-stats",
    prefix="vllm:",
    sources={
        Vital.RUNNING: Source("num_requests_running"),
        Vital.WAITING: Source("num_requests_waiting"),
        Vital.KV_CACHE: Source("kv_cache_usage_perc"),
        Vital.PREEMPTIONS: Source("num_preemptions_total"),
        Vital.STEPS: Source("iteration_tokens_total_count"),
        Vital.TOKENS: Source("generation_tokens_total"),
        Vital.PROMPT_TOKENS: Source("prompt_tokens_total"),
        Vital.CACHED_TOKENS: Source("prefix_cache_hits_total"),
        Vital.FIRST_TOKENS: Source("time_to_first_token_seconds_count"),
        Vital.FIRST_TOKEN_MS: Source("time_to_first_token_seconds_sum", scale=1000),
        Vital.TOKEN_GAPS: Source("inter_token_latency_seconds_count"),
        Vital.TOKEN_GAP_MS: Source("inter_token_latency_seconds_sum", scale=1000),
        Vital.ADMITTED: Source("request_queue_time_seconds_count"),
        Vital.QUEUE_MS: Source("request_queue_time_seconds_sum", scale=1000),
    },
    calls=Calls("http_requests_total", path="handler", status="status"),
    buckets={
        TTFT: (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160),
        ITL: (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80),
        LATENCY: (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680),
    },
)

_SURVIVES_SECOND_STOP, _LIMITS_STEPS, _DROPS_STACKS = (0, 30), (0, 32), (0, 36)
_CHEAP = '"torch_profiler_with_stack":false,"ignore_frontend":true'
_MAKE_CHEAP = f"have {_CHEAP} in its --profiler-config"
# An entry of --profiler-config, in its JSON, perhaps escaped within a script, or as a flag of its own.
_ENTRY = r"""\\?["']?\s*[:= ]\s*"""
_FOLDER = re.compile(rf"""torch[-_]profiler[-_]dir{_ENTRY}(?:\\?["']([^"'\\]+)|([^\s"'\\;]+))""", re.IGNORECASE)
_NO_STACKS = re.compile(rf"""torch[-_]profiler[-_]with[-_]stack{_ENTRY}\\?["']?(false|0)""", re.IGNORECASE)


def _turn_on(folder: str) -> str:
    config = f'{{"profiler":"torch","torch_profiler_dir":"{folder}",{_CHEAP}}}'
    return f"start vLLM with --profiler-config '{config}', which opens {START} to all who can reach its port"


def _profiler_dir(command: Command) -> str | None:
    found = _FOLDER.findall(" ".join(command.words))
    return "".join(found[-1]).rstrip("/") if found else None


def _has_stacks(command: Command) -> bool:
    """False if its command does not tell."""
    return bool(_profiler_dir(command)) and not _NO_STACKS.search(" ".join(command.words))


class Vllm(LlmKind):
    name = "vllm"
    port = 8000
    program = re.compile(r"(?<![a-z])vllm(-openai|-cpu|-tpu|-rocm|[:@]| serve\b|\.entrypoints\.[\w.]*server\b)|/vllm$")
    metrics = METRICS
    flags = (
        "max-num-seqs",
        "max-num-batched-tokens",
        "long-prefill-token-threshold",
        "max-model-len",
        "gpu-memory-utilization",
        "kv-cache-memory-bytes",
        "num-gpu-blocks-override",
        "tensor-parallel-size",
        "enforce-eager",
    )

    def own_folder(self, command: Command) -> str | None:
        return _profiler_dir(command)

    def lacks(self, command: Command, folder: str) -> list[str]:
        lacking = []
        if not _profiler_dir(command):
            lacking.append(f"its profiler is off: {_turn_on(folder)}")
        if _has_stacks(command):
            lacking.append(f"Python stacks make each capture freeze its streams for longer: {_MAKE_CHEAP}")
        if re.search("--disable[-_]log[-_]stats", " ".join(command.words)):
            lacking.append(f"queueing and preemption cannot be seen: {METRICS.fix}")
        return lacking

    def recognise(self, endpoint: Endpoint, connection: Connection) -> Engine | None:
        reply = connection.get("/version")
        version = re.match(r"([0-9]{1,4})\.([0-9]{1,4})", str(reply.json().get("version")))
        if reply.status >= 500:
            raise connection.refusal(reply, "/version")
        if reply.status != 200 or not version:
            return None
        reply = connection.get("/v1/models")  # Other programs have a /version too.
        if '"vllm"' not in reply.text() and reply.status != 401:
            return None
        return _Engine(endpoint, connection, (int(version[1]), int(version[2])))


class _Engine(Engine):
    metrics = METRICS

    def __init__(self, endpoint: Endpoint, connection: Connection, version: tuple[int, int]) -> None:
        super().__init__(endpoint, connection)
        self._version = version
        self._folder = _profiler_dir(endpoint.command)
        self._has_stacks = _has_stacks(endpoint.command)
        self._slots = parse_flags(endpoint.command.words, ["max-num-seqs"]).get("max-num-seqs", "")
        self.dies_of_second_stop = version < _SURVIVES_SECOND_STOP
        if self._has_stacks or not self._folder:
            self.cheaper = _MAKE_CHEAP

    def check(self, window: Window, figures: Mapping[str, float]) -> None:
        name = self.endpoint.name
        reply = self.connection.get(START)  # A GET does nothing, and gets 405 if the route is there.
        if reply.status != 405:
            raise self.refusal(reply)
        reply.text()
        if self._version < _LIMITS_STEPS and Vital.STEPS not in figures:
            message = f"the freeze of {name} cannot be bounded, since it takes no step limit and shows no metrics"
            raise CaptureError(Code.LIMIT_EXCEEDED, message, f"{METRICS.fix}, and let profsync reach {PAGE}")
        if self._version < _DROPS_STACKS and self._has_stacks and (window.max_pause or 0) < DEFAULT_MAX_PAUSE:
            message = f"{name} records Python stacks, with which even one step can freeze every stream for seconds"
            raise CaptureError(Code.LIMIT_EXCEEDED, message, f"{self.cheaper}; or take that risk with --max-pause 2s")
        # Each read of the whole page would put tens of thousands of Python calls into the front end's trace.
        brief = f"{PAGE}/?" + "&".join(f"name[]={metric}" for metric in METRICS.names)
        if Vital.STEPS in METRICS.figures(self.connection.get(brief).text()):  # Not with several API servers.
            self.page = brief

    def folder(self, window: Window) -> str:
        if self._folder and "://" in self._folder:
            message = f"{self.endpoint.name} writes its traces to a bucket, from which a capture cannot take them"
            raise CaptureError(Code.LEFT_ON_WORKER, message, "set its torch_profiler_dir to a folder")
        if self._folder and self._folder.startswith("/") and "$" not in self._folder:
            return self._folder
        return self._spool

    def start_body(self, folder: str, prefix: str, steps: int, *, stacks: bool) -> dict[str, Any]:
        """An older release ignores what it does not know."""
        limits = {"max_iterations": steps, "delay_iterations": 0}
        return {"profile_prefix": prefix, **limits, "profiler_kwargs": {"with_stack": stacks}}

    def refusal(self, reply: Reply) -> CaptureError:
        if reply.status == 409:
            return busy(self.endpoint.name)
        if reply.status == 404 and reply.json():
            return CaptureError(Code.NO_PROFILER, f"{self.endpoint.name} has its profiler off", _turn_on(self._spool))
        return self.connection.refusal(reply, START)

    def out_of_reach(self, folder: str) -> str:
        return (
            "name its torch_profiler_dir with --spool, or for --pod with --worker-spool; from another machine, use "
            "--pod or a sidecar; if that is the folder, see its log, since vLLM answers 200 even if it could not write"
        )

    def open_windows(self, figures: Mapping[str, float]) -> int:
        return round(figures.get(STARTS, 0) - figures.get(STOPS, 0))

    def constants(self) -> dict[str, float]:
        return {Vital.SLOTS: int(self._slots)} if self._slots.isdecimal() else {}

    @property
    def _spool(self) -> str:
        return (self.endpoint.worker_spool or str(self.endpoint.spool)).rstrip("/")
