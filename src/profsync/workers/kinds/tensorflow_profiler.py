"""A client of TensorFlow's gRPC profiler service. docs/reference/compatibility.md has its generations."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from typing import Any

import grpc

from profsync import messages
from profsync.errors import CaptureError, Code
from profsync.names import safe_name
from profsync.units import format_time
from profsync.workers.address import why_unreachable
from profsync.workers.base import Collected, Disk, Endpoint, Kind, Session, Window, Worker, out_of_threads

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
_STOP_SECONDS = 0.7  # Terminate needs a thread too, so it is tried for this long.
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
_TRACES = ("xplane.pb", "trace.json.gz")
_BUSY = re.compile(r"Another profil(er|ing) session")
_DISK = re.compile(
    r"Permission denied|Read-only file|No space left|not a directory|No such file|File exists|quota", re.I
)


class ProfileCall(Session):
    def __init__(self, worker: GrpcWorker, channel: Any, future: Any, window: Window) -> None:
        self._kind = worker.kind
        self._address = worker.name
        self._channel = channel
        self._future = future
        self._window = window

    def stop(self) -> bool:
        request = _MESSAGES["Terminate"](session_id=self._window.run).SerializeToString()
        deadline = time.monotonic() + _STOP_SECONDS
        while not self._future.done():
            try:
                self._channel.unary_unary(f"{_SERVICE}Terminate")(request, timeout=2)
                break
            except grpc.RpcError as error:  # 2.2 has no such method.
                if error.code() is not grpc.StatusCode.RESOURCE_EXHAUSTED or time.monotonic() > deadline:
                    return False
            time.sleep(0.001)
        return True

    def cancel(self) -> None:
        self._future.cancel()

    def on_end(self, callback: Callable[[], None]) -> None:
        self._future.add_done_callback(lambda _: callback())

    def wait(self) -> dict[str, Collected]:
        try:
            reply = self._future.result()
        except grpc.RpcError as error:
            status, details = error.code(), error.details() or ""
            if status is not grpc.StatusCode.RESOURCE_EXHAUSTED or "larger than max" not in details:
                raise self._explain(status, details) from error
            warning = "the worker's reply was too big for the sidecar, so the run has only what it wrote to the spool"
            return self._collect({}, (warning,))
        if reply.empty_trace:
            return {}
        sent = {safe_name(tool.name.decode(errors="replace")): tool.data for tool in reply.tool_data}
        if xspace := reply.xspace:
            sent["xplane.pb"], self.wrote_nothing = xspace, True
        return self._collect(sent, too_old=bool(reply.encoded_trace))

    def _collect(
        self, sent: dict[str, bytes], warnings: tuple[str, ...] = (), *, too_old: bool = False
    ) -> dict[str, Collected]:
        window, address = self._window, self._address
        for tool, data in sent.items():
            window.destination.save(window.host, f".{tool}", [data])
        if window.disk and not any(tool in sent for tool in _TRACES):
            self._copy(window.disk)
        files = window.destination.files(window.host)
        if trace := next((tool for tool in _TRACES if f".{tool}" in files), None):
            return {window.host: Collected(files, "reply" if trace in sent else "spool", warnings)}
        if too_old:
            raise CaptureError(
                Code.WORKER_TOO_OLD, f"{address} runs TensorFlow 2.1 or older", "upgrade the worker to 2.2 or later"
            )
        doubled = "plugins/profile/" if sent or warnings else ""  # Only 2.2 and 2.3 send other files.
        raise CaptureError(
            Code.LEFT_ON_WORKER,
            f"{address} recorded a trace, but left it on its own disk, in {window.folder}/{doubled}{window.run}/",
            "in Kubernetes, use `profsync capture --pod NAME`, which copies it out; "
            "or run the sidecar beside it, or share that folder and pass --spool",
        )

    def _copy(self, disk: Disk) -> None:
        window = self._window
        # 2.4 and later write to the first, and 2.2 and 2.3 to the second.
        found = disk.list(f"{window.folder}/{window.run}", f"{window.folder}/plugins/profile/{window.run}")
        for path, size in found.items():
            name = path.rpartition("/")[2]
            if name.startswith(f"{window.host}."):
                window.destination.save(window.host, name.removeprefix(window.host), disk.read(path, size))

    def _explain(self, status: grpc.StatusCode, details: str) -> CaptureError:
        address, details = self._address, details[:500]
        if _BUSY.search(details):
            return CaptureError(
                Code.BUSY, f"{address} is already being profiled", "wait for that capture to end, and try again"
            )
        if status is grpc.StatusCode.RESOURCE_EXHAUSTED and not _DISK.search(details):
            self.wrote_nothing = True
            message = f"{address} has no gRPC thread free, and is rejecting calls"
            return out_of_threads(message, self._kind, refused=True)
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


class GrpcWorker(Worker):
    """Making it raises CaptureError unless a gRPC server answers."""

    def __init__(self, kind: Kind, endpoint: Endpoint) -> None:
        self.kind = kind
        self.name = endpoint.name
        self._inline = endpoint.inline
        address, tls = endpoint.address, endpoint.tls
        options: list[tuple[str, Any]] = [
            ("grpc.max_receive_message_length", endpoint.max_reply_bytes),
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

    def start(self, window: Window) -> ProfileCall:
        milliseconds = max(round(window.seconds * 1000), 1)
        request = _MESSAGES["Request"](
            duration_ms=milliseconds,  # Up to 2.3 read this one, and later workers the one in `opts`.
            max_events=1_000_000,
            tools=_TOOLS,
            repository_root=window.folder.encode(errors="surrogateescape"),
            session_id=window.run,
            host_name=window.host,
            emit_xspace=self._inline,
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
        return ProfileCall(self, self._channel, future, window)

    def is_rejecting(self) -> bool:
        """A rejected call shows in no trace, metric or log. Workers declare this method and do nothing in it."""
        try:
            self._channel.unary_unary(f"{_SERVICE}Monitor")(b"", timeout=2)
        except grpc.RpcError as error:
            return error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        return False

    def close(self) -> None:
        self._channel.close()
