"""`profsync convert` against XProf's own conversion and against json.load, and at ten times the size."""

import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks import harness
from tests.support import environments
from tests.support.processes import PROFSYNC, run
from tests.support.traces import XSpace

XPROF = """
import sys
from xprof.convert.raw_to_tool_data import xspace_to_tool_data
data, _ = xspace_to_tool_data([sys.argv[1]], "trace_viewer", {"use_saved_result": False})
assert len(data) > 10**7
"""
JSON_LOAD = "import json, sys; json.load(open(sys.argv[1], 'rb'))"


def repeat(source, target, times):
    """Write a trace in which each thread does its work again and again."""
    space = XSpace.FromString(Path(source).read_bytes())
    lines = [line for plane in space.planes for line in plane.lines]
    length = max(event.offset_ps + event.duration_ps for line in lines for event in line.events)
    for line in lines:
        once = type(line)(events=line.events)
        for _ in range(times - 1):
            for event in once.events:
                event.offset_ps += length
            line.MergeFrom(once)
    Path(target).write_bytes(space.SerializeToString())


def tenfold(source, target):
    """In a child, because the processes that this one starts inherit its peak memory."""
    script = "import sys; from benchmarks.convert import repeat; repeat(*sys.argv[1:], times=10)"
    run([sys.executable, "-c", script, source, target], cwd=environments.ROOT)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # XProf writes its caches beside the file.
        shutil.copy(harness.large_trace(), folder / "1m.xplane.pb")
        tenfold(folder / "1m.xplane.pb", folder / "10m.xplane.pb")

        def convert(source, target):
            return [*PROFSYNC, "convert", folder / source, folder / target]

        to_json, xprof, to_json_10, to_xplane, json_load, to_xplane_10 = harness.compare(
            convert("1m.xplane.pb", "1m.json"),
            [environments.python("tf-newest"), "-c", XPROF, folder / "1m.xplane.pb"],
            convert("10m.xplane.pb", "10m.json"),
            convert("1m.json", "out.xplane.pb"),
            [sys.executable, "-c", JSON_LOAD, folder / "1m.json"],
            convert("10m.json", "out.xplane.pb"),
            repeats=5,
        )

    harness.report_ratio("XPlane to JSON, 1 M events: XProf's time over ours", xprof.wall_s, to_json.wall_s, at_least=8)
    harness.report_ratio("XPlane to JSON, 1 M events: the same in CPU time", xprof.cpu_s, to_json.cpu_s)
    harness.report_ratio(
        "JSON to XPlane, 1 M events: time over json.load", to_xplane.wall_s, json_load.wall_s, at_most=1
    )
    for name, once, longer in (("XPlane to JSON", to_json, to_json_10), ("JSON to XPlane", to_xplane, to_xplane_10)):
        harness.report(f"{name}, 1 M events: peak memory", once.peak_mib, "MiB", at_most=160)
        harness.report(f"{name}, 10 M events: peak memory", longer.peak_mib, "MiB", at_most=200)
        harness.report_ratio(f"{name}, 10 M events: time over 1 M", longer.wall_s, once.wall_s, at_most=11)
    harness.report("XProf, 1 M events: peak memory", xprof.peak_mib, "MiB")
    harness.report("json.load, 1 M events: peak memory", json_load.peak_mib, "MiB")
