"""What the Prometheus pages of vLLM and SGLang mean."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from profsync.units import format_count, format_time
from profsync.vitals import Vital
from profsync.workers.metrics import LATENCY, Counts, Dialect, histograms, parse_samples
from profsync.workers.watch import Reading

TTFT, ITL = "ttft", "itl"
# Figures that steer a capture, and are not stored: the profiler's calls that succeeded, and when the server began.
STARTS, STOPS, BORN = "starts", "stops", "born"

_MEASURES = {
    TTFT: "time_to_first_token_seconds",
    ITL: "inter_token_latency_seconds",
    LATENCY: "e2e_request_latency_seconds",
}
_SERVING = re.compile(r"/v1/(chat/)?completions|/v1/(responses|messages)|/generate")
_START_TIME = "process_start_time_seconds"
_BORN = re.compile(rf"(?m)^{_START_TIME} ([0-9]+(?:\.[0-9]*)?(?:e\+[0-9]{{1,2}})?)$")


@dataclass(frozen=True)
class Source:
    """A figure is the sum of a metric's series, or of those that have the `label`."""

    metric: str
    label: tuple[str, str] | None = None
    scale: float = 1.0


@dataclass(frozen=True)
class Calls:
    """The metric that counts HTTP replies, and its labels for their path and status."""

    metric: str
    path: str
    status: str


@dataclass(frozen=True, kw_only=True)
class EngineMetrics(Dialect):
    """`prefix` begins the engine's own metrics, and `buckets` has the usual bounds of each measure."""

    fix: str
    prefix: str
    sources: Mapping[Vital, Source]
    calls: Calls
    buckets: Mapping[str, tuple[float, ...]]

    @property
    def names(self) -> list[str]:
        """All that `figures` reads."""
        return [*(self.prefix + source.metric for source in self.sources.values()), self.calls.metric, _START_TIME]

    def check(self, page: str) -> None:
        if f"\n{self.prefix}" not in f"\n{page}":
            raise ValueError(f"it has no metric that begins with {self.prefix}")

    def bounds(self, measure: str) -> tuple[float, ...] | None:
        return self.buckets.get(measure)

    def timings(self, page: str, measure: str) -> list[Counts] | None:
        name = _MEASURES[measure]
        found = histograms(parse_samples(page, self.prefix, [name]), name)
        if not found and self.prefix == "vllm:":  # SGLang lists a histogram only once it has been used.
            return None
        return [Counts(dict(key).get("model_name", ""), repr(sorted(key)), up_to) for key, up_to in found.items()]

    def outcomes(self, page: str) -> dict[str, tuple[float, float]]:
        """The page does not say which model a reply was for. A stream that fails half way has begun with a 200."""
        replies = [(status, count) for path, status, count in self._replies(page) if _SERVING.fullmatch(path)]
        failed = sum(count for status, count in replies if not status.startswith("2"))
        return {"": (sum(count for _, count in replies) - failed, failed)}

    def figures(self, page: str) -> dict[str, float]:
        """The vitals that the page has, over all of the server's engines, and what steers a capture."""
        names = {source.metric for source in self.sources.values()}
        samples = parse_samples(page, self.prefix, names)
        figures: dict[str, float] = {}
        for vital, source in self.sources.items():
            values = [value for key, value in samples[source.metric].items() if source.label in (None, *key)]
            if values:
                figures[vital] = source.scale * (max(values) if vital is Vital.KV_CACHE else sum(values))
        if born := _BORN.search(page):
            figures[BORN] = float(born[1])
        succeeded: dict[str, float] = defaultdict(float)
        for path, status, count in self._replies(page):
            succeeded[path] += count if status.startswith("2") else 0
        if figures:
            figures |= {STARTS: succeeded["/start_profile"], STOPS: succeeded["/stop_profile"]}
        return figures

    def _replies(self, page: str) -> list[tuple[str, str, float]]:
        calls = self.calls
        series = [(dict(key), count) for key, count in parse_samples(page, "", [calls.metric])[calls.metric].items()]
        return [(labels.get(calls.path, ""), labels.get(calls.status, ""), count) for labels, count in series]


def account(readings: Sequence[Reading]) -> str | None:
    """What the readings show, in words. None if they are too few."""
    if len(readings) < 2 or Vital.RUNNING not in readings[-1][1]:
        return None
    (began, first), (ended, last) = readings[0], readings[-1]

    def rise(vital: Vital) -> float:
        return last.get(vital, 0) - first.get(vital, 0)

    def peak(vital: Vital) -> float:
        return max(figures.get(vital, 0) for _, figures in readings)

    parts = [f"{rise(Vital.TOKENS) / (ended - began):,.0f} tokens a second"]
    means = [
        ("to the first token", Vital.FIRST_TOKEN_MS, Vital.FIRST_TOKENS),
        ("between tokens", Vital.TOKEN_GAP_MS, Vital.TOKEN_GAPS),
        ("in the queue", Vital.QUEUE_MS, Vital.ADMITTED),
    ]
    parts += [f"{format_time(rise(ms) / rise(count) / 1000)} {words}" for words, ms, count in means if rise(count) > 0]
    parts.append(f"up to {format_count(round(peak(Vital.RUNNING)), 'request')} running")
    parts.append(f"up to {peak(Vital.WAITING):,.0f} waiting")
    parts.append(f"the KV cache up to {peak(Vital.KV_CACHE):.0%} full")
    parts.append(format_count(round(rise(Vital.PREEMPTIONS)), "preemption"))
    return f"over {format_time(ended - began)} its metrics showed {', '.join(parts)}"
