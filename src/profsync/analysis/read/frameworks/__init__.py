"""What the names that TensorFlow, JAX, PyTorch, ONNX Runtime and NVIDIA's tools give to events and threads mean."""

from __future__ import annotations

import re
from collections import Counter
from enum import IntEnum, auto
from functools import lru_cache

from profsync.analysis.read.frameworks import middleware
from profsync.analysis.read.frameworks.engines import engine_step
from profsync.analysis.read.frameworks.kernels import Purpose, host_purpose
from profsync.trace.model import Activity, Name, Trace


class Role(IntEnum):
    """Of two events with the same start and end, the one with the lower role encloses the other."""

    IGNORED = 0
    REGION_START = auto()  # A pool's thread takes a task.
    TURN = auto()  # The middleware's mark of a thread that works for a request.
    FRAME = auto()  # Of a Python stack.
    STEP = auto()  # A mark around one step of a loop.
    SPAN = auto()  # The user's own.
    MODULE = auto()  # A call of one of PyTorch's modules.
    UNKNOWN = auto()  # A SPAN or RUNTIME, depending on what encloses it.
    BATCHED_REQUEST = auto()  # TF Serving's, whose SessionRun is then the whole batch's.
    BATCH = auto()
    REQUEST = auto()
    REGION_STOP = auto()
    POOL_TASK = auto()  # A task is given to a pool.
    CALL = auto()  # Of a compiled function.
    RUN = auto()  # Of a compiled program, on a TPU.
    EXECUTOR = auto()  # TensorFlow runs some of one graph's ops.
    FOLDING = auto()  # It works out a graph's constants, which it does once, before the graph's first run.
    RUNTIME = auto()
    OP = auto()
    DATASET = auto()  # An op of tf.data.
    KERNEL = auto()
    COMPILE = auto()  # A function is traced or compiled.
    SIGN = auto()  # No part of any request, but in SIGNS.


class Sign(IntEnum):
    """Events that show a cause. Facts keep a table of each."""

    LONG_OP = auto()
    COMPILE = auto()
    FOLDING = auto()
    LOAD = auto()  # An op or a run of a model's loader.
    LONG_LAUNCH = auto()
    GC = auto()
    LOOP_HELD = auto()
    GIL_HELD = auto()
    POOL_WAIT = auto()
    STOOD_STILL = auto()


# Those that are known by their names alone.
SIGNS = {
    Sign.GC: middleware.GC,
    Sign.LOOP_HELD: middleware.LOOP_HELD,
    Sign.GIL_HELD: middleware.GIL_HELD,
    Sign.POOL_WAIT: middleware.POOL_WAIT,
    Sign.STOOD_STILL: middleware.STOOD_STILL,
}

WORK = (Role.OP, Role.DATASET, Role.KERNEL)
POOL = (Role.REGION_START, Role.REGION_STOP, Role.POOL_TASK)
TIMELINE_OP = "Op"  # The category in timeline.Timeline's files, which name an op by its type alone.
ONNX_OP = "Node"  # The category in ONNX Runtime's files, which have an op's type in an arg.
PROFILER_STEP = "ProfilerStep#"

_BY_NAME = {
    "SessionRun": Role.REQUEST,
    "TfrtModelRun": Role.REQUEST,
    "ServingModelRun": Role.REQUEST,
    "BatchingSessionRun": Role.BATCHED_REQUEST,
    "ProcessBatch": Role.BATCH,
    "FunctionRun": Role.CALL,
    "ExecutorState::Process": Role.EXECUTOR,
    "ThreadpoolListener::Record": Role.POOL_TASK,
    "ThreadpoolListener::StartRegion": Role.REGION_START,
    "ThreadpoolListener::StopRegion": Role.REGION_STOP,
    "ParallelFor": Role.IGNORED,
    "ExecutorPropagateOutputs": Role.IGNORED,
    "MemoryAllocation": Role.IGNORED,
    "MemoryDeallocation": Role.IGNORED,
    "": Role.IGNORED,
}
_BY_ACTIVITY = {
    Activity.OP: Role.OP,
    Activity.ANNOTATION: Role.SPAN,
    Activity.API_CALL: Role.RUNTIME,
    Activity.PROFILER: Role.IGNORED,
    Activity.DEVICE_NOTE: Role.IGNORED,
}
_NOT_KERNELS = (Activity.ANNOTATION, Activity.DEVICE_NOTE, Activity.PROFILER, Activity.PYTHON)
_MODULE = "nn.Module: "
_ONNX_SUFFIX = "_kernel_time"
_CACHED_NAMES = 2**16  # A cache that holds fewer names than a model has ops is never hit.

_OP = re.compile(r"(.*[^:\s]):([A-Z_]\w*)", re.DOTALL)
_RUNTIME = re.compile(
    r".*\w::\w|TFE_|TF_|Eager(Execute|LocalExecute|CopyToDevice|KernelExecute)|Executor[A-Z]|ScheduleWith"
    r"|ScheduleOutputTask|Schedule:\d|(Concat|Merge)InputTensors|RemoteCallOp|RunGraph|[A-Z]\w+(Produce|Consume)$|tf\.constant$"
    r"|convert_to_tensor$|ValidateInputTypeAndPlacement|Wait for \w+ holds|end: |DevicePut|shard_args?$|np\.asarray"
    r"|ArrayImpl\."
)
_COMPILE = re.compile(
    r"tf\.function-graph_building|backend_compile|lower_sharding_computation|trace_to_jaxpr|XlaCompiler::Compile"
    r"|\w+Compiler::(RunBackend|RunHloPasses)|\w+Client::Compile|.*\(dynamo_timed\)$"
)
_LOADING_OP = re.compile(r"Restore(V2|Slice)?|LookupTableImport(V2)?|InitializeTable\w*")
_WRAPPER = re.compile(r"(?:^|(?<=/))(?:(?:Stateful)?PartitionedCall(?:_\d+)?|Func|replica_\d+|jit\(\w*\)|pjit)/")
_TRACED_FUNCTION = re.compile(r"__inference_(.+)_\d+", re.DOTALL)
_BRANCH = re.compile(r"(^|/)(cond|while|switch_case|case|then|else)(_\d+)?/")
_COMPUTE_THREAD = re.compile(r"tf_(Compute|numa_|data_|XLA|xla)")
_RUNTIME_THREAD = re.compile(
    r"tf_|batch_threads|collective_ops|pjrt|tpu|tfrt|futex|switchto|EventFD|xla", re.IGNORECASE
)
_DERIVED_LINE = re.compile(
    r"(TensorFlow|Framework|XLA|Async XLA|Sparse Core) |Steps$|Source|Launch Stats|Overlay|.*CUPTI overhead"
)
_PROGRAM_ID = re.compile(r"(?<=\w)\(\d{6,}\)$")  # XLA's fingerprint, after the name of a module.
_NVTX_COUNTER = re.compile(r", (seq|op_id) = .*", re.DOTALL)  # PyTorch's emit_nvtx makes every name unique.
# timeline.Timeline has a process for the host's side of a GPU's ops, and one that repeats all its streams.
_TIMELINE_LAUNCHES = re.compile(r"gpu:\d+ Compute", re.IGNORECASE)
_TIMELINE_ALL_STREAMS = "/stream:all"

XLA_OPS, XLA_MODULES = "XLA Ops", "XLA Modules"
XLA_OP_END = "end: "  # And the op's name.


def host_role(name: Name) -> Role:
    text = name.name
    if text.startswith(PROFILER_STEP) or engine_step(text):
        return Role.STEP
    if text == middleware.TURN:
        return Role.TURN
    if any(pattern.match(text) for pattern in SIGNS.values()):
        return Role.SPAN if middleware.POOL_WAIT.match(text) else Role.SIGN  # A wait is a part of its request too.
    if name.activity is Activity.PYTHON:
        return Role.MODULE if text.startswith(_MODULE) else Role.IGNORED if text.startswith("<") else Role.FRAME
    if _COMPILE.match(text):
        return Role.COMPILE
    if name.category and (role := _role_by_category(name)) is not None:
        return role
    if text in _BY_NAME:
        return _BY_NAME[text]
    if batch_size(text) is not None:
        return Role.BATCH
    if text.startswith(("$", "PyTorch Profiler (")):  # JAX's Python frames, and the span of a whole recording.
        return Role.IGNORED
    if text.startswith("Iterator::"):
        return Role.DATASET
    if text.startswith("PjitFunction("):
        return Role.CALL
    if _OP.fullmatch(text) or text.startswith("aten::"):
        return Role.OP
    return Role.RUNTIME if _RUNTIME.match(text) else Role.UNKNOWN


def _role_by_category(name: Name) -> Role | None:
    if name.activity is Activity.OP and host_purpose(name.name) in (Purpose.INPUT, Purpose.COLLECTIVE):
        return Role.SPAN  # Until 2022, PyTorch filed its spans with its ops.
    if name.category == TIMELINE_OP:
        return Role.OP
    if name.category == ONNX_OP:
        return Role.OP if name.name.endswith(_ONNX_SUFFIX) else Role.IGNORED
    if name.category == "osrt_api":  # Nsight Systems' record of calls to the OS, such as waits for a lock.
        return Role.IGNORED
    if name.category == "Session":
        return Role.REQUEST if name.name == "model_run" else Role.RUNTIME
    return _BY_ACTIVITY.get(name.activity)


def batch_size(label: str) -> int | None:
    """Return the size in the name that TensorFlow 2.2 and 2.3 give to a batch."""
    match = re.fullmatch(r"ProcessBatch:(\d{1,9})", label)
    return int(match[1]) if match else None


def device_role(name: Name) -> Role:
    return Role.IGNORED if name.activity in _NOT_KERNELS else Role.KERNEL


def label_of(name: Name) -> str:
    """Return the text by which events are added up."""
    if name.name.startswith("%") and name.display:  # An XLA op's name is its whole instruction.
        return name.display
    if name.category == ONNX_OP:
        return name.name.removesuffix(_ONNX_SUFFIX)
    if name.activity is Activity.PYTHON:
        return name.name.removeprefix(_MODULE)
    return _NVTX_COUNTER.sub("", name.name) if name.nvtx else _PROGRAM_ID.sub("", name.name)


@lru_cache(_CACHED_NAMES)
def split_op(label: str) -> tuple[str, str]:
    """Return an op's name and type. Only TensorFlow's ops have a type."""
    if label.startswith("Iterator::"):
        return label, "Dataset"
    match = _OP.fullmatch(label)
    return (match[1], match[2]) if match else (label, "")


@lru_cache(_CACHED_NAMES)
def plain_name(name: str) -> str:
    """Return an op's or function's name without what each export or trace of the same code numbers anew."""
    if match := _TRACED_FUNCTION.fullmatch(name):
        return match[1]
    return _WRAPPER.sub("", name.removeprefix("PjitFunction(")[:-1] if name.startswith("PjitFunction(") else name)


def loads_model(label: str) -> bool:
    return bool(_LOADING_OP.fullmatch(split_op(label)[1]))


def marks_a_graph(label: str) -> bool:
    """Whether every run of the op's graph runs it, and under this name. XLA names its ops anew for each shape."""
    name, type_ = split_op(label)
    return bool(type_) and not _TRACED_FUNCTION.fullmatch(name) and not _BRANCH.search(name)


def serves_rest(thread: str) -> bool:
    return "httprestserver" in thread


def is_tf_serving(trace: Trace) -> bool:
    return any(track.name.startswith("grpcpp_sync") or serves_rest(track.name) for track in trace.tracks)


def is_tensorflow(trace: Trace) -> bool:
    """JAX's threads are named tf_XLA too."""
    return any(name.name.startswith(("SessionRun", "ExecutorState::", "EagerExecute", "Tfrt")) for name in trace.names)


def is_jax(trace: Trace) -> bool:
    return any(name.name.startswith(("PjitFunction(", "PjRt", "jit_")) for name in trace.names)


def is_pytorch(trace: Trace) -> bool:
    return any(name.activity is Activity.OP or name.name.startswith("aten::") for name in trace.names)


def is_onnx_runtime(trace: Trace) -> bool:
    return any(name.category == ONNX_OP for name in trace.names)


def prepares_input(thread: str) -> bool:
    """Whether it is one of tf.data's, which work ahead of the loop."""
    return thread.startswith("tf_data_")


def is_compute_thread(name: str) -> bool:
    return bool(_COMPUTE_THREAD.match(name))


def runs_python(label: str) -> bool:
    return "PyFunc" in split_op(label)[1]


def is_runtime_thread(name: str) -> bool:
    return bool(_RUNTIME_THREAD.match(name))


def track_devices(trace: Trace) -> list[str | None]:
    """Return each track's device: None on the host, and "" for a line that only repeats the kernels of others."""
    devices: list[str | None] = []
    streamed = {track.plane for track in trace.tracks if track.name.startswith("Stream #")}
    for track in trace.tracks:
        plane = trace.planes[track.plane]
        place = f"{plane.name} {track.name}"  # Converting a file can move a process's name into its tracks'.
        if plane.device is None or plane.device.startswith("CUSTOM:") or _TIMELINE_LAUNCHES.search(place):
            devices.append(None)
        elif _TIMELINE_ALL_STREAMS in place:
            devices.append("")
        elif track.name in (XLA_OPS, XLA_MODULES):
            devices.append("" if track.plane in streamed else plane.device)
        else:
            devices.append("" if _DERIVED_LINE.match(track.name) else plane.device)
    # Each rank of a merged file can call its own device the first.
    ranks = [trace.processes[track.process].rank for track in trace.tracks]
    users = Counter(device for device, _ in set(zip(devices, ranks, strict=True)))
    return [
        f"{device} of rank {rank}" if device and users[device] > 1 and rank is not None else device
        for device, rank in zip(devices, ranks, strict=True)
    ]
