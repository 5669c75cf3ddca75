"""Request counts and latencies, printed the way TF Serving's Prometheus page prints them."""

import bisect
import collections
import itertools
import threading

PATH = "/monitoring/prometheus/metrics"
_BOUNDS_US = [10 * 1.8**i for i in range(33)]
_LATENCY = ":tensorflow:serving:request_latency"
_COUNT = ":tensorflow:serving:request_count"


class MetricsPage:
    def __init__(self, model_name):
        self._model = f'model_name="{model_name}"'
        self._lock = threading.Lock()
        self._buckets = collections.defaultdict(lambda: [0] * (len(_BOUNDS_US) + 1))
        self._sums_us = collections.Counter()

    def record(self, seconds, api="Predict", entrypoint="GRPC"):
        """Count one request that succeeded. TF Serving records a health probe with an empty `api`."""
        labels = f'{self._model},API="{api}",entrypoint="{entrypoint}"'
        with self._lock:
            self._buckets[labels][bisect.bisect_right(_BOUNDS_US, seconds * 1e6)] += 1
            self._sums_us[labels] += seconds * 1e6

    def render(self):
        with self._lock:
            series = [(labels, list(counts), self._sums_us[labels]) for labels, counts in self._buckets.items()]
        total = sum(sum(counts) for _, counts, _ in series)
        lines = ["# TYPE :tensorflow:core:graph_runs counter", f":tensorflow:core:graph_runs{{}} {total}"]
        lines.append(f"# TYPE {_COUNT} counter")
        if total:
            lines.append(f'{_COUNT}{{{self._model},status="OK"}} {total}')
        lines.append(f"# TYPE {_LATENCY} histogram")
        bounds = [f"{bound:g}" for bound in _BOUNDS_US] + ["+Inf"]
        for labels, counts, sum_us in series:
            for bound, count in zip(bounds, itertools.accumulate(counts)):
                lines.append(f'{_LATENCY}_bucket{{{labels},le="{bound}"}} {count}')
            lines.append(f"{_LATENCY}_sum{{{labels}}} {sum_us:g}")
            lines.append(f"{_LATENCY}_count{{{labels}}} {sum(counts)}")
        return "\n".join(lines) + "\n"
