"""A server under ordinary traffic, with a method for each thing that can happen to it."""

import contextlib
import dataclasses
import gc
import json
import math
import os
import statistics
import time
import zlib
from functools import cached_property, partial

import beside
import numpy as np
import traffic
from traffic import SECONDS, Arrival

MOST_BUSY = 0.3  # The share of one core that the usual traffic may take, so that no other case is saturated too.
COMPILED = ("xla", "jax", "retracing")  # For each shape.


class Scene:
    """The model loads at its first use, so a cause can change it, or the server's settings, until then.

    A cause aims to make the requests that it hits `size` times as long. `settings` holds what a second recording has
    to keep from the first, or to change.
    """

    def __init__(self, framework, random, runtime, size, settings):
        self.framework, self.random, self.runtime, self.size, self.settings = framework, random, runtime, size, settings
        self.model = framework.draw(random)
        self.level = 3 if runtime != "jax" and random.random() < 0.25 else 2
        self.request_threads = random.randint(8, 16)
        self.pools = {"inter_op": random.choice((2, 4, 8)), "intra_op": random.choice((1, 1, 2))}
        self.batching = None
        self.varied_inputs = runtime != "batching" and random.random() < 0.5
        self.second_model = runtime not in ("batching", "retracing") and random.random() < 0.3
        # JAX has no span around a request and its wait for the answer, so servers often add their own.
        self.root = random.choice(("predict", "handle_request", None)) if runtime == "jax" else None
        self.rate = random.uniform(40, 70)
        self.slowdown = 1  # Of all requests, for which the rate must leave room.
        self.planted, self.meanwhile = [], []
        self.takes_over = None  # An arrival whose like replace the usual ones from then on.
        self.facts = {"subjects": {}, "troubles": {}}

    # The ordinary traffic.

    def load(self, model, batching=None):
        self.framework.use_threads(**self.pools)
        return self.framework.load(model, self.runtime, batching)

    def request(self, predict, inputs, first=None):
        def send():
            with self.framework.span(self.root, _r=1) if self.root else contextlib.nullcontext():
                if first:
                    first()
                predict(*inputs)

        return send

    @cached_property
    def predict(self):
        return self.load(self.model, self.batching)

    @cached_property
    def usual(self):
        return self.request(self.predict, self.model.inputs())

    @cached_property
    def usual_s(self):
        return traffic.alone_s(self.usual)

    @property
    def extra_s(self):
        return (self.size - 1) * self.usual_s

    @cached_property
    def extents(self):
        """The lengths that inputs come in. A server that compiles each one pads to a few."""
        shares = [1]
        if self.varied_inputs:
            shares = [0.7, 1, 1.3] if self.runtime in COMPILED else [0.6, 0.75, 0.9, 1, 1, 1.1, 1.25, 1.4]
        return [round(share * self.model.extent) for share in shares]

    def other_model(self, cost):
        other = self.framework.draw(self.random, cost=cost, unlike=self.model)
        return self.request(self.load(other), other.inputs())

    def plan(self):
        self.facts.setdefault("alone_s", self.usual_s)
        requests = [self.request(self.predict, self.model.inputs(extent=extent)) for extent in self.extents]
        other = self.other_model(cost=2) if self.second_model else None
        for send in filter(None, [*requests, other]):
            traffic.alone_s(send, 1, 1)
        if self.slowdown:
            self.rate = min(self.rate, MOST_BUSY / self.facts["alone_s"] / self.slowdown)
        self.rate = self.settings.get("rate", self.rate)

        self.random.seed(f"{self.random.random()} {self.settings.get('arrivals')}")
        arrivals = list(self.planted)
        for due in traffic.poisson(self.random, self.rate):
            if self.takes_over and due > self.takes_over.due:
                arrivals.append(self.takes_over._replace(due=due))
            elif other and self.random.random() < 0.15:
                arrivals.append(Arrival(due, "other", other))
            else:
                index = self.random.randrange(len(requests))
                arrivals.append(Arrival(due, "usual", requests[index], self.extents[index]))
        for name in ("level", "request_threads", "pools", "batching", "varied_inputs", "second_model", "root", "rate"):
            self.facts[name] = getattr(self, name)
        self.facts["model"] = dataclasses.asdict(self.model)
        return traffic.Plan(arrivals, self.request_threads, self.facts, self.meanwhile)

    def moments(self, count, first=0.15, last=0.85):
        """So many times, spread over the window."""
        stretch = SECONDS * (last - first) / count
        return [SECONDS * first + stretch * (index + self.random.uniform(0, 0.7)) for index in range(count)]

    def now_and_then(self, cause, send):
        """The longer such requests take, the fewer there are, or they would fill the window."""
        room = round(0.15 * SECONDS / (self.size * self.usual_s))
        count = max(3, min(room, self.random.randint(3, 10)))
        self.planted += [Arrival(at, cause, send) for at in self.moments(count)]

    def from_beside(self, action, seconds, moments, processes=1):
        """Returns the periods in which it acts."""
        self.meanwhile.append(lambda origin: beside.run(action, processes, seconds, [origin + at for at in moments]))
        return [[at, at + seconds] for at in moments]

    # Causes that a few requests carry.

    def slow_op(self):
        """A lookup misses its cache, or non-max suppression meets a crowd. The input's shape is as ever."""
        sides = {"saved_model": ["suppression"], "jax": ["lookup"], "fastapi": ["lookup"]}
        side = self.random.choice(sides.get(self.runtime, ["lookup", "suppression"]))
        self.model = self.model.with_side(side, self.random)
        op_type = "callback" if self.runtime == "jax" else {"lookup": "PyFunc"}.get(side, "NonMaxSuppression")
        self.facts["subjects"]["slow_op"] = [self.model.side_name, op_type]
        hard = self.extra_s
        if side == "suppression":  # It compares every box with every other.
            full_s = traffic.alone_s(self.request(self.predict, self.model.inputs(hard=1)), 1, 1) - self.usual_s
            hard = (self.extra_s / full_s) ** 0.5
        self.now_and_then("slow_op", self.request(self.predict, self.model.inputs(hard=hard)))

    def input_size(self):
        """A few requests have more rows, in a shape that has been compiled already."""
        rows = round(self.model.rows * self.size)
        tried_s = traffic.alone_s(self.request(self.predict, self.model.inputs(rows)), 3, 1)
        # Part of a request's time does not grow with its rows.
        rows = math.ceil(rows * min(2, self.size * self.usual_s / tried_s))
        big = self.request(self.predict, self.model.inputs(rows))
        big()
        self.now_and_then("input_size", big)

    def compile(self):
        """A few requests have a shape that is new, though hardly bigger."""
        new = [extent for extent in range(self.model.extent, self.model.extent + 6) if extent not in self.extents]
        for at, extent in zip(self.moments(self.random.randint(1, 3), last=0.7), new, strict=False):
            self.planted.append(Arrival(at, "compile", self.request(self.predict, self.model.inputs(extent=extent))))

    def outside_model(self):
        """A few requests have a big body to parse or inflate, of which the model gets no more than usual."""
        self.root = self.random.choice(("handle_request", "POST /predict"))
        deflated, marked = self.random.random() < 0.5, self.random.random() < 0.5
        row = json.dumps(np.random.default_rng(0).random(1000).tolist())

        def parse(body):
            with self.framework.span("read_body") if marked else contextlib.nullcontext():
                (zlib.decompress if deflated else json.loads)(body)

        def parsing(rows):
            text = f"[{','.join([row] * rows)}]".encode()
            return partial(parse, zlib.compress(text, 1) if deflated else text)

        rows = round(20 * self.extra_s / traffic.alone_s(parsing(20), 3, 1))
        self.now_and_then("outside_model", self.request(self.predict, self.model.inputs(), parsing(rows)))

    def cold_start(self):
        """A model that was loaded with no warm-up gets its first traffic, beside one that is warm."""
        self.second_model = False
        cold, first = self.other_model(cost=1), self.random.uniform(0.5, 1.2)
        if self.settings.get("warm_up"):
            cold()
        later = [due for due in traffic.poisson(self.random, 10) if due > first + 0.5]
        self.planted += [Arrival(first, "cold_start", cold), *(Arrival(due, "other", cold) for due in later)]

    def gc(self):
        """The program keeps a big cache of small objects, which each full collection goes through."""
        extra_s = self.extra_s
        gc.freeze()
        self.cache = [[number] for number in range(200_000)]
        objects = round(len(self.cache) * extra_s / traffic.alone_s(gc.collect, 3, 1))
        self.cache = [[number] for number in range(objects)]
        if self.settings.get("gc_freeze"):
            gc.freeze()
        self.now_and_then("gc", partial(self.predict, *self.model.inputs(), collect=True))

    def loop_blocked(self):
        """A few requests make a blocking call from the async handler."""
        self.now_and_then("loop_blocked", partial(self.predict, *self.model.inputs(), block_s=self.extra_s))

    # Causes that hit whichever requests are there at the time.

    def paused(self):
        seconds = 1.7 * self.extra_s  # A request that arrives meanwhile waits for half of it.
        count = max(3, min(20, round(0.12 * SECONDS / seconds)))
        self.facts["troubles"]["paused"] = self.from_beside("pause", min(seconds, 0.25), self.moments(count))

    def neighbour_bursts(self):
        """Other processes want every core now and then."""
        self.slowdown = 1.3
        self.facts["troubles"]["neighbour_bursts"] = self._neighbours(0.25, self.moments(3))

    def interference(self):
        """A bigger model shares the one thread that runs ops."""
        self.pools, self.second_model = {"inter_op": 1, "intra_op": 1}, False
        big = self.other_model(cost=1.7 * (self.size - 1))
        count = max(3, min(25, round(0.2 * SECONDS / traffic.alone_s(big, 1, 1))))
        self.planted += [Arrival(at, "other", big) for at in self.moments(count)]

    def model_load(self):
        """The next version, with big tables, is restored on the pool that serves requests. It gets no traffic yet."""
        self.pools["inter_op"], self.second_model = 1, False
        self.framework.use_threads(**self.pools)
        self._restore(self.framework.SavedModel(self.model, table_mib=self.random.choice((192, 256, 320))))

    def new_version(self):
        """A version with the same names and wider layers is restored, and takes the traffic. It has been warmed up."""
        self.slowdown, self.varied_inputs, self.second_model = self.size / 1.5, False, False
        version = self.load(self.model.widened(1 + 1.4 * (self.size - 1)))
        send = self.request(version, self.model.inputs())
        traffic.alone_s(send, 1)
        self.takes_over = Arrival(self._restore(version) + 0.2, "new_version", send)

    def _restore(self, version):
        at = SECONDS * self.random.uniform(0.3, 0.5)

        def restore(origin):
            time.sleep(max(0, origin + at - time.monotonic()))
            version.restore()
            self.facts["troubles"]["model_load"] = [[at, time.monotonic() - origin]]

        self.meanwhile.append(restore)
        return at

    # Causes that hit all requests.

    def neighbours(self):
        """Other processes want every core all the time."""
        self.slowdown = self.size / 2
        self._neighbours(SECONDS + 0.3, [-0.1])

    def _neighbours(self, seconds, moments):
        self.facts["neighbours"] = round(os.cpu_count() * (self.size - 0.7))
        return self.from_beside("spin", seconds, moments, self.facts["neighbours"])

    def saturated(self):
        """More traffic than there are request threads for, or than the one thread that runs ops gets through."""
        self.second_model, self.slowdown = False, None
        if self.runtime == "fastapi" or (self.runtime in ("saved_model", "graph") and self.random.random() < 0.5):
            self.pools = {"inter_op": 1, "intra_op": 1}
        else:
            self.request_threads = self.random.randint(2, 3)
        self.pools["inter_op"] *= self.settings.get("times_the_op_threads", 1)
        self.facts["alone_s"] = self.usual_s
        self.rate = traffic.capacity(self.usual, self.request_threads) * self.random.uniform(1.3, 1.8)

    def batch_wait(self):
        """The timeout is long, and the traffic too thin to fill a batch."""
        self.facts["subjects"]["batch_wait"] = ["batch_timeout_micros"]
        alone_s = self._unbatched_s(rows=1)
        self._batch(500 * round(2000 * (self.size - 1) * alone_s), list(range(1, self.random.choice((32, 64)) + 1)))

    def padding(self):
        """Batches of a row or two are padded to the smallest size allowed."""
        self.facts["subjects"]["padding"] = ["allowed_batch_sizes"]
        least = round(1.4 * self.size)
        self._unbatched_s(rows=1, cost=min(1, 4 / least))
        self.slowdown = self.size / 1.5
        self._batch(self.random.choice((0, 500)), [least, 2 * least, 4 * least])

    def _unbatched_s(self, **wanted):
        self.model = self.framework.draw(self.random, **wanted)
        self.facts["alone_s"] = traffic.alone_s(self.request(self.load(self.model), self.model.inputs()))
        return self.facts["alone_s"]

    def _batch(self, timeout_us, sizes):
        """Advice changes one setting. As in TF Serving, the model does not load unless the rest fit it."""
        self.request_threads = 24
        self.batching = {
            "num_batch_threads": self.random.randint(1, 2),
            "max_batch_size": sizes[-1],
            "batch_timeout_micros": timeout_us,
            "allowed_batch_sizes": sizes,
        }
        if "batch_timeout_micros" in self.settings:
            self.batching["batch_timeout_micros"] = int(self.settings["batch_timeout_micros"])
        if added := self.settings.get("add_to_allowed_batch_sizes"):
            self.batching["allowed_batch_sizes"] = sorted({*sizes, *map(int, added.split(","))})
        for rows in self.batching["allowed_batch_sizes"][:5]:  # Kernels are set up for each shape at its first use.
            self.predict(*self.model.inputs(rows))

    # Pairs of captures. The second is given the facts that the first put under `then`.

    def healthy(self):
        if self.runtime == "batching":
            self._batch(500, [self.model.rows * count for count in range(1, 9)])

    def busier_machine(self):
        self.slowdown = self.size / 2
        self.facts["then"] = {"beside_neighbours": True}
        if self.settings.get("beside_neighbours"):
            self.neighbours()

    def slower_all_over(self):
        """Every layer is wider, or inputs are padded to a greater length, which slows every op alike."""
        wider = self.runtime != "fastapi" and self.random.random() < 0.5
        self._slower(self.model.widened if wider else self.model.lengthened, 1.6)

    def slower_layer(self):
        index = self.random.randrange(len(self.model.layers))
        self._slower(partial(self.model.widened, only=index), 1 + 0.35 * len(self.model.layers))

    def _slower(self, changed, factor):
        """Find the factor that makes the model `size` times as slow. The two take turns, so drift cancels."""
        self.slowdown = self.size
        if "factor" in self.settings:
            self.model = changed(self.settings["factor"])
            return
        trials, usual = {}, self.usual  # Loaded first, so that its route has one name in both captures.
        for _ in range(4):
            slower = self.request(self.load(changed(factor)), changed(factor).inputs())
            traffic.alone_s(slower, 1, 1)
            ratios = [traffic.alone_s(slower, 1, 0) / traffic.alone_s(usual, 1, 0) for _ in range(21)]
            trials[factor] = statistics.median(ratios)
            if abs(trials[factor] / self.size - 1) < 0.03:
                break
            factor = 1 + (factor - 1) * (self.size - 1) / max(trials[factor] - 1, 0.08)
        factor = min(trials, key=lambda tried: abs(trials[tried] - self.size))
        self.facts |= {"then": {"factor": factor}, "times_side_by_side": trials[factor]}
