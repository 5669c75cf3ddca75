"""One suite for every kind of store."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from profsync.errors import Code, TraceError
from profsync.logdir.receipts import claim_slot, remove_old_slots

BIG = random.Random(0).randbytes(11 * 2**20)


def walked(store, skip=lambda folder: False):
    return {folder: sorted(files) for folder, files in store.walk("", skip=skip, on_error=pytest.fail)}


def test_what_was_put_is_listed_read_and_deleted(store):
    assert store.read("a/b") is None
    assert store.list("a").files == {}
    assert store.put("a/b", [b"one", b"two"], replace=False)
    assert store.put("a/c/d", [], replace=False)
    listing = store.list("a")
    assert ([entry.size for entry in listing.files.values()], listing.folders) == ([6], ["c"])
    assert (store.read("a/b"), store.read("a/c/d")) == (b"onetwo", b"")
    assert walked(store) == {"a": ["b"], "a/c": ["d"]}
    assert walked(store, skip=lambda folder: folder == "a/c") == {"a": ["b"]}
    store.delete("a/b")
    store.delete("a/b")
    assert store.read("a/b") is None


@pytest.mark.parametrize("name", ["with space", "100%", "é<b>#?&", "a+b=[c]"])
def test_an_odd_name_comes_back_as_it_went_in(store, name):
    store.put(f"{name}/{name}", [b"x"], replace=False)
    assert store.list("").folders == [name]
    (entry,) = store.list(name).files.values()
    assert (entry.name, b"".join(store.chunks(entry))) == (name, b"x")


@pytest.mark.parametrize("data", [b"small", BIG], ids=["small", "in parts"])
def test_a_taken_key_is_overwritten_only_on_request(store, data):
    store.put("key", [b"first"], replace=False)
    assert not store.put("key", [data], replace=False)
    assert store.read("key") == b"first"
    assert store.put("key", (data[at : at + 2**20] for at in range(0, len(data), 2**20)), replace=True)
    assert b"".join(store.chunks(store.list("").files["key"])) == data


def test_one_of_many_claimants_wins(store):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda n: store.claim("run/h.profsync.json", b"%d" % n), range(8)))
    assert won.count(True) == 1
    assert store.read("run/h.profsync.json") == b"%d" % won.index(True)


@pytest.mark.parametrize("data", [b"small", BIG], ids=["small", "in parts"])
def test_a_write_that_fails_midway_leaves_nothing(store, data):
    def failing():
        yield data
        yield data
        raise TraceError(Code.TRUNCATED, "changed", "wait")

    with pytest.raises(TraceError, match="changed"):
        store.put("run/key", failing(), replace=False)
    assert walked(store) == {}


def test_a_file_that_changed_since_it_was_listed_is_not_read_as_whole(store):
    store.put("key", [b"before"], replace=False)
    entry = store.list("").files["key"]
    store.put("key", [b"afterwards"], replace=True)
    with pytest.raises(TraceError, match="changed while"):
        list(store.chunks(entry))


def test_a_budget_is_shared_by_all_claimants_and_renewed_each_hour(store):
    with ThreadPoolExecutor(10) as pool:
        assert sum(pool.map(lambda n: bool(claim_slot(store, 3, f"pod-{n}", now=0)), range(10))) == 3
    assert claim_slot(store, 3, "pod", now=3600)
    remove_old_slots(store, now=86400 + 3600)
    assert len(store.list(".profsync/triggers").files) == 1
