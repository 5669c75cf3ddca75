"""Says which part of a model an op or kernel is of: by PyTorch's modules around it, or the op that launched it."""

from __future__ import annotations

from collections import Counter

import numpy as np

from profsync.analysis.columns import at, nearest
from profsync.analysis.read import frameworks
from profsync.analysis.read.attribution import Attribution
from profsync.analysis.read.events import Events
from profsync.analysis.read.frameworks import Role
from profsync.trace.kernel_names import short_name
from profsync.trace.model import Column

_DEEPEST = 12


def time_by_path(attribution: Attribution, rows: Column, op: Column) -> Counter[str]:
    """Return the self time of some rows by paths such as `Bert_0/Layer_3/Linear_9/aten::addmm`. `op` names each one."""
    events, up = attribution.events, attribution.up
    module = nearest(up, events.having(Role.MODULE))
    path_of, paths = _paths(events, at(module, up))
    cells = at(path_of, module[rows], 0).astype(np.int64) * len(events.labels) + events.label[op]
    distinct, inverse = np.unique(cells, return_inverse=True)
    times: Counter[str] = Counter()
    for cell, time in zip(distinct.tolist(), np.bincount(inverse, attribution.self_time[rows]).tolist(), strict=True):
        path, label = divmod(cell, len(events.labels))
        name = events.source.paths.get(label) or frameworks.split_op(short_name(events.labels[label]))[0]
        times[paths[path] + frameworks.plain_name(name)] += int(time)
    return times


def _paths(events: Events, outer: Column) -> tuple[Column, list[str]]:
    """Return a number for each module's row, and the path that it stands for. 0 is outside all."""
    paths, path_of = [""], np.zeros(len(events), np.int64)
    left = events.rows(Role.MODULE)
    for _ in range(_DEEPEST):
        ready = (outer[left] < 0) | (path_of[outer[left]] > 0)
        rows, left = left[ready], left[~ready]
        distinct, inverse = np.unique(
            at(path_of, outer[rows], 0) * len(events.labels) + events.label[rows], return_inverse=True
        )
        path_of[rows] = len(paths) + inverse
        cells = (divmod(cell, len(events.labels)) for cell in distinct.tolist())
        paths += [f"{paths[path]}{events.labels[label]}/" for path, label in cells]
    path_of[left] = at(path_of, nearest(outer, path_of > 0)[left], 0)
    return path_of, paths
