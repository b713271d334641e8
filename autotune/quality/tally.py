"""One variant's answers, reduced so that a metric can be worked out on any choice of them.

An item is what a metric counts: a row, or a query with all its rows.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse

from autotune.study.arrays import Array


class TooFewRows(ValueError):
    """The chosen rows lack what a metric needs, such as a second class. More rows may have it."""


@dataclass(frozen=True)
class Counts:
    """For each row and class, how many things are of it, are said to be, and are rightly so."""

    classes: Array
    true: Any  # each is a sparse matrix, of rows by classes
    said: Any
    right: Any

    @classmethod
    def of(cls, classes: Array, rows: int, sides: Sequence[tuple[Array, Array]]) -> Self:
        """Count the true, the said and the right things, each given as their rows and classes."""

        def counted(row: Array, of_class: Array) -> Any:
            at = np.asarray(row, int), np.searchsorted(classes, of_class)
            return sparse.csr_array((np.ones(len(row)), at), shape=(rows, len(classes)))

        return cls(classes, *(counted(*side) for side in sides))

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        """Join the counts of successive rows, which have the same classes."""
        first, *_ = each = list(parts)
        sides = zip(*((part.true, part.said, part.right) for part in each), strict=True)
        return cls(first.classes, *(sparse.vstack(side, format="csr") for side in sides))

    def totals(self, items: Array) -> tuple[Array, Array, Array]:
        """Return the true, the said and the right things of each class in these rows."""
        times = np.bincount(items, minlength=self.true.shape[0])
        return times @ self.true, times @ self.said, times @ self.right

    def class_stakes(self, items: Array) -> Array:
        """Return each row's part in a mean over classes, where a rare class's rows weigh more."""
        true = self.totals(items)[0]
        return np.asarray(self.true[items] @ (1 / np.maximum(true, 1)) / max(1, (true > 0).sum()))

    def pooled_f1(self, items: Array) -> float:
        """Return the F1 score over the things of all classes together."""
        true, said, right = (float(side.sum()) for side in self.totals(items))
        if not true:
            raise TooFewRows("there is nothing to find in these rows")
        return 2 * right / (true + said)

    def pooled_stakes(self, items: Array) -> Array:
        true = np.asarray(self.true[items].sum(axis=1))
        return np.asarray(true / true.sum())


@dataclass(frozen=True)
class Mean:
    """A score that is a weighted mean over items, or the root of one."""

    values: Array
    weights: Array
    rooted: bool = False

    def __call__(self, items: Array) -> float:
        if not self.weights[items].sum():
            raise TooFewRows("there is nothing to score in these rows")
        mean = np.average(self.values[items], weights=self.weights[items])
        return float(np.sqrt(mean) if self.rooted else mean)

    def without_each(self, items: Array, units: Array) -> Array:
        """Return the score with each unit's items left out in turn. Units are numbered from 0."""
        weights = np.bincount(units, self.weights[items])
        sums = np.bincount(units, self.values[items] * self.weights[items])
        means = (sums.sum() - sums) / np.maximum(weights.sum() - weights, 1e-300)
        return np.asarray(np.sqrt(np.maximum(means, 0)) if self.rooted else means)

    def stakes(self, items: Array) -> Array:
        return np.asarray(self.weights[items] / self.weights[items].sum())


@dataclass(frozen=True)
class Tally:
    """A metric gives either `stakes`, if it counts rights and wrongs, or `ruin`."""

    rows: Array  # each item's row, or its first
    score: Callable[[Array], float]  # of the items with these indices
    # How far the score would fall if each of these items went wrong.
    stakes: Callable[[Array], Array] | None = None
    # Given a score and a drop, the share of the items that would cost so much by being useless.
    ruin: Callable[[float, float], float] | None = None
    counts: Counts | None = None  # by which a class that collapses is seen
    answers: Array | None = None  # each item's class or classes, by which flips are seen

    @property
    def items(self) -> Array:
        return np.arange(len(self.rows))


def mean_of(values: Array, weights: Array | None = None, rooted: bool = False) -> Mean:
    return Mean(values.astype(float), np.ones(len(values)) if weights is None else weights, rooted)


def shares(values: Array, weights: Array | None = None, **more: Any) -> Tally:
    """Tally a mean of scores that lie between 0 and 1: by default, one for each row."""
    mean = mean_of(values, weights)
    return Tally(more.pop("rows", np.arange(len(values))), mean, mean.stakes, **more)
