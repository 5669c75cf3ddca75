import pytest

from profsync.errors import UsageError
from profsync.workers.podspec import ServerContainer, disk_limit, find_server, probe_seconds

PROXY = {"name": "proxy", "image": "envoy", "args": ["--port=15000"], "ports": [{"containerPort": 15000}]}


def port(number, name=None):
    return {"containerPort": number, "name": name}


@pytest.mark.parametrize(
    ("container", "ports"),
    [
        ({"image": "tensorflow/serving:2.19.0-gpu"}, (8500, None)),
        ({"image": "example.com:5000/ml/tf-serving@sha256:00", "ports": [port(9000, "grpc")]}, (9000, None)),
        ({"image": "tensorflow/serving", "ports": [port(9000, "grpc-admin"), port(8500)]}, (8500, None)),
        ({"args": ["--model_base_path=/m", "--port=1", "--port=9000", "--rest_api_port=9001"]}, (9000, 9001)),
        ({"command": ["sh", "-c", 'exec tensorflow_model_server --port="9000"; exit']}, (9000, None)),
        ({"args": ['echo " #"; tensorflow_model_server --port=9000 # --port=1\n# --rest_api_port=2']}, (9000, None)),
        ({"args": ["--model_config_file=c", "--port=$(P)"], "env": [{"name": "P", "value": "9000"}]}, (9000, None)),
        ({"args": ["--model_config_file=c", "--port=$(P)"], "env": [{"name": "P", "valueFrom": {}}]}, (None, None)),
        ({"args": ["--model_config_file=c", "--port=${P}"], "ports": [port(9000, "grpc")]}, (9000, None)),
        ({"image": "ranker", "ports": [port(8500, "grpc")]}, (8500, None)),
    ],
)
def test_the_server_is_found_beside_a_proxy(container, ports):
    spec = {"containers": [PROXY, {"name": "model", **container}]}

    assert find_server(spec, expected=False) == ServerContainer("model", *ports)


@pytest.mark.parametrize(
    ("container", "found"),
    [
        ({"image": "vllm/vllm-openai:v0.36.0", "args": ["--model", "m"]}, ("vllm", 8000)),
        ({"image": "llm", "command": ["sh", "-c", "vllm serve m --port 9000"]}, ("vllm", 9000)),
        (
            {"command": ["python", "-m", "vllm.entrypoints.openai.api_server"], "ports": [port(80, "http")]},
            ("vllm", 80),
        ),
        ({"image": "lmsysorg/sglang:v1", "command": ["python", "-m", "sglang.launch_server"]}, ("sglang", 30000)),
        ({"image": "lmsysorg/sglang:v1", "command": ["python", "-m", "sglang_router.launch_router"]}, None),
        ({"image": "vllm/vllm-openai", "command": ["ray", "start"]}, None),
        ({"image": "vllm/vllm-openai", "command": ["vllm", "serve", "m", "--headless"]}, None),
        ({"image": "example.com/vllm-router:1", "args": ["--backend", "http://vllm:8000"]}, None),
        ({"image": "chat", "args": ["--backend", "http://sglang:30000", "--engine", "vllm"]}, None),
    ],
)
def test_an_llm_server_is_told_from_what_else_its_image_runs(container, found):
    server = find_server({"containers": [PROXY, {"name": "model", **container}]}, expected=False)

    assert (server and (server.kind.name, server.port)) == found


def test_weak_signs_count_only_where_a_server_is_expected():
    consul = {"name": "consul", "image": "hashicorp/consul", "ports": [port(8500, "http")]}

    assert find_server({"containers": [PROXY, consul]}, expected=False) is None
    assert find_server({"containers": [PROXY, consul]}).name == "consul"
    assert find_server({"containers": [{"name": "only"}, {"name": "profsync"}]}) == ServerContainer("only", 8500, None)


def test_a_program_beside_tf_serving_is_not_taken_for_it_by_its_image():
    exporter = {"name": "exporter", "image": "example.com/tf-serving-exporter:1"}
    server = {"name": "model", "image": "example.com/tf-serving-ranker:no-proxy"}

    assert find_server({"containers": [exporter]}, expected=False) is None
    assert find_server({"containers": [exporter, server]}).name == "model"


@pytest.mark.parametrize(
    ("workload", "name", "image", "number", "is_server"),
    [
        ("birds", "birds", "example.com/tensorflow-serving/birds", 8500, True),
        ("birds", "tf-serving-birds", "example.com/team/birds:3", 8500, True),
        ("tfserving-birds", "model", "birds:3", 8501, True),
        ("birds", "birds", "example.com/models:tf-serving-birds", 8500, True),
        ("birds", "birds", "birds:3", 8500, False),
        ("tf-serving-birds", "app", "birds-app:3", 9696, False),
        ("tf-serving-birds", "gateway", "birds:3", 8500, False),
        ("tf-serving-gateway", "app", "birds:3", 8500, False),
        ("tf-serving-ui", "app", "birds:3", 8501, False),
        ("tf-serving-birds", "app", "team/streamlit-app", 8501, False),
        ("tf-serving-birds", "front", "envoyproxy/envoy", 8500, False),
    ],
)
def test_an_image_with_the_model_baked_in_is_known_by_a_name_and_a_port(workload, name, image, number, is_server):
    spec = {"containers": [{"name": name, "image": image, "ports": [port(number)]}]}

    assert bool(find_server(spec, expected=False, workload=workload)) == is_server


def test_a_meshs_proxy_is_no_candidate():
    assert find_server({"containers": [{"name": "istio-proxy"}, {"name": "model"}]}).name == "model"
    assert find_server({"containers": [{"name": "istio-proxy"}]}) is None


@pytest.mark.parametrize(
    ("containers", "sidecar", "init", "limit"),
    [([None], None, None, None), ([1, None, 2], None, None, 3), ([1], 2, 1, 3), ([1], 2, 5, 7), ([None], None, 5, 5)],
)
def test_a_pods_disk_limit_is_summed_as_the_kubelet_does(containers, sidecar, init, limit):
    def limited(amount, **more):
        return {"resources": {"limits": {"ephemeral-storage": amount}}, **more}

    starting = [limited(sidecar, restartPolicy="Always"), limited(init)]

    assert disk_limit({"containers": list(map(limited, containers)), "initContainers": starting}) == limit


@pytest.mark.parametrize(
    ("probe", "seconds"),
    [(None, None), ({"tcpSocket": {}}, None), ({"httpGet": {}}, 21), ({"exec": {}, "failureThreshold": 1}, 1)],
)
def test_a_liveness_probe_allows_a_freeze_until_its_last_try_times_out(probe, seconds):
    assert probe_seconds({"livenessProbe": probe}) == seconds


def test_a_choice_between_containers_is_the_users():
    spec = {"containers": [PROXY, *({"name": name, "image": "tensorflow/serving"} for name in "ab")]}

    with pytest.raises(UsageError, match="several") as several:
        find_server(spec)
    with pytest.raises(UsageError, match="no container c"):
        find_server(spec, "c")

    assert several.value.fix == "set --container to one of: a, b"
    assert find_server(spec, "b").name == "b"
