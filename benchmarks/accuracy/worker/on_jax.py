"""Serve a model as a jax.jit function."""

import contextlib
import shutil
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

span = jax.profiler.TraceAnnotation


def _remote_lookup(seconds):
    time.sleep(float(np.asarray(seconds)[0]))
    return np.float32(1)


class Ops:
    scope = staticmethod(jax.named_scope)
    mean = staticmethod(jnp.mean)
    softmax = staticmethod(jax.nn.softmax)
    relu = staticmethod(jax.nn.relu)
    tanh = staticmethod(jnp.tanh)
    transpose = staticmethod(jnp.matrix_transpose)

    @staticmethod
    def gather(table, ids):
        return table[ids]

    @staticmethod
    def convolve(x, kernel):
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))

    @staticmethod
    def join_last_axes(x):
        return x.reshape(*x.shape[:2], -1)

    @staticmethod
    def lookup(seconds, name):
        return jax.pure_callback(_remote_lookup, jax.ShapeDtypeStruct((), np.float32), seconds)


def use_threads(inter_op, intra_op):
    """JAX has no such settings: it sizes its pools by the cores."""


def load(model, runtime):
    def serve(weights, *inputs):
        return model.forward(Ops, weights, *inputs)

    serve.__name__ = model.name
    function, weights = jax.jit(serve), jax.device_put(model.weights())
    return lambda *values: np.asarray(function(weights, *values))


@contextlib.contextmanager
def tracing(folder, level):
    logdir = Path(tempfile.mkdtemp())
    options = jax.profiler.ProfileOptions()
    options.host_tracer_level, options.python_tracer_level = level, 0
    with jax.profiler.trace(logdir, profiler_options=options):
        yield
    shutil.move(next(logdir.rglob("*.xplane.pb")), folder / "worker.xplane.pb")
