"""TF Serving's Prometheus page: reading it, and what changed on it over a window. docs/storage.md has the format."""

from __future__ import annotations

import math
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from profsync.limits import MIB, NAME_LENGTH

DEFAULT_PATH = "/monitoring/prometheus/metrics"
DEFAULT_PORT = 8501
RECEIPT_KEY = "server_metrics"
# The latency histogram's upper bounds, in seconds.
BOUNDS = tuple(10e-6 * 1.8**power for power in range(33))

# For each series, the count of requests up to each bound in seconds.
Histograms = dict[str, dict[float, float]]

_PAGE_BYTES = 16 * MIB
# A client can make up model names, and each gets a series of failures.
_MOST_KEPT = 32

_CALLS = "serving:request_count"
_REQUEST = "serving:request_latency"
_RUNTIME = "serving:runtime_latency"
_QUEUE = "serving:batching_session:queuing_latency"
_LOADS = "cc:saved_model:load_attempt_count"
_LOAD_TIME = "cc:saved_model:load_latency"
_BUILDS = "core:graph_build_calls"
_BUILD_TIME = "core:graph_build_time_usecs"
_OPTIMISATION_TIME = "core:graph_optimization_usecs"
_READ = (_CALLS, _REQUEST, _RUNTIME, _QUEUE, _LOADS, _LOAD_TIME, _BUILDS, _BUILD_TIME, _OPTIMISATION_TIME)

# Prometheus' own parser refuses this page: TF Serving does not escape a newline in a label.
_LABEL = r'(\w+)="((?:[^"\\]|\\.)*)"'
_SAMPLE = rf"(?m)^:tensorflow:(?P<name>(?:{'|'.join(_READ)})(?:_bucket|_sum)?)\{{(?P<labels>(?:{_LABEL},?)*)\}} (\S+)"

_Labels = frozenset[tuple[str, str]]
_Samples = dict[str, dict[_Labels, float]]


@dataclass(frozen=True)
class Total:
    """`count` calls took `ms` together, give or take `error_ms`: the page rounds its sums to six digits."""

    count: int = 0
    ms: float = 0.0
    error_ms: float = 0.0


@dataclass(frozen=True)
class Bucket:
    """`count` requests took between the two times. The last bucket has no upper end."""

    from_ms: float
    to_ms: float | None
    count: int


@dataclass(frozen=True)
class ModelCalls:
    """All versions of one model. Times are of successes: `request` with parsing, `runtime` in the model alone."""

    name: str
    succeeded: int = 0
    failed: dict[str, int] = field(default_factory=dict)
    request: Total = Total()
    runtime: Total = Total()
    rest_requests: int = 0
    latency: tuple[Bucket, ...] = ()


@dataclass(frozen=True)
class ModelLoad:
    """A load is counted when it ends."""

    path: str
    version: int | None = None
    succeeded: bool = True
    ms: float = 0.0


@dataclass(frozen=True, kw_only=True)
class ServerMetrics:
    """The server's own account of `seconds` around a window. If it `restarted`, only of the time since then.

    `models` has those that were called, the busiest first. The page gives `batch_queue` for all models together.
    """

    seconds: float
    restarted: bool = False
    models: tuple[ModelCalls, ...] = ()
    models_left_out: int = 0
    batch_queue: Total = Total()
    loads: tuple[ModelLoad, ...] = ()
    graph_builds: int = 0
    graph_build_ms: float = 0.0
    graph_optimization_ms: float = 0.0

    def for_receipt(self) -> dict[str, Any]:
        """The entry to add to a receipt's `capture`, as JSON gives it back."""
        return {RECEIPT_KEY: msgspec.json.decode(msgspec.json.encode(self))}


def stored_metrics(capture: Mapping[str, Any]) -> ServerMetrics | None:
    """Read them back from a receipt's `capture`. None if it has none, or none that make sense."""
    try:
        return msgspec.convert(capture.get(RECEIPT_KEY), ServerMetrics)
    except msgspec.ValidationError:
        return None


def fetch_page(url: str, timeout: float = 2.0) -> str:
    """Raises OSError or ValueError if the page cannot be had."""
    import http.client
    import urllib.error
    import urllib.request

    data, deadline = bytearray(), time.monotonic() + timeout
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=timeout) as response:
            while len(data) <= _PAGE_BYTES and (block := response.read1(MIB)):
                data += block
                if time.monotonic() > deadline:
                    raise TimeoutError("timed out")
            if response.length and len(data) <= _PAGE_BYTES:
                raise ValueError("it was cut short")
    except urllib.error.HTTPError as error:
        error.close()  # It holds the connection.
        raise
    except http.client.HTTPException as error:
        raise ValueError(f"it does not answer in HTTP ({type(error).__name__})") from error
    if len(data) > _PAGE_BYTES:
        raise ValueError(f"it is larger than {_PAGE_BYTES // MIB} MiB")
    if data.strip() and b":tensorflow:" not in data:
        raise ValueError("it has none of TensorFlow's metrics")
    return data.decode(errors="replace")


def parse_latency(page: str) -> Histograms:
    """Read the histograms of real requests. Health probes and metadata calls have an empty `API` label."""
    histograms = _histograms(_samples(page), _REQUEST)
    return {
        repr(sorted(labels)): {bound / 1e6: count for bound, count in buckets.items()}
        for labels, buckets in histograms.items()
        if dict(labels).get("API")
    }


def records_latency(page: str) -> bool:
    """A series appears at its first use, but a server declares its histogram from the start, if it has one."""
    return bool(re.search(rf"(?m)^(# TYPE )?:tensorflow:{_REQUEST}( |_bucket)", page))


def bound_at_or_above(seconds: float, bounds: Iterable[float] = BOUNDS) -> float:
    """The lowest bound past which every request is known to be slower than `seconds`."""
    return min((bound for bound in bounds if bound >= seconds * (1 - 1e-5)), default=math.inf)  # The page rounds.


def metrics_between(before: str, after: str, seconds: float) -> ServerMetrics:
    """What changed between two pages that were read `seconds` apart."""
    old, new = _samples(before), _samples(after)
    # While a server lives, a series appears at its first use, and then neither falls nor goes.
    restarted = any(new[name].get(labels, -1) < value for name in old for labels, value in old[name].items())
    change = _Change(defaultdict(dict) if restarted else old, new)
    models = _models(change)
    passes = sum(rise for labels, rise in change.rises(_OPTIMISATION_TIME) if labels.get("name") == "*")
    return ServerMetrics(
        seconds=round(seconds, 3),
        restarted=restarted,
        models=tuple(models[:_MOST_KEPT]),
        models_left_out=len(models[_MOST_KEPT:]),
        batch_queue=_sum(total for _, total, _ in change.timings(_QUEUE)),
        loads=tuple(_loads(change))[:_MOST_KEPT],
        graph_builds=round(sum(rise for _, rise in change.rises(_BUILDS))),
        graph_build_ms=_ms(sum(rise for _, rise in change.rises(_BUILD_TIME))),
        graph_optimization_ms=_ms(passes),  # The pass named `*` is the sum of its kind.
    )


def _samples(page: str) -> _Samples:
    samples: _Samples = defaultdict(dict)
    for name, labels, *_, text in re.findall(_SAMPLE, page):
        if (value := _number(text)) is not None and math.isfinite(value):
            samples[name][frozenset(re.findall(_LABEL, labels))] = value
    return samples


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _histograms(samples: _Samples, name: str) -> dict[_Labels, dict[float, float]]:
    """For each whole series, the count up to each bound in microseconds."""
    series: dict[_Labels, dict[float, float]] = defaultdict(dict)
    for labels, count in samples[f"{name}_bucket"].items():
        text = dict(labels).get("le", "")
        if (bound := _number(text)) is not None and bound >= 0:
            series[labels - {("le", text)}][bound] = count
    return {labels: buckets for labels, buckets in series.items() if math.inf in buckets}


@dataclass(frozen=True)
class _Change:
    old: _Samples
    new: _Samples

    def rises(self, name: str) -> Iterator[tuple[dict[str, str], float]]:
        for labels, value in self.new[name].items():
            if rise := value - self.old[name].get(labels, 0):
                yield dict(labels), rise

    def timings(self, name: str) -> Iterator[tuple[dict[str, str], Total, Counter[tuple[float, float]]]]:
        """For each series of a histogram that rose: its labels, its total, and its counts by range."""
        earlier = _histograms(self.old, name)
        for labels, buckets in _histograms(self.new, name).items():
            counts: Counter[tuple[float, float]] = Counter()
            low = 0.0
            for high in sorted(buckets):
                counts[low, high] = round(buckets[high] - earlier.get(labels, {}).get(high, 0)) - counts.total()
                low = high
            if counts := +counts:
                sums = (samples[f"{name}_sum"].get(labels, 0.0) for samples in (self.old, self.new))
                yield dict(labels), _total(counts, *sums), counts


def _total(counts: Counter[tuple[float, float]], before: float, after: float) -> Total:
    """On a long-lived server the rounding can exceed the rise itself. The buckets are exact, and narrow it."""
    rounding = sum(0.5 * 10.0 ** (math.floor(math.log10(value)) - 5) for value in (before, after) if value > 0)
    least = max(after - before - rounding, sum(low * count for (low, _), count in counts.items()))
    most = min(after - before + rounding, sum(high * count for (_, high), count in counts.items()))
    return Total(counts.total(), _ms((least + most) / 2), _ms(abs(most - least) / 2))


def _sum(totals: Iterable[Total]) -> Total:
    parts = list(totals)
    return Total(
        sum(part.count for part in parts),
        round(math.fsum(part.ms for part in parts), 3),
        round(math.fsum(part.error_ms for part in parts), 3),
    )


def _ms(microseconds: float) -> float:
    return round(microseconds / 1000, 3)


def _models(change: _Change) -> list[ModelCalls]:
    statuses: dict[str, Counter[str]] = defaultdict(Counter)
    totals: dict[tuple[str, str], list[Total]] = defaultdict(list)
    latency: dict[str, Counter[tuple[float, float]]] = defaultdict(Counter)
    rest: Counter[str] = Counter()
    probes: Counter[str] = Counter()
    for labels, rise in change.rises(_CALLS):
        statuses[labels.get("model_name", "")][labels.get("status", "")[:NAME_LENGTH]] += round(rise)
    for metric in (_REQUEST, _RUNTIME):
        for labels, total, counts in change.timings(metric):
            name = labels.get("model_name", "")
            if not labels.get("API"):
                probes[name] += total.count * (metric == _REQUEST)
                continue
            totals[name, metric].append(total)
            if metric == _REQUEST:
                latency[name] += counts
                rest[name] += total.count * (labels.get("entrypoint") == "REST")

    def calls_of(name: str) -> ModelCalls:
        request, counts = _sum(totals[name, _REQUEST]), statuses[name]
        return ModelCalls(
            name=name[:NAME_LENGTH],
            succeeded=request.count or max(counts["OK"] - probes[name], 0),  # Before 2.5 there is no histogram.
            failed={status: count for status, count in counts.most_common(_MOST_KEPT) if status != "OK"},
            request=request,
            runtime=_sum(totals[name, _RUNTIME]),
            rest_requests=rest[name],
            latency=tuple(
                Bucket(_ms(low), None if high == math.inf else _ms(high), count)
                for (low, high), count in sorted(latency[name].items())
            ),
        )

    called = [model for model in map(calls_of, sorted({*statuses, *latency})) if model.succeeded or model.failed]
    return sorted(called, key=lambda model: (-model.succeeded, -sum(model.failed.values())))


def _loads(change: _Change) -> Iterator[ModelLoad]:
    times = {labels.get("model_path"): rise for labels, rise in change.rises(_LOAD_TIME)}
    for labels, _ in change.rises(_LOADS):
        path = labels.get("model_path", "")
        version = re.search(r"/([0-9]{1,18})/?$", path)
        succeeded = labels.get("status") == "success"
        yield ModelLoad(
            path[-4 * NAME_LENGTH :], int(version[1]) if version else None, succeeded, _ms(times.get(path, 0))
        )
