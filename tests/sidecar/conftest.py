import pytest

from tests.support.standins import StandInWorker


@pytest.fixture
def stand_in():
    with StandInWorker() as worker:
        yield worker
