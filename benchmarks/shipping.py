"""`profsync sync` beside rclone, rsync and cp. Every contender ends with its data on the disk."""

import os
import shlex
import shutil
import tempfile
from pathlib import Path

from benchmarks import harness, spools
from tests.support.environments import program
from tests.support.processes import PROFSYNC

WITHOUT_SHA = ":~0x20000000"  # Hides an x86 CPU's SHA extensions from OpenSSL.


def durably(*command):
    return ["sh", "-c", f"{shlex.join(map(str, command))} && sync -f {shlex.quote(str(command[-1]))}"]


def rclone(source, target):
    return durably(program("rclone"), "--config", os.devnull, "copy", source, target)


def emptying(folder):
    def empty():
        shutil.rmtree(folder, ignore_errors=True)
        os.sync()

    return empty


def big_file(top):
    spool, logs = top / "big", top / "logs"
    spools.one_big_run(spool, 512 * harness.MIB)
    contenders = (
        [*PROFSYNC, "sync", spool, logs],
        ["env", f"OPENSSL_ia32cap={WITHOUT_SHA}", *PROFSYNC, "sync", spool, logs],
        rclone(spool, logs),
        durably("cp", "-r", "--reflink=never", spool, logs),
    )
    ours, without_sha, by_rclone, by_cp = harness.compare(*contenders, before=emptying(logs))
    harness.report_ratio("shipping 512 MiB, time against rclone", ours.wall_s, by_rclone.wall_s, at_most=1)
    harness.report_ratio("shipping 512 MiB, time against cp", ours.wall_s, by_cp.wall_s)
    harness.report_ratio("the same without SHA instructions, time against rclone", without_sha.wall_s, by_rclone.wall_s)
    harness.report_ratio("the same, CPU time against having them", without_sha.cpu_s, ours.cpu_s)


def small_runs(top):
    few, many, logs = top / "few", top / "many", top / "copies"
    spools.many_small_runs(few, 2_000)
    spools.many_small_runs(many, 20_000)
    logs.mkdir()
    contenders = (
        [*PROFSYNC, "sync", few, logs / "ours"],
        [program("rsync"), "-a", "--fsync", "--mkpath", f"{few}/", logs / "rsync"],
        rclone(few, logs / "rclone"),
        [*PROFSYNC, "sync", many, logs / "many"],
    )
    first = harness.compare(*contenders, repeats=3, before=emptying(logs))
    harness.compare(*contenders[:3], repeats=1)
    again = harness.compare(*contenders, repeats=3)
    for work, (ours, by_rsync, by_rclone, tenfold), (over_rsync, over_rclone) in (
        ("shipping 2,000 runs", first, (2, None)),
        ("2,000 runs, nothing to do", again, (None, 2)),
    ):
        harness.report_ratio(f"{work}, time against rsync --fsync", ours.wall_s, by_rsync.wall_s, at_most=over_rsync)
        harness.report_ratio(f"{work}, time against rclone", ours.wall_s, by_rclone.wall_s, at_most=over_rclone)
        harness.report_ratio(f"{work}, CPU time against rclone", ours.cpu_s, by_rclone.cpu_s)
        harness.report_ratio(f"{work}, time of ten times as many", tenfold.wall_s, ours.wall_s, at_most=11)


def main():
    for benchmark in (big_file, small_runs):
        with tempfile.TemporaryDirectory() as top:
            benchmark(Path(top))
