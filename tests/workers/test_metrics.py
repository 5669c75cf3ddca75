import gzip
import json
from pathlib import Path

import pytest

from profsync.workers.kinds.tensorflow_metrics import BOUNDS, metrics_between
from profsync.workers.metrics import ModelLoad, Total, stored_metrics

# From TF Serving 2.19.1, some seconds apart, while three models were called.
BEFORE, AFTER = (
    gzip.decompress((Path(__file__).parents[1] / f"fixtures/tf-serving-metrics-{when}.txt.gz").read_bytes()).decode()
    for when in ("before", "after")
)


def histogram(name, labels, counts_by_ms):
    def up_to(bound):
        return sum(count for ms, count in counts_by_ms.items() if ms * 1000 < float(bound))

    bounds = (*(f"{bound * 1e6:g}" for bound in BOUNDS), "+Inf")
    lines = [f':tensorflow:serving:{name}_bucket{{{labels},le="{bound}"}} {up_to(bound)}\n' for bound in bounds]
    total = sum(ms * 1000 * count for ms, count in counts_by_ms.items())
    return "".join(lines) + f":tensorflow:serving:{name}_sum{{{labels}}} {total:g}\n"


def requests(counts_by_ms, api="Predict"):
    return histogram("request_latency", f'model_name="m",API="{api}",entrypoint="GRPC"', counts_by_ms)


def calls(model, status, count):
    return f':tensorflow:serving:request_count{{model_name="{model}",status="{status}"}} {count}\n'


def test_real_pages_give_each_models_calls_failures_and_times():
    change = metrics_between(BEFORE, AFTER, 4.0)
    rec, mlp, conv = change.models
    assert [(model.name, model.succeeded, model.failed) for model in change.models] == [
        ("rec", 101, {}),
        ("mlp", 72, {"INVALID_ARGUMENT": 18}),
        ("conv", 24, {}),
    ]
    assert (rec.request.ms, rec.runtime.ms, conv.request.ms) == (366.956, 354.182, 329.914)
    assert (conv.rest_requests, mlp.rest_requests, sum(bucket.count for bucket in mlp.latency)) == (10, 0, 72)
    assert (change.restarted, change.loads, change.graph_builds, change.batch_queue) == (False, (), 0, Total())


def test_what_first_appears_in_the_window_counts_from_nothing():
    change = metrics_between("", AFTER, 1.0)
    assert ModelLoad("/srv/tfs/models/mlp/2", 2, True, 514.468) in change.loads
    assert (change.graph_builds, change.graph_build_ms, change.graph_optimization_ms) == (12, 4391.261, 4336.355)
    queued = histogram("batching_session:queuing_latency", 'thread_pool_name=""', {5: 4})
    assert metrics_between("", queued, 1.0).batch_queue.ms == 20


@pytest.mark.parametrize("after", [BEFORE, calls("rec", "OK", 58) + calls("new", "OK", 1)])
def test_after_a_restart_only_the_new_servers_calls_count(after):
    change = metrics_between(AFTER, after, 1.0)
    assert (change.restarted, change.models[0].name, change.models[0].succeeded) == (True, "rec", 58)


@pytest.mark.parametrize("earlier", [0, 10**4, 10**6, 10**9])
def test_the_true_time_lies_within_the_stated_error_however_coarse_the_sums(earlier):
    (model,) = metrics_between(requests({7: earlier}), requests({7: earlier + 100, 300: 1}), 1.0).models
    assert model.request.count == 101
    assert abs(model.request.ms - 1000) <= model.request.error_ms < 400


def test_health_probes_are_not_requests():
    assert metrics_between("", requests({1: 5}, api="") + calls("m", "OK", 5), 1.0).models == ()


def test_made_up_model_names_neither_swell_the_receipt_nor_displace_a_real_model():
    page = "".join(calls(f"{number}\n" + "x" * 9999, "NOT_FOUND", 9) for number in range(500)) + calls("m", "OK", 1)
    change = metrics_between("", page, 1.0)
    assert (change.models[0].name, len(change.models) + change.models_left_out) == ("m", 501)
    assert len(json.dumps(change.for_receipt())) < 20_000


def test_it_comes_back_from_a_receipt_as_it_went_in():
    change = metrics_between(requests({}), requests({1: 2, 10**9: 1}) + AFTER, 1.0)
    capture = json.loads(json.dumps(change.for_receipt(), allow_nan=False))
    capture["server_metrics"]["added_later"] = 1
    assert stored_metrics(capture) == change


@pytest.mark.parametrize("stored", [None, [], "text", {}, {"seconds": 1, "models": [{"name": 5}]}])
def test_a_receipt_without_sound_metrics_has_none(stored):
    assert stored_metrics({"server_metrics": stored}) is None
