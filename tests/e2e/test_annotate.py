"""annotate in real TensorFlow, JAX and PyTorch, from a copy of its one file."""

import importlib.util
import shutil
import textwrap

import pytest

from profsync.trace.convert import convert
from tests.support import environments
from tests.support.processes import free_port, run, run_profsync
from tests.support.traces import spans_in_xplane

LOOP = """
    import tensorflow as tf
    train = tf.function(lambda x: tf.matmul(x, x))
    train(tf.ones((8, 8)))
    tf.profiler.experimental.start("logs")
    for n in range(50):
        with annotate.step(n), annotate.span("forward", rows=8, tag="a,b"):
            train(tf.ones((8, 8)))
    tf.profiler.experimental.stop()
"""

JAX_LOOP = """
    import jax
    train = annotate.step()(annotate.span("forward", rows=8)(jax.jit(lambda x: x @ x)))
    with jax.profiler.trace("logs"):
        for _ in range(50):
            train(jax.numpy.ones((8, 8))).block_until_ready()
"""

PYTORCH_LOOP = """
    with annotate.span("before the import"):
        import torch
    train = annotate.step()(annotate.span('say "hi"', rows=8)(lambda x: x @ x))
    train(torch.ones(8, 8))
    with torch.profiler.profile() as profile:
        for _ in range(20):
            train(torch.ones(8, 8))
    import os
    os.mkdir("logs")
    profile.export_chrome_trace("logs/worker.pt.trace.json.gz")
"""

SERVING_SESSION = """
    import time
    import tensorflow as tf
    tf.profiler.experimental.server.start({port})
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        total = tf.reduce_sum(tf.random.uniform((8, 8)))
        graph.finalize()
        print("serving", flush=True)
        while True:
            with annotate.span("handle request", model="ranker"):
                session.run(total)
            time.sleep(0.01)
"""

ESTIMATOR = """
    import tensorflow as tf

    def model_fn(features, mode):
        scaled = features * tf.compat.v1.get_variable("weight", ())
        return tf.estimator.EstimatorSpec(mode, predictions=scaled, loss=tf.reduce_sum(scaled))

    def batches(count):
        return lambda: tf.data.Dataset.from_tensors([1.0, 2.0]).repeat(count)

    estimator = tf.estimator.Estimator(model_fn, "model")
    tf.profiler.experimental.start("logs")
    estimator.evaluate(batches(7), hooks=[annotate.step_hook("evaluate")])
    list(estimator.predict(batches(4), hooks=[annotate.step_hook("predict")]))
    with tf.Graph().as_default():
        one = tf.constant(1)
        with tf.compat.v1.train.MonitoredSession(hooks=[annotate.step_hook("monitored")]) as session:
            session.run(one), session.run(one)
    tf.profiler.experimental.stop()
"""


@pytest.fixture
def program(tmp_path):
    def command(generation, text):
        shutil.copy(importlib.util.find_spec("profsync.annotate").origin, tmp_path)
        (tmp_path / "program.py").write_text("import annotate\n" + textwrap.dedent(text))
        return [environments.python(generation), tmp_path / "program.py"]

    return command


def recorded(folder):
    paths = [*folder.glob("logs/**/*.xplane.pb"), *folder.glob("logs/**/*.trace.json.gz")]
    convert(paths[0], folder / "read.pb")
    return sorted(spans_in_xplane((folder / "read.pb").read_bytes()), key=lambda span: span.start_ps)


def named(spans, name):
    return [span for span in spans if span.name == name]


def surrounds(outer, inner):
    return 0 <= inner.start_ps - outer.start_ps <= outer.duration_ps - inner.duration_ps


def test_a_loop_of_50_steps_is_50_steps_in_the_newest_tensorboard(program, start_viewer, tmp_path):
    run(program("tf-newest", LOOP), cwd=tmp_path)
    spans = recorded(tmp_path)
    assert [span.args["step_num"] for span in named(spans, "step")] == list(range(50))
    assert [(span.args["rows"], span.args["tag"]) for span in named(spans, "forward")] == [(8, "a;b")] * 50

    viewer = start_viewer(tmp_path / "logs")
    (profile,) = viewer.runs()
    shown = [span["name"] for span in viewer.spans(profile) if span["name"].startswith("step")]
    assert sorted(shown) == sorted(f"step {n}" for n in range(50))


def test_jax_records_decorated_steps_and_ranges(program, tmp_path):
    run(program("jax", JAX_LOOP), cwd=tmp_path)
    spans = recorded(tmp_path)
    assert [span.args["step_num"] for span in named(spans, "step")] == list(range(50))
    assert [span.args["rows"] for span in named(spans, "forward")] == [8] * 50


def test_pytorch_records_steps_and_ranges_around_its_ops(program, tmp_path):
    run(program("torch", PYTORCH_LOOP), cwd=tmp_path)
    spans = recorded(tmp_path)
    steps = [span for span in spans if span.name.startswith("step")]
    assert [span.name for span in steps] == [f"step#{n}" for n in range(1, 21)]
    for step, inner, op in zip(steps, named(spans, "say 'hi'"), named(spans, "aten::mm"), strict=True):
        assert surrounds(step, inner) and surrounds(inner, op)


@pytest.mark.parametrize("generation", ["tf-2.2", "tf-2.3", "tf-2.15"])
def test_ranges_around_a_finalized_graph_show_in_a_capture_over_grpc(program, start_process, tmp_path, generation):
    port = free_port()
    start_process(program(generation, SERVING_SESSION.format(port=port))).wait_for_log("serving")
    flags = ["--host", f"127.0.0.1:{port}", "--duration", 500, "--spool", tmp_path / "spool", "--no-sidecar"]
    (tmp_path / "spool").mkdir()
    run_profsync("capture", *flags, "--logdir", tmp_path / "logs")

    spans = recorded(tmp_path)
    ranges = named(spans, "handle request")
    assert {span.args["model"] for span in ranges} == {"ranker"}
    assert all(any(surrounds(span, request) for request in named(spans, "SessionRun")) for span in ranges)


def test_the_hook_marks_one_step_a_batch_in_evaluate_predict_and_a_monitored_session(program, tmp_path):
    run(program("tf-2.15", ESTIMATOR), cwd=tmp_path)
    spans = recorded(tmp_path)
    for name, count in (("evaluate", 7), ("predict", 4), ("monitored", 2)):
        steps = named(spans, name)
        assert [span.args["step_num"] for span in steps] == list(range(count))
        assert all(any(surrounds(step, request) for request in named(spans, "SessionRun")) for step in steps)
