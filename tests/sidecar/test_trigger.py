import contextlib
import threading
import time
from types import SimpleNamespace

import pytest

from profsync.errors import Code, Problem, UsageError
from profsync.shipping.journal import Journal
from profsync.sidecar.trigger import RecentRequests, Trigger, TriggerSettings, parse_rule
from profsync.store.folder import FolderStore
from profsync.workers.metrics import BOUNDS, parse_latency
from tests.support.folders import files
from tests.support.processes import Sidecar, run_profsync, wait_until
from tests.support.standins import StandInPage


def page(latencies_ms, api="Predict", model="m"):
    """A histogram as TF Serving prints it."""
    return "".join(
        f':tensorflow:serving:request_latency_bucket{{model_name="{model}",API="{api}",entrypoint="GRPC",'
        f'le="{text}"}} {sum(ms * 1000 < float(text) for ms in latencies_ms)}\n'
        for text in (*(f"{bound * 1e6:g}" for bound in BOUNDS), "+Inf")
    )


def counted(*pages):
    window = RecentRequests(threshold=0.1, seconds=60)
    for second, text in enumerate(pages):
        window.add(parse_latency(text), second)
    return window.counts(len(pages))


def test_only_requests_past_the_next_bound_are_known_to_be_slow():
    assert parse_rule("p99 > 100ms").bound == pytest.approx(0.12144, abs=1e-5)
    assert counted("", page([1, 110, 120, 122, 5000])) == (5, 2)


def test_requests_from_before_the_first_reading_and_health_probes_do_not_count():
    assert counted(page([500] * 9), page([500] * 9 + [1]) + page([500] * 7, api="")) == (1, 0)


def test_a_restart_a_new_series_and_a_newline_in_a_label_are_survived():
    assert counted(page([1] * 9), page([1, 500]), page([1, 500]) + page([500], model="a\nb")) == (3, 2)


def test_old_requests_leave_the_window_and_a_long_gap_is_not_counted():
    window = RecentRequests(threshold=0.1, seconds=60)
    for now, latencies in ((0, []), (5, [500]), (600, [500] * 9)):
        window.add(parse_latency(page(latencies)), now)
    assert window.counts(600) == (0, 0)


def test_the_rule_fires_only_when_more_than_its_share_is_slow():
    rule = parse_rule("p99.9>1s")
    assert (rule.is_proven(1000, 1), rule.is_proven(1000, 2)) == (False, True)


@pytest.mark.parametrize("text", ["p99", "p99>100", "p100>1s", "p0>1s", "mean>1s", "p99<1s"])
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
        settings = TriggerSettings(rule=parse_rule("p99>100ms"), window=60, min_requests=5, cooldown=600, budget=4)
        config = SimpleNamespace(metrics_url=url, max_duration=1.0)
        self.trigger = Trigger(settings, config, self, logdir, self.journal)

    def check_free(self):
        pass

    def start(self, request, *, keep_worst):
        self.hunts.append((request.hunt.threshold, keep_worst))
        return self.job

    def is_out_of_threads(self):
        return not self.has_threads

    def poll(self):
        self.trigger.poll()
        return self.trigger.status().state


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
    assert ["no request_latency" in error.message for error in rig.journal.errors()] == [True] * (state != "armed")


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
        assert (rig.trigger.status().requests, "does not answer" in rig.journal.errors()[0].message) == (15, True)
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
        assert (rig.poll(), rig.trigger.status().requests, len(rig.hunts)) == ("cooling_down", 10, 1)


def test_a_hunt_that_finds_no_slow_request_leaves_its_worst_window(stand_in, spool, logs, start_sidecar):
    with StandInPage(ever_slower) as server:
        flags = ["--trigger", "p99>100ms", "--trigger-window", "2s", "--trigger-min-requests", "5"]
        sidecar = start_sidecar(spool, logs, *flags, "--metrics-url", server.url, host=stand_in.address)
        sidecar.wait_until(lambda: any(spool.rglob("*.xplane.pb")))
        assert sidecar.stop() == 0
    (run,) = run_profsync("ls", logs, "--json").json["runs"]
    assert (run["labels"]["trigger"], run["labels"]["hunt_kept"], files(spool)) == ("p99>100ms", "worst", [])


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
