"""One case of each cause of the accuracy benchmark, on real workers."""

import pytest

from benchmarks.accuracy import cases, recording, scoring

# A busy machine adds causes of its own, such as a real pause, so a case gets more than one recording.
RECORDINGS = 3


@pytest.fixture(scope="module")
def recorder(tmp_path_factory):
    with recording.Recorder(tmp_path_factory.mktemp("accuracy")) as recorder:
        yield recorder


def answers(recorder, cause, judge):
    """Yield the judgement of new recordings, until one is right."""
    for attempt in range(RECORDINGS):
        case = cases.Case(cause, cases.TUNING + attempt)
        if recorder.record(case)["took"]:
            yield (answer := judge(recorder.folder / case.name))
            if answer.right:
                return


@pytest.mark.parametrize("cause", cases.CAUSES)
def test_first_diagnosis_is_the_planted_cause(recorder, cause):
    found = list(answers(recorder, cause, scoring.cause))
    assert found and found[-1].right, found


def test_gate_catches_a_wider_layer(recorder):
    found = list(answers(recorder, "slower", scoring.gate))
    assert found and found[-1].right, found
