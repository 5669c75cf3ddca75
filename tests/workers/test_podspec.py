import pytest

from profsync.errors import UsageError
from profsync.workers.podspec import ServerContainer, find_server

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


def test_weak_signs_count_only_where_a_server_is_expected():
    consul = {"name": "consul", "image": "tf-serving-team/consul", "ports": [port(8500, "http")]}

    assert find_server({"containers": [PROXY, consul]}, expected=False) is None
    assert find_server({"containers": [PROXY, consul]}).name == "consul"
    assert find_server({"containers": [{"name": "only"}, {"name": "profsync"}]}) == ServerContainer("only", 8500, None)


def test_a_program_beside_tf_serving_is_not_taken_for_it_by_its_image():
    exporter = {"name": "exporter", "image": "example.com/tf-serving-exporter:1"}
    server = {"name": "model", "image": "example.com/tf-serving-ranker:no-proxy"}

    assert find_server({"containers": [exporter]}, expected=False) is None
    assert find_server({"containers": [exporter, server]}).name == "model"


def test_a_choice_between_containers_is_the_users():
    spec = {"containers": [PROXY, *({"name": name, "image": "tensorflow/serving"} for name in "ab")]}

    with pytest.raises(UsageError, match="several") as several:
        find_server(spec)
    with pytest.raises(UsageError, match="no container c"):
        find_server(spec, "c")

    assert several.value.fix == "set --container to one of: a, b"
    assert find_server(spec, "b").name == "b"
