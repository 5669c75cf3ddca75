"""What the example workers share: clients that send requests to a model, and an HTTP port, by default on loopback.

GET  /monitoring/prometheus/metrics   the real latencies, in TF Serving's format
GET  /v1/models/demo                  a health probe
GET  /latencies                       each latency in ms since the last such call
POST /settings                        change any settings while it runs: {"slow_every": 50, "slow_ms": 200}
"""

import argparse
import collections
import dataclasses
import itertools
import json
import os
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import metrics_page

MODEL_NAME = os.environ.get("MODEL_NAME", "demo")  # As in TF Serving's image.


def setting(default, help):
    return dataclasses.field(default=default, metadata={"help": help})


@dataclasses.dataclass(frozen=True)
class Settings:
    """Each field is both a flag and a key of POST /settings."""

    clients: int = setting(2, "concurrent clients")
    rate: float = setting(50.0, "requests a second, from all clients together; 0 is as fast as they can")
    idle: bool = setting(False, "send no requests")
    slow_every: int = setting(0, "make one request in this many slow; 0 is none")
    slow_ms: float = setting(100.0, "the time that a slow request loses in the op feature_lookup")


class Traffic:
    """`load(settings)` returns a function that serves one request, given the seconds that it should lose."""

    def __init__(self, load, settings):
        self.metrics = metrics_page.MetricsPage(MODEL_NAME)
        self.latencies_ms = collections.deque(maxlen=100_000)
        self.settings = settings
        self._load = load
        self._changed = threading.Condition()
        self._threads = self._in_flight = 0
        self.apply(settings)

    def apply(self, settings):
        """Return once no request of the old settings is still running."""
        with self._changed:
            self.settings = dataclasses.replace(self.settings, idle=True)
            self._changed.wait_for(lambda: not self._in_flight)
            self._predict = self._load(settings)
            self._numbers = itertools.count(1)
            self.settings = settings
            self._changed.notify_all()
            # Clients never end: some TensorFlow releases lose the events of a thread that ends during a capture.
            while self._threads < settings.clients:
                threading.Thread(target=self._client, args=(self._threads,), daemon=True).start()
                self._threads += 1

    def _client(self, index):
        jitter = random.Random(index)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: not self.settings.idle and index < self.settings.clients)
                settings, number = self.settings, next(self._numbers)
                self._in_flight += 1
            slow = settings.slow_every and number % settings.slow_every == 0
            start = time.perf_counter()
            self._predict(settings.slow_ms / 1000 if slow else 0.0)
            seconds = time.perf_counter() - start
            self.metrics.record(seconds)
            self.latencies_ms.append(seconds * 1000)
            with self._changed:
                self._in_flight -= 1
                if self.settings.idle:
                    self._changed.notify_all()
            if settings.rate:
                time.sleep(max(0.0, settings.clients / settings.rate * jitter.uniform(0.5, 1.5) - seconds))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        start, traffic = time.perf_counter(), self.server.traffic
        if self.path == metrics_page.PATH:
            self._reply(200, traffic.metrics.render(), "text/plain")
        elif self.path == f"/v1/models/{MODEL_NAME}":
            traffic.metrics.record(time.perf_counter() - start, api="", entrypoint="REST")
            self._reply(200, json.dumps({"model_version_status": [{"state": "AVAILABLE"}]}))
        elif self.path == "/latencies":
            self._reply(200, json.dumps([traffic.latencies_ms.popleft() for _ in range(len(traffic.latencies_ms))]))
        else:
            self.send_error(404)

    def do_POST(self):
        traffic = self.server.traffic
        if self.path != "/settings":
            self.send_error(404)
            return
        try:
            changes = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))))
            settings = dataclasses.replace(traffic.settings, **changes)
        except (TypeError, ValueError) as error:
            self._reply(400, json.dumps({"error": str(error)}))
            return
        traffic.apply(settings)
        self._reply(200, json.dumps(dataclasses.asdict(settings)))

    def _reply(self, status, text, content_type="application/json"):
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


def serve(description, settings_class, start_profiler, load):
    """Parse the command line, start the profiler service and the traffic, and run until interrupted."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--port", type=int, default=8500, help="the profiler's gRPC port, on every interface")
    parser.add_argument("--http-port", type=int, default=8501, help="metrics and settings")
    parser.add_argument("--http-host", default="127.0.0.1", help="the address that --http-port is on")
    for field in dataclasses.fields(settings_class):
        kind = {"action": "store_true"} if field.type is bool else {"type": field.type, "default": field.default}
        parser.add_argument("--" + field.name.replace("_", "-"), **kind, **field.metadata)
    options = vars(parser.parse_args())
    port, http_host, http_port = options.pop("port"), options.pop("http_host"), options.pop("http_port")

    start_profiler(port)
    traffic = Traffic(load, settings_class(**options))
    with ThreadingHTTPServer((http_host, http_port), _Handler) as server:
        server.traffic = traffic
        print(f"profiler on port {port}, metrics at http://{http_host}:{http_port}{metrics_page.PATH}", flush=True)
        try:
            server.serve_forever(poll_interval=None)
        except KeyboardInterrupt:
            traffic.apply(dataclasses.replace(traffic.settings, idle=True))
