"""A stand-in for the kubelet: turns what the real API holds for a pod into commands that run its containers."""

import base64
import json
import re
import tempfile
from pathlib import Path

from tests.deploy.images import Mount
from tests.support.environments import ROOT

MANIFESTS = ROOT / "deploy" / "k8s"
PATCH = MANIFESTS / "sidecar" / "patch.yaml"
SIDECAR_URL = "http://127.0.0.1:8510"


def existing_deployment():
    """A Guaranteed server that runs as root, with an init container and a volume of its own."""
    resources = {"limits": {"cpu": "2", "memory": "4Gi"}}
    mounts = [{"name": "models", "mountPath": "/models"}]
    server = {"name": "serving", "image": "serving", "args": ["--enable_batching"], "resources": resources}
    spec = {
        "initContainers": [{"name": "fetch", "image": "fetch", "resources": resources, "volumeMounts": mounts}],
        "containers": [{**server, "volumeMounts": mounts}],
        "volumes": [{"name": "models", "emptyDir": {}}],
    }
    labels = {"app": "serving"}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "serving"},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}},
    }


def pod_spec(workload):
    spec = workload["spec"]
    return spec.get("jobTemplate", workload)["spec"]["template"]["spec"]


def container_of(spec, name):
    (found,) = [each for each in spec["containers"] + spec.get("initContainers", []) if each["name"] == name]
    return found


def open_folder(parent):
    """A new folder that any uid can write, as an emptyDir is."""
    path = Path(tempfile.mkdtemp(dir=parent))
    path.chmod(0o777)
    return path


class Namespace:
    """A new namespace that enforces a Pod Security level, and makes any warning an error."""

    def __init__(self, cluster, folder, pod_security="restricted"):
        self.cluster, self.folder = cluster, folder
        self.name = cluster.new_namespace(pod_security)
        self._claims = {}

    def kubectl(self, *args, **options):
        return self.cluster.kubectl("--namespace", self.name, "--warnings-as-errors", *args, **options)

    def apply(self, kustomization):
        self.kubectl("apply", "--kustomize", MANIFESTS / kustomization)

    def get(self, resource):
        """A resource such as "deployment/serving", or None."""
        return json.loads(self.kubectl("get", resource, "--ignore-not-found", "--output=json").stdout or "null")

    def patch(self, resource, changes):
        self.kubectl("patch", resource, "--patch", json.dumps(changes))

    def data(self, kind, reference):
        """The contents of the ConfigMap or Secret that a pod refers to."""
        found = self.get(f"{kind}/{reference['name']}")
        assert found or reference.get("optional"), f"the pod would not start without the {kind} {reference['name']}"
        data = (found or {}).get("data", {})
        return {key: base64.b64decode(value).decode() for key, value in data.items()} if kind == "secret" else data

    def claim(self, name):
        if name not in self._claims:
            self._claims[name] = open_folder(self.folder)
        return self._claims[name]


class Pod:
    """One pod of a workload such as "deployment/serving". `volumes` has a folder for each of its volumes."""

    def __init__(self, namespace, workload, name="pod-0"):
        self.namespace, self.name = namespace, name
        self.spec = pod_spec(namespace.get(workload))
        self.volumes = {volume["name"]: self._make_volume(volume) for volume in self.spec["volumes"]}

    def _make_volume(self, volume):
        if claim := volume.get("persistentVolumeClaim"):
            return self.namespace.claim(claim["claimName"])
        folder = open_folder(self.namespace.folder)
        if secret := volume.get("secret"):
            for key, value in self.namespace.data("secret", {**secret, "name": secret["secretName"]}).items():
                (folder / key).write_text(value)
        return folder

    def _environment(self, container):
        env = {}
        for source in container.get("envFrom", []):
            ((kind, reference),) = source.items()
            env |= self.namespace.data(kind.removesuffix("Ref").lower(), reference)
        fields = {"metadata.name": self.name, "metadata.namespace": self.namespace.name}
        for variable in container.get("env", []):
            match variable:
                case {"valueFrom": {"fieldRef": field}}:
                    env[variable["name"]] = fields[field["fieldPath"]]
                case {"valueFrom": {"secretKeyRef": secret}}:
                    env[variable["name"]] = self.namespace.data("secret", secret)[secret["key"]]
                case _:
                    env[variable["name"]] = variable["value"]
        return env

    def _service_account(self):
        """The mounts and variables by which a pod reaches the API."""
        if "serviceAccountName" not in self.spec:
            return [], {}
        cluster, folder = self.namespace.cluster, open_folder(self.namespace.folder)
        (folder / "token").write_text(cluster.token_of(self.namespace.name, self.spec["serviceAccountName"]))
        (folder / "namespace").write_text(self.namespace.name)
        (folder / "ca.crt").write_bytes(cluster.certificate.read_bytes())
        env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": cluster.url.rpartition(":")[2]}
        return [Mount(folder, "/run/secrets/kubernetes.io/serviceaccount", read_only=True)], env

    def mounts(self, name):
        return [
            Mount(self.volumes[mount["name"]], mount["mountPath"], mount.get("readOnly", False))
            for mount in container_of(self.spec, name)["volumeMounts"]
        ]

    def user(self, name):
        context = {**self.spec.get("securityContext", {}), **container_of(self.spec, name).get("securityContext", {})}
        return f"{context.get('runAsUser', 0)}:{context.get('runAsGroup', 0)}"

    def command(self, name, image, *, hook=None):
        """The command line that runs this container in `image`, or that runs one of its hooks, such as "preStop"."""
        container = container_of(self.spec, name)
        account_mounts, account_env = self._service_account()
        env = account_env | self._environment(container)
        entrypoint = container.get("command")
        args = [re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], arg) for arg in container.get("args", [])]
        if hook:
            entrypoint, args = container["lifecycle"][hook]["exec"]["command"], []
        mounts = self.mounts(name) + account_mounts
        return image.command(entrypoint=entrypoint, args=args, env=env, mounts=mounts, user=self.user(name))
