"""launch_bound and host_sync: a device stood idle because the host gave it its work too late."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from profsync.analysis.columns import NS_PER_MS
from profsync.analysis.diagnose.case import Case, Trouble, time
from profsync.analysis.measure.devices import Usage
from profsync.analysis.present import wording
from profsync.units import format_count

_FEWEST_KERNELS = 10
_TINY_KERNEL_NS = 10_000  # About what it takes a framework to launch one.
_IDLE = 0.15  # Of the device's time. Less is not worth a change to the model's code.
_IDLE_BETWEEN_BIGGER_KERNELS = 0.4
_IDLE_AFTER_SYNCS, _SOME_IDLE_AFTER_SYNCS = 0.1, 0.02
_LEAST_SYNC_COST = NS_PER_MS


def launch_bound(case: Case) -> Iterator[Trouble]:
    usage = case.facts.totals.devices.main
    if not usage or usage.computing < _FEWEST_KERNELS:
        return
    mean, idle = usage.compute / usage.computing, usage.idle
    tiny = mean < _TINY_KERNEL_NS
    lost = idle.dispatch
    firm = lost >= (_IDLE if tiny else _IDLE_BETWEEN_BIGGER_KERNELS) * usage.in_use
    if not firm and tiny:
        lost += idle.other
    if lost < (_IDLE if tiny else 2 * _IDLE) * usage.in_use:
        return
    evidence = f"it ran {format_count(usage.computing, 'kernel')} of {time(mean)} on average, and each gap ended with "
    evidence += "one that the host had not yet launched when the gap began"
    if case.facts.source.has_modules:
        evidence += ". Recording Python stacks slows the host, so it is less without them"
    yield _throughout(
        case,
        usage,
        lost,
        code="launch_bound",
        firm=firm,
        subject=usage.name,
        headline=f"{usage.name} is idle {wording.share(1 - usage.busy / usage.in_use)} of the time: the host launches "
        "kernels more slowly than it runs them",
        evidence=evidence,
        advice="launch fewer, bigger kernels: CUDA graphs (torch.compile with mode='reduce-overhead'), fusion "
        "(torch.compile, or XLA's jit_compile), or a bigger batch. Check it with --against",
    )


def host_sync(case: Case) -> Iterator[Trouble]:
    """A host that waits for a busy device loses nothing. The cost is the idle time after, with nothing queued."""
    usage = case.facts.totals.devices.main
    if not usage or usage.idle.sync < max(_LEAST_SYNC_COST, _SOME_IDLE_AFTER_SYNCS * usage.in_use):
        return
    label = usage.sync_cost.most_common(1)[0][0]
    name, lost, times = case.facts.source.labels[label], usage.idle.sync, usage.syncs.total()
    others = "" if len(usage.syncs) == 1 else "mostly "
    yield _throughout(
        case,
        usage,
        lost,
        code="host_sync",
        firm=lost >= _IDLE_AFTER_SYNCS * usage.in_use and times > 1,
        subject=name,
        headline=f"{usage.name} is idle {wording.share(lost / usage.in_use)} of the time after the host has stopped to "
        f"wait for it, {others}in {wording.shorten(name)}",
        evidence=f"the host waited {'once' if times == 1 else f'{times:,} times'} until the device had run dry, and "
        f"the device then stood for {time(lost)} in all while the host caught up",
        advice="keep values on the device: call .item(), .cpu() and synchronize() less often or a step later, and "
        "copy from pinned memory with non_blocking=True. Check it with --against",
        began=usage.sync_began,
    )


def _throughout(case: Case, usage: Usage, lost: int, *, firm: bool, **said: Any) -> Trouble:
    """Where kernels are missing from the trace, a device only seems idle."""
    count = case.facts.count
    firm &= not case.facts.totals.devices.incomplete
    said.setdefault("began", [usage.first])
    return Trouble(firm=firm, hit=range(count), extra=lost / count if count else None, cost=lost, **said)
