"""Traces recorded from TF Serving 2.19.1, whose truth is known from its clients' logs. CI cannot record them again."""

import gzip
import json
from pathlib import Path

import pytest
from pytest import approx

from profsync.analysis.read import reading
from profsync.analysis.report import report
from profsync.analysis.slowest import slowest_request
from profsync.workers.kinds.tensorflow_metrics import metrics_between
from tests.analysis.scenes import codes

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def recorded(tmp_path):
    def unpack(name):
        path = tmp_path / "pod.xplane.pb"
        path.write_bytes(gzip.decompress((FIXTURES / "tf-serving" / f"{name}.xplane.pb.gz").read_bytes()))
        return path

    return unpack


def test_model_ids_name_the_groups_and_a_bigger_model_is_no_tail(recorded):
    (host,) = report(recorded("model-id")).hosts
    counts = {group.name: group.requests.count for group in host.groups}
    assert counts == {"mlp:1": 73, "rec:1": 42, "mlp:2": 8, "conv:1": 4}
    assert host.diagnoses == ()
    assert not any("enable_session_metadata" in text for text in host.unseen)


def test_version_that_loads_without_warmup_is_named_and_its_runs_are_not_requests(recorded):
    (host,) = report(recorded("version-load")).hosts
    assert host.requests.count == 344
    assert [(each.code, each.confidence) for each in host.diagnoses] == [("cold_start", "high"), ("model_load", "high")]
    assert host.diagnoses[0].count <= 5
    assert host.verdict == host.diagnoses[0].summary  # Its callers waited far longer than its slowest span.
    assert "tf_serving_warmup_requests" in host.diagnoses[0].advice
    assert any("enable_session_metadata" in text for text in host.unseen)


def test_pauses_are_found_also_where_no_request_was_open(recorded):
    (host,) = report(recorded("paused")).hosts
    (found,) = host.diagnoses
    assert (found.code, found.confidence, found.extra_ms) == ("paused", "high", approx(150, rel=0.1))
    assert len(found.offsets_ms) == 4


def test_requests_that_queued_behind_a_split_one_count_towards_it(recorded):
    found = report(recorded("batching-split")).hosts[0].diagnoses[0]
    assert (found.code, found.confidence) == ("input_size", "high")
    assert "6 of 82 requests" in found.summary and "1,000 rows" in found.evidence
    assert found.count > 6


def test_rest_request_is_seen_with_its_parsing(recorded):
    (host,) = report(recorded("mixed")).hosts
    assert host.diagnoses[0].code == "outside_model"
    assert "REST body" in host.verdict
    assert "failed_requests" not in codes(host)
    assert any("failed" in text for text in host.unseen)


def test_stored_metrics_name_the_models_and_count_the_failures(recorded, tmp_path):
    pages = (FIXTURES / f"tf-serving-metrics-{when}.txt.gz" for when in ("before", "after"))
    counted = metrics_between(*(gzip.decompress(page.read_bytes()).decode() for page in pages), 5)
    receipt = {"version": 1, "origin": "", "time": "", "capture": counted.for_receipt()}
    (tmp_path / "pod.profsync.json").write_text(json.dumps(receipt))
    (host,) = report(recorded("mixed").parent).hosts
    assert {group.name for group in host.groups} >= {"rec", "mlp", "conv"}
    assert "failed_requests" in codes(host)
    assert "failed calls" in host.verdict


def test_hunt_is_told_of_a_cold_start_that_no_span_shows(recorded):
    found = slowest_request(recorded("version-load"), threshold_ms=100)
    assert found.latency_ms < 100
    assert found.suspect == "cold_start"
    assert "may hide a request over 100 ms" in found.verdict


@pytest.mark.parametrize("name", ["batching-split", "mixed", "version-load"])
def test_trace_read_in_many_slices_gives_the_same_report(recorded, monkeypatch, name):
    (whole,) = report(recorded(name)).hosts
    monkeypatch.setattr(reading, "SLICE_ROWS", 512)
    (sliced,) = report(recorded(name)).hosts
    assert (sliced.requests, sliced.ops, sliced.batching) == (whole.requests, whole.ops, whole.batching)
    assert (sliced.groups, sliced.diagnoses) == (whole.groups, whole.diagnoses)
