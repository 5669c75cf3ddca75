"""What limits a trace's answers, and what in it is plainly worth changing."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from profsync.analysis import wording
from profsync.analysis.attribution import Attribution, attribute
from profsync.analysis.events import Events, read_events
from profsync.analysis.results import Finding
from profsync.analysis.roles import Role
from profsync.analysis.totals import batching_of
from profsync.units import format_count

_JSON_EVENT_CAP = 1_000_000
_HEAVY_PADDING = 0.25
_MESSAGE_LENGTH = 400
_GPU_SIGN = re.compile(r"tf_GPU_|(cuda|cu|hip)LaunchKernel")
_MARK_STEPS = "wrap each step in `with profsync.annotate.step(n):` (docs/annotate.md)"


def quick_findings(path: Path) -> list[Finding]:
    """Return a trace's findings without the rest of its report."""
    return findings_of(attribute(read_events(path)))


def findings_of(attribution: Attribution) -> list[Finding]:
    """Return the findings, first those that cast doubt on all the figures."""
    events = attribution.events
    if not events.count:
        fix = "send the worker requests while it is being captured"
        return [*_recorded(events), Finding("no_events", "the trace holds no events", fix)]
    return [*_recorded(events), *_missing(events), *_padding(attribution), *_rounds(attribution)]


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
    return wording.shorten("; ".join(dict.fromkeys(text.strip() for text in texts)), _MESSAGE_LENGTH)


def _recorded(events: Events) -> Iterator[Finding]:
    trace = events.trace
    drops = [text for text in (*trace.errors, *trace.warnings) if "drop" in text.lower()]
    errors, warnings = ([text for text in texts if text not in drops] for texts in (trace.errors, trace.warnings))
    for plane in trace.planes:
        if (count := plane.stats.get("dropped_traces")) not in (None, 0, "0"):
            drops.append(f"{count!s} on {plane.name}")
    if "Trace Buffers Dropped" in events.labels:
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


def _missing(events: Events) -> Iterator[Finding]:
    trace = events.trace
    # Writers differ in whether they count threads' names. JSON has no links, nor has an XPlane made from it.
    if abs(events.count - _JSON_EVENT_CAP) <= _JSON_EVENT_CAP // 1000 and trace.key("_p") < 0:
        yield Finding(
            "json_event_limit",
            "the trace stops at a million events, as TensorFlow's and JAX's JSON does, so its end is missing",
            "use the worker's own .xplane.pb, or capture for a shorter time",
        )
    names = (*(track.name for track in trace.tracks), *events.labels)
    gpu = any((plane.device or "").startswith("GPU") for plane in trace.planes) or events.allocates_on_gpu
    if not events.having(Role.KERNEL).any() and (gpu or any(map(_GPU_SIGN.match, names))):
        yield Finding(
            "no_gpu_events",
            "the worker has a GPU, but the trace has no GPU events, so time on the GPU shows as waiting",
            "look for CUPTI errors in the worker's log: it needs libcupti on its library path, and CAP_SYS_ADMIN "
            "where the driver keeps profiling to administrators",
        )


def _padding(attribution: Attribution) -> Iterator[Finding]:
    batching = batching_of(attribution)
    if batching and batching.padding_share and batching.padding_share >= _HEAVY_PADDING:
        yield Finding(
            "heavy_padding",
            f"{wording.share(batching.padding_share)} of the rows computed are padding",
            f"add a size near {round(batching.mean_size or 1)} to allowed_batch_sizes",
        )


def _rounds(attribution: Attribution) -> Iterator[Finding]:
    rounds, count = attribution.rounds, attribution.count
    if rounds.unit is None:
        fix = f"capture whole requests (in TensorFlow, at host tracer level 2), or in a loop {_MARK_STEPS}"
        yield Finding("no_step_marks", "the trace has no whole request and no step marks", fix)
        return
    if rounds.inferred and rounds.unit == "step":
        message = f"no steps are marked, so they were inferred from '{wording.shorten(rounds.name or '')}'"
        yield Finding("no_step_marks", message, _MARK_STEPS)
    if count < 100:
        percentile = "p90 and p99" if count < 10 else "p99"
        yield Finding(
            "few_requests",
            f"{format_count(count, rounds.unit)} {'is' if count == 1 else 'are'} too few for {percentile}",
            "capture for longer, to get 100 or more",
        )
