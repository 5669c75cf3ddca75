import threading

from profsync.threads import OneAtATime
from tests.support.processes import wait_until


def test_no_second_try_starts_while_one_hangs_and_its_late_result_is_taken_once():
    answers, calls = threading.Event(), []

    def work():
        calls.append(1)
        answers.wait(60)
        return "late"

    tries = OneAtATime("test")
    tries.run(work, wait=0.05)
    tries.run(work, wait=0.05)
    assert (tries.has_hung(0.05), tries.take()) == (True, None)
    answers.set()
    assert wait_until(tries.take).result() == "late"
    assert (tries.take(), tries.has_hung(0), calls) == (None, False, [1])


def test_a_failure_stands_until_a_later_try_has_ended():
    answers, tries = threading.Event(), OneAtATime("test")
    tries.run(lambda: 1 / 0, wait=None)
    tries.run(lambda: answers.wait(60))
    assert isinstance(tries.error(), ZeroDivisionError)
    answers.set()
    wait_until(lambda: not tries.is_running())
    assert tries.error() is None
