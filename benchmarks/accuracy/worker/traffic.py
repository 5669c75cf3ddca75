"""Open-loop traffic: requests fall due on a schedule, however the earlier ones fared.

Times are seconds from when the capture is asked for.
"""

import dataclasses
import gc
import socket
import statistics
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

SECONDS = 2.5
LEAD_S = 0.2  # Traffic flows before the window opens and after it closes, as it does in a real capture.


class Arrival(NamedTuple):
    due: float
    kind: str  # "usual", "other" for a second model, or the cause that it carries.
    send: Callable
    extent: int | None = None  # The length of a usual request's input.


@dataclasses.dataclass
class Plan:
    arrivals: list
    threads: int
    facts: dict  # For the truth file.
    meanwhile: list  # Each runs on a thread of its own, and is given time zero on the monotonic clock.


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def poisson(random, rate):
    now = -LEAD_S
    while (now := now + random.expovariate(rate)) < SECONDS + LEAD_S:
        yield now


def alone_s(send, repeats=9, warm_ups=3):
    """The median time of a request, with nothing else running. Rests let the caches cool, as between real requests."""
    times = []
    for _ in range(warm_ups + repeats):
        time.sleep(0.005)
        start = time.monotonic()
        send()
        times.append(time.monotonic() - start)
    return statistics.median(times[warm_ups:])


def capacity(send, threads, seconds=0.3):
    """The requests a second that so many threads get through, flat out."""
    start, done = time.monotonic(), []

    def client():
        while time.monotonic() < start + seconds:
            done.append(send())

    clients = [threading.Thread(target=client) for _ in range(threads)]
    for each in clients:
        each.start()
    for each in clients:
        each.join()
    return len(done) / (time.monotonic() - start)


def serve(plan, be_captured):
    """Play the plan while `be_captured` runs. Returns the facts, and the calls as the clients saw them."""
    gc.disable()  # A full collection of the framework's objects takes 0.1 s, which would be an unplanned cause.
    schedule, calls = iter(sorted(plan.arrivals, key=lambda arrival: arrival.due)), []
    captured, origin = threading.Event(), time.monotonic() + LEAD_S

    def client():
        for due, kind, send, extent in schedule:
            time.sleep(max(0, origin + due - time.monotonic()))
            if (start := time.monotonic() - origin) > SECONDS + LEAD_S:
                break
            send()
            end = time.monotonic() - origin
            calls.append({"kind": kind, "extent": extent, "due": due, "start": start, "end": end})
        captured.wait()  # The profiler can lose the events of a thread that ends.

    def run(action):
        action(origin)
        captured.wait()

    threads = [threading.Thread(target=client) for _ in range(plan.threads)]
    threads += [threading.Thread(target=run, args=[action]) for action in plan.meanwhile]
    for each in threads:
        each.start()
    time.sleep(max(0, origin - time.monotonic()))
    be_captured()
    captured.set()
    for each in threads:
        each.join()
    return plan.facts | {"calls": [call for call in calls if call["start"] >= 0 and call["end"] <= SECONDS]}
