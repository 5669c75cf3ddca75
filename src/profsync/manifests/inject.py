"""Adding the sidecar of patch.yaml to every model server in a stream of manifests."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import yaml

from profsync.errors import UsageError
from profsync.manifests import resources, sidecar, yaml_text
from profsync.manifests.resources import PREFIX
from profsync.workers.podspec import ServerContainer, find_server

KINDS = ("Deployment", "StatefulSet", "DaemonSet")

Manifest = dict[str, Any]

_RENDER = "give manifests as kubectl takes them; render a template first"
_ANNOTATE = f'annotate it {PREFIX}inject: "true"'
_OFFICIAL_VERSION = re.compile(r"(?:^|/)tensorflow/serving:(\d{1,4})\.(\d{1,4})")
_FIRST_TO_PROFILE = (2, 2)
_SKEW_OF_NOTE = 0.95  # Of the utilisation that the server alone would show.


@dataclass
class Outcome:
    """`notes` has a line for each workload. `warnings` are what the user should mend. `sidecars` were added."""

    text: str = ""
    sidecars: int = 0
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def inject(text: str, defaults: Mapping[str, str], check_flags: Callable[..., None]) -> Outcome:
    """`defaults` are settings for workloads that lack their own. `check_flags` raises if `serve` would refuse them."""
    outcome, documents = Outcome(), _load(text)
    autoscalers = [each for each in _resources(documents) if each["kind"] == "HorizontalPodAutoscaler"]

    def add(workload: Manifest) -> str:
        template = workload["spec"]["template"]
        settings = {**defaults, **_settings(workload), **_settings(template)}
        wanted, container = sidecar.switch("inject", settings.pop("inject", None)), settings.pop("container", None)
        if wanted is False:
            sidecar.remove(template)
            return f"left without it, as {PREFIX}inject asks"
        container = container or sidecar.server_beside(template)
        name, option = str(_metadata(workload).get("name")), f"{PREFIX}container"
        server = find_server(template["spec"], container, expected=bool(wanted), option=option, workload=name)
        if not server:
            return f"left alone: it shows no sign of a model server. If it is one, {_ANNOTATE}"
        if not (wanted or sidecar.is_in(template)) and (obstacle := _obstacle(workload, server)):
            outcome.warnings.append(f"{_name(workload)}: {obstacle}. To add the sidecar all the same, {_ANNOTATE}")
            return "left alone"
        added = sidecar.add(template, server, settings)
        check_flags(*added.flags)
        warnings = [*added.warnings, *_old_api(workload), *_skews(workload, autoscalers)]
        outcome.warnings += [f"{_name(workload)}: {warning}" for warning in warnings]
        outcome.sidecars += 1
        return f"the sidecar is beside the container {server.name}, for {added.worker}"

    outcome.warnings += _servers_out_of_reach(documents)
    return _change(text, documents, add, outcome)


def remove(text: str) -> Outcome:
    def take_out(workload: Manifest) -> str:
        return "the sidecar is removed" if sidecar.remove(workload["spec"]["template"]) else "it has no sidecar"

    return _change(text, _load(text), take_out, Outcome())


def _is_workload(resource: Manifest) -> bool:
    group = str(resource.get("apiVersion")).partition("/")[0]
    if (group, resource["kind"]) == ("argoproj.io", "Rollout"):
        return isinstance(spec := resource.get("spec"), dict) and "workloadRef" not in spec  # That has its pods.
    return group in ("apps", "extensions") and resource["kind"] in KINDS


def _obstacle(workload: Manifest, server: ServerContainer) -> str | None:
    """Why a sidecar would roll this server's pods for nothing, or worse."""
    if owner := _controller(workload):
        return (
            f"{owner} owns it and would put it back, so its pods would roll for nothing. "
            "Add the sidecar through the owner, or capture with --pod"
        )
    if workload["kind"] == "Rollout":
        return "an Argo Rollouts that predates native sidecars leaves such pods stuck in Init, so check yours first"
    version = _OFFICIAL_VERSION.search(server.image)
    if version and (int(version[1]), int(version[2])) < _FIRST_TO_PROFILE:
        return f"TF Serving {version[1]}.{version[2]} is too old to profile. Upgrade it to 2.2 or later"
    return None


def _controller(resource: Manifest) -> str | None:
    owners = _metadata(resource).get("ownerReferences") or []
    return next((f"{owner['kind']}/{owner['name']}" for owner in owners if owner.get("controller")), None)


def _old_api(workload: Manifest) -> Iterator[str]:
    if workload["kind"] in KINDS and workload["apiVersion"] != "apps/v1":
        yield f"no cluster that can run the sidecar takes {workload['apiVersion']}. Write apps/v1, with a spec.selector"


def _servers_out_of_reach(documents: list[Any]) -> Iterator[str]:
    """Those in other kinds of resource, such as a bare Pod or a Knative Service."""
    for resource in _resources(documents):
        with suppress(UsageError, AttributeError, KeyError, TypeError):  # Its schema is its own.
            if _is_workload(resource) or _controller(resource):
                continue
            if any(find_server(spec, expected=False) for spec in _pod_specs(resource.get("spec"))):
                advice = "Add the sidecar's patch by hand, or capture with --pod"
                yield f"{_name(resource)}: it has a model server, but inject does not change this kind. {advice}"


def _pod_specs(value: Any) -> Iterator[Manifest]:
    if isinstance(value, dict) and "containers" in value:
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _pod_specs(part)


def _load(text: str) -> list[Any]:
    try:
        documents = yaml_text.load(text)
    except yaml.MarkedYAMLError as error:
        where = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"the input is not YAML or JSON{where}: {error.problem}", _RENDER) from error
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"the input is not YAML or JSON: {str(error).splitlines()[0]}", _RENDER) from error
    if not any(_resources(documents)) and not any(isinstance(each, dict) and "items" in each for each in documents):
        raise UsageError("the input has no Kubernetes manifest", "check the file, or the command before the pipe")
    return documents


def _resources(documents: Any) -> Iterator[Manifest]:
    for document in documents if isinstance(documents, list) else []:
        if isinstance(document, dict) and isinstance(document.get("kind"), str):
            yield from _resources(document.get("items")) if document["kind"].endswith("List") else [document]


def _change(text: str, documents: list[Any], change: Callable[[Manifest], str], outcome: Outcome) -> Outcome:
    changed = _unshared(documents)
    for workload in filter(_is_workload, _resources(changed)):
        try:
            outcome.notes.append(f"{_name(workload)}: {change(workload)}")
        except UsageError as error:
            raise UsageError(f"{_name(workload)}: {error.message}", error.fix) from error
        except (AttributeError, KeyError, TypeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else "one of its fields is of the wrong kind"
            fix = "give whole manifests, not patches, and check them with: kubectl apply --dry-run=server -f FILE"
            raise UsageError(f"{_name(workload)} is not a valid workload: {cause}", fix) from error
    try:
        outcome.text = yaml_text.rewrite(text, documents, changed)
    except yaml_text.Unwritable as error:
        fix = "pass it through this first: kubectl create --dry-run=client -o yaml -f FILE"
        raise UsageError("the input's YAML is laid out in a way that cannot be edited safely", fix) from error
    if not outcome.notes:
        outcome.warnings.append(f"the input has no {', '.join(KINDS[:-1])} or {KINDS[-1]}")
    return outcome


def _unshared(value: Any) -> Any:
    """A copy. Through a YAML alias, a part of one workload may be another's too, and deepcopy would keep it so."""
    if isinstance(value, dict):
        return {key: _unshared(item) for key, item in value.items()}
    return [_unshared(item) for item in value] if isinstance(value, list) else value


def _metadata(resource: Manifest) -> Manifest:
    return metadata if isinstance(metadata := resource.get("metadata"), dict) else {}


def _name(workload: Manifest) -> str:
    return f"{workload['kind'].lower()}/{_metadata(workload).get('name')}"


def _settings(resource: Manifest) -> dict[str, str]:
    annotations = _metadata(resource).get("annotations") or {}
    settings = {key.removeprefix(PREFIX): value for key, value in annotations.items() if key.startswith(PREFIX)}
    for name, value in settings.items():
        if not isinstance(value, str):
            raise UsageError(f"{PREFIX}{name} is not text, which Kubernetes refuses", "put its value in quotes")
    return settings


def _skews(workload: Manifest, autoscalers: list[Manifest]) -> Iterator[str]:
    """An autoscaler's utilisation is of the whole pod's requests, and the sidecar's lie mostly idle."""
    for autoscaler in autoscalers:
        spec = autoscaler.get("spec") or {}
        target = spec.get("scaleTargetRef") or {}
        if (target.get("kind"), target.get("name")) != (workload["kind"], _metadata(workload).get("name")):
            continue
        if _metadata(autoscaler).get("namespace") != _metadata(workload).get("namespace"):
            continue
        metrics = [each["resource"] for each in spec.get("metrics") or [] if each.get("type") == "Resource"]
        watched = [each["name"] for each in metrics if each.get("target", {}).get("type") == "Utilization"]
        for resource in watched if spec.get("metrics") else ["cpu"]:
            share = resources.share_of_the_rest(workload["spec"]["template"]["spec"], resource)
            if 0 < share < _SKEW_OF_NOTE:
                yield (
                    f"its autoscaler counts the sidecar's request of {resource}, so a saturated server reads about "
                    f"{share:.0%}. Give it a metric of type ContainerResource, for the server's container"
                )
