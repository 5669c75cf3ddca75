"""Decides which plane and line of an XPlane each track goes to, so that every viewer shows it."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from profsync.trace.ids import distinct_ids
from profsync.trace.model import Plane, Trace, Value
from profsync.trace.plane_names import HOST_PLANE, is_bookkeeping
from profsync.trace.xplane.schema import COUNTER_LINE

# The viewer makes a pid of a plane's id and a 32-bit tid of a line's, and draws those that are equal as one.
_PLANE_IDS, _LINE_IDS = range(500), range(2**32)
_HOST_ID = _PLANE_IDS[-1]


@dataclass(frozen=True)
class LineLayout:
    shelf: int  # The index of its track. Each plane's line of counters is numbered after all tracks.
    id: int
    name: str


@dataclass(frozen=True)
class PlaneLayout:
    id: int
    name: str
    stats: dict[str, Value]
    lines: list[LineLayout]


@dataclass(frozen=True)
class Layout:
    planes: list[PlaneLayout]
    copied: list[Plane]  # Planes with no events, to be written as they were.
    unknown: int  # How many such planes are left out for their name.


def _target(plane: Plane, has_gpu: bool) -> str:
    if has_gpu and (plane.device or "").startswith("TPU"):  # The viewer shows TPUs only where there is no GPU.
        return f"/device:CUSTOM:{plane.device}"
    return f"/device:{plane.device}" if plane.device else HOST_PLANE


def _wished_id(name: str, sources: list[Plane]) -> int:
    own = [plane.id for plane in sources if plane.name == name and plane.id in _PLANE_IDS]
    ordinal = re.match(r"/device:\w+:(\d{1,3})", name)
    return own[0] if own else int(ordinal[1]) if ordinal else 0


def lay_out(trace: Trace) -> Layout:
    """All host processes share the one host plane, and all that ran on one device share its plane."""
    has_gpu = any((plane.device or "").startswith("GPU") for plane in trace.planes)
    tracks: defaultdict[str, list[int]] = defaultdict(list, {HOST_PLANE: []})
    for index, track in enumerate(trace.tracks):
        tracks[_target(trace.planes[track.plane], has_gpu)].append(index)
    sources: defaultdict[str, list[Plane]] = defaultdict(list)
    copied, unknown = [], 0
    for plane in trace.planes:
        if not plane.verbatim or plane.name in tracks:
            sources[_target(plane, has_gpu)].append(plane)
        elif plane.device or is_bookkeeping(plane.name):
            copied.append(plane)
        else:
            unknown += 1

    names = sorted(tracks, key=lambda name: (name != HOST_PLANE, len(name), name))
    reserved = [plane.id for plane in copied if plane.device]
    wishes = [_HOST_ID, *(_wished_id(name, sources[name]) for name in names[1:])]
    ids = distinct_ids(reserved + wishes, _PLANE_IDS)[len(reserved) :]
    planes = [
        PlaneLayout(
            id_,
            name,
            {key: value for plane in sources[name] for key, value in plane.stats.items()},
            _lines(trace, name, tracks[name], counter_shelf=len(trace.tracks) + number),
        )
        for number, (name, id_) in enumerate(zip(names, ids, strict=True))
    ]
    return Layout(planes, copied, unknown)


def _lines(trace: Trace, plane_name: str, indexes: list[int], counter_shelf: int) -> list[LineLayout]:
    tracks = [trace.tracks[index] for index in indexes]
    processes = {track.plane: trace.planes[track.plane] for track in tracks}
    namesakes = Counter(process.name for process in processes.values())
    names = []
    for track in tracks:
        process = processes[track.plane]
        if len(processes) == 1 or (process.name == plane_name and namesakes[process.name] == 1):
            names.append(track.name)
        else:
            pid = f" {process.id}" if namesakes[process.name] > 1 else ""
            names.append(f"{process.name}{pid}: {track.name}")
    # The viewer orders lines by id. Where processes share a plane, numbering them afresh keeps each one together.
    order = sorted(range(len(tracks)), key=lambda at: (tracks[at].plane, tracks[at].id, at))
    places = {at: place for place, at in enumerate(order, 1)}
    wishes = [
        track.id % 2**32 if len(processes) == 1 and track.id != -1 else places[at] for at, track in enumerate(tracks)
    ]
    ids = distinct_ids([*wishes, len(tracks) + 1], _LINE_IDS)
    return list(map(LineLayout, [*indexes, counter_shelf], ids, [*names, COUNTER_LINE]))
