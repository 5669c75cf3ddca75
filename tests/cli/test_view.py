import gzip
import json
import re

import pytest

import profsync
from tests.support import environments
from tests.support.folders import RUN, files, put, snapshot
from tests.support.processes import free_port, http_client, listening, run_profsync
from tests.support.traces import trace_json_bytes, trace_json_gz_bytes, xplane_bytes


@pytest.mark.parametrize("kind", ["logdir", "file", "bucket", "json only"])
def test_view_prints_a_link_that_serves_the_trace(request, kind, spool, tmp_path, start_process):
    source = spool
    if kind == "file":
        source = put(spool, "timeline.json", trace_json_bytes(6))
    elif kind == "json only":
        put(spool, f"{RUN}/h.trace.json.gz", trace_json_gz_bytes(6))
    else:
        put(spool, f"nested/{RUN}/h.xplane.pb", xplane_bytes(6))
    if kind == "bucket":
        source = profsync.sync(spool, request.getfixturevalue("s3").url).logdir
    before, port = snapshot(spool), free_port()
    (tmp_path / "scratch").mkdir()
    command = environments.python("viewer").with_name("profsync")
    view = start_process([command, "view", source, "--port", port], env={"TMPDIR": str(tmp_path / "scratch")})
    view.wait_for_log("until you press Ctrl-C")

    link = re.search(r"http://\S+index.html\S+", view.log)[0]
    with http_client("") as client:
        assert client.get(link).status_code == 200
        overview = re.search(r"(http://\S+)#profsync", view.log)[1] + "data/plugin/profsync/v1/overview"
        view.wait_until(lambda: len(client.get(overview).json()["runs"]) == 1)
        body = client.get(link.replace("index.html", "data") + "&resolution=0").content
    events = json.loads(gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body)["traceEvents"]
    assert sum(event.get("name") == "SessionRun" for event in events) == 6
    assert (view.stop(), listening(port)) == (0, False)
    assert not any("xplane" in name for name in files(tmp_path / "scratch"))
    assert kind == "logdir" or snapshot(spool) == before


def test_without_the_extra_it_says_how_to_install_it(spool):
    assert "pip install '.[viewer]'" in run_profsync("view", spool, status=1).stderr
