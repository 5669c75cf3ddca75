"""The public surface, pinned in surface.json. Programs depend on it, so names may be added but never changed.

After adding one: `.venv/bin/python -m tests.test_surface` rewrites that file.
"""

import dataclasses
import inspect
import json
import sys
import typing
from pathlib import Path

import pytest

import profsync
from profsync import annotate, asgi
from profsync.cli.drain import DrainResult
from profsync.cli.ls import RunList
from profsync.cli.main import COMMANDS, build
from profsync.logdir.prune import PruneResult
from profsync.logdir.receipts import Receipt, Slot, Tombstone
from profsync.results import DoctorResult
from tests.support.folders import RUN, put, snapshot
from tests.support.processes import Sidecar, run, run_profsync
from tests.support.traces import FIXTURES

PINNED = Path(__file__).with_name("surface.json")
BODIES = json.loads(PINNED.read_text())["bodies"]
PRINTED = [profsync.CaptureResult, profsync.SyncResult, profsync.ConvertResult, profsync.Report]
PRINTED += [RunList, PruneResult, DoctorResult, DrainResult, Receipt, Tombstone, Slot]


def keys_of(kind, prefix=""):
    if dataclasses.is_dataclass(kind):
        for name, inner in typing.get_type_hints(kind).items():
            yield prefix + name
            yield from keys_of(inner, f"{prefix}{name}.")
    for inner in typing.get_args(kind):
        yield from keys_of(inner, prefix)


def parameters_of(value):
    names = inspect.signature(value).parameters if inspect.isfunction(value) else ()
    return " ".join(name for name in names if not name.startswith("_"))


def in_pinned_order(body, keys):
    """A JSON object's keys have no order, so a change in it is none."""
    pinned = BODIES.get(body, "").split()
    return " ".join(sorted(keys, key=[*pinned, *keys].index))


def surface(folder):
    with Sidecar(folder / "spool", folder / "logs") as sidecar:
        schema = sidecar.http.get("/openapi.json").json()
    bodies = ("CaptureRequest", "CaptureList", "RunPage", "Health", "ProblemDetails", "Status")
    bodies += ("WorkerStatus", "SpoolStatus", "BacklogStatus", "TriggerStatus", "RecentError")
    return {
        "commands": {
            name: [" ".join(filter(None, [*option.opts, option.envvar])) for option in command.params]
            for name, command in build(COMMANDS).commands.items()
        },
        "exit statuses": {code.value: code.exit_status for code in profsync.Code},
        "json": {kind.__name__: " ".join(keys_of(kind)) for kind in PRINTED},
        "routes": {
            f"{method.upper()} {path}": " ".join(parameter["name"] for parameter in operation.get("parameters", ()))
            for path, operations in schema["paths"].items()
            for method, operation in operations.items()
        },
        "bodies": {name: in_pinned_order(name, schema["components"]["schemas"][name]["properties"]) for name in bodies},
        "python": {name: parameters_of(getattr(profsync, name)) for name in profsync.__all__},
        "annotate": {name: parameters_of(getattr(annotate, name)) for name in annotate.__all__},
        "asgi": {name: parameters_of(getattr(asgi, name)) for name in asgi.__all__},
    }


def test_the_public_surface_is_as_pinned(tmp_path):
    assert surface(tmp_path) == json.loads(PINNED.read_text())


def test_a_run_stored_with_receipt_version_1_opens_whole_and_is_not_rewritten(logs, tmp_path):
    for stored in (FIXTURES / "run-v1").iterdir():
        put(logs, f"{RUN}/{stored.name}", stored.read_bytes())
    before = snapshot(logs)
    assert (profsync.sync(logs, logs).unchanged, snapshot(logs)) == (1, before)
    profsync.sync(logs, tmp_path / "mirror")
    (found,) = run_profsync("ls", tmp_path / "mirror", "--json").json["runs"]
    assert (found["labels"], found["events"], found["time"]) == ({"model": "v2"}, 3, "2026-12-25T09:05:09.000Z")
    assert [(file["name"], file["derived"]) for file in found["hosts"][0]["files"] if file["sha256"]] == [
        ("pod-a.trace.json.gz", False),
        ("pod-a.xplane.pb", True),
    ]


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("profsync", "grpc numpy typer msgspec google httpx"),
        ("profsync.cli.sync", "grpc numpy fastapi httpx watchdog obstore rich"),
        ("profsync.cli.capture", "numpy fastapi httpx watchdog obstore lightkube rich"),
        ("profsync.sidecar.process", "numpy jinja2 obstore lightkube httpx"),
    ],
)
def test_a_part_imports_only_what_it_uses(module, unwanted):
    loaded = run([sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"]).stdout.split()
    assert set(unwanted.split()) & {name.partition(".")[0] for name in loaded if name != "google"} == set()


if __name__ == "__main__":
    import tempfile

    with tempfile.TemporaryDirectory() as scratch:
        PINNED.write_text(json.dumps(surface(Path(scratch)), indent=1) + "\n")
