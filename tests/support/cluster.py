"""What tests do on the node of node.py: namespaces, pods, and Deployments of a real TensorFlow worker."""

import contextlib
import json
import os
import re
import secrets
import shlex
from dataclasses import dataclass

from tests.support import environments, images
from tests.support.environments import ROOT, program
from tests.support.processes import PROFSYNC, http_client, run, wait_until

MANIFESTS = ROOT / "deploy" / "k8s"
PATCH = MANIFESTS / "sidecar" / "patch.yaml"

# What the server's image runs. TF Serving's flags mean nothing to the example worker, so they are left out.
_SERVE = """
export PYTHONHOME=/models/python LD_LIBRARY_PATH=/models/python/lib PYTHONPATH=/models/packages
export TF_CPP_MIN_LOG_LEVEL=0 # So that its log says when a capture begins.
export TMPDIR=/dev/shm # Importing TensorFlow needs one, and the root may be read-only.
/models/python/bin/{python} -s /models/examples/worker.py --http-host 0.0.0.0
exit
"""


def documented(words, page="kubernetes/install.md"):
    """The one block of commands in a page of the manual that has these words."""
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.MULTILINE | re.DOTALL)
    (block,) = [block for block in blocks if words in block]
    return block


def server_deployment():
    """A server that knows nothing of profsync: Guaranteed, root, and with an init container and a volume of its own."""
    shared = {
        "image": images.SERVER,
        "resources": {"limits": {"cpu": "100m", "memory": "1Gi"}},
        "volumeMounts": [{"name": "models", "mountPath": "/models", "readOnly": True}],
    }
    server = {
        "name": "serving",
        "args": ["--enable_batching"],
        "ports": [{"name": "grpc", "containerPort": 8500}],
        "readinessProbe": {"tcpSocket": {"port": 8501}, "periodSeconds": 1},
    }
    spec = {
        "initContainers": [{"name": "check", "command": ["ls", "/models"], **shared}],
        "containers": [server | shared],
        "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
    }
    labels = {"app": "serving"}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "serving"},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}},
    }


def _has_restarted(status):
    containers = status.get("containerStatuses", []) + status.get("initContainerStatuses", [])
    return any(container["restartCount"] for container in containers)


class Cluster:
    """The API of a `Node`. It can be reached only from `node.network()`."""

    def __init__(self, node):
        self.node = node
        self.admin_kubeconfig = node.admin_kubeconfig
        self._namespaces = []

    @contextlib.contextmanager
    def namespaces_of_its_own(self):
        """On leaving, delete the namespaces that were made meanwhile."""
        before = len(self._namespaces)
        try:
            yield
        finally:
            with self.node.network():
                while len(self._namespaces) > before:
                    self._namespaces.pop().delete()

    def kubectl_flags(self, kubeconfig=None):
        return ["--kubeconfig", kubeconfig or self.admin_kubeconfig, "--cache-dir", self.node.folder / "cache"]

    def kubectl(self, *args, kubeconfig=None, **options):
        """Run kubectl as the administrator, or as `kubeconfig`. `options` are those of `processes.run`."""
        return run([program("kubectl"), *self.kubectl_flags(kubeconfig), *args], **options)

    def new_namespace(self, pod_security="baseline", *, runs_pods=True):
        """A `Namespace`. Without `runs_pods`, its pods are admitted and never scheduled."""
        self._namespaces.append(Namespace(self, pod_security, runs_pods))
        return self._namespaces[-1]

    def models(self, generation):
        """A folder of the node's that holds the example worker with this TensorFlow, for the server's image to run."""
        folder = f"/run/models/{generation}"
        if not self.node.path(folder).exists():
            python = environments.python(generation)
            (packages,) = python.parents[1].glob("lib/python*/site-packages")
            parts = {"python": python.resolve().parents[1], "packages": packages, "examples": ROOT / "examples"}
            for name, source in parts.items():
                self.node.path(f"{folder}/{name}").mkdir(parents=True)
                self.node.run("mount", "--bind", "-o", "ro", source, f"{folder}/{name}")
            self.node.path(f"{folder}/serve").write_text(_SERVE.format(python=python.resolve().name))
        return folder


class Namespace:
    """It enforces a Pod Security level, and its `kubectl` makes any warning an error."""

    def __init__(self, cluster, pod_security, runs_pods):
        self.cluster, self.name = cluster, f"test-{secrets.token_hex(4)}"
        self.kubeconfig = cluster.node.admin_kubeconfig_in(self.name)
        labels = {f"pod-security.kubernetes.io/{mode}": pod_security for mode in ("enforce", "warn")}
        annotations = {} if runs_pods else {"scheduler.alpha.kubernetes.io/node-selector": "no-node=has-this"}
        metadata = {"name": self.name, "labels": labels, "annotations": annotations}
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        wait_until(lambda: self.get("serviceaccount/default"), "the namespace's service account")

    def kubectl(self, *args, **options):
        return self.cluster.kubectl("--warnings-as-errors", *args, kubeconfig=self.kubeconfig, **options)

    def shell(self, script, cwd=ROOT):
        """Run lines that a user would type, with kubectl pointed at this namespace."""
        env = {"KUBECONFIG": str(self.kubeconfig), "KUBECACHEDIR": str(self.cluster.node.folder / "cache")}
        env["PATH"] = f"{os.path.dirname(PROFSYNC[0])}{os.pathsep}{os.environ['PATH']}"
        kubectl = f'kubectl() {{ {shlex.quote(str(program("kubectl")))} --warnings-as-errors "$@"; }}'
        return run(["bash", "-o", "pipefail", "-euc", f"{kubectl}\n{script}"], env=env, cwd=cwd)

    def create(self, resource):
        self.kubectl("create", "-f", "-", input=json.dumps(resource))

    def apply(self, kustomization):
        """Apply a folder, which may be relative to deploy/k8s."""
        self.kubectl("apply", "--kustomize", MANIFESTS / kustomization)

    def get(self, resource):
        """A resource such as "deployment/serving", or None."""
        return json.loads(self.kubectl("get", resource, "--ignore-not-found", "--output=json").stdout or "null")

    def patch(self, resource, changes):
        self.kubectl("patch", resource, "--patch", json.dumps(changes))

    def kubeconfig_of(self, service_account):
        """A file for the KUBECONFIG variable that acts as this service account."""
        token = self.kubectl("create", "token", service_account).stdout.strip()
        return self.cluster.node.write_kubeconfig(token, self.name)

    def provide_volume(self, claim, folder):
        """Keep a folder ready for the claim of this name."""
        spec = {
            "accessModes": ["ReadWriteMany"],
            "capacity": {"storage": "1Ti"},
            "claimRef": {"namespace": self.name, "name": claim},
            "hostPath": {"path": os.fspath(folder)},
        }
        metadata = {"name": f"{self.name}-{claim}"}
        self.create({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec})

    def claim_volume(self, claim, folder):
        self.provide_volume(claim, folder)
        spec = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
        self.create({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": claim}, "spec": spec})

    def claim_models(self, generation):
        """Make the claim `models`, with which the server's image is a worker of this generation."""
        self.claim_volume("models", self.cluster.models(generation))

    def rolled_out(self, deployment="serving", kind="deployment"):
        """Wait until a Deployment's newest pods are all Ready, and return them. Fail as soon as one has crashed."""

        def pods(*, ending=False):
            found = self.kubectl("get", "pods", f"--selector=app={deployment}", "--output=json").json["items"]
            return [pod for pod in found if ("deletionTimestamp" in pod["metadata"]) == ending]

        def is_done():
            assert not any(_has_restarted(pod["status"]) for pod in pods()), f"a container of {deployment} crashed"
            status = self.kubectl("rollout", "status", f"{kind}/{deployment}", "--timeout=3s", status=None)
            return status.returncode == 0

        wait_until(is_done, f"the rollout of {deployment}", timeout=150)
        # An old server ignores SIGTERM, and for its 30 s kubectl might take it for the Deployment's pod.
        if old := [pod["metadata"]["name"] for pod in pods(ending=True)]:
            self.cluster.kubectl("delete", "pods", *old, "--force", "--ignore-not-found", kubeconfig=self.kubeconfig)
        return [Pod(self, pod["metadata"]["name"], pod["status"]["podIP"]) for pod in pods()]

    def wait_for_job(self, job):
        """Return a Job's log once it has succeeded."""
        wait_until(lambda: self.get(f"job/{job}")["status"].get("conditions"), f"the end of {job}", 200, interval=0.5)
        log = self.kubectl("logs", f"job/{job}").stdout
        assert self.get(f"job/{job}")["status"].get("succeeded"), log
        return log

    def record_pod(self, name, ip, labels, *, ready=True, port=8500):
        """Tell the API of a pod that does not run. A worker of the test's own answers at any 127.0.0.x."""
        container = {"name": "serving", "image": "none", "ports": [{"name": "grpc", "containerPort": port}]}
        spec = {"schedulerName": "none", "containers": [container]}
        self.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": labels}, "spec": spec})
        conditions = [{"type": "Ready", "status": str(ready)}]
        status = {"phase": "Running", "podIP": ip, "podIPs": [{"ip": ip}], "conditions": conditions}
        self.kubectl("patch", "pod", name, "--subresource=status", "--patch", json.dumps({"status": status}))

    def delete(self):
        """Print what happened here, which pytest shows on failure, and end its pods without their grace period."""
        warnings = self.kubectl("events", "--types=Warning").stdout.splitlines()
        print(*(line for line in warnings if "MissingClusterDNS" not in line), sep="\n")
        for log in sorted(self.cluster.node.path("/var/log/pods").glob(f"{self.name}_*/*/*.log")):
            with contextlib.suppress(FileNotFoundError):
                print(f"--- {log.parents[1].name} {log.parent.name}\n{log.read_text(errors='replace')[-3000:]}")
        self.cluster.kubectl("delete", "namespace", self.name, "--wait=false")
        self.kubectl("delete", "pods", "--all", "--grace-period=1", "--wait=false")


@dataclass(frozen=True)
class Pod:
    namespace: Namespace
    name: str
    ip: str

    @property
    def address(self):
        """The worker's, for --host."""
        return f"{self.ip}:8500"

    def status(self):
        return self.namespace.get(f"pod/{self.name}")["status"]

    def is_ready_and_never_restarted(self):
        status = self.status()
        ready = any((each["type"], each["status"]) == ("Ready", "True") for each in status["conditions"])
        return ready and not _has_restarted(status)

    def log(self, container="profsync"):
        return self.namespace.kubectl("logs", self.name, "--container", container).stdout

    def is_recording(self):
        log = self.log("serving")
        return log.count("Profiler session started") > log.count("Profiler session tear down")

    def exec(self, *command, container="profsync", **options):
        return self.namespace.kubectl("exec", self.name, "--container", container, "--", *command, **options)

    def http(self, port, **options):
        """A client for one of its ports. The worker's settings are on 8501, and the sidecar is on 8510."""
        return http_client(f"http://{self.ip}:{port}", **options)

    def wait_for_requests(self, count):
        """Wait until the worker has served at least this many more requests, and return how many."""
        with self.http(8501) as worker:
            worker.get("/latencies")
            ended = []
            wait_until(lambda: ended.extend(worker.get("/latencies").json()) or len(ended) >= count, "requests")
        return len(ended)

    def traces_in_spool(self):
        """The size of each, by path."""
        kinds = ["(", "-name", "*.xplane.pb", "-o", "-name", "*.json.gz", ")"]
        find = ["find", "/tmp/tensorboard", "-ignore_readdir_race", *kinds, "-printf", r"%s %p\n"]
        lines = [line.partition(" ") for line in self.exec(*find, container="serving").stdout.splitlines()]
        return {path: int(size) for size, _, path in lines}
