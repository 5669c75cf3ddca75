"""The accuracy benchmark's judges have to be able to say no."""

from pathlib import Path

import pytest

from benchmarks.accuracy import cases, effects, scoring

TRACE = Path("case/after/trace")
SLOW_OP = {"cause": "slow_op", "runtime": "graph", "effect": "", "subjects": ["geo_lookup", "PyFunc"]}


def diagnosis(code, subject=None, confidence="high"):
    return {"code": code, "subject": subject, "confidence": confidence}


def result(*diagnoses, groups=1, error=None):
    return {"verdict": "", "error": error, "hosts": [{"host": "w", "diagnoses": diagnoses, "groups": [{}] * groups}]}


def calls(count, ms, kind="usual", first=0.0, queued_ms=0):
    starts = [first + number / 100 for number in range(count)]
    return [{"kind": kind, "due": at - queued_ms / 1000, "start": at, "end": at + ms / 1000} for at in starts]


@pytest.mark.parametrize(
    ("said", "right", "firm"),
    [
        ([diagnosis("slow_op", "net/geo_lookup/call")], True, True),
        ([diagnosis("slow_op", "net/block_2/MatMul")], False, True),
        ([diagnosis("slow_op", None, "low")], False, False),
        ([diagnosis("paused"), diagnosis("slow_op", "geo_lookup")], False, True),
        ([], False, False),
    ],
)
def test_only_the_first_diagnosis_counts_and_it_must_name_the_subject(said, right, firm):
    answer = scoring.judge_cause(SLOW_OP, result(*said), TRACE)
    assert (answer.right, answer.firm) == (right, firm)


def test_two_models_must_be_told_apart_and_not_diagnosed():
    truth = {"cause": "two_models", "runtime": "graph", "effect": ""}
    assert scoring.judge_cause(truth, result(groups=2), TRACE).right
    assert not scoring.judge_cause(truth, result(groups=1), TRACE).right
    assert not scoring.judge_cause(truth, result(diagnosis("input_size", None, "low"), groups=2), TRACE).right


def test_a_firm_diagnosis_of_a_healthy_worker_is_a_miss_wherever_it_stands():
    truth, doubtful = {"runtime": "jax", "neighbours": [0, 2]}, diagnosis("paused", None, "low")
    assert scoring.judge_health(truth, result(doubtful), TRACE).right
    assert not scoring.judge_health(truth, result(doubtful, diagnosis("saturated")), TRACE).right


@pytest.mark.parametrize(
    ("code", "right_for"), [(None, {"healthy"}), ("slower_than_base", {"slower"}), ("other", set())]
)
def test_a_gate_that_cannot_judge_is_right_about_neither_pair(code, right_for):
    said = result(error=code and {"code": code, "message": ""})
    truths = [{"cause": cause, "runtime": "graph", "effect": ""} for cause in cases.PAIRS]
    assert {truth["cause"] for truth in truths if scoring.judge_gate(truth, said, TRACE).right} == right_for


@pytest.mark.parametrize(("ms", "took"), [(60, True), (15, False)])
def test_a_plant_takes_only_if_clients_feel_it(ms, took):
    usual = calls(50, 4)
    assert effects.check("slow_op", {"calls": usual + calls(3, ms, "planted")})[0] == took
    paused = {"calls": usual + calls(5, 4, first=2, queued_ms=ms), "troubles": [[1.9, 2.1]]}
    assert effects.check("paused", paused)[0] == took


def test_a_worker_that_falls_behind_is_not_healthy():
    keeps_up, behind = {"calls": calls(50, 4)}, {"calls": calls(50, 4, queued_ms=200)}
    assert effects.check("healthy", keeps_up, keeps_up)[0]
    assert not effects.check("healthy", keeps_up, behind)[0]
