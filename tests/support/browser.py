"""Headless Chromium, through Playwright."""

import contextlib

from tests.support import environments

# Chromium calls home at every start, so no name but loopback's resolves.
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.*, EXCLUDE localhost",
]


@contextlib.contextmanager
def chromium():
    """A Playwright `Browser`: the Chromium or Chrome on PATH, since Playwright's own is a large download."""
    path = environments.program("chromium", "chromium-browser", "google-chrome")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_FLAGS)
        with contextlib.closing(browser):
            yield browser


def screenshot(page, name):
    """Save the page as build/screenshots/NAME.png, for a person to look at."""
    path = environments.ROOT / "build" / "screenshots" / f"{name}.png"
    page.screenshot(path=path, full_page=True)
    return path
