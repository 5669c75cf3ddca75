"""The sidecar, added to a running Deployment by the very commands in docs/kubernetes/install.md."""

import base64
import json

import pytest

from tests.support.cluster import documented, server_deployment
from tests.support.environments import ROOT
from tests.support.processes import PROFSYNC, answers, run_profsync, wait_until

pytestmark = pytest.mark.usefixtures("cluster_images")

KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
BUTTON_FOLDER = "/tmp/tensorboard/plugins"


@pytest.fixture
def namespace(cluster):
    """It has a server that runs as root, with a TensorFlow that keeps its traces on its own disk."""
    namespace = cluster.new_namespace()
    namespace.claim_models("tf-2.15")
    namespace.create(server_deployment())
    return namespace


@pytest.fixture
def add_sidecar(namespace, cluster_s3, tmp_path):
    """Follows the manual, with the test's bucket for `your-bucket`. `keys=None` leaves out the credentials' Secret."""

    def add(keys=tuple(cluster_s3.env[name] for name in KEYS)):
        # Lacking keys, the sidecar asks a metadata service for some. Here that is a closed port in its own pod.
        settings = {"AWS_METADATA_ENDPOINT": "http://127.0.0.1:8599"}
        settings |= {name: cluster_s3.env[name] for name in ("AWS_ENDPOINT_URL", "AWS_ALLOW_HTTP")}
        ours = " ".join([cluster_s3.url, *(f"--from-literal={name}={value}" for name, value in settings.items())])
        commands = documented("sidecar/patch.yaml")
        assert "s3://your-bucket/logs" in commands
        commands = commands.replace("s3://your-bucket/logs", ours).splitlines()
        if keys:
            (tmp_path / "credentials.env").write_text("".join(map("{}={}\n".format, KEYS, keys)))
        else:
            commands = [line for line in commands if "credentials.env" not in line]
        (tmp_path / "deploy").symlink_to(ROOT / "deploy")
        namespace.shell("\n".join(commands), cwd=tmp_path)

    return add


def token_variable(pod):
    """The token, once the sidecar accepts it."""
    token = base64.b64decode(pod.namespace.get("secret/profsync-token")["data"]["token"]).decode()
    with pod.http(8510, headers={"Authorization": f"Bearer {token}"}) as client:
        wait_until(lambda: answers(client, "/v1/status"), "the sidecar")
    return {"PROFSYNC_TOKEN": token}


def capture(pod, *flags, **options):
    return run_profsync("capture", "--host", pod.address, "--json", *flags, env=token_variable(pod), **options).json


def test_a_running_deployment_gains_the_sidecar_and_a_capture_ends_in_the_trace_viewer(
    namespace, add_sidecar, open_tensorboard, cluster_s3
):
    (before,) = namespace.rolled_out()
    add_sidecar()
    namespace.shell(documented("mirror.yaml"))
    (pod,) = namespace.rolled_out()

    result = capture(pod, "--duration", "3000")

    assert pod.name != before.name
    assert [(host["host"], host["via"], host["logdir"]) for host in result["hosts"]] == [
        (pod.name, "sidecar", cluster_s3.url)
    ]
    viewer = open_tensorboard(namespace)
    viewer.wait_for_trace(result["run"])
    starts_us = [request["ts"] for request in viewer.requests(result["run"], pod.name)]
    assert max(starts_us) - min(starts_us) > 2e6
    wait_until(lambda: not pod.traces_in_spool(), "an empty spool", interval=0.5)
    assert [json.loads(line) for line in pod.log().splitlines()]
    assert pod.is_ready_and_never_restarted()
    assert pod.exec("python", "-c", "import httpx; httpx.get('http://[::1]:8510/healthz').raise_for_status()")

    namespace.shell(documented("rollout undo"))
    (check,) = namespace.get("deployment/serving")["spec"]["template"]["spec"]["initContainers"]
    assert check["name"] == "check"


def test_a_pod_that_is_deleted_during_a_capture_loses_none_of_it(
    namespace, add_sidecar, cluster_s3, start_process, logs
):
    add_sidecar()
    (pod,) = namespace.rolled_out()
    command = [*PROFSYNC, "capture", "--host", pod.address, "--duration", "60s", "--name", "last"]
    capturing = start_process(command, env=token_variable(pod))
    with pod.http(8501) as server:
        wait_until(pod.is_recording, "the worker's tracer", interval=0.3)
        pod.wait_for_requests(100)  # Past the trial window.
        served = pod.wait_for_requests(100)
        # No new pod, so that the trace can only be this one's work.
        namespace.kubectl("scale", "deployment/serving", "--replicas=0")
        assert capturing.wait(timeout=40) == 0, capturing.log
        assert answers(server, "/latencies")

    run_profsync("sync", cluster_s3.url, logs)
    (host,) = run_profsync("report", logs / "plugins/profile/last", "--json").json["hosts"]
    assert host["host"] == pod.name
    assert host["requests"]["count"] >= served


@pytest.mark.parametrize("keys", [("dummy", "wrong"), None], ids=["wrong", "missing"])
def test_without_good_credentials_the_pod_stays_ready_and_keeps_the_trace(namespace, add_sidecar, cluster_s3, keys):
    add_sidecar(keys)
    (pod,) = namespace.rolled_out()

    result = capture(pod, "--duration", "300", status=1)

    assert result["hosts"][0]["error"]["code"] == "logdir_unavailable"
    assert cluster_s3.url in pod.log()
    assert pod.traces_in_spool()
    assert pod.wait_for_requests(10)
    assert pod.is_ready_and_never_restarted()
    assert run_profsync("ls", cluster_s3.url, "--json").json["runs"] == []


def test_with_no_settings_at_all_the_pod_is_ready_and_secrets_reach_it_later(namespace, tmp_path):
    namespace.shell(documented("sidecar/patch.yaml").splitlines()[-1])
    (pod,) = namespace.rolled_out()
    with pod.http(8510) as anonymous:
        wait_until(lambda: answers(anonymous, "/healthz"), "the sidecar")
        assert anonymous.post("/v1/captures").status_code == 401
    assert "token" in pod.log()

    namespace.kubectl("create", "secret", "generic", "profsync-token", "--from-literal=token=sesame")
    (tmp_path / "key.json").write_text("the key")
    namespace.shell(documented("key.json"), cwd=tmp_path)

    assert token_variable(pod) == {"PROFSYNC_TOKEN": "sesame"}
    path = "$PROFSYNC_BUCKET_SECRET/GOOGLE_SERVICE_ACCOUNT_KEY"
    wait_until(lambda: pod.exec("sh", "-c", f"cat {path}", status=None).stdout == "the key", "the key", interval=0.5)
    assert pod.is_ready_and_never_restarted()


def test_files_that_a_root_server_wrote_for_the_button_stop_no_capture_and_the_advice_clears_them(
    namespace, add_sidecar, open_tensorboard
):
    add_sidecar()
    namespace.shell(documented("mirror.yaml"))
    # A cap that a few seconds of tracing fill. The last of two flags counts.
    cap = [{"op": "add", "path": "/spec/template/spec/initContainers/0/args/-", "value": "--spool-cap=200KiB"}]
    namespace.kubectl("patch", "deployment/serving", "--type=json", "--patch", json.dumps(cap))
    (pod,) = namespace.rolled_out()
    viewer = open_tensorboard(namespace)

    def press_button(pod, duration_ms):
        before = set(viewer.runs())
        viewer.press_capture(pod.address, duration_ms)
        (run,) = wait_until(lambda: set(viewer.runs()) - before, "the button's run", interval=0.5)
        viewer.wait_for_trace(run)

    while sum(pod.traces_in_spool().values()) < 200 * 1024:
        press_button(pod, 3000)
    wait_until(lambda: "uid 0" in pod.log(), "the warning", interval=0.5)
    assert "as one uid" in pod.log()
    result = capture(pod, "--duration", "300")
    viewer.wait_for_trace(result["run"])
    assert pod.traces_in_spool()

    # One way out is to remove them from the server's container.
    namespace.shell(documented(BUTTON_FOLDER))
    wait_until(lambda: not pod.traces_in_spool(), "an empty spool", interval=0.5)

    # The other is to give the sidecar the server's uid.
    namespace.shell(documented("runAsUser"))
    (pod,) = namespace.rolled_out()
    press_button(pod, 300)
    wait_until(lambda: not pod.traces_in_spool(), "an empty spool", interval=0.5)
    assert "uid 0" not in pod.log()
