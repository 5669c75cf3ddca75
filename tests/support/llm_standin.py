"""A stand-in for vLLM or SGLang, for faults and for costs that the real ones cannot give on a CPU."""

import collections
import gzip
import json
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit


class StandInLlm:
    """It has the routes, the files and the faults of `release`: "0.28", "0.36" or "sglang". Attributes vary it.

    `freezes` has the steps of each window that it wrote, and it `has_died` of a second stop or of `die`.
    """

    step_seconds = 0.01
    freeze_per_step = 0.002
    events_per_step = ranks = 1
    seconds_after_writing = failing_pages = 0
    may_write = None  # An event for which a stop waits.
    key = None
    has_profiler = has_metrics = writes_files = is_busy = True
    tokens_are_late = is_frozen = False
    is_balanced = False  # Each page is then another server's.
    error_page = None  # The status with which a proxy answers in its place.

    def __init__(self, release, folder, **attributes):
        self.release, self.folder, self.is_sglang = release, Path(folder), release == "sglang"
        vars(self).update(attributes)
        self.born, self.steps, self.has_died = time.time(), 0, False
        self.replies = collections.Counter()  # By path and status.
        self.freezes, self.pages_while_tracing, self.body = [], [], None
        self._window = None  # When it began, and at which step.
        self._is_claimed = False
        self._engine = threading.Lock()
        self._connections = []
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"llm": self}))
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()
        threading.Thread(target=self._make_steps, daemon=True).start()

    @property
    def is_tracing(self):
        return self._window is not None or self._is_claimed

    def calls(self, path):
        return sum(count for (called, status), count in self.replies.items() if called == path and status != 405)

    def die(self):
        self.has_died = True
        self._http.shutdown()
        self._http.server_close()
        for connection in self._connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.die()

    def answer(self, method, url, authorization, body):
        path = urlsplit(url).path
        if path in ("/start_profile", "/stop_profile"):
            if not self.has_profiler:
                return (403 if self.is_sglang else 404), {"detail": "no"}
            if self.key and authorization != f"Bearer {self.key}":
                return 401, {"error": "Unauthorized"}
            if method != "POST":
                return 405, {"detail": "Method Not Allowed"}
            with self._engine:
                status = self._start(body) if path == "/start_profile" else self._stop()
            return status, ""
        if path.startswith("/metrics") and self.failing_pages:
            self.failing_pages -= 1
            return 503, ""
        if path.startswith("/metrics") and self.has_metrics:
            self.pages_while_tracing += [url] * self.is_tracing
            return 200, self._page()
        if path == "/v1/models":
            return 200, {"data": [{"owned_by": "sglang" if self.is_sglang else "vllm"}]}
        if path == "/version" and not self.is_sglang:
            return 200, {"version": f"{self.release}.0"}
        return 404, {"detail": "Not Found"}

    def _start(self, body):
        if self.is_tracing:
            return {"0.28": 200, "0.36": 409, "sglang": 500}[self.release]
        self.body = {} if self.release == "0.28" else body or {}
        self._window, self._is_claimed = (time.time(), self.steps), not self.is_sglang
        return 200

    def _stop(self):
        if not self.is_tracing and self.release == "0.28" and self.freezes:
            threading.Thread(target=self.die).start()
        status = 500 if self.is_sglang and not self._window else 200
        if self._window:
            self._write()
        if self._is_claimed and self.writes_files:
            events = [{"ph": "X", "cat": "Trace", "name": "Record Window End", "pid": 2, "tid": 2, "ts": 0, "dur": 1}]
            name = f"{self.body.get('profile_prefix', '')}host_1.async_llm.{time.time_ns()}.pt.trace.json.gz"
            _save(self.folder / name, {"traceEvents": events})
        self._is_claimed = False
        return status

    def _make_steps(self):
        while not self.has_died:
            time.sleep(self.step_seconds)
            with self._engine:
                self.steps += self.is_busy
                limit = self._window and self.body.get("num_steps" if self.is_sglang else "max_iterations")
                if limit and self.steps - self._window[1] >= limit:
                    self._write()

    def _write(self):
        began, first = self._window
        if self.is_busy and self.steps == first:  # A real stop waits for the step in progress.
            time.sleep(self.step_seconds)
            self.steps += 1
        steps, micros = self.steps - first, (time.time() - began) * 1e6
        name = "step[DECODE bs=4]" if self.is_sglang else "execute_context_0(0)_generation_4(4)"
        events = [{"ph": "X", "cat": "Trace", "name": "PyTorch Profiler (0)", "pid": "Spans", "ts": 0, "dur": micros}]
        for step in range(steps):
            place = {"pid": 1, "tid": 1, "ts": step * micros / steps, "dur": micros / steps / 2}
            events += [{"ph": "X", "cat": "user_annotation", "name": name, **place}]
            events += [{"ph": "X", "cat": "cpu_op", "name": "aten::mm", **place}] * self.events_per_step
        self.is_frozen = True
        time.sleep(steps * self.freeze_per_step)
        if self.may_write:
            self.may_write.wait()
        prefix = self.body.get("profile_prefix", "1")
        for rank in range(self.ranks * self.writes_files):
            if self.is_sglang:
                path = Path(self.body.get("output_dir", self.folder), f"{prefix}-{began}-TP-{rank}.trace.json.gz")
            else:
                path = self.folder / f"{prefix}_dp0_pp0_tp{rank}_rank{rank}.{time.time_ns()}.pt.trace.json.gz"
            _save(path, {"distributedInfo": {"rank": rank, "world_size": self.ranks}, "traceEvents": events})
        time.sleep(self.seconds_after_writing)
        self.freezes.append(steps)
        self._window, self.is_frozen = None, False

    def _page(self):
        running = 4 * self.is_busy
        calls = [(path, status, count) for (path, status), count in list(self.replies.items())]
        if self.is_sglang:
            lines = [f'sglang:num_running_reqs{{model_name="m"}} {running}']
            lines += [f'sglang:cuda_graph_passes_total{{mode="decode_none"}} {self.steps}']
            lines += [f'sglang:realtime_tokens_total{{mode="decode"}} {4 * self.steps}']
            lines += [f'sglang:http_responses_total{{endpoint="{p}",status_code="{s}"}} {n}' for p, s, n in calls]
        else:
            self.born += self.is_balanced
            lines = [f"process_start_time_seconds {self.born}", f'vllm:num_requests_running{{engine="0"}} {running}']
            lines += ['vllm:num_requests_waiting{engine="0"} 6']
            lines += [f'vllm:iteration_tokens_total_count{{engine="0"}} {self.steps}']
            lines += [f'vllm:generation_tokens_total{{engine="0"}} {4 * self.steps}']
            for bound, count in (("0.5", 0 if self.tokens_are_late else self.steps), ("+Inf", self.steps)):
                lines += [f'vllm:inter_token_latency_seconds_bucket{{le="{bound}",model_name="m"}} {count}']
            lines += [f'http_requests_total{{handler="{p}",status="{s}"}} {n}' for p, s, n in calls]
        return "\n".join(lines) + "\n"


def _save(path, trace):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(json.dumps(trace).encode()))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.llm._connections.append(self.connection)

    def handle(self):
        with suppress(OSError):
            super().handle()

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.llm.error_page:
            status, content, kind = self.llm.error_page, "<html><h1>Bad Gateway</h1></html>", "text/html"
        else:
            status, content = self.llm.answer(
                self.command, self.path, self.headers["Authorization"], json.loads(body or "{}")
            )
            self.llm.replies[urlsplit(self.path).path, status] += 1
            content, kind = (
                (content, "text/plain") if isinstance(content, str) else (json.dumps(content), "application/json")
            )
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content.encode())

    do_POST = do_PUT = do_GET

    def log_message(self, *args):
        pass
