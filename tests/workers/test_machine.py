"""Finding a server's processes on this machine, and following them."""

import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from profsync.workers import kernel, machine, speed
from profsync.workers.address import Address

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /proc")


def test_a_server_is_seen_by_its_port_but_not_by_the_same_port_of_another_machine(worker):
    serving = worker("tf-newest")
    port = int(serving.address.rpartition(":")[2])

    (process,) = machine.see(Address("127.0.0.1", port)).look.processes

    assert f"Pid:\t{serving.pid}\n" in process.status
    assert machine.see(Address("serving.example", port)) is None


def test_what_only_forwards_a_port_is_not_taken_for_the_server():
    with socket.create_server(("127.0.0.1", 0)) as forward:
        assert machine.see(Address("127.0.0.1", forward.getsockname()[1])) is None


def test_the_busiest_thread_is_the_one_that_ran_most_since_it_was_last_asked_for():
    times, found = kernel.ThreadTimes(), []
    for first, second in ((900, 10), (910, 50), (990, 60), (990, 60)):
        times.add({"first": f"{first} 0 0", "second": f"{second} 0 0"})
        found.append(times.busiest())
    assert found == [None, "second", "first", None]


def test_the_loop_runs_on_the_cpu_asked_for_if_that_was_allowed_and_then_lets_go(monkeypatch):
    allowed = os.sched_getaffinity(0)
    if len(allowed) < 2:
        pytest.skip("it takes two CPUs")
    first, last = min(allowed), max(allowed)
    monkeypatch.setattr(speed, "_run", lambda: os.sched_getaffinity(0))

    def run(given, cpu):
        os.sched_setaffinity(0, given)
        return speed.Loop().nanoseconds_on(cpu), os.sched_getaffinity(0)

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(run, allowed, last).result() == ({last}, allowed)
        assert thread.submit(run, {first}, last).result() == (None, {first})
