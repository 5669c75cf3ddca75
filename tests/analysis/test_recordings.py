"""The answer on each small recording whose truth is known. A rule that changes one must do so on purpose.

Those named serving- are from TF Serving 2.19.1, with no vitals, and those named vitals- from the accuracy benchmark.
"""

import shutil

import pytest

from profsync.analysis.report import report
from tests.analysis.scenes import assert_possible
from tests.support.traces import FIXTURES

RECORDINGS = FIXTURES / "recordings"
# The firm diagnoses, in order, each with words that its subject must hold.
ANSWERS = {
    "serving-batching-healthy": [],
    "serving-tower-v1": [],
    "serving-tower-v2": [],
    "serving-neighbour": [],  # Only vitals would show the neighbours.
    "serving-big-k-level3": [("slow_op", "TopKV2")],
    "serving-rest-queue": [("queued", "rest_api_num_threads"), ("batch_wait", "batch_timeout_micros")],
    "serving-shared-batch-thread": [("interference", "image")],
    "serving-slower-version": [("new_version", "tower:2")],
    "serving-two-causes": [("batch_wait", "batch_timeout_micros"), ("outside_model", "")],
    "vitals-neighbours": [("cpu_starved", "neighbour")],
    "vitals-paused": [("paused", "")],
    "vitals-new-version": [("new_version", "")],
    "vitals-queue-after-load": [("model_load", "")],
    "vitals-saturated-by-a-bigger-model": [("saturated", "inter_op"), ("interference", "")],
    "vitals-interference": [("interference", "")],
    "vitals-short-pauses": [("paused", "")],
    "vitals-ops-grow-beside-neighbours": [("cpu_starved", "neighbour")],
    "keras-fit": [("input_pipeline", "IteratorGetNext")],
    "tf-data-loop": [("input_pipeline", "IteratorGetNext")],
    "tf-data-background": [("input_pipeline", "IteratorGetNext")],
    "onnxruntime-first-run": [("cold_start", "")],
    # These were written by programs, in the shape of a GPU's trace.
    "gpu-first-launch": [("cold_start", "GPU:0")],
    "expert-parallel": [("communication", "")],
    "first-prefill-is-long": [("prefill_stall", "")],
    "one-stalled-step": [("straggler", "rank1"), ("input_pipeline", "DataLoader")],
    "lock-waits": [],
}


@pytest.fixture
def recording(tmp_path):
    def unpack(name):
        shutil.unpack_archive(RECORDINGS / f"{name}.tar.xz", tmp_path / name, filter="data")
        files = list((tmp_path / name).iterdir())
        return files[0] if len(files) == 1 else tmp_path / name

    return unpack


@pytest.mark.parametrize("name", ANSWERS)
def test_the_answer_is_the_truth(recording, name):
    result = report(recording(name))
    firm = [found for found in result.hosts[0].diagnoses if found.confidence == "high"]
    assert [found.code for found in firm] == [code for code, _ in ANSWERS[name]]
    assert all(words in (found.subject or "") for found, (_, words) in zip(firm, ANSWERS[name], strict=True))
    assert firm or not result.hosts[0].diagnoses
    assert_possible(result)


@pytest.mark.parametrize("name", ["two-ranks", "kernels-outlive-span"])
def test_random_events_get_possible_figures(recording, name):
    assert_possible(report(recording(name)))


@pytest.mark.parametrize(("name", "outcome"), [("serving-neighbour", "not_checked"), ("vitals-paused", "ruled_out")])
def test_waiting_for_a_core_is_ruled_out_only_by_vitals(recording, name, outcome):
    (check,) = (check for check in report(recording(name)).hosts[0].checked if check.code == "cpu_starved")
    assert (check.outcome, "vitals" in (check.needs or "")) == (outcome, outcome == "not_checked")


def test_level_3_is_not_advised_at_level_3(recording):
    assert "tracer-level" not in report(recording("serving-big-k-level3")).hosts[0].diagnoses[0].advice


def test_rest_is_given_its_own_setting(recording):
    advice = report(recording("serving-rest-queue")).hosts[0].diagnoses[0].advice
    assert ("--rest_api_num_threads" in advice, "grpc" in advice) == (True, False)


def test_requests_that_met_slow_page_faults_are_not_said_to_have_a_bigger_input(recording):
    (host,) = report(recording("vitals-page-faults")).hosts
    assert [(found.code, found.confidence) for found in host.diagnoses] == [("page_faults", "low")]
    assert [check.outcome for check in host.checked if check.code == "input_size"] == ["not_checked"]


@pytest.mark.parametrize(
    ("pair", "change"), [("same-model-faster-cores", "unclear"), ("slower-model-faster-cores", "slower")]
)
def test_the_gate_tells_a_models_speed_from_its_cores(recording, pair, change):
    folder = recording(f"vitals-{pair}")
    comparison = report(folder / "new", against=folder / "base").comparison
    assert (comparison.change, comparison.loop_slower_by < -0.15) == (change, True)
    assert report(folder / "base", against=folder / "new", fail_if_slower="10%").error is None


def test_the_gate_fails_a_model_whose_main_op_does_half_as_much_again(recording):
    result = report(recording("serving-tower-v2"), against=recording("serving-tower-v1"), fail_if_slower="10%")
    assert result.error.code == "slower_than_base"
