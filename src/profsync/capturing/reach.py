"""Finding a capture's workers, and the way to each: through its sidecar, through kubectl, or at its address."""

from __future__ import annotations

import os
import random
import shutil
import threading
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING

from profsync import limits, names
from profsync.capturing.local import LocalCapture
from profsync.capturing.record import Recorder
from profsync.capturing.request import CaptureRequest, read_api_key
from profsync.capturing.steering import WATCH_EVERY
from profsync.errors import CaptureError, Code, Problem, UsageError
from profsync.logdir.layout import host_names
from profsync.logdir.location import DEFAULT_LOGDIR, check_writable, open_logdir
from profsync.spool.captures import Spool
from profsync.threads import in_background
from profsync.workers import discovery, kinds
from profsync.workers.address import SIDECAR_PORT, Address, Tls, parse_host
from profsync.workers.base import Endpoint
from profsync.workers.container import Container
from profsync.workers.discovery import Target
from profsync.workers.kubectl import Forward, Forwards, Kubectl
from profsync.workers.pod import PodWay, ports_to_forward
from profsync.workers.way import Way, at_address

if TYPE_CHECKING:
    from profsync.capturing.remote import RemoteCapture

    HostCapture = LocalCapture | RemoteCapture

_PROBE_SECONDS = 1.0
_DECLARED_SECONDS = 5.0  # For a sidecar that was named or declared, and so is worth a wait.
_FINDINGS_HOSTS = 4
_NO_SERVER = (Code.UNREACHABLE, Code.NOT_GRPC, Code.NO_PROFILER)
WATCHED_HOSTS = 16  # On this machine.
_WATCHES_A_SECOND = 400  # For a whole fleet.


class Reach:
    """It owns what `connect` opens, until `close`. If it `publishes`, the logdir is checked before a worker is used."""

    def __init__(self, request: CaptureRequest, capture_id: str, *, publishes: bool = True) -> None:
        self._publishes = publishes
        self._request = request
        self._id = capture_id
        self._logdir = open_logdir(DEFAULT_LOGDIR if request.logdir is None else request.logdir)
        self._spool = Spool(request.spool, request.worker_spool)
        self._tls, self._token, self._key = request.tls, request.sidecar_token, read_api_key(request.api_key_file)
        # Hundreds at once would only fight over the interpreter and the folder, and each may be converting.
        self._publishers = threading.Semaphore(4)
        self._kubectl: Kubectl | None = None
        self._named: set[str] = set()
        self._count = 1
        self._opened: dict[str, HostCapture] = {}
        self.passed_by: dict[str, Problem] = {}  # Sidecars that their pods declare, and that could not be used.

    def find(self) -> list[tuple[str, Target | None]]:
        """Return each worker with its name in the run. A sidecar that was named alone stands for its own."""
        request = self._request
        addresses = [parse_host(host, request.port) for host in request.hosts]
        found = self._pods()
        for address in addresses:
            found += discovery.all_addresses(address) if request.all_addresses else [Target(address)]
        targets = list({target.address: target for target in reversed(found)}.values())[::-1]
        if request.sample and request.sample < len(targets):
            targets = [targets[index] for index in sorted(random.sample(range(len(targets)), request.sample))]
        pods = sum(target.pod is not None for target in targets)
        if pods > limits.FORWARDED_PODS and not (request.pods or request.context):
            self._kubectl = None  # Too many to forward, but their addresses may answer.
        most = limits.FORWARDED_PODS if self._kubectl and pods > limits.FORWARDED_PODS else limits.HOSTS
        if len(targets) > most:
            raise UsageError(
                f"{len(targets):,} workers are more than the limit of {most:,}", "profile some with --sample"
            )
        named: dict[str, Target | None] = {}
        for target in targets:
            wanted = names.safe_name(target.pod.name if target.pod else target.address.as_name)
            named[next(name for name in host_names(wanted) if name not in named)] = target
        self._count = len(named) or 1
        return list(named.items()) or [("sidecar", None)]

    def connect(self, name: str, target: Target | None) -> HostCapture:
        try:
            forwarded = self._through_kubectl(name, target) if target else None
        except CaptureError as error:
            # An account that may only list pods can still use those whose addresses it reaches.
            assert target and target.pod
            by_choice = target.pod.name not in self._named and error.code in (Code.FORBIDDEN, Code.KUBECTL_FAILED)
            if not (by_choice and target.address.is_listening(timeout=_PROBE_SECONDS)):
                raise
            forwarded = None
        self._opened[name] = forwarded or self._at_address(name, target)
        return self._opened[name]

    def close(self) -> dict[str, tuple[str, ...]]:
        """Return, by name, a warning for all that had to be left on a worker."""
        opened = dict(self._opened)
        slow = {name: in_background("close", one.close) for name, one in opened.items() if self._kubectl}
        left = {name: slow[name].result() if slow else one.close() for name, one in opened.items()}
        self._spool.tidy()
        return left

    def _pods(self) -> list[Target]:
        request, found = self._request, []
        is_outside = "KUBERNETES_SERVICE_HOST" not in os.environ and shutil.which("kubectl")
        if request.pods or request.context or (request.selector and is_outside):
            self._kubectl = Kubectl(request.context, request.namespace)
            for name in request.pods:
                found += discovery.named_pods(self._kubectl, name, request.port, request.container)
            self._named = {target.pod.name for target in found if target.pod}
            if request.selector:
                found += discovery.selected_pods(self._kubectl, request.selector, request.port, request.container)
        elif request.selector:
            found = discovery.ready_pods(request.selector, request.namespace, request.port, request.container)
        return found

    def _through_kubectl(self, name: str, target: Target) -> HostCapture | None:
        kubectl, pod, request = self._kubectl, target.pod, self._request
        if not (kubectl and pod):
            return None
        if self._publishes:
            check_writable(self._logdir)
        sidecar_port = target.sidecar_port if request.sidecar else None
        likely = [sidecar_port] if sidecar_port else ports_to_forward(pod, request.metrics_url)
        with closing(Forwards(kubectl, pod.name, likely)) as forwards, ExitStack() as on_failure:
            container = Container(kubectl, pod, request.worker_spool)
            on_failure.callback(container.watch.close)
            port = request.port or container.server.number("port") or pod.port
            capture: HostCapture | None = None
            if sidecar_port:
                capture = self._forwarded_sidecar(name, target, forwards.take(sidecar_port), port, container)
            if capture is None:
                capture = self._local(name, self._into_pod(forwards, container, port))
            on_failure.pop_all()
        return capture

    def _into_pod(self, forwards: Forwards, container: Container, port: int) -> PodWay:
        """If the port was a guess and no server answers on it, try that of the kind which a spec need not show."""
        failures = []
        for tried in dict.fromkeys([port, self._request.port or kinds.UNNAMED.port]):
            endpoint = self._endpoint(Address(container.pod.name, tried), self._tls)
            try:
                return PodWay(forwards, container, endpoint, self._request.metrics_url)
            except CaptureError as error:
                if error.code not in _NO_SERVER:
                    raise
                failures.append(error)
        raise failures[0]

    def _forwarded_sidecar(
        self, name: str, target: Target, forward: Forward, port: int, container: Container
    ) -> RemoteCapture | None:
        with ExitStack() as unless_used:
            unless_used.callback(forward.close)
            if remote := self._sidecar(name, target, forward.address(), port, forward):
                secret = container.pod.token_secret
                remote.container, remote.logdir = container, self._logdir
                remote.client.token_command = secret and container.kubectl.secret_command(secret)
                unless_used.pop_all()
        return remote

    def _at_address(self, name: str, target: Target | None) -> HostCapture:
        request, remote = self._request, None
        if request.sidecar_url:
            remote = self._sidecar(name, target, request.sidecar_url, target.address.port if target else None)
        elif target and request.sidecar:
            address = Address(target.address.host, target.sidecar_port or SIDECAR_PORT)
            # A closed port is known at once, without the time that importing an HTTP client takes.
            if target.sidecar_port or address.is_listening(timeout=_PROBE_SECONDS):
                remote = self._sidecar(name, target, address, target.address.port)
        server = target.pod.server if target and target.pod else None
        if remote:
            remote.server = server
            return remote
        assert target
        check_writable(self._logdir)
        tls = self._tls and replace(self._tls, server_name=self._tls.server_name or target.service)
        page = request.metrics_url and request.metrics_url.replace("{host}", str(target.address).rpartition(":")[0])
        endpoint = self._endpoint(target.address, tls)
        return self._local(name, at_address(endpoint, page, server, looks=self._count <= WATCHED_HOSTS))

    def _endpoint(self, address: Address, tls: Tls | None) -> Endpoint:
        spool, worker_spool = self._spool.path, self._request.worker_spool
        return Endpoint(
            address=address, name=str(address), tls=tls, key=self._key, spool=spool, worker_spool=worker_spool
        )

    def _local(self, name: str, way: Way) -> LocalCapture:
        watch_every = max(WATCH_EVERY, self._count / _WATCHES_A_SECOND)
        recorder = Recorder(way, self._spool, self._request, self._id, name, watch_every=watch_every)
        return LocalCapture(recorder, self._logdir, self._count <= _FINDINGS_HOSTS, self._publishers)

    def _sidecar(
        self, name: str, target: Target | None, where: str | Address, port: int | None, forward: Forward | None = None
    ) -> RemoteCapture | None:
        """One that was named by its URL must answer. One that was only declared gets a warning if it does not."""
        from profsync.capturing.remote import RemoteCapture, SidecarClient

        request, declared = self._request, target and target.sidecar_port
        url = where if isinstance(where, str) else f"{'https' if request.sidecar_ca else 'http'}://{where}"
        client = SidecarClient(url, self._token, request.sidecar_ca, forward)
        try:
            health = client.health(_DECLARED_SECONDS if request.sidecar_url or declared else _PROBE_SECONDS)
            if target and health.worker_port != port:
                raise UsageError(
                    f"the sidecar at {client.name} has its worker on port {health.worker_port}, "
                    f"not {replace(target.address, port=port or 0)}",
                    "leave out --host, or else --sidecar and PROFSYNC_SIDECAR",
                )
        except (CaptureError, UsageError) as error:
            client.close()
            if request.sidecar_url:
                raise
            if declared:
                message = f"the pod declares a sidecar, but its worker was profiled directly: {error.message}"
                fix = f"see `kubectl logs {name} -c profsync`, any NetworkPolicy, and for TLS, --sidecar-ca"
                self.passed_by[name] = Problem(Code.SIDECAR_UNREACHABLE, message, fix)
            return None
        copy_to = None if request.logdir is None else self._logdir
        if copy_to:
            check_writable(copy_to)
        return RemoteCapture(client, health.pod or name, request, copy_to, self._count <= _FINDINGS_HOSTS)
