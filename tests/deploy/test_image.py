"""The image by itself, with no setting of a manifest's."""

import shutil

import pytest

from tests.support import images
from tests.support.environments import ROOT

pytestmark = pytest.mark.usefixtures("cluster_images")


def run_job(namespace, container, volumes=()):
    container = {"name": "profsync", "image": images.SIDECAR, **container}
    template = {"spec": {"restartPolicy": "Never", "containers": [container], "volumes": volumes}}
    spec = {"backoffLimit": 0, "template": template}
    namespace.create({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "trial"}, "spec": spec})
    return namespace.wait_for_job("trial")


def test_the_image_has_the_cloud_and_k8s_extras_but_no_tensorflow(cluster):
    script = "import importlib.metadata as m, lightkube, obstore; print(*(d.name.lower() for d in m.distributions()))"

    packages = run_job(cluster.new_namespace(), {"command": ["python", "-c", script]}).split()

    assert {"profsync", "obstore", "lightkube"} <= set(packages)
    assert not [name for name in packages if name.startswith("tensor") or name == "pip"]


def test_the_image_ships_a_run_as_a_user_other_than_root(cluster, open_folder):
    original = open_folder / "spool/plugins/profile/run/pod-a.trace.json.gz"
    original.parent.mkdir(parents=True)
    shutil.copy(ROOT / "tests/fixtures/tf-2.2.trace.json.gz", original)
    namespace = cluster.new_namespace()
    namespace.claim_volume("data", open_folder)
    container = {
        "args": ["sync", "/data/spool", "/data/logs"],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    }

    run_job(namespace, container, [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}])

    (shipped,) = open_folder.glob("logs/**/*.trace.json.gz")
    (derived,) = open_folder.glob("logs/**/*.xplane.pb")
    assert shipped.read_bytes() == original.read_bytes()
    assert shipped.stat().st_uid == derived.stat().st_uid == 65532
