"""What TF Serving's Prometheus page means."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from profsync.limits import NAME_LENGTH
from profsync.workers.metrics import (
    LATENCY,
    Bucket,
    Change,
    Counts,
    Dialect,
    ModelCalls,
    ModelLoad,
    Samples,
    ServerMetrics,
    Total,
    add_totals,
    histograms,
    parse_samples,
)

DEFAULT_PATH = "/monitoring/prometheus/metrics"
DEFAULT_PORT = 8501
# The latency histogram's upper bounds, in seconds.
BOUNDS = tuple(10e-6 * 1.8**power for power in range(33))

# A client can make up model names, and each gets a series of failures.
_MOST_KEPT = 32

_PREFIX = ":tensorflow:"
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


class TensorFlowMetrics(Dialect):
    fix = "start TF Serving with --rest_api_port and --monitoring_config_file"

    def check(self, page: str) -> None:
        if page.strip() and _PREFIX not in page:
            raise ValueError("it has none of TensorFlow's metrics")

    def between(self, before: str, after: str, seconds: float) -> ServerMetrics:
        return metrics_between(before, after, seconds)

    def bounds(self, measure: str) -> tuple[float, ...] | None:
        return BOUNDS if measure == LATENCY else None

    def timings(self, page: str, measure: str) -> list[Counts] | None:
        # A series appears at its first use, but from 2.5 a server declares its histogram from the start.
        if measure != LATENCY or not re.search(rf"(?m)^(# TYPE )?{_PREFIX}{_REQUEST}( |_bucket)", page):
            return None
        found = []
        for series, buckets in histograms(_samples(page), _REQUEST).items():
            labels = dict(series)
            if labels.get("API"):  # Health probes and metadata calls have none.
                up_to = {bound / 1e6: count for bound, count in buckets.items()}
                found.append(Counts(labels.get("model_name", ""), repr(sorted(series)), up_to))
        return found

    def outcomes(self, page: str) -> dict[str, tuple[float, float]]:
        counts: dict[str, Counter[bool]] = defaultdict(Counter)
        for series, count in _samples(page)[_CALLS].items():
            labels = dict(series)
            counts[labels.get("model_name", "")][labels.get("status") == "OK"] += round(count)
        return {model: (by_success[True], by_success[False]) for model, by_success in counts.items()}


def metrics_between(before: str, after: str, seconds: float) -> ServerMetrics:
    change = Change(_samples(before), _samples(after), to_ms=0.001)
    if restarted := change.restarted:
        change = Change(_samples(""), change.new, change.to_ms)
    models = _models(change)
    passes = sum(rise for labels, rise in change.rises(_OPTIMISATION_TIME) if labels.get("name") == "*")
    return ServerMetrics(
        seconds=round(seconds, 3),
        restarted=restarted,
        models=tuple(models[:_MOST_KEPT]),
        models_left_out=len(models[_MOST_KEPT:]),
        batch_queue=add_totals(total for _, total, _ in change.timings(_QUEUE)),
        loads=tuple(_loads(change))[:_MOST_KEPT],
        graph_builds=round(sum(rise for _, rise in change.rises(_BUILDS))),
        graph_build_ms=change.ms(sum(rise for _, rise in change.rises(_BUILD_TIME))),
        graph_optimization_ms=change.ms(passes),  # The pass named `*` is the sum of its kind.
    )


def _samples(page: str) -> Samples:
    return parse_samples(page, _PREFIX, _READ)


def _models(change: Change) -> list[ModelCalls]:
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
        request, counts = add_totals(totals[name, _REQUEST]), statuses[name]
        return ModelCalls(
            name=name[:NAME_LENGTH],
            succeeded=request.count or max(counts["OK"] - probes[name], 0),  # Before 2.5 there is no histogram.
            failed={status: count for status, count in counts.most_common(_MOST_KEPT) if status != "OK"},
            request=request,
            runtime=add_totals(totals[name, _RUNTIME]),
            rest_requests=rest[name],
            latency=tuple(
                Bucket(change.ms(low), None if high == math.inf else change.ms(high), count)
                for (low, high), count in sorted(latency[name].items())
            ),
        )

    called = [model for model in map(calls_of, sorted({*statuses, *latency})) if model.succeeded or model.failed]
    return sorted(called, key=lambda model: (-model.succeeded, -sum(model.failed.values())))


def _loads(change: Change) -> Iterator[ModelLoad]:
    times = {labels.get("model_path"): rise for labels, rise in change.rises(_LOAD_TIME)}
    for labels, _ in change.rises(_LOADS):
        path = labels.get("model_path", "")
        version = re.search(r"/([0-9]{1,18})/?$", path)
        succeeded = labels.get("status") == "success"
        yield ModelLoad(
            path[-4 * NAME_LENGTH :], int(version[1]) if version else None, succeeded, change.ms(times.get(path, 0))
        )
