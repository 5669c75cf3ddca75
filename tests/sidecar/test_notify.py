import dataclasses
import html
import shlex
import threading
import types

import pytest

from profsync.errors import Code, Problem
from profsync.logdir.layout import trace_link, zoom_to
from profsync.results import CaptureResult, HostResult, HuntResult
from profsync.shipping.journal import Journal
from profsync.sidecar import notify
from profsync.sidecar.message import compose, for_google_chat, for_slack, for_teams
from tests.support.processes import free_port, run_profsync, wait_until
from tests.support.services import check_metrics
from tests.support.webhook import SECRET, Webhook

HOST = HostResult("pod-a", logdir="/logs", hunt=HuntResult(1, 0.2, 300, verdict="The hunt's verdict."))
DONE = CaptureResult("id", "succeeded", "run", hosts=(HOST,))
BODY = for_slack(compose("slow", DONE, None))
TRIGGER = ["--trigger", "p95>200ms", "--trigger-window", "3s", "--trigger-min-requests", "20"]


def report_about(op):
    diagnosis = {"summary": f"{op} was slow.", "evidence": f"{op} took 1 s", "advice": f"look at {op}"}
    diagnosis |= {"code": "slow_op", "offsets_ms": [100], "extra_ms": 36}
    slowest = [{"latency_ms": 40 + number, "offset_ms": 100 * number} for number in (3, 2, 1, 0)]
    host = {"host": "pod-a", "unit": "request", "requests": {"p50_ms": 4}, "slowest": slowest}
    return {"verdict": diagnosis["summary"], "hosts": [host | {"diagnoses": [diagnosis] * 9}]}


@pytest.fixture
def waits(monkeypatch):
    """The waits between tries, which take no time."""
    asked = []
    monkeypatch.setattr(notify, "time", types.SimpleNamespace(sleep=asked.append))
    return asked


@pytest.mark.parametrize("op", ["<!channel> <http://x|y> *a* :b: &amp;", "\x1b[2J\udc80\n", "&" * 9000, "a" * 9000])
def test_an_ops_name_stays_text_and_no_length_gets_the_message_refused(op):
    with Webhook() as webhook:
        assert notify.post(notify.Webhook(webhook.url), for_slack(compose("slow", DONE, report_about(op)))) is None

    (message,) = webhook.messages
    shown = [block["text"]["text"] for block in message["blocks"]]
    assert {(block["text"]["type"], block["text"]["emoji"]) for block in message["blocks"]} == {("plain_text", False)}
    assert (message["text"], message["mrkdwn"]) == ("\n".join(shown), False)
    assert message["text"] == html.escape(html.unescape(message["text"]), quote=False)
    assert html.unescape(shown[1]).startswith(op[:500].encode("unicode_escape").decode())


@pytest.mark.parametrize(
    ("url", "form"),
    [
        ("https://chat.googleapis.com/v1/spaces/A/messages?key=k", for_google_chat),
        ("https://a.environment.api.powerplatform.com:443/powerautomate/triggers/manual", for_teams),
        ("https://hooks.slack.com/services/T", for_slack),
        ("https://chat.example.com/chat.googleapis.com", for_slack),
    ],
)
def test_a_webhooks_host_says_what_it_takes(url, form):
    assert notify.Webhook.parse(url).format is form


@pytest.mark.parametrize("op", ["a<b & ``` <users/all> [x](y)", "\U0001f600" * 9000])
@pytest.mark.parametrize(("service", "form"), [("google_chat", for_google_chat), ("teams", for_teams)])
def test_other_services_get_what_they_take_with_no_escapes_of_slacks(service, form, op):
    linked = dataclasses.replace(DONE, hosts=(dataclasses.replace(HOST, trace_url="http://viewer.invalid/?a=1&b=2"),))
    with Webhook(service=service) as webhook:
        body = form(compose("slow", linked, report_about(op), "http://viewer.invalid"))
        assert notify.post(notify.Webhook(webhook.url), body) is None
        assert notify.post(notify.Webhook(webhook.url), BODY).code is Code.FORBIDDEN

    (message,) = webhook.messages
    assert "http://viewer.invalid/?a=1&b=2" in str(message) and "&amp;" not in str(message)
    if service == "google_chat":
        assert message["text"].count("```") == 2 and "<users/" not in message["text"]
    else:
        shown = [block["inlines"][0]["text"] for block in message["attachments"][0]["content"]["body"]]
        assert shown[1].startswith(op[:300])


def test_each_diagnosis_and_the_slowest_requests_link_to_their_own_stretch_of_the_trace():
    trace = trace_link("http://viewer.invalid", "r" * 128, "h" * 128)
    linked = dataclasses.replace(DONE, hosts=(dataclasses.replace(HOST, trace_url=trace),))
    text = html.unescape(for_slack(compose("slow", linked, report_about("op"), "http://viewer.invalid"))["text"])

    for offset, length in ((100, 40), (300, 43), (200, 42), (100, 41)):
        assert f"<{trace}{zoom_to(offset, length)}|" in text
    assert "profsync explain slow_op" in text


def test_with_no_report_the_message_has_the_hunts_verdict_and_says_why():
    text = for_slack(compose("slow", DONE, Problem(Code.OUT_OF_MEMORY, "out of memory", "allow more")))["text"]

    assert "The hunt's verdict.\nThere is no full report: out of memory" in text


def test_a_server_that_stays_out_of_threads_is_told_of_once():
    def job(code):
        result = CaptureResult("id", "failed", "run", Problem(code, code.value, "fix"))
        return types.SimpleNamespace(run="run", result=lambda: result)

    with Webhook() as webhook:
        notifier = notify.Notifier(notify.Webhook(webhook.url), "pod-a", None, None, Journal())
        for code in (Code.BUSY, Code.BUSY, Code.UNREACHABLE, Code.BUSY):
            notifier.follow(job(code), "p99>1s", "reason")
            wait_until(lambda: "notify" not in [thread.name for thread in threading.enumerate()], "the message")

    told = [message["text"].splitlines()[1] for message in webhook.messages]
    assert told == ["The capture failed: busy", "The capture failed: unreachable"]


def test_a_passing_trouble_is_sat_out_and_a_wish_to_wait_is_heeded_within_a_bound(waits, monkeypatch):
    monkeypatch.setattr(notify, "TRY_SECONDS", 1.0)
    with Webhook(503, 429, None) as webhook:
        assert notify.post(notify.Webhook(webhook.url), BODY) is None

    assert (webhook.messages, waits) == ([BODY], [1, 60, 15])


@pytest.mark.parametrize(("status", "tries"), [(500, 5), (404, 1), (302, 1)])
def test_it_gives_up_and_does_not_say_the_url(waits, status, tries):
    with Webhook(*[status] * 9) as webhook:
        problem = notify.post(notify.Webhook(webhook.url), BODY)

    assert (webhook.tries, len(waits)) == (tries, tries - 1)
    assert str(status) in problem.message and SECRET not in repr(problem)


def test_a_closed_port_is_named_without_the_url(waits):
    problem = notify.post(notify.Webhook(f"http://127.0.0.1:{free_port()}/{SECRET}"), BODY)

    assert "ConnectError" in problem.message and SECRET not in repr(problem)


@pytest.mark.parametrize("url", [f"127.0.0.1/{SECRET}", f"http://127.0.0.1:{SECRET}/", f"http:///{SECRET}"])
def test_a_bad_url_is_refused_and_not_shown(url):
    finished = run_profsync("serve", "--check", "--notify-url", url, status=2)

    assert "--notify-url" in finished.stderr and SECRET not in finished.stderr


def test_in_a_pod_a_bad_url_does_not_end_the_sidecar(spool, logs, start_sidecar):
    env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "PROFSYNC_NOTIFY_URL": SECRET}

    sidecar = start_sidecar(spool, logs, env=env)

    assert "--notify-url" in sidecar.http.get("/v1/status").json()["errors"][-1]["message"]
    assert SECRET not in sidecar.log


def test_the_messages_command_gives_the_report_from_a_bucket(worker, spool, s3, start_sidecar, tmp_path):
    serving = worker(clients=4, rate=100, slow_every=8, slow_ms=300)
    with Webhook() as webhook:
        flags = [*TRIGGER, "--metrics-url", serving.metrics_url, "--notify-url", webhook.url + "\n"]
        sidecar = start_sidecar(spool, s3.url, *flags, host=serving.address)
        (message,) = sidecar.wait_until(lambda: webhook.messages)
    _, verdict, *_, report = html.unescape(message["text"]).splitlines()

    assert run_profsync(*shlex.split(report)[1:], "--json", cwd=tmp_path).json["verdict"] == verdict
    assert "feature_lookup" in verdict


def test_a_webhook_that_hangs_holds_up_no_capture_and_no_exit(worker, spool, logs, start_sidecar):
    serving = worker(clients=4, rate=100, slow_every=8, slow_ms=300)
    with Webhook(*[None] * 9) as webhook:
        flags = [*TRIGGER, "--metrics-url", serving.metrics_url, "--notify-url", webhook.url]
        sidecar = start_sidecar(spool, logs, *flags, host=serving.address)
        sidecar.wait_until(lambda: webhook.tries)

        assert sidecar.http.post("/v1/captures?wait=true", json={"duration_ms": 200}).json()["state"] == "succeeded"
        assert sidecar.stop() == 0
        assert webhook.tries < 5 and SECRET not in sidecar.log


def test_a_trace_that_the_logdir_does_not_take_is_still_reported(worker, spool, logs, start_sidecar):
    serving = worker(clients=4, rate=100, slow_every=8, slow_ms=300)
    logs.mkdir()
    (logs / "plugins").write_text("in the way of every run, but not of the trigger's slots")
    with Webhook() as webhook:
        flags = [*TRIGGER, "--metrics-url", serving.metrics_url, "--notify-url", webhook.url]
        sidecar = start_sidecar(spool, logs, *flags, host=serving.address)

        (message,) = sidecar.wait_until(lambda: webhook.messages)

    assert "feature_lookup" in message["text"] and "safe in the sidecar's spool" in message["text"]


def test_a_capture_that_fails_is_told_too_and_a_refusal_is_counted(worker, spool, logs, start_sidecar):
    serving = worker(clients=4, rate=100, slow_every=8, slow_ms=300)
    with Webhook(410) as webhook:
        flags = [*TRIGGER, "--trigger-cooldown=1s", "--metrics-url", serving.metrics_url, "--notify-url", webhook.url]
        sidecar = start_sidecar(spool, logs, *flags)  # Its --host is a closed port.

        message = sidecar.wait_until(lambda: webhook.messages)[0]

    assert "The capture failed: cannot reach" in message["text"] and "Fix: " in message["text"]
    page, status = sidecar.http.get("/metrics").text, sidecar.http.get("/v1/status").text
    assert 'profsync_notifications_total{outcome="failed"} 1' in page
    check_metrics(page)
    assert "with status 410" in status and SECRET not in status + page + sidecar.log
