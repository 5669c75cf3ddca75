"""Serve pretrained PyTorch models behind FastAPI, with profsync's middleware."""

import contextlib
import dataclasses
import functools
import gc
import http.client
import json
import socket
import threading
import time
from collections import Counter

import anyio
import fastapi
import huggingface_hub
import models
import numpy as np
import on_torch
import torch
import traffic
import transformers
import uvicorn
from transformers.models.bert import modeling_bert  # noqa: F401 - or each fork would import it
from transformers.models.distilbert import modeling_distilbert  # noqa: F401

import profsync.asgi

_SMALL = {"embed": "sentence-transformers/all-MiniLM-L6-v2", "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2"}
_BIG = {"sentiment": "distilbert/distilbert-base-uncased-finetuned-sst-2-english"}
_BIG_COST = 4  # A token's, against a small model's.
_FOLDERS = {
    name: huggingface_hub.snapshot_download(repository, allow_patterns=["config.json", "model.safetensors"])
    for name, repository in (_SMALL | _BIG).items()
}


@dataclasses.dataclass(frozen=True)
class Pretrained(models.Served):
    """An input is `rows` texts of `extent` tokens."""

    name: str
    rows: int
    extent: int
    side: str | None = None
    side_name: str | None = None

    def inputs(self, rows=None, extent=None, *, hard=0.0):
        shape = (rows or self.rows, extent or self.extent)
        return [np.random.default_rng(1).integers(1000, 20000, shape).tolist(), hard]


def draw(random, *, cost=1, unlike=None):
    tokens = random.randint(12, 24) * cost
    if cost >= _BIG_COST:
        return Pretrained(*_BIG, 1, round(tokens / _BIG_COST))
    return Pretrained(random.choice([name for name in _SMALL if not unlike or name != unlike.name]), 1, round(tokens))


def write_audit_log(seconds):
    time.sleep(seconds)


class Server:
    def __init__(self):
        self.app, self.profiler = fastapi.FastAPI(), f"127.0.0.1:{traffic.free_port()}"
        self.app.add_middleware(profsync.asgi.Middleware, listen=self.profiler)
        self.limiter, self._routes, self._clients = None, Counter(), threading.local()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = uvicorn.Server(uvicorn.Config(self.app, log_level="warning", timeout_keep_alive=60))
        threading.Thread(target=server.run, args=[[self._listener]], daemon=True).start()

    def add(self, model):
        """Returns a function that calls the model's route."""
        self._routes[model.name] += 1
        network, path = _network(model.name), f"/v{self._routes[model.name]}/{model.name}"
        lookup = on_torch.lookup_op(model.side_name) if model.side else contextlib.nullcontext

        @torch.inference_mode()
        def infer(tokens, lookup_s):
            lookup(torch.tensor([lookup_s]))
            return network(torch.tensor(tokens)).last_hidden_state[:, 0, :8].tolist()

        @self.app.post(path)
        async def handle(request: fastapi.Request):
            body = await request.json()
            if body.get("block_s"):
                write_audit_log(body["block_s"])
            if body.get("collect"):
                gc.collect()
            return await anyio.to_thread.run_sync(infer, *body["inputs"], limiter=self.limiter)

        return functools.partial(self._post, path)

    def _post(self, path, *inputs, **troubles):
        if not hasattr(self._clients, "connection"):
            self._clients.connection = http.client.HTTPConnection(*self._listener.getsockname())
        self._clients.connection.request("POST", path, json.dumps({"inputs": inputs, **troubles}).encode())
        reply = self._clients.connection.getresponse()
        body = reply.read()
        if reply.status != 200:
            raise ConnectionError(f"{path} answered {reply.status}: {body}")


_server = functools.cache(Server)


@functools.cache
def _network(name):
    return transformers.AutoModel.from_pretrained(_FOLDERS[name]).eval()


def use_threads(inter_op, intra_op):
    """Requests run on `inter_op` threads. More for each op would spin between ops, and starve the other requests."""
    torch.set_num_threads(1)
    _server().limiter = anyio.CapacityLimiter(inter_op)


def load(model, runtime, batching):
    return _server().add(model)


def listen():
    return f"http://{_server().profiler}"
