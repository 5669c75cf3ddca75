from playwright.sync_api import expect

import profsync
from tests.support.browser import screenshot
from tests.support.folders import put
from tests.support.traces import Span, xspace_of

HOSTILE = "<script>window.top.broken=1</script>"
HOSTILE_FILE = "<img src=x onerror=window.broken=1>"


def test_the_page_captures_downloads_and_reports_with_a_token_and_shows_names_as_text(
    page, worker, spool, logs, tmp_path, start_sidecar
):
    spans = [Span("SessionRun", 0, 9 * 10**9, {"_r": 1}), Span(f"{HOSTILE}:MatMul", 10**9, 7 * 10**9)]
    trace = xspace_of(spans).SerializeToString()
    put(spool, f"plugins/profile/{HOSTILE_FILE}/{HOSTILE_FILE}.xplane.pb", trace)
    profsync.sync(spool, logs)
    flags = ["--pod", "serving-0", "--tensorboard-url", "http://127.0.0.1:6006/"]
    serving = worker(slow_every=25, slow_ms=40)
    sidecar = start_sidecar(spool, logs, *flags, host=serving.address, env={"PROFSYNC_TOKEN": "secret"})
    asked, crashes = [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", crashes.append)
    expect.set_options(timeout=60_000)

    page.goto(sidecar.url)
    for token, shown in (("wrong", "That token was refused"), ("secret", f"{serving.address} answers")):
        page.get_by_label("Token").fill(token)
        page.get_by_role("button", name="Use token").click()
        expect(page.get_by_text(shown)).to_be_visible()

    hostile = page.get_by_role("row").filter(has_text=HOSTILE_FILE)
    hostile.get_by_role("button", name="Report").click()
    expect(page.frame_locator("iframe").get_by_text(HOSTILE).first).to_be_visible()
    with page.expect_download() as download:
        hostile.get_by_role("button", name=".xplane.pb").click()
    assert download.value.path().read_bytes() == trace

    page.get_by_label("Run name").fill("from-the-page")
    page.get_by_role("button", name="Capture").click()
    expect(page.get_by_role("progressbar")).to_be_visible()
    screenshot(page, "sidecar-capturing")
    expect(page.get_by_text("Captured from-the-page")).to_be_visible()
    row = page.get_by_role("row").filter(has_text="from-the-page")
    link = "http://127.0.0.1:6006/data/plugin/profile/index.html?run=from-the-page&tag=trace_viewer%40&host=serving-0"
    expect(row.get_by_role("link", name="Trace viewer")).to_have_attribute("href", link)
    row.get_by_role("button", name="Report").click()
    expect(page.get_by_text("Report of from-the-page")).to_be_visible()
    expect(page.frame_locator("iframe").get_by_text("feature_lookup").first).to_be_visible()
    screenshot(page, "sidecar-report")

    assert (page.evaluate("window.broken"), crashes) == (None, [])
    assert all(url.removeprefix("blob:").startswith(sidecar.url) for url in asked)


def test_a_real_browser_on_another_origin_cannot_start_a_capture(page, stand_in, spool, logs, tmp_path, start_sidecar):
    sidecar = start_sidecar(spool, logs, host=stand_in.address)
    page.goto(put(tmp_path, "other.html", b"<p>another origin").as_uri())
    with page.expect_response(f"{sidecar.url}/v1/captures") as answer:
        page.set_content(f'<form method="post" action="{sidecar.url}/v1/captures"><button>Go</button></form>')
        page.get_by_role("button").click()
    assert (answer.value.status, sidecar.http.get("/v1/captures").json()) == (403, {"captures": []})
