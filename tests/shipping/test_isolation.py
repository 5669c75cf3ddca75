import os

import pytest

from profsync.errors import Code, TraceError
from profsync.limits import GIB, MIB
from profsync.logdir.layout import Run
from profsync.logdir.parcel import Item, Parcel
from profsync.logdir.receipts import Receipt
from profsync.shipping.deliver import Policy, deliver
from profsync.shipping.isolation import Isolation, default_memory_cap
from profsync.store.folder import FolderStore
from tests.support.folders import put, receipt
from tests.support.traces import trace_json_gz_bytes


def test_the_child_runs_at_low_priority():
    assert Isolation(GIB).call("os:nice", 0) >= min(os.nice(0) + 10, 19)


def test_the_child_cannot_pass_its_memory_cap():
    with pytest.raises(TraceError, match="memory cap of 100 MiB"):
        Isolation(100 * MIB).call("builtins:bytearray", 200 * MIB)


@pytest.mark.parametrize(("limit", "cap"), [(str(384 * MIB), 256 * MIB), ("max", GIB), (str(64 * GIB), GIB)])
def test_the_cap_stays_below_the_containers_limit(tmp_path, limit, cap):
    (tmp_path / "memory.max").write_text(limit + "\n")
    assert default_memory_cap(tmp_path) == cap


class ContainerKilled(BaseException):
    pass


class Deadly(Isolation):
    """A child that takes the whole container with it."""

    def call(self, *args, **options):
        raise ContainerKilled


def test_a_file_that_has_killed_the_container_twice_is_set_aside(tmp_path, logs, monkeypatch):
    monkeypatch.setattr("profsync.shipping.deliver._RISKY_BYTES", 0)
    trace = put(tmp_path, "trace", trace_json_gz_bytes())

    def ship(**policy):
        parcel = Parcel("h", (Item.of_file(trace, ".trace.json.gz"),), Receipt(origin="pod", time=""))
        return deliver(FolderStore(logs), Run("", "run"), parcel, Policy(**policy))

    assert ship(derive=False).underived
    for _ in range(2):
        with pytest.raises(ContainerKilled):
            ship(isolation=Deadly(GIB))
    assert ship(isolation=Deadly(GIB)).derive_error.code is Code.OUT_OF_MEMORY
    assert ship().derive_error is None
    assert "h.xplane.pb" in receipt(logs, "h")["files"]
