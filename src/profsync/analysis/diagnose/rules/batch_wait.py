"""batch_wait: batches start at the timeout, far from full. The advice comes from replaying the trace's arrivals."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from profsync.analysis.columns import NS_PER_MS, ms
from profsync.analysis.diagnose.case import Case
from profsync.analysis.diagnose.rule import BATCHES, Candidate, Proof, Rule, Words, batches
from profsync.analysis.measure.batching import FEWEST_BATCHES, Queue
from profsync.analysis.results import Experiment

_WORDS = {
    "timeout": Words(
        "waiting for the batch timeout of about {timeout:time} added {extra:time} to {some}",
        [
            "{timed_out:,} of {batches:,} batches started at the timeout with a thread free, holding {rows:g} rows (at "
            "most {most_rows}), and one computes in {computing:time}"
        ],
    )
}
_TIMEOUTS = [timeout * NS_PER_MS for timeout in (0, 1, 2, 5, 10, 20, 50)]
_LEAST_GAIN = 2 * NS_PER_MS  # Batching is meant to cost some latency, in return for throughput.
_NEARLY_BEST = 1.1  # Of timeouts that do about as well, the longest makes the fewest batches.


def _find(case: Case) -> Iterator[Candidate]:
    for queue in case.queues:
        if queue.timed_out.sum() >= FEWEST_BATCHES:
            yield from _with_a_shorter_timeout(case, queue)


def _with_a_shorter_timeout(case: Case, queue: Queue) -> Iterator[Candidate]:
    now = queue.scheduler
    shorter = [timeout for timeout in _TIMEOUTS if 2 * timeout <= now.timeout]
    tried = {timeout: queue.predict(replace(now, timeout=timeout)) for timeout in shorter}
    best = min(mean for _, mean in tried.values())
    timeout = max(timeout for timeout, (_, mean) in tried.items() if mean <= _NEARLY_BEST * best)
    (p50, mean), (p50_now, mean_now) = tried[timeout], queue.predict(now)
    if mean_now - mean < _LEAST_GAIN:
        return
    hit = np.unique(queue.tasks["round"][queue.timed_out[queue.batch_of_task]])
    value, callers = f"{timeout / 1000:.0f}", case.timeline.most_in_flight
    yield Candidate(
        form="timeout",
        proof=Proof.RECORDED,
        hit=hit,
        added=case.timeline.batch_wait[hit],
        share=1 - mean / mean_now,
        subject="batch_timeout_micros",
        experiment=Experiment("batch_timeout_micros", value, ms(p50), ms(mean)),
        figures={
            "timeout": float(f"{now.timeout:.2g}"),
            "timed_out": queue.timed_out.sum(),
            "batches": len(queue.batches),
            "rows": np.median(queue.rows),
            "most_rows": queue.rows.max(),
            "computing": np.median(queue.batches["end"] - queue.batches["start"]),
            "value": value,
            "p50": p50,
            "p50_now": p50_now,
            "all_callers": callers if np.median(np.bincount(queue.batch_of_task)) >= callers > 1 else None,
        },
    )


RULE = Rule(code="batch_wait", name="the batch timeout", applies=batches, needs=[BATCHES], find=_find, words=_WORDS)
