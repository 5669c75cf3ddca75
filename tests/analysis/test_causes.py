from pytest import approx

from profsync.analysis.slowest import SlowestRequest, slowest_request
from tests.analysis.scenes import (
    MODEL,
    batch,
    batched_request,
    cause_of,
    host_of,
    request,
    says,
    session_run,
    span,
    traffic,
    work,
    write,
)


def steady(count=20):
    """Requests of 4.1 ms that are over before 1,000 ms."""
    return traffic(count, jitter=0)


def test_verdict_names_the_op_that_is_slow_in_a_few_requests(tmp_path):
    host = host_of(tmp_path, traffic(200, jitter=0, slow={index: {"embed": 100} for index in (10, 60, 110, 160)}))
    assert says(host.verdict, "embed", "100 ms", "4 of 200", "104 ms", "4.1 ms")


def test_cause_is_the_op_that_grew_and_not_the_largest_op(tmp_path):
    host = host_of(tmp_path, traffic(40, {"large": 50, "small": 1}, jitter=0, slow={9: {"small": 30}}))
    assert cause_of(host.slowest[0]) == ("op", "small")


def test_op_that_only_slow_requests_run_is_their_cause(tmp_path):
    host = host_of(tmp_path, traffic(40, slow={9: {"fallback": 30}}))
    assert cause_of(host.slowest[0]) == ("op", "fallback")


def test_op_beside_the_critical_path_adds_no_more_than_the_request_lost(tmp_path):
    spans = []
    for index, side in enumerate([1, 1, 1, 1, 80]):
        spans += [session_run(index + 1, index * 100, max(side, 50)), *work(index + 1, index * 100, {"main": 50})]
        spans += work(index + 1, index * 100, {"side": side}, "tf_Compute/1")
    cause = host_of(tmp_path, spans).slowest[0].cause
    assert (cause.name, cause.extra_ms, cause.total_ms) == ("side", 30, 80)


def test_stall_with_nothing_running_is_a_wait(tmp_path):
    slowest = host_of(tmp_path, [*steady(), *request(900, 1000, MODEL, wait=50.1)]).slowest[0]
    assert cause_of(slowest) == ("wait", "idle")
    assert slowest.cause.extra_ms == approx(50)


def test_time_in_the_executor_is_told_from_time_outside_it(tmp_path):
    visit = span("ExecutorState::Process", 1000, 40, "tf_Compute/0", _ct=2, _c=900)
    assert cause_of(host_of(tmp_path, [*steady(), session_run(900, 1000, 41), visit]).slowest[0]) == (
        "wait",
        "executor",
    )


def test_requests_held_up_by_a_slow_op_name_it_and_the_verdict_blames_the_op(tmp_path):
    culprit = request(900, 1000, {**MODEL, "embed": 100})
    victims = [each for client in (1, 2, 3) for each in request(900 + client, 1001, MODEL, wait=105, client=client)]
    host = host_of(tmp_path, [*steady(), *culprit, *victims])
    assert (*cause_of(host.slowest[0]), host.slowest[0].cause.behind) == ("wait", "other work", "embed")
    assert [(cause.name, cause.count) for cause in host.tail] == [("embed", 1), ("other work", 3)]
    assert says(host.verdict, "embed", "99.5 ms", "1 of 24")
    assert host.diagnoses[0].count == 4


def batches(waits):
    spans = []
    for index, wait in enumerate(waits):
        spans += batched_request(index + 1, index * 200, wait + 2.2, 0)
        spans += batch(index + 1, index * 200 + wait, {"dense": 2}, rows=1, padded=1)
    return spans


def test_long_wait_for_a_batch_is_the_cause(tmp_path):
    host = host_of(tmp_path, batches([1] * 10 + [80]))
    assert (*cause_of(host.slowest[0]), host.slowest[0].cause.extra_ms) == ("wait", "batch", 79)


def test_wait_that_every_request_has_is_the_answer_when_none_stands_out(tmp_path):
    host = host_of(tmp_path, batches([50] * 11))
    assert says(host.verdict, "batch", "50 ms", "all 11")
    assert (cause_of(host.slowest[0]), host.tail) == (("wait", "batch"), ())


def test_request_that_is_slower_all_over_is_not_blamed_on_one_op(tmp_path):
    host = host_of(tmp_path, [*steady(), *request(900, 1000, {op: 20 * each for op, each in MODEL.items()})])
    assert (host.diagnoses[0].code, host.diagnoses[0].count) == ("input_size", 1)


def test_one_long_stall_does_not_hide_the_cause_that_cost_more(tmp_path):
    slow = {index: {"embed": 100} for index in range(10, 300, 30)}
    verdict = host_of(tmp_path, [*traffic(300, slow=slow), *request(900, 5000, MODEL, wait=400)]).verdict
    assert says(verdict, "embed", "100 ms", "10 of 301", "399 ms")


def test_verdict_says_when_it_counted_only_the_slowest(tmp_path):
    host = host_of(tmp_path, traffic(1000, {"embed": 1}, slow={index: {"embed": 50} for index in range(450)}))
    assert "at least 200 of 1,000" in host.verdict


def test_hunt_gets_a_verdict_only_over_its_threshold(tmp_path):
    path = write(tmp_path, traffic(100, jitter=0, slow={40: {"dense_1": 30}}))
    assert slowest_request(path, threshold_ms=35) == SlowestRequest(100, approx(34.1), approx(51), None)
    verdict = slowest_request(path, threshold_ms=34).verdict
    assert verdict.startswith("The slowest request took 34.1 ms.") and "op dense_1 added 30 ms" in verdict


def test_hunt_is_told_the_largest_part_of_a_request_that_has_no_faster_peer(tmp_path):
    verdict = slowest_request(write(tmp_path, request(1, 0, {"a": 1, "b": 200})), threshold_ms=100).verdict
    assert "its largest part is op b (200 ms)" in verdict


def test_window_with_only_leftovers_has_no_slowest_request(tmp_path):
    assert slowest_request(write(tmp_path, work(9, 0, {"cut": 500})), threshold_ms=1) == SlowestRequest(0)
