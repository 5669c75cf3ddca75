"""A full report of a million events from real TensorFlow, beside XProf's table of ops for the same file."""

import shutil
import tempfile
from pathlib import Path

from benchmarks import harness
from benchmarks.convert import tenfold
from tests.support import environments
from tests.support.processes import PROFSYNC
from tests.support.traces import XSpace

XPROF = """
import sys
from xprof.convert.raw_to_tool_data import xspace_to_tool_data
assert xspace_to_tool_data([sys.argv[1]], "framework_op_stats", {"use_saved_result": False})[0]
"""


def many_ops(path, ops=50_000, requests=12):
    """A model of so many distinct ops of 20 us, in layers of 100. In one request, a layer is slow."""
    space = XSpace()
    plane = space.planes.add(name="/host:CPU")
    names = ["SessionRun", *(f"net/layer_{op // 100}/part_{op % 100}/MatMul:MatMul" for op in range(ops))]
    for key, name in enumerate(names, 1):
        plane.event_metadata.add(key=key, value={"id": key, "name": name})
    line, now = plane.lines.add(id=1, name="python"), 0
    for request in range(requests):
        run = line.events.add(metadata_id=1, offset_ps=now)
        for op in range(ops):
            length = 20_000_000 * (1000 if request == 7 and op // 100 == 3 else 1)
            line.events.add(metadata_id=op + 2, offset_ps=now, duration_ps=length)
            now += length
        run.duration_ps = now - run.offset_ps
        now += 10**12
    path.write_bytes(space.SerializeToString())
    return path


def main():
    with tempfile.TemporaryDirectory() as folder:
        trace = shutil.copy(harness.large_trace(), folder)  # XProf writes its caches beside the file.
        ours, no_page, xprof, native, converted = harness.compare(
            [*PROFSYNC, "report", trace, "--html", Path(folder, "report.html")],
            [*PROFSYNC, "report", trace],
            [environments.python("tf-newest"), "-c", XPROF, trace],
            [environments.program("xprof-rs"), "aggregate_xplane_events", trace],
            [*PROFSYNC, "convert", trace, Path(folder, "trace.json")],
            repeats=5,
        )
        tenfold(trace, longer := Path(folder, "10m.xplane.pb"))
        (large,) = harness.compare([*PROFSYNC, "report", longer, "--html", Path(folder, "report.html")], repeats=3)
        wide = many_ops(Path(folder, "wide.xplane.pb"))
        (of_many_ops,) = harness.compare([*PROFSYNC, "report", wide, "--html", Path(folder, "report.html")], repeats=3)
    harness.report_ratio("report of 1 M events, time against XProf's op stats", ours.wall_s, xprof.wall_s, at_most=0.45)
    harness.report_ratio("the same without its page", no_page.wall_s, xprof.wall_s, at_most=0.45)
    harness.report_ratio("report of 1 M events, CPU time against the same", ours.cpu_s, xprof.cpu_s)
    note = f"XProf: {max(xprof.peak_mib):.0f} MiB"
    harness.report("report of 1 M events, peak memory", ours.peak_mib, "MiB", at_most=200, note=note)
    harness.report("report of 10 M events, peak memory", large.peak_mib, "MiB", at_most=200)
    harness.report("report of a model of 50,000 ops, 12 requests", of_many_ops.wall_s, "s", at_most=4)
    harness.report_ratio("report of 1 M events, time against xprof-rs", ours.wall_s, native.wall_s)
    harness.report_ratio("XPlane to JSON, 1 M events: time against xprof-rs", converted.wall_s, native.wall_s)
