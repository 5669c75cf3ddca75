"""The accuracy benchmark's judges have to be able to say no."""

from pathlib import Path

import pytest
from pytest import approx

from benchmarks.accuracy import effects, scoring


def diagnosis(code, subject=None, confidence="high"):
    return {"code": code, "subject": subject, "confidence": confidence}


def calls(count, ms, kind="usual", first=0.0):
    starts = [first + number / 100 for number in range(count)]
    return [{"kind": kind, "due": at, "start": at, "end": at + ms / 1000} for at in starts]


def judged(causes, *said, hit_ms=40):
    seen = {
        "calls": calls(50, 4) + calls(3, hit_ms, "slow_op") + calls(3, 40, "input_size"),
        "subjects": {"slow_op": ["geo_lookup", "PyFunc"]},
        "troubles": {},
        "alone_s": 0.001,
    }
    return scoring.judge(causes, seen, {"verdict": "", "hosts": [{"host": "w", "diagnoses": said}]}, Path())


LOOKUP = diagnosis("slow_op", "net/geo_lookup/call")


@pytest.mark.parametrize(
    ("said", "named", "firm", "firmly_wrong"),
    [
        ([LOOKUP], True, True, False),
        ([LOOKUP | {"confidence": "low"}], True, False, False),
        ([LOOKUP, diagnosis("paused", None, "low")], True, True, False),
        ([LOOKUP, diagnosis("paused")], True, True, True),
        ([diagnosis("paused", None, "low"), LOOKUP], False, False, False),
        ([diagnosis("slow_op", "net/block_2/MatMul")], False, False, True),
        ([], False, False, False),
    ],
)
def test_one_cause_must_lead_with_its_subject_and_every_firm_diagnosis_is_scored(said, named, firm, firmly_wrong):
    answer = judged(["slow_op"], *said)
    assert (answer.named, answer.firm, answer.firmly_wrong) == (named, firm, firmly_wrong)


def test_two_causes_must_both_be_named_in_any_order():
    assert judged(["slow_op", "input_size"], diagnosis("input_size"), LOOKUP).firm
    assert not judged(["slow_op", "input_size"], LOOKUP).named


def test_what_follows_from_a_cause_is_not_wrong_but_is_not_the_answer():
    answer = judged(["saturated"], diagnosis("cpu_starved"))
    assert (answer.named, answer.wrong) == (False, [])


def test_any_diagnosis_of_a_healthy_worker_is_wrong_but_an_unsure_one_is_counted_apart():
    unsure = diagnosis("paused", None, "low")
    assert (len(judged([], unsure).wrong), judged([], unsure).firmly_wrong) == (1, False)
    assert judged([], unsure, diagnosis("saturated")).firmly_wrong


@pytest.mark.parametrize(("hit_ms", "size"), [(5, "slight"), (8, "doubling"), (13, "large")])
def test_clients_clocks_decide_a_causes_size(hit_ms, size):
    assert judged(["slow_op"], hit_ms=hit_ms).size == size


def test_a_trouble_is_measured_on_the_requests_that_met_it():
    seen = {"calls": calls(50, 4) + calls(5, 60, first=2), "troubles": {"paused": [[1.9, 2.1]]}}
    assert effects.times_as_long("paused", seen) == approx(15)
    assert effects.times_as_long("paused", seen | {"troubles": {"paused": [[1, 1.1]]}}) == 1
