import os
import tempfile

from profsync.spool.cap import SpoolCap
from profsync.spool.scan import Source
from profsync.store.folder import FolderStore
from tests.support import environments
from tests.support.folders import RUN, files, put

KILOBYTE = b"x" * 1000


def test_only_profile_files_are_counted_and_dropped(spool):
    others = ["checkpoints/model.ckpt", "events.out.tfevents.1.h", f"{RUN}/events.out.tfevents.2.h", ".git/x.xplane.pb"]
    others += ["w.pt", "w.ckpt.index"]  # Named like the trace beside them.
    for key in others:
        put(spool, key, KILOBYTE * 10, age=900)
    profiles = [f"{RUN}/h.xplane.pb.tmp.1_2", "w.pt.trace.json", f"{RUN}/h.xplane.pb", f"{RUN}/new.xplane.pb"]
    for number, key in enumerate(profiles):
        put(spool, key, KILOBYTE, age=100 - number)
    cap = SpoolCap(Source(FolderStore(spool)), 2500)
    assert [entry.key for entry in cap.enforce([], set).files] == profiles[:2]
    assert (files(spool), cap.used, cap.is_nearly_full) == (sorted(others + profiles[2:]), 2000, False)


def test_what_the_logdir_has_goes_before_what_is_older(spool):
    put(spool, f"{RUN}/old.xplane.pb", KILOBYTE, age=100)
    put(spool, f"{RUN}/shipped.xplane.pb", KILOBYTE)
    store = FolderStore(spool)
    SpoolCap(Source(store), 1500).enforce([], lambda: [store.list(RUN).files["shipped.xplane.pb"]])
    assert files(spool) == [f"{RUN}/old.xplane.pb"]


def test_another_users_files_neither_stop_captures_nor_push_out_profsyncs_own():
    if os.geteuid():
        environments.lacking("acting as another user needs root")
    with tempfile.TemporaryDirectory() as spool:
        os.chmod(spool, 0o777)
        put(spool, f"{RUN}/button.xplane.pb", KILOBYTE * 5)
        put(spool, f".profsync/own/{RUN}/h.xplane.pb", KILOBYTE, age=100).parent.chmod(0o777)
        cap = SpoolCap(Source(FolderStore(spool)), 2000)
        os.setresuid(65534, 65534, 0)
        try:
            drops = cap.enforce([], set)
        finally:
            os.setresuid(0, 0, 0)
        assert (drops.files, cap.used, cap.is_nearly_full) == ({}, 1000, False)
        assert "cannot be removed" in drops.obstacle.message
        assert "one uid" in drops.obstacle.fix
