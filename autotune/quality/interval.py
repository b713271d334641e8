"""The 95% interval of a paired difference in score. docs/quality.md gives the reasons.

Rows that are equal, or of one group, are one unit, and only units count as independent. Each end
of the interval is that of a score test: its variance is the one that the rows would show if the
truth lay at that end, so it allows for differences that are too rare to have been seen. Where a
variant only loses right answers, that is Wilson's interval.
"""

import contextlib
import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtrit

from autotune.quality.tally import Mean, Tally, TooFewRows
from autotune.study.arrays import Array

BLOCKS = 20  # a metric that is no mean is worked out without each of so many blocks of units


@dataclass(frozen=True)
class Side:
    """How far the true difference may lie to one side of the measured one."""

    variance: float
    step: float  # how far one more unit could move the difference this way
    quantile: float
    room: float = math.inf  # how far all of them could

    @property
    def margin(self) -> float:
        """Solve margin² = quantile² (1 - margin / room) (variance + margin * step)."""
        if self.room <= 0:
            return 0.0
        square = self.quantile**2
        a, b = 1 + square * self.step / self.room, square * (self.step - self.variance / self.room)
        return (b + math.sqrt(b * b + 4 * a * square * self.variance)) / (2 * a)

    def growth_to(self, margin: float) -> float:
        """Return about how many times as many rows would bring the margin down to this one."""
        return self.quantile**2 * (self.variance + margin * self.step) / margin**2


@dataclass(frozen=True)
class Spread:
    below: Side
    above: Side
    units: float  # their effective number, which is less where they differ in weight


def spread(ours: Tally, theirs: Tally, items: Array, units: Array) -> Spread:
    """Return how far the difference between two tallies of these items may be from the truth."""
    units = np.unique(units, return_inverse=True)[1]
    baseline = theirs.score(items)
    delta, without = ours.score(items) - baseline, _without_each(ours, theirs, items, units)
    stakes = np.bincount(units, theirs.stakes(items) if theirs.stakes else None)
    count = float(stakes.sum() ** 2 / np.square(stakes).sum())
    parts = len(without)
    variance = (parts - 1) * float(np.var(without)) if parts > 1 else baseline**2 + delta**2
    quantile = float(stdtrit(max(1, parts - 1), 0.975))
    if not theirs.stakes:  # nothing bounds a unit's effect, so take the largest that was seen
        down, up = (float(np.max(sign * (without - delta), initial=0)) for sign in (1, -1))
        return Spread(Side(variance, down, quantile), Side(variance, up, quantile), count)
    if not isinstance(theirs.score, Mean):
        side = Side(variance, float(stakes.sum()) / count, quantile)
        return Spread(side, side, count)
    variance, normal = variance * (parts - 1) / parts, float(ndtri(0.975))
    rooms = 1 + delta, float(baseline < 1) - delta
    below, above = (Side(variance, room / count, normal, room) for room in rooms)
    return Spread(below, above, count)


def _without_each(ours: Tally, theirs: Tally, items: Array, units: Array) -> Array:
    """Return the jackknife's differences: each with one unit, or one block of them, left out."""
    if not units.any():
        return np.zeros(1)
    if isinstance(ours.score, Mean) and isinstance(theirs.score, Mean):
        new, old = (side.without_each(items, units) for side in (ours.score, theirs.score))
        return np.asarray(new - old)
    found = []
    for block in range(min(BLOCKS, units.max() + 1)):
        kept = items[units % BLOCKS != block]
        with contextlib.suppress(TooFewRows):  # this block held the only rows of some class
            found.append(ours.score(kept) - theirs.score(kept))
    return np.array(found)
