"""Cases of the accuracy benchmark on real workers, each recorded once.

A busy machine adds causes of its own, such as a real pause. So these are causes that leave their own marks in a trace,
and each must be among the diagnoses, though it need not lead them.
"""

import pytest

from benchmarks.accuracy import recording, scoring
from benchmarks.accuracy.cases import Case


@pytest.fixture(scope="module")
def recorder(tmp_path_factory):
    with recording.Recorder(tmp_path_factory.mktemp("accuracy")) as recorder:
        yield recorder


@pytest.mark.parametrize(
    "case",
    [Case("compile", 0), Case("compile", 1), Case("padding", 0), Case("model_load", 0), Case("input_pipeline", 0)],
    ids=lambda case: f"{case.incident}-{case.runtime}",
)
def test_planted_cause_is_diagnosed(recorder, case):
    answer = scoring.answer(recorder.record(case) / "capture", [case.incident])
    assert case.incident in [diagnosis["code"] for diagnosis in answer.said], answer
