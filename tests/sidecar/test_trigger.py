import contextlib
import threading
import time
from types import SimpleNamespace

import pytest

from profsync.errors import Code, Problem, ProfsyncError, UsageError
from profsync.shipping.journal import Journal
from profsync.sidecar.trigger import Trigger
from profsync.sidecar.trigger_rules import Judge, TriggerSettings, parse_rules
from profsync.store.folder import FolderStore
from profsync.workers.address import Address
from profsync.workers.kinds.tensorflow_metrics import BOUNDS, TensorFlowMetrics
from tests.support.folders import files, receipt
from tests.support.processes import Sidecar, run_profsync, wait_until
from tests.support.standins import StandInPage

WORKER = Address("localhost", 8500)


def page(latencies_ms, api="Predict", model="m"):
    """A histogram as TF Serving prints it."""
    return "".join(
        f':tensorflow:serving:request_latency_bucket{{model_name="{model}",API="{api}",entrypoint="GRPC",'
        f'le="{text}"}} {sum(ms * 1000 < float(text) for ms in latencies_ms)}\n'
        for text in (*(f"{bound * 1e6:g}" for bound in BOUNDS), "+Inf")
    )


def calls(model, **by_status):
    line = ':tensorflow:serving:request_count{{model_name="{}",status="{}"}} {}\n'
    return "".join(line.format(model, status, count) for status, count in by_status.items())


def parse_rule(text):
    (rule,) = parse_rules(text, WORKER)
    return rule


def judges(text, pages_by_second):
    rules = parse_rules(text, WORKER)
    for judge in (Judge(rule, rules, seconds=60) for rule in rules):
        for second, text in pages_by_second:
            judge.add(judge.rule.tallies(TensorFlowMetrics(), text) or {}, second)
        yield judge


def counted(*pages, at=None):
    at = at or range(len(pages))
    total = next(judges("p99>100ms", list(zip(at, pages, strict=True)))).counts(at[-1])[-1]
    return total.requests, total.bad


def reasons(rules, text):
    return [judge.reason(1, min_requests=100) for judge in judges(rules, [(0, ""), (1, text)])]


def test_only_requests_past_the_next_bound_are_known_to_be_slow():
    assert parse_rule("p99 > 100ms").bound == pytest.approx(0.12144, abs=1e-5)
    assert counted("", page([1, 110, 120, 122, 5000])) == (5, 2)


def test_requests_from_before_the_first_reading_and_health_probes_do_not_count():
    assert counted(page([500] * 9), page([500] * 9 + [1]) + page([500] * 7, api="")) == (1, 0)


def test_a_restart_a_new_series_and_a_newline_in_a_label_are_survived():
    assert counted(page([1] * 9), page([1, 500]), page([1, 500]) + page([500], model="a\nb")) == (3, 2)


def test_old_requests_leave_the_window_and_a_long_gap_is_not_counted():
    assert counted(page([]), page([500]), page([500] * 9), at=(0, 5, 600)) == (0, 0)


@pytest.mark.parametrize(
    ("rules", "small_model", "expected"),
    [
        ("p99>100ms", [500] * 4, ["4 of 4 requests of small took longer than 121 ms"]),
        ("p99>100ms", [500, 1, 1], [None]),  # One cold request.
        ("p99>100ms,small:p99>1s", [500] * 4, [None, None]),
        ("p99>100ms, small:p50 > 200ms", [500] * 4, [None, "4 of 4 requests of small took longer than 219 ms"]),
    ],
)
def test_a_busy_healthy_model_does_not_hide_a_slow_one(rules, small_model, expected):
    assert reasons(rules, page([1] * 5000, model="busy") + page(small_model, model="small")) == expected


def test_slow_requests_that_are_spread_over_models_add_up_and_too_few_requests_fire_nothing():
    spread = "".join(page([1] * 30 + [500], model=name) for name in "abcd")
    assert reasons("p99>100ms", spread) == ["4 of 124 requests took longer than 121 ms"]
    assert reasons("p99>100ms", page([500] * 99)) == [None]


def test_a_rise_in_one_models_failures_fires():
    text = calls("busy", OK=5000) + calls("small", OK=10, INVALID_ARGUMENT=3, INTERNAL=2)
    assert reasons("failed>10%,failed>50%", text) == ["5 of 15 requests of small failed", None]


def test_the_rule_fires_only_when_more_than_its_share_is_slow():
    rule = parse_rule("p99.9>1s")
    assert (rule.is_proven(1000, 1), rule.is_proven(1000, 2)) == (False, True)


@pytest.mark.parametrize(
    "text", ["p99", "p99>100", "p100>1s", "p0>1s", "mean>1s", "p99<1s", "failed>1", "p99(x)>1s", "p99>1s,"]
)
def test_a_bad_rule_is_refused(text):
    with pytest.raises(UsageError):
        parse_rule(text)


def trigger(sidecar):
    return sidecar.http.get("/v1/status").json()["triggers"][0]


def test_healthy_traffic_fires_nothing_and_a_slowdown_fires_once(worker, spool, logs, start_sidecar):
    serving = worker(clients=4, rate=100)
    flags = ["--trigger", "p95>200ms", "--trigger-window", "3s", "--trigger-min-requests", "30"]
    sidecar = start_sidecar(spool, logs, *flags, "--metrics-url", serving.metrics_url, host=serving.address)
    assert "longer than 219 ms" in sidecar.log
    sidecar.wait_until(lambda: trigger(sidecar)["requests"] > 100)
    assert (trigger(sidecar)["state"], trigger(sidecar)["fired"]) == ("armed", 0)

    serving.serve(clients=4, rate=100, slow_every=8, slow_ms=300)
    sidecar.wait_until(lambda: 'profsync_captures_total{outcome="succeeded"} 1' in sidecar.http.get("/metrics").text)
    sidecar.wait_until(
        lambda: (now := trigger(sidecar))["requests"] >= 30 and now["slow_requests"] > now["requests"] / 20
    )
    assert (trigger(sidecar)["state"], trigger(sidecar)["fired"]) == ("cooling_down", 1)
    assert 'profsync_trigger_state{state="cooling_down"} 1' in sidecar.http.get("/metrics").text
    (run,) = run_profsync("ls", logs, "--json").json["runs"]
    assert run["labels"]["trigger"] == "p95>200ms"
    assert "took longer than 219 ms" in run["labels"]["reason"]


def ever_slower(reading):
    return page([500]).replace("} 1\n", f"}} {5 * reading}\n")


class Rig:
    """A trigger that is polled by hand, with stand-ins for all around it."""

    pod = "pod"

    def __init__(self, url, logdir):
        self.hunts, self.journal, self.has_threads = [], Journal(), True
        self.job = SimpleNamespace(ended=threading.Event())
        settings = TriggerSettings(
            rules=parse_rules("p99>100ms", WORKER), window=60, min_requests=5, cooldown=600, budget=4
        )
        config = SimpleNamespace(worker=WORKER, metrics_url=url, max_duration=1.0)
        self.trigger = Trigger(settings, config, self, logdir, self.journal)

    def check_free(self):
        pass

    def start(self, request, *, triggered):
        self.hunts.append((request.hunt.threshold, triggered))
        return self.job

    def check_threads(self):
        if not self.has_threads:
            raise ProfsyncError(Code.BUSY, "it is out of threads", "raise --grpc_max_threads")

    def poll(self):
        self.trigger.poll()
        return self.trigger.statuses()[0].state


@pytest.mark.parametrize(
    ("text", "state"),
    [
        ("# TYPE :tensorflow:serving:request_latency histogram\n", "armed"),
        (page([1], api=""), "armed"),
        (':tensorflow:serving:request_count{model_name="m",status="OK"} 900\n', "no_metrics"),
        ("", "no_metrics"),
    ],
    ids=["no request yet", "only probes", "before 2.5", "empty"],
)
def test_it_is_armed_only_by_a_server_that_records_latency(logs, text, state):
    with StandInPage(lambda reading: text) as server:
        rig = Rig(server.url, FolderStore(logs))
        assert rig.poll() == state
    assert [error.code is Code.WORKER_TOO_OLD for error in rig.journal.errors()] == [True] * (state != "armed")


def test_a_hung_logdir_blocks_it_without_stopping_it_or_spending_two_slots(logs, monkeypatch):
    class Hung(FolderStore):
        def list(self, *args):
            answering.wait()
            return super().list(*args)

    answering = threading.Event()
    monkeypatch.setattr("profsync.sidecar.trigger.CLAIM_SECONDS", 0.05)
    with StandInPage(ever_slower) as server:
        rig = Rig(server.url, Hung(logs))
        assert [rig.poll() for _ in range(4)] == ["armed", "blocked", "blocked", "blocked"]
        assert (rig.trigger.statuses()[0].requests, "does not answer" in rig.journal.errors()[0].message) == (15, True)
        answering.set()
        wait_until(lambda: rig.poll() == "cooling_down")
    assert (rig.hunts, len(files(logs))) == ([(0.1, True)], 1)


@pytest.mark.parametrize(("code", "slots"), [(Code.BUSY, 0), (Code.NO_SLOW_REQUEST, 1)])
def test_a_worker_that_is_out_of_threads_costs_none_of_the_budget(logs, code, slots):
    with StandInPage(ever_slower) as server:
        rig = Rig(server.url, FolderStore(logs))
        rig.has_threads = False
        assert ([rig.poll() for _ in range(3)], logs.exists()) == (["armed", "blocked", "blocked"], False)
        assert "--grpc_max_threads" in rig.journal.errors()[0].fix
        rig.has_threads = True
        assert (rig.poll(), len(files(logs))) == ("cooling_down", 1)
        rig.job.result = lambda: SimpleNamespace(error=Problem(code, "", ""))
        rig.job.ended.set()
        wait_until(lambda: rig.poll() == "cooling_down" and len(files(logs)) == slots)


@pytest.mark.parametrize("step", [-7200, 7200])
def test_a_step_of_the_wall_clock_changes_neither_its_counts_nor_its_rest(logs, monkeypatch, step):
    with StandInPage(ever_slower) as server:
        rig, wall = Rig(server.url, FolderStore(logs)), time.time
        assert [rig.poll() for _ in range(3)] == ["armed", "cooling_down", "cooling_down"]
        monkeypatch.setattr(time, "time", lambda: wall() + step)
        assert (rig.poll(), rig.trigger.statuses()[0].requests, len(rig.hunts)) == ("cooling_down", 10, 1)


def test_a_hunt_that_finds_no_slow_request_leaves_its_worst_window(stand_in, spool, logs, start_sidecar):
    with StandInPage(ever_slower) as server:
        flags = ["--trigger", "p99>100ms", "--trigger-window", "2s", "--trigger-min-requests", "5"]
        sidecar = start_sidecar(spool, logs, *flags, "--metrics-url", server.url, host=stand_in.address)
        sidecar.wait_until(lambda: any(spool.rglob("*.xplane.pb")))
        assert sidecar.stop() == 0
    (run,) = run_profsync("ls", logs, "--json").json["runs"]
    assert (run["labels"]["trigger"], run["labels"]["hunt_kept"], files(spool)) == ("p99>100ms", "worst", [])


def test_failures_fire_a_plain_capture_that_stores_them(stand_in, spool, logs, start_sidecar):
    with StandInPage(lambda reading: page([1]) + calls("m", OK=50 * reading, INTERNAL=50 * reading)) as server:
        flags = ["--trigger", "p99>100ms,failed>5%", "--trigger-window", "2s", "--max-duration", "300ms"]
        sidecar = start_sidecar(spool, logs, *flags, "--metrics-url", server.url, host=stand_in.address)
        sidecar.wait_until(lambda: 'captures_total{outcome="succeeded"} 1' in sidecar.http.get("/metrics").text)
    (run,) = run_profsync("ls", logs, "--json").json["runs"]
    stored = receipt(logs, run["hosts"][0]["host"], f"plugins/profile/{run['run']}")["capture"]["server_metrics"]
    assert (run["labels"]["trigger"], stored["models"][0]["failed"]["INTERNAL"] >= 50) == ("failed>5%", True)


def test_ten_sidecars_keep_to_one_budget(logs, tmp_path):
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(StandInPage(lambda reading: 404))
        flags = [
            "--trigger",
            "p99>100ms",
            "--trigger-window",
            "2s",
            "--trigger-min-requests",
            "5",
            "--trigger-budget",
            "3",
        ]
        flags += ["--metrics-url", server.url]
        sidecars = [
            stack.enter_context(Sidecar(tmp_path / str(n), logs, "--pod", f"pod-{n}", *flags)) for n in range(10)
        ]
        assert {trigger(sidecar)["state"] for sidecar in sidecars} == {"no_metrics"}
        wait_until(lambda: time.time() % 3600 < 3570, "an hour that will not end during the test")
        server.answer = ever_slower
        wait_until(lambda: {trigger(sidecar)["state"] for sidecar in sidecars} == {"cooling_down", "out_of_budget"})
        assert sum(trigger(sidecar)["fired"] for sidecar in sidecars) == len(files(logs / ".profsync/triggers")) == 3
