"""The chart of the listed runs, on histories that the list's route is made to answer."""

import pytest
from playwright.sync_api import expect

from profsync.logdir.receipts import timestamp
from tests.support.browser import broken_words, screenshot
from tests.support.processes import Sidecar

START = 1_772_442_000


@pytest.fixture(scope="module")
def sidecar(tmp_path_factory):
    with Sidecar(tmp_path_factory.mktemp("spool"), tmp_path_factory.mktemp("logs")) as started:
        yield started


def run(hour, p99=8, **labels):
    summary = {"verdict": "", "unit": "request", "p50_ms": 4, "p99_ms": p99, "error": None}
    row = {"run": f"at-{hour}", "time": timestamp(START + 3600 * hour), "labels": labels, "summary": summary}
    return row | {"hosts": 1, "trace_host": None, "size": 1, "spooled": False, "pending": False}


def chart_of(page, sidecar, runs):
    overview = {"logdir": "logs", "runs": runs[::-1], "more": False, "total": len(runs), "unread": 0, "error": None}
    page.route("**/v1/overview*", lambda route: route.fulfill(json=overview))
    page.goto(sidecar.url)
    expect(page.locator("#chart .p99 circle")).to_have_count(len(runs))
    return page.locator("#chart")


def middle(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2


@pytest.mark.parametrize("width", [1280, 390])
def test_every_release_is_named_in_full_under_its_own_runs(sidecar, new_page, width):
    """Seven dated releases, of which the slow one was rolled back within hours. A zone changes once."""
    releases = [f"2026-03-{day:02}.build-{day}" for day in range(1, 8)]
    runs = [run(24 * day, release=releases[day // 3], zone="ab"[day > 9]) for day in range(18)]
    runs += [run(24 * 13 + 2, p99=90, release=releases[6], zone="b")]
    page = new_page(width)
    chart = chart_of(page, sidecar, sorted(runs, key=lambda each: each["time"]))
    screenshot(page, f"chart-{width}")

    assert sorted(chart.locator(".value").all_inner_texts()) == releases
    assert broken_words(page, ".value") == []
    spike = chart.locator(".p99 a", has_text=f"release={releases[6]}")
    assert middle(chart.locator(".value", has_text=releases[6]).locator("i")) == pytest.approx(middle(spike), abs=1)
    expect(chart.locator(".value", has_text=releases[4]).locator("i")).to_have_count(2)

    chart.get_by_label("By label").select_option("zone")
    expect(chart.locator(".value")).to_have_text(["a", "b"])


def test_of_too_many_releases_the_slowest_are_named(sidecar, new_page):
    runs = [run(hour, p99=90 if hour == 33 else 8, commit=f"c{hour}") for hour in range(40)]
    values = chart_of(new_page(), sidecar, runs).locator(".value").all_inner_texts()
    assert (len(values), "c33" in values) == (12, True)
