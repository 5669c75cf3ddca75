import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import profsync
from profsync.capturing.recording import whole_traces
from profsync.logdir.receipts import Receipt
from profsync.spool.captures import INTENT, Intent, Spool, State, is_held
from tests.support.folders import files, receipt
from tests.support.traces import FIXTURES, xplane_bytes

ABOUT = Receipt(origin="pod:capture/1#h", time="2026-12-25T09:05:09.000Z", labels={"model": "v2"})
TRACE = xplane_bytes()


def new_folder(spool, **fields):
    return Spool(spool).new_folder(Intent(id="1", run="run", host="h", about=ABOUT, **fields))


class FolderLife(RuleBasedStateMachine):
    """An owner, a worker and other processes take turns. What was decided is tracked apart from the folder's state."""

    def __init__(self):
        super().__init__()
        self.spool = Path(tempfile.mkdtemp())

    @initialize(hunting=st.booleans())
    def begin(self, hunting):
        self.owner = new_folder(self.spool, state=State.ON_TRIAL if hunting else State.RECORDING)
        self.path, self.about = self.owner.path, ABOUT
        self.wanted, self.cancelled = not hunting, False
        self.data = None
        self.worker_is_late = self.kept = self.released = self.removed = False

    @precondition(lambda self: self.path.exists() and self.data != TRACE)
    @rule(data=st.sampled_from([TRACE[:-9], TRACE]))
    def worker_writes(self, data):
        (self.path / "plugins/profile/run/h.xplane.pb").write_bytes(data)
        self.data = data

    @precondition(lambda self: self.owner)
    @rule(within=st.sampled_from([-1, 120]))
    def window_ends(self, within):
        self.owner.expect_files(within)
        self.worker_is_late = within > 0

    @precondition(lambda self: self.owner and self.data == TRACE)
    @rule(label=st.text("abc", max_size=200))
    def keep(self, label):
        about = replace(ABOUT, labels={"label": label})
        if self.cancelled:
            with pytest.raises(AssertionError, match="from discarded to kept"):
                self.owner.keep(about)
        else:
            self.owner.keep(about)
            self.about, self.wanted, self.kept = about, True, True

    @precondition(lambda self: self.owner)
    @rule()
    def cancel(self):
        self.owner.discard()
        self.wanted, self.cancelled, self.kept = False, True, False

    @precondition(lambda self: self.owner)
    @rule()
    def release(self):
        if self.kept:
            self.owner.release()
            self.owner, self.released = None, True
        else:
            with pytest.raises(AssertionError, match="to released"):
                self.owner.release()

    @precondition(lambda self: self.owner and self.data)
    @rule()
    def remove(self):
        self.owner.remove()
        self.owner, self.removed = None, True

    @precondition(lambda self: self.owner)
    @rule()
    def owner_dies(self):
        self.owner.leave()
        self.owner = None

    @rule()
    def sidecar_looks(self):
        adopted = list(Spool(self.spool).adopt(lambda folder: bool(whole_traces(folder))))
        is_orphan = not (self.owner or self.released or self.removed)
        if is_orphan and self.wanted and self.data == TRACE:
            (self.owner,) = adopted
            assert self.owner.intent.about == self.about
        else:
            assert adopted == []
            self.removed |= is_orphan and (self.data == TRACE or not self.worker_is_late)

    @rule()
    def command_tidies(self):
        Spool(self.spool).tidy()
        is_orphan = not (self.owner or self.released)
        self.removed |= is_orphan and not self.worker_is_late and not (self.wanted and self.data)

    @invariant()
    def it_is_there_until_someone_may_remove_it(self):
        assert self.path.exists() != self.removed

    @invariant()
    def a_scan_gets_only_what_is_wanted_and_has_no_owner(self):
        if not self.removed:
            assert is_held(self.path, adopting=False) == bool(self.owner or not self.wanted)
            assert is_held(self.path, adopting=True) != self.released

    @invariant()
    def version_0_1_would_agree(self):
        if not (self.removed or self.released):
            assert json.loads((self.path / INTENT).read_bytes())["keep"] is self.wanted

    def teardown(self):
        if getattr(self, "owner", None):
            self.owner.leave()
        shutil.rmtree(self.spool)


TestFolderLife = FolderLife.TestCase
TestFolderLife.settings = settings(max_examples=120, stateful_step_count=12, derandomize=True, deadline=None)


@pytest.fixture
def left_by_0_1(spool):
    """Version 0.1 was killed three times: after a window, after a hunt's window, and during a window."""
    return shutil.copytree(FIXTURES / "spool-v1", spool, dirs_exist_ok=True)


def test_a_sidecar_finishes_what_version_0_1_recorded_and_discards_the_rest(left_by_0_1, logs, start_sidecar):
    start_sidecar(left_by_0_1, logs).wait_until(lambda: not files(left_by_0_1))
    assert files(logs) == [f"plugins/profile/recorded/serving-0.{end}" for end in ("profsync.json", "xplane.pb")]
    assert receipt(logs, "serving-0", "plugins/profile/recorded")["labels"] == {"model": "v2"}


def test_sync_ships_only_what_version_0_1_wanted(left_by_0_1, logs):
    assert [host.run for host in profsync.sync(left_by_0_1, logs).shipped] == ["recorded"]


@pytest.mark.parametrize("finisher", ["sidecar", "sync"])
def test_an_orphan_keeps_its_labels_and_its_chrome_trace(spool, logs, start_sidecar, finisher):
    folder = new_folder(spool, chrome_trace=True)
    folder.save("h", ".xplane.pb", [TRACE])
    folder.leave()
    if finisher == "sync":
        profsync.sync(spool, logs)
    else:
        start_sidecar(spool, logs).wait_until(lambda: not files(spool))
    shipped = receipt(logs, "h")
    assert (shipped["labels"], sorted(shipped["files"])) == ({"model": "v2"}, ["h.trace.json.gz", "h.xplane.pb"])


def test_a_folder_whose_intent_is_damaged_is_shipped_like_any_run(spool, logs):
    folder = new_folder(spool)
    folder.save("h", ".xplane.pb", [TRACE])
    folder.leave()
    (folder.path / INTENT).write_text("{")
    Spool(spool).tidy()
    assert [host.run for host in profsync.sync(spool, logs).shipped] == ["run"]
