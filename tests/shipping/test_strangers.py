"""A trace that is not recognised by its name is still not called absent, and the advice about it works."""

import json
import re
import shlex

import pytest

import profsync
from profsync import Code
from profsync.cli.main import run
from tests.support.folders import RUN, files, put
from tests.support.traces import FIXTURES, spans_in_xplane, trace_json_bytes, trace_json_gz_bytes, xplane_bytes

TF_20 = (FIXTURES / "local.trace").read_bytes()
ONNX = b'[\n{"cat" : "Node","pid" :1,"tid" :1,"dur" :9,"ts" :4,"ph" : "X","name" :"dense_kernel_time","args" : {}}\n]'
STRANGERS = {
    "out/trace.json": trace_json_bytes(),
    "epoch 3.json.gz": trace_json_gz_bytes(),
    "onnxruntime_profile__2024-01-01_10-00-00.json": ONNX,
    f"{RUN}/local.trace": TF_20,
    f"{RUN}/trace.json": trace_json_bytes(),
}


def follow(advice):
    assert run(shlex.split(re.search("profsync (import .*)", advice)[1])) == 0


@pytest.mark.parametrize("key", STRANGERS)
def test_sync_names_it_and_the_command_that_shows_it(spool, logs, key):
    put(spool, key, STRANGERS[key])
    put(spool, "out/config.json", b'{"lr": 0.1}')

    (warning,) = profsync.sync(spool, logs).warnings

    assert str(spool / key) in warning and "config.json" not in warning
    follow(warning)
    assert any(name.endswith(".xplane.pb") for name in files(logs))


@pytest.mark.parametrize(("place", "key"), [*(("logs", key) for key in STRANGERS), ("spool", "out/trace.json")])
def test_so_does_the_doctor(spool, logs, place, key, capfd):
    logs.mkdir()
    put({"spool": spool, "logs": logs}[place], key, STRANGERS[key])
    doctor = ["doctor", "--logdir", str(logs), "--spool", str(spool), "--plugin-version", "2.20", "--json"]

    assert run(doctor) == 1

    (finding,) = [found for found in json.loads(capfd.readouterr().out)["findings"] if found["severity"] == "error"]
    follow(finding["fix"])
    assert run(doctor) == 0


def test_it_is_named_beside_what_is_shipped_but_a_runs_side_file_is_not(spool, logs):
    put(spool, f"{RUN}/h.xplane.pb", xplane_bytes())
    put(spool, f"{RUN}/perfetto_trace.json.gz", trace_json_gz_bytes())
    put(spool, "report.nsys-rep", b"NVIDIA Tegra Profiler Report")

    (warning,) = profsync.sync(spool, logs).warnings

    assert "report.nsys-rep" in warning and "perfetto" not in warning


def test_hundreds_of_other_json_files_do_not_hide_it(spool, logs):
    for number in range(210):
        put(spool, f"a/{number}.json", b"{}")
    put(spool, "a/trace.json", trace_json_bytes())
    assert "trace.json" in profsync.sync(spool, logs).warnings[0]


def test_tensorflow_2_0s_format_is_read(tmp_path):
    source = put(tmp_path, "run/local.trace", TF_20)

    converted = profsync.convert(source, tmp_path / "h.xplane.pb")

    spans = spans_in_xplane((tmp_path / "h.xplane.pb").read_bytes())
    assert (converted.input_format, {span.name for span in spans}) == ("tf20", {"dense/MatMul:MatMul"})
    assert [(span.start_ps, span.duration_ps) for span in spans] == [(n * 10**9, 5 * 10**8) for n in range(10)]
    assert profsync.report(source.parent).hosts[0].events == 10
    with pytest.raises(profsync.TraceError) as cut:
        profsync.convert(put(tmp_path, "cut.trace", TF_20[:-3]), tmp_path / "cut.xplane.pb")
    assert cut.value.code is Code.DAMAGED
