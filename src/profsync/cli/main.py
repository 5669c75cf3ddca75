"""The `profsync` program: picks the command, and turns every failure into a message and an exit status."""

from __future__ import annotations

import gc
import importlib
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Iterable
from typing import Annotated, Any, NoReturn

import typer

from profsync.cli import output
from profsync.cli.help import GroupedHelp
from profsync.errors import Code, Problem, problem_of, require_supported_platform
from profsync.version import __version__

# Each is a module of this package with a function named `command`.
COMMANDS = {
    "capture": "capture",
    "serve": "serve",
    "inject": "inject",
    "sync": "sync",
    "import": "import_",
    "convert": "convert",
    "ls": "ls",
    "prune": "prune",
    "report": "report",
    "explain": "explain",
    "doctor": "doctor",
    "view": "view",
    "drain": "drain",
}

_ENDING = (signal.SIGINT, signal.SIGTERM)
_EXIT_SECONDS = 3.0
_DEAF_SECONDS = 5.0

# Typer exports this base class only in releases that need Python 3.11.
ParseError: Any = next(base for base in typer.BadParameter.__mro__ if base.__name__ == "ClickException")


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
            app.command(name, cls=GroupedHelp)(importlib.import_module(f"profsync.cli.{COMMANDS[name]}").command)
    finally:
        gc.enable()
    return typer.main.get_command(app)


def run(args: list[str]) -> int:
    """Run one command line and return its exit status."""
    args = args or ["--help"]
    named = args[0] in COMMANDS
    try:
        require_supported_platform()
        with build([args[0]] if named else COMMANDS).make_context("profsync", list(args)) as context:
            context.command.invoke(context)
        return 0
    except typer.Exit as done:
        return done.exit_code
    except ParseError as error:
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


def _heed_signals() -> None:
    """Python runs a handler only in the main thread, and does not wake that for a signal which another thread got.

    So nudge it until it has answered. If it cannot, as when it is stuck on a hung mount, end the process.
    """
    nudges: list[int] = []
    signal.signal(signal.SIGURG, lambda number, frame: nudges.append(number))
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # As it is under nohup.
        signal.signal(signal.SIGHUP, lambda number, frame: None)
    arrivals, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    main_thread = threading.get_ident()

    def relay() -> None:
        unanswered, nudged, since = 0, 0, 0.0
        while True:
            # The kernel keeps a signal for a main thread that is stuck, until another thread unblocks it.
            signal.pthread_sigmask(signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING))
            ready, _, _ = select.select([arrivals], [], [], 0.1 if unanswered else 2)
            if len(nudges) > nudged:
                unanswered, nudged = 0, len(nudges)
            number = os.read(arrivals, 1)[0] if ready else None
            if number == signal.SIGHUP:  # A terminal that closes must leave no more behind than SIGTERM does.
                os.kill(os.getpid(), signal.SIGTERM)
            elif number in _ENDING:
                unanswered, since = unanswered + 1, time.monotonic()
            elif unanswered and not ready:
                # To a command with a handler of its own, one signal means: end early, but keep the work.
                may_lose_work = unanswered > 1 or signal.getsignal(signal.SIGTERM) is signal.default_int_handler
                if may_lose_work and time.monotonic() - since > _DEAF_SECONDS:
                    os._exit(Code.CANCELLED.exit_status)
                signal.pthread_kill(main_thread, signal.SIGURG)

    threading.Thread(target=relay, name="signals", daemon=True).start()


def main() -> NoReturn:
    # Unwind on SIGTERM as on Ctrl-C, so that temporary files are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its log repeats, less clearly, what profsync reports.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start a thread a core, and none is used.
    if sys.platform != "win32":  # There, `run` only refuses.
        _heed_signals()
    status = run(sys.argv[1:])
    last_resort = threading.Timer(_EXIT_SECONDS, os._exit, [status])  # Python waits for a pool's threads, hung or not.
    last_resort.daemon = True
    last_resort.start()
    gc.freeze()  # Or the exit would go through them all again.
    sys.exit(status)
