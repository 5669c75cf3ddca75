"""A process dies after each write of each kind of delivery in turn, and the next one must end where it would have."""

import hashlib
import itertools
import json
import math
import shutil
from contextlib import suppress

import pytest

import profsync
from profsync.errors import Code, LogdirError
from profsync.logdir.hostfiles import HostFiles, SourceFile
from profsync.logdir.layout import Run
from profsync.logdir.prune import prune
from profsync.logdir.receipts import Receipt
from profsync.shipping.deliver import deliver
from profsync.shipping.derive import Formats
from profsync.shipping.imports import import_files
from profsync.store.folder import FolderStore
from tests.support.folders import RUN, files, put
from tests.support.ranks import recorded, timed
from tests.support.traces import spans_in_xplane, trace_json_gz_bytes, xplane_bytes

pytestmark = pytest.mark.slow

LATE = {f"{timed('late', 2)}.pt.trace.json.gz": recorded(0.5, 1)}
EARLY = {f"{timed('early', 3)}.pt.trace.json.gz": recorded(0, 0)}
JSON = {f"{RUN}/h.trace.json.gz": trace_json_gz_bytes()}
XPLANE = {f"{RUN}/h.xplane.pb": xplane_bytes(5)}


class Mortal:
    """Once `writes_left` are used up, nothing more is written or removed, not even to tidy up."""

    def __init__(self, monkeypatch):
        self.writes_left = math.inf
        for name in ("_put", "delete"):
            monkeypatch.setattr(FolderStore, name, self._counted(getattr(FolderStore, name)))

    def _counted(self, write):
        def counted(*args):
            self.writes_left -= 1
            if self.writes_left < 0:
                raise LogdirError(Code.LOGDIR_UNAVAILABLE, "the process is dead", "")
            return write(*args)

        return counted


@pytest.fixture
def mortal(monkeypatch):
    for wait in ("QUIET_IF_FRAMED", "QUIET", "LONGEST_QUIET"):
        monkeypatch.setattr(f"profsync.shipping.queue.{wait}", 0)
    monkeypatch.setattr("profsync.shipping.shipper._THREADS", 1)
    return Mortal(monkeypatch)


def in_run(traces):
    return {f"{RUN}/{name}": data for name, data in traces.items()}


def sync(top):
    profsync.sync(top / "spool", top / "logs")


def sync_and_remove(top):
    profsync.sync(top / "spool", top / "logs", remove_shipped=True)


def sync_both_formats(top):
    profsync.sync(top / "spool", top / "logs", chrome_trace=True)


def mend_in_place(top):
    if not (top / "logs").exists():
        shutil.copytree(top / "spool", top / "logs")
    profsync.sync(top / "logs", top / "logs")


def mirror(top):
    profsync.sync(top / "spool", top / "first")
    profsync.sync(top / "first", top / "logs")


def import_all(top):
    import_files(sorted((top / "spool").iterdir(), reverse=True), top / "logs", name="run")


def capture(top):
    for path in sorted((top / "spool").iterdir(), reverse=True):
        host, suffix = path.name.split(".pt", 1)
        made = HostFiles(host, (SourceFile.of_file(path, f".pt{suffix}"),), Receipt(origin="pod", time=""))
        deliver(FolderStore(top / "logs"), Run("", "run"), made, Formats())


# How it is shipped, what was shipped before and has left the spool, and what is shipped now.
DELIVERIES = {
    "an xplane and its vitals": (sync_and_remove, {}, XPLANE | {f"{RUN}/h.vitals.json": b"{}"}),
    "both formats": (sync_both_formats, {}, XPLANE),
    "json": (sync_and_remove, {}, JSON),
    "a real xplane over a derived one": (sync, JSON, JSON | XPLANE),
    "a file that grew": (sync, XPLANE, {key: data * 2 for key, data in XPLANE.items()}),
    "ranks together": (sync, {}, LATE | EARLY),
    "the earliest rank last": (sync_and_remove, LATE, EARLY),
    "the earliest rank first": (sync_and_remove, EARLY, LATE),
    "ranks in place": (mend_in_place, {}, in_run(LATE | EARLY)),
    "a mirror of ranks": (mirror, LATE, EARLY),
    "imported ranks": (import_all, {}, LATE | EARLY),
    "captured ranks": (capture, {}, LATE | EARLY),
}


def outcome(top):
    """What the spool and the logdir hold, and what a prune leaves of that."""
    logs, found = top / "logs", {}
    for key in files(logs):
        data = (logs / key).read_bytes()
        if key.endswith(".xplane.pb"):
            found[key] = spans_in_xplane(data)
        elif key.endswith(".profsync.json"):
            receipt = json.loads(data)
            for name, record in receipt["files"].items():
                assert record["sha256"] == hashlib.sha256((logs / key).with_name(name).read_bytes()).hexdigest(), name
            derived = {name: record["derived"] for name, record in receipt["files"].items()}
            found[key] = [derived, *(receipt[field] for field in ("complete", "events", "zero_ns", "outline"))]
        else:
            found[key] = data
    prune(FolderStore(logs), keep=0, older_than=None, min_age=0, dry_run=False, now=4e9)
    return found, files(top / "spool"), files(logs / "plugins")


@pytest.mark.parametrize("kind", DELIVERIES)
def test_a_death_after_any_write_is_made_good_by_the_next_pass(mortal, tmp_path, kind):
    ship, earlier, now = DELIVERIES[kind]
    top = tmp_path / "top"

    def prepare():
        shutil.rmtree(top, ignore_errors=True)
        for traces in (earlier, now):
            shutil.rmtree(top / "spool", ignore_errors=True)
            for key, data in traces.items():
                put(top / "spool", key, data)
            if traces and traces is earlier:
                ship(top)

    prepare()
    ship(top)
    wanted = outcome(top)
    assert wanted[0] and not wanted[2]

    for writes in itertools.count(1):
        prepare()
        mortal.writes_left = writes
        with suppress(LogdirError):
            ship(top)
        has_died, mortal.writes_left = mortal.writes_left < 0, math.inf
        if not has_died:
            break
        ship(top)
        assert outcome(top) == wanted, f"after {writes} writes"
    assert writes > 2
