"""`profsync explain`"""

from typing import Annotated

import typer

from profsync.analysis.present.manual import entries
from profsync.cli import output
from profsync.errors import UsageError


def command(code: Annotated[str, typer.Argument(metavar="CODE", help="A diagnosis, such as slow_op.")]) -> None:
    """Print the manual's entry for a diagnosis."""
    if code not in entries():
        raise UsageError(f"there is no diagnosis named {code}", f"name one of these: {', '.join(entries())}")
    for line in (code, "", *entries()[code].splitlines()):
        output.say(line)
