"""The runs page in a real browser, from a sidecar and from TensorBoard under a --path_prefix."""

import html
import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

from profsync.logdir.layout import trace_link
from tests.analysis.scenes import MODEL, SCRIPT, traffic
from tests.support.browser import cut_off, screenshot
from tests.support.folders import put, put_run, snapshot
from tests.support.processes import Sidecar, wait_until
from tests.support.standins import StandInWorker
from tests.support.traces import xplane_bytes, xspace_of
from tests.support.viewers import TabViewer

DAY, START = 86_400, 1_772_442_000
HOSTILE = "<img src=x onerror=top.broken=1> 100% #1?"
PLACES = ["sidecar", "tab"]
# The stretch that the trace viewer shows, once it has drawn one.
SHOWN_MS = """() => {
  const view = document.querySelector("tr-ui-timeline-track-view");
  const shown = view?.model && view.viewport.currentDisplayTransform;
  return shown && [0, view.viewWidth_ * devicePixelRatio].map((x) => shown.xViewToWorld(x));
}"""


def trace(ops=MODEL, **options):
    return xspace_of(traffic(ops=ops, **options)).SerializeToString()


def tab_of(page):
    expect(page.frame_locator("iframe:visible").locator("main")).to_be_visible()
    return page.frame(url=re.compile("/profsync/index.html"))


@dataclass
class Site:
    logs: Path
    sidecar: Sidecar
    board: TabViewer

    def open(self, page, place):
        """The frame that holds the runs page, once it has rows."""
        if place == "sidecar":
            page.goto(self.sidecar.url)
            frame = page.main_frame
        else:
            page.goto(f"{self.board.url}/#profsync")
            frame = tab_of(page)
        expect(frame.locator("tr.run").first).to_be_visible()
        return frame


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Three releases, of which the second has a slow tail. Their names are not in the order of their times."""
    logs = tmp_path_factory.mktemp("logs")
    tail = {index: {"feature_lookup": 38} for index in range(10, 120, 25)}
    for day, (name, release) in enumerate([("mon", "v1"), ("tue", "v1"), ("wed", "v10"), ("team/thu", "v10")]):
        slow = tail if release == "v10" else None
        put_run(logs, name, START + day * DAY, {"pod-a": trace(seed=day, slow=slow)}, {"release": release})
    hosts = {f"pod-{number}": trace(MODEL | {f"only_on_{number}": 0.1}, seed=number) for number in range(6)}
    put_run(logs, "fleet", START + 4 * DAY, hosts, {"release": "v11", "zone": "europe-west4-a"})
    put_run(logs, HOSTILE, START - DAY, {HOSTILE: trace({SCRIPT: 4})}, {"note": SCRIPT})
    with (
        StandInWorker() as worker,
        TabViewer(logs) as board,
        Sidecar(
            tmp_path_factory.mktemp("spool"),
            logs,
            "--tensorboard-url",
            board.url,
            "--pod",
            "serving-0",
            host=worker.address,
        ) as sidecar,
    ):
        yield Site(logs, sidecar, board)


def names(frame):
    return frame.locator("td.name > a")


def row(frame, name):
    return frame.locator("tbody").filter(has=frame.get_by_role("link", name=name, exact=True))


def fits(frame):
    return frame.evaluate("document.documentElement.scrollWidth <= document.documentElement.clientWidth")


def is_dark(frame):
    return max(map(int, re.findall(r"\d+", frame.evaluate("getComputedStyle(document.body).backgroundColor")))) < 128


def is_timeline(response):
    return urlsplit(response.url).path.endswith("/plugin/profile/data") and "trace_viewer" in response.url


def report_of(frame):
    expect(frame.frame_locator("iframe").locator("h1")).to_be_visible()
    return frame.locator("iframe").element_handle().content_frame()


@pytest.mark.parametrize(("width", "theme"), [(1280, "light"), (390, "dark")])
@pytest.mark.parametrize("place", PLACES)
def test_the_list_and_a_report_can_be_read(site, new_page, place, width, theme):
    page = new_page(width, theme)
    frame = site.open(page, place)
    expect(names(frame)).to_have_text(["fleet", "team/thu", "wed", "tue", "mon", HOSTILE])
    expect(frame.locator("#chart .p99 circle")).to_have_count(6)
    expect(row(frame, "wed")).to_contain_text("feature_lookup")
    expect(row(frame, "wed").locator(".number")).to_have_text([re.compile(r"^4\.\d+ ms"), re.compile(r"^42\S* ms")])
    expect(frame.locator("#chart .value")).to_have_text(["v1", "v10", "v11"])
    assert frame.evaluate("innerWidth") == pytest.approx(width, abs=2)  # In TensorBoard, a phone's frame is 980 wide.
    assert row(frame, "wed").locator(".verdict").evaluate("cell => cell.clientWidth") > 250
    assert (fits(frame), is_dark(frame)) == (True, theme == "dark")
    screenshot(page, f"{place}-runs-{width}-{theme}")

    frame.get_by_role("link", name="wed", exact=True).click()
    report = report_of(frame)
    expect(report.locator("h1")).to_contain_text("feature_lookup")
    assert min(lane.bounding_box()["width"] for lane in report.locator(".lanes svg:visible").all()) > 100
    assert (fits(frame), fits(report), cut_off(report), is_dark(report)) == (True, True, [], theme == "dark")
    screenshot(page, f"{place}-report-{width}-{theme}")


def test_the_tab_follows_tensorboards_own_theme(site, new_page):
    page = new_page(theme="light")
    frame = site.open(page, "tab")
    frame.get_by_role("link", name="wed", exact=True).click()
    report = report_of(frame)
    page.locator("app-header-dark-mode-toggle button").click()
    page.get_by_role("menuitem", name="Dark").click()
    expect(frame.locator("html")).to_have_css("color-scheme", "dark")
    assert (is_dark(frame), is_dark(report)) == (True, True)


@pytest.mark.parametrize("place", PLACES)
def test_runs_are_filtered_compared_shared_and_saved(site, new_page, place):
    page = new_page()
    frame = site.open(page, place)
    row(frame, "tue").get_by_role("button", name="release=v1").click()
    expect(names(frame)).to_have_text(["tue", "mon"])
    expect(frame.locator("#chart .p99 circle")).to_have_count(2)
    frame.get_by_label("Compare tue").check()
    frame.get_by_role("button", name="Stop filtering").click()
    frame.get_by_label("Filter").fill("no such thing")
    expect(names(frame)).to_have_count(0)
    frame.get_by_label("Filter").fill("release=v1")
    expect(names(frame)).to_have_text(["tue", "mon"])
    frame.get_by_label("Filter").fill(row(frame, "mon").locator(".name .soft").inner_text())
    expect(names(frame)).to_have_text(["mon"])
    frame.get_by_label("Filter").fill("POD-A thu")
    expect(names(frame)).to_have_text(["team/thu"])
    frame.get_by_label("Compare team/thu").check()
    frame.get_by_role("link", name="Compare", exact=True).click()
    report = report_of(frame)
    verdict = report.locator("h1").inner_text()
    expect(report.locator("#run")).to_contain_text("2026-03-05 09:00:00 UTC, release=v10")
    expect(report.locator("#base h2")).to_contain_text(re.compile("tue 2026-03-03 09:00:00 UTC, release=v1$"))
    expect(report.locator("#base a.trace")).to_have_attribute("href", trace_link(site.board.url, "tue", "pod-a"))
    screenshot(page, f"{place}-comparison")

    with page.expect_download() as saved:
        frame.get_by_role("button", name="Save", exact=True).click()
    assert saved.value.suggested_filename == "team_thu-against-tue.html"
    assert trace_link(site.board.url, "team/thu", "pod-a") in html.unescape(saved.value.path().read_text())
    with page.expect_download() as saved:
        frame.get_by_role("button", name="Save JSON").click()
    assert json.loads(saved.value.path().read_text())["comparison"]["base"] == f"{site.logs}/plugins/profile/tue"

    frame.get_by_role("button", name="Share").click()
    other = new_page()
    other.goto(frame.locator("#report > p a").inner_text())
    expect(report_of(other.main_frame).locator("h1")).to_have_text(verdict)
    frame.get_by_role("link", name="All runs").click()
    expect(names(frame)).to_have_text(["team/thu"])


@pytest.mark.parametrize("place", PLACES)
def test_names_stay_text_and_reading_writes_nothing(site, new_page, place):
    page, before = new_page(), snapshot(site.logs)
    frame = site.open(page, place)
    row(frame, HOSTILE).get_by_role("button", name="Files").click()
    with page.expect_download() as download:
        row(frame, HOSTILE).get_by_role("button", name=".xplane.pb").click()
    assert download.value.path().read_bytes() == trace({SCRIPT: 4})
    frame.get_by_role("link", name=HOSTILE, exact=True).click()
    expect(report_of(frame).get_by_text(SCRIPT).first).to_be_visible()
    assert (page.evaluate("top.broken"), snapshot(site.logs)) == (None, before)


@pytest.mark.parametrize(("place", "number"), [("sidecar", 5), ("tab", 3)])
def test_each_host_leads_to_its_own_section_and_its_own_trace(site, new_page, place, number):
    page, host = new_page(), f"pod-{number}"
    frame = site.open(page, place)
    row(frame, "fleet").get_by_role("button", name="6 hosts").click()
    expect(frame.get_by_role("link", name="Trace of")).to_have_count(6)
    listed = frame.get_by_role("link", name=f"Trace of {host}").get_attribute("href")

    frame.get_by_role("link", name="fleet", exact=True).click()
    report = report_of(frame)
    report.get_by_role("link", name=host, exact=True).first.click()
    heading = report.get_by_role("heading", name=host).last
    expect(heading).to_be_in_viewport()
    link = heading.get_by_role("link", name=f"Trace of {host}")
    expect(link).to_have_attribute("href", listed)

    with page.context.expect_event("response", is_timeline, timeout=120_000) as drawn:
        link.click()
    query = parse_qs(urlsplit(drawn.value.url).query)
    assert query.get("hosts", query.get("host")) == [host]
    assert set(re.findall(r"only_on_\d", site.board.http.get(drawn.value.url).text)) == {f"only_on_{number}"}


def test_a_slow_request_opens_at_its_own_stretch_of_a_trace_that_can_be_reloaded(site, new_page):
    page = new_page()
    frame = site.open(page, "tab")
    slowest = site.board.http.get(f"{site.board.tab}/v1/runs/thu/report?prefix=team").json()["hosts"][0]["slowest"][0]
    frame.get_by_role("link", name="team/thu", exact=True).click()
    report = report_of(frame)
    link = report.locator("td a.trace").first
    assert link.get_attribute("href") in [each.get_attribute("href") for each in report.locator(".diagnosis a").all()]
    with page.context.expect_page() as opened:
        link.click()
    viewer, start, length = opened.value, slowest["offset_ms"], slowest["latency_ms"]

    def shows_the_request():
        shown = viewer.wait_for_function(SHOWN_MS).json_value()
        return start - length < shown[0] <= start and start + length <= shown[1] < start + 2 * length

    wait_until(shows_the_request)
    screenshot(viewer, "trace-of-a-slow-request")
    assert viewer.reload().ok
    wait_until(shows_the_request)

    report.locator(".diagnosis").get_by_role("link", name="slow_op").click()
    expect(report.locator("#about-slow_op")).to_be_in_viewport()


def test_reloading_tensorboard_keeps_the_filter_and_the_open_report(site, new_page):
    page = new_page()
    frame = site.open(page, "tab")
    row(frame, "tue").get_by_role("button", name="release=v1").click()
    frame.get_by_role("searchbox").fill("TUE")
    page.reload()
    frame = tab_of(page)
    expect(frame.get_by_role("searchbox")).to_have_value("TUE")
    expect(frame.get_by_role("button", name="Stop filtering by release=v1")).to_be_visible()
    frame.get_by_role("link", name="tue", exact=True).click()
    report_of(frame)
    page.reload()
    frame = tab_of(page)
    expect(report_of(frame).locator("#run b")).to_have_text("tue")
    frame.get_by_role("link", name="All runs").click()
    expect(names(frame)).to_have_text(["tue"])


@pytest.mark.parametrize("place", PLACES)
def test_the_list_keeps_itself_up_to_date_and_tells_of_faults_in_place(site, new_page, place, request):
    page, extra = new_page(390), site.logs / f"later-{place}"
    request.addfinalizer(lambda: shutil.rmtree(extra))
    frame = site.open(page, place)
    put(extra, "plugins/profile/cut/h.xplane.pb", xplane_bytes()[:-9])
    expect(row(frame, f"{extra.name}/cut").locator(".verdict .bad")).to_contain_text(f"{extra}/plugins/profile/cut/h")

    put(extra, "plugins/profile/half/cut.xplane.pb", xplane_bytes()[:-9])
    put(extra, "plugins/profile/half/whole.xplane.pb", xplane_bytes())
    expect(row(frame, f"{extra.name}/half").locator(".number").first).to_have_text("1 ms")
    expect(row(frame, f"{extra.name}/half").locator(".verdict .bad")).to_contain_text("half/cut.xplane.pb")

    for number in range(110):
        put(extra, f"plugins/profile/old{number}/h.overview_page.pb", b"x", age=10**9 + number)
    expect(names(frame)).to_have_count(50)
    frame.get_by_role("button", name="Show more").dblclick()
    expect(names(frame)).not_to_have_count(50)
    assert len(set(shown := names(frame).all_inner_texts())) == len(shown) >= 100

    last = row(frame, f"{extra.name}/old90")
    last.get_by_role("button", name="Files").click()
    file = last.get_by_role("button", name="h.overview_page.pb")
    page.route("**/files/*", lambda route: route.abort())
    file.click()
    expect(last.get_by_text("does not answer")).to_be_in_viewport()


def test_the_tab_is_read_only_and_stays_inside_the_logdir(site, tmp_path):
    put(tmp_path, "plugins/profile/run/h.xplane.pb", xplane_bytes())
    (site.logs / "link").symlink_to(tmp_path)
    ask = site.board.http.request
    assert ask("POST", f"{site.board.tab}/v1/captures").status_code == 405
    for path in (
        "v1/runs/run/files/h.xplane.pb?prefix=link",
        f"v1/runs/run?prefix=../{tmp_path.name}",
        f"v1/runs/mon/report?against={tmp_path}/run",
        "static/..%2fpage.py",
    ):
        assert (path, ask("GET", f"{site.board.tab}/{path}").json()["code"]) == (path, "not_found")
    assert ask("GET", f"{site.board.tab}/v1/overview?limit=501").status_code == 422


def test_a_tab_that_cannot_load_does_not_keep_tensorboard_from_starting(tmp_path):
    put(tmp_path, "sitecustomize.py", b"import sys; sys.modules['profsync.errors'] = None")
    put(tmp_path, "logs/plugins/profile/run/h.xplane.pb", xplane_bytes())
    with TabViewer(tmp_path / "logs", env={"PYTHONPATH": str(tmp_path)}) as board:
        assert "profsync" not in board.http.get("/data/plugins_listing").json()
        assert (board.runs(), "profsync.errors" in board.log) == (["run"], True)
