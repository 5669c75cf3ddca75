import copy
import difflib
import json

import pytest
import yaml

from profsync.cli.main import run
from profsync.manifests.yaml_text import load
from tests.support.cluster import MANIFESTS, PATCH, server_deployment

IMAGE = "example.com/profsync:0.1.0"
EVICTABLE = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"

HAND_WRITTEN = """\
# The ranker. Ask the ranking team before a change.
apiVersion: apps/v1
kind: StatefulSet
metadata:
    name: ranker-{number}
spec:
    template:
        metadata:
            labels:
                version: "1e3"   # Quoted on purpose.
        spec:
            containers:
                -   name: proxy
                    image: envoy
                -   name: model
                    image: tensorflow/serving:2.19.0
                    command:
                        - sh
                        - -c
                        - |
                            tensorflow_model_server --port=90{number:02} --rest_api_port=8080

            volumes:
                -   name: keys
                    secret: {{secretName: keys, defaultMode: 0440}}
---
apiVersion: v1
kind: ConfigMap
metadata: {{name: ranker-{number}}}
data: {{é: =, when: 2001-01-01, half: "😀"}}
"""


@pytest.fixture
def inject(tmp_path, capfd):
    """Runs the command in this process, and gives its stdout. `inject.said` is its stderr."""

    def call(manifests, *flags, status=0):
        text = manifests if isinstance(manifests, str | bytes) else yaml.safe_dump(manifests)
        (tmp_path / "in.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        found = run(["inject", str(tmp_path / "in.yaml"), "--image", IMAGE, *flags])
        printed, call.said = capfd.readouterr()
        assert found == status, call.said
        assert status == 0 or not printed
        return printed

    return call


def workload(server=None, spec=None, **settings):
    """A Burstable server. `spool_cap="1GiB"` is the annotation profsync/spool-cap."""
    found = server_deployment()
    found["metadata"]["annotations"] = {f"profsync/{key.replace('_', '-')}": value for key, value in settings.items()}
    spec_of(found).update(spec or {})
    spec_of(found)["containers"][0].update({"resources": {"requests": {"cpu": "1"}}, **(server or {})})
    return found


def without_aliases(manifest):
    return yaml.safe_dump(json.loads(json.dumps(manifest)))


def spec_of(manifest):
    return (yaml.safe_load(manifest) if isinstance(manifest, str) else manifest)["spec"]["template"]["spec"]


def sidecar_of(manifest):
    return spec_of(manifest)["initContainers"][0]


@pytest.mark.slow
def test_forty_workloads_only_gain_lines_twice_is_once_and_removal_gives_every_byte_back(inject):
    before = "\ufeff" + "---\n".join(HAND_WRITTEN.format(number=number) for number in range(40))

    after = inject(before)

    assert len(inject.said.splitlines()) == 40
    changes = difflib.SequenceMatcher(None, before.splitlines(), after.splitlines()).get_opcodes()
    assert {change[0] for change in changes} == {"equal", "insert"}
    for number, found in enumerate(load(after[1:])[::2]):
        proxy, model = spec_of(found)["containers"]
        assert "volumeMounts" not in proxy and model["volumeMounts"][0]["mountPath"] == "/tmp/tensorboard"
        page = "--metrics-url=http://localhost:8080/monitoring/prometheus/metrics"
        assert {f"--host=localhost:90{number:02}", page} <= set(sidecar_of(found)["args"])
    assert inject(after) == after
    assert inject(after, "--remove") == before


def test_what_is_added_is_the_patch(inject):
    patch = yaml.safe_load(PATCH.read_text())

    after = yaml.safe_load(inject(workload()))

    assert sidecar_of(after) == sidecar_of(patch)
    assert spec_of(after)["volumes"][1:] == spec_of(patch)["volumes"]
    assert spec_of(after)["containers"][0]["volumeMounts"][1:] == spec_of(patch)["containers"][0]["volumeMounts"]
    for key, added in patch["spec"]["template"]["metadata"].items():
        assert added.items() <= after["spec"]["template"]["metadata"][key].items()


def test_a_json_list_stays_json_and_what_is_no_server_is_left_alone(inject):
    other = workload({"image": "redis", "ports": []})
    named_alike = workload({"name": "profsync", "image": IMAGE})
    items = [workload(), other, named_alike, workload(inject="false"), {**workload(), "kind": "ReplicaSet"}]
    before = json.dumps({"kind": "List", "items": items}, indent=4)

    after = inject(before)

    assert sidecar_of(json.loads(after)["items"][0])["name"] == "profsync"
    assert json.loads(after)["items"][1:] == items[1:]
    assert 'annotate it profsync/inject: "true"' in inject.said
    assert inject(after, "--remove") == before
    other["metadata"]["annotations"] = {"profsync/inject": "true"}
    assert sidecar_of(inject(other))["name"] == "profsync"


def test_workloads_that_share_a_template_through_an_alias_get_their_own_settings(inject):
    first, second = workload(inject="false"), workload(port="9000")
    second["spec"] = first["spec"]
    for items in ([first, second], [second, first]):
        text = yaml.safe_dump({"kind": "List", "items": items})
        assert "*id0" in text

        after = yaml.safe_load(inject(text))["items"]

        assert after[items.index(first)] == first
        assert "--host=localhost:9000" in sidecar_of(after[items.index(second)])["args"]


def test_the_templates_settings_beat_the_workloads_which_beat_the_commands(inject):
    before = workload(spool_cap="2GiB", trigger="p99>1s", remove_shipped="false", image="mine:2", pod="$(HOME)")
    before["spec"]["template"]["metadata"]["annotations"] = {"profsync/trigger": "p50>1s", "profsync/memory": "1Gi"}

    sidecar = sidecar_of(inject(before, "--logdir=s3://b/l", "--set=spool-cap=3GiB", "--set=chrome-trace=true"))

    wanted = {"--spool-cap=2GiB", "--trigger=p50>1s", "--logdir=s3://b/l", "--chrome-trace", "--pod=$$(HOME)"}
    assert wanted <= set(sidecar["args"]) and "--remove-shipped" not in sidecar["args"]
    assert (sidecar["image"], sidecar["resources"]["limits"]["memory"]) == ("mine:2", "1Gi")


def test_the_sidecar_is_fitted_to_its_pod(inject):
    pod = {"terminationGracePeriodSeconds": 10, "securityContext": {"runAsUser": 1000}}
    before = workload(spec=pod, spool="/spool", listen="[::]:9510", logdir_claim="logs")
    before["spec"]["template"]["metadata"]["annotations"] = {EVICTABLE: "cache"}

    after = yaml.safe_load(inject(before, "--logdir=s3://b/l"))

    sidecar = sidecar_of(after)
    assert sidecar["lifecycle"]["preStop"]["exec"]["command"][-1] == "--grace=8s"
    assert (sidecar["securityContext"]["runAsUser"], sidecar["ports"][0]["containerPort"]) == (1000, 9510)
    for container in (sidecar, spec_of(after)["containers"][0]):
        assert {"name": "profsync-spool", "mountPath": "/spool"} in container["volumeMounts"]
    assert {"name": "profsync-logs", "mountPath": "/logs"} in sidecar["volumeMounts"]
    assert "--logdir=/logs" in sidecar["args"]
    assert "its logdir is the claim logs, and not s3://b/l" in inject.said
    assert after["spec"]["template"]["metadata"]["annotations"][EVICTABLE] == "cache,profsync-spool,profsync-scratch"
    assert yaml.safe_load(inject(after, "--remove")) == before


def test_the_servers_memory_limit_bounds_a_window_unless_a_setting_does(inject):
    limited = {"resources": {"limits": {"memory": "1000Mi"}}}
    assert "--max-growth=400MiB" in sidecar_of(inject(workload(limited)))["args"]
    assert "--max-growth=1GiB" in sidecar_of(inject(workload(limited, max_growth="1GiB")))["args"]
    assert "--max-growth" not in inject(workload(limited), "--share-processes")


def test_the_sidecar_is_told_the_limits_of_the_servers_own_container(inject):
    sources = [variable.get("valueFrom", {}) for variable in sidecar_of(inject(workload({"name": "model"})))["env"]]

    references = [source["resourceFieldRef"] for source in sources if "resourceFieldRef" in source]
    assert [reference["containerName"] for reference in references] == ["model", "model"]


@pytest.mark.parametrize(
    ("disk", "settings", "cap", "warns"),
    [
        ("200Mi", {}, "50MiB", True),
        ("2Gi", {}, "512MiB", False),
        ("100Gi", {}, "1GiB", False),
        ("2Gi", {"spool_cap": "100MiB"}, "100MiB", False),
        ("2Gi", {"spool_cap": "2GiB"}, "512MiB", True),
    ],
)
def test_the_spools_cap_fits_the_pods_disk(inject, disk, settings, cap, warns):
    after = inject(workload({"resources": {"limits": {"ephemeral-storage": disk}}}, **settings))

    assert [flag for flag in sidecar_of(after)["args"] if "spool-cap" in flag] == [f"--spool-cap={cap}"]
    assert ("ephemeral-storage" in inject.said) == warns


@pytest.mark.parametrize(
    ("own", "shared"),
    [
        ({}, True),
        ({"shareProcessNamespace": True}, True),
        ({"shareProcessNamespace": False}, False),
        ({"hostPID": True}, None),
    ],
)
def test_sharing_processes_is_undone_and_never_touches_the_users_own_setting(inject, own, shared):
    before = without_aliases(workload(spec=own))

    after = inject(before, "--share-processes")

    assert spec_of(after).get("shareProcessNamespace") is shared
    assert ("warning" in inject.said) == (shared is False)
    assert inject(after, "--share-processes") == after
    assert inject(after) == inject(before)
    assert inject(after, "--remove") == before


@pytest.mark.parametrize(("given", "ids"), [("false", (None, None)), ("1234", (1234, 65532))])
def test_the_sidecars_uid_can_be_given_or_left_to_the_cluster(inject, given, ids):
    context = sidecar_of(inject(workload(run_as_user=given)))["securityContext"]

    assert (context.get("runAsUser"), context.get("runAsGroup"), context["runAsNonRoot"]) == (*ids, True)


def owned():
    owner = {"kind": "InferenceService", "name": "ranker", "controller": True}
    return workload() | {"metadata": {"name": "serving", "ownerReferences": [owner]}}


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (owned(), "InferenceService/ranker"),
        (workload() | {"apiVersion": "argoproj.io/v1alpha1", "kind": "Rollout"}, "Argo"),
        (workload({"image": "tensorflow/serving:1.12.0"}), "1.12"),
        (workload({"image": "docker.io/tensorflow/serving:2.1.0-gpu"}), "2.1"),
    ],
)
def test_a_server_that_a_sidecar_may_not_help_is_named_and_gets_one_only_on_request(inject, manifest, words):
    before = without_aliases(manifest)

    assert inject(before) == before
    assert words in inject.said.partition("warning: ")[2]
    inject(before, "--strict", status=1)

    after = inject(before, "--set=inject=true", "--strict")
    assert sidecar_of(inject(after, "--image=newer:2"))["image"] == "newer:2"
    assert inject(after, "--remove") == before


def test_a_deployment_of_an_old_api_gets_the_sidecar_and_is_told_the_new_one(inject):
    assert sidecar_of(inject(workload() | {"apiVersion": "extensions/v1beta1"}))["name"] == "profsync"
    assert "apps/v1" in inject.said.partition("warning: ")[2]


def test_a_server_in_another_kind_of_resource_is_named(inject):
    knative = workload() | {"apiVersion": "serving.knative.dev/v1", "kind": "Service"}
    its_pod = owned() | {"apiVersion": "v1", "kind": "Pod", "spec": spec_of(workload())}
    odd = {"kind": "Odd", "spec": {"containers": 3}}
    before = yaml.safe_dump_all([knative, its_pod, odd, workload(inject="false")])

    assert inject(before) == before
    assert [line.split(": ")[1] for line in inject.said.splitlines() if "warning" in line] == ["service/serving"]


ENDS = """\
apiVersion: apps/v1
kind: Deployment
spec:
  template:
    spec:
      containers:
      - name: model
        image: tensorflow/serving
        args:
        - """


@pytest.mark.parametrize(
    "before",
    [
        ENDS + "--port=9000",
        (ENDS + "--port=9000 # last").replace("\n", "\r\n"),
        ENDS + "|\n          tensorflow_model_server\n          --port=9000",
        ENDS + ">-\n          --port=9000",
        "\n".join([json.dumps(workload({"args": ["--port=9000"]}))] * 3),
        json.dumps(workload({"args": ["--port=9000"]}), indent="\t") * 2 + "\n",
    ],
    ids=["no final newline", "crlf", "block scalar", "folded", "json lines", "json objects"],
)
def test_a_file_as_kubectl_takes_it_is_injected_and_given_back(inject, before):
    after = inject(before)

    for old, new in zip(load(before), load(after), strict=True):
        assert "--host=localhost:9000" in sidecar_of(new)["args"]
        assert spec_of(new)["containers"][0]["args"] == spec_of(old)["containers"][0]["args"]
    assert inject(after) == after
    assert inject(after, "--remove") == before


@pytest.mark.parametrize("settings", [{}, {"logdir_claim": "theirs"}])
def test_a_users_volume_with_the_logdirs_name_stays(inject, settings):
    volume = {"name": "profsync-logs", "persistentVolumeClaim": {"claimName": "theirs"}}
    mount = {"name": "profsync-logs", "mountPath": "/out"}
    before = workload({"volumeMounts": [mount]}, {"volumes": [volume]}, **settings)

    after = inject(before)

    assert (spec_of(after)["volumes"].count(volume), spec_of(after)["containers"][0]["volumeMounts"][0]) == (1, mount)
    assert inject(after) == after
    assert yaml.safe_load(inject(after, "--remove")) == before


@pytest.mark.parametrize(
    ("resources", "cpu"),
    [
        ({"limits": {"cpu": 1, "memory": "1Gi"}}, "250m"),
        ({"limits": {"cpu": 1, "memory": "1Gi"}, "requests": {"cpu": "1000m", "memory": "1024Mi"}}, "250m"),
        ({"limits": {"cpu": 1, "memory": "1Gi"}, "requests": {"cpu": 0.5}}, "10m"),
        ({"limits": {"memory": "1Gi"}}, "10m"),
        (None, "10m"),
    ],
)
def test_only_in_a_guaranteed_pod_does_it_request_its_limits(inject, resources, cpu):
    assert sidecar_of(inject(workload({"resources": resources})))["resources"]["requests"]["cpu"] == cpu


def test_injecting_again_updates_the_sidecar_and_keeps_what_the_user_gave_it(inject):
    first = yaml.safe_load(inject(workload({"image": "ranker", "ports": []}), "--set=container=serving"))
    sidecar_of(first)["env"].append({"name": "HTTPS_PROXY", "value": "http://proxy"})
    sidecar_of(first)["volumeMounts"].append({"name": "models", "mountPath": "/logs"})
    wanted = copy.deepcopy(first)
    sidecar_of(wanted)["image"] = "newer:2"

    assert yaml.safe_load(inject(first, "--image=newer:2")) == wanted

    first["metadata"]["annotations"] = {"profsync/inject": "false"}
    assert "profsync-" not in inject(first)


def autoscaler(*metrics):
    spec = {"scaleTargetRef": {"kind": "Deployment", "name": "serving"}, "metrics": list(metrics)}
    return {"kind": "HorizontalPodAutoscaler", "metadata": {"name": "serving"}, "spec": spec}


def test_an_autoscaler_that_the_sidecar_would_skew_is_named(inject):
    guaranteed = workload({"resources": {"limits": {"cpu": 1, "memory": "2Gi"}}})
    cpu = {"name": "cpu", "target": {"type": "Utilization"}}
    of_pod, of_container = {"type": "Resource", "resource": cpu}, {"type": "ContainerResource"}

    for items, warns in [
        ([guaranteed, autoscaler(of_pod)], True),
        ([guaranteed, autoscaler()], True),
        ([guaranteed, autoscaler(of_container)], False),
        ([workload(), autoscaler(of_pod)], False),
        ([workload(), autoscaler({"type": "Resource", "resource": {"name": "cpu"}})], False),  # As v2beta1 has it.
    ]:
        inject({"kind": "List", "items": items})
        assert ("reads about 80%" in inject.said) == ("warning" in inject.said) == warns


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (workload({"args": ["--grpc_max_threads=8"]}), "one of its 8 gRPC threads"),
        (workload(spec={"hostNetwork": True}), "the node's port 8510"),
        (workload(trigger="p99>1s"), "--monitoring_config_file"),
        (workload(logdir="/data"), "/data is on no volume"),
        ({"kind": "Service"}, "has no Deployment"),
    ],
)
def test_what_would_go_wrong_later_gets_a_warning(inject, manifest, words):
    inject(manifest)

    assert words in inject.said.partition("warning: ")[2]


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        ("", "no Kubernetes manifest"),
        ("a: 1\nb: {{ .Values.b }}\n", "not YAML or JSON at line 2"),
        ("a: \0", "not YAML or JSON"),
        ("kind: x".encode("utf-16"), "not UTF-8"),
        (yaml.safe_dump(workload()).replace("\n", "\r"), "cannot be edited safely"),
        ("[" * 200, "nested"),
        ("&a {kind: List, items: [*a]}", "refers to itself"),
        ("{apiVersion: apps/v1, kind: Deployment, spec: {replicas: 1}}", "lacks 'template'"),
        (workload(spec={"volumes": "none"}), "deployment/serving is not a valid workload"),
        (workload(spool_cap="big"), "deployment/serving: the sidecar would refuse a setting: --spool-cap"),
        (workload(spoolcap="1GiB"), "No such option"),
        (workload(trigger="p99"), "not a rule"),
        (workload(logdir="ftp://x/y"), "ftp:// is not"),
        (workload(log_format="xml"), "text or json"),
        (workload(check="true"), "not a setting"),
        (workload(port=9000), "in quotes"),
        (workload(port="grpc"), "profsync/port"),
        (workload(cpu="lots"), "profsync/cpu"),
        (workload(run_as_user="0"), "profsync/run-as-user"),
        (workload(share_processes="yes"), "profsync/share-processes"),
        (json.dumps(workload()) + '{"kind": ', "not YAML or JSON"),
        (workload(inject="maybe"), "profsync/inject"),
        (workload(image="two words"), "not the name of an image"),
        (workload(container="other"), "set profsync/container to one of: serving"),
        (workload(notify_url="http://127.0.0.1/secret"), "Secret profsync-notify"),
        (workload(spool="/models/"), "has a volume at /models/ already"),
        (workload(spool="spool"), "absolute path"),
        (workload(spec={"volumes": [{"name": "profsync-spool"}]}), "has a volume named profsync-spool"),
        (workload(spec={"volumes": [{"name": "profsync-logs"}]}, logdir_claim="c"), "is not the claim c"),
        (workload({"ports": [{"containerPort": 8510}]}), 'profsync/listen: "[::]:8511"'),
        (workload({"args": ["--rest_api_port=8510"]}), "has the sidecar's port, 8510"),
        (workload({"args": ["--port=$(PORT)"], "ports": []}), "give the number as profsync/port"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_input_prints_no_manifest_and_names_the_cause(inject, manifest, words):
    inject(manifest, status=2)

    assert words in inject.said


def test_this_machines_settings_do_not_count(inject, monkeypatch):
    monkeypatch.setenv("PROFSYNC_TRIGGER", "nonsense")
    monkeypatch.setenv("PROFSYNC_LOGDIR", "mine")

    assert "mine" not in inject((MANIFESTS / "base/serving.yaml").read_text(), "--set=cooldown=7s")
