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


def cut_off(frame):
    """The text of each cell and heading that reaches past the right edge."""
    return frame.locator("td:visible, h1, h2, h3:visible").evaluate_all(
        "all => all.filter(each => each.getBoundingClientRect().right > innerWidth).map(each => each.textContent)"
    )


def broken_words(frame, selector):
    """The words, options and times in these elements that lie on more than one line."""
    return frame.locator(selector).evaluate_all("""all => all.flatMap((element) => {
      const texts = document.createTreeWalker(element, NodeFilter.SHOW_TEXT), found = [];
      for (let text; (text = texts.nextNode()); ) {
        for (const word of text.data.matchAll(/--[a-z-]+|\\d ms|[A-Za-z]+/g)) {
          const range = new Range();
          range.setStart(text, word.index);
          range.setEnd(text, word.index + word[0].length);
          if (range.getClientRects().length > 1) found.push(word[0]);
        }
      }
      return found;
    })""")
