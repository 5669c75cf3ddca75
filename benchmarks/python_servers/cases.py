"""The planted cases, and the clients that bring them about."""

import http.client
import itertools
import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass

ASYNC = ("/async/to_thread", "/async/executor", "/async/anyio")
ANY = ("/def", *ASYNC)
WORDS = "the film was long but its quiet ending made up for a slow and rather muddled start".split()  # noqa: SIM905
RATES = {"minilm": 14, "distilbert": 7}  # A second. Each keeps about a third of a core busy.


@dataclass(frozen=True)
class Fault:
    """The report is right if it gives `code`, and names `culprit`. `clients` send without a pause, if there are any."""

    name: str
    code: str | None
    culprit: str = ""
    routes: tuple = ANY
    clients: int = 0
    other_route: str | None = None
    other_rate: float = 1.2
    load: float = 1


FAULTS = (
    Fault("session cache", "gc"),
    Fault("collecting thread", "gc"),
    Fault("sleep on loop", "loop_blocked", "look_up_features", ASYNC),
    Fault("snapshot task", "loop_blocked", "save_snapshots"),
    Fault("big reply", "loop_blocked", "/catalogue", other_route="/catalogue"),
    Fault("model on loop", "loop_blocked", "infer", ("/async/loop",), clients=8),
    Fault("matching thread", "gil", "housekeeping"),
    Fault("parsing thread", "gil", "reload_catalogue"),
    Fault("backtracking", "gil", "validate", other_route="/validate"),
    Fault("small executor", "queued", "ThreadPoolExecutor", ("/async/executor",), clients=6),
    Fault("small limiter", "queued", "anyio", ("/def", "/async/anyio"), other_route="/download", other_rate=2.5),
    Fault("slow lookup", "outside_model", "look_up_features"),
    Fault("slow dependency", "outside_model", "call_moderation", ASYNC),
    Fault("held lock", "outside_model", "read_labels"),
    Fault("long text", "input_size"),
)
HEALTHY = (
    Fault("healthy", None),
    Fault("healthy, with a second route", None, other_route="/status", other_rate=4),
    Fault("healthy, with a batcher", None, routes=("/batched",)),
    Fault("healthy, with a chore", None),
    Fault("healthy, on the loop", None, routes=("/async/loop",), load=0.3),
)


def plan_of(fault, seed):
    dice = random.Random(f"{fault.name} {seed}")
    return {
        "fault": fault.name,
        "seed": seed,
        "model": dice.choice(list(RATES)),
        "route": dice.choice(fault.routes),
        "ms": dice.randrange(100, 260),
        "every": dice.randint(7, 11),
    }


def post(port, path, body):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        reply = connection.getresponse()
        reply.read()
        return reply.status


@contextmanager
def traffic(port, fault, plan):
    """Yields a list that gains each call's `(start, ms, status)`, with its start in nanoseconds since the epoch."""
    calls, done, dice, sent = [], threading.Event(), random.Random(plan["seed"]), itertools.count()

    def call(path):
        is_long = fault.name == "long text" and next(sent) % plan["every"] == 0
        body = {"text": " ".join(dice.choices(WORDS, k=plan["ms"] if is_long else dice.randint(10, 16)))}
        start, status = time.time_ns(), None
        try:
            status = post(port, path, body)
        finally:
            calls.append((start, (time.time_ns() - start) / 1e6, status))

    def without_a_pause():
        while not done.is_set():
            call(plan["route"])

    def at_random(path, rate):
        while not done.wait(dice.gammavariate(2, 1 / rate / 2)):
            pool.submit(call, path)

    post(port, "/plan", plan)
    for _ in range(3):
        post(port, plan["route"], {"text": "a first call is slow"})
    with ThreadPoolExecutor(64) as pool:
        for _ in range(fault.clients):
            pool.submit(without_a_pause)
        if not fault.clients:
            pool.submit(at_random, plan["route"], fault.load * RATES[plan["model"]])
        if fault.other_route:
            pool.submit(at_random, fault.other_route, fault.other_rate)
        try:
            yield calls
        finally:
            done.set()
