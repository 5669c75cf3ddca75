"""Checking a worker, and proving with a short capture that it writes where profsync reads."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing

from profsync import names
from profsync.capturing.control import Control
from profsync.capturing.record import Recorder
from profsync.capturing.request import CaptureRequest
from profsync.errors import CaptureError, Code
from profsync.results import Diagnosis
from profsync.spool.captures import Spool
from profsync.workers.address import SIDECAR_PORT, Address, Tls
from profsync.workers.base import Worker
from profsync.workers.tensorflow import GrpcWorker


def examine_worker(address: Address, tls: Tls | None, spool: Spool) -> Iterator[str | Diagnosis]:
    """Yield a sentence for each check that passes. The captures are thrown away."""
    try:
        with closing(GrpcWorker(address, tls, inline=False)) as worker:
            yield f"{address} speaks gRPC"
            try:
                _record(worker, spool)
            except CaptureError as error:
                if error.code not in (Code.LEFT_ON_WORKER, Code.SPOOL_UNWRITABLE):
                    raise
                yield f"{address} has a profiler, which is free"
                yield _without_spool(address, tls, spool, error)
            else:
                yield f"{address} has a profiler, which is free and records events"
                yield f"the worker's {spool.worker_path} is {spool.path} here: a test capture arrived in it"
    except CaptureError as error:
        yield Diagnosis.of(error.problem)
    finally:
        spool.tidy()


def _record(worker: Worker, spool: Spool) -> None:
    request = CaptureRequest(name=f"doctor_{names.random_id()}", duration="500ms")
    Recorder(worker, spool, request, "doctor", names.safe_name(worker.name)).record_until_events(
        Control()
    ).folder.remove()


def _without_spool(address: Address, tls: Tls | None, spool: Spool, error: CaptureError) -> Diagnosis:
    """The spool is not shared. That stops a capture only if no other way is left."""
    message = error.message if error.code is Code.SPOOL_UNWRITABLE else f"{error.message}, and not in {spool.path} here"
    share = "share the folder and pass --spool and --worker-spool, or run the sidecar beside it (docs/kubernetes.md)"
    if Address(address.host, SIDECAR_PORT).is_listening(timeout=1) and not address.is_loopback:
        fix = f"a sidecar seems to run there, so check from inside it: profsync doctor --host localhost:{address.port}"
        return Diagnosis(error.code.value, message, fix, "warning")
    try:
        with closing(GrpcWorker(address, tls, inline=True)) as worker:
            _record(worker, spool)
    except CaptureError:
        return Diagnosis(error.code.value, message, error.fix if error.code is Code.SPOOL_UNWRITABLE else share)
    fix = f"`profsync capture` works anyway, as this worker can put the trace in its reply. For a sidecar: {share}"
    return Diagnosis(error.code.value, message, fix, "warning")
