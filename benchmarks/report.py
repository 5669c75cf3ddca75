"""A full report of a million events from real TensorFlow, beside XProf's table of ops for the same file."""

import shutil
import tempfile
from pathlib import Path

from benchmarks import harness
from benchmarks.convert import tenfold
from tests.support import environments
from tests.support.processes import PROFSYNC

XPROF = """
import sys
from xprof.convert.raw_to_tool_data import xspace_to_tool_data
assert xspace_to_tool_data([sys.argv[1]], "framework_op_stats", {"use_saved_result": False})[0]
"""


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
    harness.report_ratio("report of 1 M events, time against XProf's op stats", ours.wall_s, xprof.wall_s, at_most=0.5)
    harness.report_ratio("the same without its page", no_page.wall_s, xprof.wall_s, at_most=0.5)
    harness.report_ratio("report of 1 M events, CPU time against the same", ours.cpu_s, xprof.cpu_s)
    note = f"XProf: {max(xprof.peak_mib):.0f} MiB"
    harness.report("report of 1 M events, peak memory", ours.peak_mib, "MiB", at_most=200, note=note)
    harness.report("report of 10 M events, peak memory", large.peak_mib, "MiB", at_most=200)
    harness.report_ratio("report of 1 M events, time against xprof-rs", ours.wall_s, native.wall_s)
    harness.report_ratio("XPlane to JSON, 1 M events: time against xprof-rs", converted.wall_s, native.wall_s)
