"""Checking a worker, and proving with a short capture that it writes where profsync reads."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from profsync import names
from profsync.capturing.control import Control
from profsync.capturing.record import Recorder
from profsync.capturing.request import CaptureRequest
from profsync.errors import CaptureError, Code
from profsync.results import Diagnosis
from profsync.spool.captures import Spool
from profsync.workers.address import SIDECAR_PORT, Address
from profsync.workers.base import Endpoint
from profsync.workers.way import Way, at_address


def examine_worker(endpoint: Endpoint, spool: Spool) -> Iterator[str | Diagnosis]:
    """Yield a sentence for each check that passes. The captures are thrown away."""
    address, endpoint = endpoint.address, replace(endpoint, spool=spool.path, worker_spool=spool.worker_path)
    try:
        with closing(at_address(replace(endpoint, inline=False))) as way:
            yield f"{address} speaks {address.protocol}"
            try:
                _record(way, spool)
            except CaptureError as error:
                if error.code not in (Code.LEFT_ON_WORKER, Code.SPOOL_UNWRITABLE):
                    raise
                yield f"{address} has a profiler, which is free"
                yield _without_spool(endpoint, spool, error)
            else:
                yield f"{address} has a profiler, which is free and records events"
                yield f"the worker's {spool.worker_path} is {spool.path} here: a test capture arrived in it"
    except CaptureError as error:
        yield Diagnosis.of(error.problem)
    finally:
        spool.tidy()


def _record(way: Way, spool: Spool) -> None:
    request = CaptureRequest(name=f"doctor_{names.random_id()}", duration="500ms")
    recorder = Recorder(way, spool, request, "doctor", names.safe_name(way.worker.name))
    (recorder.rehearse(Control()) or recorder.record_until_events(Control())).folder.remove()


def _without_spool(endpoint: Endpoint, spool: Spool, error: CaptureError) -> Diagnosis:
    """The spool is not shared. That stops a capture only if no other way is left."""
    address = endpoint.address
    message = error.message if error.code is Code.SPOOL_UNWRITABLE else f"{error.message}, and not in {spool.path} here"
    share = "share the folder and pass --spool and --worker-spool, or run the sidecar (docs/kubernetes/install.md)"
    if Address(address.host, SIDECAR_PORT).is_listening(timeout=1) and not address.is_loopback:
        fix = f"a sidecar seems to run there, so check from inside it: profsync doctor --host localhost:{address.port}"
        return Diagnosis(error.code.value, message, fix, "warning")
    try:
        with closing(at_address(endpoint)) as way:
            _record(way, spool)
    except CaptureError:
        return Diagnosis(error.code.value, message, error.fix if error.code is Code.SPOOL_UNWRITABLE else share)
    fix = f"`profsync capture` works anyway, as this worker can put the trace in its reply. For a sidecar: {share}"
    return Diagnosis(error.code.value, message, fix, "warning")
