"""The queue alone, on a clock that the tests move."""

import random

import pytest

from profsync.errors import Code, Problem
from profsync.logdir.layout import Run
from profsync.shipping.queue import LONGEST_GROWTH, LONGEST_QUIET, QUIET, QUIET_IF_CUT, QUIET_IF_FRAMED, Queue
from profsync.spool.scan import FoundHost
from profsync.store.base import Entry

NEEDED = {".xplane.pb": QUIET_IF_FRAMED, ".trace.json": QUIET}
CUT = Problem(Code.TRUNCATED, "cut", "")


class World:
    """Files as `{(folder, suffix): entry}`. The folders `a` and `alias` hold one host of one run."""

    def __init__(self):
        self.queue, self.now, self.files, self.written_at, self.writes = Queue(), 0.0, {}, {}, 0

    def write(self, folder, suffix, modified=0.0):
        self.writes += 1
        entry = self.files[folder, suffix] = Entry(f"{folder}/h{suffix}", 1, modified, str(self.writes))
        self.written_at[entry] = self.now

    def look(self, folder):
        files = {suffix: entry for (place, suffix), entry in self.files.items() if place == folder}
        self.queue.see(folder, [FoundHost(folder, "h", Run("", folder[0]), files)] if files else [], self.now)

    def wait(self, seconds):
        self.now += seconds
        for folder in self.queue.folders_due(self.now):
            self.look(folder)

    def take(self, most=9):
        return self.queue.take(most, most_deriving=1)

    def next_task(self):
        while not (tasks := self.take(1)):
            assert self.now < 1000
            self.wait(0.05)
        return tasks[0]


@pytest.mark.parametrize("seed", range(60))
def test_whatever_happens_nothing_goes_early_or_twice_at_once_and_all_is_shipped_in_the_end(seed):
    rng, world, running, shipped = random.Random(seed), World(), [], set()
    folders = ["a", "alias", "b", "c"]

    def take():
        for task in world.take(rng.choice([1, 9])):
            running.append(task)
            still = {suffix: world.now - world.written_at[entry] + 1e-9 for suffix, entry in task.files.items()}
            assert all(seconds >= NEEDED[suffix] for suffix, seconds in still.items())
            if task.step == "remove":
                assert set(task.files.values()) <= shipped
                assert min(still.values()) >= LONGEST_QUIET
        assert len({task.host.run for task in running}) == len(running)
        assert sum(task.step == "derive" for task in running) <= 1

    def finish(task):
        shipped.update(task.files.values())
        following = {"ship": rng.choice(["derive", "remove"]), "derive": "remove", "remove": None}[task.step]
        world.queue.finish(task, following, {}, world.now)

    for _ in range(300):
        folder, suffix, dice = rng.choice(folders), rng.choice(list(NEEDED)), rng.random()
        if dice < 0.12:
            world.write(folder, suffix, modified=rng.uniform(-1e9, 1e9))
        elif dice < 0.15:
            world.files.pop((folder, suffix), None)
        elif dice < 0.3:
            world.look(folder)
        elif dice < 0.6:
            world.wait(rng.expovariate(2))
        elif dice < 0.8:
            take()
        elif dice < 0.82:
            world.queue.hurry()
        elif running:
            task = running.pop(rng.randrange(len(running)))
            finish(task) if dice < 0.95 else world.queue.retry(task, world.now)

    for folder in folders:
        world.look(folder)
    for _ in range(60):
        world.wait(0.5)
        take()
        while running:
            finish(running.pop())
    assert not world.queue.unfinished
    assert world.queue.shipped() == set(world.files.values()) <= shipped


def test_time_alone_proves_no_stillness_without_a_second_look():
    world = World()
    world.write("a", ".trace.json", modified=-1e9)
    world.look("a")
    assert (world.queue.folders_due(99), world.take()) == ({"a"}, [])


def test_a_closed_xplane_goes_at_once_and_an_open_one_waits():
    world = World()
    for folder, activity in (("a", "closed"), ("b", "writing")):
        world.write(folder, ".xplane.pb")
        world.look(folder)
        world.queue.hear(f"{folder}/h.xplane.pb", activity)
    assert [task.host.folder for task in world.take()] == ["a"]
    assert (world.next_task().host.folder, world.now) == ("b", pytest.approx(LONGEST_QUIET, abs=0.06))


def test_retries_back_off_to_fifteen_seconds_and_no_further():
    world, pauses = World(), []
    world.write("a", ".xplane.pb")
    world.look("a")
    task = world.next_task()
    for _ in range(12):
        world.queue.retry(task, failed_at := world.now)
        task = world.next_task()
        pauses.append(world.now - failed_at)
    assert (pauses[0] < 2, 13 < pauses[-1] <= max(pauses) < 15.1) == (True, True)


def test_a_cut_file_is_reported_only_after_a_while_and_starts_over_when_it_changes():
    world = World()
    world.write("a", ".xplane.pb")
    world.look("a")
    world.queue.finish(world.next_task(), None, {".xplane.pb": CUT}, world.now)
    report = world.next_task()
    assert (report.step, world.now >= QUIET_IF_CUT) == ("report", True)
    world.queue.finish(report, None, {}, world.now)
    assert world.queue.set_aside() == list(world.files.values())
    world.write("a", ".xplane.pb")
    world.look("a")
    assert (world.queue.set_aside(), list(world.next_task().files)) == ([], [".xplane.pb"])


def test_a_file_that_never_stops_growing_holds_up_neither_its_host_nor_a_closed_queue():
    world, first_shipped, reported = World(), None, {}
    world.write("a", ".xplane.pb")
    world.write("a", ".trace.json")
    world.look("a")
    world.queue.close()
    world.write("b", ".xplane.pb")
    world.look("b")
    while world.queue.unfinished:
        assert world.now < LONGEST_GROWTH + 2 * QUIET_IF_CUT
        world.write("a", ".trace.json")
        world.wait(0.5)
        for task in world.take():
            assert (task.host.folder, list(task.files)) == ("a", [".xplane.pb"])
            first_shipped, reported = first_shipped or world.now, dict(task.shipment.rejected)
            world.queue.finish(task, None, {}, world.now)
    assert first_shipped <= 2 * LONGEST_QUIET + 0.5
    assert {suffix: problem.code for suffix, problem in reported.items()} == {".trace.json": Code.TRUNCATED}
