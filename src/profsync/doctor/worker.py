"""Checking a worker, and proving with a short capture that it writes where profsync reads."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing

from profsync import names
from profsync.capturing.control import Control
from profsync.capturing.recorder import Recorder
from profsync.capturing.settings import Settings
from profsync.capturing.spool import Spool
from profsync.errors import CaptureError, Code
from profsync.results import Diagnosis
from profsync.workers.address import SIDECAR_PORT, Address, Tls
from profsync.workers.tensorflow import Profiler

_SECONDS = 0.5


def examine_worker(address: Address, tls: Tls | None, spool: Spool) -> Iterator[str | Diagnosis]:
    """Yield a sentence for each check that passes. The captures are thrown away."""
    try:
        with closing(Profiler(address, tls)) as profiler:
            yield f"{address} speaks gRPC"
            try:
                _record(profiler, spool, inline=False)
            except CaptureError as error:
                if error.code not in (Code.LEFT_ON_WORKER, Code.SPOOL_UNWRITABLE):
                    raise
                yield f"{address} has a profiler, which is free"
                yield _without_spool(profiler, spool, error)
            else:
                yield f"{address} has a profiler, which is free and records events"
                yield f"the worker's {spool.worker_path} is {spool.path} here: a test capture arrived in it"
    except CaptureError as error:
        yield Diagnosis.of(error.problem)
    finally:
        spool.tidy()


def _record(profiler: Profiler, spool: Spool, *, inline: bool) -> None:
    settings = Settings(run=f"doctor_{names.random_id()}", duration=_SECONDS)
    recorder = Recorder(profiler, spool, settings, "doctor", profiler.address.as_name, inline)
    recorder.record_until_events(Control()).job.remove()


def _without_spool(profiler: Profiler, spool: Spool, error: CaptureError) -> Diagnosis:
    """The spool is not shared. That stops a capture only if no other way is left."""
    address = profiler.address
    message = error.message if error.code is Code.SPOOL_UNWRITABLE else f"{error.message}, and not in {spool.path} here"
    share = "share the folder and pass --spool and --worker-spool, or run the sidecar beside it (docs/kubernetes.md)"
    if Address(address.host, SIDECAR_PORT).is_listening(timeout=1) and not address.is_loopback:
        fix = f"a sidecar seems to run there, so check from inside it: profsync doctor --host localhost:{address.port}"
        return Diagnosis(error.code.value, message, fix, "warning")
    try:
        _record(profiler, spool, inline=True)
    except CaptureError:
        return Diagnosis(error.code.value, message, error.fix if error.code is Code.SPOOL_UNWRITABLE else share)
    fix = f"`profsync capture` works anyway, as this worker can put the trace in its reply. For a sidecar: {share}"
    return Diagnosis(error.code.value, message, fix, "warning")
