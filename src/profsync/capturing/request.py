"""The one schema of a capture, from which the command's options, the Python function and the HTTP body come."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, cast, get_args

from profsync import limits, names
from profsync.errors import UsageError
from profsync.logdir.location import Location
from profsync.spool.captures import DEFAULT_SPOOL
from profsync.units import format_size, format_time, parse_share, parse_size, parse_time
from profsync.workers.address import Tls, check_http_url
from profsync.workers.base import Levels
from profsync.workers.discovery import parse_resource

Time = str | timedelta
Topic = Literal["capture", "hunt", "fleet", "sidecar", "worker"]

# A request across a window's edge leaves no trace. At ten times its length, about nine in ten fall inside.
_WINDOW_PER_THRESHOLD = 10
_SHORTEST_WINDOW = 1.0
_DAY = limits.HUNT_SECONDS
_AS_TEXT: dict[str, Callable[[float], str]] = {"time": "{:f}ms".format, "share": "{:%}".format, "size": str}


@dataclass(frozen=True)
class Option:
    """What there is to know of a field beyond its name, type and default."""

    help: str
    metavar: str | None = None
    _: KW_ONLY
    topic: Topic = "capture"
    env: bool = False  # The command also reads it from PROFSYNC_NAME.
    sent: bool = False  # It is part of the HTTP body, and so goes to a sidecar.
    unit: Literal["time", "share", "size"] | None = None  # Its limits are then in seconds, a fraction or bytes.
    least: float | None = None
    most: float | None = None
    of_longest: float | None = None  # The most is this part of --max-duration.
    unset: float | None = None  # What None stands for.

    def most_for(self, longest: float) -> float | None:
        return self.of_longest * longest if self.of_longest else self.most


def _time(help: str, *, least: float = 0.001, **details: Any) -> Option:
    return Option(help, "TIME", unit="time", least=least, **details)


def _level(help: str, most: int) -> Option:
    return Option(help, f"0-{most}", sent=True, least=0, most=most)


def _tls(help: str, metavar: str | None = "PEM") -> Option:
    return Option(help, metavar, topic="worker", env=True)


@dataclass(frozen=True)
class Hunt:
    """Wait for a request slower than `threshold`, tracing `share` of the time. Times are in seconds."""

    threshold: float
    give_up_after: float
    share: float


@dataclass(frozen=True, repr=False)  # A repr would show the token.
class CaptureRequest:
    """The fields hold what the user gave, and making a request checks them. The properties are what they mean."""

    host: Annotated[
        str | Sequence[str], Option("A worker's gRPC address, or its http:// URL. Repeatable.", "HOST:PORT", env=True)
    ] = ()
    _: KW_ONLY
    pod: Annotated[
        str | Sequence[str], Option("A pod, or deployment/NAME, to reach through kubectl. Repeatable.", "NAME")
    ] = ()
    duration: Annotated[
        Time | float, _time("How long to record; a bare number is in ms.", env=True, sent=True, of_longest=1)
    ] = 3000
    logdir: Annotated[
        Location | None, Option("A folder or bucket URL. Default: the sidecar's own, else ./logs.", "L", env=True)
    ] = None
    name: Annotated[str | None, Option("The run's name. Default: the time and a few letters.", "RUN", sent=True)] = None
    labels: Annotated[Mapping[str, str] | None, Option("Record a label. Repeatable.", "K=V", sent=True)] = None
    spool: Annotated[Location, Option("A folder that the worker can write too.", "DIR", env=True)] = DEFAULT_SPOOL
    worker_spool: Annotated[
        str | None, Option("The spool as the worker sees it, if that differs.", "DIR", env=True)
    ] = None
    attempts: Annotated[
        int,
        Option("Windows to try while they come back empty.", "N", env=True, sent=True, least=1, most=limits.ATTEMPTS),
    ] = 3
    chrome_trace: Annotated[
        bool, Option("Also derive trace.json.gz, for old viewers and Perfetto.", env=True, sent=True)
    ] = False
    host_tracer_level: Annotated[int, _level("Requests and ops need 2.", 3)] = 2
    device_tracer_level: Annotated[int, _level("1 traces GPUs and TPUs.", 1)] = 1
    python_tracer_level: Annotated[int, _level("1 traces Python calls, at a cost.", 1)] = 0
    timeout: Annotated[
        Time | None,
        _time("How long the worker may collect. Default: 30s and ten windows.", env=True, sent=True, most=_DAY),
    ] = None
    max_duration: Annotated[Time, _time("Refuse longer captures.", env=True)] = f"{limits.CAPTURE_SECONDS:.0f}s"
    max_growth: Annotated[
        str | None,
        Option(
            "End the window before the worker grows by more. Default: what its limit or its machine leaves.",
            "SIZE",
            env=True,
            sent=True,
            unit="size",
            least=limits.MIB,
            most=100_000 * limits.GIB,
        ),
    ] = None
    max_pause: Annotated[
        Time | None,
        _time(
            "The longest that ending a window may freeze a server. Default: 2s for an LLM, 1s for the middleware.",
            env=True,
            sent=True,
            most=_DAY,
        ),
    ] = None
    take_over: Annotated[bool, Option("First end a window that someone left open on an LLM server.", sent=True)] = False
    despite_rejections: Annotated[
        bool, Option("Record on, even while the server is out of threads and rejects calls.", env=True, sent=True)
    ] = False

    sidecar: Annotated[
        str | bool, Option("Capture through the sidecar at this URL.", "URL", topic="sidecar", env=True)
    ] = True
    sidecar_ca: Annotated[Path | None, Option("The CA of sidecars that use TLS.", "PEM", topic="sidecar", env=True)] = (
        None
    )
    token: Annotated[str | None, Option("The sidecars' token.", topic="sidecar")] = None

    worker_tls: Annotated[bool, _tls("Use TLS to the worker. The next four options imply it.", None)] = False
    worker_ca: Annotated[Path | None, _tls("The CA that signed the worker's certificate.")] = None
    worker_cert: Annotated[Path | None, _tls("profsync's own certificate, for mutual TLS.")] = None
    worker_key: Annotated[Path | None, _tls("The key of --worker-cert.")] = None
    worker_server_name: Annotated[str | None, _tls("The name on the worker's certificate.", "NAME")] = None
    api_key_file: Annotated[
        Path | None, Option("Holds the key of an HTTP worker; or set PROFSYNC_API_KEY.", "F", topic="worker", env=True)
    ] = None

    selector: Annotated[str | None, Option("Profile the ready pods with these labels.", "K=V", topic="fleet")] = None
    namespace: Annotated[str | None, Option("The pods' namespace.", "N", topic="fleet")] = None
    context: Annotated[str | None, Option("kubectl's context.", "X", topic="fleet")] = None
    container: Annotated[str | None, Option("The server's container, if it is not found.", "C", topic="fleet")] = None
    port: Annotated[
        int | None,
        Option(
            "The workers' port. Default: what a pod's spec says, else 8500.", "N", topic="fleet", least=1, most=65535
        ),
    ] = None
    all_addresses: Annotated[
        bool, Option("Profile every address of each --host, as of a headless Service.", topic="fleet")
    ] = False
    sample: Annotated[int | None, Option("Profile only this many, chosen at random.", "N", topic="fleet", least=1)] = (
        None
    )

    until_slower_than: Annotated[
        Time | None,
        _time(
            "Hunt: keep only a window with a request this slow.", topic="hunt", sent=True, least=1e-6, of_longest=0.5
        ),
    ] = None
    give_up_after: Annotated[
        Time | None, _time("End the hunt. Default: 5m.", topic="hunt", sent=True, most=_DAY, unset=300)
    ] = None
    trace_share: Annotated[
        str | None,
        Option(
            "Trace only this share of the hunt. Default: 100%.",
            "PERCENT",
            topic="hunt",
            sent=True,
            unit="share",
            least=0.001,
            most=1,
            unset=1,
        ),
    ] = None

    metrics_url: Annotated[
        str | None,
        Option("The server's Prometheus page, to store its change. {host} is each worker's.", "URL", topic="worker"),
    ] = None

    def __post_init__(self) -> None:
        names.check_name(self.run, "the run name")
        names.check_labels(self.run_labels)
        for name, option in OPTIONS.items():
            if option.least is not None and (number := self._number(name)) is not None:
                _check_limits(name, number, option.least, option.most_for(self._longest))
        hunt_settings = self.give_up_after is not None or self.trace_share is not None
        pods = self.pods
        many_pods = self.selector or not all(pod.startswith("pod/") for pod in pods)
        one_worker = not (many_pods or self.all_addresses or len(self.hosts) + len(pods) > 1)
        for wrong, message, fix in (
            (
                self.sidecar_url and (pods or not one_worker),
                "--sidecar stands for one worker",
                "leave it out: each worker's own sidecar is found anyway",
            ),
            (
                self.metrics_url and "{host}" not in self.metrics_url and not one_worker,
                "--metrics-url names one page, but there are several workers",
                "write {host} in it where each worker's own address goes",
            ),
            (
                (self.namespace or self.context or self.container) and not (self.selector or pods),
                "--namespace, --context and --container have no effect without --selector or --pod",
                "add --pod deployment/serving",
            ),
            (
                hunt_settings and not self.hunt,
                "--give-up-after and --trace-share belong to a hunt",
                "add --until-slower-than 100ms",
            ),
            (
                self.hunt and self.host_tracer_level < 2,
                "requests are not traced below host level 2",
                "leave out --host-tracer-level",
            ),
        ):
            if wrong:
                raise UsageError(message, fix)
        if self.metrics_url:
            check_http_url(self.metrics_url, "--metrics-url")

    @classmethod
    def from_body(cls, body: Mapping[str, Any], longest: float) -> "CaptureRequest":
        """Read an HTTP body for a sidecar whose --max-duration is `longest`."""
        hunting = body.get(body_key("until_slower_than")) is not None
        given: dict[str, Any] = {}
        for name, option in OPTIONS.items():
            if option.sent and (value := body.get(body_key(name))) is not None and (hunting or option.topic != "hunt"):
                unit = option.unit
                given[name] = _AS_TEXT[unit](value) if unit else value
        if hunting:
            given["host_tracer_level"] = max(given.get("host_tracer_level", 2), 2)
        return cls(**given, max_duration=timedelta(seconds=longest))

    def body(self) -> dict[str, Any]:
        """What a sidecar is sent. A flag that is off is left out, as an older sidecar may not know it."""
        given = vars(self) | {"name": self.run, "labels": self.run_labels}
        return {
            body_key(name): body_number(name, self._number(name) or 0) if option.unit else given[name]
            for name, option in OPTIONS.items()
            if option.sent and given[name] is not None and given[name] is not False
        }

    @cached_property
    def run(self) -> str:
        return names.new_run_name() if self.name is None else self.name

    @property
    def run_labels(self) -> dict[str, str]:
        return {key: str(value) for key, value in (self.labels or {}).items()}

    @property
    def hosts(self) -> list[str]:
        """Commas part them too, as in TensorBoard's own dialog."""
        return [
            part for given in ([self.host] if isinstance(self.host, str) else self.host) for part in given.split(",")
        ]

    @property
    def pods(self) -> list[str]:
        given = [self.pod] if isinstance(self.pod, str) else self.pod
        return [parse_resource(part) for text in given for part in text.split(",")]

    @property
    def growth_limit(self) -> int | None:
        return cast(int | None, self._number("max_growth"))

    @property
    def pause_limit(self) -> float | None:
        return self._number("max_pause")

    @property
    def sidecar_url(self) -> str | None:
        return self.sidecar if isinstance(self.sidecar, str) else None

    @property
    def sidecar_token(self) -> str | None:
        token = (self.token or os.environ.get("PROFSYNC_TOKEN", "")).strip()
        if not token.isprintable():  # An HTTP client's own complaint would quote it.
            raise UsageError("PROFSYNC_TOKEN holds a line break or a control character", "set it to the token alone")
        return token or None

    @property
    def tls(self) -> Tls | None:
        files = (self.worker_ca, self.worker_cert, self.worker_key)
        return Tls.from_options(self.worker_tls, *files, self.worker_server_name)

    @property
    def levels(self) -> Levels:
        return Levels(self.host_tracer_level, self.device_tracer_level, self.python_tracer_level)

    @cached_property
    def hunt(self) -> Hunt | None:
        if self.until_slower_than is None:
            return None
        return Hunt(*(self._number(name) or 0 for name in ("until_slower_than", "give_up_after", "trace_share")))

    @cached_property
    def window(self) -> float:
        """The length of each window, in seconds. A hunt shortens those that would take too much memory."""
        if self.hunt is None:
            return self._number("duration") or 0
        threshold = self.hunt.threshold
        grown = min(threshold * _WINDOW_PER_THRESHOLD, max(limits.CAPTURE_WARNING_SECONDS, 2 * threshold))
        return min(max(grown, _SHORTEST_WINDOW), self._longest)

    @cached_property
    def collect_timeout(self) -> float:
        """Collecting a busy window has taken as long again as the window itself."""
        return self._number("timeout") or 30 + 10 * self.window

    def for_receipt(self, seconds: float) -> dict[str, Any]:
        return {
            "duration_ms": round(seconds * 1000),
            "host_tracer_level": self.host_tracer_level,
            "device_tracer_level": self.device_tracer_level,
            "python_tracer_level": self.python_tracer_level,
        } | ({"until_slower_than_ms": round(self.hunt.threshold * 1000, 3)} if self.hunt else {})

    @property
    def _longest(self) -> float:
        return self._number("max_duration") or 0

    def _number(self, name: str) -> float | None:
        value, option = getattr(self, name), OPTIONS[name]
        if value is None:
            return option.unset
        if option.unit == "time":
            return parse_time(value, flag_of(name), bare_ms=name == "duration")
        if option.unit == "size":
            return parse_size(value, flag_of(name))
        return parse_share(value, flag_of(name)) if option.unit == "share" else cast(int, value)


OPTIONS: dict[str, Option] = {field.name: get_args(field.type)[1] for field in fields(CaptureRequest)}
TYPES: dict[str, Any] = {field.name: get_args(field.type)[0] for field in fields(CaptureRequest)}
DEFAULTS: dict[str, Any] = {field.name: field.default for field in fields(CaptureRequest)}


def read_api_key(file: Path | None) -> str | None:
    """Read at each connection, so that a rotated key takes effect."""
    try:
        key = (Path(file).read_text("utf-8-sig") if file else os.environ.get("PROFSYNC_API_KEY", "")).strip()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "it is not text")
        raise UsageError(f"cannot read {file}: {cause}", "give --api-key-file a file that holds the key") from error
    if not (key.isascii() and key.isprintable()):  # An HTTP client's own complaint would quote it.
        raise UsageError("the API key holds a line break or another odd character", "give the key alone")
    return key or None


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def body_key(name: str) -> str:
    return name + {"time": "_ms", "size": "_bytes"}.get(OPTIONS[name].unit or "", "")


def body_number(name: str, number: float) -> float:
    """A body's times are in milliseconds, and whole ones unless less than one is allowed."""
    option = OPTIONS[name]
    if option.unit != "time":
        return number
    return round(number * 1000) if (option.least or 0) >= 0.001 else round(number * 1000, 6)


def _check_limits(name: str, number: float, least: float, most: float | None) -> None:
    if least <= number <= (number if most is None else most):
        return
    option = OPTIONS[name]
    show = {"time": format_time, "share": "{:.1%}".format, "size": format_size, None: "{}".format}[option.unit]
    allowed = f"{show(least)} or more" if most is None else f"from {show(least)} to {show(most)}"
    hint = ", or raise --max-duration, on a sidecar too" if option.of_longest and number > least else ""
    raise UsageError(f"{flag_of(name)} is {show(number)}, which is outside its limits", f"give {allowed}{hint}")
