"""A host's answer in a sentence or two: its costliest cause, or with none, where its time goes."""

from __future__ import annotations

from collections.abc import Iterator

from profsync.analysis.columns import ms
from profsync.analysis.diagnose.case import PREEMPTION
from profsync.analysis.present.captions import tokens_line
from profsync.analysis.present.wording import (
    MAIN_SHARE,
    device_line,
    is_op,
    listed,
    main_device,
    median_of,
    phrase,
    scope_name,
    sentence,
    share,
    shorten,
    time,
)
from profsync.analysis.results import SPAN_WAIT, HostReport, RankTime, SlowRequest

_LATE_TOKEN = 3  # Times the median step. Less is the usual spread over sizes of batch.
_WASTED = 0.3  # Of a device's time.
_STANDS_OUT = 0.2  # Of the time in ops. If no layer takes this much, the ops' types say more.


def host_verdict(host: HostReport) -> str:
    first = [diagnosis.summary for diagnosis in host.diagnoses[:1]]
    if not host.unit:
        return " ".join([*first, _without_rounds(host), *([] if first else _device(host))])
    failures = [sentence(finding.message) for finding in host.findings if finding.code == "failed_requests"]
    if tokens := tokens_line(host.tokens):
        return " ".join(_of_an_engine(host, tokens))
    if first:
        groups = [f"There are {_groups(host)}."] if len(host.groups) > 1 else []
        return " ".join([*first, *failures, *groups, *_slowest(host)])
    lead = "nothing is wrong in the trace" if _is_healthy(host) and not failures else "no cause of slowness stands out"
    if len(host.groups) > 1:
        largest = _largest_part(host)
        usual = [sentence(f"{lead} among {_groups(host)}"), *([sentence(largest)] if largest else [])]
    else:
        usual = [sentence(f"{lead}: {_usual(host)}")]
    return " ".join([*usual, *failures, *_device(host), *_slowest(host)])


def _of_an_engine(host: HostReport, tokens: str) -> Iterator[str]:
    if host.diagnoses:
        yield f"{host.diagnoses[0].summary} Clients saw {tokens}."
    else:
        yield f"No cause of slowness stands out: clients saw {tokens}."
        yield from _device(host)
        if host.slowest[0].latency_ms > _LATE_TOKEN * (host.latency.p50_ms or 0):
            yield from _slowest(host)
        if any(check.code == "queued" and check.needs for check in host.checked):
            yield "A queue or preemption would not show, since this run has no metrics."


def request_verdict(request: SlowRequest, unit: str, median_ms: float, ordinary: bool, *, named: bool) -> str:
    of = f", of {request.group}," if named else ""
    cause, took = request.cause, f"the slowest {unit}{of} took {time(request.latency_ms)}"
    if ordinary:
        return sentence(
            f"{took}, much like the median, and its largest part is {phrase(cause)} ({time(cause.total_ms)})"
        )
    lead, extra_ms = f"{took} against a median of {time(median_ms)}", request.latency_ms - median_ms
    if 2 * (request.waiting_for_core_ms or 0) > extra_ms:
        waited = f"waited {time(request.waiting_for_core_ms)} of that for a core"
        return sentence(f"{lead}, and {waited}; what grew the most was {phrase(cause)}")
    if cause.extra_ms < MAIN_SHARE * extra_ms:
        return sentence(f"{lead}, for no single reason: {phrase(cause)} added the most, {time(cause.extra_ms)}")
    return sentence(f"{lead}: {phrase(cause)} added {time(cause.extra_ms)}")


def held_up_verdict(rank: RankTime, straggler: str) -> str:
    return f"It waits {time(rank.communication_ms)} a step in collectives, mostly for {straggler}."


def _is_healthy(host: HostReport) -> bool:
    """Whether every cause was ruled out, and nothing is left to explain."""
    wasteful = bool(host.devices) and main_device(host).compute_ms < (1 - _WASTED) * main_device(host).extent_ms
    all_checked = all(check.outcome == "ruled_out" for check in host.checked)
    return all_checked and not (host.tail or wasteful or _lacks_kernels(host))


def _slowest(host: HostReport) -> Iterator[str]:
    """What cost the most in all need not be the worst request's cause."""
    slowest, first = host.slowest[0], next(iter(host.diagnoses), None)
    median = median_of(host, slowest)
    if slowest.latency_ms <= 2 * (median + (first.extra_ms or 0 if first else 0)):
        return
    if slowest.diagnosis:
        own = [diagnosis for diagnosis in host.diagnoses if diagnosis.code == slowest.diagnosis]
        yield from (diagnosis.summary for diagnosis in own[:1] if diagnosis is not first)
    elif not first or slowest.latency_ms - median > ms(PREEMPTION):
        yield request_verdict(slowest, host.unit or "", median, ordinary=False, named=len(host.groups) > 1)
        if not first and any(check.code == "cpu_starved" and check.needs for check in host.checked):
            yield "Waiting for a core would look the same, and this run has no vitals that would tell."


def _groups(host: HostReport) -> str:
    groups = [f"{group.name} ({group.requests.count:,}, median {time(group.requests.p50_ms)})" for group in host.groups]
    return f"{len(groups)} {'models or functions' if host.unit == 'request' else 'kinds of step'}: {listed(groups, 4)}"


def _usual(host: HostReport) -> str:
    median, largest = host.latency.p50_ms or 0.0, next(iter(host.typical), None)
    text = f"the {'median' if host.latency.count > 1 else 'only'} {host.unit} took {time(median)}"
    if largest and largest.kind == "wait" and largest.ms > median / 2:
        where = f"in {phrase(largest)}" if largest.name.startswith(SPAN_WAIT) else phrase(largest)
        return f"{text}, mostly {where} ({time(largest.ms)})"
    part = _largest_part(host)
    return f"{text}, and {part}" if part else text


def _largest_part(host: HostReport) -> str | None:
    whole = "the device's time" if host.kernels else "the time in ops"
    scope, kind = next(iter(host.scopes), None), next(iter(host.op_types), None)
    if not scope:
        return None
    if kind and scope.share < _STANDS_OUT <= kind.share:
        return f"the {shorten(kind.name)} ops take {share(kind.share)} of {whole}"
    return f"{'op' if is_op(host, scope) else 'layer'} {scope_name(scope)} takes {share(scope.share)} of {whole}"


def _without_rounds(host: HostReport) -> str:
    if not host.events:
        return "The trace holds no events."
    lead, kernels, spans = "The trace shows no requests or steps", host.kernels, host.spans
    ops = sorted(host.ops, key=lambda op: -op.host_ms)
    if kernels:
        return f"{lead}. Its largest kernel is {shorten(kernels[0].name)} ({time(kernels[0].total_ms)})."
    if ops:
        return f"{lead}. Its largest op is {shorten(ops[0].name)} ({time(ops[0].host_ms)})."
    if spans:
        return f"{lead}. Its largest span is {shorten(spans[0].name)} ({time(spans[0].total_ms)})."
    return f"{lead}, and no ops."


def _lacks_kernels(host: HostReport) -> bool:
    return any(finding.code in ("missing_kernels", "untraced_device_work") for finding in host.findings)


def _device(host: HostReport) -> list[str]:
    if not host.devices:
        return []
    device, why = main_device(host), ""
    if _lacks_kernels(host):
        why = ", but some of its work is missing from the trace"
    elif device.host_idle_ms > max(device.idle_ms / 2, _WASTED / 2 * device.extent_ms):
        why = "; it idles waiting for the host"
        why += f", which is often in {shorten(device.host_in)}" if device.host_in else ""
    return [f"{device.name}: {device_line(device)}{why}."]
