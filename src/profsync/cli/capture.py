"""`profsync capture`"""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import Parameter, Signature
from typing import Annotated, Any, get_args

import typer

from profsync import names
from profsync.capturing.control import Control
from profsync.capturing.fleet import Fleet
from profsync.capturing.request import DEFAULTS, OPTIONS, TYPES, CaptureRequest, Topic, flag_of
from profsync.cli import options, output
from profsync.cli.options import setting
from profsync.errors import Code, UsageError
from profsync.logdir.layout import Run, join, zoom_to
from profsync.logdir.location import is_url
from profsync.results import CaptureResult, HostResult, HuntResult
from profsync.units import format_count, format_size, format_time

_LIKELY_SECONDS = 30
_WAYS = {
    "kubectl": "through kubectl",
    "reply": "from the worker's reply",
    "spool": "from the spool",
    "sidecar": "through the sidecar",
}
_GROWTH = {
    "process": "the server grew by {}",
    "node": "the server's node grew by {}",
    "nothing": "about {}, an estimate that can be far too low; --pod or a sidecar measures it",
}


def command(*, as_json: bool, no_sidecar: bool, **given: Any) -> None:
    """Profile running workers, and publish the trace to a logdir.

    Ctrl-C once ends the capture early and keeps the trace; twice cancels it. A sidecar's token is read from
    PROFSYNC_TOKEN.
    """
    if given["sidecar"] and no_sidecar:
        raise UsageError("--sidecar and --no-sidecar contradict each other", "give one of them")
    if (duration := given["duration"]).isdecimal() and 0 < int(duration) <= _LIKELY_SECONDS:
        output.warn(f"--duration {duration} is in milliseconds; for seconds, write {duration}s")
    given["host"], given["pod"] = given["host"] or (), given["pod"] or ()
    given["labels"] = names.parse_labels(given["labels"] or ())
    given["sidecar"] = given["sidecar"] or not no_sidecar
    with _steered() as control:
        result = Fleet(CaptureRequest(**given), control).capture()
    output.finish(result, as_json, lambda result: _render(result, control.notices))


def _options() -> Iterator[tuple[str, Any, Any]]:
    """The request's fields as options, topic by topic: each one's name, annotation and default."""
    for name in sorted(OPTIONS, key=lambda name: get_args(Topic).index(OPTIONS[name].topic)):
        if name in ("host", "pod", "labels"):
            yield name, Annotated[list[str] | None, requested(name)], None
        elif name == "sidecar":
            yield name, Annotated[str | None, requested(name)], None
            yield (
                "no_sidecar",
                Annotated[bool, setting("--no-sidecar", "Capture directly, even if one answers.")],
                False,
            )
        elif name != "token":  # Anyone on the machine can read a command line.
            kind, default = TYPES[name], DEFAULTS[name]
            if str in get_args(kind):
                kind, default = str | None, default and str(default)
            yield name, Annotated[kind, requested(name)], default
    yield "as_json", options.AsJson, False


def requested(name: str) -> Any:
    """The option for a field of a capture's request."""
    option, flag = OPTIONS[name], "--label" if name == "labels" else flag_of(name)
    if option.env:
        return setting(flag, option.help, option.metavar)
    return typer.Option(flag, help=option.help, metavar=option.metavar)


_PARAMETERS = [Parameter(name, Parameter.KEYWORD_ONLY, annotation=kind, default=to) for name, kind, to in _options()]
command.__annotations__ = {parameter.name: parameter.annotation for parameter in _PARAMETERS}
vars(command)["__signature__"] = Signature(_PARAMETERS)


@contextmanager
def _steered() -> Iterator[Control]:
    """Show progress, and turn signals into a stop and then a cancel."""
    control, done = Control(is_watched=sys.stderr.isatty()), threading.Event()

    def on_signal(number: int, frame: object) -> None:
        if not control.has_begun:
            raise KeyboardInterrupt
        if control.stopping:
            control.cancel(linger=1.5)
        else:
            control.stop()

    def show() -> None:
        told, warned = False, 0
        with output.progress(control.phase.text) as update:
            while not done.wait(0.1):
                update(control.phase.share, control.phase.text)
                for host, text in control.notices[warned:]:
                    output.warn(f"{host}: {text}")
                    warned += 1
                if control.stopping and not told:
                    output.note("ending early and keeping the trace; press Ctrl-C again to cancel")
                    told = True

    before = {number: signal.signal(number, on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    painter = threading.Thread(target=show, name="progress", daemon=True)
    painter.start()
    try:
        yield control
    finally:
        done.set()
        painter.join()
        for number, handler in before.items():
            signal.signal(number, handler)


def _render(result: CaptureResult, said: list[tuple[str, str]]) -> None:
    many = len(result.hosts) > 1
    for host in result.hosts:
        for warning in host.warnings:
            if (host.host, warning) not in said:
                output.warn(f"{host.host}: {warning}" if many else warning)
        if many and host.error and host.error != result.error and host.error.code is not Code.NO_SLOW_REQUEST:
            output.failure(host.host, host.error)
    kept = [host for host in result.hosts if host.error is None]
    if not kept:
        return
    output.say(f"captured the run {result.run}")
    for host in kept:
        _render_host(host)
    for logdir in dict.fromkeys(host.logdir or "" for host in kept):
        folder = join(logdir, Run("", result.run).folder)
        if is_url(logdir):
            output.say(f"  open    {names.command_line('view', logdir)}")
            output.say(f"  mirror  {names.command_line('sync', logdir, './logs', '--watch')}")
        elif os.path.isdir(folder):  # A sidecar's folder may be one in its own pod.
            output.say(f"  open    {names.command_line('view', logdir)}")
            output.say(f"  report  {names.command_line('report', folder)}")
        elif not any(host.trace_url for host in kept):
            output.say(f"  open    the Profile tab of the TensorBoard that reads {logdir}; --logdir also downloads it")


def _zoom_to_catch(hunt: HuntResult | None) -> str:
    if hunt and hunt.kept == "slow_request" and hunt.offset_ms is not None and hunt.worst_ms:
        return zoom_to(hunt.offset_ms, hunt.worst_ms)
    return ""


def _render_host(host: HostResult) -> None:
    events = "events not counted" if host.events is None else format_count(host.events, "event")
    output.say(f"  host    {host.host}: {events}, {_WAYS[host.via or 'spool']}")
    if memory := host.memory:
        room = f" of its room of {format_size(memory.room_bytes)}" if memory.room_bytes else ""
        output.say(f"  memory  {_GROWTH[memory.seen].format(format_size(memory.growth_bytes) + room)}")
    if host.pause_ms is not None:
        output.say(f"  pause   ending the window held the server up for {format_time(host.pause_ms / 1000)}")
    if host.trace_url:
        output.say(f"  open    {host.trace_url}{_zoom_to_catch(host.hunt)}")
    if hunt := host.hunt:
        caught = f"a request of {format_time((hunt.worst_ms or 0) / 1000)} at {hunt.offset_ms or 0:.1f} ms"
        if hunt.kept == "suspect":
            caught = f"a sign of trouble ({hunt.suspect}) at {hunt.offset_ms or 0:.1f} ms"
        elif hunt.kept == "unanalysed":
            caught = "a window that could not be analysed"
        windows = format_count(hunt.windows, "window")
        output.say(f"  caught  {caught}, after {windows}; tracing ran {hunt.traced_share:.0%} of the time")
        if hunt.verdict:
            output.say(f"  why     {hunt.verdict}")
