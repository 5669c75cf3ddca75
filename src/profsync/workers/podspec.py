"""Reading the spec of a Kubernetes pod: its model server, that server's ports and flags, and amounts."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from profsync.errors import UsageError
from profsync.units import format_time
from profsync.workers import kinds
from profsync.workers.address import WORKER_PORT
from profsync.workers.base import Kind
from profsync.workers.server import parse_flags

SIDECAR = "profsync"  # The name of the sidecar's container, and of its port.

Spec = Mapping[str, Any]

_IMAGE = re.compile(r"(tensorflow|tf)[-_/]?serving(?![^/:@]*(client|exporter|gateway|proxy))[^/]*$")
_NAMED = re.compile(r"(?<![a-z])(tensorflow|tf)[-_/]?serv(ing|er)")
# In the names of what stands beside a server. Streamlit's usual port is TF Serving's for REST.
_IN_FRONT = re.compile(r"client|exporter|gateway|proxy|envoy|nginx|streamlit|front|dashboard|\b(ui|web)\b")
# What service meshes and the like put into every pod.
_MESH = ("istio-proxy", "linkerd-proxy", "queue-proxy", "kuma-sidecar", "consul-dataplane", "daprd", "vault-agent")
_REST_PORT = 8501
_DISK = "ephemeral-storage"
_COMMAND = re.compile(r"tensorflow_model_server|tf_serving_entrypoint|--model_base_path|--model_config_file")
_NOT_THE_SERVER = re.compile(r"--headless|--node-rank[= ]+[1-9]")
_COMMENT = re.compile(r"""("[^"\n]*"|'[^'\n]*')|(?<!\S)#.*""")  # The group is a quoted text, which stays.
_UNITS: dict[str, int | Decimal] = {"": 1, "m": Decimal("0.001")}
_UNITS |= {unit: 1000**power for power, unit in enumerate("kMGTPE", 1)}
_UNITS |= {f"{unit}i": 1024**power for power, unit in enumerate("KMGTPE", 1)}


@dataclass(frozen=True)
class ServerContainer:
    """`port` is its profiler's, and None if the spec takes it from elsewhere. `rest_port` is None with no such flag."""

    name: str
    port: int | None
    rest_port: int | None
    image: str = field(default="", compare=False)
    kind: Kind = field(default=kinds.KINDS[0], compare=False)


def find_server(
    spec: Spec, container: str | None = None, *, expected: bool = True, option: str = "--container", workload: str = ""
) -> ServerContainer | None:
    """Unless a server is `expected`, only good evidence counts: other programs use port 8500 too."""
    containers = [each for each in spec.get("containers") or [] if each["name"] != SIDECAR]
    containers = [each for each in containers if each["name"] == container or each["name"] not in _MESH]
    tests: list[Callable[[Spec], object]] = [_is_tf_serving, _runs_llm_server]
    tests += [lambda each: _serves_like_it(each, workload)]
    if container:
        tests = [lambda each: each["name"] == container]
    elif expected:
        tests += [_kind_named, lambda each: WORKER_PORT in ports_of(each), lambda each: True]
    found = next(filter(None, (list(filter(test, containers)) for test in tests)), [])
    if len(found) == 1:
        (server,) = found
        kind, rest_port = _kind_named(server) or kinds.KINDS[0], _port_number(flag_of(server, "rest_api_port"))
        return ServerContainer(server["name"], _port(server, kind), rest_port, server.get("image") or "", kind)
    if not found and not container:
        return None
    cause = f"there is no container {container}" if container else "several containers could be the server"
    raise UsageError(cause, f"set {option} to one of: {', '.join(each['name'] for each in found or containers)}")


def flag_of(container: Spec, name: str) -> str | None:
    """The last value of a flag, also within a shell's script, with the variables that the spec itself defines."""
    value = parse_flags([command_line(container)], [name]).get(name)
    known = {each["name"]: str(each["value"]) for each in container.get("env") or [] if "value" in each}
    return value and re.sub(r"\$[({]?(\w+)[)}]?", lambda use: known.get(use[1], use[0]), value)


def command_line(container: Spec) -> str:
    """Its words and scripts, without the scripts' comments."""
    words = [*(container.get("command") or []), *(container.get("args") or [])]
    return " ".join(_COMMENT.sub(r"\1", str(word)) for word in words)


def quantity(value: object) -> Decimal:
    """One of Kubernetes' amounts, or 0 if it is none."""
    match = re.fullmatch(r"((?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?)([A-Za-z]*)", str(value))
    return Decimal(match[1]) * _UNITS.get(match[2], 0) if match else Decimal(0)


def limit_of(container: Spec, resource: str) -> Decimal:
    return quantity(((container.get("resources") or {}).get("limits") or {}).get(resource))


def disk_limit(spec: Spec) -> int | None:
    """The bytes of emptyDirs, writable layers and logs past which the kubelet evicts the pod."""
    running = sum(limit_of(each, _DISK) for each in spec["containers"])
    sidecars = starting = Decimal(0)
    for each in spec.get("initContainers") or []:
        starting = max(starting, sidecars + limit_of(each, _DISK))
        if each.get("restartPolicy") == "Always":
            sidecars += limit_of(each, _DISK)
    return int(max(starting, running + sidecars)) or None


def probe_seconds(container: Spec) -> float | None:
    """How long the server can surely stand still before its liveness probe has it killed. None if it never would."""
    probe = container.get("livenessProbe")
    if not probe or "tcpSocket" in probe:  # The kernel answers that one.
        return None
    later_tries = (probe.get("failureThreshold") or 3) - 1
    return float(later_tries * (probe.get("periodSeconds") or 10) + (probe.get("timeoutSeconds") or 1))


def probe_risk(kind: Kind, patience: float | None, max_pause: float | None) -> str | None:
    """Say so if a capture's freeze could outlast a liveness probe that has this `patience`."""
    pause = kind.max_pause and (max_pause or kind.max_pause)
    if not (pause and patience and pause >= patience):
        return None
    return (
        f"its liveness probe may restart the server after {format_time(patience)} without an answer, and a capture "
        f"may freeze that for {format_time(pause)}"
    )


def _is_tf_serving(container: Spec) -> object:
    return _IMAGE.search(container.get("image") or "") or _COMMAND.search(command_line(container))


def _kind_named(container: Spec) -> Kind | None:
    return _kind_run(container) or kinds.named_in(container.get("image") or "")


def _kind_run(container: Spec) -> Kind | None:
    """An address, as in http://vllm:8000, looks like an image's name."""
    return kinds.named_in(" ".join(word for word in command_line(container).split() if not re.search("[:@]", word)))


def _runs_llm_server(container: Spec) -> bool:
    """Their images also run routers, benchmarks and other nodes' ranks, each by a command of its own."""
    kind = _kind_run(container) if container.get("command") else _kind_named(container)
    return bool(kind and kind.max_pause) and not _NOT_THE_SERVER.search(command_line(container))


def _serves_like_it(container: Spec, workload: str) -> bool:
    """An image with the model baked in shows nothing but TF Serving's ports, and perhaps a name."""
    image, ports = container.get("image") or "", ports_of(container)
    names = f"{container['name']} {image.rpartition('/')[2]}"
    if _IN_FRONT.search(names):
        return False
    is_named = _NAMED.search(f"{container['name']} {image}")
    if not is_named and _IN_FRONT.search(workload):
        return False
    if "grpc" in ports.get(WORKER_PORT, ""):
        return True
    return bool(is_named or _NAMED.search(workload)) and (WORKER_PORT in ports or _REST_PORT in ports)


def ports_of(container: Spec) -> dict[int, str]:
    return {port["containerPort"]: port.get("name") or "" for port in container.get("ports") or []}


def _port_number(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch("[0-9]{1,5}", text) and 0 < int(text) < 65536 else None


def _port(container: Spec, kind: Kind) -> int | None:
    flag, ports = flag_of(container, "port"), ports_of(container)
    named = next((number for number, name in ports.items() if kind.scheme in name), None)
    if flag:
        return _port_number(flag) or named
    return kind.port if kind.port in ports else named or kind.port
