"""How large a plant's effect was, judged from the clients' own clocks and never from a trace."""

import math
from statistics import median

FEWEST_HIT = 3
_CARRIED = ("slow_op", "input_size", "compile", "outside_model", "cold_start", "gc", "loop_blocked", "new_version")


def latency_s(calls):
    return median(call["end"] - call["due"] for call in calls)


def _of_kind(seen, kind):
    return [call for call in seen["calls"] if call["kind"] == kind]


def _meeting(calls, periods):
    return [call for call in calls if any(start < call["end"] and call["due"] < end for start, end in periods)]


def _spared(seen, periods=()):
    """The usual requests that no trouble met."""
    usual = _of_kind(seen, "usual")
    troubles = [period for of_a_cause in seen["troubles"].values() for period in of_a_cause]
    met = _meeting(usual, [*periods, *troubles])
    return [call for call in usual if call not in met] or usual


def _during(seen, periods):
    hit = _meeting(_of_kind(seen, "usual"), periods)
    return latency_s(hit) / latency_s(_spared(seen, periods)) if len(hit) >= FEWEST_HIT else 1


def _share(steps, part):
    return sum(step[part] for step in steps) / sum(step["end"] - step["start"] for step in steps)


def _lost_share(cause, seen):
    """Of a training step."""
    if cause == "input_pipeline":
        return _share(seen["calls"], "loading")
    shares = [_share(steps, "collective") for steps in seen["calls_by_rank"]]
    if cause == "communication":
        return min(shares)
    own = shares.pop(seen["straggler"])
    return min(shares) - own


def times_as_long(cause, seen):
    """How many times as long the median request or step that the cause hit took, as one that it did not."""
    if cause in _CARRIED:
        hit = _of_kind(seen, cause)
        return latency_s(hit) / latency_s(_spared(seen)) if hit else 1
    if cause == "interference":
        return _during(seen, [(call["start"], call["end"]) for call in _of_kind(seen, "other")])
    if cause in seen["troubles"]:
        return _during(seen, seen["troubles"][cause])
    if cause in ("input_pipeline", "communication", "straggler"):
        return 1 / (1 - _lost_share(cause, seen))
    usual_s = latency_s(_of_kind(seen, "usual"))
    return min(usual_s / seen["alone_s"], _most_by_settings(cause, seen, usual_s))


def _most_by_settings(cause, seen, usual_s):
    """A request alone is timed with no tracing and no batching, which slow the others whatever was planted."""
    if cause == "batch_wait":
        return usual_s / max(usual_s - seen["batching"]["batch_timeout_micros"] / 1e6, seen["alone_s"])
    if cause == "padding":
        return seen["batching"]["allowed_batch_sizes"][0] / seen["model"]["rows"]
    return math.inf


def longest_inputs_s(seen):
    """The median of the requests with the longest input, and of all usual ones. Both are of those that were spared."""
    spared = _spared(seen)
    longest = max((call.get("extent") or 0 for call in spared), default=0)
    calls = [call for call in spared if call.get("extent") == longest]
    return (latency_s(calls), latency_s(spared)) if len(calls) >= FEWEST_HIT else None
