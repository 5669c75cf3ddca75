"""`--pod`, on the real kubelet, as a user who has only the documented Role."""

import json
import os
import re
import signal
from pathlib import Path

import psutil
import pytest

from profsync.vitals import SUFFIX, Vital, read_vitals
from profsync.workers.metrics import stored_metrics
from profsync.workers.server import stored_server
from tests.support import images
from tests.support.cluster import MANIFESTS, PATCH, documented, server_deployment
from tests.support.environments import program
from tests.support.folders import put, receipt
from tests.support.processes import PROFSYNC, answers, run, run_profsync, wait_until
from tests.support.workers import SLOW_OP

pytestmark = pytest.mark.usefixtures("cluster_images")

# Every large answer of exec loses its end, as on real clusters, and the one from a later offset also has a wrong byte.
CUTTING = """
case "$*" in
  exec*piece*)
    echo "$*" | tail -n 1 >>"$0.pieces"
    if [ "$(wc -l <"$0.pieces")" = 7 ]; then {kubectl} "$@" | tr '\\010' '\\011'
    else {kubectl} "$@" | head -c 40000; fi;;
  *) exec {kubectl} "$@";;
esac
"""


class OnCall:
    """Someone with a laptop, kubectl and the Role, in a namespace that has one server."""

    def __init__(self, namespace, folder):
        self.namespace, self.logs, self.kubectl = namespace, folder / "logs", folder / "bin/kubectl"
        namespace.apply(MANIFESTS / "on-call")
        namespace.kubectl("create", "serviceaccount", "me")
        namespace.kubectl(
            "create", "rolebinding", "me", "--role=profsync-on-call", f"--serviceaccount={namespace.name}:me"
        )
        self.kubectl.parent.mkdir()
        self.wrap_kubectl('exec {kubectl} "$@"')
        self.env = {
            "PATH": f"{self.kubectl.parent}{os.pathsep}{os.environ['PATH']}",
            "KUBECONFIG": str(namespace.kubeconfig_of("me")),
            "KUBECACHEDIR": str(namespace.cluster.node.folder / "cache"),
            "PROFSYNC_SPOOL": str(folder / "spool"),
            "PROFSYNC_POD": "not-this-one",
        }
        self.cwd = folder

    def wrap_kubectl(self, script):
        self.kubectl.write_text("#!/bin/sh\n" + script.format(kubectl=program("kubectl")))
        self.kubectl.chmod(0o755)

    def run(self, *args, status=0, **env):
        return run_profsync(*args, "--json", status=status, env=self.env | env, cwd=self.cwd).json

    def capture(self, pod, *flags, **options):
        return self.run("capture", "--pod", pod, *flags, **options)

    def stored(self, result):
        return receipt(self.logs, result["hosts"][0]["host"], f"plugins/profile/{result['run']}")["capture"]

    def lose(self, resource):
        role = self.namespace.get("role/profsync-on-call")
        rules = [
            rule | {"resources": [each for each in rule["resources"] if each != resource]} for rule in role["rules"]
        ]
        self.namespace.patch("role/profsync-on-call", {"rules": [rule for rule in rules if rule["resources"]]})

    def forwards(self):
        """Its kubectl processes that are still running."""
        processes = psutil.process_iter(["cmdline", "cwd"])
        return [one for one in processes if one.info["cwd"] == str(self.cwd) and "port-forward" in one.info["cmdline"]]


@pytest.fixture
def deploy(cluster, tmp_path):
    def deploy(generation, *, replicas=1, patch=None, **container):
        namespace, deployment = cluster.new_namespace(), server_deployment()
        deployment["spec"]["replicas"] = replicas
        deployment["spec"]["template"]["spec"]["containers"][0] |= container
        namespace.claim_models(generation)
        if patch:
            deployment = namespace.kubectl(
                "patch", "--local", "-f", "-", "--patch-file", patch, "--output=json", input=json.dumps(deployment)
            ).json
        namespace.create(deployment)
        return OnCall(namespace, tmp_path), *namespace.rolled_out()

    return deploy


def litter(pod):
    find = ["find", "/tmp", "/var/tmp", "/dev/shm", "-ignore_readdir_race", "-path", "*profsync*"]
    return pod.exec(*find, container="serving").stdout.split()


def watchers():
    """The node's processes can be seen from here, and no other test runs that script under this name."""
    lines = [process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"])]
    return [line for line in lines if line[:2] == ["sh", "-c"] and "lifeline" in line[2]]


def serve(pod, **settings):
    with pod.http(8501) as server:
        server.post("/settings", json=settings).raise_for_status()


@pytest.mark.parametrize("generation", ["tf-2.2", "tf-2.15", "tf-newest"])
def test_a_pod_with_a_read_only_root_is_captured_and_hunted_and_left_as_it_was(deploy, generation):
    me, pod = deploy(
        generation,
        securityContext={"readOnlyRootFilesystem": True},
        args=["--enable_batching", "--grpc_max_threads=8", "--api_key=hunter2"],
        env=[{"name": "PASSWORD", "value": "hunter2"}],
    )

    result = me.capture(pod.name, "--duration", "1s")

    assert [(host["host"], host["via"], host["events"] > 100) for host in result["hosts"]] == [
        (pod.name, "kubectl", True)
    ]
    stored = me.stored(result)
    server = stored_server(stored)
    assert (server.image, server.memory_limit, server.cpus) == (images.SERVER, 2**30, len(os.sched_getaffinity(0)))
    assert (server.flags, server.cpu_request) == ({"enable_batching": "true", "grpc_max_threads": "8"}, 0.1)
    assert 2**27 < server.memory_used < 2**30
    assert stored_metrics(stored).models[0].succeeded > 10
    assert "hunter2" not in str(stored)

    serve(pod, slow_every=100, slow_ms=250)
    for _ in range(4):  # A busy machine has slow requests of its own.
        (host,) = me.capture("deployment/serving", "--until-slower-than", "200ms")["hosts"]
        if found := host["hunt"]["kept"] == "slow_request" and SLOW_OP in host["hunt"]["verdict"]:
            break

    assert found, host["hunt"]
    assert (host["via"], host["hunt"]["worst_ms"] > 200) == ("kubectl", True)
    wait_until(lambda: not litter(pod), "an empty pod", timeout=10, interval=0.5)
    assert (pod.is_ready_and_never_restarted(), me.forwards(), (me.cwd / "spool").exists()) == (True, [], False)


def test_a_copy_is_resumed_and_no_ending_leaves_a_file(deploy, start_process):
    me, pod = deploy("tf-2.15")
    serve(pod, layers=60)

    me.wrap_kubectl(CUTTING)
    result = me.capture(pod.name, "--duration", "2s", "--max-growth", "100GiB")
    offsets = [int(line.split()[-2]) for line in me.kubectl.with_suffix(".pieces").read_text().splitlines()]
    assert offsets[:6] == [0, 0, 0, 0, 0, 16384]
    assert any("interrupted" in warning for warning in result["hosts"][0]["warnings"])
    report = me.run("report", me.logs / "plugins/profile" / result["run"])
    assert (report["hosts"][0]["requests"]["count"] > 20, litter(pod)) == (True, [])

    me.wrap_kubectl('case "$*" in exec*piece*) echo "error: connection reset" >&2; exit 1;; esac; exec {kubectl} "$@"')
    error = me.capture(pod.name, "--duration", "200ms", status=1)["error"]
    assert (error["code"], "connection reset" in error["message"], litter(pod)) == ("kubectl_failed", True, [])

    def begin(marker, *flags):
        """Return a capture once it has run the script that holds `marker`."""
        seen = me.kubectl.with_suffix(".seen")
        seen.unlink(missing_ok=True)
        stall = "sleep 100" if marker == "piece" else ":"
        me.wrap_kubectl(f'case "$*" in exec*{marker}*) : >{seen}; {stall};; esac; exec {{kubectl}} "$@"')
        command = [*PROFSYNC, "capture", "--pod", pod.name, "--max-growth", "100GiB", *flags]
        process = start_process(command, env=me.env, cwd=me.cwd)
        process.wait_until(seen.exists)
        return process

    stopped = begin("uptime", "--duration", "60s", "--name", "stopped")
    stopped.wait_until(pod.is_recording)
    pod.wait_for_requests(30)
    os.killpg(stopped.pid, signal.SIGINT)  # As a terminal does, to kubectl too.
    assert (stopped.wait(30), "ended early" in stopped.log, litter(pod)) == (0, True, [])

    cancelled = begin("piece", "--duration", "300ms", "--name", "cancelled")
    assert litter(pod)
    os.killpg(cancelled.pid, signal.SIGINT)
    cancelled.wait_for_log("again to cancel")
    os.killpg(cancelled.pid, signal.SIGINT)
    assert (cancelled.wait(30), litter(pod), (me.logs / "plugins/profile/cancelled").exists()) == (130, [], False)

    killed = begin("uptime", "--duration", "60s")
    killed.wait_until(pod.is_recording)
    assert me.forwards() and watchers()
    killed.send(signal.SIGKILL)
    # The runtime keeps the connection for up to a second after kubectl has gone. The timeout is well inside the window.
    wait_until(lambda: not me.forwards() and not pod.is_recording(), "the end of its forwards and its call", timeout=20)
    wait_until(lambda: not watchers(), "the end of the script that watched", timeout=20)
    me.wrap_kubectl('exec {kubectl} "$@"')
    assert (me.capture(pod.name, "--duration", "300ms")["state"], litter(pod)) == ("succeeded", [])


def test_several_pods_the_doctor_and_each_thing_that_can_be_missing(deploy):
    ports = [{"name": "grpc", "containerPort": 8500}, {"name": "profsync", "containerPort": 8510}]
    me, pod, other = deploy("tf-2.15", replicas=2, ports=ports)

    def failure(*flags, status=1, name=pod.name):
        error = me.capture(name, "--no-sidecar", "--duration", "200ms", *flags, status=status)["error"]
        return error["code"], f"{error['message']}; {error['fix']}"

    hosts = me.run("capture", "--selector", "app=serving", "--duration", "500ms")["hosts"]
    assert {host["host"]: host["via"] for host in hosts} == {pod.name: "kubectl", other.name: "kubectl"}
    assert all("declares a sidecar" in host["warnings"][0] for host in hosts)
    assert len(me.capture("deploy/serving", "--sample", "1", "--no-sidecar", "--duration", "300ms")["hosts"]) == 1
    me.namespace.kubectl("expose", "deployment/serving", "--port=8500", "--cluster-ip=None")
    assert len(me.capture("service/serving", "--no-sidecar", "--duration", "300ms")["hosts"]) == 2

    examined = me.run("doctor", "--pod", pod.name)
    assert f"a test capture of {pod.name} arrived through kubectl" in examined["passed"]
    assert "sidecar_unreachable" in [finding["code"] for finding in examined["findings"]]

    for flags, status, name, code, words in [
        ((), 3, "serving-gone", "unreachable", '"serving-gone" not found'),
        (("--port", "8599"), 3, pod.name, "unreachable", "nothing listens on port 8599"),
        (("--container", "web"), 2, pod.name, "usage", "one of: serving"),
        (("--worker-spool", "/models"), 1, pod.name, "spool_unwritable", "can write to none of /models"),
    ]:
        found, said = failure(*flags, status=status, name=name)
        assert (found, words in said) == (code, True), said

    other.exec("sh", "-c", 'rm "$(command -v sh)"', container="serving")
    code, said = failure(name=other.name)
    assert (code, "has no shell" in said) == ("no_shell", True), said
    for resource in ("pods/exec", "pods/portforward", "pods"):
        me.lose(resource)
        code, said = failure()
        assert (code, f"on {resource}:" in said) == ("forbidden", True), said
    assert litter(pod) == litter(other) == []


def test_a_worker_that_replies_with_its_trace_needs_no_exec(deploy):
    me, pod = deploy("tf-newest")
    me.lose("pods/exec")
    result = me.capture(pod.name, "--duration", "500ms")
    server = stored_server(me.stored(result))
    assert (result["hosts"][0]["via"], server.image, server.cpus, litter(pod)) == ("kubectl", images.SERVER, None, [])


def test_a_pod_with_a_sidecar_is_captured_through_it_and_the_run_comes_here(deploy):
    me, pod = deploy("tf-2.15", patch=PATCH)
    assert "kubectl get secret profsync-token" in me.capture(pod.name, status=1)["error"]["fix"]
    me.namespace.kubectl("create", "secret", "generic", "profsync-token", "--from-literal=token=sesame")
    with pod.http(8510, headers={"Authorization": "Bearer sesame"}) as client:
        wait_until(lambda: answers(client, "/v1/status"), "the token")

    result = me.capture(pod.name, "--duration", "500ms", PROFSYNC_TOKEN="sesame")

    assert (result["hosts"][0]["via"], stored_server(me.stored(result)).image) == ("sidecar", images.SERVER)
    assert (
        f"{pod.name} has a sidecar, which answers"
        in me.run("doctor", "--pod", pod.name, PROFSYNC_TOKEN="sesame")["passed"]
    )


def server_process(pod):
    """As this machine sees it."""
    for process in psutil.process_iter(["cmdline"]):
        if (
            "/models/examples/worker.py" in (process.info["cmdline"] or [])
            and process.environ()["HOSTNAME"] == pod.name
        ):
            return process
    raise AssertionError(f"{pod.name} runs no server")


@pytest.mark.parametrize("way", ["kubectl", "sidecar"])
def test_a_server_that_tracing_grows_fast_is_kept_under_its_limit(deploy, start_viewer, way):
    """The node enforces no limits, so the kernel's own count of the peak tells."""
    limit = 1280 * 2**20
    resources = {"limits": {"cpu": "100m", "memory": str(limit)}}
    me, pod = deploy("tf-newest", patch=PATCH if way == "sidecar" else None, resources=resources)
    if way == "sidecar":
        me.namespace.kubectl("create", "secret", "generic", "profsync-token", "--from-literal=token=sesame")
        me.namespace.kubectl("create", "configmap", "profsync", "--from-literal=PROFSYNC_LOGDIR=/scratch/logs")
        me.namespace.shell(documented("share-processes/patch.yaml"))
        (pod,) = me.namespace.rolled_out()
    serve(pod, model="retrieval", clients=3, rate=0)
    pod.wait_for_requests(30)

    if way == "kubectl":
        result = me.capture(pod.name, "--duration", "60s")
    else:
        with pod.http(8510, headers={"Authorization": "Bearer sesame"}) as client:
            wait_until(lambda: answers(client, "/v1/status"), "the token")
            result = client.post("/v1/captures?wait=true", json={"duration_ms": 60_000}, timeout=120).json()
            for name in result["hosts"][0]["files"]:
                data = client.get(f"/v1/runs/{result['run']}/files/{name}").content
                put(me.logs, f"plugins/profile/{result['run']}/{name}", data)

    peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server_process(pod).pid}/status").read_text())[1]) * 1024
    (host,) = result["hosts"]
    assert ("under its limit of 1.25 GiB" in host["warnings"][0], host["memory"]["seen"]) == (True, "process"), host
    assert 0.75 * limit < peak < limit
    vitals = read_vitals(me.logs / "plugins/profile" / result["run"] / f"{pod.name}{SUFFIX}")
    assert (vitals.on_server_clock, vitals.get(Vital.ON_CORE).rise > 0) == (True, True)
    assert min(vitals.get(Vital.PAGE_FAULTS).rise, vitals.get(Vital.IN_KERNEL).rise) > 0
    assert 100 * 2**20 < host["memory"]["growth_bytes"] < max(vitals.get(Vital.RESIDENT).values)
    assert start_viewer(me.logs).requests(result["run"])


def test_a_full_tmp_is_passed_over_and_a_deleted_pod_is_called_deleted(deploy, start_process):
    me, pod = deploy("tf-2.15")
    cover = ["mount", "--namespace", server_process(pod).pid, "--no-mtab", "-t", "tmpfs", "-o", "size=4k", "full"]
    for folder in ("/tmp", "/var/tmp"):
        run([*cover, folder])
    assert me.capture(pod.name, "--duration", "500ms")["state"] == "succeeded"

    command = [*PROFSYNC, "capture", "--pod", pod.name, "--duration", "60s"]
    capturing = start_process(command, env=me.env, cwd=me.cwd)
    capturing.wait_until(pod.is_recording)
    me.namespace.kubectl("delete", "pod", pod.name, "--grace-period=1", "--wait=false")
    assert (capturing.wait(), f"{pod.name} was deleted" in capturing.log) == (3, True), capturing.log
