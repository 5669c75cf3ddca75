"""Finding a server's processes on this machine."""

import socket
import sys

import pytest

from profsync.workers import machine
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
