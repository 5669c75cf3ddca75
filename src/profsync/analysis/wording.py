"""The report's answers in plain sentences, and the phrases that the terminal and the page share."""

from __future__ import annotations

from collections.abc import Sequence

from profsync.analysis.results import (
    BATCH_WAIT,
    EXECUTOR,
    IDLE,
    OTHER_WORK,
    SPAN_WAIT,
    Batching,
    Cause,
    Comparison,
    Device,
    Finding,
    HostReport,
    Latency,
    OpChange,
    OpTime,
    Outlier,
    Part,
    SlowRequest,
    SpanTime,
    TailCause,
)
from profsync.units import format_count, format_time

_NOTABLE_RISE = 0.1
_NAME_LENGTH = 80
_MAIN_SHARE = 0.4  # A cause that explains less of the extra time than this is only one of many.


def time(milliseconds: float | None) -> str:
    return "-" if milliseconds is None else format_time(milliseconds / 1000)


def signed_time(milliseconds: float) -> str:
    return f"{'' if milliseconds < 0 else '+'}{time(milliseconds)}"


def share(part: float) -> str:
    return f"{part:.0%}" if abs(part) >= 0.095 or not part else f"{part * 100:.2g}%"


def offset(milliseconds: float) -> str:
    """Spell a place in the trace viewer, which needs more figures than a duration does."""
    return f"{milliseconds:,.1f} ms"


def shorten(name: str, length: int = _NAME_LENGTH) -> str:
    """Cut from the middle: an op's name differs from its neighbours' at the end, and a kernel's at the start."""
    if len(name) <= length:
        return name
    head = (length - 3) // 2
    return f"{name[:head]}...{name[head + 3 - length :]}"


def phrase(part: Part | Cause | TailCause | OpChange) -> str:
    """Name an op or a wait, such that it can be the subject of a sentence."""
    if part.kind == "op":
        return f"op {shorten(part.name)}"
    behind = part.behind if isinstance(part, Cause | TailCause) else None
    if part.name == BATCH_WAIT:
        return "waiting for a batch" + (f" while op {shorten(behind)} ran" if behind else "")
    if part.name == OTHER_WORK:
        return f"waiting while op {shorten(behind)} ran for others" if behind else "waiting while other work ran"
    if part.name == EXECUTOR:
        return "executor time between ops"
    if part.name == IDLE:
        return "waiting with no op running"
    return f"span {shorten(part.name.removeprefix(SPAN_WAIT))}"


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def request_verdict(request: SlowRequest, unit: str, median_ms: float, ordinary: bool) -> str:
    cause, took = request.cause, f"the slowest {unit} took {time(request.latency_ms)}"
    if ordinary:
        return _sentence(
            f"{took}, much like the median, and its largest part is {phrase(cause)} ({time(cause.total_ms)})"
        )
    lead = f"{took} against a median of {time(median_ms)}"
    if cause.extra_ms < _MAIN_SHARE * (request.latency_ms - median_ms):
        return _sentence(f"{lead}, for no single reason: {phrase(cause)} added the most, {time(cause.extra_ms)}")
    return _sentence(f"{lead}: {phrase(cause)} added {time(cause.extra_ms)}")


def _tail_sentence(cause: TailCause, unit: str, count: int, median_ms: float, more: bool) -> str:
    some = f"{'at least ' if more else ''}{cause.count:,} of {format_count(count, unit)}"
    longest = f" (one {time(cause.max_ms)})" if cause.max_ms > 1.5 * cause.latency_ms else ""
    took = f"{time(cause.latency_ms)}{longest} against a median of {time(median_ms)}"
    if cause.extra_ms < _MAIN_SHARE * (cause.latency_ms - median_ms):
        return _sentence(
            f"{some} took {took}, for no single reason: {phrase(cause)} added the most, {time(cause.extra_ms)}"
        )
    return _sentence(f"{phrase(cause)} added {time(cause.extra_ms)} to {some}, which took {took}")


def host_verdict(
    unit: str, latency: Latency, typical: Sequence[Part], tail: Sequence[TailCause], slowest: SlowRequest, more: bool
) -> str:
    """Say why the slow ones were slow, and where the time of the usual one goes, the weightier first.

    `more` says that there were more slow ones than `tail` explains.
    """
    median = latency.p50_ms or 0.0
    usual = f"the {'median' if latency.count > 1 else 'only'} {unit} took {time(median)}"
    if typical and typical[0].ms > median / 2:
        usual += f", mostly {'in ' if not phrase(typical[0]).startswith('wait') else ''}{phrase(typical[0])}"
        usual += f" ({time(typical[0].ms)})"
    elif typical:
        usual += f", and its largest part is {phrase(typical[0])} ({time(typical[0].ms)})"
    if not tail:
        rest = f" No {unit} stands out: the slowest took {time(latency.max_ms)}." if latency.count > 1 else ""
        return _sentence(usual) + rest

    sentences = [_tail_sentence(tail[0], unit, latency.count, median, more)]
    same_cause = (slowest.cause.kind, slowest.cause.name) == (tail[0].kind, tail[0].name)
    if not same_cause and slowest.latency_ms > 1.5 * tail[0].latency_ms:
        sentences.append(request_verdict(slowest, unit, median, ordinary=False))
    queues = bool(typical) and (typical[0].kind, typical[0].name) == ("wait", BATCH_WAIT) and typical[0].ms > median / 2
    if tail[0].latency_ms < 2 * median:
        sentences.insert(0, _sentence(usual))
    elif queues:
        sentences.append(_sentence(usual))
    return " ".join(sentences)


def verdict_without_rounds(
    events: int, ops: Sequence[OpTime], kernels: Sequence[SpanTime], spans: Sequence[SpanTime]
) -> str:
    if not events:
        return "The trace holds no events."
    lead = "The trace shows no requests or steps"
    if kernels and (not ops or kernels[0].total_ms > ops[0].self_ms):
        return f"{lead}. Its largest kernel is {shorten(kernels[0].name)} ({time(kernels[0].total_ms)})."
    if ops:
        return f"{lead}. Its largest op is {shorten(ops[0].name)} ({time(ops[0].self_ms)})."
    if spans:
        return f"{lead}. Its largest span is {shorten(spans[0].name)} ({time(spans[0].total_ms)})."
    return f"{lead}, and no ops."


def host_line(host: HostReport) -> str:
    text = f"{format_count(host.events, 'event')} in {time(host.window_ms)}"
    if host.unit:
        text += f"; {format_count(host.latency.count, host.unit)}"
    if host.unit == "step":
        text += f" ({'marked as' if host.steps.marked else 'inferred from'} '{shorten(host.steps.name or '', 40)}')"
    if rate := host.latency.per_second:
        text += f", {rate:,.0f} a second" if rate >= 10 else f", {rate:.2g} a second"
    return text


def batching_line(batching: Batching) -> str:
    text = f"{batching.batches:,} batch{'' if batching.batches == 1 else 'es'}"
    if batching.mean_size is not None:
        text += f" of {round(batching.mean_size, 1):g} rows (max {batching.max_size})"
    if batching.padding_share and batching.mean_padded_size:
        text += f", padded to {round(batching.mean_padded_size, 1):g} ({share(batching.padding_share)} padding)"
    if batching.queue_p50_ms is not None:
        text += f"; queued {time(batching.queue_p50_ms)} (max {time(batching.queue_max_ms)})"
    return text


def device_line(device: Device) -> str:
    return f"{device.name} busy {share(device.busy_share)} ({time(device.busy_ms)})"


def finding_line(finding: Finding, hosts_in_run: int) -> str:
    if hosts_in_run == 1 or not finding.hosts:
        return finding.message
    others = f" (likewise on {format_count(len(finding.hosts) - 1, 'other host')})" if finding.hosts[1:] else ""
    return f"on {finding.hosts[0]}, {finding.message}{others}"


def _change_line(change: OpChange, unit: str | None) -> str:
    if change.change in ("appeared", "vanished"):
        return f"{phrase(change)} {change.change}, at {time(abs(change.delta_ms))} a {unit}"
    return f"{phrase(change)} takes {time(change.ms)} a {unit} against {time(change.base_ms)}"


def _against(comparison: Comparison, base: str) -> str:
    """Return `25% slower than BASE`, `3.2 times as slow as BASE` or `40% faster than BASE`, and the figures."""
    rise = comparison.slower_by or 0
    if rise >= 1:
        how = f"{rise + 1:,.{0 if rise >= 9 else 1}f} times as slow as"
    else:
        how = f"{share(abs(rise))} {'slower' if rise > 0 else 'faster'} than"
    return f"{how} {base} ({movement(comparison)})"


def movement(comparison: Comparison) -> str:
    before, after = comparison.base_latency, comparison.latency
    if comparison.percentile == "p99":
        return f"p99 {time(after.p99_ms)} against {time(before.p99_ms)}"
    return f"median {time(after.p50_ms)} against {time(before.p50_ms)}"


def _reason(comparison: Comparison) -> str:
    sign = 1 if (comparison.slower_by or 0) > 0 else -1
    culprits = [change for change in comparison.ops if change.delta_ms * sign > 0]
    if culprits:
        large = [change for change in culprits[:2] if abs(change.delta_ms) >= abs(culprits[0].delta_ms) / 4]
        more = f" ({len(culprits) - len(large)} more changed)" if len(culprits) > len(large) > 1 else ""
        return ", and ".join(_change_line(change, comparison.unit) for change in large) + more
    before, after = comparison.base_latency, comparison.latency
    return (
        f"no one op stands out, as time in ops went from {time(before.running_ms)} to {time(after.running_ms)},"
        f" and waiting from {time(before.waiting_ms)} to {time(after.waiting_ms)}"
    )


def tail_rise(comparison: Comparison, allowance: float = 0) -> str | None:
    """Describe a far slower tail that was not judged a regression, which a steady median must not hide."""
    if comparison.slower_by is None or comparison.change == "slower":
        return None
    before, after = comparison.base_latency, comparison.latency
    for name, old, new, times in (("p90", before.p90_ms, after.p90_ms, 1.5), ("p99", before.p99_ms, after.p99_ms, 2)):
        if old and new and new > old * max(times, 1 + allowance):
            return f"{name} rose from {time(old)} to {time(new)}"
    return None


def comparison_verdict(comparison: Comparison, fewest: int) -> str:
    verdict, rise = _judgement(comparison, fewest), tail_rise(comparison)
    return f"{verdict} However, {rise}: report this run alone to see why." if rise else verdict


def _judgement(comparison: Comparison, fewest: int) -> str:
    if comparison.slower_by is None or comparison.noise is None:
        counts = f"the base has {comparison.base_latency.count:,} and this has {comparison.latency.count:,}"
        return f"Cannot compare latency: that takes {fewest} requests or steps on each side, and {counts}."
    if comparison.change == "same":
        but = f" But {_change_line(comparison.ops[0], comparison.unit)}." if comparison.ops else ""
        if comparison.slower_by > _NOTABLE_RISE:
            return f"Cannot tell: {movement(comparison)}, within the noise of {share(comparison.noise)}.{but}"
        return f"No change from the base: {movement(comparison)}, within the noise of {share(comparison.noise)}.{but}"
    if comparison.change == "unclear":
        return (
            f"No clear change: {movement(comparison)}, which the machine's speed or load could explain."
            f" {_sentence(_reason(comparison))}"
        )
    return _sentence(f"{_against(comparison, 'the base')}: {_reason(comparison)}")


def outlier_verdict(outliers: Sequence[Outlier]) -> str:
    comparison = outliers[0].comparison
    text = f"Host {outliers[0].host} is the outlier, {_against(comparison, comparison.base)}: {_reason(comparison)}."
    if len(outliers) > 1:
        text += f" Also slow: {', '.join(outlier.host for outlier in outliers[1:])}."
    return text
