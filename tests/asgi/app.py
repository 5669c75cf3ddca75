"""A server with a route for each way to run a model, and each way to stall. FRAMEWORK says what the model is."""

import asyncio
import gc
import itertools
import os
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

sys.path.append(os.environ["TESTS_PACKAGES"])  # For Starlette and uvicorn, which are pure Python.

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Mount, Route

import profsync.asgi
from profsync import annotate


def load(framework):
    if framework == "pytorch":
        import torch

        torch.set_num_threads(1)
        weights = torch.rand(300, 300)
        return lambda: float(torch.mm(weights, weights).sum())
    if framework == "tensorflow":
        import tensorflow as tf

        function, weights = tf.function(lambda x: tf.reduce_sum(x @ x)), tf.ones((300, 300))
        return lambda: float(function(weights))
    if framework == "jax":
        import jax

        function, weights = jax.jit(lambda x: (x @ x).sum()), jax.numpy.ones((300, 300))
        return lambda: float(function(weights))
    return lambda: time.sleep(0.002)


model = load(os.environ["FRAMEWORK"])
one_thread = ThreadPoolExecutor(1)
kept = []
calls = itertools.count()


def marked_model():
    with annotate.span("predict"):
        model()


def in_new_thread():
    thread = threading.Thread(target=marked_model)
    thread.start()
    thread.join()


async def on_loop():
    marked_model()


async def streamed():
    for _ in range(3):
        await asyncio.sleep(0.02)
        yield b"12345"
    await run_in_threadpool(marked_model)


WAYS = {
    "loop": on_loop,
    "task": lambda: asyncio.create_task(on_loop()),
    "anyio": lambda: run_in_threadpool(marked_model),
    "to_thread": lambda: asyncio.to_thread(marked_model),
    "executor": lambda: asyncio.get_running_loop().run_in_executor(one_thread, marked_model),
    "thread": lambda: run_in_threadpool(in_new_thread),
}


def way_to_run(run):
    async def endpoint(request):
        await request.body()
        with annotate.span("fetch"):
            await asyncio.sleep(0.005)
        await run()
        return JSONResponse("done")

    return endpoint


async def sleep_on_loop(request):
    time.sleep(0.3)
    return JSONResponse("done")


async def await_long(request):
    await asyncio.sleep(float(request.query_params.get("seconds", 0.3)))
    return JSONResponse("done")


def backtrack(request):
    re.match(r"(a+)+b", "a" * 23)
    return JSONResponse("done")


def collect(request):
    if not kept:
        kept.extend([] for _ in range(2_000_000))
    gc.collect()
    return JSONResponse("done")


async def fill_pool(request):
    await asyncio.get_running_loop().run_in_executor(one_thread, time.sleep, 0.05)
    return JSONResponse("done")


def many_ops(request):
    import torch

    x = torch.ones(1)
    for _ in range(2000):
        x = x + 1
    return JSONResponse("done")


def look_up():
    model()


def refill_cache():
    for _ in range(150):
        look_up()


def cached(request):
    if next(calls) % 40 == 0:
        refill_cache()
    look_up()
    return JSONResponse("done")


def fail(request):
    raise ValueError("as planned")


async def state(request):
    """What a window changes, and must put back."""
    wrapped = [hasattr(function, "__wrapped__") for function in (threading.Thread.start, ThreadPoolExecutor.submit)]
    hooks = [asyncio.get_running_loop().get_task_factory(), annotate._divert]
    own_callbacks = [callback for callback in gc.callbacks if "profsync" in (callback.__module__ or "")]
    return JSONResponse({"changed": any([*wrapped, *hooks, *own_callbacks]), "pid": os.getpid()})


@asynccontextmanager
async def lifespan(app):
    model()
    yield


routes = [
    *(Route(f"/{name}", way_to_run(run), methods=["POST"]) for name, run in WAYS.items()),
    *(
        Route(f"/{f.__name__}", f)
        for f in (sleep_on_loop, await_long, backtrack, collect, fill_pool, many_ops, cached, fail, state)
    ),
    Route("/stream", lambda request: StreamingResponse(streamed()), methods=["POST"]),
    Mount("/tenants/{tenant}", routes=[Route("/users/{user}", way_to_run(on_loop), methods=["POST"])]),
]
app = Starlette(routes=routes, lifespan=lifespan)
app.add_middleware(profsync.asgi.Middleware, listen=os.environ["LISTEN"])

if __name__ == "__main__":
    workers = int(os.environ["WORKERS"])
    uvicorn.run(app if workers == 1 else "app:app", port=int(sys.argv[1]), workers=workers, access_log=False)
