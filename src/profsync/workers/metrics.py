"""A server's Prometheus page: fetching it, and what changed on it over a window.

docs/reference/storage.md has the format.
"""

from __future__ import annotations

import math
import re
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from profsync.limits import MIB

RECEIPT_KEY = "server_metrics"
LATENCY = "latency"  # The measure that every dialect has: a request's whole time.

K = TypeVar("K")
Labels = frozenset[tuple[str, str]]
Samples = dict[str, dict[Labels, float]]

_PAGE_BYTES = 16 * MIB
_LABEL = r'(\w+)="((?:[^"\\]|\\.)*)"'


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


@dataclass(frozen=True)
class Counts:
    """One series of one model, since the server began: the count of requests up to each bound in seconds."""

    model: str
    series: str
    up_to: dict[float, float]


class Dialect(ABC):
    """What one kind of server's page means. `fix` says how to turn it on.

    With `every`, the page is read that often through a window, and not after it.
    """

    fix: str
    every: float | None = None

    @abstractmethod
    def check(self, page: str) -> None:
        """Raise ValueError if it is another program's page."""

    def between(self, before: str, after: str, seconds: float) -> ServerMetrics:
        """What changed between two pages that were read `seconds` apart."""
        return ServerMetrics(seconds=round(seconds, 3))

    @abstractmethod
    def bounds(self, measure: str) -> tuple[float, ...] | None:
        """The upper bounds of a measure's histogram, in seconds. None if this kind has no such measure."""

    @abstractmethod
    def timings(self, page: str, measure: str) -> list[Counts] | None:
        """The histograms of real requests. None if this server does not record the measure."""

    @abstractmethod
    def outcomes(self, page: str) -> dict[str, tuple[float, float]]:
        """For each model, how many calls have succeeded and how many have failed."""

    def gauges(self, page: str) -> dict[str, float]:
        """The figures to store as vitals, by the names of their series."""
        return {}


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
    return data.decode(errors="replace")


def bound_at_or_above(seconds: float, bounds: Iterable[float]) -> float:
    """The lowest bound past which every request is known to be slower than `seconds`."""
    return min((bound for bound in bounds if bound >= seconds * (1 - 1e-5)), default=math.inf)  # The page rounds.


def parse_samples(page: str, prefix: str, names: Iterable[str]) -> Samples:
    """Prometheus' own parser refuses TF Serving's page, which does not escape a newline in a label."""
    sample = rf"(?m)^{prefix}((?:{'|'.join(names)})(?:_bucket|_sum)?)\{{((?:{_LABEL},?)*)\}} (\S+)"
    samples: Samples = defaultdict(dict)
    for name, labels, *_, text in re.findall(sample, page):
        if (value := _number(text)) is not None and math.isfinite(value):
            samples[name][frozenset(re.findall(_LABEL, labels))] = value
    return samples


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def histograms(samples: Samples, name: str) -> dict[Labels, dict[float, float]]:
    """For each whole series, the count up to each bound, in the page's own unit."""
    series: dict[Labels, dict[float, float]] = defaultdict(dict)
    for labels, count in samples[f"{name}_bucket"].items():
        text = dict(labels).get("le", "")
        if (bound := _number(text)) is not None and bound >= 0:
            series[labels - {("le", text)}][bound] = count
    return {labels: buckets for labels, buckets in series.items() if math.inf in buckets}


def gains(old: Mapping[K, float], new: Mapping[K, float]) -> dict[K, float]:
    """What each count gained. If any fell, the server has restarted, and all count from zero."""
    has_restarted = any(count < old.get(key, 0) for key, count in new.items())
    return {key: count - (0 if has_restarted else old.get(key, 0)) for key, count in new.items()}


@dataclass(frozen=True)
class Change:
    """The samples of two pages. `to_ms` turns the unit of their times into milliseconds."""

    old: Samples
    new: Samples
    to_ms: float

    @property
    def restarted(self) -> bool:
        """While a server lives, a count appears at its first use, and then neither falls nor goes."""
        return any(
            self.new[name].get(labels, -1) < value for name in self.old for labels, value in self.old[name].items()
        )

    def rises(self, name: str) -> Iterator[tuple[dict[str, str], float]]:
        return ((dict(labels), rise) for labels, rise in gains(self.old[name], self.new[name]).items() if rise)

    def timings(self, name: str) -> Iterator[tuple[dict[str, str], Total, Counter[tuple[float, float]]]]:
        """For each series of a histogram that rose: its labels, its total, and its counts by range."""
        earlier = histograms(self.old, name)
        for labels, buckets in histograms(self.new, name).items():
            counts: Counter[tuple[float, float]] = Counter()
            low = 0.0
            for high, up_to in sorted(gains(earlier.get(labels, {}), buckets).items()):
                counts[low, high] = round(up_to) - counts.total()
                low = high
            if counts := +counts:
                sums = (samples[f"{name}_sum"].get(labels, 0.0) for samples in (self.old, self.new))
                yield dict(labels), self._total(counts, *sums), counts

    def _total(self, counts: Counter[tuple[float, float]], before: float, after: float) -> Total:
        """On a long-lived server the rounding can exceed the rise itself. The buckets are exact, and narrow it."""
        rounding = sum(0.5 * 10.0 ** (math.floor(math.log10(value)) - 5) for value in (before, after) if value > 0)
        least = max(after - before - rounding, sum(low * count for (low, _), count in counts.items()))
        most = min(after - before + rounding, sum(high * count for (_, high), count in counts.items()))
        return Total(counts.total(), self.ms((least + most) / 2), self.ms(abs(most - least) / 2))

    def ms(self, amount: float) -> float:
        return round(amount * self.to_ms, 3)


def add_totals(totals: Iterable[Total]) -> Total:
    parts = list(totals)
    return Total(
        sum(part.count for part in parts),
        round(math.fsum(part.ms for part in parts), 3),
        round(math.fsum(part.error_ms for part in parts), 3),
    )
