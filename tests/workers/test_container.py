"""The scripts that run in a container, under a real shell. /proc and the cgroups are made up: tests set no limits."""

import os
import subprocess
import threading

import pytest

from profsync.limits import GIB, MIB
from profsync.workers.container import Container
from profsync.workers.discovery import Pod
from profsync.workers.server import Server, Throttling
from tests.support.environments import program
from tests.support.folders import files, put
from tests.support.processes import wait_until
from tests.support.workers import with_mounts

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

    def __init__(self, mounts=None):
        self.mounts, self.prelude = mounts, ""

    def run_script(self, pod, container, script, *args, **options):
        command = [program("sh"), "-c", self.prelude + script, "sh", *map(str, args)]
        return subprocess.run(with_mounts(command, self.mounts) if self.mounts else command, capture_output=True).stdout


@pytest.mark.parametrize("version", CGROUPS)
def test_flags_limits_and_throttling_are_read_and_no_secret(tmp_path, version):
    membership, settings, (memory_stat, cache), (cpu_stat, throttled, per_ms) = CGROUPS[version]
    proc, cgroup = tmp_path / "proc", tmp_path / "cgroup"
    batching = put(tmp_path, "batching config", BATCHING.encode())
    monitoring = put(tmp_path, "monitoring", b'prometheus_config { enable: true path: "/metrics" }')
    words = ["--port=9000", "--enable_batching", f"--batching_parameters_file={batching}", "--token=12345"]
    words += ["--model_base_path=s3://me:secret@models", f"--monitoring_config_file={monitoring}"]
    for pid, name, kib, line in (("1", "python", 900_000, ["--port=1"]), ("7", "tensorflow_mode", 400_000, words)):
        put(proc, f"{pid}/status", f"Name:\t{name}\nVmRSS:\t  {kib} kB\nCpus_allowed_list:\t0-3,8\n".encode())
        put(proc, f"{pid}/cmdline", "".join(f"{word}\0" for word in [name, *line]).encode())
    for pid in ("1", "7", "self"):
        put(proc, f"{pid}/cgroup", f"{membership}\n".encode())
    put(proc, "uptime", b"100.00 5.00\n")
    before = f"nr_periods 1000\nnr_throttled 100\n{throttled} {7 * per_ms}"
    for name, text in (settings | {memory_stat: f"{cache} {500 * MIB}", cpu_stat: before}).items():
        put(cgroup, name, f"{text}\n".encode())
    shell = Shell({cgroup: "/sys/fs/cgroup", proc: "/proc"})

    container = Container(shell, Pod("p", "c", 8500, Server(image="i"), ("/nowhere", str(tmp_path))))
    after = f"nr_periods 1030\nnr_throttled 112\n{throttled} {857 * per_ms}"
    shell.prelude = (
        f'sleep() {{ [ $1 = 0.00 ] || {{ echo "{after}" >{cgroup / cpu_stat}; echo 103.00 5 >/proc/uptime; }}; }}'
    )

    assert container.measure(0, 3, threading.Event()) == Server(
        image="i",
        flags={"port": "9000", "enable_batching": "true"},
        batching={"max_batch_size": (128,), "batch_timeout_micros": (5000,), "allowed_batch_sizes": (16, 64, 128)},
        cpus=5,
        cpu_limit=1.5,
        memory_limit=GIB,
        memory_used=400 * MIB,
        throttling=Throttling(3.0, 30, 12, 850.0),
    )
    assert (container.folder, container.metrics_path, container.obstacle) == (str(tmp_path), "/metrics", None)


@pytest.fixture
def container(tmp_path):
    """One with an empty /proc."""
    (tmp_path / "proc").mkdir()
    (tmp_path / "disk").mkdir()
    return lambda: Container(Shell({tmp_path / "proc": "/proc"}), Pod("p", "c", 1, Server(), (str(tmp_path / "disk"),)))


def test_files_of_any_size_are_copied_from_where_each_generation_writes(container, tmp_path, monkeypatch):
    monkeypatch.setattr("profsync.workers.container._PIECE_BYTES", 256)
    wanted = {".empty": b"", ".exact": bytes(range(256)) * 2, ".trace.json.gz": b"hash \nfile 1 x\n" * 40}
    root = tmp_path / "disk" / "it's $(here)"
    for (suffix, data), folder in zip(wanted.items(), ("run", "run", "plugins/profile/run"), strict=True):
        put(root, f"{folder}/h{suffix}", data)
    put(root, "run/other.xplane.pb", b"x")
    assert dict(container().copy(str(root), "run", "h", threading.Event())) == wanted


def test_a_trace_that_is_written_after_its_removal_goes_too(container, tmp_path):
    assert container().remove(str(tmp_path / "disk/window"), late_seconds=4) is None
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
