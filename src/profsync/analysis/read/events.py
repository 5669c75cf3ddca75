"""One slice of a trace's rows, nested as they were on their threads."""

from __future__ import annotations

import numpy as np

from profsync.analysis.columns import at, enclosing, latest_match, nearest
from profsync.analysis.read import frameworks
from profsync.analysis.read.frameworks import Role
from profsync.analysis.read.frameworks.kernels import Purpose
from profsync.analysis.read.reading import Source
from profsync.trace.model import Column, is_any


class Events:
    """A slice's rows, sorted by thread and start, and nested. Times are nanoseconds on the trace viewer's axis."""

    def __init__(self, source: Source, rows: Column) -> None:
        self.source = source
        self.labels = source.labels
        end = _ends_with_regions(rows)
        lane = source.lanes[rows["track"]]
        order = np.lexsort((rows["role"], -end, rows["start"], lane))
        self.table = rows.take(order)
        self.track, self.role, self.label, self.start = (
            self.table[name].copy() for name in ("track", "role", "label", "start")
        )
        self.end: Column = end[order]
        self.parent = enclosing(lane[order], self.end)  # The innermost row that encloses each one on its thread.
        self.parent[np.array([track.concurrent for track in source.trace.tracks], bool)[self.track]] = -1
        self._settle_spans()
        self._stretch_ops_to_their_ends()

    def __len__(self) -> int:
        return len(self.role)

    def having(self, *wanted: Role) -> Column:
        return is_any(self.role, *wanted)

    def rows(self, *wanted: Role) -> Column:
        return np.flatnonzero(self.having(*wanted)).astype(np.int32)

    def for_purpose(self, purpose: Purpose) -> Column:
        """Return a mask of the host's rows that are for something."""
        mask: Column = (self.source.host_purpose == purpose)[self.label] & (self.role != Role.KERNEL)
        return mask

    def keyed(self, column: str) -> tuple[Column, Column]:
        """Return the rows that produce, or consume, and their keys."""
        rows = np.flatnonzero(self.table[column])
        return rows, self.table[column][rows]

    def in_pool(self, rows: Column) -> Column:
        """Return a mask of the rows that are on the runtime's own threads."""
        pooled: Column = self.source.pooled[self.track[rows]]
        return pooled

    def duration(self, rows: Column) -> Column:
        duration: Column = self.end[rows] - self.start[rows]
        return duration

    def lengths(self) -> Column:
        """Return every row's duration, by the device's own count where there is one."""
        lengths: Column = self.end - self.start
        if self.source.counts_time:
            counted = self.having(Role.KERNEL) & (self.table["size"] >= 0)
            lengths[counted] = self.table["size"][counted].view(np.float32)
        return lengths

    def _stretch_ops_to_their_ends(self) -> None:
        """XLA's op on a CPU can hand its work to a pool and return. It runs until the mark that it is linked to."""
        if not self.source.ends_op.any():
            return
        marks = np.flatnonzero(self.source.ends_op[self.label] & (self.table["consumes"] != 0))
        ops, produces, consumes = self.rows(Role.OP), self.table["produces"], self.table["consumes"]
        op = at(ops, latest_match(consumes[marks], self.start[marks], produces[ops], self.start[ops]))
        np.maximum.at(self.end, op[op >= 0], self.start[marks[op >= 0]])

    def _settle_spans(self) -> None:
        """Tell the user's spans from the runtime's: Python can open one only outside the runtime, or in a py_func."""
        unknown = self.rows(Role.UNKNOWN)
        if not len(unknown):
            return
        in_python = self.having(Role.UNKNOWN, Role.SPAN, Role.STEP, Role.TURN, Role.FRAME, Role.MODULE)
        holder = nearest(self.parent, ~in_python)[unknown]
        python_ops = [label for label in np.unique(self.label[holder]) if frameworks.runs_python(self.labels[label])]
        users = np.where(holder < 0, ~self.in_pool(unknown), np.isin(self.label[holder], python_ops))
        self.role[unknown] = np.where(users, Role.SPAN, Role.RUNTIME)


def _ends_with_regions(rows: Column) -> Column:
    """Make the instant at which a pool's thread takes a task last until the task ends, so that it encloses the ops."""
    track, start, end = rows["track"], rows["start"], rows["end"].copy()
    starts, stops = (np.flatnonzero(rows["role"] == role) for role in (Role.REGION_START, Role.REGION_STOP))
    if len(starts):
        stop = at(stops, latest_match(track[starts], -start[starts], track[stops], -start[stops]))
        end[starts] = np.where(stop >= 0, end[stop], end.max())
    stretched: Column = end
    return stretched
