"""Why is there no trace viewer? Runs the checks that the given worker, spool and logdir allow."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from profsync.capturing.request import CaptureRequest
from profsync.doctor import viewer
from profsync.doctor.files import Files
from profsync.doctor.pod import examine_pods
from profsync.doctor.worker import examine_worker
from profsync.errors import Code, LogdirError, Problem, ProfsyncError
from profsync.logdir.catalog import read_logdir
from profsync.logdir.location import open_logdir, open_store, require_folder
from profsync.names import command_line, random_id
from profsync.results import Diagnosis, DoctorResult
from profsync.shipping.sync import sync
from profsync.spool.captures import DEFAULT_SPOOL, Spool
from profsync.store.base import Store
from profsync.units import format_count
from profsync.workers.base import Endpoint


def examine(
    *,
    host: Endpoint | None,
    pods: CaptureRequest | None = None,
    spool: str | None,
    worker_spool: str | None,
    logdir: str | None,
    tensorboard_logdir: str | None,
    plugin_version: str | None,
) -> DoctorResult:
    folder = Spool(spool or DEFAULT_SPOOL, worker_spool)
    outcomes: list[str | Diagnosis] = []
    if host:
        outcomes += examine_worker(replace(host, spool=folder.path, worker_spool=worker_spool), folder)
    if pods:
        outcomes += examine_pods(pods)
    if logdir:
        outcomes += _examine_logdir(logdir, str(folder.path), plugin_version or viewer.installed_plugin())
    if spool:
        outcomes += _examine_spool(folder, logdir)
    for spelled in _spellings(logdir, tensorboard_logdir):
        outcomes += viewer.examine_button(spelled, folder.worker_path if spool or worker_spool else None)
    findings = tuple(outcome for outcome in outcomes if isinstance(outcome, Diagnosis))
    return DoctorResult(
        tuple(outcome for outcome in outcomes if isinstance(outcome, str)), findings, _verdict(findings)
    )


def _examine_logdir(logdir: str, spool: str, plugin: str | None) -> Iterator[str | Diagnosis]:
    store = open_logdir(logdir)
    if store.location != open_store(logdir).location:
        message = f"{logdir} is inside a logdir, and TensorBoard must be given the logdir itself"
        yield Diagnosis("doubled_path", message, f"tensorboard --logdir {store.location}")
    try:
        require_folder(store)
        yield from Files(store, spool, viewer.parse_version(plugin) if plugin else None).examine()
        for upload in read_logdir(store).unfinished.values():
            yield Diagnosis("unfinished_upload", *upload.explain(store.location), "warning")
    except ProfsyncError as error:
        yield Diagnosis.of(error.problem)
    else:
        yield from examine_mount(store)


def _examine_spool(spool: Spool, logdir: str | None) -> Iterator[str | Diagnosis]:
    if not spool.path.is_dir():
        fix = "give the folder where the worker's volume is mounted; if it has never been profiled, all may be well"
        yield Diagnosis("no_spool", f"the spool {spool.path} does not exist", fix, "warning")
        return
    if not os.access(spool.path, os.W_OK):
        message = f"uid {os.geteuid()} cannot write to the spool {spool.path}, so the sidecar cannot capture"
        yield Diagnosis(Code.SPOOL_UNWRITABLE.value, message, f"chmod 1777 {spool.path}", "warning")
    else:
        yield f"the spool {spool.path} can be read and written"
    if logdir and os.path.realpath(logdir) != os.path.realpath(spool.path):
        with suppress(ProfsyncError):  # The logdir's own checks have said why.
            if waiting := sync(spool.path, logdir, dry_run=True).shipped:
                message = f"the logdir lacks {format_count(len(waiting), 'host')} of the spool, as in {waiting[0].run}"
                yield Diagnosis("not_shipped", message, command_line("sync", str(spool.path), logdir))


def _spellings(logdir: str | None, given: str | None) -> list[str]:
    """TensorBoard's --logdir: as the user says, else as a running TensorBoard has it."""
    return [given] if given else sorted(viewer.running_logdirs(open_logdir(logdir))) if logdir else []


def _verdict(findings: tuple[Diagnosis, ...]) -> Problem | None:
    """A worker's trouble keeps its own code, and so the exit status that `capture` would have."""
    first = next((finding for finding in findings if finding.severity == "error"), None)
    if first is None:
        return None
    return Problem(next((code for code in Code if code.value == first.code), Code.NO_VIEWER), first.message, first.fix)


def examine_mount(store: Store) -> Iterator[str | Diagnosis]:
    """Write, replace and remove one dotted file, and put the folder's own times back."""
    key = f".profsync-doctor-{random_id(8)}"
    try:
        with store.keeping_times():
            try:
                exclusive = store.claim(key, b"1") and not store.claim(key, b"2")
                store.put(key, [b"3"], replace=True)
            finally:
                with suppress(LogdirError):
                    store.delete(key)
    except LogdirError as error:
        message = error.message.replace(f"/{key}", "")
        # TensorBoard's own mount is often read-only, and needs no more.
        yield Diagnosis(
            error.code.value, message, error.fix, "error" if error.code is Code.LOGDIR_UNSAFE else "warning"
        )
    else:
        if exclusive:
            yield f"{store.location} can take whole files safely"
        else:
            message = f"{store.location} does not keep two writers from taking one name"
            yield Diagnosis(Code.LOGDIR_UNSAFE.value, message, "use storage that honours conditional writes")
