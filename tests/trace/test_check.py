import gzip
import random
import sys

import pytest

from profsync import limits
from profsync.errors import Code, TraceError
from profsync.trace import framing
from profsync.trace.check import XPlaneSummary, check_gzip, check_xplane
from profsync.trace.detect import open_trace
from tests.support.processes import UNMEASURED, run
from tests.support.traces import FIXTURES, Span, XSpace, spans_in_xplane, trace_json_gz_bytes, xplane_bytes, xspace_of

REAL = (FIXTURES / "tf-2.15.xplane.pb").read_bytes()


@pytest.fixture
def file(tmp_path):
    def write(data):
        (tmp_path / "file").write_bytes(data)
        return tmp_path / "file"

    return write


def error_of(check, *args, **options):
    with pytest.raises(TraceError) as caught:
        check(*args, **options)
    return caught.value


def test_counts_the_events_that_protobuf_finds(file):
    assert check_xplane(file(REAL), count=True).events == len(spans_in_xplane(REAL))


def test_counts_a_line_longer_than_one_read(file):
    assert check_xplane(file(xplane_bytes(30_000)), count=True).events == 30_000


def test_gives_planes_and_the_profilers_notes_without_counting(file):
    path = file(xplane_bytes(errors=["no CUPTI"], warnings=["events dropped"]))
    assert check_xplane(path, count=False) == XPlaneSummary(
        None, True, ("/host:CPU",), ("no CUPTI", "events dropped"), (), True
    )


@pytest.mark.parametrize("count", [True, False])
def test_an_idle_workers_file_is_whole_but_has_no_events(file, count):
    assert not check_xplane(file(xplane_bytes(0)), count=count).has_events


def test_a_file_cut_at_any_byte_is_truncated_rather_than_damaged(file):
    whole = xplane_bytes(8)
    codes = {error_of(check_xplane, file(whole[:size]), count=False).code for size in range(len(whole))}
    assert codes == {Code.TRUNCATED}


@pytest.mark.parametrize(
    "mangled",
    [
        REAL.replace(b"\n", b"\r\n"),
        REAL.decode(errors="replace").encode(),
        REAL.decode("latin-1").encode("utf-16"),
    ],
    ids=["terminal", "editor", "powershell"],
)
def test_text_conversion_is_named(file, mangled):
    error = error_of(check_xplane, file(mangled), count=False)
    assert error.code == Code.DAMAGED
    assert "text conversion" in error.message


@pytest.mark.parametrize("data", [b"hello, world", bytes(100), REAL + bytes(100), b'{"traceEvents": []}'])
def test_other_bytes_are_damaged(file, data):
    assert error_of(check_xplane, file(data), count=False).code == Code.DAMAGED


def test_an_xplane_over_the_limit_is_refused_unread(file):
    path = file(REAL)
    with open(path, "r+b") as sparse:
        sparse.truncate(limits.XPLANE_BYTES + 1)
    assert error_of(check_xplane, path, count=True).code == Code.LIMIT_EXCEEDED


def test_gzip_cut_at_any_byte_is_truncated(file):
    whole = trace_json_gz_bytes()
    check_gzip(file(whole), max_bytes=10**6)
    codes = {error_of(check_gzip, file(whole[:size]), max_bytes=10**6).code for size in range(len(whole))}
    assert codes == {Code.TRUNCATED}


def test_gzip_with_a_wrong_checksum_is_damaged(file):
    whole = trace_json_gz_bytes()
    assert error_of(check_gzip, file(whole[:-8] + bytes(4) + whole[-4:]), max_bytes=10**6).code == Code.DAMAGED


def test_gzip_that_unpacks_past_the_limit_is_refused(file):
    assert error_of(check_gzip, file(gzip.compress(bytes(10**7))), max_bytes=10**6).code == Code.LIMIT_EXCEEDED


def test_checking_and_detecting_import_no_heavy_library():
    script = "import sys, profsync.trace.check; print({'numpy', 'google.protobuf', 'sqlite3'} & set(sys.modules))"
    assert run([sys.executable, "-c", script], env=UNMEASURED).stdout == "set()\n"


@pytest.mark.parametrize(
    ("busy", "idle", "hidden", "shows_events", "fit"),
    [
        (["/host:CPU"], ["/host:metadata", "/host:__ScopeRangeCallStack__", "unheard of"], (), True, True),
        (["/device:GPU:0", "/device:TPU:1", "/device:CUSTOM:npu"], ["/host:CPU"], (), True, True),
        (["/device:GPU:0"], [], (), True, False),
        (["/host:CPU", "mine"], [], ("mine",), True, False),
        (["mine"], ["/host:CPU"], ("mine",), False, False),
    ],
)
@pytest.mark.parametrize("count", [True, False])
def test_events_on_planes_that_viewers_hide_are_told(file, busy, idle, hidden, shows_events, fit, count):
    space = xspace_of([Span("a", 0, 1, plane=plane) for plane in busy], planes=idle)
    summary = check_xplane(file(space.SerializeToString()), count=count)
    assert (summary.hidden, summary.shows_events, summary.fit_for_viewers) == (hidden, shows_events, fit)


def test_a_second_host_plane_is_hidden(file):
    assert check_xplane(file(xplane_bytes() * 2), count=True).hidden == ("/host:CPU",)


@pytest.mark.slow
@pytest.mark.parametrize("piece", [framing.RUN_BYTES, 64])
def test_no_damage_passes_the_check_and_fails_the_reader(file, monkeypatch, piece):
    monkeypatch.setattr(framing, "RUN_BYTES", piece)
    spans = [Span(f"op{n % 3}", n, 0x55, {"id": n, "text": "x" * 70 * (n == 5), "rate": 0.5}) for n in range(30)]
    whole, dice, passed = xspace_of(spans).SerializeToString(), random.Random(piece), 0
    samples = [whole.replace(b"\x18\x55", damage) for damage in (b"\x22\x55", b"\x33\x34")]
    for at in dice.sample(range(len(whole)), 150):
        samples.append(whole[:at] + bytes([dice.randrange(256)]) + whole[at + 1 :])
    for data in samples:
        try:
            check_xplane(file(data), count=True)
        except TraceError:
            continue
        passed += 1
        with open_trace(file(data)) as trace:
            assert all(batch.args.events == len(batch) for batch in trace.batches())
    assert 30 < passed < 120


def test_xlas_scopes_are_copied_and_not_held(converted, file):
    scopes = XSpace(planes=[{"name": "/host:__ScopeRangeCallStack__"}])
    for number in range(1, 20_000):
        scopes.planes[0].stats.add(metadata_id=number, int64_value=number - 1)
    output = converted(xplane_bytes() + scopes.SerializeToString())
    assert scopes.planes[0] in XSpace.FromString(output.data).planes
    assert (output.result.dropped, output.result.warnings) == ({}, ())
    with open_trace(file(output.data)) as trace:
        assert not any(plane.stats for plane in trace.planes)
