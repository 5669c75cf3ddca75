import sys
from pathlib import Path
from urllib.parse import quote

import pytest

import profsync
from tests.support.folders import RUN, put
from tests.support.processes import run, run_profsync
from tests.support.traces import xplane_bytes

# Waiting is left to other tests, since a generated hunt may last a day. Real names let some requests find a run.
SCHEMATHESIS = b"""
[[operations]]
include-path = "/v1/captures"
parameters = { wait = false }

[[operations]]
include-path-regex = "/v1/runs/.*files"
parameters = { run = "run", name = "h.xplane.pb" }
"""


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_runs_are_listed_in_pages_described_downloaded_and_analysed(
    request, kind, spool, logs, tmp_path, start_sidecar
):
    logdir = logs if kind == "folder" else request.getfixturevalue(kind).url
    for key in ("plugins/profile/a", "plugins/profile/b", "plugins/profile/c", f"team/x/{RUN}"):
        put(spool, f'{key}/é "h".xplane.pb', xplane_bytes(4))
    profsync.sync(spool, logdir)
    get = start_sidecar(tmp_path / "empty", logdir).http.get

    first = get("/v1/runs?limit=3").json()
    second = get("/v1/runs", params={"limit": 3, "after": first["next"]}).json()
    assert ([r["run"] for r in first["runs"] + second["runs"]], second["next"]) == (["team/x/run", "c", "b", "a"], None)
    (listed,) = get("/v1/runs?prefix=team/x").json()["runs"]
    assert get("/v1/runs/run?prefix=team/x").json() == listed | {"spooled": False}
    assert get("/v1/runs/run").status_code == 404

    name = quote('é "h".xplane.pb')
    download = get(f"/v1/runs/a/files/{name}")
    assert (download.content, download.headers["content-disposition"]) == (
        xplane_bytes(4),
        f"attachment; filename*=UTF-8''{name}",
    )
    report = get("/v1/runs/a/report").json()
    assert (report["source"], report["hosts"][0]["requests"]["count"]) == (f"{logdir}/plugins/profile/a", 4)
    page = get("/v1/runs/a/report", headers={"Accept": "text/html"})
    assert page.headers["content-type"].startswith("text/html")
    for answer in (page, get("/")):
        assert "default-src 'none'" in answer.headers["content-security-policy"]
        assert answer.headers["cross-origin-resource-policy"] == answer.headers["referrer-policy"] == "same-origin"


def test_schemathesis_finds_no_fault_in_the_schema(stand_in, spool, logs, tmp_path, start_sidecar):
    put(spool, f"{RUN}/h.xplane.pb", xplane_bytes())
    profsync.sync(spool, logs)
    sidecar = start_sidecar(spool, logs, "--max-duration", "10ms", host=stand_in.address, env={"PROFSYNC_TOKEN": "t"})
    put(tmp_path, "schemathesis.toml", SCHEMATHESIS)
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{sidecar.url}/openapi.json", "--checks", "all"]
    command += ["--exclude-checks", "use_after_free"]  # DELETE cancels a capture, which can then still be read.
    said = run([*command, "-H", "Authorization: Bearer t", "--max-examples", "25", "--seed", "1"], cwd=tmp_path).stdout
    assert "Tested: 14" in said


def test_any_run_that_is_listed_can_be_downloaded(spool, logs, start_sidecar):
    names = ["wide\u3000space", "hard\u00a0space", "joined\u200dword", "tab\tbed", ".dotted", "100%"]
    for name in names:
        put(logs, f"a{name}/plugins/profile/{name}/h{name}.xplane.pb", name.encode())
    get = start_sidecar(spool, logs).http.get
    paths = [
        f"/v1/runs/{quote(run['name'])}/files/{quote(run['hosts'][0]['files'][0]['name'])}?prefix={quote(run['prefix'])}"
        for run in get("/v1/runs").json()["runs"]
    ]
    assert sorted(get(path).text for path in paths) == sorted(names)
    assert "wide\u3000space" in run_profsync("ls", logs).stdout
