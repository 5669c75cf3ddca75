"""Real object stores, a real Kubernetes API and promtool, on loopback with dummy credentials."""

import base64
import contextlib
import email.utils
import hmac
import json
import secrets
from dataclasses import dataclass, replace
from pathlib import Path

from tests.support.environments import program
from tests.support.processes import Process, answers, free_port, http_client, listening, run

BUCKET = "profiles"


@dataclass(frozen=True)
class Bucket:
    """`url` is a logdir, `env` the variables that let obstore reach it, and `endpoint` the server."""

    url: str
    env: dict
    endpoint: str

    def new_prefix(self):
        return replace(self, url=f"{self.url}/{secrets.token_hex(4)}")

    def store(self):
        """An obstore store rooted at `url`, to look behind profsync's back. It needs `env` to be set."""
        from obstore.store import from_url

        return from_url(self.url)


@contextlib.contextmanager
def seaweedfs(folder):
    """An S3 server with one `Bucket`."""
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    keys = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummysecret"}
    command = [program("weed"), "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-filer", "-s3"]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=1024", "-volume.max=30"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with (
        Process(command, env=keys, cwd=folder) as server,
        http_client(f"http://127.0.0.1:{ports['filer.port']}") as filer,
        http_client(f"http://127.0.0.1:{ports['master.port']}") as master,
    ):
        server.wait_until(lambda: listening(ports["s3.port"]) and answers(filer, "/"))
        # A folder under /buckets is a bucket, and the filer makes one without a signed request.
        filer.post(f"/buckets/{BUCKET}/").raise_for_status()
        # It takes one write, and then none for its first 15 s. Sit that out here, and not in some test.
        for _ in range(2):
            server.wait_until(lambda: answers(master, f"/dir/assign?collection={BUCKET}"))
        env = {**keys, "AWS_ENDPOINT_URL": endpoint, "AWS_REGION": "us-east-1", "AWS_ALLOW_HTTP": "true"}
        yield Bucket(f"s3://{BUCKET}", env, endpoint)
    for port in ports.values():
        for socket in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
            socket.unlink(missing_ok=True)


@contextlib.contextmanager
def azurite(folder):
    """An Azure Blob server with one `Bucket`."""
    port, account, key = free_port(), "dummy", base64.b64encode(b"dummy").decode()
    endpoint = f"http://127.0.0.1:{port}"
    command = [program("azurite-blob"), "--blobHost", "127.0.0.1", "--blobPort", port, "--inMemoryPersistence"]
    command += ["--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    with (
        Process(command, env={"AZURITE_ACCOUNTS": f"{account}:{key}"}, cwd=folder) as server,
        http_client(endpoint) as client,
    ):
        server.wait_until(lambda: listening(port))
        path = f"/{account}/{BUCKET}"
        headers = {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
        # Shared Key signs the method, eleven standard headers that are empty here, these headers and the resource.
        signed = ["PUT", *[""] * 11, *map(":".join, headers.items()), f"/{account}{path}", "restype:container"]
        signature = base64.b64encode(hmac.digest(base64.b64decode(key), "\n".join(signed).encode(), "sha256"))
        headers["Authorization"] = f"SharedKey {account}:{signature.decode()}"
        client.put(path, params={"restype": "container"}, headers=headers).raise_for_status()
        env = {
            "AZURE_STORAGE_ACCOUNT_NAME": account,
            "AZURE_STORAGE_ACCOUNT_KEY": key,
            "AZURE_STORAGE_ENDPOINT": f"{endpoint}/{account}",
            "AZURE_ALLOW_HTTP": "true",
        }
        yield Bucket(f"az://{BUCKET}", env, endpoint)


class Cluster:
    """A Kubernetes API with RBAC and Pod Security, but no kubelet or controller: no pod runs or is made by itself."""

    def __init__(self, folder, url, admin_token):
        self._folder, self.url = folder, url
        self.certificate = folder / "apiserver.crt"
        self.admin_kubeconfig = self._write_kubeconfig(admin_token, "default")

    def kubectl(self, *args, kubeconfig=None, **options):
        """Run kubectl as the administrator, or as `kubeconfig`. `options` are those of `processes.run`."""
        flags = ["--kubeconfig", kubeconfig or self.admin_kubeconfig, "--cache-dir", self._folder / "cache"]
        return run([program("kubectl"), *flags, *args], **options)

    def create(self, resource):
        self.kubectl("create", "--validate=false", "-f", "-", input=json.dumps(resource))

    def new_namespace(self, pod_security="privileged"):
        name = f"test-{secrets.token_hex(4)}"
        labels = {f"pod-security.kubernetes.io/{mode}": pod_security for mode in ("enforce", "warn")}
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        self.kubectl("create", "serviceaccount", "default", "--namespace", name)
        return name

    def add_pod(self, namespace, name, ip, labels, *, ready=True, port=8500):
        """Record a pod as running at `ip`, which can be any 127.0.0.x: a real worker listens on all of them."""
        container = {"name": "serving", "image": "serving", "ports": [{"name": "grpc", "containerPort": port}]}
        metadata = {"name": name, "namespace": namespace, "labels": labels}
        self.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container]}})
        conditions = [{"type": "Ready", "status": str(ready)}]
        status = {"phase": "Running", "podIP": ip, "podIPs": [{"ip": ip}], "conditions": conditions}
        patch = json.dumps({"status": status})
        self.kubectl("patch", "pod", name, "--namespace", namespace, "--subresource=status", "--patch", patch)

    def token_of(self, namespace, service_account):
        return self.kubectl("create", "token", service_account, "--namespace", namespace).stdout.strip()

    def kubeconfig_of(self, namespace, service_account):
        """A file for the KUBECONFIG variable that acts as this service account."""
        return self._write_kubeconfig(self.token_of(namespace, service_account), namespace)

    def _write_kubeconfig(self, token, namespace):
        cluster = {"server": self.url, "certificate-authority": str(self.certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}],
            "current-context": "test",
        }
        path = self._folder / f"kubeconfig-{secrets.token_hex(4)}"
        path.write_text(json.dumps(config))
        return path


@contextlib.contextmanager
def kubernetes(folder):
    """A `Cluster`: kube-apiserver over etcd."""
    client_port, port, token = free_port(), free_port(), secrets.token_hex(16)
    clients, peers = f"http://127.0.0.1:{client_port}", f"http://127.0.0.1:{free_port()}"
    etcd = [program("etcd"), "--data-dir=etcd", "--unsafe-no-fsync", f"--initial-cluster=default={peers}"]
    etcd += [f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"]
    etcd += [f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"]
    url = f"https://127.0.0.1:{port}"
    api = [program("kube-apiserver"), f"--etcd-servers={clients}", f"--secure-port={port}", "--cert-dir=."]
    api += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"]
    api += ["--token-auth-file=tokens.csv", "--authorization-mode=RBAC", f"--service-account-issuer={url}"]
    api += ["--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key"]
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    run([program("openssl"), "genrsa", "-out", folder / "accounts.key", "2048"])

    with Process(etcd, cwd=folder) as database:
        database.wait_until(lambda: listening(client_port))
        with (
            Process(api, cwd=folder) as server,
            http_client(url, verify=False, headers={"Authorization": f"Bearer {token}"}) as client,
        ):
            server.wait_until(lambda: answers(client, "/readyz"))
            yield Cluster(folder, url, token)


def check_metrics(page):
    """Assert that promtool finds no fault in the text of a metrics page."""
    run([program("promtool"), "check", "metrics"], input=page)
