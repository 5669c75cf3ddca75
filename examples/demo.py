"""A real TensorFlow worker under traffic, the sidecar and TensorBoard, all on this machine. Run it with `make demo`.

It takes one capture by hand. Then it makes a few requests slow, lets the sidecar's latency trigger catch one, and
prints the report that names the cause.
"""

import argparse
import contextlib
import gzip
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import metrics_page

from profsync.logdir.layout import trace_link

ROOT = Path(__file__).resolve().parents[1]
TENSORFLOW = ROOT / ".envs" / "tf-newest" / "bin"
PROFSYNC = Path(sys.executable).with_name("profsync")
TRIGGER = "p99>50ms"
SLOWDOWN = {"slow_every": 25, "slow_ms": 120}
HOST = "demo"

# The user's own settings could point the demo at a real logdir.
ENV = {name: value for name, value in os.environ.items() if not name.startswith("PROFSYNC_")}
ENV.update(NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true")
http = httpx.Client(trust_env=False, timeout=60)


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def answers(url):
    with contextlib.suppress(httpx.TransportError):
        return http.get(url).is_success
    return False


def step(text):
    print(f"\n== {text}", flush=True)


def profsync(*args):
    print("$ profsync", shlex.join(map(str, args)), flush=True)
    if status := subprocess.run([PROFSYNC, *args], env=ENV).returncode:
        sys.exit(status)


class Servers(contextlib.ExitStack):
    """Background programs, each logging to FOLDER/NAME.log, and ended on the way out."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self._started = {}

    def start(self, name, *command):
        with open(self._folder / f"{name}.log", "wb") as log:
            server = subprocess.Popen([*map(str, command)], env=ENV, stdout=log, stderr=log, start_new_session=True)
        self._started[name] = server
        self.callback(self._end, server)

    @staticmethod
    def _end(server):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()

    def wait_until(self, condition, what, timeout=180):
        deadline = time.monotonic() + timeout
        while not (value := condition()):
            for name, server in self._started.items():
                if server.poll() is not None:
                    sys.exit(f"the {name} exited with {server.returncode}: see {self._folder / name}.log")
            if time.monotonic() > deadline:
                sys.exit(f"waited {timeout} s for {what}: see the logs in {self._folder}")
            time.sleep(0.2)
        return value


def requests_shown(plugin, run):
    """How many requests TensorBoard's trace viewer is given for this run."""
    http.get(f"{plugin}/runs")  # This is what makes it look for new runs.
    body = http.get(f"{plugin}/data?run={run}&tag=trace_viewer@&host={HOST}&resolution=0").raise_for_status().content
    return (gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body).count(b'"SessionRun"')


def demo(servers, folder, check):
    logdir, runs = folder / "logs", folder / "logs" / "plugins" / "profile"
    grpc_port, worker_port, sidecar_port, viewer_port = free_ports(4)
    worker, sidecar, viewer = (f"http://127.0.0.1:{port}" for port in (worker_port, sidecar_port, viewer_port))
    plugin = f"{viewer}/data/plugin/profile"

    step("Starting a TensorFlow worker at 100 requests a second, its sidecar, and TensorBoard")
    traffic = ["--port", grpc_port, "--http-port", worker_port, "--clients", 4, "--rate", 100]
    servers.start("worker", TENSORFLOW / "python", ROOT / "examples" / "worker.py", *traffic)
    servers.start(
        "viewer", TENSORFLOW / "tensorboard", f"--logdir={logdir}", "--host=127.0.0.1", f"--port={viewer_port}"
    )
    # Start-up is a slowdown too, so the trigger is armed only after it.
    servers.wait_until(lambda: answers(worker + metrics_page.PATH) and answers(viewer), "the worker and TensorBoard")
    flags = [f"--spool={folder / 'spool'}", f"--logdir={logdir}", f"--host=127.0.0.1:{grpc_port}", f"--pod={HOST}"]
    flags += [f"--listen=127.0.0.1:{sidecar_port}", f"--tensorboard-url={viewer}", f"--trigger={TRIGGER}"]
    flags += [f"--metrics-url={worker}{metrics_page.PATH}", "--trigger-window=3s"]
    servers.start("sidecar", PROFSYNC, "serve", *flags)
    servers.wait_until(lambda: answers(f"{sidecar}/healthz"), "the sidecar")

    step("Capturing two seconds of healthy traffic")
    profsync("capture", "--sidecar", sidecar, "--duration", "2s", "--name", "healthy")

    step(f"Making one request in {SLOWDOWN['slow_every']} slow, and waiting for the trigger {TRIGGER} to catch one")
    http.post(f"{worker}/settings", json=SLOWDOWN).raise_for_status()
    caught = servers.wait_until(lambda: {*runs.glob("*/*.xplane.pb")} - {*runs.glob("healthy/*")}, "the trigger")
    caught = caught.pop().parent
    profsync("report", caught)

    step("The trace viewer")
    for title, run in (("healthy", "healthy"), ("slow", caught.name)):
        if not (count := requests_shown(plugin, run)):
            sys.exit(f"TensorBoard shows no requests in the run {run}")
        print(f"{title}, {count} requests: {trace_link(viewer, run, HOST)}")
    if not check:
        print(f"The sidecar's page: {sidecar}/\n\nPress Ctrl-C to stop.", flush=True)
        servers.wait_until(lambda: False, "Ctrl-C", timeout=float("inf"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="exit once TensorBoard is seen to serve both traces")
    options = parser.parse_args()
    folder = Path(os.path.relpath(ROOT / "build" / "demo"))
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "logs").mkdir(parents=True)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        with Servers(folder) as servers:
            demo(servers, folder, options.check)
    except KeyboardInterrupt:
        sys.exit(130 if options.check else 0)


if __name__ == "__main__":
    main()
