"""What is done once for a new shape or version, and leaves its own events: compile, cold_start and model_load."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from profsync.analysis.columns import NS_PER_MS, Cover, ms
from profsync.analysis.diagnose.case import PREEMPTION, Case, Trouble, at_times, time
from profsync.analysis.present import wording
from profsync.analysis.read import frameworks
from profsync.trace.model import Column
from profsync.units import format_count

_LEAST_COMPILE = 2 * NS_PER_MS  # A shorter event is a look in the compiler's cache.
_LONGEST_SET_UP = 3000 * NS_PER_MS  # From folding a graph's constants to its run, and between the parts of a load.
_LATE_GAPS = 6  # A group that is absent for this many of its usual gaps, and then keeps coming, is new.
_COLD = 4  # Its first round is cold if it takes this many times the median.
_WARMUP = (
    "put typical requests in the SavedModel's assets.extra/tf_serving_warmup_requests, or call each signature once "
    "before the server takes traffic"
)


def compiling(case: Case) -> Iterator[Trouble]:
    signs = case.facts.compiles
    signs = signs[(signs["end"] - signs["start"] >= _LEAST_COMPILE)]
    own = signs[signs["round"] >= 0]
    hit = np.unique(own["round"])
    if not len(hit):  # A compiler's own thread has no link to the call that waits for it.
        waited = Cover.of(signs["start"], signs["end"]).within(case.start, case.end)
        slow = case.explainer.slow
        hit, own = np.sort(slow[(2 * waited > case.extra)[slow] & (waited[slow] > PREEMPTION)]), signs
    if not len(hit):
        return
    warm = np.setdiff1d(np.flatnonzero(np.isin(case.facts.group, case.facts.group[hit])), hit)
    latency, compiled = case.facts.latency, Cover.of(own["start"], own["end"]).within(case.start[hit], case.end[hit])
    extra = float(np.median(latency[hit] - np.median(latency[warm]) if len(warm) else compiled))
    if extra < _LEAST_COMPILE:
        return
    names = dict.fromkeys(case.facts.source.labels[label] for label in own["label"].tolist())
    group = case.facts.groups[case.facts.group[hit[0]]]
    yield Trouble(
        code="compile",
        firm=True,
        subject=group.title or None,
        headline=f"compiling added {time(extra)} to {case.some(hit.tolist())}, {at_times(case.start[hit].tolist())}",
        evidence=f"they spent {time(float(np.median(compiled)))} in {wording.listed(list(names), 2)}, which runs "
        "when a function meets a new shape, type or Python value",
        advice="pad inputs to a few shapes and warm each at start, and pass arrays in place of Python numbers"
        + "; give a tf.function an input_signature" * case.is_tensorflow,
        hit=hit.tolist(),
        during=list(zip(case.start[hit].tolist(), case.end[hit].tolist(), strict=True)),
        extra=extra,
    )


def cold_start(case: Case) -> Iterator[Trouble]:
    folded, newcomers = _after_folding(case), _slow_newcomers(case)
    hit = [each for each in sorted({*folded, *newcomers}) if case.charged[each] < 0]
    if not hit:
        return
    # A group of one has no median to stand out from.
    seen = np.array([max(case.extra[each], _beyond_other_groups(case, each)) for each in hit])
    extra = float(np.median(seen)) if np.median(seen) > PREEMPTION else None
    during = [(min(folded.get(each, case.start[each]), int(case.start[each])), int(case.end[each])) for each in hit]
    hidden = max(end - start for start, end in during)
    evidence = "no earlier one ran the same ops, and those that followed were fast"
    if folded:
        evidence = (
            "TensorFlow folded the graph's constants just before, as it does on a graph's first run. That set-up is "
            f"not in the {case.unit}'s span, so callers waited longer than the trace shows, by up to {time(hidden)}"
        )
    added = f"at least {time(extra)}" if extra else f"up to {time(hidden)}, outside the spans,"
    yield Trouble(
        code="cold_start",
        firm=bool(folded and (extra or case.unit == "request")) or float(seen.max()) > 4 * PREEMPTION,
        subject=case.facts.groups[case.facts.group[hit[0]]].name if len(case.facts.groups) > 1 else None,
        headline=f"a cold start added {added} to {case.some(hit)}, {at_times(case.start[hit].tolist())}",
        evidence=evidence,
        advice=_WARMUP,
        hit=hit,
        during=during,
        began=case.start[hit].tolist(),
        extra=extra,
        cost=len(hit) * max(extra or 0, min(hidden, 4 * PREEMPTION)),
        hides=hidden if folded else 0,
    )


def _after_folding(case: Case) -> dict[int, int]:
    """Return the rounds whose thread had just set up a graph, each with the earliest that this can have begun."""
    rounds, found = case.facts.rounds, {}
    for sign in case.facts.foldings:
        if sign["round"] >= 0:  # Eager ops are set up this way too, at little cost.
            if case.extra[sign["round"]] > PREEMPTION or _beyond_other_groups(case, sign["round"]) > PREEMPTION:
                found[int(sign["round"])] = int(case.start[sign["round"]])
            continue
        on_thread = np.flatnonzero(rounds["track"] == sign["track"])
        place = int(np.searchsorted(case.start[on_thread], sign["start"]))
        if place < len(on_thread) and case.start[on_thread[place]] - sign["end"] < _LONGEST_SET_UP:
            free_since = case.end[on_thread[place - 1]] if place else 0
            began, round_ = int(max(free_since, sign["start"] - _LONGEST_SET_UP)), int(on_thread[place])
            if case.end[round_] - began - case.explainer.median[round_] > PREEMPTION:
                found[round_] = began
    return found


def _beyond_other_groups(case: Case, round_: int) -> float:
    lone = len(case.facts.groups[case.facts.group[round_]].members) == 1
    return float(case.facts.latency[round_] - np.median(case.facts.latency)) if lone else 0.0


def _slow_newcomers(case: Case) -> Iterator[int]:
    began = case.facts.source.ticks[0] * NS_PER_MS
    for group in case.facts.groups:
        first, rest = int(group.members[0]), group.members[1:]
        if len(rest) < 3:
            continue
        late = case.start[first] - began > _LATE_GAPS * (case.start[rest[-1]] - case.start[first]) / len(rest)
        later = rest[case.start[rest] > case.end[first]]
        alone = not len(later) or case.extra[first] > 2 * case.extra[later].max()
        if late and alone and case.extra[first] > max(PREEMPTION, (_COLD - 1) * case.explainer.median[first]):
            yield first


def model_load(case: Case) -> Iterator[Trouble]:
    facts = case.facts
    signs, counted = facts.loads, facts.metrics.loads if facts.metrics else ()
    if facts.unit != "request" or not (len(signs) or counted):
        return
    restoring = signs[(signs["round"] < 0) | (case.extra[signs["round"]] > PREEMPTION)]
    if not len(restoring) and not counted:
        return
    loads = Cover.of(restoring["start"], restoring["end"] + _LONGEST_SET_UP)
    during = [(int(a), int(b - _LONGEST_SET_UP)) for a, b in zip(loads.start, loads.end, strict=True)]
    delayed = _delayed_by(case, during)
    colds = [each for each in case.troubles if each.code == "cold_start"]
    cold = [each for trouble in colds for each in trouble.hit if not during or case.start[each] > during[0][0]]
    what = f"version {counted[0].version}" if counted and counted[0].version is not None else "a model version"
    when = f"at least from {ms(during[0][0]):,.0f} to {ms(during[-1][1]):,.0f} ms" if during else "around this capture"
    effects = [f"delayed {case.some(delayed.tolist())}"] if len(delayed) else []
    effects += [f"had no warmup, so {format_count(len(cold), 'request')} then started cold"] if cold else []
    types = dict.fromkeys(frameworks.split_op(facts.source.labels[each])[1] for each in restoring["label"] if each >= 0)
    evidence = [f"a loader ran {wording.listed(list(types), 3)}; reading its graph shows in no trace"] if types else []
    evidence += [
        f"the server counted a load of {load.path}, which took {wording.time(load.ms)}" for load in counted[:2]
    ]
    advice = [_WARMUP] if cold else []
    if len(delayed):
        advice.append(
            "give restoring a thread pool of its own, with session_run_load_threadpool_index in "
            "--platform_config_file, or bring new versions in on new pods"
        )
    extra = float(np.median(case.extra[delayed])) if len(delayed) else None
    yield Trouble(
        code="model_load",
        firm=True,
        subject=counted[0].path if counted else None,
        headline=f"{what} loaded {when}, and {' and '.join(effects) or 'the trace shows no request that it delayed'}",
        evidence="; ".join(evidence),
        advice="; ".join(advice) or "nothing, unless clients saw trouble then",
        hit=[*delayed.tolist(), *cold],
        during=during,
        queues=False,
        extra=extra,
        # The cold starts are its doing too, so it comes before them.
        cost=1 + float(case.extra[delayed].sum()) + (case.cost_of(colds[0]) if cold else 0),
    )


def _delayed_by(case: Case, during: list[tuple[int, int]]) -> Column:
    """Return the slow rounds during loads that stand out from those at other times."""
    slow = np.array([each.round for each in case.unexplained()], int)
    inside = Cover.of(*np.array(during, np.int64).reshape(-1, 2).T).within(case.start[slow], case.end[slow]) > 0
    noise = case.noise([case.explainer.excess(each) for each in slow[inside].tolist()])
    least = np.maximum(max(2 * noise, PREEMPTION / 2), case.explainer.median[slow])
    delayed: Column = slow[inside & (case.extra[slow] > least)]
    return delayed
