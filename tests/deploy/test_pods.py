"""The manifests' own containers: their arguments, variables, mounts and users, in the real images."""

import json
import os

import pytest

from tests.deploy.pods import PATCH, SIDECAR_URL, Pod
from tests.support.processes import http_client, run, run_profsync, wait_until
from tests.support.viewers import TensorBoard, Viewer

TOKEN = "sesame"
SERVER = "127.0.0.1:8500"


@pytest.fixture
def api():
    with http_client(SIDECAR_URL, headers={"Authorization": f"Bearer {TOKEN}"}) as client:
        yield client


@pytest.fixture
def start_serving_pod(image, start_server, start_sidecar_container):
    def start(namespace, generation):
        pod = Pod(namespace, "deployment/serving", "serving-0")
        pod.server = start_server(generation, pod.user("serving"), pod.mounts("serving"))
        pod.sidecar = start_sidecar_container(pod.command("profsync", image))
        pod.server.serve()
        return pod

    return start


def install(namespace, overlay):
    namespace.apply(overlay)
    namespace.patch("secret/profsync-token", {"stringData": {"token": TOKEN}})


def capture(*flags):
    command = ["capture", "--host", SERVER, "--duration", "500", "--json", *flags]
    return run_profsync(*command, env={"PROFSYNC_TOKEN": TOKEN}).json


def traces_in(folder):
    # os.walk, unlike rglob, does not mind a folder being removed under it.
    return [name for _, _, names in os.walk(folder) for name in names if name.endswith((".json.gz", ".xplane.pb"))]


def test_with_a_volume_the_command_and_the_button_both_reach_tensorboard(
    namespace, viewer_image, start_serving_pod, starter
):
    install(namespace, "overlays/volume")
    pod = start_serving_pod(namespace, "tf-2.2")
    viewer = starter(TensorBoard)(Pod(namespace, "deployment/tensorboard").command("tensorboard", viewer_image), 6006)

    result = capture()
    viewer.press_capture(SERVER, 500)

    assert [(host["host"], host["via"]) for host in result["hosts"]] == [("serving-0", "sidecar")]
    (pressed,) = set(viewer.runs()) - {result["run"]}
    viewer.wait_for_trace(pressed)
    assert viewer.requests(pressed)
    assert viewer.requests(result["run"], "serving-0")
    pod.sidecar.wait_until(lambda: not traces_in(pod.volumes["profsync-spool"]), "an empty spool", timeout=60)
    assert [json.loads(line) for line in pod.sidecar.log.splitlines()]


def test_with_a_bucket_a_capture_reaches_tensorboard_through_its_mirror(
    namespace, s3, image, viewer_image, start_serving_pod, start_process, starter
):
    install(namespace, "overlays/bucket")
    (settings,) = [name for name in namespace.kubectl("get", "cm", "-o=name").stdout.split() if "/profsync" in name]
    namespace.patch(settings, {"data": {"PROFSYNC_LOGDIR": s3.url}})
    keys = [f"--from-literal={name}={value}" for name, value in s3.env.items()]
    namespace.kubectl("create", "secret", "generic", "profsync-bucket", *keys)
    start_serving_pod(namespace, "tf-2.3")
    viewing = Pod(namespace, "deployment/tensorboard")
    start_process(viewing.command("mirror", image))
    viewer = starter(TensorBoard)(viewing.command("tensorboard", viewer_image), 6006)

    result = capture()

    assert result["hosts"][0]["logdir"] == s3.url
    viewer.wait_for_trace(result["run"])
    assert viewer.requests(result["run"], "serving-0")
    run(Pod(namespace, "cronjob/profsync-prune").command("profsync", image))
    assert result["run"] in run_profsync("ls", s3.url).stdout


def test_the_prestop_hook_ends_a_capture_early_and_keeps_its_trace(namespace, image, start_serving_pod, api):
    install(namespace, "overlays/volume")
    pod = start_serving_pod(namespace, "tf-2.15")
    location = api.post("/v1/captures", json={"duration_ms": 60_000}).raise_for_status().headers["Location"]
    pod.server.wait_for_requests(50)

    run(pod.command("profsync", image, hook="preStop"), timeout=30)

    assert api.get(location).json()["state"] == "succeeded"
    assert traces_in(namespace.claim("profsync-logs")) == ["serving-0.xplane.pb"]
    assert pod.sidecar.stop(timeout=10) == 0


def test_the_patched_sidecar_starts_with_no_settings_token_or_server(
    namespace_with_server, image, start_sidecar_container, api
):
    namespace_with_server.kubectl("patch", "deployment", "serving", "--patch-file", PATCH)
    pod = Pod(namespace_with_server, "deployment/serving")

    sidecar = start_sidecar_container(pod.command("profsync", image))

    assert api.post("/v1/captures").status_code == 401
    assert "token" in sidecar.log
    assert sidecar.running


def test_beside_a_root_server_its_own_captures_are_cleared_and_the_buttons_get_a_warning(
    namespace_with_server, s3, start_serving_pod, starter
):
    namespace = namespace_with_server
    namespace.kubectl("create", "secret", "generic", "profsync-token", f"--from-literal=token={TOKEN}")
    settings = [f"--from-literal={name}={value}" for name, value in {"PROFSYNC_LOGDIR": s3.url, **s3.env}.items()]
    namespace.kubectl("create", "configmap", "profsync", *settings)
    namespace.kubectl("patch", "deployment", "serving", "--patch-file", PATCH)
    pod = start_serving_pod(namespace, "tf-2.15")
    spool = pod.volumes["profsync-spool"]

    assert capture()["state"] == "succeeded"
    wait_until(lambda: not traces_in(spool), "an empty spool")
    starter(Viewer)("/tmp/tensorboard", "tf-2.15").press_capture(SERVER, 500)

    pod.sidecar.wait_for_log("uid 0", timeout=60)
    assert len(run_profsync("ls", s3.url, "--json").json["runs"]) == 2


def test_the_job_and_the_cronjob_capture_through_the_sidecars_with_the_roles_token(
    namespace, cluster, image, start_serving_pod
):
    install(namespace, "overlays/volume")
    namespace.apply("fleet/job")
    namespace.apply("fleet/cronjob")
    start_serving_pod(namespace, "tf-2.3")
    cluster.kubectl("label", "namespace", namespace.name, "--overwrite", "pod-security.kubernetes.io/enforce=baseline")
    cluster.add_pod(namespace.name, "serving-0", "127.0.0.2", {"app": "serving"})

    run(Pod(namespace, "job/profsync-capture").command("profsync", image))
    run(Pod(namespace, "cronjob/profsync-baseline").command("profsync", image))

    baseline, once = run_profsync("ls", namespace.claim("profsync-logs"), "--json").json["runs"]
    assert [host["host"] for each in (baseline, once) for host in each["hosts"]] == ["serving-0"] * 2
    assert baseline["labels"]["reason"] == "baseline"


def test_the_prune_cronjob_removes_old_runs_but_not_new_or_kept_ones(namespace, image, start_serving_pod):
    install(namespace, "overlays/volume")
    start_serving_pod(namespace, "tf-2.3")
    capture("--name", "new")
    capture("--name", "old")
    capture("--name", "old-kept", "--label", "keep=true")
    runs = namespace.claim("profsync-logs") / "plugins" / "profile"
    for path in runs.glob("old*/*"):
        if path.name.endswith(".profsync.json"):
            path.write_text(json.dumps({**json.loads(path.read_text()), "time": "2020-01-01T00:00:00.000Z"}))
        os.utime(path, (0, 0))

    run(Pod(namespace, "cronjob/profsync-prune").command("profsync", image))

    assert sorted(path.name for path in runs.iterdir()) == ["new", "old-kept"]
