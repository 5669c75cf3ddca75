import re

import pytest

from profsync.analysis.report import report
from tests.analysis.scenes import MODEL, SCRIPT, span, traffic, write
from tests.support.browser import screenshot


def test_page_leads_with_the_answer_draws_its_charts_offline_and_keeps_names_as_text(tmp_path, page):
    mine = span(f"<img src=x onerror=alert(2)>{SCRIPT}", 0, 1, "<b>thread")
    source = write(tmp_path / "<i>pod.xplane.pb", [*traffic(200, slow={50: {SCRIPT: 90}}), mine])
    result = report(source, against=write(tmp_path / "base", traffic()), html=tmp_path / "new/report.html")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "new/report.html").as_uri())
    screenshot(page, "report")

    assert requests == [page.url]
    assert page.locator("script, img, i").count() == 0
    assert page.locator("h1").inner_text() == result.verdict
    assert page.locator(".lanes > span.slow").first.inner_text() == SCRIPT
    assert page.get_by_label("Latency histogram").locator("rect.slow").count() == 1
    assert page.get_by_label("Latency over time").locator("circle.slow").count() == 1
    lane, bar = (page.locator(f".lanes {part}").first.bounding_box() for part in ("svg", "rect.slow"))
    assert bar["width"] / lane["width"] == pytest.approx(90 / 94.1, abs=0.01)


def test_page_with_long_names_fits_a_phone(tmp_path, page):
    report(write(tmp_path, traffic(20, slow={5: {"x" * 5000: 90}})), html=tmp_path / "report.html")
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto((tmp_path / "report.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert min(lane.bounding_box()["width"] for lane in page.locator(".lanes svg").all()) > 120


def test_page_has_one_figure_for_the_median_and_a_name_for_each_side(tmp_path):
    spans = traffic(40, scale=lambda index: 1 + index % 2 / 2)  # No request takes the median time.
    base, new = (write(tmp_path / side / "run/pod.xplane.pb", spans) for side in ("before", "after"))
    (host,) = report(new, against=base, html=tmp_path / "report.html").hosts
    text = re.sub("<[^>]*>", "", (tmp_path / "report.html").read_text())
    assert set(re.findall(r"(?i)median(?: request took| of|:)? ([\d.]+) ms", text)) == {f"{host.requests.p50_ms:.3g}"}
    assert "report of after/run/pod.xplane.pb" in text and "Against before/run/pod.xplane.pb" in text


def test_page_of_a_fleet_lists_every_host_and_draws_the_worst(tmp_path):
    for index in range(12):
        write(tmp_path / f"pod-{index}.xplane.pb", traffic(20, {**MODEL, "embed": 9 if index == 9 else 1}, seed=index))
    report(tmp_path, html=tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text()
    assert all(f"pod-{index}" in text for index in range(12))
    assert text.count("Latency histogram") == 8
    assert '<section id="host-0">\n<h2 data-host="pod-9">pod-9 ' in text
