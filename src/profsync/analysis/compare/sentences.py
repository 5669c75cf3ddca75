"""A comparison in plain sentences. Each leads with what was measured."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from profsync.analysis.compare.judge import SAME_WITHIN, Judgement
from profsync.analysis.compare.layers import NOTABLE
from profsync.analysis.compare.whole import CROWDED, Machines
from profsync.analysis.present.wording import cut, listed, phrase, sentence, share, shorten, time, times
from profsync.analysis.results import Comparison, Diagnosis, GroupChange, OpChange, Outlier, ScopeChange, Unit

_NEARLY_DOUBLED, _A_TENTH = 0.95, -0.9  # Beyond these, a percentage is hard to read.
_ROUNDED_TO = 1e-4  # As shares are in the result.
_OTHER_GROUPS = {
    "slower": "Also slower",
    "faster": "Faster",
    "same": "Unchanged",
    "unclear": "Too noisy or too few to tell",
    "appeared": "New, so not compared",
    "vanished": "Only in the base",
}


def verdict(comparison: Comparison, machines: Machines, found: Judgement, alike: bool) -> str:
    """`found` is the judgement of the first group. `alike` says whether both sides run some of the same ops."""
    main, others = comparison.groups[0], comparison.groups[1:]
    told = [
        _judgement(comparison, machines, found.tail),
        _machine(comparison, machines, found),
        _differences(comparison),
    ]
    if not alike:
        told.insert(0, "These share almost no ops: check that the base is the same model.")
    elif main.confidence == "low" and main.change != "unclear":
        counts = f"{main.latency.count:,} {comparison.unit}s against {main.base_latency.count:,}"
        told.append(f"With only {counts}, confidence is low.")
    for change, words in _OTHER_GROUPS.items():
        if names := [shorten(group.name) for group in others if group.change == change]:
            told.append(f"{words}: {listed(names, 3)}.")
    if rises := list(tail_rises(comparison)):
        told.append(f"However, {listed(rises, 2)}: report this run alone to see why.")
    told.append(_tail_fall(main))
    return " ".join(filter(None, told))


def cannot_compare(comparison: Comparison, units: Sequence[Unit | None], *, alike: bool, fewest: int) -> str:
    if all(units) and not alike:
        ours = f"other {units[1]}s" if units[0] == units[1] else f"{units[1]}s"
        kinds = f"the base has {units[0]}s, and this has {ours}"
        return f"Cannot compare latency: {kinds}. Mark both alike, with profsync.annotate."
    counts = comparison.base_latency.count, comparison.latency.count
    if min(counts) >= fewest:
        return f"Cannot compare latency: no model has {fewest} {comparison.unit}s on each side."
    has = f"the base has {counts[0]:,} and this has {counts[1]:,}"
    return f"Cannot compare latency: that takes {fewest} requests or steps on each side, and {has}."


def outlier_verdict(outliers: Sequence[Outlier]) -> str:
    worst, comparison = outliers[0], outliers[0].comparison
    if worst.diagnosis:
        told = [worst.diagnosis.summary]
    else:
        how = _named(comparison, "with {} ") + _against(comparison.groups[0], comparison.base)
        told = [f"Host {worst.host} is the outlier, {how}: {_reason(comparison)}."]
        told += [sentence(loop) if (loop := _loop(comparison)) else "", _differences(comparison)]
    if others := [(other.diagnosis and other.diagnosis.subject) or other.host for other in outliers[1:]]:
        told.append(f"Also slow: {', '.join(others)}.")
    return " ".join(filter(None, told))


def movement(group: GroupChange) -> str:
    before, after = group.base_latency, group.latency
    if group.percentile == "p99":
        return f"p99 {time(after.p99_ms)} against {time(before.p99_ms)}"
    return f"median {time(after.p50_ms)} against {time(before.p50_ms)}"


def how_much(rise: float) -> str:
    """Return `25% slower`, `3.2 times as slow` or `40% faster`."""
    if rise >= _NEARLY_DOUBLED:
        return f"{times(rise + 1)} as slow"
    if rise <= _A_TENTH:
        return f"{times(1 / max(rise + 1, _ROUNDED_TO))} as fast"
    return f"{share(rise)} slower" if rise >= 0 else f"{share(-rise)} faster"


def tail_rises(comparison: Comparison, allowance: float = 0) -> Iterator[str]:
    """Describe each tail that rose far more than its median did, and that was not itself judged a regression."""
    for group in comparison.groups:
        if group.slower_by is None or group.percentile == "p99":
            continue
        before, after, median = group.base_latency, group.latency, 1 + max(group.slower_by, 0)
        of = f" of {shorten(group.name)}" if comparison.groups[1:] else ""
        tails = (("p99", before.p99_ms, after.p99_ms, 2), ("p90", before.p90_ms, after.p90_ms, 1.5))
        for name, old, new, factor in tails:
            if old and new and new > old * max(factor * median, 1 + allowance):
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


def _named(comparison: Comparison, form: str) -> str:
    """The group needs naming only if there are several."""
    return form.format(shorten(comparison.group or "")) if comparison.groups[1:] else ""


def _against(group: GroupChange, base: str) -> str:
    rise = group.slower_by or 0
    than = "than" if _A_TENTH < rise < _NEARLY_DOUBLED else "as"
    where = " in the tail" if group.percentile == "p99" else ""
    return f"{how_much(rise)} {than} {base}{where} ({movement(group)})"


def _judgement(comparison: Comparison, machines: Machines, tail: Diagnosis | None) -> str:
    main = comparison.groups[0]
    measured = _named(comparison, "{} is ") + _against(main, "the base")
    if main.change in ("slower", "faster"):
        if tail and tail.code != "slow_op":
            side = "In the base: " if main.change == "faster" else ""
            return f"{measured}. {side}{tail.summary}"
        if (main.slower_by or 0) * (main.rise or 0) < 0:  # The next sentence says how.
            return f"{measured}, but {_reason(comparison) if comparison.ops else 'that hides a change'}."
        return f"{measured}: {_reason(comparison)}."

    if main.change == "same":
        text = f"No change from the base{_named(comparison, ' in {}')}: {movement(main)}."
    elif abs(main.slower_by or 0) <= SAME_WITHIN and abs(main.rise or 0) <= SAME_WITHIN:
        text = f"Too noisy to tell{_named(comparison, ' in {}')}: {movement(main)}, and {_chance(main)}."
    elif machines.crowded or abs((main.rise or 0) - (main.slower_by or 0)) > NOTABLE:
        text = f"{measured}, but that may be the machine's doing."
    elif (main.low or 0) * (main.high or 0) > 0:
        text = f"{measured}, but no layer moved against the others, and a machine's speed can drift that far."
    else:
        text = f"{measured}, but too noisy to tell: {_chance(main)}."
    renamed = {"appeared", "vanished"} <= {op.change for op in comparison.ops}
    slower = [op for op in comparison.ops if op.delta_ms > 0 and not renamed]
    return f"{text} Even so, {_op_change(slower[0], comparison.unit)}." if slower else text


def _chance(group: GroupChange) -> str:
    return f"chance allows anything from {group.low or 0:+.0%} to {group.high or 0:+.0%}. Capture for longer"


def _machine(comparison: Comparison, machines: Machines, found: Judgement) -> str:
    """Say how the rise that the gate judges comes to differ from the one that was measured."""
    main = comparison.groups[0]
    if main.change == "same" or main.percentile == "p99":
        return ""
    net = how_much(found.rise) if abs(found.rise) >= 0.01 else "as fast"
    differs = abs(found.rise - found.slower_by) > NOTABLE
    if found.rise_of == "the faster half":
        net += " in the faster half of each capture"
    seen = list(_held_up(machines)) if machines.crowded else []
    if machines.taken_out and (loop := _loop(comparison)):
        seen.append(loop)
    if found.rise_of == "the layers" and differs:
        rest = f"; {', and '.join(seen)}" if seen else ", but the rest of the model moved the other way"
        return f"By itself that makes it {net}{rest}."
    if seen:
        return sentence(f"{', and '.join(seen)}: without that it is {net}")
    told = [f"Its speed wandered, and it is {net}."] if differs and found.rise_of == "the faster half" else []
    if machines.unseen and not comparison.ops and max(abs(found.slower_by), abs(found.rise)) > SAME_WITHIN:
        told.append("Without vitals on both sides, a busier machine cannot be ruled out.")
    return " ".join(told)


def _held_up(machines: Machines) -> Iterator[str]:
    for what, theirs, ours in (
        ("waiting for cores that others held", machines.base.crowding, machines.new.crowding),
        ("slow page faults", *machines.faults),
    ):
        if max(ours or 0, theirs or 0) >= CROWDED / 2:
            added, before = (f"{side:.0%}" if side is not None else "an unknown share" for side in (ours, theirs))
            yield f"{what} added {added} to its CPU time, against {before} in the base"


def _loop(comparison: Comparison) -> str:
    change = comparison.loop_slower_by or 0
    return f"its cores were {how_much(change)} at a fixed loop" if abs(change) > NOTABLE else ""


def _differences(comparison: Comparison) -> str:
    told = [f"{found.name} ({cut(found.value, 60)} against {cut(found.base, 60)})" for found in comparison.differences]
    return sentence(f"they differ in {listed(told, 4)}") if told else ""


def _op_change(op: OpChange, unit: Unit | None) -> str:
    if op.change in ("appeared", "vanished"):
        return f"{phrase(op)} {op.change}, at {time(abs(op.delta_ms))} a {unit}"
    return f"{phrase(op)} takes {time(op.ms)} a {unit} against {time(op.base_ms)}"


def _layer_change(layer: ScopeChange, unit: Unit | None) -> str:
    if not layer.base_ms or not layer.ms:
        return (
            f"layer {shorten(layer.name)} is {'new' if layer.ms else 'gone'}, at {time(abs(layer.delta_ms))} a {unit}"
        )
    return f"layer {shorten(layer.name)} takes {time(layer.ms)} a {unit} against {time(layer.base_ms)}"


def _reason(comparison: Comparison) -> str:
    """Name the layers that changed, or else the ops, with the figures that their tables have."""
    sign, unit = 1 if comparison.change == "slower" else -1, comparison.unit
    ops = [op for op in comparison.ops if op.delta_ms * sign > 0]
    names = {op.name for op in comparison.ops}
    layers = [
        layer
        for layer in comparison.scopes
        if layer.delta_ms * sign > 0 and layer.group == comparison.group and layer.name not in names
    ]
    told = [(abs(op.delta_ms), _op_change(op, unit)) for op in ops]
    if layers and comparison.percentile == "p50" and (not ops or (ops[0].kind == "op" and "/" in ops[0].name)):
        told = [(abs(layer.delta_ms), _layer_change(layer, unit)) for layer in layers]
    if not told:
        before, after = comparison.base_latency, comparison.latency
        return (
            f"no one op stands out, as time in ops went from {time(before.running_ms)} to {time(after.running_ms)},"
            f" and waiting from {time(before.waiting_ms)} to {time(after.waiting_ms)}"
        )
    (largest, first), *rest = told
    if not rest or rest[0][0] < largest / 4:
        return first
    more = f" ({len(rest) - 1} more changed)" if rest[1:] else ""
    return f"{first}, and {rest[0][1]}{more}"
