"""A report's tables, as text. The terminal and the page lay out the same ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from profsync.analysis.present import wording
from profsync.analysis.present.wording import share, signed_time, time
from profsync.analysis.read.frameworks import plain_name
from profsync.analysis.results import (
    Comparison,
    Device,
    Diagnosis,
    GroupReport,
    HostReport,
    Latency,
    OpTime,
    Report,
    SlowRequest,
)

_NAME_LENGTH = 240
_LATENCY = ("count", "p50", "p90", "p99", "max", "in ops", "waiting")


@dataclass(frozen=True)
class Stretch:
    """A part of a trace, on the trace viewer's axis."""

    offset_ms: float
    length_ms: float


@dataclass(frozen=True)
class Row:
    """A `code` is a diagnosis's. `bar` has the length of each part that its table's `key` names."""

    name: str
    figures: tuple[str, ...]
    note: str = ""
    full_name: str | None = None
    code: str | None = None
    is_slow: bool = False
    stretch: Stretch | None = None
    bar: tuple[float, ...] = ()


@dataclass(frozen=True)
class Table:
    """It is false if it has no rows. `subject` heads the names, and `key` is each (style, title) in a row's bar."""

    title: str
    subject: str
    columns: tuple[str, ...]
    rows: Sequence[Row]
    note: str = ""
    key: tuple[tuple[str, str], ...] = ()

    def __bool__(self) -> bool:
        return bool(self.rows)


def examples(host: HostReport, diagnosis: Diagnosis) -> list[Stretch]:
    """Where a diagnosis can be seen in the trace."""
    known = {slow.offset_ms: slow.latency_ms for slow in host.slowest}
    usual = (host.latency.p50_ms or 0) + (diagnosis.extra_ms or 0)
    return [Stretch(offset, known.get(offset, usual)) for offset in diagnosis.offsets_ms]


def slowest(host: HostReport) -> Table:
    any_waited = any(slow.waiting_for_core_ms for slow in host.slowest)
    rows = []
    for slow in host.slowest:
        waited = [time(slow.waiting_for_core_ms)] if any_waited else []
        figures = (time(slow.latency_ms), *waited, signed_time(slow.cause.extra_ms))
        name = f"{_grown_part(host, slow)} ({time(slow.cause.total_ms)})"
        rows.append(Row(name, figures, code=slow.diagnosis, stretch=Stretch(slow.offset_ms, slow.latency_ms)))
    columns = ("latency", "wait for a core", "extra") if any_waited else ("latency", "extra")
    is_alone = host.latency.count == 1  # It has no median to differ from.
    return Table(f"The slowest {host.unit}s", "part that grew", columns, [] if is_alone else rows)


def _grown_part(host: HostReport, slow: SlowRequest) -> str:
    median = wording.median_of(host, slow)
    is_spread = slow.cause.extra_ms < wording.MAIN_SHARE * (slow.latency_ms - median)
    if is_spread and slow.latency_ms > 2 * median:
        return f"several parts, the most in {wording.phrase(slow.cause)}"
    return wording.phrase(slow.cause)


def where_time_goes(host: HostReport) -> list[Table]:
    """The one that says most comes first."""
    found = (_kernels(host), _layers(host), _launching_ops(host), _ops(host), _op_types(host), _spans(host))
    return list(filter(None, found))


def details(host: HostReport) -> list[Table]:
    """What is shown of a host only on request."""
    found = (_groups(host), *map(_batch_sizes, host.groups), _tail(host), *where_time_goes(host)[1:])
    return list(filter(None, found))


def _latency(latency: Latency) -> tuple[str, ...]:
    times = (latency.p50_ms, latency.p90_ms, latency.p99_ms, latency.max_ms, latency.running_ms, latency.waiting_ms)
    return (f"{latency.count:,}", *map(time, times))


def _groups(host: HostReport) -> Table:
    rows = [Row(group.name, _latency(group.requests)) for group in host.groups]
    return Table("Groups", "group", _LATENCY, rows if len(rows) > 1 else [], "each is judged by itself")


def _batch_sizes(group: GroupReport) -> Table:
    rows = []
    for size in group.batch_sizes:
        name = f"{size.least:,}" if size.least == size.most else f"{size.least:,} to {size.most:,}"
        rows.append(Row(name, (f"{size.steps:,}", time(size.p50_ms), time(size.token_ms))))
    return Table(f"Steps of {group.name}", f"requests in a step of {group.name}", ("steps", "p50", "a token"), rows)


def _tail(host: HostReport) -> Table:
    rows = [
        Row(wording.phrase(cause), (f"{cause.count:,}", time(cause.latency_ms), signed_time(cause.extra_ms)))
        for cause in host.tail
    ]
    columns = (f"slow {host.unit}s", "median latency", "median extra")
    return Table(f"All slow {host.unit}s", "part that grew", columns, rows if len(rows) > 1 else [])


def kernel_names(host: HostReport) -> dict[str, str]:
    """The short name for each full one."""
    short = _numbered([wording.shorten(kernel.short_name, _NAME_LENGTH) for kernel in host.kernels])
    return {kernel.name: name for kernel, name in zip(host.kernels, short, strict=True)}


def _numbered(names: list[str]) -> list[str]:
    """Tell apart those that shortening has made alike."""
    totals, seen, numbered = Counter(names), Counter[str](), []
    for name in names:
        seen[name] += 1
        numbered.append(f"{name} #{seen[name]}" if totals[name] > 1 else name)
    return numbered


def _kernels(host: HostReport) -> Table:
    names, rows = kernel_names(host), []
    for kernel in host.kernels:
        figures = (time(kernel.total_ms), f"{kernel.count:,}", time(kernel.max_ms))
        rows.append(Row(names[kernel.name], figures, full_name=kernel.name))
    return Table("Kernels", "kernel", ("device time", "calls", "longest"), rows)


def _layers(host: HostReport) -> Table:
    """The outermost scopes, whose shares add up, each with its largest part."""
    rows = []
    for scope in host.scopes:
        if scope.depth == 1:
            name = wording.scope_name(scope)
            parts = [part for part in host.scopes if (part.parent, part.group) == (scope.name, scope.group)]
            if parts:
                name += f" ({share(parts[0].share)} in {wording.shorten(parts[0].name)})"
            rows.append(Row(name, (time(scope.self_ms), share(scope.share))))
    says_more_than_ops = not all(wording.is_op(host, scope) for scope in host.scopes[:5])
    columns = ("device time" if host.kernels else "self time", "share")
    return Table("Layers", "layer", columns, rows if says_more_than_ops else [])


def _op_name(op: OpTime) -> str:
    name = plain_name(op.name)
    if 2 * op.device_wait_ms > op.self_ms:
        name += " (waiting for a device)"
    elif op.type not in ("", name.rpartition("/")[2]):
        name += f" ({op.type})"
    return wording.fit(name, _NAME_LENGTH)


def _launching_ops(host: HostReport) -> Table:
    ops = sorted((op for op in host.ops if op.device_ms), key=lambda op: -op.device_ms)
    rows = [Row(_op_name(op), (time(op.device_ms), time(op.host_ms), f"{op.count:,}")) for op in ops]
    columns = ("device time", "host time", "calls")
    return Table("Ops by device time", "op", columns, rows, "that of the kernels that each launched")


def _ops(host: HostReport) -> Table:
    rows = []
    for op in host.ops:
        figures = (time(op.self_ms), share(op.self_ms / (host.op_ms or 1)), f"{op.count:,}", time(op.max_ms))
        rows.append(Row(_op_name(op), figures))
    note = f"{time(host.op_ms)} in all"
    if host.unit and host.unattributed_ms:
        note += f"; {time(host.unattributed_ms)} of work belongs to no whole {host.unit}"
    columns = ("host time" if host.kernels else "self time", "share", "calls", "longest")
    return Table("Ops on the host" if host.kernels else "Ops", "op", columns, rows, note)


def _op_types(host: HostReport) -> Table:
    rows = [Row(kind.name, (time(kind.self_ms), share(kind.share))) for kind in host.op_types]
    return Table("Ops by type", "type of op", ("self time", "share"), rows if len(rows) > 1 else [])


def _spans(host: HostReport) -> Table:
    rows = [
        Row(wording.shorten(span.name, _NAME_LENGTH), (time(span.total_ms), f"{span.count:,}", time(span.max_ms)))
        for span in host.spans
    ]
    columns = ("host time" if host.kernels else "time", "calls", "longest")
    return Table("Your spans and NVTX ranges", "span", columns, rows)


def devices(host: HostReport) -> Table:
    return _device_table("Devices", "device", ((device.name, device) for device in host.devices))


def busiest_devices(report: Report) -> Table:
    busiest = {host.host: wording.main_device(host) for host in report.hosts if host.devices}
    named = [(f"{device.name} of {host}", device) for host, device in sorted(busiest.items())]
    return _device_table("Each host's busiest device", "busiest device", named if len(report.hosts) > 1 else [])


def _device_table(title: str, subject: str, named: Iterable[tuple[str, Device]]) -> Table:
    rows = []
    for name, device in named:
        parts = (device.compute_ms, device.communication_ms, device.copy_ms, device.idle_ms)
        shares = tuple(part / (device.extent_ms or 1) for part in parts)
        rows.append(Row(name, tuple(map(time, (*parts, device.host_idle_ms))), bar=shares))
    key = (("op", "compute"), ("communication", "communication"), ("copy", "copies"), ("wait", "idle"))
    note = "from its first event to its last; communication and copies count where nothing computes"
    return Table(title, subject, (*(part for _, part in key), "idle for the host"), rows, note, key)


def hosts(report: Report) -> Table:
    outliers = {outlier.host for outlier in report.outliers}
    rows = [
        Row(host.host, _latency(host.latency), "outlier", is_slow=True)
        if host.host in outliers
        else Row(host.host, _latency(host.latency))
        for host in report.hosts
    ]
    return Table(f"{len(rows):,} hosts", "host, the worst first", _LATENCY, rows if len(rows) > 1 else [])


def ranks(report: Report) -> Table:
    longest = max((rank.step_ms for rank in report.ranks), default=0) or 1
    rows = [
        Row(
            rank.name,
            (f"{rank.steps:,}", *map(time, (rank.step_ms, rank.own_ms, rank.communication_ms))),
            bar=(rank.own_ms / longest, rank.communication_ms / longest),
        )
        for rank in sorted(report.ranks, key=lambda rank: rank.communication_ms)
    ]
    return Table(
        "Ranks",
        "rank, the last to arrive first",
        ("steps", "mean step", "its own", "in collectives"),
        rows,
        "the one that waits least in collectives is the one that the others wait for",
        (("op", "its own time"), ("communication", "in collectives, computing nothing")),
    )


def sides(comparison: Comparison, name: str, base_name: str) -> Table:
    rows = [Row(base_name, _latency(comparison.base_latency), "the base"), Row(name, _latency(comparison.latency))]
    subject = f"{comparison.group}, in" if comparison.groups[1:] else "run"
    return Table("Latency", subject, _LATENCY, rows)


def group_changes(comparison: Comparison) -> Table:
    rows = []
    for group in comparison.groups:
        base, new = group.base_latency, group.latency
        times = map(time, (base.p50_ms, new.p50_ms, base.p99_ms, new.p99_ms))
        figures = (f"{base.count:,}", f"{new.count:,}", *times)
        rows.append(Row(group.name, figures, group.change, is_slow=group.change == "slower"))
    columns = ("base count", "count", "base p50", "p50", "base p99", "p99")
    return Table("Each group", "group", columns, rows if len(rows) > 1 else [])


def differences(comparison: Comparison) -> Table:
    rows = [Row(setting.name, (setting.base, setting.value)) for setting in comparison.differences]
    return Table("What else differs", "what else differs", ("in the base", "here"), rows)


def changes(comparison: Comparison) -> list[Table]:
    ops, layers = [], []
    for op, name in zip(comparison.ops, _numbered([wording.phrase(op) for op in comparison.ops]), strict=True):
        figures = (signed_time(op.delta_ms), time(op.base_ms), time(op.ms))
        note: str = op.change if op.change in ("appeared", "vanished") else ""
        ops.append(Row(name, figures, note, full_name=op.name, is_slow=op.delta_ms > 0))
    op_names = {op.name for op in comparison.ops}
    for scope in comparison.scopes:
        if scope.name not in op_names:
            figures = (signed_time(scope.delta_ms), time(scope.base_ms), time(scope.ms))
            note = scope.group if comparison.groups[1:] else ""
            layers.append(Row(wording.shorten(scope.name), figures, note, is_slow=scope.delta_ms > 0))
    columns = ("change", "from", "to")
    found = (
        Table("Layers that changed", f"layer, in the median {comparison.unit}", columns, layers, "beyond noise"),
        Table("Ops that changed", f"mean per {comparison.unit or 'trace'}", columns, ops, "beyond noise"),
    )
    return list(filter(None, found))
