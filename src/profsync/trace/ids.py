"""Gives processes, threads, planes and lines the distinct ids that viewers need, keeping their own where possible."""

from __future__ import annotations

from collections.abc import Sequence


def distinct_ids(wishes: Sequence[int], allowed: range) -> list[int]:
    """The first to wish for an allowed id gets it. Each of the rest gets the next free one."""
    taken = {wish for wish in wishes if wish in allowed}
    unclaimed = set(taken)
    tried: dict[int, int] = {}
    ids = []
    for wish in wishes:
        if wish in unclaimed:
            unclaimed.remove(wish)
            ids.append(wish)
            continue
        wish = wish if wish in allowed else allowed.start
        id_ = tried.get(wish, wish)
        while id_ in taken:
            id_ = allowed.start if id_ + 1 == allowed.stop and len(taken) < len(allowed) else id_ + 1
        tried[wish] = id_
        taken.add(id_)
        ids.append(id_)
    return ids
