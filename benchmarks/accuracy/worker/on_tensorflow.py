"""Serve a model in TensorFlow: by Session.run as TF Serving does, or as a tf.function."""

import contextlib
import os
import tempfile
import time

import models
import numpy as np
import tensorflow as tf
import traffic
from tensorflow.python.profiler.internal import _pywrap_traceme
from tensorflow.python.saved_model.loader_impl import SavedModelLoader

draw = models.draw
v1 = tf.compat.v1


def _remote_lookup(seconds):
    time.sleep(float(seconds[0]))
    return np.float32(1)


class Ops:
    scope = staticmethod(tf.name_scope)
    gather = staticmethod(tf.gather)
    mean = staticmethod(tf.reduce_mean)
    softmax = staticmethod(tf.nn.softmax)
    relu = staticmethod(tf.nn.relu)
    tanh = staticmethod(tf.tanh)
    transpose = staticmethod(tf.linalg.matrix_transpose)

    @staticmethod
    def convolve(x, kernel):
        return tf.nn.conv2d(x, kernel, 1, "SAME")

    @staticmethod
    def join_last_axes(x):
        return tf.reshape(x, [tf.shape(x)[0], tf.shape(x)[1], x.shape[2] * x.shape[3]])

    @staticmethod
    def lookup(seconds, name):
        return tf.ensure_shape(tf.numpy_function(_remote_lookup, [seconds], tf.float32), [])

    @staticmethod
    def suppression(scores, name):
        corners = np.random.default_rng(0).random((models.BOXES, 2), np.float32)
        boxes = np.hstack([corners, corners + np.float32(0.005)])
        kept = tf.image.non_max_suppression(boxes, scores, models.BOXES, score_threshold=0.5)
        return tf.sign(tf.cast(tf.size(kept), tf.float32))


def use_threads(inter_op, intra_op):
    os.environ.update(TF_NUM_INTEROP_THREADS=str(inter_op), TF_NUM_INTRAOP_THREADS=str(intra_op))


def _signature(model):
    first, *others = model.inputs()
    fixed = [tf.TensorSpec(other.shape, other.dtype) for other in others]
    return [tf.TensorSpec([None, None, *first.shape[2:]], first.dtype), *fixed]


def _function(model, module, **options):
    module.weights = {key: tf.Variable(value, name=key) for key, value in model.weights().items()}

    def serve(*inputs):
        return model.forward(Ops, module.weights, *inputs)

    serve.__name__ = model.name
    return tf.function(serve, autograph=False, **options)


def _graph(model, batching):
    def serve(*inputs):
        return model.forward(Ops, {key: tf.constant(value) for key, value in model.weights().items()}, *inputs)

    with tf.Graph().as_default() as graph:
        inputs = [v1.placeholder(spec.dtype, spec.shape) for spec in _signature(model)]
        wrapped = serve
        if batching:
            options = {"autograph": False, "enable_large_batch_splitting": False}
            wrapped = tf.nondifferentiable_batch_function(**batching, **options)(serve)
        output = wrapped(*inputs)
    session = v1.Session(graph=graph)
    return lambda *values: session.run(output, dict(zip(inputs, values, strict=True)))


class SavedModel:
    """A model exported and opened in a session. `restore` reads its variables, which is the long part of a load."""

    def __init__(self, model, table_mib=0):
        module, self._folder = tf.Module(), tempfile.mkdtemp()
        module.serve = _function(model, module, input_signature=_signature(model))
        module.tables = [tf.Variable(tf.ones([2**17, 64])) for _ in range(table_mib // 32)]
        tf.saved_model.save(module, self._folder, signatures=module.serve)
        self._loader = SavedModelLoader(self._folder)
        self._session = v1.Session(graph=tf.Graph())
        self._saver, _ = self._loader.load_graph(self._session.graph, ["serve"])
        signature = self._loader.get_meta_graph_def_from_tags(["serve"]).signature_def["serving_default"]
        self._inputs = [signature.inputs[key].name for key in sorted(signature.inputs)]
        (self._output,) = (tensor.name for tensor in signature.outputs.values())

    def restore(self):
        self._loader.restore_variables(self._session, self._saver)
        return self

    def __call__(self, *values):
        return self._session.run(self._output, dict(zip(self._inputs, values, strict=True)))


def load(model, runtime, batching):
    """A function from a request's inputs to its answer. It has not been called yet."""
    if runtime == "saved_model":
        return SavedModel(model).restore()
    if runtime in ("graph", "batching"):
        return _graph(model, batching)
    options = {"function": {"input_signature": _signature(model)}, "retracing": {}, "xla": {"jit_compile": True}}
    function = _function(model, tf.Module(), **options[runtime])
    return lambda *values: function(*map(tf.constant, values)).numpy()


@contextlib.contextmanager
def span(name, **stats):
    """Not tf.profiler.experimental.Trace, which some releases leave out of a capture that is started over gRPC."""
    mark = _pywrap_traceme.TraceMe(name, **stats)
    yield
    mark.Stop()


def listen():
    port = traffic.free_port()
    tf.profiler.experimental.server.start(port)
    return f"127.0.0.1:{port}"
