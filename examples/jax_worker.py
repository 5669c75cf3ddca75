"""A JAX model under its own traffic, with JAX's profiler service. Each request is a span named `predict`.

traffic.py describes its HTTP port.

    python examples/jax_worker.py --port 8500
"""

import time

import jax
import jax.numpy as jnp
import traffic

WIDTH = 256


@jax.jit
def model(x, weights):
    for _ in range(4):
        x = jnp.tanh(x @ weights)
    return x


def load(settings):
    request, weights = jnp.ones((16, WIDTH)), jnp.eye(WIDTH)

    def predict(delay_seconds):
        with jax.profiler.TraceAnnotation("predict"):
            with jax.profiler.TraceAnnotation("feature_lookup"):
                time.sleep(delay_seconds)
            model(request, weights).block_until_ready()

    predict(0.0)  # The first call compiles.
    return predict


if __name__ == "__main__":
    traffic.serve(__doc__, traffic.Settings, jax.profiler.start_server, load)
