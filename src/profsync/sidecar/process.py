"""The sidecar as a process: it listens, runs until it is told to end, and drains."""

from __future__ import annotations

import logging
import tempfile
import threading
import time

from profsync.errors import ProfsyncError
from profsync.sidecar.config import Config
from profsync.sidecar.drain import Home
from profsync.sidecar.http.server import Api
from profsync.sidecar.service import Sidecar
from profsync.threads import in_background
from profsync.version import __version__

log = logging.getLogger(__name__)

_RELISTEN_SECONDS = 2.0
_LAST_POLL_SECONDS = 1.5


def serve(config: Config, ending: threading.Event) -> None:
    """Serve until `ending` is set, then drain. The API stays up while it drains."""
    if config.worker_tls and not config.in_kubernetes:
        config.worker_tls.read()  # In a pod, the Secret may come later.
    sidecar = Sidecar(config)
    api = Api(sidecar)
    # In a pod, an exit would unready the server beside it, so there the API is retried while shipping goes on.
    if not config.in_kubernetes:
        api.keep_listening()
    home = _move_in(sidecar)
    logdir = sidecar.logdir.location
    log.info("profsync %s ships %s to %s, for the worker %s", __version__, config.spool, logdir, config.worker)
    sidecar.start()
    while not ending.is_set():
        try:
            api.keep_listening()
        except ProfsyncError as error:
            sidecar.journal.error(error.problem, topic="listen")
        ending.wait(_RELISTEN_SECONDS)

    was_capturing = sidecar.jobs.running()
    sidecar.drain(config.grace)
    if was_capturing:
        time.sleep(_LAST_POLL_SECONDS)  # For its caller to learn the result.
    sidecar.stop()
    api.stop()
    if home:
        home.remove()
    log.info("stopped")


def _move_in(sidecar: Sidecar) -> Home | None:
    try:
        home = Home(sidecar.config.listen)
    except OSError as error:
        log.warning("no scratch folder of its own, so `profsync drain` will not work (%s); set TMPDIR", error)
        return None
    tempfile.tempdir = str(home.scratch)
    in_background("drain", lambda: home.answer_drains(sidecar.drain))
    return home
