"""TensorBoard as a child process, on loopback."""

from __future__ import annotations

import importlib.util
import os
import platform
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from profsync.errors import Code, ProfsyncError, missing_extra

_USUAL_PORT = 6006
_START_SECONDS = 120


@dataclass(frozen=True)
class Viewer:
    url: str
    process: subprocess.Popen[bytes]
    log: IO[bytes]

    def check_alive(self) -> None:
        if self.process.poll() is not None:
            raise self.failure(f"ended with status {self.process.returncode}")

    def failure(self, what: str) -> ProfsyncError:
        self.log.seek(0)
        last = self.log.read().decode(errors="replace").strip().rpartition("\n")[2]
        fix = "reinstall it, in a clone of profsync: pip install --upgrade '.[viewer]'"
        return ProfsyncError(Code.VIEWER_FAILED, f"TensorBoard {what}: {last}", fix)


def require_installed() -> None:
    if sys.platform == "darwin" and platform.machine() == "x86_64":
        raise ProfsyncError(
            Code.UNSUPPORTED_PLATFORM,
            "profsync view cannot work on an Intel Mac, for which TensorBoard's profile plugin has no build",
            "use `profsync report --html`, or `profsync convert` and Perfetto. On Apple silicon, use an arm64 Python",
        )
    has = importlib.util.find_spec
    if not has("tensorboard") or not (has("tensorboard_plugin_profile") or has("xprof")):
        raise missing_extra("viewer", "profsync view")


@contextmanager
def running(logdir: Path, port: int | None) -> Iterator[Viewer]:
    port = _free_port(port)
    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={logdir}", "--host=127.0.0.1", f"--port={port}"]
    with (
        tempfile.TemporaryFile() as log,
        # It is killed, and so cannot remove what the tab was analysing.
        tempfile.TemporaryDirectory(prefix="profsync-view-", ignore_cleanup_errors=True) as scratch,
        subprocess.Popen(
            [*command, "--load_fast=false"],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | {"TMPDIR": scratch},
        ) as process,
    ):
        try:
            viewer = Viewer(f"http://127.0.0.1:{port}", process, log)
            _await_plugin(viewer)
            yield viewer
        finally:
            process.kill()  # It has nothing to save.


def _free_port(wanted: int | None) -> int:
    for port in (wanted,) if wanted else (_USUAL_PORT, 0):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)) as probe:
            return int(probe.getsockname()[1])
    raise ProfsyncError(Code.IO_ERROR, f"cannot listen on the port {wanted}", "choose another with --port")


def _await_plugin(viewer: Viewer) -> None:
    deadline = time.monotonic() + _START_SECONDS
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while time.monotonic() < deadline:
        viewer.check_alive()
        # This call also makes the plugin find the runs, without which a link to one would fail.
        with suppress(OSError), opener.open(f"{viewer.url}/data/plugin/profile/runs", timeout=30):
            return
        time.sleep(0.1)
    raise viewer.failure("did not start its profile plugin")
