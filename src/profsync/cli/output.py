"""Results go to stdout; progress, warnings and errors go to stderr. All text is made printable on the way."""

from __future__ import annotations

import dataclasses
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, Protocol, TextIO, TypeVar

import typer

from profsync.errors import Problem
from profsync.names import printable


class Result(Protocol):
    @property
    def error(self) -> Problem | None: ...


R = TypeVar("R", bound=Result)


def _write(stream: TextIO, line: str) -> None:
    encoding = stream.encoding or "utf-8"
    print(printable(line).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def say(line: str = "") -> None:
    _write(sys.stdout, line)


def say_json(value: object) -> None:
    print(json.dumps(value, default=dataclasses.asdict, indent=2), flush=True)


def say_table(header: Sequence[str], rows: Iterable[Sequence[str]], *, numeric: Sequence[int] = ()) -> None:
    """Print aligned columns; those listed in `numeric` align to the right."""
    table = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = (cell.rjust(widths[i]) if i in numeric else cell.ljust(widths[i]) for i, cell in enumerate(row))
        say("  ".join(cells).rstrip())


def note(line: str) -> None:
    _write(sys.stderr, line)


def warn(line: str) -> None:
    note(f"warning: {line}")


def complain(problem: Problem) -> None:
    note(f"error: {problem.message}")
    note(f"  fix  {problem.fix}")


def failure(subject: str, problem: Problem) -> None:
    """Report one of several things that were tried."""
    note(f"failed: {problem.message}" if subject in problem.message else f"failed: {subject}: {problem.message}")
    note(f"  fix  {problem.fix}")


def finish(result: R, as_json: bool, render: Callable[[R], None]) -> NoReturn:
    """Print a command's result, and exit with the status of its error."""
    if as_json:
        say_json(result)
    else:
        render(result)
    if result.error:
        complain(result.error)
    raise typer.Exit(result.error.code.exit_status if result.error else 0)


@contextmanager
def progress(description: str) -> Iterator[Callable[..., None]]:
    """Show a bar on a terminal. Yields `update(share, description=None)`; a share of None means unknown."""
    if not sys.stderr.isatty():
        yield lambda share, description=None: None
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns: list[Any] = [TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()]
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(printable(description), total=None)

        def update(share: float | None, description: str | None = None) -> None:
            bar.tasks[0].total = None if share is None else 1.0
            bar.update(task, completed=min(share or 0.0, 0.999), description=description and printable(description))

        yield update
