import gzip
import io
import os
import tarfile

import pytest

from profsync.errors import Code
from profsync.trace.detect import Format, detect_format
from tests.support import gpu_traces
from tests.support.traces import FIXTURES, Span, trace_json_bytes, trace_json_gz_bytes, xplane_bytes, xspace_of

XPLANE = (FIXTURES / "tf-2.15.xplane.pb").read_bytes()


def tar_gz():
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("run/host.xplane.pb"))
    return packed.getvalue()


def test_content_decides_the_format_whatever_the_name(tmp_path):
    (tmp_path / "a.json").write_bytes(XPLANE)
    (tmp_path / "b.XPLANE.PB").write_bytes(trace_json_gz_bytes())
    (tmp_path / "c.gz").write_bytes(b"\n" + trace_json_bytes())
    gpu_traces.nsys_database(tmp_path / "d.nvvp")
    gpu_traces.nvprof_database(tmp_path / "e.sqlite")
    expected = [Format.xplane, Format.chrome, Format.chrome, Format.nsys, Format.nvprof]
    assert [detect_format(path) for path in sorted(tmp_path.iterdir())] == expected


def test_an_xplane_whose_length_looks_like_text_is_still_an_xplane(tmp_path):
    for length in range(120):
        (tmp_path / "file").write_bytes(xspace_of([Span("x" * length, 0, 1, plane="p", track="t")]).SerializeToString())
        assert detect_format(tmp_path / "file") is Format.xplane, length


@pytest.mark.parametrize(
    ("data", "code", "words"),
    [
        (b"", Code.TRUNCATED, "0 bytes"),
        (XPLANE[:500], Code.TRUNCATED, "500 of"),
        (trace_json_gz_bytes()[:-20], Code.TRUNCATED, "gzip"),
        (XPLANE.replace(b"\n", b"\r\n"), Code.DAMAGED, "text conversion"),
        (XPLANE.decode(errors="replace").encode(), Code.DAMAGED, "text conversion"),
        (XPLANE.decode("latin-1").encode(), Code.DAMAGED, "text conversion"),
        (XPLANE.decode("latin-1").encode("utf-16"), Code.DAMAGED, "text conversion"),
        (trace_json_gz_bytes().decode(errors="replace").encode(), Code.DAMAGED, "text conversion"),
        (b"NVIDIA Tegra Profiler Report 2024@5@1\n\x00\x01", Code.NOT_A_TRACE, "nsys export --type sqlite"),
        (b'<?xml version="1.0"?>\n<com.nvidia.viper.session/>', Code.NOT_A_TRACE, "nvprof -o"),
        (b"<!DOCTYPE html><title>Sign in</title>", Code.NOT_A_TRACE, "download"),
        (b"version https://git-lfs.github.com/spec/v1\n", Code.NOT_A_TRACE, "git lfs pull"),
        (tar_gz(), Code.NOT_A_TRACE, "unpack"),
        (gzip.compress(XPLANE, mtime=0), Code.NOT_A_TRACE, "unpack"),
        (b'Defaulted container "serving"\n' + trace_json_bytes(), Code.NOT_A_TRACE, "Defaulted container"),
        (b"[INFO] starting\n", Code.NOT_A_TRACE, "[INFO]"),
        (b'{"model": "v2", "layers": [{"ph": 1}]}', Code.NOT_A_TRACE, "traceEvents"),
        (bytes.fromhex("83af70d10d884a3f") + bytes(56), Code.NOT_A_TRACE, "Riegeli"),
        (b'{"rocprofiler-sdk-tool":[{"metadata":{"pid":1}}]}', Code.NOT_A_TRACE, "rocprofv3 --output-format pftrace"),
        (b"[1, 2, 3]", Code.NOT_A_TRACE, "other than events"),
        (b'[{"name": "Ada"}, {"name": "Bob"}]', Code.NOT_A_TRACE, '"ph"'),
        (b'{"traceEvents": [{}]}', Code.NO_EVENTS, "no events"),
        (xplane_bytes(0), Code.NO_EVENTS, "no events"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_cause_and_the_next_step(refused, data, code, words):
    error = refused(data)
    assert error.code == code
    assert words in f"{error.message} {error.fix}"


def test_what_is_not_a_file_is_refused_without_waiting_on_it(refused, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "pipe" in refused(tmp_path / "pipe").message
    assert "is a folder" in refused(tmp_path).message
    (tmp_path / "h.xplane.pb").touch()
    assert refused(tmp_path).fix.endswith(f"such as {tmp_path}/h.xplane.pb")
    assert refused(tmp_path / "absent").code == Code.NOT_FOUND


def test_each_step_from_a_rocpd_database_to_json_is_named(refused, tmp_path):
    database = gpu_traces.write_database(tmp_path / "1_results.db", {"rocpd_metadata_0000a1": [{"tag": "uuid"}]})
    error = refused(database)
    assert "rocprofv3" in error.message and "rocpd convert" in error.fix
    (tmp_path / "out.pftrace").write_bytes(b"\n\x04\x40\x01\x50\x01")
    assert "traceconv json" in refused(tmp_path / "out.pftrace").fix
