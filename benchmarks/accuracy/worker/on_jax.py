"""Serve a model as a jax.jit function."""

import time

import jax
import jax.numpy as jnp
import models
import numpy as np
import traffic

draw = models.draw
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


def load(model, runtime, batching):
    def serve(weights, *inputs):
        return model.forward(Ops, weights, *inputs)

    serve.__name__ = model.name
    function, weights = jax.jit(serve), jax.device_put(model.weights())
    return lambda *values: np.asarray(function(weights, *values))


def listen():
    port = traffic.free_port()
    jax.profiler.start_server(port)
    return f"127.0.0.1:{port}"
