"""The causes that only the vitals tell, each beside its look-alike."""

import pytest
from pytest import approx

from profsync.vitals import Vital
from tests.analysis.scenes import LAYERS, grown, host_in, request, served, stopped, told, traffic

BUSY = (1000, 2000)  # The second in which requests take four times as long.


def count(usually, while_busy):
    """A count of milliseconds that rises by so many cores."""
    start, end = BUSY
    return lambda now: usually * now + (while_busy - usually) * (min(max(now, start), end) - start)


def slow_for_a_second():
    return served(lambda index: grown(4) if BUSY[0] <= index * 20 < BUSY[1] else LAYERS)


QUIET = {Vital.ON_CORE: count(0.16, 0.16), Vital.WAITING_FOR_CORE: count(0, 0), Vital.NODE_BUSY: count(0.2, 0.2)}
WAITING = QUIET | {Vital.WAITING_FOR_CORE: count(0, 0.5)}


@pytest.mark.parametrize(
    ("vitals", "subject", "advice"),
    [
        (WAITING | {Vital.NODE_BUSY: count(0.2, 2)}, "neighbour", "off this node"),
        (WAITING | {Vital.THROTTLED: count(0, 0.5)}, "cpu_limit", "raise the CPU limit"),
        (
            {Vital.ON_CORE: count(0.16, 1.9), Vital.WAITING_FOR_CORE: count(0, 12), Vital.NODE_BUSY: count(0.2, 2)},
            "threads",
            "fewer requests at once",
        ),
    ],
    ids=["neighbour", "limit", "threads"],
)
def test_waiting_for_a_core_is_named_with_whose_fault_it_is(tmp_path, vitals, subject, advice):
    host = host_in(tmp_path, slow_for_a_second(), vitals, cpus=2)
    (found,) = host.diagnoses
    assert (found.code, found.confidence, found.subject) == ("cpu_starved", "high", subject)
    assert (found.count, advice in found.advice) == (approx(50, abs=4), True)
    assert host.slowest[0].waiting_for_core_ms > host.slowest[0].latency_ms / 2


@pytest.mark.parametrize(
    ("faults", "kernel", "named"),
    [(40, 0.45, True), (300, 0.45, False), (0.1, 0.45, False), (40, 0.02, False)],
    ids=["slow faults", "quick faults", "other work in the kernel", "little time in the kernel"],
)
def test_page_faults_are_named_only_if_they_took_the_time(tmp_path, faults, kernel, named):
    memory = {Vital.ON_CORE: count(0.16, 0.64), Vital.NODE_BUSY: count(0.2, 0.7)}
    memory |= {Vital.PAGE_FAULTS: count(0, faults), Vital.IN_KERNEL: count(0.01, kernel)}
    memory[Vital.RESIDENT] = count(0, 4096 * faults)
    host = host_in(tmp_path, slow_for_a_second(), QUIET | memory, cpus=2)
    assert (told(host) == [("page_faults", "low")]) == named
    assert [check.outcome == "found" for check in host.checked if check.code == "page_faults"] == [named]


@pytest.mark.parametrize("slow_ms", [15, 60])
def test_page_faults_that_are_slow_all_the_time_leave_a_slow_op_its_place(tmp_path, slow_ms):
    spans = served(lambda index: LAYERS | ({"net/layer_1/expand": slow_ms} if index % 15 == 7 else {}))
    memory = {Vital.ON_CORE: count(1, 1), Vital.PAGE_FAULTS: count(50, 50), Vital.IN_KERNEL: count(0.8, 0.8)}
    host = host_in(tmp_path, spans, QUIET | memory | {Vital.RESIDENT: count(2**18, 2**18)}, cpus=2)
    assert (told(host)[0], host.diagnoses[0].count) == (("slow_op", "high"), len(range(7, host.requests.count, 15)))


def test_the_same_trace_on_a_quiet_machine_rules_it_out(tmp_path):
    host = host_in(tmp_path, slow_for_a_second(), QUIET, cpus=2)
    assert [check.outcome for check in host.checked if check.code == "cpu_starved"] == ["ruled_out"]


def test_a_sidecar_that_sees_only_the_node_is_unsure_and_says_how_to_know(tmp_path):
    host = host_in(tmp_path, slow_for_a_second(), {Vital.NODE_PRESSURE: count(0.02, 0.95)})
    assert (told(host), "--pod" in host.diagnoses[0].advice) == ([("cpu_starved", "low")], True)


@pytest.mark.parametrize("seen", [QUIET, {}], ids=["process", "node"])
def test_cores_that_a_hypervisor_took_are_named_and_no_op_is_blamed(tmp_path, seen):
    node = {Vital.NODE_BUSY: count(0.2, 0.2), Vital.NODE_STOLEN: count(0, 1.2)}
    (found,) = host_in(tmp_path, slow_for_a_second(), seen | node, cpus=2).diagnoses
    assert (found.code, found.subject, found.confidence) == ("cpu_starved", "hypervisor", "high")
    assert "burstable" in found.advice


def test_steal_is_named_though_it_hit_only_a_few_requests(tmp_path):
    spans = served(lambda index: grown(12) if index in (55, 65, 75, 85) else LAYERS, count=300)
    host = host_in(tmp_path, spans, QUIET | {Vital.NODE_STOLEN: count(0, 1.8)}, cpus=2)
    assert [(found.subject, found.count) for found in host.diagnoses] == [("hypervisor", 4)]
    assert host.slowest[0].waiting_for_core_ms > host.slowest[0].latency_ms / 2


def test_requests_that_all_sleep_lose_nothing_to_a_hypervisor(tmp_path):
    spans = served(lambda index: LAYERS | {"lookup": 100})
    host = host_in(tmp_path, spans, {Vital.NODE_BUSY: count(1, 1), Vital.NODE_STOLEN: count(1, 1)})
    assert "cpu_starved" not in dict(told(host))


@pytest.mark.parametrize(("busy", "is_stolen"), [(0.1, True), (14, False)], ids=["most of the node", "a little of it"])
def test_a_pause_is_the_hypervisors_only_if_it_took_most_of_the_node(tmp_path, busy, is_stolen):
    spans = stopped(traffic(900), [1050, 1150, 1250], 120)
    found = host_in(tmp_path, spans, {Vital.NODE_BUSY: count(busy, busy), Vital.NODE_STOLEN: count(0, 1)}).diagnoses[0]
    assert (found.code, "burstable" in found.advice, "swapping" in found.advice) == ("paused", is_stolen, not is_stolen)


def test_a_pinned_server_on_a_big_idle_node_has_no_neighbours(tmp_path):
    helpers = QUIET | {Vital.WAITING_FOR_CORE: count(0.1, 0.1), Vital.NODE_BUSY: count(3.2, 3.2)}
    assert told(host_in(tmp_path, served(), helpers, cpus=4, node_cpus=64)) == []


def test_a_little_stolen_time_hides_no_slow_op(tmp_path):
    spans = served(lambda index: LAYERS | ({"net/layer_1/expand": 60} if index % 30 == 15 else {}))
    assert told(host_in(tmp_path, spans, QUIET | {Vital.NODE_STOLEN: count(0.02, 0.02)}, cpus=2)) == [
        ("slow_op", "high")
    ]


def test_an_op_that_uses_no_cpu_while_it_is_slow_is_blocked(tmp_path):
    spans = served(lambda index: LAYERS | ({"net/layer_1/expand": 60} if index % 30 == 15 else {}))
    host = host_in(tmp_path, spans, QUIET, cpus=2)
    assert told(host) == [("slow_op", "high")]
    assert host.slowest[0].blocked_ms > 50


def test_growth_all_over_proves_no_bigger_input_while_the_cores_are_full(tmp_path):
    spans = served(lambda index: grown(5) if index % 20 == 7 else LAYERS)
    full = QUIET | {Vital.ON_CORE: count(1.9, 1.9), Vital.NODE_BUSY: count(2, 2)}
    assert ("input_size", "high") in told(host_in(tmp_path, spans, QUIET, cpus=2))
    assert ("input_size", "high") not in told(host_in(tmp_path, spans, full, cpus=2))


def test_growth_all_over_in_one_spell_may_be_the_machine(tmp_path):
    spans = served(lambda index: grown(5) if index in (100, 103, 106, 109, 112) else LAYERS)
    assert told(host_in(tmp_path, spans, QUIET, cpus=2)) == [("input_size", "low")]


def test_short_stalls_in_one_op_prove_nothing_while_the_cores_are_full(tmp_path):
    spans = served(lambda index: LAYERS | ({"net/layer_1/expand": 14} if index % 15 == 7 else {}))
    full = QUIET | {Vital.ON_CORE: count(1.9, 1.9), Vital.NODE_BUSY: count(2, 2)}
    assert ("slow_op", "high") in told(host_in(tmp_path, spans, QUIET, cpus=2))
    assert ("slow_op", "high") not in told(host_in(tmp_path, spans, full, cpus=2))


@pytest.mark.parametrize(
    ("took", "rejected", "expected"),
    [
        (lambda now: 1, lambda now: 0, []),
        (lambda now: 1, lambda now: int(now % 500 == 0), [("queued", "high")]),
        (lambda now: 300 if now else 1, lambda now: 0, [("queued", "high")]),
    ],
    ids=["answered", "rejected", "late"],
)
def test_empty_calls_show_a_queue_before_the_runtime(tmp_path, took, rejected, expected):
    spans = [event._replace(track=event.track.replace("python", "grpcpp_sync_ser")) for event in served(every=6)]
    assert told(host_in(tmp_path, spans, {Vital.EMPTY_CALL: took, Vital.REJECTED: rejected})) == expected


def test_long_stalls_in_one_op_are_named_though_the_cores_are_full(tmp_path):
    spans = served(lambda index: LAYERS | ({"net/layer_1/expand": 60} if index % 30 == 15 else {}))
    full = QUIET | {Vital.ON_CORE: count(1.9, 1.9), Vital.NODE_BUSY: count(2, 2)}
    assert ("slow_op", "high") in told(host_in(tmp_path, spans, full, cpus=2))


def test_one_long_op_between_rare_requests_is_no_pause(tmp_path):
    spans = served(lambda index: LAYERS | ({"net/layer_1/expand": 150} if index == 15 else {}), count=30, every=400)
    together = request(98, 12_500, LAYERS, client=1) + request(99, 12_501, LAYERS, client=2)
    assert told(host_in(tmp_path, spans + together)) == [("slow_op", "high")]


def test_a_slow_op_in_the_request_that_happens_to_come_first_is_no_cold_start(tmp_path):
    spans = served(lambda index: LAYERS | ({"net/layer_1/expand": 200} if index == 0 else {}))
    assert told(host_in(tmp_path, spans, QUIET, cpus=2)) == [("slow_op", "high")]
