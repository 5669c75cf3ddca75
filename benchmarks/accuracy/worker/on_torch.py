"""Plant one cause in a PyTorch training loop on CPU, with gloo between its ranks."""

import dataclasses
import functools
import gc
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import models
import torch
import torch._inductor.config  # The profiler imports this as it starts, which would take a second in every fork.
import traffic
from torch import distributed, profiler
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

WARM_UP = 3
FLOATS_SUMMED_A_SECOND = 300e6


def _remote_lookup(seconds):
    time.sleep(float(seconds[0]))
    return torch.ones(())


@functools.cache
def lookup_op(name):
    """An op of that name, which waits for the seconds that it is given."""
    torch.library.define(f"features::{name}", "(Tensor seconds) -> Tensor")
    torch.library.impl(f"features::{name}", "cpu", _remote_lookup)
    return getattr(torch.ops.features, name)


class Ops:
    scope = staticmethod(profiler.record_function)
    mean = staticmethod(torch.mean)
    relu = staticmethod(torch.relu)
    tanh = staticmethod(torch.tanh)

    @staticmethod
    def gather(table, ids):
        return functional.embedding(ids, table)

    @staticmethod
    def softmax(x):
        return x.softmax(-1)

    @staticmethod
    def transpose(x):
        return x.mT

    @staticmethod
    def convolve(x, kernel):
        return functional.conv2d(x.permute(0, 3, 1, 2), kernel.permute(3, 2, 0, 1), padding=1).permute(0, 2, 3, 1)

    @staticmethod
    def join_last_axes(x):
        return x.flatten(2)

    @staticmethod
    def lookup(seconds, name):
        return lookup_op(name)(seconds)


@dataclasses.dataclass(frozen=True)
class Job:
    model: models.Model
    steps: int
    ranks: int = 1
    loader_workers: int = 0
    read_s: float = 0  # What reading a batch takes.
    slow_steps: tuple = ()  # In these the model's lookup takes `lookup_s`.
    lookup_s: float = 0
    shared_floats: int = 2000  # What the ranks sum in each step.
    straggler: int | None = None
    straggler_read_s: float = 0
    straggler_times_the_rows: float = 1


class Batches(Dataset):
    def __init__(self, job, rank):
        self.job, straggles = job, rank == job.straggler
        self.rows = round(job.model.rows * (job.straggler_times_the_rows if straggles else 1))
        self.read_s = job.straggler_read_s if straggles else job.read_s

    def __len__(self):
        return 2 * (WARM_UP + self.job.steps)

    def __getitem__(self, number):
        if self.read_s:
            time.sleep(self.read_s)
        hard = self.job.lookup_s if number - WARM_UP in self.job.slow_steps else 0
        return self.job.model.inputs(self.rows, hard=hard)


def train(job, rank, meeting, folder):
    """Run one rank, and return its steps as its own clock saw them."""
    if job.ranks > 1:
        distributed.init_process_group("gloo", init_method=meeting.as_uri(), rank=rank, world_size=job.ranks)
    weights = {key: torch.from_numpy(value).requires_grad_() for key, value in job.model.weights().items()}
    optimizer, shared = torch.optim.SGD(weights.values(), lr=1e-4), torch.zeros(job.shared_floats)
    batches = iter(DataLoader(Batches(job, rank), batch_size=None, num_workers=job.loader_workers))
    gc.freeze()

    steps = []
    schedule = profiler.schedule(wait=WARM_UP - 1, warmup=1, active=job.steps, repeat=1)
    write = profiler.tensorboard_trace_handler(str(folder), worker_name=f"rank{rank}", use_gzip=True)
    with profiler.profile(schedule=schedule, on_trace_ready=write) as profile:
        for number in range(-WARM_UP, job.steps):
            start = time.monotonic()
            inputs = next(batches)
            loaded = time.monotonic()
            optimizer.zero_grad()
            job.model.forward(Ops, weights, *inputs).square().mean().backward()
            computed = time.monotonic()
            if job.ranks > 1:
                distributed.all_reduce(shared)
            parts = {"loading": loaded - start, "collective": time.monotonic() - computed}
            optimizer.step()
            kind = "slow_op" if number in job.slow_steps else "usual"
            steps.append({"kind": kind, "due": start, "start": start, "end": time.monotonic(), **parts})
            profile.step()
    if job.ranks > 1:
        distributed.barrier()
    return steps[WARM_UP:]


def _step_s(model):
    """About how long a step computes: going backward takes twice as long as going forward."""
    weights = {key: torch.from_numpy(value) for key, value in model.weights().items()}
    inputs = [torch.from_numpy(each) for each in model.inputs()]
    return 3.5 * traffic.alone_s(lambda: model.forward(Ops, weights, *inputs), 3, 1)


def plant(random, cause, size):
    """A job in which the cause makes steps about `size` times as long."""
    model = models.draw(random, cost=0.6)
    extra_s = (size - 1) * _step_s(model)
    steps = 12 if size > 3 else random.randint(20, 30)
    if cause == "healthy":
        ranks = random.randint(1, 2)
        return Job(model, 40, ranks, loader_workers=random.randint(0, 2 - ranks))
    if cause == "slow_op":
        slow_steps = tuple(random.sample(range(50), random.randint(3, 5)))
        return Job(model.with_side("lookup", random), 50, slow_steps=slow_steps, lookup_s=extra_s)
    if cause == "input_pipeline":  # Storage is slow, and there are too few workers to hide it.
        workers = random.randint(0, 2)
        read_s = workers * extra_s * size / (size - 1) if workers else extra_s
        return Job(model, steps, loader_workers=workers, read_s=read_s)
    if cause == "communication":  # The gradients of a big table are summed in every step.
        return Job(model, steps, ranks=2, shared_floats=round(extra_s * FLOATS_SUMMED_A_SECOND))
    ranks = random.randint(2, 3)
    job = Job(model, steps, ranks, straggler=random.randrange(ranks))
    if random.random() < 0.5:  # Its disk is slow, or its shard holds more.
        return dataclasses.replace(job, straggler_read_s=1.5 * extra_s)
    return dataclasses.replace(job, straggler_times_the_rows=2 * size)


def record(random, cause, size, settings, folder):
    torch.set_num_threads(1)
    job, meeting = plant(random, cause, size), Path(tempfile.mkdtemp()) / "meeting"
    job = dataclasses.replace(job, loader_workers=job.loader_workers + settings.get("more_loader_workers", 0))
    with ProcessPoolExecutor(max(1, job.ranks - 1), multiprocessing.get_context("fork")) as pool:
        others = [pool.submit(train, job, rank, meeting, folder) for rank in range(1, job.ranks)]
        ranks = [train(job, 0, meeting, folder), *(other.result() for other in others)]
    subjects = {"slow_op": [job.model.side_name], "straggler": [f"rank{job.straggler}", f"rank {job.straggler}"]}
    facts = dataclasses.asdict(job) | {"subjects": {cause: subjects[cause]} if cause in subjects else {}}
    return facts | {"troubles": {}, "calls": ranks[0], "calls_by_rank": ranks}
