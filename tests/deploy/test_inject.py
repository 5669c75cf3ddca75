"""`profsync inject` on running workloads and under Helm, by the commands in docs/kubernetes/install.md."""

import html
import json
import os

import pytest
import yaml

from profsync.logdir.layout import trace_link
from tests.support import images, node
from tests.support.cluster import PATCH, documented, server_deployment
from tests.support.environments import ROOT, program
from tests.support.processes import PROFSYNC, answers, run, run_profsync, wait_until
from tests.support.webhook import SECRET, Webhook

TOKEN = {"PROFSYNC_TOKEN": "sesame"}


def stateful_set(**settings):
    workload = {**server_deployment(), "kind": "StatefulSet"}
    workload["metadata"]["annotations"] = {
        f"profsync/{name.replace('_', '-')}": text for name, text in settings.items()
    }
    return workload


@pytest.fixture
def namespace(cluster):
    namespace = cluster.new_namespace()
    namespace.claim_models("tf-2.15")
    return namespace


@pytest.mark.usefixtures("cluster_images")
def test_an_injected_deployment_rolls_out_and_captures_and_can_be_restored(namespace, cluster_s3):
    namespace.create(server_deployment())
    namespace.rolled_out()
    before = namespace.get("deployment/serving")["spec"]
    namespace.kubectl("create", "secret", "generic", "profsync-token", "--from-literal=token=sesame")
    keys = [f"--from-literal={name}={value}" for name, value in cluster_s3.env.items()]
    namespace.kubectl("create", "secret", "generic", "profsync-bucket", *keys)
    inject = documented("--logdir s3://your-bucket/logs | kubectl replace")
    inject = inject.replace("s3://your-bucket/logs", cluster_s3.url)

    namespace.shell(inject)

    (pod,) = namespace.rolled_out()
    with pod.http(8510) as sidecar:
        wait_until(lambda: answers(sidecar, "/healthz"), "the sidecar")
    (host,) = run_profsync("capture", "--host", pod.address, "--duration=500", "--json", env=TOKEN).json["hosts"]
    assert (host["host"], host["via"], host["logdir"]) == (pod.name, "sidecar", cluster_s3.url)
    assert pod.status()["qosClass"] == "Guaranteed"

    # With all that the API has filled in since, a second time still changes nothing.
    generation = namespace.get("deployment/serving")["metadata"]["generation"]
    namespace.shell(inject)
    assert namespace.get("deployment/serving")["metadata"]["generation"] == generation

    namespace.shell(documented("--remove"))
    assert namespace.get("deployment/serving")["spec"] == before


@pytest.mark.usefixtures("cluster_images")
def test_a_planted_slowdown_ends_in_one_message_that_names_it(namespace, open_folder):
    namespace.claim_volume("logs", open_folder)
    trigger = {"trigger": "p95>200ms", "trigger_window": "3s", "trigger_min_requests": "20"}
    workload = stateful_set(**trigger, logdir_claim="logs", tensorboard_url="http://tensorboard.invalid")
    with Webhook(503, host=node.ADDRESS) as webhook:
        namespace.shell(f"WEBHOOK={webhook.url}\n{documented('profsync-notify', 'kubernetes/trigger.md')}")
        injected = run_profsync("inject", "--image", images.SIDECAR, input=json.dumps(workload)).json
        namespace.create(injected)
        (pod,) = namespace.rolled_out(kind="statefulset")
        with pod.http(8510) as sidecar, pod.http(8501) as server:

            def metric(name):
                lines = sidecar.get("/metrics").text.splitlines()
                return float(dict(line.rsplit(" ", 1) for line in lines)[f"profsync_{name}"])

            wait_until(lambda: answers(sidecar, "/healthz") and metric("trigger_requests") >= 20, "healthy traffic")
            assert not webhook.tries

            server.post("/settings", json={"clients": 4, "rate": 100, "slow_every": 8, "slow_ms": 300})

            wait_until(lambda: metric('notifications_total{outcome="sent"}'), "the message", 120, interval=0.5)
            wait_until(lambda: metric("trigger_slow_requests") >= 10, "the trouble to go on")
            assert metric("trigger_fired_total") == 1

    (message,) = webhook.messages
    (run_name,) = os.listdir(open_folder / "plugins/profile")
    report = run_profsync("report", open_folder / "plugins/profile" / run_name, "--json").json
    diagnosis = report["hosts"][0]["diagnoses"][0]
    assert (diagnosis["code"], "feature_lookup" in report["verdict"]) == ("slow_op", True)
    for words in (f"{pod.name}: ", report["verdict"], diagnosis["advice"], f"/logs/plugins/profile/{run_name}"):
        assert words in message["text"]
    links = html.unescape(next(block["text"]["text"] for block in message["blocks"] if "verbatim" in block["text"]))
    assert links.startswith(f"<http://tensorboard.invalid/data/plugin/profsync/index.html#report={run_name}|")
    assert trace_link("http://tensorboard.invalid", run_name, pod.name) in links
    assert SECRET not in pod.log() + json.dumps(injected)
    assert pod.is_ready_and_never_restarted()


def test_what_the_patch_added_can_be_removed(cluster):
    namespace = cluster.new_namespace(runs_pods=False)
    namespace.create(server_deployment())
    before = namespace.get("deployment/serving")["spec"]
    namespace.kubectl("patch", "deployment", "serving", "--patch-file", PATCH)
    wait_until(lambda: namespace.get("deployment/serving")["status"].get("updatedReplicas"), "its status to settle")

    namespace.shell(documented("--remove"))

    assert namespace.get("deployment/serving")["spec"] == before


def test_it_serves_as_helms_post_renderer(tmp_path):
    (tmp_path / "chart/templates").mkdir(parents=True)
    (tmp_path / "chart/Chart.yaml").write_text("{apiVersion: v2, name: ranker, version: 1.0.0}")
    (tmp_path / "chart/templates/server.yaml").write_text(yaml.safe_dump(stateful_set(cooldown="1m")))
    (tmp_path / "deploy").symlink_to(ROOT / "deploy")
    path = [os.path.dirname(PROFSYNC[0]), program("helm").parent, os.environ["PATH"]]
    env = {"PATH": os.pathsep.join(map(str, path))}
    env |= {f"HELM_{kind}_HOME": str(tmp_path / "helm") for kind in ("CACHE", "CONFIG", "DATA")}
    install, upgrade = documented("--post-renderer").split("\n", 1)
    run(["sh", "-c", install], env=env, cwd=tmp_path)

    template = ["sh", "-c", upgrade.replace("upgrade --install", "template")]

    rendered = run(template, env=env, cwd=tmp_path)

    sidecar = yaml.safe_load(rendered.stdout)["spec"]["template"]["spec"]["initContainers"][0]
    assert (sidecar["image"], sidecar["args"][-1]) == (images.SIDECAR, "--cooldown=1m")
    assert "statefulset/serving" in rendered.stderr

    unknown = yaml.safe_dump(stateful_set()).replace(images.SERVER, "ranker").replace("8500", "9000")
    (tmp_path / "chart/templates/server.yaml").write_text(unknown)
    refused = run(template, env=env, cwd=tmp_path, status=1)
    assert 'profsync/inject: "true"' in refused.stderr
