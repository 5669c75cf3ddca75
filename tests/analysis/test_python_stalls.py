"""What the middleware's marks say of a Python server's queues and holds."""

from profsync.vitals import Vital
from tests.analysis.scenes import host_in, span, told


def served(index, start, wait=0.0, *waiting_in):
    """A request that waits, inside some spans, and then runs an op for 5 ms."""
    track, own = f"request {index}", {"_ct": 0, "_c": index + 1}
    return [
        span("POST /predict", start, wait + 5.2, track, _r=1, _pt=0, _p=index + 1),
        *(span(name, start + 0.01 * depth, wait - 0.02 * depth, track, **own) for depth, name in enumerate(waiting_in)),
        span("profsync.turn", start + wait, 5.1, "worker", **own),
        span("aten::addmm", start + wait, 5, "worker"),
    ]


def test_a_wait_for_a_pool_is_no_work_of_the_handler_that_awaits_it(tmp_path):
    waits = ("waiting for a thread of anyio, which has 1", "app.py(9): handle")
    spans = [event for index in range(100) for event in served(index, 6 * index, 80, *waits)]
    assert told(host_in(tmp_path, spans)) == [("queued", "high")]


def test_a_thread_that_had_no_core_is_not_blamed_for_holding_the_gil(tmp_path):
    spans = [event for index in range(30) for event in served(index, 100 * index, 70 * (index == 15))]
    spans.append(span("GIL held by app.py(4): tidy on thread chores", 1500, 70, "sampler"))

    def machine(waiting, busy):
        return {
            Vital.ON_CORE: lambda now: 0.1 * now,
            Vital.WAITING_FOR_CORE: lambda now: waiting * min(max(now - 1500, 0), 80),
            Vital.NODE_BUSY: lambda now: busy * now,
        }

    assert told(host_in(tmp_path, spans, machine(0, 0.1), cpus=2)) == [("gil", "high")]
    assert [code for code, _ in told(host_in(tmp_path, spans, machine(1, 2), cpus=2))] == ["cpu_starved"]
