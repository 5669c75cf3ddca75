"""What is particular to SGLang."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from profsync.errors import CaptureError, Code
from profsync.vitals import Vital
from profsync.workers.base import Command, Endpoint, Window
from profsync.workers.connection import Connection, Reply
from profsync.workers.kinds.llm.engine import START, Engine, busy
from profsync.workers.kinds.llm.files import LocalDisk
from profsync.workers.kinds.llm.kind import LlmKind
from profsync.workers.kinds.llm.metrics import ITL, TTFT, Calls, EngineMetrics, Source
from profsync.workers.metrics import LATENCY

_SECONDS = (0.1, 0.2, 0.4, 0.6, 0.8, 1, 2, 4, 6, 8, 10, 20, 40, 60, 80, 100, 200, 400)
_MILLISECONDS = (2, 4, 6, 8, 10, 15, 20, 25, 30, 35, 40, 60, 80)

METRICS = EngineMetrics(
    fix="start SGLang with --enable-metrics",
    prefix="sglang:",
    sources={
        Vital.RUNNING: Source("num_running_reqs"),
        Vital.WAITING: Source("num_queue_reqs"),
        Vital.KV_CACHE: Source("token_usage"),
        Vital.PREEMPTIONS: Source("num_retracted_requests_total"),
        Vital.STEPS: Source("cuda_graph_passes_total"),  # It counts the passes without a graph too.
        # Its other counts of tokens rise only when a request ends.
        Vital.TOKENS: Source("realtime_tokens_total", ("mode", "decode")),
        Vital.PROMPT_TOKENS: Source("realtime_tokens_total", ("mode", "prefill_compute")),
        Vital.CACHED_TOKENS: Source("realtime_tokens_total", ("mode", "prefill_cache")),
        Vital.FIRST_TOKENS: Source("time_to_first_token_seconds_count"),
        Vital.FIRST_TOKEN_MS: Source("time_to_first_token_seconds_sum", scale=1000),
        Vital.TOKEN_GAPS: Source("inter_token_latency_seconds_count"),
        Vital.TOKEN_GAP_MS: Source("inter_token_latency_seconds_sum", scale=1000),
        Vital.ADMITTED: Source("queue_time_seconds_count"),
        Vital.QUEUE_MS: Source("queue_time_seconds_sum", scale=1000),
    },
    calls=Calls("sglang:http_responses_total", path="endpoint", status="status_code"),
    buckets={
        TTFT: _SECONDS,
        ITL: (*(ms / 1000 for ms in _MILLISECONDS), *_SECONDS[:10]),
        LATENCY: (*_SECONDS, 600, 1200, 1800, 2400),
    },
)

_GIVE_ADMIN_KEY = "put the value of its --admin-api-key in PROFSYNC_API_KEY, or in a file named by --api-key-file"


class Sglang(LlmKind):
    name = "sglang"
    port = 30000
    program = re.compile(r"(?<![a-z])sglang([:@]| serve\b|\.launch_server\b)|/sglang$")
    key_flag = "admin-api-key"
    metrics = METRICS
    flags = (
        "max-running-requests",
        "chunked-prefill-size",
        "enable-mixed-chunk",
        "schedule-conservativeness",
        "mem-fraction-static",
        "max-total-tokens",
        "tp-size",
    )

    def lacks(self, command: Command, folder: str) -> list[str]:
        line = " ".join(command.words)
        needed = {
            "--admin-api-key": "from 1.0, SGLang cannot be profiled unless it is started with --admin-api-key",
            "--enable-metrics": f"queueing and preemption cannot be seen: {METRICS.fix}",
        }
        return [sentence for flag, sentence in needed.items() if flag not in line]

    def recognise(self, endpoint: Endpoint, connection: Connection) -> Engine | None:
        reply = connection.get("/v1/models")
        is_sglang = '"sglang"' in reply.text()
        if reply.status == 401:  # That needs its other key. Whether a route exists, it tells anyone.
            reply = connection.call("OPTIONS", "/get_model_info")
            is_sglang = reply.status == 405 and bool(reply.json())
        return _Engine(endpoint, connection) if is_sglang else None


class _Engine(Engine):
    metrics = METRICS
    _slots = 0

    def check(self, window: Window, figures: Mapping[str, float]) -> None:
        reply = self.connection.call("PUT", START)  # It checks the key, and does nothing. A GET would start it.
        if reply.status != 405:
            raise self.refusal(reply)
        reply.text()
        with suppress(KeyError, TypeError):  # An older release has no such page.
            loads = self.connection.get("/v1/loads?include=core").json()["loads"]
            self._slots = sum(load["max_running_requests"] for load in loads)

    def folder(self, window: Window) -> str:
        """SGLang dies if it cannot make the folder, so there must be a reason to think that it can."""
        endpoint, folder = self.endpoint, f"{window.folder}/{window.run}"
        if window.disk:
            return folder
        if not LocalDisk(endpoint).here(folder).is_dir():
            message = f"cannot make a folder for the trace in {endpoint.spool}"
            raise CaptureError(Code.SPOOL_UNWRITABLE, message, "give a --spool that both can write to")
        shares_tmp = endpoint.address.is_loopback and folder.startswith("/tmp/")
        if not (endpoint.worker_spool or endpoint.command.words or shares_tmp):
            message = f"{endpoint.name} would die if it could not write to {endpoint.spool}, which is not known"
            fix = "if it has that folder, say by which path with --worker-spool; else use --pod or a sidecar"
            raise CaptureError(Code.LEFT_ON_WORKER, message, fix)
        return folder

    def start_body(self, folder: str, prefix: str, steps: int, *, stacks: bool) -> dict[str, Any]:
        options = {"num_steps": steps, "with_stack": stacks, "record_shapes": False}
        return {"output_dir": folder, "profile_prefix": prefix, **options}

    def refusal(self, reply: Reply) -> CaptureError:
        name = self.endpoint.name
        if reply.status == 500:  # It gives no reason, and has hardly any other.
            return busy(name)
        if reply.status == 403 and reply.json():
            fix = f"start SGLang with --admin-api-key, and {_GIVE_ADMIN_KEY}"
            return CaptureError(Code.NO_PROFILER, f"{name} has its profiler off, since it has no admin key", fix)
        error = self.connection.refusal(reply, START)
        return CaptureError(error.code, error.message, _GIVE_ADMIN_KEY) if reply.status == 401 else error

    def out_of_reach(self, folder: str) -> str:
        return "share a folder with it, and name that with --spool and --worker-spool; or use --pod or a sidecar"

    def constants(self) -> dict[str, float]:
        return {Vital.SLOTS: self._slots} if self._slots else {}
