"""Real object stores and promtool, on loopback with dummy credentials."""

import base64
import contextlib
import email.utils
import hmac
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
def seaweedfs(folder, ip="127.0.0.1"):
    """An S3 server with one `Bucket`."""
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    endpoint = f"http://{ip}:{ports['s3.port']}"
    keys = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummysecret"}
    command = [program("weed"), "server", f"-dir={folder}", f"-ip={ip}", f"-ip.bind={ip}", "-filer", "-s3"]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=1024", "-volume.max=30"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with (
        Process(command, env=keys, cwd=folder) as server,
        http_client(f"http://{ip}:{ports['filer.port']}") as filer,
        http_client(f"http://{ip}:{ports['master.port']}") as master,
    ):
        server.wait_until(lambda: listening(ports["s3.port"], ip) and answers(filer, "/"))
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


def check_metrics(page):
    """Assert that promtool finds no fault in the text of a metrics page."""
    run([program("promtool"), "check", "metrics"], input=page)
