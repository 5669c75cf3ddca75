"""Plant one cause in a TensorFlow or JAX worker. There is a method for each cause."""

import contextlib
import dataclasses
import functools
import json
import statistics
import time
import zlib

import beside
import models
import numpy as np
import traffic

SECONDS = 2.5
MOST_BUSY = 0.35  # The share of one core that the usual traffic may take, so that no other case is saturated too.


class Plants:
    def __init__(self, framework, random, runtime, settings):
        """`settings` holds what a second recording has to keep from the first, or to change."""
        self.framework, self.random, self.runtime, self.settings = framework, random, runtime, settings
        self.facts = {"tracer_level": 3 if runtime != "jax" and random.random() < 0.2 else 2}
        self.threads = random.randint(4, 12)
        self.use_threads(random.choice((2, 4, 8)), random.choice((1, 1, 2)))
        # JAX has no span around a request and its wait for the answer, so servers often add their own.
        self.root = random.choice(("predict", "handle_request", None)) if runtime == "jax" else None

    def use_threads(self, inter_op, intra_op):
        self.framework.use_threads(inter_op, intra_op)
        self.facts |= {"inter_op_threads": inter_op, "intra_op_threads": intra_op}

    def request(self, predict, inputs, first=None):
        def call():
            with self.framework.span(self.root, _r=1) if self.root else contextlib.nullcontext():
                if first:
                    first()
                predict(*inputs)

        return call

    def load(self, model):
        """Returns the model's function and its usual request, warmed up."""
        predict = self.framework.load(model, self.runtime)
        usual = self.request(predict, model.inputs())
        self.facts |= {"model": dataclasses.asdict(model), "alone_ms": traffic.alone_ms(usual)}
        return predict, usual

    def rate(self, low=50, high=110):
        cost_ms = self.facts.get("batch_ms", self.facts["alone_ms"])
        return min(self.random.uniform(low, high), MOST_BUSY * 1000 / cost_ms)

    def moments(self, count, first=0.15, last=0.85):
        """So many times, spread over the window."""
        stretch = SECONDS * (last - first) / count
        return [SECONDS * first + stretch * (index + self.random.uniform(0, 0.5)) for index in range(count)]

    def plan(self, requests, rate, extra=(), *, mix=None, meanwhile=None):
        """`mix` weighs the kinds of the ordinary stream, and `extra` adds arrivals to it."""
        mix = mix or {"usual": 1}
        rate = self.facts["rate"] = self.settings.get("rate", rate)
        self.random.seed(f"{self.random.random()} {self.settings.get('arrivals')}")
        arrivals = traffic.arrivals(self.random, rate, SECONDS, list(mix), list(mix.values()))
        facts = self.facts | {"root_span": self.root}
        return traffic.Plan(requests, [*arrivals, *extra], SECONDS, self.threads, facts, meanwhile)

    def now_and_then(self, usual, planted):
        moments = self.moments(self.random.randint(3, 6))
        return self.plan({"usual": usual, "planted": planted}, self.rate(), [(at, "planted") for at in moments])

    def healthy(self):
        model = models.draw(self.random)
        if self.runtime == "batching":
            return self._batching(model, [model.rows], (50, 110), 500, [model.rows * count for count in range(1, 9)])
        return self.plan({"usual": self.load(model)[1]}, self.rate())

    def slower(self):
        """A healthy worker, in which the settings may widen one layer."""
        model = models.draw(self.random, mflop=(140, 200))
        index = self.random.randrange(len(model.layers))
        _, usual = self.load(model.widened(index, self.settings.get("widen", 1)))
        self.facts["subjects"] = [model.layers[index][0]]
        if "widen" not in self.settings:
            self.facts |= self._widening(model, index, usual)
        return self.plan({"usual": usual}, self.rate(50, 80))

    def _widening(self, model, index, usual):
        """Find the factor that makes the model 25% slower. The two take turns, so the machine's drift cancels."""
        factor, trials = 1 + 0.35 * len(model.layers), []
        while len(trials) < 4:
            wider = self.request(self.framework.load(model.widened(index, factor), self.runtime), model.inputs())
            ratio = statistics.median(traffic.alone_ms(wider, 2, 1) / traffic.alone_ms(usual, 2, 1) for _ in range(15))
            trials.append({"widen": factor, "times_slower": ratio})
            if abs(ratio - 1.25) < 0.03:
                break
            factor = 1 + (factor - 1) * 0.25 / max(ratio - 1, 0.08)
        return min(trials, key=lambda trial: abs(trial["times_slower"] - 1.25))

    def two_models(self):
        """A few of the requests go to a model several times as big. Nothing is wrong."""
        small = models.draw(self.random, mflop=(60, 100))
        _, other = self.load(models.draw(self.random, mflop=(500, 800), unlike=small))
        _, usual = self.load(small)
        others = [(self.random.uniform(0.1, SECONDS - 0.1), "other") for _ in range(self.random.randint(8, 14))]
        return self.plan({"usual": usual, "other": other}, self.rate() * 0.7, others)

    def slow_op(self):
        """A lookup misses its cache, or non-max suppression meets a crowd. The input's shape is as ever."""
        sides = {"saved_model": ["suppression"], "jax": ["lookup"]}.get(self.runtime, ["lookup", "suppression"])
        model = models.draw(self.random).with_side(self.random.choice(sides), self.random)
        predict, usual = self.load(model)
        kind = "callback" if self.runtime == "jax" else {"lookup": "PyFunc"}.get(model.side, "NonMaxSuppression")
        self.facts["subjects"] = [model.side_name, kind]
        return self.now_and_then(usual, self.request(predict, model.inputs(hard=self.random.uniform(0.04, 0.15))))

    def input_size(self):
        """A few requests have many more rows, in a shape that has been compiled already."""
        model = models.draw(self.random)
        predict, usual = self.load(model)
        self.facts["times_the_rows"] = self.random.randint(12, 24)
        big = self.request(predict, model.inputs(model.rows * self.facts["times_the_rows"]))
        big()
        return self.now_and_then(usual, big)

    def compile(self):
        """A few requests have a shape that is new, though hardly bigger."""
        model = models.draw(self.random)
        predict, usual = self.load(model)
        requests, planted = {"usual": usual}, []
        for number, at in enumerate(self.moments(self.random.randint(1, 3), last=0.8), 1):
            requests[f"planted {number}"] = self.request(predict, model.inputs(extent=model.extent + 2 * number - 3))
            planted.append((at, f"planted {number}"))
        return self.plan(requests, self.rate(), planted)

    def cold_start(self):
        """A model that was loaded with no warm-up gets its first traffic, alone or beside one that is warm."""
        model, at = models.draw(self.random, depths=(8, 14)), self.random.uniform(0.3, 1.0)
        cold = self.request(self.framework.load(model, self.runtime), model.inputs())
        _, usual = self.load(models.draw(self.random, unlike=model))
        self.facts["cold_model"] = dataclasses.asdict(model)
        plan = self.plan({"usual": usual, "other": cold, "planted": cold}, self.rate(), mix={"usual": 3, "other": 1})
        if self.random.random() < 0.5:
            plan.arrivals = [(due, "other") for due, _ in plan.arrivals]
        plan.arrivals = [(at, "planted"), *((due, kind) for due, kind in plan.arrivals if due > at or kind == "usual")]
        return plan

    def model_load(self):
        """The next version, with big tables, is restored on the pool that serves requests. It gets no traffic yet."""
        self.use_threads(1, self.random.choice((1, 2)))
        model, (at,) = models.draw(self.random), self.moments(1, 0.3)
        _, usual = self.load(model)
        version = self.framework.SavedModel(model, table_mib=self.random.choice((192, 256, 320)))

        def restore(origin):
            time.sleep(max(0, origin + at - time.monotonic()))
            version.restore()
            return {"troubles": [[at, time.monotonic() - origin]]}

        return self.plan({"usual": usual}, self.rate(), meanwhile=restore)

    def paused(self):
        _, usual = self.load(models.draw(self.random))
        seconds, moments = self.random.uniform(0.09, 0.2), self.moments(self.random.randint(2, 4))

        def pause(origin):
            beside.start("pause", seconds, *(origin + at for at in moments)).wait()
            return {"troubles": [[at, at + seconds] for at in moments]}

        return self.plan({"usual": usual}, self.rate(80, 130), meanwhile=pause)

    def saturated(self):
        """More traffic than there are request threads for, or than the one inter-op thread gets through."""
        if self.runtime in ("saved_model", "graph") and self.random.random() < 0.5:
            self.threads = self.random.randint(10, 16)
            self.use_threads(1, 1)
        else:
            self.threads = self.random.randint(2, 3)
        _, usual = self.load(models.draw(self.random, mflop=(250, 400)))
        return self.plan({"usual": usual}, traffic.capacity(usual, self.threads) * self.random.uniform(1.3, 1.8))

    def batch_wait(self):
        """The timeout is long, and the traffic too thin to fill a batch."""
        self.facts["subjects"] = ["batch_timeout_micros"]
        model, most = models.draw(self.random, mflop=(80, 140), rows=1), self.random.choice((32, 64))
        timeout = 1000 * self.random.choice((40, 50, 80, 100))
        return self._batching(model, [1], (35, 60), timeout, list(range(1, most + 1)))

    def padding(self):
        """Batches of a few rows are padded to the smallest size allowed, which is far bigger."""
        self.facts["subjects"] = ["allowed_batch_sizes"]
        least = self.random.choice((16, 24, 32))
        model = models.draw(self.random, mflop=(400 / least, 500 / least), rows=1)
        timeout = self.random.choice((0, 500, 1000))
        return self._batching(model, [1, 2, 3], (25, 35), timeout, [least, 2 * least])

    def _batching(self, model, sizes, rates, timeout, allowed):
        self.load(model)  # With no batching, for the time that a request takes alone.
        self.threads = 24
        if "allowed_batch_sizes" in self.settings:
            advised = [int(size) for size in self.settings["allowed_batch_sizes"].split(",")]
        else:
            advised = allowed
        batching = self.facts["batching"] = {
            "num_batch_threads": self.random.randint(1, 2),
            "max_batch_size": max(*allowed, *advised),
            "batch_timeout_micros": int(self.settings.get("batch_timeout_micros", timeout)),
            "allowed_batch_sizes": advised,
        }
        predict = self.framework.load(model, self.runtime, batching)
        requests = {f"{rows} rows": self.request(predict, model.inputs(rows)) for rows in sizes}
        for rows in [*advised[:6], *sizes]:  # Kernels are set up for each shape at its first use.
            predict(*model.inputs(rows))
        if timeout <= 1000:
            self.facts["batch_ms"] = traffic.alone_ms(requests[f"{sizes[0]} rows"], 3)
        return self.plan(requests, self.rate(*rates), mix=dict.fromkeys(requests, 1))

    def outside_model(self):
        """A few requests have a big body to parse or inflate, of which the model gets no more than usual."""
        self.root = self.random.choice(("handle_request", "POST /predict"))
        model = models.draw(self.random)
        predict, _ = self.load(model)
        form, marked = self.random.choice(("json", "deflate")), self.random.random() < 0.5
        self.facts |= {"body": form, "parsing_marked": marked}
        row = json.dumps(np.random.default_rng(0).random(4000).tolist())

        def parse(body):
            with self.framework.span("read_body") if marked else contextlib.nullcontext():
                (json.loads if form == "json" else zlib.decompress)(body)

        def with_body(rows):
            text = f"[{','.join([row] * rows)}]".encode()
            body = text if form == "json" else zlib.compress(text, 1)
            return self.request(predict, model.inputs(), functools.partial(parse, body))

        rows = self.random.randint(50, 80) * (1 if form == "json" else 2)
        return self.now_and_then(with_body(0), with_body(rows))


def record(framework, random, cause, runtime, settings, folder):
    plan = getattr(Plants(framework, random, runtime, settings), cause)()
    return traffic.serve(plan, framework.tracing(folder, plan.facts["tracer_level"]))
