"""The scripts that run in a container, under a real shell. /proc and the cgroups are made up: tests set no limits."""

import os
import subprocess
import threading
import time
from dataclasses import replace

import pytest

from profsync.errors import CaptureError
from profsync.limits import GIB, MIB
from profsync.vitals import Vital
from profsync.workers.container import Container
from profsync.workers.discovery import Pod
from profsync.workers.pod_disk import PodDisk
from profsync.workers.server import Server, Throttling
from tests.support.environments import program
from tests.support.folders import files, put
from tests.support.processes import wait_until
from tests.support.workers import with_mounts

SERVER = "tensorflow_model_server"
BATCHING = "max_batch_size { value: 128 }\n# num_batch_threads { value: 9 }\nbatch_timeout_micros {\n value: 5000 }\n"
BATCHING += "allowed_batch_sizes: 16\nallowed_batch_sizes: [64, 128]"
CGROUPS = {
    "v2": (
        "0::/",
        {"cpu.max": "150000 100000", "memory.max": GIB, "memory.current": 900 * MIB},
        ("memory.stat", "inactive_file"),
        ("cpu.stat", "throttled_usec", 1000),
    ),
    "v1": (
        "4:memory:/pod\n3:cpu,cpuacct:/elsewhere",
        {"cpu/cpu.cfs_quota_us": 150000, "cpu/cpu.cfs_period_us": 100000}
        | {"memory/pod/memory.limit_in_bytes": GIB, "memory/pod/memory.usage_in_bytes": 900 * MIB},
        ("memory/pod/memory.stat", "total_inactive_file"),
        ("cpu/cpu.stat", "throttled_time", 1000_000),
    ),
}


class Shell:
    """In kubectl's place."""

    flags = ()

    def __init__(self, mounts=None, prelude=""):
        self.mounts, self.prelude = mounts, prelude

    def command(self, script, *args):
        command = [program("sh"), "-c", self.prelude + script, "sh", *map(str, args)]
        return with_mounts(command, self.mounts) if self.mounts else command

    def run_script(self, pod, container, script, *args, **options):
        return subprocess.run(self.command(script, *args), capture_output=True).stdout

    def stream_script(self, pod, container, script):
        with subprocess.Popen(
            self.command(script), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as process:
            yield from process.stdout


@pytest.mark.parametrize("version", CGROUPS)
def test_flags_limits_and_throttling_are_read_and_no_secret(tmp_path, version):
    membership, settings, (memory_stat, cache), (cpu_stat, throttled, per_ms) = CGROUPS[version]
    proc, cgroup = tmp_path / "proc", tmp_path / "cgroup"
    batching = put(tmp_path, "batching config", BATCHING.encode())
    monitoring = put(tmp_path, "monitoring", b'prometheus_config { enable: true path: "/metrics" }')
    words = ["--port=9000", "--enable_batching", f"--batching_parameters_file={batching}", "--token=12345"]
    words += ["--model_base_path=s3://me:secret@models", f"--monitoring_config_file={monitoring}"]
    for pid, name, kib, line in (("1", "python", 900_000, ["--port=1"]), ("7", SERVER, 400_000, words)):
        put(proc, f"{pid}/status", f"Name:\t{name[:15]}\nVmRSS:\t  {kib} kB\nCpus_allowed_list:\t0-3,8\n".encode())
        put(proc, f"{pid}/cmdline", "".join(f"{word}\0" for word in [name, *line]).encode())
        put(proc, f"{pid}/statm", f"1 {kib // 4} 1\n".encode())
        put(proc, f"{pid}/task/{pid}/schedstat", b"5000000 1000000 9\n")
        put(proc, f"{pid}/stat", f"{pid} (a) b) S 0 0 0 0 0 0 600 9 4 9 50 3 9 9\n".encode())
    for pid in ("1", "7", "self"):
        put(proc, f"{pid}/cgroup", f"{membership}\n".encode())
    put(proc, "uptime", b"100.00 5.00\n")
    before = f"nr_periods 1000\nnr_throttled 100\n{throttled} {7 * per_ms}"
    for name, text in (settings | {memory_stat: f"{cache} {500 * MIB}", cpu_stat: before}).items():
        put(cgroup, name, f"{text}\n".encode())
    after = f"nr_periods 1030\nnr_throttled 112\n{throttled} {857 * per_ms}"
    # One tick passes, in which a thread runs and waits.
    tick = f'echo "{after}" >{cgroup / cpu_stat}; echo 103.00 5 >/proc/uptime'
    tick += "; echo 25000000 9000000 9 >/proc/7/task/7/schedstat"
    shell = Shell({cgroup: "/sys/fs/cgroup", proc: "/proc"}, f"sleep() {{ {tick}; command sleep 0.05; }}")

    container = Container(shell, Pod("p", "c", 8500, Server(image="i"), ("/nowhere", str(tmp_path))))
    watch = container.watch
    wait_until(lambda: (latest := watch.latest(Vital.PERIODS)) and latest[1] == 1030)
    watch.close()

    latest = [watch.latest(name)[1] for name in (Vital.RESIDENT, Vital.ON_CORE, Vital.WAITING_FOR_CORE, Vital.THREADS)]
    assert latest == [325_000 * os.sysconf("SC_PAGE_SIZE"), 20, 8, 2]
    assert [watch.latest(name)[1] for name in (Vital.PAGE_FAULTS, Vital.IN_KERNEL)] == [1208, 60]
    assert replace(watch.throttling(0, time.monotonic()), seconds=3) == Throttling(3, 30, 12, 850.0)
    assert container.server == Server(
        kind="tensorflow",
        program="tensorflow_mode",
        image="i",
        flags={"port": "9000", "enable_batching": "true"},
        batching={"max_batch_size": (128,), "batch_timeout_micros": (5000,), "allowed_batch_sizes": (16, 64, 128)},
        cpus=5,
        cpu_limit=1.5,
        memory_limit=GIB,
        memory_used=400 * MIB,
        node_cpus=os.cpu_count(),
    )
    assert (container.folder, container.obstacle) == (str(tmp_path), None)
    assert container.kind.page(container.command, 9000) == (8501, "/metrics")


@pytest.fixture
def container(tmp_path):
    """One with an empty /proc."""
    (tmp_path / "proc").mkdir()
    (tmp_path / "disk").mkdir()

    def container(*folders, prelude="", disk_limit=None):
        pod = Pod("p", "c", 1, Server(), tuple(map(str, folders or [tmp_path / "disk"])), disk_limit=disk_limit)
        return Container(Shell({tmp_path / "proc": "/proc"}, prelude), pod)

    return container


def disk_of(container):
    return PodDisk(container, threading.Event(), lambda text: None)


def test_files_of_any_size_and_name_are_copied(container, tmp_path, monkeypatch):
    monkeypatch.setattr("profsync.workers.pod_disk._PIECE_BYTES", 256)
    root = tmp_path / "disk" / "it's $(here)"
    wanted = {"a/empty": b"", "a/exact": bytes(range(256)) * 2, "b/tr ace": b"end .\nfile 1 x\n" * 40}
    for name, data in wanted.items():
        put(root, name, data)
    disk = disk_of(container())
    found = disk.list(f"{root}/a", f"{root}/b", f"{root}/c")
    assert {os.path.relpath(path, root): b"".join(disk.read(path, size)) for path, size in found.items()} == wanted


def test_pieces_grow_again_after_a_failure_and_the_user_is_told(container, tmp_path, monkeypatch):
    inside, data = container(), os.urandom(10 * MIB)
    path, works, failures = put(tmp_path, "disk/trace", data), inside.kubectl.run_script, iter(range(3))
    monkeypatch.setattr(
        inside.kubectl, "run_script", lambda *a, **k: works(*a) if next(failures, None) is None else b""
    )
    disk = disk_of(inside)
    pieces = list(disk.read(str(path), len(data)))
    assert ([len(piece) // 2**16 for piece in pieces[:8]], b"".join(pieces) == data) == (
        [1, 2, 4, 8, 16, 32, 64, 33],
        True,
    )
    assert "interrupted 3 times" in disk.warnings[0]


@pytest.mark.parametrize(
    ("free_mib", "limit_mib", "chosen", "mib"),
    [
        ((9000, 64), None, "tmp", 7200),
        ((0, 64), None, "shm", 51),
        ((9000, 64), 400, "tmp", 150),  # The folder already holds 100 MiB.
        ((9000, 64), 120, "shm", 51),
        ((0, 0), None, None, None),
    ],
)
def test_the_folder_has_room_and_keeps_under_the_pods_limit(container, tmp_path, free_mib, limit_mib, chosen, mib):
    folders = [tmp_path / "tmp", tmp_path / "shm"]
    for folder in folders:
        folder.mkdir()
    stat = (
        f"stat() {{ case $4 in *shm) echo tmpfs {free_mib[1]} {MIB};; *) echo overlayfs {free_mib[0]} {MIB};; esac; }}"
    )
    found = container(
        *folders, prelude=f'{stat}; du() {{ echo "102400\t$2"; }}', disk_limit=limit_mib and limit_mib * MIB
    )
    if chosen:
        assert (found.folder, found.space.size // MIB) == (str(tmp_path / chosen), mib)
        assert found.space.is_memory == (chosen == "shm")
    else:
        with pytest.raises(CaptureError, match="has no room in"):
            disk_of(found).list("/")


def test_a_trace_that_is_written_after_its_removal_goes_too(container, tmp_path):
    disk_of(container()).remove(str(tmp_path / "disk/window"), late_seconds=4)
    put(tmp_path, "disk/window/run/h.xplane.pb", b"late")
    wait_until(lambda: not files(tmp_path / "disk"))


def test_what_a_killed_command_left_goes_after_an_hour_and_nothing_else_does(container, tmp_path):
    names = ["profsync-window-0123456789", "profsync-window-abcdefghjk", "profsync-window-mine"]
    for name in names:
        put(tmp_path, f"disk/{name}/file", b"")
    for name in names[1:]:
        os.utime(tmp_path / "disk" / name, (0, 0))
    container()
    assert files(tmp_path / "disk") == [f"{names[0]}/file", f"{names[2]}/file"]
