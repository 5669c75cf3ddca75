import contextlib
import gzip
import os
import pty
import subprocess
import sys

import pytest

from profsync import limits
from profsync.trace.check import check_xplane
from tests.support.processes import PROFSYNC, run, run_profsync
from tests.support.traces import FIXTURES, spans_in_json, xplane_bytes

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps a process's memory")


def run_capped(limit, *args, **options):
    """Run profsync under a `ulimit`, and with a minute of CPU."""
    command = ["bash", "-c", f'ulimit {limit} -t 60 && exec "$@"', "-", *PROFSYNC, *args, "--json"]
    return run(command, env={"OPENBLAS_NUM_THREADS": "1"}, **options).json


def write_gzip(path, *parts):
    """Write `(text, times)` pairs as gzip members, which takes no time however much they unpack to."""
    path.write_bytes(b"".join(gzip.compress(text) * times for text, times in parts))
    return path


def test_success_gives_the_count_what_was_left_out_and_how_to_open_it(tmp_path):
    done = run_profsync("convert", FIXTURES / "timeline.json.gz", "my run.xplane.pb", cwd=tmp_path)
    events = check_xplane(tmp_path / "my run.xplane.pb", count=True).events
    assert f"wrote {events} events to my run.xplane.pb" in done.stdout
    assert "profsync view 'my run.xplane.pb'" in done.stdout
    assert "warning: not carried over: flow events (arrows): " in done.stderr


def test_json_result_of_a_window(tmp_path):
    (tmp_path / "a").write_bytes(xplane_bytes(5))
    result = run_profsync("convert", "a", "b.json", "--start", "2ms", "--end", "6ms", "--json", cwd=tmp_path).json
    written = (tmp_path / "b.json").read_bytes()
    assert [span.args["id"] for span in spans_in_json(written)] == [1, 2]
    assert result == {
        "origin_ns": 0,
        "input": "a",
        "output": "b.json",
        "input_format": "xplane",
        "output_format": "chrome",
        "events": 2,
        "bytes": len(written),
        "dropped": {},
        "warnings": [],
        "error": None,
    }


@pytest.mark.parametrize(
    ("data", "args", "status", "code"),
    [
        (xplane_bytes()[:-5], ["b.json"], 1, "truncated"),
        (xplane_bytes(0), ["b.json"], 5, "no_events"),
        (xplane_bytes(), ["b.txt"], 2, "usage"),
        (xplane_bytes(), ["absent/b.json"], 2, "usage"),
        (b"[" + b" " * 2000, ["b.json", "--max-json-size", "1KiB"], 1, "limit_exceeded"),
    ],
    ids=["truncated", "idle", "unknown ending", "no folder", "too large"],
)
def test_a_failure_has_its_status_and_code_and_leaves_nothing(tmp_path, data, args, status, code):
    (tmp_path / "a").write_bytes(data)
    done = run_profsync("convert", "a", *args, "--json", cwd=tmp_path, status=status, env={"TMPDIR": str(tmp_path)})
    assert done.json["error"]["code"] == code
    assert os.listdir(tmp_path) == ["a"]


def test_a_terminal_shows_progress(tmp_path):
    (tmp_path / "a").write_bytes(xplane_bytes())
    ours, theirs = pty.openpty()
    shown = b""
    command = [*PROFSYNC, "convert", "a", "b.json"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=theirs, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # How Linux says that the other end is closed.
            while block := os.read(ours, 4096):
                shown += block
    os.close(ours)
    assert process.returncode == 0
    assert b"converting a" in shown


def test_a_disk_that_fills_is_named_and_leaves_nothing(tmp_path):
    (tmp_path / "a").write_bytes(xplane_bytes(5000))
    error = run_capped("-f 50", "convert", "a", "b.json", cwd=tmp_path, status=1)["error"]
    assert (error["code"], error["message"]) == ("io_error", "b.json: File too large")
    assert os.listdir(tmp_path) == ["a"]


@linux_only
def test_more_than_a_million_events_convert_both_ways_in_200_mib(tmp_path):
    event = b'{"ph":"X","name":"op","pid":1,"tid":%d,"ts":%d,"dur":1,"args":{"id":"7","shape":"[8,8]"}},'
    source = write_gzip(tmp_path / "a", (b"[", 1), (b"".join(event % (i % 8, i) for i in range(10_001)), 100))
    assert run_capped("-d 204800", "convert", source, tmp_path / "b.pb")["events"] == 1_000_100
    assert run_capped("-d 204800", "convert", tmp_path / "b.pb", tmp_path / "c.json.gz")["events"] == 1_000_100


@linux_only
@pytest.mark.parametrize(
    ("start", "filling", "limit"),
    [
        (b'[{"ph":"X","name":"', b"x", "64 MiB"),
        (b'[{"ph":"X","args":[', b'"",', "64 MiB"),
        (b'[{"ph":"X","args":', b"[", "100 levels"),
        (b'{"other":"', b"x", "256 MiB"),
        (b"[", b" ", "256 MiB"),
    ],
)
def test_each_limit_holds_in_200_mib(tmp_path, start, filling, limit):
    source = write_gzip(tmp_path / "a", (start, 1), (filling * limits.MIB, 1000))
    error = run_capped("-d 204800", "convert", source, tmp_path / "b.pb", "--max-json-size", "256MiB", status=1)[
        "error"
    ]
    assert error["code"] == "limit_exceeded"
    assert limit in error["message"]


@linux_only
@pytest.mark.parametrize(
    ("start", "filling", "end"),
    [(b'"v":[', b"1000,", b"1]"), (b"", b'"k":[],', b'"z":1'), (b'"v":"\xf0\x9f\x9a\x80', b"x", b'"')],
    ids=["numbers", "keys", "text"],
)
def test_an_event_just_under_the_limit_converts_in_384_mib(tmp_path, start, filling, end):
    head, block = b'[{"ph":"X","name":"a","ts":1,"dur":1,"args":{' + start, filling * (limits.MIB // len(filling))
    source = write_gzip(tmp_path / "a", (head, 1), (block, 63), (end + b"}}]", 1))
    result = run_capped("-d 393216", "convert", source, tmp_path / "b.pb")
    assert result["bytes"] > 63 * len(block)
