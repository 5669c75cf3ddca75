"""A Python server with the middleware, and traffic for it."""

import itertools
import signal
import sys
import sysconfig
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import TimeoutExpired

from profsync.trace.detect import open_trace
from profsync.trace.model import Activity
from tests.support import environments
from tests.support.processes import Process, free_port, http_client, listening

APP = environments.ROOT / "tests/asgi/app.py"
_ENVIRONMENTS = {"pytorch": "torch", "tensorflow": "tf-newest", "jax": "jax"}


class PythonServer(Process):
    """tests/asgi/app.py, or what `arguments` start on the `{port}` in them. `url` is the middleware's."""

    def __init__(self, framework="none", *, workers=1, listen=None, env=None, arguments=(APP, "{port}")):
        self.port = free_port()
        listen = listen or f"127.0.0.1:{free_port()}"
        self.url = f"http://{listen}"
        python = environments.python(_ENVIRONMENTS[framework]) if framework in _ENVIRONMENTS else sys.executable
        settings = {
            "FRAMEWORK": framework,
            "WORKERS": str(workers),
            "LISTEN": listen,
            "PROFILER_ADDRESS": listen,
            "PYTHONPATH": str(environments.ROOT / "src"),
            "TESTS_PACKAGES": sysconfig.get_path("purelib"),
        }
        command = [python, *(str(word).format(port=self.port) for word in arguments)]
        super().__init__(command, env=settings | (env or {}), cwd=environments.ROOT)
        self.wait_until(lambda: self.log.count("startup complete") >= workers and listening(self.port), timeout=240)

    def client(self, **options):
        return http_client(f"http://127.0.0.1:{self.port}", **options)

    @contextmanager
    def traffic(self, *calls, pause=0.01, **options):
        """A client for each call, such as "GET /a", or for each list of calls to make in turn.

        Yields a list that gains `(call, status, seconds)` for each reply. A call that gets none has the status None.
        """
        replies, done = [], threading.Event()

        def run(client, own):
            with client:
                for call in itertools.cycle(own):
                    start, status = time.monotonic(), None
                    with suppress(Exception):
                        status = client.request(*call.split(), **options).status_code
                    replies.append((call, status, time.monotonic() - start))
                    if done.wait(pause):
                        return

        lists = [[call] if isinstance(call, str) else call for call in calls]
        threads = [threading.Thread(target=run, args=(self.client(), own), daemon=True) for own in lists]
        for thread in threads:
            thread.start()
        try:
            yield replies
        finally:
            done.set()
            for thread in threads:
                thread.join()

    def end(self):
        """As by Ctrl-C, after which coverage saves its figures."""
        self.send(signal.SIGINT)
        with suppress(TimeoutExpired):
            self.wait(10)
        self.kill()


@dataclass(frozen=True)
class Span:
    """`start` is in nanoseconds since the epoch."""

    name: str
    line: str
    start: int
    ms: float
    args: dict


def spans(path):
    """Every span of a trace but its ops, in order of start."""
    found = []
    with open_trace(Path(path)) as trace:
        for batch in trace.batches():
            for row, name in enumerate(trace.names[index] for index in batch.name):
                if name.activity is Activity.ANNOTATION:
                    start = trace.origin_ns + int(batch.start[row]) // 1000
                    line, args = trace.tracks[batch.track[row]].name, batch.args.of(row, trace.keys)
                    found.append(Span(name.name, line, start, batch.duration[row] / 1e9, args))
    return sorted(found, key=lambda span: span.start)
