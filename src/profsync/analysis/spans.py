"""The time that the user's spans spend in their own code, for all rounds at once."""

from __future__ import annotations

from functools import partial

import numpy as np

from profsync.analysis.attribution import Attribution
from profsync.analysis.columns import Cover, at, end_to_end, mask_of, nearest
from profsync.analysis.roles import Role
from profsync.trace.model import Column


def own_times(attribution: Attribution) -> tuple[Column, Column, Column]:
    """Return the spans in rounds and batches, their owners, and their times less all that the runtime did for them.

    That is their owner's ops, its time in the executor, and its batches. Inner spans are left out too.
    """
    events, seats = attribution.events, attribution.seats
    is_span = events.role[attribution.frames] == Role.SPAN
    spans, owner = attribution.frames[is_span], attribution.frame_owner[is_span]
    if not len(spans):
        return spans, owner, np.zeros(0, np.int64)

    # With the owners laid end to end, one's work cannot hide another's span.
    placed = partial(end_to_end, group_start=attribution.start, group_end=attribution.end)
    charged = attribution.work_owner >= 0
    rows = np.concatenate((attribution.work[charged], attribution.frames[~is_span]))
    owners = np.concatenate((attribution.work_owner[charged], attribution.frame_owner[~is_span], seats.round))
    runtime = Cover.of(
        placed(np.concatenate((events.start[rows], seats.queued)), owners),
        placed(np.concatenate((events.end[rows], attribution.end[seats.batch])), owners),
    )
    start, end = placed(events.start[spans], owner), placed(events.end[spans], owner)
    outside = end - start - runtime.within(start, end)
    holder = at(nearest(events.parent, mask_of(spans, len(events))), events.parent[spans])
    inner = np.bincount(holder[holder >= 0], outside[holder >= 0], len(events))[spans].astype(np.int64)
    return spans, owner, np.maximum(outside - inner, 0)
