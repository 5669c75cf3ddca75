"""`profsync inject`"""

from __future__ import annotations

import codecs
import functools
import sys
from typing import Annotated

import typer

from profsync import limits
from profsync.cli import output
from profsync.errors import Code, ProfsyncError, UsageError
from profsync.units import format_size


def command(
    file: Annotated[str, typer.Argument(metavar="[FILE|-]", help="Manifests, in YAML or JSON. Default: stdin.")] = "-",
    image: Annotated[str | None, typer.Option("--image", metavar="IMAGE", help="The sidecar's image.")] = None,
    logdir: Annotated[
        str | None, typer.Option("--logdir", metavar="L", help="Where sidecars publish. Default: the ConfigMap's.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="For workloads with no annotation profsync/NAME. Repeatable."),
    ] = None,
    share_processes: Annotated[
        bool, typer.Option("--share-processes", help="Let the sidecar read the server's own memory and CPU.")
    ] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Fail if no workload gets a sidecar.")] = False,
    remove: Annotated[bool, typer.Option("--remove", help="Take the sidecar out again.")] = False,
) -> None:
    """Add the sidecar to the model servers in Kubernetes manifests, and print the result."""
    from profsync.manifests import inject

    if not image and not remove:
        raise UsageError("--image is missing", "build the Dockerfile, push the image, and give its name")
    defaults = {name: value for name, value in (("image", image), ("logdir", logdir)) if value}
    if share_processes:
        defaults["share-processes"] = "true"
    for setting in settings or ():
        name, equals, value = setting.partition("=")
        if not (name and equals):
            raise UsageError("--set needs a name and a value", "write it like --set spool-cap=2GiB")
        defaults[name] = value
    data = _read(file)
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"the input is not UTF-8, at byte {error.start}", "give YAML or JSON, in UTF-8") from error
    outcome = inject.remove(text) if remove else inject.inject(text, defaults, _check_flags)
    for note in outcome.notes:
        output.note(note)
    for warning in outcome.warnings:
        output.warn(warning)
    if strict and not (remove or outcome.sidecars):
        raise ProfsyncError(Code.NOT_FOUND, "no workload got a sidecar", "see the lines above, or leave out --strict")
    sys.stdout.buffer.write(codecs.BOM_UTF8 * data.startswith(codecs.BOM_UTF8) + outcome.text.encode())
    sys.stdout.buffer.flush()


def _read(file: str) -> bytes:
    if file == "-" and sys.stdin.isatty():
        raise UsageError("no manifests were given", "name a file, or pipe them in")
    with open(sys.stdin.fileno() if file == "-" else file, "rb", closefd=file != "-") as source:
        data = source.read(limits.MANIFEST_BYTES + 1)
    if len(data) > limits.MANIFEST_BYTES:
        message = f"the manifests are longer than the limit of {format_size(limits.MANIFEST_BYTES)}"
        raise ProfsyncError(Code.LIMIT_EXCEEDED, message, "give fewer at a time")
    return data


@functools.cache
def _check_flags(*flags: str) -> None:
    """A sidecar that refused its flags would keep its pod from serving, so its own parser reads them now."""
    from profsync.cli import main

    program = main.build(["serve"])
    for option in program.commands["serve"].params:
        option.envvar = None  # This machine's settings are not the pod's.
    try:
        with program.make_context("profsync", ["serve", "--check", *flags]) as context:
            context.command.invoke(context)
    except main.ParseError as error:
        fix = "a setting is one of inject's own, or an option of: profsync serve --help"
        raise UsageError(f"the sidecar would refuse a setting. {error.format_message()}", fix) from error
    except ProfsyncError as error:
        if error.code is not Code.MISSING_EXTRA:  # The image has them all.
            raise UsageError(f"the sidecar would refuse a setting: {error.message}", error.fix) from error
