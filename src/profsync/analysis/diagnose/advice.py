"""What to try, by cause and kind of server. Followed to the letter, it must leave a server that starts.

Every row that fits a ruling is given, in this order. A row's cause is a code, or a code and a form. Its text is a
template like a rule's words, over the rule's figures and the setup's. `{now:SETTING}` adds the value in force.
"""

from __future__ import annotations

from dataclasses import dataclass

from profsync.analysis.diagnose.setup import Kind

ANY = ~Kind(0)
IN_PYTHON = Kind.TENSORFLOW | Kind.JAX | Kind.PYTORCH | Kind.ONNX_RUNTIME | Kind.OTHER


@dataclass(frozen=True)
class Advice:
    causes: str  # Separated by spaces.
    kinds: Kind
    text: str


_TOO_MANY_THREADS = "paused/throttled cpu_starved/limit cpu_starved/threads"
_OWN_CORES = "move it to another node, or to a type of machine whose cores are neither shared nor burstable"
_MORE_THREADS = "{cores_are_full:unless}or, if cores are free, "
_FLAGS_WORK = "{pools_fit:unless}{has_config_file:unless}"
_OP_FLAGS = (
    "set --tensorflow_intra_op_parallelism{now:tensorflow_intra_op_parallelism} and "
    "--tensorflow_inter_op_parallelism{now:tensorflow_inter_op_parallelism} to {cores}"
)
_SLOW_OP = "slow_op/op slow_op/layer slow_op/type"
_UNSIZED = f"{_SLOW_OP} input_size/growth input_size/growth_or_version"
_BIGGER = "input_size/rows input_size/shapes input_size/growth input_size/growth_or_version"
_NO_SHAPES = "{blocked:unless}{has_shapes:unless}"
_COLD = "cold_start/set_up cold_start/hidden cold_start/first_run model_load/no_warmup"
_SPANS = "outside_model/span outside_model/always outside_model/unmarked outside_model/between_ops"
_ADD_SIZES = (
    "add {new} to allowed_batch_sizes{now:allowed_batch_sizes}, in rising order, and keep the sizes that are there: "
    "the last must stay equal to max_batch_size"
)
_FULL_KV_CACHE = "preempted queued/kv_cache"
_IF_MEMORY = "for a bigger KV cache, if memory is free, "
_VLLM_CAP = "{now:gpu-memory-utilization} up to 0.95"

TABLE = (
    # Too little CPU.
    Advice("paused/throttled cpu_starved/limit", ANY, "raise the CPU limit{now:cpu_limit}"),
    # The server refuses to start with the session's flag beside both of the others.
    Advice(
        _TOO_MANY_THREADS,
        Kind.TF_SERVING,
        _FLAGS_WORK + "{has_session_flag:if}lower --tensorflow_session_parallelism"
        "{now:tensorflow_session_parallelism} to {cores}",
    ),
    Advice(_TOO_MANY_THREADS, Kind.TF_SERVING, _FLAGS_WORK + "{has_session_flag:unless}" + _OP_FLAGS),
    Advice(
        _TOO_MANY_THREADS,
        Kind.TF_SERVING,
        _FLAGS_WORK + "{cores:if}{flags_are_known:unless}remove --tensorflow_session_parallelism if it is set",
    ),
    Advice(
        _TOO_MANY_THREADS,
        Kind.TF_SERVING,
        "{has_config_file:if}set intra_op_parallelism_threads and inter_op_parallelism_threads to {cores} in the "
        "session_config of --platform_config_file, which turns the thread flags off",
    ),
    Advice(
        _TOO_MANY_THREADS,
        Kind.TENSORFLOW,
        "{pools_fit:unless}keep TensorFlow's intra-op and inter-op threads to {cores} (tf.config.threading, or the "
        "session's config)",
    ),
    Advice(_TOO_MANY_THREADS, Kind.PYTORCH, "{pools_fit:unless}keep torch.set_num_threads() to {cores} or fewer"),
    Advice(_TOO_MANY_THREADS, Kind.JAX, "start it with PJRT_NPROC={cores}, which sizes XLA's pools"),
    Advice(_TOO_MANY_THREADS, Kind.ONNX_RUNTIME, "keep SessionOptions.intra_op_num_threads to {cores} or fewer"),
    Advice("cpu_starved/threads", ANY, "{cores:unless}run no more threads than it has cores"),
    Advice("cpu_starved/threads", ANY, "run fewer requests at once, or give it more cores"),
    Advice("cpu_starved/neighbour", ANY, "move it, or the busy processes, off this node"),
    Advice(
        "cpu_starved/neighbour", ANY, "{request_fits:unless}in a pod, set a CPU request of at least {wanted_cores:g}"
    ),
    Advice(
        "cpu_starved/node", ANY, "capture with --pod, which reads the server's own threads and tells whose fault it is"
    ),
    Advice("cpu_starved/hypervisor paused/stopped", ANY, "{stolen:if}" + _OWN_CORES),
    Advice(
        "paused/stopped",
        ANY,
        "{stolen:unless}{limit_was_read:unless}look for CPU throttling (nr_throttled in its cpu.stat), which "
        "capture --pod counts",
    ),
    Advice("paused/stopped", ANY, "{stolen:unless}look for swapping, a stopped or frozen process, or a starved node"),
    Advice("saturated queued", ~Kind.LLM, "add replicas"),
    Advice("saturated/cores", ANY, "or give this one more cores: more threads would not help"),
    Advice("saturated/batch_threads", ANY, _MORE_THREADS + "raise num_batch_threads{now:num_batch_threads}"),
    Advice(
        "saturated/op_threads saturated/bursts",
        Kind.TF_SERVING,
        _MORE_THREADS + "{has_config_file:unless}{has_session_flag:unless}raise --tensorflow_inter_op_parallelism"
        "{now:tensorflow_inter_op_parallelism}",
    ),
    Advice(
        "saturated/op_threads saturated/bursts",
        Kind.TF_SERVING,
        _MORE_THREADS + "{has_config_file:unless}{has_session_flag:if}raise --tensorflow_session_parallelism"
        "{now:tensorflow_session_parallelism}",
    ),
    Advice(
        "saturated/op_threads saturated/bursts",
        Kind.TENSORFLOW,
        _MORE_THREADS + "give TensorFlow more inter-op threads",
    ),
    Advice(
        "saturated/request_threads queued/rest",
        Kind.REST,
        _MORE_THREADS + "raise --rest_api_num_threads{now:rest_api_num_threads}",
    ),
    Advice("saturated/request_threads", Kind.GRPC, _MORE_THREADS + "raise --grpc_max_threads{now:grpc_max_threads}"),
    Advice("queued/rejected queued/empty_call", Kind.TF_SERVING, "or raise --grpc_max_threads{now:grpc_max_threads}"),
    Advice("saturated/request_threads", IN_PYTHON, _MORE_THREADS + "call the model from more threads"),
    Advice("saturated/request_threads", ANY, "first see whether the clients' latency is higher than this one"),
    # Memory.
    Advice("page_faults", ANY, "first see whether clients find it this slow while no capture runs"),
    Advice("page_faults", ANY, "if they do, look for a node that is short of memory, or for bigger inputs"),
    Advice("page_faults", ANY, "if not, capture for less time, or preload tcmalloc, with which tracing grows it less"),
    # Batches.
    Advice(
        "batch_wait",
        ANY,
        "set batch_timeout_micros{now:batch_timeout_micros} to {value}: replaying these arrivals gives a median of "
        "{p50:time} in place of {p50_now:time}",
    ),
    Advice(
        "batch_wait",
        Kind.GRPC,
        "every batch holds all {all_callers} callers, so if more are waiting, raise --grpc_max_threads"
        "{now:grpc_max_threads}",
    ),
    Advice(
        "batch_wait",
        Kind.REST,
        "every batch holds all {all_callers} callers, so if more are waiting, raise --rest_api_num_threads"
        "{now:rest_api_num_threads}",
    ),
    Advice("padding", ANY, _ADD_SIZES),
    Advice("padding/measured", ANY, "replaying these arrivals gives a median of {p50:time} in place of {p50_now:time}"),
    Advice(
        "padding/at_best",
        ANY,
        "replaying these arrivals gives at best a median of {p50:time} in place of {p50_now:time}",
    ),
    Advice(
        "interference/batch_threads", ANY, "raise num_batch_threads{now:num_batch_threads} to {more_threads} or more"
    ),
    Advice("interference", ANY, "serve {subject} from replicas of its own"),
    # Models and their inputs.
    Advice("input_size/tokens", Kind.LLM, "if that is too slow, cap the tokens or the requests in a step"),
    Advice(
        "input_size/repeats",
        ANY,
        "find what calls the model again in them, such as a retry or a cache that is filled anew, or cap the input "
        "if it is longer",
    ),
    Advice(_BIGGER, ~Kind.LLM, "cap or split the input, or send large requests to replicas of their own"),
    Advice("slow_op", ANY, "{runs_python:if}it runs Python, so look at that code"),
    Advice(
        "slow_op",
        ANY,
        "{blocked:if}find what it waits for, such as another service or a lock, and give that a deadline",
    ),
    Advice(
        _SLOW_OP,
        ANY,
        "{blocked:unless}look at the values that it is given in those {unit}s, and cap what drives its work",
    ),
    Advice(_UNSIZED, Kind.TF_SERVING | Kind.TENSORFLOW, _NO_SHAPES + "--host-tracer-level 3 records shapes"),
    Advice(_UNSIZED, Kind.PYTORCH, _NO_SHAPES + "{has_middleware:if}--host-tracer-level 3 records shapes"),
    Advice(
        _UNSIZED, Kind.PYTORCH, _NO_SHAPES + "{has_middleware:unless}the profiler's record_shapes=True records shapes"
    ),
    Advice("new_version", ANY, "roll it back, or see which layers grew: report --against a run of the old version"),
    Advice("model_load/delayed", ANY, "bring new versions in on new pods, so that none loads beside traffic"),
    Advice(_COLD, Kind.TF_SERVING, "put typical requests in the SavedModel's assets.extra/tf_serving_warmup_requests"),
    Advice(_COLD, Kind.TF_SERVING, "{warmup_is_off:if}remove --enable_model_warmup=false"),
    Advice(_COLD, Kind.TF_SERVING, "{has_config_file:if}see that --platform_config_file has enable_model_warmup: true"),
    Advice(_COLD, ~Kind.TF_SERVING, "run each model once, with typical inputs, before it takes traffic or is timed"),
    Advice("cold_start/first_launch", ANY, "run the model once before it takes traffic or is timed"),
    Advice("compile/new_shape", ~Kind.LLM, "pad inputs to a few shapes, and run each once at start"),
    Advice(
        "compile/new_shape",
        Kind.TENSORFLOW,
        "give the tf.function an input_signature, and tensors in place of Python values",
    ),
    Advice("compile/new_shape", Kind.JAX, "see that no static argument changes"),
    Advice("compile/new_shape", Kind.PYTORCH, "or pass dynamic=True to torch.compile"),
    Advice("compile", Kind.LLM, "send a request with each sampling option in use before it takes traffic"),
    Advice("compile/every_call", ~Kind.LLM, "compile the function once, outside the handler, and call that"),
    Advice("compile/every_call", Kind.TENSORFLOW, "call a Keras model inside a tf.function, in place of predict()"),
    # Code around the model.
    Advice(
        "outside_model/rest_body outside_model/always",
        Kind.REST,
        "send tensors by gRPC in place of JSON, or images as encoded bytes, and cap the size of a body",
    ),
    Advice("outside_model/rest_reply", ANY, "fetch large outputs by gRPC in place of JSON, or return less"),
    Advice("outside_model/counted", ANY, "{by_rest:if}send tensors by gRPC in place of JSON"),
    Advice("outside_model/counted", ANY, "send smaller tensors, or images as encoded bytes"),
    Advice("outside_model/no_ops", ANY, "look at the code in {subject:op}, and at what it waits for"),
    Advice(_SPANS, ~Kind.TF_SERVING, "{on_loop:if}move blocking calls off the event loop, as with asyncio.to_thread"),
    Advice(_SPANS, ~Kind.TF_SERVING, "{took_turns:if}if requests take turns at the model, batch them or add replicas"),
    Advice(_SPANS, ~Kind.TF_SERVING, "look at the code in {subject:op}: the model is not what is slow"),
    Advice(
        _SPANS, ~Kind.TF_SERVING, "{subject:unless}mark that code with profsync.annotate.span, to see which part it is"
    ),
    # Python's own stalls.
    Advice(
        "loop_blocked/call",
        ANY,
        "{own_code:if}move that call off the loop, with `await asyncio.to_thread(...)`, or use an async client for it",
    ),
    Advice(
        "loop_blocked/call",
        ANY,
        "{own_code:unless}that is a library's code: if it encodes a big reply, send less, or encode it in a thread and "
        "return a Response",
    ),
    Advice(
        "loop_blocked/model",
        ANY,
        "call the model with `await asyncio.to_thread(...)`, or from a plain `def` handler; if its cores are full too, "
        "add replicas",
    ),
    Advice(
        "gil",
        ANY,
        "move that work to another process, as with a ProcessPoolExecutor, or make it shorter: another thread would "
        "not help",
    ),
    Advice("queued/anyio queued/executor", ANY, "{route:if}or give {route} a pool of its own"),
    Advice(
        "queued/anyio",
        ANY,
        _MORE_THREADS + "raise anyio.to_thread.current_default_thread_limiter().total_tokens (now {threads})",
    ),
    Advice("queued/executor", ANY, _MORE_THREADS + "raise the ThreadPoolExecutor's max_workers (now {threads})"),
    Advice("gc", ANY, "remove the call of gc.collect() at {subject}"),
    Advice("gc", ANY, "call gc.freeze() once the model has loaded, so that collections skip what was made until then"),
    # Loops, devices and ranks.
    Advice("input_pipeline", ANY, "{tf_data:if}{prefetches:unless}end the tf.data pipeline with prefetch"),
    Advice(
        "input_pipeline",
        ANY,
        "{tf_data:if}make the pipeline faster: cache it, or run more of it in parallel if cores are free",
    ),
    Advice("input_pipeline", ANY, "{no_workers:if}the DataLoader reads on the loop's own thread: give it num_workers"),
    Advice(
        "input_pipeline",
        ANY,
        "{loader_workers:if}raise the DataLoader's num_workers if cores are free, or read from faster storage",
    ),
    Advice(
        "input_pipeline",
        ANY,
        "{own_loader:if}fetch the next batch while this one computes, or read from faster storage",
    ),
    Advice(
        "communication/always communication/no_steps",
        ANY,
        "overlap it with computing, or send less: accumulate gradients, use 16-bit types, or shard over fewer machines",
    ),
    Advice("communication", ANY, "a report of all the ranks' files together shows whether one is late"),
    Advice(
        "straggler/one_part straggler/sometimes",
        ANY,
        "look at {subject} alone: its disk, its machine and its share of the data",
    ),
    Advice(
        "straggler/many_ops straggler/unknown",
        ANY,
        "see whether it has more of the data, or a slower, hotter or shared processor",
    ),
    Advice("launch_bound", Kind.PYTORCH, "use CUDA graphs and fusion: torch.compile with mode='reduce-overhead'"),
    Advice("launch_bound", Kind.TENSORFLOW, "fuse its ops with tf.function(jit_compile=True)"),
    Advice("launch_bound", Kind.VLLM, "remove --enforce-eager if it is set, so that it uses CUDA graphs"),
    Advice("launch_bound", Kind.SGLANG, "remove --disable-cuda-graph if it is set"),
    Advice("launch_bound", ANY, "launch fewer, bigger kernels, as with a bigger batch"),
    Advice("host_sync", ANY, "keep values on the device, and read them less often or a step later"),
    Advice(
        "host_sync", Kind.PYTORCH, "each .item(), .cpu() and synchronize() waits, as does a copy from unpinned memory"
    ),
    # LLM servers.
    Advice("queued/slots", Kind.VLLM, "raise --max-num-seqs{now:max-num-seqs}"),
    Advice("queued/slots", Kind.SGLANG, "raise --max-running-requests{now:max-running-requests}"),
    Advice("queued/slots", ANY, "that lengthens the time between tokens, which more replicas would not"),
    Advice("queued/prompts", Kind.VLLM, "raise --max-num-batched-tokens{now:max-num-batched-tokens}"),
    Advice("queued/prompts", Kind.SGLANG, "raise --chunked-prefill-size{now:chunked-prefill-size}"),
    Advice("preempted", Kind.VLLM, "admit fewer at once: set --max-num-seqs{now:max-num-seqs} to {fitting}"),
    Advice(
        "preempted",
        Kind.SGLANG,
        "admit fewer at once: raise --schedule-conservativeness{now:schedule-conservativeness}, as to 1.3 from 1",
    ),
    Advice(_FULL_KV_CACHE, Kind.VLLM, _IF_MEMORY + "{kv_cache_flag:unless}raise --gpu-memory-utilization" + _VLLM_CAP),
    Advice(
        _FULL_KV_CACHE,
        Kind.SGLANG,
        _IF_MEMORY + "{kv_cache_flag:unless}raise --mem-fraction-static{now:mem-fraction-static} a little",
    ),
    Advice(_FULL_KV_CACHE, ANY, _IF_MEMORY + "raise --{kv_cache_flag}, which caps it"),
    Advice(_FULL_KV_CACHE + " queued/prompts", ANY, "or add replicas"),
    Advice(
        "prefill_stall",
        Kind.VLLM,
        "set --long-prefill-token-threshold{now:long-prefill-token-threshold} to {chunk}, so that a step reads less",
    ),
    Advice("prefill_stall", Kind.VLLM, "{chunk:unless}lower --max-num-batched-tokens{now:max-num-batched-tokens}"),
    Advice("prefill_stall", Kind.SGLANG, "set --chunked-prefill-size{now:chunked-prefill-size} to {chunk}"),
    Advice("prefill_stall", Kind.SGLANG, "{chunk:unless}lower --chunked-prefill-size{now:chunked-prefill-size}"),
    Advice(
        "prefill_stall", Kind.SGLANG, "{speculates:unless}set --enable-mixed-chunk, or decoding waits for all chunks"
    ),
    Advice(
        "prefill_stall", ANY, "that delays a prompt's own first token, which prefilling on other replicas would not"
    ),
)


def advice_for(code: str, form: str, kind: Kind) -> list[str]:
    return [row.text for row in TABLE if kind & row.kinds and {code, f"{code}/{form}"} & set(row.causes.split())]
