"""batch_wait and padding. The advice comes from replaying the trace's own arrivals under other settings."""

from __future__ import annotations

import bisect
import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from profsync.analysis.columns import NS_PER_MS, ms
from profsync.analysis.diagnose.case import Case, Trouble, time
from profsync.analysis.present import wording
from profsync.analysis.results import Experiment
from profsync.trace.model import Column
from profsync.units import format_count

_FEWEST_BATCHES = 3
_MOST_TASKS = 5000
_TIMEOUTS = [each * NS_PER_MS for each in (0, 1, 2, 5, 10, 20, 50)]
_WORTH_IT = 0.25  # Of the latency. Batching is meant to cost some, in return for throughput.
_LEAST_GAIN, _SURE_GAIN = 3 * NS_PER_MS, 5 * NS_PER_MS
_PROMPTLY = 0.3 * NS_PER_MS  # A full batch starts this soon after its last request, or after its thread is free.
_NEARLY_BEST = 1.1  # Of timeouts that do about as well, the longest makes the fewest batches.
_HEAVY_PADDING = 0.25
_ALWAYS_BUSY = 0.85


@dataclass(frozen=True)
class _Server:
    """TensorFlow's scheduler: a batch is ready when full or `timeout` after its first task, and grows until taken."""

    timeout: float
    largest: int
    allowed: Sequence[int]
    threads: int
    took: Mapping[int, float]  # How long a batch takes, by its rows with the padding, from the smallest.
    per_row: float  # What a row more or less makes, beyond those.

    def time(self, rows: int) -> float:
        sizes = list(self.took)
        nearest = min(max(rows, sizes[0]), sizes[-1])
        return float(np.interp(rows, sizes, list(self.took.values()))) + self.per_row * (rows - nearest)

    def padded(self, rows: int) -> int:
        return next((size for size in self.allowed if size >= rows), rows)

    def replay(self, arrivals: list[int], sizes: list[int]) -> Column:
        """Return each task's time from its arrival to the end of its batch."""
        rows, free, ends = np.cumsum([0, *sizes]).tolist(), [-math.inf] * self.threads, list[float]()
        time_of = cache(self.time)
        while (first := len(ends)) < len(arrivals):
            fits = max(bisect.bisect_right(rows, rows[first] + self.largest) - 1, first + 1)
            closer = fits - 1 if rows[fits] - rows[first] >= self.largest else fits
            full = arrivals[closer] if closer < len(arrivals) else math.inf
            start = max(min(arrivals[first] + self.timeout, full), heapq.heappop(free))
            last = min(bisect.bisect_right(arrivals, start), fits)
            end = start + time_of(self.padded(rows[last] - rows[first]))
            heapq.heappush(free, end)
            ends += [end] * (last - first)
        times: Column = np.array(ends) - arrivals
        return times


class _Queue:
    """One group's batches, and the server that would have made them."""

    def __init__(self, case: Case, members: Column) -> None:
        facts = case.facts
        tasks = facts.tasks[np.isin(facts.tasks["round"], members)]
        self.tasks = tasks[np.argsort(tasks["queued"], kind="stable")][:_MOST_TASKS]
        self.rounds = np.unique(self.tasks["round"])
        self.latency = facts.latency[self.rounds]
        numbers, batch = np.unique(self.tasks["batch"], return_inverse=True)
        self.batches = batches = facts.batches[numbers]
        self._task_time = batches["end"][batch] - self.tasks["queued"]
        self.sizes = np.maximum(self.tasks["size"], 1)
        self.rows = np.where(batches["size"] > 0, batches["size"], np.bincount(batch, self.sizes)).astype(int)
        self.padded = np.maximum(batches["padded"], self.rows)

        first, last = batches["start"].copy(), np.full(len(batches), np.iinfo(np.int64).min)
        np.minimum.at(first, batch, self.tasks["queued"])
        np.maximum.at(last, batch, self.tasks["queued"])
        ends = np.sort(facts.batches["end"])
        ended = np.searchsorted(ends, batches["start"], "right")
        thread_freed = (ended > 0) & (batches["start"] - ends[ended - 1] < _PROMPTLY)
        self.timed_out = ~thread_freed & (batches["start"] - last > _PROMPTLY)
        self.first_wait = batches["start"] - first
        self.threads = len(np.unique(facts.batches["track"]))
        extent = max(int(facts.batches["end"].max() - facts.batches["start"].min()), 1)
        self.busy = float((facts.batches["end"] - facts.batches["start"]).sum()) / extent / self.threads

    def server(self) -> tuple[_Server, bool]:
        """Also return whether batches of different sizes were seen, which tells how time grows with rows."""
        took, sizes = self.batches["end"] - self.batches["start"], np.unique(self.padded)
        middle = np.array([np.median(took[self.padded == size]) for size in sizes])
        counts = np.array([np.count_nonzero(self.padded == size) for size in sizes])
        varied = sizes[-1] >= 2 * sizes[0]
        per_row = float(np.polyfit(sizes, middle, 1, w=np.sqrt(counts))[0]) if varied else 0.0
        known = counts >= min(_FEWEST_BATCHES, counts.max())
        times = dict(zip(sizes[known].tolist(), middle[known].tolist(), strict=True))
        per_row = min(max(per_row, 0), middle[known][0] / sizes[known][0])
        timeout = float(np.percentile(self.first_wait[self.timed_out], 25)) if self.timed_out.any() else 0.0
        allowed = sizes.tolist() if (self.padded > self.rows).any() else []
        # A batch that waited for the timeout was not full, so the limit can be above any size seen.
        largest = int(sizes[-1]) * (2 if self.rows[self.timed_out].max(initial=0) >= sizes[-1] else 1)
        # With no timeout, the few batches whose thread woke late look as if they had waited for one.
        guesses = (_Server(each, largest, allowed, self.threads, times, per_row) for each in (timeout, 0.0))
        return min(guesses, key=self._misfit), bool(varied)

    def _replayed(self, server: _Server) -> Column:
        return server.replay(self.tasks["queued"].tolist(), self.sizes.tolist())

    def _misfit(self, server: _Server) -> float:
        return float(np.median(np.abs(self._replayed(server) - self._task_time)))

    def predict(self, server: _Server) -> tuple[float, float]:
        """Return the median and mean latency under some settings. The time around a request's batches stays."""
        place = np.searchsorted(self.rounds, self.tasks["round"])
        seen, replayed = np.zeros((2, len(self.rounds)))
        np.maximum.at(seen, place, self._task_time)
        np.maximum.at(replayed, place, self._replayed(server))
        latency = replayed + np.maximum(self.latency - seen, 0)
        return float(np.median(latency)), float(np.mean(latency))


def batching(case: Case) -> Iterator[Trouble]:
    for group in case.facts.groups if len(case.facts.tasks) else ():
        tasks = case.facts.tasks[np.isin(case.facts.tasks["round"], group.members)]
        if len(np.unique(tasks["batch"])) < _FEWEST_BATCHES:
            continue
        queue = _Queue(case, group.members)
        server, varied = queue.server()
        yield from _timeout(case, queue, server)
        padding = list(_padding(case, queue, server, varied))
        yield from padding or _threads(case, queue)


def _timeout(case: Case, queue: _Queue, server: _Server) -> Iterator[Trouble]:
    tried = {each: queue.predict(replace(server, timeout=each)) for each in _TIMEOUTS if 2 * each <= server.timeout}
    if server.timeout < _LEAST_GAIN or queue.timed_out.sum() < _FEWEST_BATCHES:
        return
    best = min(mean for _, mean in tried.values())
    timeout = max(each for each, (_, mean) in tried.items() if mean <= _NEARLY_BEST * best)
    (p50, mean), (p50_now, mean_now) = tried[timeout], queue.predict(server)
    gain = mean_now - mean
    if gain < max(_LEAST_GAIN, _WORTH_IT * mean_now):
        return
    waits = queue.tasks["taken"] - queue.tasks["queued"]
    waiting = np.isin(queue.tasks["batch"], np.unique(queue.tasks["batch"])[queue.timed_out])
    hit, wait = np.unique(queue.tasks["round"][waiting]).tolist(), float(np.median(waits[waiting]))
    setting = time(float(f"{server.timeout:.2g}"))
    advice = (
        f"set {case.setting('batch_timeout_micros')} to {timeout / 1000:.0f}: replaying these arrivals gives a "
        f"median of {time(p50)} in place of {time(p50_now)}"
    )
    if np.median(np.unique(queue.tasks["batch"], return_counts=True)[1]) >= case.most_in_flight > 1:
        advice += (
            f". Every batch holds all {case.most_in_flight} callers, so it cannot fill: if more are waiting, raise "
            f"{case.setting('--grpc_max_threads')}, and if not, they will call more often"
        )
    yield Trouble(
        code="batch_wait",
        firm=gain >= _SURE_GAIN,
        subject="batch_timeout_micros",
        headline=f"waiting for the batch timeout of about {setting} added {time(wait)} to {case.some(hit)}",
        evidence=f"{queue.timed_out.sum():,} of {len(queue.batches):,} batches started at the timeout with a thread "
        f"free, holding {np.median(queue.rows):g} rows (at most {queue.rows.max()}), and one computes in "
        f"{time(float(np.median(queue.batches['end'] - queue.batches['start'])))}",
        advice=advice,
        hit=hit,
        extra=wait,
        experiment=Experiment("batch_timeout_micros", f"{timeout / 1000:.0f}", ms(p50), ms(mean)),
    )


def _padding(case: Case, queue: _Queue, server: _Server, varied: bool) -> Iterator[Trouble]:
    share = 1 - queue.rows.sum() / queue.padded.sum()
    if share < _HEAVY_PADDING:
        return
    if not varied:  # At best, the time in ops is all in proportion to the rows.
        per_row = float(np.median(queue.batches["running"] / queue.padded))
        server = replace(server, per_row=per_row)
    fitting = np.percentile(queue.rows, [25, 50, 75, 90, 100], method="higher").tolist()
    allowed = sorted({*fitting, *server.allowed})
    (p50, mean), (p50_now, mean_now) = queue.predict(replace(server, allowed=allowed)), queue.predict(server)
    if mean_now - mean < max(NS_PER_MS, _WORTH_IT * mean_now):
        return
    value = ",".join(map(str, allowed))
    expected = f"{'' if varied else 'at best '}a median of {time(p50)} in place of {time(p50_now)}"
    yield Trouble(
        code="padding",
        firm=mean_now - mean >= _LEAST_GAIN and (varied or share > 2 * _HEAVY_PADDING),
        subject="allowed_batch_sizes",
        headline=f"{wording.share(share)} of the rows computed are padding, which added {'' if varied else 'up to '}"
        f"{time(mean_now - mean)} to {case.some(queue.rounds.tolist())}",
        evidence=f"batches of {format_count(int(np.median(queue.rows)), 'row')} (at most {queue.rows.max()}) were "
        "padded to "
        f"{wording.listed([str(size) for size in server.allowed], 6, 'or')}",
        advice=f"add small sizes to {case.setting('allowed_batch_sizes')}, as in {value}: "
        f"replaying these arrivals gives {expected}",
        hit=queue.rounds.tolist(),
        extra=mean_now - mean,
        experiment=Experiment("allowed_batch_sizes", value, ms(p50), ms(mean)),
    )


def _threads(case: Case, queue: _Queue) -> Iterator[Trouble]:
    wait = float(np.median(queue.tasks["taken"] - queue.tasks["queued"]))
    if queue.busy >= _ALWAYS_BUSY and wait > _WORTH_IT * np.median(queue.latency):
        yield Trouble(
            code="saturated",
            firm=wait > np.median(queue.latency) / 2,
            subject="num_batch_threads",
            headline=f"the batch threads are saturated: {case.some(queue.rounds.tolist())} queued for {time(wait)}",
            evidence=f"the {queue.threads} seen were busy {wording.share(queue.busy)} of the time",
            advice=f"raise {case.setting('num_batch_threads')} or {case.setting('max_batch_size')} if cores or the "
            "GPU are free, else add replicas",
            hit=queue.rounds.tolist(),
            extra=wait,
        )
