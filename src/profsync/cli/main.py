"""The `profsync` program: picks the command, and turns every failure into a message and an exit status."""

from __future__ import annotations

import gc
import importlib
import os
import signal
import sys
from collections.abc import Iterable
from typing import Annotated, Any, NoReturn

import typer

from profsync import __version__
from profsync.cli import output
from profsync.errors import Code, Problem, problem_of

# Each is a module of this package with a function named `command`.
COMMANDS = {
    "capture": "capture",
    "serve": "serve",
    "sync": "sync",
    "import": "import_",
    "convert": "convert",
    "ls": "ls",
    "prune": "prune",
    "report": "report",
    "doctor": "doctor",
    "view": "view",
    "drain": "drain",
}

# Typer exports this base class only in releases that need Python 3.11.
_ParseError: Any = next(base for base in typer.BadParameter.__mro__ if base.__name__ == "ClickException")


def _print_version(wanted: bool) -> None:
    if wanted:
        output.say(f"profsync {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Get a profile off a serving pod and into TensorBoard, and learn why the slow requests were slow."""


def build(names: Iterable[str]) -> Any:
    """Build the parser for these commands alone, so that one command does not import what the others need."""
    app = typer.Typer(
        add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]}
    )
    app.callback()(_root)
    gc.disable()  # Imports make many objects and no garbage.
    try:
        for name in names:
            app.command(name)(importlib.import_module(f"profsync.cli.{COMMANDS[name]}").command)
    finally:
        gc.enable()
    return typer.main.get_command(app)


def run(args: list[str]) -> int:
    """Run one command line and return its exit status."""
    args = args or ["--help"]
    named = args[0] in COMMANDS
    try:
        with build([args[0]] if named else COMMANDS).make_context("profsync", list(args)) as context:
            context.command.invoke(context)
        return 0
    except typer.Exit as done:
        return done.exit_code
    except _ParseError as error:
        problem = Problem(Code.USAGE, error.format_message(), f"see: profsync {args[0] + ' ' if named else ''}--help")
    except KeyboardInterrupt:
        problem = Problem(Code.CANCELLED, "cancelled", "run the command again")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the flush at exit fails too.
        return 1
    except Exception as error:
        problem = problem_of(error)
    if "--json" in args:
        output.say_json({"error": problem})
    output.complain(problem)
    return problem.code.exit_status


def main() -> NoReturn:
    # Unwind on SIGTERM as on Ctrl-C, so that temporary files are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its log repeats, less clearly, what profsync reports.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start a thread a core, and none is used.
    status = run(sys.argv[1:])
    gc.freeze()  # Or the exit would go through them all again.
    sys.exit(status)
