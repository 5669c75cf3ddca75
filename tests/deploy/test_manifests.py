"""The manifests, as a real Kubernetes API accepts and stores them."""

import base64
import copy
import json

import pytest

from tests.support.cluster import MANIFESTS, PATCH, server_deployment

OVERLAYS = sorted(f"overlays/{path.name}" for path in (MANIFESTS / "overlays").iterdir())


@pytest.fixture
def namespace(cluster):
    return cluster.new_namespace("restricted", runs_pods=False)


def pod_spec(workload):
    spec = workload["spec"]
    return spec.get("jobTemplate", workload)["spec"]["template"]["spec"]


def container_of(spec, name):
    (found,) = [each for each in spec["containers"] + spec.get("initContainers", []) if each["name"] == name]
    return found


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
        admit(namespace, pod_spec(server_deployment()))


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_sidecar_cannot_block_unready_demote_or_evict_its_pod(namespace, overlay):
    namespace.apply(overlay)
    spec = pod_spec(namespace.get("deployment/serving"))
    sidecar = container_of(spec, "profsync")
    volumes = {volume["name"]: volume for volume in spec["volumes"]}

    assert sidecar in spec["initContainers"] and sidecar["restartPolicy"] == "Always"
    assert not [key for key in sidecar if key.endswith("Probe")]
    assert all(volume["secret"]["optional"] for volume in volumes.values() if "secret" in volume)
    assert all(reference["optional"] for source in sidecar["envFrom"] for reference in source.values())
    assert admit(namespace, spec)["status"]["qosClass"] == "Guaranteed"
    assert volumes["profsync-spool"]["emptyDir"] == volumes["profsync-scratch"]["emptyDir"] == {}
    assert {"--remove-shipped", "--spool-cap"} <= {arg.partition("=")[0] for arg in sidecar["args"]}
    (grace,) = [arg for arg in sidecar["lifecycle"]["preStop"]["exec"]["command"] if arg.startswith("--grace=")]
    assert int(grace.removeprefix("--grace=").removesuffix("s")) < spec["terminationGracePeriodSeconds"]
    names = namespace.kubectl("get", "services,networkpolicies", "--output=name").stdout.split()
    assert not [name for name in names if name.startswith(("service/profsync", "networkpolicy"))]


def test_the_patch_changes_nothing_of_an_existing_server_but_one_mount(cluster):
    namespace = cluster.new_namespace(runs_pods=False)
    namespace.create(server_deployment())
    before = namespace.get("deployment/serving")["spec"]

    namespace.kubectl("patch", "deployment", "serving", "--patch-file", PATCH)

    after = namespace.get("deployment/serving")["spec"]
    sidecar = container_of(admit(namespace, after["template"]["spec"])["spec"], "profsync")
    assert sidecar["resources"]["requests"]["cpu"] == "10m"
    undone = copy.deepcopy(after)
    spec, metadata = undone["template"]["spec"], undone["template"]["metadata"]
    evictable = metadata.pop("annotations")["cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"]
    assert evictable.split(",") == [volume["name"] for volume in spec["volumes"] if "emptyDir" in volume]
    del metadata["labels"]["profsync/sidecar"]
    spec["initContainers"].remove(container_of(spec, "profsync"))
    spec["volumes"] = [volume for volume in spec["volumes"] if not volume["name"].startswith("profsync-")]
    container_of(spec, "serving")["volumeMounts"].remove({"name": "profsync-spool", "mountPath": "/tmp/tensorboard"})
    assert undone == before


def test_whatever_reads_the_bucket_has_the_file_of_its_credentials(namespace):
    namespace.apply("overlays/bucket")

    readers = [
        (spec, container)
        for spec in pod_specs(namespace)
        for container in spec["containers"] + spec.get("initContainers", [])
        if {"secretRef": {"name": "profsync-bucket", "optional": True}} in container.get("envFrom", [])
    ]
    assert len(readers) == 3
    for spec, container in readers:
        (mount,) = [each for each in container["volumeMounts"] if each["mountPath"] == "/etc/profsync-bucket"]
        (secret,) = [each["secret"] for each in spec["volumes"] if each["name"] == mount["name"]]
        assert (secret["secretName"], secret["optional"]) == ("profsync-bucket", True)


def test_applying_again_keeps_the_token_that_was_set(namespace):
    namespace.apply("overlays/volume")
    namespace.patch("secret/profsync-token", {"stringData": {"token": "sesame"}})

    namespace.apply("overlays/volume")

    assert namespace.get("secret/profsync-token")["data"] == {"token": base64.b64encode(b"sesame").decode()}


def test_the_role_allows_listing_its_namespaces_pods_and_nothing_else(namespace, cluster):
    namespace.apply("fleet/role")

    def allowed(account, where):
        kubeconfig = namespace.kubeconfig_of(account)
        table = cluster.kubectl("auth", "can-i", "--list", "--namespace", where, kubeconfig=kubeconfig).stdout
        return {tuple(row.split()) for row in table.splitlines()}

    for_anyone = allowed("default", namespace.name)
    assert allowed("profsync-capture", namespace.name) - for_anyone == {("pods", "[]", "[]", "[list]")}
    assert allowed("profsync-capture", "default") == for_anyone
