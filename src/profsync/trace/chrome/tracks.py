"""Decides whether each event of Chrome JSON ran on the host or on a device, and for which process.

Its category decides, where it is a known one: PyTorch may leave a GPU's pid unlabelled, or give it to Python frames.
"""

from __future__ import annotations

import re
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from profsync.trace.builder import Builder, Index
from profsync.trace.chrome.events import Event, Label
from profsync.trace.model import DEVICE_WORK, Activity, Column, Plane, Process, Trace, Track, activity_of, is_any

_DEVICE = re.compile(r"/device:CUSTOM:(.+)|(?:/|/device:|\(|^)(GPU|TPU)[: ](\d{1,9})\b", re.IGNORECASE)
_RANK = re.compile(r"\b(?:TP|rank)[ _:-]?(\d{1,9})\b", re.IGNORECASE)
_PREFIXED_PID = re.compile(r"(\[.*\] ?)-?\w*")  # As in "[TP01] 78", where SGLang has merged its ranks' files.
_ON_DEVICE = (*DEVICE_WORK, Activity.DEVICE_NOTE)
_OF_A_PROCESS = (Activity.OP, Activity.ANNOTATION, Activity.API_CALL)


class _Place(NamedTuple):
    """Events that surely share a track. Which of these share one too is known only at the end of the file."""

    pid: str
    tid: str  # For async events, their category.
    activity: Activity
    is_async: bool = False


def label_text(label: Label) -> str:
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    return "" if label is None else str(label)


def _number(label: str) -> int:
    """Return a pid or tid as a number, or -1 if it is a word."""
    return int(label) if re.fullmatch(r"-?[0-9]{1,18}", label) else -1


def _prefix(pid: str) -> str:
    match = _PREFIXED_PID.fullmatch(pid)
    return match[1] if match else ""


def _device_in(name: str) -> str | None:
    match = _DEVICE.search(name)
    return match and (f"CUSTOM:{match[1]}" if match[1] else f"{match[2].upper()}:{int(match[3])}")


class Tracks:
    def __init__(self) -> None:
        self.by_thread: Index[tuple[Label, Label, Label]] = Index(self._number_place)  # By pid, tid and category.
        self._places: Index[_Place] = Index()
        self._process_names: dict[str, str] = {}
        self._process_labels: dict[str, str] = {}
        self._thread_names: dict[tuple[str, str], str] = {}
        self._mtia_pids: set[str] = set()
        self._unseen: dict[int, str] = {}  # The pid of each place of device work whose args have not been looked at.
        self._ordinals: dict[str, int] = {}  # By pid: the device that its work names.

    def of(self, event: Event) -> int:
        return self.by_thread[event.pid, event.tid, event.cat]

    def of_async(self, event: Event) -> int:
        category = label_text(event.cat)
        return self._places[_Place(label_text(event.pid), category, activity_of(category), is_async=True)]

    def _number_place(self, labels: tuple[Label, Label, Label]) -> int:
        pid, tid, category = map(label_text, labels)
        number = self._places[_Place(pid, tid, activity_of(category))]
        if activity_of(category) in DEVICE_WORK:
            self._unseen[number] = pid
            if category.startswith("mtia"):
                self._mtia_pids.add(pid)
        return number

    def note_devices(self, places: Column, args: Sequence[dict[str, Any]]) -> None:
        for place, pid in self._unseen.items():
            for row in np.flatnonzero(places == place)[:1]:
                if type(ordinal := args[row].get("device")) is int and ordinal >= 0:
                    self._ordinals.setdefault(pid, ordinal)
        self._unseen.clear()

    def note_names(self, event: Event, args: dict[str, Any]) -> None:
        pid = label_text(event.pid)
        if event.name == "process_name" and "name" in args:
            self._process_names[pid] = str(args["name"])
        elif event.name == "process_labels" and "labels" in args:
            self._process_labels[pid] = str(args["labels"])
        elif event.name == "thread_name" and "name" in args:
            self._thread_names[pid, label_text(event.tid)] = str(args["name"])

    def finish(self, builder: Builder, ranks: Sequence[int], epoch_ns: int, remarks: list[str]) -> Trace:
        """`ranks` are those that the file gives beside its events."""
        device_pids = {place.pid for place in self._places if place.activity in _ON_DEVICE}
        device_pids.update(pid for pid in {place.pid for place in self._places} if _device_in(self._name(pid)))
        owners = list(dict.fromkeys(place.pid for place in self._places if place.activity in _OF_A_PROCESS))
        # PyTorch gives pid 0, which is also the first GPU's, to events of a thread that it does not know.
        launching = {place.pid for place in self._places if place.activity is Activity.API_CALL}
        owners = [pid for pid in owners if pid in launching or pid not in device_pids] or owners
        prefixes = Counter(map(_prefix, owners))
        by_prefix = {_prefix(pid): number for number, pid in enumerate(owners) if prefixes[_prefix(pid)] == 1}
        by_pid = {pid: number for number, pid in enumerate(owners)}
        streams = {place[:2] for place in self._places if place.activity in _ON_DEVICE}

        planes: Index[tuple[str, bool]] = Index()  # By pid, and whether it is a device's.
        tracks: dict[tuple[int, str, str, bool], tuple[int, Track]] = {}
        renumbered, unowned = [], set()
        for place in self._places:
            pid = place.pid
            of_device = pid not in by_pid and pid in device_pids
            unknown = place.activity is Activity.UNKNOWN
            on_device = of_device or place[:2] in streams if unknown else place.activity in _ON_DEVICE
            process = by_pid.get(pid, by_prefix.get(_prefix(pid)))
            if of_device and not on_device and process is not None:
                pid = owners[process]
            plane = planes[pid, on_device]
            new = len(tracks), self._track(plane, place, place[:2] in streams and on_device, process or 0)
            renumbered.append(tracks.setdefault((plane, place.pid, place.tid, place.is_async), new)[0])
            if on_device and process is None:
                unowned.add(plane)
        used = {pid for pid, _ in planes}
        idle = [(pid, bool(_device_in(self._name(pid)))) for pid in self._process_names if pid not in used]
        trace = builder.finish(
            [self._plane(*key) for key in (*planes, *idle)],
            [track for _, track in tracks.values()],
            self._processes(owners, ranks),
            renumbered=renumbered,
            epoch_ns=epoch_ns,
            remarks=remarks,
        )
        return _with_launchers(trace, unowned) if unowned and len(owners) > 1 else trace

    def _name(self, pid: str) -> str:
        name = self._process_names.get(pid) or (f"process {pid}" if _number(pid) >= 0 or not pid else pid)
        if label := self._process_labels.get(pid):
            name = f"{name} ({label})"
        return (name if _prefix(pid).strip() in name else _prefix(pid) + name).strip()

    def _plane(self, pid: str, on_device: bool) -> Plane:
        name = self._name(pid)
        device = _device_in(name) if on_device else None
        if on_device and (not device or pid in self._mtia_pids):
            own = _number(pid.removeprefix(_prefix(pid)))  # PyTorch's pid for a device is its ordinal.
            ordinal = self._ordinals.get(pid, own if own in range(64) else 0)
            device = f"CUSTOM:MTIA:{ordinal}" if pid in self._mtia_pids else f"GPU:{ordinal}"
            name = f"{_prefix(pid)}/device:{device}"
        return Plane(name, _number(pid), device)

    def _track(self, plane: int, place: _Place, is_stream: bool, process: int) -> Track:
        pid, tid, _, is_async = place
        if is_async:
            return Track(plane, -1, f"{tid} (async)".strip(), concurrent=True, process=process)
        plain = f"{'stream' if is_stream else 'thread'} {tid}" if _number(tid) >= 0 or not tid else tid
        return Track(plane, _number(tid), (self._thread_names.get((pid, tid)) or plain).strip(), process=process)

    def _processes(self, pids: Sequence[str], ranks: Sequence[int]) -> list[Process]:
        names = [self._name(pid) for pid in pids] or [""]
        named = [int(match[1]) for name in names if (match := _RANK.search(name))]
        for given in (ranks, named):
            if len(set(given)) == len(given) == len(names):
                return list(map(Process, names, given))
        return list(map(Process, names))


def _with_launchers(trace: Trace, planes: Iterable[int]) -> Trace:
    """Give each of these devices to the process whose launches, of the same ids, lie nearest its work in the file."""
    activity = np.array([name.activity for name in trace.names], np.uint8)
    plane_of, process_of = np.array([(track.plane, track.process) for track in trace.tracks]).T
    votes: defaultdict[int, Counter[int]] = defaultdict(Counter)
    for batch in trace.batches():
        is_work = is_any(activity[batch.name], *DEVICE_WORK)
        if not is_work.any():
            continue
        ids, has_id = batch.args.integers(
            trace.key("correlation" if trace.key("correlation") >= 0 else "correlation_id")
        )
        calls = defaultdict(list)
        for row in np.flatnonzero(has_id & (activity[batch.name] == Activity.API_CALL)).tolist():
            calls[ids[row]].append(row)
        for row in np.flatnonzero(has_id & is_work).tolist():
            if near := calls.get(ids[row]):
                at = bisect(near, row)
                call = min((abs(other - row), other) for other in near[max(at - 1, 0) : at + 1])[1]
                votes[plane_of[batch.track[row]]][int(process_of[batch.track[call]])] += 1
    launchers = {plane: votes[plane].most_common(1)[0][0] for plane in planes if votes[plane]}
    tracks = [replace(track, process=launchers.get(track.plane, track.process)) for track in trace.tracks]
    return replace(trace, tracks=tracks)
