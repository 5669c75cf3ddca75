"""What holds of all the rules and their advice."""

import dataclasses
import random
import re

import pytest

from profsync.analysis.diagnose import arbiter, straggler
from profsync.analysis.diagnose.advice import TABLE, advice_for
from profsync.analysis.diagnose.rules import all_rules
from profsync.analysis.diagnose.setup import Kind
from profsync.analysis.present import manual
from profsync.analysis.report import report
from profsync.vitals import Vital
from profsync.workers.server import Throttling
from tests.analysis.scenes import (
    LAYERS,
    assert_possible,
    batch,
    batched_request,
    codes,
    grown,
    host_in,
    served,
    span,
    stopped,
    told,
    write,
    write_run,
)
from tests.support.gpu_loops import training

CAUSES = {(rule.code, form) for rule in all_rules() for form in rule.words}
CAUSES |= {("straggler", form) for form in straggler.WORDS}


def test_every_cause_has_advice_and_an_entry_in_the_manual_and_no_advice_is_for_none():
    assert [cause for cause in CAUSES if not advice_for(*cause, ~Kind(0))] == []
    assert set(manual.entries()) == {code for code, _ in CAUSES}
    named = {name for code, form in CAUSES for name in (code, f"{code}/{form}")}
    assert {name for row in TABLE for name in row.causes.split()} - named == set()


@pytest.mark.parametrize("kind", [Kind.PYTORCH, Kind.JAX, Kind.ONNX_RUNTIME, Kind.VLLM, Kind.SGLANG])
def test_only_tensorflow_is_told_tensorflows_settings(kind):
    of_any_server = [cause for cause in CAUSES if cause[0] != "input_pipeline"]  # Any loop can read from tf.data.
    advice = " ".join(text for cause in of_any_server for text in advice_for(*cause, kind))
    assert re.findall(r"\S*(?:tensorflow|\btf\.|grpc_max|rest_api|SavedModel)\S*", advice, re.IGNORECASE) == []


@pytest.mark.parametrize(
    ("flags", "named", "unnamed"),
    [
        ({"port": "8500"}, "--tensorflow_intra_op_parallelism", "--tensorflow_session_parallelism"),
        ({"tensorflow_session_parallelism": "64"}, "--tensorflow_session_parallelism", "--tensorflow_intra"),
        ({"platform_config_file": "true"}, "session_config", "--tensorflow_"),
        ({"tensorflow_intra_op_parallelism": "2", "tensorflow_inter_op_parallelism": "2"}, "limit", "parallelism"),
    ],
    ids=["none", "session", "config file", "already so"],
)
def test_advice_on_threads_fits_the_flags_that_tf_serving_has(tmp_path, flags, named, unnamed):
    spans = stopped(served(count=600, every=2), [200.3, 501.1, 903.7], 85)
    spans = [event._replace(track=event.track.replace("python", "grpcpp_sync_ser")) for event in spans]
    host = host_in(tmp_path, spans, flags=flags, cpus=64, cpu_limit=2, throttling=Throttling(1.2, 12, 3, 270))
    advice = host.diagnoses[0].advice
    assert (named in advice, unnamed in advice) == (True, False), advice


def test_a_rule_that_raises_costs_only_its_own_answer(tmp_path, monkeypatch):
    rules = [dataclasses.replace(r, find=lambda case: 1 / 0) if r.code == "paused" else r for r in all_rules()]
    monkeypatch.setattr(arbiter, "all_rules", lambda: rules)
    (host,) = report(write(tmp_path, served(lambda index: grown(15) if index % 40 == 7 else LAYERS))).hosts
    assert (told(host), "rule_failed" in codes(host)) == ([("input_size", "high")], True)
    assert [check.outcome for check in host.checked if check.code == "paused"] == ["not_checked"]


def any_requests(dice):
    other = {f"vision/conv_{index}/Conv2D": dice.choice([0.01, 3]) for index in range(3)}
    troubles = [LAYERS | {dice.choice(list(LAYERS)): dice.choice([3, 300])}, grown(dice.choice([2, 30])), other]
    often = dice.choice([0, 0.05, 0.5])
    spans = served(
        lambda _: dice.choice(troubles) if dice.random() < often else LAYERS,
        count=dice.choice([1, 2, 6, 40, 90]),
        every=dice.choice([0.3, 5, 30]),
    )
    return stopped(spans, [dice.uniform(0, 400) for _ in range(dice.choice([0, 0, 4]))], dice.choice([20, 500]))


def any_batches(dice):
    spans = []
    for index in range(1, dice.choice([2, 6, 40])):
        wait, length, rows = dice.choice([0, 0.1, 40]), dice.choice([0.01, 2, 90]), dice.randint(1, 4)
        spans += batch(index, index * 50 + wait, {"dense": length}, rows=rows, padded=dice.choice([4, 64]))
        for client in range(rows):
            spans += batched_request(index, index * 50, wait + length + 0.2, f"{index % 3} {client}")
    return spans


def odd_events(dice):
    """They belong to no request, or stand in one by chance."""
    names = ["tf.function-graph_building", "save/RestoreV2:RestoreV2", "load_batch", "stray:MatMul", "Python GC"]
    tracks = ["python 0", "tf_Compute/0", "periodic_function/1"]
    return [
        span(dice.choice(names), dice.uniform(0, 500), dice.choice([0, 1, 80, 5000]), dice.choice(tracks))
        for _ in range(dice.choice([0, 0, 3]))
    ]


def any_vitals(dice):
    def count(cores):
        rate, wobble = dice.choice(cores), dice.choice([0, 0, 30])  # A thread that ends takes its counts with it.
        return lambda now: rate * now + wobble * dice.random()

    vitals = {name: count([0, 0.3, 2, 9]) for name in (Vital.ON_CORE, Vital.WAITING_FOR_CORE, Vital.NODE_BUSY)}
    vitals |= {Vital.THROTTLED: count([0, 1]), Vital.NODE_PRESSURE: count([0, 0.4, 1])}
    vitals[Vital.NODE_STOLEN] = count([0, 0.05, 3])
    vitals |= {Vital.EMPTY_CALL: lambda now: dice.choice([1, 1, 400]), Vital.REJECTED: lambda now: now == 100}
    return {name: lambda now, at=at: float(at(now)) for name, at in vitals.items() if dice.random() < 0.7}


@pytest.mark.parametrize("seed", range(40))
def test_any_mix_of_causes_and_odd_events_gets_possible_figures(tmp_path, seed):
    dice = random.Random(seed)
    spans = dice.choice([any_requests, any_requests, any_batches])(dice) + odd_events(dice)
    vitals = any_vitals(dice) if dice.random() < 0.6 else None
    run = write_run(tmp_path, spans, vitals, cpus=dice.choice([None, 2]), cpu_limit=dice.choice([None, 0.5]))
    assert_possible(report(run, html=tmp_path / "report.html" if seed % 8 == 0 else None))


@pytest.mark.parametrize("seed", range(12))
def test_any_ranks_get_possible_figures(tmp_path, seed):
    dice = random.Random(seed)
    for rank in range(dice.randint(1, 3)):
        training(dice, dice.choice([1, 3, 8]), dice.choice([2, 30]), rank).write(tmp_path)
    assert_possible(report(tmp_path))


def test_the_median_of_an_even_count_lies_between_the_middle_two(tmp_path):
    spans = [span("SessionRun", 100 * index, length, _r=1) for index, length in enumerate([1, 2, 4, 9])]
    assert host_in(tmp_path, spans).requests.p50_ms == 3
