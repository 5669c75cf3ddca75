"""Request latency from TF Serving's Prometheus page."""

from __future__ import annotations

import math
import re
import urllib.request
from collections.abc import Iterable

from profsync.limits import MIB

DEFAULT_PATH = "/monitoring/prometheus/metrics"
DEFAULT_PORT = 8501
# The histogram's upper bounds, in seconds.
BOUNDS = tuple(10e-6 * 1.8**power for power in range(33))

# For each series, the count of requests up to each bound in seconds.
Histograms = dict[str, dict[float, float]]

_PAGE_BYTES = 8 * MIB
# Prometheus' own parser refuses this page: TF Serving does not escape a newline in a label.
_BUCKET = re.compile(
    r'^:tensorflow:serving:request_latency_bucket\{((?:\w+="(?:[^"\\]|\\.)*",?)+)\} (\S+)',
    re.MULTILINE,
)
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


def fetch_page(url: str, timeout: float = 2.0) -> str:
    """Raises OSError or ValueError if the page cannot be had."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=timeout) as response:
        page: str = response.read(_PAGE_BYTES).decode(errors="replace")
    if page.strip() and ":tensorflow:" not in page:
        raise ValueError("it has none of TensorFlow's metrics")
    return page


def parse_latency(page: str) -> Histograms:
    """Read the histograms of real requests. Health probes and metadata calls have an empty `API` label."""
    series: Histograms = {}
    for labels_text, count in _BUCKET.findall(page):
        labels = dict(_LABEL.findall(labels_text))
        try:
            bound, value = float(labels.pop("le")) / 1e6, float(count)
        except (KeyError, ValueError):
            continue
        if labels.get("API") and math.isfinite(value):
            series.setdefault(repr(sorted(labels.items())), {})[bound] = value
    return {name: buckets for name, buckets in series.items() if math.inf in buckets}


def bound_at_or_above(seconds: float, bounds: Iterable[float] = BOUNDS) -> float:
    """The lowest bound past which every request is known to be slower than `seconds`."""
    return min((bound for bound in bounds if bound >= seconds * (1 - 1e-5)), default=math.inf)  # The page rounds.
