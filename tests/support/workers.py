"""Real TensorFlow and JAX workers: the programs in examples/, each with a private disk as in a container."""

import functools
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support import environments
from tests.support.processes import Process, answers, free_port, http_client

SLOW_OP = "feature_lookup"
HEAVIER_OP = "dense_1"


@functools.cache
def _unshare():
    command = ["unshare", "--mount"] if os.geteuid() == 0 else ["unshare", "--map-root-user", "--mount"]
    probe = [*command, "mount", "--bind", environments.ROOT, environments.ROOT]
    works = shutil.which("unshare") and subprocess.run(probe, capture_output=True).returncode == 0
    return command if works else None


def with_mounts(command, mounts):
    """Wrap a command so that it alone sees each folder in `mounts`, {real: seen}, at its other path."""
    if not _unshare():
        environments.lacking("a private disk needs Linux and permission to run `unshare --mount`")
    for real, seen in reversed(mounts.items()):
        command = ["sh", "-c", 'mount --bind "$1" "$2" && shift 2 && exec "$@"', "sh", real, seen, *command]
    return [*_unshare(), *command]


@dataclass(frozen=True)
class Spool:
    """A folder on a worker's private disk.

    The worker sees it at `worker_path`. To everyone else that is another, empty folder, so `--spool worker_path`
    leaves a trace on the worker. A sidecar in the same pod sees it at `path`; `flags` says so to profsync.
    """

    path: Path
    worker_path: Path

    @property
    def flags(self):
        return "--spool", self.path, "--worker-spool", self.worker_path


class Worker(Process):
    """A worker of one of `environments.GENERATIONS`. It starts idle: call `serve` for traffic.

    `address` is for --host and `metrics_url` for --metrics-url.
    Any folder outside its private disk, such as `tmp_path`, is shared with it. What it writes to a relative path
    lands in `cwd`. `wrapper` is a command to run it under.
    """

    def __init__(self, generation="tf-newest", *, port=None, wrapper=()):
        self.generation = generation
        self.port, http_port = port or free_port(), free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.metrics_url = f"http://127.0.0.1:{http_port}/monitoring/prometheus/metrics"
        script = environments.ROOT / "examples" / ("jax_worker.py" if generation == "jax" else "worker.py")
        command = [environments.python(generation), script, "--port", self.port, "--http-port", http_port, "--idle"]
        command = [*wrapper, *command]

        self.http = http_client(f"http://127.0.0.1:{http_port}")
        self._folder = tempfile.TemporaryDirectory(prefix="profsync-worker-")
        self.cwd, self._mount = Path(self._folder.name, "disk"), Path(self._folder.name, "mount")
        self.cwd.mkdir()
        self._mount.mkdir()
        super().__init__(with_mounts(command, {self.cwd: self._mount}) if _unshare() else command, cwd=self.cwd)
        self._defaults = None

    def serve(self, **settings):
        """Run traffic with the example's defaults but for `settings`, which are its flags.

        Those are clients, rate, idle, slow_every and slow_ms, and for TensorFlow also model_version, layers, rows,
        batch_size and batch_timeout_ms. Call it again to start or stop a slowdown.
        """
        if self._defaults is None:
            self.wait_until(lambda: answers(self.http, "/latencies"))
            self._defaults = {**self._post_settings({}), "idle": False}
        self._post_settings({**self._defaults, **settings})
        return self

    def pause(self):
        """Stop the traffic, and return once the last request has ended."""
        return self.serve(idle=True)

    def latencies_ms(self):
        """The true latency of each request since the last call."""
        return self.http.get("/latencies").json()

    def wait_for_requests(self, count=10):
        """Return once this many more requests have ended."""
        self.latencies_ms()
        ended = []
        self.wait_until(lambda: ended.extend(self.latencies_ms()) or len(ended) >= count, f"{count} requests")

    def private_spool(self):
        """A new `Spool`."""
        with_mounts([], {})  # Skips where there are no private disks.
        path = Path(tempfile.mkdtemp(prefix="spool-", dir=self.cwd))
        (self._mount / path.name).mkdir()
        return Spool(path, self._mount / path.name)

    def _post_settings(self, settings):
        reply = self.http.post("/settings", json=settings)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def kill(self):
        status = super().kill()
        self.http.close()
        self._folder.cleanup()
        return status
