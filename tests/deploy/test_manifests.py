"""The manifests, as a real Kubernetes API accepts and stores them."""

import copy
import json

import pytest

from tests.deploy.pods import MANIFESTS, PATCH, container_of, existing_deployment, pod_spec

OVERLAYS = sorted(f"overlays/{path.name}" for path in (MANIFESTS / "overlays").iterdir())


def pod_specs(namespace):
    workloads = namespace.kubectl("get", "deployments,jobs,cronjobs", "--output=json").json["items"]
    return [pod_spec(workload) for workload in workloads]


def admit(namespace, spec):
    """Ask for the pod itself: on a workload, Pod Security only warns."""
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": spec}
    return namespace.kubectl("create", "--dry-run=server", "--output=json", "-f", "-", input=json.dumps(pod)).json


@pytest.mark.parametrize("kustomization", [*OVERLAYS, "fleet/job", "fleet/cronjob"])
def test_every_pod_is_admitted_under_restricted_with_a_read_only_root(namespace, kustomization):
    namespace.apply(kustomization)

    specs = pod_specs(namespace)
    assert specs
    for spec in specs:
        admit(namespace, spec)
        for container in spec["containers"] + spec.get("initContainers", []):
            assert container["securityContext"]["readOnlyRootFilesystem"]


def test_these_namespaces_refuse_a_server_that_runs_as_root(namespace):
    with pytest.raises(AssertionError, match='violates PodSecurity "restricted'):
        admit(namespace, pod_spec(existing_deployment()))


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_sidecar_cannot_block_unready_demote_or_evict_its_pod(namespace, overlay):
    namespace.apply(overlay)
    spec = pod_spec(namespace.get("deployment/serving"))
    sidecar = container_of(spec, "profsync")
    volumes = {volume["name"]: volume for volume in spec["volumes"]}

    assert sidecar in spec["initContainers"] and sidecar["restartPolicy"] == "Always"
    assert not [key for key in sidecar if key.endswith("Probe")]
    assert volumes["profsync-token"]["secret"]["optional"]
    assert all(reference["optional"] for source in sidecar["envFrom"] for reference in source.values())
    assert admit(namespace, spec)["status"]["qosClass"] == "Guaranteed"
    assert volumes["profsync-spool"]["emptyDir"] == volumes["profsync-scratch"]["emptyDir"] == {}
    assert {"--remove-shipped", "--spool-cap"} <= {arg.partition("=")[0] for arg in sidecar["args"]}
    (grace,) = [arg for arg in sidecar["lifecycle"]["preStop"]["exec"]["command"] if arg.startswith("--grace=")]
    assert int(grace.removeprefix("--grace=").removesuffix("s")) < spec["terminationGracePeriodSeconds"]
    names = namespace.kubectl("get", "services,networkpolicies", "--output=name").stdout.split()
    assert not [name for name in names if name.startswith(("service/profsync", "networkpolicy"))]


def test_the_patch_changes_nothing_of_an_existing_server_but_one_mount(namespace_with_server):
    namespace = namespace_with_server
    before = namespace.get("deployment/serving")["spec"]

    namespace.kubectl("patch", "deployment", "serving", "--patch-file", PATCH)

    after = namespace.get("deployment/serving")["spec"]
    assert admit(namespace, after["template"]["spec"])["status"]["qosClass"] == "Guaranteed"
    undone = copy.deepcopy(after)
    spec = undone["template"]["spec"]
    spec["initContainers"].remove(container_of(spec, "profsync"))
    spec["volumes"] = [volume for volume in spec["volumes"] if not volume["name"].startswith("profsync-")]
    container_of(spec, "serving")["volumeMounts"].remove({"name": "profsync-spool", "mountPath": "/tmp/tensorboard"})
    assert undone == before


def test_applying_again_keeps_the_token_that_was_set(namespace):
    namespace.apply("overlays/volume")
    namespace.patch("secret/profsync-token", {"stringData": {"token": "sesame"}})

    namespace.apply("overlays/volume")

    assert namespace.data("secret", {"name": "profsync-token"}) == {"token": "sesame"}


def test_the_role_allows_listing_its_namespaces_pods_and_nothing_else(namespace, cluster):
    namespace.apply("fleet/role")

    def allowed(account, where):
        kubeconfig = cluster.kubeconfig_of(namespace.name, account)
        table = cluster.kubectl("auth", "can-i", "--list", "--namespace", where, kubeconfig=kubeconfig).stdout
        return {tuple(row.split()) for row in table.splitlines()}

    for_anyone = allowed("default", namespace.name)
    assert allowed("profsync-capture", namespace.name) - for_anyone == {("pods", "[]", "[]", "[list]")}
    assert allowed("profsync-capture", "default") == for_anyone
