import hashlib
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from profsync.logdir.hostfiles import HostFiles, SourceFile
from profsync.logdir.layout import Run
from profsync.logdir.publish import RunFolder, write_now
from profsync.logdir.receipts import Receipt
from profsync.store.folder import FolderStore
from tests.support.folders import RUN, put

XPLANE, CHROME, MEMORY = ".xplane.pb", ".trace.json.gz", ".memory_profile.json.gz"


@pytest.fixture
def publish(tmp_path):
    numbers = itertools.count()

    def publish(store, contents, *, origin="a", derived=()):
        items = [
            SourceFile.of_file(put(tmp_path, f"source/{next(numbers)}", data), suffix, derived=suffix in derived)
            for suffix, data in contents.items()
        ]
        files = HostFiles("h", tuple(items), Receipt(origin=origin, time="t"))
        return write_now(store, RunFolder(store, Run("", "run")).publish(files))

    return publish


@pytest.fixture
def folder(tmp_path):
    return FolderStore(tmp_path / "logs")


def held(store):
    entries = store.list(RUN).files
    return {name: store.read(entry.key) for name, entry in entries.items() if not name.endswith(".profsync.json")}


def test_the_receipt_records_each_file_and_a_second_time_changes_nothing(store, publish):
    publish(store, {CHROME: b"json", XPLANE: b"pb"}, derived=[XPLANE])
    receipt = json.loads(store.read(f"{RUN}/h.profsync.json"))
    assert (receipt["version"], receipt["complete"]) == (1, True)
    assert {name: (f["size"], f["sha256"], f["derived"]) for name, f in receipt["files"].items()} == {
        "h" + CHROME: (4, hashlib.sha256(b"json").hexdigest(), False),
        "h" + XPLANE: (2, hashlib.sha256(b"pb").hexdigest(), True),
    }
    before = store.list(RUN)
    assert publish(store, {CHROME: b"json"}).written == ()
    assert store.list(RUN) == before


def test_many_origins_under_one_name_each_keep_their_files_together(store, publish):
    with ThreadPoolExecutor(6) as pool:
        placed = list(
            pool.map(lambda n: publish(store, {XPLANE: b"x%d" % n, MEMORY: b"m%d" % n}, origin=str(n)), range(6))
        )
    assert len({placement.host for placement in placed}) == 6
    assert held(store) == {
        p.host + suffix: b"%s%d" % (tag, n)
        for n, p in enumerate(placed)
        for suffix, tag in ((XPLANE, b"x"), (MEMORY, b"m"))
    }


def test_different_data_from_one_origin_becomes_another_host_with_all_its_files(folder, publish):
    publish(folder, {XPLANE: b"one", MEMORY: b"same"})
    assert publish(folder, {XPLANE: b"two", MEMORY: b"same"}).host == "h__2"
    assert publish(folder, {XPLANE: b"two", MEMORY: b"same"}).written == ()
    assert held(folder) == {
        "h" + XPLANE: b"one",
        "h" + MEMORY: b"same",
        "h__2" + XPLANE: b"two",
        "h__2" + MEMORY: b"same",
    }


def test_the_same_trace_from_another_origin_is_not_kept_twice(folder, publish):
    publish(folder, {XPLANE: b"one"})
    assert publish(folder, {XPLANE: b"one", MEMORY: b"m"}, origin="copy").host == "h"


def test_an_equal_small_file_does_not_join_two_origins(folder, publish):
    publish(folder, {XPLANE: b"one", MEMORY: b"same"})
    assert publish(folder, {CHROME: b"two", MEMORY: b"same"}, origin="b").host == "h__2"


def test_files_with_no_receipt_are_joined_and_never_replaced(folder, publish):
    put(Path(folder.location), f"{RUN}/h.overview_page.pb", b"from the button")
    put(Path(folder.location), f"{RUN}/h{XPLANE}", b"real")
    assert publish(folder, {CHROME: b"json", XPLANE: b"derived"}, derived=[XPLANE]).host == "h"
    assert publish(folder, {XPLANE: b"another"}).host == "h__2"
    assert held(folder)["h" + XPLANE] == b"real"


def test_a_real_xplane_replaces_a_derived_one_and_not_the_reverse(folder, publish):
    publish(folder, {CHROME: b"json", XPLANE: b"derived"}, derived=[XPLANE])
    assert not publish(folder, {XPLANE: b"real"}).receipt.files["h" + XPLANE].derived
    publish(folder, {CHROME: b"json", XPLANE: b"derived"}, derived=[XPLANE])
    assert held(folder) == {"h" + CHROME: b"json", "h" + XPLANE: b"real"}


def test_a_file_that_only_grew_replaces_its_beginning_and_what_was_derived_from_that(folder, publish):
    publish(folder, {XPLANE: b"begin", CHROME: b"derived"}, derived=[CHROME])
    publish(folder, {XPLANE: b"begin and end"})
    assert held(folder) == {"h" + XPLANE: b"begin and end"}


@pytest.mark.parametrize("text", [b"{", b'{"version": 2}', b"[]"])
def test_a_receipt_that_cannot_be_read_still_holds_its_name(folder, publish, text):
    taken = put(Path(folder.location), f"{RUN}/h.profsync.json", text)
    assert publish(folder, {XPLANE: b"x"}).host == "h__2"
    assert taken.read_bytes() == text


def test_stale_caches_go_and_other_hosts_keep_theirs(folder, publish):
    for name in ("ALL_HOSTS.op_stats.pb", "h.SSTABLE", "h.metadata.SSTABLE", ".cached_tools.json", "other.SSTABLE"):
        put(Path(folder.location), f"{RUN}/{name}", b"cache")
    publish(folder, {XPLANE: b"x"})
    assert sorted(held(folder)) == ["h" + XPLANE, "other.SSTABLE"]


class Crash(BaseException):
    pass


class Crashing(FolderStore):
    """After `left` writes, it does nothing more, like a killed process."""

    def __init__(self, root, left):
        super().__init__(root)
        self.left = left

    def _put(self, *args, **options):
        self.left -= 1
        if self.left < 0:
            raise Crash
        return super()._put(*args, **options)

    def delete(self, key):
        if self.left < 0:
            raise Crash
        super().delete(key)


@pytest.mark.parametrize("writes", range(4))
def test_a_crash_after_any_write_is_mended_by_the_next_try(folder, publish, writes):
    contents = {CHROME: b"json", XPLANE: b"derived"}
    with pytest.raises(Crash):
        publish(Crashing(Path(folder.location), writes), contents, derived=[XPLANE])
    receipt = publish(folder, contents, derived=[XPLANE]).receipt
    assert receipt.complete
    assert {name: record.derived for name, record in receipt.files.items()} == {"h" + CHROME: False, "h" + XPLANE: True}
    assert held(folder) == {"h" + CHROME: b"json", "h" + XPLANE: b"derived"}
