"""How far a time moved between two captures: the Hodges-Lehmann estimate over their stretches, and its interval."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from profsync.trace.model import Column

_CONFIDENCE = 0.99
_Z = NormalDist().inv_cdf((1 + _CONFIDENCE) / 2)
_TINY = 1e-3  # Stands for no time at all, which has no logarithm.


@dataclass(frozen=True)
class Shift:
    """The logarithm of the new time over the base's, and its confidence interval. Each has a value for each column."""

    size: Column
    low: Column
    high: Column

    def less(self, amount: Column | float) -> Shift:
        return Shift(self.size - amount, self.low - amount, self.high - amount)

    def beyond(self, drift: float) -> Column:
        """Return 1 or -1 where it moved by more than `drift`, and not by chance. Else 0."""
        rose = (self.size > drift) & (self.low > 0)
        fell = (self.size < -drift) & (self.high < 0)
        direction: Column = rose.astype(int) - fell
        return direction

    def within(self, bound: float) -> bool:
        return bool(np.all(self.low >= -bound) and np.all(self.high <= bound))


def logs(times: Column) -> Column:
    found: Column = np.log(np.maximum(times, _TINY))
    return found


def shift(before: Column, after: Column) -> Shift:
    """Times are by stretch, and then by column if there are several. Each new stretch is set against each old one."""
    pairs = len(before) * len(after)
    moves = (logs(after)[:, None] - logs(before)[None, :]).reshape(pairs, *before.shape[1:])
    moves.sort(axis=0)
    # The Mann-Whitney test, by its normal approximation, says how many of the most extreme pairs to leave out.
    deviation = math.sqrt(pairs * (len(before) + len(after) + 1) / 12)
    extreme = max(math.floor(pairs / 2 - _Z * deviation), 0)
    return Shift(np.median(moves, axis=0), moves[extreme], moves[-1 - extreme])
