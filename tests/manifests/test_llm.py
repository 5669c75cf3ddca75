"""`inject` beside vLLM and SGLang."""

import json

import pytest

from tests.manifests.test_inject import inject, sidecar_of, spec_of, without_aliases, workload  # noqa: F401

CHEAP = {"profiler": "torch", "torch_profiler_with_stack": False}


def vllm(folder=None, **more):
    flags = ["--profiler-config", json.dumps(CHEAP | {"torch_profiler_dir": folder})] if folder else []
    return {"image": "vllm/vllm-openai:v0.36.0", "args": ["--model", "m", *flags], "ports": [], **more}


def sglang(key, **more):
    flags = ["--enable-metrics", "--admin-api-key", key]
    return {"image": "lmsysorg/sglang:v1.0.1", "command": ["sglang", "serve"], "args": flags, "ports": [], **more}


@pytest.fixture
def injected(inject):  # noqa: F811
    def run(server, **settings):
        before = without_aliases(workload(server, **settings))
        after = inject(before)
        warnings = "\n".join(line for line in inject.said.splitlines() if "the sidecar is beside" not in line)
        assert spec_of(after)["containers"][0]["args"] == server["args"]
        assert (inject(after), inject(after, "--remove")) == (after, before)
        return after, warnings

    return run


def test_the_spool_is_mounted_where_vllm_writes(injected):
    after, warnings = injected(vllm("/tmp/vllm_profile"), trigger="p99(ttft)>2s")

    assert {"--host=http://localhost:8000", "--worker-spool=/tmp/vllm_profile"} <= set(sidecar_of(after)["args"])
    assert spec_of(after)["containers"][0]["volumeMounts"][-1]["mountPath"] == "/tmp/vllm_profile"
    assert not warnings


@pytest.mark.parametrize(
    ("server", "said"),
    [
        (vllm(), '"torch_profiler_dir":"/tmp/tensorboard"'),
        (vllm("/data"), "Have it write to /tmp/tensorboard"),
        (vllm("/traces", volumeMounts=[{"name": "own", "mountPath": "/traces/"}]), "Have it write to /tmp/tensorboard"),
        (vllm("/traces", livenessProbe={"httpGet": {"port": 8000}, "failureThreshold": 1}), "liveness probe"),
        (sglang("sesame"), "PROFSYNC_API_KEY"),
    ],
)
def test_what_the_server_lacks_is_named(injected, server, said):
    after, warnings = injected(server)

    assert said in warnings
    assert "sesame" not in json.dumps(sidecar_of(after)) + warnings


def test_sglangs_key_comes_from_its_own_secret(injected):
    secret = {"name": "keys", "key": "admin"}

    after, warnings = injected(sglang("$(KEY)", env=[{"name": "KEY", "valueFrom": {"secretKeyRef": secret}}]))

    (key,) = (each for each in sidecar_of(after)["env"] if each["name"] == "PROFSYNC_API_KEY")
    assert key["valueFrom"]["secretKeyRef"] == secret | {"optional": True}
    assert "--host=http://localhost:30000" in sidecar_of(after)["args"]
    assert not warnings
