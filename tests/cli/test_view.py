import gzip
import json
import re
import shutil
from urllib.parse import parse_qs, urljoin, urlsplit

import pytest
from playwright.sync_api import expect

import profsync
from profsync import limits
from profsync.cli.view_copy import ViewCopy
from profsync.logdir.catalog import list_runs
from profsync.store.folder import FolderStore
from tests.support import environments
from tests.support.browser import screenshot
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
        body = client.get(urljoin(link, parse_qs(urlsplit(link).query)["trace_data_url"][0]) + "&resolution=0").content
    events = json.loads(gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body)["traceEvents"]
    assert sum(event.get("name") == "SessionRun" for event in events) == 6
    assert (view.stop(), listening(port)) == (0, False)
    assert not any("xplane" in name for name in files(tmp_path / "scratch"))
    assert kind == "logdir" or snapshot(spool) == before


def test_the_copy_follows_its_source_as_files_go_break_and_mend(spool, logs):
    def listed():
        copy.update()
        return {
            run.run: [file.name for host in run.hosts for file in host.files] for run in list_runs(FolderStore(logs))
        }

    put(spool, f"{RUN}/a.xplane.pb", xplane_bytes())
    cut = put(spool, f"{RUN}/b.xplane.pb", xplane_bytes()[:-9], age=3600)
    other = put(spool, "plugins/profile/other/h.xplane.pb", xplane_bytes())
    copy = ViewCopy(FolderStore(spool), logs, limits.JSON_BYTES)
    assert listed() == {"run": ["a.xplane.pb", "b.source.unread"], "other": ["h.xplane.pb"]}
    assert copy.update() is None
    cut.write_bytes(xplane_bytes())
    other.unlink()
    assert listed() == {"run": ["a.xplane.pb", "b.xplane.pb"]}
    cut.unlink()
    assert (listed(), files(logs)) == ({"run": ["a.xplane.pb"]}, [f"{RUN}/a.profsync.json", f"{RUN}/a.xplane.pb"])


def test_the_page_of_a_copy_shows_what_cannot_be_read_and_loses_what_is_deleted(spool, start_process, page):
    put(spool, f"{RUN}/whole.trace.json.gz", trace_json_gz_bytes(6))
    put(spool, f"{RUN}/cut.xplane.pb", xplane_bytes()[:-9], age=3600)
    ruined = put(spool, "plugins/profile/ruined/h.xplane.pb", xplane_bytes()[:-9], age=7200)
    view = start_process([environments.python("viewer").with_name("profsync"), "view", spool, "--port", free_port()])
    view.wait_for_log("until you press Ctrl-C")
    page.goto(re.search(r"http://\S+#profsync", view.log)[0])
    tab = page.frame_locator("iframe:visible")
    expect(tab.locator(".verdict .bad")).to_contain_text([f"{RUN}/cut", "ruined/h"], timeout=60_000)
    screenshot(page, "view-damaged")
    shutil.rmtree(ruined.parent)
    expect(tab.locator("td.name > a")).to_have_text(["run"], timeout=60_000)


def test_without_the_extra_it_says_how_to_install_it(spool):
    assert "pip install '.[viewer]'" in run_profsync("view", spool, status=1).stderr
