"""A client for the profiler's gRPC service, for every generation of worker. docs/compatibility.md lists them."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import grpc

from profsync import messages
from profsync.errors import CaptureError, Code
from profsync.units import format_time
from profsync.workers.address import Address, Tls
from profsync.workers.diagnosis import why_unreachable

_MESSAGES = messages.declare(
    "profsync.profiler",
    {
        "Options": {
            1: "bool include_dataset_ops",
            2: "uint32 host_tracer_level",
            3: "uint32 device_tracer_level",
            4: "uint32 python_tracer_level",
            5: "uint32 version",
            7: "bool enable_hlo_proto",
            8: "uint64 start_timestamp_ns",
            9: "uint64 duration_ms",
        },
        "Request": {
            1: "uint64 duration_ms",
            2: "uint64 max_events",
            3: "repeated string tools",
            4: "Options opts",
            5: "bytes repository_root",
            6: "string session_id",
            7: "string host_name",
            9: "bool emit_xspace",
        },
        "Tool": {1: "bytes name", 2: "bytes data"},
        "Reply": {3: "bytes encoded_trace", 6: "repeated Tool tool_data", 7: "bool empty_trace", 8: "bytes xspace"},
        "Terminate": {1: "string session_id"},
    },
)

_SERVICE = "/tensorflow.ProfilerService/"
_CONNECT_SECONDS = 5.0
# Only 2.2 and 2.3 read this list, and they report an empty window only if it has the trace viewer.
_TOOLS = (
    "trace_viewer",
    "input_pipeline",
    "kernel_stats",
    "memory_profile",
    "overview_page",
    "tensorflow_stats",
    "xplane.pb",
)
_BUSY = re.compile(r"Another profil(er|ing) session")
_DISK = re.compile(
    r"Permission denied|Read-only file|No space left|not a directory|No such file|File exists|quota", re.I
)


@dataclass(frozen=True)
class Levels:
    host: int = 2
    device: int = 1
    python: int = 0


@dataclass(frozen=True, kw_only=True)
class Window:
    """One request to record. With `inline`, a worker that can put the trace in its reply is asked to."""

    seconds: float
    root: str
    run: str
    host: str
    levels: Levels
    inline: bool
    timeout: float
    start_at: float | None = None


@dataclass(frozen=True)
class Reply:
    """`files` is by tool, as in `xplane.pb`. A reply that was `too_big` is lost, but not what the worker wrote."""

    files: dict[str, bytes]
    empty: bool = False
    too_old: bool = False
    too_big: bool = False


class Call:
    """A window that is being recorded."""

    def __init__(self, future: Any, address: Address, window: Window) -> None:
        self._future = future
        self._address = address
        self._window = window

    def on_done(self, callback: Callable[[], None]) -> None:
        self._future.add_done_callback(lambda _: callback())

    def done(self) -> bool:
        return bool(self._future.done())

    def cancel(self) -> None:
        """During the window this frees the profiler at once, and the worker writes nothing."""
        self._future.cancel()

    def was_cut_off(self) -> bool:
        """Did the call end with no answer from the worker?"""
        return self._future.cancelled() or (self.done() and self._future.code() is grpc.StatusCode.DEADLINE_EXCEEDED)

    def reply(self) -> Reply:
        try:
            reply = self._future.result()
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in (error.details() or ""):
                return Reply({}, too_big=True)
            raise self._explain(error.code(), error.details() or "") from error
        files = {tool.name.decode(errors="replace"): tool.data for tool in reply.tool_data}
        if xspace := reply.xspace:
            files["xplane.pb"] = xspace
        return Reply(files, reply.empty_trace, too_old=bool(reply.encoded_trace))

    def _explain(self, status: grpc.StatusCode, details: str) -> CaptureError:
        address, details = self._address, details[:500]
        if _BUSY.search(details):
            return CaptureError(
                Code.BUSY, f"{address} is already being profiled", "wait for that capture to end, and try again"
            )
        if status is grpc.StatusCode.UNIMPLEMENTED:
            return CaptureError(
                Code.NO_PROFILER,
                f"{address} speaks gRPC, but has no profiler service",
                "use TF Serving's gRPC port, without --enable_profiler=false; "
                "in your own program, call tf.profiler.experimental.server.start(PORT)",
            )
        if status is grpc.StatusCode.DEADLINE_EXCEEDED:
            return CaptureError(
                Code.TIMED_OUT,
                f"{address} had not answered {format_time(self._window.timeout)} after the window's end",
                "use a shorter window, or allow more with --timeout",
            )
        if status is grpc.StatusCode.UNAVAILABLE:
            return CaptureError(
                Code.UNREACHABLE,
                f"the connection to {address} was lost during the capture: {details}",
                "see whether the worker restarted or ran out of memory; if so, use a shorter --duration",
            )
        if _DISK.search(details):
            return CaptureError(
                Code.SPOOL_UNWRITABLE,
                f"{address} could not write the trace to its own disk: {details}",
                "mount a writable volume there on the worker, or name another of its folders with --worker-spool",
            )
        return CaptureError(Code.WORKER_FAILED, f"{address} answered {status.name}: {details}", "see the worker's log")


class Profiler:
    """A connection to one worker. Making it raises CaptureError unless a gRPC server answers."""

    def __init__(self, address: Address, tls: Tls | None, *, max_reply_bytes: int = -1) -> None:
        self.address = address
        options: list[tuple[str, Any]] = [
            ("grpc.max_receive_message_length", max_reply_bytes),
            ("grpc.enable_http_proxy", 0),
            ("grpc.enable_retries", 0),
            ("grpc.service_config_disable_resolution", 1),
            ("grpc.use_local_subchannel_pool", 1),  # Or a restarted worker stays in another channel's backoff.
        ]
        self._channel: Any
        if tls:
            options += [("grpc.ssl_target_name_override", tls.server_name)] if tls.server_name else []
            credentials = grpc.ssl_channel_credentials(*tls.read())
            self._channel = grpc.secure_channel(f"dns:///{address}", credentials, options)
        else:
            self._channel = grpc.insecure_channel(f"dns:///{address}", options)
        try:
            # No worker has this method, so the answer costs it nothing. Unlike a wait for readiness, it fails fast.
            self._channel.unary_unary(f"{_SERVICE}Ping")(b"", timeout=_CONNECT_SECONDS)
        except grpc.RpcError as error:
            if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                self.close()
                timed_out = error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
                raise why_unreachable(address, tls, error.details() or "", timed_out=timed_out) from error

    def start(self, window: Window) -> Call:
        milliseconds = max(round(window.seconds * 1000), 1)
        request = _MESSAGES["Request"](
            duration_ms=milliseconds,  # Up to 2.3 read this one, and later workers the one in `opts`.
            max_events=1_000_000,
            tools=_TOOLS,
            repository_root=window.root.encode(errors="surrogateescape"),
            session_id=window.run,
            host_name=window.host,
            emit_xspace=window.inline,
            opts=_MESSAGES["Options"](
                version=1,
                include_dataset_ops=True,
                enable_hlo_proto=True,
                host_tracer_level=window.levels.host,
                device_tracer_level=window.levels.device,
                python_tracer_level=window.levels.python,
                duration_ms=milliseconds,
                start_timestamp_ns=round((window.start_at or 0) * 1e9),
            ),
        )
        method = self._channel.unary_unary(f"{_SERVICE}Profile", response_deserializer=_MESSAGES["Reply"].FromString)
        future = method.future(request.SerializeToString(), timeout=window.seconds + window.timeout)
        return Call(future, self.address, window)

    def terminate(self, run: str) -> bool:
        """End the window now and keep its data. Return False if the worker cannot, as 2.2 cannot."""
        request = _MESSAGES["Terminate"](session_id=run).SerializeToString()
        try:
            self._channel.unary_unary(f"{_SERVICE}Terminate")(request, timeout=2)
        except grpc.RpcError:
            return False
        return True

    def close(self) -> None:
        self._channel.close()
