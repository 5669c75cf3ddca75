"""What only the sidecar's page has: its token, its health, and captures."""

import re
import signal

from playwright.sync_api import expect

from tests.support.browser import screenshot
from tests.support.folders import RUN, put
from tests.support.processes import free_port, wait_until
from tests.support.standins import StandInWorker, never_answer
from tests.support.traces import xplane_bytes


def captures(sidecar):
    return sidecar.http.get("/v1/captures").json()["captures"]


def test_a_real_worker_is_captured_hunted_and_seen_to_freeze(new_page, worker, spool, logs, start_sidecar):
    serving = worker(slow_every=25, slow_ms=40)
    sidecar = start_sidecar(spool, logs, "--pod", "serving-0", host=serving.address)
    page = new_page()
    page.goto(sidecar.url)
    outcome = page.locator("#outcome")
    page.get_by_label("Seconds").fill("1.5")
    page.get_by_label("Run name").fill("from-the-page")
    page.get_by_label("Labels").fill("release=v2")
    page.get_by_role("button", name="Capture").click()
    expect(outcome).to_contain_text("Captured from-the-page")
    expect(page.locator("td.name")).to_contain_text(re.compile("from-the-page.*release=v2"))
    expect(page.locator("td.verdict")).to_have_text(sidecar.http.get("/v1/runs/from-the-page/report").json()["verdict"])

    expect(page.get_by_label("Run name")).to_have_value("")
    page.get_by_label("Run name").fill("from-the-page")
    page.get_by_role("button", name="Capture").click()
    expect(page.get_by_label("Run name")).to_have_attribute("aria-invalid", "true")

    page.get_by_label("Run name").fill("the-hunt")
    page.get_by_label("Or wait for").fill("20000")
    page.get_by_role("button", name="Capture").click()
    expect(outcome).to_contain_text(re.compile("the-hunt.* 20 s"))
    page.get_by_role("button", name="Cancel").click()
    expect(outcome).to_contain_text(re.compile("the-hunt.*cancelled"))
    expect(outcome.locator(".bad")).to_have_count(0)

    page.get_by_label("Or wait for").fill("")
    page.get_by_label("Seconds").fill("60")
    page.get_by_role("button", name="Capture").click()
    expect(outcome).to_contain_text("recording")
    serving.send(signal.SIGSTOP)
    try:
        expect(page.locator("dd.bad")).to_have_text(f"{serving.address} does not answer")
        expect(outcome).to_contain_text("does not answer")
        screenshot(page, "sidecar-frozen")
    finally:
        serving.send(signal.SIGCONT)
    expect(page.locator("dd.good")).to_have_text(f"{serving.address} answers")
    expect(page.locator("#faults")).to_be_empty()
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("button", name="Capture")).to_be_enabled()


def test_a_cancel_shows_while_the_worker_is_still_waited_for(new_page, spool, logs, start_sidecar):
    with StandInWorker(never_answer) as worker:
        page = new_page()
        page.goto(start_sidecar(spool, logs, host=worker.address).url)
        page.get_by_label("Seconds").fill("0.05")
        page.get_by_role("button", name="Capture").click()
        expect(page.locator("#outcome")).to_contain_text("collecting")
        page.get_by_role("button", name="Cancel").click()
        expect(page.locator("#outcome")).to_contain_text("cancelling")
        expect(page.get_by_role("button", name="Cancel")).to_be_disabled()


def test_a_hunt_shows_its_name_time_and_worst_latency_in_every_tab(new_page, spool, logs, start_sidecar):
    with StandInWorker() as worker:
        sidecar = start_sidecar(spool, logs, host=worker.address)
        page, second = new_page(), new_page(390)
        page.goto(sidecar.url)
        page.get_by_label("Run name").fill("the-hunt")
        page.get_by_label("Or wait for").fill("50")
        page.get_by_role("button", name="Capture").click()
        second.goto(sidecar.url)
        said = re.compile(r"the-hunt.* 50 ms.* [1-9]\d* s of 5 min.* 1 ms")
        for each in (page, second):
            expect(each.locator("#outcome")).to_contain_text(said)
        screenshot(second, "sidecar-hunting-390")
        second.get_by_role("button", name="Stop").click()
        expect(page.get_by_role("button", name="Capture")).to_be_enabled()
        expect(page.locator("#outcome")).not_to_contain_text(said)
        expect(page.locator(".bad:visible")).to_have_count(0)
        assert "--" not in page.locator("#sidecar").text_content()


def test_a_hunt_on_an_idle_worker_gets_the_servers_own_fix(new_page, spool, logs, start_sidecar):
    with StandInWorker() as worker:
        worker.trace = xplane_bytes(0)
        sidecar, page = start_sidecar(spool, logs, host=worker.address), new_page()
        page.goto(sidecar.url)
        page.get_by_label("Or wait for").fill("50")
        page.get_by_label("Give up after").fill("0.02")
        page.get_by_role("button", name="Capture").click()
        error = wait_until(lambda: next((each["error"] for each in captures(sidecar)), None))
        expect(page.locator("#outcome")).to_contain_text(error["fix"])


def test_after_back_the_form_does_what_it_shows(new_page, spool, logs, start_sidecar):
    sidecar, page = start_sidecar(spool, logs), new_page()
    page.goto(sidecar.url)
    page.get_by_label("Or wait for").fill("50")
    page.goto(f"{sidecar.url}/healthz")
    page.go_back()
    expect(page.get_by_label("Seconds")).to_be_enabled()
    with page.expect_request("**/v1/captures") as sent:
        page.get_by_role("button", name="Capture").click()
    assert sent.value.post_data_json == {"duration_ms": 3000, "name": None, "labels": {}}


def test_a_failure_is_dated_and_goes_once_the_worker_is_back(new_page, spool, logs, start_sidecar):
    port = free_port()
    sidecar, page = start_sidecar(spool, logs, host=f"127.0.0.1:{port}"), new_page()
    page.goto(sidecar.url)
    page.get_by_role("button", name="Capture").click()
    expect(page.locator("#outcome .bad")).to_contain_text(re.compile(r"\d\d:\d\d:\d\d UTC"))
    with StandInWorker(port=port):
        expect(page.locator("dd.good")).to_be_visible()
        expect(page.locator("#outcome")).to_be_empty()
        expect(page.locator("#errors li")).to_have_count(1)


def test_spooled_captures_of_one_name_are_both_there_and_link_to_no_other_run(new_page, spool, logs, start_sidecar):
    logs.write_text("a file in the logdir's place")
    with StandInWorker() as worker:
        flags = ["--pod", "p", "--tensorboard-url", "http://board.invalid", "--cooldown", "0s"]
        sidecar, page = start_sidecar(spool, logs, *flags, host=worker.address), new_page()
        for requests in (5, 7):
            worker.trace = xplane_bytes(requests)
            answer = sidecar.http.post("/v1/captures?wait=true", json={"name": "twice", "duration_ms": 10})
            assert answer.json()["state"] == "spooled"
    report = sidecar.http.get("/v1/runs/twice/report").json()
    assert {host["host"]: host["requests"]["count"] for host in report["hosts"]} == {"p": 5, "p__2": 7}
    assert sidecar.http.get("/v1/runs/twice/files/p__2.xplane.pb").content == xplane_bytes(7)

    page.goto(sidecar.url)
    expect(page.get_by_role("button", name="2 hosts")).to_be_visible()
    page.get_by_role("link", name="twice").click()
    expect(page.frame_locator("iframe").locator("h1")).to_be_visible()
    expect(page.frame_locator("iframe").locator("a.trace[href]")).to_have_count(0)


def test_a_wrong_token_or_field_is_told_in_the_pages_own_words(new_page, spool, logs, start_sidecar):
    sidecar, page = start_sidecar(spool, logs, env={"PROFSYNC_TOKEN": "sécret"}), new_page()
    page.goto(sidecar.url)
    quote = "\N{RIGHT SINGLE QUOTATION MARK}"
    for token, said in (("wrong", "refused"), (f"it{quote}s", quote)):
        page.get_by_label("Token").fill(token)
        page.get_by_role("button", name="Use token").click()
        expect(page.locator("#token-note")).to_contain_text(said)
    page.reload()
    page.get_by_label("Token").fill("sécret")
    page.get_by_role("button", name="Use token").click()

    for field, wrong, right, said in (
        ("Seconds", "61", "1", "0.001 to 60"),
        ("Run name", "my run", "", "my-run"),
        ("Labels", "v2", "", "release=v2"),
        ("Or wait for", "-1", "", "0.001 to 30000"),
    ):
        page.get_by_label(field).fill(wrong)
        page.get_by_role("button", name="Capture").click()
        expect(page.locator("#outcome")).to_contain_text(said)
        expect(page.get_by_label(field)).to_be_focused()
        page.get_by_label(field).fill(right)
    assert (
        sidecar.http.get("/v1/captures", headers={b"Authorization": "Bearer sécret".encode()}).json()["captures"] == []
    )


def test_each_trouble_is_shown_while_it_lasts_and_no_longer(new_page, spool, logs, start_sidecar):
    logs.write_text("a file in the logdir's place")
    with StandInWorker() as worker:
        sidecar, page = start_sidecar(spool, logs, host=worker.address), new_page()
        page.goto(sidecar.url)
        expect(page.locator("dd.bad")).to_have_text(f"{logs} cannot be written")
        page.get_by_label("Seconds").fill("0.05")
        page.get_by_label("Run name").fill("waits")
        page.get_by_role("button", name="Capture").click()
        expect(page.locator("#outcome")).to_contain_text("waits is safe in the spool")
        expect(page.locator("tr.run")).to_contain_text(re.compile("In the spool.*1 ms"))
        page.get_by_role("button", name="Files").click()
        with page.expect_download() as download:
            page.get_by_role("button", name=".xplane.pb").click()
        assert download.value.path().read_bytes() == worker.trace
        screenshot(page, "sidecar-spooled")
        page.get_by_role("link", name="Open its report").click()
        expect(page.frame_locator("iframe").get_by_text("5 requests").first).to_be_visible()
        page.go_back()

        logs.unlink()
        expect(page.locator("#outcome")).to_contain_text("Captured waits")
        expect(page.get_by_text("still in the sidecar's spool")).to_have_count(0)
        expect(page.locator(".banner:visible, .bad:visible")).to_have_count(0)
        page.context.set_offline(True)
        expect(page.get_by_text("The sidecar does not answer")).to_be_visible()
        page.context.set_offline(False)
        expect(page.get_by_text("does not answer")).to_have_count(0)


def test_the_first_run_replaces_the_note_that_there_is_none(new_page, spool, logs, start_sidecar):
    page = new_page()
    page.goto(start_sidecar(spool, logs).url)
    expect(page.get_by_text("No runs yet")).to_be_visible()
    put(spool, f"{RUN}/h.xplane.pb", xplane_bytes())
    expect(page.locator("tr.run")).to_have_count(1)
    expect(page.get_by_text("No runs yet")).to_have_count(0)


def test_a_real_browser_on_another_origin_cannot_start_a_capture(new_page, spool, logs, tmp_path, start_sidecar):
    sidecar, page = start_sidecar(spool, logs), new_page()
    page.goto(put(tmp_path, "other.html", b"<p>another origin").as_uri())
    with page.expect_response(f"{sidecar.url}/v1/captures") as answer:
        page.set_content(f'<form method="post" action="{sidecar.url}/v1/captures"><button>Go</button></form>')
        page.get_by_role("button").click()
    assert (answer.value.status, sidecar.http.get("/v1/captures").json()) == (403, {"captures": []})
