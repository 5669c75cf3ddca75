"""Fitting the sidecar of patch.yaml to one pod template, and taking it out again."""

from __future__ import annotations

import copy
import functools
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from profsync.errors import UsageError
from profsync.manifests import resources, yaml_text
from profsync.manifests.resources import PREFIX
from profsync.units import parse_time
from profsync.workers.address import SIDECAR_PORT, Address, parse_address
from profsync.workers.base import FEW_THREADS, Command, Kind
from profsync.workers.kinds import tensorflow_metrics as metrics
from profsync.workers.podspec import SIDECAR, ServerContainer, command_line, flag_of, probe_risk, probe_seconds

Part = dict[str, Any]

_SPOOL = "profsync-spool"
_LOGS = "profsync-logs"
_EVICTABLE = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"
_SHARING = "profsync-added/share-process-namespace"  # Tells that field from a user's own, which must stay.
_KEY = "PROFSYNC_API_KEY"
_FOR_TRACES = re.compile(r"(/[\w.-]+)*/[\w.-]*(prof|trace)[\w.-]*")
_SECONDS_TO_SPARE = 2  # For the hook to start, within the pod's grace period.


@dataclass(frozen=True)
class Added:
    """`flags` are those of `profsync serve`."""

    worker: str
    flags: list[str]
    warnings: list[str]


@functools.cache
def _patch() -> Part:
    (patch,) = yaml_text.load((files(__package__) / "patch.yaml").read_text("utf-8"))
    return dict(patch["spec"]["template"])


def add(template: Part, server: ServerContainer, settings: Mapping[str, str]) -> Added:
    """Replace any sidecar that is there. Variables and mounts that the user gave it are kept."""
    spec, patch, options = template["spec"], copy.deepcopy(_patch()), dict(settings)
    (sidecar,), volumes = patch["spec"]["initContainers"], patch["spec"]["volumes"]
    earlier = _sidecar_in(spec) or {}
    if not earlier and _named(_containers(spec), SIDECAR):
        raise UsageError(f"it has a container named {SIDECAR} that is not the sidecar", "rename that container")
    owned = _our_volumes(spec)
    if not earlier and (clash := next((name for name in owned if _named(spec.get("volumes") or [], name)), None)):
        raise UsageError(f"it has a volume named {clash}, as the sidecar does", "rename that volume")
    _remove_containers_and_mounts(spec, owned)
    _stop_sharing_processes(template)
    main = _named(spec["containers"], server.name)
    assert main

    sidecar["image"] = options.pop("image")
    if not re.fullmatch(r"\w[\w.:/@+\[\]-]*", sidecar["image"]):
        raise UsageError(
            f"{sidecar['image']!r} is not the name of an image", "write it like example.com/profsync:0.1.0"
        )
    resources.fit_limits(sidecar["resources"], spec, options.pop("cpu", None), options.pop("memory", None))
    _fit_user(sidecar["securityContext"], spec, main, options.pop("run-as-user", None))
    for variable in sidecar["env"]:
        if reference := variable.get("valueFrom", {}).get("resourceFieldRef"):
            reference["containerName"] = server.name
    shares_processes = switch("share-processes", options.pop("share-processes", None))
    sees_server = spec.get("shareProcessNamespace", shares_processes)
    warnings = []
    if claim := options.pop("logdir-claim", None):
        volumes.append(_claimed(claim, None if _LOGS in owned else _named(spec.get("volumes") or [], _LOGS)))
        sidecar["volumeMounts"].append({"name": _LOGS, "mountPath": "/logs"})
        if not f"{options.setdefault('logdir', '/logs')}/".startswith("/logs/"):
            warnings.append(f"its logdir is the claim {claim}, and not {options['logdir']}")
            options["logdir"] = "/logs"
    if not sees_server and (growth := resources.max_growth(main)):
        options = {"max-growth": growth} | options
    command = Command((command_line(main),))
    if (folder := server.kind.own_folder(command)) and _can_be_spool(folder, main):
        options = {"worker-spool": folder} | options
    flags = _flags(sidecar["args"][1:], server, spec, options)
    written = [f"--{name}={value}" if value != "true" else f"--{name}" for name, value in flags.items()]
    sidecar["args"][1:] = [flag.replace("$", "$$") for flag in written]  # Or the kubelet expands $(NAME).
    sidecar["lifecycle"]["preStop"]["exec"]["command"][-1] = f"--grace={flags.get('grace', '20s')}"
    sidecar["ports"][0]["containerPort"] = _free_port(spec, server, flags["listen"])
    spool = _named(sidecar["volumeMounts"], _SPOOL)
    assert spool
    spool["mountPath"] = flags["spool"]
    _mount_spool(main, flags.get("worker-spool", flags["spool"]))
    sidecar["env"] += _key_variable(main, server.kind.key_flag)
    for key, ours in (("env", "name"), ("volumeMounts", "mountPath")):
        taken = [each[ours] for each in sidecar[key]]
        theirs = [each for each in earlier.get(key) or [] if each["name"] not in owned]
        sidecar[key] += [each for each in theirs if each[ours] not in taken]

    # First, as the patch puts it.
    spec["initContainers"] = [sidecar, *(spec.get("initContainers") or [])]
    _put(spec, "volumes", _merged(spec.get("volumes") or [], volumes, owned))
    metadata = template["metadata"] = template.get("metadata") or {}
    _put(metadata, "labels", (metadata.get("labels") or {}) | patch["metadata"]["labels"])
    _set_evictable(metadata, patch["metadata"]["annotations"][_EVICTABLE].split(","), owned)
    warnings += resources.disk_warnings(spec, flags.get("spool-cap"), settings.get("spool-cap"))
    if shares_processes:
        warnings += _share_processes(template)
    warnings += _lacking(server.kind, main, sidecar, flags)
    return Added(flags["host"], written, [*warnings, *_warnings(spec, main, sidecar, flags)])


def remove(template: Part) -> bool:
    """Return whether there was a sidecar."""
    if not is_in(template):
        return False
    _stop_sharing_processes(template)
    spec, metadata = template["spec"], dict(template.get("metadata") or {})
    owned = _our_volumes(spec)
    _remove_containers_and_mounts(spec, owned)
    _put(spec, "volumes", _merged(spec.get("volumes") or [], [], owned))
    ours = _patch()["metadata"]["labels"]
    _put(metadata, "labels", {key: value for key, value in (metadata.get("labels") or {}).items() if key not in ours})
    _set_evictable(metadata, [], owned)
    _put(template, "metadata", metadata)
    return True


def server_beside(template: Part) -> str | None:
    """The container that shares its spool with a sidecar already."""
    others = [each for each in template["spec"]["containers"] if each["name"] != SIDECAR]
    return next((each["name"] for each in others if _named(each.get("volumeMounts") or [], _SPOOL)), None)


def is_in(template: Part) -> bool:
    return _sidecar_in(template["spec"]) is not None


def switch(name: str, value: str | None) -> bool | None:
    """Read a setting that is on or off. None if it was not given."""
    if value not in (None, "true", "false"):
        raise UsageError(f"{PREFIX}{name} is {value!r}", 'write "true" or "false"')
    return None if value is None else value == "true"


def _containers(spec: Part) -> list[Part]:
    return [*spec["containers"], *(spec.get("initContainers") or [])]


def _sidecar_in(spec: Part) -> Part | None:
    """A container that runs another of profsync's commands may have the same name."""
    found = _named(_containers(spec), SIDECAR)
    return found if found and _named(found.get("volumeMounts") or [], _SPOOL) else None


def _named(items: list[Part], name: str) -> Part | None:
    return next((each for each in items if each["name"] == name), None)


def _put(parent: Part, key: str, value: Any) -> None:
    """Leave no empty list or mapping that was not there."""
    if value:
        parent[key] = value
    elif parent.get(key):
        del parent[key]


def _our_volumes(spec: Part) -> list[str]:
    """A volume named as the logdir's is the user's own, unless the sidecar alone mounts it."""
    users = [each["name"] for each in _containers(spec) if _named(each.get("volumeMounts") or [], _LOGS)]
    return [volume["name"] for volume in _patch()["spec"]["volumes"]] + [_LOGS] * (users == [SIDECAR])


def _claimed(claim: str, theirs: Part | None) -> Part:
    if theirs and (theirs.get("persistentVolumeClaim") or {}).get("claimName") != claim:
        raise UsageError(f"it has a volume named {_LOGS} that is not the claim {claim}", "rename that volume")
    return theirs or {"name": _LOGS, "persistentVolumeClaim": {"claimName": claim}}


def _merged(volumes: list[Part], ours: list[Part], owned: list[str]) -> list[Part]:
    """Ours keep the places that they had, since a new order would roll the pods."""
    kept = [_named(ours, each["name"]) if each["name"] in owned else each for each in volumes]
    return [*filter(None, kept), *(each for each in ours if not _named(volumes, each["name"]))]


def _remove_containers_and_mounts(spec: Part, owned: list[str]) -> None:
    for key in ("containers", "initContainers"):
        _put(spec, key, [each for each in spec.get(key) or [] if each["name"] != SIDECAR])
    for container in _containers(spec):
        mounts = container.get("volumeMounts") or []
        _put(container, "volumeMounts", [each for each in mounts if each["name"] not in owned])


def _set_evictable(metadata: Part, ours: list[str], owned: list[str]) -> None:
    annotations = dict(metadata.get("annotations") or {})
    theirs = [name for name in annotations.get(_EVICTABLE, "").split(",") if name and name not in owned]
    _put(annotations, _EVICTABLE, ",".join(theirs + ours))
    _put(metadata, "annotations", annotations)


def _flags(of_patch: list[str], server: ServerContainer, spec: Part, options: dict[str, str]) -> dict[str, str]:
    """By name. "true" is a flag that takes no value, and "false" leaves one out."""
    if "notify-url" in options:
        raise UsageError(f"{PREFIX}notify-url would show a secret to all", "put it in the Secret profsync-notify")
    for name in options:
        if name in ("check", "help") or not re.fullmatch("[a-z][a-z-]*", name):  # With those two it would exit.
            raise UsageError(f"{PREFIX}{name} is not a setting", "see the options in: profsync serve --help")
    flags = {name: value or "true" for name, _, value in (flag[2:].partition("=") for flag in of_patch)}
    port = options.pop("port", None) or server.port
    if not port:
        raise UsageError("its port is in a variable from elsewhere", f"give the number as {PREFIX}port")
    address = parse_address(f"localhost:{port}", f"with {PREFIX}port, the server's address")
    flags["host"] = str(address) if server.kind.scheme == "grpc" else f"http://{address}"
    if server.rest_port not in (None, metrics.DEFAULT_PORT):
        flags["metrics-url"] = f"http://localhost:{server.rest_port}{metrics.DEFAULT_PATH}"
    if (period := spec.get("terminationGracePeriodSeconds")) is not None and period - _SECONDS_TO_SPARE < 20:
        flags["grace"] = f"{max(period - _SECONDS_TO_SPARE, 1)}s"
    flags = {name: value for name, value in (flags | options).items() if value != "false"}
    if cap := resources.spool_cap(spec, flags.get("spool-cap")):
        flags["spool-cap"] = cap
    for name in ("spool", "listen", "host"):
        if flags.get(name, "true") == "true":
            raise UsageError(f"{PREFIX}{name} needs a value", "give one, or remove the annotation")
    return flags


def _free_port(spec: Part, server: ServerContainer, listen: str) -> int:
    port = parse_address(listen, f"{PREFIX}listen", SIDECAR_PORT).port
    for container in _containers(spec):
        taken = [each["containerPort"] for each in container.get("ports") or []]
        if port in taken or (container["name"] == server.name and port in (server.port, server.rest_port)):
            fix = f'annotate it {PREFIX}listen: "{Address("::", port + 1)}"'
            raise UsageError(f"the container {container['name']} has the sidecar's port, {port}", fix)
    return port


def _mount_spool(server: Part, path: str) -> None:
    if not re.fullmatch("/[^:]*[^:/][^:]*", path):
        raise UsageError(f"the spool cannot be mounted at {path!r}", "give an absolute path, like /tmp/profsync")
    mounts = server.get("volumeMounts") or []
    if any(posixpath.normpath(each["mountPath"]) == posixpath.normpath(path) for each in mounts):
        fix = f"choose another folder with the annotation {PREFIX}spool"
        raise UsageError(f"the container {server['name']} has a volume at {path} already", fix)
    server["volumeMounts"] = [*mounts, {"name": _SPOOL, "mountPath": path}]


def _can_be_spool(folder: str, server: Part) -> bool:
    """A mount hides what lay there, so the folder's name must say that it is for traces alone."""
    is_taken = any(posixpath.normpath(each["mountPath"]) == folder for each in server.get("volumeMounts") or [])
    return bool(_FOR_TRACES.fullmatch(folder)) and not is_taken


def _key_variable(server: Part, flag: str | None) -> list[Part]:
    """The sidecar's key comes from the Secret that the server's own does. A key in plain text is not copied."""
    value = flag and flag_of(server, flag)
    used = value and re.fullmatch(r"\$[({]?(\w+)[)}]?", value)
    variable = used and _named(server.get("env") or [], used[1])
    if not (variable and "secretKeyRef" in variable.get("valueFrom", {})):
        return []
    # Optional, as the server does not start until its sidecar has.
    return [{"name": _KEY, "valueFrom": {"secretKeyRef": variable["valueFrom"]["secretKeyRef"] | {"optional": True}}}]


def _fit_user(context: Part, spec: Part, server: Part, given: str | None) -> None:
    """With the server's uid, it can remove what that writes for TensorBoard's button. Root is left to the user."""
    theirs = (spec.get("securityContext") or {}) | (server.get("securityContext") or {})
    if given == "false":
        del context["runAsUser"], context["runAsGroup"]
    elif given is None:
        context["runAsUser"] = theirs.get("runAsUser") or context["runAsUser"]
    elif re.fullmatch("[1-9][0-9]{0,8}", given):
        context["runAsUser"] = int(given)
    else:
        raise UsageError(f"{PREFIX}run-as-user is {given!r}", 'write a uid above 0, or "false" to leave it out')


def _share_processes(template: Part) -> Iterator[str]:
    """Yield a warning if the pod's own settings stand in the way."""
    spec = template["spec"]
    if spec.get("shareProcessNamespace") is False:
        yield "its own shareProcessNamespace is false, so the sidecar cannot see the server. Remove that line"
    elif not (spec.get("shareProcessNamespace") or spec.get("hostPID")):  # The API refuses the two together.
        spec["shareProcessNamespace"] = True
        template["metadata"]["annotations"][_SHARING] = "true"


def _stop_sharing_processes(template: Part) -> None:
    annotations = dict((template.get("metadata") or {}).get("annotations") or {})
    if annotations.pop(_SHARING, None):
        _put(template["metadata"], "annotations", annotations)
        if template["spec"].get("shareProcessNamespace"):
            del template["spec"]["shareProcessNamespace"]


def _lacking(kind: Kind, server: Part, sidecar: Part, flags: dict[str, str]) -> Iterator[str]:
    """What stands between this kind of server and a harmless capture. The server's own flags are never changed."""
    command, spool = Command((command_line(server),)), flags.get("worker-spool", flags["spool"])
    yield from kind.lacks(command, spool)
    if (folder := kind.own_folder(command)) and folder != spool:
        yield f"it writes its traces to {folder}, which the sidecar cannot see. Have it write to {spool}"
    has_key = "api-key-file" in flags or _named(sidecar["env"], _KEY)
    if kind.key_flag and flag_of(server, kind.key_flag) and not has_key:
        yield f"the sidecar needs the value of --{kind.key_flag}. Give its container {_KEY}, from a Secret"
    lacks_page = "monitoring_config_file" in kind.file_flags and not flag_of(server, "monitoring_config_file")
    if lacks_page and "trigger" in flags and "metrics-url" not in flags:
        yield "the trigger reads the server's metrics page, which TF Serving has only with --monitoring_config_file"
    allowed = parse_time(flags["max-pause"], f"{PREFIX}max-pause") if "max-pause" in flags else None
    if risk := probe_risk(kind, probe_seconds(server), allowed):
        yield f"{risk}. Lower {PREFIX}max-pause, or raise the probe's failureThreshold"


def _warnings(spec: Part, server: Part, sidecar: Part, flags: dict[str, str]) -> Iterator[str]:
    threads = flag_of(server, "grpc_max_threads") or ""
    if re.fullmatch("[0-9]{1,9}", threads) and int(threads) <= FEW_THREADS:
        yield f"a capture holds one of its {threads} gRPC threads, so calls may be rejected. Raise --grpc_max_threads"
    if spec.get("hostNetwork"):
        yield f"it has hostNetwork, so the sidecar takes the node's port {sidecar['ports'][0]['containerPort']}"
    mounted = [each["mountPath"].rstrip("/") + "/" for each in sidecar["volumeMounts"]]
    if "://" not in (logdir := flags.get("logdir", "://")) and not f"{logdir}/".startswith(tuple(mounted)):
        yield f"the logdir {logdir} is on no volume, so traces will wait in the spool. Set {PREFIX}logdir-claim"
