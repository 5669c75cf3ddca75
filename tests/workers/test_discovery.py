"""What is taken from a pod's spec, and which pods a workload stands for."""

import pytest

import profsync
from profsync.workers import discovery
from profsync.workers.base import Command
from profsync.workers.kinds.tensorflow import TensorFlow
from profsync.workers.server import Server, stored_server


def pod(name="p", owner=None, labels=None, volumes=(), **container):
    owners = [{"name": owner, "controller": True}] if owner else []
    return {
        "metadata": {"name": name, "labels": labels or {}, "ownerReferences": owners},
        "spec": {"containers": [{"name": "serving", "image": "i", **container}], "volumes": list(volumes)},
        "status": {"podIP": "127.0.0.9", "conditions": [{"type": "Ready", "status": "True"}]},
    }


def test_the_limits_are_read_in_any_of_kubernetes_spellings():
    resources = {"requests": {"cpu": "250m"}, "limits": {"cpu": "2", "memory": "1536Mi"}}
    server = discovery.target_in(pod(resources=resources), None, None).pod.server
    assert server == Server(kind="tensorflow", image="i", cpu_request=0.25, cpu_limit=2, memory_limit=1536 * 2**20)
    assert (stored_server(server.for_receipt()), stored_server({}), stored_server({"server": 1})) == (
        server,
        None,
        None,
    )
    for text, size in {"2G": 2e9, "129e6": 129e6, "1000": 1000, "lots": None}.items():
        assert (
            discovery.target_in(pod(resources={"limits": {"memory": text}}), None, None).pod.server.memory_limit == size
        )


def test_only_the_servers_own_flags_are_kept_and_only_with_plain_values():
    script = (
        'exec server --port="9000" --enable_batching=false --grpc_max_threads=$N --port_key=1 --num_load_threads=2;'
    )
    words = ("sh", "-c", script, "--rest_api_port=hunter2", "x--port=1", "--platform_config_file=/secret")
    assert TensorFlow().settings(Command(words)).flags == {
        "platform_config_file": "true",
        "port": "9000",
        "enable_batching": "false",
        "num_load_threads": "2",
    }


def test_a_flag_in_a_scripts_comment_is_not_in_force():
    script = "# --enable_batching\nexec server --port=9000 # --port=8000"
    assert discovery.target_in(pod(args=[script]), None, None).pod.server.flags == {"port": "9000"}


def test_a_trace_is_never_written_where_it_could_stay_or_evict_the_pod():
    volumes = {
        "/tmp": {"name": "tight", "emptyDir": {"sizeLimit": "1Mi"}},
        "/models": {"name": "models", "persistentVolumeClaim": {}},
        "/tmp/tensorboard": {"name": "profsync-spool", "emptyDir": {}},
        "/cache/": {"name": "cache", "emptyDir": {}},
    }
    mounts = [{"name": volume["name"], "mountPath": path} for path, volume in volumes.items()]
    target = discovery.target_in(pod(volumes=volumes.values(), volumeMounts=mounts), None, None)
    assert target.pod.folders == ("/var/tmp", "/cache", "/dev/shm")
    mounts.append({"name": "models", "mountPath": "/var"})
    target = discovery.target_in(pod(volumes=volumes.values(), volumeMounts=mounts), None, None)
    assert target.pod.folders == ("/cache", "/dev/shm")


def test_a_deployment_stands_for_its_own_pods_and_not_its_canarys():
    rules = [{"key": "tier", "operator": "In", "values": ["a", "b"]}, {"key": "old", "operator": "DoesNotExist"}]
    selector = {"matchLabels": {"app": "s"}, "matchExpressions": rules}
    pods = [pod(name, f"{name}-abc", {"pod-template-hash": "abc"}) for name in ("serving", "serving-canary")]
    answers = {
        ("deployment/serving",): {
            "kind": "Deployment",
            "metadata": {"name": "serving"},
            "spec": {"selector": selector},
        },
        ("pods", "--selector=app=s,tier in (a,b),!old"): {"items": pods},
    }

    class Kubectl:
        flags = ()

        def get(self, *args):
            return answers[args]

    assert [each.pod.name for each in discovery.named_pods(Kubectl(), "deployment/serving", None, None)] == ["serving"]


@pytest.mark.parametrize("name", ["--all", "a b", "pod/", "a/b/c", "Pod_1", ""])
def test_what_is_no_name_never_reaches_kubectl(name):
    with pytest.raises(profsync.UsageError, match="which is not a name"):
        profsync.capture(pod=name)


def test_a_missing_kubectl_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(profsync.CaptureError, match="needs kubectl, which is not on PATH"):
        profsync.capture(pod="serving-0", logdir=tmp_path)
