"""What limits a trace's answers, and what in it is plainly worth changing."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from profsync.analysis.columns import ms
from profsync.analysis.measure.engine import is_engine
from profsync.analysis.measure.facts import Facts, open_facts
from profsync.analysis.measure.totals import batching_of
from profsync.analysis.present import wording
from profsync.analysis.read import frameworks
from profsync.analysis.read.reading import Source
from profsync.analysis.results import Finding
from profsync.units import format_count

_JSON_EVENT_CAP = 1_000_000
_HEAVY_PADDING = 0.25
_UNCOVERED = 1.25  # The server always counts a little more than the runtime does.
_UNSEEN = 0.2
_OFTEN_THROTTLED = 0.1  # Of the periods of a CPU limit.
_MESSAGE_LENGTH = 400
_GPU_SIGN = re.compile(r"tf_GPU_|(cuda|cu|hip)LaunchKernel")
_MARK_STEPS = "wrap each step in `with profsync.annotate.step(n):` (docs/start/python-servers.md)"


def quick_findings(path: Path) -> list[Finding]:
    """Return a trace's findings without the rest of its report."""
    with open_facts(path) as facts:
        return findings_of(facts)


def findings_of(facts: Facts) -> list[Finding]:
    """Return the findings, first those that cast doubt on all the figures."""
    if not facts.source.count:
        fix = "send the worker requests while it is being captured"
        return [*_recorded(facts.source), Finding("no_events", "the trace holds no events", fix)]
    return [
        *_recorded(facts.source),
        *_missing(facts),
        *_counted(facts),
        *_throttled(facts),
        *_padding(facts),
        *_rounds(facts),
    ]


def failed_rules(codes: Sequence[str]) -> Iterator[Finding]:
    if codes:
        message = (
            f"profsync's rule for {wording.listed(codes, len(codes))} failed on this trace, so that was not checked"
        )
        yield Finding("rule_failed", message, "please report it, with the trace if you can share it")


def unseen(facts: Facts) -> Iterator[str]:
    """Say what a server's trace cannot show, however healthy it looks."""
    if facts.unit != "request":
        return
    yield "the network, and any queue before the runtime"
    yield "calls that were rejected" if facts.metrics else "which calls failed or were rejected"
    if frameworks.is_tf_serving(facts.source.trace) and not any(group.has_model_id for group in facts.groups):
        yield "which version ran (see enable_session_metadata in docs/causes/report.md#groups)"


def merge_findings(by_host: Iterable[tuple[str, Iterable[Finding]]]) -> tuple[Finding, ...]:
    """Keep one finding of each code, in the words of the first host that has it, and list every such host."""
    firsts: dict[str, Finding] = {}
    hosts: dict[str, list[str]] = {}
    for host, findings in by_host:
        for finding in findings:
            firsts.setdefault(finding.code, finding)
            hosts.setdefault(finding.code, []).append(host)
    return tuple(dataclasses.replace(first, hosts=tuple(hosts[code])) for code, first in firsts.items())


def _quote(texts: Iterable[str]) -> str:
    return wording.cut("; ".join(dict.fromkeys(text.strip() for text in texts)), _MESSAGE_LENGTH)


def _recorded(source: Source) -> Iterator[Finding]:
    trace = source.trace
    drops = [text for text in (*trace.errors, *trace.warnings) if "drop" in text.lower()]
    errors, warnings = ([text for text in texts if text not in drops] for texts in (trace.errors, trace.warnings))
    for plane in trace.planes:
        if (count := plane.stats.get("dropped_traces")) not in (None, 0, "0"):
            drops.append(f"{count!s} on {plane.name}")
    if "Trace Buffers Dropped" in source.labels:
        drops.append("a device's trace buffers overflowed")
    if errors:
        yield Finding("profiler_error", f"the profiler recorded an error: {_quote(errors)}", "see the worker's log")
    if drops:
        message = f"the profiler dropped events, so totals are too low: {_quote(drops)}"
        yield Finding("dropped_events", message, "capture for a shorter time")
    if warnings:
        yield Finding(
            "profiler_warning", f"the profiler recorded a warning: {_quote(warnings)}", "see the worker's log"
        )
    # What else a reader drops, such as arrows and tables of metrics, is in no figure anyway.
    remarks = [f"left out {what}: {count:,}" for what, count in trace.dropped.items() if what.startswith("events ")]
    remarks += [text for text in trace.remarks if f"{_JSON_EVENT_CAP:,}" not in text]  # That has its own finding.
    if remarks:
        yield Finding("irregular_file", _quote(remarks), "if figures look wrong, export or capture it again")


def _missing(facts: Facts) -> Iterator[Finding]:
    source, trace = facts.source, facts.source.trace
    # Writers differ in whether they count threads' names. JSON has no links, nor has an XPlane made from it.
    if abs(source.count - _JSON_EVENT_CAP) <= _JSON_EVENT_CAP // 1000 and trace.key("_p") < 0:
        yield Finding(
            "json_event_limit",
            "the trace stops at a million events, as TensorFlow's and JAX's JSON does, so its end is missing",
            "use the worker's own .xplane.pb, or capture for a shorter time",
        )
    names = (*(track.name for track in trace.tracks), *source.labels)
    gpu = any((plane.device or "").startswith("GPU") for plane in trace.planes) or source.allocates_on_gpu
    devices = facts.totals.devices
    if devices.incomplete:
        yield Finding(
            "missing_kernels",
            f"{devices.unanswered:,} of {devices.launches:,} launches have no kernel in the trace, so the device was "
            "busier than it seems",
            "capture fewer steps, since the profiler drops kernels when its buffers are full. Launches that are only "
            "recorded into a graph have none either",
        )
    alone = len(devices.usage) <= len(trace.processes)  # Or it may have waited for its other device.
    if alone and (usage := devices.main) and usage.idle.unseen > _UNSEEN * usage.extent:
        yield Finding(
            "untraced_device_work",
            f"the host waited {wording.time(ms(usage.idle.unseen))} for a device while {usage.name} shows nothing, so "
            "that much of its idle time is probably work that is not in the trace",
            "capture several steps: kernels that were launched before the recording began are not in it",
        )
    if not facts.totals.kernels.count.any() and (gpu or any(map(_GPU_SIGN.match, names))):
        yield Finding(
            "no_gpu_events",
            "the worker has a GPU, but the trace has no GPU events, so time on the GPU shows as waiting",
            "look for CUPTI errors in the worker's log: it needs libcupti on its library path, and CAP_SYS_ADMIN "
            "where the driver keeps profiling to administrators",
        )


def _throttled(facts: Facts) -> Iterator[Finding]:
    limit, counted = (facts.server.cpu_limit, facts.server.throttling) if facts.server else (None, None)
    if limit and counted and counted.throttled_periods > _OFTEN_THROTTLED * counted.periods:
        message = f"the container used up its CPU limit {counted.words}, which stretches whatever ran then"
        yield Finding("throttled", message, f"raise the CPU limit (now {limit:g}), or add replicas")


def _counted(facts: Facts) -> Iterator[Finding]:
    """What the server's metrics page says, and the trace does not."""
    models = facts.metrics.models if facts.metrics else ()
    failed = [
        f"{count:,} of {model.name} with {status}"
        for model in models
        for status, count in model.failed.items()
        if count
    ]
    if failed:
        total = sum(sum(model.failed.values()) for model in models)
        message = f"the server counted {format_count(total, 'failed call')}: {wording.listed(failed, 3)}"
        yield Finding(
            "failed_requests", message, "see the clients' errors: in the trace, a failure looks like a success"
        )
    calls = sum(model.request.count for model in models)
    if calls and facts.unit == "request":
        counted, traced = sum(model.request.ms for model in models) / calls, ms(facts.latency.mean())
        error, longest = sum(model.request.error_ms for model in models) / calls, ms(facts.latency.max())
        slower = [bucket for model in models for bucket in model.latency if bucket.from_ms > longest and bucket.count]
        gaps = []
        if counted - error > _UNCOVERED * traced:
            gaps.append(f"a mean of {wording.time(counted)} where the trace has {wording.time(traced)}")
        if slower:
            some = format_count(sum(bucket.count for bucket in slower), "request")
            gaps.append(f"{some} over {wording.time(min(bucket.from_ms for bucket in slower))}, longer than any traced")
        if gaps:
            fix = "the rest is parsing, a cold start's set-up, or requests across the window's edge: capture for longer"
            yield Finding("untraced_time", f"the server counted {', and '.join(gaps)}", fix)


def _padding(facts: Facts) -> Iterator[Finding]:
    batching = batching_of(facts.batches, facts.tasks)
    if batching and batching.padding_share and batching.padding_share >= _HEAVY_PADDING:
        padded = facts.batches[facts.batches["padded"] > facts.batches["size"]]
        yield Finding(
            "heavy_padding",
            f"{wording.share(batching.padding_share)} of the rows computed are padding",
            f"add {np.percentile(padded['size'], 50, method='higher')} to allowed_batch_sizes, in rising order, and "
            "keep the sizes that are there",
        )


def _rounds(facts: Facts) -> Iterator[Finding]:
    plan, count = facts.plan, facts.count
    if plan is None or not count:
        fix = f"capture whole requests (in TensorFlow, at host tracer level 2), or in a loop {_MARK_STEPS}"
        yield Finding("no_step_marks", "the trace has no whole request and no step marks", fix)
        return
    if plan.open_ended and plan.unit == "step":
        message = f"no steps are marked, so they were inferred from '{wording.shorten(plan.name or '')}'"
        yield Finding("no_step_marks", message, f'{_MARK_STEPS}, or each request in `annotate.span("request")`')
    if count < 100 and not is_engine(facts):  # A longer capture of an engine traces no more steps.
        percentile = "p90 and p99" if count < 10 else "p99"
        yield Finding(
            "few_requests",
            f"{format_count(count, plan.unit)} {'is' if count == 1 else 'are'} too few for {percentile}",
            "capture for longer, to get 100 or more",
        )
