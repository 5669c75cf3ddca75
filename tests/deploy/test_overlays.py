"""The overlays and the fleet's Jobs, running under Pod Security `restricted`."""

import json
import os

import pytest

from tests.support.cluster import MANIFESTS
from tests.support.processes import answers, run_profsync, wait_until

pytestmark = pytest.mark.usefixtures("cluster_images")

TOKEN = {"PROFSYNC_TOKEN": "sesame"}


def install(namespace, overlay, folder, *, replicas, settings=None):
    """Apply an overlay as a user would: under a kustomization that sizes the server and gives the settings."""
    server = {"name": "serving", "resources": {kind: {"cpu": "100m"} for kind in ("requests", "limits")}}
    server["readinessProbe"] = {"periodSeconds": 1}
    spec = {"replicas": replicas, "template": {"spec": {"containers": [server]}}}
    sized = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "serving"}, "spec": spec}
    # The sidecar sees only the node's memory, and would put what other tests take down to its server.
    settings = {"PROFSYNC_MAX_GROWTH": "100GiB", **(settings or {})}
    literals = [f"{name}={value}" for name, value in settings.items()]
    kustomization = {
        "resources": [os.path.relpath(MANIFESTS / overlay, folder)],
        "patches": [{"patch": json.dumps(sized)}],
        "configMapGenerator": [{"name": "profsync", "behavior": "merge", "literals": literals}],
    }
    (folder / "kustomization.yaml").write_text(json.dumps(kustomization))
    namespace.apply(folder)
    namespace.patch("secret/profsync-token", {"stringData": {"token": TOKEN["PROFSYNC_TOKEN"]}})


def serving_pods(namespace):
    """The pods, once the token has reached their sidecars."""
    pods = namespace.rolled_out()
    for pod in pods:
        with pod.http(8510, headers={"Authorization": f"Bearer {TOKEN['PROFSYNC_TOKEN']}"}) as client:
            wait_until(lambda: answers(client, "/v1/status"), "the sidecar")
    return pods


def capture(pod, *flags):
    return run_profsync("capture", "--host", pod.address, "--duration", "500", "--json", *flags, env=TOKEN).json


def run_now(namespace, cronjob):
    namespace.kubectl("create", "job", "now", f"--from=cronjob/{cronjob}")
    namespace.wait_for_job("now")
    namespace.kubectl("delete", "job", "now")


@pytest.fixture(scope="class")
def with_volume(_cluster, cluster_images, tmp_path_factory):
    """The namespace, the two pods and the logdir of the overlay with a volume, shared by the tests that follow."""
    logdir = tmp_path_factory.mktemp("logs")
    logdir.chmod(0o777)
    with _cluster.namespaces_of_its_own():
        with _cluster.node.network():
            namespace = _cluster.new_namespace("restricted")
            namespace.claim_models("tf-2.2")
            namespace.provide_volume("profsync-logs", logdir)
            install(namespace, "overlays/volume", tmp_path_factory.mktemp("overlay"), replicas=2)
            pods = serving_pods(namespace)
        yield namespace, pods, logdir


@pytest.mark.usefixtures("cluster")
class TestWithAVolume:
    def test_the_command_and_the_button_both_reach_tensorboard(self, with_volume, open_tensorboard):
        namespace, (pod, _), _ = with_volume
        viewer = open_tensorboard(namespace)
        result = capture(pod)
        before = set(viewer.runs())

        viewer.press_capture(pod.address, 500)

        assert [(host["host"], host["via"]) for host in result["hosts"]] == [(pod.name, "sidecar")]
        assert viewer.requests(result["run"], pod.name)
        (pressed,) = wait_until(lambda: set(viewer.runs()) - before, "the button's run", interval=0.5)
        viewer.wait_for_trace(pressed)
        assert viewer.requests(pressed)
        wait_until(lambda: not pod.traces_in_spool(), "an empty spool", interval=0.5)

    def test_the_job_and_the_cronjob_capture_every_pod_with_the_roles_token(self, with_volume):
        namespace, pods, logdir = with_volume
        earlier = {run["name"] for run in run_profsync("ls", logdir, "--json").json["runs"]}

        namespace.apply("fleet/job")
        namespace.wait_for_job("profsync-capture")
        namespace.apply("fleet/cronjob")
        run_now(namespace, "profsync-baseline")

        baseline, once = [
            run for run in run_profsync("ls", logdir, "--json").json["runs"] if run["name"] not in earlier
        ]
        for run in (baseline, once):
            assert {host["host"] for host in run["hosts"]} == {pod.name for pod in pods}
        assert baseline["labels"]["reason"] == "baseline"

    def test_the_prune_cronjob_removes_old_runs_but_not_new_or_kept_ones(self, with_volume):
        namespace, (pod, _), logdir = with_volume
        capture(pod, "--name", "aged-new")
        capture(pod, "--name", "aged-old")
        capture(pod, "--name", "aged-old-kept", "--label", "keep=true")
        runs = logdir / "plugins" / "profile"
        for path in runs.glob("aged-old*/*"):
            if path.name.endswith(".profsync.json"):
                path.write_text(json.dumps({**json.loads(path.read_text()), "time": "2020-01-01T00:00:00.000Z"}))
            os.utime(path, (0, 0))

        run_now(namespace, "profsync-prune")

        assert sorted(path.name for path in runs.glob("aged-*")) == ["aged-new", "aged-old-kept"]


def test_with_a_bucket_a_capture_reaches_tensorboard_through_its_mirror(
    cluster, cluster_s3, open_tensorboard, tmp_path
):
    namespace = cluster.new_namespace("restricted")
    namespace.claim_models("tf-2.3")
    keys = [f"--from-literal={name}={value}" for name, value in cluster_s3.env.items()]
    namespace.kubectl("create", "secret", "generic", "profsync-bucket", *keys)
    install(namespace, "overlays/bucket", tmp_path, replicas=1, settings={"PROFSYNC_LOGDIR": cluster_s3.url})
    (pod,) = serving_pods(namespace)

    result = capture(pod)

    assert result["hosts"][0]["logdir"] == cluster_s3.url
    viewer = open_tensorboard(namespace)
    viewer.wait_for_trace(result["run"])
    assert viewer.requests(result["run"], pod.name)
    run_now(namespace, "profsync-prune")
    assert result["run"] in run_profsync("ls", cluster_s3.url).stdout
