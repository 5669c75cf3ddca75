"""What a report says of a run itself: its time, its labels, and the links to its traces."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from profsync.analysis.results import Finding, RunAbout
from profsync.errors import ProfsyncError
from profsync.logdir import layout, receipts
from profsync.logdir.copies import Copies
from profsync.logdir.location import is_url


@dataclass(frozen=True)
class TensorBoard:
    """Its address, and the logdir that it shows, as it is called here."""

    url: str
    logdir: str

    def name_of(self, place: str) -> str | None:
        """What it calls the run in this folder. One outside the logdir is taken to lie at the top of its own."""
        place, logdir = (each.rstrip("/") if is_url(each) else os.path.abspath(each) for each in (place, self.logdir))
        run = layout.run_in(place.removeprefix(f"{logdir}/"))
        if run is None or not run.name:
            return None
        return run.label if place.startswith(f"{logdir}/") else run.name


def about_run(traces: Mapping[str, Path], copies: Copies, tensorboard: TensorBoard | None) -> RunAbout:
    folder = copies.restored(str(next(iter(traces.values())).parent))
    times, values = [], defaultdict(set)
    for _, receipt in _receipts(traces):
        times.append(receipt.time)
        for key, value in receipt.labels.items():
            values[key].add(value)
    links = {}
    if tensorboard and (run := tensorboard.name_of(folder)):
        for host, trace in traces.items():
            if trace.name.endswith(layout.XPLANE):
                links[host] = layout.trace_link(tensorboard.url, run, trace.name.removesuffix(layout.XPLANE))
    labels = {key: ",".join(sorted(each)) for key, each in values.items()}
    return RunAbout(tuple(traces), max(times, default=None), labels, links)


def captured_again(traces: Mapping[str, Path]) -> dict[str, Finding]:
    """The hosts that are another capture of a worker that the run has already, as when a run's name is used twice."""
    firsts: dict[tuple[str, str], str] = {}
    found = {}
    for host, receipt in _receipts(traces):
        if worker := receipt.capture.get("worker"):
            first = firsts.setdefault((layout.first_name(host), str(worker)), host)
            if first != host:
                message = f"{host} is another capture of {first}, so it is not compared with the other hosts"
                fix = "give each capture a name of its own, and compare two with --against"
                found[host] = Finding("captured_again", message, fix)
    return found


def _receipts(traces: Mapping[str, Path]) -> Iterator[tuple[str, receipts.Receipt]]:
    for host, trace in traces.items():
        path = trace.with_name(host + layout.RECEIPT)
        with suppress(OSError, ProfsyncError):  # A report does without.
            yield host, receipts.decode(path.read_bytes(), receipts.Receipt, str(path))
