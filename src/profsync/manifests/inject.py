"""Adding the sidecar of patch.yaml to every model server in a stream of manifests."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml

from profsync.errors import UsageError
from profsync.manifests import sidecar, yaml_text
from profsync.manifests.sidecar import PREFIX
from profsync.workers.podspec import find_server

KINDS = ("Deployment", "StatefulSet", "DaemonSet")

Manifest = dict[str, Any]

_RENDER = "give manifests as kubectl takes them; render a template first"
_SKEW_OF_NOTE = 0.95  # Of the utilisation that the server alone would show.


@dataclass
class Outcome:
    """`notes` has a line for each workload. `warnings` are what the user should mend."""

    text: str = ""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def inject(text: str, defaults: Mapping[str, str], check_flags: Callable[..., None]) -> Outcome:
    """`defaults` are settings for workloads that lack their own. `check_flags` raises if `serve` would refuse them."""
    outcome, documents = Outcome(), _load(text)
    autoscalers = [each for each in _resources(documents) if each["kind"] == "HorizontalPodAutoscaler"]

    def add(workload: Manifest) -> str:
        template = workload["spec"]["template"]
        settings = {**defaults, **_settings(workload), **_settings(template)}
        wanted, container = settings.pop("inject", None), settings.pop("container", None)
        if wanted not in (None, "true", "false"):
            raise UsageError(f"{PREFIX}inject is {wanted!r}", 'write "true" or "false"')
        if wanted == "false":
            sidecar.remove(template)
            return f"left without it, as {PREFIX}inject asks"
        container = container or sidecar.server_beside(template)
        server = find_server(template["spec"], container, expected=bool(wanted), option=f"{PREFIX}container")
        if not server:
            return f'left alone: it shows no sign of TF Serving. If it is a server, annotate it {PREFIX}inject: "true"'
        added = sidecar.add(template, server, settings)
        check_flags(*added.flags)
        warnings = [*added.warnings, *_skews(workload, autoscalers)]
        outcome.warnings += [f"{_name(workload)}: {warning}" for warning in warnings]
        return f"the sidecar is beside the container {server.name}, for {added.worker}"

    return _change(text, documents, add, outcome)


def remove(text: str) -> Outcome:
    def take_out(workload: Manifest) -> str:
        return "the sidecar is removed" if sidecar.remove(workload["spec"]["template"]) else "it has no sidecar"

    return _change(text, _load(text), take_out, Outcome())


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
    for workload in _resources(changed):
        if workload["kind"] not in KINDS or not str(workload.get("apiVersion")).startswith("apps/"):
            continue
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
            share = sidecar.share_of_the_rest(workload["spec"]["template"]["spec"], resource)
            if 0 < share < _SKEW_OF_NOTE:
                yield (
                    f"its autoscaler counts the sidecar's request of {resource}, so a saturated server reads about "
                    f"{share:.0%}. Give it a metric of type ContainerResource, for the server's container"
                )
