"""Finding workers: by address, behind a headless Service, or by label through the Kubernetes API."""

from __future__ import annotations

import re
import socket
from dataclasses import dataclass
from typing import Any

from profsync.errors import CaptureError, Code, UsageError, missing_extra
from profsync.workers.address import WORKER_PORT, Address

_TERM = re.compile(r"\s*([A-Za-z0-9./_-]+)\s*==?\s*([A-Za-z0-9._-]*)\s*")


@dataclass(frozen=True)
class Target:
    """A worker to profile. `service` is the name that led to this address, and is the one on its certificate."""

    address: Address
    pod: str | None = None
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
    return [Target(Address(host, address.port), service=address.host) for host in hosts]


def parse_selector(selector: str) -> dict[str, str]:
    terms = [_TERM.fullmatch(term) for term in selector.split(",")]
    if not all(terms):
        raise UsageError(
            f"--selector is {selector!r}, which is not a list of labels", "write it like app=serving,tier=gpu"
        )
    return {term[1]: term[2] for term in terms if term}


def ready_pods(selector: str, namespace: str | None, port: int | None, *, page_size: int = 200) -> list[Target]:
    """List the ready pods with these labels. Ports named `grpc` and `profsync` are used where a pod declares them."""
    labels: dict[str, Any] = parse_selector(selector)
    try:
        from lightkube import Client
        from lightkube.resources.core_v1 import Pod
    except ImportError as error:
        raise missing_extra("k8s", "--selector") from error

    try:
        client = Client(namespace=namespace) if namespace else Client()
        pods = client.list(Pod, labels=labels, chunk_size=page_size)
        workers = [_target_in(pod, port) for pod in pods if _is_ready(pod)]
    except Exception as error:  # lightkube lets its HTTP client's and YAML parser's own errors through.
        raise CaptureError(
            Code.DISCOVERY_FAILED,
            f"cannot list pods: {str(error)[:400] or type(error).__name__}",
            "check KUBECONFIG and --namespace, and that this account may list pods (deploy/k8s has a Role for it)",
        ) from error
    if not workers:
        raise CaptureError(
            Code.UNREACHABLE,
            f"no ready pod in the namespace {client.namespace} has the labels {selector}",
            f"compare with: kubectl get pods -n {client.namespace} -l {selector}",
        )
    return workers


def _is_ready(pod: Any) -> bool:
    conditions = (pod.status and pod.status.podIP and pod.status.conditions) or ()
    return not pod.metadata.deletionTimestamp and any(c.type == "Ready" and c.status == "True" for c in conditions)


def _target_in(pod: Any, port: int | None) -> Target:
    containers = (*pod.spec.containers, *(pod.spec.initContainers or ()))
    ports = {declared.name: declared.containerPort for container in containers for declared in container.ports or ()}
    address = Address(pod.status.podIP, port or ports.get("grpc", WORKER_PORT))
    return Target(address, pod.metadata.name, ports.get("profsync"))
