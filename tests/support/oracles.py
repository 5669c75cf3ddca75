"""Second opinions on a device's time, from HolisticTraceAnalysis and XProf."""

import json

from tests.support import environments
from tests.support.processes import run

# It leaves out each file's last step unless it is told not to. It gives exposed communication only as a share of all.
_HTA = """
import json, sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
table = analysis.get_temporal_breakdown(visualize=False)
if sys.argv[2:]:
    table = table.merge(analysis.get_comm_comp_overlap(visualize=False))
print(table.to_json(orient="records"))
"""
_XPROF = """
import sys
from xprof.convert.raw_to_tool_data import xspace_to_tool_data
print(xspace_to_tool_data([sys.argv[1]], sys.argv[2], {"use_saved_result": False})[0].decode().replace("\\n", " "))
"""


def hta_command(folder):
    """Its load and temporal breakdown of a folder of PyTorch's files."""
    return [environments.python("hta"), "-c", _HTA, folder]


def hta_devices(folder):
    """Return for each rank its milliseconds busy, computing and idle, and the share of communication that is hidden."""
    rows = json.loads(run([*hta_command(folder), "overlap"], timeout=600).stdout.splitlines()[-1])
    return {
        row["rank"]: {
            "busy_ms": (row["kernel_time(us)"] - row["idle_time(us)"]) / 1000,
            "compute_ms": row["compute_time(us)"] / 1000,
            "idle_ms": row["idle_time(us)"] / 1000,
            "hidden": row["comp_comm_overlap_pctg"] / 100,
        }
        for row in rows
    }


def our_device(host):
    """The same from a host's report. Its collectives must be on one stream, so that their times add up."""
    (device,) = host.devices
    in_all = sum(kernel.total_ms for kernel in host.kernels if kernel.kind == "communication")
    times = {key: getattr(device, key) for key in ("busy_ms", "compute_ms", "idle_ms")}
    return times | {"hidden": 1 - device.communication_ms / in_all}


def xprof_tables(trace, tool):
    """Return each table of one of its tools as a list of dicts. It writes caches beside the file."""
    found = json.loads(run([environments.python("viewer"), "-c", _XPROF, trace, tool]).stdout.splitlines()[-1])
    return [
        [
            {column["id"]: cell and cell["v"] for column, cell in zip(table["cols"], row["c"], strict=False)}
            for row in rows
        ]
        for table in (found if isinstance(found, list) else [found])
        if table and (rows := table.get("rows"))
    ]
