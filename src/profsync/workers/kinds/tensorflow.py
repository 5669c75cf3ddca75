"""TF Serving, TensorFlow and JAX as a kind of server: its flags, its metrics, and what tracing costs it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from profsync.workers.address import WORKER_PORT
from profsync.workers.base import Command, Endpoint, Kind, Worker
from profsync.workers.kinds.tensorflow_metrics import DEFAULT_PATH, DEFAULT_PORT, TensorFlowMetrics
from profsync.workers.server import Server, parse_flags, storable_flags

_FLAGS = (
    "enable_batching",
    "enable_model_warmup",
    "enable_per_model_batching_parameters",
    "enable_profiler",
    "file_system_poll_wait_seconds",
    "flush_filesystem_caches",
    "grpc_max_threads",
    "num_load_threads",
    "num_request_iterations_for_warmup",
    "num_unload_threads",
    "per_process_gpu_memory_fraction",
    "port",
    "rest_api_num_threads",
    "rest_api_port",
    "rest_api_timeout_in_ms",
    "tensorflow_inter_op_parallelism",
    "tensorflow_intra_op_parallelism",
    "tensorflow_session_parallelism",
    "xla_cpu_compilation_enabled",
    "xla_gpu_compilation_enabled",
)
_BATCHING = ("max_batch_size", "batch_timeout_micros", "num_batch_threads", "max_enqueued_batches")
_FILES_THAT_OVERRIDE = ("platform_config_file", "tensorflow_session_config_file")  # Stored without their paths.

# The memory that collecting takes follows the size of the trace. docs/contribute/performance.md has the figures.
_MEMORY_PER_FILE_BYTE = {".xplane.pb": 20, ".trace.json.gz": 40}
_MEMORY_PER_EVENT = 1000  # The most. It bounds the estimate for a short trace, which is mostly names.
_CONVERTING = 3  # 2.2 and 2.3 also convert the trace, and so take this many times as much.


class TensorFlow(Kind):
    name = "tensorflow"
    scheme = "grpc"
    port = WORKER_PORT
    program = re.compile(r"tensorflow_model_server|(tensorflow|tf)[-_/]?serving")
    file_flags = ("batching_parameters_file", "monitoring_config_file")
    metrics = TensorFlowMetrics()
    more_threads = "raise the server's --grpc_max_threads, of which a capture takes one"

    def connect(self, endpoint: Endpoint) -> Worker:
        # gRPC takes 12 MiB, which a sidecar that only ships never needs.
        from profsync.workers.kinds.tensorflow_profiler import GrpcWorker

        return GrpcWorker(self, endpoint)

    def growth(self, files: Mapping[str, Path], events: int | None) -> int:
        suffix = next(suffix for suffix in _MEMORY_PER_FILE_BYTE if suffix in files)
        memory = files[suffix].stat().st_size * _MEMORY_PER_FILE_BYTE[suffix]
        if events:
            memory = min(memory, events * _MEMORY_PER_EVENT)
        is_old = suffix != ".xplane.pb" or ".overview_page.pb" in files
        return memory * _CONVERTING if is_old else memory

    def settings(self, command: Command) -> Server:
        given = dict.fromkeys(parse_flags(command.words, _FILES_THAT_OVERRIDE), "true")
        batching = _parse_batching(command.files.get("batching_parameters_file", "").splitlines())
        return Server(flags=storable_flags(command.words, _FLAGS) | given, batching=batching)

    def page(self, command: Command, port: int) -> tuple[int, str]:
        monitoring = command.files.get("monitoring_config_file", "")
        path = re.search(r"""(?m)^[^#\n]*\bpath\s*:\s*["'](/[!-~]*?)["']""", monitoring)
        return self.settings(command).number("rest_api_port") or DEFAULT_PORT, path[1] if path else DEFAULT_PATH

    def threads(self, server: Server) -> int | None:
        return server.grpc_threads


def _parse_batching(lines: list[str]) -> dict[str, tuple[int, ...]]:
    """The numbers in a --batching_parameters_file."""
    text = " ".join(line.partition("#")[0] for line in lines)
    setting = rf"\b({'|'.join(_BATCHING)})\s*:?\s*[{{<]\s*value\s*:\s*([0-9]{{1,12}})"
    found: dict[str, tuple[int, ...]] = {name: (int(value),) for name, value in re.findall(setting, text)}
    lists = re.findall(r"\ballowed_batch_sizes\s*:\s*(\[[0-9,\s]*\]|[0-9]+)", text)
    sizes = tuple(map(int, re.findall("[0-9]{1,12}", " ".join(lists))))[:64]
    return found | ({"allowed_batch_sizes": sizes} if sizes else {})
