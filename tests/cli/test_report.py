import html
import re

import obstore
import pytest

import profsync
from profsync.analysis.present import wording
from profsync.logdir.layout import trace_link, zoom_to
from tests.analysis.scenes import MODEL, batch, batched_request, span, traffic, write
from tests.support.environments import ROOT
from tests.support.folders import put, put_run
from tests.support.processes import run_profsync
from tests.support.traces import Span, spans_in_xplane, xplane_bytes, xspace_of

SMALL_SCREEN, WIDE_SCREEN = {"COLUMNS": "80", "LINES": "24"}, {"COLUMNS": "120", "LINES": "100"}


@pytest.fixture
def run(tmp_path):
    return write(tmp_path / "run", traffic(50, jitter=0, slow={40: {"dense_1": 30}})).parent


def test_json_has_the_documented_keys(run):
    result = run_profsync("report", run, "--json").json
    (host,) = result["hosts"]
    assert (host["host"], host["events"], result["error"]) == ("pod", 350, None)
    expected = {"count": 50, "p50_ms": 4.1, "p90_ms": 4.1, "p99_ms": 19.4, "max_ms": 34.1}
    assert {key: host["requests"][key] for key in expected} == pytest.approx(expected)
    assert (host["steps"]["count"], host["steps"]["marked"]) == (0, False)
    assert host["slowest"][0]["latency_ms"] == 34.1
    assert host["slowest"][0]["cause"].items() >= {"kind": "op", "name": "dense_1", "extra_ms": 30}.items()
    assert host["ops"][0].items() >= {"name": "dense_1", "type": "MatMul", "count": 50, "self_ms": 80}.items()
    assert result["findings"][0].keys() >= {"code", "message", "fix"}


def test_screen_has_the_answer_the_slow_requests_and_where_time_goes_and_the_rest_on_request(tmp_path):
    slow = {index: {"dense_1": 30} for index in (20, 40)}
    trace = write(tmp_path, [*traffic(50, jitter=0, slow=slow), span("my_span", 0, 1, "job")])
    result, text = profsync.report(trace), run_profsync("report", trace, env=WIDE_SCREEN).stdout
    (host,), words = result.hosts, " ".join(text.split())
    assert text.splitlines()[0] == result.verdict
    parts = [host.diagnoses[0].advice, *wording.checked_lines(host), wording.offset(host.slowest[0].offset_ms), "embed"]
    places = [words.rindex(part) for part in parts]
    assert places == sorted(places)
    assert ("my_span" in text, "my_span" in run_profsync("report", trace, "--full").stdout) == (False, True)


def test_with_tensorboards_address_each_slow_request_and_the_base_have_a_link(logs, tmp_path):
    trace = xspace_of(traffic(50, slow={index: {"dense_1": 30} for index in (20, 40)})).SerializeToString()
    put_run(logs, "team/new", 1e9, {"h": trace}, {"release": "v2"})
    put_run(logs, "old", 1e9, {"h": trace})
    flags, page = ["--logdir", logs, "--tensorboard-url", "http://board/x/"], tmp_path / "report.html"
    text = run_profsync("report", "team/new", *flags, "--html", page, env=WIDE_SCREEN).stdout
    link = trace_link("http://board/x", "team/new", "h")
    for slow in profsync.report(logs / "team/plugins/profile/new").hosts[0].slowest:
        assert link + zoom_to(slow.offset_ms, slow.latency_ms) in text.split()
        assert link + zoom_to(slow.offset_ms, slow.latency_ms) in html.unescape(page.read_text())
    assert "2001-09-09 01:46:40 UTC, release=v2" in text
    compared = run_profsync("report", "team/new", "--against", "old", *flags).stdout.split()
    assert {link, trace_link("http://board/x", "old", "h")} <= set(compared)


def test_a_diagnosis_names_the_command_that_prints_its_entry_in_the_manual(run):
    (words,) = re.findall(r"profsync (explain \w+)", run_profsync("report", run).stdout)
    assert run_profsync(*words.split()).stdout.splitlines()[2] in (ROOT / "docs/causes/diagnoses.md").read_text()
    assert "slow_op" in run_profsync("explain", "slow", status=2).stderr


def test_a_small_screen_gets_narrower_lines_and_fewer_rows(tmp_path):
    ops, spans = {f"{'scope/' * 30}dense_{index}": 1 for index in range(9)}, []
    for index in range(9):
        spans += [*batched_request(index + 1, index * 20, 11, 0), span(f"mine {index}", index, 1, "job")]
        spans += batch(index + 1, index * 20 + 1, ops, rows=1, padded=8)
        spans.append(span(f"kernel_{index}", index, 1, "Stream #1", "/device:GPU:0"))
    lines = run_profsync("report", write(tmp_path, spans), env=SMALL_SCREEN).stdout.splitlines()
    rows = [line for line in lines if "kernel_" in line]
    assert len(rows) == 2
    assert max(map(len, lines[1:])) <= 80
    assert all(word in "\n".join(lines) for word in ("batching", "GPU:0 busy", "allowed_batch_sizes", "padding"))


def test_names_cannot_steer_the_terminal(tmp_path):
    text = run_profsync("report", write(tmp_path, traffic(20, slow={5: {"\x1b[2Jx\nerror": 50}}))).stdout
    assert "\x1b" not in text
    assert r"\x1b[2Jx\nerror" in text.splitlines()[0]


def test_regression_exits_9_and_still_prints_and_writes_the_report(run, tmp_path):
    slower, page = write(tmp_path / "new", traffic(ops={**MODEL, "embed": 5})), tmp_path / "report.html"
    done = run_profsync("report", slower, "--against", run, "--fail-if-slower", "10%", "--html", page, status=9)
    result = profsync.report(slower, against=run, fail_if_slower="10%")
    assert done.stdout.splitlines()[0] == result.comparison.verdict
    assert result.error.message in done.stderr
    assert "embed" in page.read_text()
    run_profsync("report", slower, "--against", run)


def test_outlier_and_unreadable_host_are_both_named(run):
    write(run / "peer.xplane.pb", traffic(seed=1))
    write(run / "laggard.xplane.pb", traffic(ops={**MODEL, "embed": 9}))
    (run / "cut.xplane.pb").write_bytes(xplane_bytes(9)[:-20])
    done = run_profsync("report", run, status=7)
    assert "laggard" in done.stdout.splitlines()[0]
    assert "cut.xplane.pb" in done.stderr


def test_allowance_without_a_percent_sign_is_a_usage_error(run):
    done = run_profsync("report", run, "--against", run, "--fail-if-slower", "10", "--json", status=2)
    assert "10%" in done.json["error"]["fix"]


def test_a_run_is_found_by_its_name_and_its_slowest_request_can_be_cut_out(tmp_path):
    spans = [Span("SessionRun", (500 + 20 * n) * 10**9, (15 if n == 7 else 1) * 10**9, {"_r": 1}) for n in range(12)]
    trace = put(tmp_path, "logs/plugins/profile/monday/h.xplane.pb", xspace_of(spans).SerializeToString())
    at = run_profsync("report", "monday", "--json", cwd=tmp_path).json["hosts"][0]["slowest"][0]["offset_ms"]
    run_profsync("convert", trace, tmp_path / "cut.xplane.pb", "--start", f"{at}ms", "--end", f"{at + 15}ms")
    assert [span.duration_ps for span in spans_in_xplane((tmp_path / "cut.xplane.pb").read_bytes())] == [15 * 10**9]


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_latest_and_a_runs_name_are_found_in_a_folder_or_a_bucket(request, kind, spool, logs, tmp_path):
    for name, seconds, requests in (("z-old", 1e9, 3), ("team/a-new", 1.1e9, 4)):
        put_run(spool, name, seconds, {"h": xplane_bytes(requests)})
    logdir = profsync.sync(spool, logs if kind == "folder" else request.getfixturevalue(kind).url).logdir
    new, old = f"{logdir}/team/plugins/profile/a-new", f"{logdir}/plugins/profile/z-old"
    (tmp_path / "scratch").mkdir()
    env = {"TMPDIR": str(tmp_path / "scratch")}

    said = run_profsync("report", "latest", "--against", "z-old", "--logdir", logdir, "--json", env=env)
    assert (said.json["source"], said.json["comparison"]["base"]) == (new, old)
    assert (said.json["hosts"][0]["file"], said.stderr) == (f"{new}/h.xplane.pb", "the latest run is team/a-new\n")
    assert run_profsync("report", f"{logdir}/latest", "--json").json["source"] == new
    assert profsync.report(f"{old}/h.xplane.pb").hosts[0].requests.count == 3
    assert "has no runs" in run_profsync("report", "latest", "--logdir", tmp_path / "scratch", status=1).stderr
    assert not any((tmp_path / "scratch").iterdir())


def test_a_fault_in_a_bucket_is_told_by_its_url(s3):
    obstore.put(s3.store(), "plugins/profile/cut/h.xplane.pb", xplane_bytes()[:-9])
    url = f"{s3.url}/plugins/profile/cut"
    assert f"{url}/h.xplane.pb" in run_profsync("report", url, status=1).stderr
    assert f"profsync report latest --logdir {s3.url}" in run_profsync("report", s3.url, status=1).stderr
