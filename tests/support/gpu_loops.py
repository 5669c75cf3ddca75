"""A stand-in for PyTorch on a GPU, which nothing here has: a host that launches kernels, and streams that run them.

It writes the JSON that PyTorch's profiler does. Times are whole microseconds.
"""

import contextlib
import gzip
import itertools
import json

ALL_REDUCE = "ncclKernel_AllReduce_RING_LL_Sum_float(ncclDevComm*, unsigned long, ncclWork*)"
LOADER = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
COMPUTE, SIDE = 7, 20  # Streams.
_START = 1_700_000_000_000_000


class Loop:
    def __init__(self, rank=0, pid=4242, gpu=0):
        self.rank, self.pid, self.gpu = rank, pid, gpu
        self.now, self.free, self.events = 0, {COMPUTE: 0, SIDE: 0}, []
        self._ids, self._steps, self._op = itertools.count(1), itertools.count(), 0

    def _add(self, category, name, start, end, place=None, **args):
        pid, tid = place or (self.pid, self.pid)
        event = {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, "ts": _START + start}
        self.events.append(event | {"dur": end - start, "args": args})

    @contextlib.contextmanager
    def span(self, name, category="user_annotation"):
        start, outer, self._op = self.now, self._op, next(self._ids)
        self.now += 1
        yield
        self.now += 1
        self._add(category, name, start, self.now, **{"External id": self._op})
        self._op = outer

    def step(self):
        return self.span(f"ProfilerStep#{next(self._steps)}")

    def module(self, name):
        return self.span(f"nn.Module: {name}", "python_function")

    def spend(self, time, name=None):
        """The host runs code of its own."""
        with self.span(name) if name else contextlib.nullcontext():
            self.now += time

    def launch(self, kernel, time, *, op="aten::mm", stream=COMPUTE, after=0, category="kernel"):
        """Takes the host 10. The kernel begins when its stream is free, and no sooner than `after`."""
        with self.span(op, "cpu_op"):
            ids = {"correlation": next(self._ids), "External id": self._op}
            call = "cudaLaunchKernel" if category == "kernel" else "cudaMemcpyAsync"
            self._add("cuda_runtime", call, self.now, self.now + 8, **ids)
            self.now += 8
        start = max(self.now, self.free[stream], after)
        self.free[stream] = start + time
        self._add(category, kernel, start, start + time, (self.gpu, stream), device=self.gpu, stream=stream, **ids)

    def all_reduce(self, time, *, overlapped=False, until=0):
        """It lasts for `time` after all ranks have come, which is at `until`."""
        after = self.free[COMPUTE]
        waited = max(until - max(self.now + 10, self.free[SIDE], after), 0)
        self.launch(ALL_REDUCE, waited + time, op="record_param_comms", stream=SIDE, after=after)
        if not overlapped:
            self.free[COMPUTE] = self.free[SIDE]

    def item(self):
        """The host waits for all that is queued."""
        with self.span("aten::item", "cpu_op"), self.span("aten::_local_scalar_dense", "cpu_op"):
            start, self.now = self.now, max(self.now + 3, *self.free.values())
            self._add("cuda_runtime", "cudaStreamSynchronize", start, self.now, correlation=next(self._ids))

    def write(self, path, *others):
        """`others` are ranks to merge into the file."""
        path = path if path.suffix else path / f"rank{self.rank}.pt.trace.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        events = []
        for loop in (self, *others):
            name = {"name": f"rank {loop.rank}" if others else "python"}
            events += [{"ph": "M", "name": "process_name", "pid": loop.pid, "tid": 0, "args": name}, *loop.events]
        about = {} if others else {"distributedInfo": {"backend": "nccl", "rank": self.rank}}
        text = json.dumps({"schemaVersion": 1, **about, "traceEvents": events}).encode()
        path.write_bytes(gzip.compress(text, 1) if path.suffix == ".gz" else text)
        return path


def training(random, steps, layers, rank=0):
    """Steps in which kernels, copies and collectives of all lengths overlap in all ways."""
    loop = Loop(rank)
    for _ in range(steps):
        with loop.step():
            loop.spend(random.randrange(2000), LOADER)
            loop.launch("Memcpy HtoD (Pinned -> Device)", 300, op="aten::copy_", stream=SIDE, category="gpu_memcpy")
            for layer in range(layers):
                with loop.span("aten::linear", "cpu_op"):
                    loop.launch(f"sgemm_{layer % 40}", random.choice((3, 5, 40, 200)), op="aten::addmm")
                loop.spend(random.randrange(100))
                if random.random() < 0.05:
                    loop.all_reduce(random.randrange(50, 900), overlapped=random.random() < 0.7)
            loop.item()
    return loop
