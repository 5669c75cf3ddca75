"""The report's answers in plain sentences, and the phrases that the terminal and the page share."""

from __future__ import annotations

from collections.abc import Sequence

from profsync.analysis.diagnose.rules import all_rules
from profsync.analysis.read.frameworks import plain_name
from profsync.analysis.results import (
    BATCH_WAIT,
    COMPILING,
    EXECUTOR,
    IDLE,
    OTHER_WORK,
    OUTSIDE,
    SPAN_WAIT,
    Batching,
    Cause,
    Device,
    Finding,
    HostReport,
    OpChange,
    Part,
    ScopeTime,
    SlowRequest,
    TailCause,
)
from profsync.trace.kernel_names import short_name
from profsync.units import format_count, format_time

_NAME_LENGTH = 80
_LEAST_SHOWN = 0.005  # Of a device's time.
_WAITS = {
    OTHER_WORK: "waiting for a thread while other ops ran",
    EXECUTOR: "executor time between ops",
    COMPILING: "compiling",
    OUTSIDE: "time outside the model",
    IDLE: "waiting with no op running",
}
MAIN_SHARE = 0.4  # A cause that explains less of the extra time than this is only one of many.


def time(milliseconds: float | None) -> str:
    return "-" if milliseconds is None else format_time(milliseconds / 1000)


def signed_time(milliseconds: float) -> str:
    return f"{'' if milliseconds < 0 else '+'}{time(milliseconds)}"


def share(part: float) -> str:
    return f"{part:.0%}" if abs(part) >= 0.095 or not part else f"{part * 100:.2g}%"


def offset(milliseconds: float) -> str:
    """Spell a place in the trace viewer, which needs more figures than a duration does."""
    return f"{milliseconds:,.1f} ms"


def times(factor: float) -> str:
    return f"{factor:,.{0 if factor >= 10 else 1}f} times"


def listed(items: Sequence[str], most: int, last: str = "and") -> str:
    """Return `a, b and c`, or `a, b and 7 more`."""
    items = [*items[:most], f"{len(items) - most:,} more"] if len(items) > most else items
    return f" {last} ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


def cut(text: str, length: int) -> str:
    """Cut from the middle: an op's name differs from its neighbours' at the end, and a kernel's at the start."""
    head = (length - 3) // 2
    return text if len(text) <= length else f"{text[:head]}...{text[head + 3 - length :]}"


def shorten(name: str, length: int = _NAME_LENGTH) -> str:
    """Drop an op's wrappers, and then its outer scopes, but last those with a number: they say which layer it is."""
    parts = plain_name(short_name(name)).split("/", 30)
    for index in sorted(range(len(parts) - 1), key=lambda index: any(map(str.isdigit, parts[index]))):
        if len(_joined(parts)) > length:
            parts[index] = "..."
    return cut(_joined(parts), length)


def fit(text: str, length: int) -> str:
    """Shorten a phrase, first by the scopes of the op that it names."""
    path = max(text.split(" "), key=lambda word: word.count("/"))
    return cut(text.replace(path, shorten(path, max(length - len(text) + len(path), 30)), 1), length)


def scope_name(scope: ScopeTime) -> str:
    return f"{shorten(scope.name)} of {scope.group}" if scope.group else shorten(scope.name)


def is_op(host: HostReport, scope: ScopeTime) -> bool:
    """An op with no scope around it stands for itself among the layers."""
    return scope.name in {op.name for op in host.ops} | {kernel.short_name for kernel in host.kernels}


def median_of(host: HostReport, slow: SlowRequest) -> float:
    """The median latency of its own group."""
    return next((group.requests.p50_ms or 0 for group in host.groups if group.name == slow.group), 0)


def _joined(parts: Sequence[str]) -> str:
    return "/".join(part for index, part in enumerate(parts) if part != "..." or parts[index - 1 : index] != ["..."])


def phrase(part: Part | Cause | TailCause | OpChange) -> str:
    """Name an op or a wait, such that it can be the subject of a sentence."""
    if part.kind == "op":
        return f"op {shorten(part.name)}"
    behind = part.behind if isinstance(part, Cause | TailCause) else None
    if part.name == BATCH_WAIT:
        return "waiting for a batch" + (f" while op {shorten(behind)} ran" if behind else "")
    if part.name == OTHER_WORK and behind:
        return f"waiting while op {shorten(behind)} ran for others"
    return _WAITS.get(part.name) or f"span {shorten(part.name.removeprefix(SPAN_WAIT))}"


def sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def host_line(host: HostReport) -> str:
    text = f"{format_count(host.events, 'event')} in {time(host.window_ms)}"
    if host.unit:
        text += f"; {format_count(host.latency.count, host.unit)}"
    if host.unit == "step":
        text += f" ({'marked as' if host.steps.marked else 'inferred from'} '{shorten(host.steps.name or '', 40)}')"
        text += ", timed on the device" if host.steps.by_device else ""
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


def main_device(host: HostReport) -> Device:
    return max(host.devices, key=lambda device: device.busy_ms)


def device_line(device: Device) -> str:
    """Return `compute 64%, communication 27%, idle 9%, of 1.2 s`."""
    parts = {"compute": device.compute_ms, "communication": device.communication_ms, "copies": device.copy_ms}
    shares = {name: part / (device.extent_ms or 1) for name, part in (parts | {"idle": device.idle_ms}).items()}
    shown = (f"{name} {share(part)}" for name, part in shares.items() if part >= _LEAST_SHOWN or name == "compute")
    return f"{', '.join(shown)}, of {time(device.extent_ms)}"


def finding_line(finding: Finding, hosts_in_run: int) -> str:
    if hosts_in_run == 1 or not finding.hosts:
        return finding.message
    others = f" (likewise on {format_count(len(finding.hosts) - 1, 'other host')})" if finding.hosts[1:] else ""
    return f"on {finding.hosts[0]}, {finding.message}{others}"


def checked_lines(host: HostReport) -> list[str]:
    """Return `ruled out: compiling, a bigger input.` and `not checked: waiting for a core (needs ...).`"""
    ruled_out = [cause_name(check.code) for check in host.checked if check.outcome == "ruled_out"]
    by_need: dict[str | None, list[str]] = {}
    for check in host.checked:
        if check.outcome == "not_checked":
            by_need.setdefault(check.needs, []).append(cause_name(check.code))
    lines = []
    if ruled_out:
        lines.append(f"ruled out: {', '.join(ruled_out)}.")
    if by_need:
        unchecked = [f"{', '.join(names)} (needs {needs})" for needs, names in by_need.items()]
        lines.append(f"not checked: {'; '.join(unchecked)}.")
    return lines


def cause_name(code: str) -> str:
    return next((rule.name for rule in all_rules() if rule.code == code), f"a {code}")
