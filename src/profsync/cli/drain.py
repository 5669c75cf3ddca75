"""`profsync drain`"""

from dataclasses import dataclass
from typing import Annotated

from profsync.cli import options, output
from profsync.errors import Code, Problem
from profsync.sidecar.drain import ask_to_drain
from profsync.units import parse_time
from profsync.workers.address import SIDECAR_PORT, parse_address


@dataclass(frozen=True)
class DrainResult:
    drained: bool
    error: Problem | None


def command(
    grace: options.Grace = "20s",
    listen: Annotated[
        str | None, options.setting("--listen", "The sidecar's own --listen, if several run here.", "HOST:PORT")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Have the sidecar in this container end its capture and ship all it has. Meant for a preStop hook."""
    address = parse_address(listen, "--listen", SIDECAR_PORT) if listen else None
    drained = ask_to_drain(address, parse_time(grace, "--grace"))
    late = Problem(
        Code.TIMED_OUT, f"the sidecar had not shipped everything after {grace}", "its log says what holds it up"
    )
    result = DrainResult(drained, None if drained else late)
    output.finish(result, as_json, lambda _: output.say("drained") if drained else None)
