"""Many workers, one run."""

import contextlib
import os
import socket

import pytest

import profsync
from profsync.workers import discovery
from tests.support.environments import program
from tests.support.folders import files
from tests.support.processes import free_port, run_profsync
from tests.support.standins import Reply, StandInWorker, never_answer
from tests.support.traces import Span, xspace_of
from tests.support.workers import HEAVIER_OP


@pytest.fixture
def stand_ins():
    with contextlib.ExitStack() as stack:
        yield lambda count, *args, **options: [
            stack.enter_context(StandInWorker(*args, **options)) for _ in range(count)
        ]


def capture(workers, spool, logs, *flags, **options):
    hosts = [word for worker in workers for word in ("--host", getattr(worker, "address", worker))]
    return run_profsync("capture", *hosts, "--spool", spool, "--logdir", logs, "--duration", "100", *flags, **options)


def test_three_generations_found_by_label_give_one_run_whose_report_names_the_slow_one(
    cluster, start_worker, spool, logs, start_sidecar, start_viewer
):
    namespace = cluster.new_namespace()
    namespace.apply("fleet/role")
    old, slow, new = map(start_worker, ["tf-2.3", "tf-2.15", "tf-newest"])
    old, slow, new = old.serve(), slow.serve(model_version=2), new.serve()
    for number, (name, serving) in enumerate({"serving-old": old, "serving-slow": slow, "serving-new": new}.items()):
        namespace.record_pod(name, f"127.0.86.{number + 1}", {"app": "serving"}, port=serving.port)
    namespace.record_pod("unready", "127.0.86.8", {"app": "serving"}, ready=False)
    namespace.record_pod("other", "127.0.86.9", {"app": "other"})
    private = slow.private_spool()
    flags = ["--worker-spool", private.worker_path, "--pod", "serving-slow"]
    start_sidecar(private.path, logs, *flags, host=slow.address, listen="127.0.86.2:8510")

    # This Role may forward no port, so the pods are reached at their addresses.
    env = {"KUBECONFIG": str(namespace.kubeconfig_of("profsync-capture")), "KUBECACHEDIR": str(spool.parent / "cache")}
    env["PATH"] = f"{program('kubectl').parent}{os.pathsep}{os.environ['PATH']}"
    result = capture(
        [], spool, logs, "--selector", "app=serving", "--duration", "2s", "--name", "fleet", "--json", env=env
    ).json
    assert {host["host"]: host["via"] for host in result["hosts"]} == {
        "serving-new": "reply",
        "serving-old": "reply",
        "serving-slow": "sidecar",
    }
    viewer = start_viewer(logs)
    assert viewer.hosts("fleet") == ["serving-new", "serving-old", "serving-slow"]
    assert all(viewer.requests("fleet", host) for host in viewer.hosts("fleet"))
    verdict = run_profsync("report", logs / "plugins/profile/fleet", "--json").json["verdict"]
    assert "serving-slow" in verdict
    assert HEAVIER_OP in verdict

    assert (
        "forbidden" in capture([], spool, logs, "--selector", "a=b", "--namespace", "default", env=env, status=1).stderr
    )
    assert "no ready pod" in capture([], spool, logs, "--selector", "a=b", env=env, status=3).stderr


def test_pods_are_listed_across_pages(cluster, monkeypatch):
    namespace = cluster.new_namespace()
    for number in range(3):
        namespace.record_pod(f"pod-{number}", f"127.0.86.{number + 1}", {"app": "serving"})
    monkeypatch.setenv("KUBECONFIG", str(cluster.admin_kubeconfig))
    found = discovery.ready_pods("app=serving", namespace.name, 9000, page_size=1)
    assert [(w.pod.name, str(w.address)) for w in found] == [(f"pod-{n}", f"127.0.86.{n + 1}:9000") for n in range(3)]


def test_a_failed_or_hung_worker_is_named_and_the_others_are_kept(stand_ins, spool, logs):
    good, (hung,), dead = stand_ins(2), stand_ins(1, never_answer), f"127.0.0.1:{free_port()}"
    finished = capture([*good, hung, dead], spool, logs, "--timeout", "2s", "--json", status=7)
    assert [host["error"] and host["error"]["code"] for host in finished.json["hosts"]] == [
        None,
        None,
        "timed_out",
        "unreachable",
    ]
    assert finished.json["state"] == "partial"
    assert f"127.0.0.1_{hung.port}" in finished.stderr
    assert (len(files(logs)), list(spool.iterdir())) == (4, [])


def test_a_large_fleet_is_told_one_time_to_begin(stand_ins, spool, logs):
    workers = stand_ins(20)
    capture(workers, spool, logs)
    (begin,) = {worker.requests[0].opts.start_ns for worker in workers}
    assert (begin > 0, len(files(logs))) == (True, 40)


def test_sample_profiles_only_some(stand_ins, spool, logs):
    workers = stand_ins(4)
    capture(workers, spool, logs, "--sample", "2")
    assert sorted(len(worker.requests) for worker in workers) == [0, 0, 1, 1]


def test_every_address_of_a_headless_service_is_a_host(stand_ins, spool, logs, monkeypatch):
    port, resolve, addresses = free_port(), socket.getaddrinfo, ["127.0.86.1", "127.0.86.2"]
    for address in addresses:
        stand_ins(1, host=address, port=port)

    def cluster_dns(host, *args, **options):
        return [
            entry for name in (addresses if host == "serving" else [host]) for entry in resolve(name, *args, **options)
        ]

    monkeypatch.setattr(socket, "getaddrinfo", cluster_dns)
    result = profsync.capture(f"serving:{port}", all_addresses=True, duration=10, spool=spool, logdir=logs)
    assert [host.host for host in result.hosts] == [f"{address}_{port}" for address in addresses]


def test_a_hunt_across_replicas_ends_when_one_has_a_slow_request(stand_ins, spool, logs):
    trace = xspace_of([Span("SessionRun", 0, 200 * 10**9, {"_r": 1})]).SerializeToString()
    fast, (slow,) = stand_ins(2), stand_ins(1, lambda request, context: Reply(xspace=trace))
    capture([*fast, slow], spool, logs, "--until-slower-than", "100ms", "--name", "run", timeout=60)
    assert [path.name for path in logs.glob("plugins/profile/run/*.pb")] == [f"127.0.0.1_{slow.port}.xplane.pb"]
