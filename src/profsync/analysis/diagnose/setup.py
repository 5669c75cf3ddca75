"""What advice depends on: the kind of server, and what is already so in it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Flag, auto

from profsync.analysis.diagnose.case import Case
from profsync.analysis.diagnose.rule import Figures
from profsync.analysis.measure.engine import is_engine
from profsync.analysis.read import frameworks
from profsync.analysis.read.frameworks.engines import SGLANG, engine_of
from profsync.trace.model import Column
from profsync.vitals import Vital
from profsync.workers.server import Server

_OP_POOLS = ("tensorflow_intra_op_parallelism", "tensorflow_inter_op_parallelism")
_KV_CACHE_CAPS = ("num-gpu-blocks-override", "kv-cache-memory-bytes", "max-total-tokens")
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")


class Kind(Flag):
    """Whose settings apply. An ASGI server is its model's framework too, but vLLM is not PyTorch."""

    GRPC = auto()  # TF Serving, by how the requests concerned came in.
    REST = auto()
    TENSORFLOW = auto()
    JAX = auto()
    PYTORCH = auto()
    ONNX_RUNTIME = auto()
    VLLM = auto()
    SGLANG = auto()
    ASGI = auto()
    OTHER = auto()

    TF_SERVING = GRPC | REST
    LLM = VLLM | SGLANG


@dataclass(frozen=True)
class Setup:
    """`figures` are what any advice may use or depend on. One that is not known is left out."""

    kind: Kind = Kind.OTHER
    server: Server = field(default_factory=Server)
    figures: Figures = field(default_factory=dict)


def kind_of(case: Case, rounds: Column) -> Kind:
    facts = case.facts
    trace, stored = facts.source.trace, facts.server.kind if facts.server else None
    if stored in ("vllm", "sglang"):
        return Kind[stored.upper()]
    if is_engine(facts):
        return Kind.SGLANG if engine_of(facts.source.labels) == SGLANG else Kind.VLLM
    if frameworks.is_tf_serving(trace):
        by_rest = sum(frameworks.serves_rest(facts.thread_of(track)) for track in facts.rounds["track"][rounds[:200]])
        return Kind.REST if 2 * by_rest > len(rounds[:200]) else Kind.GRPC
    around = Kind.ASGI if facts.source.has_middleware else Kind(0)
    for kind, is_it in (
        (Kind.TENSORFLOW, frameworks.is_tensorflow),
        (Kind.JAX, frameworks.is_jax),
        (Kind.ONNX_RUNTIME, frameworks.is_onnx_runtime),
        (Kind.PYTORCH, frameworks.is_pytorch),
    ):
        if is_it(trace):
            return around | kind
    return around | Kind.OTHER


def setup_of(case: Case, rounds: Column) -> Setup:
    facts, server = case.facts, case.facts.server or Server()
    cores, on_core = case.cores.count, facts.readings[Vital.ON_CORE]
    throttled = bool(server.throttling and server.throttling.throttled_periods)
    whole_cores = math.ceil(cores) if cores else None
    wanted = math.ceil(2 * on_core.rate + 0.5) / 2 if on_core else None  # Its use, rounded up to half a core.
    figures = {
        "cores": whole_cores,
        "limit_was_read": bool(server.throttling),
        "wanted_cores": wanted,
        "request_fits": bool(wanted and (server.cpu_request or 0) >= wanted),
        "cores_are_full": throttled or case.cores.are_full,
        "pools_fit": bool(whole_cores and 0 < _largest_pool(server) <= whole_cores),
        "has_shapes": any("[" in text for text in facts.source.texts),
        "has_middleware": facts.source.has_middleware,
        "has_config_file": "platform_config_file" in server.flags,
        "has_session_flag": bool(server.number("tensorflow_session_parallelism")),
        "flags_are_known": bool(server.flags),
        "kv_cache_flag": next((flag for flag in _KV_CACHE_CAPS if flag in server.flags), None),
        "warmup_is_off": server.flags.get("enable_model_warmup") == "false",
    }
    return Setup(kind_of(case, rounds), server, figures)


def _largest_pool(server: Server) -> int:
    """Return the threads of the biggest pool that runs ops, or 0 if that is not known."""
    shared = server.number("tensorflow_session_parallelism") or server.cpus or 0
    if variables := [number for name in _THREAD_VARIABLES if (number := server.number(name))]:
        return max(variables)
    if "platform_config_file" in server.flags or server.program not in (None, "tensorflow_model_server"):
        return 0
    return max(server.number(flag) or shared for flag in _OP_POOLS)
