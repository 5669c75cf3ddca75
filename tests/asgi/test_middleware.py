"""The middleware in this process, called as a server calls it."""

import asyncio
import json
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
from fastapi import APIRouter, BackgroundTasks, FastAPI

import profsync.asgi
from profsync.asgi import Middleware, frames, profilers, requests
from tests.support.asgi import spans
from tests.support.processes import free_port, http_client, listening, run, wait_until

WINDOW = "/profsync/workers/0/window"


async def hello(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b"hello"})


def call(app, method="GET", path="/", **options):
    async def send():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as client:
            return await client.request(method, path, **options)

    return asyncio.run(send())


class Listening:
    def __init__(self, app=hello, host="127.0.0.1", **options):
        self.port = free_port()
        self.app = Middleware(app, f"{host}:{self.port}", **{"framework": "none", **options})
        self.http = http_client(f"http://127.0.0.1:{self.port}")
        call(self.app)

    @property
    def is_recording(self):
        return self.app._listener.recorder.follower is not None

    @contextmanager
    def window(self, folder):
        """Yields a list that has the trace's spans once the window has ended."""
        found = []
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(self.http.post, WINDOW, params={"seconds": 60, "id": "a"})
            wait_until(lambda: self.is_recording, interval=0.005)
            try:
                yield found
            finally:
                self.http.post("/profsync/workers/0/stop?id=a")
        if content := reply.result().raise_for_status().content:
            (folder / "trace.json.gz").write_bytes(content)
            found += spans(folder / "trace.json.gz")


def requests_in(found):
    return [span for span in found if "_p" in span.args]


def test_importing_it_loads_nothing_else_and_using_it_needs_no_package():
    program = f"""
import asyncio, sys
sys.path.insert(0, {os.path.dirname(profsync.__path__[0])!r})
import profsync
profsync.asgi.Middleware
print(*sorted(name for name in sys.modules if "profsync" in name))
async def app(*args): pass
asyncio.run(profsync.asgi.Middleware(app, "127.0.0.1:{free_port()}")({{"type": "lifespan"}}, None, None))
print("profsync.asgi.window" in sys.modules)
"""
    finished = run([sys.executable, "-I", "-S", "-c", program])
    assert (finished.stdout, finished.stderr) == ("profsync profsync.asgi\nTrue\n", "")


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"listen": "8520"}, "is not an address and a port"),
        ({"listen": 8520}, "is not an address and a port"),
        ({"listen": "127.0.0.1:99999"}, "is not an address and a port"),
        ({"listen": f"127.0.0.1:{free_port()}", "framework": "torch"}, "is none of jax, tensorflow, pytorch, none"),
    ],
)
def test_a_bad_setting_is_logged_once_and_the_app_serves(options, told, caplog):
    app = Middleware(hello, **options)
    assert [call(app).text for _ in range(2)] == ["hello"] * 2
    assert caplog.text.count(told) == 1


def test_a_taken_port_is_logged_and_is_taken_when_it_comes_free(caplog, monkeypatch):
    monkeypatch.setattr(profsync.asgi, "_CHECK_EVERY_S", 0)
    port = free_port()
    app = Middleware(hello, f"127.0.0.1:{port}")
    with socket.create_server(("127.0.0.1", port)):
        assert [call(app).text for _ in range(2)] == ["hello"] * 2
    assert caplog.text.count("Address already in use") == 1
    assert not listening(port)
    call(app)
    assert http_client(f"http://127.0.0.1:{port}").get("/profsync").json()["workers"][0]["pid"] == os.getpid()


def test_beyond_loopback_it_refuses_everyone_until_it_has_a_token(caplog):
    reply = Listening(host="0.0.0.0").http.get("/profsync")
    assert reply.status_code == 401
    assert "PROFSYNC_API_KEY" in reply.text
    assert "needs a token" in caplog.text


def test_a_token_is_needed_for_every_route(monkeypatch):
    monkeypatch.setenv("PROFSYNC_API_KEY", "sécret\n")
    http = Listening().http
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        assert http.get("/profsync", headers=headers).status_code == 401
        assert http.post(WINDOW, params={"seconds": 1}, headers=headers).status_code == 401
    assert http.get("/profsync", headers={"Authorization": "Bearer sécret".encode()}).status_code == 200


def test_bad_calls_are_refused_with_a_reason():
    server = Listening()
    assert server.http.post(WINDOW, params={"seconds": 1}, headers={"Origin": "http://page"}).status_code == 403
    assert server.http.get("/").status_code == 404
    assert server.http.post("/profsync/workers/7/window?seconds=1").status_code == 410
    for query in ("", "seconds=soon", "seconds=nan", "seconds=1e9", "seconds=1&max_pause=0", "seconds=1&pace=0"):
        assert server.http.post(f"{WINDOW}?{query}").status_code == 400
    with socket.create_connection(("127.0.0.1", server.port)) as raw:
        raw.sendall(b"PRI * HTTP/2.0\r\n")
        assert raw.recv(100).startswith(b"HTTP/1.1 400")


def test_one_window_at_a_time_and_only_its_owner_stops_it(tmp_path):
    server = Listening()
    with server.window(tmp_path):
        server.http.post("/profsync/workers/0/stop?id=another")
        assert server.http.post(WINDOW, params={"seconds": 1}).status_code == 409
        assert server.is_recording


def test_a_window_ends_when_its_client_goes():
    server = Listening()
    with socket.create_connection(("127.0.0.1", server.port)) as raw:
        raw.sendall(f"POST {WINDOW}?seconds=600 HTTP/1.1\r\n\r\n".encode())
        wait_until(lambda: server.is_recording)
    wait_until(lambda: not server.is_recording)
    reply = server.http.post(WINDOW, params={"seconds": 0.01})
    assert json.loads(reply.headers["Profsync-Window"])["empty"]


@pytest.mark.parametrize("kind", ["lifespan", "websocket"])
def test_other_protocols_pass_through_untouched_while_it_records(kind, tmp_path):
    given, seen = ({"type": kind}, object(), object()), []

    async def app(*args):
        seen[:] = args
        await hello(*args)

    server = Listening(app)
    with server.window(tmp_path):
        asyncio.run(server.app(*given))
    assert all(mine is theirs for mine, theirs in zip(given, seen, strict=True))


def test_routes_go_by_their_templates_and_nothing_private_is_kept(tmp_path):
    app, mounted, router = FastAPI(), FastAPI(), APIRouter()

    @router.post("/users/{user}/files/{rest:path}", status_code=201)
    async def upload(user: str, rest: str):
        return "private reply"

    app.include_router(router, prefix="/v1")
    app.include_router(router, prefix="/v2/{team}")
    mounted.include_router(router)
    app.mount("/tenants/{tenant}", mounted)
    server = Listening(app)
    with server.window(tmp_path) as found:
        for prefix in ("/v1", "/v2/private-team", "/tenants/private-tenant", "/private-nowhere"):
            path = f"{prefix}/users/private-user/files/private/file?q=private"
            call(server.app, "POST", path, content=b"private body", headers={"Cookie": "private"})

    tail = "/users/{user}/files/{rest}"
    assert [(span.name, span.args["status"]) for span in requests_in(found)] == [
        (f"POST /v1{tail}", 201),
        (f"POST /v2/{{team}}{tail}", 201),
        (f"POST /tenants/{{tenant}}{tail}", 201),
        ("POST", 404),
    ]
    assert "private" not in repr([(span.name, span.args) for span in found if "test_" not in repr(span)])


@pytest.mark.parametrize(
    "add", [FastAPI.mount, lambda app, prefix, inner: app.include_router(inner.router, prefix=prefix)]
)
@pytest.mark.parametrize(
    ("prefix", "path"),
    [
        ("/u/user-{name}", "/u/user-private"),
        ("/k/{key:uuid}", "/k/ABCDEF12-0000-0000-0000-000000000000"),
        ("/m/{model:path}/x", "/m/private/private/x"),
    ],
)
def test_a_prefix_whose_parameters_are_not_whole_segments_is_left_out(tmp_path, add, prefix, path):
    app, inner = FastAPI(), FastAPI()
    inner.get("/docs2/{number}")(lambda number: "")
    add(app, prefix, inner)
    server = Listening(app)
    with server.window(tmp_path) as found:
        call(server.app, "GET", f"{path}/docs2/7")
    assert [span.name for span in requests_in(found)] in (
        ["GET /{...}/docs2/{number}"],
        [f"GET {prefix}/docs2/{{number}}"],
    )


def test_a_mounts_parameter_that_its_route_shadows_is_left_out(tmp_path):
    app, inner = FastAPI(), FastAPI()
    inner.get("/docs2/{number}")(lambda number: "")
    app.mount("/t/{number}", inner)
    server = Listening(app)
    with server.window(tmp_path) as found:
        call(server.app, "GET", "/t/private/docs2/7")
    assert [span.name for span in requests_in(found)] == ["GET /{...}/docs2/{number}"]


def test_a_request_ends_at_its_last_byte_and_is_counted_once(tmp_path):
    app, ended = FastAPI(), []
    server = Listening(app)
    app.middleware_stack = None
    app.add_middleware(Middleware, listen=f"127.0.0.1:{server.port}")

    @app.post("/echo")
    async def echo(body: dict, tasks: BackgroundTasks):
        tasks.add_task(lambda: ended.append(requests.open_request()))
        return body

    with server.window(tmp_path) as found:
        call(server.app, "POST", "/echo", json={"a": 1})

    (request,) = requests_in(found)
    assert (request.args["request_bytes"], request.args["response_bytes"], ended) == (7, 7, [None])


def test_the_apps_errors_and_cancellations_are_its_own(tmp_path):
    async def app(scope, receive, send):
        if scope["path"] == "/fail":
            raise KeyError("mine")
        never_started = asyncio.create_task(asyncio.sleep(60))
        never_started.cancel()
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.gather(asyncio.sleep(60), asyncio.sleep(60)), 0.01)
        await hello(scope, receive, send)

    server = Listening(app)
    with server.window(tmp_path) as found:
        assert call(server.app).text == "hello"
        with pytest.raises(KeyError, match="mine"):
            call(server.app, path="/fail")
    assert [span.args["status"] for span in requests_in(found)] == [200, 500]


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (requests, "_TaskFactory"),
        (requests, "_route"),
        (requests, "_waited_in_socket"),
        (requests, "Mark"),
        (frames, "awaiting"),
    ],
)
def test_a_fault_of_its_own_fails_no_request(owner, name, tmp_path, monkeypatch):
    app = FastAPI()

    @app.get("/")
    async def index():
        with profsync.annotate.span("mine"):
            await asyncio.sleep(0.003)
        return await asyncio.to_thread(str, "hello")

    server = Listening(app)
    with server.window(tmp_path), monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda *args: 1 / 0)
        assert call(server.app).json() == "hello"


@pytest.mark.parametrize("step", ["start", "quieten", "stop"])
def test_a_profiler_that_fails_is_reported_and_leaves_nothing_behind(step, monkeypatch):
    server, submit = Listening(), ThreadPoolExecutor.submit
    with monkeypatch.context() as patch:
        patch.setattr(profilers.Profiler, step, lambda *args: 1 / 0)
        reply = server.http.post(WINDOW, params={"seconds": 0.01})
    assert (reply.status_code, reply.json()) == (500, {"error": "ZeroDivisionError: division by zero"})
    assert not server.is_recording
    assert ThreadPoolExecutor.submit is submit
    assert server.http.post(WINDOW, params={"seconds": 0.01}).status_code == 200


def test_looking_at_busy_threads_is_safe_while_collections_let_them_run():
    """Python 3.11 crashes within a second if a collection may start inside the look."""
    program = """
import gc, sys, threading, time
from profsync.asgi import frames

def recurse(depth):
    return recurse(depth - 1) if depth else time.sleep(0.0002)

def overwrite(depth, a={}, b={}, c={}, d={}, e={}, f={}, g={}, h={}, i={}):
    return overwrite(depth - 1) if depth else time.sleep(0.0002)

def churn():
    while True:
        recurse(30)
        overwrite(30)

for _ in range(3):
    threading.Thread(target=churn, daemon=True).start()
gc.callbacks.append(lambda *args: time.sleep(0.001))
gc.set_threshold(3)
end = time.monotonic() + 1
while time.monotonic() < end:
    [frames.position(frame) for stack in frames.stacks().values() for frame in stack]
gc.callbacks.clear()
print(gc.isenabled())
"""
    assert run([sys.executable, "-c", program]).stdout == "True\n"
