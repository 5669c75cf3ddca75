"""Real processes for tests: any program in the background, the profsync command, and the sidecar."""

import contextlib
import json
import os
import random
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

PROFSYNC = (str(Path(sys.executable).with_name("profsync")),)
_given_ports = set()


def free_port():
    """A loopback port that nothing listens on, and that this process has not handed out before."""
    while True:
        # Below the range of outgoing connections, one of which could take the port before its server binds it.
        port = random.SystemRandom().randrange(10_000, 32_768)
        if port not in _given_ports:
            _given_ports.add(port)
            with socket.socket() as probe, contextlib.suppress(OSError):
                probe.bind(("127.0.0.1", port))
                return port


def wait_until(condition, what="the condition", timeout=60, interval=0.05):
    """Call `condition` until it returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(interval)
    return value


def listening(port, host="127.0.0.1"):
    with contextlib.suppress(OSError), socket.create_connection((host, port), timeout=1):
        return True
    return False


def http_client(url, **options):
    """An httpx client for a server on loopback, which no proxy setting can divert."""
    import httpx

    return httpx.Client(**{"base_url": url, "trust_env": False, "timeout": 120, **options})


def answers(client, path):
    """Whether GET `path` gives 200 yet."""
    import httpx

    with contextlib.suppress(httpx.TransportError):
        return client.get(path).status_code == 200
    return False


UNMEASURED = {"COVERAGE_PROCESS_CONFIG": ""}  # For `env`: coverage slows a program's start, and imports sqlite3.


class Process:
    """A program in its own process group. `log` is its stdout and stderr so far. Leaving a `with` kills it."""

    def __init__(self, command, *, env=None, cwd=None):
        self.command = [str(part) for part in command]
        descriptor, self._log_path = tempfile.mkstemp(prefix="profsync-test-", suffix=".log")
        self._last_log = None
        with open(descriptor, "wb") as output:
            self.popen = subprocess.Popen(
                self.command,
                env={**os.environ, **(env or {})},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.pid = self.popen.pid

    @property
    def log(self):
        return Path(self._log_path).read_text(errors="replace") if self._last_log is None else self._last_log

    @property
    def running(self):
        return self.popen.poll() is None

    def wait_until(self, condition, what="it to be ready", timeout=120):
        """Like `wait_until`, but fails with the log, and at once if the process ends."""

        def check():
            was_running = self.running
            value = condition()
            if not value and not was_running:
                raise ChildProcessError(f"it exited with {self.popen.returncode} while waiting for {what}")
            return value

        try:
            return wait_until(check, what, timeout)
        except (TimeoutError, ChildProcessError) as error:
            self.kill()
            raise AssertionError(f"{shlex.join(self.command)}: {error}\n{self.log[-6000:]}") from None

    def wait_for_log(self, text, timeout=120):
        self.wait_until(lambda: text in self.log, f"{text!r} in its log", timeout)

    def send(self, signal_number):
        self.popen.send_signal(signal_number)

    def wait(self, timeout=120):
        return self.popen.wait(timeout)

    def stop(self, timeout=30):
        """SIGTERM, then SIGKILL after `timeout` seconds. Returns the exit status."""
        self.send(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(timeout)
        return self.kill()

    def kill(self):
        """SIGKILL it and its children. Returns the exit status."""
        if self._last_log is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            self.wait()
            self._last_log = self.log
            os.unlink(self._log_path)
        return self.popen.returncode

    def end(self):
        """Kill it. While coverage is measured, profsync first gets a moment to exit, which saves its figures."""
        if "COVERAGE_PROCESS_CONFIG" in os.environ and PROFSYNC[0] in self.command:
            self.stop(timeout=3)
        self.kill()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.end()


@dataclass(frozen=True)
class Finished:
    command: list
    returncode: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    def __repr__(self):
        return f"{shlex.join(self.command)} exited with {self.returncode}\n{self.stdout}{self.stderr}"


def run(command, *, status=0, env=None, cwd=None, input="", timeout=240):
    """Run a program to its end, and assert its exit status unless `status` is None. `env` adds variables."""
    command = [str(part) for part in command]
    env = {**os.environ, **(env or {})}
    done = subprocess.run(
        command, env=env, cwd=cwd, input=input, timeout=timeout, capture_output=True, text=True, errors="replace"
    )
    finished = Finished(command, done.returncode, done.stdout, done.stderr)
    assert status is None or finished.returncode == status, repr(finished)
    return finished


def run_profsync(*args, **options):
    """Run the real command, as `run` does: `run_profsync("ls", logdir, "--json").json`, or `status=5`."""
    finished = run([*PROFSYNC, *args], **options)
    assert "Traceback (most recent call last)" not in finished.stderr, repr(finished)
    return finished


class Sidecar(Process):
    """`profsync serve`, ready to answer. `http` is a client for its `url`, and `args` are further flags.

    Its TMPDIR is `scratch`, so `run_profsync("drain", env={"TMPDIR": sidecar.scratch})` reaches this sidecar.
    """

    def __init__(self, spool, logdir, *args, host=None, listen=None, env=None, cwd=None, profsync=PROFSYNC):
        self.spool, self.logdir = spool, logdir
        listen = listen or f"127.0.0.1:{free_port()}"
        self.port = int(listen.rpartition(":")[2])
        scheme = "https" if "--tls-cert" in args else "http"
        self.url = f"{scheme}://{listen.replace('0.0.0.0', '127.0.0.1')}"
        self.http = http_client(self.url, verify=False)
        # Not under pytest's folders, whose paths are too long for a unix socket.
        self._scratch = tempfile.TemporaryDirectory(prefix="profsync-test-")
        no_page = f"http://127.0.0.1:{free_port()}/"  # In place of the default port, which is not the test's own.
        env = {"TMPDIR": self._scratch.name, "PROFSYNC_METRICS_URL": no_page, **(env or {})}
        self.scratch = env["TMPDIR"]
        host = host or f"127.0.0.1:{free_port()}"
        flags = ["--spool", spool, "--logdir", logdir, "--host", host, "--listen", listen]
        super().__init__([*profsync, "serve", *flags, *args], env=env, cwd=cwd)
        self.wait_until(lambda: answers(self.http, "/healthz"))

    def kill(self):
        status = super().kill()
        self.http.close()
        self._scratch.cleanup()
        return status
