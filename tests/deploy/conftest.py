import json
from pathlib import Path

import pytest

from tests.deploy import images
from tests.deploy.pods import SIDECAR_URL, Namespace, existing_deployment
from tests.support.processes import answers, http_client
from tests.support.workers import with_mounts


def pytest_collection_modifyitems(items):
    for item in items:
        if "image" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(1200))  # Whichever comes first also builds the images.


@pytest.fixture(scope="session")
def image():
    with images.built() as built:
        yield built


@pytest.fixture(scope="session")
def viewer_image():
    with images.built(EXTRAS="viewer") as built:
        yield built


@pytest.fixture
def namespace(cluster, tmp_path):
    """A new `Namespace` under Pod Security `restricted`."""
    return Namespace(cluster, tmp_path)


@pytest.fixture
def namespace_with_server(cluster, tmp_path):
    """One under `baseline`, with a Deployment that knows nothing of profsync."""
    namespace = Namespace(cluster, tmp_path, "baseline")
    namespace.kubectl("create", "-f", "-", input=json.dumps(existing_deployment()))
    return namespace


@pytest.fixture
def start_server(start_worker):
    """Starts a real worker in the place of a TF Serving container: on its port, as its user, with its spool."""

    def start(generation, user, mounts):
        (spool,) = [mount for mount in mounts if mount.target == "/tmp/tensorboard"]
        Path(spool.target).mkdir(exist_ok=True)
        uid, gid = user.split(":")
        # The one capability lets it read a Python under root's home, and gives no leave to write.
        become = ["setpriv", f"--reuid={uid}", f"--regid={gid}", "--clear-groups"]
        become += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        return start_worker(generation, port=8500, wrapper=with_mounts(become, {spool.source: spool.target}))

    return start


@pytest.fixture
def start_sidecar_container(start_process):
    """Runs a container's command line, and returns once the sidecar in it answers on its port."""

    def start(command):
        container = start_process(command)
        with http_client(SIDECAR_URL) as client:
            container.wait_until(lambda: answers(client, "/healthz"))
        return container

    return start
