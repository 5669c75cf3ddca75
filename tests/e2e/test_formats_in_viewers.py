"""Every format, once converted, in real TensorBoards."""

from collections import Counter

import pytest

from profsync.trace.convert import convert
from tests.support import gpu_traces
from tests.support.traces import FIXTURES, Span, spans_in_json, spans_in_xplane, xspace_of

JSON_FIXTURES = ["tf-2.2.trace.json.gz", "tf-2.3.trace.json.gz", "timeline.json.gz"]


def run_folder(logdir, run):
    folder = logdir / "plugins" / "profile" / run
    folder.mkdir(parents=True)
    return folder


def sources(folder):
    """Each trace, and the names of the spans that a viewer must serve for it."""
    for name in JSON_FIXTURES:
        yield FIXTURES / name, [span.name for span in spans_in_json((FIXTURES / name).read_bytes())]
    pytorch = ["aten::mm", "cudaLaunchKernel", "gemm", "PyTorch Profiler (0)", "Record Window End"]
    yield gpu_traces.pytorch_json(folder / "pytorch"), pytorch
    ranges = [gpu_traces.nvtx_row("no end", 5, None), gpu_traces.nvtx_row("no thread", 6, 9, globalTid=None)]
    nsys = gpu_traces.nsys_database(folder / "nsys", NVTX_EVENTS=ranges)
    yield nsys, ["no end", "no thread", "cudaLaunchKernel", "gemm", "MemcpyD2H"]
    yield gpu_traces.nvprof_database(folder / "nvprof"), ["step", "forward", "cudaLaunchKernel", "gemm"]
    # As it is, this has no host plane, which crashes plugin 2.15, and the viewers hide two of its three planes.
    planes = ["/device:GPU:0", "/device:TPU:0", "my plane"]
    (folder / "planes").write_bytes(xspace_of([Span(name, 0, 1000, plane=name) for name in planes]).SerializeToString())
    yield folder / "planes", planes


@pytest.mark.parametrize("generation", ["tf-newest", "tf-2.15"])
def test_tensorboard_serves_every_span_of_every_format(start_viewer, tmp_path, generation):
    expected = {}
    for source, names in sources(tmp_path):
        convert(source, run_folder(tmp_path / "logs", source.name) / "host.xplane.pb")
        expected[source.name] = Counter(names)
    viewer = start_viewer(tmp_path / "logs", generation)

    assert {run: Counter(span["name"] for span in viewer.spans(run)) for run in expected} == expected
    assert any(event.get("ph") == "C" for event in viewer.trace_events("timeline.json.gz"))
    events = viewer.trace_events("pytorch")
    processes = {event["pid"]: event["args"]["name"] for event in events if event.get("name") == "process_name"}
    (kernel,) = viewer.spans("pytorch", name="gemm")
    assert "/device:GPU:2" in processes[kernel["pid"]]
    assert (kernel["ts"], kernel["dur"]) == (pytest.approx(9.001), 7)


def test_tensorboard_2_2_serves_the_json_made_from_an_xplane(start_viewer, tmp_path):
    source = FIXTURES / "tf-2.15.xplane.pb"
    convert(source, run_folder(tmp_path, "run") / "host.trace.json.gz")
    viewer = start_viewer(tmp_path, "tf-2.2")

    served = [span.get("args", {}).get("long_name", span["name"]) for span in viewer.spans("run", "host")]
    assert Counter(served) == Counter(span.name for span in spans_in_xplane(source.read_bytes()))
