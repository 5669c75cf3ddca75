"""padding: batches are padded far beyond their rows. The advice comes from replaying the trace's arrivals."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from profsync.analysis.columns import ms
from profsync.analysis.diagnose.case import Case
from profsync.analysis.diagnose.rule import BATCHES, Candidate, Proof, Rule, Words, batches, has_device
from profsync.analysis.measure.batching import Queue
from profsync.analysis.results import Experiment

_PADDING = "{padding:share} of the rows computed are padding, which added "
_SEEN = ["batches of {rows:row} (at most {most_rows}) were padded to {padded}"]
_WORDS = {
    "measured": Words(_PADDING + "{extra:time} to {some}", _SEEN),
    "at_best": Words(_PADDING + "up to {extra:time} to {some}", _SEEN),
}
_MUCH = 0.4  # Of the rows.


def _find(case: Case) -> Iterator[Candidate]:
    for queue in case.queues:
        if queue.scheduler.allowed:
            yield from _with_smaller_sizes(case, queue)


def _with_smaller_sizes(case: Case, queue: Queue) -> Iterator[Candidate]:
    now = queue.scheduler
    if not queue.varied:  # At best, the time in ops is all in proportion to the rows.
        now = replace(now, per_row=float(np.median(queue.batches["running"] / queue.padded)))
    fitting = np.percentile(queue.rows, [25, 50, 75, 90, 100], method="higher").tolist()
    new = sorted(set(fitting) - set(now.allowed))
    (p50, mean), (p50_now, mean_now) = (
        queue.predict(replace(now, allowed=sorted([*new, *now.allowed]))),
        queue.predict(now),
    )
    if not new or mean >= mean_now:
        return
    padding = 1 - queue.rows.sum() / queue.padded.sum()
    # The list must end with max_batch_size, and a trace shows only the sizes that were used.
    in_force = case.facts.server.batching.get("allowed_batch_sizes") if case.facts.server else None
    setting = "allowed_batch_sizes" if in_force else "add_to_allowed_batch_sizes"
    value = ",".join(map(str, sorted({*new, *(in_force or ())})))
    yield Candidate(
        form="measured" if queue.varied else "at_best",
        proof=Proof.RECORDED,
        hit=queue.rounds,
        added=np.full(len(queue.rounds), mean_now - mean),
        share=min(1 - mean / mean_now, padding),
        subject="allowed_batch_sizes",
        # A device does a few rows as fast as one, and on a CPU a part of a batch's time is fixed.
        has_lookalike=not queue.varied and (has_device(case) or padding < _MUCH),
        experiment=Experiment(setting, value, ms(p50), ms(mean)),
        figures={
            "padding": padding,
            "rows": int(np.median(queue.rows)),
            "most_rows": queue.rows.max(),
            "padded": list(now.allowed)[:6],
            "new": new,
            "at_best": not queue.varied,
            "p50": p50,
            "p50_now": p50_now,
        },
    )


RULE = Rule(code="padding", name="padding", applies=batches, needs=[BATCHES], find=_find, words=_WORDS)
