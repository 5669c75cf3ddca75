"""Stand-ins for faults and scale that real workers and real storage cannot give."""

import contextlib
import http.server
import itertools
import socket
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import grpc

from profsync.messages import declare
from tests.support.processes import http_client
from tests.support.traces import xplane_bytes

_MESSAGES = declare(
    "tests.profiler",
    {
        "Options": {2: "uint32 host", 3: "uint32 device", 4: "uint32 python", 8: "uint64 start_ns", 9: "uint64 ms"},
        "Request": {4: "Options opts", 5: "string root", 6: "string run", 7: "string host", 9: "bool emit_xspace"},
        "Reply": {3: "bytes encoded_trace", 7: "bool empty_trace", 8: "bytes xspace"},
    },
)
Reply = _MESSAGES["Reply"]


class StandInWorker:
    """Speaks the profiler's protocol as today's TensorFlow does. `answer(request, context)` can replace its reply.

    One that `rejects` does so past its threads, as TF Serving does. `Clients` can keep it busy.
    """

    def __init__(
        self, answer=None, *, credentials=None, has_profiler=True, host="127.0.0.1", port=0, threads=4, rejects=False
    ):
        self.requests, self.starts, self.answer = [], [], answer
        self.trace = xplane_bytes(5)
        self._stop = threading.Event()
        self._server = grpc.server(ThreadPoolExecutor(threads), maximum_concurrent_rpcs=threads if rejects else None)
        methods = {
            "Profile": grpc.unary_unary_rpc_method_handler(
                self._profile, _MESSAGES["Request"].FromString, Reply.SerializeToString
            ),
            "Terminate": grpc.unary_unary_rpc_method_handler(lambda request, context: self._stop.set() or b""),
            "Monitor": grpc.unary_unary_rpc_method_handler(lambda request, context: b""),
            "Predict": grpc.unary_unary_rpc_method_handler(lambda request, context: time.sleep(float(request)) or b""),
        }
        if has_profiler:
            self._server.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler("tensorflow.ProfilerService", methods)]
            )
        place = f"{host}:{port}"
        self.port = (
            self._server.add_secure_port(place, credentials) if credentials else self._server.add_insecure_port(place)
        )
        self.address = f"{host}:{self.port}"
        self._server.start()

    def _profile(self, request, context):
        self._stop = stop = threading.Event()
        context.add_callback(stop.set)
        self.requests.append(request)
        stop.wait(max(request.opts.start_ns / 1e9 - time.time(), 0))
        self.starts.append(time.time())
        stop.wait(request.opts.ms / 1000)
        if self.answer:
            return self.answer(request, context)
        if request.emit_xspace:
            return Reply(xspace=self.trace)
        if context.is_active():
            write_trace(request, self.trace)
        return Reply()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._server.stop(0).wait()


class Clients:
    """Each keeps one call of `seconds` open on a stand-in worker, and rests for as long after it is rejected."""

    def __init__(self, address, count, seconds=0.02):
        self.served = self.rejected = 0
        self._ended = threading.Event()
        self._channel = grpc.insecure_channel(address)
        self._threads = [threading.Thread(target=self._call, args=(seconds,), daemon=True) for _ in range(count)]
        for thread in self._threads:
            thread.start()

    def _call(self, seconds):
        while not self._ended.is_set():
            try:
                self._channel.unary_unary("/tensorflow.ProfilerService/Predict")(str(seconds).encode())
                self.served += 1
            except (grpc.RpcError, ValueError):
                self.rejected += 1
                self._ended.wait(min(seconds, 0.02))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._ended.set()
        self._channel.close()
        for thread in self._threads:
            thread.join()


def out_of_threads(request, context):
    context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "Server Threadpool Exhausted")


def write_trace(request, data, suffix=".xplane.pb"):
    folder = Path(request.root, request.run)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{request.host}{suffix}").write_bytes(data)


def never_answer(request, context):
    ended = threading.Event()
    context.add_callback(ended.set)
    ended.wait(120)
    return Reply()


class StandInPage(http.server.ThreadingHTTPServer):
    """A metrics page. `answer(reading)`, counted from 1, gives its text, a status to fail with, or None to hang."""

    def __init__(self, answer, host="127.0.0.1", port=0):
        super().__init__((host, port), _PageHandler)
        self.answer, self.readings, self.closed = answer, 0, threading.Event()
        self.url = f"http://{host}:{self.server_port}/"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *error):
        self.closed.set()
        self.shutdown()
        self.server_close()


class _PageHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.readings += 1
        answer = self.server.answer(self.server.readings)
        if answer is None:
            self.server.closed.wait()
        elif isinstance(answer, int):
            self.send_error(answer)
        else:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(answer.encode())

    def log_message(self, *args):
        pass


class FaultyProxy(socketserver.ThreadingTCPServer):
    """Stands before an HTTP server. `fault` is None, a status to answer with, or "hang". `seen` has request lines."""

    daemon_threads = True

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), None)
        self.fault, self.seen, self.connections = None, [], 0
        self._upstream = urlsplit(upstream)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def finish_request(self, client, address):
        self.connections += 1
        with (
            contextlib.suppress(OSError),
            socket.create_connection((self._upstream.hostname, self._upstream.port)) as server,
        ):
            threading.Thread(target=self._pipe_back, args=(server, client), daemon=True).start()
            while data := client.recv(1 << 20):
                if b" HTTP/1.1\r\n" in data[:2048]:
                    self.seen.append(data.partition(b" HTTP/1.1")[0].decode(errors="replace"))
                while self.fault == "hang":
                    time.sleep(0.05)
                if self.fault:
                    client.sendall(b"HTTP/1.1 %d Fault\r\nContent-Length: 0\r\nConnection: close\r\n\r\n" % self.fault)
                    return
                server.sendall(data)

    @staticmethod
    def _pipe_back(server, client):
        with contextlib.suppress(OSError):
            while data := server.recv(1 << 20):
                client.sendall(data)
            client.shutdown(socket.SHUT_WR)

    def __exit__(self, *error):
        self.fault = None
        self.shutdown()
        self.server_close()


class Balancer(http.server.ThreadingHTTPServer):
    """Takes HTTP servers in turn, for each "request" or each "connection". It fails the fourth request."""

    def __init__(self, urls, balances):
        super().__init__(("127.0.0.1", 0), _BalancingHandler)
        self.turns, self.balances, self.statuses = itertools.cycle(urls), balances, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _BalancingHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    upstream = None

    def relay(self):
        if self.upstream is None or self.server.balances == "request":
            self.upstream = next(self.server.turns)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if len(self.server.statuses) == 3:
            self.server.statuses.append(502)
            self.send_error(502)
            return
        with http_client(self.upstream, verify=False) as client:
            answer = client.request(self.command, self.path, content=body, headers={"Content-Type": "application/json"})
        self.server.statuses.append(answer.status_code)
        self.send_response(answer.status_code)
        self.send_header("Content-Length", str(len(answer.content)))
        self.end_headers()
        self.wfile.write(answer.content)

    do_GET = do_POST = do_DELETE = relay

    def log_message(self, *args):
        pass
