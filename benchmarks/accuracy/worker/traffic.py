"""Open-loop traffic: requests fall due on a schedule, however the earlier ones fared."""

import dataclasses
import gc
import statistics
import threading
import time
from collections.abc import Callable

LEAD_S = 0.2  # Traffic flows before the window opens and after it closes, as it does in a real capture.


@dataclasses.dataclass
class Plan:
    """What a worker is to serve. Times are seconds from the opening of the window."""

    requests: dict  # A function for each kind of request. Kinds that begin with "planted" carry the cause.
    arrivals: list  # Each a time and a kind.
    seconds: float
    threads: int
    facts: dict  # For the truth file.
    meanwhile: Callable | None = None  # Given the window's opening on the monotonic clock. May return more facts.


def arrivals(random, rate, seconds, kinds=("usual",), weights=None):
    """A Poisson stream, which lasts long enough for a window that a planted request holds open."""
    found, now = [], -LEAD_S
    while (now := now + random.expovariate(rate)) < 3 * seconds:
        found.append((now, random.choices(kinds, weights)[0]))
    return found


def alone_ms(request, repeats=9, warm_ups=3):
    """The median time of a request, with nothing else running."""
    times = []
    for _ in range(warm_ups + repeats):
        start = time.monotonic()
        request()
        times.append(time.monotonic() - start)
    return 1000 * statistics.median(times[warm_ups:])


def capacity(request, threads, seconds=0.3):
    """The requests a second that so many threads get through, flat out."""
    start, done = time.monotonic(), []

    def client():
        while time.monotonic() < start + seconds:
            done.append(request())

    clients = [threading.Thread(target=client) for _ in range(threads)]
    for each in clients:
        each.start()
    for each in clients:
        each.join()
    return len(done) / (time.monotonic() - start)


def serve(plan, tracing):
    """Play the plan inside the context `tracing`. Returns the facts, and the calls as the clients saw them."""
    # A full collection of the framework's objects takes 0.1 s, which would be a second, unplanned cause.
    gc.freeze()
    schedule, calls = iter(sorted(plan.arrivals)), []
    closed, written, planted = threading.Event(), threading.Event(), threading.Semaphore(0)
    origin = time.monotonic() + LEAD_S

    def client():
        for due, kind in schedule:
            if closed.wait(origin + due - time.monotonic()):
                break
            start = time.monotonic() - origin
            plan.requests[kind]()
            calls.append({"kind": kind, "due": due, "start": start, "end": time.monotonic() - origin})
            if kind.startswith("planted"):
                planted.release()
        written.wait()  # The profiler can lose the events of a thread that ends.

    clients = [threading.Thread(target=client, daemon=True) for _ in range(plan.threads)]
    for each in clients:
        each.start()
    time.sleep(LEAD_S)
    with tracing:
        opened = time.monotonic() - origin
        more = plan.meanwhile(origin) if plan.meanwhile else None
        for _, kind in plan.arrivals:
            if kind.startswith("planted"):
                planted.acquire()
        time.sleep(max(0.1, origin + plan.seconds - time.monotonic()))
        ended = time.monotonic() - origin
        closed.set()
    written.set()
    for each in clients:
        each.join()
    inside = [call for call in calls if opened <= call["start"] and call["end"] <= ended]
    return {**plan.facts, **(more or {}), "threads": plan.threads, "opened": opened, "calls": inside}
