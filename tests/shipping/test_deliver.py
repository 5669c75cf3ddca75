import pytest

from profsync.child import ChildRunner
from profsync.errors import Code
from profsync.limits import GIB
from profsync.logdir.layout import Run
from profsync.logdir.parcel import Item, Parcel
from profsync.logdir.receipts import Receipt
from profsync.shipping.deliver import Policy, deliver
from profsync.store.folder import FolderStore
from tests.support.folders import put, receipt
from tests.support.traces import trace_json_gz_bytes


class ContainerKilled(BaseException):
    pass


class Deadly(ChildRunner):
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
            ship(child=Deadly(GIB))
    assert ship(child=Deadly(GIB)).derive_error.code is Code.OUT_OF_MEMORY
    assert ship().derive_error is None
    assert "h.xplane.pb" in receipt(logs, "h")["files"]
