"""Which cases there are. A cause and a seed decide everything about one."""

from dataclasses import dataclass

TUNING, SCORING = 0, 2000  # The first seed of each set. Rules may be tuned only on seeds below SCORING.

# Seeds take a cause's runtimes in turn.
RUNTIMES = {
    "slow_op": ("graph", "saved_model", "jax", "torch", "function"),
    "input_size": ("saved_model", "function", "graph", "jax", "saved_model"),
    "compile": ("xla", "jax", "retracing", "jax", "xla"),
    "cold_start": ("saved_model",),
    "model_load": ("saved_model",),
    "paused": ("graph", "function", "jax", "saved_model", "xla"),
    "saturated": ("graph", "saved_model", "function", "jax", "graph"),
    "batch_wait": ("batching",),
    "padding": ("batching",),
    "outside_model": ("graph", "function", "jax", "saved_model", "graph"),
    "two_models": ("saved_model", "function", "graph", "jax", "xla"),
    "straggler": ("torch",),
    "input_pipeline": ("torch",),
    "communication": ("torch",),
    "healthy": ("graph", "function", "jax", "torch", "saved_model", "batching", "xla"),
    "slower": ("graph", "function", "saved_model", "jax", "graph", "xla", "function"),
}
# These are two captures each. There is one more of them than the targets need, in case one is void.
PAIRS = {"healthy": 21, "slower": 11}
CAUSES = tuple(cause for cause in RUNTIMES if cause not in PAIRS)
CASES_OF_A_CAUSE = 5


@dataclass(frozen=True)
class Case:
    cause: str
    seed: int

    @property
    def name(self):
        return f"{self.cause}-{self.seed}"

    @property
    def runtime(self):
        return RUNTIMES[self.cause][self.seed % len(RUNTIMES[self.cause])]


def select(causes, first, count=None):
    return [
        Case(cause, seed)
        for cause in causes
        for seed in range(first, first + (count or PAIRS.get(cause, CASES_OF_A_CAUSE)))
    ]
