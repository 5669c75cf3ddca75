"""deploy/compose.yaml, as Docker Compose itself reads it. There is no Docker engine, so its services run as one pod."""

import pytest

from tests.support import images
from tests.support.cluster import Pod
from tests.support.environments import ROOT, program
from tests.support.processes import run, run_profsync

BUILT = {None: images.SIDECAR, "viewer": images.VIEWER}


def volume_name(service, volume):
    return "models" if volume["type"] == "bind" else volume.get("source", f"{service}-own")


def as_container(name, service):
    context = {"readOnlyRootFilesystem": service.get("read_only", False)}
    if "user" in service:
        context["runAsUser"], context["runAsGroup"] = map(int, service["user"].split(":"))
    mounts = [
        {"name": volume_name(name, volume), "mountPath": volume["target"].removesuffix("/model")}
        for volume in service["volumes"]
    ]
    return {
        "name": name,
        "image": service.get("image") or BUILT[service["build"].get("args", {}).get("EXTRAS")],
        "command": service["entrypoint"],
        "args": service["command"],
        "env": [{"name": key, "value": value} for key, value in service.get("environment", {}).items()],
        "readinessProbe": {"tcpSocket": {"port": service["ports"][-1]["target"]}, "periodSeconds": 1},
        "securityContext": context,
        "volumeMounts": mounts,
    }


def as_pod(services):
    containers = [as_container(name, service) for name, service in services.items()]
    names = {mount["name"] for container in containers for mount in container["volumeMounts"]}
    volumes = [{"name": name, "emptyDir": {}} for name in sorted(names - {"models"})]
    spec = {
        "containers": containers,
        "hostAliases": [{"ip": "127.0.0.1", "hostnames": list(services)}],
        "volumes": [*volumes, {"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
    }
    metadata = {"name": "compose", "labels": {"app": "tensorboard"}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


@pytest.mark.usefixtures("cluster_images")
def test_the_commands_at_the_top_of_the_file_put_a_trace_in_tensorboard(cluster, open_tensorboard, tmp_path):
    env = {"MODEL": str(tmp_path), "PROFSYNC_TOKEN": "sesame"}
    config = [program("docker-compose"), "--file", ROOT / "deploy" / "compose.yaml", "config", "--format=json"]
    namespace = cluster.new_namespace()
    namespace.claim_models("tf-2.15")
    namespace.create(as_pod(run(config, env=env).json["services"]))
    viewer = open_tensorboard(namespace, "pod/compose")
    pod = Pod(namespace, "compose", namespace.get("pod/compose")["status"]["podIP"])

    result = run_profsync("capture", "--host", pod.address, "--duration", "500", "--json", env=env).json

    assert result["hosts"][0]["via"] == "sidecar"
    assert viewer.requests(result["run"])
