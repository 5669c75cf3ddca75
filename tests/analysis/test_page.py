import re

import pytest

from profsync.analysis.present import wording
from profsync.analysis.report import report
from profsync.vitals import Series, Vital, Vitals
from tests.analysis.scenes import MODEL, SCRIPT, span, traffic, write
from tests.support.browser import broken_words, cut_off, screenshot
from tests.support.gpu_loops import Loop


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
    ops = {f"recommender/user_tower/attention_block_{index}/projection/MatMul": 1 for index in range(3)}
    source = write(tmp_path / "new", traffic(20, ops, slow={5: {"0" * 5000: 90}}))
    report(source, against=write(tmp_path / "base", traffic(20, ops)), html=tmp_path / "report.html")
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto((tmp_path / "report.html").as_uri())
    page.locator("details.rest > summary").click()
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert (cut_off(page), broken_words(page, "main")) == ([], [])
    assert min(lane.bounding_box()["width"] for lane in page.locator(".lanes svg").all()) > 120


def test_page_has_one_figure_for_the_median_and_a_name_for_each_side(tmp_path):
    spans = traffic(40, scale=lambda index: 1 + index % 2 / 2)  # No request takes the median time.
    base, new = (write(tmp_path / side / "run/pod.xplane.pb", spans) for side in ("before", "after"))
    (host,) = report(new, against=base, html=tmp_path / "report.html").hosts
    text = re.sub("<[^>]*>", "", (tmp_path / "report.html").read_text())
    assert set(re.findall(r"(?i)median(?: request took| of|:)? ([\d.]+) ms", text)) == {f"{host.requests.p50_ms:.3g}"}
    assert "after/run/pod.xplane.pb" in text and "before/run/pod.xplane.pb" in text


def test_page_of_a_fleet_lists_every_host_and_draws_the_worst(tmp_path):
    for index in range(12):
        write(tmp_path / f"pod-{index}.xplane.pb", traffic(20, {**MODEL, "embed": 9 if index == 9 else 1}, seed=index))
    report(tmp_path, html=tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text()
    assert all(f"pod-{index}" in text for index in range(12))
    assert text.count("Latency histogram") == 8
    assert '<section id="host-0">\n<h2>pod-9 ' in text


def test_the_answer_the_slow_requests_and_where_time_goes_come_first_and_the_rest_on_request(tmp_path, page):
    slow = {index: {"feature_lookup": 38} for index in range(10, 120, 25)}
    result = report(write(tmp_path, [*traffic(slow=slow), span("mine", 0, 1, "job")]), html=tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    shown = " ".join(page.locator(".checked").all_text_contents())
    unfound = [wording.cause_name(check.code) for check in result.hosts[0].checked if check.outcome != "found"]
    assert unfound and all(name in shown for name in unfound)
    parts = [page.locator(part).first for part in (".diagnosis", "td a.trace", "td:has-text('dense_1')")]
    heights = [part.bounding_box()["y"] for part in parts]
    assert (heights, page.locator("table:visible").count()) == (sorted(heights), 2)
    page.locator("details.rest > summary").click()
    assert page.get_by_role("cell", name="mine").is_visible()


def test_vitals_are_drawn_under_the_latency_on_its_axis(tmp_path, page):
    """The server waits for a core just while its one slow request runs."""
    trace = write(tmp_path, traffic(400, slow={200: {"embed": 60}}))
    (slow, *_) = report(trace).hosts[0].slowest
    times = tuple(range(0, 700, 5))
    series = {
        Vital.ON_CORE.value: Series(times, tuple(0.4 * at for at in times)),
        Vital.WAITING_FOR_CORE.value: Series(times, tuple(min(max(at - slow.offset_ms, 0), 60) for at in times)),
        Vital.RESIDENT.value: Series(times, tuple(2**30 + 2**19 * at for at in times)),
        Vital.REJECTED.value: Series(times, (0,) * len(times)),
    }
    vitals = Vitals(start_ns=0, seconds=0.7, seen="process", series=series)
    trace.with_name("pod.vitals.json").write_bytes(vitals.encode())
    report(tmp_path, html=tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    screenshot(page, "report-vitals")

    assert page.locator(".strip").count() == 2
    dot = page.get_by_label("Latency over time").locator("circle.slow").bounding_box()
    waiting = page.locator("polyline.slow")
    points = [tuple(map(float, point.split(","))) for point in waiting.get_attribute("points").split()]
    rises_at, strip = next(x for x, y in points if y < 50), page.locator(".strip > svg").first.bounding_box()
    assert strip["x"] + strip["width"] * rises_at / 100 == pytest.approx(dot["x"] + dot["width"] / 2, abs=10)
    assert strip["y"] > dot["y"]


def test_a_gpu_report_leads_with_its_kernels_tells_them_apart_and_draws_a_lone_step_once(tmp_path, page):
    loop = Loop()
    with loop.step():
        for tile, time in ((64, 900), (128, 500)):
            loop.launch(f"void at::native::gemm_kernel<{tile}>(float*, int)", time)
        loop.item()
    result = report(loop.write(tmp_path), html=tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    screenshot(page, "report-gpu")

    kernels = page.locator("td.name[title]")
    assert len({kernel.short_name for kernel in result.hosts[0].kernels}) == 1
    assert len(set(kernels.all_inner_texts())) == 2
    assert page.locator(".lane").all_inner_texts()[:2] == [name.strip() for name in kernels.all_inner_texts()]
    assert kernels.first.bounding_box()["y"] < page.locator(".lanes").bounding_box()["y"]
    assert page.locator(".lanes .side").count() == 1
