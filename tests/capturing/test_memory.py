"""The memory guard: on made-up readings, and on real TensorFlow."""

import sys
import time

import psutil
import pytest

import profsync
from profsync.capturing.memory import LeftBehind, MemoryGuard, Pace, Room
from profsync.limits import GIB, MIB
from profsync.vitals import SUFFIX, Vital, read_vitals
from profsync.workers.server import Server
from profsync.workers.watch import Watch


class Readings(Watch):
    def resident(self, at, mib, on_core_ms=None):
        self.add(at, {Vital.RESIDENT: mib * MIB} | ({} if on_core_ms is None else {Vital.ON_CORE: on_core_ms}))
        return self


def guard_of(watch, room_mib, collecting_mib=None, on_core=None, earlier=None):
    guard = MemoryGuard(Room.of(None, room_mib and room_mib * MIB), None, watch, earlier)
    guard.pace = None if collecting_mib is None else Pace(collecting_mib * MIB, 0, on_core)
    return guard


@pytest.mark.parametrize(
    ("collecting", "on_core_ms", "ends"),
    [
        (0, 0, 4),  # Big tensors: 50 MiB a second fill 200 in 4 s.
        (40, 500, 2),  # Small ops: collecting takes 50 a second more, with the margin.
        (40, 1500, 1),  # The same, at three times the traffic of the trial.
        (None, 0, 200 / 300),  # Nothing is known, so collecting may take five times as much.
    ],
)
def test_the_window_ends_before_growth_and_collecting_pass_the_room(collecting, on_core_ms, ends):
    watch = Readings().resident(0, 1000, 0)
    guard = guard_of(watch, 224, collecting, on_core=500)  # 24 MiB are kept in reserve.
    watch.resident(0.5, 1025, on_core_ms / 2)
    assert guard.ends_by(0) == pytest.approx(ends - 0.05)


def test_one_allocation_at_the_start_is_no_trend():
    watch = Readings().resident(0, 1000)
    guard = guard_of(watch, 200, 0)
    watch.resident(0.02, 1030)
    assert guard.ends_by(0) > 1


def test_a_hunt_counts_what_its_windows_have_left_behind():
    watch = Readings().resident(0, 1000)
    guard = guard_of(watch, 200, 40)
    watch.resident(5, 1150)
    guard.begin_window()
    assert guard.bound().seconds == pytest.approx(1)
    watch.resident(6, 1190)
    with pytest.raises(profsync.CaptureError, match="of which tracing has taken 190 MiB"):
        guard.check("worker")


def test_growth_of_the_node_is_not_put_down_to_tracing_alone():
    watch = Watch()
    watch.add(0, {Vital.NODE_MEMORY: 1000 * MIB})
    guard = guard_of(watch, 200, 40)
    watch.add(1, {Vital.NODE_MEMORY: 1190 * MIB})
    with pytest.raises(profsync.CaptureError, match=r"another process.*190 MiB"):
        guard.check("worker")


@pytest.mark.parametrize(("later", "left"), [(1150, 50), (1900, 50), (1050, 150), (700, 200)])
def test_the_trigger_counts_what_its_earlier_hunts_have_left_as_far_as_it_is_still_there(later, left):
    earlier, watch = LeftBehind(), Readings().resident(0, 1000)
    first = guard_of(watch, 200, earlier=earlier)
    watch.resident(1, 1150)
    first.end_window(0)
    assert guard_of(Readings().resident(600, later), 200, 40, earlier=earlier).bound().seconds == pytest.approx(
        left / 50
    )


@pytest.mark.parametrize(
    ("threshold", "collecting", "room", "seconds"),
    [
        (1, None, None, 4),  # The first window is short.
        (1, 1, None, 10),
        (0.5, 32, None, 4),
        (1, 128, None, 4),  # Shorter would miss too many.
        (1, 128, 1200, 2.5),  # But the room comes first, and must do for several.
        (1, 128, 100, 2),  # This one is then refused.
    ],
)
def test_the_length_of_a_hunts_window(threshold, collecting, room, seconds):
    assert guard_of(Watch(), room, collecting).hunt_window(10, threshold) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("server", "max_growth", "mib"),
    [
        (Server(memory_limit=GIB, memory_used=924 * MIB), None, 80),
        (Server(memory_limit=GIB), None, 410),
        (Server(memory_limit=GIB, memory_available=100 * MIB), None, 50),
        (Server(memory_used=GIB, memory_available=4 * GIB), None, 2048),
        (Server(memory_limit=GIB, memory_used=924 * MIB), GIB, 1024),
    ],
)
def test_the_room_is_most_of_what_the_limit_leaves_or_half_of_what_the_machine_does(server, max_growth, mib):
    assert round(Room.of(server, max_growth).size / MIB) == mib


@pytest.mark.parametrize(("model", "level"), [("retrieval", 2), ("lstm", 3)])
def test_a_real_server_stays_within_its_room_and_its_vitals_are_stored(start_worker, spool, logs, model, level):
    worker = start_worker().serve(model=model, clients=3, rate=0 if model == "retrieval" else 30)
    worker.wait_for_requests(30)
    before, asked = psutil.Process(worker.pid).memory_info().rss, time.time_ns()

    options = {"duration": "60s", "max_growth": "150MiB", "host_tracer_level": level, "name": "run"}
    (host,) = profsync.capture(worker.address, spool=spool, logdir=logs, sidecar=False, **options).hosts

    vitals = read_vitals(logs / "plugins/profile/run" / f"{host.host}{SUFFIX}")
    peak = max(vitals.get(Vital.RESIDENT).values) - before
    assert (host.memory.seen, "shortened" in host.warnings[0], peak < 200 * MIB) == ("process", True, True), peak / MIB
    assert (vitals.on_server_clock, asked < vitals.start_ns < time.time_ns()) == (True, True)
    assert min(vitals.get(Vital.ON_CORE).rise, vitals.get(Vital.PAGE_FAULTS).rise) > 0
    assert (min(vitals.get(Vital.LOOP).values) > 0, vitals.python) == (True, sys.version)
