"""A comparison in plain sentences."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from profsync.analysis.present.wording import listed, phrase, sentence, share, shorten, time, times
from profsync.analysis.results import Comparison, Diagnosis, GroupChange, OpChange, Outlier, ScopeChange, Unit

_FAR_FROM_MEASURED = 0.1


def verdict(comparison: Comparison, tail: Diagnosis | None, alike: bool) -> str:
    """`tail` is the diagnosis behind a change in p99. `alike` says whether both sides run some of the same ops."""
    main, others = comparison.groups[0], comparison.groups[1:]
    told = [_judgement(comparison, tail)]
    if not alike:
        told.insert(0, "These share almost no ops: check that the base is the same model.")
    elif main.confidence == "low" and main.change != "unclear":
        counts = f"{main.latency.count:,} {comparison.unit}s against {main.base_latency.count:,}"
        told.append(f"With only {counts}, confidence is low.")
    for change, words in (
        ("slower", "Also slower"),
        ("faster", "Faster"),
        ("same", "Unchanged"),
        ("unclear", "Too noisy or too few to tell"),
        ("appeared", "New, so not compared"),
        ("vanished", "Only in the base"),
    ):
        if names := [shorten(group.name) for group in others if group.change == change]:
            told.append(f"{words}: {listed(names, 3)}.")
    if rises := list(tail_rises(comparison)):
        told.append(f"However, {listed(rises, 2)}: report this run alone to see why.")
    if fall := _tail_fall(main):
        told.append(fall)
    return " ".join(told)


def cannot_compare(comparison: Comparison, units: Sequence[Unit | None], *, alike: bool, fewest: int) -> str:
    if all(units) and not alike:
        kinds = f"{units[0]}s, and this has {'other ' * (units[0] == units[1])}{units[1]}s"
        return f"Cannot compare latency: the base has {kinds}. Mark both alike, with profsync.annotate."
    counts = comparison.base_latency.count, comparison.latency.count
    if min(counts) >= fewest:
        return f"Cannot compare latency: no model has {fewest} {comparison.unit}s on each side."
    has = f"the base has {counts[0]:,} and this has {counts[1]:,}"
    return f"Cannot compare latency: that takes {fewest} requests or steps on each side, and {has}."


def outlier_verdict(outliers: Sequence[Outlier]) -> str:
    if diagnosis := outliers[0].diagnosis:
        others = [each.diagnosis.subject or each.host if each.diagnosis else each.host for each in outliers[1:]]
        return f"{diagnosis.summary} Also slow: {', '.join(others)}." if others else diagnosis.summary
    comparison = outliers[0].comparison
    how = f"{_of(comparison, 'with {} ')}{_against(comparison.groups[0], comparison.base)}"
    text = f"Host {outliers[0].host} is the outlier, {how}: {_reason(comparison)}."
    if len(outliers) > 1:
        text += f" Also slow: {', '.join(outlier.host for outlier in outliers[1:])}."
    return text


def movement(group: GroupChange, verb: str = "") -> str:
    before, after = group.base_latency, group.latency
    name, old, new = ("p99", before.p99_ms, after.p99_ms)
    if group.percentile == "p50":
        name, old, new = ("median", before.p50_ms, after.p50_ms)
    return " ".join(filter(None, (name, verb, time(new), "against", time(old))))


def tail_rises(comparison: Comparison, allowance: float = 0) -> Iterator[str]:
    """Describe each tail that rose far more than its median did, and that was not itself judged a regression."""
    for group in comparison.groups:
        before, after, median = group.base_latency, group.latency, 1 + max(group.slower_by or 0, 0)
        tails = (("p99", before.p99_ms, after.p99_ms, 2), ("p90", before.p90_ms, after.p90_ms, 1.5))
        for name, old, new, factor in tails if group.slower_by is not None and group.percentile == "p50" else ():
            if old and new and new > old * max(factor * median, 1 + allowance):
                of = f" of {shorten(group.name)}" if comparison.groups[1:] else ""
                yield f"{name}{of} rose from {time(old)} to {time(new)}"
                break


def _tail_fall(group: GroupChange) -> str:
    """Someone who mended a rare slowness looks for this, even where the base is too short to prove it."""
    old, new = group.base_latency.p99_ms, group.latency.p99_ms
    if group.percentile == "p99" or not old or not new or 2 * new >= old * (1 + min(group.slower_by or 0, 0)):
        return ""
    return (
        f"p99 fell from {time(old)} to {time(new)}, which may be chance: "
        "to be sure takes about five slow requests of one cause in the base."
    )


def _of(comparison: Comparison, form: str) -> str:
    return form.format(shorten(comparison.group or "")) if comparison.groups[1:] else ""


def _judgement(comparison: Comparison, tail: Diagnosis | None) -> str:
    main, of = comparison.groups[0], _of(comparison, " in {}")
    changes = {op.change for op in comparison.ops}
    slower = [op for op in comparison.ops if op.delta_ms > 0 and not changes >= {"appeared", "vanished"}]  # Or renamed.
    but = f" But {_change(slower[0], comparison.unit)}." if slower else ""
    if main.change == "same":
        return f"No change from the base{of}: {movement(main)}.{but}"
    if main.change == "unclear":
        low, high = main.low or 0, main.high or 0
        why = f"and chance allows anything from {low:+.0%} to {high:+.0%}. Capture for longer"
        if high > 0.5:
            why = "and it wandered widely within the captures. Capture for longer, on a quiet machine"
        if low * high > 0:
            why = "but no layer clearly moved against the others, as on a machine of another speed or load"
        return f"Too noisy to tell{of}: {movement(main)}, {why}.{but}"
    reason = _reason(comparison)
    if tail and tail.code != "slow_op":
        reason = f"{'in the base, ' * (main.change == 'faster')}{tail.summary[0].lower()}{tail.summary[1:-1]}"
    lead = _of(comparison, "{} is ") + _against(main, "the base")
    text = f"{lead}: {reason}." if comparison.groups[1:] else sentence(f"{lead}: {reason}")
    return (
        f"{text} As measured, with the machine's changes in it, the {movement(main, 'is')}." if evened(main) else text
    )


def evened(group: GroupChange) -> bool:
    """Whether the change that is left without the machine's is far from the one measured."""
    rise, measured = group.rise or 0, group.slower_by or 0
    return rise * measured <= 0 or abs(rise - measured) > _FAR_FROM_MEASURED * (1 + measured)


def _against(group: GroupChange, base: str) -> str:
    """Return `25% slower than BASE`, `3.2 times as slow as BASE` or `40% faster than BASE`, and the figures."""
    rise = (group.rise if evened(group) else group.slower_by) or 0
    how = f"{times(rise + 1)} as slow as" if rise >= 0.95 else f"{share(abs(rise))} {group.change} than"
    if evened(group):
        return f"{how} {base}, at equal machine speed and load"
    return f"{how} {base}{' in the tail' * (group.percentile == 'p99')} ({movement(group)})"


def _change(change: OpChange, unit: str | None) -> str:
    if change.change in ("appeared", "vanished"):
        return f"{phrase(change)} {change.change}, at {time(abs(change.delta_ms))} a {unit}"
    return f"{phrase(change)} takes {time(change.ms)} a {unit} against {time(change.base_ms)}"


def _takes(layer: ScopeChange, unit: str | None) -> str:
    if not layer.base_ms or not layer.ms:
        return f"is {'new' if layer.ms else 'gone'}, at {time(abs(layer.delta_ms))} a {unit}"
    return f"takes {time(layer.ms)} a {unit} against {time(layer.base_ms)}"


def _reason(comparison: Comparison) -> str:
    """Name the layers that changed, or the ops where those say as much."""
    sign = 1 if comparison.change == "slower" else -1
    ops = [each for each in comparison.ops if each.delta_ms * sign > 0]
    layers = [each for each in comparison.scopes if each.delta_ms * sign > 0 and each.group == comparison.group]
    told = [(abs(each.delta_ms), _change(each, comparison.unit)) for each in ops]
    if layers and comparison.percentile == "p50" and (not ops or (ops[0].kind == "op" and "/" in ops[0].name)):
        told = [(abs(each.delta_ms), f"layer {shorten(each.name)} {_takes(each, comparison.unit)}") for each in layers]
    if told:
        large = [text for size, text in told[:2] if size >= told[0][0] / 4]
        return ", and ".join(large) + (f" ({len(told) - 2} more changed)" if told[2:] and large[1:] else "")
    before, after = comparison.base_latency, comparison.latency
    return (
        f"no one op stands out, as time in ops went from {time(before.running_ms)} to {time(after.running_ms)},"
        f" and waiting from {time(before.waiting_ms)} to {time(after.waiting_ms)}"
    )
