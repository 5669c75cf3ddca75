"""One browser for each file, since each takes seconds to start."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with chromium() as started:
        yield started


@pytest.fixture
def new_page(browser):
    """`new_page(width, theme)`. A narrow one is a phone's. The test fails if one crashed or broke its policy."""
    contexts, faults = [], []

    def is_ours(url):
        return "/static/" in url and "/plugin/profile/" not in url

    def open_page(width=1280, theme="light"):
        size, is_phone = {"width": width, "height": 844}, width < 500
        phone = {"is_mobile": True, "has_touch": True, "screen": size} if is_phone else {}
        contexts.append(browser.new_context(viewport=size, color_scheme=theme, **phone))
        page = contexts[-1].new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: is_ours(error.stack or "") and faults.append(error.stack))
        page.on(
            "console", lambda said: is_ours(said.location["url"]) and "Policy" in said.text and faults.append(said.text)
        )
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []
