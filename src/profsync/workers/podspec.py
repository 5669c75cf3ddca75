"""Reading the spec of a Kubernetes pod: its model server, that server's ports and flags, and amounts."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from profsync.errors import UsageError
from profsync.workers.address import WORKER_PORT

SIDECAR = "profsync"  # The name of the sidecar's container, and of its port.

Spec = Mapping[str, Any]

_IMAGE = re.compile(r"(tensorflow|tf)[-_/]?serving(?![^/:@]*(client|exporter|gateway|proxy))[^/]*$")
_COMMAND = re.compile(r"tensorflow_model_server|tf_serving_entrypoint|--model_base_path|--model_config_file")
_COMMENT = re.compile(r"""("[^"\n]*"|'[^'\n]*')|(?<!\S)#.*""")  # The group is a quoted text, which stays.
_UNITS: dict[str, int | Decimal] = {"": 1, "m": Decimal("0.001")}
_UNITS |= {unit: 1000**power for power, unit in enumerate("kMGTPE", 1)}
_UNITS |= {f"{unit}i": 1024**power for power, unit in enumerate("KMGTPE", 1)}


@dataclass(frozen=True)
class ServerContainer:
    """`port` is for gRPC, and None if the spec takes it from elsewhere. `rest_port` is None with no such flag."""

    name: str
    port: int | None
    rest_port: int | None


def find_server(
    spec: Spec, container: str | None = None, *, expected: bool = True, option: str = "--container"
) -> ServerContainer | None:
    """Unless a server is `expected`, only good evidence counts: other programs use port 8500 too."""
    containers = [each for each in spec.get("containers") or [] if each["name"] != SIDECAR]
    tests: list[Callable[[Spec], object]] = [_is_tf_serving, lambda each: "grpc" in _ports(each).get(WORKER_PORT, "")]
    if container:
        tests = [lambda each: each["name"] == container]
    elif expected:
        tests += [lambda each: WORKER_PORT in _ports(each), lambda each: True]
    found = next(filter(None, (list(filter(test, containers)) for test in tests)), [])
    if len(found) == 1:
        (server,) = found
        return ServerContainer(server["name"], _grpc_port(server), _port_number(flag_of(server, "rest_api_port")))
    if not found and not container:
        return None
    cause = f"there is no container {container}" if container else "several containers could be the server"
    raise UsageError(cause, f"set {option} to one of: {', '.join(each['name'] for each in found or containers)}")


def flag_of(container: Spec, name: str) -> str | None:
    """The last value of a flag, also within a shell's script, with the variables that the spec itself defines."""
    values = re.findall(rf"""(?:^|[\s"'])--{name}[= ]["']?([^\s"';&|]+)""", command_line(container))
    known = {each["name"]: str(each["value"]) for each in container.get("env") or [] if "value" in each}
    return re.sub(r"\$[({]?(\w+)[)}]?", lambda use: known.get(use[1], use[0]), values[-1]) if values else None


def command_line(container: Spec) -> str:
    """Its words and scripts, without the scripts' comments."""
    words = [*(container.get("command") or []), *(container.get("args") or [])]
    return " ".join(_COMMENT.sub(r"\1", str(word)) for word in words)


def quantity(value: object) -> Decimal:
    """One of Kubernetes' amounts, or 0 if it is none."""
    match = re.fullmatch(r"((?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?)([A-Za-z]*)", str(value))
    return Decimal(match[1]) * _UNITS.get(match[2], 0) if match else Decimal(0)


def _is_tf_serving(container: Spec) -> object:
    return _IMAGE.search(container.get("image") or "") or _COMMAND.search(command_line(container))


def _ports(container: Spec) -> dict[int, str]:
    return {port["containerPort"]: port.get("name") or "" for port in container.get("ports") or []}


def _port_number(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch("[0-9]{1,5}", text) and 0 < int(text) < 65536 else None


def _grpc_port(container: Spec) -> int | None:
    flag, ports = flag_of(container, "port"), _ports(container)
    named = next((number for number, name in ports.items() if "grpc" in name), None)
    if flag:
        return _port_number(flag) or named
    return WORKER_PORT if WORKER_PORT in ports else named or WORKER_PORT
