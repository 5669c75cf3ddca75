"""The user's own kubectl: reading resources, running a script in a container, and forwarding a port."""

from __future__ import annotations

import json
import logging
import os
import re
import shlex
import shutil
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from typing import Any

from profsync.errors import CaptureError, Code
from profsync.names import printable
from profsync.threads import in_background
from profsync.units import format_time
from profsync.workers.address import Address

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 30.0
_LOGIN_SECONDS = 120.0  # The first call may have the user sign in.
# kubectl port-forward would outlive a profsync that is killed, so it is ended once profsync's end of stdin closes.
_WITH_LIFELINE = 'exec 3<&0; { read -r _ <&3; kill 0; } >/dev/null 2>&1 & exec "$@" 3<&-'


class Kubectl:
    """All but `get` run out of reach of Ctrl-C, so that the trace can still be copied and removed after it."""

    def __init__(self, context: str | None, namespace: str | None) -> None:
        program = shutil.which("kubectl")
        if program is None:
            fix = "install kubectl and put it on PATH, or give the worker's address to --host"
            raise CaptureError(Code.KUBECTL_FAILED, "reaching a pod needs kubectl, which is not on PATH", fix)
        self._program = program
        self.flags = [f"--{name}={value}" for name, value in (("context", context), ("namespace", namespace)) if value]

    def get(self, *args: str) -> Any:
        command, doing = self._command("get", *args, "--output=json"), f"get {' '.join(args)}"
        try:
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
                try:
                    printed, complaint = _attend(process, doing)
                finally:
                    process.kill()
            if process.returncode:
                raise _explain(doing, complaint)
            return json.loads(printed)
        except (OSError, ValueError) as error:
            raise _explain(doing, f"it gave no JSON: {error}".encode()) from error

    def run_script(
        self,
        pod: str,
        container: str,
        script: str,
        *args: object,
        timeout: float = _ANSWER_SECONDS,
        is_unwanted: Callable[[], bool] = bool,
    ) -> bytes:
        """Return what a POSIX shell script prints in the container."""
        words = ["exec", pod, f"--container={container}", "--", "sh", "-c", script, "sh", *map(str, args)]
        doing, deadline = f"exec in the container {container} of {pod}", time.monotonic() + timeout
        with _start(self._command(*words), stdin=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
            while time.monotonic() < deadline and not is_unwanted():
                with suppress(subprocess.TimeoutExpired):
                    printed, complaint = process.communicate(timeout=0.1)
                    if process.returncode:  # Some runtimes say on stdout that there is no shell.
                        raise _explain(doing, printed * printed.startswith(b"OCI runtime") + complaint)
                    return printed
            _kill(process)
        raise _late(doing, timeout)

    def stream_script(self, pod: str, container: str, script: str) -> Generator[str, None, None]:
        """Yield the lines that a script prints. Its input ends when this is closed, or when profsync is killed."""
        command = self._command("exec", pod, f"--container={container}", "--stdin", "--", "sh", "-c", script)
        with _start(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            assert process.stdin and process.stdout
            try:
                for line in process.stdout:
                    yield line.decode(errors="replace")
            finally:
                process.stdin.close()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(1)
                _kill(process)

    def forward(self, pod: str, port: int) -> Forward:
        """It starts at once, and only its `address` waits."""
        return Forward(self._command("port-forward", f"pod/{pod}", "--address=127.0.0.1"), pod, port)

    def secret_command(self, secret: str) -> str:
        """What the user would type to read a sidecar's token."""
        words = ["kubectl", "get", *self.flags, "secret", secret, "-o", "jsonpath={.data.token}"]
        return f"{shlex.join(words)} | base64 -d"

    def _command(self, verb: str, *args: str) -> list[str]:
        return [self._program, verb, *self.flags, *args]


class Forward:
    """One port of a pod, on this machine. kubectl gives up at the first refused connection, so each has its own."""

    def __init__(self, command: list[str], pod: str, port: int) -> None:
        self._command = command
        self.name = f"{pod}:{port}"
        self._doing = f"port-forward to {self.name}"
        self._port = port
        self._local_port = 0
        self._said: deque[bytes] = deque(maxlen=3)
        self._start()

    def address(self) -> Address:
        """Wait until it listens. If kubectl has ended since the last call, start it again at the same address."""
        if self._ended.is_set() and self._listened:
            self.close()
            self._start()
        if not self._settled.wait(_ANSWER_SECONDS):
            raise _late(self._doing, _ANSWER_SECONDS)
        if not self._listened:
            raise _explain(self._doing, b"".join(self._said))
        return Address("127.0.0.1", self._local_port)

    def was_refused(self) -> bool:
        """After a failed connection: does nothing listen on that port in the pod?"""
        self._ended.wait(0.5)
        return b"connection refused" in b"".join(self._said)

    def close(self) -> None:
        assert self._process.stdin
        if not self._process.stdin.closed:
            _kill(self._process)
            self._process.stdin.close()
            self._process.wait()

    def _start(self) -> None:
        self._settled, self._ended, self._listened = threading.Event(), threading.Event(), False
        command = ["/bin/sh", "-c", _WITH_LIFELINE, "sh", *self._command, f"{self._local_port or ''}:{self._port}"]
        self._process = _start(command, stdin=subprocess.PIPE, stderr=subprocess.STDOUT)
        in_background("forward", self._listen)

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                if match := re.match(rb"Forwarding from 127\.0\.0\.1:([0-9]+)", line):
                    self._local_port, self._listened = int(match[1]), True
                    self._settled.set()
                elif not line.startswith((b"Handling connection", b"Forwarding from")):
                    self._said.append(line)
        self._ended.set()
        self._settled.set()


class Forwards:
    """A pod's likely ports, forwarded ahead of need, as kubectl is slow to start. Whoever takes one must close it."""

    def __init__(self, kubectl: Kubectl, pod: str, likely: Iterable[int]) -> None:
        self._kubectl = kubectl
        self._pod = pod
        self._started = {port: kubectl.forward(pod, port) for port in set(likely)}

    def take(self, port: int) -> Forward:
        return self._started.pop(port, None) or self._kubectl.forward(self._pod, port)

    def close(self) -> None:
        for forward in self._started.values():
            forward.close()


def _attend(process: subprocess.Popen[bytes], doing: str) -> tuple[bytes, bytes]:
    """Return its output. While it waits, pass on its stderr, where a sign-in plugin prints the link to follow."""
    deadline, told = time.monotonic() + _LOGIN_SECONDS, 0
    while time.monotonic() < deadline:
        try:
            return process.communicate(timeout=1)
        except subprocess.TimeoutExpired as waiting:
            said = waiting.stderr or b""
            for line in said[told:].decode(errors="replace").splitlines():
                log.warning("kubectl: %s", printable(line))
            told = len(said)
    raise _late(doing, _LOGIN_SECONDS)


def _start(command: list[str], *, stdin: int, stderr: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(command, stdin=stdin, stdout=subprocess.PIPE, stderr=stderr, start_new_session=True)


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def cut_short() -> CaptureError:
    fix = "try again from a better connection to the cluster, or add the sidecar (docs/kubernetes/install.md)"
    return CaptureError(Code.KUBECTL_FAILED, "what kubectl exec printed was cut short or changed", fix)


def _late(doing: str, seconds: float) -> CaptureError:
    message = f"kubectl {doing} did not answer within {format_time(seconds)}"
    return CaptureError(Code.KUBECTL_FAILED, message, "check the connection to the cluster, and the pod's node")


def _explain(doing: str, complaint: bytes) -> CaptureError:
    """kubectl has one exit status for all its failures, so only its words tell them apart."""
    said = " ".join(complaint.decode(errors="replace").strip().splitlines()[-2:])[-400:] or "it gave no reason"
    if denied := re.search(r'cannot (\w+) resource "([^"]+)"', said):
        fix = f"ask for a Role that allows {denied[1]} on {denied[2]}: deploy/k8s/on-call has all that --pod needs"
        return CaptureError(Code.FORBIDDEN, f"kubectl may not {doing}: {said}", fix)
    if re.search(r"""executable file [`"'sh ]*not found|exec: "sh":""", said):
        fix = "use an image that has sh and coreutils, or add the sidecar (docs/kubernetes/install.md)"
        return CaptureError(Code.NO_SHELL, f"kubectl cannot {doing}, which has no shell", fix)
    fix = "check --context and --namespace, and that `kubectl get pods` works with them"
    return CaptureError(
        Code.UNREACHABLE if "(NotFound)" in said else Code.KUBECTL_FAILED, f"kubectl {doing}: {said}", fix
    )
