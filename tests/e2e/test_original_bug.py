"""TensorBoard's own Capture button, against a worker whose disk it cannot see: no trace viewer, until the sidecar."""

import secrets

import pytest


@pytest.fixture
def logdir():
    """A relative logdir, which the worker takes from its own working directory. Workers outlive a test."""
    return f"logs-{secrets.token_hex(4)}"


def test_tensorflow_2_2_in_its_own_tensorboard_gains_the_trace_viewer_there_and_in_the_newest(
    worker, start_viewer, start_sidecar, logdir, tmp_path
):
    serving = worker("tf-2.2")
    viewers = [start_viewer(logdir, generation, cwd=tmp_path) for generation in ("tf-2.2", "tf-newest")]

    assert "successfully" in viewers[0].press_capture(serving.address)["result"]
    (run,) = viewers[0].runs()
    assert len(viewers[0].tools(run)) == 4
    assert [viewer.trace_tool(run) for viewer in viewers] == [None, None]

    start_sidecar(serving.cwd / logdir, tmp_path / logdir, host=serving.address)

    for viewer in viewers:
        viewer.wait_for_trace(run)
        assert viewer.runs() == [run]
        assert viewer.hosts(run) == ["127.0.0.1"]
        assert len(viewer.requests(run)) > 10
    assert len(viewers[0].tools(run)) == 5


@pytest.mark.parametrize("generation", ["tf-2.2", "tf-2.15"])
def test_the_newest_tensorboards_button_gives_a_trace_viewer_only_with_the_sidecar(
    worker, start_viewer, start_sidecar, logdir, tmp_path, generation
):
    serving = worker(generation)
    viewer = start_viewer(logdir, cwd=tmp_path)

    assert "successfully" in viewer.press_capture(serving.address)["result"]
    assert not any(viewer.trace_tool(run) for run in viewer.runs())

    # One run waited in the spool for the sidecar, and the other is made while it watches.
    start_sidecar(serving.cwd / logdir, tmp_path / logdir, host=serving.address)
    viewer.press_capture(serving.address)

    viewer.wait_until(lambda: len(viewer.runs()) == 2, "both runs", timeout=60)
    for run in viewer.runs():
        viewer.wait_for_trace(run)
        assert viewer.hosts(run) == [f"127.0.0.1_{serving.port}"]
        assert len(viewer.requests(run)) > 10


def test_tensorboard_2_2_lists_a_nested_run(worker, start_viewer, start_sidecar, tmp_path):
    serving = worker("tf-2.2")
    spool = serving.private_spool()
    start_viewer(spool.worker_path / "models" / "ranker", "tf-2.2").press_capture(serving.address)
    for marker in spool.path.rglob("*.tfevents.*"):
        marker.unlink()  # Only this release leaves one, and profsync must not depend on it.

    start_sidecar(spool.path, tmp_path, host=serving.address)
    viewer = start_viewer(tmp_path, "tf-2.2")

    (run,) = viewer.wait_until(viewer.runs, "a run", timeout=60)
    assert run.startswith("models/ranker/")
    viewer.wait_for_trace(run)
    assert len(viewer.requests(run)) > 10
