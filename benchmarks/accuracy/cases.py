"""Which cases there are. An incident and a seed decide everything about one."""

from dataclasses import dataclass

TUNING, SCORING = 0, 7000  # The first seed of each set. Rules may be tuned only on seeds below SCORING.

# How many times as long a plant aims to make the requests that it hits. What clients then see decides how it is scored.
SWEEP = (12, 2.3, 5, 2.3, 1.5)


@dataclass(frozen=True)
class Incident:
    """Seeds take the runtimes in turn, and the sizes too. A name with a plus plants two causes at once."""

    runtimes: tuple
    sizes: tuple = SWEEP
    count: int = len(SWEEP)


CAUSES = {
    "slow_op": Incident(("graph", "saved_model", "jax", "fastapi", "function", "training"), count=6),
    "input_size": Incident(("saved_model", "function", "fastapi", "graph", "jax", "fastapi"), count=6),
    "outside_model": Incident(("graph", "function", "jax", "saved_model")),
    "paused": Incident(("graph", "function", "jax", "saved_model", "xla", "fastapi"), count=6),
    "neighbour_bursts": Incident(("saved_model", "fastapi", "function", "jax"), (6, 2.3, 5, 2.3, 1.5)),
    "neighbours": Incident(("graph", "jax", "saved_model", "fastapi"), (6, 2.3, 5, 2.3, 1.5)),
    "batch_wait": Incident(("batching",)),
    "padding": Incident(("batching",)),
    "interference": Incident(("saved_model", "graph", "saved_model", "fastapi")),
    "new_version": Incident(("saved_model",), (4, 2), 4),
    "gc": Incident(("fastapi",), count=4),
    "loop_blocked": Incident(("fastapi",), count=4),
    "straggler": Incident(("training",)),
    "input_pipeline": Incident(("training",)),
    "communication": Incident(("training",), (5, 2.3), 4),
    # These are as large as they happen to be.
    "compile": Incident(("xla", "jax", "retracing"), count=4),
    "cold_start": Incident(("saved_model",), count=3),
    "model_load": Incident(("saved_model",), count=3),
    "saturated": Incident(("graph", "saved_model", "function", "jax", "fastapi")),
}
# A cause that changes the model or the server's settings comes first.
TWO_CAUSES = {
    name: Incident(runtimes, (5, 8), 2)
    for name, runtimes in {
        "slow_op+input_size": ("saved_model", "function", "fastapi"),
        "slow_op+paused": ("graph", "jax"),
        "slow_op+compile": ("retracing", "jax"),
        "input_size+neighbour_bursts": ("saved_model", "graph", "fastapi"),
        "batch_wait+outside_model": ("batching",),
        "outside_model+paused": ("function", "saved_model"),
        "gc+input_size": ("fastapi",),
        "slow_op+loop_blocked": ("fastapi",),
    }.items()
}
_SERVERS = ("graph", "function", "jax", "fastapi", "saved_model", "xla")
# Two captures each, for the gate. One that misses its size is void, as up to a third of the slower ones do.
COMPARISONS = {
    "healthy": Incident((*_SERVERS, "batching", "training"), (1,), 40),
    "busier_machine": Incident(_SERVERS, (2, 1.5, 3), 12),
    "slower_all_over": Incident(_SERVERS, (1.5,), 42),
    "slower_layer": Incident(("graph", "function", "saved_model", "jax", "xla"), (1.25,), 6),
}
INCIDENTS = CAUSES | TWO_CAUSES | COMPARISONS


@dataclass(frozen=True)
class Case:
    incident: str
    seed: int

    @property
    def name(self):
        return f"{self.incident}-{self.seed}"

    @property
    def runtime(self):
        runtimes = INCIDENTS[self.incident].runtimes
        return runtimes[self.seed % len(runtimes)]

    @property
    def size(self):
        sizes = INCIDENTS[self.incident].sizes
        return sizes[self.seed % len(sizes)]


def select(incidents, first, count=None):
    """The incidents take turns, each at its own pace, so that a recording that is cut short has some of all."""
    turns = []
    for incident in incidents:
        seeds = count or INCIDENTS[incident].count
        turns += [(number / seeds, Case(incident, first + number)) for number in range(seeds)]
    return [case for _, case in sorted(turns, key=lambda turn: turn[0])]
