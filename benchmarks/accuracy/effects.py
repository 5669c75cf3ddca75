"""Whether a plant took effect, judged from the clients' own clocks and never from a trace."""

from statistics import median

FELT_MS = 20  # Less than this added to a request would page nobody.
FELT_TIMES = 3
SLOWER = (1.2, 1.3)  # What passes for 25% slower.


def latency_ms(call):
    return 1000 * (call["end"] - call["due"])


def served_ms(calls):
    """The median time in the worker, without the wait for a request thread."""
    return median(1000 * (call["end"] - call["start"]) for call in calls)


def _of_kind(seen, prefix):
    return [call for call in seen["calls"] if call["kind"].startswith(prefix)]


def _felt(hit_ms, usual_ms, least_ms=FELT_MS):
    took = hit_ms >= max(FELT_TIMES * usual_ms, usual_ms + least_ms)
    return took, f"{hit_ms:.1f} ms against {usual_ms:.1f} ms"


def _planted_requests(seen):
    planted = _of_kind(seen, "planted")
    if not planted:
        return False, "no planted request was inside the window"
    usual_ms = served_ms(_of_kind(seen, "usual") or _of_kind(seen, "other"))
    took, words = _felt(served_ms(planted), usual_ms)
    return took, f"{len(planted)} of {len(seen['calls'])} took {words}"


def _troubled_times(seen):
    hit = [
        call
        for call in seen["calls"]
        if any(start < call["end"] and call["due"] < end for start, end in seen["troubles"])
    ]
    if len(hit) < 3:
        return False, f"only {len(hit)} requests met it"
    spared = [call for call in seen["calls"] if call not in hit]
    took, words = _felt(median(map(latency_ms, hit)), median(map(latency_ms, spared)))
    return took, f"{len(hit)} of {len(seen['calls'])} took {words}"


def _saturated(seen):
    took, words = _felt(median(map(latency_ms, seen["calls"])), seen["alone_ms"], least_ms=100)
    return took, f"the median was {words} alone"


def _batched(seen):
    median_ms = served_ms(seen["calls"])
    took, words = _felt(median_ms, seen["alone_ms"], least_ms=5)
    # Beyond this, batches queue for a thread, which is another cause.
    explained_ms = seen["batching"]["batch_timeout_micros"] / 1000 + 3 * seen.get("batch_ms", seen["alone_ms"])
    return took and median_ms < explained_ms, f"the median was {words} with no batching"


def _keeps_up(seen):
    late_ms = median(1000 * (call["start"] - call["due"]) for call in seen["calls"])
    return late_ms < 5, f"the median was {served_ms(seen['calls']):.1f} ms, after {late_ms:.1f} ms in the queue"


def _two_models(seen):
    other = _of_kind(seen, "other")
    if len(other) < 5:
        return False, f"only {len(other)} requests went to the bigger model"
    big_ms, small_ms = served_ms(other), served_ms(_of_kind(seen, "usual"))
    words = f"{len(other)} of {len(seen['calls'])} took {big_ms:.1f} ms against {small_ms:.1f} ms"
    return big_ms > 2 * small_ms and _keeps_up(seen)[0], words


def _share(steps, part):
    return median(step[part] / (step["end"] - step["start"]) for step in steps)


def _input_pipeline(seen):
    share = _share(seen["calls"], "loading")
    return share > 0.4, f"{share:.0%} of a step went to waiting for data"


def _communication(seen):
    shares = [_share(steps, "collective") for steps in seen["ranks"]]
    return min(shares) > 0.5, f"at least {min(shares):.0%} of each rank's step went to the collective"


def _straggler(seen):
    shares = [_share(steps, "collective") for steps in seen["ranks"]]
    own = shares.pop(seen["straggler"])
    return min(shares) > own + 0.3, f"the others spent at least {min(shares):.0%} of a step waiting, and it {own:.0%}"


def _slower(before, after):
    """The windows' medians do not decide: keeping only the pairs that show it clearly would flatter the gate."""
    ratio, in_windows = before["times_slower"], served_ms(after["calls"]) / served_ms(before["calls"])
    took = SLOWER[0] <= ratio <= SLOWER[1] and _healthy(before, after)[0]
    return took, f"{ratio:.2f} times slower side by side, and {in_windows:.2f} times in the windows"


def _healthy(*captures):
    verdicts, words = zip(*map(_keeps_up, captures), strict=True)
    return all(verdicts), "; ".join(words)


_CHECKS = {
    **dict.fromkeys(("slow_op", "input_size", "compile", "cold_start", "outside_model"), _planted_requests),
    **dict.fromkeys(("model_load", "paused"), _troubled_times),
    **dict.fromkeys(("batch_wait", "padding"), _batched),
    "saturated": _saturated,
    "two_models": _two_models,
    "straggler": _straggler,
    "input_pipeline": _input_pipeline,
    "communication": _communication,
    "healthy": _healthy,
    "slower": _slower,
}


def check(cause, *captures):
    """Whether the clients saw what the case is meant to show, and what they saw, in words."""
    return _CHECKS[cause](*captures)
