"""Finding workers: by address, behind a headless Service, or in pods, through kubectl or the Kubernetes API."""

from __future__ import annotations

import re
import shlex
import socket
from dataclasses import dataclass, field, replace
from typing import Any

from profsync.errors import CaptureError, Code, Problem, UsageError, missing_extra
from profsync.workers import kinds
from profsync.workers.address import SIDECAR_PORT, Address
from profsync.workers.base import Command, Kind
from profsync.workers.kubectl import Kubectl
from profsync.workers.podspec import (
    SIDECAR,
    Spec,
    command_line,
    disk_limit,
    find_server,
    limit_of,
    ports_of,
    probe_risk,
    probe_seconds,
    quantity,
)
from profsync.workers.server import Server

_TERM = re.compile(r"\s*([A-Za-z0-9./_-]+)\s*==?\s*([A-Za-z0-9._-]*)\s*")
_RESOURCE = re.compile(r"(?:([A-Za-z][A-Za-z0-9.]*)/)?([a-z0-9][a-z0-9.-]{0,252})")


@dataclass(frozen=True)
class Pod:
    """What a pod's spec says of its server. `folders` are where it might write, the best first."""

    name: str
    container: str
    port: int
    server: Server
    folders: tuple[str, ...]
    token_secret: str | None = None
    kind: Kind = kinds.KINDS[0]
    command: Command = field(default_factory=Command)
    disk_limit: int | None = None  # Of ephemeral storage, past which it is evicted.
    uid: str | None = None
    restarts: int = 0
    probe_seconds: float | None = None  # How long its server can stand still before its liveness probe has it killed.

    def probe_risk(self, max_pause: float | None) -> Problem | None:
        risk = probe_risk(self.kind, self.probe_seconds, max_pause)
        fix = "lower --max-pause, or raise the probe's failureThreshold"
        return Problem(Code.LIMIT_EXCEEDED, f"in {self.name}, {risk}", fix) if risk else None


@dataclass(frozen=True)
class Fate:
    """What has befallen a pod since it was found."""

    error: CaptureError
    is_deleted: bool = False


@dataclass(frozen=True)
class Target:
    """A worker to profile. `service` is the name that led to this address, and is the one on its certificate.

    `sidecar_port` is set if its pod declares a sidecar.
    """

    address: Address
    pod: Pod | None = None
    sidecar_port: int | None = None
    service: str | None = None


def all_addresses(address: Address) -> list[Target]:
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise CaptureError(
            Code.UNREACHABLE,
            f"cannot resolve {address.host}: {error}",
            "give the name of a headless Service that has ready pods, from inside the cluster",
        ) from error
    # A dual-stack pod has an address of each family, and must be profiled once.
    hosts = sorted({str(where[0]) for family, *_, where in found if family == found[0][0]})
    return [Target(replace(address, host=host), service=address.host) for host in hosts]


def parse_selector(selector: str) -> dict[str, str]:
    terms = [_TERM.fullmatch(term) for term in selector.split(",")]
    if not all(terms):
        raise UsageError(
            f"--selector is {selector!r}, which is not a list of labels", "write it like app=serving,tier=gpu"
        )
    return {term[1]: term[2] for term in terms if term}


def parse_resource(text: str) -> str:
    """Return `KIND/NAME` for what --pod was given."""
    if match := _RESOURCE.fullmatch(text.strip()):
        return f"{match[1] or 'pod'}/{match[2]}"
    raise UsageError(f"--pod is {text!r}, which is not a name", "write it like serving-7d9f-x2k or deployment/serving")


def ready_pods(
    selector: str, namespace: str | None, port: int | None, container: str | None = None, *, page_size: int = 200
) -> list[Target]:
    """List the ready pods with these labels, as a pod does, with no kubectl."""
    labels: dict[str, Any] = parse_selector(selector)
    try:
        from lightkube import Client
        from lightkube.resources import core_v1
    except ImportError as error:
        raise missing_extra("k8s", "--selector with no kubectl") from error

    try:
        client = Client(namespace=namespace) if namespace else Client()
        pods = [pod.to_dict() for pod in client.list(core_v1.Pod, labels=labels, chunk_size=page_size)]
    except Exception as error:  # lightkube lets its HTTP client's and YAML parser's own errors through.
        raise _cannot_list(str(error)[:400] or type(error).__name__) from error
    return _ready(pods, selector, [f"--namespace={client.namespace}"], port, container)


def selected_pods(kubectl: Kubectl, selector: str, port: int | None, container: str | None) -> list[Target]:
    selector = ",".join(f"{key}={value}" for key, value in parse_selector(selector).items())
    try:
        pods = kubectl.get("pods", f"--selector={selector}")["items"]
    except CaptureError as error:
        raise _cannot_list(error.message) from error
    return _ready(pods, selector, kubectl.flags, port, container)


def named_pods(kubectl: Kubectl, resource: str, port: int | None, container: str | None) -> list[Target]:
    """A pod, which need only be running, or the ready pods of a workload. `resource` is `KIND/NAME`."""
    try:
        found = kubectl.get(resource)
    except CaptureError as error:
        if error.code is Code.UNREACHABLE and resource.startswith("pod/"):
            fix = f"for a Deployment, write --pod deployment/{resource.removeprefix('pod/')}; or {error.fix}"
            raise CaptureError(error.code, error.message, fix) from error
        raise
    if found.get("kind") == "Pod":
        if (phase := found["status"].get("phase")) != "Running":
            raise CaptureError(Code.UNREACHABLE, f"{resource} is {phase}, and not running", "name another pod")
        return [target_in(found, port, container)]
    if not (selector := _selector_of(found.get("spec", {}).get("selector") or {})):
        raise UsageError(f"{resource} selects no pods", "give --pod a pod, a Deployment, a StatefulSet or a Service")
    pods = [pod for pod in kubectl.get("pods", f"--selector={selector}")["items"] if _belongs(pod, found)]
    return _ready(pods, selector, kubectl.flags, port, container)


def target_in(pod: Spec, port: int | None, container: str | None) -> Target:
    spec, name = pod["spec"], pod["metadata"]["name"]
    found = find_server(spec, container)
    if found is None:
        raise CaptureError(Code.UNREACHABLE, f"the pod {name} has no server", "name the container with --container")
    server = next(each for each in spec["containers"] if each["name"] == found.name)
    command = Command((command_line(server),))
    kind, usual_port = found.kind, found.port or found.kind.port
    if kinds.UNNAMED.port in ([port] if port else ports_of(server)):
        kind, usual_port = kinds.UNNAMED, kinds.UNNAMED.port
    port = port or usual_port
    everyone = [*spec["containers"], *spec.get("initContainers", [])]
    declared = [
        each["containerPort"] for one in everyone for each in one.get("ports", []) if each.get("name") == SIDECAR
    ]
    declared += [SIDECAR_PORT for one in everyone if one["name"] == SIDECAR]
    volumes = {volume["name"]: volume for volume in spec.get("volumes", [])}
    secret = volumes.get(f"{SIDECAR}-token", {}).get("secret", {}).get("secretName")
    described = Pod(
        name,
        found.name,
        port,
        _described(server, kind, command),
        _folders(server, volumes),
        secret,
        kind,
        command,
        disk_limit=round(limit_of(server, "ephemeral-storage")) or disk_limit(spec),
        uid=pod["metadata"].get("uid"),
        restarts=_status_of(pod, found.name).get("restartCount", 0),
        probe_seconds=probe_seconds(server),
    )
    address = Address(pod["status"].get("podIP") or name, port, kind.scheme)
    return Target(address, described, next(iter(declared), None))


def fate_of(kubectl: Kubectl, pod: Pod) -> Fate | None:
    """After a failure: has the pod been deleted or evicted, or has its server ended?"""
    deleted = CaptureError(Code.UNREACHABLE, f"the pod {pod.name} was deleted during the capture", "capture another")
    try:
        now = kubectl.get(f"pod/{pod.name}")
    except CaptureError as error:
        return Fate(deleted, is_deleted=True) if error.code is Code.UNREACHABLE else None
    if now["metadata"].get("deletionTimestamp") or now["metadata"].get("uid") != pod.uid:
        return Fate(deleted, is_deleted=True)
    if now["status"].get("reason") == "Evicted":
        message = f"the pod {pod.name} was evicted during the capture: {now['status'].get('message')}"
        return Fate(CaptureError(Code.UNREACHABLE, message, "capture another, for a shorter time"), is_deleted=True)
    status = _status_of(now, pod.container)
    has_restarted = status.get("restartCount", 0) > pod.restarts
    if ended := status.get("lastState" if has_restarted else "state", {}).get("terminated"):
        how = f"{ended.get('reason')}, status {ended.get('exitCode')}"
        message = f"the container {pod.container} of {pod.name} ended during the capture ({how})"
        fix = f"see why: {shlex.join(['kubectl', 'logs', *kubectl.flags, pod.name, '-c', pod.container, '--previous'])}"
        return Fate(CaptureError(Code.UNREACHABLE, message, fix))
    return None


def _status_of(pod: Spec, container: str) -> Spec:
    return next((status for status in pod["status"].get("containerStatuses", []) if status["name"] == container), {})


def _cannot_list(cause: str) -> CaptureError:
    fix = "check KUBECONFIG and --namespace, and that this account may list pods (deploy/k8s has a Role for it)"
    return CaptureError(Code.DISCOVERY_FAILED, f"cannot list pods: {cause}", fix)


def _ready(pods: list[Any], selector: str, flags: list[str], port: int | None, container: str | None) -> list[Target]:
    if targets := [target_in(pod, port, container) for pod in pods if _is_ready(pod)]:
        return targets
    compare = shlex.join(["kubectl", "get", "pods", *flags, f"--selector={selector}"])
    fix = f"compare with: {compare}; --pod NAME also takes a pod that is not ready"
    raise CaptureError(Code.UNREACHABLE, f"no ready pod has the labels {selector}", fix)


def _is_ready(pod: Spec) -> bool:
    status = pod.get("status", {})
    ready = any((each["type"], each["status"]) == ("Ready", "True") for each in status.get("conditions", []))
    return ready and bool(status.get("podIP")) and not pod["metadata"].get("deletionTimestamp")


def _selector_of(selector: Spec) -> str:
    """A Service's selector is its labels alone."""
    labels = selector.get("matchLabels", {} if "matchExpressions" in selector else selector)
    forms = {"In": "{} in ({})", "NotIn": "{} notin ({})", "Exists": "{}", "DoesNotExist": "!{}"}
    rules = [
        forms[rule["operator"]].format(rule["key"], ",".join(rule.get("values", [])))
        for rule in selector.get("matchExpressions", [])
    ]
    return ",".join([*(f"{key}={value}" for key, value in labels.items()), *rules])


def _belongs(pod: Spec, workload: Spec) -> bool:
    """A canary's pods often match the main Deployment's selector too."""
    name, metadata = workload["metadata"]["name"], pod["metadata"]
    if workload["kind"] == "Deployment":
        name += f"-{metadata.get('labels', {}).get('pod-template-hash')}"
    elif workload["kind"] not in ("StatefulSet", "DaemonSet", "ReplicaSet"):
        return True
    return all(owner["name"] == name for owner in metadata.get("ownerReferences", []) if owner.get("controller"))


def _described(container: Spec, kind: Kind, command: Command) -> Server:
    requests, limits = (container.get("resources", {}).get(key, {}) for key in ("requests", "limits"))
    return Server(
        kind=kind.name,
        image=container.get("image"),
        flags=kind.settings(command).flags,
        cpu_request=float(quantity(requests.get("cpu"))) or None,
        cpu_limit=float(quantity(limits.get("cpu"))) or None,
        memory_limit=round(quantity(limits.get("memory"))) or None,
    )


def _folders(container: Spec, volumes: dict[str, Spec]) -> tuple[str, ...]:
    """Never a volume that outlives the pod, an emptyDir that evicts it when full, or the sidecar's spool."""
    mounts = {mount["mountPath"].rstrip("/"): mount["name"] for mount in container.get("volumeMounts", [])}

    def is_scratch(path: str) -> bool:
        mount = max((mount for mount in mounts if f"{path}/".startswith(f"{mount}/")), key=len, default=None)
        if mount is None:
            return True
        empty = volumes.get(mounts[mount], {}).get("emptyDir")
        is_spool = mounts[mount].startswith(f"{SIDECAR}-")
        return empty is not None and not is_spool and (empty.get("medium") == "Memory" or not empty.get("sizeLimit"))

    paths = dict.fromkeys(["/tmp", "/var/tmp", *(path for path in mounts if path != "/dev/shm"), "/dev/shm"])
    return tuple(filter(is_scratch, paths))
