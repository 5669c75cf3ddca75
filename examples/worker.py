"""A stand-in for TF Serving: real TensorFlow, 2.2 or later, serving a small model under its own traffic.

Like TF Serving it runs each request through Session.run and has TensorFlow's profiler service.
traffic.py describes its HTTP port.

    python examples/worker.py --port 8500 --clients 4 --slow-every 50 --slow-ms 100
"""

import dataclasses
import functools
import os
import time

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # It would rename the ops in some releases only.

import numpy as np
import tensorflow as tf
import traffic

WIDTH = 256


@dataclasses.dataclass(frozen=True)
class Settings(traffic.Settings):
    model: str = traffic.setting("dense", "or one that tracing grows fast: retrieval, lstm or images")
    model_version: int = traffic.setting(1, "in version 2, the op dense_1 does 32 times the work")
    layers: int = traffic.setting(4, "dense layers; each is two ops a request")
    rows: int = traffic.setting(16, "rows in a request; with batching it is always one")
    batch_size: int = traffic.setting(0, "batch requests in the graph, padding each batch to this size; 0 is off")
    batch_timeout_ms: float = traffic.setting(20.0, "how long a request waits for its batch to fill")


def feature_lookup(seconds):
    # Stands for a call to another service. Sleeping holds no lock and no core, so other requests go on.
    if seconds:
        time.sleep(float(seconds))
    return np.float32(1)


def dense_layers(x, version, layers):
    random = np.random.RandomState(0)
    shared = tf.constant(random.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)), tf.float32, name="weights")
    for index in range(layers):
        if index == 1:
            columns = WIDTH * (32 if version == 2 else 1)
            weights = tf.constant(random.normal(0, WIDTH**-0.5, (WIDTH, columns)), tf.float32, name="weights_1")
            x = tf.slice(tf.matmul(x, weights, name="dense_1"), [0, 0], [-1, WIDTH], name="keep_1")
        else:
            x = tf.matmul(x, shared, name=f"dense_{index}")
        x = tf.tanh(x, name=f"tanh_{index}")
    return x


def retrieval(x):
    """Each request makes a big temporary tensor."""
    catalogue = tf.constant(np.random.RandomState(0).normal(0, 1, (32, 150_000)), tf.float32, name="catalogue")
    return tf.math.top_k(tf.matmul(x[:, :32], catalogue, name="scores"), 100, name="best").values


def lstm(x):
    """Each request runs thousands of small ops."""
    weights = tf.constant(np.random.RandomState(0).normal(0, 0.1, (32, 128)), tf.float32, name="gates")

    def step(number, hidden, cell):
        keep, add, new, show = tf.split(tf.matmul(hidden, weights), 4, axis=1)
        cell = tf.sigmoid(keep) * cell + tf.sigmoid(add) * tf.tanh(new)
        return number + 1, tf.sigmoid(show) * tf.tanh(cell), cell

    return tf.while_loop(lambda number, *state: number < 100, step, (0, x[:1, :32], x[:1, :32]))[1]


def images(x):
    """Each request decodes a JPEG, and runs convolutions on it."""
    random = np.random.RandomState(0)
    jpeg = tf.io.encode_jpeg(tf.constant(random.randint(0, 255, (480, 640, 3)), tf.uint8), name="upload")
    y = tf.image.resize(tf.io.decode_jpeg(jpeg, name="decode")[None], (224, 224)) * x[0, 0]
    for channels in (16, 32):
        kernel = tf.constant(random.normal(0, 0.1, (3, 3, y.shape[-1] or 3, channels)), tf.float32)
        y = tf.nn.relu(tf.nn.conv2d(y, kernel, 2, "SAME", name=f"conv_{channels}"))
    return tf.reduce_mean(y)


@functools.lru_cache(maxsize=None)
def build(name, version, layers, rows, batch_size, batch_timeout_ms):
    def model(x):
        if name != "dense":
            return {"retrieval": retrieval, "lstm": lstm, "images": images}[name](x)
        return dense_layers(x, version, layers)

    with tf.Graph().as_default() as graph:
        if batch_size:
            timeout_us = int(batch_timeout_ms * 1000)
            model = tf.nondifferentiable_batch_function(1, batch_size, timeout_us, [batch_size])(model)
        inputs = tf.compat.v1.placeholder(tf.float32, [None, WIDTH], name="inputs")
        delay = tf.compat.v1.placeholder(tf.float32, [], name="delay")
        scale = tf.compat.v1.py_func(feature_lookup, [delay], tf.float32, name="feature_lookup")
        scale.set_shape([])
        outputs = model(tf.multiply(inputs, scale, name="features"))

    # Enough threads that a slow op holds up no other request, and no graph rewriting, so that ops keep their names.
    config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=16, intra_op_parallelism_threads=1)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    session = tf.compat.v1.Session(graph=graph, config=config)
    request = np.ones((1 if batch_size else rows, WIDTH), np.float32)

    def predict(delay_seconds):
        session.run(outputs, {inputs: request, delay: delay_seconds})

    predict(0.0)  # The first run builds the executor.
    return predict


def load(settings):
    batching = settings.batch_size, settings.batch_timeout_ms
    return build(settings.model, settings.model_version, settings.layers, settings.rows, *batching)


if __name__ == "__main__":
    traffic.serve(__doc__, Settings, tf.profiler.experimental.server.start, load)
