"""Which JSON traces are parts of one capture. Their ranks and times decide, and names add what those cannot tell."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from profsync.logdir.layout import RANK
from profsync.trace.chrome.outline import Outline

_LATE_RANK = 5.0  # Seconds by which a rank's recording may miss the others'.
# Where a trace's own times are of no use, these are the seconds that can lie between the writing of two...
_WRITTEN_APART_IF_RANKS = 120.0  # that are known to be ranks;
_WRITTEN_APART = 5.0  # and two that might as well be two runs of one script.
_OTHER_CLOCK = 86400.0  # A trace that ends this far from its writing does not count from the epoch.

_SGLANG = re.compile(r"(.+?)-TP-\d+(-(DP|PP|EP)-\d+)*(-[A-Z_]+)?|((.+-)?merged-\d[\d.]*)")
_TIMED = re.compile(r"(.+)\.(\d{10})(\d{0,9})")
_VLLM_RANK = re.compile(r"(?P<job>.*?dp)(?P<engine>\d+)_pp\d+_|(?P<instance>[0-9a-f]+|vllm.*)-rank-\d+$")
_VLLM_FRONT_END = ".async_llm"
_STEP = re.compile(r"(?i)(step|iter|iteration|epoch)[-_]?\d+")


@dataclass(frozen=True, kw_only=True)
class Part:
    """One file of what may be a capture of several."""

    host: str
    worker: str
    key: str = ""  # What to call a capture that begins with it: an id, a step, or the time of its writing.
    written: float | None = None
    is_named_rank: bool = False
    has_id: bool = False  # Its name alone says which capture it is of.
    job: str | None = ""  # None goes with any.
    engine: str = ""  # Each of vLLM's engines numbers its ranks from 0.
    is_unreadable: bool = False
    outline: Outline = field(default_factory=Outline)

    @property
    def is_rank(self) -> bool:
        return self.is_named_rank or self.outline.rank is not None

    @property
    def is_named(self) -> bool:
        """Does its name suggest that it is one of several?"""
        return self.is_named_rank or self.written is not None

    @property
    def may_have_peers(self) -> bool:
        return self.is_named or self.is_rank

    @property
    def recorded(self) -> tuple[float, float] | None:
        start, end = self.outline.start, self.outline.end
        if start is None or end is None or (self.written and abs(self.written - end) > _OTHER_CLOCK):
            return None
        return start, end

    @property
    def began(self) -> float:
        return self.recorded[0] if self.recorded else self.written or 0.0

    def knowing(self, outline: Outline | None) -> Part:
        return self if self.has_id or outline is None else replace(self, outline=outline)

    def may_be(self, outline: Outline | None) -> bool:
        """Could it be the recording that has this outline, perhaps copied or grown since?"""
        return not _differ(self.outline.start, outline.start if outline else None)

    def distance(self, capture: Sequence[Part]) -> float:
        """How far this lies from a capture, in seconds. Infinite if it cannot belong there."""
        if any(map(self._excludes, capture)):
            return math.inf
        return min(map(self._apart_from, capture), default=math.inf)

    def _excludes(self, other: Part) -> bool:
        if _differ(self.job, other.job) or _differ(self.outline.world_size, other.outline.world_size):
            return True
        # Whoever has written again has begun another capture.
        if self.outline.rank is None or other.outline.rank is None:
            return self.worker == other.worker
        return (self.engine, self.outline.rank) == (other.engine, other.outline.rank)

    def _apart_from(self, other: Part) -> float:
        is_rank = self.is_rank or (self.is_unreadable and other.is_rank)
        if is_rank != other.is_rank or self.has_id != other.has_id:
            return math.inf
        if all(part.is_named_rank and part.written is None for part in (self, other)):
            return abs(self.began - other.began) if self.key == other.key else math.inf
        if self.recorded and other.recorded:
            (start, end), (other_start, other_end) = self.recorded, other.recorded
            missed_by = max(start, other_start) - min(end, other_end)
            return abs(start - other_start) if missed_by <= (_LATE_RANK if self.is_rank else 0) else math.inf
        if self.written and other.written:
            apart = abs(self.written - other.written)
            return apart if apart <= (_WRITTEN_APART_IF_RANKS if is_rank else _WRITTEN_APART) else math.inf
        return math.inf


@functools.lru_cache(maxsize=4096)
def part_named(host: str) -> Part:
    """What a host's name says."""
    if found := _SGLANG.fullmatch(host):  # Its stages follow one another, and the merged file repeats the ranks.
        return Part(host=host, worker=host, key=found[1] or host, is_named_rank=True, has_id=True)
    if not (found := _TIMED.fullmatch(host)):
        step = _STEP.search(host)
        return Part(host=host, worker=host, key=step[0] if step else "", is_named_rank=bool(RANK.search(host)))
    worker, seconds, fraction = found.groups()
    part = Part(host=host, worker=worker, key=seconds + fraction, written=float(f"{seconds}.{fraction}"))
    if worker.endswith(_VLLM_FRONT_END):
        return replace(part, is_named_rank=True, job=None)
    if vllm := _VLLM_RANK.match(worker):
        return replace(part, is_named_rank=True, job=vllm["job"] or vllm["instance"], engine=vllm["engine"] or "")
    return replace(part, is_named_rank=bool(RANK.search(worker)))


def _differ(one: object, other: object) -> bool:
    return one is not None and other is not None and one != other
