"""A command's `--help`: its options in groups, and then an example."""

from __future__ import annotations

from fnmatch import fnmatch
from typing import Any

from typer.core import TyperCommand

EXAMPLES = {
    "capture": (
        "--host localhost:8500 --duration 3s --label release=v2",
        "--pod deployment/serving --until-slower-than 100ms",
    ),
    "serve": ("--spool /tmp/tensorboard --logdir s3://bucket/logs --trigger 'p99>100ms'",),
    "inject": ("serving.yaml --image example.com/profsync:0.1.0 --logdir s3://bucket/logs",),
    "sync": ("s3://bucket/logs ./logs --watch",),
    "import": ("trace.json --logdir ./logs --name before-the-fix",),
    "convert": ("pod.xplane.pb pod.json.gz --start 1s --end 1.5s",),
    "ls": ("./logs --label release=v2",),
    "prune": ("./logs --keep 100 --older-than 30d --dry-run",),
    "report": ("latest", "after --against before --html report.html"),
    "explain": ("slow_op",),
    "doctor": ("--host localhost:8500 --logdir ./logs",),
    "view": ("./logs",),
    "drain": ("--grace 20s",),
}

# A flag means the same in every command, so it has one group. The others come first, as "Options".
_GROUPS = {
    "Waiting for a slow request": "until-slower-than give-up-after trace-share",
    "Finding the workers": "selector namespace port all-addresses sample container context",
    "What is recorded": "*-tracer-level attempts timeout max-duration cooldown metrics-url",
    "Sparing the worker": "max-growth max-pause despite-rejections take-over",
    "Through a sidecar": "sidecar sidecar-ca no-sidecar",
    "Capturing by itself": "trigger trigger-* notify-*",
    "The HTTP API and page": "listen token-file no-auth allow-host tls-* tensorboard-url",
    "Spool and shipping": "worker-spool spool-cap remove-shipped chrome-trace scan-every grace child-memory max-json-*",
    "TLS to the worker": "worker-tls worker-ca worker-cert worker-key worker-server-name",
}
_FEW_OPTIONS = 10  # Up to this many read best as one list.


def _group_of(flag: str) -> str:
    return next(
        (title for title, names in _GROUPS.items() if any(fnmatch(flag, f"--{name}") for name in names.split())),
        "Options",
    )


class GroupedHelp(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in ("Arguments", "Options", *_GROUPS)}
        parameters = self.get_params(ctx)
        for parameter in parameters:
            if record := parameter.get_help_record(ctx):
                group = _group_of(parameter.opts[0]) if len(parameters) > _FEW_OPTIONS else "Options"
                sections["Arguments" if parameter.param_type_name == "argument" else group].append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)
        with formatter.section("Example"):
            for example in EXAMPLES.get(self.name or "", ()):
                formatter.write(f"  profsync {self.name} {example}\n")  # Not wrapped, so that it can be pasted.
